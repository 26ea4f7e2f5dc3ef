"""`Confidence`: a logistic regression from an answer's scores to its expected quality.

The features are the logs of `gen.uncertainty` and of each of `gen.scores`. Saved fits depend on their formulas, and on
those of `_sketched_values`, by which a Bloom filter (`RowSketch`) recognises the answers of the fit.
"""

import zlib
from dataclasses import asdict, dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.learnt_rows import RowSketch
from .._errors import DataError, NotFittedError
from .._kernel.output import require_same_fit
from .._runtime import files, registry
from .._runtime.randomness import generator
from .generation import (
    DISAGREEMENT,
    Generation,
    join_generations,
    origin_of,
    quality_of,
    require_no_nan,
    require_varied,
)

_MIN_ANSWERS = 30
_SCORE_FLOOR = 0.01  # in nats. Below it, differences between confident answers say little
_RIDGE_PENALTIES = (1e6, 100.0, 10.0)  # on all features but `uncertainty`, strongest first
_WINNING_MARGIN = 2.0  # standard errors by which a weaker penalty must win
_N_FOLDS = 10
_NEWTON_STEPS = 12
_ANSWERS_PER_BOUND = 5  # a feature's bound is the mean of so many extremes, so that it reveals no single answer


@dataclass(frozen=True)
class _ConfidenceFit:
    """The fitted state, for D features. The fields' names are keys in saved files and pickles."""

    origin: str  # as `origin_of` gives it
    fit_id: str  # of the wrapper or the model that wrote the answers
    scores: list[str]  # the names of the features after `uncertainty`
    sketches: dict[str, RowSketch]  # of the fit's answers, by the kind of `_sketched_values`
    slopes: Tensor  # (D,)
    intercept: Tensor
    bounds: Tensor  # (2, D): the range of each feature in the fit

    @classmethod
    def from_stored(cls, stored: dict[str, Any]) -> Self:
        """Rebuild it from a saved file or a pickle, of this release or an earlier one."""
        if "seen" in stored:  # older releases had no sketches, but the distinct "nll" of the fit's answers
            sketches = {"nll": RowSketch.of(stored["seen"][:, None], len(stored["seen"]))}
        else:
            sketches = {kind: RowSketch(**sketch) for kind, sketch in stored["sketches"].items()}
        regression = stored["slopes"], stored["intercept"], stored["bounds"]
        return cls(stored["origin"], stored.get("fit_id", ""), stored["scores"], sketches, *regression)


@registry.pickled
class Confidence:
    """The expected quality of an answer, from 0 to 1, fitted on a few hundred graded ones.

    It is a logistic regression on the logs of `gen.uncertainty` and of its parts, which stays close to the first unless
    cross-validation shows that the others help. It holds for the model, decoding and kind of prompts of its fit,
    and refuses the answers of another model or of another fit of a wrapper.

    Example:
        ```python
        import transformers

        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
        gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, **sizes))
        gen = capsa_like.generate(gpt, torch.randint(2, 20, (100, 5)), max_new_tokens=2)
        correct = torch.rand(80) < 0.7  # in place of your grades for the first 80 answers

        confidence = capsa_like.Confidence().fit(gen[:80], correct)
        print(confidence(gen[80:]))  # the chance that each of the others is correct
        ```
    """

    def __init__(self) -> None:
        self._fit: _ConfidenceFit | None = None

    def fit(self, gen: Any, quality: Any) -> Self:
        """Learn from at least 30 graded answers, and return the `Confidence`. If this fails, it stays as it was.

        Args:
            gen: a `Generation`, or a list of them.
            quality: of each answer, as booleans or from 0 to 1. NaN leaves an answer out.
        """
        gen = join_generations(gen)
        y = quality_of(quality, len(gen))
        names, graded = list(gen.scores), ~y.isnan()
        x, y = require_no_nan(_features(gen, names))[graded], y[graded]
        if len(y) < _MIN_ANSWERS:
            raise DataError(
                f"Confidence needs at least {_MIN_ANSWERS} graded answers, and is best with 200. It got {len(y)}."
            )
        require_varied(y, "nothing tells the good from the bad")
        ordered = x.sort(0).values
        bounds = torch.stack([ordered[:_ANSWERS_PER_BOUND].mean(0), ordered[-_ANSWERS_PER_BOUND:].mean(0)])
        x = _clamp_features(x, bounds)
        mean, std = x.mean(0), x.std(0).clamp(min=0.05)
        weights = _cross_validate(F.pad((x - mean) / std, (1, 0), value=1), y)
        slopes = weights[1:] / std
        intercept = weights[0] - slopes @ mean
        sketches = {kind: RowSketch.of(_sketched_values(gen, kind)[graded], len(y)) for kind in ("scores", "text")}
        self._fit = _ConfidenceFit(origin_of(gen), gen.tokens.fit_id, names, sketches, slopes, intercept, bounds)
        return self

    def __call__(self, gen: Any) -> Tensor:
        """The expected quality of each answer, shaped `(rows,)`. Higher is more to be trusted.

        Args:
            gen: a `Generation`, or a list of them.
        """
        fit, gen = self._required_fit(), join_generations(gen)
        if origin_of(gen) != fit.origin:
            raise DataError(f"This Confidence was fitted on {fit.origin}, but is called with {origin_of(gen)}.")
        require_same_fit("This Confidence", fit.fit_id, gen.tokens.fit_id)
        x = _clamp_features(_features(gen, fit.scores), fit.bounds)
        return (x @ fit.slopes + fit.intercept).sigmoid().to(gen.uncertainty)

    def has_seen(self, gen: Generation) -> bool:
        """Whether many of these are answers of its fit. `AbstentionRule` refuses those, as it is optimistic on them.

        Args:
            gen: the answers. They are compared with a sketch, which cannot tell a few of them from chance.
        """
        gen, sketches = join_generations(gen), self._required_fit().sketches
        return len(gen) > 0 and any(sketches[kind].overlap(_sketched_values(gen, kind)) > 0 for kind in sketches)

    def save(self, path: files.FilePath) -> None:
        """Write one safetensors file, for [`load`][capsa_like.load].

        Args:
            path: the file to write. An interrupted save leaves an earlier file as it was.
        """
        stored = asdict(self._required_fit())
        tensors = {name: stored.pop(name) for name in ("slopes", "intercept", "bounds")}
        files.save(path, {"confidence": stored}, tensors)

    def _required_fit(self) -> _ConfidenceFit:
        if self._fit is None:
            raise NotFittedError("This Confidence is not fitted. Call .fit(gen, quality) first.")
        return self._fit

    def __getstate__(self) -> dict[str, Any]:
        return {"state": None if self._fit is None else asdict(self._fit)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._fit = None if state["state"] is None else _ConfidenceFit.from_stored(state["state"])

    def __repr__(self) -> str:
        return "Confidence()"


@registry.reader("confidence")
def _load(contents: dict[str, Any], tensors: dict[str, Tensor], *_: Any) -> Confidence:
    confidence = Confidence()
    confidence._fit = _ConfidenceFit.from_stored(contents["confidence"] | tensors)
    return confidence


def _features(gen: Generation, names: list[str]) -> Tensor:
    """Return the logs of `uncertainty` and of the named scores, (rows, 1 + names). The disagreement stays linear."""
    columns = []
    for name, values in [("uncertainty", gen.uncertainty), *((name, gen.scores[name]) for name in names)]:
        values = values.to("cpu", torch.float64)
        if name == "perplexity":
            values = values.log()
        columns.append(values if name == DISAGREEMENT else (values.clamp(max=1e4) + _SCORE_FLOOR).log())
    return torch.stack(columns, 1)


def _clamp_features(x: Tensor, bounds: Tensor) -> Tensor:
    """Clamp the features to their range in the fit. Only `uncertainty`, the first, may extrapolate."""
    return torch.cat([x[:, :1], x[:, 1:].clamp(*bounds[:, 1:])], 1)


def _sketched_values(gen: Generation, kind: str) -> Tensor:
    """Return the numbers by which an answer is recognised, (rows, columns).

    Both "scores" and "text" are needed. In half precision, scores change with the batch, and only the text stays. An
    encoder-decoder's short answers repeat, and only their scores differ. "nll" is for files of older releases.
    """
    if kind == "nll":
        return gen.scores["nll"][:, None]
    if kind == "scores":
        return _features(gen, ["nll", "mean_entropy"])[:, 1:]
    # The two halves of a checksum of each row's tokens, and its `uncertainty` to within a factor of e.
    texts = ([token for token in row if token != gen.pad_token_id] for row in gen.sequences.tolist())
    checksums = [divmod(zlib.crc32(str(text).encode()), 2**16) for text in texts]
    return torch.cat([torch.tensor(checksums, dtype=torch.float64, device="cpu"), _features(gen, []).round()], 1)


def _cross_validate(x: Tensor, y: Tensor) -> Tensor:
    """Return the weights under the strongest penalty, unless a weaker one clearly does better on the held-out folds."""
    fold = torch.randperm(len(y), generator=generator(0, "folds"), device="cpu") % _N_FOLDS
    train_masks = (fold != torch.arange(_N_FOLDS + 1, device="cpu")[:, None]).double()  # the last has every row
    fits = [_logistic_regression(x, y, train_masks, penalty) for penalty in _RIDGE_PENALTIES]
    losses = [F.binary_cross_entropy_with_logits((x * weights[fold]).sum(1), y, reduction="none") for weights in fits]
    gains = losses[0] - torch.stack(losses)
    best = (gains.mean(1) - _WINNING_MARGIN * gains.std(1) / len(y) ** 0.5).argmax()
    return fits[int(best)][-1]


def _logistic_regression(x: Tensor, y: Tensor, train_masks: Tensor, penalty: float) -> Tensor:
    """Fit weights (M, D) by Newton's method on x (N, D), for each of the masks (M, N) at once.

    Columns 0 and 1 of x are the intercept and `uncertainty`, which get weak ridge penalties of their own.
    """
    ridge = torch.cat([x.new_tensor([1e-3, 0.5]), x.new_full((x.shape[1] - 2,), penalty)])
    weights = x.new_zeros(len(train_masks), x.shape[1])
    for _ in range(_NEWTON_STEPS):
        p = (weights @ x.T).sigmoid()
        gradient = (train_masks * (p - y)) @ x + ridge * weights
        hessian = (x.T * (train_masks * p * (1 - p))[:, None]) @ x + ridge.diag()
        weights = weights - torch.linalg.solve(hessian, gradient)
    return weights
