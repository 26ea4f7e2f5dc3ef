"""The automatic prior over many layers: the evidence's, raised until the posterior leaves the training fit alone.

The evidence trusts a quadratic loss, and a curvature that ignores how layers interact. In a large network it then
allows draws that wash out predictions which the model gets right. So that harm is measured, and bounded.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._kernel import distortion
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

_TOLERANCE = 0.02  # of the model's expected loss


def harm(sample: Iterable[tuple[Tensor, Tensor, UncertaintyOutput]], count: int) -> float:
    """At most 1 if draws pass two tests on a sample of `count` training positions.

    `epistemic` is at most half of `total`: in an exact posterior, no row is left less certain than its own label
    makes it. And if the model's own predictions are right, averaging adds at most `_TOLERANCE` of its loss, plus
    one nat for the whole data set. The sample holds the model's outputs, which are labelled, and the draws' result.
    """
    seen = 0
    sums: Any = 0.0
    for outputs, keep, out in sample:
        if out.task in REGRESSION:  # for each output on its own
            added = (out.prediction - outputs).square() / out.aleatoric / 2
            parts = [out.epistemic / out.total, out.aleatoric / out.total, added, torch.full_like(added, 0.5)]
        else:
            parts = [out.epistemic, out.aleatoric, *distortion(outputs, out, out.task)]
            parts = [part.reshape(len(keep), -1).sum(1) for part in parts]
        sums = sums + torch.stack([part[keep].double().sum(0) for part in parts])
        seen += int(keep.sum())
    (epistemic, aleatoric, added, expected), nat = sums, seen / count
    return float((epistemic / (aleatoric + nat)).square().maximum(added / (_TOLERANCE * expected + nat)).max())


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
        total = total * (squared / total).mean(0) if refits_noise else total
        return float((squared / total + total.log()).sum()) / 2

    def residuals(self, posterior: Posterior, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Squared residuals and predicted variances, both (P, C)."""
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
