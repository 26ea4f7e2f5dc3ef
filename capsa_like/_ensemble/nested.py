"""One post-hoc method on each trained member. The fit is the members', with each method's as a part."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._data.data import Data
from .._data.first_look import Seen
from .._errors import DataError
from .._methods.fit import Fit, flattened, unflattened
from .._methods.method import Method
from .._methods.needs import Needs
from .._methods.passes import check_data, with_noise
from .._methods.predictive import Mixture
from .._model.functional_copy import standing_alone
from .._model.inputs import Inputs
from .._model.placement import placement
from .._model.task import Task
from .._noise.correction import unmemorised, with_mean_corrections
from .._runtime.seeds import derive
from .._training.job import grid
from .._training.loader import resampled
from .listed import Listed
from .trained import Trained


@dataclass(frozen=True)
class InnerFits:
    """Fits that the wrappers inside already have. They are asked at each use, and never changed."""

    members: Callable[[], Fit | None]
    """That of a wrapper which has trained these very levels."""
    parts: Callable[[], list[Fit] | None]
    """Those of a list of post-hoc wrappers."""


MakeMethod = Callable[[nn.Module, Mapping[str, Any]], Method]

_MEMORISED = "memorised"

NO_INNER_FITS = InnerFits(lambda: None, lambda: None)


class Nested(Method):
    has_members = True

    def __init__(
        self, members: Listed | Trained, makers: Sequence[MakeMethod], options: Mapping[str, Any], inner_fits: InnerFits
    ):
        """`makers` has one for all members, or one for each."""
        super().__init__(members.model, options)
        self.members, self._makers, self._inner_fits = members, makers, inner_fits
        own, self._own_trains = (first := makers[0](members.models[0], options)).needs, first.trains
        self._learns, self.needs = own.data, own | members.needs | Needs(data=False, targets=False, passes=2)
        self.levels = members.levels if isinstance(members, Trained) else {"seeds": len(members.models)}
        self.grid = grid(list(self.levels.values()), self.seed)
        self._ready: tuple[Any, Any, list[Method]] | None = None

    @property
    def models(self) -> list[nn.Module]:
        return self.members.models

    @property
    def trains(self) -> bool:
        return self._own_trains or (self.members.trains and not self._inner_fits.members())

    def trained_model(self, fit: Fit) -> nn.Module:
        return self.members.trained_model(fit)

    def infer_task(self, seen: Seen) -> Task:
        return self.members.infer_task(seen)

    def methods(self, fit: Fit) -> list[Method]:
        """Kept between calls, with what each has learnt about its inputs."""
        members, ready = self.members, self._ready
        tensors, place = (fit.tensors, placement(self.model)) if isinstance(members, Trained) else (None, None)
        if ready is None or ready[0] is not tensors or ready[1] != place:
            models = members.models
            if isinstance(members, Trained):
                models = [standing_alone(self.model, own) for own in members.committee(fit).members]
            seeds = ({"seed": derive(member.seed, "post hoc")} for member in self.grid)
            each = zip(itertools.cycle(self._makers), models, seeds)
            methods = [make(model, {**self.options, **seed}) for make, model, seed in each]
            ready = self._ready = tensors, place, methods
        return ready[2]

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        if validation is not None:
            validation.require_passes()
        inner_fits = self._inner_fits.members()
        if isinstance(self.members, Trained) and inner_fits is None:
            fit = self.members.train(task, data, validation)
        else:
            check_data(self, task, data)
            fit = Fit(task) if inner_fits is None else Fit(task, None, inner_fits.tensors, inner_fits.metadata)
        fit = self._with_parts(replace(fit, noise=self.given_noise(task)), data, validation)
        if task.likelihood.fits_noise and fit.noise is None:
            fit = with_noise(self, fit, validation or data)
            if any(part.metadata.get(_MEMORISED) for part in fit.parts):
                noises = [noise for noise in (part.noise for part in fit.parts) if noise is not None]
                return replace(fit, noise=torch.stack(noises).mean(0))
            return fit
        self.decompose(data.preview()[0].inputs, fit)  # a model that cannot be drawn from fails here, not later
        return fit

    def _with_parts(self, fit: Fit, data: Data, validation: Data | None) -> Fit:
        if not self._learns:
            return self._with_blank_parts(fit)
        methods = self.methods(fit)
        if "examples" not in fit.tensors:
            return replace(fit, parts=tuple(_fit_member(method, fit, data, validation) for method in methods))
        pairs = list(zip(methods, self._data_of_members(fit, data.whole()), strict=True))
        held_out = validation and validation.whole()
        parts = data.ranks.divided(
            "the members' fits", pairs, lambda share: [flattened(_fit_member(m, fit, d, held_out)) for m, d in share]
        )
        return replace(fit, parts=tuple(unflattened(*part, {}, self.declared) for part in parts))

    def _with_blank_parts(self, fit: Fit) -> Fit:
        return replace(fit, parts=(Fit(fit.task),) * len(self.grid))

    def _data_of_members(self, fit: Fit, data: Data) -> Iterator[Data]:
        """A resampled member's posterior is that of the data as it saw it."""
        assert isinstance(self.members, Trained)
        job = replace(self.members.job(fit.task, data), seed=fit.metadata["seed"])
        if not torch.equal(job.examples, trained_on := fit.tensors["examples"].cpu()):
            raise DataError(
                f"The bootstrap inside has weights for {int(trained_on.sum())} examples, and this data has others "
                f"({int(job.examples.sum())}). Pass the data that it was fitted on, or wrap an unfitted bootstrap."
            )
        return (resampled(data, job.weights_of(member), member.seed) for member in self.grid)

    def require_exportable(self, fit: Fit) -> None:
        for method, part in zip(self.methods(fit), fit.parts, strict=True):
            method.require_exportable(part)

    def needs_fit(self) -> bool:
        if self._learns:
            return not self._inner_fits.parts()
        return self.members.needs.data and not self._inner_fits.members()

    def without_fit(self, inputs: Inputs) -> Fit | None:
        if parts := self._inner_fits.parts():
            if len({part.task.likelihood for part in parts}) > 1:
                names = [part.task.likelihood.name for part in parts]
                raise DataError(f"The members were fitted for different tasks: {names}.")
            noises = [part.noise for part in parts if part.noise is not None]
            noise, given = torch.stack(noises).mean(0) if noises else None, self.given_noise(parts[0].task)
            return with_mean_corrections(
                Fit(parts[0].task, noise if given is None else given, parts=tuple(parts)), parts
            )
        fit = None if self._learns else self._inner_fits.members() or self.members.without_fit(inputs)
        return fit and self._with_blank_parts(replace(fit, noise=self.given_noise(fit.task)))

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[Mixture]:
        pairs = zip(self.methods(fit), fit.parts, strict=True)
        yield Mixture((method.predictive(inputs, part) for method, part in pairs), self.levels)

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        return self.stacked(fit, lambda method, part: method.sample(inputs, part))

    def stacked(self, fit: Fit, function: Callable[[Any, Fit], Tensor]) -> Tensor:
        results = list(map(function, self.methods(fit), fit.parts))
        return torch.stack(results).unflatten(0, list(self.levels.values()))


def _fit_member(method: Method, fit: Fit, data: Data, validation: Data | None) -> Fit:
    """As a wrapper around that member alone would fit it, so that both ways to write the nest agree."""
    part = method.learn(fit.task, data, validation)
    if not fit.task.likelihood.fits_noise or fit.noise is not None or validation is not None:
        return part
    corrected = unmemorised(method, part, data)
    return part if corrected is part else replace(corrected, metadata=corrected.metadata | {_MEMORISED: True})
