"""A private copy of a Hugging Face model that can generate, and what it makes of the user's prompts.

The trunk is the model's decoder, which gives hidden states. The head is all that follows it, up to the logits. P counts
tokens, D is the width of the hidden states, and C the size of the vocabulary.
"""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from .._deployment.stand_in import is_stand_in
from .._errors import DataError, ModelError, WrongTypeError
from .._model.functional_copy import unwrapped_tree
from .._model.inputs import Inputs, unwrap_peft
from .._model.parameters import input_placement
from .._model.trials import checked_indices, try_or_none
from .._runtime.torch_private import intercept, stop_intercepting

TEXT_INPUTS = ("input_ids", "inputs_embeds")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
PER_TOKEN_INPUTS = (*TEXT_INPUTS, *_TOKEN_TYPES, "position_ids", "cross_attention_mask")
_PLACEHOLDER_SETTINGS = ("image_token_id", "video_token_id", "audio_token_id")


class LanguageModel:
    """A copy in eval mode that shares the user's weights. Each call makes its own, so it may be hooked and patched."""

    def __init__(self, model: nn.Module, options: dict[str, Any]):
        """`options` are keywords for `generate`, which may overrule the model's special tokens."""
        self.original = model
        self.module: Any = unwrapped_tree(model)
        self.core: Any = unwrap_peft(self.module)  # the same module, or the one inside a peft model
        self.name = type(self.core).__name__
        if not (hasattr(self.core, "can_generate") and self.core.can_generate()):
            raise ModelError(
                f"A {self.name} cannot generate text. Load a model with transformers' "
                "AutoModelForCausalLM or AutoModelForSeq2SeqLM. For a classifier, call a wrapper."
            )
        if is_stand_in(self.module):
            raise ModelError("This model comes from as_model(). Pass the wrapper itself.")
        self._options = options
        self.is_causal: bool = not self.core.config.is_encoder_decoder
        self.device = input_placement(self.module)[0]
        self.eos_ids: list[int] = torch.tensor(self.setting("eos_token_id", []), device="cpu").flatten().tolist()
        self.pad_id: int = self.setting("pad_token_id", self.eos_ids[0] if self.eos_ids else 0)
        self._trunk: tuple[str, type] | None = None  # its name and its output's class, once it has run under a hook

    def setting(self, name: str, default: Any = None) -> Any:
        """Look up a setting of `generate` in the call's keywords, in their `generation_config`, then in the model's."""
        configs = self._options.get("generation_config"), self.core.generation_config
        values = [self._options.get(name), *(getattr(config, name, None) for config in configs)]
        value = next((value for value in values if value is not None), default)
        return value.tolist() if isinstance(value, Tensor) else value

    def takes(self, name: str) -> bool:
        return name in inspect.signature(self.core.forward).parameters

    @property
    def has_custom_generate(self) -> bool:
        return self._overrides("generate")

    @property
    def has_custom_cache(self) -> bool:
        """Whether it carries its state from step to step by code of its own, as RWKV and XLNet do."""
        return not self.core._supports_default_dynamic_cache()

    @property
    def gets_position_ids(self) -> bool:
        """Whether `generate` gives it `position_ids`, which skip the padding. Prompt tuning drops them."""
        return self.takes("position_ids") and not hasattr(self.module, "prompt_encoder")

    @property
    def gets_plain_position_ids(self) -> bool:
        """Whether `generate` gives it `position_ids` that just count the real tokens from 0."""
        return self.gets_position_ids and not self._overrides("_prepare_position_ids_for_generation")

    @property
    def max_positions(self) -> float:
        """The context length in its config. Only a model with learned position embeddings fails beyond it."""
        return getattr(self.core.config, "max_position_embeddings", None) or torch.inf

    @property
    def vocabulary_size(self) -> int:
        return self.core.config.get_text_config(decoder=True).vocab_size

    @property
    def placeholder_ids(self) -> list[int]:
        """The tokens that stand for an image, a video or a sound in a prompt."""
        tokens = (getattr(self.core.config, name, None) for name in _PLACEHOLDER_SETTINGS)
        return [token for token in tokens if isinstance(token, int)]

    def _overrides(self, method: str) -> bool:
        default = getattr(importlib.import_module("transformers").GenerationMixin, method, None)
        return getattr(type(self.core), method, None) is not default

    def extend_input(self, name: str, last: Tensor, tokens: Tensor) -> Tensor:
        """Return what `generate` appends to a per-token input for new `tokens`, after the column `last`, (rows, 1)."""
        if name == "input_ids":
            return tokens.to(last.dtype)
        if name == "inputs_embeds":
            return self.core.get_input_embeddings()(tokens)
        if name == "position_ids":
            return last + torch.ones_like(tokens).cumsum(1)
        if name == "token_type_ids" and self.core.config.model_type == "paligemma":
            column = torch.ones_like(last)  # type 1 is causal. transformers 5.17 repeats 0, which needs a cache
        else:
            outputs = importlib.import_module("transformers.modeling_outputs").CausalLMOutputWithPast()
            longer = try_or_none(
                f"extend {name}", lambda: self.core._update_model_kwargs_for_generation(outputs, {name: last})[name]
            )
            column = last if longer is None else longer[:, -1:]
        return column.expand(*tokens.shape, *last.shape[2:])

    @contextmanager
    def hook_states(self, on_states: Callable[[Tensor], Tensor]) -> Iterator[None]:
        """Pass the trunk's hidden states, (rows, tokens, D), to `on_states`, and give the head what that returns."""
        decoder = self.core.get_decoder()
        name = next((name for name, module in self.module.named_modules() if module is decoder), "")

        def hook(module: nn.Module, args: Any, output: Any) -> None:
            if getattr(output, "last_hidden_state", None) is not None:
                self._trunk = name, type(output)
                output.last_hidden_state = on_states(output.last_hidden_state)

        with decoder.register_forward_hook(hook):
            yield

    def head_inputs(self, states: Tensor) -> Inputs:
        """Make a call that runs only the head, from states (P, D) that `hook_states` saw to logits (1, P, C)."""
        assert self._trunk is not None
        return Inputs((states[None].to(self.device),), {}, functools.partial(_run_head, *self._trunk, self.is_causal))

    def head_logits(self, states: Tensor) -> Tensor:
        return self.head_inputs(states).run(self.module).logits[0].to(self.device)


def _run_head(trunk_name: str, output_class: type, is_causal: bool, model: Any, states: Tensor) -> Any:
    """Call the model on a dummy token, with its trunk replaced by a function that returns `states`."""
    token = states.new_zeros((1, 1), dtype=torch.long)
    inputs = {"input_ids": token}
    if not is_causal:
        outputs = importlib.import_module("transformers.modeling_outputs")
        inputs = {"decoder_input_ids": token, "encoder_outputs": outputs.BaseModelOutput(states[:, :1])}
    with intercepted(model.get_submodule(trunk_name), lambda *args, **kwargs: output_class(last_hidden_state=states)):
        return model(**inputs, use_cache=False, return_dict=True)


@contextmanager
def intercepted(module: nn.Module, around: Callable[..., Any]) -> Iterator[None]:
    """Within the block, make a call of the module run `around(call, *args, **kwargs)`."""
    intercept(module, around)
    try:
        yield
    finally:
        stop_intercepting(module)


@contextmanager
def checked_length(length: int, max_positions: float, what: str) -> Iterator[None]:
    """Name the cause if a pass over more tokens than the context fails. Only learned position embeddings do."""
    if length <= max_positions:
        yield
        return
    try:
        with checked_indices():
            yield
    except IndexError as error:
        raise DataError(f"{what} has {length:,} tokens, and the model takes {max_positions:,}.") from error


def unpadding_index(mask: Tensor, *, left: bool = False) -> Tensor:
    """Return the columns that gather each row's real tokens in order, with the least padding on the right or left."""
    columns, width = mask.int().argsort(dim=1, descending=not left, stable=True), int(mask.sum(1).max())
    return columns[:, -width:] if left else columns[:, :width]


def require_tokenised(name: str, value: Any) -> None:
    if value is None:
        return
    expected = f"{name} must be a tensor with a row of tokens for each prompt"
    advice = 'Pass **tokenizer(prompts, padding=True, return_tensors="pt").'
    if not isinstance(value, Tensor):
        raise WrongTypeError(f"{expected}, but it is a {type(value).__name__}. {advice}")
    if value.ndim < 2 or not value.numel():
        raise DataError(f"{expected}, but it has shape {tuple(value.shape)}. {advice}")


def require_no_empty_prompt(mask: Tensor) -> None:
    if rows := mask.any(1).logical_not().nonzero()[:, 0].tolist():
        raise DataError(f"The prompt of row {rows[0]} is empty: it is all padding. Leave it out, or give it a token.")


def check_prompts(model: LanguageModel, arguments: Mapping[str, Any], *, for_generation: bool) -> None:
    """Refuse prompts that are empty or whose padding is ambiguous, and for generation those padded on the right."""
    for name in (*TEXT_INPUTS, "attention_mask"):
        require_tokenised(name, arguments.get(name))
    mask = prompt_mask(model, arguments)
    if mask is None:
        return
    require_no_empty_prompt(mask)
    if not model.is_causal:
        return
    ends_in_padding, ids = ~mask[:, -1], arguments.get("input_ids")
    if ids is not None and arguments.get("attention_mask") is None:
        is_pad = ids == model.pad_id
        if not is_pad[:, -1].all():
            ends_in_padding |= is_pad[:, -1]
        leading_pads = is_pad.cummin(1).values.sum(1)
        if mask.all() and leading_pads.max() > max(1, int(leading_pads.min())):
            raise DataError("The prompts are padded with the end token, so only a mask tells. Pass attention_mask.")
    if for_generation and ends_in_padding.any():
        raise DataError(
            f"Row {int(ends_in_padding.nonzero()[0])} is padded on the right, so a causal model would write on from "
            'padding. Set tokenizer.padding_side = "left", and pass its attention_mask.'
        )


def prompt_mask(model: LanguageModel, arguments: Mapping[str, Any]) -> Tensor | None:
    """Mark the prompts' real tokens, (rows, tokens). Without a mask, `generate` goes by a causal model's pad token."""
    ids, mask = arguments.get("input_ids"), arguments.get("attention_mask")
    if mask is not None:
        return mask != 0
    if ids is not None and model.is_causal and model.setting("pad_token_id") not in (None, *model.eos_ids):
        return ids != model.pad_id
    text = arguments.get("inputs_embeds") if ids is None else ids
    return None if text is None else torch.ones(text.shape[:2], dtype=torch.bool, device=text.device)


def as_inputs(arguments: Mapping[str, Any]) -> Inputs:
    """Put the text first, since the first tensor sets the number of rows and `pixel_values` may have another."""
    text = {name: arguments[name] for name in TEXT_INPUTS if arguments.get(name) is not None}
    return Inputs((), text | dict(arguments))


def prompt_count(arguments: Mapping[str, Any]) -> int:
    return as_inputs(arguments).rows or 1


def has_separable_rows(model: LanguageModel, arguments: Mapping[str, Any]) -> bool:
    """Return whether axis 0 of every tensor is the rows. Images or their patches may be one list for the batch."""
    rows, ids = prompt_count(arguments), arguments.get("input_ids")
    others = {name: value for name, value in arguments.items() if name not in (*PER_TOKEN_INPUTS, "attention_mask")}
    tensors = [tensor for tensor in Inputs((), others).tensors if tensor.ndim]
    if any(len(tensor) != rows for tensor in tensors):
        return False
    if rows == 1 or not tensors:
        return True
    # There are as many images as rows, so each row has one unless some row has none.
    return all(ids is not None and len((ids == token).any(1).unique()) == 1 for token in model.placeholder_ids)
