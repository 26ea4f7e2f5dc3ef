"""A rule is a threshold on a score: one for each group of rows, and in some rules for each class."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from .._errors import DataError, OptionError
from .._evaluation.plots.marks import Decision, Mark
from .base import Fitted, State
from .reading import Reading
from .rows import groups_of, places, weights_of
from .thresholds import Limit, conformal_limit, rows_for_quantile


class Found(NamedTuple):
    """In one group's held-out rows."""

    limits: list[Limit]
    note: str
    """What they do to those rows, for `summary`."""


class Rule(Fitted, abstract=True):
    """Its state has each field of `Limit` as a tensor (groups, cells)."""

    _decision: ClassVar[Decision]

    @property
    def threshold_(self) -> Any:
        """The threshold on the rule's score: a number, or a tensor by class. With groups, a dict of those."""
        state = self._fitted()
        each = [row.view(state["cells"]).clone() if state["cells"] else float(row) for row in state["threshold"]]
        return each[0] if state["groups"] is None else dict(zip(state["groups"], each, strict=True))

    def summary(self) -> str:
        """The promise, and what the rule does to the held-out rows, in plain words."""
        state = self._fitted()
        within = " That holds within each group." * (state["groups"] is not None)
        weighted = " That holds for the mix of rows that the weights describe." * state["weighted"]
        return "\n".join([f"{self!r}: {self._promise(state)}{within}{weighted}", *state["notes"]])

    def _promise(self, state: State) -> str:
        raise NotImplementedError

    def _mark(self, out: Any) -> Mark:
        """What a plot of this result can draw of the rule."""
        if (state := self._fitted())["groups"] is not None:
            raise OptionError(f"{self!r} has a threshold for each group, but a plot shows one. Fit it on one group.")
        return self._placed(Mark(type(self).__name__, self._decision), state, self._read(state, out))

    def _placed(self, mark: Mark, state: State, reading: Reading) -> Mark:
        """With the threshold, if that is on a number of each row that has a name."""
        return mark

    def _learn(
        self, reading: Reading, groups: Any, weights: Any, find: Callable[[Tensor, Tensor, str], Found], **facts: Any
    ) -> None:
        """Call `find` for each group, with the indices of its rows, their weights (all above 0), and its name."""
        n_rows, each = len(reading), None if groups is None else groups_of(groups, len(reading))
        names = None if each is None else list(dict.fromkeys(each))
        row_weights, at = weights_of(weights, n_rows), places(each, names, n_rows)
        wheres = [""] if names is None else [f" in group {name!r}" for name in names]
        members = [rows[row_weights[rows] > 0] for rows in at.argsort(stable=True).split(at.bincount().tolist())]
        found = [find(rows, row_weights[rows], where) for rows, where in zip(members, wheres, strict=True)]
        limits = row_weights.new_tensor([group.limits for group in found]).unbind(-1)
        notes = [f"On the held-out rows{where}, {group.note}" for where, group in zip(wheres, found, strict=True)]
        state = {"groups": names, "weighted": weights is not None, "cells": [], "notes": notes}
        self._keep(reading, state | dict(zip(Limit._fields, limits, strict=True)) | facts)

    def _restore(self, state: State) -> None:
        if "groups" not in state:  # before 0.9, a rule had one threshold
            threshold = float(state["threshold"])
            limit = Limit(threshold, state.get("margin", 0.0), abs(threshold) / 4 if 0 < threshold < math.inf else 1)
            limits = torch.tensor([[limit]], dtype=torch.float64, device="cpu").unbind(-1)
            plain: State = {"origin": None, "bare": None, "groups": None, "weighted": False, "cells": [], "notes": []}
            state = plain | state | dict(zip(Limit._fields, limits, strict=True))
        super()._restore(state)

    def _limits(self, state: State, groups: Any, rows: int) -> tuple[Tensor, Tensor]:
        """The thresholds and the margins, (rows, cells). Without groups, all rows share one."""
        if groups is None and state["groups"] is None:
            return state["threshold"], state["margin"]
        at = places(groups, state["groups"], rows)
        return state["threshold"][at], state["margin"][at]

    def _require_rows(self, weights: Tensor, needed: int, where: str) -> None:
        """Rows count by their weight, against the heaviest."""
        rows = int(weights.count_nonzero())
        if (worth := worth_of(weights)) < needed - 1e-9:
            weighed = f", which count as {worth:.1f} of the heaviest" * (worth < rows)
            raise DataError(
                f"{self!r} needs at least {needed:,} held-out rows{where} to keep its promise, but there "
                f"{'is' if rows == 1 else 'are'} {rows:,}{weighed}. Pass more rows, or ask for less."
            )

    def _quantile_of_rows(self, scores: Tensor, weights: Tensor, miss: float, where: str) -> Limit:
        self._require_rows(weights, rows_for_quantile(miss), where)
        used = weights > 0
        return conformal_limit(scores[used], weights[used] / weights.max(), worth_of(weights), miss)


def worth_of(weights: Tensor) -> float:
    return float(weights.sum() / weights.max()) if weights.any() else 0.0


def share_of(marked: Tensor, weights: Tensor) -> float:
    return float((marked * weights).sum() / weights.sum())


def require_finite_scores(scores: Tensor) -> Tensor:
    if rows := scores.isfinite().logical_not().nonzero()[:, 0].tolist():
        raise DataError(f"The score is NaN or infinite in {len(rows)} held-out rows, first in row {rows[0]}.")
    return scores
