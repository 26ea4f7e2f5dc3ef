"""The scale on which the prior acts, so that an automatic one ignores the units and the zero point of a target.

Rescaling a regression target rescales one row of the last layer, and shifting it moves that row's bias. So each row
is measured against its own size, and the bias does not count towards ‖θ‖².
"""

from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ..._autodiff.blocks import Block


def head_prior_scales(blocks: list[Block], weights: Mapping[str, Tensor], head: Collection[str]) -> list[Tensor | None]:
    """(G, Z, 1) for the blocks of the last layer. They bring each row to the size of the other weights."""
    others = [weight for name, weight in weights.items() if name not in head]
    typical = (sum(w.square().sum() for w in others) / sum(w.numel() for w in others)) ** 0.5 if others else 1
    sizes = {
        block: block.gather(weights)[..., : block.features].square().mean(-1, keepdim=True).sqrt() / typical
        for block in blocks
        if block.name in head and block.kind == "product"
    }
    sizes = {block: torch.where((size > 0) & size.isfinite(), size, 1) for block, size in sizes.items()}

    def of(block: Block) -> Tensor | None:
        if block.name in head and block.kind == "flat":  # a bias that the model adds itself
            return next((size.view(block.shape) for size in sizes.values() if size.numel() == block.size), None)
        return sizes.get(block)

    return list(map(of, blocks))


def squared_norm(block: Block, weights: Mapping[str, Tensor], prior_scale: Tensor | None) -> float:
    own = block.gather(weights)
    if prior_scale is not None:
        own = own[..., : block.features * (block.kind != "flat")] / prior_scale
    return float(own.square().sum(dtype=torch.float64))
