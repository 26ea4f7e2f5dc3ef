"""What a wrapper asks of the method behind it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._data.data import Data
from .._data.first_look import Seen
from .._errors import OptionError
from .._kernel.output import UncertaintyOutput, concatenate
from .._likelihoods.criteria import Meaning
from .._model.infer import infer_task
from .._model.inputs import Inputs
from .._model.outputs import Runner
from .._model.placement import placement
from .._model.task import Task
from .fit import Fit
from .needs import Needs
from .predictive import Mixture, RowGroup, results


class Method:
    """A subclass supplies `learn`, `predictive` and `sample`. All that it learns is in the `Fit`."""

    needs = Needs()
    assumes_noise = False
    """Whether what `learn` finds depends on the regression noise."""
    has_members = False
    """Whether its draws are models in their own right, as against variations around the user's."""
    needs_noise = True
    """Whether a regression's `fit` has to find it."""

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        """`options` are a wrapper's own and the shared ones, checked, with what they say of the task as "declared"."""
        self.model, self.options = model, options
        self.declared: Meaning = options["declared"]
        self.runner = Runner(options["output_fn"], self.declared.from_logits, model)
        self.seed: int = options["seed"]

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        raise NotImplementedError

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup | Mixture]:
        raise NotImplementedError

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        raise NotImplementedError

    def decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        """The result without any stage."""
        return concatenate(list(results(self.predictive(inputs, fit), fit.task, fit.required_noise())))

    def is_tapped(self, fit: Fit) -> bool:
        """Whether its groups of rows come with what stages read. The fit's `metadata` are then a `LastLayer`'s."""
        return False

    def require_exportable(self, fit: Fit) -> None:
        """Raises if no trace could follow a call."""

    def passes_once(self, fit: Fit) -> bool:
        """Whether a call runs the model just once, so that an argument may keep state."""
        return False

    def needs_fit(self) -> bool:
        """Whether every call would ask for one."""
        return self.needs.data

    def without_fit(self, inputs: Inputs) -> Fit | None:
        """What to use before any `fit`, if the method can do without one."""
        return None

    def trained_model(self, fit: Fit) -> nn.Module:
        """One whose weights were trained on the data: the user's, or a member."""
        return self.models[0]

    @property
    def models(self) -> list[nn.Module]:
        """The user's models."""
        return [self.model]

    @property
    def device(self) -> torch.device:
        return placement(self.models[0])[0]

    def infer_task(self, seen: Seen) -> Task:
        task = infer_task(self.models[0], seen, self.declared, self.options["class_dim"])
        return replace(task, guessed=False) if self.refits and task.likelihood.in_target_units else task

    @property
    def refits(self) -> bool:
        """Whether its draws are fitted to the targets, so that it does not matter how well the model's outputs are."""
        return False

    @property
    def trains(self) -> bool:
        """Whether it takes the training data, so that held-out rows cannot stand in."""
        return self.refits

    def given_noise(self, task: Task) -> Tensor | None:
        """The variance of each output that `noise_std` states."""
        if self.options["noise_std"] is None:
            return None
        std = torch.tensor(self.options["noise_std"], dtype=torch.float64, device=self.device)
        if std.numel() not in (1, task.n_outputs):
            raise OptionError(
                f"noise_std has {std.numel()} values, but the model has {task.n_outputs} outputs. "
                "Pass one value, or one for each output."
            )
        return std.square().expand(task.n_outputs)
