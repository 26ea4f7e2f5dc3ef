"""The user's data: its forms, its batches, its targets, and the checks of a pass over it."""
