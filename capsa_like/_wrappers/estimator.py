"""The state behind a wrapper: its pipeline and its current fit.

`Wrapper` is the public face of an `Estimator`, and has only documented names. The library's tools work on the
estimator.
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
from .._data.batches import Batch, BatchReader, CollateFn, HeadName
from .._data.data import Data, Role
from .._data.inspection import require_batch, require_built
from .._data.shards import Shard
from .._deployment.export import CompiledCall, export
from .._errors import DataError, NotFittedError, OptionError
from .._kernel.decomposition import Family
from .._kernel.output import Measure, UncertaintyOutput, with_fields
from .._model.fingerprint import ModelRecord, weights_id
from .._model.functional_copy import CopyCache, is_sharded
from .._model.inputs import Inputs, with_padding_mask
from .._model.run import suspend_autocast
from .._model.task import Task
from .._model.watch import Watch
from .._runtime.budgets import require_draws
from .._runtime.files import digest, text_digest
from .._runtime.randomness import derive_seed, generator, seeded_globals
from .._runtime.ranks import Ranks
from .._sampling.ensemble import NO_INNER_FITS, InnerFits, Nested
from .fitting import InnerFit, fit_pipeline, fit_residuals, sketch_learnt_rows
from .nest import Level, Nest, require_same_on_ranks
from .probe import Probe, first_batches, record_model, sampled_batches, saved_probe


class Estimator:
    """The pipeline that a wrapper stands for, with its current fit and the caches that its calls share."""

    def __init__(
        self, name: str, model: nn.Module, nest: Nest, level: Level, inner_fits: InnerFits, inner: list["Estimator"]
    ):
        """`name` and `model` are the wrapper's, and `inner` has the estimators of the wrappers that it holds."""
        self.name, self.nest, self.level = name, nest, level
        self.options = nest.options_of(level)
        self._model, self._inner = model, inner
        self._copies = CopyCache(list(nest.model.children()) if nest.is_list else [nest.model])
        self.pipeline = nest.pipeline(inner_fits, self._copies)
        self.method = self.pipeline.method
        self.fit: Fit | None = None
        self.head: HeadName | None = None
        """Which head this is, if the model has several. Their targets then come together."""
        self.compiled_call = CompiledCall(self.decompose)
        self._seconds: float | None = None
        self._watch: Watch | None = None
        self._probe: Probe | None = None
        self._cached_id: tuple[Any, str] | None = None  # `_implicit_id`'s last parts, and its result

    # Fitting

    def fit_to(self, data: Any, targets: Any, validation: Any, group: Any, **batching: Any) -> None:
        """Run `Wrapper.fit`: read the data, fit the pipeline, record the rows and the model, and adopt the result."""
        start = time.perf_counter()
        ranks = Ranks(group, self.method.device)
        if ranks.size > 1 and any(map(is_sharded, self._model.parameters())):
            raise OptionError(
                "A sharded model needs every rank in each of its passes, and under group= their numbers differ. Leave "
                "group out, and give every rank the same data."
            )
        with self.pass_context(), ranks.sharing_errors():
            require_same_on_ranks(ranks, self.options_of_fit(), self.nest.model)
            sets = self._read_sets(data, targets, validation, ranks, batching)
            sets.first.split_for(self.method.models[0], self.method.runner)
            probe_batches = first_batches(sets.first)

            inner = self._reusable_inner_fit()
            fit = fit_pipeline(self.pipeline, sets, inner, self.name)
            fit = replace(fit, n_items=sets.first.reader.n_items, columns=sets.first.reader.frames.training_columns)

            call = functools.partial(self._call, self.pipeline, fit)
            fit = replace(fit, residuals=fit_residuals(self.pipeline, call, fit, sets, inner))
            fit = replace(fit, learnt_rows=sketch_learnt_rows(self.pipeline, call, fit, sets, inner))
            fit, probe = record_model(self._model, self.pipeline, fit, probe_batches or sampled_batches(sets.first))
            outputs = None if probe is None else digest(probe.record.outputs)
            fit = with_id(fit, self.options_of_fit() | {"head": self.head, "outputs": outputs})
            if ranks.size > 1:
                fit = deserialize(*ranks.from_rank_zero("the result", serialize(fit)), self.nest.loss_spec)
        self._copies.clear()
        self.adopt(fit, verified=True, probe=probe)
        self._seconds = time.perf_counter() - start

    def _read_sets(self, data: Any, targets: Any, validation: Any, ranks: Ranks, batching: dict[str, Any]) -> Sets:
        """Return the training and the held-out data. A set is present if any rank has it."""
        present = ranks.gather("the data", (data is not None, validation is not None))
        has_training, has_validation = map(any, zip(*present, strict=True))
        if has_training:
            training = self._data_for_fit(data, targets, Role.TRAINING, ranks, **batching)
            return Sets(training, training.held_out(validation))
        if targets is not None or not has_validation:
            raise DataError("fit has no data. Pass the training data, or held-out rows alone as validation=(x, y).")
        return Sets(None, self._data_for_fit(validation, None, Role.VALIDATION_ALONE, ranks, **batching))

    def _data_for_fit(
        self, data: Any, targets: Any, role: Role, ranks: Ranks, collate_fn: CollateFn | None, **options: Any
    ) -> Data:
        reader = self._reader(labelled=True, collate_fn=collate_fn, head=self.head)
        if ranks.size == 1:
            return Data(data, targets, reader, role=role, **options)
        return Shard(data, targets, reader, ranks, role=role, **options)

    def _reusable_inner_fit(self) -> InnerFit | None:
        """Return the current fit of an inner wrapper with the same method, if this wrapper only adds a stage."""
        if self.level.stage is None:
            return None
        for inner in self._inner:
            if inner.fit is not None and inner.nest.model is self.nest.model and inner.nest.same_method(self.nest):
                with suppress(NotFittedError):  # the model has changed, so everything is fitted again
                    return InnerFit(inner.current_fit() or inner.fit, len(inner.pipeline.stages))
        return None

    def adopt(self, fit: Fit | None, *, verified: bool = False, probe: Probe | None = None) -> None:
        """Make a fit the current one, and start watching the model for changes.

        With `verified`, the model is known to be the fit's. `probe` takes the place of the fit's saved one.
        """
        watcher = None
        if fit is not None:
            estimator = weakref.proxy(self)  # a cycle would keep the model alive
            probe = probe or self.saved_probe(fit)
            probe = probe and replace(probe, current_fit=lambda: estimator.required_fit())
            watcher = Watch(self._model, fit.model_record or ModelRecord(), probe, verified=verified)
        self.fit, self._watch, self._probe, self._seconds = fit, watcher, probe, None
        self.compiled_call = CompiledCall(self.decompose)  # a compiled graph holds the fit's id, so it is traced again

    def adopt_from(self, other: "Estimator", fit: Fit) -> None:
        """Adopt a fit that was derived from the current one of an estimator with the same model and options."""
        self.head = other.head
        self.adopt(fit, verified=True, probe=other._probe and replace(other._probe, pipeline=self.pipeline))

    def saved_probe(self, fit: Fit) -> Probe | None:
        return saved_probe(self._model, self.pipeline, fit)

    def options_of_fit(self) -> dict[str, Any]:
        """Return the options that a fit depends on, as they are saved with it."""
        return self.nest.options_of_fit(self.name, self.level)

    @property
    def fit_seconds(self) -> float | None:
        """The time that `fit` took here and in the inner wrappers, or `None` for a fit that was loaded or copied."""
        seconds = [estimator._seconds for estimator in (self, *self._inner) if estimator.fit is not None]
        return None if None in seconds else sum(filter(None, seconds))

    # Calls

    def decompose(self, inputs: Inputs, measure: Measure | None = None) -> UncertaintyOutput:
        """Return the prediction and its uncertainty for one batch."""
        with self.call_context(inputs) as fit:
            measure = "entropy" if measure is None else checked_measure(measure, fit.task.likelihood)
            return self._call(self.pipeline, fit, inputs, measure)

    def decompose_with_logsumexp(self, inputs: Inputs) -> tuple[UncertaintyOutput, Tensor | None]:
        """Also return the logsumexp of a classifier's own logits, (P,), if the call computes them anyway."""
        with self.call_context(inputs) as fit:
            if fit.task.family is not Family.CATEGORICAL:
                return self._call(self.pipeline, fit, inputs), None
            out, logsumexp = self.pipeline.decompose_with_logsumexp(inputs, fit)
            return self._annotated(out, inputs, fit), logsumexp

    def sample(self, inputs: Inputs) -> Tensor:
        with self.call_context(inputs) as fit:
            return self.pipeline.sample(inputs, fit, self.nest.n_sources)

    def sample_targets(self, inputs: Inputs, n_draws: int) -> Tensor:
        """Draw targets from a stream that the inputs name, so that the rows of different batches are independent."""
        with self.call_context(inputs) as fit:
            out = self._call(self.pipeline, fit, inputs)
            distribution = fit.task.likelihood.distribution(out)
            require_draws(n_draws, out.prediction)
            source = generator(self.options["seed"], "targets", str(self.head), digest(inputs.tensors or [out.total]))
            scores = fit.residuals.normal_scores(n_draws, out.prediction, fit.task, source)
            return distribution.quantile(scores).to(out.prediction)

    def export(self, inputs: Inputs) -> "torch.export.ExportedProgram":
        def call_of(model: nn.Module, vmap: bool) -> Callable[[Inputs], UncertaintyOutput]:
            pipeline = replace(self.nest, model=model).pipeline(NO_INNER_FITS, CopyCache([]), exports_vmap=vmap)
            pipeline.method.require_exportable(fit)
            return functools.partial(self._call, pipeline, without_input_sketch(fit))

        with torch.inference_mode(False), self.call_context(inputs) as fit:
            return export(self.nest.model, call_of, inputs)

    def _call(self, pipeline: Pipeline, fit: Fit, inputs: Inputs, measure: Measure = "entropy") -> UncertaintyOutput:
        return self._annotated(pipeline.decompose(inputs, fit, measure), inputs, fit)

    def _annotated(self, out: UncertaintyOutput, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        """Add to a result which wrapper and fit made it, and which of its positions are padding."""
        out = with_fields(
            out,
            method=self.nest.name,
            ignore_index=self.nest.loss_spec.ignore_index,
            fit_id=fit.id,
            learnt_rows=fit.learnt_rows,
            residual_shape=fit.residuals.shape,
        )
        layout = fit.task.layout(out.prediction.shape)
        out = fit.task.likelihood.with_layout(out, layout)
        if len(inputs.args) + len(inputs.kwargs) == 1 and fit.padding_id is None:
            return out
        return with_padding_mask(out, self.method.models[0], inputs, layout, fit.padding_id)

    @contextmanager
    def call_context(self, inputs: Inputs) -> Iterator[Fit]:
        """Set torch's modes for one call, and yield the fit that it is to use, on the model's device."""
        fit, device = self.fit, self.method.device
        if not (fit and self.pipeline.passes_once(fit)):
            inputs.require_no_cache()
        with torch.set_grad_enabled(inputs.wants_gradient), suspend_autocast(device):
            if fit is None:
                require_built(self._model)
                yield replace(self._implicit_fit(inputs), id=self._implicit_id())
                return
            self._require_unchanged(wait=False)
            if (moved := fit.to(device)) is not fit:
                self.fit = moved
            yield moved

    def clear_caches(self) -> None:
        """Drop cached references to the model's tensors."""
        self._copies.clear()
        if self._watch:
            self._watch.clear_caches()

    # The current fit

    def needs_fit(self) -> bool:
        """Whether a call is impossible before `fit`."""
        return self.method.needs_fit() or self.pipeline.needs_data

    def required_fit(self) -> Fit:
        if self.fit is None:
            raise NotFittedError(f"This {self.name} is not fitted. Call .fit(training_data) first.")
        return self.fit

    def current_fit(self) -> Fit | None:
        """Return the fit for use outside a call: checked against the model, and on its device."""
        if (fit := self.fit) is not None:
            self._require_unchanged(wait=True)
            fit = self.fit = fit.to(self.method.device)
        return fit

    def task_for(self, inputs: Inputs) -> Task:
        return (self.fit or self._implicit_fit(inputs)).task

    def for_each_member(self, fit: Fit, function: Callable[[Any, Fit], Tensor]) -> Tensor:
        """Apply `function` to the post-hoc method and its fit, with a leading axis for each level of members."""
        method = self.method
        return method.stacked(fit, function) if isinstance(method, Nested) else function(method, fit)

    def _implicit_fit(self, inputs: Inputs) -> Fit:
        """Return the fit of a method that learns nothing, such as dropout, from one call's inputs, or raise."""
        fit = None if self.pipeline.needs_data else self.method.without_fit(inputs)
        return fit or self.required_fit()

    def _implicit_id(self) -> str:
        """Return an id from the options, the weights and the inner fits. It is empty if the weights have none."""
        if not (weights := weights_id(self.nest.model)):
            return ""
        parts = [weights, *(inner.fit.id for inner in self._inner if inner.fit is not None)]
        cached = self._cached_id
        if cached is None or cached[0] != parts:
            options = json.dumps(self.options_of_fit() | {"head": self.head}, sort_keys=True)
            cached = self._cached_id = parts, text_digest([options, *parts])[:16]
        return cached[1]

    def _require_unchanged(self, *, wait: bool) -> None:
        if self._watch and not self._watch.is_unchanged(wait=wait):
            raise NotFittedError(
                f"The model has changed since the {self.name} was fitted: it has other weights, or a change to a "
                "layer, attribute, buffer, hook or adapter makes it compute something else. Undo that, or call .fit "
                "again."
            )

    # Data

    def seeded(self) -> AbstractContextManager[None]:
        """Seed the global generators, from which a loader's augmentation draws, and restore them afterwards."""
        return seeded_globals(derive_seed(self.options["seed"], "data"), self.method.device)

    @contextmanager
    def pass_context(self) -> Iterator[None]:
        """Set torch's modes for passes over labelled data, whatever modes the caller is in."""
        require_built(self._model)
        device = self.method.device
        with torch.inference_mode(False), torch.no_grad(), self.seeded(), suspend_autocast(device):
            yield

    def read_labelled(
        self,
        data: Any,
        targets: Any,
        batch_size: int,
        collate_fn: CollateFn | None,
        progress: bool | None,
        name: str | None = None,
    ) -> Data:
        """Read labelled data for a tool, in the form that `fit` saw. Without a `name` it is the training data."""
        fit = self._outermost_fit()
        columns = None if fit is None else fit.columns or []
        head = None if self.head is None else self.head._replace(alone=True)
        reader = self._reader(labelled=True, collate_fn=collate_fn, head=head, columns=columns)
        role = Role.TRAINING if name is None else Role.OTHER
        return Data(data, targets, reader, role=role, name=name or "", batch_size=batch_size, progress=progress)

    def read_unlabelled(self, data: Any, name: str, batch_size: int, collate_fn: CollateFn | None) -> Data:
        """Read rows to predict, in the form that `fit` saw."""
        model, fit = self.method.models[0], self._outermost_fit()
        form = {} if fit is None else {"n_items": fit.n_items, "columns": fit.columns or []}
        reader = self._reader(labelled=False, collate_fn=collate_fn, head=self.head, **form)
        batches = Data(data, None, reader, role=Role.OTHER, name=name, batch_size=batch_size, progress=False)
        batches.split_for(model, self.method.runner)
        require_batch(model, self.method.runner, batches.preview()[0])
        return batches

    def _reader(self, **options: Any) -> BatchReader:
        drops_targets = self.nest.loss_spec.is_embedding
        return BatchReader(self.method.models[0], self.options["batch_fn"], drops_targets=drops_targets, **options)

    def _outermost_fit(self) -> Fit | None:
        return next((estimator.fit for estimator in (self, *self._inner) if estimator.fit is not None), None)


def checked_rows(out: UncertaintyOutput, batch: Batch) -> UncertaintyOutput:
    """Return a batch's result, or raise if the batch was cut from its data along an axis that is not the rows'."""
    if batch.examples is not None and batch.inputs.rows == len(batch.examples) and len(out) % len(batch.examples):
        raise DataError(
            f"The model returned {len(out)} rows for the {len(batch.examples)} of {batch.name}, so its rows are "
            "not on axis 0. Call the wrapper directly, or pass a list of batches."
        )
    return out
