"""Gradients in a last layer's weights, which are outer products with its features."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..._autodiff.jacobians import FactoredJacobian
from ..._data.batches import Batch
from ..._data.data import Data
from ..._last_layer.layer import LastLayer
from ..._last_layer.positions import PositionSample
from ..._model.inputs import Inputs
from ..gradients import Piece, directions, loss_gradients
from ..guard import criterion_of_heads
from .posterior import HeadPosterior


@dataclass(frozen=True)
class LastLayerGradients:
    layer: LastLayer
    posterior: HeadPosterior
    """In float64."""
    noise: Tensor | None
    sample: PositionSample | None = None

    def sampling(self, seed: int, data: Data) -> "LastLayerGradients":
        return replace(self, sample=PositionSample(seed, data.start))

    def guard_criterion(self, steps: list[Tensor]) -> float:
        assert self.sample is not None
        rows, likelihood = self.sample.rows(), self.layer.task.likelihood
        return criterion_of_heads(rows, self.sample.reservoir.seen, steps[0][:, 0], likelihood, self.noise)

    def zeros(self, count: int) -> list[Tensor]:
        return [self.posterior.variances.new_zeros(count, 1, len(self.posterior.prior_scale), self._n_features)]

    @property
    def _n_features(self) -> int:
        return self.posterior.variances.numel() // len(self.posterior.prior_scale)

    def of_examples(self, data: Data) -> Iterator[tuple[Batch, Iterable[Piece]]]:
        for labelled, keep, batch in self.layer.labelled_rows(data, judge=False):
            if self.sample:
                self.sample.add(labelled)
            rows = labelled.map(Tensor.double)
            assert rows.targets is not None
            noise = self.noise if rows.variance is None else rows.variance
            preactivations = rows.vjp(loss_gradients(self.layer.task, rows.outputs, rows.targets, noise))
            owners = batch.owners(keep.numel())[keep.flatten().cpu()]
            yield (
                batch,
                [
                    (
                        owners[:, None],
                        [FactoredJacobian(preactivations[:, None, None, None], rows.features[:, None, None])],
                    )
                ],
            )
        if self.sample:
            self.sample.reservoir.merge(data.ranks)

    def of_outputs(self, inputs: Inputs) -> list[Tensor]:
        parts = []
        for captured in self.layer.captures(inputs):
            rows = captured.rows.map(Tensor.double)
            along = directions(self.layer.task, rows.outputs, captured.layout.shape[0])
            parts.append(torch.einsum("rpz,pd->przd", rows.vjp(along.transpose(0, 1)), rows.features).flatten(0, 1))
        return [torch.cat(parts)[:, None]]

    def solve(self, vectors: list[Tensor]) -> list[Tensor]:
        return [self.posterior.solve(vectors[0][:, 0])[:, None]]
