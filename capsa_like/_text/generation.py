"""`Generation`, a model's or a server's answers: their scores, their highlighted text, and their quality.

For an answer of n tokens, with the log probability log pₜ and the entropy Hₜ at token t,

    uncertainty = Σₜ (−log pₜ + Hₜ) / (n + 2) × (1 + disagreement)

A sum over tokens punishes a long answer for its length, and a mean favours a short one. This lies between the two.
"""

import html
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.labelled import is_list_of_arrays
from .._data.batches import to_tensor
from .._errors import DataError, OptionError, WrongTypeError, check_choice, check_integer
from .._kernel.decomposition import pad_tokens, single_model_output
from .._kernel.output import UncertaintyOutput, concatenate, map_fields, with_fields
from .._likelihoods.classification import Categorical
from .._likelihoods.likelihood import IGNORED, is_out_of_scope
from .._model.inputs import pad_to_shape
from .._runtime import registry
from .._runtime.files import text_digest
from .replies import read_answers
from .token_text import TokenText, decode_tokens, field_probabilities

Pieces = list[tuple[str, float]]  # an answer's text in pieces, each with a shade from 0 to 1

DISAGREEMENT = "disagreement"
_LENGTH_OFFSET = 2


@registry.pickled
@dataclass(frozen=True, eq=False, repr=False)
class Generation:
    """Answers, and how far to trust them: what `generate`, `score_text` and `from_logprobs` return.

    Indexing picks rows, and [`cat`][capsa_like.cat] joins batches.

    Attributes:
        sequences: the tokens that `model.generate` returns. A causal model's begin with the prompt.
        answers: the new tokens alone, with the one that ends each answer, padded with −100: `(rows, tokens)`.
        log_prob: of each new token under the model itself, before any temperature or penalty. It is 0 at padding.
        tokens: the uncertainty at each new token, with a `mask`. Its `prediction` is the chosen token's probability.
            Its `fit_id` tells which fit, or which bare model, made the result.
        scores: one number a row for each of "nll" (−log p of the answer), "perplexity", "mean_entropy", "max_nll" (of
            the least likely token) and "length". A wrapper adds "epistemic", and samples add "disagreement". Under
            a constraint they are among the allowed tokens: "forced" counts the tokens that had no alternative, and
            "length" the others. "overruled" sums, over those, −log of the probability that the allowed tokens had.
        uncertainty: one number a row. Higher is less to be trusted. It is the sum over tokens of −log p and the
            entropy, divided by their number plus 2. Samples multiply it by 1 + "disagreement".
        prompt_length: how many columns of `sequences` come before the answers.
        pad_token_id: what fills `sequences` when batches are joined.
        output: all that `model.generate` returned, under `return_dict_in_generate=True`.
        truncated: `True` for each answer that was cut off by a limit or a filter, `(rows,)`. From `score_text`, it
            marks those without an end token. It is `None` where that is unknown.
        allowed_log_prob: as `log_prob`, but among the tokens that a constraint allowed. `None` without constraints.
        source: the model and the number of alternatives of a server's replies. It is empty for a local model.
        vocabulary: for replies, the text behind each id in `answers`. Those ids are hashes, and not the model's.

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
    output: Any = None
    truncated: Tensor | None = None
    allowed_log_prob: Tensor | None = None
    source: str = ""
    vocabulary: dict[int, TokenText] | None = None

    @classmethod
    def from_logprobs(cls, replies: Any, *, top_logprobs: int | None = None) -> "Generation":
        """Read the replies of an OpenAI-style server, with one row for each choice. This opens no connection.

        The entropy at a token is that of the listed alternatives, with all other tokens as one further outcome.

        Args:
            replies: one reply or a list, as the client's objects or as dicts, of chat, Responses or completions. They
                must hold log-probabilities, and be of one model.
            top_logprobs: use at most this many alternatives at each token. By default all are used, and replies
                that list different numbers of them are refused.

        Example:
            ```python
            tokens = [{"token": '{"age": ', "logprob": -0.01}, {"token": "41", "logprob": -0.7}]
            tokens += [{"token": "}", "logprob": -0.01}]
            reply = {"model": "any", "choices": [{"logprobs": {"content": tokens}, "finish_reason": "stop"}]}

            gen = capsa_like.Generation.from_logprobs(reply)
            print(gen.text(), gen.uncertainty, gen.fields())
            ```
        """
        if top_logprobs is not None:
            top_logprobs = check_integer("top_logprobs", top_logprobs, minimum=0)
        rows, source = read_answers(replies, top_logprobs)
        # Hashes make the ids of separate calls agree, so that their results can be joined and recognised.
        distinct = {text for row in rows for text in row.texts}
        ids = {text: int(text_digest([ascii(text)])[:15], 16) for text in distinct}
        lengths = torch.tensor([len(row.texts) for row in rows])
        mask = torch.arange(int(lengths.max())) < lengths[:, None]
        answers = torch.full(mask.shape, IGNORED)
        answers.masked_scatter_(mask, torch.tensor([ids[text] for row in rows for text in row.texts]))
        log_prob = torch.tensor([value for row in rows for value in row.log_prob], dtype=torch.float32)
        entropy = torch.tensor([value for row in rows for value in row.entropy], dtype=torch.float32)
        entropy = entropy.masked_fill(log_prob.isnan(), torch.nan)
        tokens = pad_tokens(single_model_output(log_prob, entropy, Categorical.name), mask)
        scores = scores_of(tokens.logits, tokens.total, tokens)
        truncated = [row.truncated for row in rows]
        return cls(
            sequences=answers,
            answers=answers,
            log_prob=tokens.logits,
            tokens=with_fields(tokens, fit_id=text_digest([ascii(source)])[:16]),
            scores=scores,
            uncertainty=uncertainty_of(scores),
            prompt_length=0,
            pad_token_id=IGNORED,
            truncated=None if None in truncated else torch.tensor(truncated),
            source=source,
            vocabulary={number: text for text, number in ids.items()},
        )

    def text(self, tokenizer: Any = None) -> list[str]:
        """Each answer as a string, without its prompt or any special token.

        Args:
            tokenizer: the model's tokenizer. A server's replies need none.
        """
        if self.vocabulary is None and tokenizer is not None:
            return tokenizer.batch_decode(unpadded(self.answers), skip_special_tokens=True)
        return ["".join(text for text, _ in texts) for texts in self._token_texts(tokenizer)]

    def fields(self, tokenizer: Any = None) -> list[dict[str, float] | None]:
        """For each JSON answer, a dict from each value's path, such as "items.0.price", to its probability.

        That is the product over the tokens that overlap the value's text, with its quotes. Under a constraint in
        `generate`, it is among the allowed tokens. The JSON may be in a code fence. Any other answer gets `None`.

        Args:
            tokenizer: the model's tokenizer. A server's replies need none.
        """
        rows = zip(self._token_texts(tokenizer), self._choice_log_prob, strict=True)
        return [field_probabilities(texts, log_prob[: len(texts)].tolist()) for texts, log_prob in rows]

    def highlight(
        self, tokenizer: Any = None, *, by: Literal["probability", "total", "aleatoric", "epistemic"] = "probability"
    ) -> "Highlight":
        """The answers, shaded where the model is unsure. Show it in a notebook, `print` it, or take its `.html`.

        Args:
            tokenizer: the model's tokenizer. A server's replies need none.
            by: "probability" shades by the chance that another token had come. "total", "aleatoric" and "epistemic"
                shade by that field of `tokens`, against its largest value in the answer.
        """
        check_choice("by", by, ["probability", "total", "aleatoric", "epistemic"])
        if by == "epistemic" and not self.tokens.method:
            raise OptionError("A bare model has no epistemic uncertainty to show. Pass a wrapper to generate.")
        if by == "probability":
            shades = 1 - self._choice_log_prob.exp()
        else:
            values = getattr(self.tokens, by)
            shades = values / values.nan_to_num(0).amax(1, keepdim=True).clamp(min=1e-30)
        rows = zip(self._token_texts(tokenizer), shades.nan_to_num(1), strict=True)
        return Highlight([_shaded_pieces(texts, row[: len(texts)].tolist()) for texts, row in rows])

    @property
    def _choice_log_prob(self) -> Tensor:
        """Each token's log probability among those that could have come."""
        return self.log_prob if self.allowed_log_prob is None else self.allowed_log_prob

    def _token_texts(self, tokenizer: Any) -> list[list[TokenText]]:
        if self.vocabulary is not None:
            return [[self.vocabulary[token] for token in row] for row in unpadded(self.answers)]
        if tokenizer is None:
            raise OptionError("These answers are a local model's token ids. Pass its tokenizer.")
        return [decode_tokens(tokenizer, row) for row in unpadded(self.answers)]

    def to(self, device: torch.device | str) -> "Generation":
        """A copy on another device, without `output`.

        Args:
            device: where to move the tensors.
        """
        return self._map(lambda values: values.to(device))

    def __getitem__(self, rows: Any) -> "Generation":
        """Pick rows. A single row keeps its row axis."""
        if isinstance(rows, str | tuple):
            raise WrongTypeError("A Generation is indexed by row. Read a field as in gen.sequences[:, 1:].")
        rows = rows.to_numpy().copy() if hasattr(rows, "to_numpy") else rows
        index = torch.arange(len(self), device=self.answers.device)[rows].view(-1)
        picked = self._map(lambda values: values[index])
        if self.vocabulary is None:
            return picked
        ids = picked.answers[picked.answers != IGNORED].tolist()  # a row must not carry the other rows' words
        return replace(picked, vocabulary={token: self.vocabulary[token] for token in ids})

    def _map(self, function: Callable[[Any], Any]) -> "Generation":
        """Apply a function to everything that has a row axis, and drop `output`."""
        names = ("sequences", "answers", "log_prob", "tokens", "uncertainty", "truncated", "allowed_log_prob")
        mapped = {name: function(values) for name in names if (values := getattr(self, name)) is not None}
        scores = {name: function(values) for name, values in self.scores.items()}
        return replace(self, scores=scores, output=None, **mapped)

    def __len__(self) -> int:
        return len(self.answers)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"output": None}

    def __repr__(self) -> str:
        means = ", ".join(f"{name} {values.mean():.3g}" for name, values in self.scores.items())
        return f"Generation({len(self)} answers; mean uncertainty {self.uncertainty.mean():.3g}, {means})"


def scores_of(log_prob: Tensor, entropy: Tensor, tokens: UncertaintyOutput) -> dict[str, Tensor]:
    """Compute `Generation.scores`. `log_prob` and `entropy`, (rows, tokens), are the bare model's, and 0 at padding."""
    assert tokens.mask is not None
    length, nll = tokens.mask.sum(1).to(log_prob.dtype), log_prob.sum(1).abs()
    count = length.clamp(min=1)
    scores = {"nll": nll, "perplexity": (nll / count).exp(), "mean_entropy": entropy.sum(1) / count}
    scores |= {"max_nll": log_prob.amin(1).abs(), "length": length}
    if tokens.method:
        scores["epistemic"] = tokens.epistemic.sum(1) / count
    return scores


def uncertainty_of(scores: dict[str, Tensor]) -> Tensor:
    """Compute `Generation.uncertainty`, by the formula at the top of this file."""
    length = scores["length"]
    uncertainty = (scores["nll"] + length * scores["mean_entropy"]) / (length + _LENGTH_OFFSET)
    return uncertainty * (1 + scores[DISAGREEMENT]) if DISAGREEMENT in scores else uncertainty


def origin_of(gen: Generation) -> str:
    """Describe how the scores were made, to tell which are comparable. Saved files hold this text, so it is fixed."""
    samples = "with" if DISAGREEMENT in gen.scores else "without"
    origin = f"generated text from {gen.source or gen.tokens.method or 'a bare model'}, {samples} samples"
    return origin if gen.allowed_log_prob is None else f"{origin}, among allowed tokens"


def unpadded(answers: Tensor) -> list[list[int]]:
    return [row[row != IGNORED].tolist() for row in answers.cpu()]


def is_generation(value: Any) -> bool:
    """Return whether this is a `Generation`, or a non-empty list of them."""
    parts = value if isinstance(value, list | tuple) and value else [value]
    return all(isinstance(part, Generation) for part in parts)


def join_generations(parts: Any) -> Generation:
    """Join a list of batches, with prompts padded on the left and answers on the right. One batch stays as it is."""
    if not is_generation(parts):
        raise WrongTypeError(f"This takes what generate returns, or a list of that, not a {type(parts).__name__}.")
    if isinstance(parts, Generation):
        return parts
    if len(origins := sorted({origin_of(part) for part in parts})) > 1:
        raise DataError(f"These batches cannot be joined: one is {origins[0]}, and another is {origins[1]}.")

    def join(tensors: Sequence[Tensor], value: float) -> Tensor:
        width = max(tensor.shape[1] for tensor in tensors)
        return torch.cat([pad_to_shape(tensor, [width], value) for tensor in tensors])

    prompt_length, pad = max(part.prompt_length for part in parts), parts[0].pad_token_id
    sequences = [F.pad(part.sequences, (prompt_length - part.prompt_length, 0), value=pad) for part in parts]
    answers = join([part.answers for part in parts], IGNORED)
    mask = answers != IGNORED
    widened = [map_fields(lambda values: pad_to_shape(values, [mask.shape[1]], 0), part.tokens) for part in parts]
    tokens = concatenate([with_fields(out, mask=None) for out in widened])
    if len({part.tokens.fit_id for part in parts}) > 1:
        tokens = with_fields(tokens, fit_id="")
    truncated = [part.truncated for part in parts if part.truncated is not None]
    allowed = [part.allowed_log_prob for part in parts if part.allowed_log_prob is not None]
    vocabulary = {token: text for part in parts for token, text in (part.vocabulary or {}).items()}
    return Generation(
        join(sequences, pad),
        answers,
        join([part.log_prob for part in parts], 0),
        with_fields(tokens, prediction=tokens.prediction.masked_fill(~mask, 1), mask=mask),
        {name: torch.cat([part.scores[name] for part in parts]) for name in parts[0].scores},
        torch.cat([part.uncertainty for part in parts]),
        prompt_length,
        pad,
        truncated=torch.cat(truncated) if len(truncated) == len(parts) else None,
        allowed_log_prob=join(allowed, 0) if allowed else None,
        source=parts[0].source,
        vocabulary=vocabulary if parts[0].source else None,
    )


class Highlight:
    """Shaded text, with one line or paragraph for each answer. `pieces` holds each answer's `(text, shade)` pairs."""

    def __init__(self, answers: list[Pieces]):
        self.pieces = answers

    @property
    def html(self) -> str:
        def span(text: str, shade: float) -> str:
            colour = f"rgba(255,110,0,{0.75 * shade:.2f})"
            return f'<span style="background:{colour}" title="{shade:.2f}">{html.escape(_printable(text))}</span>'

        paragraphs = ("".join(span(*piece) for piece in answer) for answer in self.pieces)
        # Without those classes, a notebook would set text between dollar signs as a formula.
        opening = '<p class="tex2jax_ignore mathjax_ignore" style="white-space:pre-wrap">'
        return "\n".join(f"{opening}{paragraph}</p>" for paragraph in paragraphs)

    def _repr_html_(self) -> str:
        return self.html

    def __repr__(self) -> str:
        def coloured(text: str, shade: float) -> str:
            green, blue = 255 - round(110 * shade), 255 - round(190 * shade)
            return f"\x1b[38;2;0;0;0;48;2;255;{green};{blue}m{_printable(text)}\x1b[0m"

        return "\n".join("".join(coloured(*piece) for piece in answer) for answer in self.pieces)


def _shaded_pieces(texts: list[TokenText], shades: list[float]) -> Pieces:
    """Pair each token's text with its shade. Tokens that only make a character together share their darkest shade."""
    stops = [position + 1 for position, (_, is_partial) in enumerate(texts) if not is_partial]
    spans = [slice(start, stop) for start, stop in pairwise([0, *stops])]
    pieces = [("".join(text for text, _ in texts[span]), max(shades[span])) for span in spans]
    return [(text, shade) for text, shade in pieces if text]


def _printable(text: str) -> str:
    """Spell out control characters, so that a model's text cannot command a terminal."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) == "Cc" and c not in "\n\t" else c for c in text)


def quality_of(grades: Any, rows: int) -> Tensor:
    """Read the user's grade of each answer, from 0 to 1, as (rows,) in float64. It is NaN where there is none."""
    if grades is None:
        raise DataError("This needs each answer's quality: True or False, or a number from 0 to 1.")
    parts = [to_tensor(part, "The qualities").cpu() for part in (grades if is_list_of_arrays(grades) else [grades])]
    quality = torch.cat([part.double().masked_fill(is_out_of_scope(part), 0).flatten() for part in parts])
    if len(quality) != rows:
        raise DataError(f"Each of the {rows:,} answers needs one quality, but there are {len(quality):,} values.")
    quality = quality.masked_fill(quality == IGNORED, torch.nan)
    graded = quality[~quality.isnan()]
    if not len(graded):
        raise DataError("No answer was graded: every quality is NaN or -100.")
    if graded.min() < 0 or graded.max() > 1 + 1e-6:
        raise DataError(
            f"A quality is True or False, or a number from 0 to 1, but these span {graded.min():g} to "
            f"{graded.max():g}. Scale them."
        )
    return quality.clamp(max=1)


def is_binary(quality: Tensor) -> bool:
    return bool(((quality == 0) | (quality == 1) | quality.isnan()).all())


def require_varied(quality: Tensor, consequence: str) -> None:
    if quality.min() == quality.max():
        raise DataError(f"All {len(quality):,} answers have the quality {quality[0]:g}, so {consequence}. Grade more.")


def require_no_nan(scores: Tensor) -> Tensor:
    if rows := scores.reshape(len(scores), -1).isnan().any(1).nonzero()[:, 0].tolist():
        raise DataError(f"The scores are NaN in {len(rows)} answers, first in row {rows[0]}. Leave them out.")
    return scores
