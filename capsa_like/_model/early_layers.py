"""Summaries of what a model's first layers compute for each row, taken as it runs.

A layer is known by its operation, so that a module's class or name plays no part.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import ModelError
from .._runtime import budgets
from .inputs import Inputs
from .lazy_weights import gathered
from .outputs import Runner
from .padding import may_hide_padding, real_inputs
from .trials import attempt, plain_output

_WITHOUT_MATRIX = (F.layer_norm, torch.lstm, torch.gru)  # as their second argument
_CHANNEL_AXES: dict[Any, int] = {
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d], 1),
    **dict.fromkeys([F.linear, F.embedding, *_WITHOUT_MATRIX], -1),
}
_DEPTHS = (0, 0.1, 0.2, 0.3)  # of the layers that are read, as shares of all
_SHORTEST_SIGNAL, _SMALLEST_SIGNAL = 8, 64  # the last axis and the whole row of an input that has a texture
MOMENTS, INPUT, TEXTURE = "moments", "input", "texture"


class Site(NamedTuple):
    """What is read of one operation. Fits store these fields in this order."""

    operation: str
    channels: int
    weights: int
    use: int
    """Which of the operations with that name and those sizes it is."""
    reading: str = MOMENTS
    """`MOMENTS` of its result, or its `INPUT`, or that input's `TEXTURE`."""
    row_axis: int = 0
    line: int = 0
    """The width of a picture that the model has flattened."""


Place = tuple[str, int, int, int]


@dataclass(frozen=True)
class Summaries:
    values: list[Tensor]
    """For each site, (rows, statistics, channels)."""
    real: Tensor | None
    """Which of the input's tokens are not padding, (rows, tokens), if that is known."""


class _Operations(TorchFunctionMode):
    is_done = False

    def __init__(self, model: nn.Module, inputs: Inputs):
        super().__init__()
        self.real, self._uses = real_inputs(model, inputs), Counter[tuple[str, int, int]]()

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


class Reader(_Operations):
    """Around one pass through the model."""

    def __init__(self, sites: Sequence[Site], model: nn.Module, inputs: Inputs):
        super().__init__(model, inputs)
        self._found: dict[Site, Tensor] = {}
        self._sites = sites

    def meet(self, place: Place, args: Any, result: Tensor, axis: int) -> None:
        for site in self._sites:
            if site[:4] == place:
                values = gathered((result if site.reading == MOMENTS else args[0]).detach()).movedim(site.row_axis, 0)
                values = values.unflatten(1, (values.shape[1] // site.line, site.line)) if site.line else values
                with torch.autocast(values.device.type, enabled=False):
                    self._found[site] = _texture(values) if site.reading == TEXTURE else self._moments(values, axis)
                self.is_done = len(self._found) == len(self._sites)

    def summaries(self) -> Summaries:
        if absent := [site for site in self._sites if site not in self._found]:
            raise ModelError(
                f"This call skips a layer that fit read ({absent[0].operation} with {absent[0].channels} channels), so "
                "its novelty is unknown. Call the model with the same arguments as fit did, with the rows on axis 0."
            )
        return Summaries([self._found[site] for site in self._sites], self.real)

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


class _Use(NamedTuple):
    given: torch.Size | None
    """The shape of its input, if that is real-valued."""
    shape: torch.Size
    axis: int


class _Lister(_Operations):
    """Notes the first use of each weight."""

    def __init__(self, model: nn.Module, inputs: Inputs):
        super().__init__(model, inputs)
        self.uses: dict[Place, _Use] = {}
        self._weights: list[Tensor] = []

    def meet(self, place: Place, args: Any, result: Tensor, axis: int) -> None:
        if not any(args[1] is weight for weight in self._weights):
            self.uses[place] = _Use(args[0].shape if args[0].is_floating_point() else None, result.shape, axis)
            self._weights += [args[1]] if isinstance(args[1], Tensor) else []


def find_sites(model: nn.Module, runner: Runner, inputs: Inputs) -> list[Site]:
    """Up to five whose summaries belong to one row each, and leave out any padding."""

    def listed(rows: int) -> _Lister:
        some = inputs.select([row % (inputs.rows or 1) for row in range(rows)])
        with _Lister(model, some) as lister:
            outputs = plain_output(model, runner, some)
        lister.uses = lister.uses if len(outputs) == rows else {}
        return lister

    if (pair := attempt("run on some of its rows", lambda: (listed(2), listed(3)))) is None:
        return []
    (two, three), real, hidden = pair, pair[0].real, may_hide_padding(model, inputs)
    usable: dict[Site, _Use] = {}
    for place, use in two.uses.items():
        other = three.uses[place].shape if place in three.uses else ()
        axes = [axis for axis, sizes in enumerate(zip(use.shape, other, strict=False)) if sizes[0] != sizes[1]]
        if axes in ([0], [1]) and (use.shape[axes[0]], other[axes[0]]) == (2, 3):
            positions = use.shape.numel() // (2 * place[1])
            if len(use.shape) != 3 or (not hidden if real is None else positions == real.shape[1]):
                usable[Site(*place, row_axis=axes[0])] = use
    return _chosen(usable, inputs.tensors[0].shape, padded=real is not None or hidden)


def _chosen(usable: dict[Site, _Use], given: torch.Size, *, padded: bool) -> list[Site]:
    if not usable:
        return []
    (first, use), grids = next(iter(usable.items())), [site for site, own in usable.items() if len(own.shape) > 2]
    places = {max(number, round(depth * len(grids))) for number, depth in enumerate(_DEPTHS)}
    sites = [grids[place] for place in sorted(places) if place < len(grids)]
    if use.given is None:
        return sites or [first]
    if len(use.shape) == 2:  # a table, whose columns are read as they are unless the layer sums them up
        narrow = use.given[1] <= first.channels or len(usable) == 1
        sites.append(first._replace(reading=INPUT if narrow else MOMENTS))
    if use.given[-1] >= _SHORTEST_SIGNAL and use.given.numel() >= 2 * _SMALLEST_SIGNAL:
        flattened = len(given) > 2 and use.given[1:] == (given[1:].numel(),) and given[-1] >= _SHORTEST_SIGNAL
        sites += [] if padded and len(use.given) == 3 else [first._replace(reading=TEXTURE, line=flattened * given[-1])]
    return sites
