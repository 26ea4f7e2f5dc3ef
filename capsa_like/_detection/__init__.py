"""Object detection. No other folder knows of boxes: tools and rules see a `StructuredResult`."""
