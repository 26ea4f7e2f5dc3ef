"""One recorded forward pass, and the backward passes through it."""

import functools
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from .._errors import ModelError
from .._model.functional_copy import alias, functional_copy
from .._model.graph import leaves_behind
from .._model.inputs import Inputs
from .._model.outputs import Runner
from .._model.stacking import is_small
from .._model.task import FlatOutputs, Task
from .._runtime.torch_private import viewed
from .gates import Gates
from .recorder import Recorder
from .uses import Split, Use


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
