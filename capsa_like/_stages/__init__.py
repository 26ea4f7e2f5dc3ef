"""Steps around any method: the correction of regression noise, calibration and novelty."""
