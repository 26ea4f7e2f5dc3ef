"""An image's novelty is that of its row in a table: its colours and texture, and the scores and sizes of its boxes.

That row does not depend on the batch's padding, as the detector's own layers would.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import DataError
from .._wrappers.staged import NoveltyWrapper
from .detector import Proposals

_TEXTURE_LINES = 64  # the most rows of pixels that are read of an image
_FLOOR = 1e-3  # under a logarithm


def novelty_wrapper() -> NoveltyWrapper:
    return NoveltyWrapper(nn.Identity(), task="regression")


def novelty_table(images: list[Tensor], proposals: list[Proposals], n_channels: int) -> Tensor:
    """Return the table on the CPU, with two columns for each channel and seven more."""
    if any(len(image) != n_channels for image in images):
        raise DataError(f"The images must all be (channels, height, width), with {n_channels} channels as in fit.")
    rows = list(map(_describe, images, proposals))
    return torch.stack(rows).cpu() if rows else torch.zeros(0, 2 * n_channels + 7, device="cpu")


def _describe(image: Tensor, boxes: Proposals) -> Tensor:
    lines = image[:, :: max(1, image.shape[1] // _TEXTURE_LINES)].float()
    steps = lines.diff(dim=2)
    spreads = [*lines.std((1, 2)), *(part.square().mean().sqrt() for part in (steps, steps.diff(dim=2)))]
    scores, corners = boxes.logits.sigmoid().to(lines), boxes.corners.to(lines)
    areas = (corners[:, 2:] - corners[:, :2]).abs().prod(1) / image[0].numel()
    mass = scores.sum() + _FLOOR
    sizes = [mass, scores @ areas / mass, scores @ (1 - scores) / mass]
    top_scores = F.pad(scores, (0, 2))[:2]
    return torch.cat([lines.mean((1, 2)), (torch.stack([*spreads, *sizes]) + _FLOOR).log(), top_scores.logit(_FLOOR)])
