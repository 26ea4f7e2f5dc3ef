"""Fused operations as the plain ones that they stand for, so that a mode sees inside and autograd goes twice."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._runtime.torch_private import without_dispatch

State = tuple[Tensor, ...]
Step = Callable[[Tensor, Tensor, State], State]
"""(W_ih x + b_ih, W_hh h + b_hh, the state) -> the next state, whose first item is h."""

multi_head_attention = without_dispatch(F.multi_head_attention_forward)


def attention(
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
RECURRENT = {getattr(torch, name): step for name, step in _STEPS.items()}
CELLS = {getattr(torch, f"{name}_cell"): step for name, step in _STEPS.items()}


def cell(step: Step, x: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    state = (state,) if isinstance(state, Tensor) else tuple(state)
    state = step(F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return state if len(state) > 1 else state[0]


def is_packed(args: Sequence[Any]) -> bool:
    """Whether these arguments of `torch.lstm` or its kin start with packed data and its batch sizes."""
    return not isinstance(args[3], bool)


def recurrent(step: Step, args: Sequence[Any]) -> tuple[Tensor, ...]:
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
