"""What a pass over labelled data learns besides curvature: its loss, its residuals, and a sample of its examples."""

import heapq
import itertools
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._likelihoods import TASKS, log_likelihood
from .._model.audit import Audit
from .._model.batches import Batch, Inputs
from .._model.data import Data
from .._model.task import Reading, Task
from .._noise import mean_squared, squared_residuals
from .._seeds import stream
from .._torch_private import tree_map

_FEWEST = 16
_INPUT_VALUES = 2**25
_BATCH = 256


class Survey:
    def __init__(self, task: Task, data: Data, seed: int, positions: int):
        """The sample holds about `positions` labelled positions."""
        self._task, self._audit, self._positions = task, Audit(task, data), positions
        self._source, self._ranks = stream(seed, "sample", data.start), data.ranks
        self._heap: list[tuple[float, int, Batch]] = []  # the examples with the largest random keys
        self._held = np.zeros(2)
        self._threshold = 0.0
        self.count = 0
        self._counts: Any = 0  # of each output's targets
        self._summed: Any = 0.0  # the loss, or in regression each output's squared residuals

    def note(self, batch: Batch, reading: Reading, *, by_row: bool) -> tuple[Tensor, Tensor]:
        """Checks a batch, and gives `Task.targets`. `by_row`: its rows can stand alone."""
        every, keep = self._audit.targets(batch, reading)
        outputs, targets = reading.outputs[keep], every[keep]
        self.count += len(outputs)
        self._counts = self._counts + (~targets.isnan()).sum(0)
        if self._task.name == "regression":
            self._summed = self._summed + squared_residuals(outputs, targets).nansum(0)
        else:
            noise = outputs.new_ones(()) if reading.variance is None else reading.variance[keep]
            self._summed = self._summed + TASKS[self._task.name].loss(outputs, targets, noise)[0].double().sum()
        counts = keep.view(reading.layout.shape[0] if by_row else 1, -1).sum(1).tolist()
        for row, count in enumerate(counts):
            if count and (key := self._source.random()) > self._threshold:
                self._hold(key, count, batch.select([row]) if by_row else batch)
        return every, keep

    def _hold(self, key: float, count: int, example: Batch) -> None:
        heapq.heappush(self._heap, (key, count, example))
        self._held += _size(count, example)
        while len(self._heap) > _FEWEST and (self._held > (self._positions, _INPUT_VALUES)).any():
            self._threshold, count, example = heapq.heappop(self._heap)
            self._held -= _size(count, example)

    def finish(self) -> None:
        self._audit.finish()
        self.merge()

    def merge(self) -> None:
        """Takes in the other ranks' surveys."""
        if self._ranks.size == 1:
            return
        own = self.count, self._counts, self._summed, self._heap
        *sums, heaps = zip(*self._ranks.gather("the sample", own), strict=True)
        self.count, self._counts, self._summed = map(sum, sums)
        self._heap, self._held = [], np.zeros(2)
        for entry in sorted(itertools.chain(*heaps)):
            self._hold(*entry)

    @property
    def mean_squared(self) -> Tensor:
        """The mean squared residual of each output in regression, (C,)."""
        return mean_squared(self._summed, self._counts)

    def log_likelihood(self, noise: Tensor) -> float:
        task = self._task.name
        return log_likelihood(task, self._summed, self._counts, noise, of_residuals=task == "regression")

    def sample(self) -> list[Batch]:
        """Uniform over examples, whatever their batches were. Single rows of one shape are stacked again."""
        forms: dict[Any, list[Batch]] = defaultdict(list)
        for key, _, example in sorted(self._heap):
            stacks = all(tensor.shape[:1] == (1,) for tensor in (*example.inputs.tensors, example.required_targets()))
            forms[(example.inputs.form, example.required_targets().shape) if stacks else key].append(example)
        return [_stacked(same[at : at + _BATCH]) for same in forms.values() for at in range(0, len(same), _BATCH)]


def _size(count: int, example: Batch) -> tuple[int, int]:
    return count, sum(tensor.numel() for tensor in example.inputs.tensors)


def _stacked(examples: list[Batch]) -> Batch:
    def join(*leaves: Any) -> Any:
        return torch.cat(leaves) if isinstance(leaves[0], Tensor) and len(leaves) > 1 else leaves[0]

    args, kwargs, targets = tree_map(join, *((e.inputs.args, e.inputs.kwargs, e.targets) for e in examples))
    return Batch(Inputs(args, kwargs), targets, None, examples[0].name)
