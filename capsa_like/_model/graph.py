"""Mark places in an autograd graph, and read which of them a tensor depends on."""

from typing import Any

from torch import Tensor


def probe(result: Tensor) -> Tensor:
    """Zeros to add to `result`, whose gradient is the result's and survives later in-place operations."""
    return result.new_zeros(()).expand(result.shape).requires_grad_()


def leaves_behind(tensor: Tensor) -> list[Tensor]:
    """The leaves of its graph."""
    if tensor.grad_fn is None:
        return [tensor] if tensor.requires_grad else []
    nodes = nodes_behind(tensor)
    return [node.variable for node in nodes if not node.next_functions and hasattr(node, "variable")]


def nodes_behind(tensor: Tensor) -> list[Any]:
    nodes = [] if tensor.grad_fn is None else [tensor.grad_fn]
    seen = set(nodes)
    for node in nodes:
        for parent, _ in node.next_functions:
            if parent is not None and parent not in seen:
                seen.add(parent)
                nodes.append(parent)
    return nodes
