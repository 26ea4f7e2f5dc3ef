"""The uncertainty of each pixel, over the image."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from ..._data.arrays import to_tensor
from ..._errors import DataError, OptionError, check_positive, optional
from ..._kernel.output import UncertaintyOutput, with_row_axis
from ..labelled import counted, field_of, is_categorical, layout_of, on_host
from .canvas import axes, check_place, with_unit
from .marks import FittedRule, mark_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MASKED, _OUTLINE = "#a9c0d6", "#00c8ff"


def plot_map(
    out: UncertaintyOutput,
    image: Any = None,
    *,
    row: int | None = None,
    score: str = "epistemic",
    output: int | None = None,
    mask: Any = None,
    vmax: float | None = None,
    ax: "Axes | None" = None,
    rule: FittedRule | None = None,
) -> "Axes":
    """The uncertainty of each pixel of a segmenter or a dense regressor, with a colour bar.

    The image is drawn in grey, so that all colour is uncertainty, and the map over it is clear where the score is 0.
    Pixels that are masked or NaN are pale blue, and do not count towards the scale. The axes count the map's pixels.

    Args:
        out: a wrapper's result, with a prediction for each pixel.
        image: the input, as (H, W), (C, H, W) or (H, W, C) with 1, 3 or 4 channels, or the whole batch with four axes.
            It may have another resolution than `out`. Unless it is `uint8` or lies from 0 to 1, its own range is
            taken for black to white, so a normalised image can stay as it is. A fourth channel is left out.
        row: which row to draw, if `out` has several.
        score: "epistemic", "aleatoric", "total", "prediction_std", or a component.
        output: which of a pixel's regression outputs or binary labels to draw. `None` takes their mean. Those of a
            regression are on axis 1, unless the last axis is the shortest.
        mask: `True` at the pixels to draw: (H, W), (rows, H, W), or shaped as `total`. The result's own applies too.
        vmax: the top of the colour bar, to give several maps one scale. `None` takes the largest value.
        ax: the axes to draw on. `None` makes new ones.
        rule: a fitted `RiskRule`. Its mask is outlined.

    Returns:
        The axes.

    Example:
        ```python
        images = torch.rand(2, 3, 64, 64)
        members = [nn.Conv2d(3, 5, 4, stride=4) for _ in range(3)]
        dense = capsa_like.decompose(torch.stack([member(images) for member in members]), class_dim=1)
        capsa_like.plot_map(dense, images, row=0)
        ```

    References:
        Kendall and Gal (2017), What Uncertainties Do We Need in Bayesian Deep Learning for Computer Vision?
    """
    _require_pixels(out := with_row_axis(out) if isinstance(out, UncertaintyOutput) else out)
    row = check_place("row", row, len(out))
    own = on_host(one := out[row : row + 1])
    if (field := field_of(own, score)).ndim == 1:
        raise OptionError(f"{score} has one value for each row, not for each pixel. Use plot_histograms.")
    axis = _output_axis(own)
    planes, real = _planes(field, axis), _planes(counted(own), axis)
    picture = None if image is None else _picture(image, row, len(out))
    height, width = _covered(real.any(0), picture)
    if mask is not None:
        real = real & _given_mask(mask, out, row, axis)
    label, chosen = with_unit(own, score), slice(None)
    if output is not None or rule is not None:
        number = check_place("output", output, len(planes))
        chosen = slice(number, number + 1)
    elif len(planes) > 1:
        label += f"\nmean of {len(planes)} outputs"
    values = planes.where(real & planes.isfinite(), torch.nan)[chosen, :height, :width].nanmean(0)
    top = (float(values.nan_to_num().max()) or 1.0) if vmax is None else check_positive("vmax", vmax)
    if mark := None if rule is None else mark_of(rule, one):
        mark.require("plot_map", "positives")

    ax, extent = axes(ax), (-0.5, width - 0.5, height - 0.5, -0.5)
    if picture is not None:
        ax.imshow(picture.numpy(), "gray", vmin=0, vmax=1, extent=extent)
    colours = _colour_map(clear=picture is not None)
    drawn = ax.imshow(values.numpy(), colours, vmin=0, vmax=top, extent=extent, interpolation="nearest")
    beyond = "max" if (values > top).any() else "neither"
    ax.figure.colorbar(drawn, ax.inset_axes((1.03, 0, 0.05, 1)), label=label, extend=beyond)
    if values.isnan().any():
        ax.fill([], [], color=_MASKED, label="masked")
    if mark and rule is not None:
        positives = (_planes(rule(one).cpu(), axis) & real)[chosen, :height, :width][0]
        ax.plot(*_outline(positives.numpy()), color=_OUTLINE, linewidth=1.2, label=f"mask of {mark.rule}")
    ax.set(xlim=extent[:2], ylim=extent[2:], xticks=[], yticks=[])
    if ax.get_legend_handles_labels()[1]:
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, fontsize="small", frameon=False)
    return ax


def _require_pixels(out: Any) -> None:
    shape = tuple((out if isinstance(out, UncertaintyOutput) else on_host(out)).total.shape)
    if len(shape) not in ((3,) if is_categorical(out) else (3, 4)) or 0 in shape:
        raise DataError(
            f"A map needs a value for each pixel, (rows, H, W), but out.total has shape {shape}. Pass the whole "
            "result of a segmenter or a dense regressor, and choose an image with row=."
        )


def _channel_axis(shape: torch.Size) -> int:
    """Of the last three axes, counted from the end."""
    return -1 if shape[-1] < min(shape[-3:-1]) else -3


def _output_axis(out: UncertaintyOutput) -> int | None:
    return None if out.total.ndim == 3 else layout_of(out).axis or _channel_axis(out.total.shape)


def _planes(values: Tensor, axis: int | None) -> Tensor:
    """One row, shaped as `total`, as (outputs, H, W)."""
    return values if axis is None else values[0].movedim(axis, 0)


def _given_mask(mask: Any, out: UncertaintyOutput, row: int, axis: int | None) -> Tensor:
    """That of one row, (outputs or 1, H, W)."""
    given, size = to_tensor(mask, "The values of mask").cpu(), _planes(out.total[:1], axis).shape[1:]
    if given.shape not in (size, (len(out), *size), out.total.shape):
        raise DataError(
            f"mask needs a value for each pixel, {tuple(size)} or {(len(out), *size)}, but is {tuple(given.shape)}."
        )
    if not ((given == 0) | (given == 1)).all():
        raise DataError(
            f"mask must be 1 at the pixels to draw and 0 elsewhere, but it spans {given.min():g} to {given.max():g}. "
            "For labels, pass a comparison such as labels != 255."
        )
    own = given[None] if given.ndim == 2 else given[row : row + 1]
    return _planes(own.bool(), axis if given.ndim == 4 else None)


def _picture(image: Any, row: int, rows: int) -> Tensor:
    """(H, W): the mean of its colours, from 0 to 1."""
    given = to_tensor(image, "The pixels of image").cpu()
    if given.ndim == 4 and len(given) not in (1, rows):
        raise DataError(f"image holds {len(given)} images, but out has {rows} rows. Pass the one of that row.")
    own = given[row % len(given)] if given.ndim == 4 else given[None] if given.ndim == 2 else given
    if own.ndim != 3 or not own.numel() or own.shape[_channel_axis(own.shape)] not in (1, 3, 4):
        raise DataError(
            f"image must be (H, W), (C, H, W) or (H, W, C), with 1, 3 or 4 channels, but has shape "
            f"{tuple(given.shape)}. Pass one image, or one of its channels."
        )
    own = own.movedim(_channel_axis(own.shape), -1)[..., :3].float()
    known = own[own.isfinite()]
    low, high = (float(known.min()), float(known.max())) if len(known) else (0, 1)
    if given.dtype == torch.uint8:
        own = own / 255
    elif low < 0 or high > 1:
        own = (own - low) / (high - low or 1)
    return own.nan_to_num().clamp(0, 1).mean(-1)


def _covered(real: Tensor, picture: Tensor | None) -> tuple[int, int]:
    """The size of the map, less the padding that `predict` added to join it with larger ones."""
    height, width = int(real[:, 0].sum()), int(real[0].sum())
    is_padding = real.any() and real[:height, :width].all() and real.sum() == height * width
    is_shown = picture is not None and picture.shape == real.shape
    return (height, width) if is_padding and not is_shown else (real.shape[0], real.shape[1])


def _colour_map(*, clear: bool) -> Any:
    """From pale yellow to red. `clear`: it fades in, so that an image shows where there is no doubt."""
    steps = np.linspace(0, 1, 256)
    colours = optional("matplotlib", "eval").colormaps["YlOrRd"](0.9 * steps)
    if clear:
        colours[:, 3] = 0.9 * np.minimum(1, 2 * steps)
    return optional("matplotlib.colors", "eval").ListedColormap(colours).with_extremes(bad=_MASKED)


def _outline(inside: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The x and the y of every edge between a pixel that is inside and one that is not. NaN parts the edges."""
    (y, x), (v, u) = (np.diff(inside, axis=axis, prepend=False, append=False).nonzero() for axis in (0, 1))
    starts = np.concatenate([[x, y], [u, v]], 1) - 0.5
    ends = np.concatenate([[x + 1, y], [u, v + 1]], 1) - 0.5
    xs, ys = np.stack([starts, ends, np.full_like(starts, np.nan)], -1).reshape(2, -1)
    return xs, ys
