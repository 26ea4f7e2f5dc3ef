"""One recorded forward pass, and the backward passes through it.

Autograd sums a parameter's gradient over the batch, but the gradient at an operation's result is still separate for
each example. So `_Recorder` notes a `Site` wherever a weight meets something that depends on the input, and a backward
pass collects the gradients there. The rules in `rules.py` turn those into per-example gradients of the weights.

A tensor is fixed if it is made from the module's own tensors and constants alone, and a fixed tensor that requires
a gradient is a weight. So a slice, a transpose or a parametrisation of a parameter is a weight too. An operation
with a rule runs on detached weights, so whatever autograd still finds between a parameter and the output is exactly
what the rules did not cover.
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
from .._model.functional_copy import named_tensors
from .._model.inputs import Inputs
from .._model.operations import (
    RNN_CELLS,
    RNN_FUNCTIONS,
    WeightTracker,
    differentiable_copy,
    gradient_probe,
    graph_leaves,
    leaf_ids,
    unfused_attention,
    unfused_multi_head_attention,
    unfused_rnn,
    unfused_rnn_cell,
)
from .._model.run import Runner, writes_in_place
from .._model.task import FlatOutputs, Task
from .._model.trials import is_worth_vmap
from .._runtime.torch_private import PACK_SEQUENCE_OP, saving_is_hooked, view_base
from .rules import ARGUMENT_NAMES, RULES, Call, Match, SplitExamples, Use, expansion

_GATES = {"relu", "relu6", "hardtanh", "threshold", "max_pool1d", "max_pool2d", "max_pool3d"}
_GATES |= {f"adaptive_{name}" for name in _GATES if "pool" in name}
_EXPANSIONS = (Tensor.expand, Tensor.expand_as, Tensor.repeat, torch.tile, Tensor.tile)
# After one of these operations, the data can decide where an example's values are in a tensor.
_REORDERING = {"sort", "argsort", "topk", "nonzero", "argwhere", "masked_select", "unique", "tolist", "numpy"}
_REORDERING.add(PACK_SEQUENCE_OP)


@dataclass(frozen=True)
class Network:
    """A model as a function of the parameters in `names`."""

    model: nn.Module
    runner: Runner
    task: Task
    names: Collection[str]
    flat: Collection[str] = ()
    """The parameters whose Jacobian the caller builds in full, which counts towards a trace's memory."""

    def differentiable(self) -> tuple[nn.Module, dict[str, Tensor]]:
        """Return a functional copy, and the contiguous autograd leaves that stand in for the parameters."""
        module, leaves = differentiable_copy(self.model, lambda name, _: name in self.names, contiguous=True)
        if missing := [name for name in self.names if name not in leaves]:
            raise ModelError(
                f"{missing[0]!r} is inside TorchScript, which hides its operations. "
                "Pass the model that was scripted, or name other layers."
            )
        return module, leaves

    def read(self, module: nn.Module, inputs: Inputs) -> FlatOutputs:
        """Run a functional copy of the model, and return its outputs as (P, C)."""
        return self.task.read(self.runner(module, inputs))


@dataclass(frozen=True)
class Site:
    """One operation between weights and something that depends on the input."""

    probe: Tensor
    """Zeros that were added to the result, so their gradient is the result's, whatever is later done in place."""
    uses: list[Use]
    axes: list[int]
    """The result's axes that may run over examples."""


@dataclass(frozen=True)
class ExampleAxis:
    """The axis along which a tensor has its examples. It may have been merged with another, such as time."""

    axis: int
    interleaved: bool
    """Whether the examples are the inner part of a merged axis."""

    def split(self, examples: int, tensor: Tensor, leading: int = 0) -> Tensor:
        """Move the examples to a separate first axis. `leading` counts extra axes in front of the usual ones."""
        axis = self.axis + leading
        if self.interleaved:
            return tensor.unflatten(axis, (-1, examples)).movedim(axis + 1, 0)
        return tensor.unflatten(axis, (examples, -1)).movedim(axis, 0)


@dataclass(frozen=True)
class ParameterSlice:
    """Where a weight that is a view of consecutive elements lies in its parameter."""

    name: str
    start: int
    transposed: bool


@dataclass(frozen=True)
class UseGradient:
    """One use of a weight, with the gradient at its operation's result: (B, K, ...)."""

    use: Use
    location: ParameterSlice | None
    """`None` if the weight is computed from parameters."""
    gradient: Tensor
    split: SplitExamples


class Trace:
    """A recorded forward pass. Until `separate` is called the batch counts as one example, which suits any model."""

    def __init__(self, network: Network, inputs: Inputs, *, keeps_graph: bool = False, gated: bool = False):
        """`keeps_graph` makes the gradients differentiable in the inputs. `gated` opens the `Gates`."""
        self._network, self._keeps_graph = network, keeps_graph
        self.gates = Gates() if gated else None
        with torch.inference_mode(False), torch.enable_grad():
            # A model that differentiates inside its forward uses each weight again where no rule sees it.
            for use_rules in (True, False):
                module, self.leaves = network.differentiable()
                with _Recorder(module, twice=keeps_graph, gates=self.gates, use_rules=use_rules) as recorder:
                    returned = network.runner(module, inputs if keeps_graph else inputs.map(Tensor.detach))
                if not recorder.saw_autograd:
                    break
            flat = network.task.read(returned)
        self._outputs = flat.outputs
        self.flat_outputs = flat if keeps_graph else detached(flat)
        self.reorders_examples = recorder.saw_reordering
        reached = leaf_ids(flat.outputs)
        self.sites = [site for site in recorder.sites if id(site.probe) in reached]
        self.uncovered = [name for name, leaf in self.leaves.items() if id(leaf) in reached]
        """The parameters with a use that no rule covers."""
        self._leaf_names = {id(leaf): name for name, leaf in self.leaves.items()}
        self.examples = 1
        self._axes: list[ExampleAxis | None] = [None] * len(self.sites)

    @functools.cached_property
    def width(self) -> int:
        """The number of values in one backward pass, counting the dense Jacobians that it gives rise to."""
        dense = sum(self.leaves[name].numel() for name in {*self.uncovered, *self._network.flat})
        return sum(site.probe.numel() for site in self.sites) + self._outputs.numel() + self.examples * dense + 1

    def reached(self) -> set[str]:
        """Return the names of the parameters that the outputs depend on."""
        covered = {name for site in self.sites for use in site.uses for name in self.sources(use.weight)}
        return covered.union(self.uncovered)

    def separate(self, axes: list[ExampleAxis]) -> None:
        """Treat each row of the batch as an example from now on, given each site's axis for them."""
        self.examples, self._axes = self.flat_outputs.layout.shape[0], list(axes)

    def backward(self, cotangents: Tensor) -> list[Tensor]:
        """Return K gradients at each site, and then in each uncovered parameter, for cotangents (K, P, C)."""
        targets = [site.probe for site in self.sites] + [self.leaves[name] for name in self.uncovered]
        if not targets:
            return []
        vjp = functools.partial(
            torch.autograd.grad, self._outputs, targets, retain_graph=True, create_graph=self._keeps_graph
        )
        if len(cotangents) == 1:
            return [gradient[None] for gradient in vjp(cotangents[0], materialize_grads=True)]
        if len(cotangents) > 1 and is_worth_vmap(sum(map(Tensor.numel, targets)) * 2, cotangents.device):
            with suppress(RuntimeError):  # an operation that cannot be batched; any other error recurs in the loop
                return list(vjp(cotangents, is_grads_batched=True))
        stacks = [_empty_stack(len(cotangents), target, self.examples) for target in targets]
        for index, cotangent in enumerate(cotangents):
            for stack, gradient in zip(stacks, vjp(cotangent, materialize_grads=True), strict=True):
                stack[index] = gradient
        return stacks

    def vjp(self, cotangents: Tensor) -> tuple[list[UseGradient], dict[str, Tensor]]:
        """Return the gradient at each use of a weight, and that of each uncovered parameter as (1, K, elements)."""
        gradients = [gradient.to(cotangents) for gradient in self.backward(cotangents)]
        at_uses = []
        for site, axis, gradient in zip(self.sites, self._axes, gradients, strict=False):
            split = _as_one_example if axis is None else functools.partial(axis.split, self.examples)
            at_uses += [UseGradient(use, self.locate(use.weight), split(gradient, 1), split) for use in site.uses]
        uncovered = zip(self.uncovered, gradients[len(self.sites) :], strict=True)
        return at_uses, {name: gradient.reshape(1, len(cotangents), -1) for name, gradient in uncovered}

    def locate(self, weight: Tensor) -> ParameterSlice | None:
        """Return where a weight lies in a parameter, or `None` if it is not a view of consecutive elements."""
        name = self._leaf_names.get(id(weight)) or self._leaf_names.get(id(view_base(weight)))
        transposed = not weight.is_contiguous()
        if name is None or (transposed and not (weight.ndim == 2 and weight.T.is_contiguous())):
            return None
        return ParameterSlice(name, int(weight.storage_offset() - self.leaves[name].storage_offset()), transposed)

    def sources(self, weight: Tensor) -> list[str]:
        """Return the names of the parameters that a weight is made from."""
        return [self._leaf_names[id(leaf)] for leaf in graph_leaves(weight) if id(leaf) in self._leaf_names]

    def chain_rule(self, weight: Tensor, gradients: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Convert gradients in a computed weight, (B, K, elements), to gradients in each parameter behind it."""
        if names := self.sources(weight):
            parts = torch.autograd.grad(
                weight,
                [self.leaves[name] for name in names],
                gradients.reshape(-1, *weight.shape).to(weight),
                retain_graph=True,
                create_graph=self._keeps_graph,
                is_grads_batched=True,
            )
            for name, part in zip(names, parts, strict=True):
                yield name, part.reshape(*gradients.shape[:2], -1).to(gradients)


class Gates:
    """Lets gradients pass through ReLUs and max pools as if they were open, until `close` is called.

    Padding cannot reach a label, and a ReLU may happen to switch a position off. Both then have no gradient, but KFAC
    must leave out only the first kind. One backward pass with the gates open tells them apart.
    """

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    def run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """Run an operation. If it is a gate, add hooks that pass the gradient at its result to all of its input."""
        if name.strip("_").removesuffix("_with_indices") not in _GATES or not (args and args[0].requires_grad):
            return func(*args, **kwargs)
        at_result: list[Tensor] = []

        def leak(gradient: Tensor) -> Tensor:
            if not at_result or at_result[0] is None:
                return gradient
            if at_result[0].shape == gradient.shape:
                return gradient + at_result[0]
            return gradient + F.interpolate(at_result[0], gradient.shape[2:])

        self._handles.append(args[0].register_hook(leak))
        result = func(*args, **kwargs)
        if node := (result if isinstance(result, Tensor) else result[0]).grad_fn:
            # A node's hook runs after its tensor's, so this one sees what the next gate has leaked.
            self._handles.append(node.register_prehook(lambda gradients: at_result.append(gradients[0])))
        return result

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()


class UnfusedOps(TorchFunctionMode):
    """Runs plain operations in place of fused ones that hide weights or lack a derivative, such as cuDNN's RNNs."""

    def __init__(self, *, twice: bool):
        """`twice` says that the backward pass is itself going to be differentiated."""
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
                return unfused_multi_head_attention(*args, **kwargs)
        if func in RNN_FUNCTIONS:
            with self:
                return unfused_rnn(RNN_FUNCTIONS[func], args)
        if func in RNN_CELLS:
            with self:
                return unfused_rnn_cell(RNN_CELLS[func], *args, **kwargs)
        if func is F.scaled_dot_product_attention and self.twice:
            return unfused_attention(F.dropout, *args, **kwargs)
        if func in (F.embedding, F.embedding_bag):
            kwargs = kwargs | {"sparse": False, "scale_grad_by_freq": False}
            if kwargs.get("max_norm") is not None:  # it rescales rows in place
                return self._run(lambda x, weight, **rest: func(x, weight.clone(), **rest), args, kwargs)
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return func(*args, **kwargs)


class _Recorder(UnfusedOps):
    """Notes a `Site` for each operation that a rule covers."""

    def __init__(self, module: nn.Module, *, twice: bool, gates: Gates | None, use_rules: bool):
        super().__init__(twice=twice)
        self.sites: list[Site] = []
        self.saw_autograd = self.saw_reordering = False
        self._gates, self._use_rules = gates, use_rules
        self._fixed = WeightTracker(named_tensors(module))
        self._embeddings: dict[int, Call] = {}  # by the id of their result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.saw_autograd |= func is torch.autograd.grad
        if not self._use_rules:
            return func(*args, **kwargs)
        if func in _EXPANSIONS and self._is_weight(args[0]) and not args[0].is_complex():
            result = func(args[0].detach(), *args[1:], **kwargs)
            if match := expansion(args[0], result):
                return self._add_site(result, match)
        operands = list(_tensors([*args, *kwargs.values()]))
        # A linear layer on constants, such as the first state of an RNN, still counts as a layer.
        is_layer = func is F.linear and bool(args) and not args[0].requires_grad
        if not is_layer and all(map(self._fixed.is_intact, operands)):
            return self._run_fixed(func, args, kwargs, operands)
        if func in RULES and torch.is_grad_enabled() and (result := self._run_rule(func, args, kwargs)) is not None:
            return result
        name = getattr(func, "__name__", "")
        self.saw_reordering |= _reorders(name, args)
        return func(*args, **kwargs) if self._gates is None else self._gates.run(func, name, args, kwargs)

    def _run_fixed(self, func: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Any:
        """Run an operation on fixed tensors, whose results are then fixed too."""
        result = func(*args, **kwargs)
        created = [tensor for tensor in _tensors([result]) if not self._fixed.is_intact(tensor)]
        self._fixed.mark(created, self._fixed.joint_origin(operands))
        for tensor in created:
            self._embeddings.pop(id(tensor), None)
        if func is F.embedding:
            self._embeddings[id(result)] = self._call(func, args, kwargs)
        return result

    def _run_rule(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
        """Run an operation on detached weights and note its site. Return `None` if its rule does not cover the call."""
        call, in_place = self._call(func, args, kwargs), writes_in_place(func.__name__)
        unknown_arguments = call.arguments.keys() - ARGUMENT_NAMES[func]
        if not call.weights or unknown_arguments or (in_place and "input" in call.weights):
            return None
        args = list(map(self._detach_weight, args))
        kwargs = {name: self._detach_weight(value) for name, value in kwargs.items()}
        result = (getattr(torch, func.__name__[:-1]) if in_place else func)(*args, **kwargs)
        if not result.numel():  # such as an expert that no row chose
            return args[0] if in_place else result
        if result.is_complex() or (match := RULES[func](call, result)) is None:
            return None
        result = self._add_site(result, match)
        return args[0].copy_(result) if in_place else result

    def _call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        arguments = dict(zip(ARGUMENT_NAMES[func], args, strict=False)) | kwargs
        weights = {name: value for name, value in arguments.items() if self._is_weight(value)}
        return Call(func, arguments, weights, self._copy, lambda tensor: self._embeddings.get(id(tensor)))

    def _add_site(self, result: Tensor, match: Match) -> Tensor:
        self.sites.append(Site(gradient_probe(result), *match))
        return result + self.sites[-1].probe

    def _is_weight(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.requires_grad and self._fixed.is_intact(value)

    def _detach_weight(self, value: Any) -> Any:
        return value.detach() if self._is_weight(value) else value

    def _copy(self, tensor: Tensor) -> Tensor:
        return (tensor if self.twice else tensor.detach()).clone()


def detached(flat: FlatOutputs) -> FlatOutputs:
    """Return the outputs and the variance without their graph."""
    variance = None if flat.variance is None else flat.variance.detach()
    return replace(flat, outputs=flat.outputs.detach(), variance=variance)


def _reorders(name: str, args: Any) -> bool:
    """Return whether an operation moves values to places that depend on the data."""
    if name in ("__getitem__", "__setitem__"):
        return any(index.dtype == torch.bool for index in _tensors(args[1:2]))
    return name in _REORDERING or (name == "where" and len(args) == 1)


def _tensors(values: Any) -> Iterator[Tensor]:
    """Yield the tensors in nested lists and tuples. This runs for every operation, where a pytree would be slow."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)


def _empty_stack(count: int, like: Tensor, examples: int) -> Tensor:
    """Allocate (count, *like.shape). In memory the examples come first if they can, as they do in a Jacobian."""
    if like.shape[:1] != (examples,):
        return like.new_empty(count, *like.shape)
    return like.new_empty(examples, count, *like.shape[1:]).transpose(0, 1)


def _as_one_example(tensor: Tensor, leading: int = 0) -> Tensor:
    return tensor[None]
