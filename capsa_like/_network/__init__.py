"""Laplace over any set of a model's parameters, block by block."""
