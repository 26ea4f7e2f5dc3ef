"""Score given answers as the model's own `generate` would, and in one pass wherever that gives the same.

One pass is wrong for a model that lets a token see later ones, or that adds tokens of its own at each step, as XLNet
does. No setting tells those apart, so the two ways are compared once for each model and set of inputs.

Score given answers: under the model itself in one pass, and under a wrapper.
"""

import math
import weakref
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DataError, ModelError
from .._kernel.decomposition import log_softmax_and_entropy, of_chosen, statistics_dtype
from .._kernel.layout import gathered, in_chunks
from .._kernel.output import UncertaintyOutput, map_fields, with_fields
from .._likelihoods.classification import Categorical
from .._likelihoods.likelihood import IGNORED
from .._model.inputs import Inputs
from .._model.run import alike, rounding
from .._model.trials import attempt, checked_indices
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.randomness import generator
from .._wrappers.estimator import Estimator
from .language_model import LanguageModel
from .prompts import Forced, token_order
from .recorder import Recorder, Scored, plain_decoding


def in_one_pass(forced: Forced) -> Scored:
    """The head runs on a few positions at a time, unless the model's cannot be had without its trunk."""
    model, (inputs, predicts) = forced.model, forced.inputs()
    tokens = forced.answers[forced.answers != IGNORED]
    fits = predicts.shape[1] <= _most_tokens(model)
    found = attempt("run its head alone", lambda: _states(model, inputs, predicts), valid_inputs=fits)
    states, logits = found or (None, _last(_whole_logits(model, inputs, predicts.shape[1]), predicts))
    log_prob, entropy = logits.new_empty(2, len(tokens), dtype=statistics_dtype(logits.dtype)).unbind()
    for some in chunks(len(tokens), cost=logits.shape[1], budget=budgets.VOCABULARY_CHUNK):
        log_p, entropy[some] = log_softmax_and_entropy(logits[some] if states is None else model.logits(states[some]))
        log_prob[some] = log_p.gather(1, tokens[some, None])[:, 0]
    return Scored(forced.answers, log_prob, entropy, states)


def _most_tokens(model: LanguageModel) -> float:
    """As its config states. Only a model with learnt positions fails past them."""
    return getattr(model.core.config, "max_position_embeddings", None) or math.inf


def _whole_logits(model: LanguageModel, inputs: dict[str, Tensor], length: int) -> Tensor:
    if length <= (most := _most_tokens(model)):
        return model.module(**inputs).logits
    try:
        with checked_indices():
            return model.module(**inputs).logits
    except IndexError as error:
        raise DataError(f"A prompt with its answer has {length:,} tokens, and the model takes {most:,}.") from error


def _states(model: LanguageModel, inputs: dict[str, Tensor], predicts: Tensor) -> tuple[Tensor, Tensor] | None:
    """With the logits of one position, (1, C), on which the head alone agreed with the model."""
    found: list[Tensor] = []

    def watch(states: Tensor) -> Tensor:
        found.extend([_last(states, predicts), states[:1, -1]])
        return states[:, -1:]

    with model.watching_states(watch):
        logits = model.module(**inputs).logits
    if len(found) != 2:
        return None
    alone = model.logits(found[1])
    return (found[0], alone) if alike(logits[:1, -1].to(model.device), alone, rounding(model.module)) else None


def _last(values: Tensor, predicts: Tensor) -> Tensor:
    """A prompt of peft's virtual tokens comes before the positions of the input."""
    return values[:, -predicts.shape[1] :][predicts.to(values.device)].to(predicts.device)


def varies_the_head(estimator: Estimator) -> bool:
    """Whether its result follows from the decoder's states."""
    return estimator.fit is not None and estimator.method.is_tapped(estimator.fit)


def from_states(estimator: Estimator, model: LanguageModel, scored: Scored) -> UncertaintyOutput | None:
    """For the real tokens in turn. `None` if the head, run alone, does not give the model's own probabilities."""
    states, tokens = scored.states, scored.answers[scored.answers != IGNORED]
    if (
        states is None
        or (logits := attempt("run its head alone", lambda: model.logits(states[:1]), valid_inputs=True)) is None
    ):
        return None
    log_p, entropy = log_softmax_and_entropy(logits := logits.to(tokens.device))
    tolerance = max(1e-3, rounding(model.module) * float(logits[0, tokens[0]].abs() + 1))
    if (log_p[0, tokens[0]] - scored.log_prob[0]).abs() + (entropy[0] - scored.entropy[0]).abs() > tolerance:
        return None
    with estimator.calling(model.head_inputs(states[:1])) as fit:

        def some_tokens(some: slice) -> UncertaintyOutput:
            return _chosen(
                estimator, estimator.pipeline.by_position(model.head_inputs(states[some]), fit), tokens[some]
            )

        return in_chunks(some_tokens, len(tokens), cost=logits.numel(), budget=budgets.VOCABULARY_CHUNK)


def from_whole_passes(estimator: Estimator, forced: Forced) -> UncertaintyOutput:
    """For the real tokens in turn. Each row is a call of its own if it can be, so its draws ignore its batch."""

    def call_of(part: Forced) -> tuple[Inputs, Tensor]:
        inputs, predicts = part.inputs()
        predicts = predicts[:, int(predicts.any(0).int().argmax()) :]
        last = {"logits_to_keep": predicts.shape[1]} if part.model.takes("logits_to_keep") else {}
        return Inputs((), inputs | last), predicts

    def result_of(part: Forced) -> UncertaintyOutput:
        inputs, predicts = call_of(part)
        out = estimator.pipeline.by_position(inputs, fit)
        _require_next_tokens(estimator, out, predicts.shape[1])
        out = map_fields(lambda field: _last(field, predicts.to(field.device))[None], out)
        return _chosen(estimator, out, part.answers[part.answers != IGNORED])

    parts = forced.smallest_batches()
    with estimator.calling(call_of(parts[0])[0]) as fit:
        out, order = gathered(map(result_of, parts)), token_order(parts)
    return map_fields(lambda field: field[order], out)


def _require_next_tokens(estimator: Estimator, out: UncertaintyOutput, count: int) -> None:
    if out.task != Categorical.name or out.total.ndim != 2 or out.total.shape[1] < count:
        raise ModelError(
            f"To score text, the {estimator.name} must predict each next token, but it has task={out.task!r} and "
            f"outputs of shape {tuple(out.prediction.shape)}. Leave out task and output_fn."
        )


def _chosen(estimator: Estimator, out: UncertaintyOutput, tokens: Tensor) -> UncertaintyOutput:
    _require_next_tokens(estimator, out, len(tokens))
    return with_fields(
        of_chosen(out, tokens.to(out.total.device)).to(tokens.device), method=estimator.nest.name, extras={}
    )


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
