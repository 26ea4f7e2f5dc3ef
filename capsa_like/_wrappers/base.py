"""What every wrapper has: `fit`, the call, `sample`, `predict`, and their promises."""

import copy
import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, TypeVar

import torch
from torch import Tensor, nn

from .._core.fit import Fit
from .._core.serialization import pack, serialize, unpack, with_id
from .._data.batches import Batch, CollateFn
from .._deployment.export import fits_in_graph
from .._deployment.migrations import read_fit
from .._deployment.stand_in import stand_in
from .._errors import (
    CapsaError,
    MissingAttributeError,
    ModelError,
    OptionError,
    WrongTypeError,
    check_integer,
)
from .._kernel.output import Measure, UncertaintyOutput, with_index
from .._model.inputs import Inputs, join_ragged
from .._model.run import DETECTOR_ADVICE
from .._model.task import is_hugging_face_detector
from .._runtime import files, registry
from .._runtime.torch_private import MoveAwareModule, is_exporting, outside_compile
from .._sampling.ensemble import InnerFits
from .._stages import class_shift
from .._stages.cross_validation import CalibrationState
from . import stored
from .estimator import Estimator, checked_rows
from .heads import MultiHead, by_head
from .nest import DEFAULTS, SEEDS, Level, MissingFunction, Nest, SharedOptions, given_options, require_saved_options

T = TypeVar("T")

_OWNERS = {
    "covariance": "LaplaceWrapper",
    "log_evidence_": "LaplaceWrapper",
    "prior_precision_": "LaplaceWrapper and BootstrapWrapper",
    "example_weights_": "BootstrapWrapper",
}
"""The wrappers that have each of these attributes, for the error that the others raise."""


class Wrapper(MoveAwareModule):
    """The base of every wrapper: the options and methods that they share, and the type to use in annotations.

    Do not build one directly. Use [`wrap`][capsa_like.wrap] or a subclass, `fit` it, and call it as you would the
    model. Options are keyword-only. They can be read as attributes, but not set.

    Keyword Args: Options:
        task (str | None): "classification", "binary", "multilabel", "regression", "count", "span" for extractive
            question answering, "heteroscedastic" for a model that returns `(mean, variance)`, or "embedding" for one
            with no head. The default infers it from the other options, a Hugging Face config, or the targets.
        loss (Callable | Likelihood | None): the criterion that the model was trained with, such as
            `nn.CrossEntropyLoss(weight)` or a [`QuantileLoss`][capsa_like.QuantileLoss]. The default is the task's
            negative log likelihood.
        class_dim (int | None): the axis of classes or outputs. It is needed for an output with three or more axes,
            unless the targets or a Hugging Face model settle it.
        from_logits (bool): `True` by default. Pass `False` for a model that ends in a softmax or a sigmoid.
            Log-probabilities count as logits.
        noise_std (float | Sequence[float] | None): a regression's noise, as one number or one for each output. By
            default `fit` estimates it. The model's error beyond it counts as epistemic.
        variance (str | None): "log" or "std", if a heteroscedastic model's second output is a log variance or a
            standard deviation. The default is a variance.
        ignore_index (int | None): a target that is left out, such as 255 in a segmentation mask.
        output_fn (Callable | None): a function from the model's output to a tensor, or to `(mean, variance)`. A dict of
            them by head gives a [`MultiHead`][capsa_like.MultiHead].
        batch_fn (Callable | None): a function from a batch of your data to `(args, kwargs, target)`.
        seed (int): the source of all the wrapper's randomness, 0 by default.

    Example:
        ```python
        laplace = capsa_like.LaplaceWrapper(model, loss=nn.CrossEntropyLoss(), seed=1).fit(x, y)

        print(laplace(x_new[:4]).epistemic)  # one batch
        print(laplace.predict(x_new, measure="variance"))  # a whole data set
        logits = laplace.as_model(with_uncertainty=True)(x_new[:4])
        print(logits.argmax(1), logits.uncertainty.total)
        ```
    """

    def __new__(cls, *args: Any, **options: Any) -> Self:
        """Return a `MultiHead`, with a wrapper for each head, if the model has several."""
        model = args[0] if args else options.get("model")
        if not isinstance(model, MultiHead) and not isinstance(options.get("output_fn"), Mapping):
            return super().__new__(cls)
        return by_head(lambda head_model, /, **head_options: cls(head_model, *args[1:], **head_options), model, options)  # type: ignore[return-value]

    def __init_subclass__(cls) -> None:
        if cls._stored_class() is cls:
            registry.register("wrapper", cls.__name__, cls)
        if registry.home_of(cls) is None:
            registry.pickled(cls)

    def __init__(self, model: nn.Module, level: Level, shared: SharedOptions, training: dict[str, Any] | None = None):
        super().__init__()
        if not isinstance(model, nn.Module):
            raise WrongTypeError(f"model must be an nn.Module, but it is a {type(model).__name__}.")
        is_detector = is_hugging_face_detector(model) and shared.get("output_fn") is None
        if is_detector or shared.get("task") == "detection" or isinstance(model, registry.find("task", "detection")):
            raise OptionError(DETECTOR_ADVICE)
        self.model = model
        given = given_options(level.options, training or {}, shared)
        self._arguments = level.options | given
        """What the constructor takes to build this wrapper again."""
        if level.slot == SEEDS and type(model) is nn.ModuleList:
            nest = Nest.of_members(list(map(_nest_of, model))).within(level, given)
        else:
            nest = _nest_of(model).within(level, given)
        inner_fits = InnerFits(lambda: _trained_inside(model, nest), lambda: _fitted_members(model))
        inner_estimators = [module._estimator for module in model.modules() if isinstance(module, Wrapper)]
        self._estimator: Estimator = Estimator(
            self._stored_class().__name__, model, nest, level, inner_fits, inner_estimators
        )

    def fit(
        self,
        data: Any = None,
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
            data: a `DataLoader` or other iterable of batches, a `Dataset`, or tensors or arrays. A wrapper that trains
                nothing can do with `validation` alone.
            targets: the targets, if `data` is tensors or arrays. Novelty needs none. Laplace, dropout and a list of
                members need them only for a regression's noise, or under a `loss` that is not a likelihood.
            validation: held-out data in any of those forms, or `(x, y)`. It is used for calibration, the scale of
                novelty, the prior and the regression noise.
            batch_size: the rows in a batch, for data that is not in batches yet.
            collate_fn: makes a batch from a list of a dataset's rows, such as texts of different lengths.
            progress: whether to show a bar. `None` shows one on a terminal or in a notebook.
            group: a `torch.distributed` group, to fit on several processes. `data` and `validation` are then this
                rank's shards, which may be empty or `None`. Every rank ends with the same wrapper.

        Returns:
            The wrapper itself.
        """
        batching = {"batch_size": batch_size, "collate_fn": collate_fn, "progress": progress}
        self._estimator.fit_to(data, targets, validation, group, **batching)
        return self

    def forward(self, *args: Any, **kwargs: Any) -> UncertaintyOutput:
        """The prediction and its uncertainty for one batch. Call it as `wrapped(...)`.

        Args:
            args: the model's positional arguments.
            kwargs: its keyword arguments.
        """
        if is_exporting():
            raise ModelError("A wrapper has to prepare before it is traced. Call wrapped.export(*example) instead.")
        if torch.compiler.is_compiling() and fits_in_graph(args, kwargs):
            return self._estimator.compiled_call(args, kwargs)
        return outside_compile(_with_hint)(self._estimator.decompose, Inputs(args, kwargs))

    if TYPE_CHECKING:

        def __call__(self, *args: Any, **kwargs: Any) -> UncertaintyOutput: ...

    def sample(self, *args: Any, **kwargs: Any) -> Tensor:
        """The draws themselves, as logits or regression means.

        Each draw is one function over all rows, and the same function in every call, so correlations between rows are
        right. Laplace's call draws each row's logits instead, so its numbers differ from these by sampling error.

        Args:
            args: the model's positional arguments.
            kwargs: its keyword arguments.

        Returns:
            A tensor shaped `(draws, *output)`. Nested wrappers give one leading axis for each component.
        """
        return self._estimator.sample(Inputs(args, kwargs))

    def sample_targets(self, *args: Any, n_draws: int = 1000, **kwargs: Any) -> Tensor:
        """Draws of a regression's targets, or of counts, with the noise included.

        Each output follows [`quantile`][capsa_like.UncertaintyOutput.quantile]. A row's outputs have the correlation of
        the validation residuals, so that a sum over a forecast's steps has the right spread. Without labelled
        validation data they are independent. Rows always are, and the same batch always gets the same draws.

        Args:
            args: the model's positional arguments.
            n_draws: how many draws to make.
            kwargs: the model's keyword arguments.

        Returns:
            A tensor shaped `(n_draws, *output)`.
        """
        draw = functools.partial(self._estimator.sample_targets, n_draws=check_integer("n_draws", n_draws, minimum=1))
        return _with_hint(draw, Inputs(args, kwargs))

    def predict(
        self, data: Any, *, batch_size: int = 128, collate_fn: CollateFn | None = None, measure: Measure = "entropy"
    ) -> UncertaintyOutput:
        """One result, on the CPU, for a whole loader, dataset or array.

        Rows come in the dataset's order, even if the loader shuffles or has a weighted sampler. Other samplers and
        iterables keep their own order. Batches of different lengths are padded to the longest, and the result's `mask`
        says what is real. The index of a data frame or a series is kept, for `to_frame`. Random augmentation draws
        from the global generators, as it would in your own loop.

        Args:
            data: the rows, in any form that `fit` takes. Targets are ignored.
            batch_size: the rows in a batch, for data that is not in batches yet.
            collate_fn: makes a batch from a list of a dataset's rows, such as texts of different lengths.
            measure: how the uncertainty of labels is measured: "entropy", "variance" or "pairwise_kl", as in
                [`decompose`][capsa_like.decompose]. The last two need draws, so `link="probit"` refuses them. A rule
                refuses a result of another measure than it was fitted on.
        """
        with torch.no_grad():
            batches = self._estimator.read_unlabelled(data, "data", batch_size, collate_fn)
            outputs = [call_on(self, batch, measure).to("cpu") for batch in batches]
        self._estimator.current_fit()  # a call on an accelerator learns of an unrecorded change one call late
        return with_index(join_ragged(outputs), batches.indexes)

    def adapt(
        self, data: Any = None, *, class_shares: Any = None, batch_size: int = 128, collate_fn: CollateFn | None = None
    ) -> Self:
        """A new wrapper whose probabilities suit another class mix (label shift). It shares the model with this one.

        It is for a classifier with one class or binary label a row, calibrated on `validation` as under `wrap`. The new
        mix replaces that of any earlier `adapt`. Rules that were fitted on this wrapper's results refuse the new one's.

        Args:
            data: unlabelled rows with the new mix, in any form that `predict` takes. The mix is estimated by EM,
                without the rows that give NaN or have a `novelty` above 7.
            class_shares: the mix, if you know it, in place of `data`: a share or a count for each class, in their order
                or as a dict or series by class number. A binary label has two, for 0 and 1. A 0 rules a class out.
            batch_size: the rows in a batch, for data that is not in batches yet.
            collate_fn: makes a batch from a list of a dataset's rows, such as texts of different lengths.

        Returns:
            A fitted wrapper of the same class, with the mix as `class_shares_`.

        References:
            Saerens, Latinne and Decaestecker (2002), Adjusting the Outputs of a Classifier to New a Priori
            Probabilities: A Simple Procedure.
        """
        if (data is None) == (class_shares is None):
            raise OptionError("adapt takes either unlabelled rows as data, or class_shares. Pass one of them.")
        estimator = self._estimator
        fit = estimator.current_fit() or estimator.required_fit()
        source = class_shift.required_source_shares(fit)
        if data is None:
            shares = class_shift.checked_shares(class_shares, len(source))
        else:
            class_shift.require_rows(data, len(source))
            unadapted = self._with_fit(class_shift.with_target_shares(fit, None))
            out = unadapted.predict(data, batch_size=batch_size, collate_fn=collate_fn)
            shares = class_shift.estimate_shares(out, source)
        fit = class_shift.with_target_shares(fit, shares)
        fit = replace(fit, learnt_rows="")  # it sketches the unadapted results, so it would match no row
        return self._with_fit(with_id(fit, estimator.options_of_fit() | {"head": estimator.head}))

    def _with_fit(self, fit: Fit) -> Self:
        """Return a new wrapper of the same model and options, with a fit that was derived from the current one."""
        wrapper = object.__new__(type(self))
        self._stored_class().__init__(wrapper, self.model, **self._arguments)
        wrapper._estimator.adopt_from(self._estimator, fit)
        return wrapper.train(self.training)

    def save(self, path: files.FilePath) -> None:
        """Write the options and the fit to one safetensors file, for [`load`][capsa_like.load].

        The model's own weights are left out, so save those as you did before.

        Args:
            path: the file to write. An interrupted save leaves an earlier file as it was.
        """
        files.save(path, *stored.describe(self._stored_form()))

    def as_model(self, *, with_uncertainty: bool = False) -> nn.Module:
        """A module that takes the model's place: it has the model's class, and returns the wrapper's logits.

        Class logits keep the model's own logsumexp, so an energy score reads as before. A model that returns
        probabilities gets `prediction`. A heteroscedastic one gets `(prediction, total)`, with the second in the form
        that `variance` names. All else in the output, such as a loss or hidden states, is the bare model's.

        The module refuses `save_pretrained` and `push_to_hub`, which would keep the bare model alone: save the model,
        and call the wrapper's `save`. It refuses `generate` too: use [`generate`][capsa_like.generate].

        Args:
            with_uncertainty: whether the model's output also holds the whole result, as its attribute `.uncertainty`.
                After `Trainer.predict`, read it with [`from_arrays`][capsa_like.UncertaintyOutput.from_arrays].
        """
        method = self._estimator.method
        return stand_in(
            self, self._with_logsumexp, method.models[0], method.runner, self._estimator.task_for, with_uncertainty
        )

    def _with_logsumexp(self, inputs: Inputs) -> tuple[UncertaintyOutput, Tensor | None]:
        """Return a call's result, and the logsumexp of the model's own logits if the call has computed them."""
        if type(self).forward is not Wrapper.forward:
            return self(*inputs.args, **inputs.kwargs), None
        return self._estimator.decompose_with_logsumexp(inputs)

    def export(self, *example: Any, **named: Any) -> "torch.export.ExportedProgram":
        """The call as a `torch.export` program, which also converts to ONNX.

        The program takes any number of rows. Every other size is fixed at the example's.

        Args:
            example: the model's positional arguments, with at least one row.
            named: its keyword arguments.
        """
        inputs = Inputs(example, named).map(Tensor.detach)
        if not inputs.rows:
            raise ModelError("export needs an example input with at least one row: wrapped.export(x).")
        return self._estimator.export(inputs)

    @property
    def noise_std_(self) -> Tensor | None:
        """After `fit`, the standard deviation of each output's noise in a regression. `None` in the other tasks."""
        variance = self._estimator.required_fit().noise
        return None if variance is None else variance.sqrt()

    @property
    def class_shares_(self) -> Tensor | None:
        """The class mix that the probabilities stand for, after `fit` or `adapt`. `None` where `adapt` would refuse."""
        state = self._estimator.required_fit().stage_state(CalibrationState)
        if state is None or state.source_shares is None:
            return None
        return (state.source_shares if state.target_shares is None else state.target_shares).clone()

    def train(self, mode: bool = True) -> Self:
        """Set the wrapper's own flag. The model's is left alone, and it always runs as in eval mode.

        Args:
            mode: the new value of `training`.
        """
        self.training = mode
        return self

    def _before_moving(self) -> None:
        self._estimator.clear_caches()

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._estimator.options.items() if value is not None)

    def __getattr__(self, name: str) -> Any:
        if name == "generate":
            raise MissingAttributeError("A wrapper has no generate of its own. Call capsa_like.generate(wrapped, ...).")
        options = _options_of(self)
        if name in options:
            return options[name]
        if not name.startswith("_") and name != "model" and (inner := self._inner_with(name)) is not None:
            return getattr(inner, name)
        if name in _OWNERS:
            raise MissingAttributeError(
                f"{name} belongs to {_OWNERS[name]}, alone or inside wrap, and this is {self._estimator.nest.name}."
            )
        return super().__getattr__(name)

    def _inner_with(self, name: str) -> "Wrapper | None":
        """Return the wrapper inside calibration and novelty that has this attribute, as a view with this one's fit."""
        inner = self
        while _options_of(inner) and inner._estimator.level.stage and isinstance(inner.model, Wrapper):
            inner = inner.model
            if name in _options_of(inner) or hasattr(type(inner), name):
                view, estimator = object.__new__(type(inner)), copy.copy(self._estimator)
                estimator.options = inner._estimator.options
                vars(view).update(vars(inner), _estimator=estimator)
                return view
        return None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _options_of(self) and "_building" not in vars(self):
            raise MissingAttributeError(f"Options are fixed. Make a new {type(self).__name__} with {name}={value!r}.")
        super().__setattr__(name, value)

    @classmethod
    def _stored_class(cls) -> Any:
        """Return the library's class that this one derives from. A subclass is saved and rebuilt as that."""
        return next(base for base in cls.__mro__ if registry.home_of(base) is None)

    def _stored_form(self) -> stored.Node:
        """Return this wrapper and all inside it, as `save` describes them."""

        def form(model: Any) -> Any:
            if type(model) is nn.ModuleList:
                return list(map(form, model))
            return model._stored_form() if isinstance(model, Wrapper) else model

        return stored.Node(self._stored_class(), self._arguments, self._estimator, form(self.model))

    def get_extra_state(self) -> Tensor:
        if (fit := self._estimator.fit) is None:
            return torch.zeros(0, dtype=torch.uint8, device="cpu")
        header, tensors = serialize(fit)
        return pack(header | {"options": self._estimator.options_of_fit()}, tensors)

    def set_extra_state(self, state: Tensor) -> None:
        estimator, fit = self._estimator, None
        if state.numel():
            header, tensors = unpack(state)
            require_saved_options(header["options"], estimator.options_of_fit())
            fit = read_fit(header, tensors, header["options"], estimator.nest.loss_spec)
        estimator.adopt(fit)

    def __getstate__(self) -> dict[str, Any]:
        """Keep only the constructor's arguments and the saved fit, so that a pickle names nothing private."""
        missing = [name for name, value in self._arguments.items() if isinstance(value, MissingFunction)]
        given = {name: value for name, value in self._arguments.items() if name not in missing}
        return {"model": self.model, "given": given, "missing": missing, "fit": self.get_extra_state()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # Pickles of formats 1 and 2 hold every option, set or not.
        defaults = DEFAULTS | {"epochs": 10, "lr": 1e-3}
        older = {name: value for name, value in state.get("options", {}).items() if value != defaults.get(name)}
        missing = {name: MissingFunction(name) for name in state.get("missing", ())}
        self._stored_class().__init__(self, state["model"], **state.get("given", older), **missing)
        self.set_extra_state(state["fit"])


def estimator_of(wrapped: Any) -> Estimator:
    """Return a wrapper's estimator, for the library's tools, and refuse anything else."""
    if isinstance(wrapped, MultiHead):
        raise WrongTypeError(f"This takes one head's wrapper, such as wrapped[{next(iter(wrapped))!r}].")
    if isinstance(wrapped, registry.find("task", "detection")):
        raise WrongTypeError("This does not take a detector. Its results go to evaluate, plot_boxes and the rules.")
    if not isinstance(wrapped, Wrapper):
        raise WrongTypeError(f"wrapped must be a wrapper, but it is a {type(wrapped).__name__}.")
    return wrapped._estimator


def arguments_of(wrapped: Wrapper) -> dict[str, Any]:
    """Return the constructor's arguments of every wrapper in a nest."""
    wrappers = [module for module in wrapped.modules() if isinstance(module, Wrapper)]
    return {name: value for wrapper in wrappers for name, value in wrapper._arguments.items()}


def call_on(wrapped: Wrapper, batch: Batch, measure: Measure = "entropy") -> UncertaintyOutput:
    """Return a wrapper's result for a batch of a data set."""
    inputs = batch.inputs
    if measure == "entropy":
        out = wrapped.forward(*inputs.args, **inputs.kwargs)  # which a subclass may override
    else:
        out = wrapped._estimator.decompose(inputs, measure)
    return checked_rows(out, batch)


def _with_hint(call: Callable[[Inputs], T], inputs: Inputs) -> T:
    """Run a call, and point to `predict` if the model was given what only that takes."""
    try:
        return call(inputs)
    except Exception as error:
        has_dict = any(isinstance(argument, Mapping) for argument in inputs.args)
        if not isinstance(error, CapsaError) and (not inputs.tensors or has_dict or "measure" in inputs.kwargs):
            error.add_note(
                "A call passes its arguments to the model as they are, so give it tensors, and unpack a dict with **. "
                "wrapped.predict(data) also takes arrays, frames, a dict of arguments, and measure=."
            )
        raise


def _options_of(wrapped: Wrapper) -> dict[str, Any]:
    """Return a wrapper's options. There are none until its constructor has made the estimator."""
    return vars(wrapped)["_estimator"].options if "_estimator" in vars(wrapped) else {}


def _nest_of(model: nn.Module) -> Nest:
    """Return the nest that a wrapper stands for, or an empty one around a bare model."""
    if isinstance(model, Wrapper):
        return model._estimator.nest
    if any(isinstance(module, Wrapper) for module in model.modules()):
        raise OptionError(
            f"The {type(model).__name__} holds a wrapper, and wrappers can be nested only directly. Pass that wrapper, "
            "or the model itself, which it holds as .model."
        )
    return Nest(model)


def _trained_inside(model: nn.Module, nest: Nest) -> Fit | None:
    """Return the fit of an inner wrapper that has already trained this nest's members."""
    while isinstance(model, Wrapper) and nest.trained_levels and _nest_of(model).trained_levels == nest.trained_levels:
        if model._estimator.fit is not None:
            return model._estimator.current_fit()
        model = model.model
    return None


def _fitted_members(model: nn.Module) -> list[Fit] | None:
    """Return the fits of a list of wrappers, if all are fitted."""
    if type(model) is not nn.ModuleList:
        return None
    fits = [member._estimator.current_fit() if isinstance(member, Wrapper) else None for member in model.children()]
    if not all(fits):
        return None
    return [replace(fit, second_order=False) for fit in fits if fit]  # as when the ensemble is wrapped as a whole
