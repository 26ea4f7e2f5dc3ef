"""The module that `as_model` returns: a copy of the model's modules whose `forward` is the wrapper's.

It has the model's class and attributes, so whatever the model's own methods do through `self(...)`, such as Lightning's
`predict_step`, they do through the wrapper.
"""

import functools
import operator
from collections.abc import Callable, MutableMapping
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from .._errors import ModelError, warn
from .._kernel.decomposition import Family
from .._kernel.output import UncertaintyOutput, to_trainer_dict
from .._likelihoods.gaussian import VARIANCE_FORMS
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.run import Runner, with_parameters
from .._model.task import Task
from .._runtime.budgets import with_cache_entry
from .._runtime.torch_private import (
    drop_hooks,
    move_together,
    outside_compile,
    storage_of,
    tree_flatten,
    tree_unflatten,
    unwrap,
)

_ATTRIBUTE = "uncertainty"
Decompose = Callable[[Inputs], tuple[UncertaintyOutput, Tensor | None]]


def _with_uncertainty(result: Any, logits: Tensor, out: UncertaintyOutput) -> Any:
    """Attach a result to the model's output as `.uncertainty`, and to its logits for code that keeps only those.

    A mapping also gets the result's tensors as an item, since `transformers.Trainer` collects the items alone.
    """
    if hasattr(result, _ATTRIBUTE) or (isinstance(result, MutableMapping) and _ATTRIBUTE in result):
        raise ModelError(
            f"The model's output has an {_ATTRIBUTE!r} of its own. Call the wrapper itself for the result."
        )
    if not hasattr(result, "__dict__"):
        if not isinstance(result, tuple | list | dict):
            raise ModelError(f"A {type(result).__name__} takes no new attribute. Call the wrapper itself instead.")
        kind = _with_attributes(type(result))
        result = kind(*result) if hasattr(result, "_fields") else kind(result)
    if isinstance(result, MutableMapping):
        result[_ATTRIBUTE] = to_trainer_dict(out)
    vars(result)[_ATTRIBUTE] = vars(logits)[_ATTRIBUTE] = out
    return result


@functools.cache
def _with_attributes(base: type) -> Any:
    """Return a subclass that has a `__dict__`. Its copies and pickles are of the plain class."""

    def reduced(instance: Any, protocol: int) -> tuple[Any, ...]:
        return base, tuple(instance) if hasattr(instance, "_fields") else (base(instance),)

    return type(base.__name__, (base,), {"__reduce_ex__": reduced})


def stand_in(
    wrapped: nn.Module,
    decompose: Decompose,
    model: nn.Module,
    runner: Runner,
    task_for: Callable[[Inputs], Task],
    with_uncertainty: bool,
) -> nn.Module:
    """Build the module that takes the model's place."""
    if runner.embeds:
        raise ModelError("as_model() replaces a model's predictions, and an embedding is unchanged. Call the wrapper.")
    scripted = isinstance(unwrap(model), torch.jit.ScriptModule)
    with torch.no_grad():
        module = (
            nn.Module() if scripted else functional_copy(model, substitute=lambda name, tensor: tensor, isolated=True)
        )
    call = _Call(decompose, model, runner, task_for)

    def forward(*args: Any, **kwargs: Any) -> Any:
        result, out = outside_compile(call)(Inputs(args, kwargs))
        if with_uncertainty:
            return outside_compile(_with_uncertainty)(result, runner.pick_output(result)[0], out)
        return result

    drop_hooks(module)  # they run inside the wrapper
    move_together(module, wrapped)
    for name, layer in module.named_modules():
        if name and list(layer.parameters()):
            layer.register_forward_pre_hook(functools.partial(_warn_of_bypass, name))
    vars(module).update(
        forward=forward if scripted else functools.wraps(module.forward)(forward),
        __reduce_ex__=lambda _: (operator.methodcaller("as_model", with_uncertainty=with_uncertainty), (wrapped,)),
    )
    if vars(module).get("generation_config") is not None or hasattr(module, "get_base_model"):
        vars(module)["generate"] = _refuse_to_generate
    if hasattr(module, "save_pretrained"):
        vars(module).update(save_pretrained=_refuse_to_save, push_to_hub=_refuse_to_save)
    return module


def is_stand_in(module: nn.Module) -> bool:
    return "__reduce_ex__" in vars(module)


def _refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise ModelError(
        "as_model() cannot be saved in Hugging Face's format, which would hold the bare model alone. Call "
        "model.save_pretrained(folder) and wrapped.save(path), and later capsa_like.load(path, model).as_model()."
    )


def _refuse_to_generate(*args: Any, **kwargs: Any) -> NoReturn:
    raise ModelError(
        "as_model() cannot generate: it would lose the model's cache, and write other text. Call "
        "capsa_like.generate(wrapped, ...) for the model's own text with its uncertainty."
    )


def _warn_of_bypass(name: str, layer: nn.Module, args: Any) -> None:
    """This cannot move or be renamed: a layer of `as_model()` that was pickled on its own names it."""
    warn(
        f"The layer {name.partition('.')[0]!r} of as_model() was called on its own, so its result is the bare model's. "
        "For the wrapper's, call the whole model: self(x) in predict_step."
    )


class _Call:
    """Calls the wrapper, and writes its values into an output of the model's own form."""

    def __init__(self, decompose: Decompose, model: nn.Module, runner: Runner, task_for: Callable[[Inputs], Task]):
        self._decompose, self._model, self._runner, self._task_for = decompose, model, runner, task_for
        self._rebuilds: dict[Any, Callable[[list[Tensor]], Any]] = {}

    def __call__(self, inputs: Inputs) -> tuple[Any, UncertaintyOutput]:
        """Return that output and the wrapper's result. The model runs again only for what the call did not show."""
        inputs.require_no_cache()
        out, logsumexp = self._decompose(inputs)
        form = inputs.signature, inputs.rows == 1, torch.is_autocast_enabled(out.total.device.type), out.task
        if rebuild := self._rebuilds.get(form):
            return rebuild(self._values(out, inputs, logsumexp, None)), out
        with torch.no_grad():
            copied = inputs.map(Tensor.clone)
            result = functional_copy(self._model)(*copied.args, **copied.kwargs)
        model_output = None if inputs.wants_gradient else self._runner.pick_output(result)[0]
        values = self._values(out, inputs, logsumexp, model_output)
        slots = self._slots(result, len(values))
        if isinstance(result, Distribution) and self._runner.output_fn is None:
            shaped = [value.reshape(slot.shape).to(slot.dtype) for value, slot in zip(values, slots, strict=True)]
            return with_parameters(result, shaped), out
        if len(slots) == 2 and self._is_shared_variance(*slots):
            result = _with_variance(result, slots[1], torch.empty_like(slots[0]))
            slots = self._slots(result, len(values))
        for slot, value in zip(slots, values, strict=True):
            slot.copy_(value.reshape(slot.shape))
        for slot, again in zip(slots, self._slots(result, len(values)), strict=True):
            if not torch.allclose(slot, again, rtol=0, atol=0, equal_nan=True):
                raise ModelError(
                    "output_fn computes new values, so the wrapper's cannot be put back in the model's output. Have it "
                    "pick or slice a tensor, or move the computation into the model."
                )
        if rebuild := _rebuilder(result, slots):
            self._rebuilds = with_cache_entry(self._rebuilds, form, rebuild)
        return result, out

    def _values(
        self, out: UncertaintyOutput, inputs: Inputs, logsumexp: Tensor | None, model_output: Tensor | None
    ) -> list[Tensor]:
        """Return what replaces the model's outputs: on its scale, and with its logsumexp over the classes."""
        task = self._task_for(inputs)
        if task.likelihood.predicts_noise:
            return [out.prediction, VARIANCE_FORMS[task.loss_spec.variance or "variance"][1](out.total)]
        if not self._runner.from_logits:
            return [out.prediction]
        if task.family is not Family.CATEGORICAL:
            return [out.logits]
        axis = task.class_dim or -1
        if logsumexp is not None and len(logsumexp) == out.total.numel():
            return [out.logits + logsumexp.view_as(out.total).unsqueeze(axis)]
        if model_output is None:
            with torch.set_grad_enabled(inputs.wants_gradient):
                model_output = self._runner(functional_copy(self._model), inputs).output
        return [out.logits + model_output.reshape_as(out.logits).to(out.logits.dtype).logsumexp(axis, keepdim=True)]

    def _is_shared_variance(self, mean: Tensor, variance: Tensor) -> bool:
        """Whether a variance cannot be written to: several means share its values, or the model holds it."""
        if variance.numel() != mean.numel() or 0 in variance.stride():
            return True
        return storage_of(variance) in map(storage_of, (*self._model.parameters(), *self._model.buffers()))

    def _slots(self, result: Any, count: int) -> list[Tensor]:
        """Return the tensors in the model's output that the wrapper's values replace."""
        return [slot for slot in self._runner.pick_output(result)[:count] if slot is not None]


def _with_variance(result: Any, shared: Tensor, full: Tensor) -> Any:
    """Return the output with room for a variance of each value, in place of one that several share."""
    leaves, structure = tree_flatten(result)
    if not any(leaf is shared for leaf in leaves):
        raise ModelError(
            "The wrapper has a variance for each output, and the model's output has no place for those. Return the "
            "variance as a tensor of its own, or call the wrapper itself."
        )
    return tree_unflatten([full if leaf is shared else leaf for leaf in leaves], structure)


def _rebuilder(result: Any, slots: list[Tensor]) -> Callable[[list[Tensor]], Any] | None:
    """Return a function from new values to an output like this one, if these slots are all that it holds."""
    leaves, structure = tree_flatten(result)
    if list(map(id, leaves)) != list(map(id, slots)):
        return None
    forms = [((-1, *slot.shape[1:]) if slot.ndim else (), slot.dtype) for slot in slots]

    def rebuild(values: list[Tensor]) -> Any:
        pairs = zip(values, forms, strict=True)
        return tree_unflatten([value.reshape(shape).to(dtype) for value, (shape, dtype) in pairs], structure)

    return rebuild
