"""One batch, in any of the forms that users hold, as the model's arguments and a target.

The rows of a Hugging Face dataset as a batch.

Arrays and data frames as tensors. A value that is masked or missing becomes NaN.
"""

import copy
import inspect
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._errors import DataError
from .._kernel.decomposition import statistics_dtype
from .._likelihoods.likelihood import is_out_of_scope
from .._model.functional_copy import functional_copy
from .._model.inputs import Conventions, Inputs, core_of
from .._model.parameters import entrance, placement
from .._model.trials import attempt
from .._runtime.torch_private import tree_leaves, tree_map_only, unwrap


def is_array(value: Any) -> bool:
    return hasattr(value, "__array__") and hasattr(value, "shape")


def is_frame(value: Any) -> bool:
    return is_array(value) and hasattr(value, "columns")


def to_array(value: Any) -> np.ndarray:
    if np.ma.is_masked(value):
        return value.astype(np.promote_types(value.dtype, np.float32)).filled(np.nan)
    array = np.asarray(value)
    if array.dtype == object and hasattr(value, "isna"):  # pandas' NA is no number
        array = np.where(np.asarray(value.isna()), np.nan, array)
    return array


def to_tensor(value: Any, what: str) -> Tensor:
    """A copy, since a generator may refill the buffer that it yielded."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    try:
        array = np.array(to_array(value), order="C")
        if array.dtype == object:  # such as a table with both float and boolean columns
            array = array.astype(np.float64)
        return torch.from_numpy(array.astype(np.int64) if array.dtype.kind == "u" and array.itemsize > 1 else array)
    except (TypeError, ValueError) as error:
        raise DataError(
            f"{what} are not an array of numbers. Encode them as numbers. A wrapper can also take batch_fn, a function "
            "from a batch to (args, kwargs, target)."
        ) from error


class Frames:
    """Puts the columns of data frames in the order that they had in `fit`."""

    def __init__(self, known: list[list[str]] | None):
        """`known` has the names in each frame of the training data. With `None`, they are yet to be seen."""
        self.known, self._learns = known or [], known is None
        self.whole_numbers = False
        """Whether a frame has held integers alone."""

    def array(self, frame: Any, what: str) -> np.ndarray:
        array, names = to_array(frame), list(map(str, frame.columns))
        self.whole_numbers |= array.dtype.kind in "iub"
        if names in self.known:
            return array
        wanted = max(self.known, key=lambda own: len(set(own) & set(names)), default=[])
        if not set(wanted) & set(names):
            renamed = [own for own in self.known if len(own) == len(names) and _are_names(own)]
            if self._learns:
                self.known.append(names)
            if self._learns or not renamed or not _are_names(names):
                return array
            wanted = renamed[0]
        if missing := [name for name in wanted if names.count(name) != 1 or wanted.count(name) != 1]:
            raise DataError(
                f"A data frame of {what} needs exactly one column named {missing[0]!r}, as in the training data, "
                f"but has {names.count(missing[0])}. Name the columns as they were in fit."
            )
        return array[:, [names.index(name) for name in wanted]]


def _are_names(columns: list[str]) -> bool:
    """As against the numbers of a frame that was given none."""
    return not all(map(str.isdigit, columns))


CollateFn = Callable[[list[Any]], Any]


def is_hugging_face(dataset: Any) -> bool:
    return any(kind.__module__.partition(".")[0] == "datasets" for kind in type(dataset).__mro__)


@dataclass(frozen=True)
class Collate:
    """Leaves out the columns that the model does not take, as `transformers.Trainer` does."""

    arguments: Collection[str] | None
    """The names that the model takes. `None` keeps every column."""
    targets: Collection[str]
    function: CollateFn | None

    def __call__(self, rows: list[Mapping[str, Any]]) -> Any:
        if self.function is None:
            return {name: _stacked(name, [row[name] for row in rows]) for name in self._used(rows[0])}
        if type(self.function).__module__.startswith("transformers."):  # these pad or stack every column
            rows = [{name: row[name] for name in self._used(row)} for row in rows]
        batch = self.function(rows)
        return {name: batch[name] for name in self._used(batch)} if isinstance(batch, Mapping) else batch

    def _used(self, row: Mapping[str, Any]) -> list[str]:
        if self.arguments is None:
            return list(row)
        if any(name in self.arguments and name not in self.targets for name in row):
            return [name for name in row if name in self.arguments or name in self.targets]
        return [name for name, value in row.items() if name in self.targets or not isinstance(value, str)]


def _stacked(name: str, values: list[Any]) -> Any:
    if isinstance(values[0], str):
        return values
    try:
        return torch.stack(values) if isinstance(values[0], torch.Tensor) else np.array(values)
    except (ValueError, RuntimeError) as error:
        raise DataError(
            f"The rows of the dataset's column {name!r} differ in length. Pass collate_fn to pad them, such as "
            "transformers.DataCollatorWithPadding(tokenizer)."
        ) from error


BatchFn = Callable[[Any], tuple[Any, Any, Any]]

_TARGET_KEYS = ("labels", "label", "target", "y")
_SPAN_KEYS = ("start_positions", "end_positions")
_BATCH_FN = "batch_fn, a function from a batch to (args, kwargs, target)."


class HeadName(NamedTuple):
    """One of a model's several heads."""

    name: str
    among: tuple[str, ...]
    alone: bool = False
    """The data is read for this head only, so its targets need no name."""


@dataclass(frozen=True)
class Batch:
    inputs: Inputs
    targets: Tensor | None
    examples: Tensor | None
    """Each row's index in its dataset, where there is one."""
    name: str
    labels_itself: bool = False
    """It has no targets, and the model's predictions are to stand for them."""

    def select(self, index: slice | list[int]) -> "Batch":
        """Some of its rows. Targets that do not have as many stay whole, for their reader to refuse."""
        rows, targets = self.inputs.rows, self.targets
        if targets is not None and targets.ndim:
            targets = targets if len(targets) == rows else targets.squeeze()
            targets = targets[index] if targets.shape[:1] == (rows,) else self.targets
        examples = self.examples[index] if self.examples is not None and len(self.examples) == rows else None
        return Batch(self.inputs.select(index), targets, examples, self.name, self.labels_itself)

    def in_scope(self) -> "Batch | None":
        """Without the rows for which every answer is wrong. `None` if that leaves none."""
        if self.targets is None or not (outside := is_out_of_scope(self.targets)).any():
            return self
        if outside.shape[:1] != (self.inputs.rows,):
            return self
        rows = (~outside.reshape(len(outside), -1).any(1)).nonzero()[:, 0].tolist()
        return self.select(rows) if rows else None

    def take(self, rows: np.ndarray) -> "Batch":
        return self.select(rows.tolist())

    def owners(self, positions: int) -> Tensor:
        """The example that each position of the model's output belongs to."""
        assert self.examples is not None
        if positions % len(self.examples):
            raise DataError(
                f"The model returned {positions} predictions for the {len(self.examples)} examples of {self.name}, so "
                "they cannot be matched with their examples' weights. Pass a list of batches."
            )
        return self.examples.repeat_interleave(positions // len(self.examples))

    def required_targets(self) -> Tensor:
        if self.targets is None:
            raise DataError(
                f"There are no targets in {self.name}. Pass fit(x, y), validation=(x, y), or batches such as (x, y) "
                f"or a dict with one of the keys {_TARGET_KEYS}. For other forms, pass {_BATCH_FN}"
            )
        if self.targets.ndim == 0 and self.inputs.rows != 1:
            raise DataError(
                f"There is one target in {self.name}, so it looks like a single example. "
                "Put a list of examples in a DataLoader."
            )
        return self.targets

    def holds_the_same(self, other: "Batch") -> bool:
        """Values, whatever their names and shapes."""

        def values(batch: Batch) -> list[Tensor]:
            named = [batch.inputs.kwargs[key] for key in sorted(batch.inputs.kwargs)]
            leaves = tree_leaves([batch.inputs.args, named, batch.targets])
            return [leaf.flatten().cpu().double().nan_to_num() for leaf in leaves if isinstance(leaf, Tensor)]

        own, others = values(self), values(other)
        return len(own) == len(others) and all(map(torch.equal, own, others))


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
    ):
        """`labelled`: a tuple's last item is always its target. `n_items`: how many came before it in `fit`.

        `columns` are the names that data frames had in `fit`. `collate_fn` makes a batch from a dataset's rows.
        """
        self.frames, self.collate_fn, self._model = Frames(columns), collate_fn, model
        self.also_for: list[tuple[str, BatchFn]] = []
        """The name and the `batch_fn` of other wrappers that get these batches. None may read one differently."""
        self._takes_integers: bool | None = None
        self._head, self.heads = head, head.among if head else ()
        self._batch_fn, self.labelled, self.n_items = batch_fn, labelled, n_items
        (self._device, self._dtype), self._home = entrance(model), placement(model)[0]
        model = unwrap(model)
        self._conventions = Conventions(model, labelled=labelled)
        scripted = isinstance(model, torch.jit.ScriptModule)
        self._signature = inspect.signature((lambda *args, **kwargs: None) if scripted else model.forward)
        named = self._signature.parameters.values()
        self._positional = [p for p in named if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        self._required = sum(p.default is p.empty for p in self._positional)

    @property
    def splits_its_own(self) -> bool:
        return self._batch_fn is not None

    @property
    def n_inputs(self) -> int:
        return self.n_items or max(1, self._required)

    def read(self, raw: Any, examples: Tensor | None, name: str) -> Batch:
        def read_by(batch_fn: BatchFn) -> Batch | None:
            return attempt("read a batch", lambda: self._read(copy.deepcopy(raw), examples, name, batch_fn))

        others = [(whose, read_by(batch_fn)) for whose, batch_fn in self.also_for]
        batch = self._read(raw, examples, name, self._batch_fn)
        if unlike := [whose for whose, other in others if other and not batch.holds_the_same(other)]:
            raise DataError(
                f"The batch_fn of {unlike[0]!r} finds other inputs or targets in {name} than the first wrapper does, "
                "but all are judged on the same ones. Compare it in a call of its own."
            )
        return batch

    def _read(self, raw: Any, examples: Tensor | None, name: str, batch_fn: BatchFn | None) -> Batch:
        args, kwargs, target = self._split(raw, name) if batch_fn is None else self._custom(batch_fn(raw))
        inputs = Inputs(self.convert(tuple(args), name), self.convert(dict(kwargs), name))
        inputs = self._as_floats(inputs) if self.frames.whole_numbers else inputs
        target = self._of_head(target, name)
        target = self.frames.array(target, name) if is_frame(target) else target
        targets = None if target is None else to_tensor(target, f"The targets of {name}").to(self._home)
        inputs, targets = self._conventions.applied(inputs, targets, self._device, name)
        return Batch(inputs, targets, examples, name)

    def _of_head(self, target: Any, name: str) -> Any:
        if self._head is None and isinstance(target, Mapping) and self.labelled:
            raise DataError(f"The targets of {name} are a dict. For several heads, pass output_fn as a dict by head.")
        if self._head is None or target is None or not self.labelled:
            return None if self._head else target
        if self._head.alone and not isinstance(target, Mapping):
            return target
        if not isinstance(target, Mapping) or self._head.name not in target:
            found = f"have {list(target)}" if isinstance(target, Mapping) else f"are a {type(target).__name__}"
            raise DataError(f"The targets of {name} must be a dict by head, with {list(self.heads)}, but {found}.")
        return target[self._head.name]

    def _as_floats(self, inputs: Inputs) -> Inputs:
        """pandas stores a table of whole numbers as integers, be they indices or measurements. The model tells."""
        if self._takes_integers is None:
            own = inputs.map(Tensor.clone)
            try:
                self._takes_integers = functional_copy(self._model)(*own.args, **own.kwargs) is not None
            except RuntimeError:
                self._takes_integers = False
        return inputs if self._takes_integers else inputs.map(lambda tensor: tensor.to(self._dtype))

    @property
    def keys(self) -> set[str]:
        """Those that have a meaning in a batch that is a dict. A PEFT model passes its arguments on."""
        core = core_of(model := unwrap(self._model))
        passed_on = inspect.signature(core.forward).parameters if core is not model else ()
        return {*self._signature.parameters, *passed_on, *_TARGET_KEYS, *self.heads}

    def collate_columns(self, function: CollateFn | None) -> Collate:
        """For a dataset with named columns."""
        return Collate(None if self._batch_fn else self.keys, (*_TARGET_KEYS, *self.heads), function)

    def _custom(self, result: Any) -> tuple[Any, Any, Any]:
        if not (isinstance(result, tuple | list) and len(result) == 3 and isinstance(result[1] or {}, Mapping)):
            raise DataError("batch_fn must return (args, kwargs, target), as in ((x,), {}, y).")
        args, kwargs, target = result
        return args if isinstance(args, tuple | list) else (args,), kwargs or {}, target

    def _split(self, raw: Any, name: str) -> tuple[Any, Any, Any]:
        if is_array(raw):
            return (raw,), {}, None
        if isinstance(raw, Mapping):
            return self._split_mapping(raw, name)
        if not isinstance(raw, tuple | list) or not raw:
            raise DataError(f"Cannot read {name}, which is a {type(raw).__name__}. Pass {_BATCH_FN}")
        items, target = (raw[:-1], raw[-1]) if self._ends_in_target(raw, name) else (raw, None)
        if self.labelled:
            self.n_items = len(items)
        if len(items) == 1 and isinstance(items[0], Mapping):
            args, kwargs, own = self._split_mapping(items[0], name)
            return args, kwargs, own if target is None else target
        if len(items) == 1 and isinstance(items[0], tuple | list) and len(self._positional) > 1:
            items = items[0]
        if not self._accepts(*items):
            raise DataError(
                f"The model's forward{self._signature} cannot take the {len(items)} inputs of {name}. Pass {_BATCH_FN}"
            )
        return items, {}, target

    def _ends_in_target(self, items: Any, name: str) -> bool:
        if len(items) == 1 or (self.labelled and not (len(items) == self._required and all(map(is_array, items)))):
            return len(items) > 1
        if self.n_items:
            return len(items) > self.n_items
        if len(items) <= self._required:
            return len(items) == 2 and isinstance(items[0], Mapping | tuple | list) and len(items[0]) >= self._required
        first, last = np.shape(items[0]) if is_array(items[0]) else (), np.shape(items[-1])
        optional = self._positional[len(items) - 1 :][:1]
        if optional and optional[0].default is None and len(last) > 1 and last[:2] == first[:2]:
            raise DataError(
                f"The last item of {name} could be a target or the model's argument {optional[0].name!r}. "
                f"Give batches as dicts of arguments, or pass {_BATCH_FN}"
            )
        return True

    def _split_mapping(self, raw: Mapping[str, Any], name: str) -> tuple[Any, Any, Any]:
        if all(key in raw for key in _SPAN_KEYS):
            ends = [to_tensor(raw[key], f"The {key} of {name}").flatten() for key in _SPAN_KEYS]
            raw = {key: value for key, value in raw.items() if key not in _SPAN_KEYS} | {"labels": torch.stack(ends, 1)}
        if heads := {key: raw[key] for key in self.heads if key in raw}:
            raw = {key: value for key, value in raw.items() if key not in heads} | {"labels": heads}
        required = {p.name for p in self._positional[: self._required]}
        keys = [key for key in _TARGET_KEYS if key in raw and key not in required]
        if len(keys) > 1:
            raise DataError(f"The keys {keys} of {name} could each be the target. Pass {_BATCH_FN}")
        target = raw[keys[0]] if keys else None
        kwargs = {key: value for key, value in raw.items() if key not in keys}
        if self._accepts(**kwargs):
            return (), kwargs, target
        if len(kwargs) == 1:
            return tuple(kwargs.values()), {}, target
        raise DataError(
            f"The keys {list(kwargs)} of {name} are not the arguments of the model's forward{self._signature}. "
            f"The target's key must be one of {_TARGET_KEYS}. Pass {_BATCH_FN}"
        )

    def _accepts(self, /, *args: Any, **kwargs: Any) -> bool:
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return False
        return True

    def placed(self, raw: Any, name: str) -> Any:
        """A batch of arrays in its own form, as `convert` gives it. Targets are not rounded to a half type."""
        target, whole = None if self._batch_fn else self._split(raw, name)[2], statistics_dtype(self._dtype)

        def place(value: Any) -> Tensor:
            exact = value is target and isinstance(value, Tensor) and value.is_floating_point()
            return value.to(self._device, whole) if exact else self.convert(value, name)

        return tree_map_only(is_array, place, raw)

    def convert(self, values: Any, name: str) -> Any:
        def convert(value: Any) -> Tensor:
            if isinstance(value, Tensor):  # one copy, be it to another device or not
                dtype = self._dtype if value.is_floating_point() else value.dtype
                return value.detach().to(self._device, dtype, copy=True)
            tensor = to_tensor(self.frames.array(value, name) if is_frame(value) else value, f"The inputs of {name}")
            return tensor.to(self._device, self._dtype if tensor.is_floating_point() else tensor.dtype)

        return tree_map_only(is_array, convert, values)
