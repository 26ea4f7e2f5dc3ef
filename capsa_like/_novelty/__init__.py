"""How unusual a row is among those that the model knows."""
