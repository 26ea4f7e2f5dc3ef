"""Score given answers as the model's own `generate` would, and in one pass wherever that gives the same.

One pass is wrong for a model that lets a token see later ones, or that adds tokens of its own at each step, as XLNet
does. No setting tells those apart, so the two ways are compared once for each model and set of inputs.
"""

import math
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ModelError
from .._likelihoods.likelihood import IGNORED
from .._model.outputs import rounding
from .._model.trials import attempt
from .._runtime.seeds import generator
from .language_model import LanguageModel
from .prompts import Forced, token_order
from .recorder import Recorder, Scored, plain_decoding
from .scoring import in_one_pass

_TRIAL_TOKENS = 4
_LIMITS = ("eos_token_id", "stop_strings", "max_time", "max_length", "min_length", "min_new_tokens")

_VERDICTS: weakref.WeakKeyDictionary[nn.Module, dict[Any, bool]] = weakref.WeakKeyDictionary()


def teacher_forced(forced: Forced) -> Scored:
    """Each answer's scores after its prompt alone, whatever else is in the batch."""
    if _one_pass_holds(forced):
        parts = forced.batches()
        each = list(map(in_one_pass, parts))
    else:
        parts = forced.smallest_batches()
        each = list(map(_step_by_step, parts))
    if len(parts) == 1:
        return replace(each[0], answers=forced.answers)
    order, states = token_order(parts), [scored.states for scored in each if scored.states is not None]
    return Scored(
        forced.answers,
        torch.cat([scored.log_prob for scored in each])[order],
        torch.cat([scored.entropy for scored in each])[order],
        torch.cat(states)[order] if len(states) == len(each) else None,
    )


def require_one_pass(forced: Forced, wrapper: str) -> None:
    if not _one_pass_holds(forced):
        raise ModelError(
            f"The {wrapper} scores an answer in one causal pass, but one pass of {type(forced.model.core).__name__} "
            "does not give the probabilities that its generate does step by step. Pass the bare model. An encoder "
            "such as BERT needs is_decoder=True in its config."
        )


def _one_pass_holds(forced: Forced) -> bool:
    """It is taken to hold where the steps cannot be tried, and for the decoder of an encoder-decoder."""
    model = forced.model
    if not model.is_causal or model.has_its_own_loop:
        return True
    verdicts, key = _VERDICTS.setdefault(model.source, {}), frozenset(forced.arguments.kwargs)
    if key not in verdicts:
        verdict = attempt("write given tokens", lambda: _agrees_with_steps(forced.smallest_batches()[0]))
        if verdict is None:
            return True
        verdicts[key] = verdict
    return verdicts[key]


def _agrees_with_steps(forced: Forced) -> bool | None:
    model, length = forced.model, forced.padded_on_the_left()["attention_mask"].shape[1]
    if 0 < getattr(model.core.config, "max_position_embeddings", 0) < length + _TRIAL_TOKENS:
        return None
    trial = replace(forced, answers=_ordinary_tokens(model).expand(len(forced.answers), -1))
    steps, together = _step_by_step(trial), in_one_pass(trial)
    error = (steps.log_prob - together.log_prob).abs().mean()
    return not error > max(1e-4, rounding(model.module)) * (1 - steps.log_prob.mean()) / 2


def _ordinary_tokens(model: LanguageModel) -> Tensor:
    """A few tokens, the same on each call, of which none is padding or stands for an image."""
    special = {model.pad, *model.ends, *model.placeholders}
    drawn = torch.randperm(model.vocabulary, generator=generator(0, "trial"), device="cpu")
    tokens = [token for token in drawn[: _TRIAL_TOKENS + len(special)].tolist() if token not in special]
    return torch.tensor(tokens[:_TRIAL_TOKENS], device=model.device)


def _step_by_step(forced: Forced) -> Scored:
    """Run `generate`, and leave it no choice but the answers."""
    model, real = forced.model, forced.answers != IGNORED
    tokens = forced.answers.masked_fill(~real, model.pad)
    columns: Iterator[Tensor] = iter(tokens.T)

    def choose(scores: Tensor) -> Tensor:
        return torch.full_like(scores, -math.inf).scatter_(1, next(columns, tokens[:, -1])[:, None], 0)

    options = plain_decoding(model, forced.padded_on_the_left()) | dict.fromkeys(_LIMITS)
    options |= {"max_new_tokens": tokens.shape[1], "pad_token_id": model.pad}
    (recorder := Recorder(model)).run((), options, choose)
    if (scored := recorder.scored(tokens)) is None or not scored.answers.equal(tokens):
        raise ModelError(f"{type(model.core).__name__}.generate cannot be made to write given answers.")
    return Scored(forced.answers, scored.log_prob[real.flatten()], scored.entropy[real.flatten()], None)
