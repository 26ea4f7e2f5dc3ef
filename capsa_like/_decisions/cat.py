"""Join the results of several batches."""

from collections.abc import Iterable
from typing import Any, TypeVar

from .._errors import DataError, WrongTypeError
from .._kernel.output import UncertaintyOutput, with_fields, with_index, with_row_axis
from .._model.padding import join_ragged
from .._text.generation import Generation, is_text, joined

Result = TypeVar("Result", UncertaintyOutput, Generation)


def cat(outs: Iterable[Result]) -> Result:
    """Join the results of several batches into one. Rows of different lengths are padded, as its `mask` says.

    Args:
        outs: results of one wrapper, or of `generate` on one model.

    Example:
        ```python
        joined = capsa_like.cat(wrapped(batch) for batch in x_new.split(200))
        print(len(joined))
        ```
    """
    parts: list[Any] = [outs] if isinstance(outs, UncertaintyOutput | Generation) else list(outs)
    if is_text(parts):
        return joined(parts)  # type: ignore[return-value]
    if not parts or not all(isinstance(part, UncertaintyOutput) for part in parts):
        kinds = sorted({type(part).__name__ for part in parts})
        advice = " For several heads, join each head's: cat(out[name] for out in outs)." * ("dict" in kinds)
        raise WrongTypeError(f"cat joins results of one kind, but it got {' and '.join(kinds) or 'none'}.{advice}")
    parts = list(map(with_row_axis, parts))
    if len(set(map(_origin, parts))) > 1:
        raise DataError("These results differ in their task, method or measure. Join those of one wrapper.")
    out = with_index(join_ragged(parts), [part.index for part in parts])
    if len({part.fit_id for part in parts}) > 1:  # such as the folds of a cross-validation
        out = with_fields(out, fit_id="", learnt_rows="")
    return out  # type: ignore[return-value]


def _origin(out: UncertaintyOutput) -> tuple[str, ...]:
    return out.task, out.task_config, out.method, out.measure, *out.components, *out.extras
