"""The outputs' distribution under a posterior, by one of two routes.

Backwards: one backward pass for each output gives each position's exact covariance. Forwards: one pass for each
draw of the weights, which is cheaper when a row has many outputs.

Cotangents v with Σ vvᵀ = Λ, so that the squared gradients of the outputs along them sum to the curvature.

An example gets one for each output, or, if it has many, a few with random signs, for which the sum is Λ on average.
For Kronecker factors, each example after the first ones gets just one with random signs: a sampled Fisher. Its errors
cancel because G pools all examples; an entry of a diagonal can rest on a few. Signs on a root of Λ err far less than
labels drawn from the model, which a confident one nearly always draws the same. None of this depends on the batch or
on ignored positions.

A finished curvature, and the posterior and evidence that it gives under a prior precision δ for each block.

`scale` multiplies H, which is how a change in the regression noise reaches it.

A Gaussian over the chosen parameters, as independent factors.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .._autodiff.blocks import Block, Jacobians, joined_jacobian
from .._autodiff.jacobians import BlockBasis, Jacobian
from .._autodiff.trace import Trace
from .._autodiff.tracer import Tracer
from .._core.fit import by_folder
from .._core.predictive import ByPositions, Draws, GaussianOutputs, Predictive
from .._errors import TooLargeError
from .._kernel.covariance import Covariance, DenseCovariance, EigenCovariance, safe_sqrt
from .._kernel.decomposition import Family
from .._likelihoods.loss import OutputHessian, orthogonal_to
from .._model.inputs import Inputs
from .._model.task import FlatOutputs, Task
from .._runtime import budgets, registry
from .._runtime.budgets import chunks, require_draws
from .._runtime.randomness import generator
from .curvatures import eigh
from .prior import Spectrum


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


class NetworkCurvature(Protocol):
    spectrum: Spectrum

    def posterior(self, deltas: Sequence[float], scale: float) -> NetworkPosterior: ...

    def log_determinant(self, deltas: Sequence[float], scale: float) -> float:
        """log det (I + H / δ)"""

    def best_precisions(self, squared_norms: Sequence[float], scale: float) -> list[float]:
        """The δs that maximise the evidence. A block that the data says nothing about takes the common best."""


class BlockDiagonal:
    """Blocks that are independent of each other."""

    def __init__(self, blocks: Sequence[Block], eigen: Sequence[tuple[BlockBasis, Tensor]]):
        self._blocks, self._eigen = blocks, eigen
        self._spectra = [Spectrum.of(values) for _, values in eigen]
        self.spectrum = Spectrum.join(self._spectra)

    def posterior(self, deltas: Sequence[float], scale: float) -> NetworkPosterior:
        parts = zip(self._blocks, self._eigen, deltas, strict=True)
        return NetworkPosterior(
            [Factor([b], False, basis, (scale * h).add_(d).reciprocal_()) for b, (basis, h), d in parts]
        )

    def log_determinant(self, deltas: Sequence[float], scale: float) -> float:
        return sum(spectrum.log_determinant(d / scale) for spectrum, d in zip(self._spectra, deltas, strict=True))

    def best_precisions(self, squared_norms: Sequence[float], scale: float) -> list[float]:
        common = self.spectrum.scaled(scale).best_precision(sum(squared_norms))
        return [
            spectrum.scaled(scale).best_precision(norm) if norm and spectrum.values.any() else common
            for spectrum, norm in zip(self._spectra, squared_norms, strict=True)
        ]


class DenseCurvature:
    """One matrix over all blocks."""

    def __init__(
        self, blocks: Sequence[Block], matrix: Tensor, prior_scale: Sequence[Tensor | None], dtype: torch.dtype
    ):
        self._blocks, self._dtype = list(blocks), dtype
        ones = [matrix.new_ones(block.shape) for block in blocks]
        self._prior_scale = torch.cat(
            [(o if u is None else o * u).flatten() for o, u in zip(ones, prior_scale, strict=True)]
        )
        self._matrix = matrix.mul_(self._prior_scale).mul_(self._prior_scale[:, None])
        self._values, self._vectors = eigh(self._matrix)
        self.spectrum = Spectrum.of(self._values)

    def posterior(self, deltas: Sequence[float], scale: float) -> NetworkPosterior:
        std, values, vectors = self._whitened(deltas)
        basis = BlockBasis((self._prior_scale * std).to(self._dtype)[None, :, None], vectors.to(self._dtype)[None])
        return NetworkPosterior(
            [Factor(self._blocks, True, basis, (1 / (scale * values + 1)).to(self._dtype)[None, :, None])]
        )

    def log_determinant(self, deltas: Sequence[float], scale: float) -> float:
        return float((scale * self._whitened(deltas)[1]).log1p().sum())

    def best_precisions(self, squared_norms: Sequence[float], scale: float) -> list[float]:
        """MacKay's iteration: δ ← the parameters of the block that the data determines / its ‖θ‖²."""
        deltas = [self.spectrum.scaled(scale).best_precision(sum(squared_norms))] * len(self._blocks)
        for _ in range(100):
            _, values, vectors = self._whitened(deltas)
            shares = (vectors.square() @ (scale * values / (scale * values + 1))).split([b.size for b in self._blocks])
            known = zip(torch.stack([share.sum() for share in shares]).tolist(), squared_norms, deltas, strict=True)
            deltas, old = [count / norm if norm and count > 1e-9 else delta for count, norm, delta in known], deltas
            if all(math.isclose(new, delta, rel_tol=1e-4) for new, delta in zip(deltas, old, strict=True)):
                break
        return deltas

    def _whitened(self, deltas: Sequence[float]) -> tuple[Tensor, Tensor, Tensor]:
        """The prior's std, and the eigenvalues and eigenvectors of H in units of it."""
        std = torch.cat(
            [self._prior_scale.new_full((b.size,), d**-0.5) for b, d in zip(self._blocks, deltas, strict=True)]
        )
        if len(set(deltas)) == 1:
            return std, self._values / deltas[0], self._vectors
        return (std, *eigh(std[:, None] * self._matrix * std))


PROBES = 10


def one_at_a_time(directions: Tensor, part: slice) -> Tensor:
    """Of R directions at each of T positions, (B, T, R, C): a part of the cotangents (T·R, B·T, C) that hold one."""
    _, positions, count, _ = directions.shape
    if positions == 1:
        return directions[:, 0, part].transpose(0, 1).contiguous()
    numbers = torch.arange(part.start, part.stop, device=directions.device)
    here = torch.arange(positions, device=directions.device) == numbers[:, None] // count
    return (here[:, None, :, None] * directions[:, :, numbers % count].movedim(2, 0)).flatten(1, 2)


class Probes:
    def __init__(self, task: Task, n_parameters: int, seed: int, *, always_exact: bool):
        self._task, self._n_parameters, self._always_exact = task, n_parameters, always_exact
        self._seed = seed

    def restart(self, process: int, *, pooled: bool) -> None:
        """Before each pass over the data. Each process has signs of its own. `pooled`: it sums Kronecker factors."""
        self._source = generator(self._seed, "probes", *[process] * (process > 0))
        self._seen, self._thins = 0, pooled and not self._always_exact

    def expected(self, outputs: int) -> int:
        """How many cotangents the next example is likely to get."""
        return min(PROBES, outputs) if not self._thins or self._seen < budgets.EXACT_EXAMPLES else 1

    def numbers(self, keep: Tensor) -> list[int]:
        """For the next examples: 0 for one that is summed in full or has no label, and then 1, 2, 3 and so on."""
        labelled = keep.any(1).cpu()
        past = (self._seen + labelled.cumsum(0) - budgets.EXACT_EXAMPLES).clamp(min=0)
        return (past * labelled * self._thins).tolist()

    def cotangents(self, outputs: Tensor, hessian: OutputHessian, keep: Tensor, most: int) -> Iterator[Tensor]:
        """(K, P, C), at most `most` at a time. `keep` is (B, positions each), and marks those with a label."""
        free = self._task.likelihood.rank(outputs.shape[-1])
        counts, late = keep.sum(1).cpu(), torch.tensor(self.numbers(keep), device="cpu") > 0
        self._seen += int(counts.count_nonzero())
        exact = torch.tensor([self._is_exact(count, free) for count in counts.tolist()], device="cpu")
        probes = torch.where(late, 1, PROBES * ~exact)
        total = int(torch.where(probes > 0, probes, counts * free).max())
        signs = self._signs(probes, keep, free)
        # Which cotangent serves each output of an exact example.
        slots = (keep.cumsum(1) - 1)[..., None] * free + torch.arange(free, device=keep.device)
        slots = slots.masked_fill(~keep[..., None] | (probes > 0).to(keep.device)[:, None, None], -1)
        scale = probes.clamp(min=1).to(outputs).rsqrt()[:, None, None]
        for part in chunks(total, cost=1, budget=most):
            numbers = torch.arange(part.start, part.stop, device=keep.device)
            plain = (slots == numbers[:, None, None, None]).to(outputs.dtype)
            plain[: len(signs[part])] += signs[part].to(outputs) * scale
            yield hessian.root_times(plain.flatten(1, 2))

    def _signs(self, probes: Tensor, keep: Tensor, free: int) -> Tensor:
        """(the most probes, B, positions, free), drawn example by example, with 0 where there is no probe or label."""
        wanted = (torch.arange(int(probes.max()), device="cpu") < probes[:, None])[:, :, None] & keep.cpu()[:, None]
        signs = torch.zeros(*wanted.shape, free, dtype=torch.int8, device="cpu")
        size = int(wanted.sum()), free
        signs[wanted] = 2 * torch.randint(2, size, generator=self._source, dtype=torch.int8, device="cpu") - 1
        return signs.transpose(0, 1)

    def _is_exact(self, positions: int, free: int) -> bool:
        cheap = positions * free <= PROBES or positions**2 * free * self._n_parameters <= budgets.EXACT_GGN
        return cheap or self._always_exact


@dataclass(frozen=True)
class Link:
    """How a call averages over the outputs' distribution."""

    normal: Tensor | None
    """The standard draws of "mc" on the backward route, (S, at least C). `None` for "probit"."""
    n_draws: int
    """Of the weights, on the forward route."""
    seed: int


@dataclass(frozen=True)
class Predictor:
    tracer: Tracer
    posterior: NetworkPosterior
    max_memory_gib: float = math.inf

    def predictive(self, inputs: Inputs, link: Link) -> Iterator[tuple[slice | None, FlatOutputs, Predictive]]:
        """For each group of rows, with the model's own outputs."""
        task = self.tracer.network.task
        if link.normal is not None and self.goes_forwards(inputs):
            for rows, reading, moves in self.moves(inputs, link.n_draws, link.seed):
                yield rows, reading, _mirrored(reading, moves)
            return
        for rows, trace in self.tracer.traces(inputs, task.rank):
            along = self._covariance(trace, *directions_of(task, trace.reading.outputs))
            yield rows, trace.reading, gaussian(task, trace.reading, along, link)

    def goes_forwards(self, inputs: Inputs) -> bool:
        """Whether a row has so many outputs that "mc" draws weights."""
        task, positions = self.tracer.network.task, self.tracer.plan(inputs).positions
        if task.family is Family.MOMENTS:
            return positions * task.n_outputs > budgets.BACKWARD_OUTPUTS
        return positions > 1 or task.n_outputs > budgets.BACKWARD_CLASSES

    def moves(self, inputs: Inputs, count: int, seed: int) -> Iterator[tuple[slice | None, FlatOutputs, Tensor]]:
        """How the outputs move under `count` draws of the weights, (S, P, C). The draws ignore the inputs."""
        plan = self.tracer.plan(inputs)
        outputs = plan.positions * self.tracer.network.task.n_outputs
        if (needed := 2 * count * outputs * plan.dtype.itemsize / 2**30) > self.max_memory_gib:
            raise TooLargeError(
                f"{count} draws of a row's {outputs:,} outputs need {needed:,.2f} GiB, and the limit is "
                f"{self.max_memory_gib:g}. Pass a smaller n_samples, layers='last', or a larger max_memory_gib."
            )
        for rows, tangents in self.tracer.tangents(inputs, count):
            require_draws(count, tangents.reading.outputs)
            source = generator(seed, "weights", device=tangents.reading.outputs.device)
            parts = chunks(count, cost=self.posterior.size, budget=budgets.NETWORK_DRAWS)
            moves = [tangents.jvp(self.posterior.changes(part.stop - part.start, source)) for part in parts]
            yield rows, tangents.reading, torch.cat(moves)

    def covariances(self, inputs: Inputs) -> Iterator[tuple[FlatOutputs, Tensor]]:
        """(P, C, C) for each group of rows."""
        for _, trace in self.tracer.traces(inputs, self.tracer.network.task.n_outputs):
            yield (
                trace.reading,
                self._covariance(trace, _identity(trace.reading.outputs), trace.reading.outputs.shape[1]),
            )

    def _covariance(self, trace: Trace, directions: Tensor, size: int) -> Tensor:
        """Of each position's outputs along the directions (R, C), in runs of `size`: (P·R / size, size, size)."""
        outputs = trace.reading.outputs
        if not (positions := len(outputs) // trace.examples):
            return outputs.new_zeros(0, size, size)
        parts, everywhere = [], directions.expand(trace.examples, positions, -1, -1)
        for part in chunks(positions * len(directions) // size, cost=size * trace.width, budget=budgets.TRACE):
            jacobians = Jacobians(trace, one_at_a_time(everywhere, slice(part.start * size, part.stop * size)))
            zero = outputs.new_zeros(trace.examples, part.stop - part.start, size, size)
            parts.append(zero + self.posterior.covariance(jacobians, size))
        return torch.cat(parts, 1).flatten(0, 1)


def directions_of(task: Task, outputs: Tensor) -> tuple[Tensor, int]:
    """The directions (R, C) along which a position's variances are needed, and how many of them covary.

    Only differences of logits matter. Leaving their mean out saves a pass, and the rounding of its variance.
    """
    if task.family is not Family.CATEGORICAL:
        return _identity(outputs), 1
    return _contrasts(outputs.shape[1], outputs.dtype, outputs.device), outputs.shape[1] - 1


def gaussian(task: Task, reading: FlatOutputs, along: Tensor, link: Link) -> GaussianOutputs:
    """From the covariances along `directions_of`."""
    outputs = reading.outputs
    if task.family is Family.CATEGORICAL:
        covariance: Covariance = DenseCovariance(directions_of(task, outputs)[0].T @ _root(along))
    else:
        covariance = EigenCovariance(None, safe_sqrt(along.view_as(outputs)), outputs.new_ones(()))
    normal = None if link.normal is None else link.normal[:, : task.likelihood.rank(outputs.shape[1])].to(outputs)
    return GaussianOutputs(outputs, covariance, normal, reading.variance)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _contrasts(classes: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(C − 1, C): orthonormal, and each sums to 0."""
    uniform = torch.full((classes,), classes**-0.5, dtype=dtype, device=device)
    return orthogonal_to(uniform, torch.eye(classes - 1, dtype=dtype, device=device))


def _root(matrices: Tensor) -> Tensor:
    """Cholesky factors. Rounding can make a singular covariance indefinite, by up to 1% if products are in TF32."""
    exact = matrices.double()
    diagonal = torch.diag_embed(exact.diagonal(dim1=1, dim2=2).detach() + 1e-280)
    rounding = torch.finfo(matrices.dtype).eps * (32 + 4 * matrices.shape[-1])
    failed = torch.linalg.cholesky_ex(exact.detach() + rounding * diagonal).info[:, None, None] != 0
    root, info = torch.linalg.cholesky_ex(exact + (rounding + 0.01 * failed.double()) * diagonal)
    return root.masked_fill(info[:, None, None] != 0, torch.nan).to(matrices.dtype)


def _identity(outputs: Tensor) -> Tensor:
    return torch.eye(outputs.shape[1], dtype=outputs.dtype, device=outputs.device)


def _mirrored(reading: FlatOutputs, moves: Tensor) -> ByPositions:
    """Each draw is used with its mirror image, so the draws' mean is exact."""
    outputs, variance = reading.outputs, reading.variance

    def at(part: slice) -> Draws:
        draws = outputs[part] + torch.cat([moves[:, part], -moves[:, part]])
        return Draws(draws, ["posterior"], None if variance is None else variance[part])

    return ByPositions(at, len(outputs), 2 * len(moves) * outputs.shape[1])
