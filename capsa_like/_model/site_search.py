"""Choose what novelty reads of a model's inputs and early layers: signals that do not depend on a row's batch."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._runtime import budgets
from .early_layers import CHANNELS, COLOURS, COLUMNS, INPUT, MOMENTS, PADDING, TEXTURE, Operations, Place, Reader, Site
from .inputs import Inputs
from .outputs import Runner, alike
from .padding import tensors_by_name
from .padding_trials import Sequences
from .trials import across_batches, attempt, plain_output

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

    two, more = attempt("run on some of its rows", lambda: (listed(2), listed(_PROBE_ROWS))) or (None, None)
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
    same = across_batches(model)

    def read(inputs: Inputs) -> tuple[Tensor, list[Tensor]] | None:
        return attempt("run on a part of its sequences", lambda: _read(model, runner, inputs, sites))

    def is_padding(filling: str, left: bool, alone: Tensor, padded: Tensor) -> bool:
        if alone.shape != padded.shape:  # a model that treats each position alone ignores any filling
            if filling != "zeros" or not (has_mask or sequences.ends_in_zeros()):
                return False
            padded = padded[tuple(slice(-size, None) if left else slice(size) for size in alone.shape)]
        finite = alone.nan_to_num(0, 0, 0), padded.nan_to_num(0, 0, 0)
        # A model whose outputs hardly vary is moved little by anything, so the rows' differences set the scale too.
        unmoved = alike(*finite) or (finite[0] - finite[1]).abs().max() < _LEAK * finite[0].std(0).max()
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
