"""Further answers to the same prompts, drawn from the model, and how much they disagree with the first."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._errors import DataError, ModelError, OptionError
from .._runtime.seeds import generator
from .._text.generation import unpadded
from .fresh import has_processors, with_fresh_callbacks
from .language_model import LanguageModel
from .prefill import Prefill
from .recorder import Recorder, Scored, plain_decoding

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
