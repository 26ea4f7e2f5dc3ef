"""`DetectionWrapper`: calibrated boxes, and the novelty of each image, for one pass of a detector."""

from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from .._core.serialization import deserialize, pack, serialize, unpack
from .._data.batches import BatchFn, CollateFn
from .._data.data import progress_bar
from .._errors import DataError, ModelError, NotFittedError, OptionError, WrongTypeError, check_fraction
from .._kernel.output import with_fields
from .._likelihoods.criteria import LossSpec
from .._model.fingerprint import model_identity
from .._model.inputs import Inputs
from .._model.parameters import input_placement
from .._model.run import OutputFn, suspend_autocast
from .._model.watch import Watch
from .._runtime import files, registry
from .._runtime.randomness import seeded_globals
from .._runtime.torch_private import MoveAwareModule, outside_compile
from .._tools.results import cat
from .._wrappers.staged import NoveltyWrapper
from .._wrappers.stored import require_same_model
from .data import place, read_batches
from .detector import Detector, flatten
from .fit import DetectionFit, ScoreProbe, fit_detector, novelty_table, novelty_wrapper
from .result import Detections
from .settings import Settings, changed_setting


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
        self._settings: Settings = {}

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
        device, dtype = input_placement(self.model)
        with torch.inference_mode(False), torch.no_grad(), seeded_globals(0, device), suspend_autocast(device):
            batches = read_batches(validation, self.model, self._batch_fn, batch_size, collate_fn)
            with_bar = progress_bar(batches, progress, desc="validation data", unit="batch")
            fit, probe = fit_detector(self._detector, with_bar, self._iou)
            settings = self._detector.settings(probe.inputs.map(partial(place, device, dtype)))
        fit = replace(fit, id=files.checksum(*serialize(fit))[:16])  # type: ignore[arg-type]
        self._adopt(fit, settings, verified=True, probe=probe)
        return self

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
            sizes, counts, corners, labels, raw = flatten(images, proposals, device)
            table = novelty_table(images, proposals, fit.n_channels)
            by_row = novelty(table)
            extras = by_row.extras | {"novelty": by_row.novelty.where(table.isfinite().all(1), torch.inf)}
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
                _by_row=with_fields(by_row, extras=extras, method="DetectionWrapper", fit_id=fit.id).to(device),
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
        """Describe how well the boxes match the objects, and what `fit` learnt."""
        return self._current_fit()[0].summary

    def save(self, path: files.FilePath) -> None:
        """Write the fit to one safetensors file, without the model's weights, for [`load`][capsa_like.load].

        Args:
            path: the file to write. An interrupted save leaves an earlier file as it was.
        """
        header, tensors = self._serialize(self._current_fit()[0])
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
        if cause := changed_setting(self._settings, self.model):
            raise NotFittedError(
                f"The detector has changed since it was fitted: {cause}. Undo that, or call .fit again."
            )
        if not watch.is_unchanged(wait=True):
            raise NotFittedError("The detector has changed since it was fitted. Undo that, or call .fit again.")
        return fit, novelty

    def _serialize(self, fit: DetectionFit) -> tuple[dict[str, Any], dict[str, Tensor]]:
        header, tensors = serialize(fit)  # type: ignore[arg-type]
        return header | {"settings": self._settings}, tensors

    def _adopt(self, fit: DetectionFit, settings: Settings, *, verified: bool, probe: ScoreProbe | None = None) -> None:
        if fit.iou != self._iou:
            raise OptionError(f"The saved fit is for iou={fit.iou}, but this wrapper has iou={self._iou}.")
        novelty = novelty_wrapper()
        novelty.set_extra_state(fit.novelty)
        self._state = fit, novelty, Watch(self.model, fit.model_record, probe, verified=verified)
        self._settings = settings

    def _before_moving(self) -> None:
        self._detector.copies.clear()
        if self._state is not None:
            self._state[2].clear_caches()

    def get_extra_state(self) -> Tensor:
        if self._state is None:
            return torch.zeros(0, dtype=torch.uint8, device="cpu")
        return pack(*self._serialize(self._state[0]))

    def set_extra_state(self, state: Tensor) -> None:
        if state.numel():
            self._adopt(*_read_fit(*unpack(state)), verified=False)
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
    fit, settings = _read_fit(contents["detector"], tensors)
    if cause := changed_setting(settings, model):
        raise ModelError(f"The wrapper was saved with another detector: {cause}. Restore that value, or fit again.")
    wrapped = DetectionWrapper(model, iou=fit.iou, **functions)
    wrapped._adopt(fit, settings, verified=True)
    return wrapped


def _read_fit(header: dict[str, Any], tensors: dict[str, Tensor]) -> tuple[DetectionFit, Settings]:
    fit: Any = deserialize(header, tensors, LossSpec())
    if not isinstance(fit, DetectionFit):
        raise ModelError("The saved fit is not that of a detector.")
    return fit, header.get("settings", {})  # 0.14.0 saved none
