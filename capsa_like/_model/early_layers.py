"""Choose what novelty reads of a model's inputs and early layers: signals that do not depend on a row's batch.

Short sequences beside padded copies, from which the model's own outputs tell what it takes for padding.

Summaries of each row's inputs, and of what a model's first layers compute for it, taken as it runs.

A layer is known by its operation, so that a module's class or name plays no part.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import ModelError
from .._runtime import budgets
from .._runtime.state import stored
from .functional_copy import gather_shards
from .inputs import Inputs, between, input_token_mask, tensors_by_name
from .run import Runner, nearly_equal
from .trials import output_comparator, plain_output, try_or_none

_WITHOUT_MATRIX = (F.layer_norm, torch.lstm, torch.gru)  # as their second argument
_CHANNEL_AXES: dict[Any, int] = {
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d], 1),
    **dict.fromkeys([F.linear, F.embedding, *_WITHOUT_MATRIX], -1),
}
MOMENTS, INPUT, TEXTURE = "moments", "input", "texture"
OF_ARGUMENTS = PADDING, COLUMNS, CHANNELS, COLOURS = "padding", "columns", "channels", "colours"


@stored("site")
class Site(NamedTuple):
    """What is read of one operation, or of one argument. Fits store these fields in this order."""

    operation: str
    """Or the argument's name."""
    channels: int
    weights: int
    use: int
    """Which of the operations with that name and those sizes it is."""
    reading: str = MOMENTS
    """`MOMENTS` of its result, or its `INPUT`, or that input's `TEXTURE`.

    Of an argument: the `COLUMNS` of a table, the range of a series' `CHANNELS`, the moments of an image's `COLOURS`,
    or where zeros are `PADDING`.
    """
    row_axis: int = 0
    line: int = 0
    """The width of a picture that the model has flattened. Of an argument, the axis of its colours or positions."""


Place = tuple[str, int, int, int]


@dataclass(frozen=True)
class Summaries:
    values: list[Tensor]
    """For each site, (rows, statistics, channels)."""
    real: Tensor | None
    """Which of the input's tokens are not padding, (rows, tokens), if that is known."""


class Operations(TorchFunctionMode):
    is_done = False

    def __init__(self, model: nn.Module, inputs: Inputs):
        super().__init__()
        self.real, self._uses = input_token_mask(model, inputs), Counter[tuple[str, int, int]]()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not self.is_done and func in _CHANNEL_AXES and len(args) > 1:
            own, axis = result[0] if isinstance(result, tuple) else result, _CHANNEL_AXES[func]
            if own.ndim > 1 and not own.is_nested:
                padding = (kwargs or {}).get("padding_idx", args[2] if len(args) > 2 else None)
                if func is F.embedding and padding is not None and self.real is None and not self._uses:
                    self.real = args[0] != padding if args[0].ndim == 2 else None
                kind = func.__name__, int(own.shape[axis]), 0 if func in _WITHOUT_MATRIX else int(args[1].numel())
                self.meet((*kind, self._uses[kind]), args, own, axis)
                self._uses[kind] += 1
        return result

    def meet(self, place: Place, args: Any, result: Tensor, axis: int) -> None:
        raise NotImplementedError


class Reader(Operations):
    """Around one pass through the model."""

    def __init__(self, sites: Sequence[Site], model: nn.Module, inputs: Inputs):
        super().__init__(model, inputs)
        self._found: dict[Site, Tensor] = {}
        self._sites = sites
        if of_arguments := [site for site in sites if site.reading in OF_ARGUMENTS]:
            named = tensors_by_name(model, inputs) if len(inputs.tensors) > 1 else {}
            for site in sorted(of_arguments, key=lambda site: site.reading != PADDING):
                if (tensor := named.get(site.operation) if named else inputs.tensors[0]) is not None:
                    self._found[site] = self._of_argument(site, tensor.detach())
        self.is_done = len(self._found) == len(sites)

    def _of_argument(self, site: Site, tensor: Tensor) -> Tensor:
        if site.reading == COLOURS:
            return self._moments(tensor, site.line)
        if site.reading == COLUMNS:
            return _precise(tensor[:, None, None] if tensor.ndim == 1 else tensor.flatten(1)[:, None])
        if site.reading == CHANNELS:
            return self._ranges(_precise(tensor.movedim(site.line, 2)))
        filled = tensor.movedim(site.line, 1) != 0
        self.real = between(filled.any(2) if filled.ndim == 3 else filled)
        return _precise(tensor.new_zeros(tensor.shape[0], 1, 0))

    def meet(self, place: Place, args: Any, result: Tensor, axis: int) -> None:
        for site in self._sites:
            if site[:4] == place:
                values = gather_shards((result if site.reading == MOMENTS else args[0]).detach()).movedim(
                    site.row_axis, 0
                )
                values = values.unflatten(1, (values.shape[1] // site.line, site.line)) if site.line else values
                with torch.autocast(values.device.type, enabled=False):
                    self._found[site] = _texture(values) if site.reading == TEXTURE else self._moments(values, axis)
                self.is_done = len(self._found) == len(self._sites)

    def summaries(self) -> Summaries:
        if absent := [site for site in self._sites if site not in self._found]:
            raise ModelError(
                f"This call skips {absent[0].operation} with {absent[0].channels} channels, which fit read, so "
                "its novelty is unknown. Call the model with the same arguments as fit did, with the rows on axis 0."
            )
        return Summaries([self._found[site] for site in self._sites], self.real)

    def _ranges(self, series: Tensor) -> Tensor:
        """Each channel's least value, greatest value and deviation, from (rows, channels, positions), side by side."""
        lowest = highest = series
        if self.real is not None and self.real.shape[1] == series.shape[2]:
            real = self.real[:, None].to(series.device)
            lowest, highest = series.where(real, torch.inf), series.where(real, -torch.inf)
        deviations = self._moments(series, 1)[:, 1]
        return torch.cat([lowest.amin(2), highest.amax(2), deviations], 1)[:, None]

    def _moments(self, values: Tensor, axis: int) -> Tensor:
        """Each channel's mean over the positions, and its deviation if there are any."""
        values = _precise(values.movedim(axis, 1)[:, : budgets.EARLY_CHANNELS])
        if values.ndim == 2:
            return values[:, None].clone()
        values, count = values.flatten(2), values.shape[2:].numel()
        if self.real is not None and self.real.shape[1] == count:
            real = self.real[:, None].to(values.device)
            values, count = values.where(real, 0), real.sum(2).clamp(min=1)  # type: ignore[assignment]
            mean = values.sum(2) / count
            spread = (values - mean[..., None]).where(real, 0).square().sum(2)
        else:
            mean = values.mean(2)
            some = values[..., :: max(1, count // budgets.EARLY_POSITIONS) | 1]
            spread, count = (some - mean[..., None]).square().sum(2), some.shape[2]
        return torch.stack([mean, (spread / count).sqrt()], 1)


def _precise(values: Tensor) -> Tensor:
    return values.to(torch.promote_types(values.dtype, torch.float32))


def _texture(values: Tensor) -> Tensor:
    """The mean, and the size of the deviations and of the first and second differences along the last axis."""
    lines = _precise(values[:, None].flatten(1, -2))
    lines = lines[:, :: max(1, lines.shape[1] * lines.shape[2] // budgets.EARLY_POSITIONS // 8) | 1]
    mean, steps = lines.mean((1, 2)), lines[..., 1:] - lines[..., :-1]
    parts = lines - mean[:, None, None], steps, steps[..., 1:] - steps[..., :-1]
    return torch.stack([mean, *(part.square().mean((1, 2)).sqrt() for part in parts)], 1)[..., None]


_ROWS = 3


@dataclass(frozen=True)
class Sequences:
    """The tensors of a batch that have `length` positions on `axis`."""

    inputs: Inputs
    axis: int
    length: int

    def holds(self, tensor: Tensor) -> bool:
        return tensor.ndim in (2, 3) and len(tensor) == self.inputs.rows and tensor.shape[self.axis] == self.length

    def trials(self, kept: int) -> Iterator[tuple[str, bool, Inputs, Inputs]]:
        """Each filling's name, whether it is on the left, a few rows cut to `kept` positions, and those rows padded.

        The fillings are "zeros", "ones" in ids and masks, and "edge": the end of the row that looks the most padded.
        """
        order = self._changes().argsort(descending=True, stable=True).tolist()
        for left in (False, True):
            short = self._with(order, kept, None, left)
            yield from ((name, left, short, self._with(order, kept, name, left)) for name in ("zeros", "ones", "edge"))

    def ends_in_zeros(self) -> bool:
        """Whether the first or last position of some row is all zeros."""
        ends = next(filter(self.holds, self.inputs.tensors)).movedim(self.axis, 1)[:, [0, -1]]
        return bool((ends.reshape(2 * len(ends), -1) == 0).all(1).any())

    def _changes(self) -> Tensor:
        """How many of each row's positions differ from the one before. Padding has few such."""
        sequences = (tensor.movedim(self.axis, 1) for tensor in self.inputs.tensors if self.holds(tensor))
        differs = ((each[:, 1:] != each[:, :-1]).reshape(len(each), self.length - 1, -1).any(2) for each in sequences)
        return torch.stack([each.sum(1).cpu() for each in differs]).sum(0)

    def _with(self, order: list[int], kept: int, filling: str | None, left: bool) -> Inputs:
        def changed(tensor: Tensor) -> Tensor:
            if tensor.shape[:1] != (self.inputs.rows,):
                return tensor
            rows = tensor[order[:_ROWS]]
            if not self.holds(tensor):  # integers may be lengths, or places in the sequence
                return rows if rows.is_floating_point() or rows.dtype == torch.bool else rows.clamp(max=kept - 1)
            short = rows.narrow(self.axis, self.length - kept if left else 0, kept)
            if filling is None:
                return short
            pad = tensor[order[-1:]].narrow(self.axis, 0 if left else self.length - 1, 1)
            if filling != "edge":
                pad = torch.full_like(pad, filling == "ones" and not pad.is_floating_point())
            pad = pad.repeat_interleave(len(rows), 0).repeat_interleave(self.length - kept, self.axis)
            return torch.cat([pad, short] if left else [short, pad], self.axis)

        return self.inputs.map(changed)


_DEPTHS = (0, 0.1, 0.2, 0.3)  # of the layers that are read, as shares of all
_SHORTEST_SIGNAL, _SMALLEST_SIGNAL = 8, 64  # the last axis and the whole row of an input that has a texture
_MOST_COLOURS = 16
_PROBE_ROWS = 8
_LEAK = 0.05  # of the outputs' deviation over rows: what rounding may let through of the padding
_FEWEST_POSITIONS = 3  # that a trial keeps: so few that no recurrent layer has forgotten what came before them


class _Use(NamedTuple):
    given: torch.Size | None
    """The shape of its input, if that is real-valued."""
    shape: torch.Size
    axis: int


class _Lister(Operations):
    """Notes the first use of each weight, and the widths of the matrices of ids that are looked up."""

    def __init__(self, model: nn.Module, inputs: Inputs):
        super().__init__(model, inputs)
        self.uses: dict[Place, _Use] = {}
        self.token_widths: set[int] = set()
        self.field_widths: set[int] = set()
        """Where each column has a range of ids to itself, as in a table whose categories share one embedding."""
        self._weights: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.embedding, F.embedding_bag) and args and args[0].ndim == 2:
            lowest, highest = args[0].aminmax(dim=0)
            apart = bool((highest[:-1] < lowest[1:]).all() and (lowest < highest).any())
            (self.field_widths if apart else self.token_widths).add(args[0].shape[1])
        return super().__torch_function__(func, types, args, kwargs)

    def meet(self, place: Place, args: Any, result: Tensor, axis: int) -> None:
        if not any(args[1] is weight for weight in self._weights):
            self.uses[place] = _Use(args[0].shape if args[0].is_floating_point() else None, result.shape, axis)
            self._weights += [args[1]] if isinstance(args[1], Tensor) else []


def find_sites(model: nn.Module, runner: Runner, inputs: Inputs) -> list[Site]:
    """A few early layers, and the inputs that are tables, series or colour images."""

    def listed(rows: int) -> _Lister | None:
        some = inputs.select([row % (inputs.rows or 1) for row in range(rows)])
        with _Lister(model, some) as lister:
            return lister if len(plain_output(model, runner, some)) == rows else None

    two, more = try_or_none("run on some of its rows", lambda: (listed(2), listed(_PROBE_ROWS))) or (None, None)
    if two is None or more is None:
        return []
    layers = _layers_by_row(two, more)
    lengths = more.token_widths | {size for site, use in layers.items() for size in _positions(site, use)}
    lengths |= set() if two.real is None else {two.real.shape[1]}
    lengths -= more.field_widths - more.token_widths
    of_inputs = _input_sites(model, inputs, lengths, has_grids=any(len(use.shape) > 2 for use in layers.values()))
    if two.real is not None:  # a layer with other positions than the mask's cannot leave the padding out
        length = two.real.shape[1]
        layers = {site: use for site, use in layers.items() if len(use.shape) != 3 or length in _positions(site, use)}
    n_columns = sum(site.channels for site in of_inputs if site.reading == COLUMNS)
    sites = _chosen(layers, inputs.tensors[0].shape, has_table=0 < n_columns <= budgets.EARLY_CHANNELS)
    sites = _varying(model, runner, inputs, sites) + of_inputs
    for axis, length in sorted({(axis, t.shape[axis]) for t in inputs.tensors if t.ndim in (2, 3) for axis in (1, -1)}):
        if length in lengths and length > _FEWEST_POSITIONS and (axis == 1 or any(t.ndim == 3 for t in inputs.tensors)):
            sites = _unmoved_by_padding(model, runner, Sequences(inputs, axis, length), sites, two.real is not None)
    return sites


def _layers_by_row(two: _Lister, more: _Lister) -> dict[Site, _Use]:
    """The layers whose results have the rows on axis 0 or 1, as they ran on two rows."""
    found = {}
    for place, use in two.uses.items():
        other = more.uses[place].shape if place in more.uses else ()
        axes = [axis for axis, sizes in enumerate(zip(use.shape, other, strict=False)) if sizes[0] != sizes[1]]
        if axes in ([0], [1]) and (use.shape[axes[0]], other[axes[0]]) == (2, _PROBE_ROWS):
            found[Site(*place, row_axis=axes[0])] = use
    return found


def _positions(site: Site, use: _Use) -> set[int]:
    """The numbers of positions in the result and the input of a layer over a sequence."""
    if len(use.shape) != 3:
        return set()
    (axis,) = {0, 1, 2} - {site.row_axis, use.axis % 3} if site.row_axis != use.axis % 3 else {2}
    return {shape[axis] for shape in (use.shape, use.given) if shape is not None and len(shape) == 3}


def _input_sites(model: nn.Module, inputs: Inputs, lengths: set[int], *, has_grids: bool) -> list[Site]:
    """`lengths` are the widths of sequences. In a model with layers over positions, a very wide input is one too."""
    sites, widest = [], budgets.EARLY_CHANNELS if has_grids else budgets.TABLE_COLUMNS
    for name, tensor in tensors_by_name(model, inputs).items():
        if tensor.shape[:1] != (inputs.rows,) or tensor.layout != torch.strided or tensor.is_complex():
            continue
        if tensor.ndim == 1 or (tensor.ndim == 2 and 0 < tensor.shape[1] <= widest and tensor.shape[1] not in lengths):
            sites.append(Site(name, tensor[0].numel(), 0, 0, COLUMNS))
        elif tensor.ndim == 3 and tensor.is_floating_point() and len(lengths.intersection(tensor.shape[1:])) == 1:
            axis = 1 if tensor.shape[1] in lengths else 2
            if tensor.shape[1] != tensor.shape[2] and 3 * tensor.shape[3 - axis] <= budgets.EARLY_CHANNELS:
                sites.append(Site(name, 3 * tensor.shape[3 - axis], 0, 0, CHANNELS, line=axis))
        elif tensor.ndim == 4 and not lengths.issuperset(tensor.shape[2:]):  # which would be a mask of attention
            axis = 1 if tensor.shape[1] <= tensor.shape[3] else 3
            if 1 < tensor.shape[axis] <= _MOST_COLOURS:
                sites.append(Site(name, tensor.shape[axis], 0, 0, COLOURS, line=axis))
    return sites


def _chosen(layers: dict[Site, _Use], given: torch.Size, *, has_table: bool) -> list[Site]:
    """Up to five. With `has_table`, the joint distance of the input's columns stands for a first layer on them."""
    if not layers:
        return []
    (first, use), grids = next(iter(layers.items())), [site for site, each in layers.items() if len(each.shape) > 2]
    places = {max(number, round(depth * len(grids))) for number, depth in enumerate(_DEPTHS)}
    sites = [grids[place] for place in sorted(places) if place < len(grids)]
    if use.given is None:
        return sites if sites or has_table else [first]
    if len(use.shape) == 2 and not (has_table and len(given) <= 2):
        narrow = use.given[1] <= first.channels or len(layers) == 1  # otherwise the layer sums its inputs up
        sites.append(first._replace(reading=INPUT if narrow else MOMENTS))
    if use.given[-1] >= _SHORTEST_SIGNAL and use.given.numel() >= 2 * _SMALLEST_SIGNAL:
        flattened = len(given) > 2 and use.given[1:] == (given[1:].numel(),) and given[-1] >= _SHORTEST_SIGNAL
        sites.append(first._replace(reading=TEXTURE, line=flattened * given[-1]))
    return sites


def _read(model: nn.Module, runner: Runner, inputs: Inputs, sites: list[Site]) -> tuple[Tensor, list[Tensor]]:
    """The model's output, and the summary at each site."""
    with Reader(sites, model, inputs) as reader:
        output = plain_output(model, runner, inputs)
    return output, reader.summaries().values


def _varying(model: nn.Module, runner: Runner, inputs: Inputs, sites: list[Site]) -> list[Site]:
    """Without the embeddings of ids that are all one, such as token types, whose summaries hold only rounding."""
    rows = inputs.select(slice(_PROBE_ROWS))
    if not any(site.operation == "embedding" for site in sites):
        return sites
    summaries = _read(model, runner, rows, sites)[1]
    constant = [bool(each.shape[1] > 1 and each[:, 1].max() <= 1e-4 * each[:, 0].abs().max()) for each in summaries]
    return [site for site, skip in zip(sites, constant, strict=True) if not (skip and site.operation == "embedding")]


def _unmoved_by_padding(
    model: nn.Module, runner: Runner, sequences: Sequences, sites: list[Site], has_mask: bool
) -> list[Site]:
    """The sites that stay the same under whatever padding leaves the model's output the same.

    Where that is zeros and no mask says so, a `PADDING` site is added, which leaves them out of the summaries.
    """
    same = output_comparator(model)

    def read(inputs: Inputs) -> tuple[Tensor, list[Tensor]] | None:
        return try_or_none("run on a part of its sequences", lambda: _read(model, runner, inputs, sites))

    def is_padding(filling: str, left: bool, alone: Tensor, padded: Tensor) -> bool:
        if alone.shape != padded.shape:  # a model that treats each position alone ignores any filling
            if filling != "zeros" or not (has_mask or sequences.ends_in_zeros()):
                return False
            padded = padded[tuple(slice(-size, None) if left else slice(size) for size in alone.shape)]
        finite = alone.nan_to_num(0, 0, 0), padded.nan_to_num(0, 0, 0)
        # A model whose outputs hardly vary is moved little by anything, so the rows' differences set the scale too.
        unmoved = nearly_equal(*finite) or (finite[0] - finite[1]).abs().max() < _LEAK * finite[0].std(0).max()
        return not alone.isnan().any() and same(alone, padded) and bool(unmoved)

    for kept in sorted({_FEWEST_POSITIONS, max(_FEWEST_POSITIONS, sequences.length // 2 | 1)}):
        ran = False
        for filling, left, short, padded in sequences.trials(kept):
            if (alone := read(short)) is None or (together := read(padded)) is None:
                continue
            ran = True
            if not is_padding(filling, left, alone[0], together[0]):
                continue
            if filling == "zeros" and not has_mask and all(site.reading != PADDING for site in sites):
                named = tensors_by_name(model, sequences.inputs)
                name = next(name for name, tensor in named.items() if sequences.holds(tensor))
                sites = [*sites, Site(name, 0, 0, 0, PADDING, line=sequences.axis)]
                alone, together = read(short) or alone, read(padded) or together
            summaries = zip(sites, alone[1], together[1], strict=True)
            sites = [site for site, first, second in summaries if site.reading == PADDING or same(first, second)]
        if ran:
            break
    return sites
