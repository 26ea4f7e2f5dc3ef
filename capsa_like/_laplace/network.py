"""Laplace on any set of parameters, which needs the gradients of the outputs.

Gradients in any parameters, from the traces that Laplace takes.

From data to a posterior: the passes, the prior and the regression noise.

Trials of posteriors over many layers, for the automatic prior and the regression noise.

The scale on which the prior acts, so that an automatic one ignores the units and the zero point of a target.

Rescaling a regression target rescales one row of the last layer, and shifting it moves that row's bias. So each row
is measured against its own size, and the bias does not count towards ‖θ‖².
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._autodiff.blocks import Block, Jacobians, find_blocks
from .._autodiff.head_search import find_last_layer
from .._autodiff.jacobians import BlockBasis, Jacobian
from .._autodiff.trace import Network, Trace
from .._autodiff.tracer import Tracer
from .._core.fit import Fit
from .._core.predictive import Draws, Predictive, RowGroup, split
from .._data.batches import Batch
from .._data.data import Data
from .._data.inspection import require_repeatable
from .._data.targets import flat_targets
from .._errors import DataError, ModelError, OptionError, warn
from .._kernel.covariance import matched_normal
from .._likelihoods.noise import solve_noise
from .._model.committee import Committee
from .._model.functional_copy import alias, functional_copy, require_whole
from .._model.inputs import Inputs
from .._model.parameters import members, parameters_of, select
from .._model.run import Runner, alike
from .._model.task import FlatOutputs, Task
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.randomness import generator
from .curvatures import CURVATURES, EKFAC
from .engine import Engine, Gradients, Group, Piece, Settings, directions, loss_gradients
from .network_passes import BackpackPasses, Passes, PassStatistics
from .network_posterior import (
    Factor,
    Link,
    NetworkCurvature,
    NetworkPosterior,
    Predictor,
    directions_of,
    gaussian,
    one_at_a_time,
)
from .prior import PriorTuner, Trial, Trials, guard_criterion, residuals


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


Rows = tuple[slice | None, FlatOutputs, Predictive]


class _Kept(NamedTuple):
    rows: slice | None
    reading: FlatOutputs
    jacobians: list[Jacobian | None]
    """Of each factor, in its eigenbasis."""


class NetworkTrials:
    """On a sample of examples, with the same draws each time, for the posteriors of one curvature.

    Unless it is joint, they share their eigenvectors. So as many Jacobians as fit are kept in that basis, and a
    second trial only weighs them anew, with no pass through the model.
    """

    def __init__(self, tracer: Tracer, batches: list[Batch]):
        self._tracer, self._batches, self._task = tracer, batches, tracer.network.task
        size = min(self._task.n_outputs, budgets.BACKWARD_CLASSES)
        self._link = Link(matched_normal(64, size, generator(0, "prior")), 16, 0)
        self._kept: dict[int, list[_Kept] | None] = {}
        self._room = budgets.KEPT_JACOBIANS

    def __call__(self, posterior: NetworkPosterior, noise: Tensor) -> Iterator[Trial]:
        predictor = Predictor(self._tracer, posterior)
        for number, batch in enumerate(self._batches):
            if number not in self._kept:
                self._kept[number] = self._keep(predictor, batch)
            kept = self._kept[number]
            groups = predictor.predictive(batch.inputs, self._link) if kept is None else self._weigh(kept, posterior)
            for rows, reading, predictive in groups:
                targets, keep = flat_targets(self._task, batch if rows is None else batch.select(rows), reading)
                yield Trial(reading.outputs, targets, keep, split(predictive, self._task.likelihood, noise))

    def _keep(self, predictor: Predictor, batch: Batch) -> list[_Kept] | None:
        plan, factors = self._tracer.plan(batch.inputs), predictor.posterior.factors
        if predictor.goes_forwards(batch.inputs) or plan.positions > 1 or plan.axes is None or factors[0].joint:
            return None
        needed = (batch.inputs.rows or 1) * self._task.n_outputs * (plan.width + plan.reused)
        if not plan.by_row or needed > self._room:
            return None
        self._room -= needed
        kept = []
        for rows, trace in self._tracer.traces(batch.inputs, self._task.rank):
            outputs = trace.reading.outputs
            if len(outputs) != trace.examples:
                return None
            jacobians = Jacobians(trace, directions_of(self._task, outputs)[0][:, None].repeat(1, len(outputs), 1))
            own = [one.in_basis(f.basis) if (one := f.jacobian(jacobians)) else None for f in factors]
            kept.append(_Kept(rows, trace.reading, own))
        return kept

    def _weigh(self, kept: list[_Kept], posterior: NetworkPosterior) -> Iterator[Rows]:
        for rows, reading, jacobians in kept:
            directions, size = directions_of(self._task, reading.outputs)
            along = reading.outputs.new_zeros(len(reading.outputs), len(directions) // size, size, size)
            for own, factor in zip(jacobians, posterior.factors, strict=True):
                along += 0 if own is None else own.gram(BlockBasis(), factor.variances, size)
            yield rows, reading, gaussian(self._task, reading, along.flatten(0, 1), self._link)


_NOISE_ROUNDS = 4
_STEP = 0.3
_GUESS = 30.0  # times the evidence's δ, which is about where the guard stops on a classifier


@dataclass(frozen=True)
class NetworkSolution:
    posterior: NetworkPosterior
    deltas: list[float]
    """For each block's weights, divided by their prior scale."""
    noise: Tensor
    log_evidence: float


def learn(
    passes: Passes,
    data: Data,
    validation: Data | None,
    prior: list[float] | str | None,
    noise: Tensor | None,
    squared_norms: Callable[[], list[float]],
) -> NetworkSolution:
    """`squared_norms` gives each block's, once a pass has shown which blocks the outputs depend on."""
    task = passes.tracer.network.task
    finds_noise = task.likelihood.fits_noise and noise is None
    held_out = None if validation is None else passes.statistics(validation)
    if finds_noise and task.n_outputs > 1:  # how much each output counts in the curvature depends on its noise
        if not data.repeats:
            raise DataError(
                "A second pass over the training data is needed to find the noise of several outputs, but it can be "
                "read only once. Pass noise_std, or a DataLoader, a Dataset or a list of batches."
            )
        noise = (held_out or passes.statistics(data)).mean_squared
    summed_at = passes.like.new_ones(task.n_outputs, dtype=torch.float64) if noise is None else noise
    for _ in range(_NOISE_ROUNDS):
        curvature, statistics = passes.curvature(data, summed_at)
        solver = _Solver(passes, curvature, squared_norms(), statistics, held_out, summed_at, finds_noise)
        solution = solver.solve(prior)
        found = data.ranks.first("the noise", solution.noise)
        drift = (found / summed_at).log()
        if float(drift.max() - drift.min()) < 0.01:
            break
        summed_at = found
    return solution


@dataclass(frozen=True)
class _Solver:
    passes: Passes
    curvature: NetworkCurvature
    squared_norms: Sequence[float]
    training: PassStatistics
    held_out: PassStatistics | None
    summed_at: Tensor
    """The noise that the curvature was summed with."""
    finds_noise: bool

    def solve(self, prior: list[float] | str | None) -> NetworkSolution:
        judged = self.held_out or self.training
        noise = judged.mean_squared if self.finds_noise else self.summed_at
        rule = self._rule(prior, noise)
        if self.finds_noise:
            noise = self._settle(rule, judged)
        scale = self._scale(noise)
        deltas = rule(scale)
        penalty = sum(delta * norm for delta, norm in zip(deltas, self.squared_norms, strict=True))
        evidence = self.training.log_likelihood(noise) - (penalty + self.curvature.log_determinant(deltas, scale)) / 2
        return NetworkSolution(self.curvature.posterior(deltas, scale), deltas, noise, evidence)

    def _scale(self, noise: Tensor) -> float:
        return math.exp(float((self.summed_at / noise).log().mean()))

    def _rule(self, prior: list[float] | str | None, noise: Tensor) -> Callable[[float], list[float]]:
        """Each block's δ, given the scale of the curvature."""
        blocks, curvature, norms = len(self.squared_norms), self.curvature, self.squared_norms
        if isinstance(prior, list):
            # In place of δ = 0: the least that hides the rounding in directions without curvature.
            floor = (1e-12 if self.passes.like.dtype == torch.float64 else 1e-6) * float(
                curvature.spectrum.values.max()
            )
            return lambda scale: [delta or floor * scale + 1e-30 for delta in prior]
        if prior == "evidence_per_layer":
            return lambda scale: curvature.best_precisions(norms, scale)
        if prior == "evidence":
            return lambda scale: [curvature.spectrum.scaled(scale).best_precision(sum(norms))] * blocks
        ratio = self._automatic(noise) / self._scale(noise)
        return lambda scale: [ratio * scale] * blocks

    def _automatic(self, noise: Tensor) -> float:
        scale, task = self._scale(noise), self.passes.tracer.network.task

        def trials(statistics: PassStatistics) -> Trials:
            under, blocks = NetworkTrials(self.passes.tracer, statistics.sample()), len(self.squared_norms)
            return lambda delta: under(self.curvature.posterior([delta] * blocks, scale), noise)

        tuner, guess = PriorTuner(task, _STEP, self.finds_noise), 1.0 if task.likelihood.in_target_units else _GUESS
        evidence = self.curvature.spectrum.scaled(scale).best_precision(sum(self.squared_norms))
        delta = tuner.guarded(evidence, trials(self.training), self.training.count, guess=guess)
        return delta if self.held_out is None else tuner.validated(delta, trials(self.held_out))

    def _settle(self, rule: Callable[[float], list[float]], judged: PassStatistics) -> Tensor:
        trials = NetworkTrials(self.passes.tracer, judged.sample())

        def misfit(noise: Tensor) -> Tensor:
            """The whole pass gives the residuals' size, and the sample only how `total` varies with them."""
            posterior = self.curvature.posterior(rule(scale := self._scale(noise)), scale)
            squared, total = residuals(trials(posterior, noise))
            return ((squared / total).nanmean(0) * judged.mean_squared / squared.nanmean(0)).nan_to_num(1)

        return solve_noise(judged.mean_squared, misfit, tolerance=1e-4)


@dataclass(frozen=True)
class NetworkGradients:
    tracer: Tracer
    posterior: NetworkPosterior
    noise: Tensor | None
    statistics: PassStatistics | None = None

    def sampling(self, seed: int, data: Data) -> "NetworkGradients":
        return replace(
            self, statistics=PassStatistics(self.tracer.network.task, data, seed, budgets.GUARDED_NETWORK_POSITIONS)
        )

    def guard_criterion(self, steps: list[Tensor]) -> float:
        assert self.statistics is not None
        network, task = self.tracer.network, self.tracer.network.task
        committee = Committee(network.model, network.runner, task, self.members(steps))

        def trial_of(batch: Batch) -> Trial:
            own, (draws,) = network.read(functional_copy(network.model), batch.inputs), committee.read(batch.inputs)
            out = split(Draws(draws.outputs, ["bootstrap"], own.variance), task.likelihood, self.noise)
            return Trial(own.outputs, *flat_targets(task, batch, own), out)

        return guard_criterion(map(trial_of, self.statistics.sample()), self.statistics.count, task.likelihood)

    def members(self, steps: list[Tensor]) -> list[dict[str, Tensor]]:
        """θ̂ + each step."""
        trained, flat = parameters_of(self.tracer.network.model), self.posterior.by_parameter(steps)
        moved = {n: step.view(-1, *trained[n].shape).add_(trained[n].to(step.device)) for n, step in flat.items()}
        return [{name: each[member] for name, each in moved.items()} for member in range(len(steps[0]))]

    def zeros(self, count: int) -> list[Tensor]:
        return [factor.variances.new_zeros(count, *factor.variances.shape) for factor in self.posterior.factors]

    def of_examples(self, data: Data) -> Iterator[tuple[Batch, Iterable[Piece]]]:
        data.split_for(self.tracer.network.model, self.tracer.network.runner)
        for batch in data:
            yield batch, self._pieces(batch)
        if self.statistics:
            self.statistics.merge()

    def _pieces(self, batch: Batch) -> Iterator[Piece]:
        """One backward pass serves all the examples that a trace tells apart. The others take one each."""
        task = self.tracer.network.task
        for rows, trace in self.tracer.traces(batch.inputs, 1):
            part, reading = batch if rows is None else batch.select(rows), trace.reading
            targets, keep = flat_targets(task, part, reading)
            if self.statistics:
                self.statistics.note(part, reading, by_row=rows is not None and self.tracer.plan(batch.inputs).by_row)
            noise = self.noise if reading.variance is None else reading.variance
            slope = (keep[:, None] * loss_gradients(task, reading.outputs, targets, noise)).to(reading.outputs.dtype)
            owners = part.owners(len(keep)).view(trace.examples, -1)
            if (owners == owners[:, :1]).all():
                yield owners[:, :1], self._jacobians(trace, slope[None])
                continue
            each = owners.unique()
            for some in chunks(len(each), cost=trace.width, budget=budgets.TRACE):
                own = (each[some, None] == owners.flatten()).to(slope)
                yield each[some].expand(trace.examples, -1), self._jacobians(trace, own[..., None] * slope)

    def _jacobians(self, trace: Trace, cotangents: Tensor) -> Iterator[Jacobian | None]:
        jacobians = Jacobians(trace, cotangents)
        return (factor.jacobian(jacobians) for factor in self.posterior.factors)

    def of_outputs(self, inputs: Inputs) -> list[Tensor]:
        task, parts = self.tracer.network.task, []
        for _, trace in self.tracer.traces(inputs, task.n_outputs):
            outputs = trace.reading.outputs
            along = directions(task, outputs, trace.reading.layout.shape[0]).to(outputs)
            along = along.unflatten(0, (trace.examples, -1))  # (B, positions each, R, C)
            positions, rank = along.shape[1:3]
            vectors = [one.unflatten(0, (trace.examples, -1)) for one in self.zeros(len(outputs) * rank)]
            for some in chunks(positions * rank, cost=trace.width, budget=budgets.TRACE):
                for one, jacobian in zip(vectors, self._jacobians(trace, one_at_a_time(along, some)), strict=True):
                    if jacobian is not None:
                        one[:, some] = jacobian.dense().transpose(1, 2)
            parts.append([one.flatten(0, 1) for one in vectors])
        return parts[0] if len(parts) == 1 else list(map(torch.cat, zip(*parts, strict=True)))

    def solve(self, vectors: list[Tensor]) -> list[Tensor]:
        return [factor.solve(one) for factor, one in zip(self.posterior.factors, vectors, strict=True)]


class NetworkLaplace(Engine):
    def __init__(self, model: nn.Module, runner: Runner, settings: Settings):
        super().__init__(model, runner, settings)
        self._ready: tuple[Fit, Predictor] | None = None

    def learn(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> Fit:
        layers = self.settings.layers
        return self.learn_on(select(self.model, [""] if layers == "all" else layers), task, data, validation, noise)

    def learn_on(
        self, names: Sequence[str], task: Task, data: Data, validation: Data | None, noise: Tensor | None
    ) -> Fit:
        require_whole(self.model, "Laplace or influence on more than a linear last layer")
        settings, network = self.settings, Network(self.model, self.runner, task, frozenset(names))
        inputs = data.preview()[0].inputs
        require_repeatable(self.model, self.runner, inputs)
        few = Tracer(network).few(inputs)
        trace = Trace(network, few)
        blocks, like = find_blocks(trace), trace.reading.outputs.new_zeros(())
        structure = settings.curvature or self._default_curvature(blocks, trace, data, like)
        self.require_room(
            structure,
            f"over {sum(block.size for block in blocks):,} parameters",
            lambda curvature: CURVATURES[curvature].peak_bytes(blocks, like.element_size()),
            "fewer layers",
        )
        self._check_gradients(network, few, trace.reached())
        weights = {name: leaf.detach().flatten().to(like) for name, leaf in trace.leaves.items()}
        prior = settings.prior_precision
        relative = task.likelihood.in_target_units and not isinstance(prior, float | dict)
        prior_scale: list[Tensor | None] = (
            head_prior_scales(blocks, weights, self._head(few)) if relative else [None] * len(blocks)
        )
        kind = BackpackPasses if settings.backend == "backpack" else Passes
        exact = settings.fisher == "exact" or settings.backend == "backpack" or CURVATURES[structure].joint
        tracer = self._tracer(task, blocks, structure)
        passes = kind(tracer, blocks, prior_scale, structure, settings.seed, like, exact=exact)

        def squared_norms() -> list[float]:
            pairs = zip(blocks, prior_scale, strict=True)
            return [squared_norm(block, weights, own) * (block.name in passes.reached) for block, own in pairs]

        given = self._given_precisions(blocks, prior) if isinstance(prior, float | dict) else prior
        solution = learn(passes, data, validation, given, noise, squared_norms)
        tensors, factors = solution.posterior.stored()
        precisions = [delta / _size(own) ** 2 for delta, own in zip(solution.deltas, prior_scale, strict=True)]
        tensors["precision"] = like.new_tensor(precisions, dtype=torch.float64)
        unreached = sorted(set(names) - passes.reached)
        metadata = {"factors": factors, "unreached": unreached, "log_evidence": solution.log_evidence}
        metadata["curvature"] = structure
        return Fit(task, solution.noise if task.likelihood.fits_noise else None, tensors, metadata)

    def _default_curvature(self, blocks: list[Block], trace: Trace, data: Data, like: Tensor) -> str:
        """The most exact that is cheap. EKFAC takes a second pass, and the dense one a gradient for every output."""
        size, single = sum(block.size for block in blocks), trace.reading.layout.one_a_row
        if size <= budgets.DENSE_PARAMETERS and single:
            return "full"
        fits = EKFAC.peak_bytes(blocks, like.element_size()) <= self.settings.max_memory_gib * 2**30
        return "ekfac" if size <= budgets.EKFAC_PARAMETERS and fits and data.repeats else "kfac"

    def _tracer(self, task: Task, blocks: list[Block], curvature: str) -> Tracer:
        dense = [block for block in blocks if block.kind == "flat" or CURVATURES[curvature].joint]
        names, flat = ({name for block in some for name in block.names} for some in (blocks, dense))
        return Tracer(Network(self.model, self.runner, task, names, flat))

    def _head(self, inputs: Inputs) -> list[str]:
        try:
            return find_last_layer(self.model, self.runner, inputs).parameters
        except ModelError:  # it has no linear layer
            return []

    def _check_gradients(self, network: Network, inputs: Inputs, reached: set[str]) -> None:
        """A parameter without a gradient is harmless if it is unused. Changing it tells."""
        if not reached:
            raise ModelError(
                f"The model's output has no gradient in the parameters of layers={self.settings.layers!r}. "
                "They are unused, or no_grad, detach or TorchScript hides them. Name other layers."
            )
        hidden = sorted(set(network.names) - reached)
        if not hidden:
            return

        def changed(name: str, tensor: Tensor) -> Tensor:
            return 1.5 * tensor.detach() + 0.1 if name in hidden else alias(name, tensor)

        modules = functional_copy(self.model), functional_copy(self.model, substitute=changed)
        before, after = (self.runner(module, inputs).output for module in modules)
        if not alike(before, after):
            warn(
                f"The output has no gradient in {hidden[:5]}{' and others' * (len(hidden) > 5)}, though it depends on "
                "some of them, so they count as certain. Remove the no_grad or detach that hides them, or freeze them."
            )

    def _given_precisions(self, blocks: list[Block], prior: float | dict[str, float]) -> list[float]:
        """Where the names of a dict overlap, the smallest layer wins."""
        if not isinstance(prior, dict):
            return [prior] * len(blocks)
        layers = sorted(zip(members(self.model, prior), prior.values(), strict=True), key=lambda pair: -len(pair[0]))
        own = {name: delta for names, delta in layers for name in names}
        if missing := [name for block in blocks for name in block.names if name not in own]:
            raise OptionError(
                f'prior_precision has no value for {missing[:5]}. Add their layers, or "" for all others.'
            )
        if split := next((block for block in blocks if len({own[name] for name in block.names}) > 1), None):
            raise OptionError(f"{split.name} and {split.bias} share one prior, but prior_precision gives them two.")
        return [own[block.name] for block in blocks]

    def _predictor(self, fit: Fit, inputs: Inputs) -> Predictor:
        """Kept between calls, with the plans that its tracer has made."""
        ready = self._ready
        if ready is None or ready[0] is not fit:
            posterior = NetworkPosterior.load(fit.tensors, fit.metadata["factors"])
            tracer = self._tracer(fit.task, posterior.blocks, fit.metadata["curvature"])
            ready = fit, Predictor(tracer, posterior, self.settings.max_memory_gib)
        if (dtype := ready[1].tracer.plan(inputs).dtype) != ready[1].posterior.factors[0].variances.dtype:
            with torch.inference_mode(False):
                tensors = {name: tensor.to(dtype) for name, tensor in fit.tensors.items()}
            ready = fit, replace(ready[1], posterior=NetworkPosterior.load(tensors, fit.metadata["factors"]))
        self._ready = ready
        return ready[1]

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup]:
        predictor, settings = self._predictor(fit, inputs), self.settings
        link = Link(None, settings.n_samples, settings.seed)
        if settings.link == "mc":
            size = min(fit.task.n_outputs, budgets.BACKWARD_CLASSES)
            link = replace(link, normal=self.shared_normal(size, predictor.posterior.factors[0].variances))
        for _, reading, predictive in predictor.predictive(inputs, link):
            yield RowGroup(reading.layout, predictive, model_outputs=reading.outputs)

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        parts = self._predictor(fit, inputs).moves(inputs, self.settings.n_samples, self.settings.seed)
        return torch.cat([reading.layout.restore(reading.outputs + moves) for _, reading, moves in parts], 1)

    def covariance(self, inputs: Inputs, fit: Fit) -> Tensor:
        predictor = self._predictor(fit, inputs)
        plan = predictor.tracer.plan(inputs)
        self.require_covariances(plan.positions * (inputs.rows or 1), fit.task.n_outputs, plan.dtype)
        parts = predictor.covariances(inputs)
        return torch.cat([reading.layout.restore_covariance(matrices) for reading, matrices in parts])

    def gradients(self, fit: Fit, data: Data) -> Gradients:
        predictor = self._predictor(fit, data.preview()[0].inputs)
        return NetworkGradients(predictor.tracer, predictor.posterior, fit.noise)

    def with_scaled_prior(self, fit: Fit, factor: float) -> Fit:
        def stiffer(own: Factor, precision: float) -> Factor:
            return replace(own, variances=1 / (1 / own.variances + (factor - 1) * _delta(own, precision)))

        precision, factors = (
            fit.tensors["precision"],
            NetworkPosterior.load(fit.tensors, fit.metadata["factors"]).factors,
        )
        tensors = NetworkPosterior(list(map(stiffer, factors, precision.tolist()))).stored()[0]
        return replace(fit, tensors=tensors | {"precision": factor * precision})

    def perturb(self, fit: Fit, gradients: list[Tensor], normal: Callable[[Tensor], Tensor]) -> None:
        factors = NetworkPosterior.load(fit.tensors, fit.metadata["factors"]).factors
        for own, factor, precision in zip(gradients, factors, fit.tensors["precision"].tolist(), strict=False):
            prior_scale = factor.basis.prior_scale
            own += _delta(factor, precision) ** 0.5 * normal(own) / (1 if prior_scale is None else prior_scale)

    def groups(self, fit: Fit) -> list[Group]:
        posterior, sizes = (
            NetworkPosterior.load(fit.tensors, fit.metadata["factors"]),
            {n: p.numel() for n, p in parameters_of(self.model).items()},
        )
        precisions = fit.tensors["precision"].tolist()
        found: list[Group] = []
        for factor in posterior.factors:
            held = sum(t.nbytes for t in (*vars(factor.basis).values(), factor.variances) if t is not None)
            for block in factor.blocks:
                whole = block.runs[0][1] == slice(0, sizes[block.name])
                rows = "" if whole else f" from element {block.start}"
                bias = "" if block.bias is None else f", {block.bias}"
                unreached = "; no gradient in fit" * (block.name in fit.metadata["unreached"])
                share = held * block.size // factor.variances.numel()
                found.append(
                    Group(
                        block.name + rows + bias,
                        CURVATURES[fit.metadata["curvature"]].describe(block) + unreached,
                        block.size,
                        share,
                        precisions[len(found)],
                    )
                )
        return found


def _delta(factor: Factor, precision: float) -> float:
    """The prior precision in a factor's own units, which for a joint one are those of δ."""
    return 1.0 if factor.joint else precision * _size(factor.basis.prior_scale) ** 2


def _size(prior_scale: Tensor | None) -> float:
    return 1.0 if prior_scale is None else float(prior_scale.log().mean().exp())
