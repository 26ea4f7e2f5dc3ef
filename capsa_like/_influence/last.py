"""Gradients in a last layer's weights, which are outer products with its features."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._curvature.guard import harm_of_heads
from .._curvature.posterior import Posterior
from .._jacobians import Factored
from .._last_layer.layer import LastLayer
from .._model.batches import Batch, Inputs
from .._model.data import Data
from .._reservoir import Reservoir
from .gradients import Piece, directions, slopes


@dataclass(frozen=True)
class LastLayerGradients:
    layer: LastLayer
    posterior: Posterior
    """In float64."""
    noise: Tensor | None
    reservoir: Reservoir | None = None

    def sampling(self, seed: int, data: Data) -> "LastLayerGradients":
        return replace(self, reservoir=Reservoir(seed, data.start))

    def harm(self, steps: list[Tensor]) -> float:
        assert self.reservoir is not None
        sample, task = self.reservoir.rows(), self.layer.task.name
        return harm_of_heads(sample, self.reservoir.seen, steps[0][:, 0], task, self.noise)

    def zeros(self, count: int) -> list[Tensor]:
        return [self.posterior.variances.new_zeros(count, 1, len(self.posterior.units), self._n_features)]

    @property
    def _n_features(self) -> int:
        return self.posterior.variances.numel() // len(self.posterior.units)

    def of_examples(self, data: Data) -> Iterator[tuple[Batch, Iterable[Piece]]]:
        for labelled, keep, batch in self.layer.labelled_rows(data, judge=False):
            if self.reservoir:
                self.reservoir.add(labelled)
            rows = labelled.map(Tensor.double)
            assert rows.targets is not None
            noise = self.noise if rows.variance is None else rows.variance
            results = rows.pull(slopes(self.layer.task.name, rows.outputs, rows.targets, noise))
            owners = batch.owners(keep.numel())[keep.flatten().cpu()]
            yield batch, [(owners[:, None], [Factored(results[:, None, None, None], rows.features[:, None, None])])]
        if self.reservoir:
            self.reservoir.merge(data.ranks)

    def of_outputs(self, inputs: Inputs) -> list[Tensor]:
        parts = []
        for captured in self.layer.captures(inputs):
            rows = captured.rows.map(Tensor.double)
            along = directions(self.layer.task.name, rows.outputs, captured.layout.shape[0])
            parts.append(torch.einsum("rpz,pd->przd", rows.pull(along.transpose(0, 1)), rows.features).flatten(0, 1))
        return [torch.cat(parts)[:, None]]

    def solve(self, vectors: list[Tensor]) -> list[Tensor]:
        return [self.posterior.solve(vectors[0][:, 0])[:, None]]
