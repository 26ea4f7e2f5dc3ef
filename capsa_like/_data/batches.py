"""Read one batch, in any of the forms that users hold, as the model's arguments and a target.

A batch may be an array, a tuple that ends in its target, a dict of arguments, or whatever a `batch_fn` understands.
The model's signature settles which item is which. Arrays and data frames become tensors, with NaN where a value is
masked or missing.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._errors import DataError
from .._kernel.arrays import to_array
from .._kernel.decomposition import statistics_dtype
from .._likelihoods.likelihood import is_out_of_scope
from .._model.functional_copy import functional_copy
from .._model.inputs import HuggingFaceConventions, Inputs, positional_names, unwrap_peft
from .._model.operations import tensor_leaves
from .._model.parameters import input_placement, placement
from .._model.run import DETECTOR_ADVICE, has_boxes
from .._model.trials import try_or_none
from .._runtime.torch_private import tree_map_only, unwrap

CollateFn = Callable[[list[Any]], Any]
BatchFn = Callable[[Any], tuple[Any, Any, Any]]

_TARGET_KEYS = ("labels", "label", "target", "y")
_SPAN_KEYS = ("start_positions", "end_positions")
_BATCH_FN_ADVICE = "batch_fn, a function from a batch to (args, kwargs, target)."


@dataclass(frozen=True)
class Batch:
    """The model's arguments and their targets, on the model's device."""

    inputs: Inputs
    targets: Tensor | None
    examples: Tensor | None
    """Each row's index in its dataset, where there is one."""
    name: str
    """What messages call it, such as "batch 2 of the training data"."""
    self_labelled: bool = False
    """Whether it has no targets, and the model's predictions are to stand for them."""
    argument_names: tuple[str, ...] = ()
    """The model's `positional_names`, by which a mask is recognised."""

    def select(self, index: slice | list[int]) -> "Batch":
        """Return some rows. Targets with another number of rows stay whole, so that their check refuses them."""
        rows, targets = self.inputs.rows, self.targets
        if targets is not None and targets.ndim:
            by_row = targets if len(targets) == rows else targets.squeeze()
            if self.inputs.has_rows(by_row):
                targets = by_row[index]
        examples = self.examples[index] if self.examples is not None and len(self.examples) == rows else None
        return replace(self, inputs=self.inputs.select(index), targets=targets, examples=examples)

    def in_scope(self) -> "Batch | None":
        """Drop the rows whose target is `OUT_OF_SCOPE`. Return `None` if that leaves none."""
        if self.targets is None or not (outside := is_out_of_scope(self.targets)).any():
            return self
        if not self.inputs.has_rows(outside):
            return self
        rows = (~outside.reshape(len(outside), -1).any(1)).nonzero()[:, 0].tolist()
        return self.select(rows) if rows else None

    def take(self, rows: np.ndarray) -> "Batch":
        return self.select(rows.tolist())

    def example_of_each_position(self, positions: int) -> Tensor:
        """Return the index of the example that each position of the model's output belongs to."""
        assert self.examples is not None
        if positions % len(self.examples):
            raise DataError(
                f"The model returned {positions} predictions for the {len(self.examples)} examples of {self.name}, so "
                "they cannot be matched with their examples' weights. Pass a list of batches."
            )
        return self.examples.repeat_interleave(positions // len(self.examples))

    def required_targets(self) -> Tensor:
        """Return the targets, and raise if there are none or the batch looks like a single example."""
        if self.targets is None:
            raise DataError(
                f"There are no targets in {self.name}. Pass fit(x, y), validation=(x, y), or batches such as (x, y) "
                f"or a dict with one of the keys {_TARGET_KEYS}. For other forms, pass {_BATCH_FN_ADVICE}"
            )
        if self.targets.ndim == 0 and self.inputs.rows != 1:
            raise DataError(
                f"There is one target in {self.name}, so it looks like a single example. "
                "Put a list of examples in a DataLoader."
            )
        return self.targets

    def has_same_values(self, other: "Batch") -> bool:
        """Return whether two batches hold the same values, whatever their names and shapes."""

        def values(batch: Batch) -> list[Tensor]:
            tensors = [*ordered_tensors(batch.inputs), *tensor_leaves(batch.targets)]
            return [tensor.flatten().cpu().double().nan_to_num() for tensor in tensors]

        first, second = values(self), values(other)
        return len(first) == len(second) and all(map(torch.equal, first, second))


def ordered_tensors(inputs: Inputs) -> list[Tensor]:
    """Return a call's tensors, with the keyword arguments sorted by name."""
    return tensor_leaves([inputs.args, [inputs.kwargs[key] for key in sorted(inputs.kwargs)]])


class HeadName(NamedTuple):
    """One of a model's several heads."""

    name: str
    among: tuple[str, ...]
    """The names of all the heads."""
    alone: bool = False
    """Whether the data is read for this head only, so its targets need no name."""


class BatchReader:
    """Splits batches for one model, and puts them on its device in its floating type."""

    def __init__(
        self,
        model: nn.Module,
        batch_fn: BatchFn | None,
        *,
        labelled: bool,
        n_items: int | None = None,
        columns: list[list[str]] | None = None,
        collate_fn: CollateFn | None = None,
        head: HeadName | None = None,
        drops_targets: bool = False,
    ):
        """If `labelled`, a tuple's last item is always its target. `n_items` is how many inputs it had in `fit`.

        `columns` are the names that data frames had in `fit`. `collate_fn` makes a batch from a dataset's rows.
        """
        self._model, self.batch_fn, self.collate_fn = model, batch_fn, collate_fn
        self.labelled, self.n_items, self._drops_targets = labelled, n_items, drops_targets
        self.expects_targets = labelled and not drops_targets
        """Whether an ambiguous last item is a target. Where targets are dropped, a mask would be lost unnoticed."""
        self.frames = FrameColumns(columns)
        self.other_batch_fns: list[tuple[str, BatchFn]] = []
        """The name and the `batch_fn` of other wrappers that get these batches. None may read one differently."""
        self._takes_integers: bool | None = None
        self._head, self.heads = head, head.among if head else ()
        self._device, self._dtype = input_placement(model)
        self._target_device = placement(model)[0]
        model = unwrap(model)
        self._conventions = HuggingFaceConventions(model, labelled=labelled)
        self._argument_names = positional_names(model)
        scripted = isinstance(model, torch.jit.ScriptModule)
        self._signature = inspect.signature((lambda *args, **kwargs: None) if scripted else model.forward)
        parameters = self._signature.parameters.values()
        self._positional = [p for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._n_required = sum(p.default is p.empty for p in self._positional)

    @property
    def n_inputs(self) -> int:
        """The number of items in a tuple that are inputs."""
        return self.n_items or max(1, self._n_required)

    def read(self, raw: Any, examples: Tensor | None, name: str) -> Batch:
        """Read the user's batch. `examples` are its rows' indices in their dataset."""

        def read_by(batch_fn: BatchFn) -> Batch | None:
            return try_or_none("read a batch", lambda: self._read(copy.deepcopy(raw), examples, name, batch_fn))

        others = [(wrapper, read_by(batch_fn)) for wrapper, batch_fn in self.other_batch_fns]
        batch = self._read(raw, examples, name, self.batch_fn)
        if differing := [wrapper for wrapper, other in others if other and not batch.has_same_values(other)]:
            raise DataError(
                f"The batch_fn of {differing[0]!r} finds other inputs or targets in {name} than the first wrapper "
                "does, but all are evaluated on the same ones. Compare it in a call of its own."
            )
        return batch

    def _read(self, raw: Any, examples: Tensor | None, name: str, batch_fn: BatchFn | None) -> Batch:
        args, kwargs, target = self._split(raw, name) if batch_fn is None else _checked_split(batch_fn(raw))
        inputs = Inputs(self._convert(tuple(args), name), self._convert(dict(kwargs), name))
        if self.frames.saw_integer_frame:
            inputs = self._as_floats(inputs)
        self.require_no_boxes(target, name)
        target = None if self._drops_targets else self._head_target(target, name)
        target = self.frames.array(target, name) if is_frame(target) else target
        targets = None if target is None else to_tensor(target, f"The targets of {name}").to(self._target_device)
        inputs, targets = self._conventions.apply(inputs, targets, self._device, name)
        return Batch(inputs, targets, examples, name, argument_names=self._argument_names)

    def require_no_boxes(self, targets: Any, name: str) -> None:
        """Refuse a detector's targets, unless targets are dropped."""
        if has_boxes(targets) and not self._drops_targets:
            raise DataError(f"The targets of {name} are boxes. {DETECTOR_ADVICE}")

    def _head_target(self, target: Any, name: str) -> Any:
        """Pick this reader's target from a dict by head, if the model has several heads."""
        is_dict = isinstance(target, Mapping)
        if self._head is None:
            if is_dict and self.labelled:
                raise DataError(
                    f"The targets of {name} are a dict. For several heads, pass output_fn as a dict by head."
                )
            return target
        if target is None or not self.labelled:
            return None
        if self._head.alone and not is_dict:
            return target
        if not is_dict or self._head.name not in target:
            actual = f"have {list(target)}" if is_dict else f"are a {type(target).__name__}"
            raise DataError(f"The targets of {name} must be a dict by head, with {list(self.heads)}, but {actual}.")
        return target[self._head.name]

    def _as_floats(self, inputs: Inputs) -> Inputs:
        """Cast integer inputs to floats unless the model takes them. pandas stores whole numbers as integers."""
        if self._takes_integers is None:
            try:
                inputs.map(Tensor.clone).run(functional_copy(self._model))
                self._takes_integers = True
            except RuntimeError:
                self._takes_integers = False
        return inputs if self._takes_integers else inputs.map(lambda tensor: tensor.to(self._dtype))

    @property
    def keys(self) -> set[str]:
        """The keys of a dict batch that name an argument or a target. A peft model passes its arguments on."""
        base = unwrap_peft(self._model)
        passed_on = () if base is unwrap(self._model) else inspect.signature(base.forward).parameters
        return {*self._signature.parameters, *passed_on, *_TARGET_KEYS, *self.heads}

    def collate_columns(self, function: CollateFn | None) -> "Collate":
        """Return the collate function for a dataset with named columns."""
        return Collate(None if self.batch_fn else self.keys, (*_TARGET_KEYS, *self.heads), function)

    def _split(self, raw: Any, name: str) -> tuple[Any, Any, Any]:
        """Split a batch into (args, kwargs, target) without a `batch_fn`."""
        if is_array(raw):
            return (raw,), {}, None
        if isinstance(raw, Mapping):
            return self._split_mapping(raw, name)
        if not isinstance(raw, tuple | list) or not raw:
            raise DataError(f"Cannot read {name}, which is a {type(raw).__name__}. Pass {_BATCH_FN_ADVICE}")
        self.require_no_boxes(raw[-1], name)  # before a list of images is taken for several inputs
        items, target = (raw[:-1], raw[-1]) if self._ends_in_target(raw, name) else (raw, None)
        if self.labelled:
            self.n_items = len(items)
        if len(items) == 1 and isinstance(items[0], Mapping):
            args, kwargs, inner_target = self._split_mapping(items[0], name)
            return args, kwargs, inner_target if target is None else target
        if len(items) == 1 and isinstance(items[0], tuple | list) and len(self._positional) > 1:
            items = items[0]
        if not self._accepts(*items):
            raise DataError(
                f"The model's forward{self._signature} cannot take the {len(items)} inputs of {name}. "
                f"Pass {_BATCH_FN_ADVICE}"
            )
        return items, {}, target

    def _ends_in_target(self, items: Any, name: str) -> bool:
        """Return whether a tuple's last item is its target, and raise if that is ambiguous."""
        if len(items) == 1:
            return False
        if self.expects_targets and not (len(items) == self._n_required and all(map(is_array, items))):
            return True
        if self.n_items:
            return len(items) > self.n_items
        if len(items) <= self._n_required:
            is_nested = len(items) == 2 and isinstance(items[0], Mapping | tuple | list)  # as in ((x1, x2), y)
            return is_nested and len(items[0]) >= self._n_required
        # An optional argument such as a mask has the first input's leading axes, and so can a target.
        first_shape, last_shape = np.shape(items[0]) if is_array(items[0]) else (), np.shape(items[-1])
        optional = self._positional[len(items) - 1 :]
        if optional and optional[0].default is None and len(last_shape) > 1 and last_shape[:2] == first_shape[:2]:
            raise DataError(
                f"The last item of {name} could be a target or the model's argument {optional[0].name!r}. "
                f"Give batches as dicts of arguments, or pass {_BATCH_FN_ADVICE}"
            )
        return True

    def _split_mapping(self, raw: Mapping[str, Any], name: str) -> tuple[Any, Any, Any]:
        """Split a dict into (args, kwargs, target). The ends of a span, or all heads, form one target."""
        if all(key in raw for key in _SPAN_KEYS):
            ends = [to_tensor(raw[key], f"The {key} of {name}").flatten() for key in _SPAN_KEYS]
            raw = {key: value for key, value in raw.items() if key not in _SPAN_KEYS} | {"labels": torch.stack(ends, 1)}
        if heads := {key: raw[key] for key in self.heads if key in raw}:
            raw = {key: value for key, value in raw.items() if key not in heads} | {"labels": heads}
        required = {p.name for p in self._positional[: self._n_required]}
        keys = [key for key in _TARGET_KEYS if key in raw and key not in required]
        if len(keys) > 1:
            raise DataError(f"The keys {keys} of {name} could each be the target. Pass {_BATCH_FN_ADVICE}")
        target = raw[keys[0]] if keys else None
        kwargs = {key: value for key, value in raw.items() if key not in keys}
        if self._accepts(**kwargs):
            return (), kwargs, target
        if len(kwargs) == 1:
            return tuple(kwargs.values()), {}, target
        raise DataError(
            f"The keys {list(kwargs)} of {name} are not the arguments of the model's forward{self._signature}. "
            f"The target's key must be one of {_TARGET_KEYS}. Pass {_BATCH_FN_ADVICE}"
        )

    def _accepts(self, /, *args: Any, **kwargs: Any) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def to_model_device(self, raw: Any, name: str) -> Any:
        """Convert a batch's arrays and keep its structure. Targets are not rounded to half precision."""
        target = None if self.batch_fn else self._split(raw, name)[2]

        def place(value: Any) -> Tensor:
            if value is target and isinstance(value, Tensor) and value.is_floating_point():
                return value.to(self._device, statistics_dtype(self._dtype))
            return self._convert(value, name)

        return tree_map_only(is_array, place, raw)

    def _convert(self, values: Any, name: str) -> Any:
        """Copy every array in a nested structure to the model's device, with floats in the model's type."""

        def convert(value: Any) -> Tensor:
            if isinstance(value, Tensor):  # exactly one copy, whether or not the device changes
                dtype = self._dtype if value.is_floating_point() else value.dtype
                return value.detach().to(self._device, dtype, copy=True)
            tensor = to_tensor(self.frames.array(value, name) if is_frame(value) else value, f"The inputs of {name}")
            return tensor.to(self._device, self._dtype if tensor.is_floating_point() else tensor.dtype)

        return tree_map_only(is_array, convert, values)


def _checked_split(result: Any) -> tuple[Any, Any, Any]:
    """Check what a `batch_fn` returned, and return it as (args, kwargs, target)."""
    if not (isinstance(result, tuple | list) and len(result) == 3 and isinstance(result[1] or {}, Mapping)):
        raise DataError("batch_fn must return (args, kwargs, target), as in ((x,), {}, y).")
    args, kwargs, target = result
    return args if isinstance(args, tuple | list) else (args,), kwargs or {}, target


class FrameColumns:
    """Puts the columns of data frames in the order that they had in `fit`."""

    def __init__(self, known: list[list[str]] | None):
        """`known` has the column names of each frame of the training data. With `None`, they are yet to be seen."""
        self.training_columns, self._learning = known or [], known is None
        self.saw_integer_frame = False

    def array(self, frame: Any, what: str) -> np.ndarray:
        """Return a frame's values, with the columns of the training frame that shares the most names with it."""
        array, names = to_array(frame), list(map(str, frame.columns))
        self.saw_integer_frame |= array.dtype.kind in "iub"
        if array.dtype.kind in "iu" and array.itemsize < 4:  # as pandas stores category codes. No embedding takes them
            array = array.astype(np.int64)
        if names in self.training_columns:
            return array
        wanted = max(self.training_columns, key=lambda columns: len(set(columns) & set(names)), default=[])
        if set(wanted).isdisjoint(names):
            if self._learning:
                self.training_columns.append(names)
                return array
            named = filter(_are_names, self.training_columns)
            same_width = [columns for columns in named if len(columns) == len(names)]
            if not same_width or not _are_names(names):
                return array
            wanted = same_width[0]
        if missing := [name for name in wanted if names.count(name) != 1 or wanted.count(name) != 1]:
            raise DataError(
                f"A data frame of {what} needs exactly one column named {missing[0]!r}, as in the training data, "
                f"but has {names.count(missing[0])}. Name the columns as they were in fit."
            )
        return array[:, [names.index(name) for name in wanted]]

    def require_not_one_row(self, series: Any, what: str) -> None:
        """Refuse a pandas series that is one row of a frame, since its values would pass for rows."""
        for columns in filter(_are_names, self.training_columns):
            if len(series) == len(columns) and set(map(str, series.index)) == set(columns):
                raise DataError(f"A series in {what} is one row of a frame. Keep it a frame, as in frame.iloc[[0]].")


def _are_names(columns: list[str]) -> bool:
    """Return whether these are real names, and not the numbers of a frame that was given none."""
    return not all(map(str.isdigit, columns))


@dataclass(frozen=True)
class Collate:
    """Collates rows of a Hugging Face dataset, without the columns that the model does not take, as `Trainer` does."""

    arguments: Collection[str] | None
    """The names that the model takes, and the `targets`. `None` keeps every column."""
    targets: Collection[str]
    function: CollateFn | None

    def __call__(self, rows: list[Mapping[str, Any]]) -> Any:
        if self.function is None:
            return {name: _stack_column(name, [row[name] for row in rows]) for name in self._used_columns(rows[0])}
        if type(self.function).__module__.startswith("transformers."):  # these pad or stack every column
            rows = [{name: row[name] for name in self._used_columns(row)} for row in rows]
        batch = self.function(rows)
        return {name: batch[name] for name in self._used_columns(batch)} if isinstance(batch, Mapping) else batch

    def _used_columns(self, row: Mapping[str, Any]) -> list[str]:
        """Keep the columns that the model takes. If none names an input, keep the targets and all that is not text."""
        if self.arguments is None:
            return list(row)
        if any(name in self.arguments and name not in self.targets for name in row):
            return [name for name in row if name in self.arguments]
        return [name for name, value in row.items() if name in self.targets or not isinstance(value, str)]


def _stack_column(name: str, values: list[Any]) -> Any:
    if isinstance(values[0], str):
        return values
    try:
        return torch.stack(values) if isinstance(values[0], torch.Tensor) else np.array(values)
    except (ValueError, RuntimeError) as error:
        raise DataError(
            f"The rows of the dataset's column {name!r} differ in length. Pass collate_fn to pad them, such as "
            "transformers.DataCollatorWithPadding(tokenizer)."
        ) from error


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def is_frame(value: Any) -> bool:
    return is_array(value) and hasattr(value, "columns")


def to_tensor(value: Any, what: str) -> Tensor:
    """Copy an array to a tensor. It must be a copy, since a generator may refill the buffer that it yielded."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    try:
        array = np.array(to_array(value), order="C")
        if array.dtype == object:  # such as a table with both float and boolean columns
            array = array.astype(np.float64)
        return torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" and array.itemsize > 1 else array)
    except (TypeError, ValueError) as error:
        raise DataError(f"{what} are not an array of numbers ({error}). Encode them as numbers.") from error
