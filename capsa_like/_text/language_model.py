"""Read the prompts once for an answer and all its samples.

Copy the user's logits processors and stopping criteria, so that each run of `generate` starts afresh.

A private copy of a Hugging Face model that can generate, and its head without its trunk.
"""

import copy
import functools
import importlib
import inspect
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._deployment.stand_in import is_stand_in
from .._errors import ModelError
from .._model.copy_cache import Snapshot
from .._model.functional_copy import tree_of
from .._model.inputs import Inputs, core_of
from .._model.parameters import entrance
from .._model.trials import attempt
from .._runtime.torch_private import intercept, release

_PLACEHOLDERS = ("image_token_id", "video_token_id", "audio_token_id")


class LanguageModel:
    """It is in eval mode and shares the user's weights. Each call makes its own, so it may be written to."""

    def __init__(self, model: nn.Module, options: dict[str, Any]):
        """`options` are keywords for `generate`, which may overrule the model's special tokens."""
        module: Any = tree_of(model)
        self.source = model
        self.module: Any = module
        self.core: Any = core_of(module)
        """The same, or the model inside peft's."""
        if not (hasattr(self.core, "can_generate") and self.core.can_generate()):
            raise ModelError(
                f"A {type(self.core).__name__} cannot generate text. Load a model with transformers' "
                "AutoModelForCausalLM or AutoModelForSeq2SeqLM. For a classifier, call a wrapper."
            )
        if is_stand_in(module):
            raise ModelError("This model comes from as_model(). Pass the wrapper itself.")
        self.is_causal: bool = not self.core.config.is_encoder_decoder
        self.device, self._options = entrance(self.module)[0], options
        self.ends: list[int] = torch.tensor(self.setting("eos_token_id", []), device="cpu").flatten().tolist()
        self.pad: int = self.setting("pad_token_id", [*self.ends, 0][0])
        self._trunk: tuple[str, type] | None = None

    def setting(self, name: str, default: Any = None) -> Any:
        configs = self._options.get("generation_config"), self.core.generation_config
        found = [self._options.get(name), *(getattr(config, name, None) for config in configs)]
        value = next((own for own in found if own is not None), default)
        return value.tolist() if isinstance(value, Tensor) else value

    @property
    def has_its_own_loop(self) -> bool:
        return self._overrides("generate")

    @property
    def has_unusual_cache(self) -> bool:
        """Whether it carries its state from step to step by code of its own, as RWKV and XLNet do."""
        return not self.core._supports_default_dynamic_cache()

    @property
    def is_told_positions(self) -> bool:
        """Whether `generate` gives it `position_ids`, which skip the padding. Prompt tuning drops them."""
        return self.takes("position_ids") and not hasattr(self.module, "prompt_encoder")

    @property
    def counts_positions(self) -> bool:
        """Whether those just count the real tokens from 0."""
        return self.is_told_positions and not self._overrides("_prepare_position_ids_for_generation")

    @property
    def vocabulary(self) -> int:
        return self.core.config.get_text_config(decoder=True).vocab_size

    @property
    def placeholders(self) -> list[int]:
        """The tokens that stand for an image, a video or a sound in a prompt."""
        tokens = (getattr(self.core.config, name, None) for name in _PLACEHOLDERS)
        return [token for token in tokens if isinstance(token, int)]

    def _overrides(self, method: str) -> bool:
        usual = getattr(importlib.import_module("transformers").GenerationMixin, method, None)
        return getattr(type(self.core), method, None) is not usual

    def for_a_new_token(self, name: str, last: Tensor) -> Tensor:
        """What `generate` appends to an input such as `token_type_ids`, whose last column is `last`, (rows, 1, ...)."""
        if name == "token_type_ids" and self.core.config.model_type == "paligemma":
            return torch.ones_like(last)  # transformers 5.17 repeats the prompt's 0, which only a cache makes causal
        outputs = importlib.import_module("transformers.modeling_outputs").CausalLMOutputWithPast()
        longer = attempt(
            f"extend {name}", lambda: self.core._update_model_kwargs_for_generation(outputs, {name: last})[name]
        )
        return last if longer is None else longer[:, -1:]

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self.core.forward).parameters

    @contextmanager
    def watching_states(self, watch: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """`watch` gets the decoder's last hidden states, (rows, tokens, D), and gives those that the head is to get."""

        def hook(name: str, module: nn.Module, args: Any, output: Any) -> None:
            if getattr(output, "last_hidden_state", None) is not None:
                self._trunk, output.last_hidden_state = (name, type(output)), watch(output.last_hidden_state)

        decoder = self.core.get_decoder()
        name = next((name for name, module in self.module.named_modules() if module is decoder), "")
        handle = decoder.register_forward_hook(functools.partial(hook, name))
        try:
            yield
        finally:
            handle.remove()

    def head_inputs(self, states: Tensor) -> Inputs:
        """A call that takes watched states (P, D) through all that follows the decoder, to logits (1, P, C)."""
        assert self._trunk is not None
        return Inputs(
            (states[None].to(self.device),), {}, functools.partial(_from_states, *self._trunk, self.is_causal)
        )

    def logits(self, states: Tensor) -> Tensor:
        return self.head_inputs(states).run(self.module).logits[0].to(self.device)


def _from_states(name: str, output: type, is_causal: bool, model: Any, states: Tensor) -> Any:
    decoder, token = model.get_submodule(name), states.new_zeros((1, 1), dtype=torch.long)
    intercept(decoder, lambda *args, **kwargs: output(last_hidden_state=states))
    try:
        inputs = (
            {"input_ids": token} if is_causal else {"decoder_input_ids": token, "encoder_outputs": _encoded(states)}
        )
        return model(**inputs, use_cache=False, return_dict=True)
    finally:
        release(decoder)


def _encoded(states: Tensor) -> Any:
    return importlib.import_module("transformers.modeling_outputs").BaseModelOutput(last_hidden_state=states[:, :1])


_CALLBACKS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_DEPTH = 5  # of objects in objects. What lies deeper is shared, as a large table of allowed answers should be


def has_processors(options: dict[str, Any]) -> bool:
    return bool(options.get("logits_processor") or options.get("prefix_allowed_tokens_fn"))


def with_fresh_callbacks(options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of `generate`, with callbacks that share no counter or parser with the given ones."""
    copies: dict[int, Any] = {}
    return options | {name: _copied(options[name], copies, _DEPTH) for name in _CALLBACKS if name in options}


def _copied(value: Any, copies: dict[int, Any], depth: int) -> Any:
    """Unlike `deepcopy`, it follows closures, and shares models, tokenizers and whatever cannot be copied."""
    if not depth or isinstance(value, int | float | str | type | ModuleType) or _is_large(value):
        return value
    if id(value) not in copies:
        copies[id(value)] = value  # for references back to it
        copies[id(value)] = _rebuilt(value, copies, depth - 1)
    return copies[id(value)]


def _is_large(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return next(value.parameters(), None) is not None
    return hasattr(type(value), "convert_ids_to_tokens")


def _rebuilt(value: Any, copies: dict[int, Any], depth: int) -> Any:
    def inner(part: Any) -> Any:
        return _copied(part, copies, depth)

    if isinstance(value, Tensor):
        return value.clone()
    if type(value) is tuple:
        return tuple(map(inner, value))
    if isinstance(value, MethodType):
        return MethodType(value.__func__, inner(value.__self__))
    if isinstance(value, CellType):
        return value if value == CellType() else CellType(inner(value.cell_contents))
    if isinstance(value, FunctionType):
        cells = tuple(_copied(cell, copies, depth + 1) for cell in value.__closure__ or ())
        result = FunctionType(value.__code__, value.__globals__, value.__name__, inner(value.__defaults__), cells)
        result.__kwdefaults__ = value.__kwdefaults__
        vars(result).update(vars(value))
        return result
    try:
        result = copy.copy(value)
    except (TypeError, RuntimeError, copy.Error):  # such as a lock, or an object of an extension
        return value
    if result is value:
        return value
    if isinstance(result, list | deque | dict):
        for key in list(result) if isinstance(result, dict) else range(len(result)):
            result[key] = inner(result[key])
    if hasattr(result, "__dict__"):
        vars(result).update({name: inner(part) for name, part in vars(value).items()})
    return result


class Prefill:
    """Keeps what the encoder, or a causal model's first step, returned, with its cache. The prompts must not change."""

    def __init__(self, model: LanguageModel):
        self._module = model.core if model.is_causal else model.core.get_encoder()
        self._kept: tuple[Any, Any] | None = None
        self._is_replayable = True

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Around one run of `generate`."""
        intercept(self._module, self._first_call)
        try:
            yield
        finally:
            release(self._module)

    def _first_call(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Beams have more rows than samples do, so those two do not share it."""
        release(self._module)
        shapes = [tensor.shape for tensor in Inputs(args, kwargs).tensors]
        if not self._is_replayable:
            return call(*args, **kwargs)
        if self._kept is None or self._kept[0] != shapes:
            modules = Snapshot(self._module)
            output = call(*args, **kwargs)
            # The output must be all that the call leaves behind. RecurrentGemma keeps its state in its modules.
            self._is_replayable = modules.holds() and (_has_cache(output) or not _has_cache(kwargs))
            if not self._is_replayable:
                return output
            self._kept = shapes, output
        return copy.deepcopy(self._kept[1])


def _has_cache(values: Any) -> bool:
    each = values.values() if isinstance(values, Mapping) else values
    return any(type(value).__name__.endswith("Cache") for value in each)
