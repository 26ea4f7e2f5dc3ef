"""`generate` and `score_text`.

Further answers to the same prompts, drawn from the model, and how much they disagree with the first.
"""

import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DataError, ModelError, OptionError, WrongTypeError, check_integer
from .._kernel.decomposition import of_one_model, spread
from .._kernel.output import with_fields
from .._likelihoods.classification import Categorical
from .._likelihoods.likelihood import IGNORED
from .._model.fingerprint import weights_id
from .._model.inputs import Inputs, after_the_end
from .._model.trials import attempt
from .._runtime.files import text_digest
from .._runtime.randomness import generator
from .._wrappers.base import Wrapper, estimator_of
from .._wrappers.estimator import Estimator
from .generation import DISAGREEMENT, Generation, scores_of, uncertainty_of, unpadded
from .language_model import LanguageModel, Prefill, has_processors, with_fresh_callbacks
from .prompts import (
    Forced,
    has_separable_rows,
    prompt_count,
    prompt_mask,
    read_answers,
    require_no_filling,
    require_no_prompt,
    require_prompts,
    require_tokenised,
    token_ids,
)
from .recorder import Recorder, Scored, plain_decoding
from .scoring import from_states, from_whole_passes, require_one_pass, teacher_forced, varies_the_head

Similarity = Callable[[list[list[int]], list[list[int]]], Any]


def token_f1(answers: list[list[int]], samples: list[list[int]]) -> list[float]:
    """The share of their tokens that each pair has in common. Two empty answers agree."""
    pairs = zip(answers, samples, strict=True)
    return [2 * (Counter(a) & Counter(b)).total() / (len(a) + len(b)) if a or b else 1.0 for a, b in pairs]


@dataclass(frozen=True)
class Sampler:
    model: LanguageModel
    prefill: Prefill
    args: tuple[Tensor, ...]
    options: dict[str, Any]
    """Those of the answer, before it was written. Samples keep its limits and penalties, at a temperature of 1."""
    seed: int

    def disagreement(self, answers: Tensor, count: int, similarity: Similarity) -> Tensor:
        """One less the mean similarity of each answer to `count` samples of its prompt, (rows,)."""
        own, each = _without_ends(self.model, answers), []
        for number in range(count):
            sample = self.draw(number, answers[:, 0]).answers
            others = _without_ends(self.model, sample.repeat_interleave(len(answers) // len(sample), 0))
            each.append(_checked(similarity(own, others), len(own)))
        return 1 - torch.stack(each).mean(0)

    def draw(self, number: int, first_tokens: Tensor) -> Scored:
        """`first_tokens` are those of the answers, which a sample must be free to begin with."""
        recorder, draw = Recorder(self.model), _drawing(generator(self.seed, "samples", number))
        options = plain_decoding(self.model, with_fresh_callbacks(self.options))

        def choose(scores: Tensor) -> Tensor:
            if not recorder.has_steps and has_processors(options):
                _require_allowed(scores, first_tokens)
            return draw(scores)

        with self.prefill.shared():
            sequences = recorder.run(self.args, options, choose)
        if (scored := recorder.scored(recorder.new_tokens(sequences))) is None:
            raise ModelError("Samples cannot be drawn under this way of decoding. Pass n_samples=0.")
        return scored


def _require_allowed(scores: Tensor, tokens: Tensor) -> None:
    best = tokens[:: len(tokens) // len(scores), None].to(scores.device)
    if scores.gather(1, best).isneginf().any():
        raise OptionError(
            "A logits processor now rules out the token that it let the answer begin with, so it keeps a state that "
            "cannot be copied for each sample. Make it depend on input_ids alone, or pass n_samples=0."
        )


def _drawing(source: torch.Generator) -> Callable[[Tensor], Tensor]:
    """All rows share a step's uniform number, so a prompt's samples do not depend on its batch."""

    def choose(scores: Tensor) -> Tensor:
        edges = scores.softmax(-1).cumsum(-1)
        mark = (1 - float(torch.rand((), generator=source, device="cpu"))) * edges[:, -1:]
        token = torch.searchsorted(edges, mark).clamp(max=scores.shape[1] - 1)
        return torch.full_like(scores, -math.inf).scatter_(1, token, 0)

    return choose


def _without_ends(model: LanguageModel, answers: Tensor) -> list[list[int]]:
    return [row[:-1] if row[-1] in model.ends else row for row in unpadded(answers)]


def _checked(values: Any, rows: int) -> Tensor:
    own = torch.as_tensor(values).detach().to("cpu", torch.float64)
    if own.shape != (rows,) or not ((own >= -1e-3) & (own <= 1.001)).all():
        found = f"shape {tuple(own.shape)}" if own.shape != (rows,) else f"values from {own.min():g} to {own.max():g}"
        raise DataError(f"similarity must give a number from 0 to 1 for each of the {rows} pairs, but it gave {found}.")
    return own.clamp(0, 1)


_STEERING = ("tokenizer", "assistant_tokenizer", "trust_remote_code", "streamer", "assistant_model")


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
        options: the tokenizer's output, and any other keyword of `model.generate`.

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
    count, seed = check_integer("n_samples", n_samples, minimum=0), check_integer("seed", seed, minimum=0)
    if similarity is not None and not (count and callable(similarity)):
        raise OptionError("similarity is a function that compares answers with samples. Pass one, with n_samples.")
    estimator, own = _opened(model, options)
    require_tokenised("The second argument", inputs)
    arguments = ({} if inputs is None else {own.core.main_input_name: inputs}) | options
    require_prompts(own, arguments, continued=True)
    _require_transcribable(own, arguments)
    head_only = estimator is not None and varies_the_head(estimator)
    if count or (estimator and not head_only):
        Inputs((), options).require_no_cache()
    if estimator is not None:
        _require_wrappable(estimator, own, _of_forward(own, arguments))

    recorder, call = Recorder(own, states=head_only), () if inputs is None else (inputs,)
    sampler = Sampler(own, Prefill(own), call, with_fresh_callbacks(options), seed) if count else None
    drafts = own.setting("assistant_early_exit") is not None  # the first call then runs only some of the layers
    with sampler.prefill.shared() if sampler and not drafts else nullcontext():
        output = recorder.run(call, options)
    sequences = output if isinstance(output, Tensor) else output["sequences"]
    if sequences.is_floating_point():  # as Whisper's are, where a clip has no speech
        sequences = sequences.long()
    tokens = recorder.new_tokens(sequences)

    def forced(answers: Tensor) -> Forced:
        assert recorder.prompts is not None
        return Forced.of(own, _of_forward(own, arguments), recorder.prompts, answers)

    scored = recorder.scored(tokens) or teacher_forced(forced(_until_the_end(own, tokens)))
    if recorder.has_steps and _may_depend_on_the_batch(own, arguments, recorder.batch_size):
        scored = attempt("score its answers again", lambda: teacher_forced(forced(scored.answers))) or scored
    gen = _result(estimator, own, scored, forced, sequences, recorder.prompt_length(sequences))
    if sampler:
        apart = sampler.disagreement(scored.answers, count, similarity or token_f1)
        scores = gen.scores | {DISAGREEMENT: apart.to(gen.log_prob)}
        gen = replace(gen, scores=scores, uncertainty=uncertainty_of(scores))
    gen = _identified(gen, model, options)
    return gen if isinstance(output, Tensor) else replace(gen, output=output)


@torch.no_grad()
def score_text(model: nn.Module, answers: Any, **inputs: Any) -> Generation:
    """Score answers that you already have. The result is like that of `generate`, and most models take one pass.

    Args:
        model: a Hugging Face causal or encoder-decoder model, or a wrapper around one, which adds `epistemic`.
        answers: the token ids that follow each prompt, padded with −100. Lists of ids, and a tokenizer's output, work
            too. Include the token that ends an answer if the scores are to compare with those of `generate`.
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
    estimator, own = _opened(model, {})
    if unknown := inputs.keys() - _of_forward(own, inputs).keys():
        raise OptionError(
            f"score_text takes the model's inputs, and {min(unknown)} is for generate. If that sets the decoder's "
            "first tokens, pass those as decoder_input_ids."
        )
    require_prompts(own, inputs, continued=False)
    prompts, vocabulary = inputs.get("input_ids") if own.is_causal else None, own.vocabulary
    given = read_answers(own, raw := token_ids(answers), vocabulary, from_tokenizer=isinstance(answers, Mapping))
    if (rows := prompt_count(inputs)) not in (1, len(given)):
        raise DataError(f"There are {rows} prompts and {len(given)} answers. Give each its own, or all one prompt.")
    if prompts is not None:
        require_no_prompt(own, given, prompts, prompt_mask(own, inputs), raw)
    first = _first_tokens(own, inputs) if prompts is None else prompts
    forced = Forced.of(own, inputs, first, given)
    if estimator is not None:
        _require_wrappable(estimator, own, inputs)
    scored = teacher_forced(forced)
    require_no_filling(own, scored, forced.first_tokens, vocabulary)
    sequences = torch.cat([forced.first_tokens, given.masked_fill(given == IGNORED, own.pad)], 1).to(first.device)
    return _identified(_result(estimator, own, scored, lambda _: forced, sequences, first.shape[1]), model, inputs)


def _opened(model: Any, options: dict[str, Any]) -> tuple[Estimator | None, LanguageModel]:
    """A wrapper that cannot answer says so before any text is written."""
    if not isinstance(model, nn.Module):
        raise WrongTypeError(f"model must be a Hugging Face model or a wrapper, but it is a {type(model).__name__}.")
    if not isinstance(model, Wrapper):
        return None, LanguageModel(model, options)
    estimator = estimator_of(model)
    own = LanguageModel(estimator.method.models[0], options)
    if estimator.fit is None and estimator.needs_fit():
        estimator.required_fit()
    return estimator, own


def _require_wrappable(estimator: Estimator, model: LanguageModel, inputs: dict[str, Any]) -> None:
    """A wrapper that varies only the head reads the states of the model's own steps, and needs no such pass."""
    if model.is_causal and not model.has_its_own_loop and (model.has_unusual_cache or not varies_the_head(estimator)):
        first = inputs["input_ids"] if inputs.get("input_ids") is not None else _first_tokens(model, inputs)
        require_one_pass(Forced.of(model, inputs, first, first.new_zeros(prompt_count(inputs), 1)), estimator.name)


def _require_transcribable(model: LanguageModel, arguments: dict[str, Any]) -> None:
    """Refuse what would fail only once Whisper has written its first segment."""
    if model.setting("no_speech_threshold") is not None and model.setting("logprob_threshold") is None:
        raise OptionError("no_speech_threshold works only together with logprob_threshold. Pass that too, such as -1.")
    sound, positions = arguments.get("input_features"), getattr(model.core.config, "max_source_positions", None)
    if model.has_its_own_loop and positions and sound is not None and sound.shape[-1] > 2 * positions:
        raise DataError(
            f"{type(model.core).__name__}.generate decodes more than {2 * positions:,} frames in several runs, which "
            "cannot be scored as one answer. Cut the sound into clips of at most that length."
        )


def _may_depend_on_the_batch(model: LanguageModel, arguments: dict[str, Any], batch_size: int) -> bool:
    """Whether a row's steps may differ from those of its prompt alone.

    A model that is not told the positions may count its padding, and RWKV's cached steps mix the rows of a batch.
    For several answers to a prompt, transformers 5.17 repeats each image as if it were a row.
    """
    if not model.is_causal or model.has_its_own_loop:
        return False
    if model.has_unusual_cache and batch_size > 1:
        return True
    if batch_size > prompt_count(arguments) and not has_separable_rows(model, arguments):
        return True
    real = prompt_mask(model, arguments)
    return real is not None and not real.all() and not model.is_told_positions


def _result(
    estimator: Estimator | None,
    model: LanguageModel,
    scored: Scored,
    forced: Callable[[Tensor], Forced],
    sequences: Tensor,
    prompt_length: int,
) -> Generation:
    mask = scored.answers != IGNORED
    tokens = own = spread(of_one_model(scored.log_prob, scored.entropy, Categorical.name), mask)
    if estimator is not None:
        out = from_states(estimator, model, scored) if varies_the_head(estimator) else None
        if out is None:
            require_one_pass(answers := forced(scored.answers), estimator.name)
            out = from_whole_passes(estimator, answers).to(mask.device)
        tokens = spread(out, mask)
    scores = scores_of(own.logits, own.total, tokens)
    gen = Generation(
        sequences, scored.answers, own.logits, tokens, scores, uncertainty_of(scores), prompt_length, model.pad
    )
    return gen.to(sequences.device)


def _identified(gen: Generation, model: nn.Module, options: dict[str, Any]) -> Generation:
    """With the id of the wrapper's fit, or else of the weights. Rows of different adapters have none."""
    estimator = estimator_of(model) if isinstance(model, Wrapper) else None
    adapters = set(options.get("adapter_names") or [None])
    if estimator is not None and estimator.fit is not None:
        fit_id = estimator.fit.id
    elif len(adapters) > 1:
        fit_id = ""
    else:
        members, (adapter,) = [model] if estimator is None else estimator.method.models, adapters
        ids = [weights_id(member, wait=True, adapter=adapter) for member in members]
        fit_id = text_digest(ids)[:16] if all(ids) else ""
    return replace(gen, tokens=with_fields(gen.tokens, fit_id=fit_id))


def _of_forward(model: LanguageModel, arguments: dict[str, Any]) -> dict[str, Any]:
    """Without those that steer `generate`. Others could change the model in a way that a later pass would miss."""
    steering = {*inspect.signature(model.core.generate).parameters, *vars(model.core.generation_config), *_STEERING}
    own = {name: value for name, value in arguments.items() if model.takes(name) or name not in steering}
    if odd := [
        name for name, value in own.items() if not (model.takes(name) or value is None or torch.is_tensor(value))
    ]:
        raise OptionError(
            f"{odd[0]} works only where a bare model writes one token a step, as no other pass could be given it. "
            "To choose an adapter, call model.set_adapter."
        )
    return own


def _until_the_end(model: LanguageModel, tokens: Tensor) -> Tensor:
    past = after_the_end(torch.isin(tokens, tokens.new_tensor(model.ends)))
    return tokens.masked_fill(past, IGNORED)[:, : int((~past).sum(1).max())]


def _first_tokens(model: LanguageModel, inputs: dict[str, Any]) -> Tensor:
    """Those that `generate` would start the decoder with, where no `input_ids` are they."""
    if model.is_causal and "inputs_embeds" in inputs:
        return torch.zeros(1, 0, dtype=torch.long, device=model.device)
    if model.has_its_own_loop and not model.is_causal and "decoder_input_ids" not in inputs:
        raise DataError(
            f"{type(model.core).__name__}.generate chooses the decoder's first tokens itself, such as a language and a "
            "task. Pass them as decoder_input_ids."
        )
    start = model.setting("bos_token_id")
    start, given = (
        start if model.is_causal else model.setting("decoder_start_token_id", start),
        inputs.get("decoder_input_ids"),
    )
    if given is not None and (start is None or (given[:, 0] == start).any()):
        return given
    if start is None:
        raise ModelError("The model has no token to start from. Pass a prompt, or decoder_input_ids.")
    first = torch.full((1 if given is None else len(given), 1), start, device=model.device)
    return first if given is None else torch.cat([first, given], 1)
