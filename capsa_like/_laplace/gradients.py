"""Gradients in the weights of a Laplace posterior, from which the influence bootstrap and attribution are built.

Under example weights w, one Newton step moves the weights by (H + δI)⁻¹ Σᵢ (wᵢ − 1) ∇ log pᵢ. S vectors in the weights
are a list with one tensor (S, G, Z, D) for each factor of the posterior: G groups of Z pre-activations by D features. A
last layer is one factor with G = 1. Outputs are (P, C), for P positions.

A position's *sensitivities* are R directions u in its outputs, such that a small change d in them adds Σ (u·d)² to
`epistemic`. The *guard* of `prior.py` tests whether members keep the model's predictions on a sample of the training
data. Its criterion is at most 1 if they do, and grows with the harm.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch
from einops import einsum, rearrange
from torch import Tensor

from .._autodiff.head_jacobian import Linearised
from .._autodiff.jacobians import FactoredJacobian, Jacobian
from .._autodiff.last_layer import LastLayer, PositionSample
from .._core.predictive import Draws, split_uncertainty
from .._data.batches import Batch
from .._data.data import Data
from .._data.targets import flat_targets
from .._likelihoods.likelihood import Likelihood
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.member_runner import MemberRunner
from .._model.parameters import parameters_of
from .._model.task import Task
from .._runtime import budgets
from .._runtime.budgets import chunks
from .network import PassStatistics
from .posterior import Posterior
from .predictive import TracedBlocks, single_cotangents
from .prior import Trial, guard_criterion

Piece = tuple[Tensor, Iterable[Jacobian | None]]
"""B × K gradients of the loss: the index of each one's example, (B, K) on the CPU, and a Jacobian for each factor."""


@dataclass(frozen=True)
class Gradients:
    """The gradients of a model's loss and outputs in the weights that a posterior covers."""

    posterior: Posterior
    noise: Tensor | None

    def weighted_sums(self, data: Data, excess: Tensor) -> list[Tensor]:
        """Return Σᵢ (wᵢ − 1) ∇ log pᵢ for M members, from w − 1 as (examples, M). No gradient outlives its batch."""
        totals = self.posterior.zeros(excess.shape[1])
        for _, pieces in self.of_examples(data):
            for examples, jacobians in pieces:
                weights = -excess[examples].movedim(-1, 0).to(totals[0])
                for total, jacobian in zip(totals, jacobians, strict=True):
                    if jacobian is not None:
                        jacobian.add_to(total, weights)
        data.ranks.all_reduce("the gradients", totals)
        return totals

    def of_examples(self, data: Data) -> Iterator[tuple[Batch, Iterable[Piece]]]:
        """Yield each batch of numbered examples with the gradients of their losses."""
        raise NotImplementedError

    def of_outputs(self, inputs: Inputs) -> list[Tensor]:
        """Return Jᵀu for each of the R sensitivities u of each position, as P·R vectors in the weights."""
        raise NotImplementedError

    def sampling(self, seed: int, data: Data) -> Self:
        """Return a copy whose `of_examples` keeps a uniform sample of the data, for `guard_criterion`."""
        raise NotImplementedError

    def guard_criterion(self, steps: list[Tensor]) -> float:
        """Return the guard's criterion on that sample, for members θ̂ + step. At most 1 passes."""
        raise NotImplementedError


@dataclass(frozen=True)
class LastLayerGradients(Gradients):
    """A last layer's gradients are outer products with its features. They and the posterior are in float64."""

    layer: LastLayer
    sample: PositionSample | None = None

    def of_examples(self, data: Data) -> Iterator[tuple[Batch, Iterable[Piece]]]:
        for rows, labelled, batch in self.layer.labelled_rows(data, None):
            if self.sample is not None:
                self.sample.add(rows)
            rows = rows.map(Tensor.double)
            assert rows.targets is not None
            noise = self.noise if rows.variance is None else rows.variance
            slopes = rows.vjp(_loss_gradients(self.layer.task, rows.outputs, rows.targets, noise))
            jacobian = FactoredJacobian(slopes[:, None, None, None], rows.features[:, None, None])
            examples = batch.example_of_each_position(labelled.numel())[labelled.flatten().cpu()]
            yield batch, [(examples[:, None], [jacobian])]
        if self.sample is not None:
            self.sample.reservoir.merge(data.ranks)

    def of_outputs(self, inputs: Inputs) -> list[Tensor]:
        parts = []
        for captured in self.layer.captures(inputs):
            rows = captured.rows.map(Tensor.double)
            slopes = rows.vjp(_sensitivities(self.layer.task, rows.outputs, captured.layout.shape[0]).transpose(0, 1))
            parts.append(einsum(slopes, rows.features, "r position z, position d -> position r z d"))
        return [rearrange(torch.cat(parts), "position r z d -> (position r) 1 z d")]

    def sampling(self, seed: int, data: Data) -> Self:
        return replace(self, sample=PositionSample(seed, data.start))

    def guard_criterion(self, steps: list[Tensor]) -> float:
        assert self.sample is not None
        rows, likelihood = self.sample.rows(), self.layer.task.likelihood
        return criterion_of_heads(rows, self.sample.reservoir.seen, steps[0][:, 0], likelihood, self.noise)


@dataclass(frozen=True)
class NetworkGradients(Gradients):
    """Gradients in any blocks of weights, by autodiff."""

    traced: TracedBlocks
    sample: PassStatistics | None = None

    def of_examples(self, data: Data) -> Iterator[tuple[Batch, Iterable[Piece]]]:
        network = self.traced.tracer.network
        data.split_for(network.model, network.runner)
        for batch in data:
            yield batch, self._pieces(batch)
        if self.sample is not None:
            self.sample.merge()

    def _pieces(self, batch: Batch) -> Iterator[Piece]:
        """Yield the gradients of a batch's examples, each with the index of its example.

        A trace is one recorded pass, whose gradients come apart into `trace.examples` groups of positions. If each
        group is one example, one backward pass serves them all. Otherwise each example takes its own.
        """
        task, tracer = self.traced.task, self.traced.tracer
        for rows, trace in tracer.traces(batch.inputs, 1):  # sized for one backward pass
            part, flat = batch if rows is None else batch.select(rows), trace.flat_outputs
            targets, labelled = flat_targets(task, part, flat)
            if self.sample is not None:
                self.sample.add(part, flat, by_row=rows is not None and tracer.plan(batch.inputs).by_row)
            noise = self.noise if flat.variance is None else flat.variance
            slopes = (labelled[:, None] * _loss_gradients(task, flat.outputs, targets, noise)).to(flat.outputs)
            example_ids = part.example_of_each_position(len(labelled)).view(trace.examples, -1)
            if (example_ids == example_ids[:, :1]).all():
                yield example_ids[:, :1], self.traced.jacobians(trace, slopes[None])
                continue
            examples = example_ids.unique()
            for chunk in chunks(len(examples), cost=trace.width, budget=budgets.TRACE):
                cotangents = (examples[chunk, None] == example_ids.flatten()).to(slopes)[..., None] * slopes
                yield examples[chunk].expand(trace.examples, -1), self.traced.jacobians(trace, cotangents)

    def of_outputs(self, inputs: Inputs) -> list[Tensor]:
        task, parts = self.traced.task, []
        for _, trace in self.traced.tracer.traces(inputs, task.n_outputs):
            outputs = trace.flat_outputs.outputs
            directions = _sensitivities(task, outputs, trace.flat_outputs.layout.shape[0]).to(outputs)
            directions = directions.unflatten(0, (trace.examples, -1))  # (B, positions each, R, C)
            positions, rank = directions.shape[1:3]
            vectors = self.posterior.zeros(len(outputs) * rank)
            for chunk in chunks(positions * rank, cost=trace.width, budget=budgets.TRACE):
                jacobians = self.traced.jacobians(trace, single_cotangents(directions, chunk))
                for vector, jacobian in zip(vectors, jacobians, strict=True):
                    if jacobian is not None:
                        vector.unflatten(0, (trace.examples, -1))[:, chunk] = jacobian.dense().transpose(1, 2)
            parts.append(vectors)
        return parts[0] if len(parts) == 1 else list(map(torch.cat, zip(*parts, strict=True)))

    def sampling(self, seed: int, data: Data) -> Self:
        return replace(self, sample=PassStatistics(self.traced.task, data, seed, budgets.GUARDED_NETWORK_POSITIONS))

    def guard_criterion(self, steps: list[Tensor]) -> float:
        assert self.sample is not None
        network, task = self.traced.tracer.network, self.traced.task
        members = MemberRunner(network.model, network.runner, task, self.members(steps))

        def trial(batch: Batch) -> Trial:
            """Return the members' prediction for a batch, beside the model's outputs and the targets."""
            flat, (draws,) = network.read(functional_copy(network.model), batch.inputs), members.read(batch.inputs)
            out = split_uncertainty(Draws(draws.outputs, ["bootstrap"], flat.variance), task.likelihood, self.noise)
            return Trial(flat.outputs, *flat_targets(task, batch, flat), out)

        return guard_criterion(map(trial, self.sample.sample()), self.sample.count, task.likelihood)

    def members(self, steps: list[Tensor]) -> list[dict[str, Tensor]]:
        """Return the parameters θ̂ + step, for each of the steps."""
        trained, parameters = parameters_of(self.traced.tracer.network.model), {}
        for name, step in self.traced.by_parameter(steps).items():
            parameters[name] = step.view(-1, *trained[name].shape).add_(trained[name].to(step.device))
        return [{name: stacked[member] for name, stacked in parameters.items()} for member in range(len(steps[0]))]


def criterion_of_heads(
    rows: Linearised, n_positions: int, changes: Tensor, likelihood: Likelihood, noise: Tensor | None
) -> float:
    """Return the guard's criterion for members that add `changes` (M, Z, D) to a last layer.

    `rows` are a sample of `n_positions` training positions, whose number sets the guard's allowance.
    """

    def trial(part: Linearised) -> Trial:
        assert part.targets is not None
        out = split_uncertainty(Draws(part.shifted(changes), ["draws"], part.variance), likelihood, noise)
        return Trial(part.outputs, part.targets, part.outputs.new_ones(len(part), dtype=torch.bool), out)

    rows = rows[:: max(1, len(rows) // budgets.GUARDED_POSITIONS)]
    parts = rows.chunks(rows.cost(len(changes)), budgets.CHUNK)
    return guard_criterion((trial(part.map(Tensor.double)) for part in parts), n_positions, likelihood)


def _loss_gradients(task: Task, outputs: Tensor, targets: Tensor, noise: Tensor | None) -> Tensor:
    """Return the loss's gradient in the outputs. Float64 keeps p − 1, which is all that a confident example gives."""
    noise = outputs.new_ones(()) if noise is None else noise
    return task.loss.value_and_gradient(outputs.double(), targets.double(), noise.double())[1]


def _sensitivities(task: Task, outputs: Tensor, n_rows: int) -> Tensor:
    """Return each position's sensitivities, (P, R, C), scaled so that the largest entry of a row is 1.

    Attribution reports shares within a row, so that factor cancels. It keeps a confident row from underflowing.
    """
    sensitivities = task.likelihood.sensitivities(outputs.double()).contiguous()
    by_row = sensitivities.view(n_rows, -1)
    scaled = (by_row / by_row.abs().amax(1, keepdim=True)).view_as(sensitivities)
    # Smaller entries are lost in rounding, and would make subnormal products, which a CPU is slow to multiply.
    return scaled * (scaled.abs() > 1e-12)
