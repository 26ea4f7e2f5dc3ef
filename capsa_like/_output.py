"""The result that every wrapper returns."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from ._errors import MissingAttributeError, WrongTypeError
from ._torch_private import GetAttrKey, register_pytree_node

_FIELDS = ("prediction", "logits", "total", "aleatoric", "epistemic", "components", "prediction_std")
_CHILDREN = (*_FIELDS, "corrected_components")
_BY_SOURCE = ("components", "corrected_components")
_NOT_A_TENSOR = (
    "An UncertaintyOutput is not a tensor. Use its .logits where you used the model's output, "
    "or .prediction for probabilities and regression means. To move or cast it, use .to()."
)


@dataclass(frozen=True, eq=False, repr=False)
class UncertaintyOutput:
    """A prediction and its uncertainty: entropies in nats for labels, variances for regression.

    `prediction`, `logits` and `prediction_std` have the shape of the model's output. So do the other
    tensors, less the class axis in classification.

    Attributes:
        prediction: the mean over draws of the probabilities, or of the regression output.
        logits: `prediction` on the model's own scale: its log, its logit, or itself.
        total: `aleatoric + epistemic`.
        aleatoric: the noise in the target, which more data would not remove.
        epistemic: the disagreement between draws, which more data would reduce.
        components: `epistemic` by source. The values sum to it.
        prediction_std: the standard deviation of `prediction` over draws.
        task: the task that the numbers were computed for.
        corrected_components: unbiased estimates of "resampling" and "seeds", where there are both. One row's can be
            negative, and they need not sum to `epistemic`.
        mask: `True` at the real tokens or pixels, over the first axes of `total`. `None` if no padding is known.
        method: the wrappers that made the result. It is empty for draws that were made elsewhere.
    """

    prediction: Tensor
    logits: Tensor
    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    components: dict[str, Tensor]
    prediction_std: Tensor
    task: str
    corrected_components: dict[str, Tensor] = field(default_factory=dict)
    mask: Tensor | None = None
    method: str = ""

    def to(self, *args: Any, **kwargs: Any) -> "UncertaintyOutput":
        """Move or cast every field, as `Tensor.to` does."""
        moved = map_fields(lambda tensor: tensor.to(*args, **kwargs), self)
        return moved if self.mask is None else replace(moved, mask=self.mask.to(moved.total.device))

    def __getitem__(self, rows: Any) -> "UncertaintyOutput":
        if isinstance(rows, str):
            raise WrongTypeError(f"An UncertaintyOutput is indexed by row. Read a field as in out.{rows}.")
        if isinstance(rows, tuple) and len(rows) != 1:
            raise WrongTypeError(f"Only rows can be indexed, but the index has {len(rows)} axes. {_NOT_A_TENSOR}")
        some = map_fields(lambda tensor: tensor[rows], self)
        return some if self.mask is None else replace(some, mask=self.mask[rows])

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"corrected_components": {}} | state)  # older pickles lack it

    def __len__(self) -> int:
        return len(self.total)

    def __iter__(self) -> Iterator["UncertaintyOutput"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        unit = "variance" if self.task in ("regression", "heteroscedastic") else "nats"
        parts = {"total": self.total, "aleatoric": self.aleatoric, "epistemic": self.epistemic}
        real: Any = ... if self.mask is None else self.mask
        means = ", ".join(f"{name} {part.detach()[real].nanmean():.3g}" for name, part in parts.items())
        return (
            f"UncertaintyOutput(task={self.task!r}, shape={tuple(self.prediction.shape)}, "
            f"components={list(self.components)}; mean {unit}: {means})"
        )

    def __getattr__(self, name: str) -> NoReturn:
        hint = (
            _NOT_A_TENSOR if hasattr(Tensor, name) else f"Its fields are {', '.join(_CHILDREN)}, mask, method and task."
        )
        raise MissingAttributeError(f"UncertaintyOutput has no attribute {name!r}. {hint}")

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise WrongTypeError(_NOT_A_TENSOR)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise WrongTypeError(_NOT_A_TENSOR)

    __array__ = __float__ = __neg__ = __pow__ = __matmul__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse


def _children(out: UncertaintyOutput) -> tuple[str, ...]:
    return (*(_CHILDREN if out.corrected_components else _FIELDS), *["mask"] * (out.mask is not None))


def _context(out: UncertaintyOutput) -> str:
    """What an exported program keeps beside the tensors."""
    return f"{out.task}|{out.method}|{'' if out.mask is None else 'mask'}".rstrip("|")


def _unflattened(children: Iterable[Any], context: str) -> UncertaintyOutput:
    fields, (task, method, masked, *_) = list(children), f"{context}||".split("|")
    mask = fields.pop() if masked else None
    return UncertaintyOutput(**dict(zip(_CHILDREN, fields, strict=False)), task=task, mask=mask, method=method)


register_pytree_node(
    UncertaintyOutput,
    lambda out: ([getattr(out, name) for name in _children(out)], _context(out)),
    _unflattened,
    serialized_type_name="capsa_like.UncertaintyOutput",
    flatten_with_keys_fn=lambda out: ([(GetAttrKey(n), getattr(out, n)) for n in _children(out)], _context(out)),
)


def map_fields(function: Callable[..., Tensor], *outputs: UncertaintyOutput) -> UncertaintyOutput:
    """`function` of the same tensor of each output, for every tensor but the mask, which is the first's."""

    def mapped(name: str) -> Any:
        values = [vars(out)[name] for out in outputs]
        if name in _BY_SOURCE:
            return {source: function(*(parts[source] for parts in values)) for source in values[0]}
        return function(*values)

    first = outputs[0]
    fields = {name: mapped(name) for name in _CHILDREN}
    return UncertaintyOutput(**fields, task=first.task, mask=first.mask, method=first.method)


def concatenate(outputs: Sequence[UncertaintyOutput]) -> UncertaintyOutput:
    """Join outputs along their rows."""
    if len(outputs) == 1:
        return outputs[0]
    joined, masks = map_fields(lambda *fields: torch.cat(fields), *outputs), [out.mask for out in outputs]
    return joined if masks[0] is None else replace(joined, mask=torch.cat(masks))  # type: ignore[arg-type]
