"""Derivatives of a model's outputs in any of its parameters, for each example on its own."""
