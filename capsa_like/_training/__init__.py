"""Train members: copies of the model, each with its own seed and, under a bootstrap, its own example weights."""
