"""Samples, Gaussians and centres of a model's features, which calibration and novelty share."""
