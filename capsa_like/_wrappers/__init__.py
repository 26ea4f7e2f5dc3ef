"""The public wrappers: policy only."""
