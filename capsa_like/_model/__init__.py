"""The user's module: running it without changing it, and reading what it returns."""
