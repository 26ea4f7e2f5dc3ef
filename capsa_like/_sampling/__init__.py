"""Methods whose draws are models: dropout, ensembles, the bootstrap, and the training of their members."""
