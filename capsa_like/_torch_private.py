"""Every use of a name that torch does not make public, so that a torch upgrade is checked in one place."""

from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import GetAttrKey, register_pytree_node, tree_leaves, tree_map_only

__all__ = ["GetAttrKey", "register_pytree_node", "tree_leaves", "tree_map_only"]

BatchNorm = nn.modules.batchnorm._BatchNorm
NormWithStatistics = nn.modules.batchnorm._NormBase


def own_parameters(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    return module._buffers


def unwrap(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`, `DataParallel` and `DistributedDataParallel`."""
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrap(module.module)
    inner = module._modules.get("_orig_mod")
    return module if inner is None else unwrap(inner)


def forget_compilation(module: nn.Module) -> None:
    """Undo `module.compile()`, whose compiled call is bound to the module that it was made for."""
    vars(module).pop("_compiled_call_impl", None)


def initialiser(module: nn.Module) -> Callable[[], None] | None:
    """The method that draws the module's initial weights. Attention modules keep theirs private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def without_dispatch(function: Any) -> Callable[..., Any]:
    """A `torch.nn.functional` function that runs its own body under a mode, which then sees the ops inside.

    `torch.overrides.redispatch_function` does this too, but torch 2.11 lacks it.
    """
    scope = {**function.__globals__, "has_torch_function": lambda _: False}
    return FunctionType(function.__code__, scope, argdefs=function.__defaults__)
