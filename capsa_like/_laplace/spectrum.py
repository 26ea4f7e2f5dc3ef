"""The evidence, which depends on the curvature through its eigenvalues alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._runtime import budgets

_BINS = 2**15
_LOG_RANGE = 80.0  # so a bin is 0.5% wide, and the sums below are right to about 1e-6


@dataclass(frozen=True)
class Spectrum:
    """Eigenvalues λ and how often each occurs, in float64 on the CPU. Many are pooled, so each trial δ is cheap."""

    values: Tensor
    counts: Tensor

    @classmethod
    def of(cls, eigenvalues: Tensor) -> "Spectrum":
        flat = eigenvalues.flatten()
        if len(flat) <= _BINS:
            values = flat.to("cpu", torch.float64)
            return cls(values, torch.ones_like(values))
        sums, counts = torch.zeros(2, _BINS, dtype=torch.float64, device="cpu")
        for part in flat.split(budgets.LARGE_CHUNK):
            part = part.cpu()
            bins = part.log().add_(_LOG_RANGE).mul_(_BINS / (2 * _LOG_RANGE)).clamp_(0, _BINS - 1).long()
            sums += torch.bincount(bins, part.double(), _BINS)
            counts += torch.bincount(bins, minlength=_BINS)
        return cls((sums / counts)[counts > 0], counts[counts > 0])

    @classmethod
    def join(cls, parts: Sequence["Spectrum"]) -> "Spectrum":
        return cls(torch.cat([part.values for part in parts]), torch.cat([part.counts for part in parts]))

    def scaled(self, factor: float) -> "Spectrum":
        return Spectrum(self.values * factor, self.counts)

    def effective_parameters(self, delta: float) -> float:
        """Σ λ / (λ + δ): how many parameters the data determines."""
        return float(self.counts @ (self.values / (self.values + delta)))

    def log_determinant(self, delta: float) -> float:
        """log det (I + H / δ)"""
        return float(self.counts @ (self.values / delta).log1p())

    def best_precision(self, squared_norm: float) -> float:
        """MacKay's condition δ‖θ‖² = Σ λ / (λ + δ). It has one root, found here by bisection on log δ."""
        low, high = 1e-12, 1e12
        while high / low > 1 + 1e-9:
            delta = math.sqrt(low * high)
            low, high = (delta, high) if self.effective_parameters(delta) > delta * squared_norm else (low, delta)
        return high

    def negative_log_occam(self, delta: float, squared_norm: float) -> float:
        """The log likelihood less the log evidence."""
        return (delta * squared_norm + self.log_determinant(delta)) / 2
