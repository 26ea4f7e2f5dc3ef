"""Divide the chosen parameters into blocks, and compute each block's Jacobian from a trace.

A block is the unit of a block-diagonal curvature. It is usually one layer's weight with its bias as a last column. A
parameter that packs several matrices, as attention's query, key and value do, gives one block for each.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .._runtime.state import stored
from .jacobians import DenseJacobian, EmbeddingJacobian, FactoredJacobian
from .rules import Product, Use
from .trace import Trace, UseGradient


@stored("block")
@dataclass(frozen=True)
class Block:
    """Consecutive elements of one `parameter` as matrices (G, Z, D), with those of `bias` as a last column."""

    parameter: str
    kind: str
    """"product", "lookup" for an embedding, or "flat" for a whole parameter with no Kronecker form, as one column."""
    n_groups: int
    n_preactivations: int
    n_features: int
    start: int = 0
    transposed: bool = False
    """Whether the parameter has the elements in the order (G, D, Z)."""
    bias: str | None = None
    bias_start: int = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.n_groups, self.n_preactivations, self.n_features if self.bias is None else self.n_features + 1

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def names(self) -> list[str]:
        return [self.parameter] if self.bias is None else [self.parameter, self.bias]

    @property
    def slices(self) -> list[tuple[str, slice]]:
        """The block's slice of each flattened parameter, with the weight first."""
        rows = self.n_groups * self.n_preactivations
        bias = [] if self.bias is None else [(self.bias, slice(self.bias_start, self.bias_start + rows))]
        return [(self.parameter, slice(self.start, self.start + rows * self.n_features)), *bias]

    def gather(self, flat: Mapping[str, Tensor]) -> Tensor:
        """Return the block's matrices, (..., G, Z, D), from flattened parameters, (..., elements)."""
        weight, *bias = (flat[name][..., run] for name, run in self.slices)
        if self.transposed:
            weight = weight.unflatten(-1, (self.n_groups, self.n_features, self.n_preactivations)).mT
        else:
            weight = weight.unflatten(-1, (self.n_groups, self.n_preactivations, self.n_features))
        if not bias:
            return weight
        return torch.cat([weight, bias[0].unflatten(-1, (self.n_groups, self.n_preactivations, 1))], -1)

    def scatter(self, matrices: Tensor, flat: Mapping[str, Tensor]) -> None:
        """Write the block's matrices into flattened parameters. This is the inverse of `gather`."""
        weight, bias = matrices[..., : self.n_features], matrices[..., self.n_features :]
        for (name, run), part in zip(self.slices, (weight.mT if self.transposed else weight, bias), strict=False):
            flat[name][..., run] = part.flatten(-3)


def find_blocks(trace: Trace) -> list[Block]:
    """Divide a trace's parameters into blocks.

    A parameter has a Kronecker form if it is used only in products, whose matrices tile it. Any other is "flat".
    """
    sizes = {name: leaf.numel() for name, leaf in trace.leaves.items()}
    with_bias = _candidate_blocks(trace)
    without_bias = {
        name: {replace(block, bias=None, bias_start=0) for block in blocks}
        for name, blocks in with_bias.items()
        if all(block.parameter == name for block in blocks)
    }

    def tiles(name: str, blocks: set[Block]) -> bool:
        runs = sorted((run.start, run.stop) for block in blocks for owner, run in block.slices if owner == name)
        starts, stops = [start for start, _ in runs], [stop for _, stop in runs]
        return len(runs) == len(blocks) and [0, *stops] == [*starts, sizes[name]]

    weights = {name for name, blocks in without_bias.items() if tiles(name, blocks)}
    # A bias joins its weight only if neither is used without the other. Separating one pair can separate others.
    joined = {name for name, blocks in with_bias.items() if tiles(name, blocks)}

    def can_join(block: Block) -> bool:
        return block.parameter in weights and joined.issuperset(block.names)

    while separated := {name for name in joined if not all(map(can_join, with_bias[name]))}:
        joined -= separated

    result: list[Block] = []
    for name, size in sizes.items():
        if name in weights:
            result += sorted(with_bias[name] if name in joined else without_bias[name], key=lambda block: block.start)
        elif name not in joined and size:
            result.append(Block(name, "flat", 1, size, 1))
    return result


def _candidate_blocks(trace: Trace) -> dict[str, set[Block]]:
    """Return the blocks that each parameter is used in, leaving out the parameters that have any other use."""
    candidates: dict[str, set[Block]] = defaultdict(set)
    used_otherwise = set(trace.uncovered)
    for site in trace.sites:
        product = next((use for use in site.uses if isinstance(use, Product)), None)  # a site has at most one
        for use in site.uses:
            block = _block_of(trace, product) if product and (use is product or use is product.bias) else None
            location = trace.locate(use.weight)
            for name in [location.name] if location else trace.sources(use.weight):
                if block is not None and name in block.names:
                    candidates[name].add(block)
                else:
                    used_otherwise.add(name)
    return {name: blocks for name, blocks in candidates.items() if name not in used_otherwise}


def _block_of(trace: Trace, use: Product, *, biased: bool = True) -> Block | None:
    """Return the block that one product uses, or `None` if its weight is computed."""
    weight = trace.locate(use.weight)
    if weight is None:
        return None
    bias = None
    if biased and use.bias is not None and use.bias.weight.numel() == math.prod(use.shape[:2]):
        bias = trace.locate(use.bias.weight)
    bias_fields = (None, 0) if bias is None else (bias.name, bias.start)
    kind = "lookup" if use.lookup else "product"
    return Block(weight.name, kind, *use.shape, weight.start, use.transposed != weight.transposed, *bias_fields)


class JacobianSource(Protocol):
    """Anything that has a Jacobian for each block, such as `Jacobians` or BackPACK's results."""

    def of(self, block: Block) -> FactoredJacobian | EmbeddingJacobian | DenseJacobian | None:
        """Return the block's Jacobian, or `None` if the outputs do not depend on it."""


class Jacobians:
    """The gradients of each example of a trace for K cotangents, (K, P, C), block by block."""

    def __init__(self, trace: Trace, cotangents: Tensor):
        self._trace, self._cotangents = trace, cotangents
        at_uses, self._dense = trace.vjp(cotangents)
        self._uses: dict[str, list[UseGradient]] = defaultdict(list)
        for entry in at_uses:
            if entry.location is not None:
                self._uses[entry.location.name].append(entry)
                continue
            for name, part in trace.chain_rule(entry.use.weight, entry.use.dense(entry.gradient, entry.split)):
                self._dense[name] = self._dense[name] + part if name in self._dense else part

    def of(self, block: Block) -> FactoredJacobian | EmbeddingJacobian | DenseJacobian | None:
        """Return the block's Jacobian, as factors where it has them, or `None` if the outputs do not depend on it."""
        weight_uses, *bias_uses = (self._uses_within(name, run) for name, run in block.slices)
        has_dense_part = any(name in self._dense for name in block.names)
        if not (weight_uses or any(bias_uses) or has_dense_part):
            return None

        def is_the_block(use: Use) -> bool:
            return isinstance(use, Product) and block == _block_of(self._trace, use, biased=block.bias is not None)

        bias_goes_with_weight = all(len(uses) == len(weight_uses) for uses in bias_uses)
        if has_dense_part or not bias_goes_with_weight or not all(is_the_block(entry.use) for entry in weight_uses):
            return DenseJacobian(block.gather({name: self._flat(name) for name in block.names}).movedim(2, 1))
        # Several uses of one weight are like more positions of one use.
        parts: list[Any] = [
            entry.use.factors(entry.gradient, entry.split, biased=block.bias is not None)
            for entry in weight_uses
            if isinstance(entry.use, Product)
        ]
        gradients = _cat([part.preactivations for part in parts], 3)
        if block.kind == "lookup":
            return EmbeddingJacobian(gradients, _cat([part.indices for part in parts], 1), block.n_features)
        return FactoredJacobian(gradients, _cat([part.features for part in parts], 2))

    def _uses_within(self, name: str, run: slice) -> list[UseGradient]:
        """Return the uses that overlap a slice of a flattened parameter."""
        return [
            entry
            for entry in self._uses.get(name, ())
            if entry.location and run.start - entry.use.weight.numel() < entry.location.start < run.stop
        ]

    def _flat(self, name: str) -> Tensor:
        """Return the gradient in a whole parameter, (B, K, elements)."""
        size, total = self._trace.leaves[name].numel(), self._dense.get(name)
        for entry in self._uses.get(name, ()):
            assert entry.location is not None
            part, start = entry.use.dense(entry.gradient, entry.split), entry.location.start
            if entry.location.transposed:
                part = rearrange(part, "b k (row column) -> b k (column row)", row=len(entry.use.weight))
            if part.shape[-1] != size:
                part = F.pad(part, (start, size - start - part.shape[-1]))
            total = part if total is None else total + part
        return self._cotangents.new_zeros(self._trace.examples, len(self._cotangents), size) if total is None else total


def joined_jacobian(blocks: list[Block], source: JacobianSource) -> DenseJacobian | None:
    """Return the Jacobian in all the blocks laid end to end as one column, or `None` if it is zero."""
    parts = {
        block: rearrange(jacobian.dense(), "b g k z d -> b k (g z d)")
        for block in blocks
        if (jacobian := source.of(block)) is not None
    }
    if not parts:
        return None
    like = next(iter(parts.values()))
    columns = [parts[block] if block in parts else like.new_zeros(*like.shape[:2], block.size) for block in blocks]
    return DenseJacobian(torch.cat(columns, -1)[:, None, :, :, None])


def _cat(parts: list[Tensor], axis: int) -> Tensor:
    """Concatenate tensors, with no copy if there is only one."""
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)
