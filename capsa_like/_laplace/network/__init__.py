"""The engine for any set of a model's parameters, block by block."""
