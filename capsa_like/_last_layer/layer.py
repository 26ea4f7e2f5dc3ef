"""What the methods that vary the last layer's weights share: one pass over the data, and one per call."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ModelError, NoFastRule, TooLargeError
from .._linearised import Linearised
from .._model import offsets
from .._model.audit import Audit
from .._model.batches import Batch, Inputs
from .._model.data import Data
from .._model.first_look import require_repeatable
from .._model.outputs import Runner
from .._model.row_groups import batched, independent_rows, row_groups, size
from .._model.task import Reading, Task
from .._model.twin import twin
from .._reservoir import Reservoir
from .capture import Capture, capture, require_independent_rows
from .dense import capture_dense
from .ends import Ends, Head, find_ends
from .tail import Tail

_FEATURES_PER_OUTPUT = 4  # features are copied less often than outputs, so a group of rows may hold more of them


@dataclass(frozen=True)
class Weights:
    matrix: Tensor
    """(Z, D), in the type of the statistics."""
    biased: bool
    one_a_row: bool
    """Whether the layer gives one prediction for each row, as against tokens or pixels."""


@dataclass(frozen=True)
class LastLayer:
    model: nn.Module
    runner: Runner
    task: Task
    heads: list[Head]
    """Empty if there is no fast rule, and `parameters` are differentiated as they are."""
    parameters: list[str]
    tail: Tail
    grouping: dict[str, Any] | None = None
    """Where features are large and rows independent: `row_groups`'s "cost", and which inputs are "batched"."""

    @classmethod
    def find(
        cls, model: nn.Module, runner: Runner, task: Task, data: Data, *, dense_gib: float | None = None
    ) -> tuple["LastLayer", Weights]:
        """Reads only the preview. With no fast rule it raises `NoFastRule`, unless a Jacobian may take `dense_gib`."""
        inputs = data.preview()[0].inputs
        ends = find_ends(model, runner, inputs)
        require_repeatable(model, runner, inputs)
        layer = cls(model, runner, task, ends.heads, ends.parameters, Tail(learning=True))
        try:
            ends.linear_heads()
            return layer._tried(data, inputs, ends.feature_values / _FEATURES_PER_OUTPUT)
        except NoFastRule as error:
            require_independent_rows(model, runner, inputs)
            if not ends.parameters:
                raise ModelError(str(error)) from None
            if dense_gib is None:
                raise NoFastRule(str(error), ends.parameters) from None
        values = _jacobian_values(model, ends, inputs, dense_gib)
        return replace(layer, heads=[], tail=Tail())._tried(data, inputs, values)

    def _tried(self, data: Data, inputs: Inputs, values: float) -> tuple["LastLayer", Weights]:
        """`values`: how many a capture of `inputs` holds, if that is many more than the model does."""
        layer = self
        if values and independent_rows(self.model, self.runner, inputs):
            layer = replace(self, grouping={"cost": values / size(inputs), "batched": batched(inputs)})
            layer._split(data)
        first, *others = data.preview()
        captured = layer.capture(first.inputs)
        for batch in others if layer.tail.forms else []:  # a form can suit a few rows by chance
            layer.capture(batch.inputs)
        return layer, Weights(captured.weights(), captured.biased, captured.layout.one_a_row)

    @classmethod
    def of(cls, model: nn.Module, runner: Runner, task: Task, facts: dict[str, Any]) -> "LastLayer":
        heads, tail = [Head(**head) for head in facts["heads"]], Tail(**facts.get("tail", {}))
        return cls(model, runner, task, heads, facts.get("parameters", []), tail, facts.get("grouping"))

    @property
    def facts(self) -> dict[str, Any]:
        heads = [asdict(head) for head in self.heads]
        return {"heads": heads, "parameters": self.parameters, "tail": self.tail.facts, "grouping": self.grouping}

    def names(self) -> list[str]:
        """`parameters`, or for a fit that did not store them, each head's weight and the bias beside it."""
        if self.parameters:
            return self.parameters
        wanted = {name for head in self.heads for name in head.key.split("+")}
        wanted |= {name.removesuffix("weight") + "bias" for name in wanted}
        wanted |= {head.added_bias for head in self.heads if head.added_bias}
        return [name for name, _ in twin(self.model).named_parameters() if name in wanted]

    def capture(self, inputs: Inputs, *, exact: bool = False) -> Capture:
        if not self.heads:
            return capture_dense(self.model, self.runner, self.task, self.parameters, inputs)
        return capture(self.model, self.runner, self.task, self.heads, self.tail, inputs, exact=exact)

    def captures(self, inputs: Inputs, *, exact: bool = False) -> Iterator[Capture]:
        """For one group of rows after another."""
        known = self.grouping
        groups = row_groups(inputs, known["cost"]) if known and known["batched"] == batched(inputs) else []
        for part in map(inputs.select, groups) if len(groups) > 1 else [inputs]:
            captured = self.capture(part, exact=exact)
            offsets.note(self.model, self.task, captured.rows.outputs)
            yield captured

    def labelled_rows(self, data: Data, *, judge: bool = True) -> Iterator[tuple[Linearised, Tensor, Batch]]:
        """For each batch: its positions that have a target, and the mask that picked them, (rows, positions each)."""
        audit = Audit(self.task, data)
        self._split(data)
        for batch in data:
            rows, keep = self._labelled(batch, audit if judge else self.task)
            if len(rows):
                yield rows, keep, batch
        if judge:
            audit.finish()
        if self.tail.learning:
            self.tail.merge(data.ranks.gather("the last layer", self.tail))

    def _labelled(self, batch: Batch, reader: Audit | Task) -> tuple[Linearised, Tensor]:
        try:
            captured = self.capture(batch.inputs)
        except NoFastRule as error:
            raise ModelError(f"The last layer acts differently on {batch.name} than on the first. {error}") from None
        rows = captured.rows
        targets, keep = reader.targets(batch, Reading(captured.layout, rows.outputs, rows.variance))
        n_rows = captured.layout.shape[0] if batch.examples is None else len(batch.examples)
        return replace(rows, targets=targets)[keep], keep.view(n_rows, -1) if keep.any() else keep

    def _split(self, data: Data) -> None:
        data.split_for(self.model, self.runner, self.grouping["cost"] if self.grouping else 0.0)

    def held_out_rows(self, validation: Data | None, seed: int) -> Linearised | None:
        if validation is None:
            return None
        reservoir = Reservoir(seed, validation.start)
        for rows, _, _ in self.labelled_rows(validation):
            reservoir.add(rows)
        reservoir.merge(validation.ranks)
        return reservoir.rows()


def _jacobian_values(model: nn.Module, ends: Ends, inputs: Inputs, limit: float) -> int:
    count = sum(tensor.numel() for name, tensor in twin(model).named_parameters() if name in ends.parameters)
    values = ends.output_values * count
    if (each := gibibytes(values // (inputs.rows or 1))) > limit / 4:
        raise TooLargeError(
            f"The last layer ({', '.join(ends.parameters[:5])}) needs its whole Jacobian, which takes {4 * each:,.2f} "
            f"GiB to compute for one row, and the limit is {limit:g}. Use LaplaceWrapper, or a larger max_memory_gib."
        )
    return values


def gibibytes(float64_values: int) -> float:
    return float64_values * torch.float64.itemsize / 2**30
