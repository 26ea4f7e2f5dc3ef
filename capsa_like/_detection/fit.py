"""What a detector's `fit` learns: the calibration of its boxes, and the novelty of an image.

A box is calibrated by the log odds z of its score:

    P(it matches an object) = sigmoid(a z + b), with a > 0 so that the ranking stays (Platt, 1999)
    the error of a matched box's edge ~ N(0, (size × exp(c p + d))²), where p is that probability

An image's novelty is that of its row in a table: its colours and texture, and the scores and sizes of its boxes. That
row does not depend on the batch's padding, as the detector's own layers would.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import DataError
from .._model.fingerprint import ModelRecord, checksums_of, state_by_name, weights_among
from .._model.inputs import Inputs
from .._model.parameters import input_placement
from .._model.run import nearly_equal, rounding_tolerance
from .._model.trials import try_or_none
from .._runtime.state import stored
from .._stages.cross_validation import minimise
from .._wrappers.staged import NoveltyWrapper
from .data import place
from .detector import Detector, Proposals, flatten
from .matching import Boxes, edge_scales
from .targets import match_targets

_MIN_IMAGES = 20
_MIN_MATCHES = 10
_MIN_ERROR = 1e-4  # of a box's size, so that exact boxes have a finite log variance
_TEXTURE_LINES = 64  # the most rows of pixels that are read of an image
_FLOOR = 1e-3  # under a logarithm


@stored("box calibration")
@dataclass(frozen=True)
class BoxCalibration:
    """The a, b, c and d of the formulas above."""

    gain: float
    shift: float
    error_slope: float
    log_error: float

    @classmethod
    def fit(cls, logits: Tensor, corners: Tensor, is_matched: Tensor, true_corners: Tensor) -> Self:
        """Fit to N boxes, in float64. `true_corners` are those of the objects that the matched ones belong to."""
        if (n_matched := int(is_matched.sum())) < _MIN_MATCHES:
            raise DataError(
                f"Calibration needs at least {_MIN_MATCHES} boxes that match an object, but {n_matched} of the "
                f"{len(logits):,} in the validation data do. Pass more images, with targets as in training."
            )
        n_false = len(logits) - n_matched  # Platt's smoothed targets keep the fit finite
        y = torch.full_like(logits, 1 / (n_false + 2)).masked_fill(is_matched, (n_matched + 1) / (n_matched + 2))
        log_gain, shift = _map_estimate(
            lambda log_a, b: F.binary_cross_entropy_with_logits(log_a.exp() * logits + b, y, reduction="sum")
        )
        p = (log_gain.exp() * logits[is_matched] + shift).sigmoid()
        errors = (true_corners - corners[is_matched]) / edge_scales(corners[is_matched])
        squares = errors.square().mean(1).clamp(min=_MIN_ERROR**2)
        pooled = squares.mean().log() / 2

        def edges_nll(c: Tensor, d: Tensor) -> Tensor:
            log_std = c * (p - p.mean()) + d + pooled
            return (log_std + squares / (2 * log_std).exp() / 2).sum()

        slope, offset = _map_estimate(edges_nll)
        return cls(float(log_gain.exp()), float(shift), float(slope), float(offset + pooled - slope * p.mean()))

    def logits(self, raw: Tensor) -> Tensor:
        return self.gain * raw + self.shift

    def box_std(self, logits: Tensor, corners: Tensor) -> Tensor:
        """Return the standard deviation of each edge, (N, 4), from the calibrated logits."""
        return edge_scales(corners) * (self.error_slope * logits.sigmoid() + self.log_error).exp()[:, None]


def _map_estimate(nll: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return the most probable values of two parameters. The first has a standard normal prior, and the second none."""
    start = torch.zeros(2, dtype=torch.float64, device="cpu")
    return minimise(lambda parameters: nll(*parameters) + parameters[0].square() / 2, start)


@stored("detection fit")
@dataclass(frozen=True)
class DetectionFit:
    calibration: BoxCalibration
    novelty: Tensor
    """The state of the `NoveltyWrapper`, as its `state_dict` holds it."""
    iou: float
    heeds_mask: bool
    """Whether the boxes are relative to the image inside `pixel_mask`, as against the padded one."""
    n_channels: int
    model_record: ModelRecord
    summary: str
    id: str = ""


@dataclass(frozen=True)
class ScoreProbe:
    """The scores of one validation batch, which tell whether a changed setting or hook matters. It is not saved."""

    detector: Detector
    inputs: Inputs
    scores: Tensor

    def verdict(self) -> bool | None:
        model = self.detector.model
        inputs = self.inputs.map(partial(place, *input_placement(model)))
        scores = try_or_none("run on the images of a probe", lambda: _scores(self.detector(inputs, True)[1]))
        return None if scores is None else nearly_equal(self.scores, scores, rounding_tolerance(model))

    def depends_on(self, tensors: list[Tensor]) -> bool:
        return True


def _scores(proposals: list[Proposals]) -> Tensor:
    """Return the scores of all the boxes, and a 1 that sets the scale of a comparison."""
    return F.pad(torch.cat([boxes.logits for boxes in proposals]).sigmoid().cpu().float(), (0, 1), value=1)


def fit_detector(
    detector: Detector, batches: Iterable[tuple[Inputs, Any]], iou: float
) -> tuple[DetectionFit, ScoreProbe]:
    """Learn from batches of held-out images and their targets, in one pass."""
    probe, heeds_mask, n_channels = None, False, 0
    parts, table, targets = list[tuple[Tensor, ...]](), list[Tensor](), list[Any]()
    for inputs, batch_targets in batches:
        if not isinstance(batch_targets, list | tuple):
            raise DataError(
                "A detector's validation data needs a list with a dict of targets for each image, in batches such "
                'as (images, targets) or a dict with "labels". A DataLoader needs a collate_fn for that.'
            )
        if probe is None:
            heeds_mask = detector.heeds_mask(inputs)
        images, proposals = detector(inputs, heeds_mask)
        if probe is None and images:
            probe = ScoreProbe(detector, inputs.map(lambda tensor: tensor.to("cpu", copy=True)), _scores(proposals))
            n_channels = len(images[0])
        if len(batch_targets) != len(images):
            raise DataError(
                f"A batch of the validation data has {len(batch_targets)} targets for {len(images)} images."
            )
        parts.append(flatten(images, proposals, torch.device("cpu")))
        table += novelty_table(images, proposals, n_channels)
        targets += batch_targets
    if probe is None or len(targets) < _MIN_IMAGES:
        raise DataError(f"A detector needs at least {_MIN_IMAGES} validation images, but there are {len(targets)}.")
    if invalid := [index for index, row in enumerate(table) if not row.isfinite().all()]:
        raise DataError(f"Validation image {invalid[0]}, or the detector's output for it, has NaN or infinite values.")

    sizes, counts, corners, labels, logits = map(torch.cat, zip(*parts, strict=True))
    boxes, logits = Boxes(torch.repeat_interleave(counts), corners.double(), labels), logits.double()
    relative = detector.is_hugging_face
    objects, matches = match_targets(boxes, logits.sigmoid(), sizes, targets, relative=relative, iou=iou)
    is_matched = matches >= 0
    calibration = BoxCalibration.fit(logits, boxes.corners, is_matched, objects.corners[matches[is_matched]])
    before, after = ((z.sigmoid() - is_matched.double()).square().mean() for z in (logits, calibration.logits(logits)))
    counts, hits = objects.counts(len(sizes)), boxes.image[is_matched].bincount(minlength=len(sizes))
    summary = (
        f"Task: detection. Of {len(logits):,} boxes in {len(targets):,} held-out images, {is_matched.sum():,} "
        f"match an object at an IoU of {iou:g}. On average, {1 - (hits / counts).nanmean():.1%} of an "
        "image's objects are never proposed.\n"
        f"Calibration: the log odds of a score are multiplied by {calibration.gain:.3g} and shifted by "
        f"{calibration.shift:+.3g}, which takes those boxes' Brier score from {before:.3g} to {after:.3g}.\n"
        "Novelty: an image is judged by its colours, contrast and sharpness, and by the number, scores and sizes "
        "of its boxes. 1 in-distribution image in 20 is above 3."
    )
    novelty = novelty_wrapper().fit(validation=torch.stack(table), progress=False)
    weights = weights_among(state_by_name(detector.model))
    record = ModelRecord(list(weights), list(map(checksums_of, weights.values())))
    state = novelty.get_extra_state()
    return DetectionFit(calibration, state, iou, heeds_mask, n_channels, record, summary), probe


def novelty_wrapper() -> NoveltyWrapper:
    return NoveltyWrapper(nn.Identity(), task="regression")


def novelty_table(images: list[Tensor], proposals: list[Proposals], n_channels: int) -> Tensor:
    """Return the table on the CPU, with two columns for each channel and seven more."""
    if any(len(image) != n_channels for image in images):
        raise DataError(f"The images must all be (channels, height, width), with {n_channels} channels as in fit.")
    rows = list(map(_describe, images, proposals))
    return torch.stack(rows).cpu() if rows else torch.zeros(0, 2 * n_channels + 7, device="cpu")


def _describe(image: Tensor, boxes: Proposals) -> Tensor:
    """Return an image's row of the table. It is NaN if any pixel is not finite."""
    lines = image[:, :: max(1, image.shape[1] // _TEXTURE_LINES)].float()
    steps = lines.diff(dim=2)
    spreads = [*lines.std((1, 2)), *(part.square().mean().sqrt() for part in (steps, steps.diff(dim=2)))]
    scores, corners = boxes.logits.sigmoid().to(lines), boxes.corners.to(lines)
    areas = (corners[:, 2:] - corners[:, :2]).abs().prod(1) / image[0].numel()
    mass = scores.sum() + _FLOOR
    sizes = [mass, scores @ areas / mass, scores @ (1 - scores) / mass]
    top_scores = F.pad(scores, (0, 2))[:2]
    row = torch.cat([lines.mean((1, 2)), (torch.stack([*spreads, *sizes]) + _FLOOR).log(), top_scores.logit(_FLOOR)])
    return row.where(torch.stack(image.aminmax()).isfinite().all(), torch.nan)
