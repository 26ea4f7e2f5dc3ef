"""A wrapper's call as one operation of a `torch.compile` graph.

The call chooses its path in Python and checks the model as it goes, so it is not traced. It stands in the graph as a
custom operation, which runs it as it is.
"""

import uuid
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._errors import ModelError
from .._kernel.output import UncertaintyOutput
from .._model.inputs import Inputs
from .._runtime.torch_private import constant_to_the_compiler


@dataclass(frozen=True)
class _Form:
    """One way in which a graph makes a call."""

    names: tuple[str, ...]
    """Of the last tensors, which are keywords."""
    fields: list[tuple[torch.Size, torch.dtype, torch.device]]
    has_rows: bool
    """Whether the result has as many rows as the inputs."""
    one_a_row: bool


class InGraphs:
    """A graph names it by its `key`, which the compiler guards, so that no other wrapper takes that graph."""

    def __init__(self, call: Callable[[Inputs], UncertaintyOutput]):
        self.key, self.call = uuid.uuid4().hex, weakref.WeakMethod(call)
        self.forms: list[_Form] = []
        _by_key[self.key] = self

    def __call__(self, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> UncertaintyOutput:
        tensors = [*args, *kwargs.values()]
        number, paths, settings = _tried(self.key, tuple(kwargs), *tensors)
        fields = dict(settings)
        for path, tensor in zip(paths, torch.ops.capsa_like.call(self.key, number, tensors), strict=True):
            fields[path[0]] = tensor if len(path) == 1 else {**fields.get(path[0], {}), path[1]: tensor}
        return UncertaintyOutput(**fields)

    def run(self, names: tuple[str, ...], tensors: list[Tensor]) -> UncertaintyOutput:
        call, first = self.call(), len(tensors) - len(names)
        assert call is not None
        return call(Inputs(tuple(tensors[:first]), dict(zip(names, tensors[first:], strict=True))))


_by_key: weakref.WeakValueDictionary[str, InGraphs] = weakref.WeakValueDictionary()


def fits_in_graph(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """The operation takes only tensors, has no gradient, and would run outside the caller's autocast."""
    values = [*args, *kwargs.values()]
    if not values or not all(isinstance(own, Tensor) and own.ndim for own in values):
        return False
    graph = torch.is_grad_enabled() and any(own.requires_grad for own in values)
    return not graph and not torch.is_autocast_enabled(values[0].device.type)


@constant_to_the_compiler
def _tried(key: str, names: tuple[str, ...], *tensors: Tensor) -> tuple[int, Any, Any]:
    """Once for each graph, on real values. Also gives where each tensor goes in the result, and its other fields."""
    owner = _by_key[key]
    leaves = list((by_path := _tensors_of(out := owner.run(names, list(tensors)))).values())
    has_rows = all(leaf.shape[:1] == tensors[0].shape[:1] for leaf in leaves)
    fields = [(leaf.shape, leaf.dtype, leaf.device) for leaf in leaves]
    owner.forms.append(_Form(names, fields, has_rows, out.total.ndim == 1))
    settings = tuple((name, value) for name, value in vars(out).items() if isinstance(value, str | int))
    return len(owner.forms) - 1, tuple(by_path), settings


def _tensors_of(out: UncertaintyOutput) -> dict[tuple[str, ...], Tensor]:
    found: dict[tuple[str, ...], Tensor] = {(name,): own for name, own in vars(out).items() if isinstance(own, Tensor)}
    groups = {name: own for name, own in vars(out).items() if isinstance(own, dict)}
    return found | {(name, key): tensor for name, own in groups.items() for key, tensor in own.items()}


def _call(key: str, number: int, tensors: list[Tensor]) -> list[Tensor]:
    form = _by_key[key].forms[number]
    leaves = list(_tensors_of(_by_key[key].run(form.names, tensors)).values())
    if [(leaf.shape[1:], leaf.dtype) for leaf in leaves] != [(shape[1:], dtype) for shape, dtype, _ in form.fields]:
        raise ModelError("The result has another form than when it was compiled. Call torch.compiler.reset().")
    return [leaf.clone(memory_format=torch.contiguous_format) for leaf in leaves]  # fields may share their memory


def _shapes(key: str, number: int, tensors: list[Tensor]) -> list[Tensor]:
    """The number of rows stays symbolic, and so does all else where each row has one prediction."""
    form = _by_key[key].forms[number]
    for tensor in () if form.one_a_row and form.has_rows else tensors:
        list(map(int, tensor.shape[form.has_rows :]))  # which guards on them
    return [
        torch.empty((tensors[0].shape[0], *shape[1:]) if form.has_rows else shape, dtype=dtype, device=device)
        for shape, dtype, device in form.fields
    ]


_library = torch.library.Library("capsa_like", "FRAGMENT")
_library.define("call(str key, int number, Tensor[] tensors) -> Tensor[]", tags=torch.Tag.cudagraph_unsafe)
_library.impl("call", _call, "CompositeExplicitAutograd")
torch.library.register_fake("capsa_like::call", _shapes, lib=_library)
