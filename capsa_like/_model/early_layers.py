"""Summaries of each row's inputs, and of what a model's first layers compute for it, for novelty detection.

`find_sites` chooses what to read at `fit`: only signals that do not depend on a row's batch or on its padding.
`run_with_early_features` reads them during a pass. A layer is known by its operation, not by a module's class or name.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar, runtime_checkable

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import ModelError
from .._kernel.layout import Layout
from .._runtime import budgets
from .._runtime.state import stored
from .._runtime.torch_private import innermost_mode, intercept, unwrap
from .functional_copy import gather_shards
from .inputs import Inputs, expand_mask, first_to_last, input_token_mask, output_token_mask, tensors_by_name
from .parameters import placement
from .run import Runner, nearly_equal
from .trials import EMBEDDING_OP, output_comparator, plain_output, try_or_none
from .trunk import current_shared_pass

# The summaries of a layer: the moments of its result, its input, or the texture of that input.
MOMENTS, INPUT, TEXTURE = "moments", "input", "texture"
# The summaries of an argument: where zeros are padding, a table's columns, a series' ranges, or an image's colours.
_ARGUMENT_SUMMARIES = PADDING, COLUMNS, CHANNELS, COLOURS = "padding", "columns", "channels", "colours"

_MATRIX_FREE_OPS = (F.layer_norm, torch.lstm, torch.gru)  # whose second argument is no weight matrix
_CHANNEL_AXES: dict[Any, int] = {
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d], 1),
    **dict.fromkeys([F.linear, F.embedding, *_MATRIX_FREE_OPS], -1),
}
_RELATIVE_DEPTHS = (0, 0.1, 0.2, 0.3)  # of the layers that are read
_MIN_TEXTURE_WIDTH, _MIN_TEXTURE_SIZE = 8, 64  # the last axis and the whole row of an input that has a texture
_MAX_COLOURS = 16
_TRIAL_ROWS = 8
_PADDING_TRIAL_ROWS = 3
_PADDING_TRIAL_LENGTH = 3  # so short that no recurrent layer has forgotten the padding that came before
_PADDING_LEAK = 0.05  # of the outputs' deviation over rows: what rounding may let through of the padding

_LayerKey = tuple[str, int, int, int]
"""The first four fields of a `Site`."""


@stored("site")
class Site(NamedTuple):
    """What is read of one layer, or of one argument. Older fits store these fields in this order."""

    name: str
    """The name of the layer's torch function, or of the argument."""
    n_channels: int
    n_weights: int
    occurrence: int
    """Which of the operations with that name and those sizes it is."""
    summary: str = MOMENTS
    """One of the summaries that are listed at the top of this file."""
    row_axis: int = 0
    width_or_axis: int = 0
    """For a layer, the width of an image that the model has flattened. For an argument, its colour or position axis."""


@dataclass(frozen=True)
class EarlyFeatures:
    """The summaries of some rows at the sites of a fit."""

    summaries: list[Tensor]
    """For each site, (rows, statistics, channels)."""
    mask: Tensor | None
    """Which positions of the output are not padding, (P,), if that is known."""


@dataclass(frozen=True)
class LayerOutputs:
    """What the stages may read of one plain pass over some of a call's rows."""

    layout: Layout
    outputs: Tensor
    """The model's own outputs, (P, C)."""
    variance: Tensor | None
    features: Tensor
    """The last layer's input, (P, D). A model without such a layer has its outputs here."""
    early_features: EarlyFeatures | None
    """`None` if the fit has no sites."""


@runtime_checkable
class MovesPadding(Protocol):
    """A model that moves each row's padding before its first layer, so that its layers have another mask."""

    def move_padding(self, values: Tensor, mask: Tensor) -> Tensor:
        """Return `values`, (rows, tokens), in the order in which the layers get the tokens."""


class _HasLayout(Protocol):
    @property
    def layout(self) -> Layout: ...


T = TypeVar("T", bound=_HasLayout)


def run_with_early_features(
    sites: Sequence[Site] | None, model: nn.Module, inputs: Inputs, run: Callable[[Inputs], T]
) -> tuple[T, EarlyFeatures | None]:
    """Return the result of `run`, which makes one pass, and the summaries at these sites."""
    if sites is None:
        return run(inputs), None
    shared_pass = current_shared_pass.get()
    shared = None if shared_pass is None else shared_pass.for_rows(inputs)
    if shared is not None and tuple(sites) in shared.summaries:
        result = run(inputs)
        summaries, token_mask = shared.summaries[tuple(sites)]
    else:
        if shared is not None:
            shared.trunk = None  # the early layers must run again, to be read
        reader = _SiteReader(sites, model, inputs)
        with nullcontext() if reader.is_done else reader:  # a table's sites are all arguments
            result = run(inputs)
        summaries, token_mask = reader.summaries(), reader.token_mask
        if shared is not None:
            shared.summaries[tuple(sites)] = summaries, token_mask
    layout, device = result.layout, placement(model)[0]
    mask = None if layout.one_position_per_row else output_token_mask(model, inputs, layout)
    if mask is None and token_mask is not None and token_mask.shape == layout.positions[:2]:
        mask = token_mask
    if mask is not None:
        mask = expand_mask(mask, layout.positions).flatten().to(device)
    return result, EarlyFeatures([summary.to(device) for summary in summaries], mask)


def repeated_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the entries of a functional copy's sequences of layers, except those that it may share with the model."""
    sequences = [part for part in module.modules() if isinstance(part, nn.ModuleList | nn.Sequential)]
    entries = [entry for sequence in sequences for entry in sequence.children()]
    return [entry for entry in entries if list(entry.parameters()) and not isinstance(entry, torch.jit.ScriptModule)]


def stop_reading_early(blocks: list[nn.Module]) -> list[nn.Module]:
    """If sites are being read, make the first block after the last site end that. Return the intercepted blocks.

    A mode slows every operation of a pass, and cannot leave from inside one, so it leaves between two modules.
    """
    reader = innermost_mode()
    if not isinstance(reader, _SiteReader):
        return []
    for block in blocks:
        intercept(block, reader.leave_if_done)
    return blocks


class _LayerMode(TorchFunctionMode):
    """Calls `visit` for each layer that a pass runs, until `is_done`."""

    is_done = False

    def __init__(self, model: nn.Module, inputs: Inputs):
        super().__init__()
        self.token_mask = input_token_mask(model, inputs)
        """Which of the layers' tokens are not padding, (rows, tokens), if that is known."""
        if self.token_mask is not None and isinstance(model := unwrap(model), MovesPadding):
            self.token_mask = model.move_padding(self.token_mask, self.token_mask)
        self._counts: dict[tuple[str, int, int], int] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if self.is_done or func not in _CHANNEL_AXES or len(args) < 2:
            return result
        output, axis = result[0] if isinstance(result, tuple) else result, _CHANNEL_AXES[func]
        if output.ndim > 1 and not output.is_nested:
            if func is F.embedding and self.token_mask is None and not self._counts and args[0].ndim == 2:
                padding = (kwargs or {}).get("padding_idx", args[2] if len(args) > 2 else None)
                self.token_mask = None if padding is None else args[0] != padding
            kind = func.__name__, int(output.shape[axis]), 0 if func in _MATRIX_FREE_OPS else int(args[1].numel())
            occurrence = self._counts.get(kind, 0)
            self.visit((*kind, occurrence), args, output, axis)
            self._counts[kind] = occurrence + 1
        return result

    def visit(self, key: _LayerKey, args: Any, output: Tensor, channel_axis: int) -> None:
        raise NotImplementedError


class _SiteReader(_LayerMode):
    """Computes the summaries at these sites during one pass. Autocast lowers none of the operations that it uses."""

    _has_left = False

    def __init__(self, sites: Sequence[Site], model: nn.Module, inputs: Inputs):
        super().__init__(model, inputs)
        self._sites = sites
        self._summaries: dict[Site, Tensor] = {}
        if argument_sites := [site for site in sites if site.summary in _ARGUMENT_SUMMARIES]:
            named = tensors_by_name(model, inputs) if len(inputs.tensors) > 1 else {}
            for site in sorted(argument_sites, key=lambda site: site.summary != PADDING):  # which sets the mask
                if (tensor := named.get(site.name) if named else next(iter(inputs.tensors), None)) is not None:
                    self._summaries[site] = self._summarise_argument(site, tensor.detach())
        self.is_done = len(self._summaries) == len(sites)

    def visit(self, key: _LayerKey, args: Any, output: Tensor, channel_axis: int) -> None:
        for site in self._sites:
            if site[:4] == key:
                values = output if site.summary == MOMENTS else args[0]
                values = gather_shards(values.detach()).transpose(0, site.row_axis)
                if site.width_or_axis:
                    values = values.unflatten(1, (values.shape[1] // site.width_or_axis, site.width_or_axis))
                summary = _texture(values) if site.summary == TEXTURE else self._moments(values, channel_axis)
                self._summaries[site] = summary
                self.is_done = len(self._summaries) == len(self._sites)

    def __exit__(self, *error: Any) -> None:
        if not self._has_left:
            super().__exit__(*error)

    def leave_if_done(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Make a module's call, but first leave this mode if every site has been read and no later mode is on."""
        if self.is_done and innermost_mode() is self:
            self.__exit__(None, None, None)
            self._has_left = True
        return call(*args, **kwargs)

    def summaries(self) -> list[Tensor]:
        """Return (rows, statistics, channels) for each site."""
        if absent := [site for site in self._sites if site not in self._summaries]:
            raise ModelError(
                f"This call skips {absent[0].name} with {absent[0].n_channels} channels, which fit read, so "
                "its novelty is unknown. Call the model with the same arguments as fit did, with the rows on axis 0."
            )
        return [self._summaries[site] for site in self._sites]

    def _summarise_argument(self, site: Site, tensor: Tensor) -> Tensor:
        if site.summary == COLOURS:
            return self._moments(tensor, site.width_or_axis)
        if site.summary == COLUMNS:
            return _at_least_float32(tensor[:, None, None] if tensor.ndim == 1 else tensor.flatten(1)[:, None])
        if site.summary == CHANNELS:
            return self._ranges(_at_least_float32(tensor.movedim(site.width_or_axis, 2)))
        nonzero = tensor.movedim(site.width_or_axis, 1) != 0  # a `PADDING` site only sets the mask, and has no channels
        self.token_mask = first_to_last(nonzero.any(2) if nonzero.ndim == 3 else nonzero)
        return _at_least_float32(tensor.new_zeros(tensor.shape[0], 1, 0))

    def _ranges(self, series: Tensor) -> Tensor:
        """Return each channel's minimum, maximum and deviation side by side, from (rows, channels, positions)."""
        lowest = highest = series
        if self.token_mask is not None and self.token_mask.shape[1] == series.shape[2]:
            mask = self.token_mask[:, None].to(series.device)
            lowest, highest = series.where(mask, torch.inf), series.where(mask, -torch.inf)
        deviations = self._moments(series, 1)[:, 1]
        return torch.cat([lowest.amin(2), highest.amax(2), deviations], 1)[:, None]

    def _moments(self, values: Tensor, channel_axis: int) -> Tensor:
        """Return each channel's mean and deviation over the positions, or just its value if there are no positions."""
        values = _at_least_float32(values.movedim(channel_axis, 1)[:, : budgets.EARLY_CHANNELS])
        if values.ndim == 2:
            return values[:, None].clone()
        values = values.flatten(2)
        if self.token_mask is not None and self.token_mask.shape[1] == values.shape[2]:
            mask = self.token_mask[:, None].to(values.device)
            count: Tensor | int = mask.sum(2).clamp(min=1)
            mean = values.where(mask, 0).sum(2) / count
            deviations = (values - mean[..., None]).where(mask, 0)
        else:
            mean = values.mean(2)
            deviations = values[..., :: max(1, values.shape[2] // budgets.EARLY_POSITIONS) | 1] - mean[..., None]
            count = deviations.shape[2]
        return torch.stack([mean, deviations.mul_(deviations).sum(2).div_(count).sqrt_()], 1)


def _at_least_float32(values: Tensor) -> Tensor:
    return values if values.dtype in (torch.float32, torch.float64) else values.float()


def _texture(values: Tensor) -> Tensor:
    """Return the mean, and the RMS of the deviations and of the first and second differences along the last axis."""
    lines = _at_least_float32(values[:, None].flatten(1, -2))
    lines = lines[:, :: max(1, lines.shape[1] * lines.shape[2] // budgets.EARLY_POSITIONS // 8) | 1]
    mean, steps = lines.mean((1, 2)), lines[..., 1:] - lines[..., :-1]
    parts = lines - mean[:, None, None], steps, steps[..., 1:] - steps[..., :-1]
    return torch.stack([mean, *(part.mul_(part).mean((1, 2)).sqrt_() for part in parts)], 1)[..., None]


# Choosing the sites


class _LayerShapes(NamedTuple):
    input: torch.Size | None
    """`None` if the input is not real-valued."""
    output: torch.Size
    channel_axis: int


class _LayerLister(_LayerMode):
    """Lists the first use of each weight, and the widths of the matrices of ids that embeddings look up."""

    def __init__(self, model: nn.Module, inputs: Inputs):
        super().__init__(model, inputs)
        self.layers: dict[_LayerKey, _LayerShapes] = {}
        self.token_widths: set[int] = set()
        self.field_widths: set[int] = set()
        """The widths at which each column has a separate range of ids, as when a table's fields share an embedding."""
        self._weights: list[Tensor] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.embedding, F.embedding_bag) and args and args[0].ndim == 2:
            lowest, highest = args[0].aminmax(dim=0)
            are_fields = bool((highest[:-1] < lowest[1:]).all() and (lowest < highest).any())
            (self.field_widths if are_fields else self.token_widths).add(args[0].shape[1])
        return super().__torch_function__(func, types, args, kwargs)

    def visit(self, key: _LayerKey, args: Any, output: Tensor, channel_axis: int) -> None:
        if not any(args[1] is weight for weight in self._weights):
            input_shape = args[0].shape if args[0].is_floating_point() else None
            self.layers[key] = _LayerShapes(input_shape, output.shape, channel_axis)
            if isinstance(args[1], Tensor):
                self._weights.append(args[1])


def find_sites(model: nn.Module, runner: Runner, inputs: Inputs) -> list[Site]:
    """Choose a few early layers, and the arguments that are tables, series or colour images."""

    def list_layers(n_rows: int) -> _LayerLister | None:
        batch = inputs.select([row % (inputs.rows or 1) for row in range(n_rows)])
        with _LayerLister(model, batch) as lister:
            return lister if len(plain_output(model, runner, batch)) == n_rows else None

    listers = try_or_none("run on some of its rows", lambda: (list_layers(2), list_layers(_TRIAL_ROWS)))
    on_two, on_more = listers or (None, None)
    if on_two is None or on_more is None:
        return []
    layers, mask = _layers_with_rows(on_two, on_more), on_two.token_mask
    lengths = on_more.token_widths.union(*(_sequence_lengths(site, shapes) for site, shapes in layers.items()))
    if mask is not None:
        lengths.add(mask.shape[1])
    lengths -= on_more.field_widths - on_more.token_widths
    has_positions = any(len(shapes.output) > 2 for shapes in layers.values())
    argument_sites = _argument_sites(model, inputs, lengths, has_positions)
    if mask is not None:  # a layer with other positions than the mask's cannot leave the padding out
        layers = {
            site: shapes
            for site, shapes in layers.items()
            if len(shapes.output) != 3 or mask.shape[1] in _sequence_lengths(site, shapes)
        }
    n_columns = sum(site.n_channels for site in argument_sites if site.summary == COLUMNS)
    sites = _layer_sites(layers, inputs.tensors[0].shape, has_table=0 < n_columns <= budgets.EARLY_CHANNELS)
    sites = _without_constant_embeddings(model, runner, inputs, sites) + argument_sites
    axes = (1, -1) if any(tensor.ndim == 3 for tensor in inputs.tensors) else (1,)
    for axis, length in sorted({(axis, t.shape[axis]) for t in inputs.tensors if t.ndim in (2, 3) for axis in axes}):
        if length in lengths and length > _PADDING_TRIAL_LENGTH:
            sites = _unmoved_by_padding(model, runner, _Sequences(inputs, axis, length), sites, mask is not None)
    return sites


def _layers_with_rows(on_two: _LayerLister, on_more: _LayerLister) -> dict[Site, _LayerShapes]:
    """Return the layers whose outputs have the rows on axis 0 or 1, with their shapes on two rows."""
    layers = {}
    for key, shapes in on_two.layers.items():
        larger = on_more.layers[key].output if key in on_more.layers else ()
        axes = [axis for axis, sizes in enumerate(zip(shapes.output, larger, strict=False)) if sizes[0] != sizes[1]]
        if axes in ([0], [1]) and (shapes.output[axes[0]], larger[axes[0]]) == (2, _TRIAL_ROWS):
            layers[Site(*key, row_axis=axes[0])] = shapes
    return layers


def _sequence_lengths(site: Site, shapes: _LayerShapes) -> set[int]:
    """Return the numbers of positions in the output and the input of a layer over a sequence."""
    if len(shapes.output) != 3:
        return set()
    axis = max({0, 1, 2} - {site.row_axis, shapes.channel_axis % 3})
    return {shape[axis] for shape in (shapes.output, shapes.input) if shape is not None and len(shape) == 3}


def _argument_sites(model: nn.Module, inputs: Inputs, lengths: set[int], has_positions: bool) -> list[Site]:
    """Return a site for each argument that is a table, a series or a colour image.

    An axis whose size is among `lengths` is a sequence. If the layers have positions, a very wide argument is one too.
    """
    sites = []
    widest = budgets.EARLY_CHANNELS if has_positions else budgets.TABLE_COLUMNS
    for name, tensor in tensors_by_name(model, inputs).items():
        if not inputs.has_rows(tensor) or tensor.layout != torch.strided or tensor.is_complex():
            continue
        if tensor.ndim == 1 or (tensor.ndim == 2 and 0 < tensor.shape[1] <= widest and tensor.shape[1] not in lengths):
            sites.append(Site(name, tensor[0].numel(), 0, 0, COLUMNS))
        elif tensor.ndim == 3 and tensor.is_floating_point() and len(lengths.intersection(tensor.shape[1:])) == 1:
            position_axis, channel_axis = (1, 2) if tensor.shape[1] in lengths else (2, 1)
            if tensor.shape[1] != tensor.shape[2] and 3 * tensor.shape[channel_axis] <= budgets.EARLY_CHANNELS:
                sites.append(Site(name, 3 * tensor.shape[channel_axis], 0, 0, CHANNELS, 0, position_axis))
        elif tensor.ndim == 4 and not lengths.issuperset(tensor.shape[2:]):  # which would be an attention mask
            colour_axis = 1 if tensor.shape[1] <= tensor.shape[3] else 3
            if 1 < tensor.shape[colour_axis] <= _MAX_COLOURS:
                sites.append(Site(name, tensor.shape[colour_axis], 0, 0, COLOURS, 0, colour_axis))
    return sites


def _layer_sites(layers: dict[Site, _LayerShapes], argument: torch.Size, *, has_table: bool) -> list[Site]:
    """Choose up to five layers to read. With `has_table`, the table's columns are read in place of a first layer."""
    if not layers:
        return []
    with_positions = [site for site, shapes in layers.items() if len(shapes.output) > 2]
    indices = {max(least, round(depth * len(with_positions))) for least, depth in enumerate(_RELATIVE_DEPTHS)}
    sites = [site for index, site in enumerate(with_positions) if index in indices]
    first, shapes = next(iter(layers.items()))
    if shapes.input is None:
        return sites if sites or has_table else [first]
    if len(shapes.output) == 2 and not (has_table and len(argument) <= 2):
        is_narrow = shapes.input[1] <= first.n_channels or len(layers) == 1  # otherwise the layer sums its inputs up
        sites.append(Site(*first[:4], INPUT if is_narrow else MOMENTS, first.row_axis))
    if shapes.input[-1] >= _MIN_TEXTURE_WIDTH and shapes.input.numel() >= 2 * _MIN_TEXTURE_SIZE:  # on two rows
        is_flattened = len(argument) > 2 and shapes.input[1:] == (argument[1:].numel(),)
        width = argument[-1] if is_flattened and argument[-1] >= _MIN_TEXTURE_WIDTH else 0
        sites.append(Site(*first[:4], TEXTURE, first.row_axis, width))
    return sites


def _read_sites(model: nn.Module, runner: Runner, inputs: Inputs, sites: list[Site]) -> tuple[Tensor, list[Tensor]]:
    """Return the model's output, and the summary at each site."""
    with _SiteReader(sites, model, inputs) as reader:
        output = plain_output(model, runner, inputs)
    return output, reader.summaries()


def _without_constant_embeddings(model: nn.Module, runner: Runner, inputs: Inputs, sites: list[Site]) -> list[Site]:
    """Drop embeddings whose ids are all the same, such as token types. Their summaries hold only rounding."""
    if not any(site.name == EMBEDDING_OP for site in sites):
        return sites

    def is_constant(site: Site, moments: Tensor) -> bool:
        has_deviation = site.name == EMBEDDING_OP and moments.shape[1] > 1
        return has_deviation and bool(moments[:, 1].max() <= 1e-4 * moments[:, 0].abs().max())

    summaries = _read_sites(model, runner, inputs.select(slice(_TRIAL_ROWS)), sites)[1]
    return [site for site, summary in zip(sites, summaries, strict=True) if not is_constant(site, summary)]


@dataclass(frozen=True)
class _Sequences:
    """The tensors of a batch that have `length` positions on `axis`."""

    inputs: Inputs
    axis: int
    length: int

    def includes(self, tensor: Tensor) -> bool:
        return tensor.ndim in (2, 3) and self.inputs.has_rows(tensor) and tensor.shape[self.axis] == self.length

    def padding_trials(self, length: int) -> Iterator[tuple[str, bool, Inputs, Inputs]]:
        """Yield each filling's name, whether it is on the left, a few rows cut to `length`, and those rows padded.

        The fillings are "zeros", "ones" in ids and masks, and "edge": the end of the row that looks the most padded.
        """
        order = self._count_changes().argsort(descending=True, stable=True).tolist()
        for left in (False, True):
            short = self._cut_and_pad(order, length, None, left)
            for filling in ("zeros", "ones", "edge"):
                yield filling, left, short, self._cut_and_pad(order, length, filling, left)

    def ends_in_zeros(self) -> bool:
        """Return whether the first or last position of some row is all zeros."""
        ends = next(filter(self.includes, self.inputs.tensors)).movedim(self.axis, 1)[:, [0, -1]]
        return bool((rearrange(ends, "row end ... -> row end (...)") == 0).all(2).any())

    def _count_changes(self) -> Tensor:
        """Count the positions of each row that differ from the one before. A padded row has few."""
        counts = []
        for tensor in filter(self.includes, self.inputs.tensors):
            sequence = rearrange(tensor.movedim(self.axis, 1), "row position ... -> row position (...)")
            counts.append((sequence[:, 1:] != sequence[:, :-1]).any(2).sum(1).cpu())
        return torch.stack(counts).sum(0)

    def _cut_and_pad(self, order: list[int], length: int, filling: str | None, left: bool) -> Inputs:
        def change(tensor: Tensor) -> Tensor:
            if not self.inputs.has_rows(tensor):
                return tensor
            rows = tensor[order[:_PADDING_TRIAL_ROWS]]
            if not self.includes(tensor):  # integers may be lengths, or positions in the sequence
                return rows if rows.is_floating_point() or rows.dtype == torch.bool else rows.clamp(max=length - 1)
            short = rows.narrow(self.axis, self.length - length if left else 0, length)
            if filling is None:
                return short
            pad = tensor[order[-1:]].narrow(self.axis, 0 if left else self.length - 1, 1)
            if filling != "edge":
                pad = torch.full_like(pad, 1 if filling == "ones" and not pad.is_floating_point() else 0)
            pad = pad.repeat_interleave(len(rows), 0).repeat_interleave(self.length - length, self.axis)
            return torch.cat([pad, short] if left else [short, pad], self.axis)

        return self.inputs.map(change)


def _unmoved_by_padding(
    model: nn.Module, runner: Runner, sequences: _Sequences, sites: list[Site], has_mask: bool
) -> list[Site]:
    """Return the sites that stay the same under whatever padding leaves the model's output the same.

    Where that is zeros and no mask says so, a `PADDING` site is added, which leaves them out of the summaries.
    """
    is_close = output_comparator(model)

    def read(inputs: Inputs) -> tuple[Tensor, list[Tensor]] | None:
        return try_or_none("run on a part of its sequences", lambda: _read_sites(model, runner, inputs, sites))

    def is_ignored(filling: str, left: bool, before: Tensor, after: Tensor) -> bool:
        if before.shape != after.shape:  # a model that treats each position alone ignores any filling
            if filling != "zeros" or not (has_mask or sequences.ends_in_zeros()):
                return False
            after = after[tuple(slice(-size, None) if left else slice(size) for size in before.shape)]
        if before.isnan().any() or not is_close(before, after):
            return False
        before, after = before.nan_to_num(0, 0, 0), after.nan_to_num(0, 0, 0)
        # A model whose outputs hardly vary is moved little by anything, so the rows' differences set the scale too.
        return nearly_equal(before, after) or bool((before - after).abs().max() < _PADDING_LEAK * before.std(0).max())

    for length in sorted({_PADDING_TRIAL_LENGTH, max(_PADDING_TRIAL_LENGTH, sequences.length // 2 | 1)}):
        has_run = False
        for filling, left, short, padded in sequences.padding_trials(length):
            if (before := read(short)) is None or (after := read(padded)) is None:
                continue
            has_run = True
            if not is_ignored(filling, left, before[0], after[0]):
                continue
            if filling == "zeros" and not has_mask and all(site.summary != PADDING for site in sites):
                named = tensors_by_name(model, sequences.inputs)
                name = next(name for name, tensor in named.items() if sequences.includes(tensor))
                sites = [*sites, Site(name, 0, 0, 0, PADDING, 0, sequences.axis)]
                before, after = read(short) or before, read(padded) or after
            summaries = zip(sites, before[1], after[1], strict=True)
            sites = [site for site, first, second in summaries if site.summary == PADDING or is_close(first, second)]
        if has_run:
            break
    return sites
