"""`python -m capsa_like.check --device cuda`: every wrapper on that device, against float64 on the CPU."""
