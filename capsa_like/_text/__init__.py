"""Generated text: its scores, its result and its confidence."""
