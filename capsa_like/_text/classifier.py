"""A prompted language model as a classifier, whose logits are the log-probabilities of given answers.

The module ends in one linear map, W h + (log p − W₀ h). Here h is what the model's head receives at the end of the
prompt, and W starts as W₀, the head's rows for the options' first tokens. So the output is log p, and a wrapper finds
an ordinary last layer on h. For options of one token, that layer is the part of the model's head that scores them.
"""

import copy
import importlib
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._errors import DataError, ModelError, OptionError, WrongTypeError
from .._kernel.decomposition import statistics_dtype
from .._likelihoods.likelihood import IGNORED
from .._model.functional_copy import full_tensors, functional_copy
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._wrappers.base import Wrapper
from .generate import clean_answers, token_ids, tokens_before_answers
from .generation import unpadded
from .language_model import LanguageModel, checked_length, intercepted, require_no_empty_prompt, require_tokenised
from .scoring import AnswerBatch, one_pass_matches_steps


@torch.no_grad()
def as_classifier(model: nn.Module, options: Sequence[Sequence[int]] | Mapping[str, Any] | Tensor) -> nn.Module:
    """Turn a Hugging Face language model into a classifier that chooses among given answers to a prompt.

    Its features are the hidden state at the end of the prompt, so [`wrap`][capsa_like.wrap], the rules and the monitor
    work as on any classifier. It reads each prompt once. Only a model without a plain key-value cache or without
    `position_ids`, such as Mamba or BLOOM, reads it again for each option if some have several tokens.

    Args:
        model: a causal or an encoder-decoder model. The classifier holds it as `.model`, and shares its weights.
        options: each answer's token ids, as lists or as a tokenizer's output. They may differ in length. None may
            begin another, which an end token after each prevents.

    Returns:
        A module that takes `input_ids` and `attention_mask`, padded on either side. It returns logits
        `(rows, options)`: the log-probability that the model's answer starts with each option.

    Example:
        ```python
        from transformers import GPT2Config, GPT2LMHeadModel

        gpt = GPT2LMHeadModel(GPT2Config(n_embd=16, n_layer=1, n_head=2)).eval()
        classifier = capsa_like.as_classifier(gpt, [[3763], [407, 1654]])  # " yes" and " not sure"
        print(classifier(torch.tensor([[3792, 340, 2081, 30]])).softmax(1))
        ```
    """
    if not isinstance(model, nn.Module) or isinstance(model, Wrapper):
        raise WrongTypeError(f"model must be a bare Hugging Face model, but it is a {type(model).__name__}.")
    lm = LanguageModel(model, {})
    return OptionClassifier(lm, _option_ids(lm, options))


class OptionClassifier(nn.Module):
    """What `as_classifier` returns."""

    options: Tensor
    """(options, tokens), padded with −100."""
    initial_weight: Tensor

    def __init__(self, lm: LanguageModel, options: Tensor):
        super().__init__()
        self.model, self.training = lm.original, lm.original.training
        self._head_name, head_weight = _find_head(lm)
        self.register_buffer("options", options)
        self.register_buffer("initial_weight", head_weight[options[:, 0].to(head_weight.device)].to(lm.device))
        self.weight = nn.Parameter(self.initial_weight.clone())
        self._is_causal, self._max_positions = lm.is_causal, lm.max_positions
        self._sets_positions, self._uses_cache = lm.gets_plain_position_ids, _can_use_cache(lm)
        self._cache_name = _cache_name(lm)
        self._n_tokens = lm.core.get_input_embeddings().weight.shape[0]
        pad_ids = [lm.pad_id, getattr(lm.core.config, "pad_token_id", None), *(lm.eos_ids if lm.is_causal else ())]
        self._pad_ids = [token for token in pad_ids if token is not None]
        if lm.is_causal:
            token = options[:1, :1]
            if not one_pass_matches_steps(AnswerBatch.of(lm, {"input_ids": token}, token, token)):
                raise ModelError(
                    f"One pass of {lm.name} does not give the probabilities that its generate does step by step. An "
                    "encoder such as BERT needs is_decoder=True in its config."
                )
        else:
            self._start_id = int(tokens_before_answers(lm, {}))

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        mask = self._checked_mask(input_ids, attention_mask)
        ids = input_ids.masked_fill(~mask, 0)
        in_training = {type(module) for module in self.model.modules() if module.training}
        model = functional_copy(self.model, train_mode=in_training, substitute=lambda name, tensor: tensor)
        is_multi_token = self.options.shape[1] > 1
        inputs, columns = self._inputs(ids, mask, ids[:, :0])
        log_p, states, output = self._run(model, inputs, columns, use_cache=is_multi_token and self._uses_cache)
        options = self.options.to(log_p.device)
        log_prob = log_p[:, 0, options[:, 0]]
        if is_multi_token:
            longer = (options[:, 1] != IGNORED).nonzero()[:, 0]
            cost = len(ids) * (ids.shape[1] * states.shape[2] + options.shape[1] * log_p.shape[2])
            for chunk in chunks(len(longer), cost=cost, budget=budgets.LARGE_CHUNK, device=ids.device):
                rest = self._continuation_log_prob(model, ids, mask, output, options[longer[chunk]])
                log_prob = log_prob.index_add(1, longer[chunk], rest)
        device, dtype = log_prob.device, log_prob.dtype
        features = states[:, 0].to(device, dtype)
        with torch.autocast(device.type, enabled=False):
            offset = log_prob - F.linear(features, self.initial_weight.to(device, dtype))
            return F.linear(features, self.weight.to(device, dtype), offset)

    def move_padding(self, values: Tensor, mask: Tensor) -> Tensor:
        """Put the padding on the left, where a cache needs it, or else on the right, where it shifts no token."""
        on_left = self._is_causal and self._uses_cache
        return values.gather(1, mask.int().argsort(dim=1, descending=not on_left, stable=True))

    def _checked_mask(self, ids: Tensor, mask: Tensor | None) -> Tensor:
        require_tokenised("input_ids", ids)
        require_tokenised("attention_mask", mask)
        if ids.ndim != 2 or ids.is_floating_point():
            raise DataError(f"input_ids must be integers (rows, tokens), not {ids.dtype} of shape {tuple(ids.shape)}.")
        if mask is None:
            if torch.isin(ids[:, [0, -1]], ids.new_tensor(self._pad_ids)).any():
                raise DataError("A prompt starts or ends with a token that may be padding. Pass attention_mask.")
            mask = torch.ones_like(ids)
        if mask.shape != ids.shape:
            raise DataError(f"attention_mask has shape {tuple(mask.shape)}, and input_ids {tuple(ids.shape)}.")
        mask = mask != 0
        require_no_empty_prompt(mask)
        if len(invalid := ids[mask & ((ids < 0) | (ids >= self._n_tokens))]):
            raise DataError(f"The token {int(invalid[0])} of input_ids is not among the model's {self._n_tokens:,}.")
        return mask

    def _inputs(self, ids: Tensor, mask: Tensor, fed: Tensor) -> tuple[dict[str, Any], Tensor]:
        """Return the keywords of a pass over prompts and the answers' tokens `fed`, and the columns to predict from.

        Those are the columns of `fed`, or if it has none, the prompt's last. They count from the end, since peft may
        put virtual tokens first.
        """
        columns = torch.arange(-max(1, fed.shape[1]), 0, device=ids.device).expand(len(ids), -1)
        if self._is_causal:
            ids, mask = torch.cat([ids, fed], 1), F.pad(mask, (0, fed.shape[1]), value=True)
        ids, mask = self.move_padding(ids, mask), self.move_padding(mask, mask).long()
        inputs = {"input_ids": ids, "attention_mask": mask}
        if not self._is_causal:
            return inputs | {"decoder_input_ids": F.pad(fed, (1, 0), value=self._start_id)}, columns
        if self._sets_positions:
            inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return inputs, columns - mask.flip(1).argmax(1, keepdim=True)

    def _continuation_log_prob(
        self, model: nn.Module, ids: Tensor, mask: Tensor, prompt_output: Any, options: Tensor
    ) -> Tensor:
        """Return the log-probability of the options' tokens after their first, (rows, options)."""
        rows = torch.arange(len(ids), device=ids.device).repeat_interleave(len(options))
        tokens = options.repeat(len(ids), 1)
        inputs, columns = self._inputs(ids[rows], mask[rows], tokens[:, :-1].clamp(min=0).to(ids.device))
        if self._uses_cache:
            if not self._is_causal:
                encoded = importlib.import_module("transformers.modeling_outputs").BaseModelOutput
                inputs |= {"input_ids": None, "encoder_outputs": encoded(prompt_output.encoder_last_hidden_state[rows])}
            for name in inputs.keys() & ({"input_ids", "position_ids"} if self._is_causal else {"decoder_input_ids"}):
                inputs[name] = inputs[name][:, -columns.shape[1] :]
            with _SharedTensors():
                inputs[self._cache_name] = copy.deepcopy(prompt_output[self._cache_name])
            inputs[self._cache_name].reorder_cache(rows)
        log_p = self._run(model, inputs, columns, use_cache=self._uses_cache)[0]
        log_prob = log_p.gather(2, tokens[:, 1:, None].clamp(min=0))[..., 0]
        return log_prob.masked_fill(tokens[:, 1:] == IGNORED, 0).sum(1).view(len(ids), len(options))

    def _run(
        self, model: nn.Module, inputs: dict[str, Any], columns: Tensor, *, use_cache: bool
    ) -> tuple[Tensor, Tensor, Any]:
        """Run the head only at `columns`, (rows, N). Return log p (rows, N, vocabulary), its inputs, and the output."""
        head, calls = model.get_submodule(self._head_name), []

        def at_columns(call: Callable[[Tensor], Tensor], states: Tensor) -> Tensor:
            rows = torch.arange(len(states), device=states.device)[:, None]
            calls.append(states[rows, columns.to(states.device)])
            return call(calls[-1])

        length = inputs["attention_mask"].shape[1]
        with intercepted(head, at_columns), checked_length(length, self._max_positions, "A prompt with an option"):
            output = model(**inputs, use_cache=use_cache, return_dict=True)
        if len(calls) != 1 or output.logits.shape[:-1] != columns.shape:
            raise ModelError(f"The logits of a {type(model).__name__} do not come from one call of {self._head_name}.")
        return output.logits.to(statistics_dtype(output.logits.dtype)).log_softmax(-1), calls[0], output


class _SharedTensors(TorchFunctionMode):
    """Makes `deepcopy` leave tensors as they are. It would refuse those that are part of a graph."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0] if func is Tensor.__deepcopy__ else func(*args, **(kwargs or {}))


def _option_ids(lm: LanguageModel, options: Any) -> Tensor:
    """Check that the options are answers of which at most one can be given, and pad them with −100."""
    is_text = isinstance(options, Sequence) and any(isinstance(row, str) for row in options)
    if is_text or callable(options):
        raise WrongTypeError(
            "options must be token ids, not text or a tokenizer. Pass tokenizer(texts, add_special_tokens=False)."
        )
    if isinstance(options, Mapping) and "input_ids" not in options:
        raise WrongTypeError("options must be lists of token ids or a tokenizer's output, but it has no input_ids.")
    try:
        ids = clean_answers(lm, token_ids(options), from_tokenizer=isinstance(options, Mapping))
    except DataError as error:
        raise OptionError(f"options must hold each answer's token ids, as in [[5], [6, 7]]. {error}") from None
    if len(ids) < 2:
        raise OptionError("A classifier needs at least two options.")
    for (first, i), (second, j) in pairwise(sorted((list(row), i) for i, row in enumerate(unpadded(ids)))):
        if first == second:
            raise OptionError(f"Options {i} and {j} have the same tokens, {first}. Reword one, or leave it out.")
        if first == second[: len(first)]:
            raise OptionError(
                f"Option {i}, {first}, begins option {j}, {second}, so it could never be the less likely. Append an "
                "end token to every option, such as tokenizer.eos_token_id."
            )
    return ids


def _find_head(lm: LanguageModel) -> tuple[str, Tensor]:
    """Return the name of the layer that gives the logits, and its weight in full, (vocabulary, D)."""
    head = lm.core.get_output_embeddings()
    for name, module in lm.module.named_modules():
        if module is head:
            for _, tensor in full_tensors(module):
                if tensor.ndim == 2 and tensor.is_floating_point() and len(tensor) >= lm.vocabulary_size:
                    return name, tensor
    raise ModelError(f"A {lm.name} has no language-model head in floating point. Leave lm_head unquantised.")


def _cache_name(lm: LanguageModel) -> str:
    return "cache" if lm.takes("cache") else "past_key_values"  # releases of transformers differ


def _can_use_cache(lm: LanguageModel) -> bool:
    """Return whether the model's state is only keys and values, in which padding moves no token's position."""
    if lm.has_custom_cache or getattr(lm.core, "_is_stateful", False) or hasattr(lm.module, "prompt_encoder"):
        return False
    if not lm.takes(_cache_name(lm)) or (lm.is_causal and not lm.gets_plain_position_ids):
        return False
    caches = importlib.import_module("transformers.cache_utils")
    layers = caches.DynamicCache(config=lm.core.config).layers
    return all(type(layer) in (caches.DynamicLayer, caches.DynamicSlidingWindowLayer) for layer in layers)
