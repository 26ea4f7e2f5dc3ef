"""One post-hoc method on each trained member. The fit is the members', with each method's as a part."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._errors import DataError
from .._kernel.pooling import nest
from .._layout import Layout
from .._model.batches import Inputs
from .._model.data import Data
from .._model.first_look import Seen
from .._model.task import Task
from .._model.twin import placement, standing_alone
from .._output import UncertaintyOutput
from .._seeds import derive
from .._training.job import grid
from .._training.loader import resampled
from .drawn import Drawn
from .fit import Fit
from .listed import Listed
from .method import Method
from .trained import Trained


@dataclass(frozen=True)
class Lent:
    """Fits that the wrappers inside already have. They are asked at each use, and never changed."""

    members: Callable[[], Fit | None]
    """That of a wrapper which has trained these very levels."""
    parts: Callable[[], list[Fit] | None]
    """Those of a list of post-hoc wrappers."""


NOTHING = Lent(lambda: None, lambda: None)


class Nested(Drawn):
    def __init__(self, members: Listed | Trained, kind: type[Method], options: Mapping[str, Any], lent: Lent):
        super().__init__(members.model, options)
        self.members, self._kind, self._lent = members, kind, lent
        self.levels = members.levels if isinstance(members, Trained) else {"seeds": len(members.models)}
        self.grid = grid(list(self.levels.values()), self.seed)
        self._ready: tuple[Any, Any, list[Method]] | None = None

    @property
    def models(self) -> list[nn.Module]:
        return self.members.models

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
            methods = [self._kind(model, {**self.options, **seed}) for model, seed in zip(models, seeds, strict=True)]
            ready = self._ready = tensors, place, methods
        return ready[2]

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        for part in [data] if validation is None else [data, validation]:
            part.require_passes()
        lent = self._lent.members()
        if isinstance(self.members, Trained) and lent is None:
            fit = self.members.train(task, data, validation)
        else:
            self._check(task, data)
            fit = Fit(task) if lent is None else Fit(task, None, lent.tensors, lent.facts)
        fit = self._with_parts(replace(fit, noise=self.given_noise(task)), data, validation)
        if task.name == "regression" and fit.noise is None:
            return self._with_noise(fit, validation or data)
        self.decompose(data.preview()[0].inputs, fit)  # a model that cannot be drawn from fails here, not later
        return fit

    def _with_parts(self, fit: Fit, data: Data, validation: Data | None) -> Fit:
        if not self._kind.learns:
            return self._with_blank_parts(fit)
        methods = self.methods(fit)
        if "examples" not in fit.tensors:
            return replace(fit, parts=tuple(method.learn(fit.task, data, validation) for method in methods))
        pairs = list(zip(methods, self._data_of_members(fit, data.whole()), strict=True))
        held_out = validation and validation.whole()
        parts = data.ranks.divided(
            "the members' fits", pairs, lambda own: [m.learn(fit.task, d, held_out) for m, d in own]
        )
        return replace(fit, parts=tuple(parts))

    def _with_blank_parts(self, fit: Fit) -> Fit:
        return replace(fit, parts=(Fit(fit.task, torch.zeros((), device=self.device)),) * len(self.grid))

    def _data_of_members(self, fit: Fit, data: Data) -> Iterator[Data]:
        """A resampled member's posterior is that of the data as it saw it."""
        assert isinstance(self.members, Trained)
        job = replace(self.members.job(fit.task, data), seed=fit.facts["seed"])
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
        if self._kind.learns:
            return not self._lent.parts()
        return self.members.learns and not self._lent.members()

    def without_fit(self, inputs: Inputs) -> Fit | None:
        if parts := self._lent.parts():
            if len({part.task.name for part in parts}) > 1:
                raise DataError(f"The members were fitted for different tasks: {[part.task.name for part in parts]}.")
            noises = [part.noise for part in parts if part.noise is not None]
            noise, given = torch.stack(noises).mean(0) if noises else None, self.given_noise(parts[0].task)
            return Fit(parts[0].task, noise if given is None else given, parts=tuple(parts))
        fit = None if self._kind.learns else self._lent.members() or self.members.without_fit(inputs)
        return fit and self._with_blank_parts(replace(fit, noise=self.given_noise(fit.task)))

    def splits(self, inputs: Inputs, fit: Fit, noise: Fit) -> Iterator[tuple[Layout, UncertaintyOutput]]:
        outs = [method.decompose(inputs, part) for method, part in zip(self.methods(fit), fit.parts, strict=True)]
        layout = fit.task.layout(outs[0].logits.shape)
        flat = list(map(layout.flatten_output, outs))
        if (variance := noise.noise_for(flat[0].logits, None)) is not None:  # one for the whole, not each member's own
            flat = [replace(out, aleatoric=variance + 0 * out.logits) for out in flat]
        yield layout, nest(flat, self.levels)

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        return self.stacked(fit, lambda method, part: method.sample(inputs, part))

    def stacked(self, fit: Fit, function: Callable[[Any, Fit], Tensor]) -> Tensor:
        results = list(map(function, self.methods(fit), fit.parts))
        return torch.stack(results).unflatten(0, list(self.levels.values()))
