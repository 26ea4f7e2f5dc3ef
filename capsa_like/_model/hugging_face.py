"""What the models of Hugging Face and PEFT take for granted. None of it needs those packages."""

import copy
import functools
import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import DataError
from .._likelihoods.likelihood import IGNORED
from .inputs import Inputs


def core_of(model: Any) -> Any:
    """The model inside a PEFT model, or else itself."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def is_causal(model: nn.Module) -> bool:
    return any(kind.__name__.endswith(("ForCausalLM", "LMHeadModel")) for kind in type(model).__mro__)


def keep_weights(state: dict[str, Any]) -> None:
    """Given the attributes of a copy of a module, stop it from writing to the weights that it shares.

    RWKV divides some in place on its first call in eval mode, and notes that in the module alone. So every new copy
    would divide them again. Without that, it computes the same function.
    """
    if state.get("layers_are_rescaled") is False:
        state["config"] = copy.copy(state["config"])
        state["config"].rescale_every = 0


def after_the_end(ends: Tensor) -> Tensor:
    """Given where the end tokens are, (rows, tokens): the places that follow a row's first."""
    return ends.cumsum(1) > ends.long()


class Conventions:
    """What a model's own `forward`, given the labels, or its `generate` would add to a batch."""

    def __init__(self, model: nn.Module, *, labelled: bool):
        self._config: Any = getattr(model, "config", None)
        # An encoder-decoder makes its decoder's inputs from the labels, which are not passed on to it.
        self._shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        if (
            self._shift is None
            and getattr(self._config, "is_encoder_decoder", False)
            and getattr(model, "lm_head", None)
        ):
            self._shift = functools.partial(_shifted_right, self._config)
        # A causal model's `forward` counts padding among the positions, where its `generate` does not.
        core = core_of(model)
        self._numbers_tokens = (
            labelled and is_causal(core) and "position_ids" in inspect.signature(core.forward).parameters
        )

    def applied(
        self, inputs: Inputs, targets: Tensor | None, device: torch.device, name: str
    ) -> tuple[Inputs, Tensor | None]:
        named, mask = dict(inputs.kwargs), inputs.kwargs.get("attention_mask")
        if self._shift and targets is not None:
            if not {"decoder_input_ids", "decoder_inputs_embeds"} & named.keys():
                named["decoder_input_ids"] = self._shift(targets.to(device))
            targets = _without_filling(self._config, targets)
        if self._shift and "input_ids" in named and not any(key.startswith("decoder_") for key in named):
            raise DataError(
                f"An encoder-decoder needs the answers too, and {name} has none. Pass labels, as "
                "tokenizer(prompts, text_target=answers) gives them."
            )
        if self._numbers_tokens and isinstance(mask, Tensor) and mask.ndim == 2 and not mask[:, 0].all():
            named.setdefault("position_ids", (mask.long().cumsum(1) - 1).clamp(min=0))
        return Inputs(inputs.args, named), targets


def _without_filling(config: Any, labels: Tensor) -> Tensor:
    """A tokenizer pads labels with its pad token. Those that follow the end token are no targets."""
    pad, end = getattr(config, "pad_token_id", None), getattr(config, "eos_token_id", None)
    if not isinstance(pad, int) or end is None or labels.ndim != 2:
        return labels
    return labels.masked_fill((labels == pad) & after_the_end(torch.isin(labels, labels.new_tensor(end))), IGNORED)


def _shifted_right(config: Any, labels: Tensor) -> Tensor:
    tokens = F.pad(labels[:, :-1], (1, 0), value=config.decoder_start_token_id)
    return tokens.masked_fill(tokens == IGNORED, config.pad_token_id)
