"""Gradients in any parameters, from the traces that Laplace takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._autodiff.blocks import Jacobians
from ..._autodiff.jacobians import Jacobian
from ..._autodiff.trace import Trace
from ..._autodiff.tracer import Tracer
from ..._data.batches import Batch
from ..._data.data import Data
from ..._data.targets import flat_targets
from ..._methods.predictive import Draws, split
from ..._model.committee import Committee
from ..._model.functional_copy import functional_copy
from ..._model.inputs import Inputs
from ..._model.selection import parameters_of
from ..._runtime import budgets
from ..._runtime.chunks import chunks
from ..gradients import Piece, directions, loss_gradients
from ..guard import Trial, guard_criterion
from .posterior import NetworkPosterior
from .probes import one_at_a_time
from .statistics import PassStatistics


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
