"""Watch a forward pass, and note each place where the chosen parameters meet the input.

A tensor is fixed if it is made from the module's own tensors and constants alone, and a fixed tensor that requires
a gradient is a weight. So a slice, a transpose or a parametrisation of a parameter is a weight too. An operation
with a rule runs on detached weights, so whatever autograd still finds between a parameter and the output is exactly
what the rules did not cover.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._model import unfused
from .._model.functional_copy import named_tensors
from .._model.graph import probe
from .._model.outputs import writes_in_place
from .._model.weight_tracker import WeightTracker
from .._runtime.torch_private import PACKING, saving_is_hooked
from .gates import Gates
from .rules import RULES, Call, Found, copies
from .uses import Site

_COPYING = (Tensor.expand, Tensor.expand_as, Tensor.repeat, torch.tile, Tensor.tile)
_SHUFFLING = {  # after these, the place of an example's values can depend on the data
    *("sort", "argsort", "topk", "nonzero", "argwhere", "masked_select", "unique", "tolist", "numpy"),
    PACKING,
}


class UnfusedOps(TorchFunctionMode):
    """Writes out what hides weights or cannot be differentiated. That includes cuDNN's RNNs in eval mode."""

    def __init__(self, *, twice: bool):
        """`twice`: the backward pass is itself going to be differentiated."""
        super().__init__()
        self.twice = twice

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not saving_is_hooked():
            return self._unfuse(func, args, kwargs or {})
        # Activation checkpointing would run this operation again, outside the mode. So its tensors are kept.
        with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
            return self._unfuse(func, args, kwargs or {})

    def _unfuse(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is F.multi_head_attention_forward:
            with self:
                return unfused.multi_head_attention(*args, **kwargs)
        if func in unfused.RECURRENT:
            with self:
                return unfused.recurrent(unfused.RECURRENT[func], args)
        if func in unfused.CELLS:
            with self:
                return unfused.cell(unfused.CELLS[func], *args, **kwargs)
        if func is F.scaled_dot_product_attention and self.twice:
            return unfused.attention(F.dropout, *args, **kwargs)
        if func in (F.embedding, F.embedding_bag):
            kwargs = kwargs | {"sparse": False, "scale_grad_by_freq": False}
            if kwargs.get("max_norm") is not None:  # it rescales rows in place
                return self.run(lambda x, w, **rest: func(x, w.clone(), **rest), args, kwargs)
        return self.run(func, args, kwargs)

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class Recorder(UnfusedOps):
    def __init__(self, module: nn.Module, *, twice: bool, gates: Gates | None, by_rules: bool = True):
        super().__init__(twice=twice)
        self._by_rules = by_rules
        self.takes_gradient = False
        """The model differentiates inside its forward, which uses each weight again where no rule sees it."""
        self.sites: list[Site] = []
        self.shuffled = False
        self._gates = gates
        self._fixed = WeightTracker(named_tensors(module))
        self._lookups: dict[int, Call] = {}

    def run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.takes_gradient |= func is torch.autograd.grad
        if not self._by_rules:
            return func(*args, **kwargs)
        operands = list(_tensors([*args, *kwargs.values()]))
        if func in _COPYING and self._is_weight(args[0]) and not args[0].is_complex():
            result = func(args[0].detach(), *args[1:], **kwargs)
            if result.numel() >= args[0].numel() and (found := copies(args[0], result)):
                return self._note(result, found)
        # A linear layer on constants, such as the first state of an RNN, is a layer still.
        layer = func is F.linear and bool(args) and not args[0].requires_grad
        if not layer and all(map(self._fixed.is_intact, operands)):
            result = func(*args, **kwargs)
            new = [tensor for tensor in _tensors([result]) if not self._fixed.is_intact(tensor)]
            self._fixed.mark(new, self._fixed.joint_origin(operands))
            for tensor in new:
                self._lookups.pop(id(tensor), None)
            if func is F.embedding:
                self._lookups[id(result)] = self._call(func, args, kwargs)
            return result
        if func in RULES and torch.is_grad_enabled() and (result := self._by_rule(func, args, kwargs)) is not None:
            return result
        name = getattr(func, "__name__", "")
        masks = name in ("__getitem__", "__setitem__") and any(t.dtype == torch.bool for t in _tensors(args[1:2]))
        self.shuffled |= masks or name in _SHUFFLING or (name == "where" and len(args) == 1)
        return func(*args, **kwargs) if self._gates is None else self._gates.run(func, name, args, kwargs)

    def _by_rule(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        names, rule = RULES[func]
        call, in_place = self._call(func, args, kwargs), writes_in_place(func.__name__)
        if not call.weights or call.given.keys() - set(names) or (in_place and "input" in call.weights):
            return None
        args, kwargs = list(map(self._detached, args)), {name: self._detached(v) for name, v in kwargs.items()}
        result = (getattr(torch, func.__name__[:-1]) if in_place else func)(*args, **kwargs)
        if not result.numel():  # such as an expert that no row chose
            return args[0] if in_place else result
        if result.is_complex() or (found := rule(call, result)) is None:
            return None
        result = self._note(result, found)
        return args[0].copy_(result) if in_place else result

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        given = dict(zip(RULES[func][0], args, strict=False)) | kwargs
        weights = {name: value for name, value in given.items() if self._is_weight(value)}
        return Call(func, given, weights, self._keep, lambda tensor: self._lookups.get(id(tensor)))

    def _note(self, result: Tensor, found: Found) -> Tensor:
        assert found is not None
        self.sites.append(Site(probe(result), *found))
        return result + self.sites[-1].probe

    def _is_weight(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and self._fixed.is_intact(value)

    def _detached(self, value: Any) -> Any:
        return value.detach() if self._is_weight(value) else value

    def _keep(self, tensor: Tensor) -> Tensor:
        return (tensor if self.twice else tensor.detach()).clone()


def _tensors(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)
