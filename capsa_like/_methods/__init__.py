"""The ways to make draws. Each learns a `Fit` from data, and turns inputs and a `Fit` into a result."""
