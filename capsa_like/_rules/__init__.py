"""Rules that turn results into decisions, and the monitor of a stream of results. Each has a guarantee."""
