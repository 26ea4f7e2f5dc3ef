"""`DetectionWrapper`: calibrated boxes, and the novelty of each image, for one pass of a detector."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.serialization import deserialize, pack, serialize, unpack
from .._data.batches import BatchFn, CollateFn
from .._data.data import progress_bar
from .._errors import DataError, ModelError, NotFittedError, OptionError, WrongTypeError, check_fraction
from .._kernel.output import with_fields
from .._likelihoods.criteria import LossSpec
from .._model.fingerprint import ModelRecord, checksums_of, model_identity, state_by_name, weights_among
from .._model.inputs import Inputs
from .._model.parameters import input_placement
from .._model.run import OutputFn, nearly_equal, rounding_tolerance, suspend_autocast
from .._model.trials import try_or_none
from .._model.watch import Watch
from .._runtime import files, registry
from .._runtime.randomness import seeded_globals
from .._runtime.state import stored
from .._runtime.torch_private import MoveAwareModule, outside_compile
from .._tools.results import cat
from .._wrappers.staged import NoveltyWrapper
from .._wrappers.stored import require_same_model
from .calibration import BoxCalibration
from .data import place, read_batches
from .detector import Detector, Proposals
from .matching import Boxes
from .novelty import novelty_table, novelty_wrapper
from .result import Detections
from .targets import match_targets

_MIN_IMAGES = 20


@stored("detection fit")
@dataclass(frozen=True)
class DetectionFit:
    calibration: BoxCalibration
    novelty: Tensor
    """The state of the `NoveltyWrapper`, as its `state_dict` holds it."""
    iou: float
    heeds_mask: bool
    n_channels: int
    model_record: ModelRecord
    summary: str
    id: str = ""


@registry.pickled
class DetectionWrapper(MoveAwareModule):
    """Calibrates an object detector's boxes on held-out images. `wrap(detector, task="detection")` returns one.

    Args:
        model: a Hugging Face `...ForObjectDetection`, or a module that takes a batch or a list of images and returns a
            dict of `boxes`, `scores` and `labels` for each, as torchvision's do. It is never changed.
        iou: the overlap from which a box matches an object of its class.
        output_fn: a function from any other output to such a list of dicts, with corners in pixels.
        batch_fn: a function from a batch of your data to `(args, kwargs, targets)`.

    Example:
        ```python
        class Bright(nn.Module):  # a stand-in for your detector
            def forward(self, images):
                box, label = torch.tensor([[1.0, 1, 7, 7]]), torch.tensor([0])
                return [{"boxes": box, "scores": image.mean()[None], "labels": label} for image in images]

        images = torch.rand(60, 1, 8, 8)
        targets = [{"boxes": torch.tensor([[1.0, 1, 7, 7]]) + torch.randn(4), "labels": [0]} for _ in images]
        print(capsa_like.DetectionWrapper(Bright(), iou=0.6).fit(validation=(images, targets)).summary())
        ```

    References:
        Platt (1999), Probabilistic Outputs for Support Vector Machines and Comparisons to Regularized Likelihood
        Methods.
    """

    def __init__(
        self, model: nn.Module, *, iou: float = 0.5, output_fn: OutputFn | None = None, batch_fn: BatchFn | None = None
    ):
        super().__init__()
        if not isinstance(model, nn.Module):
            raise WrongTypeError(f"model must be an nn.Module, but it is a {type(model).__name__}.")
        for name, function in (("output_fn", output_fn), ("batch_fn", batch_fn)):
            if function is not None and not callable(function):
                raise WrongTypeError(f"{name} must be a function, but it is {function!r}.")
        self.model, self._iou, self._batch_fn = model, check_fraction("iou", iou), batch_fn
        self._detector = Detector(model, output_fn)
        self._state: tuple[DetectionFit, NoveltyWrapper, Watch] | None = None

    def fit(
        self,
        *data: Any,
        validation: Any = None,
        batch_size: int = 8,
        collate_fn: CollateFn | None = None,
        progress: bool | None = None,
    ) -> Self:
        """Learn from at least 20 held-out images, in one pass. If this fails, the wrapper stays as it was.

        Args:
            data: leave it out. A detector is too sure of its training images, so they are of no use here.
            validation: a `DataLoader` or other iterable of batches, a `Dataset`, or `(images, targets)`. Targets are a
                dict for each image, in the detector's training format.
            batch_size: the images in a batch, for data that is not in batches yet.
            collate_fn: makes a batch from a list of a dataset's rows.
            progress: whether to show a bar. `None` shows one on a terminal or in a notebook.

        Returns:
            The wrapper itself.
        """
        if data or validation is None:
            raise DataError("A detector is calibrated on held-out images alone. Call fit(validation=loader).")
        device = input_placement(self.model)[0]
        with torch.inference_mode(False), torch.no_grad(), seeded_globals(0, device), suspend_autocast(device):
            batches = read_batches(validation, self.model, self._batch_fn, batch_size, collate_fn)
            fit, probe = self._fit_to(progress_bar(batches, progress, desc="validation data", unit="batch"))
        self._adopt(replace(fit, id=files.checksum(*serialize(fit))[:16]), verified=True, probe=probe)  # type: ignore[arg-type]
        return self

    def _fit_to(self, batches: Iterable[tuple[Inputs, Any]]) -> tuple[DetectionFit, "_Probe"]:
        detector, probe, heeds_mask, n_channels = self._detector, None, False, 0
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
                probe = _Probe(detector, inputs.map(lambda tensor: tensor.to("cpu", copy=True)), _scores(proposals))
                n_channels = len(images[0])
            if len(batch_targets) != len(images):
                raise DataError(
                    f"A batch of the validation data has {len(batch_targets)} targets for {len(images)} images."
                )
            parts.append(_flatten(images, proposals, torch.device("cpu")))
            table += novelty_table(images, proposals, n_channels)
            targets += batch_targets
        if probe is None or len(targets) < _MIN_IMAGES:
            raise DataError(f"A detector needs at least {_MIN_IMAGES} validation images, but there are {len(targets)}.")

        sizes, counts, corners, labels, logits = map(torch.cat, zip(*parts, strict=True))
        boxes, logits = Boxes(torch.repeat_interleave(counts), corners.double(), labels), logits.double()
        relative = detector.is_hugging_face
        objects, matches = match_targets(boxes, logits.sigmoid(), sizes, targets, relative=relative, iou=self._iou)
        is_matched = matches >= 0
        calibration = BoxCalibration.fit(logits, boxes.corners, is_matched, objects.corners[matches[is_matched]])
        before, after = (
            (z.sigmoid() - is_matched.double()).square().mean() for z in (logits, calibration.logits(logits))
        )
        counts, hits = objects.counts(len(sizes)), boxes.image[is_matched].bincount(minlength=len(sizes))
        summary = (
            f"Task: detection. Of {len(logits):,} boxes in {len(targets):,} held-out images, {is_matched.sum():,} "
            f"match an object at an IoU of {self._iou:g}. On average, {1 - (hits / counts).nanmean():.1%} of an "
            "image's objects are never proposed.\n"
            f"Calibration: the log odds of a score are multiplied by {calibration.gain:.3g} and shifted by "
            f"{calibration.shift:+.3g}, which takes those boxes' Brier score from {before:.3g} to {after:.3g}.\n"
            "Novelty: an image is judged by its colours, contrast and sharpness, and by the number, scores and sizes "
            "of its boxes. 1 in-distribution image in 20 is above 3."
        )
        novelty = novelty_wrapper().fit(validation=torch.stack(table), progress=False)
        weights = weights_among(state_by_name(self.model))
        record = ModelRecord(list(weights), list(map(checksums_of, weights.values())))
        state = novelty.get_extra_state()
        return DetectionFit(calibration, state, self._iou, heeds_mask, n_channels, record, summary), probe

    def forward(self, *args: Any, **kwargs: Any) -> Detections:
        """The calibrated boxes of one batch. Call it as `wrapped(...)`.

        Args:
            args: the model's positional arguments, of which the first is a batch or a list of images.
            kwargs: its keyword arguments, such as `pixel_values` and `pixel_mask`.
        """
        return outside_compile(self._detect)(Inputs(args, kwargs))

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> Detections: ...

    def _detect(self, inputs: Inputs) -> Detections:
        device = inputs.tensors[0].device if inputs.tensors else torch.device("cpu")
        with torch.no_grad(), suspend_autocast(device):
            fit, novelty = self._current_fit()
            images, proposals = self._detector(inputs, fit.heeds_mask)
            sizes, counts, corners, labels, raw = _flatten(images, proposals, device)
            by_row = novelty(novelty_table(images, proposals, fit.n_channels))
            logits = fit.calibration.logits(raw)
            return Detections(
                image=torch.repeat_interleave(counts),
                boxes=corners,
                labels=labels,
                scores=raw.sigmoid(),
                logits=logits,
                box_std=fit.calibration.box_std(logits, corners),
                sizes=sizes,
                iou=fit.iou,
                _relative_targets=self._detector.is_hugging_face,
                _by_row=with_fields(by_row, method="DetectionWrapper", fit_id=fit.id).to(device),
            )

    def predict(self, data: Any, *, batch_size: int = 8, collate_fn: CollateFn | None = None) -> Detections:
        """One result, on the CPU, for a whole data set. Images come in the dataset's order, even if a loader shuffles.

        Args:
            data: the images, in any form that `fit` takes. Targets are ignored.
            batch_size: the images in a batch, for data that is not in batches yet.
            collate_fn: makes a batch from a list of a dataset's rows.
        """
        batches = read_batches(data, self.model, self._batch_fn, batch_size, collate_fn)
        parts = [self(*inputs.args, **inputs.kwargs).cpu() for inputs, _ in batches]
        if not parts:
            raise DataError("The data is empty: it has no images. A generator is empty once it has been used.")
        return cat(parts)

    def summary(self) -> str:
        """Describe what `fit` found and chose."""
        return self._current_fit()[0].summary

    def save(self, path: files.FilePath) -> None:
        """Write the fit to one safetensors file, without the model's weights, for [`load`][capsa_like.load].

        Args:
            path: the file to write. An interrupted save leaves an earlier file as it was.
        """
        header, tensors = serialize(self._current_fit()[0])  # type: ignore[arg-type]
        contents = {"model": model_identity(self.model), "has_output_fn": self._detector.output_fn is not None}
        files.save(path, {"detector": header, **contents}, tensors)

    def train(self, mode: bool = True) -> Self:
        """Set the wrapper's own flag. The model's is left alone, and it always runs as in eval mode.

        Args:
            mode: the new value of `training`.
        """
        self.training = mode
        return self

    def _current_fit(self) -> tuple[DetectionFit, NoveltyWrapper]:
        if self._state is None:
            raise NotFittedError("This DetectionWrapper is not fitted. Call .fit(validation=loader) first.")
        fit, novelty, watch = self._state
        if not watch.is_unchanged(wait=True):
            raise NotFittedError("The detector has changed since it was fitted. Undo that, or call .fit again.")
        return fit, novelty

    def _adopt(self, fit: DetectionFit, *, verified: bool, probe: "_Probe | None" = None) -> None:
        if fit.iou != self._iou:
            raise OptionError(f"The saved fit is for iou={fit.iou}, but this wrapper has iou={self._iou}.")
        novelty = novelty_wrapper()
        novelty.set_extra_state(fit.novelty)
        self._state = fit, novelty, Watch(self.model, fit.model_record, probe, verified=verified)

    def _before_moving(self) -> None:
        self._detector.copies.clear()
        if self._state is not None:
            self._state[2].clear_caches()

    def get_extra_state(self) -> Tensor:
        if self._state is None:
            return torch.zeros(0, dtype=torch.uint8, device="cpu")
        return pack(*serialize(self._state[0]))  # type: ignore[arg-type]

    def set_extra_state(self, state: Tensor) -> None:
        if state.numel():
            self._adopt(_read_fit(*unpack(state)), verified=False)
        else:
            self._state = None

    def __getstate__(self) -> dict[str, Any]:
        options = {"iou": self._iou, "output_fn": self._detector.output_fn, "batch_fn": self._batch_fn}
        return {"model": self.model, "options": options, "fit": self.get_extra_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        DetectionWrapper.__init__(self, state["model"], **state["options"])
        self.set_extra_state(state["fit"])


registry.register("task", "detection", DetectionWrapper)


@registry.reader("detector")
def _load(contents: dict[str, Any], tensors: dict[str, Tensor], model: Any, functions: Any) -> DetectionWrapper:
    require_same_model(contents["model"], model)
    if contents["has_output_fn"] != (functions.get("output_fn") is not None):
        how = "with" if contents["has_output_fn"] else "without"
        raise OptionError(f"The wrapper was saved {how} an output_fn, so it must be loaded {how} one.")
    fit = _read_fit(contents["detector"], tensors)
    wrapped = DetectionWrapper(model, iou=fit.iou, **functions)
    wrapped._adopt(fit, verified=True)
    return wrapped


def _read_fit(header: dict[str, Any], tensors: dict[str, Tensor]) -> DetectionFit:
    fit: Any = deserialize(header, tensors, LossSpec())
    if not isinstance(fit, DetectionFit):
        raise ModelError("The saved fit is not that of a detector.")
    return fit


@dataclass(frozen=True)
class _Probe:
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


def _flatten(images: list[Tensor], proposals: list[Proposals], device: torch.device) -> tuple[Tensor, ...]:
    """Return each image's size and number of boxes, and then the corners, labels and logits of all the boxes."""
    sizes = torch.tensor([image.shape[1:] for image in images], dtype=torch.long, device=device).view(-1, 2)
    counts = sizes.new_tensor([len(boxes.logits) for boxes in proposals])
    none = Proposals(sizes.new_zeros(0, 4).float(), sizes.new_zeros(0), sizes.new_zeros(0).float())
    return (
        sizes,
        counts,
        *(torch.cat([part.to(device) for part in field]) for field in zip(none, *proposals, strict=True)),
    )
