"""The predictive distribution of a real target or of a count, with a mean and a variance for each output.

A level p is given as its normal score z = Φ⁻¹(p), so that correlated normal draws become draws of the target. Every
method works element by element, and its argument may have leading axes.
"""

import json
import math
from dataclasses import dataclass
from typing import Self

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor
from torch.nn.functional import logsigmoid
from torch.special import ndtr

from .._errors import DataError

KNOTS = [step / 3 for step in range(-9, 10)]  # saved shapes depend on these normal scores
UNKNOWN_SHAPE = "unknown"
_MAX_COUNT = 1e150  # its square is finite
_EXACT_TERMS = 8
_NODES, _WEIGHTS = (leggauss(16)[0] / 2 + 0.5).tolist(), (leggauss(16)[1] / 2).tolist()  # Gauss-Legendre, on [0, 1]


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
class LogNormalCounts:
    """Negative binomial counts with the shape k, whose mean is the log-normal rate exp(μ + σ Z), for Z ~ N(0, 1).

    A large k gives Poisson counts of that rate. It computes in float64.
    """

    mu: Tensor
    sigma: Tensor
    k: Tensor

    @classmethod
    def of(cls, mean: Tensor, variance: Tensor, excess: Tensor) -> Self:
        """Match the rate's mean and variance. At a rate of `mean`, a count has the variance `mean + excess`."""
        mean = mean.double().clamp(min=1e-100)
        log_variance = (variance / mean.square()).clamp(min=1e-24).log1p()
        mu = mean.log() - log_variance / 2
        poisson_k = (1e8 + 1e3 * mu.exp()).clamp(max=1e12)  # a larger k would lose more to rounding than it gains
        return cls(mu, log_variance.sqrt(), (mean.square() / excess.clamp(min=0)).clamp(min=1e-8).minimum(poisson_k))

    @property
    def mean(self) -> Tensor:
        return (self.mu + self.sigma.square() / 2).exp()

    def quantile(self, z: Tensor) -> Tensor:
        """Find the least count whose `cdf` reaches Φ(z), by geometric bisection between Cantelli's bounds."""
        level, mean, variance = ndtr(z.double()), self.mean, self.sigma.square()
        std = mean * (1 / mean + variance.expm1() + variance.exp() / self.k).sqrt()
        odds = (level / ndtr(-z.double())).sqrt()
        low, high = (mean - std / odds).floor().clamp(min=0), (mean + std * odds).ceil().clamp(max=_MAX_COUNT)
        while (searching := low * (1 + 1e-12) < high).any():
            middle = (((low + 1) * (high + 1)).sqrt() - 1).floor().clamp(low, high - 1)
            below = torch.zeros_like(searching)
            below[searching] = self._smooth_cdf(middle, searching) < level.expand_as(low)[searching]
            low, high = torch.where(below, middle + 1, low), torch.where(searching & ~below, middle, high)
        return low

    def cdf(self, y: Tensor) -> Tensor:
        counts = y.double().floor()
        return self._smooth_cdf(counts.clamp(0, _MAX_COUNT)) * (counts >= 0)

    def nll(self, y: Tensor) -> Tensor:
        """Integrate over Z around the integrand's one mode, so that even a far outlier keeps its relative accuracy."""
        y, log_scale = y.double(), self.mu - self.k.log()
        position = torch.zeros_like(y + log_scale)
        for step in range(40):  # bisection on the slope, in asinh Z
            share = (log_scale + self.sigma * position.sinh()).sigmoid()
            slope = self.sigma * (y - (y + self.k) * share) - position.sinh()
            position = position + slope.sign() * 2.0 ** (4 - step)
        width = (1 + self.sigma.square() * (y + self.k) * share * (1 - share)).rsqrt()
        log_sum = torch.full_like(width, -math.inf)
        for t in (step / 12 for step in range(-60, 61)):  # the trapezoid rule, with Z = mode + width · sinh t
            z = position.sinh() + width * math.sinh(t)
            log_density = _log_logit_beta(log_scale + self.sigma * z, y, self.k) - z.square() / 2
            log_sum = log_sum.logaddexp(log_density + math.log(math.cosh(t) / 12))
        return -(_log_binomial(y, self.k) + log_sum + (width / math.sqrt(2 * math.pi)).log())

    def crps(self, y: Tensor) -> Tensor:
        """Return E|X − y| − ½ E|X − X′|, which is y (2 F(y) − 1) − 2 E[X; X ≤ y] + Σₜ (1 − F(t))²."""
        size_biased = LogNormalCounts(self.mu + self.sigma.square() + (1 / self.k).log1p(), self.sigma, self.k + 1)
        total = y * (2 * self.cdf(y) - 1) - 2 * self.mean * size_biased.cdf(y - 1)
        # The sum's first terms are exact. The rest is an integral in log t, with Euler and Maclaurin's correction.
        terms = [(1 - self.cdf(self.mu.new_tensor(t))).square() for t in range(_EXACT_TERMS + 1)]
        start = _EXACT_TERMS - 0.5
        low, high = (self.quantile(z).clamp(min=start) for z in (self.mu.new_tensor(-4.5), 5 + self.sigma / 2))
        total = total + sum(terms[:-1]) + (terms[-1] - terms[-2]) / 24 + low - start
        log_range, in_use = (high / low).log(), high > low
        for node, weight in zip(_NODES, _WEIGHTS, strict=True):
            t, survival = low * (node * log_range).exp(), torch.zeros_like(low)
            survival[in_use] = 1 - self._smooth_cdf(t, in_use)
            total = total + weight * log_range * t * survival.square()
        return total

    def _smooth_cdf(self, counts: Tensor, mask: Tensor | None = None) -> Tensor:
        """Return `cdf` where `mask` holds, continued smoothly between the whole numbers. Chunks bound the memory."""
        fields = torch.stack(torch.broadcast_tensors(counts + 1, self.k, self.mu - self.k.log(), self.sigma), -1)
        if mask is not None:
            fields = fields[mask]
        chunks = fields.view(-1, 4).split(2**10 if fields.is_cpu else 2**16)
        return torch.cat([_logit_beta_exceeds_normal(*chunk.T) for chunk in chunks]).view(fields.shape[:-1])


Distribution = ShapedNormal | LogNormalCounts


def negative_binomial_nll(counts: Tensor, shape: Tensor, scale: Tensor) -> Tensor:
    """Return −log p of Poisson counts whose rate is a gamma variable with this shape and scale."""
    return (shape + counts) * scale.log1p() - torch.xlogy(counts, scale) - _log_binomial(counts, shape)


def _log_binomial(counts: Tensor, shape: Tensor) -> Tensor:
    return (counts + shape).lgamma() - shape.lgamma() - (counts + 1).lgamma()


def _log_logit_beta(w: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """Return the log density of the logit of a Beta(a, b) variable, up to a constant."""
    return a * logsigmoid(w) + b * logsigmoid(-w)


def _logit_beta_exceeds_normal(a: Tensor, b: Tensor, mean: Tensor, std: Tensor) -> Tensor:
    """Return P(W > V) = E Φ((W − mean) / std), for W the logit of Beta(a, b) and V ~ N(mean, std²). All are (N,).

    A negative binomial count with the shape b is below a if W exceeds log(rate / b). Either W or V can be far the
    narrower, so the Gauss-Legendre panels end where either does. They are in t, with W = centre + width · sinh t.
    """
    centre, width = (a / (b + 1)).log(), (1 / a + 1 / (b + 1)).sqrt()
    low, high, offset = -7 * width - 20 / a, 7 * width + 20 / b, mean - centre
    ends = torch.stack([low, torch.zeros_like(low), high, offset - 6 * std, offset + 6 * std]).clamp(low, high)
    ends = (ends / width).asinh().sort(0).values[:, None]
    lengths = ends.diff(dim=0)
    growth = (ends[:-1] + lengths * a.new_tensor(_NODES)[:, None]).exp()  # eᵗ, (panels, nodes, N)
    w = centre + width / 2 * (growth - 1 / growth)
    density = (_log_logit_beta(w, a, b) - _log_logit_beta(centre, a, b)).clamp(min=-200).exp()
    mass = density * (growth + 1 / growth) * lengths * a.new_tensor(_WEIGHTS)[:, None]
    return (mass * ((mean - w) / (math.sqrt(2) * std)).erfc()).sum((0, 1)) / (2 * mass.sum((0, 1)))
