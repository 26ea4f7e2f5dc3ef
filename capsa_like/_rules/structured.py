"""Conformal thresholds for a result that scores its own targets, such as a detector's."""

import math
from typing import Any

import torch
from torch import Tensor

from .._core.structured import StructuredResult
from .._errors import DataError, OptionError
from .nonconformity import RowIndex, TargetScores
from .result_view import StructuredView
from .rule import GroupFit, Rule
from .thresholds import effective_size, min_rows_conformal, weighted_mean


def fit_structured(
    rule: Rule, out: StructuredResult, targets: Any, alpha: float, weights: Any, groups: Any, **unused: Any
) -> None:
    """Fit the threshold above which a share α of a row's targets lie, on average. `unused` options must be unset."""
    if names := [name for name, value in unused.items() if value is not None and value is not False]:
        raise OptionError(f"{names[0]} does not apply to {type(out).__name__}. Leave it out.")
    view, name = StructuredView.of_structured(out), out._target_name(rule._decision)
    target_rows, scores = out._target_scores(rule._decision, targets)
    by_row = RowIndex(TargetScores(target_rows, target_rows * 0, scores, torch.ones_like(scores)), len(view))

    def fit_group(rows: Tensor, row_weights: Tensor, where: str) -> GroupFit:
        scored = by_row.lookup(rows)[0]
        if getattr(rule, "joint", False):
            scored = scored.row_maxima(len(rows))
        counted = scored.row_weights(row_weights)
        rule._require_rows(counted, min_rows_conformal(alpha), f" with {name}{where}")
        threshold, shares = scored.threshold(row_weights, alpha), scored.target_weights(row_weights)
        if math.isinf(threshold.value):
            missed, n = weighted_mean(scored.scores.isinf(), shares), effective_size(counted)
            raise DataError(
                f"The model never proposes {missed:.1%} of a row's {name}{where}, so no threshold reaches {rule!r}. "
                f"The best share these rows can guarantee is {math.ceil(1000 * (missed * n + 1) / (n + 1)) / 1000}."
            )
        missed = weighted_mean(scored.scores > threshold.value + threshold.margin, shares)
        return [threshold], f"it misses {missed:.1%} of the {name} of {counted.count_nonzero():,} rows."

    rule._calibrate(view, groups, weights, fit_group)


def decide_structured(rule: Rule, out: StructuredResult, groups: Any) -> Any:
    state = rule._fitted()
    view = rule._view(state.signature, out)
    threshold, margin = state.per_row(groups, len(view))
    return out._decide(rule._decision, (threshold + margin)[:, 0].expand(len(view)))
