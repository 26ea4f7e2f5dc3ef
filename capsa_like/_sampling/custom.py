"""A method that the user wrote, as a generator of the model's outputs."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor, nn

from .._core.fit import Fit
from .._core.method import Needs
from .._data.batches import Batch
from .._data.data import Data
from .._data.targets import flat_targets
from .._errors import ModelError, WrongTypeError
from .._likelihoods.classification import ROWS_TO_TELL
from .._model.functional_copy import functional_copy, require_whole
from .._model.inputs import Inputs
from .._model.parameters import placement
from .._model.run import Returned, Runner
from .._model.task import FlatOutputs, Task, stack
from .._model.trials import plain_output
from .._runtime import budgets
from .._runtime.randomness import derive, generator, seeded_globals
from .members import WholeModel

STATE: ContextVar[dict[str, Tensor]] = ContextVar("state")
"""What `learn` returned for the model that is being drawn from. In a nest, each member has its own."""


class Sampler(Protocol):
    source: ClassVar[str]

    def draws(self, model: nn.Module, generator: torch.Generator, *args: Any, **kwargs: Any) -> Iterable[Any]: ...

    def learn(self, model: nn.Module, generator: torch.Generator, data: Iterable["TrainingBatch"]) -> Any: ...

    def _attribute_marks(self) -> dict[str, Any]:
        """What stands for each attribute that the user's code has set, for comparisons."""


def first_difference(first: dict[str, Any], second: dict[str, Any]) -> str | None:
    return next((name for name in first | second if first.get(name) != second.get(name)), None)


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
                optimiser, kept = torch.optim.SGD(model.parameters(), lr=0.1), []
                for batch in data:
                    optimiser.zero_grad()
                    batch.loss(model).backward()
                    optimiser.step()
                    kept.append(nn.utils.parameters_to_vector(model.parameters()).detach())
                return {"weights": torch.stack(kept)}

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
        reading = self._task.read(self._runner(model, self._batch.inputs))
        targets, keep = flat_targets(self._task, self._batch, reading)
        return self._task.loss.value(reading.outputs, targets, reading.noise)[keep].sum() / keep.sum().clamp(min=1)


class _Epochs:
    """Each iteration is one epoch, in an order of its own."""

    def __init__(self, data: Data, task: Task, runner: Runner, order: torch.Generator):
        self._data, self._task, self._runner, self._order = data, task, runner, order

    def __iter__(self) -> Iterator[TrainingBatch]:
        return (TrainingBatch(batch, self._task, self._runner) for batch in self._data.shuffled(self._order))


class _Exhausted(Exception):
    """In place of `StopIteration`, which cannot pass through a generator."""


class Sampled(WholeModel):
    n_draws = 2  # or more, which shows only as they come

    def __init__(self, sampler: Sampler, needs: Needs, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self._sampler, self._name = sampler, type(sampler).__name__
        self.needs, self.sources = needs, (sampler.source,)
        self._checked_rows = 0

    @property
    def trains(self) -> bool:
        return self.needs.data

    def require_exportable(self, fit: Fit) -> None:
        raise ModelError(f"{self._name} draws random numbers as it runs, so it cannot be exported. Use save and load.")

    def _learnt(self, fit: Fit, data: Data) -> Fit:
        if not self.needs.data:
            return fit
        epochs = _Epochs(data.whole(), fit.task, self.runner, generator(self.seed, "order"))
        with seeded_globals(derive(self.seed, "learn"), self.device), torch.enable_grad():
            module, source = self._own_copy(trainable=True), generator(self.seed, "learn", device=self.device)
            before, state = self._sampler._attribute_marks(), self._sampler.learn(module, source, epochs)
        if changed := first_difference(before, self._sampler._attribute_marks()):
            raise ModelError(
                f"{self._name}.learn set self.{changed}, which would not be saved, and which the members of a nest "
                "would share. Return it as a tensor, and read it from self.state."
            )
        if not isinstance(state, Mapping) or not all(
            type(k) is str and isinstance(v, Tensor) for k, v in state.items()
        ):
            raise WrongTypeError(f"{self._name}.learn must return a dict of tensors by name, for the fit to keep.")
        state = data.ranks.first(
            "the state", {name: t.detach().to(self.device, copy=True) for name, t in state.items()}
        )
        return replace(fit, tensors=state, metadata={"names": list(state)})  # a file would not keep their order

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[FlatOutputs]:
        held: list[FlatOutputs] = []
        count = 0
        checks = min(inputs.rows or 0, ROWS_TO_TELL) > self._checked_rows
        for returned in self._returned(inputs, fit, watch=checks):
            if checks and not count:
                self._require_like_the_models(returned, inputs, fit.task)
            reading = fit.task.read(returned)
            if held and reading.layout != held[0].layout:
                shapes = f"{held[0].layout.shape} and {reading.layout.shape}"
                raise ModelError(f"{self._name}.draws must yield outputs of one shape, but it gave {shapes}.")
            if len(held) * reading.outputs.numel() > budgets.HELD_DRAWS:
                yield replace(stack(held), partial=True)
                held = []
            held.append(stack([reading]))  # a copy, since the next draw may reuse the tensor
            count += 1
        if count < 2:
            raise ModelError(f"{self._name}.draws must yield two or more outputs of the model, but it gave {count}.")
        yield stack(held)

    def _require_like_the_models(self, returned: Returned, inputs: Inputs, task: Task) -> None:
        must = f"{self._name}.draws must yield each draw as the model returns it, for all rows"
        with torch.no_grad():
            own, shape = plain_output(self.model, self.runner, inputs).shape, returned.output.shape
        if (len(own), own[0]) != (len(shape), shape[0]):
            raise ModelError(
                f"{must}: shape {tuple(own)}. It gave {tuple(shape)}. Does it return one draw, not yield it?"
            )
        try:
            task.check_scale(returned)
        except ModelError as error:
            raise ModelError(
                f"{must}, with no softmax or sigmoid of its own. {error}".partition(" Pass ")[0]
            ) from error
        self._checked_rows = inputs.rows or 0

    def _returned(self, inputs: Inputs, fit: Fit, *, watch: bool) -> Iterator[Returned]:
        """Each draw is made inside the runner, as if it were one call of the model."""
        module, source = self._own_copy(trainable=False), generator(self.seed, "draws", device=self.device)
        dtype = placement(self.model)[1]
        draws: list[Iterator[Any]] = []
        kept = {name: fit.tensors[name] for name in fit.metadata["names"]} if self.needs.data else {}
        state = {name: t.to(dtype if t.is_floating_point() else t.dtype, copy=True) for name, t in kept.items()}

        def draw(*args: Any, **kwargs: Any) -> Any:
            token = STATE.set(state)
            # The next draw may overwrite the weights that this one's backward pass needs.
            copies = torch.autograd.graph.saved_tensors_hooks(lambda tensor: tensor.detach().clone(), lambda copy: copy)
            try:
                with copies if inputs.wants_gradient else nullcontext():
                    if not draws:
                        draws.append(iter(self._sampler.draws(module, source, *args, **kwargs)))
                    return next(draws[0])
            except StopIteration:
                raise _Exhausted from None
            finally:
                STATE.reset(token)

        with suppress(_Exhausted):
            yield from self.runner.each(itertools.repeat(draw), inputs, watch=watch)

    def _own_copy(self, *, trainable: bool) -> nn.Module:
        """The user's code may write to anything, so it shares no tensor with the model, and gets copies of inputs."""

        def copied(name: str, tensor: Tensor) -> Tensor:
            own = tensor.detach().clone()
            return nn.Parameter(own, trainable and tensor.requires_grad) if isinstance(tensor, nn.Parameter) else own

        def copy_inputs(module: nn.Module, args: Any, kwargs: Any) -> Any:
            own = Inputs(args, kwargs).map(Tensor.clone)
            return own.args, own.kwargs

        require_whole(self.model, self._name)
        if any(isinstance(part, torch.jit.ScriptModule) for part in self.model.modules()):
            raise ModelError(f"TorchScript cannot be copied for {self._name}. Pass the model that was scripted.")
        module = functional_copy(self.model, substitute=copied, apart=True)
        module.register_forward_pre_hook(copy_inputs, prepend=True, with_kwargs=True)
        return module
