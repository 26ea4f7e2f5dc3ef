"""The predictive distribution of a real target or of a count, with a mean and a variance for each output.

A level p is given as its normal score z = Φ⁻¹(p), so that correlated normal draws become draws of the target. Every
method works element by element, and its argument may have leading axes.
"""

import json
import math
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.special import ndtr

from .._errors import DataError

KNOTS = [step / 3 for step in range(-9, 10)]  # saved shapes depend on these normal scores
UNKNOWN_SHAPE = "unknown"
_MAX_FRACTION_TERMS = 10_000


def shape_to_json(values: Tensor) -> str:
    """Encode the quantiles of standardised residuals at `KNOTS`, (*outputs, knots), as the first and the slopes."""
    table = torch.cat([values[..., :1], values.diff() / (KNOTS[1] - KNOTS[0])], -1)
    rounded = [float(f"{value:.5g}") for value in table.flatten().tolist()]
    return json.dumps({"outputs": values.shape[:-1], "table": rounded}, separators=(",", ":"))


def shape_after_mask(shape: str) -> str:
    """Return the shape of values that a mask has picked from their rows, which no longer tell their outputs."""
    is_pooled = shape in ("", UNKNOWN_SHAPE) or math.prod(json.loads(shape)["outputs"]) == 1
    return shape if is_pooled else UNKNOWN_SHAPE


@dataclass(frozen=True)
class ShapedNormal:
    """y = mean + std · T(z) for z ~ N(0, 1), where T rises, and is linear between the knots and beyond them."""

    mean: Tensor
    std: Tensor
    knots: list[float]
    first: Tensor | float  # T at the first knot
    slopes: list[Tensor]  # of T between each knot and the next

    @classmethod
    def of(cls, mean: Tensor, variance: Tensor, shape: str) -> Self:
        """Take T from a result's `residual_shape`. If that is empty, T(z) = z."""
        if not shape:
            return cls(mean, variance.sqrt(), [0.0, 1.0], 0.0, [mean.new_ones(())])
        if shape == UNKNOWN_SHAPE:
            raise DataError(
                "This result joins those of different fits, or of different outputs, so its values have no one "
                "distribution. Call quantile or cdf first, and then join or select."
            )
        stored = json.loads(shape)
        table = mean.new_tensor(stored["table"]).view(*stored["outputs"], -1).movedim(-1, 0)
        for axis in range(-len(stored["outputs"]), 0):
            if -axis > mean.ndim:
                table = table.mean(1)
            elif table.shape[axis] != mean.shape[axis]:  # a sequence of another length takes the mean over the steps
                table = table.mean(axis, keepdim=True)
        return cls(mean, variance.sqrt(), KNOTS, table[0], list(table[1:]))

    def quantile(self, z: Tensor) -> Tensor:
        residual = self.first
        for knot, low, high, slope in self._segments():
            residual = residual + slope * (z.clamp(low, high) - knot)
        return self.mean + self.std * residual

    def cdf(self, y: Tensor) -> Tensor:
        return ndtr(self._normal_score(y))

    def nll(self, y: Tensor) -> Tensor:
        z, slope_at_z = self._normal_score(y), self.slopes[0]
        for knot, slope in zip(self.knots[1:], self.slopes[1:], strict=False):
            slope_at_z = torch.where(z > knot, slope, slope_at_z)
        return (z.square() + math.log(2 * math.pi)) / 2 + (self.std * slope_at_z).log()

    def crps(self, y: Tensor) -> Tensor:
        """Return ∫ (F(t) − [t ≥ y])² dt. In z it is a sum of integrals of Φ² and (1 − Φ)², times each slope."""
        z = self._normal_score(y)
        below, above, total = _integral_of_squared_cdf(z), _integral_of_squared_cdf(-z), torch.zeros_like(z)
        for _, low, high, slope in self._segments():
            ends = _integral_of_squared_cdf(torch.tensor([low, high, -high, -low], dtype=torch.float64, device="cpu"))
            a, b, c, d = ends.tolist()
            total = total + slope * (below.clamp(a, b) - a + above.clamp(c, d) - c)
        return torch.where(self.std > 0, self.std * total, (y - self.mean).abs())

    def _normal_score(self, y: Tensor) -> Tensor:
        """Invert `quantile`. Without variance, all the mass is at the mean."""
        residual = ((y - self.mean) / self.std).masked_fill((self.std == 0) & (y == self.mean), math.inf)
        z, value, step = torch.full_like(residual, self.knots[0]), self.first, self.knots[1] - self.knots[0]
        for knot, low, high, slope in self._segments():
            z = z + ((residual - value) / slope).clamp(low - knot, high - knot)
            value = value + step * slope
        return z

    def _segments(self) -> list[tuple[float, float, float, Tensor]]:
        """List each segment's left knot, its range of z, and its slope. The outer two have no end."""
        inner = self.knots[1:-1]
        return list(zip(self.knots[:-1], [-math.inf, *inner], [*inner, math.inf], self.slopes, strict=True))


def _integral_of_squared_cdf(z: Tensor) -> Tensor:
    """Return ∫ Φ² from −∞ to z, which is z Φ² + 2 φ Φ − Φ(√2 z) / √π."""
    z = z.clamp(min=-40)
    cdf, density = ndtr(z), (-z.square() / 2).exp() / math.sqrt(2 * math.pi)
    return z * cdf.square() + 2 * density * cdf - ndtr(math.sqrt(2) * z) / math.sqrt(math.pi)


@dataclass(frozen=True)
class NegativeBinomial:
    """Poisson counts whose rate is a gamma variable with this shape k and scale s. It computes in float64."""

    shape: Tensor
    scale: Tensor

    @classmethod
    def of(cls, mean: Tensor, excess: Tensor) -> Self:
        """Match a variance of `mean + excess`. Without an excess, it is Poisson's distribution up to rounding."""
        mean = mean.double().clamp(min=1e-100)
        shape = (mean.square() / excess.clamp(min=0)).clamp(min=1e-8).minimum(1e8 + 1e3 * mean)
        return cls(shape, mean / shape)

    def quantile(self, z: Tensor) -> Tensor:
        """Find the least count whose `cdf` reaches Φ(z), by bisection between Cantelli's bounds."""
        level, mean = ndtr(z.double()), self.shape * self.scale
        std, odds = (mean * (1 + self.scale)).sqrt(), (level / ndtr(-z.double())).sqrt()
        low, high = (mean - std / odds).floor().clamp(min=0), (mean + std * odds).ceil().clamp(max=2.0**52)
        shape, scale = self.shape.expand_as(low), self.scale.expand_as(low)
        while (searching := low < high).any():
            middle = ((low + high) / 2).floor()
            below = torch.zeros_like(searching)
            part = NegativeBinomial(shape[searching], scale[searching])
            below[searching] = part.cdf(middle[searching]) < level.expand_as(low)[searching]
            low, high = torch.where(below, middle + 1, low), torch.where(searching & ~below, middle, high)
        return low

    def cdf(self, y: Tensor) -> Tensor:
        counts = y.double().floor().clamp(-1, 2.0**52)
        return _incomplete_beta(self.shape, counts.clamp(min=0) + 1, self.scale) * (counts >= 0)

    def nll(self, y: Tensor) -> Tensor:
        return negative_binomial_nll(y.double(), self.shape, self.scale)

    def crps(self, y: Tensor) -> Tensor:
        """Return E|X − y| − ½ E|X − X′|.

        By the characteristic function φ, the last mean is ∫ (1 − |φ(t)|²) / (π u²) du over u = tan(t / 2) > 0. The
        trapezoid rule in log u takes that integral.
        """
        size_biased = NegativeBinomial(self.shape + 1, self.scale)
        error = y * (2 * self.cdf(y) - 1) + self.shape * self.scale * (1 - 2 * size_biased.cdf(y - 1))
        width, spread = 4 * self.scale * (1 + self.scale), torch.zeros_like(self.scale)
        for u in (math.exp(step / 3) for step in range(-90, 50)):
            spread -= (-self.shape * (width * (u**2 / (1 + u**2))).log1p()).expm1() / (3 * math.pi * u)
        return error - spread / 2


Distribution = ShapedNormal | NegativeBinomial


def negative_binomial_nll(counts: Tensor, shape: Tensor, scale: Tensor) -> Tensor:
    """Return −log p of Poisson counts whose rate is a gamma variable with this shape and scale."""
    log_binomial = (counts + shape).lgamma() - shape.lgamma() - (counts + 1).lgamma()
    return (shape + counts) * scale.log1p() - torch.xlogy(counts, scale) - log_binomial


def _incomplete_beta(a: Tensor, b: Tensor, odds: Tensor) -> Tensor:
    """Return Iₓ(a, b) at x = 1 / (1 + odds), which torch lacks, by its continued fraction and Lentz's method.

    The fraction converges fast below the beta distribution's mean. Above it, Iₓ(a, b) = 1 − I₁₋ₓ(b, a).
    """
    log_front = (a + b).lgamma() - a.lgamma() - b.lgamma() + b * odds.log() - (a + b) * odds.log1p()
    flipped = (a + 1) * odds < b + 1
    a, b, x = torch.where(flipped, b, a), torch.where(flipped, a, b), torch.where(flipped, odds, 1) / (1 + odds)
    c, d = torch.ones_like(x), 1 / (1 - (a + b) * x / (a + 1))
    fraction = d
    for m in range(1, _MAX_FRACTION_TERMS):
        before, middle = fraction, a + 2 * m
        for term in (m * (b - m) * x / (middle * (middle - 1)), -(a + m) * (a + b + m) * x / (middle * (middle + 1))):
            c, d = 1 + term / c, 1 / (1 + term * d)
            fraction = fraction * c * d
        if not ((fraction / before - 1).abs() > 1e-7).any():
            break
    tail = (log_front.exp() * fraction / a).clamp(0, 1)
    return torch.where(flipped, 1 - tail, tail)
