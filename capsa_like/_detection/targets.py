"""Read a detector's targets as corners in pixels, and refuse those in another format, unit or numbering of classes.

Ranges show only some such mistakes. So the usual misreadings are each undone in turn, and the targets are refused if
one of those agrees with the detector clearly better than the targets as they are.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._data.batches import to_tensor
from .._errors import DataError
from .matching import Boxes, from_centres, match, same_class_iou

_CORNERS, _CENTRES, _XYWH = "corners (x1, y1, x2, y2)", "(centre x, centre y, width, height)", "(x, y, width, height)"
_PIXELS, _RELATIVE = "in pixels of the input", "relative to the image's size"
_TO_CORNERS = {
    _CORNERS: lambda boxes: boxes,
    _CENTRES: from_centres,
    _XYWH: lambda boxes: torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], 1),
}
_MIN_GAIN, _MIN_Z = 1.25, 2.0  # by which another reading must win: a ratio of mean IoUs, and standard errors
_COINCIDENT = 0.5  # the IoU from which two boxes count as evidence for a reading
_MIN_PAIRS = 2  # of boxes, to take two numbers for the same class
_MIN_EXPECTED = 10  # matches that the scores must predict, to judge the targets by them
_MIN_MATCHED_SHARE = 0.1  # of those, which the targets must give beyond chance
_AMPLE_SHARE = 2 / 3  # from which they need not beat chance, as where objects are always in the same places
_MIN_IMAGES = 10  # to estimate chance from


def match_targets(
    detections: Boxes, scores: Tensor, sizes: Tensor, targets: Any, *, relative: bool, iou: float
) -> tuple[Boxes, Tensor]:
    """Return the objects, and the index of the one that each detection matches, or −1. All is on the CPU.

    `sizes` are the images' (height, width), and `relative` says that the targets are in Hugging Face's format.
    """
    if not (finite := scores.isfinite() & detections.corners.isfinite().all(1)).all():
        raise DataError(f"The detector's outputs are NaN or infinite, first in image {detections.image[~finite][0]}.")
    given, frames = _read(targets, sizes, relative)
    form, unit = (_CENTRES, _RELATIVE) if relative else (_CORNERS, _PIXELS)
    readings = {
        f"{name} {units}": given._replace(corners=convert(given.corners) * scale)
        for name, convert in _TO_CORNERS.items()
        for units, scale in ((_PIXELS, 1), (_RELATIVE, frames))
    }
    objects = readings.pop(f"{form} {unit}")
    needed = f"This detector's targets must have boxes as {form} {unit}, and its own numbers for the classes."

    swapped = _TO_CORNERS[form](given.corners[:, [1, 0, 3, 2]]) * (frames if relative else 1)
    readings["that format with y before x"] = given._replace(corners=swapped)
    best = _best_detections(detections, objects, len(sizes))
    mistakes = {f"The targets' boxes look like {name}": boxes for name, boxes in readings.items()}
    if cause := _likeliest_mistake(best, objects, mistakes | dict(_other_mistakes(best, objects, len(sizes)))):
        raise DataError(f"{cause}: read that way, they fit the detections far better. {needed}")
    matches = match(detections, objects, iou)
    _require_agreement(detections, scores, objects, matches, len(sizes), iou, needed)
    lower, upper = objects.corners.chunk(2, 1)
    is_impossible = ((upper < lower) | (lower > frames[:, :2]) | (upper < 0) | ~(upper - lower).isfinite()).any(1)
    if relative:
        is_impossible |= (given.corners > 2).any(1)  # they are in pixels
    elif (given.corners <= 1).all():
        is_impossible |= (frames > 1).all(1)  # they are relative
    if is_impossible.any():
        image, box = int(given.image[is_impossible][0]), given.corners[is_impossible][0].tolist()
        raise DataError(
            f"The box ({', '.join(f'{value:.4g}' for value in box)}) of image {image} cannot be an object in its "
            f"{sizes[image, 1]} × {sizes[image, 0]} pixels. {needed}"
        )
    return objects, matches


def _require_agreement(
    detections: Boxes, scores: Tensor, objects: Boxes, matches: Tensor, n_images: int, iou: float, needed: str
) -> None:
    """Refuse targets that match far fewer boxes than the scores predict, and hardly more than other images' targets do.

    A box counts by its score p, so that the many unlikely ones add little, and the scores predict Σ p².
    """
    hits, expected = float(scores[matches >= 0].sum()), min(float(scores.square().sum()), len(objects.image))
    if expected < _MIN_EXPECTED or hits >= _AMPLE_SHARE * expected:
        return
    by_chance = 0.0
    if n_images >= _MIN_IMAGES:
        image, order = ((objects.image + n_images // 2) % n_images).sort(stable=True)
        misplaced = Boxes(image, objects.corners[order], objects.labels[order])
        by_chance = float(scores[match(detections, misplaced, iou) >= 0].sum())
    if hits - by_chance < _MIN_MATCHED_SHARE * expected:
        raise DataError(
            f"The targets match the boxes hardly better than chance, with {hits / expected:.0%} of the matches that "
            "the scores predict. Are they in the order of the images, and resized with them? predict undoes a loader's "
            f"shuffling, so take them from loader.dataset. If they are, the detector fails on these images. {needed}"
        )


def _read(targets: Any, sizes: Tensor, relative: bool) -> tuple[Boxes, Tensor]:
    """Return the targets' boxes as they were given, and the (w, h, w, h) of the image that each is in."""
    key = "class_labels" if relative else "labels"
    form = f'The targets must be a list with a dict of "boxes" and "{key}" for each image'
    if not isinstance(targets, Sequence):
        raise DataError(f"{form}, but they are a {type(targets).__name__}.")
    if len(targets) != len(sizes) or not len(sizes):
        raise DataError(f"{form}, but there are {len(targets)} for {len(sizes)} images.")
    parts = []
    for row, target in enumerate(targets):
        if not isinstance(target, Mapping) or not {"boxes", key} <= target.keys():
            got = f"has {list(target)}" if isinstance(target, Mapping) else f"is a {type(target).__name__}"
            raise DataError(f"{form}, but that of image {row} {got}.")
        boxes, labels = (to_tensor(target[name], f"The {name} of image {row}").cpu() for name in ("boxes", key))
        if labels.ndim != 1 or (boxes.shape != (len(labels), 4) and (boxes.numel() or labels.numel())):
            raise DataError(
                f"Image {row} needs boxes of shape (n, 4) and {key} of shape (n,), but has {tuple(boxes.shape)} and "
                f"{tuple(labels.shape)}."
            )
        # A Hugging Face processor that pads makes the boxes relative to the padded image, and says so in "size".
        size = to_tensor(target["size"], "The sizes").cpu() if relative and "size" in target else sizes[row]
        frame = size.flip(0).repeat(len(labels), 2)
        parts.append((torch.full_like(labels, row).long(), boxes.reshape(-1, 4).double(), labels.long(), frame))
    image, boxes, labels, frames = map(torch.cat, zip(*parts, strict=True))
    return Boxes(image, boxes, labels), frames


def _best_detections(detections: Boxes, objects: Boxes, n_images: int) -> Boxes:
    """Keep as many of an image's detections as it has objects. Among all of them, some would fit any reading."""
    rank = torch.arange(len(detections.image), device="cpu") - torch.searchsorted(detections.image, detections.image)
    is_best = rank < objects.counts(n_images)[detections.image]
    return Boxes(*(field[is_best] for field in detections))


def _other_mistakes(detections: Boxes, objects: Boxes, n_images: int) -> Iterator[tuple[str, Boxes]]:
    """Yield the objects with their classes renumbered, and with their boxes scaled to where the detections are."""
    yield "The targets' labels look 1 too high", objects._replace(labels=objects.labels - 1)
    yield "The targets' labels look 1 too low", objects._replace(labels=objects.labels + 1)
    numbers = _class_numbers(detections, objects)
    moved = [f"your {given} is its {number}" for given, number in numbers.items() if given != number]
    if len(moved) > 1:  # one pair is as likely a confusion of the detector's
        numbers = dict.fromkeys(numbers.values(), -1) | numbers
        labels = objects.labels.new_tensor([numbers.get(label, label) for label in objects.labels.tolist()])
        cause = f"The targets' classes look numbered otherwise than the detector's ({', '.join(moved[:5])})"
        yield cause, objects._replace(labels=labels)

    def mean_centres(boxes: Boxes) -> Tensor:
        sums = boxes.corners.new_zeros(n_images, 4).index_add_(0, boxes.image, boxes.corners)
        return (sums[:, :2] + sums[:, 2:]) / boxes.counts(n_images)[:, None]

    ratio = (mean_centres(objects) / mean_centres(detections)).nanmedian(0).values
    cause = f"The targets' boxes look made for images {ratio[0]:.2g} times as wide and {ratio[1]:.2g} times as high"
    yield cause, objects._replace(corners=objects.corners / ratio.repeat(2))


def _class_numbers(detections: Boxes, objects: Boxes) -> dict[int, int]:
    """Pair the targets' classes one to one with the detector's, by how often their boxes coincide."""
    unlabelled = [boxes._replace(labels=boxes.labels * 0) for boxes in (detections, objects)]
    matches = match(unlabelled[0], unlabelled[1], _COINCIDENT)
    pairs = zip(objects.labels[matches[matches >= 0]].tolist(), detections.labels[matches >= 0].tolist(), strict=True)
    numbers: dict[int, int] = {}
    for (given, number), count in Counter(pairs).most_common():
        if count >= _MIN_PAIRS and given not in numbers and number not in numbers.values():
            numbers[given] = number
    return numbers


def _likeliest_mistake(detections: Boxes, objects: Boxes, mistakes: dict[str, Boxes]) -> str | None:
    """Return the cause whose correction brings the objects closest to the detections, if it wins a paired test."""

    def best_ious(candidates: Boxes) -> Tensor:
        _, target, iou = same_class_iou(detections, candidates)
        return iou.new_zeros(len(objects.image)).scatter_reduce(0, target, iou * (iou >= _COINCIDENT), "amax")

    as_given = best_ious(objects)
    gains = {cause: best_ious(candidates) - as_given for cause, candidates in mistakes.items()}
    cause = max(gains, key=lambda cause: float(gains[cause].sum()))
    gain = gains[cause]
    return cause if gain.sum() > _MIN_Z * gain.norm() and gain.sum() > (_MIN_GAIN - 1) * as_given.sum() else None
