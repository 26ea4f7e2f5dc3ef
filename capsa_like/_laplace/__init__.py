"""The linearised Laplace approximation (MacKay, 1992; Immer et al., 2021), on a last layer or on any parameters."""
