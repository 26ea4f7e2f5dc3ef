"""Sample further answers to the same prompts, and measure how much they disagree with the first (self-consistency).

    disagreement = 1 − mean over the samples of similarity(answer, sample)

The answer and all its samples share one pass over the prompts. Each sample gets fresh copies of the user's logits
processors and stopping criteria, which may keep a state.
"""

import copy
from collections import Counter, deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DataError, ModelError, OptionError
from .._likelihoods.likelihood import IGNORED
from .._model.functional_copy import Snapshot
from .._model.inputs import Inputs
from .._runtime.randomness import generator
from .._runtime.torch_private import stop_intercepting
from .generation import unpadded
from .language_model import LanguageModel, intercepted
from .recorder import Recorder, TokenScores

Similarity = Callable[[list[list[int]], list[list[int]]], Any]

_CALLBACK_OPTIONS = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn")
_COPY_DEPTH = 5  # of objects in objects. What lies deeper is shared, as a large table of allowed answers should be


class Sampler:
    """Draws samples at temperature 1, under the limits and penalties of `options`. Make it before the answer."""

    def __init__(self, model: LanguageModel, args: tuple[Tensor, ...], options: dict[str, Any], seed: int):
        self._model, self._args, self._seed = model, args, seed
        self._options = _copy_callbacks(options)
        self.prefill = _PrefillCache(model)

    def disagreement(self, scores: TokenScores, n_samples: int, similarity: Similarity | None) -> Tensor:
        """Return 1 − the mean similarity of each answer to the samples of its prompt, (rows,)."""
        answers, skip_forced = scores.answers, similarity is None  # the user's function may need the whole text
        answer_ids, similarities = self._compared_tokens(scores, skip_forced), []
        for number in range(n_samples):
            samples = self._compared_tokens(self.draw(number, answers[:, 0]), skip_forced)
            sample_ids = [list(sample) for sample in samples for _ in range(len(answers) // len(samples))]
            similarities.append(_check_similarities((similarity or _token_f1)(answer_ids, sample_ids), len(answers)))
        return 1 - torch.stack(similarities).mean(0)

    def draw(self, number: int, first_tokens: Tensor) -> TokenScores:
        """Draw one sample for each prompt. It must be free to begin with `first_tokens`, as the answers did."""
        recorder, rng = Recorder(self._model), generator(self._seed, "samples", number)
        options = _copy_callbacks(self._options)
        has_processors = options.get("logits_processor") or options.get("prefix_allowed_tokens_fn")

        def choose(logits: Tensor) -> Tensor:
            """Invert the CDF at one uniform number for all rows, so that a sample does not depend on its batch."""
            if has_processors and not recorder.has_steps:
                _require_allowed(logits, first_tokens)
            cdf = logits.softmax(-1).cumsum(-1)
            uniform = 1 - float(torch.rand((), generator=rng, device="cpu"))
            return torch.searchsorted(cdf, uniform * cdf[:, -1:]).clamp(max=logits.shape[1] - 1)

        with self.prefill.shared():
            sequences = recorder.run(self._args, options, choose)
        scores = recorder.trace(recorder.new_tokens(sequences))
        if scores is None:
            raise ModelError("Samples cannot be drawn under this way of decoding. Pass n_samples=0.")
        return scores

    def _compared_tokens(self, scores: TokenScores, skip_forced: bool) -> list[list[int]]:
        """Return each answer without its end token, and without the tokens that a constraint forced if asked."""
        answers = scores.answers
        if skip_forced and scores.constrained is not None:
            mask = answers != IGNORED
            answers = answers.masked_fill(mask.masked_scatter(mask, scores.constrained.forced), IGNORED)
        return [row[:-1] if row and row[-1] in self._model.eos_ids else row for row in unpadded(answers)]


def _token_f1(answers: list[list[int]], samples: list[list[int]]) -> list[float]:
    """Return the share of their tokens that each pair has in common. Two empty answers agree."""
    pairs = zip(answers, samples, strict=True)
    return [2 * (Counter(a) & Counter(b)).total() / (len(a) + len(b)) if a or b else 1.0 for a, b in pairs]


def _check_similarities(values: Any, rows: int) -> Tensor:
    values = torch.as_tensor(values).detach().to("cpu", torch.float64)
    expected = f"similarity must give a number from 0 to 1 for each of the {rows} pairs"
    if values.shape != (rows,):
        raise DataError(f"{expected}, but it gave shape {tuple(values.shape)}.")
    if not ((values >= -1e-3) & (values <= 1.001)).all():
        raise DataError(f"{expected}, but it gave values from {values.min():g} to {values.max():g}.")
    return values.clamp(0, 1)


def _require_allowed(logits: Tensor, first_tokens: Tensor) -> None:
    one_per_prompt = first_tokens[:: len(first_tokens) // len(logits), None].to(logits.device)
    if logits.gather(1, one_per_prompt).isneginf().any():
        raise OptionError(
            "A logits processor now rules out the token that it let the answer begin with, so it keeps a state that "
            "cannot be copied for each sample. Make it depend on input_ids alone, or pass n_samples=0."
        )


class _PrefillCache:
    """Replays the pass over the prompts: the encoder's output, or a causal model's first step with its KV cache."""

    def __init__(self, model: LanguageModel):
        self._module = model.core if model.is_causal else model.core.get_encoder()
        self._input_shapes: list[torch.Size] | None = None  # beams have more rows than samples, so the two cannot share
        self._output: Any = None
        self._is_replayable = True

    def shared(self) -> AbstractContextManager[None]:
        """Serve the first call of one run of `generate` from the cache, or fill the cache from it."""
        return intercepted(self._module, self._first_call)

    def _first_call(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        stop_intercepting(self._module)
        if not self._is_replayable:
            return call(*args, **kwargs)
        shapes = [tensor.shape for tensor in Inputs(args, kwargs).tensors]
        if shapes != self._input_shapes:
            modules = Snapshot(self._module)
            output = call(*args, **kwargs)
            # The output must be all that the call leaves behind. RecurrentGemma keeps its state in its modules.
            self._is_replayable = modules.is_current() and (_has_cache(output) or not _has_cache(kwargs))
            if not self._is_replayable:
                return output
            self._input_shapes, self._output = shapes, output
        return copy.deepcopy(self._output)


def _has_cache(container: Any) -> bool:
    values = container.values() if isinstance(container, Mapping) else container
    return any(type(value).__name__.endswith("Cache") for value in values)


def _copy_callbacks(options: dict[str, Any]) -> dict[str, Any]:
    """Return the keywords of `generate`, with callbacks that share no counter or parser with the given ones."""
    memo: dict[int, Any] = {}
    return options | {name: _copy(options[name], memo, _COPY_DEPTH) for name in _CALLBACK_OPTIONS if name in options}


def _copy(value: Any, memo: dict[int, Any], depth: int) -> Any:
    """Copy like `deepcopy`, but copy closures too, and share models, tokenizers and whatever cannot be copied."""
    is_model = isinstance(value, nn.Module) and next(value.parameters(), None) is not None
    is_tokenizer = hasattr(type(value), "convert_ids_to_tokens")
    if not depth or is_model or is_tokenizer or isinstance(value, int | float | str | type | ModuleType):
        return value
    if id(value) not in memo:
        memo[id(value)] = value  # for references back to it
        memo[id(value)] = _rebuild(value, memo, depth - 1)
    return memo[id(value)]


def _rebuild(value: Any, memo: dict[int, Any], depth: int) -> Any:
    """Make a new object from copies of this one's parts."""

    def copy_part(part: Any) -> Any:
        return _copy(part, memo, depth)

    if isinstance(value, Tensor):
        return value.clone()
    if type(value) is tuple:
        return tuple(map(copy_part, value))
    if isinstance(value, MethodType):
        return MethodType(value.__func__, copy_part(value.__self__))
    if isinstance(value, CellType):
        return value if value == CellType() else CellType(copy_part(value.cell_contents))
    if isinstance(value, FunctionType):
        cells = tuple(_copy(cell, memo, depth + 1) for cell in value.__closure__ or ())
        result = FunctionType(value.__code__, value.__globals__, value.__name__, copy_part(value.__defaults__), cells)
        result.__kwdefaults__ = value.__kwdefaults__
        vars(result).update(vars(value))
        return result
    try:
        result = copy.copy(value)
    except (TypeError, RuntimeError, copy.Error):  # such as a lock, or an object of an extension
        return value
    if result is value:
        return value
    if isinstance(result, list | deque | dict):
        for key in list(result) if isinstance(result, dict) else range(len(result)):
            result[key] = copy_part(result[key])
    if hasattr(result, "__dict__"):
        vars(result).update({name: copy_part(part) for name, part in vars(value).items()})
    return result
