"""The bootstrap without retraining: refitted heads, and influence steps (Jain and Bates)."""
