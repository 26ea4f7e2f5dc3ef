"""What to train and how (`Job`), which members to train (`Member`), and the weights that each starts from.

A member's initial weights, order of batches and bootstrap weights depend only on the seed and on its index in the grid.
So members can be trained in any order, alone or together, and more can be added later.
"""

import contextlib
import inspect
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize
from torch.utils.data import DataLoader

from .._data.data import Data
from .._errors import ModelError, warn
from .._model.functional_copy import functional_copy, named_tensors
from .._model.parameters import frozen_adapter_parameters, placement
from .._model.run import Runner
from .._model.task import Task
from .._runtime.randomness import dataset_weights, derive_seed
from .._runtime.torch_private import initialiser

TrainFn = Callable[[Any, DataLoader[Any]], Any]

MemberState = dict[str, Tensor]
"""A trained member, as its tensors that differ from the model's. Frozen parameters are not among them."""

DEFAULT_EPOCHS, DEFAULT_LR = 10, 1e-3
"""Each applies where the user gives only the other."""
_WARM_UP_SHARE = 0.05  # the rate rises over this share of the steps


class Diverged(ModelError):
    """A member's outputs or loss stopped being finite."""


@dataclass(frozen=True)
class Member:
    """One member of a grid of bootstrap resamplings and seeds."""

    index: tuple[int, ...]
    """Its position on each level of the grid."""
    seed: int

    def __str__(self) -> str:
        return " seed ".join(map(str, self.index))


def member_grid(counts: list[int], seed: int) -> list[Member]:
    """List the members of a grid with so many on each level. The last level varies fastest."""
    return [Member(index, derive_seed(seed, "member", *index)) for index in itertools.product(*map(range, counts))]


@dataclass(frozen=True)
class Job:
    """Everything that the members of one fit share: the model, the data and the training recipe."""

    model: nn.Module
    runner: Runner
    task: Task
    data: Data
    init: str
    epochs: int
    lr: float
    train_fn: TrainFn | None
    weights: str | None
    """The kind of bootstrap, whose resamplings are the grid's first level. `None` in an ensemble."""
    seed: int
    loss: Any
    """The wrapper's `loss` option, which checkpoints record."""
    checkpoint_dir: str | None
    is_automatic: bool
    """Whether the epochs and the learning rate are left for `fit` to choose."""
    steps: int | None = None
    """The steps in an epoch, for a tuned recipe's schedule. It is `None` if the rate stays at `lr`."""
    decay: float = 0.0
    """Adam's weight decay."""
    held_out: Tensor | None = None
    """A mask of the examples that the tuner's trial members do not train on."""

    def learning_rates(self) -> Iterator[float]:
        """Yield each step's rate. The schedule is a linear warm-up times a cosine decay."""
        if self.steps is None:
            return itertools.repeat(self.lr)
        total = self.steps * self.epochs
        progress = (min((step + 0.5) / total, 1) for step in itertools.count())
        return (self.lr * min(t / _WARM_UP_SHARE, 1) * (1 + math.cos(math.pi * t)) / 2 for t in progress)

    @property
    def device(self) -> torch.device:
        return placement(self.model)[0]

    @cached_property
    def examples(self) -> Tensor:
        """A mask of the dataset's indices that the data covers."""
        return self.data.example_mask(every_epoch=True)

    def weights_of(self, member: Member) -> Tensor | None:
        """Return a member's weight for each index of the dataset, or `None` if all are 1."""
        if self.weights is None:
            return None if self.held_out is None else (~self.held_out).float()
        return dataset_weights(self.weights, self.examples, self.seed, member.index[0])

    def stacked_weights(self, members: Sequence[Member]) -> Tensor | None:
        """Return `weights_of` for several members, (members, examples)."""
        rows = [weights for member in members if (weights := self.weights_of(member)) is not None]
        return torch.stack(rows) if rows else None


def require_trainable(model: nn.Module) -> None:
    if any(isinstance(module, torch.jit.ScriptModule) for module in model.modules()):
        raise ModelError("A TorchScript model cannot be retrained. Pass the model that was scripted.")
    if frozen_adapter_parameters(model):
        raise ModelError(
            "The model's adapter was loaded for inference, so members would not train it. Load it with "
            "is_trainable=True."
        )
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise ModelError(
            "No parameter of the model requires a gradient, so its members would all be the same. "
            "Call requires_grad_(True) on those to train."
        )


def initial_module(model: nn.Module, init: str, *, for_user: bool = False) -> nn.Module:
    """Return an untrained member in train mode. With init="fresh" its weights come from the global generators.

    For the built-in trainer it shares the model's frozen weights, and is in float32 or better. The user's training
    function might write to anything, so that gets a whole copy.
    """
    fresh = _fresh_tensors(model) if init == "fresh" else {}

    def substitute(name: str, tensor: Tensor) -> Tensor:
        start = fresh.get(name, tensor).detach()
        start = start if for_user else at_least_float32(start)
        if not isinstance(tensor, nn.Parameter):
            return start.clone()
        return nn.Parameter(start.clone() if for_user or tensor.requires_grad else start, tensor.requires_grad)

    return functional_copy(model, train_mode=set(map(type, model.modules())), substitute=substitute, isolated=for_user)


def trained_state(tensors: dict[str, Tensor], model: nn.Module) -> MemberState:
    """Pick those of a member's tensors that were trained or differ from the model's, in the model's dtypes."""
    state = {}
    for name, original in named_tensors(functional_copy(model)):
        tensor = tensors.get(name)
        if tensor is not None and (tensor.requires_grad or not torch.equal(tensor, original.to(tensor))):
            state[name] = tensor.detach().to(original)
    return state


def at_least_float32(tensor: Tensor) -> Tensor:
    """Upcast half precision, in which Adam's steps would vanish."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def is_frozen(module: nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _fresh_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Draw new initial values for the model's trainable parameters and its buffers.

    Trainable parameters are first set to NaN, which reveals any that no module resets. Those are resampled from their
    trained values, which keeps their scale and range but not their arrangement.
    """
    originals: dict[str, Tensor] = {}

    def blank(name: str, tensor: Tensor) -> Tensor:
        originals[name] = tensor
        if not isinstance(tensor, nn.Parameter):
            return tensor.detach().clone()
        values = torch.full_like(tensor, torch.nan) if tensor.requires_grad else tensor.detach().clone()
        return nn.Parameter(values, tensor.requires_grad)

    scratch = functional_copy(model, substitute=blank)
    drawn, constant = {}, []
    with torch.no_grad():
        _reset(scratch)
        for name, tensor in named_tensors(scratch):
            original = originals.get(name)
            if original is None or (isinstance(original, nn.Parameter) and not original.requires_grad):
                continue
            if (blanks := tensor.isnan()).any() and original.requires_grad:
                trained = original[blanks]
                tensor[blanks] = trained[torch.randint(len(trained), trained.shape, device=trained.device)]
                if (trained == trained[0]).all():
                    constant.append(name)
            drawn[name] = original if tensor.isnan().any() else tensor
    if constant:
        warn(
            f"No reset_parameters() covers {constant}, and they hold one value each, so every member starts from it. "
            "Give their modules that method."
        )
    return drawn


def _reset(module: nn.Module, init_weights: Callable[[nn.Module], None] | None = None) -> None:
    """Initialise a module as its constructor did: children first, by `reset_parameters`, then `_init_weights`."""
    if is_frozen(module):
        return
    init_weights = _layer_initialiser(module) or init_weights
    for child in module.children():
        _reset(child, init_weights)
    plain, computed = _with_plain_weights(module)
    if reset := initialiser(plain):
        reset()
    if init_weights:
        init_weights(plain)
    if reset_adapter := getattr(plain, "reset_lora_parameters", None):  # peft's, after which an adapter adds nothing
        for adapter in getattr(plain, "r", ()):
            reset_adapter(adapter, True)
    for name, weight in computed.items():
        if not weight.isnan().any():
            _set_weight(module, name, weight)


def _layer_initialiser(module: nn.Module) -> Callable[[nn.Module], None] | None:
    """Return the method `_init_weights(layer)`, with which Hugging Face and timm models set up their layers."""
    method = getattr(module, "_init_weights", None)
    return method if callable(method) and len(inspect.signature(method).parameters) == 1 else None


def _with_plain_weights(module: nn.Module) -> tuple[nn.Module, dict[str, Tensor]]:
    """Return a stand-in for the module whose reparametrised weights are plain tensors of NaN, and those tensors.

    An initialiser can fill those. The stand-in shares the module's parameters. Its other tensor attributes are copies,
    since they still belong to the user's model.
    """
    attributes = {name: value.detach().clone() for name, value in vars(module).items() if isinstance(value, Tensor)}
    parameters = dict(module.named_parameters(recurse=False))
    names = [
        name for name in attributes if f"{name}_orig" in parameters or {f"{name}_g", f"{name}_v"} <= parameters.keys()
    ]
    if parametrize.is_parametrized(module):
        names += list(cast(Any, module.parametrizations))
    computed = {name: torch.full_like(getattr(module, name), torch.nan) for name in names}
    if not attributes and not computed:
        return module, {}
    plain: nn.Module = object.__new__(parametrize.type_before_parametrizations(module))
    vars(plain).update(vars(module) | attributes | computed)
    return plain, computed


def _set_weight(module: nn.Module, name: str, weight: Tensor) -> None:
    """Set the parameters behind a reparametrised weight, as torch does when it wraps a new layer."""
    parameters = dict(module.named_parameters(recurse=False))
    if parametrize.is_parametrized(module, name):
        steps, value = cast(Any, module.parametrizations)[name], weight
        for step in reversed(steps):
            with contextlib.suppress(NotImplementedError):
                value = step.right_inverse(value) if hasattr(step, "right_inverse") else value
        parts = [value] if isinstance(value, Tensor) else value
        for original, part in zip(steps.parameters(recurse=False), parts, strict=False):
            original.copy_(part)
    elif f"{name}_orig" in parameters:  # the hook forms of spectral_norm and pruning
        parameters[f"{name}_orig"].copy_(weight)
    else:  # the hook form of weight_norm
        parameters[f"{name}_v"].copy_(weight)
        parameters[f"{name}_g"].copy_(weight.square().sum_to_size(parameters[f"{name}_g"].shape).sqrt())
