"""Members made by refitting or retraining."""
