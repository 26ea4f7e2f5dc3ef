"""Differentiate whatever follows the last layer: a temperature, a reshape, a log-softmax, pooling.

Each form is guessed from vector-Jacobian products, cheapest first, and then tested on a random vector.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .._errors import ModelError
from .._seeds import generator

_DENSE_VALUES = 2**28


def follow_tail(
    pull: Callable[[Tensor], Tensor],
    outputs: Tensor,
    features: Tensor,
    dtype: torch.dtype,
    *,
    free_shift: bool,
) -> tuple[Tensor, Tensor]:
    """Features (P, D) and a tail, as `Linearised` holds them.

    `pull` takes a cotangent of the outputs, (P, C), to the layer's results, (Q, Z), which the model holds
    in `dtype`. With `free_shift` every cotangent sums to 0, so that a log-softmax counts as the identity.
    """
    (positions, n_outputs), places = outputs.shape, len(features)
    signs = 1 - 2 * (torch.arange(n_outputs, device=outputs.device) % 2).to(outputs.dtype)
    test = torch.randn(outputs.shape, generator=generator(0, "tail")).to(outputs)
    if free_shift:
        signs, test = signs - signs.mean(), test - test.mean(-1, keepdim=True)
    expected = pull(test)
    width = expected.shape[-1]

    def agrees(guess: Tensor) -> bool:
        error = (guess.reshape(expected.shape) - expected).abs()
        size = expected.nan_to_num().abs().amax(-1, keepdim=True) + 0.1 * expected.abs().nanmean()
        return not (error > torch.finfo(dtype).eps ** 0.5 * size).any()

    if not positions:
        return features[:0], outputs.new_zeros(0, n_outputs, width)
    if width == n_outputs and places % positions == 0:
        slopes = (pull(signs.expand_as(outputs)) / signs).unflatten(0, (positions, -1))  # (P, places each, C)
        if places == positions and agrees(slopes[:, 0] * test):
            return features, slopes[:, 0]
        shares = slopes.mean(-1, keepdim=True)  # pooling after the layer is pooling of its features
        if places > positions and agrees(shares * test[:, None]):
            return (shares * features.unflatten(0, (positions, -1))).sum(1), torch.ones_like(outputs)
    if positions % places == 0 and outputs.numel() * width <= _DENSE_VALUES:
        group = positions // places  # one result can be reshaped into several positions
        units = torch.eye(group * n_outputs, dtype=outputs.dtype, device=outputs.device)
        dense = torch.stack([pull(unit.repeat(places).view(outputs.shape)) for unit in units], 1)
        if agrees(test.reshape(places, 1, -1) @ dense):
            return features.repeat_interleave(group, 0), dense.reshape(positions, n_outputs, width)
    raise ModelError(
        f"The last layer gives {width} values at each of {places} positions, and the operations after it mix them "
        f"into {n_outputs} outputs at each of {positions}, in a way that cannot be followed. Check class_dim, pass "
        "output_fn to pick an earlier output, or use EnsembleWrapper or DropoutWrapper."
    )
