"""`plot_boxes`: an image with its boxes and their margins."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .._data.batches import to_tensor
from .._errors import DataError, OptionError, WrongTypeError, check_integer
from .._tools.canvas import axes_or_new, escape_label
from .matching import inner_and_outer
from .result import Detections

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_boxes(
    found: Detections,
    image: Any = None,
    *,
    row: int | None = None,
    keep: Any = None,
    margins: Any = None,
    names: Mapping[int, str] | Sequence[str] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """An image with its boxes, each with its class, its `prediction` and a shaded margin for its edges.

    Args:
        found: what a wrapped detector returned.
        image: the input, as (C, H, W) or (H, W, C), or the whole batch or list. It must have the input's resolution.
            Unless it is `uint8` or lies from 0 to 1, its own range is taken for black to white.
        row: which image to draw, if `found` has several.
        keep: a mask over all of `found`'s boxes, as a `RiskRule` gives. `None` takes those with `prediction` above 0.5.
        margins: the `(inner, outer)` boxes that a `ConformalRule` gives. `None` shades two `box_std` to each side.
        names: the classes' names by label, such as a config's `id2label`.
        ax: the axes to draw on. `None` makes new ones.

    Returns:
        The axes.

    Example:
        ```python
        class Bright(nn.Module):  # a stand-in for your detector
            def forward(self, images):
                box, label = torch.tensor([[1.0, 1, 7, 7]]), torch.tensor([0])
                return [{"boxes": box, "scores": image.mean()[None], "labels": label} for image in images]

        images = torch.rand(60, 1, 8, 8)
        targets = [{"boxes": torch.tensor([[1.0, 1, 7, 7]]) + torch.randn(4), "labels": [0]} for _ in images]
        out = capsa_like.wrap(Bright(), task="detection").fit(validation=(images, targets))(images)
        capsa_like.plot_boxes(out, images, row=0, names=["square"])
        ```
    """
    if not isinstance(found, Detections):
        raise WrongTypeError(f"found must be a wrapped detector's result, but it is a {type(found).__name__}.")
    index = 0 if row is None else check_integer("row", row)
    if not -len(found) <= index < len(found) or (row is None and len(found) > 1):
        raise OptionError(f"found has {len(found)} images. Choose one with row=, from 0 to {len(found) - 1}.")
    found, index = found.cpu(), index % len(found)
    keep = found.prediction > 0.5 if keep is None else to_tensor(keep, "The values of keep").cpu()
    if margins is None:
        margins = inner_and_outer(found.boxes, 2 * found.box_std)
    is_mask = keep.dtype == torch.bool and keep.shape == found.image.shape
    if not is_mask or [len(part) for part in margins] != [len(keep), len(keep)]:
        raise DataError(f"keep and margins must be what the rules give for all {len(found.image):,} boxes of found.")

    ax, (height, width) = axes_or_new(ax), found.sizes[index].tolist()
    if image is not None:
        ax.imshow(_pixels(image, index, height, width), cmap="gray", vmin=0, vmax=1, extent=(0, width, height, 0))
    for box in (keep & (found.image == index)).nonzero()[:, 0].flip(0).tolist():  # the best is drawn last
        label, colour = int(found.labels[box]), f"C{int(found.labels[box]) % 10}"
        inner, outer = (_outline(part[box].tolist()) for part in margins)
        ax.fill(*zip(*outer, *inner[::-1], strict=True), color=colour, alpha=0.15, linewidth=0)
        ax.plot(*zip(*_outline(found.boxes[box].tolist()), strict=True), color=colour, linewidth=1.5)
        name = escape_label(label if names is None else names[label])
        text = f"{name}: {found.prediction[box].clamp(0.01, 0.99):.0%}"
        backing = {"facecolor": colour, "linewidth": 0, "pad": 1}
        left, top = found.boxes[box, :2].clamp(min=0).tolist()
        ax.text(left, top, text, color="white", size=8, va="bottom" if top > height / 20 else "top", bbox=backing)
    ax.set(xlim=(0, width), ylim=(height, 0), aspect="equal", title=f"novelty {found.novelty[index]:.1f}")
    return ax


def _outline(corners: list[float]) -> list[tuple[float, float]]:
    """Return a closed path around a box. One whose edges have crossed is empty."""
    x1, y1, x2, y2 = corners
    x2, y2 = max(x1, x2), max(y1, y2)
    return [(x1, y1), (x2, y1), (x2, y2), (x1, y2), (x1, y1)]


def _pixels(image: Any, row: int, height: int, width: int) -> Any:
    """Return one image without its padding, as (H, W) or (H, W, 3) from 0 to 1."""
    is_batch = isinstance(image, Sequence) or getattr(image, "ndim", 0) == 4
    pixels = torch.atleast_3d(to_tensor(image[row] if is_batch else image, "The pixels").cpu())
    pixels = pixels.movedim(0, 2) if len(pixels) <= 4 else pixels
    if pixels.ndim != 3 or pixels.shape[0] < height or pixels.shape[1] < width:
        raise DataError(f"image must have the input's {width} × {height} pixels, but has shape {tuple(pixels.shape)}.")
    pixels = pixels[:height, :width, :3] / 255 if pixels.dtype == torch.uint8 else pixels[:height, :width, :3].float()
    if pixels.min() < 0 or pixels.max() > 1:
        pixels = (pixels - pixels.min()) / (pixels.max() - pixels.min())
    return (pixels if pixels.shape[2] == 3 else pixels.mean(2)).numpy()
