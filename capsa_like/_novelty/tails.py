"""−log of the chance that a familiar row scores as high, from the scores of held-out rows.

A tail is (2, knots): rising scores, and that value at each. It is linear between them, and goes on along its last
piece, which is an exponential fit to the highest scores.
"""

import math

import torch
from torch import Tensor

_KNOTS = 24
_BEYOND = 10  # held-out rows past the last knot, at least
_ROUNDING = 1e-4  # of the scores' size: closer ones count as tied, and tied ones get the lowest of their values
_FLAT = 2e-3  # of the scores' size: how far above a tie the tail starts to rise, so that rounding does not climb it


def fit_tail(scores: Tensor, rarest: float) -> Tensor:
    """It follows the scores down to a chance of `rarest`, if there are enough."""
    ordered, n = scores.double().sort().values, len(scores)
    levels = torch.linspace(0, -math.log(min(0.5, max(rarest, _BEYOND / n))), _KNOTS, device=scores.device).double()
    places = ((n + 1) * (1 - (-levels).exp()) - 1).clamp(0.5, n - 1)
    knots = torch.lerp(ordered[places.floor().long()], ordered[places.ceil().long()], places.frac())
    least = _ROUNDING * float(knots[_KNOTS // 2].abs()) + 1e-6
    ties = torch.searchsorted(ordered, knots + least) - torch.searchsorted(ordered, knots - least)
    knots = knots + (ties >= max(3, n / 50)) * (_FLAT / _ROUNDING * least)
    steps = least * torch.arange(_KNOTS, dtype=ordered.dtype, device=scores.device)
    knots = (knots - steps).cummax(0).values + steps
    excess = (ordered[int(places[-1]) + 1 :] - knots[-1]).mean().clamp(min=100 * least)
    return torch.stack([torch.cat([knots, knots[-1:] + excess]), torch.cat([levels, levels[-1:] + 1])]).to(scores)


def surprise(scores: Tensor, tails: Tensor) -> Tensor:
    """Scores (rows, K) under their tails (K, 2, knots)."""
    knots, levels = tails[:, 0], tails[:, 1]
    shares = ((scores[..., None] - knots[:, :-1]) / (knots[:, 1:] - knots[:, :-1])).clamp(min=0)
    shares = torch.cat([shares[..., :-1].clamp(max=1), shares[..., -1:]], -1)
    return (shares * (levels[:, 1:] - levels[:, :-1])).sum(-1)
