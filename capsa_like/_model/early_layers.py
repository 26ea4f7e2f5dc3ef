"""Summaries of each row's inputs, and of what a model's first layers compute for it, taken as it runs.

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
from .padding import between, real_inputs, tensors_by_name

_WITHOUT_MATRIX = (F.layer_norm, torch.lstm, torch.gru)  # as their second argument
_CHANNEL_AXES: dict[Any, int] = {
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d, F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d], 1),
    **dict.fromkeys([F.linear, F.embedding, *_WITHOUT_MATRIX], -1),
}
MOMENTS, INPUT, TEXTURE = "moments", "input", "texture"
OF_ARGUMENTS = PADDING, COLUMNS, CHANNELS, COLOURS = "padding", "columns", "channels", "colours"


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
                values = gathered((result if site.reading == MOMENTS else args[0]).detach()).movedim(site.row_axis, 0)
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
