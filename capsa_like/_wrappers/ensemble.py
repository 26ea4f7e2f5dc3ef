import warnings
from collections.abc import Iterator, Sequence
from typing import Unpack

import torch
from torch import Tensor, nn

from .._errors import (
    CapsaWarning,
    ModelError,
    OptionError,
    WrongTypeError,
    check_choice,
    check_integer,
    check_positive,
)
from .._kernel import from_draws
from .._likelihoods import REGRESSION
from .._model.batches import Inputs
from .._model.data import Data
from .._model.first_look import Seen
from .._model.outputs import Returned
from .._model.task import Reading, Task, stack
from .._model.twin import twin
from .._resampling.trainer import Trainer, member_module
from .fit import Fit
from .options import SharedOptions
from .whole_model import WholeModelWrapper

_TRAINING = {"init": "fresh", "epochs": 10, "lr": 1e-3}


class EnsembleWrapper(WholeModelWrapper):
    """Models that differ in their training seed.

    Args:
        model: a list of trained models, which needs a `fit` only for regression noise. Or one model, whose
            architecture `fit` trains again from different seeds; the model itself is not a member.
        n_members: how many to train. `None` means 5.
        init: "fresh" draws new initial weights, and "trained" starts from the model's.
        epochs: passes over the data for each member.
        lr: Adam's learning rate.
        options: `task`, `class_dim`, `from_logits`, `noise_std`, `output_fn`, `batch_fn` and `seed`.
    """

    _source = "seeds"

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        *,
        n_members: int | None = None,
        init: str = "fresh",
        epochs: int = 10,
        lr: float = 1e-3,
        **options: Unpack[SharedOptions],
    ):
        check_choice("init", init, ["fresh", "trained"])
        training = {
            "init": init,
            "epochs": check_integer("epochs", epochs, minimum=1),
            "lr": check_positive("lr", lr),
        }
        if isinstance(model, Sequence) or type(model) is nn.ModuleList:
            model = _member_list(list(model))
            if training != _TRAINING or n_members not in (None, len(model)):
                raise OptionError(
                    "n_members, init, epochs and lr are for training members, but a list holds trained ones. "
                    "Leave them out, or pass one model."
                )
            n_members = len(model)
        count = 5 if n_members is None else check_integer("n_members", n_members, minimum=2)
        super().__init__(model, {"n_members": count, **training}, options)

    @property
    def _trains(self) -> bool:
        return type(self.model) is not nn.ModuleList

    def _models(self) -> list[nn.Module]:
        return list(self.model) if type(self.model) is nn.ModuleList else [self.model]

    def _without_fit(self, inputs: Inputs) -> Fit:
        return self._required_fit() if self._trains else super()._without_fit(inputs)

    def _infer_task(self, seen: Seen) -> Task:
        first, *others = results = [returned for returned, _ in seen[: len(self._models())]]
        _require_one_shape(results)
        if first.output.any() and any(torch.equal(first.output, other.output) for other in others):
            message = "Two members give the same outputs, so `epistemic` is too small. Do they share their weights?"
            warnings.warn(message, CapsaWarning, stacklevel=2)
        return super()._infer_task(seen)

    def _members(self, fit: Fit) -> list[nn.Module]:
        if not self._trains:
            return [twin(model) for model in self._models()]
        tensors: list[dict[str, Tensor]] = [{} for _ in range(self.n_members)]
        for key, tensor in fit.tensors.items():
            number, name = key.split("/", 1)
            tensors[int(number)][name] = tensor
        return [member_module(self.model, own) for own in tensors]

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[Reading]:
        results = self._runner.each(self._members(fit), inputs)
        _require_one_shape(results)
        yield stack([fit.task.read(result) for result in results])

    def _learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        if not self._trains:
            return super()._learn(task, data, validation)
        noise, judged = self._given_noise(task), validation or data
        for part in [data] if validation is None else [data, validation]:
            part.require_passes()
            self._check(task, part)
        trainer = Trainer(self.model, self._runner, task, self.init, self.epochs, self.lr, self.seed)
        members = [trainer.train(number, data) for number in range(self.n_members)]
        fit = Fit(task, noise, {f"{n}/{name}": t for n, own in enumerate(members) for name, t in own.items()})
        self._compare_with_model(fit, judged)
        return self._with_noise(fit, judged) if task.name == "regression" and noise is None else fit

    def _compare_with_model(self, fit: Fit, data: Data) -> None:
        """Compares squared errors (of probabilities, for labels), in units of the targets' variance."""
        task, modules = fit.task, [twin(self.model), *self._members(fit)]
        sums = torch.zeros(len(modules) + 2, task.n_outputs, dtype=torch.float64, device=self._device)
        count = 0
        for batch in data:
            readings = [task.read(self._runner(module, batch.inputs)) for module in modules]
            targets, keep = task.targets(batch, readings[0])
            noise = None if task.name not in REGRESSION else targets.new_zeros(())
            predictions = [from_draws(r.outputs[None, keep], ["one"], task.name, noise).prediction for r in readings]
            targets = targets[keep].double()
            sums += torch.stack([targets, targets.square(), *((p - targets).square() for p in predictions)]).sum(1)
            count += len(targets)
        mean, square, *errors = sums / count
        variance = (square - mean.square()).clamp(min=1e-30)
        scaled = (torch.stack(errors) / (variance if task.name in REGRESSION else variance.mean())).mean(1)
        own, members = float(scaled[0]), float(scaled[1:].mean())
        if not members - own <= (0.02 if members > 1.5 * own else 0.1):
            warnings.warn(
                f"The members are clearly worse than the model: on the {data.name} their squared error is "
                f"{members:.3g} of the targets' variance, and the model's is {own:.3g}. Raise epochs, change lr, "
                "or train the members yourself and pass them as a list.",
                CapsaWarning,
                stacklevel=4,
            )


def _require_one_shape(results: list[Returned]) -> None:
    shapes = [tuple(result.output.shape) for result in results]
    if len(set(shapes)) > 1:
        raise ModelError(f"Every member must return one shape, but they returned {shapes}.")


def _member_list(members: list[nn.Module]) -> nn.ModuleList:
    if wrong := [type(member).__name__ for member in members if not isinstance(member, nn.Module)]:
        raise WrongTypeError(f"Every member must be an nn.Module, but one is a {wrong[0]}.")
    if len(members) < 2:
        raise OptionError(
            f"An ensemble needs at least two members, but the list has {len(members)}. "
            "To train members, pass the model itself and call fit."
        )
    return nn.ModuleList(members)
