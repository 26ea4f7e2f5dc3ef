"""A Gaussian over the chosen parameters, as independent factors."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor

from .._jacobians import Basis, Dense, Jacobian
from .blocks import Block, Jacobians, Source


@dataclass(frozen=True)
class Factor:
    """In its basis, the elements are independent. Several blocks are laid end to end, as one column."""

    blocks: list[Block]
    joint: bool
    basis: Basis
    variances: Tensor

    def jacobian(self, jacobians: Jacobians) -> Jacobian | None:
        return joined(self.blocks, jacobians) if self.joint else jacobians.of(self.blocks[0])

    def solve(self, gradients: Tensor) -> Tensor:
        """The covariance times each of (S, G, Z, D)."""
        units = self.basis.units
        return self.basis.colour(gradients if units is None else units * gradients, self.variances)


def joined(blocks: list[Block], jacobians: Source) -> Dense | None:
    parts = [None if (own := jacobians.of(block)) is None else own.dense().movedim(1, 2).flatten(2) for block in blocks]
    like = next((part for part in parts if part is not None), None)
    if like is None:
        return None
    filled = [like.new_zeros(*like.shape[:2], b.size) if p is None else p for b, p in zip(blocks, parts, strict=True)]
    return Dense(torch.cat(filled, -1)[:, None, :, :, None])


@dataclass(frozen=True)
class Posterior:
    factors: list[Factor]

    @property
    def blocks(self) -> list[Block]:
        return [block for factor in self.factors for block in factor.blocks]

    @property
    def size(self) -> int:
        return sum(factor.variances.numel() for factor in self.factors)

    def covariance(self, jacobians: Jacobians, size: int) -> Tensor | float:
        """J Σ Jᵀ within each run of `size` outputs: (B, K / size, size, size)."""
        parts = ((factor, factor.jacobian(jacobians)) for factor in self.factors)
        return sum(own.gram(factor.basis, factor.variances, size) for factor, own in parts if own is not None)

    def changes(self, count: int, source: torch.Generator) -> dict[str, Tensor]:
        """Draws of θ − θ̂: (count, elements) by parameter."""

        def draw(factor: Factor) -> Tensor:
            std = factor.variances.sqrt()
            normal = torch.randn((count, *std.shape), generator=source, dtype=torch.float32, device=std.device)
            return factor.basis.colour(normal.to(std.dtype), std)

        return self.by_parameter(map(draw, self.factors))

    def by_parameter(self, vectors: Iterable[Tensor]) -> dict[str, Tensor]:
        """(S, G, Z, D) for each factor -> (S, elements) for each parameter."""
        sizes: dict[str, int] = defaultdict(int)
        for name, run in (run for block in self.blocks for run in block.runs):
            sizes[name] = max(sizes[name], run.stop)
        flat: dict[str, Tensor] = {}
        for factor, own in zip(self.factors, vectors, strict=True):
            flat = flat or {name: own.new_empty(len(own), size) for name, size in sizes.items()}
            for block, part in zip(
                factor.blocks, own.flatten(1).split([b.size for b in factor.blocks], 1), strict=True
            ):
                block.scatter(part.unflatten(1, block.shape), flat)
        return flat

    def stored(self) -> tuple[dict[str, Tensor], list[dict[str, Any]]]:
        """Its tensors, and the rest as JSON."""
        tensors = {
            f"{number}/{name}": tensor.contiguous()
            for number, factor in enumerate(self.factors)
            for name, tensor in (vars(factor.basis) | {"variances": factor.variances}).items()
            if tensor is not None
        }
        return tensors, [{"blocks": list(map(asdict, f.blocks)), "joint": f.joint} for f in self.factors]

    @classmethod
    def load(cls, tensors: dict[str, Tensor], facts: list[dict[str, Any]]) -> "Posterior":
        def factor(number: int, blocks: list[dict[str, Any]], joint: bool) -> Factor:
            keys = {name: f"{number}/{name}" for name in ("units", "left", "right", "variances")}
            own = {name: tensors[key] for name, key in keys.items() if key in tensors}
            variances = own.pop("variances")
            return Factor([Block(**block) for block in blocks], joint, Basis(**own), variances)

        return cls([factor(number, **fact) for number, fact in enumerate(facts)])
