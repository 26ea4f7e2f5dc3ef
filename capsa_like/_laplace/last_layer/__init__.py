"""The engine for a linear last layer, which needs only its features."""
