"""A private copy of a Hugging Face model that can generate, and its head without its trunk."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._deployment.stand_in import is_stand_in
from .._errors import ModelError
from .._model.functional_copy import tree_of
from .._model.hugging_face import core_of
from .._model.inputs import Inputs
from .._model.placement import entrance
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
