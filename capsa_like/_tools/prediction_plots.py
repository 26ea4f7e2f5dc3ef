"""Plots of uncertainty over the inputs: bands along one variable, and a map over an image."""

from datetime import date
from statistics import NormalDist
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from .._core.labelled import (
    field_of,
    flatten_rows,
    has_real_targets,
    is_categorical,
    layout_of,
    on_host,
    require_means,
    valid_mask,
)
from .._data.batches import to_tensor
from .._errors import (
    DataError,
    OptionError,
    WrongTypeError,
    check_fraction,
    check_integer,
    check_positive,
    import_extra,
)
from .._kernel.distributions import UNKNOWN_SHAPE
from .._kernel.output import UncertaintyOutput, with_row_axis
from .._likelihoods.likelihood import is_out_of_scope, likelihood_of
from .canvas import FittedRule, axes_or_new, free_colour, label_axes, legend_labels, mark_of, score_label

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MASKED_COLOUR = "#a9c0d6"
_OUTLINE_COLOUR = "#00c8ff"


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
    row: int | None = None,
    history: tuple[Any, Any] | None = None,
) -> "Axes":
    """A regression along `x`, or one row's forecast along its steps, with the intervals of `total` and of `epistemic`.

    The outer band says where a target should lie. It is from `out.quantile`, so it can be skewed. The inner one is
    Gaussian, and says how unsure the prediction itself is.

    Args:
        x: one number or date for each row of `out`, in any order. With `row`, one for each step.
        out: a wrapper's result for a regression.
        targets: those rows' targets. They are drawn, and the legend has the share that is inside the outer band.
        train: the training points to draw, as `(x, targets)`, with one value of `x` for each.
        level: the chance that each interval stands for.
        output: which of a row's outputs to draw, if it has several. With `row`, which of a step's.
        ax: the axes to draw on. `None` makes new ones.
        rule: a fitted `ConformalRule`. The ends of its intervals are drawn.
        row: the row to draw as a forecast, whose steps are on axis 1 of `out`. `targets` may be that row's alone.
        history: the series before the forecast, as `(x, values)`, which is drawn as a line.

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
    result, x = on_host(out), _check_coordinates(x, "x")
    if not has_real_targets(result):
        raise OptionError(f"Bands are for regression, but out has task={result.task!r}. Use plot_decomposition.")
    require_means(result, "plot_bands")
    if row is not None:
        row = _check_index("row", row, len(result))

    def points_of(values: Tensor) -> Tensor:
        """Reshape a field to (points, outputs), where the points are the rows or one row's steps."""
        return flatten_rows(values if row is None else torch.atleast_1d(values[row])).cpu()

    valid = points_of(valid_mask(result))
    n_points, n_outputs = valid.shape
    if len(x) != n_points:
        points = "rows (for the steps of a forecast, pass row)" if row is None else "steps"
        raise DataError(f"x needs one number for each of {n_points} {points}, but has {len(x)}.")
    output, order = _check_index("output", output, n_outputs), torch.from_numpy(x.argsort())
    tail = (1 - check_fraction("level", level)) / 2
    if mark := mark_of(rule, out):
        mark.require_decision("plot_bands", "sets")

    def curve(values: Tensor) -> np.ndarray:
        """Take the chosen output of a field, in the order of `x` and with NaN at padding."""
        return points_of(values).double().where(valid, torch.nan)[order, output].numpy(force=True)

    def target_column(values: Any, count: int, what: str) -> Tensor:
        """Take the chosen output of the user's targets, with NaN where they are ignored or out of scope."""
        y = to_tensor(values, what).to("cpu", torch.float64)
        if y.shape[:1] != (count,) or y.numel() not in (count, count * n_outputs):
            raise DataError(f"{what} have shape {tuple(y.shape)}, for {count} points of {n_outputs} outputs.")
        y = flatten_rows(y).expand(-1, n_outputs)[:, output]
        if result.ignore_index is not None:
            y = y.masked_fill(y == result.ignore_index, torch.nan)
        return y.masked_fill(is_out_of_scope(y), torch.nan)

    def series(pair: Any, name: str) -> tuple[np.ndarray, np.ndarray]:
        if not (isinstance(pair, tuple | list) and len(pair) == 2):
            raise WrongTypeError(f"{name} must be a pair, (x, targets), but it is a {type(pair).__name__}.")
        at = _check_coordinates(pair[0], f"{name}[0]")
        if _are_dates(at) != _are_dates(x):
            raise DataError(f"x and {name}[0] share an axis, so both must be dates, or both numbers.")
        return at, target_column(pair[1], len(at), f"The targets of {name}").numpy()

    observed = None
    if targets is not None:
        targets = to_tensor(targets, "The targets")
        if row is not None and targets.shape == result.prediction.shape:
            targets = points_of(targets)
        observed = target_column(targets, n_points, "The targets")[order].numpy()
    train = None if train is None else series(train, "train")
    history = None if history is None else series(history, "history")
    likelihood = likelihood_of(result)

    def gaussian_band(variance: Tensor) -> list[Tensor]:
        half_width = NormalDist().inv_cdf(1 - tail) * variance.sqrt()
        return [(result.prediction - half_width).clamp(min=likelihood.min_target), result.prediction + half_width]

    has_quantiles = likelihood.has_distribution and result.residual_shape != UNKNOWN_SHAPE
    outer = result.quantile([tail, 1 - tail]).unbind(-1) if has_quantiles else gaussian_band(result.total)
    lower, upper = map(curve, outer)
    x, inner = x[order.numpy()], map(curve, gaussian_band(result.epistemic))

    ax = axes_or_new(ax)
    colour = free_colour(ax, result.method)
    ax.plot(x, curve(result.prediction), color=colour, label="prediction")
    for name, band, alpha in (("total", (lower, upper), 0.15), ("epistemic", inner, 0.35)):
        ax.fill_between(x, *band, color=colour, alpha=alpha, linewidth=0, label=f"{100 * level:g}% of {name}")
    if observed is not None:
        inside = ((lower <= observed) & (observed <= upper))[~np.isnan(observed + lower)]
        text = f"targets: {inside.mean():.1%} inside" if len(inside) else "targets"
        ax.scatter(x, observed, s=12, facecolor="white", edgecolor="black", linewidths=0.7, label=text)
    if train is not None:
        ax.scatter(*train, s=7, color="black", linewidths=0, zorder=1.5, label="training points")
    if history is not None:
        ax.plot(*(values[history[0].argsort()] for values in history), color="black", linewidth=1, label="history")
    if mark and rule is not None:
        for bound, label in zip(rule(out), (mark.rule, None), strict=True):
            ax.plot(x, curve(bound), color=colour, linestyle="-.", linewidth=1.2, label=label)
    if _are_dates(x):  # whose default labels overlap
        formatter = import_extra("matplotlib.dates", "eval").ConciseDateFormatter
        ax.xaxis.set_major_formatter(formatter(ax.xaxis.get_major_locator(), tz=ax.xaxis.get_units()))
    return label_axes(ax, "x" if row is None else "step", "target")


def _check_coordinates(x: Any, name: str) -> np.ndarray:
    """Return one number or date for each point."""
    x = np.asarray(x) if _are_dates(x) else to_tensor(x, f"The values of {name}").to("cpu", torch.float64).numpy()
    if not x.ndim or not x.size or x.size != len(x):
        raise DataError(f"{name} needs one number for each row or step, but has shape {x.shape}.")
    return x.flatten()


def _are_dates(values: Any) -> bool:
    """Whether these are the dates or times of Python, NumPy or a data frame."""
    try:
        return isinstance(np.asarray(values).flat[0], date | np.datetime64)
    except (TypeError, ValueError, RuntimeError, IndexError):  # such as a tensor that NumPy cannot view
        return False


def _check_index(name: str, value: int | None, count: int) -> int:
    """Return which of `count` rows or outputs to draw. `None` is allowed only if there is just one."""
    index = 0 if value is None else check_integer(name, value)
    if (value is None and count > 1) or not -count <= index < count:
        noun = name if count == 1 else f"{name}s"
        raise OptionError(f"out has {count} {noun}. Pass {name}, a number from 0 to {count - 1}.")
    return index % count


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
    if not isinstance(out, UncertaintyOutput):
        on_host(out)  # raises, and says what to pass
    out = with_row_axis(out)
    if out.total.ndim not in ((3,) if is_categorical(out) else (3, 4)) or not out.total.numel():
        raise DataError(
            f"A map needs a value for each pixel, (rows, H, W), but out.total has shape {tuple(out.total.shape)}. "
            "Pass the whole result of a segmenter or a dense regressor, and choose an image with row=."
        )
    row = _check_index("row", row, len(out))
    one_row = out[row : row + 1]
    result = on_host(one_row)
    field = field_of(result, score)
    if field.ndim == 1:
        raise OptionError(f"{score} has one value for each row, not for each pixel. Use plot_histograms.")
    axis = None if field.ndim == 3 else layout_of(result).axis or _channel_axis(field.shape)
    planes, valid = _as_planes(field, axis), _as_planes(valid_mask(result), axis)
    background = None if image is None else _grey_image(image, row, len(out))
    height, width = _unpadded_size(valid.any(0), background)
    if mask is not None:
        valid = valid & _check_mask(mask, out, row, axis)
    label, outputs = score_label(result, score), slice(None)
    if output is not None or rule is not None:
        output = _check_index("output", output, len(planes))
        outputs = slice(output, output + 1)
    elif len(planes) > 1:
        label += f"\nmean of {len(planes)} outputs"
    values = planes.where(valid & planes.isfinite(), torch.nan)[outputs, :height, :width].nanmean(0)
    vmax = (float(values.nan_to_num().max()) or 1.0) if vmax is None else check_positive("vmax", vmax)
    if mark := mark_of(rule, one_row):
        mark.require_decision("plot_map", "positives")

    ax = axes_or_new(ax)
    extent = (-0.5, width - 0.5, height - 0.5, -0.5)
    if background is not None:
        ax.imshow(background.numpy(), "gray", vmin=0, vmax=1, extent=extent)
    colours = _colour_map(fade_in=background is not None)
    heat_map = ax.imshow(values.numpy(), colours, vmin=0, vmax=vmax, extent=extent, interpolation="nearest")
    extend = "max" if (values > vmax).any() else "neither"
    ax.figure.colorbar(heat_map, ax.inset_axes((1.03, 0, 0.05, 1)), label=label, extend=extend)
    if values.isnan().any():
        ax.fill([], [], color=_MASKED_COLOUR, label="masked")
    if mark and rule is not None:
        positives = (_as_planes(rule(one_row).cpu(), axis) & valid)[output, :height, :width]
        ax.plot(*_outline(positives.numpy()), color=_OUTLINE_COLOUR, linewidth=1.2, label=f"mask of {mark.rule}")
    ax.set(xlim=extent[:2], ylim=extent[2:], xticks=[], yticks=[])
    if legend_labels(ax):
        ax.legend(loc="upper center", bbox_to_anchor=(0.5, 0), ncols=2, fontsize="small", frameon=False)
    return ax


def _channel_axis(shape: torch.Size) -> int:
    """Guess whether the channels come before the height and the width, −3, or after them, −1."""
    return -1 if shape[-1] < min(shape[-3:-1]) else -3


def _as_planes(values: Tensor, output_axis: int | None) -> Tensor:
    """Reshape a batch of one row to (outputs, H, W). Without an output axis, it is (1, H, W) already."""
    return values if output_axis is None else values[0].movedim(output_axis, 0)


def _check_mask(mask: Any, out: UncertaintyOutput, row: int, output_axis: int | None) -> Tensor:
    """Return the user's mask for one row, (outputs or 1, H, W)."""
    mask, size = to_tensor(mask, "The values of mask").cpu(), _as_planes(out.total[:1], output_axis).shape[1:]
    if mask.shape not in (size, (len(out), *size), out.total.shape):
        raise DataError(
            f"mask needs a value for each pixel, {tuple(size)} or {(len(out), *size)}, but is {tuple(mask.shape)}."
        )
    if not ((mask == 0) | (mask == 1)).all():
        raise DataError(
            f"mask must be 1 at the pixels to draw and 0 elsewhere, but it spans {mask.min():g} to {mask.max():g}. "
            "For labels, pass a comparison such as labels != 255."
        )
    mask = mask[None] if mask.ndim == 2 else mask[row : row + 1]
    return _as_planes(mask.bool(), output_axis if mask.ndim == 4 else None)


def _grey_image(image: Any, row: int, rows: int) -> Tensor:
    """Convert the user's image, or one row of a batch of them, to grey levels from 0 to 1, (H, W)."""
    pixels = image = to_tensor(image, "The pixels of image").cpu()
    if image.ndim == 4:
        if len(image) not in (1, rows):
            raise DataError(f"image holds {len(image)} images, but out has {rows} rows. Pass the one of that row.")
        pixels = image[row % len(image)]
    elif image.ndim == 2:
        pixels = image[None]
    if pixels.ndim != 3 or not pixels.numel() or pixels.shape[_channel_axis(pixels.shape)] not in (1, 3, 4):
        raise DataError(
            f"image must be (H, W), (C, H, W) or (H, W, C), with 1, 3 or 4 channels, but has shape "
            f"{tuple(image.shape)}. Pass one image, or one of its channels."
        )
    pixels = pixels.movedim(_channel_axis(pixels.shape), -1)[..., :3].float()
    finite = pixels[pixels.isfinite()]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0, 1)
    if image.dtype == torch.uint8:
        pixels = pixels / 255
    elif low < 0 or high > 1:
        pixels = (pixels - low) / (high - low or 1)
    return pixels.nan_to_num().clamp(0, 1).mean(-1)


def _unpadded_size(valid: Tensor, background: Tensor | None) -> tuple[int, int]:
    """Return the map's size without the padding that `predict` added to join it with larger ones. `valid` is (H, W)."""
    height, width = int(valid[:, 0].sum()), int(valid[0].sum())
    is_padded = valid.any() and valid[:height, :width].all() and valid.sum() == height * width
    image_is_padded = background is not None and background.shape == valid.shape
    return (height, width) if is_padded and not image_is_padded else (valid.shape[0], valid.shape[1])


def _colour_map(*, fade_in: bool) -> Any:
    """Make a map from pale yellow to red. With `fade_in` it starts transparent, so an image shows through at 0."""
    steps = np.linspace(0, 1, 256)
    colours = import_extra("matplotlib", "eval").colormaps["YlOrRd"](0.9 * steps)
    if fade_in:
        colours[:, 3] = 0.9 * np.minimum(1, 2 * steps)
    return import_extra("matplotlib.colors", "eval").ListedColormap(colours).with_extremes(bad=_MASKED_COLOUR)


def _outline(inside: np.ndarray) -> np.ndarray:
    """Return the x and y of every edge between a pixel that is inside and one that is not, with NaN between edges."""
    top_y, top_x = np.diff(inside, axis=0, prepend=False, append=False).nonzero()
    left_y, left_x = np.diff(inside, axis=1, prepend=False, append=False).nonzero()
    starts = np.concatenate([[top_x, top_y], [left_x, left_y]], 1) - 0.5
    ends = np.concatenate([[top_x + 1, top_y], [left_x, left_y + 1]], 1) - 0.5
    return rearrange([starts, ends, np.full_like(starts, np.nan)], "point xy edge -> xy (edge point)")
