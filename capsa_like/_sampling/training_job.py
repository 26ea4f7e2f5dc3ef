"""Where a member starts, and what is kept of it once it is trained.

What is to be trained, and how.
"""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader

from .._data.data import Data
from .._errors import ModelError, warn
from .._model.functional_copy import functional_copy, named_tensors
from .._model.parameters import dormant_adapters, placement
from .._model.run import Runner
from .._model.task import Task
from .._runtime.randomness import dataset_weights, derive, generator
from .._runtime.torch_private import initialiser

TrainFn = Callable[[Any, DataLoader[Any]], Any]

EPOCHS, LR = 10, 1e-3
"""Each stands in where the user gives only the other."""
_WARM_UP = 0.05  # of the steps


class Diverged(ModelError):
    """A member's outputs or loss stopped being finite."""


@dataclass(frozen=True)
class Member:
    index: tuple[int, ...]
    """Its place on each level. Nothing about it depends on how many others there are."""
    seed: int

    def __str__(self) -> str:
        return " seed ".join(map(str, self.index))

    def order(self) -> torch.Generator:
        """The source of its epochs' orders."""
        return generator(self.seed, "order")

    def diverged(self, when: str, advice: str) -> ModelError:
        return Diverged(f"Member {self} diverged {when}. {advice}")


def grid(counts: list[int], seed: int) -> list[Member]:
    """The last level varies fastest."""
    return [Member(index, derive(seed, "member", *index)) for index in itertools.product(*map(range, counts))]


@dataclass(frozen=True)
class Job:
    model: nn.Module
    runner: Runner
    task: Task
    data: Data
    init: str
    epochs: int
    lr: float
    train_fn: TrainFn | None
    weights: str | None
    """The kind of bootstrap, whose resamplings are the first level."""
    seed: int
    loss: Any
    """The wrapper's option, for a checkpoint to name."""
    steps: int | None = None
    """In an epoch. With it the rate rises briefly and then falls along a cosine, and without it stays at `lr`."""
    decay: float = 0.0
    """Adam's weight decay."""
    held_out: Tensor | None = None
    """Which examples a trial leaves out."""

    def rates(self) -> Iterator[float]:
        """For each step."""
        if self.steps is None:
            return itertools.repeat(self.lr)
        total = self.steps * self.epochs
        done = (min((step + 0.5) / total, 1) for step in itertools.count())
        return (self.lr * min(share / _WARM_UP, 1) * (1 + math.cos(math.pi * share)) / 2 for share in done)

    @property
    def device(self) -> torch.device:
        return placement(self.model)[0]

    @cached_property
    def examples(self) -> Tensor:
        return self.data.examples(every_epoch=True)

    def stacked_weights(self, members: Sequence[Member]) -> Tensor | None:
        each = [own for member in members if (own := self.weights_of(member)) is not None]
        return torch.stack(each) if each else None

    def weights_of(self, member: Member) -> Tensor | None:
        """By index in the dataset."""
        if self.weights is None:
            return None if self.held_out is None else (~self.held_out).float()
        return dataset_weights(self.weights, self.examples, self.seed, member.index[0])


def require_trainable(model: nn.Module) -> None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ModelError("A TorchScript model cannot be retrained. Pass the model that was scripted.")
    if dormant_adapters(model):
        raise ModelError(
            "The model's adapter was loaded for inference, so members would not train it. Load it with "
            "is_trainable=True."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ModelError(
            "No parameter of the model requires a gradient, so its members would all be the same. "
            "Call requires_grad_(True) on those to train."
        )


def initial(model: nn.Module, init: str, *, for_user: bool = False) -> nn.Module:
    """A member in train mode, drawn from the global generators.

    The built-in trainer's shares the frozen weights, and is in float32 or better. The user's training function might
    write to anything, so it gets a whole copy.
    """
    fresh = _fresh(model) if init == "fresh" else {}

    def substitute(name: str, tensor: Tensor) -> Tensor:
        start = fresh.get(name, tensor).detach()
        start = start if for_user else widened(start)
        if not isinstance(tensor, nn.Parameter):
            return start.clone()
        return nn.Parameter(start.clone() if for_user or tensor.requires_grad else start, tensor.requires_grad)

    return functional_copy(model, awake=set(map(type, model.modules())), substitute=substitute, apart=for_user)


def own_tensors(member: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Those of a member's tensors that were trained or differ from the model's, in the model's types."""
    return {
        name: mine.detach().to(shared)
        for name, shared in named_tensors(functional_copy(model))
        if (mine := member.get(name)) is not None and (mine.requires_grad or not torch.equal(mine, shared.to(mine)))
    }


def widened(tensor: Tensor) -> Tensor:
    """Adam's steps vanish in half precision."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _fresh(model: nn.Module) -> dict[str, Tensor]:
    """New initial values. Trainable ones are first set to NaN, which shows up any that no module resets.

    Those are drawn from their own trained values, which keeps their scale and range but not what they learnt.
    """
    originals: dict[str, Tensor] = {}

    def blank(name: str, tensor: Tensor) -> Tensor:
        originals[name] = tensor
        if not isinstance(tensor, nn.Parameter):
            return tensor.detach().clone()
        values = torch.full_like(tensor, torch.nan) if tensor.requires_grad else tensor.detach().clone()
        return nn.Parameter(values, tensor.requires_grad)

    scratch, drawn, missed = functional_copy(model, substitute=blank), {}, []
    with torch.no_grad():
        _reset(scratch)
        for name, tensor in named_tensors(scratch):
            original = originals.get(name)
            if original is None or (isinstance(original, nn.Parameter) and not original.requires_grad):
                continue
            if (blanks := tensor.isnan()).any() and original.requires_grad:
                trained = original[blanks]
                tensor[blanks] = trained[torch.randint(len(trained), trained.shape, device=trained.device)]
                missed += [name] if (trained == trained[0]).all() else []
            drawn[name] = original if tensor.isnan().any() else tensor
    if missed:
        warn(
            f"No reset_parameters() covers {missed}, and they hold one value each, so every member starts from it. "
            "Give their modules that method."
        )
    return drawn


def _reset(module: nn.Module, enclosing: Callable[[nn.Module], None] | None = None) -> None:
    """As when the model was built: children first, each by its own rule and then by that of an enclosing model."""
    if is_frozen(module):
        return
    enclosing = _layer_initialiser(module) or enclosing
    for child in module.children():
        _reset(child, enclosing)
    plain, computed = _with_plain_weights(module)
    if reset := initialiser(plain):
        reset()
    if enclosing:
        enclosing(plain)
    if reset_adapter := getattr(plain, "reset_lora_parameters", None):  # peft's, under which an adapter adds nothing
        for adapter in getattr(plain, "r", ()):
            reset_adapter(adapter, True)
    for name, weight in computed.items():
        if not weight.isnan().any():
            _store(module, name, weight)


def _layer_initialiser(module: nn.Module) -> Callable[[nn.Module], None] | None:
    """`_init_weights(layer)`, with which Hugging Face and timm models set up their layers."""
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
