"""The linearised Laplace approximation (MacKay, 1992; Immer et al., 2021). Start with `method.py`."""
