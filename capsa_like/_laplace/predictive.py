"""The linearised predictive: with θ ~ N(θ̂, Σ), the outputs are f(x) + J (θ − θ̂) ~ N(f(x), J Σ Jᵀ).

A call gives that Gaussian at each of P positions with C outputs, and the kernel averages the likelihood over it by the
`Link`. For a linear last layer, J Σ Jᵀ has a closed form in the features. For other layers there are two routes.
Backwards, one backward pass for each output gives each position's exact covariance. Forwards, each draw of the weights
takes one Jacobian-vector product, which is cheaper when a row has many outputs.

Each of the two predictors has its *trials*, which predict one sample of the data under many priors, for `prior.py`.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._autodiff.blocks import Block, Jacobians, joined_jacobian
from .._autodiff.head_jacobian import Linearised
from .._autodiff.jacobians import BlockBasis, Jacobian
from .._autodiff.last_layer import Capture, LastLayer
from .._autodiff.trace import Network, Trace
from .._autodiff.tracer import Tracer
from .._core.predictive import ByPositions, Draws, GaussianOutputs, Predictive, RowGroup, split_uncertainty
from .._data.batches import Batch
from .._data.targets import flat_targets
from .._errors import TooLargeError
from .._kernel.covariance import Covariance, DenseCovariance, EigenCovariance, matched_normal, safe_sqrt
from .._kernel.decomposition import Family
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.loss import orthogonal_to
from .._likelihoods.noise import squared_residuals
from .._model.early_layers import Site
from .._model.inputs import Inputs
from .._model.run import Runner
from .._model.task import FlatOutputs, Task
from .._runtime import budgets
from .._runtime.budgets import chunks, require_draws, require_free
from .._runtime.randomness import generator
from .posterior import Posterior
from .prior import Trial, trial_residuals

_FORMULA_VALUES = 6  # about how many the second-order formula holds at once for each logit
_TRIAL_DRAWS = 32
_ROWS_SHARING_DRAWS = 128
_MIN_TRIAL_ROWS = 64


@dataclass
class Link:
    """How Gaussian logits z become probabilities E[softmax(z)].

    "mc" averages over draws of z. "probit" takes none: `_kernel/gaussian.py` integrates each class's log odds.
    """

    name: str
    n_samples: int
    """The number of draws of each position's logits."""
    n_weight_draws: int
    """The number of draws of the weights, for `sample` and on the forward route."""
    seed: int
    stream: str = "link"
    _cached: tuple[Any, Tensor] | None = None

    def normal(self, size: int, like: Tensor) -> Tensor | None:
        """Return the standard normal draws that all positions share, (n_samples, size), or `None` for "probit"."""
        if self.name != "mc":
            return None
        key = size, like.device, like.dtype
        if (cached := self._cached) is None or cached[0] != key:
            what = f"n_samples={self.n_samples:,} of {size:,} outputs"
            require_free(64 * self.n_samples * size, like.device, what, 'Pass fewer, or link="probit".')
            with torch.inference_mode(False):
                normal = matched_normal(self.n_samples, size, generator(self.seed, self.stream))
                cached = self._cached = key, normal.to(like.dtype).to(like.device)
        return cached[1]


@dataclass(frozen=True)
class LastLayerPredictor:
    """The predictive of a posterior over a linear last layer. A call is one forward pass."""

    layer: LastLayer
    posterior: Posterior
    link: Link
    max_memory_gib: float

    def predictive(self, inputs: Inputs, sites: list[Site] | None, *, second_order: bool) -> Iterator[RowGroup]:
        """Yield the Gaussian for each group of rows, with what the stages read at the early layers `sites`."""
        return (self._row_group(captured, second_order) for captured in self.layer.captures(inputs, sites))

    def _row_group(self, captured: Capture, second_order: bool) -> RowGroup:
        rows, normal, cost_of_draws = captured.rows, None, 0
        factor = self.posterior.to(rows.outputs.dtype).factors[0]
        n_preactivations, cost = factor.variances.shape[1], rows.cost(1)
        # Each chunk reads all the weights' variances, so very many of those call for fewer chunks.
        is_large = sum(map(Tensor.numel, factor.variance_maps)) > budgets.HUGE_CHUNK
        budget = budgets.LARGE_CHUNK if is_large else budgets.CHUNK
        if second_order:  # the formula takes a chunk whole
            cost += n_preactivations * (_FORMULA_VALUES + (factor.variances.numel() if factor.joint else 0))
        elif self.layer.task.family is not Family.MOMENTS:
            normal, cost_of_draws = self.link.normal(n_preactivations, rows.outputs), rows.cost(self.link.n_samples)

        def at(positions: slice) -> GaussianOutputs:
            part = rows[positions]
            covariance = part.output_covariance(factor.preactivation_covariance(part.features, square=not second_order))
            return GaussianOutputs(part.outputs, covariance, normal, part.variance, cost_of_draws, second_order)

        predictive = ByPositions(at, rows.positions, cost, budget, device=rows.outputs.device)
        return RowGroup(captured.layout, predictive, captured.layer_outputs, rows.outputs)

    def sample(self, inputs: Inputs) -> Tensor:
        """Return the outputs under draws of the weights. Unlike a call's draws, these are correlated between rows."""
        count, groups = self.link.n_weight_draws, []
        for captured in self.layer.captures(inputs, exact=True):
            rows, posterior = captured.rows, self.posterior.to(captured.rows.outputs.dtype)
            require_draws(count, rows.outputs)
            source, draws = generator(self.link.seed, "weights", device=rows.outputs.device), []
            for part in chunks(count, cost=posterior.size, budget=budgets.HEAD_DRAWS):
                (changes,) = posterior.sample(part.stop - part.start, source)
                draws.append(rows.shifted(changes[:, 0]))
            groups.append(captured.layout.restore(torch.cat(draws)))
        return torch.cat(groups, 1)

    def covariance(self, inputs: Inputs) -> Tensor:
        """Return J Σ Jᵀ at each position, (..., C, C)."""
        groups = []
        for captured in self.layer.captures(inputs, exact=True):
            outputs = captured.rows.outputs
            _require_room_for_covariances(len(outputs), outputs.shape[1], outputs, self.max_memory_gib)
            root = _output_covariance(self.posterior.to(outputs.dtype), captured.rows).root()
            groups.append(captured.layout.restore_covariance(root @ root.mT))
        return torch.cat(groups)


class LastLayerTrials:
    """Trials on cached features, which need no pass through the model."""

    def __init__(self, rows: Linearised, n_preactivations: int, likelihood: Likelihood):
        self._likelihood, self._width = likelihood, n_preactivations
        self._draws_logits = likelihood.family is not Family.MOMENTS
        if self._draws_logits:
            per_row = _TRIAL_DRAWS * n_preactivations
            min_rows = max(_MIN_TRIAL_ROWS, min(2 * _ROWS_SHARING_DRAWS, budgets.WIDE_PRIOR_TRIAL // per_row))
            order = torch.randperm(len(rows), generator=generator(0, "thinning"), device="cpu")
            rows = rows[order[: max(budgets.PRIOR_TRIAL // per_row, min_rows)]]
        self._rows = rows.map(Tensor.double)

    def __call__(self, posterior: Posterior, noise: Tensor) -> Iterator[Trial]:
        source, size = generator(0, "prior"), _ROWS_SHARING_DRAWS if self._draws_logits else len(self._rows)
        for start in range(0, len(self._rows), size):
            group = self._rows[start : start + size]
            normal = matched_normal(_TRIAL_DRAWS, self._width, source).to(group.outputs) if self._draws_logits else None
            for rows in group.chunks(group.cost(1)):
                assert rows.targets is not None
                covariance = _output_covariance(posterior, rows)
                gaussian = GaussianOutputs(rows.outputs, covariance, normal, rows.variance, rows.cost(_TRIAL_DRAWS))
                labelled = rows.outputs.new_ones(len(rows), dtype=torch.bool)
                yield Trial(rows.outputs, rows.targets, labelled, split_uncertainty(gaussian, self._likelihood, noise))

    def residuals(self, posterior: Posterior, noise: Tensor) -> tuple[Tensor, Tensor]:
        parts = self._rows.chunks(self._rows.cost(1))
        return self._squared, noise + torch.cat([_output_covariance(posterior, rows).variances() for rows in parts])

    @functools.cached_property
    def _squared(self) -> Tensor:
        assert self._rows.targets is not None
        return squared_residuals(self._rows.outputs, self._rows.targets)


def _output_covariance(posterior: Posterior, rows: Linearised) -> Covariance:
    """Return J Σ Jᵀ at each position, for a posterior over the last layer."""
    return rows.output_covariance(posterior.factors[0].preactivation_covariance(rows.features))


class TracedBlocks:
    """The uncertain blocks of a model, with the tracer that finds their Jacobians and caches its plans."""

    def __init__(self, model: nn.Module, runner: Runner, task: Task, blocks: list[Block], *, joint: bool):
        """`joint` says that one factor of the posterior covers all blocks. Otherwise each block has a factor."""
        self.blocks, self.joint, self.task = blocks, joint, task
        names = {name for block in blocks for name in block.names}
        unfactored = {name for block in blocks if joint or block.kind == "flat" for name in block.names}
        self.tracer = Tracer(Network(model, runner, task, names, unfactored))

    def jacobians(self, trace: Trace, cotangents: Tensor) -> Iterator[Jacobian | None]:
        """Yield each factor's Jacobian along the cotangents (K, P, C), or `None` if the outputs ignore it."""
        jacobians = Jacobians(trace, cotangents)
        if self.joint:
            return iter([joined_jacobian(self.blocks, jacobians)])
        return map(jacobians.of, self.blocks)

    def by_parameter(self, vectors: Iterable[Tensor]) -> dict[str, Tensor]:
        """Rearrange S vectors in the weights, from (S, G, Z, D) for each factor to (S, elements) for each parameter."""
        if self.joint:
            (column,) = vectors
            vectors = column.flatten(1).split([block.size for block in self.blocks], 1)
        sizes: dict[str, int] = defaultdict(int)
        for block in self.blocks:
            for name, run in block.slices:
                sizes[name] = max(sizes[name], run.stop)
        flat: dict[str, Tensor] = {}
        for block, part in zip(self.blocks, vectors, strict=True):
            flat = flat or {name: part.new_empty(len(part), size) for name, size in sizes.items()}
            block.scatter(part.reshape(len(part), *block.shape), flat)
        return flat


@dataclass(frozen=True)
class NetworkPredictor:
    """The predictive of a posterior over any blocks of weights, by autodiff."""

    traced: TracedBlocks
    posterior: Posterior
    link: Link
    max_memory_gib: float = math.inf

    def predictive(self, inputs: Inputs) -> Iterator[RowGroup]:
        """Yield the predictive for each group of rows."""
        for _, flat, predictive in self.by_rows(inputs):
            yield RowGroup(flat.layout, predictive, model_outputs=flat.outputs)

    def by_rows(self, inputs: Inputs) -> Iterator[tuple[slice | None, FlatOutputs, Predictive]]:
        """Yield each group's rows, or `None` for all of them, with the model's outputs and the predictive."""
        task, posterior = self.traced.task, self.posterior_for(inputs)
        if self.link.name == "mc" and self.uses_forward_route(inputs):
            for rows, flat, changes in self._output_changes(inputs):
                yield rows, flat, _antithetic_draws(flat, changes)
            return
        for rows, trace in self.traced.tracer.traces(inputs, task.rank):
            along = self._covariance_along(posterior, trace, *_needed_directions(task, trace.flat_outputs.outputs))
            yield rows, trace.flat_outputs, self.gaussian(trace.flat_outputs, along)

    def sample(self, inputs: Inputs) -> Tensor:
        """Return the linearised outputs under draws of the weights."""
        groups = [flat.layout.restore(flat.outputs + changes) for _, flat, changes in self._output_changes(inputs)]
        return torch.cat(groups, 1)

    def covariance(self, inputs: Inputs) -> Tensor:
        """Return J Σ Jᵀ at each position, (..., C, C)."""
        tracer, n_outputs, posterior = self.traced.tracer, self.traced.task.n_outputs, self.posterior_for(inputs)
        positions, groups = tracer.plan(inputs).positions * (inputs.rows or 1), []
        _require_room_for_covariances(positions, n_outputs, posterior.factors[0].variances, self.max_memory_gib)
        for _, trace in tracer.traces(inputs, n_outputs):
            identity = _identity(trace.flat_outputs.outputs)
            matrices = self._covariance_along(posterior, trace, identity, len(identity))
            groups.append(trace.flat_outputs.layout.restore_covariance(matrices))
        return torch.cat(groups)

    def posterior_for(self, inputs: Inputs) -> Posterior:
        """Return the posterior in the type of the model's outputs for these inputs."""
        return self.posterior.to(self.traced.tracer.plan(inputs).dtype)

    def uses_forward_route(self, inputs: Inputs) -> bool:
        """Return whether a row has so many outputs that "mc" draws weights."""
        task, positions = self.traced.task, self.traced.tracer.plan(inputs).positions
        if task.family is Family.MOMENTS:
            return positions * task.n_outputs > budgets.BACKWARD_OUTPUTS
        return positions > 1 or task.n_outputs > budgets.BACKWARD_CLASSES

    def gaussian(self, flat: FlatOutputs, along: Tensor) -> GaussianOutputs:
        """Return the Gaussian around the outputs, from their covariances along `_needed_directions`."""
        task, outputs = self.traced.task, flat.outputs
        if task.family is Family.CATEGORICAL:
            covariance: Covariance = DenseCovariance(_needed_directions(task, outputs)[0].T @ _cholesky(along))
        else:
            covariance = EigenCovariance(None, safe_sqrt(along.view_as(outputs)), outputs.new_ones(()))
        n_outputs, normal = outputs.shape[1], None  # if the outputs are tokens, their number can differ from the fit's
        if task.family is not Family.MOMENTS:
            normal = self.link.normal(max(n_outputs, task.n_outputs), outputs)
        if normal is not None:
            normal = normal[:, : task.likelihood.rank(n_outputs)]
        return GaussianOutputs(outputs, covariance, normal, flat.variance)

    def _output_changes(self, inputs: Inputs) -> Iterator[tuple[slice | None, FlatOutputs, Tensor]]:
        """Yield J (θ − θ̂) for each group of rows, (S, P, C). The draws of θ do not depend on the inputs."""
        traced, posterior, count = self.traced, self.posterior_for(inputs), self.link.n_weight_draws
        plan = traced.tracer.plan(inputs)
        n_outputs = plan.positions * traced.task.n_outputs
        if (needed := 2 * count * n_outputs * plan.dtype.itemsize / 2**30) > self.max_memory_gib:
            raise TooLargeError(
                f"{count} draws of a row's {n_outputs:,} outputs need {needed:,.2f} GiB, and the limit is "
                f"{self.max_memory_gib:g}. Pass a smaller n_samples, layers='last', or a larger max_memory_gib."
            )
        for rows, tangents in traced.tracer.tangents(inputs, count):
            require_draws(count, tangents.flat_outputs.outputs)
            source = generator(self.link.seed, "weights", device=tangents.flat_outputs.outputs.device)
            changes = [
                tangents.jvp(traced.by_parameter(posterior.sample(part.stop - part.start, source)))
                for part in chunks(count, cost=posterior.size, budget=budgets.NETWORK_DRAWS)
            ]
            yield rows, tangents.flat_outputs, torch.cat(changes)

    def _covariance_along(self, posterior: Posterior, trace: Trace, directions: Tensor, size: int) -> Tensor:
        """Return J Σ Jᵀ along the directions (R, C) at each position, in runs of `size`: (P·R / size, size, size)."""
        outputs = trace.flat_outputs.outputs
        if not (positions := len(outputs) // trace.examples):
            return outputs.new_zeros(0, size, size)
        parts, by_position = [], directions.expand(trace.examples, positions, -1, -1)
        for runs in chunks(positions * len(directions) // size, cost=size * trace.width, budget=budgets.TRACE):
            cotangents = single_cotangents(by_position, slice(runs.start * size, runs.stop * size))
            total = outputs.new_zeros(trace.examples, runs.stop - runs.start, size, size)
            for factor, jacobian in zip(posterior.factors, self.traced.jacobians(trace, cotangents), strict=True):
                if jacobian is not None:
                    total = total + factor.output_covariance(jacobian, size)
            parts.append(total)
        return torch.cat(parts, 1).flatten(0, 1)


class _CachedRows(NamedTuple):
    rows: slice | None
    flat: FlatOutputs
    jacobians: list[Jacobian | None]
    """Each factor's Jacobian, in its eigenbasis."""


class NetworkTrials:
    """Trials on a sample of examples, for the posteriors of one GGN.

    Unless it is joint, they share their eigenvectors. So as many Jacobians as fit are cached in that basis, and a
    second trial only reweights them, with no pass through the model.
    """

    def __init__(self, traced: TracedBlocks, batches: list[Batch]):
        self._traced, self._batches, self._task = traced, batches, traced.task
        self._link = Link("mc", n_samples=64, n_weight_draws=16, seed=0, stream="prior")
        self._cache: dict[int, list[_CachedRows] | None] = {}
        self._room = budgets.CACHED_JACOBIANS

    def __call__(self, posterior: Posterior, noise: Tensor) -> Iterator[Trial]:
        predictor = NetworkPredictor(self._traced, posterior, self._link)
        for index, batch in enumerate(self._batches):
            if index not in self._cache:
                self._cache[index] = self._jacobians(predictor, batch.inputs)
            cached = self._cache[index]
            groups = predictor.by_rows(batch.inputs) if cached is None else self._reweighted(predictor, cached)
            for rows, flat, predictive in groups:
                targets, labelled = flat_targets(self._task, batch if rows is None else batch.select(rows), flat)
                yield Trial(
                    flat.outputs, targets, labelled, split_uncertainty(predictive, self._task.likelihood, noise)
                )

    def residuals(self, posterior: Posterior, noise: Tensor) -> tuple[Tensor, Tensor]:
        return trial_residuals(self(posterior, noise))

    def _jacobians(self, predictor: NetworkPredictor, inputs: Inputs) -> list[_CachedRows] | None:
        """Return a batch's Jacobians, or `None` if they cannot be cached."""
        traced, plan = self._traced, self._traced.tracer.plan(inputs)
        if predictor.uses_forward_route(inputs) or plan.positions > 1 or plan.axes is None or traced.joint:
            return None
        needed = (inputs.rows or 1) * self._task.n_outputs * (plan.width + plan.reused)
        if not plan.by_row or needed > self._room:
            return None
        self._room -= needed
        cached = []
        for rows, trace in traced.tracer.traces(inputs, self._task.rank):
            outputs = trace.flat_outputs.outputs
            if len(outputs) != trace.examples:
                return None
            directions, _ = _needed_directions(self._task, outputs)
            cotangents = directions[:, None].repeat(1, len(outputs), 1)
            pairs = zip(traced.jacobians(trace, cotangents), predictor.posterior.factors, strict=True)
            rotated = [None if jacobian is None else jacobian.in_basis(factor.basis) for jacobian, factor in pairs]
            cached.append(_CachedRows(rows, trace.flat_outputs, rotated))
        return cached

    def _reweighted(
        self, predictor: NetworkPredictor, cached: list[_CachedRows]
    ) -> Iterator[tuple[slice | None, FlatOutputs, Predictive]]:
        for rows, flat, jacobians in cached:
            directions, size = _needed_directions(self._task, flat.outputs)
            along = flat.outputs.new_zeros(len(flat.outputs), len(directions) // size, size, size)
            for jacobian, factor in zip(jacobians, predictor.posterior.factors, strict=True):
                if jacobian is not None:
                    along += jacobian.output_covariance(BlockBasis(), factor.variances, size)
            yield rows, flat, predictor.gaussian(flat, along.flatten(0, 1))


def _needed_directions(task: Task, outputs: Tensor) -> tuple[Tensor, int]:
    """Return the directions (R, C) along which a position's variances are needed, and how many of them covary.

    Only differences of logits matter. Leaving their mean out saves a pass, and the rounding of its variance.
    """
    if task.family is not Family.CATEGORICAL:
        return _identity(outputs), 1
    return _contrasts(outputs.shape[1], outputs.dtype, outputs.device), outputs.shape[1] - 1


def single_cotangents(directions: Tensor, part: slice) -> Tensor:
    """Return a part of the cotangents (T·R, B·T, C) that each hold one of the directions (B, T, R, C) of an example."""
    _, positions, count, _ = directions.shape
    if positions == 1:
        return directions[:, 0, part].transpose(0, 1).contiguous()
    numbers = torch.arange(part.start, part.stop, device=directions.device)
    is_here = torch.arange(positions, device=directions.device) == numbers[:, None] // count
    return (is_here[:, None, :, None] * directions[:, :, numbers % count].movedim(2, 0)).flatten(1, 2)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _contrasts(classes: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return orthonormal directions that each sum to 0, (C − 1, C)."""
    uniform = torch.full((classes,), classes**-0.5, dtype=dtype, device=device)
    return orthogonal_to(uniform, torch.eye(classes - 1, dtype=dtype, device=device))


def _identity(outputs: Tensor) -> Tensor:
    return torch.eye(outputs.shape[1], dtype=outputs.dtype, device=outputs.device)


def _cholesky(matrices: Tensor) -> Tensor:
    """Factorise with jitter. Rounding can make a singular covariance indefinite, by up to 1% under TF32."""
    exact = matrices.double()
    diagonal = torch.diag_embed(exact.diagonal(dim1=1, dim2=2).detach() + 1e-280)
    rounding = torch.finfo(matrices.dtype).eps * (32 + 4 * matrices.shape[-1])
    failed = torch.linalg.cholesky_ex(exact.detach() + rounding * diagonal).info[:, None, None] != 0
    root, info = torch.linalg.cholesky_ex(exact + (rounding + 0.01 * failed.double()) * diagonal)
    return root.masked_fill(info[:, None, None] != 0, torch.nan).to(matrices.dtype)


def _antithetic_draws(flat: FlatOutputs, changes: Tensor) -> ByPositions:
    """Use each change together with its negative, so that the draws' mean is exact."""
    outputs, variance = flat.outputs, flat.variance

    def at(part: slice) -> Draws:
        draws = outputs[part] + torch.cat([changes[:, part], -changes[:, part]])
        return Draws(draws, ["posterior"], None if variance is None else variance[part])

    return ByPositions(at, len(outputs), 2 * len(changes) * outputs.shape[1], device=outputs.device)


def _require_room_for_covariances(positions: int, n_outputs: int, like: Tensor, limit: float) -> None:
    if (needed := 3 * positions * n_outputs**2 * like.element_size() / 2**30) > limit:
        raise TooLargeError(
            f"{positions:,} covariances of {n_outputs:,} outputs need {needed:,.2f} GiB, and the limit is {limit:g}. "
            "Pass fewer rows or a larger max_memory_gib, or use sample."
        )
    what = f"The covariance of {n_outputs:,} outputs at {positions:,} positions"
    require_free(needed * 2**30, like.device, what, "Pass fewer rows, or use sample.")
