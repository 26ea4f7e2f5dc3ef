"""Mark places in an autograd graph, and read which of them a tensor depends on.

What a convolution reads at each position of its result.

Tell weights from features in a forward pass, by what each tensor is made from.

Take over every dropout that a model runs, whichever function it hides in.

Fused operations as the plain ones that they stand for, so that a mode sees inside and autograd goes twice.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .._runtime.torch_private import is_plain, tree_leaves, version, without_dispatch
from .functional_copy import LazyWeights

State = tuple[Tensor, ...]
Step = Callable[[Tensor, Tensor, State], State]
"""(W_ih x + b_ih, W_hh h + b_hh, the state) -> the next state, whose first item is h."""

unfused_multi_head_attention = without_dispatch(F.multi_head_attention_forward)


def unfused_attention(
    drop: Callable[[Tensor, float], Tensor],
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """drop(softmax(QKᵀ·scale + mask)) V, with the arguments of `scaled_dot_product_attention`."""
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    diagonals = [0] * is_causal
    if (variant := getattr(attn_mask, "variant", None)) is not None:  # a `CausalBias`, which holds no values
        attn_mask, diagonals = None, [(key.shape[-2] - query.shape[-2]) * (variant.name == "LOWER_RIGHT")]
    for diagonal in diagonals:
        later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(diagonal + 1)
        scores = scores.masked_fill(later, -math.inf)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    blind = scores.amax(-1, keepdim=True) == -math.inf
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return drop(weights.to(value.dtype), dropout_p) @ value


def _lstm(given: Tensor, carried: Tensor, state: State) -> State:
    write, keep, content, show = (given + carried).chunk(4, -1)
    cell = keep.sigmoid() * state[1] + write.sigmoid() * content.tanh()
    return show.sigmoid() * cell.tanh(), cell


def _gru(given: Tensor, carried: Tensor, state: State) -> State:
    (reset, update, content), (old_reset, old_update, old_content) = given.chunk(3, -1), carried.chunk(3, -1)
    proposal = (content + (reset + old_reset).sigmoid() * old_content).tanh()
    return (proposal + (update + old_update).sigmoid() * (state[0] - proposal),)


_STEPS: dict[str, Step] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda given, carried, state: ((given + carried).tanh(),),
    "rnn_relu": lambda given, carried, state: ((given + carried).relu(),),
}
RNN_FUNCTIONS = {getattr(torch, name): step for name, step in _STEPS.items()}
RNN_CELLS = {getattr(torch, f"{name}_cell"): step for name, step in _STEPS.items()}


def unfused_rnn_cell(
    step: Step, x: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    state = (state,) if isinstance(state, Tensor) else tuple(state)
    state = step(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def is_packed(args: Sequence[Any]) -> bool:
    """Whether these arguments of `torch.lstm` or its kin start with packed data and its batch sizes."""
    return not isinstance(args[3], bool)


def unfused_rnn(step: Step, args: Sequence[Any]) -> tuple[Tensor, ...]:
    """`torch.lstm` and its kin, one step at a time."""
    x, packed = args[0], is_packed(args)
    start, weights, biased, layers, p, training, both_ways, *layout = args[1 + packed :]
    start = (start,) if isinstance(start, Tensor) else tuple(start)
    time = 0 if packed else int(layout[0])
    sizes = args[1].tolist() if packed else None
    each = len(weights) // (layers * (1 + both_ways))
    finals: list[State] = []
    for layer in range(layers):
        x, outputs = F.dropout(x, p, training and layer > 0), []
        for backwards in range(1 + both_ways):
            w_ih, w_hh, *rest = weights[len(finals) * each :][:each]
            b_ih, b_hh, *projection = rest if biased else (None, None, *rest)
            given = F.linear(x, w_ih, b_ih)
            steps = given.split(sizes) if packed else given.unbind(time)
            state = tuple(part[len(finals)] for part in start)
            hidden, state = _scan(step, steps[:: -1 if backwards else 1], state, w_hh, b_hh, projection)
            hidden = hidden[:: -1 if backwards else 1]
            outputs.append(torch.cat(hidden) if packed else torch.stack(hidden, time))
            finals.append(state)
        x = torch.cat(outputs, -1)
    return (x, *map(torch.stack, zip(*finals, strict=True)))


def _scan(
    step: Step, steps: Sequence[Tensor], state: State, weight: Tensor, bias: Tensor | None, projection: list[Any]
) -> tuple[list[Tensor], State]:
    """A packed step has only the longest sequences. The others keep their state."""
    hidden = []
    for given in steps:
        rows = given.shape[0]
        whole = rows == state[0].shape[0]
        live = state if whole else tuple(part[:rows] for part in state)
        h, *others = step(given, F.linear(live[0], weight, bias), live)
        live = (F.linear(h, projection[0]) if projection else h, *others)
        state = live if whole else tuple(torch.cat([new, old[rows:]]) for new, old in zip(live, state, strict=True))
        hidden.append(live[0])
    return hidden, state


DropoutMaskFn = Callable[[Tensor, tuple[int, ...], float], Tensor | None]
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


class DropoutMode(TorchFunctionMode):
    """Asks `keep` for the mask of each active dropout, in the order in which they run.

    `forced` activates dropouts called with `training=False` too. `in_place=False` makes in-place dropouts
    return a new tensor, since `vmap` cannot write many draws into one.
    """

    def __init__(self, keep: DropoutMaskFn, *, forced: bool, in_place: bool):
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
                return unfused_multi_head_attention(*args, **kwargs)
        if func is F.scaled_dot_product_attention and not _stays_fused(args, kwargs):
            return unfused_attention(self._drop, *args, **kwargs)
        if func in RNN_FUNCTIONS:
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
        packed = is_packed(args)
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


Origin = frozenset[str] | None
"""The names of the module's tensors that a weight is made from. `None` for features, which depend on the input."""


class WeightTracker:
    """A mode tells it of each operation's results. So a slice, a transpose or a parametrisation is a weight too."""

    def __init__(
        self,
        named: Iterable[tuple[str, Tensor]],
        features: Iterable[Tensor] | None = None,
        arrivals: LazyWeights | None = None,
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


def tensor_leaves(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


@dataclass(frozen=True)
class ConvWindow:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    """As `F.pad` takes it."""
    dilation: tuple[int, ...]
    counts: tuple[int, ...] | None = None
    """How many positions to keep along each axis, where more than those fit."""

    @classmethod
    def of(cls, weight: Tensor, arguments: dict[str, Any], counts: tuple[int, ...] | None = None) -> "ConvWindow":
        kernel = tuple(weight.shape[2:])

        def per_axis(name: str, default: int) -> tuple[Any, ...]:
            values = tuple(tree_leaves(arguments.get(name, default)))
            return values * (len(kernel) // len(values))

        dilation = per_axis("dilation", 1)
        totals = [
            {"same": step * (size - 1), "valid": 0}.get(side, 2 * side)
            for side, size, step in zip(per_axis("padding", 0), kernel, dilation, strict=True)
        ]
        sides = tuple(side for total in reversed(totals) for side in (total // 2, total - total // 2))
        return cls(kernel, per_axis("stride", 1), sides, dilation, counts)

    @property
    def is_pointwise(self) -> bool:
        return {*self.kernel, *self.stride} == {1} and not any(self.padding)

    def patches(self, images: Tensor) -> Tensor:
        """(..., channels, *space) -> (..., *positions, channels × kernel)"""
        rank = len(self.kernel)
        images = F.pad(images, self.padding) if any(self.padding) else images
        for axis, (size, stride, dilation) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True)):
            images = images.unfold(-rank, (size - 1) * dilation + 1, stride)[..., ::dilation]
            images = images if self.counts is None else images.narrow(-rank - 1, 0, self.counts[axis])
        # Copying is several times faster with the positions innermost, so only the view has them outside.
        images = images.movedim(tuple(range(-2 * rank, -rank)), tuple(range(-rank, 0)))
        return images.flatten(-2 * rank - 1, -rank - 1).contiguous().movedim(-rank - 1, -1)


def gradient_probe(result: Tensor) -> Tensor:
    """Zeros to add to `result`, whose gradient is the result's and survives later in-place operations."""
    return result.new_zeros(()).expand(result.shape).requires_grad_()


def graph_leaves(tensor: Tensor) -> list[Tensor]:
    """The leaves of its graph."""
    if tensor.grad_fn is None:
        return [tensor] if tensor.requires_grad else []
    nodes = graph_nodes(tensor)
    return [node.variable for node in nodes if not node.next_functions and hasattr(node, "variable")]


def graph_nodes(tensor: Tensor) -> list[Any]:
    nodes = [] if tensor.grad_fn is None else [tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes


CELLS = RNN_CELLS  # RENAMED
RECURRENT = RNN_FUNCTIONS  # RENAMED
DropoutOps = DropoutMode  # RENAMED
Keep = DropoutMaskFn  # RENAMED
Window = ConvWindow  # RENAMED
attention = unfused_attention  # RENAMED
cell = unfused_rnn_cell  # RENAMED
recurrent = unfused_rnn  # RENAMED
multi_head_attention = unfused_multi_head_attention  # RENAMED
probe = gradient_probe  # RENAMED
leaves_behind = graph_leaves  # RENAMED
nodes_behind = graph_nodes  # RENAMED
tensors_in = tensor_leaves  # RENAMED
