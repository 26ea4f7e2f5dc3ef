"""Match detections with objects, as COCO's evaluation does. Boxes are corners (x₁, y₁, x₂, y₂) in pixels."""

from typing import NamedTuple

import torch
from torch import Tensor


class Boxes(NamedTuple):
    """N labelled boxes, in the order of their images. The detections of one image come by falling score."""

    image: Tensor
    corners: Tensor
    labels: Tensor

    def counts(self, n_images: int) -> Tensor:
        return self.image.bincount(minlength=n_images)


def from_centres(boxes: Tensor) -> Tensor:
    """Convert (centre x, centre y, width, height) to corners."""
    return torch.cat([boxes[..., :2] - boxes[..., 2:] / 2, boxes[..., :2] + boxes[..., 2:] / 2], -1)


def edge_scales(corners: Tensor) -> Tensor:
    """Return the size of each box across each of its edges, (w, h, w, h). It is at least one pixel."""
    return (corners[:, 2:] - corners[:, :2]).clamp(min=1).repeat(1, 2)


def inner_and_outer(corners: Tensor, margins: Tensor) -> tuple[Tensor, Tensor]:
    """Return the boxes with each edge moved inwards, and then outwards, by its margin."""
    outwards = margins * corners.new_tensor([-1, -1, 1, 1])
    return corners - outwards, corners + outwards


def boxes_in(image_of_box: Tensor, images: Tensor) -> tuple[Tensor, Tensor]:
    """List the boxes of each of `images` in turn: the place of its image in `images`, and its index among all boxes."""
    starts = torch.searchsorted(image_of_box, images)
    counts = torch.searchsorted(image_of_box, images, right=True) - starts
    place = torch.repeat_interleave(counts)
    return place, torch.arange(len(place), device=place.device) + (starts - counts.cumsum(0) + counts)[place]


def same_class_iou(detections: Boxes, objects: Boxes) -> tuple[Tensor, Tensor, Tensor]:
    """List each pair of a detection and an object in one image: their indices, and their IoU, or 0 across classes."""
    detection, target = boxes_in(objects.image, detections.image)
    first, second = detections.corners[detection], objects.corners[target]
    overlap = _area(torch.cat([first.maximum(second)[:, :2], first.minimum(second)[:, 2:]], 1))
    iou = (overlap / (_area(first) + _area(second) - overlap)).nan_to_num(0)
    return detection, target, iou * (detections.labels[detection] == objects.labels[target])


def match(detections: Boxes, objects: Boxes, min_iou: float) -> Tensor:
    """Return the index of the object that each detection matches, or −1.

    By falling score, each takes the free object of its class that it overlaps most, or the last of equal ones. No match
    depends on a box of a lower score, so the share of objects that a threshold misses is monotone in that threshold.
    """
    detection, target, iou = same_class_iou(detections, objects)
    order = (iou >= min_iou).nonzero()[:, 0].flip(0)  # so that the last of equal overlaps comes first
    order = order[iou[order].argsort(descending=True, stable=True)]
    order = order[detection[order].argsort(stable=True)]
    matches, taken = [-1] * len(detections.image), set()
    for box, index in zip(detection[order].tolist(), target[order].tolist(), strict=True):
        if matches[box] < 0 and index not in taken:
            matches[box] = index
            taken.add(index)
    return torch.tensor(matches, dtype=torch.long, device="cpu")


def _area(corners: Tensor) -> Tensor:
    return (corners[:, 2:] - corners[:, :2]).clamp(min=0).prod(1)
