"""Run a model without touching it.

A twin is a copy of the module tree with its own `training` flags, whose parameters are detached aliases of
the model's. It costs no weight memory, gradients stop short of the model, and each call makes its own, so
threads never share one.
"""

import functools
from collections.abc import Callable, Collection, Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import ModelError
from .._torch_private import forget_compilation, own_buffers, own_parameters, unwrap

Substitute = Callable[[str, Tensor], Tensor]

_COPIED_BUFFER = 2**16  # counters and observers, which change even in eval mode, are smaller than this
_HOLDERS: Any = (dict, list, tuple, set, MethodType, FunctionType, functools.partial)


def alias(name: str, tensor: Tensor) -> Tensor:
    """The default stand-in for a parameter or a buffer."""
    shared = isinstance(tensor, nn.Parameter) or tensor.numel() > _COPIED_BUFFER
    return tensor.detach() if shared else tensor.detach().clone()


def twin(model: nn.Module, *, awake: Collection[type] = (), substitute: Substitute = alias) -> nn.Module:
    """A twin in eval mode, but for modules whose class is in `awake`.

    `substitute(name, tensor)` supplies each parameter and buffer. Tied ones are asked for once.
    """
    copies: dict[int, Any] = {}
    modules: list[nn.Module] = []

    def copy(module: nn.Module, prefix: str) -> nn.Module:
        if id(module) in copies:
            return copies[id(module)]
        inner = unwrap(module)
        if inner is not module:
            return copies.setdefault(id(module), copy(inner, prefix))
        if isinstance(module, torch.jit.ScriptModule):
            return _scripted(module)
        clone = copies[id(module)] = object.__new__(type(module))
        vars(clone).update(vars(module), training=type(module) in awake)
        forget_compilation(clone)
        modules.append(clone)
        for name, tensor in (*own_parameters(module).items(), *own_buffers(module).items()):
            if tensor is not None and id(tensor) not in copies:
                renormed = getattr(module, "max_norm", None) and isinstance(module, nn.Embedding | nn.EmbeddingBag)
                stand_in = substitute(prefix + name, tensor)
                copies[id(tensor)] = stand_in.clone() if renormed and not clone.training else stand_in
        for name, child in module.named_children():
            copy(child, f"{prefix}{name}.")
        return clone

    root = copy(model, "")
    for module in modules:
        state = vars(module)
        for name, value in state.items():
            if id(value) in copies or isinstance(value, _HOLDERS):
                state[name] = _repoint(value, copies)
    return root


def _scripted(module: nn.Module) -> nn.Module:
    if any(getattr(part, "training", False) for part in module.modules()):
        raise ModelError("A TorchScript module is in train mode, and cannot be copied. Call model.eval() first.")
    return module


def _repoint(value: Any, copies: dict[int, Any], depth: int = 3) -> Any:
    """`value`, with the model's modules and tensors swapped for the twin's wherever it holds them.

    Bound methods and closures count: through one, a twin would run the model itself, in its own mode.
    """
    if id(value) in copies:
        return copies[id(value)]
    if not depth or not isinstance(value, _HOLDERS):
        return value
    if isinstance(value, dict):
        if not type(value).__module__.startswith(("builtins", "collections")):
            return value
        result = value.copy()
        for key, item in value.items():
            result[key] = _repoint(item, copies, depth - 1)
        return result
    if type(value) is set:
        return value.copy()
    if type(value) in (list, tuple):
        return type(value)([_repoint(item, copies, depth - 1) for item in value])
    if isinstance(value, MethodType):
        return MethodType(value.__func__, copies.get(id(value.__self__), value.__self__))
    if type(value) is functools.partial:
        function, args, keywords = (_repoint(v, copies, depth - 1) for v in (value.func, value.args, value.keywords))
        return functools.partial(function, *args, **keywords)
    if isinstance(value, FunctionType) and (value.__closure__ or value.__defaults__):
        return _repoint_function(value, copies, depth - 1)
    return value


def _repoint_function(function: FunctionType, copies: dict[int, Any], depth: int) -> FunctionType:
    def swap(value: Any) -> Any:  # a closure's own lists and dicts stay shared: hooks report through them
        return _repoint(value, copies, depth) if callable(value) or isinstance(value, Tensor) else value

    def swap_cell(cell: CellType) -> CellType:
        if cell == CellType():
            return cell
        swapped = swap(cell.cell_contents)
        return cell if swapped is cell.cell_contents else CellType(swapped)

    defaults = tuple(map(swap, function.__defaults__ or ()))
    cells = tuple(map(swap_cell, function.__closure__ or ()))
    result = FunctionType(function.__code__, function.__globals__, function.__name__, defaults, cells)
    result.__kwdefaults__ = function.__kwdefaults__
    vars(result).update(vars(function))
    return result


def named_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from module.named_parameters()
    yield from module.named_buffers()


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where the model takes its inputs, and as which floating type."""
    for _, tensor in named_tensors(model):
        if tensor.is_floating_point():
            return tensor.device, tensor.dtype
    return torch.get_default_device(), torch.get_default_dtype()
