"""A last layer with no fast rule, as one column of K weights: its features are 1, and `post_head` is its Jacobian."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from .._errors import ModelError
from .._model.functional_copy import alias, functional_copy
from .._model.inputs import Inputs
from .._model.outputs import RecurrentBackward, Runner
from .._model.task import Task
from .._runtime import budgets
from .._runtime.chunks import chunks
from .capture import Capture
from .linearised import Linearised


def capture_dense(model: nn.Module, runner: Runner, task: Task, names: Sequence[str], inputs: Inputs) -> Capture:
    """The Jacobian comes by rows or by columns, whichever are fewer."""
    leaves: dict[str, Tensor] = {}
    graph = inputs.wants_gradient

    def differentiable(name: str, tensor: Tensor) -> Tensor:
        return leaves.setdefault(name, tensor.detach().requires_grad_()) if name in names else alias(name, tensor)

    with torch.inference_mode(False), torch.enable_grad():
        module = functional_copy(model, substitute=differentiable)
        with RecurrentBackward():
            reading = task.read(runner(module, inputs if graph else inputs.map(Tensor.detach)))
        outputs, weights = reading.outputs, [leaves[name] for name in names]
        size, cost = sum(map(Tensor.numel, weights)), outputs.numel() + sum(map(Tensor.numel, inputs.tensors))
        jacobian = None
        if outputs.numel() > size and outputs.requires_grad:
            jacobian = _by_columns(outputs, weights, cost, graph)
        if jacobian is None:
            jacobian = _jacobian(outputs.flatten(), weights, cost, graph)
    rows = Linearised(outputs, outputs.new_ones(len(outputs), 1), jacobian.view(*outputs.shape, size), reading.variance)
    column = torch.cat([weight.detach().flatten() for weight in weights])[:, None]
    return Capture(reading.layout, rows if graph else rows.map(Tensor.detach), [(column.to(outputs.device), None)])


def _by_columns(outputs: Tensor, weights: list[Tensor], cost: int, graph: bool) -> Tensor | None:
    """Jᵀu is linear in u, so its Jacobian in u is Jᵀ. `None` if an operation has no second derivative."""
    cotangent = torch.zeros_like(outputs, requires_grad=True)
    try:
        pulled = torch.autograd.grad(outputs, weights, cotangent, create_graph=True)
        return (
            _jacobian(torch.cat([part.flatten() for part in pulled]), [cotangent], cost, graph)
            .T.contiguous()
            .to(outputs.device)
        )
    except RuntimeError:
        return None


def _jacobian(values: Tensor, leaves: list[Tensor], cost: int, graph: bool) -> Tensor:
    """(values, all the leaves' elements), in the wider of their types."""
    if not len(values):
        return values.new_zeros(0, sum(map(Tensor.numel, leaves)))
    if not values.requires_grad:
        raise _unused()

    def gradients(cotangents: Tensor, together: bool) -> Tensor:
        parts = torch.autograd.grad(
            values, leaves, cotangents, True, graph, allow_unused=True, is_grads_batched=together
        )
        if any(part is None for part in parts):
            raise _unused()
        return torch.cat([part.flatten(int(together)) for part in parts], -1)

    index, blocks = torch.arange(len(values), device=values.device), []
    for some in chunks(len(values), cost=cost + len(values), budget=budgets.LARGE_CHUNK):
        units = (index[some, None] == index).to(values.dtype)
        try:
            blocks.append(gradients(units, True))
        except RuntimeError:  # an operation that cannot be batched; a fault of another kind recurs
            blocks.append(torch.stack([gradients(unit, False) for unit in units]))
    return torch.cat(blocks).to(values.device, torch.promote_types(values.dtype, blocks[0].dtype))


def _unused() -> ModelError:
    return ModelError(
        "This call's output does not come from the whole of the last layer that was fitted. "
        "Call the model as fit did, or fit one wrapper for each of its heads."
    )
