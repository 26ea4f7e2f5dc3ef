"""Per-example Jacobians of a model's outputs in its parameters.

For any parameters, `trace.py` records a forward pass with the rules of `rules.py`, `tracer.py` separates its examples,
and `blocks.py` turns its gradients into the Jacobians of `jacobians.py`. The last layer needs no backward pass through
the model: `head_search.py` finds it, `head_jacobian.py` differentiates what follows it, and `last_layer.py` joins them.

Shapes, throughout this package:
    B  examples                                 K  cotangents, so rows of each example's Jacobian
    P  output positions (rows, tokens, pixels)  C  outputs at each position
    Z  a layer's pre-activations                D  its input features, with a 1 for a bias
    G  a convolution's groups, or else 1        T  positions at which one example meets a weight
"""
