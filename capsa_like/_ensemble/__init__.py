"""Members that are whole models: the user's own or newly trained, with or without a post-hoc method on each."""
