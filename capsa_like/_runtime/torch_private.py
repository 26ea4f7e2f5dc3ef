"""Every use of a name that torch does not make public, so that a torch upgrade is checked in one place."""

import functools
import operator
import weakref
from collections import OrderedDict
from collections.abc import Callable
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
_HANDLED = frozenset(("training", "_non_persistent_buffers_set", CHILD_REGISTRY, *TENSOR_REGISTRIES, *_HOOK_REGISTRIES))
_CONTENTS = (*_HOOK_REGISTRIES, CHILD_REGISTRY, "forward", "_compiled_call_impl")
_PARALLEL = (nn.DataParallel, nn.parallel.DistributedDataParallel)
PACK_SEQUENCE_OP = "_pack_padded_sequence"
NormWithStatistics = nn.modules.batchnorm._NormBase


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if isinstance(module, _PARALLEL):
        return unwrap(module.module)
    inner = module._modules["_orig_mod"] if "_orig_mod" in module._modules else None  # noqa: SIM401 (a trace's has no get)
    return module if inner is None else unwrap(inner)


def is_bare(module: nn.Module) -> bool:
    """Whether it has no hooks, children or `forward` of its own."""
    return not any(map(vars(module).get, _CONTENTS))


def unshare_hooks(state: dict[str, Any]) -> list[str]:
    """Gives a copy of a module's `__dict__` hook registries of its own. Returns the attributes left to look at.

    This runs for every module on every call, so it spends no Python on the usual, empty registries.
    """
    state.pop("_compiled_call_impl", None)  # `module.compile()` binds it to the original
    state["_non_persistent_buffers_set"] = state["_non_persistent_buffers_set"].copy()
    if any(map(state.get, _HOOK_REGISTRIES)):
        return [*(state.keys() - _HANDLED), *(state.keys() & _HOOK_REGISTRIES)]
    state.update(zip(_HOOK_REGISTRIES, iter(OrderedDict, None), strict=False))
    return list(state.keys() - _HANDLED)


def intercept(module: nn.Module, around: Callable[..., Any]) -> None:
    """Calling the module then runs `around(call, *args, **kwargs)`, where `call` is its hooks and its `forward`."""
    vars(module)["_compiled_call_impl"] = functools.partial(around, functools.partial(type(module)._call_impl, module))


def stop_intercepting(module: nn.Module) -> None:
    """Undoes `intercept`, whose cycle would keep the module's attributes alive."""
    vars(module).pop("_compiled_call_impl", None)


def hook_count(module: nn.Module) -> int:
    return sum(len(vars(module)[name]) for name in _HOOK_REGISTRIES)


def drop_hooks(module: nn.Module) -> None:
    vars(module).update(zip(_HOOK_REGISTRIES, iter(OrderedDict, None), strict=False))


def drop_hooks_of(module: nn.Module, package: str) -> None:
    """The forward hooks that this package defines."""
    for name in ("_forward_pre_hooks", "_forward_hooks"):
        hooks = vars(module)[name].items()
        kept = [(key, own) for key, own in hooks if not getattr(own, "__module__", "").startswith(package)]
        vars(module)[name] = OrderedDict(kept)


def move_together(module: nn.Module, other: nn.Module) -> None:
    """`module.to(...)` and its kin then move and cast `other` too."""

    def apply(function: Any, *args: Any, **kwargs: Any) -> nn.Module:
        other._apply(function)
        return type(module)._apply(module, function, *args, **kwargs)

    vars(module)["_apply"] = apply


class MoveAwareModule(nn.Module):
    def _before_moving(self) -> None:
        """`to`, `cuda`, `half` and their kin call this first."""

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        self._before_moving()
        return super()._apply(*args, **kwargs)


def parameter_registry(module: nn.Module) -> dict[str, Any]:
    """The registry itself, which can be written to."""
    return module._parameters


def outside_compile(function: Any) -> Any:
    """`torch.compiler.disable`, only while compiling, as it imports all of the compiler."""
    return torch.compiler.disable(function) if torch.compiler.is_compiling() else function


def constant_to_the_compiler(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, which would import all of the compiler."""
    function._dynamo_marked_constant = True
    return function


def initialiser(module: nn.Module) -> Callable[[], None] | None:
    """The method that draws the module's initial weights. Attention modules keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def without_dispatch(function: Any) -> Callable[..., Any]:
    """A `torch.nn.functional` function that runs its own body under a mode, which then sees the ops inside.

    `torch.overrides.redispatch_function` does this too, but torch 2.11 lacks it.
    """
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)


def state_tensors(module: nn.Module) -> list[Tensor]:
    """The parameters and persistent buffers of the whole tree: `state_dict`'s values, without its cost."""
    buffers = (b for name, b in module._buffers.items() if name not in module._non_persistent_buffers_set)
    tensors = [tensor for tensor in (*module._parameters.values(), *buffers) if tensor is not None]
    for child in module._modules.values():
        tensors += [] if child is None else state_tensors(child)
    return tensors


def named_state_tensors(root: nn.Module) -> list[tuple[str, Tensor]]:
    """The same by name, each tensor once."""
    kept = set(map(id, state_tensors(root)))
    return [(name, t) for name, t in (*root.named_parameters(), *root.named_buffers()) if id(t) in kept]


def was_written(tensor: Tensor) -> bool:
    """Whether a tensor has been changed in place since it was made."""
    return tensor._version > 0


def version(tensor: Tensor) -> int:
    """Counts writes to the tensor and to all its views. Inference tensors keep no count."""
    return 0 if tensor.is_inference() else tensor._version


def versions(tensors: list[Tensor]) -> list[int]:
    """Of tensors that all keep a count."""
    return list(map(operator.attrgetter("_version"), tensors))


def storage_of(tensor: Tensor) -> int:
    """The same for a tensor and its views. An address would not do: some tensors have none."""
    return tensor.untyped_storage()._cdata


def view_base(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def saving_is_hooked() -> bool:
    """Whether `saved_tensors_hooks` are in force, as they are inside `torch.utils.checkpoint`."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_exporting() -> bool:
    """`torch.compiler.is_exporting`, which in torch 2.11 is also true under `torch.compile`."""
    return torch.compiler._is_exporting_flag


def has_values(tensor: Tensor) -> bool:
    """Whether Python can branch on the tensor, which it cannot while torch traces or transforms the code."""
    return not (torch.compiler.is_compiling() or tensor.is_meta or torch._C._functorch.is_batchedtensor(tensor))


def is_symbolic(size: Any) -> bool:
    """Whether a size stands for any number of rows, as it does in `trace_by_rows`."""
    return isinstance(size, torch.SymInt | torch.SymFloat)


def is_plain(tensor: Tensor) -> bool:
    """Whether no derivative, transform or trace follows it, so that operations on it may take `out`."""
    if type(tensor) is not Tensor or tensor.requires_grad or not has_values(tensor):
        return False
    return not torch._C._functorch.is_functorch_wrapped_tensor(tensor) and unpack_dual(tensor).tangent is None


def can_branch_cheaply(tensor: Tensor) -> bool:
    """Whether Python can branch on its values without stalling an accelerator or spoiling a trace."""
    return tensor.is_cpu and has_values(tensor) and not is_symbolic(tensor.shape[0])


def untraced() -> AbstractContextManager[Any]:
    """What is computed here is a constant of the trace."""
    return torch.utils._python_dispatch._disable_current_modes()


def trace_by_rows(
    function: Callable[..., Any], tensors: list[Tensor], batched: list[bool], forms: dict[Any, Any], sizes: list[int]
) -> tuple[nn.Module, list[int]]:
    """A graph of plain operations in which the first axis of the `batched` tensors is symbolic.

    With it comes the first of `sizes` that breaks each assumption which the trace made about that axis.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    rows: list[Any] = []

    def with_fixed_shapes(*symbolic: Tensor) -> Any:
        rows.append(symbolic[batched.index(True)].shape[0])
        shapes = [(rows[0], *t.shape[1:]) if own else t.shape for t, own in zip(tensors, batched, strict=True)]
        return function(*map(Tensor.view, symbolic, shapes))

    graph = make_fx(with_fixed_shapes, forms, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*tensors)
    if rows[0].node.expr.is_number:
        raise RuntimeError("The code fixes the number of rows.")
    graph.graph.eliminate_dead_code()
    graph.recompile()
    symbol = rows[0].node._expr
    guards = [guard.expr for guard in rows[0].node.shape_env.guards if guard.expr.free_symbols == {symbol}]
    return graph, [n for guard in guards for n in [size for size in sizes if not guard.subs(symbol, size)][:1]]


def keep_rnn_weights_flat(state: dict[str, Any]) -> None:
    """A copy of an RNN would take its weights for new ones, and on a GPU copy them all into one block again."""
    if (references := state.get("_flat_weight_refs")) is not None:
        own = [state["_parameters"].get(name) for name in state["_flat_weights_names"]]
        if (
            len(own) == len(references)
            and all(map(operator.is_, own, state["_flat_weights"]))
            and all(t is not None for t in own)
        ):
            state["_flat_weight_refs"] = list(map(weakref.ref, own))


def copy_each(targets: list[Tensor], sources: list[Tensor]) -> None:
    """In one operation."""
    torch._foreach_copy_(targets, sources)


def is_transforming() -> bool:
    """Whether a function transform or a trace is under way, whose tensors must not outlive it."""
    return torch._C._functorch.peek_interpreter_stack() is not None or torch.jit.is_tracing()


def local_shard(tensor: Tensor) -> Tensor:
    """This process's shard of a `DTensor`, and any other tensor itself."""
    return tensor if type(tensor) in (Tensor, nn.Parameter) else getattr(tensor, "_local_tensor", tensor)


PACKING = PACK_SEQUENCE_OP  # RENAMED
separate_state = unshare_hooks  # RENAMED
release = stop_intercepting  # RENAMED
move_along = move_together  # RENAMED
NoticesMoves = MoveAwareModule  # RENAMED
own_parameters = parameter_registry  # RENAMED
saved_tensors = state_tensors  # RENAMED
named_saved_tensors = named_state_tensors  # RENAMED
viewed = view_base  # RENAMED
waiting_is_free = can_branch_cheaply  # RENAMED
keep_flat = keep_rnn_weights_flat  # RENAMED
local_part = local_shard  # RENAMED
