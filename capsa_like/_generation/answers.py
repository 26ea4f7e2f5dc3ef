"""Answers that the user gives, as token ids that are padded on the right with −100."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._data.arrays import to_tensor
from .._errors import DataError, WrongTypeError
from .._likelihoods.likelihood import IGNORED
from .._model.hugging_face import after_the_end
from .._text.generation import unpadded
from .language_model import LanguageModel
from .recorder import Scored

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
