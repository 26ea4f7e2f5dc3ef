"""Public tools that act on a fitted wrapper, or on its results."""
