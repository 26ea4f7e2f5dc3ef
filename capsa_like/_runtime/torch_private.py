"""Every use of a name that torch does not make public, so that a torch upgrade is checked in one place."""

import functools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import (
    GetAttrKey,
    register_pytree_node,
    tree_flatten,
    tree_leaves,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "GetAttrKey",
    "TorchDispatchMode",
    "register_pytree_node",
    "tree_flatten",
    "tree_leaves",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

TENSOR_REGISTRIES = ("_parameters", "_buffers")
CHILD_REGISTRY = "_modules"
_HOOK_REGISTRIES = tuple(name for name, value in vars(nn.Module()).items() if "hook" in name and value is not None)
_TORCH_ATTRIBUTES = frozenset(
    ("training", "_non_persistent_buffers_set", CHILD_REGISTRY, *TENSOR_REGISTRIES, *_HOOK_REGISTRIES)
)
_CUSTOMISATIONS = (*_HOOK_REGISTRIES, CHILD_REGISTRY, "forward", "_compiled_call_impl")
_PARALLEL_WRAPPERS = (nn.DataParallel, nn.parallel.DistributedDataParallel)
_SYMBOLIC_TYPES = (torch.SymInt, torch.SymFloat)
PACK_SEQUENCE_OP = "_pack_padded_sequence"
NormWithStatistics = nn.modules.batchnorm._NormBase


# Modules and their hooks


def unwrap(module: nn.Module) -> nn.Module:
    """Return the module inside `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if isinstance(module, _PARALLEL_WRAPPERS):
        return unwrap(module.module)
    if "_orig_mod" in module._modules:
        return unwrap(module.get_submodule("_orig_mod"))
    return module


def is_bare(module: nn.Module) -> bool:
    """Whether a module has no hooks, no children, and no `forward` set on the instance."""
    return not any(map(vars(module).get, _CUSTOMISATIONS))


def unshare_hooks(state: dict[str, Any]) -> list[str]:
    """Give a copy of a module's `__dict__` its own hook registries. Return the attributes that remain to be copied.

    This runs for every module on every call, so it spends no Python on the usual, empty registries.
    """
    state.pop("_compiled_call_impl", None)  # `module.compile()` binds it to the original
    state["_non_persistent_buffers_set"] = state["_non_persistent_buffers_set"].copy()
    if any(map(state.get, _HOOK_REGISTRIES)):
        return [*(state.keys() - _TORCH_ATTRIBUTES), *(state.keys() & _HOOK_REGISTRIES)]
    state.update(zip(_HOOK_REGISTRIES, iter(OrderedDict, None), strict=False))
    return list(state.keys() - _TORCH_ATTRIBUTES)


def keep_rnn_weights_flat(state: dict[str, Any]) -> None:
    """Stop the copy of an RNN, given as its `__dict__`, from taking its weights for new ones and flattening them."""
    references = state.get("_flat_weight_refs")
    if references is None:
        return
    weights = [state["_parameters"].get(name) for name in state["_flat_weights_names"]]
    unchanged = len(weights) == len(references) and all(map(operator.is_, weights, state["_flat_weights"]))
    if unchanged and all(weight is not None for weight in weights):
        state["_flat_weight_refs"] = list(map(weakref.ref, weights))


def intercept(module: nn.Module, around: Callable[..., Any]) -> None:
    """Make a call of the module run `around(call, *args, **kwargs)`, where `call` is its hooks and its `forward`."""
    vars(module)["_compiled_call_impl"] = functools.partial(around, functools.partial(type(module)._call_impl, module))


def stop_intercepting(module: nn.Module) -> None:
    """Undo `intercept`, whose reference cycle would keep the module's attributes alive."""
    vars(module).pop("_compiled_call_impl", None)


def hook_count(module: nn.Module) -> int:
    return sum(len(vars(module)[name]) for name in _HOOK_REGISTRIES)


def drop_hooks(module: nn.Module) -> None:
    vars(module).update({name: OrderedDict() for name in _HOOK_REGISTRIES})


def drop_hooks_of(module: nn.Module, package: str) -> None:
    """Remove the forward hooks that `package` defines."""
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = vars(module)[name].items()
        others = [(key, hook) for key, hook in hooks if not getattr(hook, "__module__", "").startswith(package)]
        vars(module)[name] = OrderedDict(others)


def move_together(module: nn.Module, other: nn.Module) -> None:
    """Make `module.to(...)`, `cuda`, `half` and the like move and cast `other` too."""

    def apply(function: Any, *args: Any, **kwargs: Any) -> nn.Module:
        other._apply(function)
        return type(module)._apply(module, function, *args, **kwargs)

    vars(module)["_apply"] = apply


class MoveAwareModule(nn.Module):
    """A module that is told before it is moved or cast."""

    def _before_moving(self) -> None:
        """Run before `to`, `cuda`, `half` and the like."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._before_moving()
        return super()._apply(*args, **kwargs)


def parameter_registry(module: nn.Module) -> dict[str, Any]:
    """Return the module's own dict of parameters, which can be written to."""
    return module._parameters


def initialiser(module: nn.Module) -> Callable[[], None] | None:
    """Return the method that draws the module's initial weights. Attention modules keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def state_tensors(module: nn.Module) -> list[Tensor]:
    """Return the parameters and persistent buffers of the whole tree: `state_dict`'s values, without its cost."""
    buffers = (b for name, b in module._buffers.items() if name not in module._non_persistent_buffers_set)
    tensors = [tensor for tensor in (*module._parameters.values(), *buffers) if tensor is not None]
    for child in module._modules.values():
        if child is not None:
            tensors += state_tensors(child)
    return tensors


def registered_tensors(module: nn.Module, registry: str) -> Iterator[Tensor | None]:
    """Yield what the whole tree holds in one of `TENSOR_REGISTRIES`. It starts far faster than `parameters()`."""
    yield from getattr(module, registry).values()
    for child in module._modules.values():
        if child is not None:
            yield from registered_tensors(child, registry)


# Tensors


def version(tensor: Tensor) -> int:
    """Return the count of in-place writes to a tensor and its views. Inference tensors keep none, and give 0."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: list[Tensor]) -> list[int]:
    """Return the `version` of each tensor, quickly. None may be an inference tensor."""
    return list(map(operator.attrgetter("_version"), tensors))


def storage_of(tensor: Tensor) -> int:
    """Return an id that a tensor shares with its views. An address would not do: some tensors have none."""
    return tensor.untyped_storage()._cdata


def view_base(tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def local_shard(tensor: Tensor) -> Tensor:
    """Return this process's shard of a `DTensor`, and any other tensor as it is."""
    return tensor if type(tensor) in (Tensor, nn.Parameter) else getattr(tensor, "_local_tensor", tensor)


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy each source into its target, in one operation."""
    torch._foreach_copy_(targets, sources)


def saving_is_hooked() -> bool:
    """Whether `saved_tensors_hooks` are in force, as they are inside `torch.utils.checkpoint`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


# Tracing, compiling and function transforms


def is_exporting() -> bool:
    """Whether `torch.export` is tracing. In torch 2.11 the public test is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def is_transforming() -> bool:
    """Whether a function transform or a trace is under way, whose tensors must not outlive it."""
    return torch._C._functorch.peek_interpreter_stack() is not None or torch.jit.is_tracing()


def is_symbolic(size: Any) -> bool:
    """Whether a size stands for any number of rows, as it does in `trace_by_rows`."""
    return isinstance(size, _SYMBOLIC_TYPES)


def has_values(tensor: Tensor) -> bool:
    """Whether Python can branch on the tensor, which it cannot while torch traces or transforms the code."""
    return not (torch.compiler.is_compiling() or tensor.is_meta or torch._C._functorch.is_batchedtensor(tensor))


def is_plain(tensor: Tensor) -> bool:
    """Whether no derivative, transform or trace follows a tensor, so that operations on it may take `out`."""
    if type(tensor) is not Tensor or tensor.requires_grad or not has_values(tensor):
        return False
    return not torch._C._functorch.is_functorch_wrapped_tensor(tensor) and unpack_dual(tensor).tangent is None


def can_branch_cheaply(tensor: Tensor) -> bool:
    """Whether Python can branch on a tensor's values without stalling an accelerator or spoiling a trace."""
    return tensor.is_cpu and has_values(tensor) and not is_symbolic(tensor.shape[0])


def outside_compile(function: Any) -> Any:
    """Apply `torch.compiler.disable`, but only while compiling, since it imports all of the compiler."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def constant_to_the_compiler(function: Any) -> Any:
    """Do what `torch.compiler.assume_constant_result` does, without importing the compiler."""
    function._dynamo_marked_constant = True
    return function


def outside_modes() -> AbstractContextManager[None]:
    """Hide what follows from every `TorchFunctionMode`, which costs Python time for each attribute that is read."""
    return torch._C.DisableTorchFunction()


def innermost_mode() -> Any:
    """Return the `TorchFunctionMode` that this thread entered last, or `None`."""
    return torch.overrides._get_current_function_mode()


def without_dispatch(function: Any) -> Callable[..., Any]:
    """Copy a `torch.nn.functional` function so that its body runs under a mode, which then sees the ops inside.

    `torch.overrides.redispatch_function` does this too, but torch 2.11 lacks it.
    """
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def untraced() -> AbstractContextManager[Any]:
    """Return a context in which whatever is computed becomes a constant of the trace."""
    return torch.utils._python_dispatch._disable_current_modes()


def trace_by_rows(
    function: Callable[..., Any],
    tensors: list[Tensor],
    batched: list[bool],
    decompositions: dict[Any, Any],
    sizes: list[int],
) -> tuple[nn.Module, list[int]]:
    """Trace a function into plain operations, with a symbolic first axis for the `batched` tensors.

    Return the graph and, for each assumption that it made about that axis, the first of `sizes` that breaks it.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    rows: list[Any] = []

    def with_fixed_shapes(*symbolic: Tensor) -> Any:
        rows.append(symbolic[batched.index(True)].shape[0])
        shapes = [
            (rows[0], *t.shape[1:]) if has_rows else t.shape for t, has_rows in zip(tensors, batched, strict=True)
        ]
        return function(*map(Tensor.view, symbolic, shapes))

    graph = make_fx(with_fixed_shapes, decompositions, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*tensors)
    if rows[0].node.expr.is_number:
        raise RuntimeError("The code fixes the number of rows.")
    graph.graph.eliminate_dead_code()
    graph.recompile()
    symbol = rows[0].node._expr
    guards = [guard.expr for guard in rows[0].node.shape_env.guards if guard.expr.free_symbols == {symbol}]
    breaking = [[size for size in sizes if not guard.subs(symbol, size)] for guard in guards]
    return graph, [failures[0] for failures in breaking if failures]
