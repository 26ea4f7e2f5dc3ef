"""Weights that are whole only while their module runs: those that accelerate offloads, and those that FSDP2 shards."""

import functools
import importlib
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .._errors import ModelError
from .._runtime.torch_private import drop_hooks_of, local_part, named_saved_tensors, own_parameters, saved_tensors

_FSDP = "torch.distributed.fsdp"


def is_sharded(tensor: Tensor) -> bool:
    return local_part(tensor) is not tensor


def gathered(tensor: Any) -> Tensor:
    """A sharded tensor in full, which takes every rank. Any other as it is."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


def require_whole(model: nn.Module, what: str) -> None:
    for tensor in saved_tensors(model):
        if tensor.is_meta or is_sharded(tensor):
            raise ModelError(
                f"{what} needs the model's weights whole, and they are {'offloaded' if tensor.is_meta else 'sharded'}. "
                "Use wrap, or Laplace or the bootstrap on a linear last layer."
            )


def is_fsdp_unit(module: nn.Module) -> bool:
    kinds = type(module).__mro__
    return kinds[0].__name__.startswith("FSDP") and any(own.__module__.startswith(_FSDP) for own in kinds[1:])


def gather_in_turn(unit: nn.Module) -> None:
    """For a copy of a unit, whose own hooks would gather the weights into the user's modules and not into these."""
    drop_hooks_of(unit, _FSDP)
    unit.register_forward_pre_hook(_gather, prepend=True)
    unit.register_forward_hook(_let_go, always_call=True)


def _managed(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        yield from () if is_fsdp_unit(child) else _managed(child)


def _gather(unit: nn.Module, args: Any) -> None:
    whole = functools.cache(lambda shard: nn.Parameter(gathered(shard.detach()), requires_grad=False))
    places = [
        (own_parameters(part), name, own) for part in _managed(unit) for name, own in own_parameters(part).items()
    ]
    vars(unit)["_shards"] = [place for place in places if place[2] is not None and is_sharded(place[2])]
    for registry, name, shard in vars(unit)["_shards"]:
        registry[name] = whole(shard)


def _let_go(unit: nn.Module, args: Any, output: Any) -> None:
    for registry, name, shard in vars(unit).pop("_shards", ()):
        registry[name] = shard


class Arrivals:
    """Names such a weight while it is there."""

    def __init__(self, module: nn.Module, parameters: Mapping[str, Tensor]):
        lazy = {id(own): name for name, own in parameters.items() if own.is_meta or is_sharded(own)}
        parts = module.modules() if lazy else ()
        self._places = [
            (own_parameters(part), key, lazy[id(own)])
            for part in parts
            for key, own in own_parameters(part).items()
            if id(own) in lazy
        ]

    def __bool__(self) -> bool:
        return bool(self._places)

    def name_of(self, value: Any) -> str | None:
        places = self._places if isinstance(value, nn.Parameter) else ()
        return next((name for registry, key, name in places if registry[key] is value), None)


def whole_tensors(tree: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """`named_saved_tensors` with their values, one at a time. It writes to `tree`, which must be a functional copy."""
    for name, tensor in named_saved_tensors(tree):
        if tensor.is_meta:
            path, _, key = name.rpartition(".")
            with importlib.import_module("accelerate.utils").align_module_device(owner := tree.get_submodule(path)):
                tensor = getattr(owner, key)
        yield name, gathered(tensor.detach())
