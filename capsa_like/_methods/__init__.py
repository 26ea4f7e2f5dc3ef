"""What all methods share: their interface, their fit, their predictive, and the stages around it."""
