"""The uncertainty of each pixel, over the image.

A regression along one variable.
"""

from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .._core.labelled import (
    by_row,
    counted,
    field_of,
    has_real_targets,
    is_categorical,
    layout_of,
    on_host,
    require_means,
)
from .._data.batches import to_tensor
from .._errors import DataError, OptionError, WrongTypeError, check_positive, check_share, optional
from .._kernel.output import UncertaintyOutput, with_row_axis
from .._likelihoods.likelihood import is_out_of_scope
from .canvas import FittedRule, axes, check_place, finished, free_colour, mark_of, with_unit

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_bands(
    x: Any,
    out: UncertaintyOutput,
    targets: Any = None,
    *,
    train: tuple[Any, Any] | None = None,
    level: float = 0.95,
    output: int | None = None,
    ax: "Axes | None" = None,
    rule: FittedRule | None = None,
) -> "Axes":
    """A regression along `x`, with the Gaussian intervals of `total` and of `epistemic`.

    The outer band says where a target should lie, and the inner one how unsure the prediction itself is.

    Args:
        x: one number for each row of `out`, in any order.
        out: a wrapper's result for a regression.
        targets: those rows' targets. They are drawn, and the legend has the share that is inside the outer band.
        train: the training points to draw, as `(x, targets)`, with one number of `x` for each.
        level: the chance that each interval stands for.
        output: which of a row's outputs to draw, if it has several.
        ax: the axes to draw on. `None` makes new ones.
        rule: a fitted `ConformalRule`. The ends of its intervals are drawn.

    Returns:
        The axes.

    Example:
        ```python
        seen = torch.cat([torch.rand(40, 1) - 2, torch.rand(40, 1) + 1])
        measured = 0.5 * seen + 0.1 * torch.randn(80, 1)
        line = nn.Linear(1, 1)
        line.load_state_dict({"weight": torch.tensor([[0.5]]), "bias": torch.zeros(1)})
        grid = torch.linspace(-8, 8, 200)[:, None]
        along = capsa_like.LaplaceWrapper(line).fit(seen, measured)(grid)
        capsa_like.plot_bands(grid, along, train=(seen, measured))
        ```
    """
    own, places = on_host(out), _places(x, "x")
    if not has_real_targets(own):
        raise OptionError(f"Bands are for regression, but out has task={own.task!r}. Use plot_decomposition.")
    require_means(own, "plot_bands")
    if len(places) != len(own):
        raise DataError(f"x needs one number for each of {len(own)} rows, but has {len(places)}.")
    count, order = own.prediction[0].numel(), places.argsort()
    number, width = check_place("output", output, count), NormalDist().inv_cdf((1 + check_share("level", level)) / 2)
    if mark := None if rule is None else mark_of(rule, out):
        mark.require("plot_bands", "sets")
    if train is not None and not (isinstance(train, tuple | list) and len(train) == 2):
        raise WrongTypeError(f"train must be a pair, (x, targets), but it is a {type(train).__name__}.")

    def column(values: Tensor) -> Any:
        """In the order of `x`, and NaN at padding."""
        return by_row(values).cpu().double().where(by_row(counted(own)), torch.nan)[order, number].numpy(force=True)

    def target_column(values: Any, rows: int, what: str) -> Tensor:
        y = to_tensor(values, what).to("cpu", torch.float64)
        if y.shape[:1] != (rows,) or y.numel() not in (rows, rows * count):
            raise DataError(f"{what} have shape {tuple(y.shape)}, for {rows} rows of {count} outputs.")
        y = by_row(y).expand(-1, count)[:, number]
        return y.masked_fill(is_out_of_scope(y) | (own.ignore_index is not None and y == own.ignore_index), torch.nan)

    observed = None if targets is None else target_column(targets, len(own), "The targets")[order].numpy()
    if train is not None:
        seen = _places(train[0], "train[0]")
        train = seen.numpy(), target_column(train[1], len(seen), "The targets of train").numpy()
    along, mean, colour = places[order].numpy(), column(own.prediction), free_colour(ax := axes(ax), own.method)
    ax.plot(along, mean, color=colour, label="prediction")
    halves = {name: width * column(getattr(own, name)) ** 0.5 for name in ("total", "epistemic")}
    for (name, half), alpha in zip(halves.items(), (0.15, 0.35), strict=True):
        style: Any = {"color": colour, "alpha": alpha, "linewidth": 0, "label": f"{100 * level:g}% of {name}"}
        ax.fill_between(along, mean - half, mean + half, **style)
    if observed is not None:
        inside, outside = abs(observed - mean) <= halves["total"], abs(observed - mean) > halves["total"]
        share = f": {inside.sum() / (inside | outside).sum():.1%} inside" if (inside | outside).any() else ""
        ax.scatter(along, observed, s=12, facecolor="white", edgecolor="black", linewidths=0.7, label=f"targets{share}")
    if train is not None:
        ax.scatter(*train, s=7, color="black", linewidths=0, zorder=1.5, label="training points")
    if mark and rule is not None:
        for end, label in zip(rule(out), (mark.rule, None), strict=True):
            ax.plot(along, column(end), color=colour, linestyle="-.", linewidth=1.2, label=label)
    return finished(ax, "x", "target")


def _places(x: Any, name: str) -> Tensor:
    places = to_tensor(x, f"The values of {name}").to("cpu", torch.float64)
    if not places.ndim or not places.numel() or places.numel() != len(places):
        raise DataError(f"{name} needs one number for each row, but has shape {tuple(places.shape)}.")
    return places.flatten()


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
