"""What a `TorchFunctionMode` around a forward pass needs to know about torch's operations.

That is: every form of dropout; attention and RNNs written out as plain operations, so that a mode sees inside them and
autograd can differentiate them twice; which tensors are weights; which inputs a convolution reads; and which leaves
an output depends on.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .._runtime.torch_private import is_plain, tree_leaves, version, without_dispatch
from .functional_copy import LazyWeights, alias, functional_copy

_SELU_SATURATION = 1.7580993408473766  # λα: SELU tends to minus this, which alpha dropout gives a dropped unit
_FUNCTIONAL_DROPOUTS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout")
_NATIVE_DROPOUTS = [f"{kind}dropout{end}" for kind in ("", "feature_", "alpha_", "feature_alpha_") for end in ("", "_")]
_DROPOUT_NAMES = {getattr(F, name): name for name in _FUNCTIONAL_DROPOUTS}
_DROPOUT_NAMES |= {getattr(torch, name): name for name in _NATIVE_DROPOUTS}

DropoutMaskFn = Callable[[Tensor, tuple[int, ...], float], Tensor | None]
"""(input, mask shape, rate) -> a mask of 0s and 1s that broadcasts against the input, or `None` to drop nothing."""
RnnState = tuple[Tensor, ...]
RnnStep = Callable[[Tensor, Tensor, RnnState], RnnState]
"""(W_ih x + b_ih, W_hh h + b_hh, the state) -> the next state, whose first item is h."""
Origin = frozenset[str] | None
"""The names of the module's tensors that a weight is made from. It is empty for a constant, and `None` for features,
which depend on the input."""


class DropoutMode(TorchFunctionMode):
    """Takes over every dropout, whichever function it hides in, and asks `mask_fn` for each mask in turn.

    `forced` activates dropouts called with `training=False` too. `in_place=False` makes in-place dropouts
    return a new tensor, since `vmap` cannot write many draws into one.
    """

    def __init__(self, mask_fn: DropoutMaskFn, *, forced: bool, in_place: bool):
        super().__init__()
        self._mask_fn, self._forced, self._in_place = mask_fn, forced, in_place

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _DROPOUT_NAMES:
            name = _DROPOUT_NAMES[func]
            arguments = dict(zip(("input", "p", "training", "inplace"), args, strict=False)) | kwargs
            is_active = self._forced or arguments.get("training", arguments.get("train"))
            result = self._drop(arguments["input"], arguments["p"], name) if is_active else arguments["input"]
            in_place = self._in_place and (name.endswith("_") or arguments.get("inplace"))
            return arguments["input"].copy_(result) if in_place else result
        if func is F.multi_head_attention_forward:
            with self:
                return unfused_multi_head_attention(*args, **kwargs)
        if func is F.scaled_dot_product_attention and not _can_stay_fused(args, kwargs):
            return unfused_attention(self._drop, *args, **kwargs)
        if func in RNN_FUNCTIONS:
            return self._run_rnn(func, args)
        return func(*args, **kwargs)

    def _drop(self, x: Tensor, p: float, name: str = "dropout") -> Tensor:
        mask_ndim = x.ndim
        if name.startswith("feature") or name.endswith("d"):  # these drop whole channels
            batched_ndim = {"dropout1d": 3, "dropout3d": 5}.get(name)  # the others always have a batch axis
            mask_ndim = 2 if batched_ndim in (None, x.ndim) else 1
        mask = self._mask_fn(x, (*x.shape[:mask_ndim], *[1] * (x.ndim - mask_ndim)), p) if p > 0 else None
        if mask is None:
            return x
        if p == 1:
            return x * mask
        if "alpha" not in name:
            return x * (mask / (1 - p))
        gain = ((_SELU_SATURATION**2 * p + 1) * (1 - p)) ** -0.5
        return gain * (x * mask + _SELU_SATURATION * (mask - 1 + p))

    def _run_rnn(self, func: Any, args: tuple[Any, ...]) -> Any:
        """Run a stacked RNN one layer at a time, with its dropout between them."""
        batch_sizes, rest = (args[1:2], args[2:]) if is_packed(args) else ((), args[1:])
        state, weights, has_bias, n_layers, p, training, bidirectional, *batch_first = rest
        if not ((training or self._forced) and p > 0 and n_layers > 1):
            return func(*args)
        x, final_states = args[0], []
        per_layer, n_directions = len(weights) // n_layers, 2 if bidirectional else 1
        for layer in range(n_layers):
            rows = slice(layer * n_directions, (layer + 1) * n_directions)
            initial = state[rows] if isinstance(state, Tensor) else [part[rows] for part in state]
            chunk = weights[layer * per_layer : (layer + 1) * per_layer]
            x = self._drop(x, p) if layer else x
            # 1 layer, with a dropout rate of 0
            x, *final = func(x, *batch_sizes, initial, chunk, has_bias, 1, 0.0, training, bidirectional, *batch_first)
            final_states.append(final)
        return (x, *map(torch.cat, zip(*final_states, strict=True)))


def _can_stay_fused(args: Any, kwargs: dict[str, Any]) -> bool:
    """Return whether an attention has no dropout, is not under `vmap`, and will not be differentiated."""
    are_plain = all(is_plain(value) for value in (*args, *kwargs.values()) if isinstance(value, Tensor))
    return are_plain and not kwargs.get("dropout_p", args[4] if len(args) > 4 else 0)


# Attention and RNNs as plain operations

unfused_multi_head_attention = without_dispatch(F.multi_head_attention_forward)


def unfused_attention(
    dropout: Callable[[Tensor, float], Tensor],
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
    """Compute dropout(softmax(QKᵀ·scale + mask)) V, from the arguments of `scaled_dot_product_attention`."""
    if enable_gqa:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = (query * (query.shape[-1] ** -0.5 if scale is None else scale)) @ key.mT
    diagonal = 0 if is_causal else None
    if (variant := getattr(attn_mask, "variant", None)) is not None:  # a `CausalBias`, which holds no values
        diagonal = key.shape[-2] - query.shape[-2] if variant.name == "LOWER_RIGHT" else 0
        attn_mask = None
    if diagonal is not None:
        future = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(diagonal + 1)
        scores = scores.masked_fill(future, -math.inf)
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -math.inf) if attn_mask.dtype == torch.bool else scores + attn_mask
    fully_masked = scores.amax(-1, keepdim=True) == -math.inf
    weights = scores.masked_fill(fully_masked, 0).softmax(-1).masked_fill(fully_masked, 0)
    return dropout(weights.to(value.dtype), dropout_p) @ value


def _lstm_step(from_input: Tensor, from_hidden: Tensor, state: RnnState) -> RnnState:
    input_gate, forget_gate, cell_gate, output_gate = (from_input + from_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * cell_gate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _gru_step(from_input: Tensor, from_hidden: Tensor, state: RnnState) -> RnnState:
    (reset_x, update_x, new_x), (reset_h, update_h, new_h) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = (new_x + (reset_x + reset_h).sigmoid() * new_h).tanh()
    return (candidate + (update_x + update_h).sigmoid() * (state[0] - candidate),)


_RNN_STEPS: dict[str, RnnStep] = {
    "lstm": _lstm_step,
    "gru": _gru_step,
    "rnn_tanh": lambda from_input, from_hidden, state: ((from_input + from_hidden).tanh(),),
    "rnn_relu": lambda from_input, from_hidden, state: ((from_input + from_hidden).relu(),),
}
RNN_FUNCTIONS = {getattr(torch, name): step for name, step in _RNN_STEPS.items()}
RNN_CELLS = {getattr(torch, f"{name}_cell"): step for name, step in _RNN_STEPS.items()}


def unfused_rnn_cell(
    step: RnnStep, x: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> Any:
    """Compute `torch.lstm_cell` or its kin from its arguments."""
    state = (state,) if isinstance(state, Tensor) else tuple(state)
    state = step(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def is_packed(args: Sequence[Any]) -> bool:
    """Return whether these arguments of `torch.lstm` or its kin start with packed data and its batch sizes."""
    return not isinstance(args[3], bool)  # otherwise `has_bias` is here, and not one place later


def unfused_rnn(step: RnnStep, args: Sequence[Any]) -> tuple[Tensor, ...]:
    """Compute `torch.lstm` or its kin from its arguments, one step at a time."""
    x, packed = args[0], is_packed(args)
    initial, weights, has_bias, n_layers, p, training, bidirectional, *batch_first = args[2 if packed else 1 :]
    initial = (initial,) if isinstance(initial, Tensor) else tuple(initial)
    time_axis = 0 if packed else int(batch_first[0])
    batch_sizes = args[1].tolist() if packed else None
    directions = (1, -1) if bidirectional else (1,)
    per_cell = len(weights) // (n_layers * len(directions))
    final_states: list[RnnState] = []
    for layer in range(n_layers):
        x, outputs = F.dropout(x, p, training and layer > 0), []
        for direction in directions:
            cell = len(final_states)
            w_ih, w_hh, *rest = weights[cell * per_cell : (cell + 1) * per_cell]
            b_ih, b_hh, *projection = rest if has_bias else (None, None, *rest)
            from_input = F.linear(x, w_ih, b_ih)
            steps = from_input.split(batch_sizes) if packed else from_input.unbind(time_axis)
            state = tuple(part[cell] for part in initial)
            hidden, state = _scan(step, steps[::direction], state, w_hh, b_hh, projection)
            outputs.append(torch.cat(hidden[::direction]) if packed else torch.stack(hidden[::direction], time_axis))
            final_states.append(state)
        x = torch.cat(outputs, -1)
    return (x, *map(torch.stack, zip(*final_states, strict=True)))


def _scan(
    step: RnnStep, steps: Sequence[Tensor], state: RnnState, w_hh: Tensor, b_hh: Tensor | None, projection: list[Any]
) -> tuple[list[Tensor], RnnState]:
    """Return each step's h, and the final state. A step of a packed sequence has only the rows that have not ended."""
    hidden = []
    for from_input in steps:
        rows = from_input.shape[0]
        is_full = rows == state[0].shape[0]
        live = state if is_full else tuple(part[:rows] for part in state)
        h, *others = step(from_input, F.linear(live[0], w_hh, b_hh), live)
        live = (F.linear(h, projection[0]) if projection else h, *others)
        state = live if is_full else tuple(torch.cat([new, old[rows:]]) for new, old in zip(live, state, strict=True))
        hidden.append(live[0])
    return hidden, state


# Weights, convolutions and the autograd graph


class WeightTracker:
    """Tells weights from features by what each tensor is made from, so a transposed or sliced weight is one too.

    A mode calls `mark` with each operation's results.
    """

    def __init__(
        self,
        named: Iterable[tuple[str, Tensor]],
        features: Iterable[Tensor] | None = None,
        lazy_weights: LazyWeights | None = None,
    ):
        """An unmarked tensor counts as features, or as a constant if the `features` are given."""
        # By id: the weight, so that its id is not reused, its origin and its version. No activation is kept alive.
        self._weights: dict[int, tuple[Tensor, frozenset[str], int | None]] = {
            id(tensor): (tensor, frozenset([name]), None) for name, tensor in named
        }
        self._lazy_weights = lazy_weights or None
        self._transient = WeakTensorKeyDictionary()  # made from offloaded or sharded weights, so not kept alive
        self._features = None if features is None else WeakTensorKeyDictionary()
        self.mark(features or (), None)

    def origin(self, value: Any) -> Origin:
        if (entry := self._weights.get(id(value))) is not None:
            return entry[1]
        if self._lazy_weights is not None and isinstance(value, Tensor):
            if name := self._lazy_weights.name_of(value):
                return frozenset([name])
            if value in self._transient:
                return self._transient[value]
        return None if self._features is None or value in self._features else frozenset()

    def joint_origin(self, operands: Iterable[Tensor]) -> Origin:
        """Return the origin of a result of these operands."""
        origins = list(map(self.origin, operands))
        return None if None in origins else frozenset().union(*filter(None, origins))

    def is_intact(self, tensor: Tensor) -> bool:
        """Return whether it is a weight that has not been written to since it was made, even through a view."""
        entry = self._weights.get(id(tensor))
        return entry is not None and entry[2] in (None, version(tensor))

    def mark(self, results: Iterable[Tensor], origin: Origin) -> None:
        for tensor in results:
            if origin is None:
                self._weights.pop(id(tensor), None)
                if self._lazy_weights is not None:
                    self._transient.pop(tensor, None)
                if self._features is not None:
                    self._features[tensor] = None
            elif self._lazy_weights is not None:
                self._transient[tensor] = origin
            else:
                self._weights[id(tensor)] = tensor, origin, version(tensor)


@dataclass(frozen=True)
class ConvWindow:
    """Which inputs a convolution reads at each position of its result."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    """In the order that `F.pad` takes."""
    dilation: tuple[int, ...]
    counts: tuple[int, ...] | None = None
    """How many positions to keep along each axis, where more than those fit."""

    @classmethod
    def of(cls, weight: Tensor, arguments: dict[str, Any], counts: tuple[int, ...] | None = None) -> "ConvWindow":
        """Read the window from a convolution's weight and its other arguments by name."""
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
        """Unfold (..., channels, *space) into (..., *positions, channels × kernel)."""
        rank = len(self.kernel)
        images = F.pad(images, self.padding) if any(self.padding) else images
        for axis, (size, stride, dilation) in enumerate(zip(self.kernel, self.stride, self.dilation, strict=True)):
            images = images.unfold(-rank, (size - 1) * dilation + 1, stride)[..., ::dilation]
            images = images if self.counts is None else images.narrow(-rank - 1, 0, self.counts[axis])
        position, offset = (" ".join(f"{name}{axis}" for axis in range(rank)) for name in ("position", "offset"))
        # Copying is several times faster with the positions innermost, so only the view has them outside.
        patches = rearrange(images, f"... channel {position} {offset} -> ... (channel {offset}) {position}")
        return patches.contiguous().movedim(-rank - 1, -1)


def tensor_leaves(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def differentiable_copy(
    model: nn.Module, is_chosen: Callable[[str, Tensor], bool], *, contiguous: bool = False
) -> tuple[nn.Module, dict[str, Tensor]]:
    """Return a functional copy in which the chosen tensors are new autograd leaves, and those leaves by name."""
    leaves: dict[str, Tensor] = {}

    def substitute(name: str, tensor: Tensor) -> Tensor:
        if not is_chosen(name, tensor):
            return alias(name, tensor)
        leaf = tensor.detach().contiguous() if contiguous else tensor.detach()
        return leaves.setdefault(name, leaf.requires_grad_())

    return functional_copy(model, substitute=substitute), leaves


def gradient_probe(result: Tensor) -> Tensor:
    """Return zeros to add to `result`. Their gradient is the result's, and survives later in-place operations."""
    return result.new_zeros(()).expand(result.shape).requires_grad_()


def leaf_ids(*tensors: Tensor) -> set[int]:
    """Return the ids of the autograd leaves that these tensors depend on."""
    return {id(leaf) for tensor in tensors for leaf in graph_leaves(tensor)}


def graph_leaves(tensor: Tensor) -> list[Tensor]:
    """Return the autograd leaves that the tensor depends on."""
    if tensor.grad_fn is None:
        return [tensor] if tensor.requires_grad else []
    return [node.variable for node in graph_nodes(tensor) if not node.next_functions and hasattr(node, "variable")]


def graph_nodes(tensor: Tensor) -> list[Any]:
    """Return the nodes of the tensor's autograd graph, in breadth-first order."""
    nodes = [] if tensor.grad_fn is None else [tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes
