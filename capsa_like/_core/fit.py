"""Everything that `fit` learns, as one frozen object."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from .._autodiff.last_layer import LastLayerSpec
from .._data.checks import NO_RESIDUALS, Residuals
from .._errors import NotFittedError
from .._model.early_layers import Site
from .._model.fingerprint import ModelRecord
from .._model.task import Task
from .._runtime.state import map_tensors, stored, tensors_in
from .residuals import ResidualDistribution

State = TypeVar("State", covariant=True)
StageState = TypeVar("StageState")


@stored("feature source")
@dataclass(frozen=True)
class FeatureSource:
    """Where in the model the stages read their features."""

    last_layer: LastLayerSpec | None
    """`None` if the model has no linear last layer, so that its outputs serve as features."""
    sites: list[Site] | None
    """The early layers that novelty reads, if it is among the stages."""


@stored("fit")
@dataclass(frozen=True)
class Fit(Generic[State]):
    """The state of a fitted wrapper. It is never modified, so a call in another thread sees the old fit or the new."""

    task: Task
    noise: Tensor | None = None
    """The variance of a regression's targets, (C,)."""
    state: State = None  # type: ignore[assignment]
    """What the method has learnt, such as a posterior."""
    parts: tuple["Fit", ...] = ()
    """The fits of the methods that this one is built on, such as one for each member of a nest."""
    stage_states: tuple[Any, ...] = ()
    """What the stages have learnt. Each state is looked up by its class."""
    feature_source: FeatureSource | None = None
    second_order: bool = False
    """Whether a call splits Gaussian logits by the second-order formula, in place of draws."""
    padding_id: int | None = None
    """The token that marks padding, for a model that is called without a mask."""
    n_items: int | None = None
    """How many items came before the target in a training batch, if that was a tuple."""
    columns: list[list[str]] | None = None
    """The column names of each data frame in a training batch."""
    residuals: ResidualDistribution = ResidualDistribution()
    """The distribution of a real target about its prediction, as the validation data shows it."""
    model_record: ModelRecord | None = None
    """What is needed to notice that the model has changed. Its tensors stay on the CPU."""
    id: str = ""
    """A digest of the options and of the fields above, which results carry. Fits before format 6 have none."""
    learnt_rows: str = ""
    """Sketches of the data, as `learnt_rows.py` encodes them."""

    @property
    def sites(self) -> list[Site] | None:
        return None if self.feature_source is None else self.feature_source.sites

    def stage_state(self, kind: type[StageState]) -> StageState | None:
        """Return the state of this class, if a stage has learnt one."""
        return next((state for state in self.stage_states if isinstance(state, kind)), None)

    def with_stage_state(self, state: Any) -> "Fit[State]":
        """Return the fit with a stage's state added, in place of any other of its class."""
        others = [other for other in self.stage_states if type(other) is not type(state)]
        return replace(self, stage_states=(*others, state))

    def required_noise(self) -> Tensor | None:
        """Return `noise`, and raise if the task needs one that is not known yet."""
        if self.noise is None and self.task.likelihood.fits_noise:
            raise NotFittedError("Regression needs its noise. Call .fit(data), or pass noise_std.")
        return self.noise

    def to(self, device: torch.device) -> "Fit[State]":
        """Return the fit on a device. It is the same object if it is there already."""
        if self._devices <= {device}:
            return self
        return replace(self, **map_tensors(lambda tensor: tensor.to(device), self._device_fields))

    @property
    def _device_fields(self) -> dict[str, Any]:
        """The fields that a call computes with, which must be on the model's device."""
        return {name: getattr(self, name) for name in ("noise", "state", "parts", "stage_states")}

    @cached_property
    def _devices(self) -> set[torch.device]:
        return {tensor.device for tensor in tensors_in(self._device_fields)}


@dataclass(frozen=True)
class FitResult(Generic[State]):
    """A method's fit, with the residuals of its last pass over each data set, from which the noise is corrected."""

    fit: Fit[State]
    training: Residuals = NO_RESIDUALS
    validation: Residuals = NO_RESIDUALS
