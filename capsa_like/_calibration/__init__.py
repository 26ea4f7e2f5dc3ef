"""Corrections to a predictive, learnt and chosen on held-out rows."""
