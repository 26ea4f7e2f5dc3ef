"""A call as a `torch.export` program.

The call is first traced below `vmap` and autograd, which leaves only plain operations, and that graph is exported.
A trace follows one path through the Python code, so the program is then compared with real calls.
"""

import itertools
from collections.abc import Callable
from contextvars import copy_context
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor, nn

from .._autodiff.recorder import UnfusedOps
from .._errors import CapsaError, ModelError
from .._kernel.output import UncertaintyOutput
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.lazy_weights import require_whole
from .._model.row_groups import batched
from .._model.stacking import traces_vmap
from .._runtime.torch_private import trace_by_rows, tree_flatten, tree_leaves, tree_unflatten
from .portable import portable_forms

_SIZES = [1, 2, 3, *(2**power + 1 for power in range(2, 11))]  # at which a trace's assumptions are looked at


def export(
    model: nn.Module,
    call_of: Callable[[nn.Module], Callable[[Inputs], UncertaintyOutput]],
    example: Inputs,
) -> "torch.export.ExportedProgram":
    """`call_of` gives the wrapper's call for a model. The program has its own copy of the weights."""
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ModelError("TorchScript cannot be exported. Pass the model that was scripted.")
    require_whole(model, "export")
    eager = call_of(model)
    expected = eager(example)  # mistakes in the example show as they do in a call
    try:
        program, doubtful = _program(call_of(_frozen(model)), example)
        run, tried = program.module(), [_with_rows(example, rows) for rows in sorted({1, 3, *doubtful})]
        pairs = [(example, expected), *((inputs, eager(inputs)) for inputs in tried)]
        wrong = [own.rows for own, out in pairs if not _agree(run(*own.args, **own.kwargs), out, example)]
    except CapsaError:
        raise
    except Exception as error:  # the tracer reports what it cannot follow in many ways
        raise ModelError(
            f"This call cannot be exported for any number of rows ({type(error).__name__}: "
            f"{str(error).strip().partition(chr(10))[0][:200]}). The model must not branch on values, fix the number "
            "of rows with len() or a loop, or leave torch. Use save and load to deploy it as it is."
        ) from error
    if wrong:
        raise ModelError(
            f"The exported program differs from the wrapper on {wrong[0]} row(s), so the model's code depends on the "
            "number of rows. Use x.shape[0] in place of len(x), or save and load to deploy it as it is."
        )
    return program


def _contiguous(tensor: Tensor) -> Tensor:
    """A trace turns each reshape into a view for the strides that it saw, so every input is given those."""
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.layout == torch.strided else tensor


def _program(
    result: Callable[[Inputs], UncertaintyOutput], example: Inputs
) -> tuple["torch.export.ExportedProgram", list[int]]:
    """Also the numbers of rows at which the trace might have taken another path."""
    taken = {size for tensor in example.tensors for size in tensor.shape[1:]}
    inputs = _with_rows(example, next(rows for rows in itertools.count(5) if rows not in taken)).map(_contiguous)
    structure = tree_flatten(result(inputs))[1]  # this makes the plans and the draws that calls reuse

    def call(*tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        with UnfusedOps(twice=True):  # fused kernels belong to one device, and ONNX lacks them
            return tree_leaves(result(inputs.map(lambda _: _contiguous(next(remaining)))))

    def trace(*, vmap: bool) -> tuple[nn.Module, list[int]]:
        traces_vmap.set(vmap)
        return trace_by_rows(call, inputs.tensors, batched(inputs), portable_forms(), _SIZES)

    try:
        graph, doubtful = copy_context().run(trace, vmap=True)
    except RuntimeError:
        graph, doubtful = copy_context().run(trace, vmap=False)
    shapes: Any = torch.export.ShapesCollection()
    for tensor in itertools.compress(inputs.tensors, batched(inputs)):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    return torch.export.export(
        _Program(graph, structure, inputs), inputs.args, inputs.kwargs, dynamic_shapes=shapes
    ), doubtful


class _Program(nn.Module):
    def __init__(self, graph: nn.Module, structure: Any, example: Inputs):
        super().__init__()
        self.call, self.training = graph.eval(), False

        def forward(*args: Any, **kwargs: Any) -> UncertaintyOutput:
            ordered = Inputs(args, {name: kwargs[name] for name in example.kwargs})
            return tree_unflatten(self.call(*ordered.tensors), structure)

        names = [*(f"x{number or ''}" for number in range(len(example.args))), *example.kwargs]
        signature = Signature([Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in names])
        vars(forward)["__signature__"] = signature  # which names the program's inputs
        vars(self)["forward"] = forward


def _frozen(model: nn.Module) -> nn.Module:
    def copy(name: str, tensor: Tensor) -> Tensor:
        own = tensor.detach().clone()
        return nn.Parameter(own, requires_grad=False) if isinstance(tensor, nn.Parameter) else own

    module = functional_copy(model, substitute=copy)
    for part in module.modules():
        if isinstance(part, nn.TransformerEncoder):
            part.use_nested_tensor = False  # it would look at the mask's values
    return module


def _with_rows(inputs: Inputs, rows: int) -> Inputs:
    return inputs.select([row % (inputs.rows or 1) for row in range(rows)]).map(Tensor.contiguous)


def _agree(program: UncertaintyOutput, wrapper: UncertaintyOutput, example: Inputs) -> bool:
    coarse = any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in example.tensors)

    def close(own: Tensor, other: Tensor) -> bool:
        if not other.is_floating_point():
            return own.equal(other)
        tolerance = (0.1 if coarse else 0.01) * float(other.nan_to_num(0, 0, 0).abs().max()) + 1e-6
        return own.shape == other.shape and torch.allclose(own, other, rtol=0, atol=tolerance, equal_nan=True)

    return all(map(close, tree_leaves(program), tree_leaves(wrapper)))
