"""`Detections`, with its metrics and the scores that the rules put a threshold on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.structured import StructuredResult
from .._errors import DataError, import_extra
from .._kernel.arrays import to_json_list, to_numpy
from .._kernel.decomposition import log_softmax_and_entropy
from .._kernel.output import UncertaintyOutput
from .._runtime import registry
from .._tools.metrics import expected_calibration_error
from .._tools.results import cat
from .matching import Boxes, boxes_in, edge_scales, inner_and_outer
from .targets import match_targets

if TYPE_CHECKING:
    import numpy as np
    import pandas

_BY_BOX = ("boxes", "labels", "scores", "logits", "box_std")
_EDGES = ("x1", "y1", "x2", "y2")


@registry.pickled
@dataclass(frozen=True, eq=False, repr=False)
class Detections(StructuredResult):
    """The boxes of some images, each with the calibrated chance that it is right. A wrapped detector returns this.

    Its fields are flat over the boxes, which come by image and then by falling `prediction`. `len` counts the images,
    indexing picks images, and [`cat`][capsa_like.cat] joins batches.

    Attributes:
        image: the row of the image that each box is in, `(boxes,)`.
        boxes: corners (x1, y1, x2, y2), in pixels of the input without its padding, `(boxes, 4)`.
        labels: each box's class.
        scores: the detector's own scores.
        logits: the log odds of `prediction`.
        box_std: the standard deviation of each edge in pixels, given that the box matches an object, `(boxes, 4)`.
        sizes: each image's height and width without its padding, `(images, 2)`.
        iou: the overlap from which a box matches an object.

    Example:
        ```python
        class Bright(nn.Module):  # a stand-in for your detector
            def forward(self, images):
                box, label = torch.tensor([[1.0, 1, 7, 7]]), torch.tensor([0])
                return [{"boxes": box, "scores": image.mean()[None], "labels": label} for image in images]

        images = torch.rand(60, 1, 8, 8)
        targets = [{"boxes": torch.tensor([[1.0, 1, 7, 7]]) + torch.randn(4), "labels": [0]} for _ in images]
        out = capsa_like.wrap(Bright(), task="detection").fit(validation=(images, targets))(images[:3])
        print(out.boxes[out.prediction > 0.5], out.novelty)
        ```
    """

    image: Tensor
    boxes: Tensor
    labels: Tensor
    scores: Tensor
    logits: Tensor
    box_std: Tensor
    sizes: Tensor
    iou: float
    _relative_targets: bool
    _by_row: UncertaintyOutput

    @property
    def prediction(self) -> Tensor:
        """The calibrated chance that each box matches an object of its class that no better box has taken."""
        return self.logits.sigmoid()

    @property
    def total(self) -> Tensor:
        """The entropy of `prediction`, in nats."""
        return log_softmax_and_entropy(F.pad(self.logits[:, None], (1, 0)))[1]

    @property
    def novelty(self) -> Tensor:
        """For each image, −log of the chance that an in-distribution image looks as unusual. A NaN pixel gives ∞."""
        return self._by_row.novelty

    def match(self, targets: Any) -> Tensor:
        """The object that each box matches, as an index into its image's targets, or −1.

        As in COCO's evaluation, boxes choose by falling score, and each takes the free object of its class that it
        overlaps most.

        Args:
            targets: a dict for each image, in the detector's training format.
        """
        objects, matches = self._matched(targets)
        within_image = matches - torch.searchsorted(objects.image, self.image.cpu())
        return within_image.where(matches >= 0, -1).to(self.image.device)

    def to(self, *args: Any, **kwargs: Any) -> "Detections":
        """The result on another device, or with its floats in another type.

        Args:
            args: as for `Tensor.to`.
            kwargs: as for `Tensor.to`.
        """
        like = self.logits[:0].to(*args, **kwargs)
        tensors = {name: getattr(self, name) for name in ("image", "sizes", *_BY_BOX)}
        moved = {name: value.to(like if value.is_floating_point() else like.device) for name, value in tensors.items()}
        return replace(self, _by_row=self._by_row.to(*args, **kwargs), **moved)

    def cpu(self) -> "Detections":
        """The result on the CPU."""
        return self.to("cpu")

    def numpy(self) -> "dict[str, np.ndarray]":
        """The fields as a dict of NumPy arrays, from any device."""
        names = ("image", *_BY_BOX, "prediction", "total", "sizes", "novelty")
        return {name: to_numpy(getattr(self, name)) for name in names}

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain lists, for JSON. NaN and infinities, which JSON lacks, become `None`."""
        return {name: to_json_list(array) for name, array in self.numpy().items()}

    def to_frame(self) -> "pandas.DataFrame":
        """A pandas frame with one line for each box, and its image's `novelty`. It needs pandas."""
        arrays = self.numpy()
        columns = {"image": arrays["image"], "label": arrays["labels"], "score": arrays["scores"]}
        columns |= {name: arrays[name] for name in ("prediction", "total")}
        columns |= dict(zip(_EDGES, arrays["boxes"].T, strict=True))
        columns |= {f"{edge}_std": values for edge, values in zip(_EDGES, arrays["box_std"].T, strict=True)}
        return import_extra("pandas", "pandas").DataFrame(columns | {"novelty": arrays["novelty"][arrays["image"]]})

    def __len__(self) -> int:
        return len(self.sizes)

    def __getitem__(self, images: Any) -> "Detections":
        if isinstance(images, Tensor) and images.dtype == torch.bool and images.shape != (len(self),):
            raise DataError(
                f"Indexing picks among the {len(self)} images. To pick boxes, index a field: out.boxes[keep]."
            )
        rows = torch.arange(len(self), device=self.image.device)[images].reshape(-1).contiguous()
        image, index = boxes_in(self.image, rows)
        by_box = {name: getattr(self, name)[index] for name in _BY_BOX}
        return replace(self, image=image, sizes=self.sizes[rows], _by_row=self._by_row[rows], **by_box)

    def __iter__(self) -> Iterator["Detections"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        return f"Detections({len(self):,} images, {len(self.image):,} boxes, {(self.logits > 0).sum():,} above 0.5)"

    def _matched(self, targets: Any) -> tuple[Boxes, Tensor]:
        """Return the objects, and the index among all of them that each box matches, on the CPU."""
        host = self.to("cpu", torch.float64)
        boxes = Boxes(host.image, host.boxes, host.labels)
        return match_targets(boxes, host.prediction, host.sizes, targets, relative=self._relative_targets, iou=self.iou)

    # What tools and rules ask for

    _row_names = "an image", "images"

    @classmethod
    def _guarantee(cls, decision: str, level: float, *, joint: bool) -> str:
        if decision == "positives":
            return f"the boxes that it keeps miss at most {level:.4g} of an image's objects, on average."
        edges = "all four edges between the inner and the outer box"
        if joint:
            return f"all of an image's matched objects have {edges}, with a chance of at least {level:.4g}."
        return f"at least {level:.4g} of an image's matched objects have {edges}, on average."

    @classmethod
    def _join(cls, parts: Sequence["Detections"]) -> "Detections":
        if len({(part.iou, part._relative_targets) for part in parts}) > 1:
            raise DataError(
                "These detections differ in their iou or their kind of detector. Join those of one wrapper."
            )
        joined: dict[str, Any] = {
            name: torch.cat([getattr(part, name) for part in parts]) for name in ("sizes", *_BY_BOX)
        }
        counts = torch.cat([part.image.bincount(minlength=len(part)) for part in parts])
        return replace(parts[0], image=torch.repeat_interleave(counts), _by_row=cat(p._by_row for p in parts), **joined)

    def _metrics(self, targets: Any) -> dict[str, float]:
        objects, matches = self._matched(targets)
        logits, y = self.logits.to("cpu", torch.float64), (matches >= 0).double()
        p, is_likely = logits.sigmoid(), logits > 0
        return {
            "ece": expected_calibration_error(p, y) if len(y) else torch.nan,
            "brier": float((p - y).square().mean()),
            "nll": float(F.binary_cross_entropy_with_logits(logits, y)),
            "confidence": float(p[is_likely].mean()),
            "precision": float(y[is_likely].mean()),
            "recall": float(y[is_likely].sum() / len(objects.image)),
            "max_recall": float(y.sum() / len(objects.image)),
        }

    def _target_scores(self, decision: str, targets: Any) -> tuple[Tensor, Tensor]:
        """Score an object by −log `prediction` of its box, or by its worst edge's error over the box's size."""
        objects, matches = self._matched(targets)
        host, is_matched = self.to("cpu", torch.float64), matches >= 0
        if decision == "positives":
            scores = torch.full_like(objects.corners[:, 0], torch.inf)
            scores[matches[is_matched]] = -F.logsigmoid(host.logits[is_matched])
            return objects.image, scores
        boxes = host.boxes[is_matched]
        errors = (objects.corners[matches[is_matched]] - boxes).abs() / edge_scales(boxes)
        return host.image[is_matched], errors.amax(1)

    def _decide(self, decision: str, cutoffs: Tensor) -> Any:
        cutoffs = cutoffs[self.image.cpu()]
        if decision == "positives":
            return ~(-F.logsigmoid(self.logits.to(cutoffs)) > cutoffs).to(self.image.device)
        return inner_and_outer(self.boxes, cutoffs[:, None].to(self.boxes) * edge_scales(self.boxes))

    def _target_name(self, decision: str) -> str:
        return "objects" if decision == "positives" else "matched objects"
