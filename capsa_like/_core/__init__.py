"""The interfaces of methods and stages, the fitted state, and the pipeline that runs them."""
