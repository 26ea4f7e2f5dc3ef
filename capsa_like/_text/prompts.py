"""Answers that the user gives, as token ids that are padded on the right with −100.

Prompts with given answers, as the arguments of a teacher-forced pass.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._data.batches import to_tensor
from .._errors import DataError, WrongTypeError
from .._likelihoods.likelihood import IGNORED
from .._model.inputs import Inputs, after_the_end
from .generation import unpadded
from .language_model import LanguageModel
from .recorder import Scored

_TEXT = ("input_ids", "inputs_embeds")
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids", "moe_mm_token_type_ids")
_FOR_EACH_TOKEN = (*_TEXT, *_TOKEN_TYPES, "position_ids", "cross_attention_mask")
_OF_THE_LOOP = ("use_cache", "return_dict", "labels", "logits_to_keep", "output_attentions", "output_hidden_states")


def require_tokenised(name: str, value: Any) -> None:
    if value is not None and not (isinstance(value, Tensor) and value.ndim >= 2 and value.numel()):
        found = f"has shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"is a {type(value).__name__}"
        raise (DataError if isinstance(value, Tensor) else WrongTypeError)(
            f"{name} must be a tensor with a row of tokens for each prompt, but it {found}. "
            'Pass **tokenizer(prompts, padding=True, return_tensors="pt").'
        )


def prompt_mask(model: LanguageModel, arguments: Mapping[str, Any]) -> Tensor | None:
    """Of the prompts, (rows, tokens). Without a mask, `generate` takes a causal model's own pad token for padding."""
    ids, mask = arguments.get("input_ids"), arguments.get("attention_mask")
    if mask is not None:
        return mask != 0
    if ids is not None and model.is_causal and model.setting("pad_token_id") not in (None, *model.ends):
        return ids != model.pad
    like = arguments.get("inputs_embeds") if ids is None else ids
    return None if like is None else torch.ones(like.shape[:2], dtype=torch.bool, device=like.device)


def require_prompts(model: LanguageModel, arguments: Mapping[str, Any], *, continued: bool) -> None:
    """`continued`: the model is to write on from the last column."""
    for name in ("input_ids", "inputs_embeds", "attention_mask"):
        require_tokenised(name, arguments.get(name))
    if (real := prompt_mask(model, arguments)) is None:
        return
    if rows := real.any(1).logical_not().nonzero()[:, 0].tolist():
        raise DataError(f"The prompt of row {rows[0]} is empty: it is all padding. Leave it out, or give it a token.")
    short, ids = ~real[:, -1], arguments.get("input_ids")
    if ids is not None and arguments.get("attention_mask") is None and not (ids[:, -1] == model.pad).all():
        short |= ids[:, -1] == model.pad
    if model.is_causal and ids is not None and arguments.get("attention_mask") is None and real.all():
        leading = (ids == model.pad).cummin(1).values.sum(1)
        if leading.max() > max(1, int(leading.min())):
            raise DataError("The prompts are padded with the end token, so only a mask tells. Pass attention_mask.")
    if model.is_causal and continued and short.any():
        raise DataError(
            f"Row {int(short.nonzero()[0])} is padded on the right, so a causal model would write on from padding. "
            'Set tokenizer.padding_side = "left", and pass its attention_mask.'
        )


def prompt_count(arguments: Mapping[str, Any]) -> int:
    return _text_first(arguments).rows or 1


def has_separable_rows(model: LanguageModel, arguments: Mapping[str, Any]) -> bool:
    """Whether axis 0 of every tensor is the rows. Images, or their patches, come in one list for the whole batch."""
    rows, ids = prompt_count(arguments), arguments.get("input_ids")
    others = {name: value for name, value in arguments.items() if name not in (*_FOR_EACH_TOKEN, "attention_mask")}
    tensors = [tensor for tensor in Inputs((), others).tensors if tensor.ndim]
    if any(len(tensor) != rows for tensor in tensors):
        return False
    if rows == 1 or not tensors:
        return True
    # There are as many images as rows, so each row has one unless some row has none.
    return all(ids is not None and len((ids == token).any(1).unique()) == 1 for token in model.placeholders)


def _text_first(arguments: Mapping[str, Any]) -> Inputs:
    """The first tensor tells the number of rows, and `pixel_values` may have another."""
    return Inputs((), {name: arguments[name] for name in _TEXT if arguments.get(name) is not None} | dict(arguments))


@dataclass(frozen=True)
class Forced:
    model: LanguageModel
    arguments: Inputs
    """Those of the prompts that the model's `forward` takes."""
    first_tokens: Tensor
    """The tokens (answers, length) that an encoder-decoder's decoder starts from."""
    answers: Tensor
    """A prompt may have several, one after another."""
    rows: list[int]
    """Which of all the answers these are."""

    @classmethod
    def of(cls, model: LanguageModel, arguments: Mapping[str, Any], first_tokens: Tensor, answers: Tensor) -> "Forced":
        """Everything moves to the model's device."""
        kept = {name: value for name, value in arguments.items() if value is not None and name not in _OF_THE_LOOP}
        kept.pop("decoder_input_ids", None)
        if model.is_causal and not kept.keys() & _TEXT:
            kept["input_ids"] = first_tokens
        inputs = _text_first(kept)
        inputs.require_no_cache()
        first_tokens = first_tokens.to(model.device).repeat_interleave(len(answers) // len(first_tokens), 0)
        inputs = inputs.map(lambda tensor: tensor.to(model.device))
        return cls(model, inputs, first_tokens, answers.to(model.device), list(range(len(answers))))

    def batches(self) -> list["Forced"]:
        """As few as can be, in each of which every prompt has one answer."""
        count = len(self.answers) // (self.arguments.rows or 1)
        if count == 1:
            return [self]
        if has_separable_rows(self.model, self.arguments.kwargs):
            return [replace(self, arguments=self.arguments.select([row // count for row in range(len(self.answers))]))]
        return [self._part(self.arguments, slice(first, None, count)) for first in range(count)]

    def smallest_batches(self) -> list["Forced"]:
        """Each answer alone, unless nothing tells which images are whose."""
        if not has_separable_rows(self.model, self.arguments.kwargs):
            return self.batches()
        count = len(self.answers) // (self.arguments.rows or 1)
        prompts = [self.arguments.select(slice(row, row + 1)) for row in range(self.arguments.rows or 1)]
        return [self._part(prompts[row // count], slice(row, row + 1)) for row in range(len(self.answers))]

    def _part(self, arguments: Inputs, some: slice) -> "Forced":
        answers = self.answers[some]
        answers = answers[:, : int((answers != IGNORED).sum(1).max())]
        return Forced(self.model, arguments, self.first_tokens[some], answers, self.rows[some])

    def padded_on_the_left(self) -> dict[str, Any]:
        """A causal model's prompts as `generate` takes them, with as little padding as can be."""
        kwargs = dict(self.arguments.kwargs)
        real = prompt_mask(self.model, kwargs)
        assert real is not None
        order = real.int().argsort(dim=1, stable=True)[:, -int(real.sum(1).max()) :]
        rows = torch.arange(len(real), device=real.device)[:, None]
        for name in kwargs.keys() & _FOR_EACH_TOKEN:
            kwargs[name] = kwargs[name].expand(len(real), *kwargs[name].shape[1:])[rows, order]
        return kwargs | {"attention_mask": real[rows, order].long()}

    def inputs(self) -> tuple[dict[str, Any], Tensor]:
        """For one of `batches`: the call's keywords, and which of the decoder's positions predict a token of an answer.

        Padding moves to the right, where no causal model can see it, and so each row gets what it would alone.
        """
        model, own, given = self.model, dict(self.arguments.kwargs), self.answers != IGNORED
        tokens, real = self.answers.masked_fill(~given, model.pad)[:, :-1], prompt_mask(model, own)
        if not model.is_causal:
            if real is not None and not real.all() and own.keys() & {"input_ids", "inputs_embeds"} and len(real) == 1:
                own |= {name: own[name][real][None] for name in (*_FOR_EACH_TOKEN, "attention_mask") if name in own}
            if (mask := own.get("decoder_attention_mask")) is not None:
                own["decoder_attention_mask"] = _padded_to(mask, self.first_tokens.shape[1], tokens.shape[1])
            own["decoder_input_ids"] = torch.cat([self.first_tokens, tokens], 1)
            predicts = torch.cat([torch.zeros_like(self.first_tokens[:, 1:], dtype=torch.bool), given], 1)
            return own | {"use_cache": False}, predicts
        assert real is not None
        seen = torch.cat([real, given[:, 1:]], 1)
        order = seen.int().argsort(dim=1, descending=True, stable=True)[:, : int(seen.sum(1).max())]
        rows, last = torch.arange(len(seen), device=seen.device)[:, None], real.cumsum(1).argmax(1, keepdim=True)
        for name in own.keys() & _FOR_EACH_TOKEN:
            more = self._continued(name, own[name].expand(len(seen), *own[name].shape[1:])[rows, last], tokens)
            own[name] = torch.cat([own[name].expand(len(seen), *own[name].shape[1:]), more], 1)[rows, order]
        own["attention_mask"] = (seen := seen[rows, order]).long()
        if model.counts_positions and "position_ids" not in own:  # RoBERTa's `forward` would start elsewhere
            own["position_ids"] = seen.long().cumsum(1) - 1
        return own | {"use_cache": False}, seen & (seen.cumsum(1) >= real.sum(1, keepdim=True))

    def _continued(self, name: str, last: Tensor, tokens: Tensor) -> Tensor:
        if name == "input_ids":
            return tokens.to(last.dtype)
        if name == "inputs_embeds":
            return self.model.core.get_input_embeddings()(tokens)
        if name == "position_ids":
            return last + torch.ones_like(tokens).cumsum(1)
        return self.model.for_a_new_token(name, last).expand(*tokens.shape, *last.shape[2:])


def token_order(parts: list[Forced]) -> Tensor:
    """The index that takes the parts' real tokens, joined, to the order of all the answers."""
    rows = [part.answers.new_tensor(part.rows).repeat_interleave((part.answers != IGNORED).sum(1)) for part in parts]
    return torch.cat(rows).argsort(stable=True)


def _padded_to(mask: Tensor, first: int, more: int) -> Tensor:
    """The decoder's mask, with the start token that `generate` adds, and the answer."""
    return torch.nn.functional.pad(mask, (first - mask.shape[1], more), value=1)


_ONLY_NEW = "Pass only the new tokens, such as gen.answers."


def read_answers(model: LanguageModel, raw: Tensor, vocabulary: int, *, from_tokenizer: bool) -> Tensor:
    """`raw` comes from `token_ids`."""
    answers = raw.to(model.device)
    if answers.ndim != 2 or not len(answers) or answers.is_floating_point():
        raise DataError(
            f"answers must have a row of token ids for each prompt, but it is {answers.dtype} of shape "
            f"{tuple(answers.shape)}."
        )
    answers = answers.long()
    real = answers != IGNORED
    if len(wrong := answers[real & ((answers < 0) | (answers >= vocabulary))]):
        raise DataError(f"The token {int(wrong[0])} of answers is not among the model's {vocabulary:,}. Pad with -100.")
    is_end = torch.isin(answers, answers.new_tensor(model.ends))
    filling = (~real | (answers == model.pad) | is_end).flip(1).cummin(1).values.flip(1)
    real &= ~(filling & after_the_end(is_end & filling))  # a tokenizer's own padding
    if model.pad in model.ends:  # or before the answer, as nothing can follow that token
        real &= filling | ~(~real | (answers == model.pad)).cummin(1).values
    if model.is_causal and from_tokenizer:  # a tokenizer's start token, which belongs before the prompt
        starts = real & (real.cumsum(1) == 1) & (answers == model.setting("bos_token_id", IGNORED))
        real &= ~(starts & starts.any(1).all() & (real.sum(1, keepdim=True) > 1))
    if rows := real.any(1).logical_not().nonzero()[:, 0].tolist():
        raise DataError(f"The answer of row {rows[0]} has no token. An empty answer is the model's end token alone.")
    order = real.int().argsort(dim=1, descending=True, stable=True)[:, : int(real.sum(1).max())]
    return answers.masked_fill(~real, IGNORED).gather(1, order)


def token_ids(given: Any) -> Tensor:
    if isinstance(given, Mapping) and "labels" in given:
        return token_ids(given["labels"])
    given = given.tolist() if hasattr(given, "iloc") and given.ndim == 1 else given
    if isinstance(given, Mapping):
        ids, mask = token_ids(given["input_ids"]), given.get("attention_mask")
        return ids if mask is None else ids.masked_fill(token_ids(mask) != 1, IGNORED)
    if isinstance(given, str) or (isinstance(given, Sequence) and any(isinstance(row, str) for row in given)):
        raise WrongTypeError("answers must be token ids, not text. Pass tokenizer(text_target=answers).")
    if isinstance(given, Sequence) and given and all(hasattr(row, "__len__") for row in given):
        rows = [to_tensor(row, "The answers") if len(row) else torch.zeros(0, dtype=torch.long) for row in given]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    return to_tensor(given, "The answers")


def require_no_prompt(model: LanguageModel, answers: Tensor, prompts: Tensor, real: Any, raw: Tensor) -> None:
    """Whole sequences, or a trainer's labels, would be scored as if the model had said its prompt again.

    A model may do just that. So it takes more to refuse: the prompts' padding, or several answers that all go on to
    other text.
    """
    each = [row[own].tolist() for row, own in zip(prompts, real & (prompts != model.pad), strict=True)] * (
        len(answers) // len(prompts)
    )
    pairs = list(zip(each, unpadded(answers.masked_fill(answers == model.pad, IGNORED)), strict=True))
    echo = all(prompt in (answer[: len(prompt)], prompt[:1] + answer[: len(prompt) - 1]) for prompt, answer in pairs)
    rests = [
        ([token for token in answer[len(prompt) :] if token not in model.ends], prompt) for prompt, answer in pairs
    ]
    goes_on = len(pairs) > 1 and all(rest != (prompt * len(rest))[: len(rest)] for rest, prompt in rests)
    raw = raw.to(prompts.device)
    with_padding = not real.all() and raw[:, : prompts.shape[1]].equal(prompts.to(raw.dtype))
    labels = raw.shape == prompts.shape and (raw[:, 0] == IGNORED).all() and (raw == prompts)[raw != IGNORED].all()
    if ((echo and goes_on) or with_padding or labels) and len(prompts[real].unique()) > 2:
        raise DataError(f"answers repeats input_ids, which must hold the prompts alone. {_ONLY_NEW}")


def require_no_filling(model: LanguageModel, scored: Scored, start: Tensor, vocabulary: int) -> None:
    """A pad token at an edge, or a start token in front, is not the answer's own if the model all but rules it out."""
    real = scored.answers != IGNORED
    unlikely = torch.zeros_like(real).masked_scatter(real, scored.log_prob < -math.log(max(1000, vocabulary)))
    edges = (real.sum(1, keepdim=True) - 1) * torch.arange(2, device=real.device)
    first = model.setting("bos_token_id", IGNORED) if model.is_causal else start[:, 0]
    if (unlikely[:, 0] & real[:, 1:].any(1) & (scored.answers[:, 0] == first)).all():
        raise DataError(
            f"answers begins with the model's start token. {_ONLY_NEW} Tokenise with add_special_tokens=False."
        )
    if model.pad not in model.ends and (unlikely & (scored.answers == model.pad)).gather(1, edges).any():
        raise DataError("Some answers begin or end in the pad token. Pad with -100, or pass the tokenizer's output.")
