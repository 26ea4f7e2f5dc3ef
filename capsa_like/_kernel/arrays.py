"""A result outside torch: as arrays, as plain lists, and as a table."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._errors import optional

if TYPE_CHECKING:
    import pandas

_PARTS = ("total", "aleatoric", "epistemic")


@dataclass(frozen=True, eq=False)
class UncertaintyArrays:
    """A result as NumPy arrays, from [`numpy`][capsa_like.UncertaintyOutput.numpy]. It indexes by row too.

    Each field means what it does in an [`UncertaintyOutput`][capsa_like.UncertaintyOutput].

    Attributes:
        prediction: the mean probabilities, or the mean regression output.
        logits: `prediction` on the scale of the model's own output.
        total: `aleatoric + epistemic`.
        aleatoric: the noise in the target.
        epistemic: the disagreement between draws.
        components: `epistemic` by source.
        prediction_std: the standard deviation of `prediction` over draws.
        corrected_components: unbiased estimates of "resampling" and "seeds", where there are both.
        novelty: how unusual each row is, or `None` without `NoveltyWrapper`.
        mask: `True` at the real tokens or pixels, or `None` if no padding is known.
        task: the task's name.
        method: the wrappers that made the result.
        measure: how the uncertainty was measured. It is "variance" for real targets.

    Example:
        ```python
        arrays = out.numpy()
        print(arrays.epistemic.argsort()[-5:], arrays[:5].prediction)
        ```
    """

    prediction: np.ndarray
    logits: np.ndarray
    total: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray
    components: dict[str, np.ndarray]
    prediction_std: np.ndarray
    corrected_components: dict[str, np.ndarray]
    novelty: np.ndarray | Any
    mask: np.ndarray | None
    task: str
    method: str
    measure: str

    def __len__(self) -> int:
        return len(self.total)

    def __getitem__(self, rows: Any) -> "UncertaintyArrays":
        return replace(self, **_mapped(lambda array: np.asarray(array[rows]), vars(self)))


def as_dict(arrays: UncertaintyArrays) -> dict[str, Any]:
    """Plain lists and strings, for JSON."""

    def plain(array: np.ndarray) -> Any:
        finite = np.isfinite(array)
        return (array if finite.all() else np.where(finite, array.astype(object), None)).tolist()  # type: ignore[call-overload]

    absent = [name for name, own in vars(arrays).items() if own is None or (isinstance(own, dict) and not own)]
    return _mapped(plain, {name: own for name, own in vars(arrays).items() if name not in absent})


def as_frame(arrays: UncertaintyArrays) -> "pandas.DataFrame":
    """One line for each row."""
    pandas = optional("pandas", "pandas")
    fields = {"prediction": arrays.prediction} | {name: getattr(arrays, name) for name in _PARTS}
    fields |= {} if arrays.novelty is None else {"novelty": arrays.novelty}
    fields |= {f"epistemic_{name}": own for name, own in arrays.components.items() if len(arrays.components) > 1}
    columns: dict[str, Any] = {}
    if arrays.prediction.ndim == 2 and arrays.total.ndim == 1:
        label, top = pandas.Series(arrays.prediction.argmax(1)), arrays.prediction.max(1)
        columns = {"label": label.astype("Int64").mask(np.isnan(top)), "probability": top}
    for name, values in fields.items():
        if values.ndim > 1 and (arrays.prediction.ndim > 2 or arrays.mask is not None):
            columns[name] = pandas.Series(_cells(arrays, values), dtype=object)
        elif values.ndim == 1 or values.shape[1] == 1:
            columns[name] = values.reshape(-1)
        else:
            columns |= {f"{name}_{number}": column for number, column in enumerate(values.T)}
    return pandas.DataFrame(columns)


def _cells(arrays: UncertaintyArrays, values: np.ndarray) -> list[np.ndarray]:
    if arrays.mask is None or arrays.mask.ndim != 2 or values.shape[:2] != arrays.mask.shape:
        return list(values)
    return [row[real] for row, real in zip(values, arrays.mask, strict=True)]


def _mapped(function: Any, value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _mapped(function, own) for name, own in value.items()}
    return function(value) if isinstance(value, np.ndarray) else value
