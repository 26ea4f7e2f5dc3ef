"""What every wrapper has: `fit`, the call, `sample`, `predict`, and their promises."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from .._errors import (
    DataError,
    MissingAttributeError,
    NotFittedError,
    OptionError,
    WrongTypeError,
    check_integer,
)
from .._model import autocast, fingerprint
from .._model.batches import Batch, BatchReader, Inputs, is_array
from .._model.data import TRAINING, Data
from .._model.first_look import Seen, require_batch, with_task
from .._model.infer import infer_task
from .._model.outputs import Runner
from .._model.task import Task
from .._model.twin import placement
from .._output import UncertaintyOutput, concatenate
from .._seeds import derive, seeded_globals
from .fit import Fit, decode, encode
from .options import SharedOptions, checked_options


class Wrapper(nn.Module):
    """A subclass supplies `_learn`, `_decompose` and `_sample`."""

    _free_options: ClassVar[tuple[str, ...]] = ()
    """Its options that play no part in `fit`."""

    def __init__(self, model: nn.Module, own: dict[str, Any], shared: SharedOptions):
        super().__init__()
        if not isinstance(model, nn.Module):
            raise WrongTypeError(f"model must be an nn.Module, but it is a {type(model).__name__}.")
        if any(isinstance(module, Wrapper) for module in model.modules()):
            raise OptionError("Wrappers cannot be nested. Pass the model itself, which a wrapper holds as .model.")
        self.model = model
        self._options = checked_options(own, shared)
        self._runner = Runner(self._options["output_fn"], self._options["from_logits"])
        self._fit: Fit | None = None

    def fit(
        self,
        data: Any,
        targets: Any = None,
        *,
        validation: Any = None,
        batch_size: int = 128,
        progress: bool | None = None,
    ) -> Self:
        """Learn from the data that the model was trained on. If this fails, the wrapper stays as it was.

        Args:
            data: a `DataLoader` or other iterable of batches, a `Dataset`, or tensors or arrays.
            targets: the targets, if `data` is tensors or arrays.
            validation: held-out data in any of those forms, or `(x, y)`, for the prior and the regression noise.
            batch_size: for data that is not in batches yet.
            progress: whether to show a bar. `None` shows one on a terminal or in a notebook.
        """
        reader = BatchReader(self._first_model, self._options["batch_fn"], labelled=True)
        reading: Any = {
            "batch_size": check_integer("batch_size", batch_size, minimum=1),
            "progress": progress,
        }
        with torch.inference_mode(False), torch.no_grad(), self._fenced(), autocast.held_back(self._device):
            training = Data(data, targets, reader, name=TRAINING, **reading)
            held_out = None if validation is None else Data(validation, None, reader, name="validation data", **reading)
            fit = with_task(
                self._models(),
                self._runner,
                training,
                self._infer_task,
                lambda task: self._learn(task, training, held_out),
            )
            self._fit = replace(fit, n_items=reader.n_items, fingerprint=fingerprint.fingerprint(self.model))
        return self

    def forward(self, *args: Any, **kwargs: Any) -> UncertaintyOutput:
        """The prediction and its uncertainty. Takes whatever the model takes."""
        inputs = Inputs(args, kwargs)
        with self._calling(inputs) as fit:
            return self._decompose(inputs, fit)

    def sample(self, *args: Any, **kwargs: Any) -> Tensor:
        """The draws as logits or regression means, shaped (draws, *the model's output).

        Each draw is one function over all rows, and the same function in every call.
        """
        inputs = Inputs(args, kwargs)
        with self._calling(inputs) as fit:
            return self._sample(inputs, fit)

    def predict(self, data: Any, *, batch_size: int = 128) -> UncertaintyOutput:
        """One result on the CPU for a whole loader, dataset or tensor, in the dataset's order. Targets are ignored."""
        n_items = self._fit.n_items if self._fit else None
        reader = BatchReader(self._first_model, self._options["batch_fn"], labelled=False, n_items=n_items)
        batch_size = check_integer("batch_size", batch_size, minimum=1)
        with torch.no_grad(), nullcontext() if is_array(data) else self._fenced():
            batches = Data(data, None, reader, name="data", batch_size=batch_size, progress=False)
            batches.split_for(self._first_model, self._runner)
            require_batch(self._first_model, self._runner, batches.preview()[0])
            outputs = [self._predict_batch(batch) for batch in batches]
        if len(shapes := {tuple(out.prediction.shape[1:]) for out in outputs}) > 1:
            raise DataError(
                f"The rows of the output have shapes {sorted(shapes)[:3]} in different batches, so they cannot be "
                "joined. Pad every batch to one length, or call the wrapper on each batch."
            )
        return concatenate(outputs)

    @property
    def noise_std_(self) -> Tensor | None:
        """The fitted noise of each output under `task="regression"`, and `None` in the other tasks."""
        noise = self._required_fit().noise
        return None if noise is None else noise.sqrt()

    def _predict_batch(self, batch: Batch) -> UncertaintyOutput:
        out = self.forward(*batch.inputs.args, **batch.inputs.kwargs).to("cpu")
        if batch.examples is not None and batch.inputs.rows == len(batch.examples) and len(out) % len(batch.examples):
            raise DataError(
                f"The model returned {len(out)} rows for the {len(batch.examples)} of {batch.name}, so its rows are "
                "not on axis 0. Call the wrapper directly, or pass a list of batches."
            )
        return out

    def _learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        raise NotImplementedError

    def _decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        raise NotImplementedError

    def _sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        raise NotImplementedError

    def _without_fit(self, inputs: Inputs) -> Fit:
        """What to use before any `fit`."""
        return self._required_fit()

    def _required_fit(self) -> Fit:
        if self._fit is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call .fit(training_data) first.")
        return self._fit

    def _infer_task(self, seen: Seen) -> Task:
        options = self._options
        name = options["task"] or (None if options["noise_std"] is None else "regression")
        return infer_task(
            self._first_model,
            seen,
            name=name,
            class_dim=options["class_dim"],
            from_logits=options["from_logits"],
        )

    def _given_noise(self, task: Task) -> Tensor | None:
        if self._options["noise_std"] is None:
            return None
        std = torch.tensor(self._options["noise_std"], dtype=torch.float64, device=self._device)
        if std.numel() not in (1, task.n_outputs):
            raise OptionError(
                f"noise_std has {std.numel()} values, but the model has {task.n_outputs} outputs. "
                "Pass one value, or one for each output."
            )
        return std.square().expand(task.n_outputs)

    def _models(self) -> list[nn.Module]:
        """The user's models."""
        return [self.model]

    @property
    def _first_model(self) -> nn.Module:
        return self._models()[0]

    @property
    def _device(self) -> torch.device:
        return placement(self._first_model)[0]

    @contextmanager
    def _calling(self, inputs: Inputs) -> Iterator[Fit]:
        """The fit that a call is to use, on the model's device."""
        fit, device = self._fit, self._device
        with torch.set_grad_enabled(inputs.wants_gradient), autocast.held_back(device):
            if fit is None:
                yield self._without_fit(inputs)
                return
            unchanged = fingerprint.comparing(self.model, fit.fingerprint)
            if (moved := fit.to(device)) is not fit:
                self._fit = moved
            try:
                yield moved
            finally:
                if not unchanged():
                    raise NotFittedError(
                        "The model's weights have changed since the wrapper was fitted. Call .fit again."
                    )

    def _fenced(self) -> AbstractContextManager[None]:
        return seeded_globals(derive(self._options["seed"], "data"), self._device)

    def train(self, mode: bool = True) -> Self:
        """Sets the wrapper's own flag, and leaves the model's alone."""
        self.training = mode
        return self

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options.items() if value is not None)

    def __getattr__(self, name: str) -> Any:
        options = vars(self).get("_options", {})
        return options[name] if name in options else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self).get("_options", {}):
            raise MissingAttributeError(f"Options are fixed. Make a new {type(self).__name__} with {name}={value!r}.")
        super().__setattr__(name, value)

    def _options_of_fit(self) -> dict[str, Any]:
        free = ("output_fn", "batch_fn", *self._free_options)
        return {"wrapper": self._public_class.__name__} | {
            name: value for name, value in self._options.items() if name not in free
        }

    @property
    def _public_class(self) -> Any:
        """This class, or the one that a user's subclass derives from."""
        return next(kind for kind in type(self).__mro__ if kind.__module__ == "capsa_like")

    def get_extra_state(self) -> Tensor:
        fit = self._fit
        return torch.zeros(0, dtype=torch.uint8, device="cpu") if fit is None else encode(fit, self._options_of_fit())

    def set_extra_state(self, state: Tensor) -> None:
        fit, saved = decode(state) if state.numel() else (None, {})
        own = self._options_of_fit()
        for name, value in saved.items():
            if own.get(name) != value:
                raise OptionError(
                    f"The saved fit was made with {name}={value!r}, but this wrapper has {name}={own.get(name)!r}. "
                    "Build the wrapper as it was when it was saved."
                )
        self._fit = fit

    def __getstate__(self) -> dict[str, Any]:
        """Only the constructor's arguments and the stored fit, so that a pickle names nothing private."""
        return {"model": self.model, "options": self._options, "fit": self.get_extra_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._public_class.__init__(self, state["model"], **state["options"])
        self.set_extra_state(state["fit"])
