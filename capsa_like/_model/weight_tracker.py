"""Tell weights from features in a forward pass, by what each tensor is made from."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from .._runtime.torch_private import tree_leaves, version
from .lazy_weights import Arrivals

Origin = frozenset[str] | None
"""The names of the module's tensors that a weight is made from. `None` for features, which depend on the input."""


class WeightTracker:
    """A mode tells it of each operation's results. So a slice, a transpose or a parametrisation is a weight too."""

    def __init__(
        self,
        named: Iterable[tuple[str, Tensor]],
        features: Iterable[Tensor] | None = None,
        arrivals: Arrivals | None = None,
    ):
        """A tensor that it has not been told of counts as features, or as a constant if the `features` are given."""
        # Each weight is kept so that its id is not reused, and no activation is kept alive.
        self._weights: dict[int, tuple[Tensor, frozenset[str], int | None]] = {
            id(tensor): (tensor, frozenset([name]), None) for name, tensor in named
        }
        self._arrivals = arrivals or None
        self._passing = WeakTensorKeyDictionary()  # what is made from lazy weights, which must not all be kept
        self._features = None if features is None else WeakTensorKeyDictionary()
        self.mark(features or (), None)

    def origin(self, value: Any) -> Origin:
        if (known := self._weights.get(id(value))) is not None:
            return known[1]
        if self._arrivals is not None and isinstance(value, Tensor):
            if name := self._arrivals.name_of(value):
                return frozenset([name])
            if value in self._passing:
                return self._passing[value]
        return None if self._features is None or value in self._features else frozenset()

    def joint_origin(self, operands: Iterable[Tensor]) -> Origin:
        origins = list(map(self.origin, operands))
        return None if None in origins else frozenset().union(*filter(None, origins))

    def is_intact(self, tensor: Tensor) -> bool:
        """Whether it is a weight that has not been written to since it was made, even through a view."""
        known = self._weights.get(id(tensor))
        return known is not None and known[2] in (None, version(tensor))

    def mark(self, results: Iterable[Tensor], origin: Origin) -> None:
        for tensor in results:
            if self._arrivals is not None and origin is not None:
                self._passing[tensor] = origin
                continue
            if origin is not None:
                self._weights[id(tensor)] = tensor, origin, version(tensor)
                continue
            self._weights.pop(id(tensor), None)
            if self._arrivals is not None:
                self._passing.pop(tensor, None)
            if self._features is not None:
                self._features[tensor] = None


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
