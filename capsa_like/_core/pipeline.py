"""A method with its stages: their `fit`, and a call."""

import functools
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._data.checks import NAME, extras_of, row_ids
from .._data.inspection import with_task
from .._errors import DataError
from .._kernel.layout import gathered
from .._kernel.output import Measure, UncertaintyOutput, with_fields
from .._model.inputs import Inputs
from .._model.shared_pass import Tapped
from .._model.task import Task
from .._runtime.torch_private import has_values
from .fit import Fit
from .method import NOTHING_NEEDED, Method
from .predictive import Chunk, Draws, Mixture, RowGroup, results
from .stage import PlainPass, Readings, Sets, Stage, joined, survey


@dataclass(frozen=True)
class Pipeline:
    method: Method
    stages: tuple[Stage, ...] = ()
    """From the inside out."""

    def learn(self, who: str, sets: Sets, inner: tuple[Fit, int] | None) -> Fit:
        """`inner` is a fit of the method and of so many stages, which is kept."""
        method, new = self.method, self.stages[inner[1] if inner else 0 :]
        needs = functools.reduce(
            operator.or_, (stage.needs for stage in new), NOTHING_NEEDED if inner else method.needs
        )
        if sets.training is None and method.trains and not inner:
            raise DataError(f"{who} trains on its data, so held-out rows cannot stand in. Pass the training data too.")
        needs.require(who, sets.first, sets.held_out)
        if sets.training and sets.held_out and not any(stage.needs.data for stage in new):  # or it would go unused
            sets.held_out.preview()[0].required_targets()
        for data in filter(None, (sets.training, sets.held_out)):
            data.labels_itself = not data.has_targets
        if inner:
            return self._with_stages(inner[0], sets, inner[1])
        telling = sets.first if sets.first.has_targets else sets.labelled_held_out or sets.first
        learn = functools.partial(self._learnt, sets)
        return with_task(method.models, method.runner, telling, method.infer_task, learn)

    def _learnt(self, sets: Sets, task: Task) -> Fit:
        method, data, validation = self.method, sets.first, sets.training and sets.labelled_held_out
        lacks_noise = task.likelihood.fits_noise and method.options["noise_std"] is None
        if lacks_noise and method.needs_noise and not (validation or data).has_targets:
            raise DataError(
                f"There are no targets in the {data.name}, and a regression's noise needs some. Pass fit(x, y), "
                "validation=(x, y) or noise_std. For novelty alone, use NoveltyWrapper(model, task='regression')."
            )
        validation = None if any(stage.reserves_held_out(task) for stage in self.stages) else validation
        fit = method.learn(task, data, validation)
        for stage in self.stages:
            fit = stage.after_method(method, fit, data, validation)
        return self._with_stages(fit, sets, 0)

    def _with_stages(self, fit: Fit, sets: Sets, known: int) -> Fit:
        each = (
            stage.learner(self.method, self.stages[:at], fit, sets) for at, stage in [*enumerate(self.stages)][known:]
        )
        learners = list(filter(None, each))
        return survey(learners, self.method, fit, sets) if learners else fit

    def optimism(self, fit: Fit, sets: Sets, kept_stages: int) -> float:
        """The largest `Stage.optimism` of the stages that have just learnt from these sets."""
        return max((stage.optimism(fit, sets) for stage in self.stages[kept_stages:]), default=1.0)

    def passes_once(self, fit: Fit) -> bool:
        return self.method.passes_once(fit) and (self.method.is_tapped(fit) or not self._readers(fit))

    def decompose(self, inputs: Inputs, fit: Fit, measure: Measure = "entropy") -> UncertaintyOutput:
        noise, groups, parts = fit.required_noise(), self.method.predictive(inputs, fit), list[Readings]()

        def split(some: Iterable[RowGroup | Mixture], readings: Readings) -> Iterator[UncertaintyOutput]:
            return results(some, fit.task, noise, functools.partial(self._transform, readings, fit), measure=measure)

        def in_its_pass() -> Iterator[UncertaintyOutput]:
            for group in groups:
                assert isinstance(group, RowGroup) and group.tapped is not None
                parts.append(self._read(group.tapped, fit))
                yield from split([group], parts[-1])

        if self._readers(fit) and self.method.is_tapped(fit):
            out, readings = gathered(in_its_pass()), joined(parts)
        else:
            readings = self._in_a_pass_of_their_own(inputs, fit)
            out = gathered(split(groups, readings))
        out = functools.reduce(lambda own, stage: stage.finish(own, readings, fit), self.stages, out)
        return self._with_reuse(out, inputs, fit) if NAME in fit.stage_metadata else out

    def by_position(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        """Without the stages that judge whole rows, for a call on some of a row's tokens."""
        stages = tuple(stage for stage in self.stages if not stage.reads(fit))
        kept = {name: own for name, own in fit.stage_metadata.items() if name not in ("sites", NAME)}
        return Pipeline(self.method, stages).decompose(inputs, replace(fit, stage_metadata=kept))

    def _with_reuse(self, out: UncertaintyOutput, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        """Only a rule's `fit` reads these extras, so a traced call leaves them out."""
        if not has_values(out.total) or out.total.shape[:1] != (inputs.rows,):
            return out
        table = fit.of_stage(NAME, out.total)["table"]
        ids = row_ids(self.method.models[0], inputs, table.device) if len(out) else table.new_zeros(0, dtype=torch.long)
        extras, nan = extras_of(ids, table, **fit.stage_metadata[NAME]), out.logits.isnan()
        nan = nan.flatten(1).any(1) if nan.ndim > 1 else nan
        return with_fields(out, extras=out.extras | {k: own.masked_fill(nan, torch.nan) for k, own in extras.items()})

    def sample(self, inputs: Inputs, fit: Fit, levels: int) -> Tensor:
        """The method's draws have so many leading axes."""
        draws = self.method.sample(inputs, fit)
        if not fit.stages:
            return draws
        layout = fit.task.layout(torch.Size(draws.shape[levels:]))
        chunk = self._transform(self._in_a_pass_of_their_own(inputs, fit), fit, Draws(layout.flatten(draws), []), 0)
        return layout.restore(chunk.outputs)

    def _readers(self, fit: Fit) -> list[Stage]:
        return [stage for stage in self.stages if stage.reads(fit)]

    def _read(self, tapped: Tapped, fit: Fit) -> Readings:
        return {name: own for stage in self._readers(fit) for name, own in stage.read(tapped, fit).items()}

    def _in_a_pass_of_their_own(self, inputs: Inputs, fit: Fit) -> Readings:
        if not self._readers(fit):
            return {}
        return joined(self._read(tapped, fit) for tapped in PlainPass.of(self.method, fit)(inputs))

    def _transform(self, readings: Readings, fit: Fit, chunk: Chunk, start: int) -> Chunk:
        return functools.reduce(lambda own, stage: stage.transform(own, start, readings, fit), self.stages, chunk)
