"""Turn on a model's dropout and nothing else, and run many draws of it in one pass."""
