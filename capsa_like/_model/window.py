"""What a convolution reads at each position of its result."""

from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .._runtime.torch_private import tree_leaves


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    """As `F.pad` takes it."""
    dilation: tuple[int, ...]
    counts: tuple[int, ...] | None = None
    """How many positions to keep along each axis, where more than those fit."""

    @classmethod
    def of(cls, weight: Tensor, arguments: dict[str, Any], counts: tuple[int, ...] | None = None) -> "Window":
        kernel = tuple(weight.shape[2:])

        def per_axis(name: str, default: int) -> tuple[Any, ...]:
            values = tuple(tree_leaves(arguments.get(name, default)))
            return values * (len(kernel) // len(values))

        dilation = per_axis("dilation", 1)
        totals = [
            {"same": step * (size - 1), "valid": 0}.get(side, 2 * side)
            for side, size, step in zip(per_axis("padding", 0), kernel, dilation, strict=True)
        ]
        sides = tuple(side for total in reversed(totals) for side in (total // 2, total - total // 2))
        return cls(kernel, per_axis("stride", 1), sides, dilation, counts)

    @property
    def is_pointwise(self) -> bool:
        return {*self.kernel, *self.stride} == {1} and not any(self.padding)

    def patches(self, images: Tensor) -> Tensor:
        """(..., channels, *space) -> (..., *positions, channels × kernel)"""
        rank = len(self.kernel)
        images = F.pad(images, self.padding) if any(self.padding) else images
        for axis, (size, stride, dilation) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True)):
            images = images.unfold(-rank, (size - 1) * dilation + 1, stride)[..., ::dilation]
            images = images if self.counts is None else images.narrow(-rank - 1, 0, self.counts[axis])
        # Copying is several times faster with the positions innermost, so only the view has them outside.
        images = images.movedim(tuple(range(-2 * rank, -rank)), tuple(range(-rank, 0)))
        return images.flatten(-2 * rank - 1, -rank - 1).contiguous().movedim(-rank - 1, -1)
