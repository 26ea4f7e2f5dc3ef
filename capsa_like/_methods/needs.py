"""What a method or a stage asks of `fit`."""

from dataclasses import dataclass

from .._data.data import Data
from .._errors import DataError


@dataclass(frozen=True)
class Needs:
    """`fit` refuses data that falls short of this before it does any work, and asks for no more."""

    data: bool = True
    """Whether there is anything to learn besides the task and a regression's noise. If not, a call needs no `fit`."""
    targets: bool = True
    validation: bool = False
    passes: int = 1
    """Over the training data. With more than one, a generator will not do."""

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(*map(max, vars(self).values(), vars(other).values()))

    def require(self, who: str, data: Data, validation: Data | None) -> None:
        if self.validation and validation is None:
            raise DataError(f"{who} learns from held-out data. Pass it to fit as validation=(x, y).")
        if self.passes > 1:
            data.require_passes()
        if self.targets:
            data.preview()[0].required_targets()


NOTHING_NEEDED = Needs(data=False, targets=False)
