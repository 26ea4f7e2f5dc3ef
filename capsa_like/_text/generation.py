"""What `generate` and `score_text` return.

The user's judgement of answers, and how well a score ranks them by it.

Text that is shaded piece by piece, for a notebook and for a terminal.
"""

import html
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .._data.batches import is_array, to_tensor
from .._errors import DataError, OptionError, WrongTypeError, check_choice
from .._kernel.output import UncertaintyOutput, concatenate, map_fields, with_fields
from .._likelihoods.likelihood import IGNORED, is_out_of_scope
from .._model.inputs import padded
from .._runtime import registry

Pieces = list[tuple[str, float]]
"""Each has a shade from 0 to 1."""

_CONTEXT = 8  # earlier tokens, which decide whether a piece begins with a space
_LONGEST_CHARACTER = 4  # in bytes, each of which may be a token


def pieces(tokenizer: Any, tokens: list[int], shades: list[float]) -> Pieces:
    """Tokens that only make a character together are one piece, with their darkest shade."""

    def decoded(start: int, stop: int) -> str:
        return tokenizer.decode(tokens[start:stop], skip_special_tokens=True, clean_up_tokenization_spaces=False)

    found: Pieces = []
    starts = [0]
    for stop in range(1, len(tokens) + 1):
        start, context = starts[-1], starts[-_CONTEXT:][0]
        text = decoded(context, stop)[len(decoded(context, start)) :]
        if not text.endswith("\ufffd") or stop == len(tokens) or stop - start > _CONTEXT * _LONGEST_CHARACTER:
            found.append((text, max(shades[start:stop])))
            starts.append(stop)
    return [piece for piece in found if piece[0]]


class Highlight:
    """One line, or one paragraph, for each answer. `pieces` holds each answer's `(text, shade)` pairs."""

    def __init__(self, answers: list[Pieces]):
        self.pieces = answers

    @property
    def html(self) -> str:
        def span(text: str, shade: float) -> str:
            colour = f"rgba(255,110,0,{0.75 * shade:.2f})"
            return f'<span style="background:{colour}" title="{shade:.2f}">{html.escape(_visible(text))}</span>'

        paragraphs = ("".join(span(*piece) for piece in answer) for answer in self.pieces)
        # Without those classes, a notebook would set text between dollar signs as a formula.
        opening = '<p class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap">'
        return "\n".join(f"{opening}{paragraph}</p>" for paragraph in paragraphs)

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        def coloured(text: str, shade: float) -> str:
            green, blue = 255 - round(110 * shade), 255 - round(190 * shade)
            return f"\x1b[38;2;0;0;0;48;2;255;{green};{blue}m{_visible(text)}\x1b[0m"

        return "\n".join("".join(coloured(*piece) for piece in answer) for answer in self.pieces)


def _visible(text: str) -> str:
    """Control characters are spelt out, so that a model's text cannot command a terminal."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)


def quality_of(given: Any, rows: int) -> Tensor:
    """(rows,) in float64, with NaN for an answer that was not judged."""
    if given is None:
        raise DataError("This needs each answer's quality: True or False, or a number from 0 to 1.")
    batches = isinstance(given, Sequence) and len(given) and (is_array(given[0]) or isinstance(given[0], list))
    parts = [to_tensor(part, "The qualities").cpu() for part in (given if batches else [given])]
    own = torch.cat([part.double().flatten().masked_fill(is_out_of_scope(part).flatten(), 0) for part in parts])
    if len(own) != rows:
        raise DataError(f"Each of the {rows:,} answers needs one quality, but there are {len(own):,} values.")
    own = own.masked_fill(own == IGNORED, torch.nan)
    if not len(judged := own[~own.isnan()]):
        raise DataError("No answer was judged: every quality is NaN or -100.")
    if judged.min() < 0 or judged.max() > 1 + 1e-6:
        raise DataError(
            f"A quality is True or False, or a number from 0 to 1, but these span {judged.min():g} to "
            f"{judged.max():g}. Scale them."
        )
    return own.clamp(max=1)


def is_binary(quality: Tensor) -> bool:
    return bool(((quality == 0) | (quality == 1) | quality.isnan()).all())


def require_varied(quality: Tensor, what: str) -> None:
    if quality.min() == quality.max():
        raise DataError(f"All {len(quality):,} answers have the quality {quality[0]:g}, so {what}. Judge more of them.")


def require_scored(scores: Tensor) -> Tensor:
    if rows := scores.reshape(len(scores), -1).isnan().any(1).nonzero()[:, 0].tolist():
        raise DataError(f"The scores are NaN in {len(rows)} answers, first in row {rows[0]}. Leave them out.")
    return scores


def prediction_rejection_ratio(doubt: Tensor, quality: Tensor) -> float:
    """1 for the best order of rejection and 0 for a random one (Malinin and Gales, 2021).

    The area is the mean quality of the answers that are kept, averaged over rejecting none up to half of them.
    """

    def gain(order_by: Tensor) -> Tensor:
        _, group, counts = order_by.unique(return_inverse=True, return_counts=True)
        ranked = (group.bincount(quality) / counts).repeat_interleave(counts)  # tied answers share their mean
        kept = ranked.cumsum(0) / torch.ones_like(ranked).cumsum(0)
        return kept[-max(2, len(kept) // 2) :].mean() - quality.mean()

    return float(gain(doubt) / gain(-quality))


DISAGREEMENT = "disagreement"
_MORE_TOKENS = 2


@registry.pickled
@dataclass(frozen=True, eq=False, repr=False)
class Generation:
    """Answers, and how far to trust them: what `generate` and `score_text` return.

    Indexing picks rows, and [`cat`][capsa_like.cat] joins batches.

    Attributes:
        sequences: the tokens that `model.generate` returns. A causal model's begin with the prompt.
        answers: the new tokens alone, with the one that ends each answer, padded with −100: `(rows, tokens)`.
        log_prob: of each new token under the model itself, before any temperature or penalty. It is 0 at padding.
        tokens: the uncertainty at each new token, with a `mask`. Its `prediction` is the chosen token's probability.
            Its `fit_id` tells which fit, or which bare model, made the result.
        scores: one number a row for each of "nll" (−log p of the answer), "perplexity", "mean_entropy", "max_nll" (of
            the least likely token) and "length". A wrapper adds "epistemic", and samples add "disagreement".
        uncertainty: one number a row. Higher is less to be trusted. It is the sum over tokens of −log p and the
            entropy, divided by their number plus 2. Samples multiply it by 1 + "disagreement".
        prompt_length: how many columns of `sequences` come before the answers.
        pad_token_id: what fills `sequences` when batches are joined.
        output: all that `model.generate` returned, under `return_dict_in_generate=True`.

    Example:
        ```python
        import transformers

        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
        gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, **sizes))
        gen = capsa_like.generate(gpt, torch.randint(2, 20, (3, 5)), max_new_tokens=4)

        worst = gen[gen.uncertainty.argmax()]
        print(worst.answers, worst.scores["perplexity"], worst.tokens.total)
        ```
    """

    sequences: Tensor
    answers: Tensor
    log_prob: Tensor
    tokens: UncertaintyOutput
    scores: dict[str, Tensor]
    uncertainty: Tensor
    prompt_length: int
    pad_token_id: int
    output: Any = field(default=None)

    def text(self, tokenizer: Any) -> list[str]:
        """Each answer as a string, without its prompt or any special token.

        Args:
            tokenizer: the model's tokenizer.
        """
        return tokenizer.batch_decode(unpadded(self.answers), skip_special_tokens=True)

    def highlight(
        self, tokenizer: Any, *, by: Literal["probability", "total", "aleatoric", "epistemic"] = "probability"
    ) -> Highlight:
        """The answers, shaded where the model is unsure. Show it in a notebook, `print` it, or take its `.html`.

        Args:
            tokenizer: the model's.
            by: "probability" shades by the chance that another token had come. "total", "aleatoric" and "epistemic"
                shade by that field of `tokens`, against its largest value in the answer.
        """
        check_choice("by", by, ["probability", "total", "aleatoric", "epistemic"])
        if by == "epistemic" and not self.tokens.method:
            raise OptionError("A bare model has no epistemic uncertainty to show. Pass a wrapper to generate.")
        values = 1 - self.log_prob.exp() if by == "probability" else getattr(self.tokens, by)
        shades = values if by == "probability" else values / values.amax(1, keepdim=True).clamp(min=1e-30)
        rows = zip(unpadded(self.answers), shades.nan_to_num(1).tolist(), strict=True)
        return Highlight([pieces(tokenizer, tokens, own) for tokens, own in rows])

    def to(self, device: torch.device | str) -> "Generation":
        """A copy on another device, without `output`.

        Args:
            device: where to move the tensors.
        """
        return self._mapped(lambda own: own.to(device))

    def __getitem__(self, rows: Any) -> "Generation":
        """A single row keeps its row axis."""
        if isinstance(rows, str | tuple):
            raise WrongTypeError("A Generation is indexed by row. Read a field as in gen.sequences[:, 1:].")
        rows = rows.to_numpy().copy() if hasattr(rows, "to_numpy") else rows
        index = torch.arange(len(self), device=self.answers.device)[rows].view(-1)
        return self._mapped(lambda own: own[index])

    def _mapped(self, function: Any) -> "Generation":
        each = map(function, (self.sequences, self.answers, self.log_prob, self.tokens))
        scores = {name: function(own) for name, own in self.scores.items()}
        sequences, answers, log_prob, tokens = each
        uncertainty = function(self.uncertainty)
        return Generation(
            sequences, answers, log_prob, tokens, scores, uncertainty, self.prompt_length, self.pad_token_id
        )

    def __len__(self) -> int:
        return len(self.answers)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"output": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __repr__(self) -> str:
        means = ", ".join(f"{name} {own.mean():.3g}" for name, own in self.scores.items())
        return f"Generation({len(self)} answers; mean uncertainty {self.uncertainty.mean():.3g}, {means})"


def unpadded(answers: Tensor) -> list[list[int]]:
    return [[token for token in row if token != IGNORED] for row in answers.tolist()]


def scores_of(log_prob: Tensor, entropy: Tensor, tokens: UncertaintyOutput) -> dict[str, Tensor]:
    """`log_prob` and `entropy` are the model's own, and 0 at padding."""
    assert tokens.mask is not None
    length, nll = tokens.mask.sum(1).to(log_prob.dtype), log_prob.sum(1).abs()
    scores = {"nll": nll, "perplexity": (nll / length).exp(), "mean_entropy": entropy.sum(1) / length}
    scores |= {"max_nll": log_prob.amin(1).abs(), "length": length}
    return scores | ({"epistemic": tokens.epistemic.sum(1) / length} if tokens.method else {})


def uncertainty_of(scores: dict[str, Tensor]) -> Tensor:
    """A sum over tokens punishes a long answer for its length, and a mean flatters a short one. This lies between."""
    length = scores["length"]
    doubt = (scores["nll"] + length * scores["mean_entropy"]) / (length + _MORE_TOKENS)
    return doubt * (1 + scores[DISAGREEMENT]) if DISAGREEMENT in scores else doubt


def origin_of(gen: Generation) -> str:
    """What the meaning of its numbers depends on. Saved rules hold this text, so it is part of their format."""
    samples = "with" if DISAGREEMENT in gen.scores else "without"
    return f"generated text from {gen.tokens.method or 'a bare model'}, {samples} samples"


def is_text(given: Any) -> bool:
    """A `Generation`, or a list of them."""
    several = isinstance(given, list | tuple) and len(given) > 0
    return all(isinstance(part, Generation) for part in (given if several else [given]))


def joined(given: Any) -> Generation:
    """One `Generation`, or several as one. Prompts are padded on the left and answers on the right."""
    if not is_text(given):
        raise WrongTypeError(f"This takes what generate returns, or a list of that, not a {type(given).__name__}.")
    if isinstance(given, Generation):
        return given
    if len(origins := sorted({origin_of(part) for part in given})) > 1:
        raise DataError(f"These batches cannot be joined: one is {origins[0]}, and another is {origins[1]}.")
    width, prompt = max(part.answers.shape[1] for part in given), max(part.prompt_length for part in given)
    pad = given[0].pad_token_id
    shifted = [F.pad(part.sequences, (prompt - part.prompt_length, 0), value=pad) for part in given]

    def join(parts: Sequence[Tensor], value: float, width: int = width) -> Tensor:
        return torch.cat([padded(part, [width], value) for part in parts])

    answers = join([part.answers for part in given], IGNORED)
    each = [with_fields(map_fields(lambda own: join([own], 0), part.tokens), mask=None) for part in given]
    tokens, mask = concatenate(each), answers != IGNORED
    if len({part.tokens.fit_id for part in given}) > 1:
        tokens = with_fields(tokens, fit_id="")
    return Generation(
        join(shifted, pad, max(own.shape[1] for own in shifted)),
        answers,
        join([part.log_prob for part in given], 0),
        with_fields(tokens, prediction=tokens.prediction.masked_fill(~mask, 1), mask=mask),
        {name: torch.cat([part.scores[name] for part in given]) for name in given[0].scores},
        torch.cat([part.uncertainty for part in given]),
        prompt,
        pad,
    )
