"""A Gaussian over the chosen parameters, as independent factors."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..._autodiff.blocks import Block, Jacobians, joined_jacobian
from ..._autodiff.jacobians import BlockBasis, Jacobian
from ..._methods.fit import by_folder
from ..._runtime import registry


@dataclass(frozen=True)
class Factor:
    """In its basis, the elements are independent. Several blocks are laid end to end, as one column."""

    blocks: list[Block]
    joint: bool
    basis: BlockBasis
    variances: Tensor

    def jacobian(self, jacobians: Jacobians) -> Jacobian | None:
        return joined_jacobian(self.blocks, jacobians) if self.joint else jacobians.of(self.blocks[0])

    def solve(self, gradients: Tensor) -> Tensor:
        """The covariance times each of (S, G, Z, D)."""
        prior_scale = self.basis.prior_scale
        return self.basis.root_times(gradients if prior_scale is None else prior_scale * gradients, self.variances)


@dataclass(frozen=True)
class NetworkPosterior:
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
            return factor.basis.root_times(normal.to(std.dtype), std)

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
            for name, tensor in (registry.to_stored(factor.basis) | {"variances": factor.variances}).items()
            if tensor is not None
        }
        return tensors, [{"blocks": list(map(registry.to_stored, f.blocks)), "joint": f.joint} for f in self.factors]

    @classmethod
    def load(cls, tensors: dict[str, Tensor], metadata: list[dict[str, Any]]) -> "NetworkPosterior":
        folders = by_folder(tensors)

        def factor(number: int, blocks: list[dict[str, Any]], joint: bool) -> Factor:
            own, restored = folders[str(number)], [registry.from_stored(Block, block) for block in blocks]
            return Factor(restored, joint, registry.from_stored(BlockBasis, own), own["variances"])

        return cls([factor(number, **fact) for number, fact in enumerate(metadata)])
