"""Collect the GGN of any parameters, by autodiff.

For cotangents v with Σ vvᵀ = Λ, the gradients Jᵀv of the outputs give H = Σ (Jᵀv)(Jᵀv)ᵀ. A trace runs B examples with P
positions in all through the model, and each backward pass pulls back one cotangent (P, C) for all of them at once.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._autodiff.blocks import Block, Jacobians, find_blocks
from .._autodiff.head_search import find_last_layer
from .._autodiff.trace import Network, Trace
from .._autodiff.tracer import Tracer
from .._data.batches import Batch
from .._data.checks import NO_RESIDUALS, OutputChecks
from .._data.data import Data, Role
from .._data.inspection import require_repeatable
from .._data.targets import flat_targets
from .._errors import DataError, ModelError, OptionError, warn
from .._likelihoods.gaussian import log_likelihood
from .._likelihoods.loss import OutputHessian
from .._likelihoods.noise import mse_from_sums, squared_residuals
from .._model.functional_copy import alias, functional_copy, require_full_weights
from .._model.inputs import Inputs
from .._model.parameters import parameters_by_layer
from .._model.run import Runner, nearly_equal
from .._model.task import FlatOutputs, Task
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.randomness import Reservoir, generator, numpy_stream
from .._runtime.state import map_tensors, stored
from .._runtime.torch_private import tree_map
from .backpack import Backpack
from .curvatures import CURVATURES, EKFAC, KFAC, Curvature
from .posterior import GGN, LaplaceState
from .predictive import NetworkTrials, TracedBlocks
from .prior import Collected, Prior, Search, Solution

PROBES = 10  # the random cotangents of an example that has many outputs
_CLASSIFIER_GUESS = 30.0  # the guard starts at this multiple of the evidence's δ, which is about where it ends
_NOISE_DRIFT = 0.01  # the change in the ratios between the outputs' noises that calls for another pass
_MIN_SAMPLED_EXAMPLES = 16
_TRIAL_BATCH = 256


@stored("network laplace")
@dataclass(frozen=True)
class NetworkState(LaplaceState):
    """A posterior with one factor for each of these blocks, or one joint factor for all of them."""

    blocks: list[Block]
    unreached: list[str]
    """The parameters that had no gradient in `fit`."""


class NetworkCollector:
    """Makes the passes over the data for the named parameters."""

    def __init__(
        self, model: nn.Module, runner: Runner, task: Task, names: Sequence[str], data: Data, options: Mapping[str, Any]
    ):
        """Trace a few rows to divide the parameters into blocks. `options` are those of `LaplaceWrapper`."""
        require_full_weights(model, "Laplace or influence on more than a linear last layer")
        self.model, self.runner, self.task, self.names, self.options = model, runner, task, names, options
        inputs, network = data.preview()[0].inputs, Network(model, runner, task, frozenset(names))
        require_repeatable(model, runner, inputs)
        self._few_rows = Tracer(network).dry_run_inputs(inputs)
        self._trace = Trace(network, self._few_rows)
        self.blocks = find_blocks(self._trace)
        self.like = self._trace.flat_outputs.outputs.new_zeros(())  # it has the device and the type of the statistics
        self.size = sum(block.size for block in self.blocks)
        self.description = f"over {self.size:,} parameters"
        self.curvature = CURVATURES[options["curvature"] or self._default_curvature(data)]
        self.traced = TracedBlocks(model, runner, task, self.blocks, joint=self.curvature.joint)
        self._backpack = Backpack(model, task, self.blocks) if options["backend"] == "backpack" else None

    def _default_curvature(self, data: Data) -> str:
        """Return the most exact structure that is cheap. EKFAC takes two passes, and "full" every output's gradient."""
        if self.size <= budgets.DENSE_PARAMETERS and self._trace.flat_outputs.layout.one_position_per_row:
            return "full"
        has_room = self.peak_bytes(EKFAC) <= self.options["max_memory_gib"] * 2**30
        return "ekfac" if self.size <= budgets.EKFAC_PARAMETERS and has_room and data.is_repeatable else "kfac"

    def peak_bytes(self, curvature: type[Curvature]) -> int:
        return curvature.peak_bytes(self.blocks, self.like.element_size())

    def collect(self, data: Data, validation: Data | None, noise: Tensor | None) -> Collected:
        """Sample the validation data, and sum the GGN over the training data."""
        self._check_gradients()
        prior, estimates_noise = self._prior(), self.task.likelihood.fits_noise and noise is None
        held_out = None if validation is None else self._pass_without_gradients(validation)
        if estimates_noise and self.task.n_outputs > 1:  # each output's weight in H depends on its noise
            if not data.is_repeatable:
                raise DataError(
                    "A second pass over the training data is needed to find the noise of several outputs, but it can "
                    "be read only once. Pass noise_std, or a DataLoader, a Dataset or a list of batches."
                )
            noise = (held_out or self._pass_without_gradients(data)).mse
        if noise is None:
            noise = self.like.new_ones(self.task.n_outputs, dtype=torch.float64)
        return self.collect_with_noise(noise, data, held_out, prior, estimates_noise)

    def collect_with_noise(
        self, noise: Tensor, data: Data, held_out: "PassStatistics | None", prior: Prior, estimates_noise: bool
    ) -> Collected:
        """Sum and diagonalise H under this noise."""
        curvature, training = self.curvature, self._new_statistics(data)
        scales = [self._joined_prior_scale()] if curvature.joint else list(map(self.prior_scales.get, self.blocks))
        sums = curvature.for_blocks(self.blocks, self.like)
        reached = self._accumulate(sums, data, noise, training)
        # Popping frees each sum as soon as it has been used.
        if issubclass(curvature, EKFAC):
            sums = data.ranks.from_rank_zero(
                "the basis", [curvature.second_pass(sums.pop(0), scale) for scale in scales]
            )
            reached |= self._accumulate(sums, data, noise, None)
        eigens = [sums.pop(0).eigen(scale) for scale in scales]
        guess = 1.0 if self.task.likelihood.in_target_units else _CLASSIFIER_GUESS
        return _CollectedNetwork(
            task=self.task,
            prior=prior,
            search=Search(grid_step=0.3, noise_tolerance=1e-4, noise_only_rescales=True, first_guess=guess),
            squared_norms=[self._squared_norm(block) if block.parameter in reached else 0.0 for block in self.blocks],
            noise=(held_out or training).mse if estimates_noise else noise,
            estimates_noise=estimates_noise,
            n_positions=training.count,
            has_validation=held_out is not None,
            training_residuals=training.residuals,
            validation_residuals=NO_RESIDUALS if held_out is None else held_out.residuals,
            collector=self,
            data=data,
            ggn_as_summed=curvature.decomposition(
                eigens, scales, [block.size for block in self.blocks], self.like.dtype
            ),
            summed_noise=noise,
            training=training,
            held_out=held_out,
            reached=reached,
        )

    def _accumulate(
        self, sums: Sequence[Curvature], data: Data, noise: Tensor, statistics: "PassStatistics | None"
    ) -> set[str]:
        """Add one pass to `sums` and `statistics`, and return the parameters that some output depended on."""
        task, tracer, reached = self.task, self.traced.tracer, set[str]()
        kronecker = [curvature for curvature in sums if isinstance(curvature, KFAC)]
        exact = self.options["fisher"] == "exact" or self._backpack is not None or self.curvature.joint
        probes = _Probes(self.model, task, self.options["seed"], data.ranks.rank, exact=exact, pooled=bool(kronecker))
        for batch in data:
            by_row = tracer.plan(batch.inputs).by_row
            for rows, trace in tracer.traces(batch.inputs, probes.expected(), gated=bool(kronecker)):
                part, flat = batch if rows is None else batch.select(rows), trace.flat_outputs
                if statistics is None:
                    targets, labelled = flat_targets(task, part, flat)
                else:
                    targets, labelled = statistics.add(part, flat, by_row=by_row and rows is not None)
                if not labelled.any():
                    continue
                reached |= trace.reached()
                if kronecker:
                    _add_inputs(kronecker, trace, labelled, probes.sampled(labelled.view(trace.examples, -1)))
                variance = noise.to(flat.outputs) if flat.variance is None else flat.variance
                hessian = task.loss.hessian(flat.outputs, targets, variance)
                present = labelled[:, None] & ~targets.isnan()
                add_natively = partial(_add_jacobians, probes, trace, present, hessian)
                if self._backpack is None:
                    add_natively(sums)
                else:
                    self._backpack.add(sums, part.inputs, flat.layout, present, hessian, add_natively)
        if statistics is not None:
            statistics.finish()
        self.curvature.merge(sums, data.ranks)
        return set(data.ranks.gather_lists("the parameters", reached))

    def _pass_without_gradients(self, data: Data) -> "PassStatistics":
        """Run the model over the data for its statistics alone."""
        tracer, statistics = self.traced.tracer, self._new_statistics(data)
        data.split_for(self.model, self.runner)
        for batch in data:
            by_row = tracer.plan(batch.inputs).by_row
            statistics.add(batch, tracer.network.read(functional_copy(self.model), batch.inputs), by_row=by_row)
        statistics.finish()
        return statistics

    def _new_statistics(self, data: Data) -> "PassStatistics":
        """Return empty statistics, whose sample is smaller for many outputs and larger for validation data."""
        positions = min(max(budgets.SAMPLED_OUTPUTS // self.task.rank, 256), 1024)
        if data.role is not Role.TRAINING:
            positions *= 4
        return PassStatistics(self.task, data, self.options["seed"], positions)

    def _check_gradients(self) -> None:
        """Warn of parameters that have no gradient although changing them changes the output."""
        if not (reached := self._trace.reached()):
            raise ModelError(
                f"The model's output has no gradient in the parameters of layers={self.options['layers']!r}. "
                "They are unused, or no_grad, detach or TorchScript hides them. Name other layers."
            )
        if not (hidden := sorted(set(self.names) - reached)):
            return

        def changed(name: str, tensor: Tensor) -> Tensor:
            return 1.5 * tensor.detach() + 0.1 if name in hidden else alias(name, tensor)

        modules = functional_copy(self.model), functional_copy(self.model, substitute=changed)
        before, after = (self.runner(module, self._few_rows).output for module in modules)
        if not nearly_equal(before, after):
            listed = f"{hidden[:5]} and others" if len(hidden) > 5 else hidden
            warn(
                f"The output has no gradient in {listed}, though it depends on some of them, so they count as "
                "certain. Remove the no_grad or detach that hides them, or freeze them."
            )

    def _prior(self) -> Prior:
        """Return the prior, with a given δ listed for each block. Where a dict's layers overlap, the smallest wins."""
        prior = self.options["prior_precision"]
        if not isinstance(prior, dict):
            return [prior] * len(self.blocks) if isinstance(prior, float) else prior
        layers = zip(parameters_by_layer(self.model, prior), prior.values(), strict=True)
        deltas = {name: delta for names, delta in sorted(layers, key=lambda layer: -len(layer[0])) for name in names}
        if missing := [name for block in self.blocks for name in block.names if name not in deltas]:
            raise OptionError(
                f'prior_precision has no value for {missing[:5]}. Add their layers, or "" for all others.'
            )
        for block in self.blocks:
            if len({deltas[name] for name in block.names}) > 1:
                raise OptionError(
                    f"{block.parameter} and {block.bias} share one prior, but prior_precision gives them two."
                )
        return [deltas[block.parameter] for block in self.blocks]

    @cached_property
    def _weights(self) -> dict[str, Tensor]:
        return {name: leaf.detach().flatten().to(self.like) for name, leaf in self._trace.leaves.items()}

    @cached_property
    def prior_scales(self) -> dict[Block, Tensor]:
        """The prior scale (G, Z, 1) of those blocks for which it is not 1.

        Rescaling a regression target rescales one row of the last layer. So unless δ is given, each such row is
        measured against its own size, relative to that of all other weights.
        """
        if not self.task.likelihood.in_target_units or isinstance(self.options["prior_precision"], float | dict):
            return {}
        try:
            last = find_last_layer(self.model, self.runner, self._few_rows).parameters
        except ModelError:  # it has no linear layer
            return {}
        weights = self._weights
        others = [weight for name, weight in weights.items() if name not in last]
        typical = (sum(w.square().sum() for w in others) / sum(w.numel() for w in others)) ** 0.5 if others else 1
        scales = {}
        for block in self.blocks:
            if block.parameter in last and block.kind == "product":
                rms = block.gather(weights)[..., : block.n_features].square().mean(-1, keepdim=True).sqrt() / typical
                scales[block] = torch.where((rms > 0) & rms.isfinite(), rms, 1)
        for block in self.blocks:
            matching = [scale for scale in scales.values() if scale.numel() == block.size]
            if block.parameter in last and block.kind == "flat" and matching:  # a bias that the model adds itself
                scales[block] = matching[0].view(block.shape)
        return scales

    def _joined_prior_scale(self) -> Tensor:
        """Return the prior scale of all blocks laid end to end, (1, N, 1)."""
        one = self.like.new_ones(())
        columns = [self.prior_scales.get(block, one).expand(block.shape).flatten() for block in self.blocks]
        return torch.cat(columns).double()[None, :, None]

    def _squared_norm(self, block: Block) -> float:
        """Return ‖θ̂‖² on the prior's scale. Shifting a target moves a bias, so a rescaled block's does not count."""
        weights = block.gather(self._weights)
        if block in self.prior_scales:
            weights = weights[..., : 0 if block.kind == "flat" else block.n_features] / self.prior_scales[block]
        return float(weights.square().sum(dtype=torch.float64))


def _add_jacobians(
    probes: "_Probes", trace: Trace, present: Tensor, hessian: OutputHessian, sums: Sequence[Curvature]
) -> None:
    """Add one trace's Jacobians along the roots of Λ. `present` marks the outputs that have a target, (P, C)."""
    labelled = present.any(1).view(trace.examples, -1)
    for cotangents in probes.cotangents(trace.flat_outputs.outputs, hessian, labelled, budgets.TRACE // trace.width):
        jacobians = Jacobians(trace, cotangents * present)
        for curvature in sums:
            curvature.add_jacobians(jacobians)


def _add_inputs(sums: list[KFAC], trace: Trace, labelled: Tensor, sampled: list[int]) -> None:
    """Add one trace to KFAC's A. A random cotangent shows which positions of each layer reach a label."""
    outputs = trace.flat_outputs.outputs
    source = generator(0, "reach", device=outputs.device)
    cotangent = torch.randn(outputs.shape, generator=source, dtype=outputs.dtype, device=outputs.device)
    reach = Jacobians(trace, (labelled[:, None] * cotangent)[None])
    assert trace.gates is not None
    trace.gates.close()
    for kfac in sums:
        kfac.add_inputs(reach, sampled)


class _Probes:
    """The cotangents v of one pass, with Σ vvᵀ = Λ exactly or on average.

    An example gets one for each output, or, if it has many outputs, a few with random signs. For Kronecker factors,
    each example after the first ones gets just one: a sampled Fisher. Its errors cancel because G pools all examples,
    whereas an entry of a diagonal can rest on a few. Signs on a root of Λ err far less than labels drawn from the
    model, which a confident model nearly always draws alike. None of this depends on batches or on ignored positions.
    """

    def __init__(self, model: nn.Module, task: Task, seed: int, rank: int, *, exact: bool, pooled: bool):
        """Each `rank` has its own signs. With `exact` nothing is random. `pooled` says that the pass sums KFAC."""
        self._task, self._exact = task, exact
        self._n_parameters = sum(parameter.numel() for parameter in model.parameters())
        self._source = generator(seed, "probes", rank) if rank else generator(seed, "probes")
        self._samples_fisher, self._n_examples = pooled and not exact, 0

    def expected(self) -> int:
        """Return how many cotangents the next example is likely to get."""
        is_sampled = self._samples_fisher and self._n_examples >= budgets.EXACT_EXAMPLES
        return 1 if is_sampled else min(PROBES, self._task.rank)

    def sampled(self, labelled: Tensor) -> list[int]:
        """Number the next examples that go into the sampled Fisher as 1, 2, 3 and so on. All others get 0."""
        if not self._samples_fisher:
            return [0] * len(labelled)
        has_label = labelled.any(1).cpu()
        return ((self._n_examples + has_label.cumsum(0) - budgets.EXACT_EXAMPLES).clamp(min=0) * has_label).tolist()

    def cotangents(self, outputs: Tensor, hessian: OutputHessian, labelled: Tensor, limit: int) -> Iterator[Tensor]:
        """Yield (K, P, C), with K at most `limit`. `labelled` marks the positions with a target, (B, P / B)."""
        rank, device = self._task.likelihood.rank(outputs.shape[-1]), labelled.device
        counts, is_sampled = labelled.sum(1).cpu(), torch.tensor(self.sampled(labelled), device="cpu") > 0
        self._n_examples += int(counts.count_nonzero())
        is_exact = torch.tensor([self._is_exact(count, rank) for count in counts.tolist()], device="cpu")
        n_probes = torch.where(is_sampled, 1, PROBES * ~is_exact)
        total = int(torch.where(n_probes > 0, n_probes, counts * rank).max())
        signs = self._signs(n_probes, labelled, rank)
        # Which cotangent serves each output of an exact example.
        slots = (labelled.cumsum(1) - 1)[..., None] * rank + torch.arange(rank, device=device)
        slots = slots.masked_fill(~labelled[..., None] | (n_probes > 0).to(device)[:, None, None], -1)
        scale = n_probes.clamp(min=1).to(outputs).rsqrt()[:, None, None]
        for part in chunks(total, cost=1, budget=limit):
            numbers = torch.arange(part.start, part.stop, device=device)
            whitened = (slots == numbers[:, None, None, None]).to(outputs.dtype)
            whitened[: len(signs[part])] += signs[part].to(outputs) * scale
            yield hessian.root_times(whitened.flatten(1, 2))

    def _signs(self, n_probes: Tensor, labelled: Tensor, rank: int) -> Tensor:
        """Draw ±1 example by example, with 0 where there is no probe or label: (probes, B, P / B, rank)."""
        has_probe = torch.arange(int(n_probes.max()), device="cpu") < n_probes[:, None]
        wanted = has_probe[:, :, None] & labelled.cpu()[:, None]
        signs = torch.zeros(*wanted.shape, rank, dtype=torch.int8, device="cpu")
        size = int(wanted.sum()), rank
        signs[wanted] = 2 * torch.randint(2, size, generator=self._source, dtype=torch.int8, device="cpu") - 1
        return signs.transpose(0, 1)

    def _is_exact(self, positions: int, rank: int) -> bool:
        is_cheap = positions * rank <= PROBES or positions**2 * rank * self._n_parameters <= budgets.EXACT_GGN
        return is_cheap or self._exact


@dataclass(frozen=True)
class _CollectedNetwork(Collected):
    """H, diagonalised once. Another noise rescales it by the geometric mean of the outputs' changes."""

    collector: NetworkCollector
    data: Data
    ggn_as_summed: GGN
    summed_noise: Tensor
    """The noise under which H was summed."""
    training: "PassStatistics"
    held_out: "PassStatistics | None"
    reached: set[str]

    def ggn(self, noise: Tensor) -> GGN:
        return self.ggn_as_summed.scaled(math.exp(float((self.summed_noise / noise).log().mean())))

    def log_likelihood(self, noise: Tensor) -> float:
        return self.training.log_likelihood(noise)

    def trials(self, *, held_out: bool) -> NetworkTrials:
        statistics = self.held_out if held_out else self.training
        assert statistics is not None
        return NetworkTrials(self.collector.traced, statistics.sample())

    def recollect(self, noise: Tensor) -> Collected | None:
        noise = self.data.ranks.from_rank_zero("the noise", noise)
        drift = (noise / self.summed_noise).log()
        if float(drift.max() - drift.min()) < _NOISE_DRIFT:
            return None
        return self.collector.collect_with_noise(noise, self.data, self.held_out, self.prior, self.estimates_noise)

    def state(self, solution: Solution, log_evidence: float | None) -> NetworkState:
        collector = self.collector
        sizes = {block: float(scale.log().mean().exp()) for block, scale in collector.prior_scales.items()}
        precisions = [d / sizes.get(block, 1) ** 2 for block, d in zip(collector.blocks, solution.deltas, strict=True)]
        return NetworkState(
            curvature=collector.curvature.name,
            posterior=map_tensors(Tensor.contiguous, solution.posterior),
            prior_precision=collector.like.new_tensor(precisions, dtype=torch.float64),
            log_evidence=log_evidence,
            blocks=collector.blocks,
            unreached=sorted(set(collector.names) - self.reached),
        )


class _Examples(NamedTuple):
    """A batch as the reservoir holds it."""

    batch: Batch
    by_row: bool
    """Whether each row is an example. If not, the whole batch is one."""

    def take(self, rows: np.ndarray) -> "_Examples":
        return _Examples(self.batch.take(rows), True) if self.by_row else self


class PassStatistics:
    """The results of a pass over labelled data besides the curvature: the loss, residuals and a sample of examples."""

    def __init__(self, task: Task, data: Data, seed: int, positions: int):
        """The sample holds about `positions` labelled positions."""
        self._task, self._checks, self._ranks = task, OutputChecks(task, data), data.ranks
        self._source = numpy_stream(seed, "sample", data.start)
        limits: list[float] = [positions, budgets.SAMPLED_INPUTS]
        self._reservoir: Reservoir[_Examples] = Reservoir(_Examples.take, limits, min_units=_MIN_SAMPLED_EXAMPLES)
        self._n_targets: Any = 0  # for each output
        self._loss: Any = 0.0  # in regression, each output's Σ residual²
        self.count = 0  # of labelled positions
        self.residuals = NO_RESIDUALS

    def add(self, batch: Batch, flat: FlatOutputs, *, by_row: bool) -> tuple[Tensor, Tensor]:
        """Check and count a batch, and return its `flat_targets`. `by_row` says that its rows can stand alone."""
        all_targets, labelled = self._checks.add(batch, flat)
        outputs, targets, likelihood = flat.outputs[labelled], all_targets[labelled], self._task.likelihood
        self.count += len(outputs)
        self._n_targets = self._n_targets + (~(targets[:, :1] if likelihood.classes_vary else targets).isnan()).sum(0)
        if likelihood.fits_noise:
            self._loss = self._loss + squared_residuals(outputs, targets).nansum(0)
        elif len(outputs):
            noise = outputs.new_ones(()) if flat.variance is None else flat.variance[labelled]
            self._loss = self._loss + self._task.loss.value(outputs, targets, noise).double().sum()
        counts = labelled.view(flat.layout.shape[0] if by_row else 1, -1).sum(1).cpu().numpy()
        if len(rows := np.flatnonzero(counts)):
            input_values = sum(tensor.numel() for tensor in batch.inputs.tensors) // len(counts)
            sizes = np.stack([counts[rows], np.full(len(rows), input_values)], 1)
            examples = _Examples(batch if len(rows) == len(counts) else batch.take(rows), by_row)
            self._reservoir.add(examples, -self._source.random(len(rows)), sizes)
        return all_targets, labelled

    def finish(self) -> None:
        self.residuals = self._checks.finish()
        self.merge()

    def merge(self) -> None:
        """Add the sums and the samples of the other ranks."""
        sums = zip(*self._ranks.gather("the sums", (self.count, self._n_targets, self._loss)), strict=True)
        self.count, self._n_targets, self._loss = map(sum, sums)
        self._reservoir.merge(self._ranks)

    @property
    def mse(self) -> Tensor:
        """The mean squared residual of each output of a regression, (C,)."""
        return mse_from_sums(self._loss, self._n_targets)

    def log_likelihood(self, noise: Tensor) -> float:
        likelihood = self._task.likelihood
        return log_likelihood(likelihood, self._loss, self._n_targets, noise, of_residuals=likelihood.fits_noise)

    def sample(self) -> list[Batch]:
        """Return a uniform sample of the examples, whatever their batches were. Rows of one shape are stacked again."""
        by_shape: dict[Any, list[Batch]] = defaultdict(list)
        batches: list[Batch] = []
        for part in self._reservoir.parts():
            (batch, by_row), n_rows = part.units, len(part.keys)
            tensors = batch.inputs.tensors if batch.targets is None else [*batch.inputs.tensors, batch.targets]
            if not by_row:
                batches.append(batch)
            elif all(tensor.shape[:1] == (n_rows,) for tensor in tensors):
                by_shape[batch.inputs.stacking_key, *(tensor.shape[1:] for tensor in tensors)].append(batch)
            else:
                batches += [batch.select([row]) for row in range(n_rows)]
        for stacked in map(_concatenate, by_shape.values()):
            batches += map(stacked.select, chunks(stacked.inputs.rows or 1, cost=1, budget=_TRIAL_BATCH))
        return batches


def _concatenate(batches: list[Batch]) -> Batch:
    def join(*leaves: Any) -> Any:
        return torch.cat(leaves) if isinstance(leaves[0], Tensor) and len(leaves) > 1 else leaves[0]

    args, kwargs, targets = tree_map(join, *((part.inputs.args, part.inputs.kwargs, part.targets) for part in batches))
    return replace(batches[0], inputs=Inputs(args, kwargs), targets=targets, examples=None)
