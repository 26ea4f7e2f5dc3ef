"""Take over every dropout that a model runs, whichever function it hides in."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._runtime.torch_private import is_plain
from . import unfused

Keep = Callable[[Tensor, tuple[int, ...], float], Tensor | None]
"""(input, mask shape, rate) -> a mask of 0s and 1s that broadcasts against the input, or `None` to drop nothing."""

_SELU_SATURATION = 1.7580993408473766
_DROPOUTS = {
    getattr(owner, name): name
    for owner, names in (
        (F, ["dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"]),
        (
            torch,
            [f"{kind}dropout{end}" for kind in ("", "feature_", "alpha_", "feature_alpha_") for end in ("", "_")],
        ),
    )
    for name in names
}


def _stays_fused(args: Any, kwargs: dict[str, Any]) -> bool:
    """An attention with no dropout, unless `vmap` would loop over it or a derivative may be taken twice."""
    plain = all(is_plain(own) for own in (*args, *kwargs.values()) if isinstance(own, Tensor))
    return plain and not kwargs.get("dropout_p", args[4] if len(args) > 4 else 0)


class DropoutOps(TorchFunctionMode):
    """Asks `keep` for the mask of each active dropout, in the order in which they run.

    `forced` activates dropouts called with `training=False` too. `in_place=False` makes in-place dropouts
    return a new tensor, since `vmap` cannot write many draws into one.
    """

    def __init__(self, keep: Keep, *, forced: bool, in_place: bool):
        super().__init__()
        self._keep, self._forced, self._in_place = keep, forced, in_place

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUTS:
            given = dict(zip(("input", "p", "training", "inplace"), args, strict=False)) | kwargs
            name, active = _DROPOUTS[func], self._forced or given.get("training", given.get("train"))
            result = self._drop(given["input"], given["p"], name) if active else given["input"]
            in_place = self._in_place and (name.endswith("_") or given.get("inplace"))
            return given["input"].copy_(result) if in_place else result
        if func is F.multi_head_attention_forward:
            with self:
                return unfused.multi_head_attention(*args, **kwargs)
        if func is F.scaled_dot_product_attention and not _stays_fused(args, kwargs):
            return unfused.attention(self._drop, *args, **kwargs)
        if func in unfused.RECURRENT:
            return self._recur(func, args)
        return func(*args, **kwargs)

    def _drop(self, x: Tensor, p: float, name: str = "dropout") -> Tensor:
        kept_axes = x.ndim
        if name.startswith("feature") or name.endswith("d"):  # whole channels, after a batch axis if there is one
            kept_axes = 1 if x.ndim != {"dropout1d": 3, "dropout3d": 5}.get(name, x.ndim) else 2
        mask = self._keep(x, (*x.shape[:kept_axes], *[1] * (x.ndim - kept_axes)), p) if p > 0 else None
        if mask is None:
            return x
        if p == 1:
            return x * mask
        if "alpha" not in name:
            return x * (mask / (1 - p))
        gain = ((_SELU_SATURATION**2 * p + 1) * (1 - p)) ** -0.5
        return gain * (x * mask + _SELU_SATURATION * (mask - 1 + p))

    def _recur(self, func: Any, args: tuple[Any, ...]) -> Any:
        """A stacked recurrent network, one layer at a time, with its dropout between them."""
        packed = unfused.is_packed(args)
        sizes, rest = (args[1:2], args[2:]) if packed else ((), args[1:])
        state, weights, biased, layers, p, active, both_ways, *batch_first = rest
        if not ((active or self._forced) and p > 0 and layers > 1):
            return func(*args)
        x, finals = args[0], []
        per_layer, directions = len(weights) // layers, 1 + both_ways
        for layer in range(layers):
            rows = slice(layer * directions, (layer + 1) * directions)
            start = state[rows] if isinstance(state, Tensor) else [part[rows] for part in state]
            own = weights[layer * per_layer : (layer + 1) * per_layer]
            x = self._drop(x, p) if layer else x
            x, *final = func(x, *sizes, start, own, biased, 1, 0.0, active, both_ways, *batch_first)
            finals.append(final)
        return (x, *map(torch.cat, zip(*finals, strict=True)))
