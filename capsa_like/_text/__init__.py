"""Generated text with its uncertainty, as metrics and rules read it."""
