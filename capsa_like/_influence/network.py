"""Gradients in any parameters, from the traces that Laplace takes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._model.batches import Batch, Inputs
from .._model.data import Data
from .._network.blocks import Jacobians
from .._network.posterior import Posterior
from .._output import chunks
from .._tracing.trace import Trace
from .._tracing.tracer import BUDGET, Tracer
from .gradients import Piece, directions, slopes


@dataclass(frozen=True)
class NetworkGradients:
    tracer: Tracer
    posterior: Posterior
    noise: Tensor | None

    def zeros(self, count: int) -> list[Tensor]:
        return [factor.variances.new_zeros(count, *factor.variances.shape) for factor in self.posterior.factors]

    def of_examples(self, data: Data) -> Iterator[tuple[Batch, Iterable[Piece]]]:
        data.split_for(self.tracer.network.model, self.tracer.network.runner)
        return ((batch, self._pieces(batch)) for batch in data)

    def _pieces(self, batch: Batch) -> Iterator[Piece]:
        """One backward pass serves all the examples that a trace tells apart. The others take one each."""
        task = self.tracer.network.task
        for rows, trace in self.tracer.traces(batch.inputs, 1):
            part, reading = batch if rows is None else batch.select(rows), trace.reading
            targets, keep = task.targets(part, reading)
            noise = self.noise if reading.variance is None else reading.variance
            slope = (keep[:, None] * slopes(task.name, reading.outputs, targets, noise)).to(reading.outputs.dtype)
            owners = part.owners(len(keep)).view(trace.examples, -1)
            if (owners == owners[:, :1]).all():
                yield owners[:, :1], self._jacobians(trace, slope[None])
                continue
            each = owners.unique()
            for some in chunks(len(each), cost=trace.width, budget=BUDGET):
                own = (each[some, None] == owners.flatten()).to(slope)
                yield each[some].expand(trace.examples, -1), self._jacobians(trace, own[..., None] * slope)

    def _jacobians(self, trace: Trace, cotangents: Tensor) -> Iterator:
        jacobians = Jacobians(trace, cotangents)
        return (factor.jacobian(jacobians) for factor in self.posterior.factors)

    def of_outputs(self, inputs: Inputs) -> list[Tensor]:
        task, parts = self.tracer.network.task, []
        for _, trace in self.tracer.traces(inputs, task.n_outputs):
            outputs = trace.reading.outputs
            along = directions(task.name, outputs, trace.reading.layout.shape[0]).to(outputs)
            along = along.unflatten(0, (trace.examples, -1))  # (B, positions each, R, C)
            positions, rank = along.shape[1:3]
            vectors = [one.unflatten(0, (trace.examples, -1)) for one in self.zeros(len(outputs) * rank)]
            for some in chunks(positions * rank, cost=trace.width, budget=BUDGET):
                numbers = torch.arange(some.start, some.stop, device=outputs.device)
                here = torch.arange(positions, device=outputs.device) == numbers[:, None] // rank
                cotangents = (here[..., None] * along[:, :, numbers % rank].transpose(1, 2)).transpose(0, 1)
                for one, jacobian in zip(vectors, self._jacobians(trace, cotangents.flatten(1, 2)), strict=True):
                    if jacobian is not None:
                        one[:, some] = jacobian.dense().transpose(1, 2)
            parts.append([one.flatten(0, 1) for one in vectors])
        return parts[0] if len(parts) == 1 else list(map(torch.cat, zip(*parts, strict=True)))

    def solve(self, vectors: list[Tensor]) -> list[Tensor]:
        return [factor.solve(one) for factor, one in zip(self.posterior.factors, vectors, strict=True)]
