"""Find a model's last layer, and linearise its outputs in that layer's weights."""
