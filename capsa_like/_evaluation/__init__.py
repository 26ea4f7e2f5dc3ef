"""Metrics and plots of results on held-out data."""
