"""One recorded forward pass, and the backward passes through it.

Watch a forward pass, and note each place where the chosen parameters meet the input.

A tensor is fixed if it is made from the module's own tensors and constants alone, and a fixed tensor that requires
a gradient is a weight. So a slice, a transpose or a parametrisation of a parameter is a weight too. An operation
with a rule runs on detached weights, so whatever autograd still finds between a parameter and the output is exactly
what the rules did not cover.

Tell the positions that cannot reach a label, such as padding, from those that a ReLU happens to switch off.

Both have no gradient. KFAC must leave out only the first kind, so it takes one backward pass with the gates open.
"""

import functools
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.hooks import RemovableHandle

from .._errors import ModelError
from .._model.functional_copy import alias, functional_copy, named_tensors
from .._model.inputs import Inputs
from .._model.operations import (
    CELLS,
    RECURRENT,
    WeightTracker,
    attention,
    cell,
    leaves_behind,
    multi_head_attention,
    probe,
    recurrent,
)
from .._model.run import Runner, writes_in_place
from .._model.task import FlatOutputs, Task
from .._model.trials import is_small
from .._runtime.torch_private import PACKING, saving_is_hooked, viewed
from .rules import RULES, Call, Found, Site, Split, Use, copies

_GATES = {"relu", "relu6", "hardtanh", "threshold", "max_pool1d", "max_pool2d", "max_pool3d"}
_GATES |= {f"adaptive_{name}" for name in _GATES if "pool" in name}


class Gates:
    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    def run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operation, with hooks that pass a gradient from its result to all of its input until `close`."""
        if name.strip("_").removesuffix("_with_indices") not in _GATES or not (args and args[0].requires_grad):
            return func(*args, **kwargs)
        arrived: list[Tensor] = []

        def leak(gradient: Tensor) -> Tensor:
            if not arrived or arrived[0] is None:
                return gradient
            spread = arrived[0] if arrived[0].shape == gradient.shape else F.interpolate(arrived[0], gradient.shape[2:])
            return gradient + spread

        self._handles.append(args[0].register_hook(leak))
        result = func(*args, **kwargs)
        if node := (result if isinstance(result, Tensor) else result[0]).grad_fn:
            # A node's hook runs after its tensor's, so this one sees what the next gate has leaked.
            self._handles.append(node.register_prehook(lambda gradients: arrived.append(gradients[0])))
        return result

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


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
                return multi_head_attention(*args, **kwargs)
        if func in RECURRENT:
            with self:
                return recurrent(RECURRENT[func], args)
        if func in CELLS:
            with self:
                return cell(CELLS[func], *args, **kwargs)
        if func is F.scaled_dot_product_attention and self.twice:
            return attention(F.dropout, *args, **kwargs)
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


@dataclass(frozen=True)
class Network:
    """A model as a function of some of its parameters."""

    model: nn.Module
    runner: Runner
    task: Task
    names: Collection[str]
    flat: Collection[str] = ()
    """Those whose Jacobian the caller builds in full."""

    def differentiable(self) -> tuple[nn.Module, dict[str, Tensor]]:
        """A functional copy, and its contiguous stand-ins for those parameters."""
        leaves: dict[str, Tensor] = {}

        def substitute(name: str, tensor: Tensor) -> Tensor:
            if name not in self.names:
                return alias(name, tensor)
            return leaves.setdefault(name, tensor.detach().contiguous().requires_grad_())

        module = functional_copy(self.model, substitute=substitute)
        if len(leaves) < len(self.names):
            raise ModelError(
                f"{next(name for name in self.names if name not in leaves)!r} is inside TorchScript, which hides its "
                "operations. Pass the model that was scripted, or name other layers."
            )
        return module, leaves

    def read(self, module: nn.Module, inputs: Inputs) -> FlatOutputs:
        return self.task.read(self.runner(module, inputs))


@dataclass(frozen=True)
class RowAxis:
    """Where a tensor has its examples: along `axis`, which may have been merged with another."""

    axis: int
    interleaved: bool

    def split(self, examples: int, tensor: Tensor, leading: int = 0) -> Tensor:
        axis = self.axis + leading
        parts = tensor.unflatten(axis, (-1, examples) if self.interleaved else (examples, -1))
        return parts.movedim(axis + self.interleaved, 0)


@dataclass(frozen=True)
class Place:
    """A weight that is a run of a parameter's own elements."""

    name: str
    start: int
    flipped: bool
    """The weight is the transpose of the matrix that those elements form."""


@dataclass(frozen=True)
class Pulled:
    use: Use
    place: Place | None
    """`None` if the weight is computed."""
    gradient: Tensor
    split: Split


class Trace:
    """Until `separate` is called, the whole batch counts as one example, which is right for any model."""

    def __init__(self, network: Network, inputs: Inputs, *, keeps_graph: bool = False, gated: bool = False):
        self._network = network
        self.keeps_graph, self.gates = keeps_graph, Gates() if gated else None
        with torch.inference_mode(False), torch.enable_grad():
            for by_rules in (True, False):
                module, self.leaves = network.differentiable()
                with Recorder(module, twice=keeps_graph, gates=self.gates, by_rules=by_rules) as recorder:
                    returned = network.runner(module, inputs if keeps_graph else inputs.map(Tensor.detach))
                if not recorder.takes_gradient:
                    break
            reading = network.task.read(returned)
        self._outputs, self.shuffled = reading.outputs, recorder.shuffled
        self.reading = reading if keeps_graph else detached(reading)
        reached = {id(leaf) for leaf in leaves_behind(reading.outputs)}
        self.sites = [site for site in recorder.sites if id(site.probe) in reached]
        self.unruled = [name for name, leaf in self.leaves.items() if id(leaf) in reached]
        self._names = {id(leaf): name for name, leaf in self.leaves.items()}
        self.examples = 1
        self._axes: list[RowAxis | None] = [None] * len(self.sites)

    @functools.cached_property
    def width(self) -> int:
        """The values of one backward pass, counting the dense Jacobians that it gives rise to."""
        each = sum(self.leaves[name].numel() for name in {*self.unruled, *self._network.flat})
        return sum(site.probe.numel() for site in self.sites) + self._outputs.numel() + self.examples * each + 1

    def reached(self) -> set[str]:
        """The parameters that the outputs depend on."""
        return {*self.unruled, *(name for site in self.sites for use in site.uses for name in self.sources(use.weight))}

    def separate(self, axes: list[RowAxis]) -> None:
        self.examples, self._axes = self.reading.layout.shape[0], list(axes)

    def backward(self, cotangents: Tensor) -> list[Tensor]:
        """(K, P, C) -> K gradients at each site, and then in each unruled parameter."""
        targets = [site.probe for site in self.sites] + [self.leaves[name] for name in self.unruled]
        if not targets:
            return []
        vjp = functools.partial(
            torch.autograd.grad, self._outputs, targets, retain_graph=True, create_graph=self.keeps_graph
        )
        if len(cotangents) > 1 and is_small(sum(map(Tensor.numel, targets)) * 2, cotangents.device):
            with suppress(RuntimeError):  # an operation that cannot be batched; a fault of another kind recurs
                return list(vjp(cotangents, is_grads_batched=True))
        if len(cotangents) == 1:
            return [gradient[None] for gradient in vjp(cotangents[0], materialize_grads=True)]
        stacks = [_empty_stack(len(cotangents), target, self.examples) for target in targets]
        for number, cotangent in enumerate(cotangents):
            for stack, gradient in zip(stacks, vjp(cotangent, materialize_grads=True), strict=True):
                stack[number] = gradient
        return stacks

    def vjp(self, cotangents: Tensor) -> tuple[list[Pulled], dict[str, Tensor]]:
        """Each use with its gradient, and the rest as (1, K, elements) by parameter."""
        gradients, pulled = [gradient.to(cotangents) for gradient in self.backward(cotangents)], []
        for site, axis, gradient in zip(self.sites, self._axes, gradients, strict=False):
            split = _whole if axis is None else functools.partial(axis.split, self.examples)
            pulled += [Pulled(use, self.place(use.weight), split(gradient, 1), split) for use in site.uses]
        rest = zip(self.unruled, gradients[len(self.sites) :], strict=True)
        return pulled, {name: gradient.reshape(1, len(cotangents), -1) for name, gradient in rest}

    def place(self, weight: Tensor) -> Place | None:
        name = self._names.get(id(weight)) or self._names.get(id(viewed(weight)))
        flipped = not weight.is_contiguous()
        if name is None or (flipped and not (weight.ndim == 2 and weight.T.is_contiguous())):
            return None
        return Place(name, int(weight.storage_offset() - self.leaves[name].storage_offset()), flipped)

    def sources(self, weight: Tensor) -> list[str]:
        """The parameters that a weight is made from."""
        return [self._names[id(leaf)] for leaf in leaves_behind(weight) if id(leaf) in self._names]

    def chain(self, weight: Tensor, gradients: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Gradients in a computed weight, (B, K, elements), as gradients in the parameters behind it."""
        if names := self.sources(weight):
            parts = torch.autograd.grad(
                weight,
                [self.leaves[name] for name in names],
                gradients.reshape(-1, *weight.shape).to(weight),
                retain_graph=True,
                create_graph=self.keeps_graph,
                is_grads_batched=True,
            )
            for name, part in zip(names, parts, strict=True):
                yield name, part.reshape(*gradients.shape[:2], -1).to(gradients)


def _empty_stack(count: int, like: Tensor, examples: int) -> Tensor:
    """(count, *like.shape). In memory the examples come first if they can, as they do in a Jacobian."""
    if like.shape[:1] != (examples,):
        return like.new_empty(count, *like.shape)
    return like.new_empty(examples, count, *like.shape[1:]).transpose(0, 1)


def _whole(tensor: Tensor, leading: int = 0) -> Tensor:
    return tensor[None]


def detached(reading: FlatOutputs) -> FlatOutputs:
    variance = None if reading.variance is None else reading.variance.detach()
    return replace(reading, outputs=reading.outputs.detach(), variance=variance)
