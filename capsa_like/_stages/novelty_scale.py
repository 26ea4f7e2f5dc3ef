"""The scale of novelty: from K raw scores of a row to −log of the chance that an in-distribution row is as unusual.

Each score becomes a surprisal: −log of the chance that an in-distribution row scores as high. Those of the features and
of the mean log probability are added as they are. Early layers say little about an unknown class and much about a
corrupted input, so they count only past their 90th percentile, and then more. One odd value in a table, or odd colours,
count only further out, and then decide alone. The sum is turned into a surprisal once more.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from einops import rearrange
from torch import Tensor

from .._model.early_layers import COLOURS, COLUMNS, INPUT, MOMENTS, TEXTURE
from .._runtime.state import stored

# A score's signal is what it measures: one of these, COLUMNS, or what its site reads.
DISTANCE, MEAN_LOG_PROB, JOINT_COLUMNS = "distance", "mean log prob", "joint columns"
_LAYER_SIGNALS = (MOMENTS, INPUT, JOINT_COLUMNS)  # their surprisals are pooled into one
_LAYER_ALARM = (1.5, 0.1)  # the weight of a surprisal, and the tail chance past which it counts
_NO_ALARM = (1.0, 1.0)
_ALARMS = {TEXTURE: _LAYER_ALARM, COLUMNS: (5.0, 0.04), COLOURS: (5.0, 0.003)}

# Tails.
_TAIL_CHANCE, _FINAL_TAIL_CHANCE = 0.1, 0.01  # past which they are extrapolated
_N_KNOTS = 24
_MIN_ROWS_BEYOND = 10  # the last knot
_TIE_TOLERANCE = 1e-4  # of the scores' size: closer ones count as tied, and tied ones get the lowest of their values
_TIE_MARGIN = 2e-3  # of the scores' size: how far above a tie the tail starts to rise, so rounding does not climb it


@stored("novelty scale")
@dataclass(frozen=True)
class Scale:
    """The map from raw scores to `novelty`. Tails are those of `fit_tails`."""

    signals: list[str]
    tails: Tensor
    layers_tail: Tensor | None
    """For the sum of the early layers' surprisals, if there are any."""
    final_tail: Tensor

    @classmethod
    def fit(cls, scores: Tensor, signals: list[str]) -> "Scale":
        """Fit every tail to the raw scores (N, K) of in-distribution rows that the reference has not seen."""
        tails = fit_tails(scores, _TAIL_CHANCE)
        is_layer = [signal in _LAYER_SIGNALS for signal in signals]
        layers = _Ramps.of_tails(tails)(scores)[:, is_layer].sum(1, keepdim=True)
        scale = cls(signals, tails, fit_tails(layers, _TAIL_CHANCE) if any(is_layer) else None, tails)
        return replace(scale, final_tail=fit_tails(_Chain.of(scale._sums)(scores)[:, None], _FINAL_TAIL_CHANCE))

    def surprisals(self, scores: Tensor) -> Tensor:
        """Return −log of the tail chance of each of the raw scores, (N, K)."""
        return _Ramps.of_tails(self.tails)(scores)

    @cached_property
    def novelty(self) -> "_Chain":
        """The function from raw scores (N, K) to `novelty` (N,)."""
        return _Chain.of([*self._sums, (_Ramps.of_tails(self.final_tail), [0])])

    @property
    def _sums(self) -> list[tuple["_Ramps", list[int]]]:
        """The steps that add up the surprisals. An alarm counts only by how far it is past its tail chance."""
        terms = _Ramps.of_tails(self.tails, [_ALARMS.get(signal, _NO_ALARM) for signal in self.signals])
        if self.layers_tail is None:
            return [(terms, [0] * len(self.signals))]
        identity = torch.arange(self.layers_tail.shape[2], device=self.tails.device).expand_as(self.layers_tail)
        pooled = _Ramps.of_tails(torch.cat([self.layers_tail, identity]), [_LAYER_ALARM, _NO_ALARM])
        return [(terms, [0 if signal in _LAYER_SIGNALS else 1 for signal in self.signals]), (pooled, [0, 0])]


class _Ramps(NamedTuple):
    """K rising piecewise-linear functions, each Σⱼ slopeⱼ · clamp(x − startⱼ, 0, widthⱼ). Fields are (K, pieces)."""

    starts: Tensor
    zeros: Tensor
    widths: Tensor
    slopes: Tensor

    @classmethod
    def of_tails(cls, tails: Tensor, alarms: Sequence[tuple[float, float]] = (_NO_ALARM,)) -> "_Ramps":
        """Return weight · max(0, surprisal + log chance) for each tail and its alarm. The last piece has no end."""
        knots, levels = tails.double().unbind(1)
        weights, chances = levels.new_tensor(alarms).T[..., None]
        widths, slopes = knots.diff(), levels.diff() / knots.diff()
        widths[:, -1] = torch.inf
        silent = ((-chances.log() - levels[:, :-1]) / slopes).clamp(min=0).minimum(widths)  # the part below the alarm
        fields = knots[:, :-1] + silent, torch.zeros_like(widths), widths - silent, weights * slopes
        return cls(*(field.to(tails.dtype) for field in fields))

    def __call__(self, x: Tensor) -> Tensor:
        """Apply each function to its column of x, (N, K)."""
        return (self.pieces(x) * self.slopes).sum(-1)

    def pieces(self, x: Tensor) -> Tensor:
        """Return how far x (N, K) reaches into each piece, (N, K, pieces)."""
        return (x[..., None] - self.starts).clamp(self.zeros, self.widths)


class _Chain(NamedTuple):
    """Steps of `_Ramps`, folded so that each step after the first is one matrix product and one clamp."""

    first: _Ramps
    later: list[tuple[Tensor, Tensor, Tensor, Tensor]]
    """The matrix from the pieces of the step before, and this step's −starts, zeros and widths, all flattened."""
    slopes: Tensor

    @classmethod
    def of(cls, steps: Sequence[tuple[_Ramps, list[int]]]) -> "_Chain":
        """Each step names the input of the next step that each of its functions adds to. The last has one sum."""
        later = []
        for (before, inputs), (ramps, _) in itertools.pairwise(steps):
            wiring = torch.eye(len(ramps.starts), device=ramps.starts.device)[inputs]
            matrix = torch.einsum("kp,kl,lq->kplq", before.slopes, wiring.to(ramps.starts), ramps.zeros + 1)
            flat = (-ramps.starts).flatten(), ramps.zeros.flatten(), ramps.widths.flatten()
            later.append((rearrange(matrix, "k p l q -> (k p) (l q)"), *flat))
        return cls(steps[0][0], later, steps[-1][0].slopes.flatten())

    def __call__(self, x: Tensor) -> Tensor:
        pieces = self.first.pieces(x).flatten(1)
        for matrix, offsets, zeros, widths in self.later:
            pieces = torch.addmm(offsets, pieces, matrix).clamp(zeros, widths)
        return pieces @ self.slopes


def fit_tails(scores: Tensor, chance: float) -> Tensor:
    """Fit the upper tail of each column of scores (N, K), as (K, 2, knots): rising scores, and the surprisal at each.

    The knots follow the scores down to a tail chance of `chance`, if there are enough. One more knot extends them by an
    exponential fit to the highest scores.
    """
    n, device = len(scores), scores.device
    levels = torch.linspace(0, -math.log(min(0.5, max(chance, _MIN_ROWS_BEYOND / n))), _N_KNOTS, device=device).double()
    places = ((n + 1) * (1 - (-levels).exp()) - 1).clamp(0.5, n - 1)

    def tail(column: Tensor) -> Tensor:
        ordered = column.double().sort().values
        knots = torch.lerp(ordered[places.floor().long()], ordered[places.ceil().long()], places.frac())
        tolerance = _TIE_TOLERANCE * float(knots[_N_KNOTS // 2].abs()) + 1e-6
        ties = torch.searchsorted(ordered, knots + tolerance) - torch.searchsorted(ordered, knots - tolerance)
        knots = knots + (ties >= max(3, n / 50)) * (_TIE_MARGIN / _TIE_TOLERANCE * tolerance)
        steps = tolerance * torch.arange(_N_KNOTS, dtype=ordered.dtype, device=device)
        knots = (knots - steps).cummax(0).values + steps  # which makes them rise strictly
        excess = (ordered[int(places[-1]) + 1 :] - knots[-1]).mean().clamp(min=100 * tolerance)
        return torch.stack([torch.cat([knots, knots[-1:] + excess]), torch.cat([levels, levels[-1:] + 1])])

    return torch.stack([tail(column) for column in scores.T]).to(scores)
