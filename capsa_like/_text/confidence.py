"""From the scores of an answer to its expected quality."""

import zlib
from dataclasses import asdict
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.learnt_rows import RowSketch
from .._errors import DataError, NotFittedError
from .._kernel.output import require_same_fit
from .._runtime import files, registry
from .._runtime.randomness import generator
from .generation import DISAGREEMENT, Generation, joined, origin_of, quality_of, require_scored, require_varied

_FEWEST = 30
_FLOOR = 0.01  # nats. Below it, differences between sure answers say little
_PENALTIES = (1e6, 100.0, 10.0)  # on all but `uncertainty`, strongest first
_MARGIN = 2.0  # standard errors by which a weaker penalty must win
_FOLDS, _STEPS = 10, 12
_EXTREMES = 5  # answers whose mean is a bound, so that it is no single answer's score


@registry.pickled
class Confidence:
    """The expected quality of an answer, from 0 to 1, learnt from a few hundred judged ones.

    It is a logistic regression on the logs of `gen.uncertainty` and of its parts, which stays close to the first unless
    cross-validation shows that the others help. It holds for the model, decoding and kind of prompts of its fit,
    and refuses the answers of another model or of another fit of a wrapper.

    Example:
        ```python
        import transformers

        sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1, "pad_token_id": 0}
        gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=20, **sizes))
        gen = capsa_like.generate(gpt, torch.randint(2, 20, (100, 5)), max_new_tokens=2)
        correct = torch.rand(80) < 0.7  # in place of your judgement of the first 80 answers

        confidence = capsa_like.Confidence().fit(gen[:80], correct)
        print(confidence(gen[80:]))  # the chance that each of the others is correct
        ```
    """

    def __init__(self) -> None:
        self._state: dict[str, Any] | None = None

    def fit(self, gen: Any, quality: Any) -> Self:
        """Learn from at least 30 judged answers, and return the `Confidence`. If this fails, it stays as it was.

        Args:
            gen: what `generate` or `score_text` returned, or a list of that.
            quality: of each answer, as booleans or from 0 to 1. NaN leaves an answer out.
        """
        gen = joined(gen)
        judged = ~(y := quality_of(quality, len(gen))).isnan()
        x, y = require_scored(_features(gen, names := list(gen.scores)))[judged], y[judged]
        if len(y) < _FEWEST:
            raise DataError(
                f"Confidence needs at least {_FEWEST} judged answers, and is best with 200. It got {len(y)}."
            )
        require_varied(y, "nothing tells the good from the bad")
        ordered = x.sort(0).values
        bounds = torch.stack([ordered[:_EXTREMES].mean(0), ordered[-_EXTREMES:].mean(0)])
        x = _within(x, bounds)
        centre, scale = x.mean(0), x.std(0).clamp(min=0.05)
        weights = _cross_validated(F.pad((x - centre) / scale, (1, 0), value=1), y)
        slopes = weights[1:] / scale
        sketches = {name: _sketch(_SKETCHED[name](gen)[judged]) for name in ("scores", "text")}
        fitted = {"slopes": slopes, "intercept": weights[0] - slopes @ centre, "bounds": bounds}
        known = {"origin": origin_of(gen), "fit_id": gen.tokens.fit_id, "scores": names, "sketches": sketches}
        self._state = known | fitted
        return self

    def __call__(self, gen: Any) -> Tensor:
        """The expected quality of each answer, shaped `(rows,)`. Higher is more to be trusted.

        Args:
            gen: what `generate` or `score_text` returned, or a list of that.
        """
        state, gen = self._fitted(), joined(gen)
        if origin_of(gen) != state["origin"]:
            raise DataError(f"This Confidence was fitted on {state['origin']}, but is called with {origin_of(gen)}.")
        require_same_fit("This Confidence", state.get("fit_id", ""), gen.tokens.fit_id)
        x = _within(_features(gen, state["scores"]), state["bounds"])
        return (x @ state["slopes"] + state["intercept"]).sigmoid().to(gen.uncertainty)

    def has_seen(self, gen: Generation) -> bool:
        """Whether many of these are answers of its fit. `AbstentionRule` refuses those, as they would flatter it.

        Args:
            gen: the answers. They are compared with a sketch, which cannot tell a few of them from chance.
        """
        gen, sketches = joined(gen), self._fitted()["sketches"]
        return len(gen) > 0 and any(
            RowSketch(**sketch).overlap(_SKETCHED[name](gen)) > 0 for name, sketch in sketches.items()
        )

    def save(self, path: files.FilePath) -> None:
        """Write one safetensors file, for [`load`][capsa_like.load].

        Args:
            path: the file to write. An interrupted save leaves an earlier file as it was.
        """
        tensors = {name: own for name, own in self._fitted().items() if isinstance(own, Tensor)}
        files.save(path, {"confidence": {k: own for k, own in self._fitted().items() if k not in tensors}}, tensors)

    def _fitted(self) -> dict[str, Any]:
        if self._state is None:
            raise NotFittedError("This Confidence is not fitted. Call .fit(gen, quality) first.")
        return self._state

    def __getstate__(self) -> dict[str, Any]:
        return {"state": self._state}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._state = state["state"]
        if self._state is not None and "seen" in self._state:  # older releases listed each answer's "nll"
            self._state = dict(self._state)
            self._state["sketches"] = {"nll": _sketch(self._state.pop("seen")[:, None])}

    def __repr__(self) -> str:
        return "Confidence()"


@registry.reader("confidence")
def _loaded(contents: dict[str, Any], tensors: dict[str, Tensor], *_: Any) -> Confidence:
    confidence = Confidence()
    confidence.__setstate__({"state": contents["confidence"] | tensors})
    return confidence


def _features(gen: Generation, names: list[str]) -> Tensor:
    """(rows, 1 + names). Saved fits depend on these formulas."""

    def feature(name: str, values: Tensor) -> Tensor:
        values = values.to("cpu", torch.float64)
        values = values.log() if name == "perplexity" else values
        return values if name == DISAGREEMENT else (values.clamp(max=1e4) + _FLOOR).log()

    return torch.stack([feature("", gen.uncertainty), *(feature(name, gen.scores[name]) for name in names)], 1)


def _within(x: Tensor, bounds: Tensor) -> Tensor:
    """Clamp the features. Only `uncertainty`, the first, is trusted past what was seen."""
    return torch.cat([x[:, :1], x[:, 1:].clamp(*bounds[:, 1:])], 1)


def _sketch(rows: Tensor) -> dict[str, Any]:
    return asdict(RowSketch.of(rows, len(rows)))


def _text_columns(gen: Generation) -> Tensor:
    """Two halves of a hash of each row's tokens, and its `uncertainty` to within a factor of e."""
    texts = ([token for token in row if token != gen.pad_token_id] for row in gen.sequences.tolist())
    hashes = [divmod(zlib.crc32(str(text).encode()), 2**16) for text in texts]
    return torch.cat([torch.tensor(hashes, dtype=torch.float64, device="cpu"), _features(gen, []).round()], 1)


# What an answer is recognised by. In half precision, scores change with the batch, and only the text stays. An
# encoder-decoder's short answers repeat, and only their scores differ. Saved fits depend on these formulas.
_SKETCHED = {
    "scores": lambda gen: _features(gen, ["nll", "mean_entropy"])[:, 1:],
    "text": _text_columns,
    "nll": lambda gen: gen.scores["nll"][:, None],
}


def _cross_validated(x: Tensor, y: Tensor) -> Tensor:
    """The weights under the strongest penalty, unless another clearly does better on left-out folds."""
    folds = torch.randperm(len(y), generator=generator(0, "folds"), device="cpu") % _FOLDS
    used = (folds != torch.arange(_FOLDS + 1, device="cpu")[:, None]).double()  # the last has every row
    each = [_logistic(x, y, used, penalty) for penalty in _PENALTIES]
    losses = [F.binary_cross_entropy_with_logits((x * own[folds]).sum(1), y, reduction="none") for own in each]
    gains = torch.stack([losses[0] - own for own in losses])
    return each[int((gains.mean(1) - _MARGIN * gains.std(1) / len(y) ** 0.5).argmax())][-1]


def _logistic(x: Tensor, y: Tensor, used: Tensor, penalty: float) -> Tensor:
    """Newton's method, for each set of `used` rows at once. Columns 0 and 1 are the intercept and `uncertainty`."""
    ridge = torch.cat([x.new_tensor([1e-3, 0.5]), x.new_full((x.shape[1] - 2,), penalty)])
    weights = x.new_zeros(len(used), x.shape[1])
    for _ in range(_STEPS):
        p = (weights @ x.T).sigmoid()
        hessian = (x.T * (used * p * (1 - p))[:, None]) @ x + ridge.diag()
        weights = weights - torch.linalg.solve(hessian, (used * (p - y)) @ x + ridge * weights)
    return weights
