"""The method behind a user's `SamplingWrapper`: it runs their `learn` in `fit`, and their `draws` in a call.

The user's code may write to anything, so it only ever gets a private copy of the model, of its inputs and of its state.
A nest is this method on each member of an ensemble.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from .._core.fit import Fit
from .._core.method import Needs
from .._data.batches import Batch
from .._data.data import Data
from .._data.targets import flat_targets
from .._errors import ModelError, WrongTypeError
from .._likelihoods.classification import MIN_ROWS_TO_DETECT
from .._model.functional_copy import functional_copy, require_full_weights
from .._model.inputs import Inputs
from .._model.parameters import placement
from .._model.run import ModelOutput, Runner
from .._model.task import FlatOutputs, Task, stack_outputs
from .._model.trials import plain_output
from .._runtime import budgets
from .._runtime.randomness import derive_seed, generator, seeded_globals
from .._runtime.state import stored
from .multi_pass import MultiPassMethod

STATE: ContextVar[dict[str, Tensor]] = ContextVar("state")
"""What `SamplingWrapper.state` returns while `draws` runs. The members of a nest share one wrapper, but not this."""


class Sampler(Protocol):
    """The parts of a `SamplingWrapper` that its method uses."""

    source: ClassVar[str]

    def draws(self, model: nn.Module, generator: torch.Generator, *args: Any, **kwargs: Any) -> Iterable[Any]: ...

    def learn(self, model: nn.Module, generator: torch.Generator, data: Iterable["TrainingBatch"]) -> Any: ...

    def _attribute_digests(self) -> dict[str, Any]: ...


@stored("custom state")
@dataclass(frozen=True)
class CustomState:
    """What the user's `learn` returned, in its order."""

    tensors: dict[str, Tensor]


class CustomMethod(MultiPassMethod):
    """A method whose draws come from the user's generator function."""

    n_draws = 2  # at least; the true number is known only once they have all come

    def __init__(self, sampler: Sampler, needs: Needs, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self.needs = needs
        self.sources = (sampler.source,)
        self._sampler = sampler
        self._name = type(sampler).__name__
        self._checked_rows = 0  # the largest batch on which a draw has been compared with the model's output

    @property
    def trains(self) -> bool:
        return self.needs.data

    def require_exportable(self, fit: Fit) -> None:
        raise ModelError(f"{self._name} draws random numbers as it runs, so it cannot be exported. Use save and load.")

    def _learn_state(self, task: Task, data: Data) -> CustomState | None:
        if not self.needs.data:
            return None
        epochs = _Epochs(data.from_all_ranks(), task, self.runner, generator(self.seed, "order"))
        with seeded_globals(derive_seed(self.seed, "learn"), self.device), torch.enable_grad():
            module = self._private_copy(trainable=True)
            before = self._sampler._attribute_digests()
            state = self._sampler.learn(module, generator(self.seed, "learn", device=self.device), epochs)
        if changed := first_difference(before, self._sampler._attribute_digests()):
            raise ModelError(
                f"{self._name}.learn set self.{changed}, which would not be saved, and which the members of a nest "
                "would share. Return it as a tensor, and read it from self.state."
            )
        if not isinstance(state, Mapping) or not all(
            type(name) is str and isinstance(tensor, Tensor) for name, tensor in state.items()
        ):
            raise WrongTypeError(f"{self._name}.learn must return a dict of tensors by name, for the fit to keep.")
        tensors = {name: tensor.detach().to(self.device, copy=True) for name, tensor in state.items()}
        return CustomState(data.ranks.from_rank_zero("the state", tensors))

    def _draws(self, inputs: Inputs, fit: Fit[CustomState | None]) -> Iterator[FlatOutputs]:
        pending: list[FlatOutputs] = []
        n_draws = 0
        # The first draw is checked on each larger batch, up to the size at which its values tell probabilities from
        # logits. `watch` makes the runner look for a final softmax or sigmoid, for that check.
        checks_first = min(inputs.rows or 0, MIN_ROWS_TO_DETECT) > self._checked_rows
        for returned in self._run_sampler(inputs, fit.state, watch=checks_first):
            if checks_first and n_draws == 0:
                self._require_model_output(returned, inputs, fit.task)
            draw = fit.task.read(returned)
            if pending and draw.layout != pending[0].layout:
                shapes = f"{pending[0].layout.shape} and {draw.layout.shape}"
                raise ModelError(f"{self._name}.draws must yield outputs of one shape, but it gave {shapes}.")
            if len(pending) * draw.outputs.numel() > budgets.HELD_DRAWS:
                yield replace(stack_outputs(pending), partial=True)
                pending = []
            pending.append(stack_outputs([draw]))  # a copy, since the next draw may reuse the tensor
            n_draws += 1
        if n_draws < 2:
            raise ModelError(f"{self._name}.draws must yield two or more outputs of the model, but it gave {n_draws}.")
        yield stack_outputs(pending)

    def _require_model_output(self, returned: ModelOutput, inputs: Inputs, task: Task) -> None:
        """Raise unless a draw is like the model's output in rows, in axes, and in being logits or probabilities."""
        rule = f"{self._name}.draws must yield each draw as the model returns it, for all rows"
        with torch.no_grad():
            expected = tuple(plain_output(self.model, self.runner, inputs).shape)
        shape = tuple(returned.output.shape)
        if len(shape) != len(expected) or shape[0] != expected[0]:
            raise ModelError(f"{rule}: shape {expected}. It gave {shape}. Does it return one draw, not yield it?")
        try:
            task.check_scale(returned)
        except ModelError as error:
            finding = str(error).partition(" Pass ")[0]  # its advice is about the model, not the draws
            raise ModelError(f"{rule}, with no softmax or sigmoid of its own. {finding}") from error
        self._checked_rows = inputs.rows or 0

    def _run_sampler(self, inputs: Inputs, state: CustomState | None, *, watch: bool) -> Iterator[ModelOutput]:
        """Yield the user's draws. Each is made inside the runner, as if it were one call of the model."""
        module = self._private_copy(trainable=False)
        source = generator(self.seed, "draws", device=self.device)
        dtype = placement(self.model)[1]
        tensors = {
            name: tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
            for name, tensor in (state.tensors if state else {}).items()
        }
        draws: Iterator[Any] | None = None

        def next_draw(*args: Any, **kwargs: Any) -> Any:
            nonlocal draws
            token = STATE.set(tensors)
            # The next draw may overwrite the weights that this one's backward pass needs.
            copies = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy)
            try:
                with copies if inputs.wants_gradient else nullcontext():
                    if draws is None:
                        draws = iter(self._sampler.draws(module, source, *args, **kwargs))
                    return next(draws)
            except StopIteration:
                raise _Exhausted from None
            finally:
                STATE.reset(token)

        with suppress(_Exhausted):
            yield from self.runner.run_each(itertools.repeat(next_draw), inputs, watch=watch)

    def _private_copy(self, *, trainable: bool) -> nn.Module:
        """Return a copy of the model that shares no tensor with it, and that copies its inputs."""

        def copy_tensor(name: str, tensor: Tensor) -> Tensor:
            copy = tensor.detach().clone()
            return nn.Parameter(copy, trainable and tensor.requires_grad) if isinstance(tensor, nn.Parameter) else copy

        def copy_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
            copies = Inputs(args, kwargs).map(Tensor.clone)
            return copies.args, copies.kwargs

        require_full_weights(self.model, self._name)
        if any(isinstance(part, torch.jit.ScriptModule) for part in self.model.modules()):
            raise ModelError(f"TorchScript cannot be copied for {self._name}. Pass the model that was scripted.")
        module = functional_copy(self.model, substitute=copy_tensor, isolated=True)
        module.register_forward_pre_hook(copy_inputs, prepend=True, with_kwargs=True)
        return module


class TrainingBatch:
    """One batch of the training data, on the model's device, as a `SamplingWrapper`'s `learn` gets it.

    Attributes:
        args: the model's positional arguments.
        kwargs: its keyword arguments.
        targets: as the data holds them, or `None`.

    Example:
        ```python
        class Snapshots(capsa_like.extend.SamplingWrapper):  # the weights after each step of one more epoch
            def learn(self, model, generator, data):
                optimiser, steps = torch.optim.SGD(model.parameters(), lr=0.1), []
                for batch in data:
                    optimiser.zero_grad()
                    batch.loss(model).backward()
                    optimiser.step()
                    steps.append(nn.utils.parameters_to_vector(model.parameters()).detach())
                return {"weights": torch.stack(steps)}

            def draws(self, model, generator, x):
                for weights in self.state["weights"]:
                    nn.utils.vector_to_parameters(weights, model.parameters())
                    yield model(x)

        print(Snapshots(model).fit(x, y)(x_new[:4]).epistemic)
        ```
    """

    def __init__(self, batch: Batch, task: Task, runner: Runner):
        self.args, self.kwargs, self.targets = batch.inputs.args, batch.inputs.kwargs, batch.targets
        self._batch, self._task, self._runner = batch, task, runner

    def loss(self, model: Callable[..., Any]) -> Tensor:
        """The wrapper's loss on this batch, averaged over the positions that have a target.

        Args:
            model: the module to run, such as the copy that `learn` was given.
        """
        self._batch.required_targets()
        flat = self._task.read(self._runner(model, self._batch.inputs))
        targets, keep = flat_targets(self._task, self._batch, flat)
        return self._task.loss.value(flat.outputs, targets, flat.noise)[keep].sum() / keep.sum().clamp(min=1)


@dataclass(frozen=True)
class _Epochs:
    """The training data as `learn` gets it: each loop over it is one epoch, in a new order."""

    data: Data
    task: Task
    runner: Runner
    order: torch.Generator

    def __iter__(self) -> Iterator[TrainingBatch]:
        return (TrainingBatch(batch, self.task, self.runner) for batch in self.data.shuffled(self.order))


class _Exhausted(Exception):
    """Raised in place of `StopIteration`, which cannot pass through a generator."""


def first_difference(first: dict[str, Any], second: dict[str, Any]) -> str | None:
    """Return the first key under which two dicts differ, if any."""
    return next((name for name in first | second if first.get(name) != second.get(name)), None)
