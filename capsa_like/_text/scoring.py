"""Score given answers by teacher forcing, under the bare model and under a wrapper.

One pass over a prompt and its answer usually gives the probabilities that `generate` does step by step. It does not for
a model that lets a token see later ones, or that adds tokens of its own at each step, as XLNet does. No setting tells
those apart, so the two ways are compared once for each model and set of input names.

Results are flat: P counts the real tokens of all answers, row after row, and C the vocabulary. The trunk is the
model's decoder, whose hidden states are (P, D). The head is all that follows it, up to the logits.
"""

import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import ModelError
from .._kernel.decomposition import at_chosen_tokens, log_softmax_and_entropy, statistics_dtype
from .._kernel.layout import concatenate_stream, in_chunks
from .._kernel.output import UncertaintyOutput, map_fields, with_fields
from .._likelihoods.classification import Categorical
from .._likelihoods.likelihood import IGNORED
from .._model.inputs import Inputs
from .._model.run import nearly_equal, rounding_tolerance
from .._model.trials import try_or_none
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.randomness import generator
from .._wrappers.estimator import Estimator
from .constraints import Allowed, TokenSet, as_mask, at_positions, restricted, sets_of_rows
from .language_model import (
    PER_TOKEN_INPUTS,
    TEXT_INPUTS,
    LanguageModel,
    as_inputs,
    checked_length,
    has_separable_rows,
    prompt_mask,
    unpadding_index,
)
from .recorder import Recorder, TokenScores

_TRIAL_TOKENS = 4
_OUTPUT_OPTIONS = ("use_cache", "return_dict", "labels", "logits_to_keep", "output_attentions", "output_hidden_states")
_STOPPING_OPTIONS = ("eos_token_id", "stop_strings", "max_time", "max_length", "min_length", "min_new_tokens")

_ONE_PASS_CACHE: weakref.WeakKeyDictionary[nn.Module, dict[frozenset[str], bool]] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class AnswerBatch:
    """Prompts with the answers that are to be scored, on the model's device."""

    model: LanguageModel
    prompts: Inputs  # keywords of the model's `forward`
    first_tokens: Tensor  # (answers, length): what the decoder starts from
    answers: Tensor  # (answers, tokens), padded with −100. A prompt may have several, one after another
    rows: list[int]  # each answer's row in the batch that this was split from

    @classmethod
    def of(cls, model: LanguageModel, arguments: Mapping[str, Any], first_tokens: Tensor, answers: Tensor) -> Self:
        dropped = (*_OUTPUT_OPTIONS, "decoder_input_ids")
        kwargs = {name: value for name, value in arguments.items() if value is not None and name not in dropped}
        if model.is_causal and not kwargs.keys() & TEXT_INPUTS:
            kwargs["input_ids"] = first_tokens
        prompts = as_inputs(kwargs)
        prompts.require_no_cache()
        prompts = prompts.map(lambda tensor: tensor.to(model.device))
        first_tokens = first_tokens.to(model.device).repeat_interleave(len(answers) // len(first_tokens), 0)
        return cls(model, prompts, first_tokens, answers.to(model.device), list(range(len(answers))))

    @property
    def answers_per_prompt(self) -> int:
        return len(self.answers) // (self.prompts.rows or 1)

    def paired_batches(self) -> list["AnswerBatch"]:
        """Split into as few batches as can be, in each of which every prompt has one answer."""
        count = self.answers_per_prompt
        if count == 1:
            return [self]
        if has_separable_rows(self.model, self.prompts.kwargs):
            return [replace(self, prompts=self.prompts.select([row // count for row in range(len(self.answers))]))]
        return [self._subset(self.prompts, slice(first, None, count)) for first in range(count)]

    def single_rows(self) -> list["AnswerBatch"]:
        """Split into one batch for each answer, or as `paired_batches` if nothing tells which images are whose."""
        if not has_separable_rows(self.model, self.prompts.kwargs):
            return self.paired_batches()
        count = self.answers_per_prompt
        prompts = [self.prompts.select(slice(row, row + 1)) for row in range(self.prompts.rows or 1)]
        return [self._subset(prompts[row // count], slice(row, row + 1)) for row in range(len(self.answers))]

    def _subset(self, prompts: Inputs, rows: slice) -> "AnswerBatch":
        answers = self.answers[rows]
        answers = answers[:, : int((answers != IGNORED).sum(1).max())]
        return AnswerBatch(self.model, prompts, self.first_tokens[rows], answers, self.rows[rows])

    def left_padded_prompts(self) -> dict[str, Any]:
        """Return a causal model's prompts as `generate` takes them, with as little padding as can be."""
        kwargs = dict(self.prompts.kwargs)
        mask = prompt_mask(self.model, kwargs)
        assert mask is not None
        rows = torch.arange(len(mask), device=mask.device)[:, None]
        columns = unpadding_index(mask, left=True)
        for name in kwargs.keys() & PER_TOKEN_INPUTS:
            kwargs[name] = kwargs[name].expand(len(mask), *kwargs[name].shape[1:])[rows, columns]
        return kwargs | {"attention_mask": mask[rows, columns].long()}

    def forward_inputs(self) -> tuple[dict[str, Any], Tensor]:
        """Return the keywords of a teacher-forced pass, and which decoder positions predict a token of an answer.

        Every prompt must have one answer. The mask of positions is (rows, positions).
        """
        kwargs, answer_mask = dict(self.prompts.kwargs, use_cache=False), self.answers != IGNORED
        fed_tokens = self.answers.masked_fill(~answer_mask, self.model.pad_id)[:, :-1]  # the last is only predicted
        if self.model.is_causal:
            return self._causal_inputs(kwargs, fed_tokens, answer_mask)
        return self._encoder_decoder_inputs(kwargs, fed_tokens, answer_mask)

    def _encoder_decoder_inputs(
        self, kwargs: dict[str, Any], fed_tokens: Tensor, answer_mask: Tensor
    ) -> tuple[dict[str, Any], Tensor]:
        """Feed the answers to the decoder. A single prompt loses its padding."""
        mask = prompt_mask(self.model, kwargs)
        if mask is not None and len(mask) == 1 and not mask.all() and kwargs.keys() & TEXT_INPUTS:
            for name in kwargs.keys() & {*PER_TOKEN_INPUTS, "attention_mask"}:
                kwargs[name] = kwargs[name][mask][None]
        n_first = self.first_tokens.shape[1]
        if (decoder_mask := kwargs.get("decoder_attention_mask")) is not None:
            widths = n_first - decoder_mask.shape[1], fed_tokens.shape[1]  # for the start token and the answer
            kwargs["decoder_attention_mask"] = F.pad(decoder_mask, widths, value=1)
        kwargs["decoder_input_ids"] = torch.cat([self.first_tokens, fed_tokens], 1)
        return kwargs, torch.cat([answer_mask.new_zeros(len(answer_mask), n_first - 1), answer_mask], 1)

    def _causal_inputs(
        self, kwargs: dict[str, Any], fed_tokens: Tensor, answer_mask: Tensor
    ) -> tuple[dict[str, Any], Tensor]:
        """Append the answers, and move all padding to the right, where no causal model can see it."""
        in_prompt = prompt_mask(self.model, kwargs)
        assert in_prompt is not None
        mask = torch.cat([in_prompt, answer_mask[:, 1:]], 1)
        rows = torch.arange(len(mask), device=mask.device)[:, None]
        columns = unpadding_index(mask)
        last_column = in_prompt.cumsum(1).argmax(1, keepdim=True)
        for name in kwargs.keys() & PER_TOKEN_INPUTS:
            values = kwargs[name].expand(len(mask), *kwargs[name].shape[1:])
            appended = self.model.extend_input(name, values[rows, last_column], fed_tokens)
            kwargs[name] = torch.cat([values, appended], 1)[rows, columns]
        mask = mask[rows, columns]
        kwargs["attention_mask"] = mask.long()
        if self.model.gets_plain_position_ids:  # RoBERTa's `forward` would start counting elsewhere
            kwargs.setdefault("position_ids", mask.long().cumsum(1) - 1)
        return kwargs, mask & (mask.cumsum(1) >= in_prompt.sum(1, keepdim=True))


def teacher_force(batch: AnswerBatch, allowed: Allowed | None = None) -> TokenScores:
    """Score each answer under the bare model, as it would be after its prompt alone, whatever else is in the batch."""
    if one_pass_matches_steps(batch):
        parts = batch.paired_batches()
        results = [_score_in_one_pass(part, sets_of_rows(allowed, part.rows)) for part in parts]
    elif allowed is not None:
        raise ModelError(
            f"Under a constraint, {batch.model.name} cannot be scored in a batch. Write one answer a call."
        )
    else:
        parts = batch.single_rows()
        results = [_score_step_by_step(part) for part in parts]
    if len(parts) == 1:
        return replace(results[0], answers=batch.answers)
    order, states = _token_order(parts), [scores.states for scores in results if scores.states is not None]
    return TokenScores(
        batch.answers,
        torch.cat([scores.log_prob for scores in results])[order],
        torch.cat([scores.entropy for scores in results])[order],
        torch.cat(states)[order] if len(states) == len(results) else None,
    )


def _token_order(parts: list[AnswerBatch]) -> Tensor:
    """Return the index that puts the parts' concatenated tokens back in the order of the batch they were split from."""
    rows = [part.answers.new_tensor(part.rows).repeat_interleave((part.answers != IGNORED).sum(1)) for part in parts]
    return torch.cat(rows).argsort(stable=True)


def _score_in_one_pass(batch: AnswerBatch, allowed: Sequence[TokenSet] = ()) -> TokenScores:
    """Run the trunk once and the head on a few positions at a time. If they cannot be split, hold all the logits."""
    model, tokens = batch.model, batch.answers[batch.answers != IGNORED]
    inputs, positions = batch.forward_inputs()
    fits = positions.shape[1] <= model.max_positions
    split = try_or_none("run its head alone", lambda: _run_trunk(model, inputs, positions), valid_inputs=fits)
    states: Tensor | None = None
    if split is not None:
        states, logits = split
    else:
        with checked_length(positions.shape[1], model.max_positions, "A prompt with its answer"):
            logits = model.module(**inputs).logits
        logits = _select(logits, positions)
    log_prob, entropy = logits.new_empty(2, len(tokens), dtype=statistics_dtype(logits.dtype)).unbind()
    for chunk in chunks(len(tokens), cost=logits.shape[1], budget=budgets.VOCABULARY_CHUNK, device=logits.device):
        chunk_logits = logits[chunk] if states is None else model.head_logits(states[chunk])
        if allowed:
            chunk_logits = chunk_logits.masked_fill(~as_mask(allowed[chunk], chunk_logits), -torch.inf)
        log_p, entropy[chunk] = log_softmax_and_entropy(chunk_logits)
        log_prob[chunk] = log_p.gather(1, tokens[chunk, None])[:, 0]
    return TokenScores(batch.answers, log_prob, entropy, states)


def _run_trunk(model: LanguageModel, inputs: dict[str, Tensor], positions: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the hidden states (P, D) and one position's logits (1, C), or `None` if the head differs when alone."""
    calls: list[tuple[Tensor, Tensor]] = []

    def on_states(states: Tensor) -> Tensor:
        calls.append((_select(states, positions), states[:1, -1]))
        return states[:, -1:]

    with model.hook_states(on_states):
        expected = model.module(**inputs).logits[:1, -1].to(model.device)
    if len(calls) != 1:
        return None
    states, last_state = calls[0]
    logits = model.head_logits(last_state)
    return (states, logits) if nearly_equal(expected, logits, rounding_tolerance(model.module)) else None


def _select(values: Tensor, positions: Tensor) -> Tensor:
    """Pick the masked positions as (P, ...). They count from the end, since peft may put virtual tokens first."""
    return values[:, -positions.shape[1] :][positions.to(values.device)].to(positions.device)


def _score_step_by_step(batch: AnswerBatch) -> TokenScores:
    """Run `generate`, and leave it no choice but the answers."""
    model, mask = batch.model, batch.answers != IGNORED
    tokens = batch.answers.masked_fill(~mask, model.pad_id)
    columns = iter(tokens.split(1, 1))
    options = batch.left_padded_prompts() | dict.fromkeys(_STOPPING_OPTIONS)
    options |= {"max_new_tokens": tokens.shape[1], "pad_token_id": model.pad_id}
    recorder = Recorder(model)
    recorder.run((), options, lambda _: next(columns, tokens[:, -1:]))
    scores = recorder.trace(tokens)
    if scores is None or not scores.answers.equal(tokens):
        raise ModelError(f"{model.name}.generate cannot be made to write given answers.")
    return TokenScores(batch.answers, scores.log_prob[mask.flatten()], scores.entropy[mask.flatten()], None)


def require_one_pass(batch: AnswerBatch, wrapper_name: str) -> None:
    if not one_pass_matches_steps(batch):
        raise ModelError(
            f"The {wrapper_name} scores an answer in one causal pass, but one pass of {batch.model.name} "
            "does not give the probabilities that its generate does step by step. Pass the bare model. An encoder "
            "such as BERT needs is_decoder=True in its config."
        )


def one_pass_matches_steps(batch: AnswerBatch) -> bool:
    """Look up or try whether one pass is right. It is assumed for an encoder-decoder, and where it cannot be tried."""
    model = batch.model
    if not model.is_causal or model.has_custom_generate:
        return True
    cache, key = _ONE_PASS_CACHE.setdefault(model.original, {}), frozenset(batch.prompts.kwargs)
    if key not in cache:
        matches = try_or_none("write given tokens", lambda: _compare_with_steps(batch.single_rows()[0]))
        if matches is None:
            return True
        cache[key] = matches
    return cache[key]


def _compare_with_steps(batch: AnswerBatch) -> bool | None:
    """Return whether both ways score a few fixed, ordinary tokens alike, or `None` if the context has no room."""
    model = batch.model
    if 0 < model.max_positions < batch.left_padded_prompts()["attention_mask"].shape[1] + _TRIAL_TOKENS:
        return None
    special = {model.pad_id, *model.eos_ids, *model.placeholder_ids}
    shuffled = torch.randperm(model.vocabulary_size, generator=generator(0, "trial"), device="cpu")
    tokens = [token for token in shuffled[: _TRIAL_TOKENS + len(special)].tolist() if token not in special]
    trial = replace(batch, answers=torch.tensor([tokens[:_TRIAL_TOKENS]] * len(batch.answers), device=model.device))
    stepwise, one_pass = _score_step_by_step(trial).log_prob, _score_in_one_pass(trial).log_prob
    tolerance = max(1e-4, rounding_tolerance(model.module)) * (1 - stepwise.mean()) / 2
    return not (stepwise - one_pass).abs().mean() > tolerance


def varies_only_head(estimator: Estimator) -> bool:
    """Return whether the wrapper's result follows from the trunk's hidden states, as in a last-layer Laplace."""
    return estimator.fit is not None and estimator.method.exposes_features(estimator.fit)


def uncertainty_from_states(
    estimator: Estimator, model: LanguageModel, scores: TokenScores
) -> UncertaintyOutput | None:
    """Run the wrapper on the head alone. Return `None` if that head does not give the recorded probabilities."""
    states, tokens = scores.states, scores.answers[scores.answers != IGNORED]
    if states is None:
        return None
    logits = try_or_none("run its head alone", lambda: model.head_logits(states[:1]), valid_inputs=True)
    if logits is None:
        return None
    logits = logits.to(tokens.device)
    log_p, entropy = log_softmax_and_entropy(logits)
    tolerance = max(1e-3, rounding_tolerance(model.module) * float(logits[0, tokens[0]].abs() + 1))
    if (log_p[0, tokens[0]] - scores.log_prob[0]).abs() + (entropy[0] - scores.entropy[0]).abs() > tolerance:
        return None
    allowed = sets_of_rows(scores.constrained.allowed if scores.constrained else None, range(len(scores.answers)))
    with estimator.call_context(model.head_inputs(states[:1])) as fit:

        def run(chunk: slice) -> UncertaintyOutput:
            out = restricted(estimator.pipeline, allowed[chunk]).by_position(model.head_inputs(states[chunk]), fit)
            return _at_tokens(estimator, out, tokens[chunk])

        return in_chunks(run, len(tokens), cost=logits.numel(), budget=budgets.VOCABULARY_CHUNK, device=logits.device)


def uncertainty_from_full_passes(
    estimator: Estimator, batch: AnswerBatch, allowed: Allowed | None
) -> UncertaintyOutput:
    """Run the wrapper on the whole model, one row a call where possible, so that a row's draws ignore its batch."""
    require_one_pass(batch, estimator.name)

    def inputs_of(part: AnswerBatch) -> tuple[Inputs, Tensor]:
        kwargs, positions = part.forward_inputs()
        if part.model.takes("logits_to_keep"):
            positions = positions[:, int(positions.any(0).int().argmax()) :]
            kwargs["logits_to_keep"] = positions.shape[1]
        return Inputs((), kwargs), positions

    def run(part: AnswerBatch) -> UncertaintyOutput:
        inputs, positions = inputs_of(part)
        sets = at_positions(sets_of_rows(allowed, part.rows), positions)
        out = restricted(estimator.pipeline, sets).by_position(inputs, fit)
        _require_next_tokens(estimator, out, positions.shape[1])
        out = map_fields(lambda field: _select(field, positions.to(field.device))[None], out)
        return _at_tokens(estimator, out, part.answers[part.answers != IGNORED])

    parts = batch.single_rows()
    with estimator.call_context(inputs_of(parts[0])[0]) as fit:
        out = concatenate_stream(map(run, parts))
    order = _token_order(parts)
    return map_fields(lambda field: field[order], out)


def _at_tokens(estimator: Estimator, out: UncertaintyOutput, tokens: Tensor) -> UncertaintyOutput:
    """Reduce a result over the vocabulary, (1, P, C), to one for the chosen tokens, (P,)."""
    _require_next_tokens(estimator, out, len(tokens))
    out = at_chosen_tokens(out, tokens.to(out.total.device)).to(tokens.device)
    return with_fields(out, method=estimator.nest.name, extras={})


def _require_next_tokens(estimator: Estimator, out: UncertaintyOutput, count: int) -> None:
    if out.task != Categorical.name or out.total.ndim != 2 or out.total.shape[1] < count:
        raise ModelError(
            f"To score text, the {estimator.name} must predict each next token, but it has task={out.task!r} and "
            f"outputs of shape {tuple(out.prediction.shape)}. Leave out task and output_fn."
        )
