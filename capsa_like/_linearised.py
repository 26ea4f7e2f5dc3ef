"""Positions of a model that is linear in its last layer's weights: outputs + tail @ (ΔW @ features)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ._likelihoods import TASKS, Hessian, RankOneHessian
from ._spread import DenseSpread, Spread


@dataclass(frozen=True)
class Linearised:
    outputs: Tensor
    """(P, C)"""
    features: Tensor
    """The layer's input, with a last column of ones if it has a bias: (P, D)."""
    tail: Tensor
    """The derivative of the outputs in the layer's Z results: (P, C, Z), or (P, C) if it is diagonal."""
    variance: Tensor | None
    """A heteroscedastic model's noise, (P, C)."""
    targets: Tensor | None = None
    """(P, C)"""

    def __len__(self) -> int:
        return len(self.outputs)

    @property
    def positions(self) -> int:
        """As `len`, which would fix the number in a trace."""
        return self.outputs.shape[0]

    def __getitem__(self, index: Any) -> "Linearised":
        outputs = self.outputs[index]

        def take(field: Tensor) -> Tensor:
            if field is self.outputs:
                return outputs
            repeated = field.shape[0] > 0 and not field.stride(0)  # a tail of ones stays one value in memory
            return field[:1].expand(outputs.shape[0], *field.shape[1:]) if repeated else field[index]

        return self.map(take)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Linearised":
        fields: Any = [None if field is None else function(field) for field in vars(self).values()]
        return Linearised(*fields)

    @property
    def width(self) -> int:
        """The values held for one position."""
        return sum(field[:1].numel() for field in vars(self).values() if field is not None)

    def cost(self, n_draws: int) -> int:
        """The values that one position needs for its spread and for draws from it."""
        n_results = self.tail.shape[-1]
        return self.features.shape[1] + n_results * (n_draws + (n_results if self.tail.ndim == 3 else 0))

    def with_dense_tail(self) -> "Linearised":
        return self if self.tail.ndim == 3 else replace(self, tail=torch.diag_embed(self.tail))

    def noise(self, fitted: Tensor) -> Tensor:
        """The noise variance: the model's own if it predicts one."""
        return fitted if self.variance is None else self.variance

    def push(self, change: Tensor) -> Tensor:
        """A change in the layer's results, (..., P, Z), as one in the outputs, (..., P, C)."""
        return self.tail * change if self.tail.ndim == 2 else torch.einsum("pcz,...pz->...pc", self.tail, change)

    def pull(self, gradient: Tensor) -> Tensor:
        """The transpose of `push`."""
        return self.tail * gradient if self.tail.ndim == 2 else torch.einsum("pcz,...pc->...pz", self.tail, gradient)

    def push_spread(self, spread: Spread) -> Spread:
        return spread.scaled(self.tail) if self.tail.ndim == 2 else DenseSpread(self.tail @ spread.root())

    def hessian(self, task: str, noise: Tensor) -> Hessian:
        """The loss's, in the layer's results. An output with no target adds nothing to it."""
        hessian = TASKS[task].hessian(self.outputs, self.noise(noise))
        if self.targets is not None and (missing := self.targets.isnan()).any():
            hessian = hessian.scaled((~missing).to(self.outputs))
        if self.tail.ndim == 2:
            return hessian.scaled(self.tail)
        return PulledHessian(self.tail, hessian)

    def shifted(self, changes: Tensor) -> Tensor:
        """The outputs after each of S changes in the weights, (S, Z, D) -> (S, P, C)."""
        return self.outputs + self.push((changes @ self.features.T).mT)


@dataclass(frozen=True)
class PulledHessian:
    """Tᵀ Λ T for a dense tail T, (P, C, Z). It is built only on request, as it has Z² values at each position."""

    tail: Tensor
    inner: RankOneHessian

    def _weighted(self) -> Tensor:
        """Λ T"""
        outer = self.inner.outer[..., None]
        return self.inner.base[..., None] * self.tail - outer * (outer.mT @ self.tail)

    def dense(self) -> Tensor:
        return self.tail.mT @ self._weighted()

    def diagonal(self) -> Tensor:
        return (self.tail * self._weighted()).sum(1)

    def sum(self) -> Tensor:
        return self.tail.flatten(0, 1).T @ self._weighted().flatten(0, 1)


def hessian_along(hessian: Hessian, directions: Tensor) -> Tensor:
    """uᵀ Λ u for each column u of `directions`, (Z, K) -> (P, K)."""
    if isinstance(hessian, RankOneHessian):
        return hessian.base @ directions.square() - (hessian.outer @ directions).square()
    assert isinstance(hessian, PulledHessian)
    return PulledHessian(hessian.tail @ directions, hessian.inner).diagonal()


def join(parts: Sequence[Linearised]) -> Linearised:
    if len(parts) == 1:
        return parts[0]
    if any(part.tail.ndim == 3 for part in parts):
        parts = [part.with_dense_tail() for part in parts]
    fields: Any = {name: [getattr(part, name) for part in parts] for name in vars(parts[0])}
    joined: Any = {name: None if values[0] is None else torch.cat(values) for name, values in fields.items()}
    return Linearised(**joined)
