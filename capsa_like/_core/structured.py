"""The interface by which tools and rules take a result whose predictions are not one for each row, as boxes are."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

from torch import Tensor

from .._kernel.output import UncertaintyOutput


class StructuredResult:
    """A result that scores its own targets. `decision` is "positives" for `RiskRule`, or "sets" for `ConformalRule`."""

    _by_row: UncertaintyOutput
    """The `novelty` of each row, with the fit's id."""
    _row_names: ClassVar[tuple[str, str]]
    """What messages call one row, with its article, and several."""

    @classmethod
    def _guarantee(cls, decision: str, level: float, *, joint: bool) -> str:
        """Word a rule's guarantee for its summary. `level` is its `coverage` or its `max_missed`."""
        raise NotImplementedError

    @classmethod
    def _join(cls, parts: Sequence[Self]) -> Self:
        raise NotImplementedError

    def _metrics(self, targets: Any) -> dict[str, float]:
        raise NotImplementedError

    def _target_scores(self, decision: str, targets: Any) -> tuple[Tensor, Tensor]:
        """Return each target's row and nonconformity score, which is infinite if no threshold covers it."""
        raise NotImplementedError

    def _decide(self, decision: str, cutoffs: Tensor) -> Any:
        """Return what the rule's call does, given the highest score that each row is to cover, (rows,)."""
        raise NotImplementedError

    def _target_name(self, decision: str) -> str:
        """Return what messages call the targets of this decision, in the plural."""
        raise NotImplementedError
