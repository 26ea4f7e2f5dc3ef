"""What a wrapper asks of the method behind it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import OptionError
from .._likelihoods import REGRESSION
from .._model.batches import Inputs
from .._model.data import Data
from .._model.first_look import Seen
from .._model.infer import infer_task
from .._model.outputs import Runner
from .._model.task import Task
from .._model.twin import placement
from .._output import UncertaintyOutput
from .fit import Fit


class Method:
    """A subclass supplies `learn`, `decompose` and `sample`. All that it learns is in the `Fit`."""

    learns = True
    """Whether `learn` finds anything besides the task and the regression noise."""

    assumes_noise = False
    """Whether what `learn` finds depends on the regression noise."""

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        """`options` are a wrapper's own and the shared ones, checked."""
        self.model, self.options = model, options
        self.runner = Runner(options["output_fn"], options["from_logits"])
        self.seed: int = options["seed"]

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        raise NotImplementedError

    def decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        raise NotImplementedError

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        raise NotImplementedError

    def require_exportable(self, fit: Fit) -> None:
        """Raises if no trace could follow a call."""

    def passes_once(self, fit: Fit) -> bool:
        """Whether a call runs the model just once, so that an argument may keep state."""
        return False

    def needs_fit(self) -> bool:
        """Whether every call would ask for one."""
        return self.learns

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
        options = self.options
        name = options["task"] or (None if options["noise_std"] is None else "regression")
        task = infer_task(
            self.models[0], seen, name=name, class_dim=options["class_dim"], from_logits=options["from_logits"]
        )
        return replace(task, guessed=False) if self.refits and task.name in REGRESSION else task

    @property
    def refits(self) -> bool:
        """Whether its draws are fitted to the targets, so that it does not matter how well the model's outputs are."""
        return False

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
