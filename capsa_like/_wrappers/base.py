"""What every wrapper has: `fit`, the call, `sample`, `predict`, and their promises."""

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from .. import _files
from .._deployment.export import export
from .._deployment.stand_in import stand_in
from .._errors import (
    DataError,
    MissingAttributeError,
    ModelError,
    NotFittedError,
    OptionError,
    WrongTypeError,
)
from .._methods import noise
from .._methods.fit import Fit, decode, encode
from .._methods.nested import NOTHING, Lent, Nested
from .._model import autocast, fingerprint, watch
from .._model.arrays import is_array
from .._model.batches import Batch, BatchReader, Inputs
from .._model.collate import CollateFn
from .._model.data import TRAINING, Data
from .._model.first_look import require_batch, require_built, with_task
from .._model.padding import join_ragged, with_mask
from .._model.shards import Shard
from .._model.task import Task
from .._output import UncertaintyOutput
from .._ranks import ALONE, Ranks
from .._seeds import derive, seeded_globals
from .._torch_private import outside_compile
from . import agreement, stored
from .nest import SEEDS, Level, Nest
from .options import DEFAULTS, Missing, SharedOptions, given_options


class Wrapper(nn.Module):
    """A subclass checks its own options, and says which level it adds."""

    def __init__(self, model: nn.Module, level: Level, shared: SharedOptions, training: dict[str, Any] | None = None):
        super().__init__()
        if not isinstance(model, nn.Module):
            raise WrongTypeError(f"model must be an nn.Module, but it is a {type(model).__name__}.")
        self.model, self._level = model, level
        self._given = given_options(level.options, training or {}, shared)
        listed = level.stage == SEEDS and type(model) is nn.ModuleList
        inner = Nest.of_members(list(map(_nest_of, model))) if listed else _nest_of(model)  # type: ignore[call-overload]
        self._nest: Nest = inner.within(level, self._given)
        self._options = self._nest.options_of(level)
        trains = functools.partial(_trained_inside, model, self._nest)
        self._method = self._nest.method(Lent(trains, functools.partial(_fitted_members, model)))
        self._fit: Fit | None = None
        self._watch: watch.Watch | None = None

    def fit(
        self,
        data: Any,
        targets: Any = None,
        *,
        validation: Any = None,
        batch_size: int = 128,
        collate_fn: CollateFn | None = None,
        progress: bool | None = None,
        group: "torch.distributed.ProcessGroup | None" = None,
    ) -> Self:
        """Learn from the data that the model was trained on. If this fails, the wrapper stays as it was.

        Args:
            data: a `DataLoader` or other iterable of batches, a `Dataset`, or tensors or arrays.
            targets: the targets, if `data` is tensors or arrays.
            validation: held-out data in any of those forms, or `(x, y)`, for the prior and the regression noise.
            batch_size: for data that is not in batches yet.
            collate_fn: makes a batch from a list of a dataset's rows, such as texts of different lengths.
            progress: whether to show a bar. `None` shows one on a terminal or in a notebook.
            group: a `torch.distributed` group. `data` and `validation` are then this rank's shards, which may be
                empty or `None`, and every rank ends with the same wrapper.
        """
        ranks = Ranks(group, self._method.device)
        with self._working(), ranks.together():
            agreement.require_of_ranks(ranks, self._options_of_fit(), self._nest.model)
            training = self._labelled(data, targets, batch_size, collate_fn, progress, ranks=ranks, like_fit=False)
            held_out = training.held_out(validation)
            fit = with_task(
                self._method.models,
                self._method.runner,
                training,
                self._method.infer_task,
                lambda task: self._method.learn(task, training, held_out),
            )
            fit = noise.corrected(self._method, fit, training, held_out)
            fit = replace(fit, n_items=training.reader.n_items, columns=training.reader.frames.known)
            fit = replace(fit, fingerprint=fingerprint.fingerprint(self.model), marks=watch.marks(self.model))
            fit = ranks.first("the result", fit)
        self._adopt(fit, verified=True)
        return self

    def _adopt(self, fit: Fit | None, *, verified: bool = False) -> None:
        self._watch = None if fit is None else watch.Watch(self.model, fit.marks, verified=verified)
        self._fit = fit

    def _comparing(self, fit: Fit) -> Callable[[], bool]:
        """As `fingerprint.comparing`, with the changes that torch records."""
        if self._watch and not self._watch.unchanged():
            raise self._stale()
        return fingerprint.comparing(self.model, fit.fingerprint)

    def forward(self, *args: Any, **kwargs: Any) -> UncertaintyOutput:
        """The prediction and its uncertainty. Takes whatever the model takes."""
        if torch.compiler.is_exporting():
            raise ModelError("A wrapper has to prepare before it is traced. Call wrapped.export(*example) instead.")
        return outside_compile(self._decompose)(Inputs(args, kwargs))

    def _decompose(self, inputs: Inputs) -> UncertaintyOutput:
        with self._calling(inputs) as fit:
            return self._described(self._method.decompose(inputs, fit), inputs, fit)

    def _described(self, out: UncertaintyOutput, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        out = replace(noise.scaled(out, fit), method=self._nest.name)
        if len(inputs.args) + len(inputs.kwargs) == 1:
            return out
        return with_mask(out, self._method.models[0], inputs, fit.task.layout(out.prediction.shape))

    def sample(self, *args: Any, **kwargs: Any) -> Tensor:
        """The draws as logits or regression means, shaped (*levels, *the model's output): one level for each component.

        Each draw is one function over all rows, and the same function in every call.
        """
        inputs = Inputs(args, kwargs)
        with self._calling(inputs) as fit:
            return self._method.sample(inputs, fit)

    def predict(self, data: Any, *, batch_size: int = 128, collate_fn: CollateFn | None = None) -> UncertaintyOutput:
        """One result on the CPU for a whole loader, dataset or tensor, in the dataset's order. Targets are ignored.

        Batches of different lengths are padded to the longest, and the result's `mask` says what is real.
        """
        with torch.no_grad(), nullcontext() if is_array(data) else self._fenced():
            batches = self._unlabelled(data, "data", batch_size, collate_fn)
            outputs = [self._call_on(batch).to("cpu") for batch in batches]
        return join_ragged(outputs)

    def save(self, path: _files.FilePath) -> None:
        """Write one safetensors file for `capsa_like.load`, whole or not at all. It leaves out the model's weights."""
        _files.save(path, *stored.describe(self))

    def as_model(self) -> nn.Module:
        """A module of the model's class that returns what the model does, with the wrapper's logits in place.

        Class logits keep the model's own logsumexp, which an energy score reads.
        A model that returns probabilities gets `prediction`, and a heteroscedastic one `(prediction, total)`.
        All else in its output, such as a loss or hidden states, is the bare model's.
        """
        return stand_in(self, self._method.models[0], self._method.runner, self._task_for)

    def export(self, *example: Any, **named: Any) -> "torch.export.ExportedProgram":
        """The call as a `torch.export` program for inputs like these, with any number of rows."""
        inputs = Inputs(example, named).map(Tensor.detach)
        if not inputs.rows:
            raise ModelError("export needs an example input with at least one row: wrapped.export(x).")
        with torch.inference_mode(False), self._calling(inputs) as fit:
            return export(
                self._nest.model,
                lambda model: replace(self._nest, model=model).method(NOTHING),
                lambda method, own: self._described(method.decompose(own, fit), own, fit),
                fit,
                inputs,
            )

    @property
    def noise_std_(self) -> Tensor | None:
        """The fitted noise of each output under `task="regression"`, and `None` in the other tasks."""
        variance = self._required_fit().noise
        return None if variance is None else variance.sqrt()

    @contextmanager
    def _working(self) -> Iterator[None]:
        """For passes over labelled data, whatever modes the caller is in."""
        require_built(self.model)
        with torch.inference_mode(False), torch.no_grad(), self._fenced(), autocast.held_back(self._method.device):
            yield

    def _labelled(
        self,
        data: Any,
        targets: Any,
        batch_size: int,
        collate_fn: CollateFn | None,
        progress: bool | None,
        name: str = TRAINING,
        ranks: Ranks = ALONE,
        like_fit: bool = True,
    ) -> Data:
        columns = (known.columns or []) if like_fit and (known := self._any_fit()) else None
        model, batch_fn = self._method.models[0], self._options["batch_fn"]
        reader = BatchReader(model, batch_fn, labelled=True, columns=columns, collate_fn=collate_fn)
        options: Any = {"name": name, "batch_size": batch_size, "progress": progress}
        return (
            Data(data, targets, reader, **options)
            if ranks.size == 1
            else Shard(data, targets, reader, ranks, **options)
        )

    def _any_fit(self) -> Fit | None:
        """The outermost in the nest, for what it says of the data's form."""
        return next((module._fit for module in self.modules() if isinstance(module, Wrapper) and module._fit), None)

    def _unlabelled(self, data: Any, name: str, batch_size: int, collate_fn: CollateFn | None) -> Data:
        model, fit = self._method.models[0], self._any_fit()
        known: Any = {"n_items": fit.n_items, "columns": fit.columns or []} if fit else {}
        reader = BatchReader(model, self._options["batch_fn"], labelled=False, collate_fn=collate_fn, **known)
        batches = Data(data, None, reader, name=name, batch_size=batch_size, progress=False)
        batches.split_for(model, self._method.runner)
        require_batch(model, self._method.runner, batches.preview()[0])
        return batches

    def _call_on(self, batch: Batch) -> UncertaintyOutput:
        out = self.forward(*batch.inputs.args, **batch.inputs.kwargs)
        if batch.examples is not None and batch.inputs.rows == len(batch.examples) and len(out) % len(batch.examples):
            raise DataError(
                f"The model returned {len(out)} rows for the {len(batch.examples)} of {batch.name}, so its rows are "
                "not on axis 0. Call the wrapper directly, or pass a list of batches."
            )
        return out

    def _task_for(self, inputs: Inputs) -> Task:
        return (self._fit or self._method.without_fit(inputs) or self._required_fit()).task

    def _required_fit(self) -> Fit:
        if self._fit is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call .fit(training_data) first.")
        return self._fit

    @contextmanager
    def _calling(self, inputs: Inputs) -> Iterator[Fit]:
        """The fit that a call is to use, on the model's device."""
        fit, device = self._fit, self._method.device
        if not (fit and self._method.passes_once(fit)):
            inputs.require_no_cache()
        with torch.set_grad_enabled(inputs.wants_gradient), autocast.held_back(device):
            if fit is None:
                require_built(self.model)
                yield self._method.without_fit(inputs) or self._required_fit()
                return
            unchanged = self._comparing(fit)
            if (moved := fit.to(device)) is not fit:
                self._fit = moved
            try:
                yield moved
            finally:
                if not unchanged():
                    raise self._stale()

    def _stale(self) -> NotFittedError:
        return NotFittedError(
            f"The model's weights, layers or adapters have changed since the {type(self).__name__} was fitted. "
            "Call .fit again."
        )

    def _current_fit(self) -> Fit | None:
        """For use outside a call: checked against the weights, and on the model's device."""
        if (fit := self._fit) is not None:
            if not self._comparing(fit)():
                raise self._stale()
            fit = self._fit = fit.to(self._method.device)
        return fit

    def _for_each_member(self, fit: Fit, function: Callable[[Any, Fit], Tensor]) -> Tensor:
        """`function` of the post-hoc method and its fit, with a leading axis for each level of members."""
        method = self._method
        return method.stacked(fit, function) if isinstance(method, Nested) else function(method, fit)

    def _fenced(self) -> AbstractContextManager[None]:
        return seeded_globals(derive(self._options["seed"], "data"), self._method.device)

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
        return agreement.options_of_fit(self._public_class.__name__, self._level, self._nest)

    @staticmethod
    def _is_wrapper(module: nn.Module) -> bool:
        return isinstance(module, Wrapper)

    @property
    def _public_class(self) -> Any:
        """This class, or the one that a user's subclass derives from."""
        return next(kind for kind in type(self).__mro__ if Wrapper in kind.__bases__)

    def get_extra_state(self) -> Tensor:
        fit = self._fit
        return torch.zeros(0, dtype=torch.uint8, device="cpu") if fit is None else encode(fit, self._options_of_fit())

    def set_extra_state(self, state: Tensor) -> None:
        fit, saved = decode(state) if state.numel() else (None, {})
        if saved:
            agreement.require_of_saved(saved, self._options_of_fit())
        self._adopt(fit)

    def __getstate__(self) -> dict[str, Any]:
        """Only the constructor's arguments and the stored fit, so that a pickle names nothing private."""
        options = (self._level.options | self._given).items()
        missing = [name for name, value in options if isinstance(value, Missing)]
        given = {name: value for name, value in options if name not in missing}
        return {"model": self.model, "given": given, "missing": missing, "fit": self.get_extra_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of formats 1 and 2 hold every option, set or not.
        defaults = DEFAULTS | {"epochs": 10, "lr": 1e-3}
        older = {name: value for name, value in state.get("options", {}).items() if value != defaults.get(name)}
        missing = {name: Missing(name) for name in state.get("missing", ())}
        self._public_class.__init__(self, state["model"], **state.get("given", older), **missing)
        self.set_extra_state(state["fit"])


def _nest_of(model: nn.Module) -> Nest:
    if isinstance(model, Wrapper):
        return model._nest
    if any(isinstance(module, Wrapper) for module in model.modules()):
        raise OptionError(
            f"The {type(model).__name__} holds a wrapper, and wrappers can be nested only directly. Pass that wrapper, "
            "or the model itself, which it holds as .model."
        )
    return Nest(model)


def _trained_inside(model: nn.Module, nest: Nest) -> Fit | None:
    while isinstance(model, Wrapper) and nest.trained_levels and model._nest.trained_levels == nest.trained_levels:
        if model._fit is not None:
            return model._current_fit()
        model = model.model
    return None


def _fitted_members(model: nn.Module) -> list[Fit] | None:
    fits = [member._current_fit() if isinstance(member, Wrapper) else None for member in model.children()]
    return list(filter(None, fits)) if type(model) is nn.ModuleList and all(fits) else None
