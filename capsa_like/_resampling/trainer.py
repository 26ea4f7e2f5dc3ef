"""Train one member: the model's architecture with weights of its own."""

import contextlib
import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from .._errors import CapsaWarning, ModelError
from .._likelihoods import TASKS
from .._model.data import Data, progress_bar
from .._model.outputs import Runner
from .._model.task import Task
from .._model.twin import alias, named_tensors, placement, twin
from .._seeds import derive, generator, seeded_globals
from .._torch_private import NormWithStatistics, initialiser


def member_module(model: nn.Module, own: dict[str, Tensor]) -> nn.Module:
    """The model, ready to predict, with a member's tensors in place of its own."""

    def substitute(name: str, tensor: Tensor) -> Tensor:
        if name not in own:
            return alias(name, tensor)
        mine = own[name] if own[name].dtype == tensor.dtype else own[name].to(tensor.dtype)
        return mine if type(tensor) is nn.Parameter else mine.clone()

    return twin(model, substitute=substitute)


@dataclass(frozen=True)
class Trainer:
    """Adam on the task's negative log likelihood."""

    model: nn.Module
    runner: Runner
    task: Task
    init: str
    epochs: int
    lr: float
    seed: int

    def train(self, number: int, data: Data) -> dict[str, Tensor]:
        """The member's tensors that differ from the model's. Frozen parameters are never among them."""
        seed, device = derive(self.seed, "member", number), placement(self.model)[0]
        with seeded_globals(seed, device), torch.enable_grad():
            member = self._initial()
            optimiser = torch.optim.Adam([p for p in member.parameters() if p.requires_grad], self.lr, foreach=True)
            norms = [m for m in member.modules() if isinstance(m, NormWithStatistics) and not _is_frozen(m)]
            order = generator(seed, "order")
            for epoch in progress_bar(range(self.epochs), data.progress, desc=f"member {number}", unit="epoch"):
                for batch in data.shuffled(order):
                    for norm in norms:
                        norm.training = batch.inputs.rows != 1  # one row has no batch statistics
                    reading = self.task.read(self.runner(member, batch.inputs.map(_widened)))
                    noise = reading.outputs.new_ones(()) if reading.variance is None else reading.variance
                    if not (reading.outputs.isfinite() & (noise > 0)).all():
                        raise ModelError(f"Member {number} diverged in epoch {epoch}. Pass an lr below {self.lr:g}.")
                    targets, keep = self.task.targets(batch, reading)
                    loss = TASKS[self.task.name].loss(reading.outputs, targets, noise)[0]
                    optimiser.zero_grad()
                    (loss[keep].sum() / keep.sum().clamp(min=1)).backward()
                    optimiser.step()
        shared = dict(named_tensors(twin(self.model)))
        return {
            name: tensor.detach().to(shared[name].dtype)
            for name, tensor in named_tensors(member)
            if name in shared and (tensor.requires_grad or not torch.equal(tensor, shared[name].to(tensor)))
        }

    def _initial(self) -> nn.Module:
        if any(isinstance(module, torch.jit.ScriptModule) for module in self.model.modules()):
            raise ModelError("A TorchScript model cannot be retrained. Pass the model that was scripted.")
        if not any(parameter.requires_grad for parameter in self.model.parameters()):
            raise ModelError(
                "No parameter of the model requires a gradient, so its members would all be the same. "
                "Call requires_grad_(True) on those to train."
            )
        fresh = self._fresh() if self.init == "fresh" else {}

        def substitute(name: str, tensor: Tensor) -> Tensor:
            start = _widened(fresh.get(name, tensor).detach())
            if not isinstance(tensor, nn.Parameter):
                return start.clone()
            return nn.Parameter(start.clone()) if tensor.requires_grad else start

        member = twin(self.model, awake={type(module) for module in self.model.modules()}, substitute=substitute)
        for module in member.modules():
            if isinstance(module, NormWithStatistics) and _is_frozen(module):
                module.training = False
        return member

    def _fresh(self) -> dict[str, Tensor]:
        """New initial values. Trainable ones are first set to NaN, which shows up any that no module resets."""
        originals: dict[str, Tensor] = {}

        def blank(name: str, tensor: Tensor) -> Tensor:
            originals[name] = tensor
            copy = tensor.detach().clone()
            if isinstance(tensor, nn.Parameter):
                return nn.Parameter(copy.fill_(torch.nan) if tensor.requires_grad else copy, tensor.requires_grad)
            return copy

        scratch = twin(self.model, substitute=blank)
        with torch.no_grad():
            _reset(scratch)
        drawn = {
            name: tensor
            for name, tensor in named_tensors(scratch)
            if name in originals and (originals[name].requires_grad or not isinstance(originals[name], nn.Parameter))
        }
        missed = [name for name, tensor in drawn.items() if tensor.requires_grad and tensor.isnan().any()]
        if missed:
            warnings.warn(
                f"No reset_parameters() covers {missed}, so every member starts from their trained values. "
                "Give their modules that method.",
                CapsaWarning,
                stacklevel=2,
            )
        return {name: tensor for name, tensor in drawn.items() if not tensor.isnan().any()}


def _reset(module: nn.Module, fallback: Callable[[nn.Module], None] | None = None) -> None:
    """Children first, as when the model was built. `fallback` is an enclosing model's rule for its layers."""
    fallback = _layer_initialiser(module) or fallback
    for child in module.children():
        _reset(child, fallback)
    if _is_frozen(module):
        return
    plain, computed = _with_plain_weights(module)
    if reset := initialiser(plain):
        reset()
    if fallback and any(t.isnan().any() for t in (*module.parameters(recurse=False), *computed.values())):
        fallback(plain)
    for name, weight in computed.items():
        if not weight.isnan().any():
            _store(module, name, weight)


def _layer_initialiser(module: nn.Module) -> Callable[[nn.Module], None] | None:
    """`_init_weights(layer)`, with which Hugging Face and timm models set up layers that do not do so themselves."""
    method = getattr(module, "_init_weights", None)
    return method if callable(method) and len(inspect.signature(method).parameters) == 1 else None


def _with_plain_weights(module: nn.Module) -> tuple[nn.Module, dict[str, Tensor]]:
    """A stand-in with the module's own parameters, and blank tensors for the weights that it computes from them.

    Its other tensor attributes are copies, since they still belong to the user's model.
    """
    held = {name: value.detach().clone() for name, value in vars(module).items() if isinstance(value, Tensor)}
    own = dict(module.named_parameters(recurse=False))
    names = [name for name in held if f"{name}_orig" in own or {f"{name}_g", f"{name}_v"} <= own.keys()]
    if parametrize.is_parametrized(module):
        names += list(_parametrizations(module))
    computed = {name: torch.full_like(getattr(module, name), torch.nan) for name in names}
    if not held and not computed:
        return module, {}
    plain: nn.Module = object.__new__(parametrize.type_before_parametrizations(module))
    vars(plain).update(vars(module) | held | computed)
    return plain, computed


def _store(module: nn.Module, name: str, weight: Tensor) -> None:
    """Sets the parameters behind a computed weight, as torch does when it wraps a new layer."""
    own = dict(module.named_parameters(recurse=False))
    if parametrize.is_parametrized(module, name):
        steps, value = _parametrizations(module)[name], weight
        for step in reversed(steps):
            with contextlib.suppress(NotImplementedError):
                value = step.right_inverse(value) if hasattr(step, "right_inverse") else value
        parts = [value] if isinstance(value, Tensor) else value
        for original, part in zip(steps.parameters(recurse=False), parts, strict=False):
            original.copy_(part)
    elif f"{name}_orig" in own:  # the hook forms of spectral_norm and pruning
        own[f"{name}_orig"].copy_(weight)
    else:  # the hook form of weight_norm
        own[f"{name}_v"].copy_(weight)
        own[f"{name}_g"].copy_(weight.square().sum_to_size(own[f"{name}_g"].shape).sqrt())


def _parametrizations(module: nn.Module) -> Any:
    return module.parametrizations


def _is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _widened(tensor: Tensor) -> Tensor:
    """Members train in float32 or better, since Adam's steps vanish in half precision."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor
