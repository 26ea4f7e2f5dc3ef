"""Trials of a posterior over many layers, for the automatic prior and the regression noise."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._curvature.guard import harm
from .._likelihoods import REGRESSION, TASKS
from .._model.batches import Batch
from .._model.task import Reading
from .._noise import squared_residuals
from .._output import UncertaintyOutput
from .._seeds import generator
from .._spread import matched_normal
from .._tracing.tracer import Tracer
from .posterior import Posterior
from .predict import MOST_CLASSES, Link, Predictor


@dataclass(frozen=True)
class Judge:
    """Tries posteriors on a sample of examples, with the same draws each time."""

    tracer: Tracer
    batches: list[Batch]
    count: int
    """The labelled positions of the data that the sample is from."""

    def harm(self, posterior: Posterior, noise: Tensor | None) -> float:
        parts = ((reading.outputs, keep, out) for reading, _, keep, out in self._run(posterior, noise))
        return harm(parts, self.count)

    def loss(self, posterior: Posterior, noise: Tensor | None, *, refits_noise: bool) -> float:
        """Of the predictions, summed over the sample."""
        task = self.tracer.network.task.name
        if task not in REGRESSION:
            parts = self._run(posterior, noise)
            return sum(float(TASKS[task].loss(out.logits, y, y)[0][keep].sum()) for _, y, keep, out in parts)
        squared, total = self.residuals(posterior, noise)
        total = total * (squared / total).nanmean(0) if refits_noise else total
        return float((squared / total + total.log()).nansum()) / 2

    def residuals(self, posterior: Posterior, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Squared residuals and predicted variances, both (P, C). An output with no target has NaN for the first."""
        parts = self._run(posterior, noise)
        pairs = [(squared_residuals(r.outputs[keep], y[keep]), out.total[keep]) for r, y, keep, out in parts]
        squared, total = (torch.cat(column).double() for column in zip(*pairs, strict=True))
        return squared, total

    def _run(
        self, posterior: Posterior, noise: Tensor | None
    ) -> Iterator[tuple[Reading, Tensor, Tensor, UncertaintyOutput]]:
        task = self.tracer.network.task
        link = Link(matched_normal(64, min(task.n_outputs, MOST_CLASSES), generator(0, "prior")), 16, 0)
        for batch in self.batches:
            for rows, reading, out in Predictor(self.tracer, posterior).decompose(batch.inputs, link, noise):
                yield reading, *task.targets(batch if rows is None else batch.select(rows), reading), out
