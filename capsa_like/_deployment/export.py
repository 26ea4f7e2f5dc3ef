"""A wrapper's call in a graph: as a `torch.export` program, or as one operation under `torch.compile`.

For export, the call is first traced below `vmap` and autograd, which leaves only plain operations. A trace follows one
path through the Python code, so the program is then compared with real calls.

Under `torch.compile` the call is not traced, since it chooses its path in Python and checks the model as it goes. It
stands in the graph as a custom operation, which runs it as it is.
"""

import itertools
import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any

import torch
from torch import Tensor, nn

from .._autodiff.trace import UnfusedOps
from .._errors import CapsaError, ModelError
from .._kernel.output import UncertaintyOutput
from .._model.functional_copy import functional_copy, require_full_weights
from .._model.inputs import Inputs
from .._model.trials import batched_flags
from .._runtime.torch_private import constant_to_the_compiler, trace_by_rows, tree_flatten, tree_leaves, tree_unflatten


def _portable_forms() -> dict[Any, Callable[..., Any]]:
    """Return the operations that ONNX lacks, written in those that it has.

    Its exporter would turn `expm1` into exp(x) − 1, which in float32 loses the digits of a small `epistemic`.
    """
    aten = torch.ops.aten
    return {
        aten.expm1.default: lambda x: (x.double().exp() - 1).to(x.dtype),
        aten.log1p.default: _log1p,
        aten.log_sigmoid_forward.default: lambda x: (x.clamp(max=0) - _log1p((-x.abs()).exp()), x.new_zeros(0)),
        aten.linalg_cholesky_ex.default: _cholesky,
        aten.nansum.default: lambda x, *axes, **options: x.nan_to_num(0).sum(*axes, **options),
    }


def _log1p(x: Tensor) -> Tensor:
    wide = x.double()
    return torch.where(wide.abs() < 1e-8, wide, (1 + wide).log()).to(x.dtype)


def _cholesky(matrices: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """Factorise a batch of matrices one column at a time, with the results of `linalg_cholesky_ex`."""
    columns, index = [], torch.arange(matrices.shape[-1], device=matrices.device)
    for number in range(matrices.shape[-1]):
        pivot = matrices[..., number, number, None]
        columns.append(matrices[..., number] * (index >= number) / torch.where(pivot > 0, pivot, 1).sqrt())
        matrices = matrices - columns[-1][..., :, None] * columns[-1][..., None, :]
    return torch.stack(columns, -1), matrices.new_zeros(matrices.shape[:-2], dtype=torch.int32)


_CHECKED_ROW_COUNTS = [1, 2, 3, *(2**power + 1 for power in range(2, 11))]
"""The numbers of rows at which a trace's assumptions are checked."""


def export(
    model: nn.Module,
    call_of: Callable[[nn.Module, bool], Callable[[Inputs], UncertaintyOutput]],
    example: Inputs,
) -> "torch.export.ExportedProgram":
    """Export a call, and check the program against it. The program has its own copy of the weights.

    `call_of(model, vmap)` gives the wrapper's call for a model, and `vmap` says whether that call may use `vmap`.
    """
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ModelError("TorchScript cannot be exported. Pass the model that was scripted.")
    require_full_weights(model, "export")
    eager = call_of(model, True)
    expected = eager(example)  # mistakes in the example show as they do in a call
    try:
        frozen = _frozen(model)
        try:
            program, branching_sizes = _program(call_of(frozen, True), example)
        except RuntimeError:  # some rules of vmap fix the number of rows
            program, branching_sizes = _program(call_of(frozen, False), example)
        run, tried = program.module(), [_with_rows(example, rows) for rows in sorted({1, 3, *branching_sizes})]
        pairs = [(example, expected), *((inputs, eager(inputs)) for inputs in tried)]
        wrong = [inputs.rows for inputs, out in pairs if not _agree(run(*inputs.args, **inputs.kwargs), out, example)]
    except CapsaError:
        raise
    except Exception as error:  # the tracer reports what it cannot follow in many ways
        cause = str(error).strip().partition("\n")[0][:200]
        raise ModelError(
            f"This call cannot be exported for any number of rows ({type(error).__name__}: {cause}). The model must "
            "not branch on values, fix the number of rows with len() or a loop, or leave torch. Use save and load to "
            "deploy it as it is."
        ) from error
    if wrong:
        raise ModelError(
            f"The exported program differs from the wrapper on {wrong[0]} row(s), so the model's code depends on the "
            "number of rows. Use x.shape[0] in place of len(x), or save and load to deploy it as it is."
        )
    return program


def _contiguous(tensor: Tensor) -> Tensor:
    """Copy an input to standard strides, since a trace turns each reshape into a view for the strides that it saw."""
    return tensor.clone(memory_format=torch.contiguous_format) if tensor.layout == torch.strided else tensor


def _program(
    decompose: Callable[[Inputs], UncertaintyOutput], example: Inputs
) -> tuple["torch.export.ExportedProgram", list[int]]:
    """Return the program, and the numbers of rows at which its trace might have taken another path."""
    other_sizes = {size for tensor in example.tensors for size in tensor.shape[1:]}
    inputs = _with_rows(example, next(rows for rows in itertools.count(5) if rows not in other_sizes)).map(_contiguous)
    structure = tree_flatten(decompose(inputs))[1]  # this makes the plans and the draws that calls reuse

    def call(*tensors: Tensor) -> list[Tensor]:
        remaining = iter(tensors)
        with UnfusedOps(twice=True):  # fused kernels belong to one device, and ONNX lacks them
            return tree_leaves(decompose(inputs.map(lambda _: _contiguous(next(remaining)))))

    graph, branching_sizes = trace_by_rows(
        call, inputs.tensors, batched_flags(inputs), _portable_forms(), _CHECKED_ROW_COUNTS
    )
    shapes: Any = torch.export.ShapesCollection()
    for tensor in itertools.compress(inputs.tensors, batched_flags(inputs)):
        shapes[tensor] = {0: torch.export.Dim.DYNAMIC}
    program = torch.export.export(_Program(graph, structure, inputs), inputs.args, inputs.kwargs, dynamic_shapes=shapes)
    return program, branching_sizes


class _Program(nn.Module):
    """A traced graph with the model's signature, which returns an `UncertaintyOutput`."""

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
    """Return a copy of the model with weights of its own that need no gradient."""

    def copy(name: str, tensor: Tensor) -> Tensor:
        copied = tensor.detach().clone()
        return nn.Parameter(copied, requires_grad=False) if isinstance(tensor, nn.Parameter) else copied

    module = functional_copy(model, substitute=copy)
    for part in module.modules():
        if isinstance(part, nn.TransformerEncoder):
            part.use_nested_tensor = False  # it would look at the mask's values
    return module


def _with_rows(inputs: Inputs, rows: int) -> Inputs:
    """Repeat or cut the inputs to a number of rows."""
    return inputs.select([row % (inputs.rows or 1) for row in range(rows)]).map(Tensor.contiguous)


def _agree(program: UncertaintyOutput, wrapper: UncertaintyOutput, example: Inputs) -> bool:
    """Whether the program's result is the wrapper's, up to rounding."""
    is_half_precision = any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in example.tensors)

    def close(leaf: Tensor, other: Tensor) -> bool:
        if not other.is_floating_point():
            return leaf.equal(other)
        tolerance = (0.1 if is_half_precision else 0.01) * float(other.nan_to_num(0, 0, 0).abs().max()) + 1e-6
        return leaf.shape == other.shape and torch.allclose(leaf, other, rtol=0, atol=tolerance, equal_nan=True)

    return all(map(close, tree_leaves(program), tree_leaves(wrapper)))


@dataclass(frozen=True)
class _Form:
    """The arguments and the result's shapes of one call in a compiled graph."""

    names: tuple[str, ...]
    """The names of the last tensors, which are keyword arguments."""
    fields: list[tuple[torch.Size, torch.dtype, torch.device]]
    has_rows: bool
    """Whether the result has as many rows as the inputs."""
    one_per_row: bool
    """Whether each row has one prediction, so that no size of the result depends on the inputs' other axes."""


class CompiledCall:
    """A wrapper's call for `torch.compile`. A graph names it by `key`, so that no other wrapper takes that graph."""

    def __init__(self, call: Callable[[Inputs], UncertaintyOutput]):
        self.key, self.call = uuid.uuid4().hex, weakref.WeakMethod(call)
        self.forms: list[_Form] = []
        _by_key[self.key] = self

    def __call__(self, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> UncertaintyOutput:
        tensors = [*args, *kwargs.values()]
        number, paths, settings = _register_form(self.key, tuple(kwargs), *tensors)
        fields = dict(settings)
        for path, tensor in zip(paths, torch.ops.capsa_like.call(self.key, number, tensors), strict=True):
            fields[path[0]] = tensor if len(path) == 1 else {**fields.get(path[0], {}), path[1]: tensor}
        return UncertaintyOutput(**fields)

    def run(self, names: tuple[str, ...], tensors: list[Tensor]) -> UncertaintyOutput:
        """Make the real call. The last tensors are the keyword arguments with these names."""
        call, first = self.call(), len(tensors) - len(names)
        assert call is not None
        return call(Inputs(tuple(tensors[:first]), dict(zip(names, tensors[first:], strict=True))))


_by_key: weakref.WeakValueDictionary[str, CompiledCall] = weakref.WeakValueDictionary()


def fits_in_graph(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the custom operation can make this call. It takes only tensors, and has no gradient or autocast."""
    values = [*args, *kwargs.values()]
    if not values or not all(isinstance(value, Tensor) and value.ndim for value in values):
        return False
    wants_gradient = torch.is_grad_enabled() and any(value.requires_grad for value in values)
    return not wants_gradient and not torch.is_autocast_enabled(values[0].device.type)


@constant_to_the_compiler
def _register_form(key: str, names: tuple[str, ...], *tensors: Tensor) -> tuple[int, Any, Any]:
    """Run a call once for each graph. Return its form's index, its tensors' paths, and the result's other fields."""
    owner = _by_key[key]
    out = owner.run(names, list(tensors))
    by_path = _tensors_of(out)
    has_rows = all(leaf.shape[:1] == tensors[0].shape[:1] for leaf in by_path.values())
    fields = [(leaf.shape, leaf.dtype, leaf.device) for leaf in by_path.values()]
    owner.forms.append(_Form(names, fields, has_rows, out.total.ndim == 1))
    settings = tuple((name, value) for name, value in vars(out).items() if isinstance(value, str | int))
    return len(owner.forms) - 1, tuple(by_path), settings


def _tensors_of(out: UncertaintyOutput) -> dict[tuple[str, ...], Tensor]:
    """Return a result's tensors by their path: a field's name, and then the key if that field is a dict."""
    tensors: dict[tuple[str, ...], Tensor] = {}
    for name, value in vars(out).items():
        if isinstance(value, Tensor):
            tensors[name,] = value
        elif isinstance(value, dict):
            tensors |= {(name, key): tensor for key, tensor in value.items()}
    return tensors


def _call(key: str, number: int, tensors: list[Tensor]) -> list[Tensor]:
    """Run the custom operation."""
    form = _by_key[key].forms[number]
    leaves = list(_tensors_of(_by_key[key].run(form.names, tensors)).values())
    if [(leaf.shape[1:], leaf.dtype) for leaf in leaves] != [(shape[1:], dtype) for shape, dtype, _ in form.fields]:
        raise ModelError("The result has another form than when it was compiled. Call torch.compiler.reset().")
    return [leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves]  # fields may share their memory


def _shapes(key: str, number: int, tensors: list[Tensor]) -> list[Tensor]:
    """Give the compiler the operation's shapes. The rows stay symbolic, as does all else with one prediction a row."""
    form = _by_key[key].forms[number]
    if not (form.one_per_row and form.has_rows):
        for tensor in tensors:
            for size in tensor.shape[1:] if form.has_rows else tensor.shape:
                int(size)  # this makes the compiler guard on the size
    return [
        torch.empty((tensors[0].shape[0], *shape[1:]) if form.has_rows else shape, dtype=dtype, device=device)
        for shape, dtype, device in form.fields
    ]


_library = torch.library.Library("capsa_like", "FRAGMENT")
_library.define("call(str key, int number, Tensor[] tensors) -> Tensor[]", tags=torch.Tag.cudagraph_unsafe)
_library.impl("call", _call, "CompositeExplicitAutograd")
torch.library.register_fake("capsa_like::call", _shapes, lib=_library)
