"""Divide the chosen parameters into blocks, and find each block's Jacobian in a trace."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime import registry
from .._runtime.state import stored
from .jacobians import DenseJacobian, EmbeddingJacobian, FactoredJacobian
from .rules import Product, Use
from .trace import Place, Pulled, Trace


@stored("block")
@registry.stored_as("name", "kind", "groups", "results", "features", "start", "transposed", "bias", "bias_start")
@dataclass(frozen=True)
class Block:
    """A run of one parameter's elements as matrices (G, Z, D), with the bias as a last column if it has one."""

    name: str
    kind: str
    """"product", "lookup", or "flat" for a whole parameter with no Kronecker form, which is one column."""
    groups: int
    preactivations: int
    features: int
    start: int = 0
    transposed: bool = False
    bias: str | None = None
    bias_start: int = 0

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.groups, self.preactivations, self.features + (self.bias is not None)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def names(self) -> list[str]:
        return [self.name] if self.bias is None else [self.name, self.bias]

    @property
    def runs(self) -> list[tuple[str, slice]]:
        """Its elements in each flattened parameter."""
        rows = self.groups * self.preactivations
        bias = [] if self.bias is None else [(self.bias, slice(self.bias_start, self.bias_start + rows))]
        return [(self.name, slice(self.start, self.start + rows * self.features)), *bias]

    def gather(self, flat: Mapping[str, Tensor]) -> Tensor:
        """(..., elements) by parameter -> (..., G, Z, D)"""
        weight, *bias = (flat[name][..., run] for name, run in self.runs)
        if self.transposed:
            weight = weight.unflatten(-1, (self.groups, self.features, self.preactivations)).mT
        else:
            weight = weight.unflatten(-1, (self.groups, self.preactivations, self.features))
        return torch.cat([weight, bias[0].unflatten(-1, (self.groups, self.preactivations, 1))], -1) if bias else weight

    def scatter(self, matrices: Tensor, flat: Mapping[str, Tensor]) -> None:
        """The inverse of `gather`."""
        weight, bias = matrices[..., : self.features], matrices[..., self.features :]
        for (name, run), part in zip(self.runs, (weight.mT if self.transposed else weight, bias), strict=False):
            flat[name][..., run] = part.flatten(-3)


def find_blocks(trace: Trace) -> list[Block]:
    """A parameter has a Kronecker form if it is used in products alone, and their matrices tile it."""
    forms: dict[str, set[Block | None]] = defaultdict(set)
    for name in trace.unruled:
        forms[name].add(None)
    for site in trace.sites:
        products = [use for use in site.uses if isinstance(use, Product)]
        blocks = [_block(trace, use) for use in products]
        for use in site.uses:
            place = trace.place(use.weight)
            owner = next((b for p, b in zip(products, blocks, strict=True) if use is p or use is p.bias), None)
            for name in [place.name] if place else trace.sources(use.weight):
                forms[name].add(owner if owner is not None and name in owner.names else None)
    sizes = {name: leaf.numel() for name, leaf in trace.leaves.items()}

    def tiled(name: str, blocks: list[Block | None]) -> bool:
        runs = sorted((run.start, run.stop) for b in blocks if b is not None for own, run in b.runs if own == name)
        edges = [0, *(stop for _, stop in runs)]
        return len(runs) == len(blocks) and edges == [*(start for start, _ in runs), sizes[name]]

    def bare(name: str) -> set[Block | None]:
        return {None if b is None or b.name != name else replace(b, bias=None, bias_start=0) for b in forms[name]}

    weights = {name for name in sizes if tiled(name, list(bare(name)))}
    joined = {name for name in sizes if tiled(name, list(forms[name])) and (name in weights or None not in forms[name])}
    # A bias joins its weight only if neither is used without the other.
    while loose := {
        n for n in joined if any(b and not (b.name in weights and joined >= set(b.names)) for b in forms[n])
    }:
        joined -= loose
    found: list[Block] = []
    for name, size in sizes.items():
        if name in weights:
            found += sorted(filter(None, forms[name] if name in joined else bare(name)), key=lambda block: block.start)
        elif name not in joined and size:
            found.append(Block(name, "flat", 1, size, 1))
    return found


def _block(trace: Trace, use: Product, *, biased: bool = True) -> Block | None:
    place = trace.place(use.weight)
    if place is None:
        return None
    bias = trace.place(use.bias.weight) if use.bias and use.bias.weight.numel() == math.prod(use.shape[:2]) else None
    joined = (bias.name, bias.start) if bias and biased else (None, 0)
    kind = "lookup" if use.lookup else "product"
    return Block(place.name, kind, *use.shape, place.start, use.transposed != place.flipped, *joined)


class Source(Protocol):
    def of(self, block: Block) -> FactoredJacobian | EmbeddingJacobian | DenseJacobian | None:
        """The block's Jacobian, or `None` if the outputs do not depend on it."""


class Jacobians:
    """The gradients of K outputs of each example of a trace, block by block."""

    def __init__(self, trace: Trace, cotangents: Tensor):
        """`cotangents` is (K, P, C)."""
        self._trace, self._like = trace, cotangents
        pulled, self._dense = trace.vjp(cotangents)
        self._uses: dict[str, list[Pulled]] = defaultdict(list)
        for one in pulled:
            if one.place is not None:
                self._uses[one.place.name].append(one)
                continue
            for name, part in trace.chain(one.use.weight, one.use.dense(one.gradient, one.split)):
                self._dense[name] = self._dense[name] + part if name in self._dense else part

    def of(self, block: Block) -> FactoredJacobian | EmbeddingJacobian | DenseJacobian | None:
        weights, *biases = (self._within(name, run) for name, run in block.runs)
        loose = any(name in self._dense for name in block.names)
        if not (weights or any(biases) or loose):
            return None
        if loose or not self._is_factored(block, weights, biases):
            return DenseJacobian(block.gather({name: self._flat(name) for name in block.names}).movedim(2, 1))
        parts = [
            one.use.factors(one.gradient, one.split, biased=bool(biases))
            for one in weights
            if isinstance(one.use, Product)
        ]
        preactivations = _join([part.preactivations for part in parts], 3)
        if block.kind == "lookup":
            return EmbeddingJacobian(
                preactivations, _join([p.indices for p in parts if isinstance(p, EmbeddingJacobian)], 1), block.features
            )
        features = _join([part.features for part in parts if isinstance(part, FactoredJacobian)], 2)
        return FactoredJacobian(preactivations, features)

    def _within(self, name: str, run: slice) -> list[Pulled]:
        return [
            one
            for one in self._uses.get(name, ())
            if one.place and one.place.start < run.stop and one.place.start + one.use.weight.numel() > run.start
        ]

    def _is_factored(self, block: Block, weights: list[Pulled], biases: list[list[Pulled]]) -> bool:
        def fits(use: Use) -> bool:
            return isinstance(use, Product) and block == _block(self._trace, use, biased=bool(biases))

        return all(fits(one.use) for one in weights) and all(len(uses) == len(weights) for uses in biases)

    def _flat(self, name: str) -> Tensor:
        """(B, K, elements)"""
        size, total = self._trace.leaves[name].numel(), self._dense.get(name)
        for one in self._uses.get(name, ()):
            part = _placed(one.use.dense(one.gradient, one.split), one.use.weight, one.place, size)
            total = part if total is None else total + part
        return self._like.new_zeros(self._trace.examples, len(self._like), size) if total is None else total


def _placed(gradients: Tensor, weight: Tensor, place: Place | None, size: int) -> Tensor:
    assert place is not None
    if place.flipped:
        gradients = gradients.unflatten(-1, weight.shape).mT.flatten(2)
    return gradients if weight.numel() == size else F.pad(gradients, (place.start, size - place.start - weight.numel()))


def _join(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def joined_jacobian(blocks: list[Block], jacobians: Source) -> DenseJacobian | None:
    """Of blocks laid end to end, as one column."""
    parts = [None if (own := jacobians.of(block)) is None else own.dense().movedim(1, 2).flatten(2) for block in blocks]
    like = next((part for part in parts if part is not None), None)
    if like is None:
        return None
    filled = [like.new_zeros(*like.shape[:2], b.size) if p is None else p for b, p in zip(blocks, parts, strict=True)]
    return DenseJacobian(torch.cat(filled, -1)[:, None, :, :, None])
