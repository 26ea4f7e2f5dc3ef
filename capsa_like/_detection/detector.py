"""Run either kind of detector, and read what it returns as scored boxes in pixels.

A Hugging Face detector returns `logits` and relative `pred_boxes` for each query. Any other returns a dict of `boxes`,
`scores` and `labels` for each image, as torchvision's do.
"""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import DataError, ModelError
from .._kernel.decomposition import statistics_dtype
from .._model.functional_copy import CopyCache
from .._model.inputs import Inputs, unwrap_peft
from .._model.run import OutputFn, nearly_equal, resume_autocast
from .._model.task import is_hugging_face_detector
from .._model.trials import try_or_none
from .._runtime.torch_private import unwrap
from .matching import from_centres
from .settings import Settings, settings_of

_SCORE_EPSILON = 1e-9  # scores of 0 and 1 get finite log odds


class Proposals(NamedTuple):
    """One image's boxes, by falling score."""

    corners: Tensor
    labels: Tensor
    logits: Tensor
    """The log odds of the detector's own scores."""


class Detector:
    """Runs functional copies of the user's model, in eval mode."""

    def __init__(self, model: nn.Module, output_fn: OutputFn | None):
        self.model, self.output_fn, self.copies = model, output_fn, CopyCache([model])
        self.is_hugging_face = is_hugging_face_detector(model)
        self._core = unwrap_peft(unwrap(model))
        self._takes_mask = self.is_hugging_face and "pixel_mask" in inspect.signature(self._core.forward).parameters

    def __call__(self, inputs: Inputs, heeds_mask: bool) -> tuple[list[Tensor], list[Proposals]]:
        """Return the images without their padding, and each one's boxes."""
        kwargs = {name: value for name, value in inputs.kwargs.items() if name != "labels"}
        batch = _batch_of(inputs)
        images = _images_of(batch)
        if not images:
            return [], []
        if not self.is_hugging_face:
            return images, self._read(self._run(inputs.args, kwargs), [image.shape[1:] for image in images])
        if not isinstance(batch, Tensor):  # padding would change what the model sees
            return images, [self(Inputs((image[None],), {}), heeds_mask)[1][0] for image in images]

        mask = inputs.args[1] if len(inputs.args) > 1 else kwargs.pop("pixel_mask", None)
        kwargs |= {"pixel_values": batch, "return_dict": True}
        if mask is not None:
            heights, widths = mask.any(2).sum(1).tolist(), mask.any(1).sum(1).tolist()
            if mask.shape != batch[:, 0].shape or not mask[:, 0, 0].all():
                raise DataError("pixel_mask must be (images, height, width), with the padding below and to the right.")
            images = [image[:, :height, :width] for image, height, width in zip(images, heights, widths, strict=True)]
            if self._takes_mask:
                kwargs["pixel_mask"] = mask
        frames = [image.shape[1:] if heeds_mask else batch.shape[2:] for image in images]
        return images, self._read(self._run((), kwargs), frames)

    def heeds_mask(self, inputs: Inputs) -> bool:
        """Whether the boxes are relative to the image inside `pixel_mask`. RT-DETR takes a mask, but ignores it."""
        if not self._takes_mask or not (images := _images_of(_batch_of(inputs))):
            return False
        image = images[0]

        def boxes(width: int) -> Tensor:
            mask = torch.ones_like(image[:1], dtype=torch.long)
            mask[..., width:] = 0
            return self(Inputs((image[None], mask), {}), heeds_mask=False)[1][0].corners

        width = image.shape[2]
        return not try_or_none("take a pixel mask", lambda: nearly_equal(boxes(width), boxes((width + 1) // 2)))

    def settings(self, inputs: Inputs) -> Settings:
        """Return the model's settings, without what a pass on these inputs writes to, such as a counter."""
        if self.is_hugging_face:  # it has no post-processing, and its attributes change between releases
            return {}
        before = settings_of(self.model)
        with self.copies.borrow(self.model, keeps_graph=False) as copy, resume_autocast():
            inputs.map(Tensor.clone).run(copy.module)
            after = settings_of(copy.module)
        return {name: value for name, value in before.items() if after.get(name) == value}

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.copies.borrow(self.model, keeps_graph=False) as copy, resume_autocast():
            result = Inputs(args, kwargs).map(Tensor.clone).run(copy.module)  # a model may write to its input
            return result if self.output_fn is None else self.output_fn(result)

    def _read(self, result: Any, frames: list[torch.Size]) -> list[Proposals]:
        """Read the result for images whose relative boxes are shares of these (height, width)."""
        if self.is_hugging_face and isinstance(result, Mapping) and "pred_boxes" in result:
            return list(map(self._read_queries, result["logits"], result["pred_boxes"], frames))
        keys = {"boxes", "scores", "labels"}
        has_dicts = isinstance(result, Sequence) and len(result) == len(frames)
        if not has_dicts or not all(isinstance(row, Mapping) and keys <= row.keys() for row in result):
            raise ModelError(
                f'A detector must return a dict of "boxes", "scores" and "labels" for each of {len(frames)} images, '
                f"but this returned a {type(result).__name__} that is not. Pass output_fn to convert it to such a list."
            )
        return list(map(_read_dict, result))

    def _read_queries(self, logits: Tensor, boxes: Tensor, frame: torch.Size) -> Proposals:
        """Take as many boxes as there are queries, as the model's own post-processing does."""
        logits = logits.to(statistics_dtype(logits.dtype))
        corners = from_centres(boxes.to(logits)) * logits.new_tensor([frame[1], frame[0]] * 2)
        if logits.shape[1] == self._core.config.num_labels:  # a sigmoid for each class, so a query can give several
            log_odds, index = logits.flatten().topk(len(logits))
            return Proposals(corners[index // logits.shape[1]], index % logits.shape[1], log_odds)
        best, labels = logits[:, :-1].max(1)  # a softmax, whose last class is "no object"
        others = logits.masked_fill(F.one_hot(labels, logits.shape[1]).bool(), -torch.inf).logsumexp(1)
        return _ranked(corners, labels, best - others)


def flatten(images: list[Tensor], proposals: list[Proposals], device: torch.device) -> tuple[Tensor, ...]:
    """Return each image's size and number of boxes, and then the corners, labels and logits of all the boxes."""
    sizes = torch.tensor([image.shape[1:] for image in images], dtype=torch.long, device=device).view(-1, 2)
    counts = sizes.new_tensor([len(boxes.logits) for boxes in proposals])
    empty = Proposals(sizes.new_zeros(0, 4).float(), sizes.new_zeros(0), sizes.new_zeros(0).float())
    by_box = (torch.cat([part.to(device) for part in field]) for field in zip(empty, *proposals, strict=True))
    return sizes, counts, *by_box


def _batch_of(inputs: Inputs) -> Any:
    others = (value for name, value in inputs.kwargs.items() if name != "labels")
    return next(iter(inputs.args), inputs.kwargs.get("pixel_values", next(others, None)))


def _images_of(batch: Any) -> list[Tensor]:
    images = list(batch) if isinstance(batch, Tensor | list | tuple) else [batch]
    for image in images:
        if not isinstance(image, Tensor) or image.ndim != 3:
            got = f"has shape {tuple(image.shape)}" if isinstance(image, Tensor) else f"is a {type(image).__name__}"
            raise DataError(f"A detector takes a batch or a list of images (channels, height, width), but one {got}.")
    return images


def _read_dict(row: Mapping[str, Any]) -> Proposals:
    boxes, scores, labels = (torch.as_tensor(row[key]) for key in ("boxes", "scores", "labels"))
    if scores.ndim != 1 or labels.shape != scores.shape or (len(scores) and boxes.shape != (len(scores), 4)):
        raise ModelError(
            f"A detector must return boxes (n, 4), scores (n,) and labels (n,), but their shapes are "
            f"{tuple(boxes.shape)}, {tuple(scores.shape)} and {tuple(labels.shape)}."
        )
    if ((scores < 0) | (scores > 1)).any():
        raise ModelError("A detector's scores must be from 0 to 1. If they are logits, pass output_fn to convert them.")
    scores = scores.to(statistics_dtype(scores.dtype))
    logits = scores.clamp(min=torch.finfo(scores.dtype).tiny).log() - (1 - scores).clamp(min=_SCORE_EPSILON).log()
    return _ranked(boxes.reshape(-1, 4).to(scores), labels.to(scores.device, torch.long), logits)


def _ranked(corners: Tensor, labels: Tensor, logits: Tensor) -> Proposals:
    order = logits.argsort(descending=True, stable=True)
    return Proposals(corners[order], labels[order], logits[order])
