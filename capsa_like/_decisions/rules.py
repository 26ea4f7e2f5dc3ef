"""Rules that turn a result into a decision, with a guarantee for rows that are exchangeable with the held-out ones."""

import inspect
import math
from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any, Self

import torch
from torch import Tensor

from .._errors import (
    DataError,
    NotFittedError,
    OptionError,
    check_choice,
    check_each_positive,
    check_share,
    warn,
)
from .._evaluation.labelled import (
    SCORES,
    Labelled,
    by_row,
    counted,
    has_real_targets,
    is_categorical,
    layout_of,
    log_probabilities,
    on_host,
    require_known,
    require_means,
    row_scores,
)
from .._kernel.output import UncertaintyOutput
from .._runtime import files, registry
from .thresholds import conformal_quantile, rows_for_quantile, rows_for_risk, selective_threshold, tie_margin

_ROUNDING = 8 * torch.finfo(torch.float32).eps


class _Rule:
    _fitted: tuple[str, float] | None = None
    """The `_kind` of result, and the threshold."""
    _margin = 0.0
    """A score within this of the threshold is tied with it."""
    _origin: list[Any] | None = None
    """The method and the components of the result that it was fitted on. Rules from before 0.6 lack them."""

    def __init_subclass__(cls) -> None:
        if registry.home_of(cls) is None:
            registry.register("rule", cls.__name__, cls)
            registry.pickled(cls)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Pickles hold the attributes by name. An option that one lacks takes its default."""
        options = inspect.signature(self._stored_class()).parameters.values()
        vars(self).update({option.name: option.default for option in options} | state)

    @classmethod
    def _stored_class(cls) -> Any:
        return next(kind for kind in cls.__mro__ if registry.home_of(kind) is None)

    @property
    def threshold_(self) -> float:
        """On the rule's score."""
        if self._fitted is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call .fit on held-out rows first.")
        return self._fitted[1]

    def save(self, path: files.FilePath) -> None:
        """Write one safetensors file for `capsa_like.load`, whole or not at all."""
        threshold = torch.tensor(self.threshold_, dtype=torch.float64, device="cpu")
        kind = self._stored_class()
        options = {name: getattr(self, name) for name in inspect.signature(kind).parameters}
        assert self._fitted is not None
        fitted = {"kind": self._fitted[0], "margin": self._margin, "origin": self._origin}
        files.save(path, {"rule": kind.__name__, "options": options, **fitted}, {"threshold": threshold})

    def _keep(self, out: UncertaintyOutput, mask: Any, threshold: float, scores: Tensor) -> None:
        self._fitted, self._margin = (_kind(out, mask), threshold), tie_margin(scores, threshold)
        self._origin = [out.method, sorted(out.components)]

    def _read(self, out: UncertaintyOutput, mask: Any = None) -> tuple[UncertaintyOutput, float]:
        threshold, own = self.threshold_, on_host(out)
        assert self._fitted is not None
        if self._origin is None:  # its threshold was found with any padding counted
            own = replace(own, mask=None)
        kinds = [_kind(own, mask), *([] if own.mask is None else [_kind(own, own.mask), _kind(own, None)])]
        if self._fitted[0] not in kinds:
            raise DataError(f"The rule was fitted for {self._fitted[0]}, but is called with {kinds[0]}.")
        method, components = self._origin or ("", sorted(own.components))
        if components != sorted(own.components) or (method and own.method and method != own.method):
            raise DataError(
                f"The rule was fitted on a result of {method or components}, but is called with one of "
                f"{own.method or list(own.components)}. Its threshold holds only for the wrapper of its fit."
            )
        return own, threshold

    def _require_rows(self, rows: int, needed: int) -> None:
        if rows < needed:
            raise DataError(
                f"{self!r} needs at least {needed:,} held-out rows to keep its promise, but there are {rows:,}. "
                "Pass more rows, or ask for less."
            )

    def __repr__(self) -> str:
        options = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_" and value is not None)
        return f"{type(self).__name__}({', '.join(options)})"


class AbstentionRule(_Rule):
    """Which rows to answer. With a chance of `confidence`, the answered ones err at most `max_error` of the time.

    That chance is over the held-out rows, which must be drawn independently from the distribution of later ones, and
    be unseen by the model and the wrapper. A row with several outputs is an error if any of them is.

    Args:
        max_error: the share of answered rows that may be wrong.
        confidence: the chance that the promise holds.
        tolerance: in regression, the largest miss that is not an error, or one for each output.
        score: "total" or "epistemic", to rank the rows by. `None` ranks by the top probability, or by the variance.
    """

    def __init__(
        self,
        max_error: float,
        confidence: float = 0.95,
        *,
        tolerance: float | Sequence[float] | None = None,
        score: str | None = None,
    ):
        if score is not None:
            check_choice("score", score, ["epistemic", "total"])
        self.max_error, self.confidence = check_share("max_error", max_error), check_share("confidence", confidence)
        self.tolerance, self.score = None if tolerance is None else check_each_positive("tolerance", tolerance), score

    def fit(self, out: UncertaintyOutput, targets: Any, *, mask: Any = None, ignore_index: int | None = None) -> Self:
        """`mask` marks the real tokens of padded rows, where the result does not. The call then needs one too.

        `ignore_index` is a target that is left out. `None` takes the wrapper's.
        """
        labelled = Labelled.of(out, targets, ignore_index=ignore_index)
        require_means(out, "AbstentionRule")
        keep = labelled.keep.view(len(out), -1).any(1)
        scores, wrong = self._scores(labelled.out, mask)[keep], self._wrong(labelled)[keep]
        self._require_rows(len(scores), rows_for_risk(self.max_error, 1 - self.confidence))
        self._keep(labelled.out, mask, selective_threshold(scores, wrong, self.max_error, 1 - self.confidence), scores)
        if self.threshold_ == -math.inf:
            warn(
                f"{self!r} will answer nothing: {wrong.double().mean():.1%} of the {len(wrong):,} held-out rows are "
                "errors, and no part of them could be shown to be safe. Raise max_error, or pass more rows."
            )
        return self

    def __call__(self, out: UncertaintyOutput, *, mask: Any = None) -> Tensor:
        """(rows,), `True` for those to answer. A NaN row is never answered."""
        own, threshold = self._read(out, mask)
        return (self._scores(own, mask) < threshold - self._margin).to(out.total.device)

    def _scores(self, out: UncertaintyOutput, mask: Any) -> Tensor:
        if self.score is not None:
            return row_scores(out, self.score, mask)
        doubts = out.total
        if not has_real_targets(out):
            doubts = -log_probabilities(out, layout_of(out)).amax(-1).view_as(doubts)
        elif self.tolerance is not None:  # against the tolerance of each output
            doubts = layout_of(out).restore(layout_of(out).flatten(doubts) / self._tolerances(out).square())
        return by_row(doubts.where(counted(out, mask), 0)).amax(1)

    def _tolerances(self, out: UncertaintyOutput) -> Tensor:
        values, outputs = out.total.new_tensor(self.tolerance), layout_of(out).n_outputs
        if values.numel() not in (1, outputs):
            raise OptionError(f"tolerance has {values.numel()} values, for {outputs} outputs. Pass one, or one each.")
        return values

    def _wrong(self, labelled: Labelled) -> Tensor:
        if labelled.regression != (self.tolerance is not None):
            raise OptionError(
                "In regression, an error is a miss by more than tolerance. Pass it, in the targets' units."
                if labelled.regression
                else f"tolerance is for regression, but out has task={labelled.out.task!r}. Leave it out."
            )
        if self.tolerance is not None:
            wrong = labelled.residuals.abs() > self._tolerances(labelled.out)
        else:
            guesses, y = log_probabilities(labelled.out, labelled.layout).argmax(-1, True), labelled.distributions
            wrong = y.gather(-1, guesses)[..., 0] < y.amax(-1)
        return (wrong & labelled.present).any(1).view(len(labelled.out), -1).any(1)


class NoveltyRule(_Rule):
    """Which rows are unfamiliar. A familiar row is flagged with a chance of at most `false_alarms`.

    That chance is over the held-out rows and the new one, which must be exchangeable. It promises nothing about how
    many unfamiliar rows are caught.

    Args:
        false_alarms: the share of familiar rows that may be flagged.
        score: "novelty", or "epistemic" or "total", averaged over a row's outputs. `None` takes `novelty` where the
            result has it, and otherwise `epistemic`.
    """

    def __init__(self, false_alarms: float = 0.05, *, score: str | None = None):
        if score is not None:
            check_choice("score", score, SCORES)
        self.false_alarms, self.score = check_share("false_alarms", false_alarms), score

    def fit(self, out: UncertaintyOutput, *, mask: Any = None) -> Self:
        """`mask` marks the real tokens of padded rows, where the result does not. The call then needs one too."""
        score = self._score(own := on_host(out))
        require_known(own, score=score)
        scores, miss = row_scores(own, score, mask), _exact(self.false_alarms)
        self._require_rows(len(scores), rows_for_quantile(miss))
        self._keep(own, mask, conformal_quantile(scores, torch.ones_like(scores), len(scores), miss), scores)
        return self

    def __call__(self, out: UncertaintyOutput, *, mask: Any = None) -> Tensor:
        """(rows,), `True` for unfamiliar ones, and for NaN."""
        own, threshold = self._read(out, mask)
        return ~(row_scores(own, self._score(own), mask) <= threshold + self._margin).to(out.total.device)

    def _score(self, out: UncertaintyOutput) -> str:
        return self.score or ("epistemic" if out.novelty is None else "novelty")


class ConformalRule(_Rule):
    """Sets of classes, or intervals, that hold the target with a chance of at least `coverage`.

    That chance is over the held-out rows and the new one, which must be exchangeable. It is not a promise for each
    input or class. Where a row has several outputs, it is the expected share of them that is covered.
    """

    def __init__(self, coverage: float = 0.9):
        self.coverage = check_share("coverage", coverage)

    def fit(self, out: UncertaintyOutput, targets: Any, *, ignore_index: int | None = None) -> Self:
        """`ignore_index` is a target that is left out. `None` takes the wrapper's."""
        labelled, miss = Labelled.of(out, targets, ignore_index=ignore_index), 1 - _exact(self.coverage)
        require_means(out, "ConformalRule")
        if labelled.regression:
            scores = (labelled.residuals.abs() / labelled.variances.sqrt()).nan_to_num(0, math.inf)[..., None]
            weights = torch.ones_like(scores)
        else:
            scores, weights = -log_probabilities(labelled.out, labelled.layout), labelled.distributions
        weights = (weights * labelled.present[..., None]).reshape(len(out), -1)
        totals, used = weights.sum(1, keepdim=True), weights > 0
        self._require_rows(rows := int(totals.count_nonzero()), rows_for_quantile(miss))
        scores = scores.reshape_as(used)[used]
        threshold = conformal_quantile(scores, (weights / totals)[used], rows, miss)
        if labelled.regression and math.isinf(threshold):
            raise DataError(
                f"{scores.isinf().double().mean():.0%} of the held-out targets are missed by a prediction with a "
                "variance of 0, so no multiple of the standard deviation covers enough of them. Give the result a "
                "noise: variance= in decompose, or noise_std in a wrapper."
            )
        self._keep(labelled.out, None, threshold, scores)
        return self

    def __call__(self, out: UncertaintyOutput) -> Tensor | tuple[Tensor, Tensor]:
        """In regression, `(lower, upper)`. Otherwise a mask, which can be empty, as at padding, and is full for NaN.

        It is shaped as `prediction` in classification. For binary labels it has one more axis, for 0 and for 1.
        """
        own, threshold = self._read(out)
        if has_real_targets(own):
            half = (threshold + self._margin) * out.total.sqrt()
            half = half + _ROUNDING * out.prediction.abs() if self._margin else half
            return out.prediction - half, out.prediction + half
        layout = layout_of(own)
        inside = ~(-log_probabilities(own, layout) > threshold + self._margin)
        if is_categorical(own):
            return layout.restore(inside[:, 0] & counted(own).reshape(-1, 1)).to(out.total.device)
        inside = layout.restore(inside.movedim(-1, 0)).movedim(0, -1)
        return (inside & counted(own)[..., None]).to(out.total.device)


@registry.reader("rule")
def _loaded(contents: dict[str, Any], tensors: dict[str, Tensor], *_: Any) -> _Rule:
    rule = registry.lookup("rule", contents["rule"])(**contents["options"])
    rule._fitted = contents["kind"], float(tensors["threshold"])
    rule._margin, rule._origin = contents.get("margin", 0.0), contents.get("origin")
    return rule


def _kind(out: UncertaintyOutput, mask: Any) -> str:
    """What a threshold's meaning depends on. The numbers of tokens or pixels may vary.

    Saved rules hold this text and are compared with it, so its wording is part of their format.
    """
    outputs = f"{layout_of(out).n_outputs} outputs on {out.logits.ndim} axes"
    return f"task={out.task!r}, {outputs} and {'no' if mask is None else 'a'} mask"


def _exact(share: float) -> Fraction:
    """As it was typed, so that 1 − 0.9 is a tenth."""
    return Fraction(str(share))
