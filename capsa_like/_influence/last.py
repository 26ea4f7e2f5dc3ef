"""Gradients in a last layer's weights, which are outer products with its features."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._curvature.layer import LastLayer
from .._curvature.posterior import Posterior
from .._jacobians import Factored
from .._model.batches import Batch, Inputs
from .._model.data import Data
from .gradients import Piece, directions, slopes


@dataclass(frozen=True)
class LastLayerGradients:
    layer: LastLayer
    posterior: Posterior
    """In float64."""
    noise: Tensor | None

    def zeros(self, count: int) -> list[Tensor]:
        return [self.posterior.variances.new_zeros(count, 1, len(self.posterior.units), self._n_features)]

    @property
    def _n_features(self) -> int:
        return self.posterior.variances.numel() // len(self.posterior.units)

    def of_examples(self, data: Data) -> Iterator[tuple[Batch, Iterable[Piece]]]:
        for labelled, keep, batch in self.layer.labelled_rows(data, judge=False):
            rows = labelled.map(Tensor.double)
            assert rows.targets is not None
            noise = self.noise if rows.variance is None else rows.variance
            results = rows.pull(slopes(self.layer.task.name, rows.outputs, rows.targets, noise))
            owners = batch.owners(keep.numel())[keep.flatten().cpu()]
            yield batch, [(owners[:, None], [Factored(results[:, None, None, None], rows.features[:, None, None])])]

    def of_outputs(self, inputs: Inputs) -> list[Tensor]:
        parts = []
        for captured in self.layer.captures(inputs):
            rows = captured.rows.map(Tensor.double)
            along = directions(self.layer.task.name, rows.outputs, captured.layout.shape[0])
            parts.append(torch.einsum("rpz,pd->przd", rows.pull(along.transpose(0, 1)), rows.features).flatten(0, 1))
        return [torch.cat(parts)[:, None]]

    def solve(self, vectors: list[Tensor]) -> list[Tensor]:
        return [self.posterior.solve(vectors[0][:, 0])[:, None]]
