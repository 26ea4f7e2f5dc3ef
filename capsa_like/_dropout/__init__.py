"""Monte Carlo dropout (Gal and Ghahramani, 2016): the model's dropout and nothing else, many draws in one pass."""
