"""Rules that turn results into decisions, and a monitor of drift. Each has a finite-sample guarantee."""
