"""Run a Hugging Face language model, and score what it writes."""
