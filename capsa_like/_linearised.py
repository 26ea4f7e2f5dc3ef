"""Positions of a model that is linear in its last layer's weights: outputs + tail @ (ΔW @ features)."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._likelihoods import DenseHessian, Hessian, RankOneHessian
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

    def __getitem__(self, index: Any) -> "Linearised":
        return self.map(lambda field: field[index])

    def map(self, function: Callable[[Tensor], Tensor]) -> "Linearised":
        fields: Any = [None if field is None else function(field) for field in vars(self).values()]
        return Linearised(*fields)

    @property
    def width(self) -> int:
        """The values held for one position."""
        return sum(field[:1].numel() for field in vars(self).values() if field is not None)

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

    def pull_hessian(self, hessian: RankOneHessian) -> Hessian:
        if self.tail.ndim == 2:
            return hessian.scaled(self.tail)
        return DenseHessian(self.tail.mT @ hessian.dense() @ self.tail)

    def shifted(self, changes: Tensor) -> Tensor:
        """The outputs after each of S changes in the weights, (S, Z, D) -> (S, P, C)."""
        return self.outputs + self.push((changes @ self.features.T).mT)


def join(parts: Sequence[Linearised]) -> Linearised:
    dense = any(part.tail.ndim == 3 for part in parts)
    fields: Any = {name: [getattr(part, name) for part in parts] for name in vars(parts[0])}
    fields["tail"] = [torch.diag_embed(tail) if dense and tail.ndim == 2 else tail for tail in fields["tail"]]
    joined: Any = {name: None if values[0] is None else torch.cat(values) for name, values in fields.items()}
    return Linearised(**joined)
