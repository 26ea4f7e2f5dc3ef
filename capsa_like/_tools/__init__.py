"""Tools that act on a wrapper or its results: metrics, plots, comparison, acquisition and attribution."""
