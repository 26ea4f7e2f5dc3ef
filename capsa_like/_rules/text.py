"""Generated text, as a rule reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from .._errors import DataError, OptionError, check_choice
from .._evaluation.labelled import on_host
from .._kernel.layout import Layout
from .._text.confidence import Confidence
from .._text.generation import joined
from .._text.quality import is_binary, quality_of
from .reading import Reading

UNCERTAINTY = "uncertainty"


@dataclass(frozen=True)
class TextReading(Reading):
    """`given` is a `Generation`, and `out` has its tokens."""

    @classmethod
    def of_text(cls, given: Any, mask: Any) -> Self:
        if mask is not None:
            raise OptionError("Generated text has its own mask. Leave mask out.")
        gen = joined(given)
        return cls(gen, gen.tokens, on_host(gen.tokens), Layout(tuple(gen.answers.shape), None), None)

    def row_scores(self, score: str | Callable[[Any], Any]) -> Tensor:
        if isinstance(score, Confidence):  # which is high where a score is low
            return 1 - self.called(score)
        if callable(score):
            return super().row_scores(score)
        named = {UNCERTAINTY: self.given.uncertainty} | self.given.scores
        check_choice("score", score, named)
        return named[score].to("cpu", torch.float64)

    def errors(self, correct: Any) -> tuple[Tensor, Tensor]:
        """Which answers are wrong, and which were judged."""
        if not is_binary(quality := quality_of(correct, len(self))):
            raise DataError("A rule counts errors, so each answer is right or wrong. Pass, say, quality >= 0.5.")
        return quality == 0, ~quality.isnan()
