"""`generate` and `score_text`: answers with their uncertainty, from a Hugging Face model or a wrapper around one.

Both first score each token under the bare model: `generate` by recording the model's own steps, and `score_text` by
teacher forcing. A wrapper then adds `epistemic`, from the recorded hidden states if it varies only the head, and
otherwise from teacher-forced passes of its own. The head is all that follows the last hidden states.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._data.batches import to_tensor
from .._errors import DataError, ModelError, OptionError, WrongTypeError, check_integer
from .._kernel.decomposition import pad_tokens, single_model_output
from .._kernel.output import with_fields
from .._likelihoods.classification import Categorical
from .._likelihoods.likelihood import IGNORED
from .._model.fingerprint import weights_id
from .._model.inputs import Inputs, after_end_token
from .._model.trials import try_or_none
from .._runtime.files import text_digest
from .._wrappers.base import Wrapper, estimator_of
from .._wrappers.estimator import Estimator
from .generation import DISAGREEMENT, Generation, scores_of, uncertainty_of, unpadded
from .language_model import (
    LanguageModel,
    check_prompts,
    has_separable_rows,
    prompt_count,
    prompt_mask,
    require_tokenised,
    unpadding_index,
)
from .recorder import Recorder, TokenScores
from .samples import Sampler, Similarity
from .scoring import (
    AnswerBatch,
    require_one_pass,
    teacher_force,
    uncertainty_from_full_passes,
    uncertainty_from_states,
    varies_only_head,
)

# Keywords of `model.generate` that may be in neither its signature nor its config.
_EXTRA_DECODING_OPTIONS = ("tokenizer", "assistant_tokenizer", "trust_remote_code", "streamer", "assistant_model")
_PASS_NEW_TOKENS = "Pass only the new tokens, such as gen.answers."


@torch.no_grad()
def generate(
    model: nn.Module,
    inputs: Tensor | None = None,
    *,
    n_samples: int = 0,
    similarity: Similarity | None = None,
    seed: int = 0,
    **options: Any,
) -> Generation:
    """Write what `model.generate` would, for about the same cost, and say how far to trust each answer.

    Args:
        model: a Hugging Face causal or encoder-decoder model, with or without peft adapters. It runs in eval mode. A
            wrapper around one adds `epistemic`, and leaves the text as it is.
        inputs: the prompts' token ids, if they are not among the keywords.
        n_samples: how many more answers to draw for each prompt, so that `uncertainty` counts their disagreement with
            the answer. The prompts are read once, and each sample costs the writing of one answer.
        similarity: takes the answers and one sample of each, as two lists of lists of token ids, and gives a number
            from 0 to 1 for each pair. `None` takes the share of tokens that they have in common.
        seed: of those samples. The answer itself uses torch's global generator, as `model.generate` does.
        options: the tokenizer's output, and any other keyword of `model.generate`. Under `prefix_allowed_tokens_fn`
            or a logits processor of your own, the scores are among the tokens that it allows.

    Example:
        ```python
        import transformers

        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
        gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, **sizes))
        prompts = torch.randint(2, 20, (2, 5))  # a real model takes **tokenizer(texts, ...)

        gen = capsa_like.generate(gpt, prompts, max_new_tokens=4)
        print(gen.answers, gen.uncertainty)
        ```

    References:
        Malinin and Gales (2021), Uncertainty Estimation in Autoregressive Structured Prediction.
    """
    n_samples, seed = check_integer("n_samples", n_samples, minimum=0), check_integer("seed", seed, minimum=0)
    if similarity is not None and not (n_samples and callable(similarity)):
        raise OptionError("similarity is a function that compares answers with samples. Pass one, with n_samples.")
    estimator, lm = _unwrap(model, options)
    require_tokenised("The second argument", inputs)
    arguments = options if inputs is None else {lm.core.main_input_name: inputs} | options
    check_prompts(lm, arguments, for_generation=True)
    _check_whisper_options(lm, arguments)
    head_only = estimator is not None and varies_only_head(estimator)
    if n_samples or (estimator and not head_only):
        Inputs((), options).require_no_cache()
    if estimator is not None:
        _check_wrapper_can_score(estimator, lm, _forward_arguments(lm, arguments))

    args = () if inputs is None else (inputs,)
    recorder = Recorder(lm, states=head_only)
    sampler = Sampler(lm, args, options, seed) if n_samples else None
    exits_early = lm.setting("assistant_early_exit") is not None  # the first call then runs only some of the layers
    with sampler.prefill.shared() if sampler and not exits_early else nullcontext():
        output = recorder.run(args, options)
    sequences = output if isinstance(output, Tensor) else output["sequences"]
    if sequences.is_floating_point():  # as Whisper's are, where a clip has no speech
        sequences = sequences.long()

    def batch_of(answers: Tensor) -> AnswerBatch:
        """Build this only on demand, as it refuses some options that recording allows."""
        assert recorder.prompts is not None
        return AnswerBatch.of(lm, _forward_arguments(lm, arguments), recorder.prompts, answers)

    tokens = recorder.new_tokens(sequences)
    scores = recorder.trace(tokens)
    if scores is None:
        scores = teacher_force(batch_of(_cut_after_eos(lm, tokens)))
        if len(tokens) == 1:  # as in assisted decoding, where the last step is this answer's
            scores = replace(scores, ended=recorder.last_ended)
    elif _steps_may_depend_on_batch(lm, arguments, recorder.batch_size):
        scores = _score_again(scores, batch_of)
    gen = _build_generation(estimator, lm, scores, batch_of, sequences, recorder.prompt_length(sequences))
    if sampler:
        disagreement = sampler.disagreement(scores, n_samples, similarity)
        all_scores = gen.scores | {DISAGREEMENT: disagreement.to(gen.log_prob)}
        gen = replace(gen, scores=all_scores, uncertainty=uncertainty_of(all_scores))
    gen = _with_fit_id(gen, estimator, model, options)
    return gen if isinstance(output, Tensor) else replace(gen, output=output)


@torch.no_grad()
def score_text(model: nn.Module, answers: Any, **inputs: Any) -> Generation:
    """Score answers that you already have. The result is like that of `generate`, and most models take one pass.

    Args:
        model: a Hugging Face causal or encoder-decoder model, or a wrapper around one, which adds `epistemic`.
        answers: the token ids that follow each prompt, padded with −100. Lists of ids, and a tokenizer's output, work
            too. Include the token that ends an answer if the scores are to compare with those of `generate`. An
            answer without it counts as `truncated`.
        inputs: the tokenizer's output for the prompts, padded on either side. One prompt may serve all the answers.
            Without any, a causal model starts from its `bos_token_id`.

    Example:
        ```python
        import transformers

        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
        gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, **sizes))

        scored = capsa_like.score_text(gpt, [[7, 8], [9]], input_ids=torch.tensor([[3, 4, 5]]))
        print(scored.scores["nll"])  # −log of each answer's probability
        ```

    References:
        Malinin and Gales (2021), Uncertainty Estimation in Autoregressive Structured Prediction.
    """
    estimator, lm = _unwrap(model, {})
    if unknown := inputs.keys() - _forward_arguments(lm, inputs).keys():
        raise OptionError(
            f"score_text takes the model's inputs, and {min(unknown)} is for generate. If that sets the decoder's "
            "first tokens, pass those as decoder_input_ids."
        )
    check_prompts(lm, inputs, for_generation=False)
    raw_ids = token_ids(answers)
    answers = clean_answers(lm, raw_ids, from_tokenizer=isinstance(answers, Mapping))
    if (rows := prompt_count(inputs)) not in (1, len(answers)):
        raise DataError(f"There are {rows} prompts and {len(answers)} answers. Give each its own, or all one prompt.")
    if lm.is_causal and inputs.get("input_ids") is not None:
        _refuse_repeated_prompts(lm, answers, raw_ids, inputs)
    first_tokens = tokens_before_answers(lm, inputs)
    batch = AnswerBatch.of(lm, inputs, first_tokens, answers)
    if estimator is not None:
        _check_wrapper_can_score(estimator, lm, inputs)
    scores = teacher_force(batch)
    _refuse_special_tokens(lm, scores, batch.first_tokens)
    sequences = torch.cat([batch.first_tokens, answers.masked_fill(answers == IGNORED, lm.pad_id)], 1)
    sequences = sequences.to(first_tokens.device)
    gen = _build_generation(estimator, lm, scores, lambda _: batch, sequences, first_tokens.shape[1])
    return _with_fit_id(gen, estimator, model, inputs)


def _unwrap(model: Any, options: dict[str, Any]) -> tuple[Estimator | None, LanguageModel]:
    """Return the wrapper's estimator, if any, and the model. An unfitted wrapper fails before any text is written."""
    if not isinstance(model, nn.Module):
        raise WrongTypeError(f"model must be a Hugging Face model or a wrapper, but it is a {type(model).__name__}.")
    if not isinstance(model, Wrapper):
        return None, LanguageModel(model, options)
    estimator = estimator_of(model)
    lm = LanguageModel(estimator.method.models[0], options)
    if estimator.fit is None and estimator.needs_fit():
        estimator.required_fit()
    return estimator, lm


def _score_again(recorded: TokenScores, batch_of: Callable[[Tensor], AnswerBatch]) -> TokenScores:
    """Score recorded answers by teacher forcing, under the same constraint, if the model allows such a pass."""
    scores = try_or_none("score its answers again", lambda: teacher_force(batch_of(recorded.answers)))
    if scores is None:
        return recorded
    if (constrained := recorded.constrained) is not None:
        restricted = teacher_force(batch_of(recorded.answers), constrained.allowed)
        constrained = replace(constrained, log_prob=restricted.log_prob, entropy=restricted.entropy)
    return replace(scores, ended=recorded.ended, constrained=constrained)


def _build_generation(
    estimator: Estimator | None,
    lm: LanguageModel,
    scores: TokenScores,
    batch_of: Callable[[Tensor], AnswerBatch],
    sequences: Tensor,
    prompt_length: int,
) -> Generation:
    """Lay the tokens' scores out in rows, with the wrapper's uncertainty if there is one."""
    mask, constrained = scores.answers != IGNORED, scores.constrained
    source = constrained or scores
    tokens = bare = pad_tokens(single_model_output(source.log_prob, source.entropy, Categorical.name), mask)
    if estimator is not None:
        out = uncertainty_from_states(estimator, lm, scores) if varies_only_head(estimator) else None
        if out is None:
            allowed = None if constrained is None else constrained.allowed
            out = uncertainty_from_full_passes(estimator, batch_of(scores.answers), allowed).to(mask.device)
        tokens = pad_tokens(out, mask)
    if constrained is None:
        log_prob, row_scores = bare.logits, scores_of(bare.logits, bare.total, tokens)
    else:
        log_prob = torch.zeros_like(bare.logits).masked_scatter(mask, scores.log_prob)
        forced = mask.masked_scatter(mask, constrained.forced)
        row_scores = scores_of(bare.logits, bare.total, with_fields(tokens, mask=mask & ~forced))
        row_scores["forced"] = forced.sum(1).to(log_prob.dtype)
        row_scores["overruled"] = (bare.logits - log_prob).clamp(min=0).masked_fill(forced, 0).sum(1)
    ended = scores.ended
    if ended is None:
        last_tokens = scores.answers.gather(1, mask.sum(1, keepdim=True) - 1)[:, 0]
        ended = torch.isin(last_tokens, last_tokens.new_tensor(lm.eos_ids))
    uncertainty = uncertainty_of(row_scores)
    gen = Generation(sequences, scores.answers, log_prob, tokens, row_scores, uncertainty, prompt_length, lm.pad_id)
    gen = replace(gen, truncated=~ended, allowed_log_prob=None if constrained is None else bare.logits)
    return gen.to(sequences.device)


def _with_fit_id(gen: Generation, estimator: Estimator | None, model: nn.Module, options: dict[str, Any]) -> Generation:
    """Add the id of the wrapper's fit, or else a checksum of the weights. Rows of different adapters get none."""
    adapters, fit_id = set(options.get("adapter_names") or [None]), ""
    if estimator is not None and estimator.fit is not None:
        fit_id = estimator.fit.id
    elif len(adapters) == 1:
        (adapter,) = adapters
        members = [model] if estimator is None else estimator.method.models
        ids = [weights_id(member, wait=True, adapter=adapter) for member in members]
        fit_id = text_digest(ids)[:16] if all(ids) else ""
    return replace(gen, tokens=with_fields(gen.tokens, fit_id=fit_id))


def _forward_arguments(lm: LanguageModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """Drop the options of decoding, and refuse any other that changes the model in a way that `forward` would miss."""
    decoding = {*inspect.signature(lm.core.generate).parameters, *vars(lm.core.generation_config)}
    decoding.update(_EXTRA_DECODING_OPTIONS)
    kwargs = {name: value for name, value in arguments.items() if lm.takes(name) or name not in decoding}
    for name, value in kwargs.items():
        if not (lm.takes(name) or value is None or torch.is_tensor(value)):
            raise OptionError(
                f"{name} works only where a bare model writes one token a step, as no other pass could be given it. "
                "To choose an adapter, call model.set_adapter."
            )
    return kwargs


def tokens_before_answers(lm: LanguageModel, inputs: dict[str, Any]) -> Tensor:
    """Return the tokens that `generate` would start the decoder with, (prompts or 1, length)."""
    if lm.is_causal and inputs.get("input_ids") is not None:
        return inputs["input_ids"]
    if lm.is_causal and "inputs_embeds" in inputs:
        return torch.zeros(1, 0, dtype=torch.long, device=lm.device)
    if lm.has_custom_generate and not lm.is_causal and "decoder_input_ids" not in inputs:
        raise DataError(
            f"{lm.name}.generate chooses the decoder's first tokens itself, such as a language and a "
            "task. Pass them as decoder_input_ids."
        )
    start_id, decoder_ids = lm.setting("bos_token_id"), inputs.get("decoder_input_ids")
    if not lm.is_causal:
        start_id = lm.setting("decoder_start_token_id", start_id)
    if decoder_ids is not None and (start_id is None or (decoder_ids[:, 0] == start_id).any()):
        return decoder_ids
    if start_id is None:
        raise ModelError("The model has no token to start from. Pass a prompt, or decoder_input_ids.")
    if decoder_ids is None:
        return torch.full((1, 1), start_id, device=lm.device)
    return torch.cat([torch.full((len(decoder_ids), 1), start_id, device=lm.device), decoder_ids], 1)


def _check_wrapper_can_score(estimator: Estimator, lm: LanguageModel, inputs: dict[str, Any]) -> None:
    """Fail early if the wrapper needs teacher-forced passes that this model gets wrong. Recorded states need none."""
    if lm.is_causal and not lm.has_custom_generate and (lm.has_custom_cache or not varies_only_head(estimator)):
        first_tokens = tokens_before_answers(lm, inputs)
        dummy_answers = first_tokens.new_zeros(prompt_count(inputs), 1)
        require_one_pass(AnswerBatch.of(lm, inputs, first_tokens, dummy_answers), estimator.name)


def _check_whisper_options(lm: LanguageModel, arguments: dict[str, Any]) -> None:
    """Refuse what would fail only once Whisper has written its first segment."""
    if lm.setting("no_speech_threshold") is not None and lm.setting("logprob_threshold") is None:
        raise OptionError("no_speech_threshold works only together with logprob_threshold. Pass that too, such as -1.")
    sound, positions = arguments.get("input_features"), getattr(lm.core.config, "max_source_positions", None)
    if lm.has_custom_generate and positions and sound is not None and sound.shape[-1] > 2 * positions:
        raise DataError(
            f"{lm.name}.generate decodes more than {2 * positions:,} frames in several runs, which "
            "cannot be scored as one answer. Cut the sound into clips of at most that length."
        )


def _steps_may_depend_on_batch(lm: LanguageModel, arguments: dict[str, Any], batch_size: int) -> bool:
    """Return whether a row's recorded steps may differ from those of its prompt alone."""
    if not lm.is_causal or lm.has_custom_generate:
        return False
    if lm.has_custom_cache and batch_size > 1:
        return True  # RWKV's cached steps mix the rows of a batch
    if batch_size > prompt_count(arguments) and not has_separable_rows(lm, arguments):
        return True  # for several answers to a prompt, transformers 5.17 repeats each image as if it were a row
    mask = prompt_mask(lm, arguments)
    return mask is not None and not mask.all() and not lm.gets_position_ids  # it may then count its padding


def _cut_after_eos(lm: LanguageModel, tokens: Tensor) -> Tensor:
    after_eos = after_end_token(torch.isin(tokens, tokens.new_tensor(lm.eos_ids)))
    return tokens.masked_fill(after_eos, IGNORED)[:, : int((~after_eos).sum(1).max())]


def token_ids(answers: Any) -> Tensor:
    """Convert the user's answers (ids, lists of ids or a tokenizer's output) to a tensor, with −100 as padding."""
    if isinstance(answers, Mapping) and "labels" in answers:
        return token_ids(answers["labels"])
    if hasattr(answers, "iloc") and answers.ndim == 1:  # a pandas column of lists
        answers = answers.tolist()
    if isinstance(answers, Mapping):
        ids, mask = token_ids(answers["input_ids"]), answers.get("attention_mask")
        return ids if mask is None else ids.masked_fill(token_ids(mask) != 1, IGNORED)
    if isinstance(answers, str) or (isinstance(answers, Sequence) and any(isinstance(row, str) for row in answers)):
        raise WrongTypeError("answers must be token ids, not text. Pass tokenizer(text_target=answers).")
    if isinstance(answers, Sequence) and answers and all(hasattr(row, "__len__") for row in answers):
        rows = [to_tensor(row, "The answers") if len(row) else torch.zeros(0, dtype=torch.long) for row in answers]
        return nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=IGNORED)
    return to_tensor(answers, "The answers")


def clean_answers(lm: LanguageModel, ids: Tensor, *, from_tokenizer: bool) -> Tensor:
    """Check the answers' ids, remove a tokenizer's padding and start token, and pad them on the right with −100."""
    if ids.ndim != 2 or not len(ids) or ids.is_floating_point():
        raise DataError(
            f"answers must have a row of token ids for each prompt, but it is {ids.dtype} of shape {tuple(ids.shape)}."
        )
    ids = ids.to(lm.device, torch.long)
    mask, size = ids != IGNORED, lm.vocabulary_size
    if len(invalid := ids[mask & ((ids < 0) | (ids >= size))]):
        raise DataError(f"The token {int(invalid[0])} of answers is not among the model's {size:,}. Pad with -100.")
    is_eos, is_pad = torch.isin(ids, ids.new_tensor(lm.eos_ids)), ~mask | (ids == lm.pad_id)
    trailing = (is_pad | is_eos).flip(1).cummin(1).values.flip(1)
    mask &= ~(trailing & after_end_token(is_eos & trailing))  # padding after the end token
    if lm.pad_id in lm.eos_ids:  # then it is padding before the answer too, as no text can follow an end token
        mask &= trailing | ~is_pad.cummin(1).values
    if lm.is_causal and from_tokenizer:  # a tokenizer's start token belongs before the prompt
        is_bos = mask & (mask.cumsum(1) == 1) & (ids == lm.setting("bos_token_id", IGNORED))
        mask &= ~(is_bos & is_bos.any(1).all() & (mask.sum(1, keepdim=True) > 1))
    if rows := mask.any(1).logical_not().nonzero()[:, 0].tolist():
        raise DataError(f"The answer of row {rows[0]} has no token. An empty answer is the model's end token alone.")
    return ids.masked_fill(~mask, IGNORED).gather(1, unpadding_index(mask))


def _refuse_repeated_prompts(lm: LanguageModel, answers: Tensor, raw_ids: Tensor, inputs: dict[str, Any]) -> None:
    """Refuse whole sequences, or a trainer's labels, which would be scored as if the model had repeated its prompt.

    A model may do just that, so more evidence is needed: the prompts' padding in the answers, or several answers that
    all go on to other text.
    """
    ids, mask = inputs["input_ids"], prompt_mask(lm, inputs)
    assert mask is not None
    prompts = unpadded(ids.long().masked_fill(~mask | (ids == lm.pad_id), IGNORED)) * (len(answers) // len(ids))

    def repeats_and_goes_on(prompt: list[int], answer: list[int]) -> bool:
        repeats = prompt in (answer[: len(prompt)], prompt[:1] + answer[: len(prompt) - 1])  # or less its start token
        rest = [token for token in answer[len(prompt) :] if token not in lm.eos_ids]
        return repeats and rest != (prompt * len(rest))[: len(rest)]

    answer_ids = unpadded(answers.masked_fill(answers == lm.pad_id, IGNORED))
    are_sequences = len(prompts) > 1 and all(map(repeats_and_goes_on, prompts, answer_ids))
    raw_ids = raw_ids.to(ids.device)
    repeat_padding = not mask.all() and raw_ids[:, : ids.shape[1]].equal(ids.to(raw_ids.dtype))
    ignored = raw_ids == IGNORED
    are_labels = raw_ids.shape == ids.shape and ignored[:, 0].all() and (ignored | (raw_ids == ids)).all()
    if (are_sequences or repeat_padding or are_labels) and len(ids[mask].unique()) > 2:
        raise DataError(f"answers repeats input_ids, which must hold the prompts alone. {_PASS_NEW_TOKENS}")


def _refuse_special_tokens(lm: LanguageModel, scores: TokenScores, first_tokens: Tensor) -> None:
    """Refuse a start token in front of the answers, or a pad token at an edge, if the model all but rules it out."""
    answers, mask = scores.answers, scores.answers != IGNORED
    unlikely = torch.zeros_like(mask).masked_scatter(mask, scores.log_prob < -math.log(max(1000, lm.vocabulary_size)))
    start_id = lm.setting("bos_token_id", IGNORED) if lm.is_causal else first_tokens[:, 0]
    if (unlikely[:, 0] & mask[:, 1:].any(1) & (answers[:, 0] == start_id)).all():
        raise DataError(
            f"answers begins with the model's start token. {_PASS_NEW_TOKENS} Tokenise with add_special_tokens=False."
        )
    unlikely_pad, last = unlikely & (answers == lm.pad_id), mask.sum(1, keepdim=True) - 1
    if lm.pad_id not in lm.eos_ids and (unlikely_pad[:, 0].any() or unlikely_pad.gather(1, last).any()):
        raise DataError("Some answers begin or end in the pad token. Pad with -100, or pass the tokenizer's output.")
