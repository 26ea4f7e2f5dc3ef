"""Trials of a posterior over many layers, for the automatic prior and the regression noise."""

from collections.abc import Iterator

from torch import Tensor

from ..._autodiff.tracer import Tracer
from ..._data.batches import Batch
from ..._data.targets import flat_targets
from ..._kernel.covariance import matched_normal
from ..._methods.predictive import split
from ..._runtime import budgets
from ..._runtime.seeds import generator
from ..guard import Trial
from .posterior import NetworkPosterior
from .predict import Link, Predictor


def network_trials(tracer: Tracer, batches: list[Batch], posterior: NetworkPosterior, noise: Tensor) -> Iterator[Trial]:
    """On a sample of examples, with the same draws each time."""
    task = tracer.network.task
    link = Link(matched_normal(64, min(task.n_outputs, budgets.BACKWARD_CLASSES), generator(0, "prior")), 16, 0)
    for batch in batches:
        for rows, reading, predictive in Predictor(tracer, posterior).predictive(batch.inputs, link):
            targets, keep = flat_targets(task, batch if rows is None else batch.select(rows), reading)
            yield Trial(reading.outputs, targets, keep, split(predictive, task.likelihood, noise))
