"""A nest's method with its current fit. A wrapper is the public face of one, and the library's tools work on it.

The last step of `fit`: sketch the results on the data, so that a rule can tell when it is given those rows.
"""

import functools
import json
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._core.fit import Fit
from .._core.pipeline import Pipeline, without_input_sketch
from .._core.predictive import checked_measure
from .._core.serialization import deserialize, serialize, with_id
from .._core.stage import Sets
from .._data.batches import BatchReader, CollateFn, HeadName
from .._data.data import Data, Role
from .._data.inspection import require_batch, require_built
from .._data.shards import Shard
from .._deployment.export import InGraphs, export
from .._errors import DataError, NotFittedError, OptionError
from .._kernel.decomposition import Family
from .._kernel.output import Measure, UncertaintyOutput, with_fields
from .._model import watch
from .._model.copy_cache import Twins
from .._model.fingerprint import weights_id
from .._model.functional_copy import is_sharded
from .._model.inputs import Inputs, with_mask
from .._model.run import held_back
from .._model.task import Task
from .._runtime.budgets import sized_for
from .._runtime.files import text_digest
from .._runtime.randomness import derive, seeded_globals
from .._runtime.ranks import ALONE, Ranks
from .._sampling.ensemble import NO_INNER_FITS, InnerFits, Nested
from .fitting import InnerFit, fit_pipeline, sketch_learnt_rows
from .nest import Level, Nest, options_of_fit, require_of_ranks
from .probe import (
    Probe,
    first_batches,
    outputs_digest,
    record_model,
    sampled_batches,
    saved_probe,
    watch_model,
)


class Estimator:
    def __init__(
        self, name: str, model: nn.Module, nest: Nest, level: Level, inner_fits: InnerFits, inside: list["Estimator"]
    ):
        """`name` and `model` are the wrapper's, and `inside` has the estimators of the wrappers that it holds."""
        self.name, self.nest, self.level, self.options = name, nest, level, nest.options_of(level)
        self._twins = Twins(list(nest.model.children()) if nest.listed else [nest.model])
        self.pipeline = nest.pipeline(inner_fits, self._twins)
        self.method = self.pipeline.method
        self._model, self._inside = model, inside
        self.fit: Fit | None = None
        self.head: HeadName | None = None
        """Set where it is one of a model's several heads, whose targets come together."""
        self._seconds: float | None = None
        self._watch: watch.Watch | None = None
        self._latest_id: tuple[Any, str] | None = None  # of calls without a fit, with what it was made from
        self.in_graphs = InGraphs(self.decompose)

    def learn(self, data: Any, targets: Any, validation: Any, group: Any, **reading: Any) -> None:
        method, ranks = self.method, Ranks(group, self.method.device)
        if ranks.size > 1 and any(map(is_sharded, self._model.parameters())):
            raise OptionError(
                "A sharded model needs every rank in each of its passes, and under group= their numbers differ. Leave "
                "group out, and give every rank the same data."
            )
        start = time.perf_counter()
        with self.working(), ranks.together():
            require_of_ranks(ranks, self.options_of_fit(), self.nest.model)
            sets = self._sets(data, targets, validation, ranks, reading)
            (training := sets.first).split_for(method.models[0], method.runner)
            batches = first_batches(training)
            inner = self._inner_fit()
            fit = fit_pipeline(self.pipeline, sets, inner, self.name)
            fit = replace(fit, n_items=training.reader.n_items, columns=training.reader.frames.known)
            call = functools.partial(self._result, self.pipeline, fit=fit)
            fit = replace(fit, learnt_rows=sketch_learnt_rows(self.pipeline, call, fit, sets, inner))
            fit, probe = record_model(self._model, self.pipeline, fit, batches or sampled_batches(training))
            fit = with_id(fit, self.options_of_fit() | {"head": self.head, "outputs": outputs_digest(probe)})
            if ranks.size > 1:
                fit = deserialize(*ranks.first("the result", serialize(fit)), self.nest.declared)
        self._twins.drop()
        self.adopt(fit, verified=True, probe=probe)
        self._seconds = time.perf_counter() - start

    @property
    def fit_seconds(self) -> float | None:
        """What its `fit` took, with those of the wrappers inside. `None` for a fit that was loaded or copied."""
        taken = [own._seconds for own in (self, *self._inside) if own.fit is not None]
        return None if None in taken else sum(filter(None, taken))

    def _sets(self, data: Any, targets: Any, validation: Any, ranks: Ranks, reading: dict[str, Any]) -> Sets:
        given, held_out = map(
            any, zip(*ranks.gather("the data", (data is not None, validation is not None)), strict=True)
        )
        if given:
            training = self.labelled(data, targets, **reading, ranks=ranks, like_fit=False)
            return Sets(training, training.held_out(validation))
        if targets is not None or not held_out:
            raise DataError("fit has no data. Pass the training data, or held-out rows alone as validation=(x, y).")
        only = self.labelled(validation, None, **reading, role=Role.VALIDATION_ALONE, ranks=ranks, like_fit=False)
        return Sets(None, only)

    def _inner_fit(self) -> InnerFit | None:
        """For a stage: the current fit of a wrapper inside that has the same method, and its number of stages."""
        for inner in self._inside if self.level.stage else ():
            alike = inner.nest.model is self.nest.model and inner.nest.same_method(self.nest)
            if alike and inner.fit is not None:
                with suppress(NotFittedError):  # the weights have changed, so it is all learnt again
                    return InnerFit(inner.current_fit() or inner.fit, len(inner.pipeline.stages))
        return None

    def adopt(self, fit: Fit | None, *, verified: bool = False, probe: Probe | None = None) -> None:
        """`verified`: the model is known to be that of the fit. `probe` takes the place of the fit's saved one."""
        watcher = None
        if fit is not None:
            probe = probe or self.saved_probe(fit)
            estimator = weakref.proxy(self)  # a cycle would keep the model alive
            watcher = watch_model(self._model, fit, probe, lambda: estimator.required_fit(), verified=verified)
        self.fit, self._watch, self._seconds = fit, watcher, None
        self.in_graphs = InGraphs(self.decompose)  # a compiled graph holds the fit's id, so it is traced again

    def saved_probe(self, fit: Fit) -> Probe | None:
        return saved_probe(self._model, self.pipeline, fit)

    def let_go(self) -> None:
        """Of all that is kept for calls and holds the model's tensors."""
        self._twins.drop()
        if self._watch:
            self._watch.drop()

    def options_of_fit(self) -> dict[str, Any]:
        return options_of_fit(self.name, self.level, self.nest)

    # Calls

    def decompose(self, inputs: Inputs, measure: Measure | None = None) -> UncertaintyOutput:
        with self.calling(inputs) as fit:
            own = "entropy" if measure is None else checked_measure(measure, fit.task.likelihood)
            return self._result(self.pipeline, inputs, fit, own)

    def sample(self, inputs: Inputs) -> Tensor:
        with self.calling(inputs) as fit:
            return self.pipeline.sample(inputs, fit, self.nest.n_sources)

    def _result(self, pipeline: Pipeline, inputs: Inputs, fit: Fit, measure: Measure = "entropy") -> UncertaintyOutput:
        return self._described(pipeline.decompose(inputs, fit, measure), inputs, fit)

    def decompose_with_logsumexp(self, inputs: Inputs) -> tuple[UncertaintyOutput, Tensor | None]:
        with self.calling(inputs) as fit:
            if fit.task.family is not Family.CATEGORICAL:
                return self._result(self.pipeline, inputs, fit), None
            out, logsumexp = self.pipeline.decompose_with_logsumexp(inputs, fit)
            return self._described(out, inputs, fit), logsumexp

    def _described(self, out: UncertaintyOutput, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        out = with_fields(out, method=self.nest.name, ignore_index=self.nest.declared.ignore_index)
        out = with_fields(out, fit_id=fit.id, learnt_rows=fit.learnt_rows)
        out = fit.task.likelihood.placed(out, layout := fit.task.layout(out.prediction.shape))
        padding = fit.padding_id
        if len(inputs.args) + len(inputs.kwargs) == 1 and padding is None:
            return out
        return with_mask(out, self.method.models[0], inputs, layout, padding)

    def export(self, inputs: Inputs) -> "torch.export.ExportedProgram":
        def call_of(model: nn.Module, vmap: bool) -> Callable[[Inputs], UncertaintyOutput]:
            pipeline = replace(self.nest, model=model).pipeline(NO_INNER_FITS, Twins([]), exports_vmap=vmap)
            pipeline.method.require_exportable(fit)
            return functools.partial(self._result, pipeline, fit=without_input_sketch(fit))

        with torch.inference_mode(False), self.calling(inputs) as fit:
            return export(self.nest.model, call_of, inputs)

    def for_each_member(self, fit: Fit, function: Callable[[Any, Fit], Tensor]) -> Tensor:
        """`function` of the post-hoc method and its fit, with a leading axis for each level of members."""
        method = self.method
        return method.stacked(fit, function) if isinstance(method, Nested) else function(method, fit)

    # The fit

    @contextmanager
    def calling(self, inputs: Inputs) -> Iterator[Fit]:
        """The fit that a call is to use, on the model's device."""
        fit, device = self.fit, self.method.device
        if not (fit and self.pipeline.passes_once(fit)):
            inputs.require_no_cache()
        graph = inputs.wants_gradient
        with torch.set_grad_enabled(graph), held_back(device), sized_for(device):
            if fit is None:
                require_built(self._model)
                yield replace(self._without_fit(inputs), id=self._id_without_fit())
                return
            self._require_unchanged(wait=False)
            if (moved := fit.to(device)) is not fit:
                self.fit = moved
            yield moved

    def task_for(self, inputs: Inputs) -> Task:
        return (self.fit or self._without_fit(inputs)).task

    def needs_fit(self) -> bool:
        """Whether every call would ask for one."""
        return self.method.needs_fit() or any(stage.needs.data for stage in self.pipeline.stages)

    def required_fit(self) -> Fit:
        if self.fit is None:
            raise NotFittedError(f"This {self.name} is not fitted. Call .fit(training_data) first.")
        return self.fit

    def current_fit(self) -> Fit | None:
        """For use outside a call: checked against the weights, and on the model's device."""
        if (fit := self.fit) is not None:
            self._require_unchanged(wait=True)
            fit = self.fit = fit.to(self.method.device)
        return fit

    def _without_fit(self, inputs: Inputs) -> Fit:
        learnt = any(stage.needs.data for stage in self.pipeline.stages)
        return (None if learnt else self.method.without_fit(inputs)) or self.required_fit()

    def _id_without_fit(self) -> str:
        known = weights_id(self.nest.model), [inner.fit.id for inner in self._inside if inner.fit is not None]
        latest = self._latest_id
        if latest is None or latest[0] != known:
            options = json.dumps(self.options_of_fit() | {"head": self.head}, sort_keys=True)
            latest = self._latest_id = known, known[0] and text_digest([options, known[0], *known[1]])[:16]
        return latest[1]

    def _require_unchanged(self, *, wait: bool) -> None:
        if self._watch and not self._watch.unchanged(wait=wait):
            raise NotFittedError(
                f"The model has changed since the {self.name} was fitted: it has other weights, or a change to a "
                "layer, attribute, buffer, hook or adapter makes it compute something else. Undo that, or call .fit "
                "again."
            )

    # Data

    def fenced(self) -> AbstractContextManager[None]:
        return seeded_globals(derive(self.options["seed"], "data"), self.method.device)

    @contextmanager
    def working(self) -> Iterator[None]:
        """For passes over labelled data, whatever modes the caller is in."""
        require_built(self._model)
        device = self.method.device
        with torch.inference_mode(False), torch.no_grad(), self.fenced(), held_back(device), sized_for(device):
            yield

    def labelled(
        self,
        data: Any,
        targets: Any,
        batch_size: int,
        collate_fn: CollateFn | None,
        progress: bool | None,
        name: str | None = None,
        role: Role = Role.TRAINING,
        ranks: Ranks = ALONE,
        like_fit: bool = True,
    ) -> Data:
        columns = (known.columns or []) if like_fit and (known := self._any_fit()) else None
        model, batch_fn = self.method.models[0], self.options["batch_fn"]
        head = self.head and self.head._replace(alone=like_fit)  # in `fit`, all heads get the same data
        reader = BatchReader(model, batch_fn, labelled=True, columns=columns, collate_fn=collate_fn, head=head)
        options: Any = {
            "role": role if name is None else Role.OTHER,
            "name": name,
            "batch_size": batch_size,
            "progress": progress,
        }
        if ranks.size == 1:
            return Data(data, targets, reader, **options)
        return Shard(data, targets, reader, ranks, **options)

    def unlabelled(self, data: Any, name: str, batch_size: int, collate_fn: CollateFn | None) -> Data:
        model, fit = self.method.models[0], self._any_fit()
        known: Any = {"n_items": fit.n_items, "columns": fit.columns or []} if fit else {}
        reader = BatchReader(
            model, self.options["batch_fn"], labelled=False, collate_fn=collate_fn, head=self.head, **known
        )
        batches = Data(data, None, reader, role=Role.OTHER, name=name, batch_size=batch_size, progress=False)
        batches.split_for(model, self.method.runner)
        require_batch(model, self.method.runner, batches.preview()[0])
        return batches

    def _any_fit(self) -> Fit | None:
        """The outermost in the nest, for what it says of the data's form."""
        return next(filter(None, (estimator.fit for estimator in (self, *self._inside))), None)
