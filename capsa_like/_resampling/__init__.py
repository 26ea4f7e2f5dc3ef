"""Bootstrap weights, and the refit of a last layer under them."""
