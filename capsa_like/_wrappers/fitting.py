"""The steps of `fit`: inspect the model, fit the method, correct the noise, fit the stages, and choose the split."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from .._core.fit import Fit
from .._core.learnt_rows import RowSketch, SketchedData, sketched_values, sketches_to_json
from .._core.method import NOTHING_NEEDED, Method
from .._core.pipeline import Pipeline
from .._core.predictive import GaussianOutputs, second_order_errors
from .._core.residuals import ResidualDistribution
from .._core.stage import Sets, Stage, fit_learners
from .._data.data import Data
from .._data.inspection import inspect_model
from .._data.targets import flat_targets
from .._errors import DataError
from .._kernel.output import UncertaintyOutput
from .._model.inputs import Inputs, expand_mask
from .._model.task import FlatOutputs, Task
from .._runtime import budgets
from .._runtime.randomness import generator
from .._stages.noise import correct_noise

# The second-order formula is taken if this share of the sampled positions are within this relative error, under this
# many times their covariance. The margin is for new inputs, which are less certain than those that `fit` has seen.
_FORMULA_SHARE, _FORMULA_ERROR, _FORMULA_MARGIN = 0.95, 0.02, 2.0
_FORMULA_ROWS, _FORMULA_POSITIONS = 256, 4096  # the most that are sampled

_FEWEST_RESIDUAL_ROWS = 512
_FEWEST_SKETCHED_ROWS = 64
_LEAST_SKETCHED_SHARE = 1 / 16
_PASSES_OF_A_SAMPLING_CALL = 32  # a rough cost, for a method that runs the model more than once


@dataclass(frozen=True)
class InnerFit:
    """The fit of a wrapper inside this one, which is kept, so that only the stages around it are fitted."""

    fit: Fit
    n_stages: int


def fit_pipeline(pipeline: Pipeline, sets: Sets, inner: InnerFit | None, wrapper_name: str) -> Fit:
    """Fit a method and its stages to the data."""
    method, stages = pipeline.method, pipeline.stages
    _require_data(pipeline, sets, inner, wrapper_name)
    if inner is not None:
        fit = _fit_stages(method, stages, inner.n_stages, replace(inner.fit, second_order=False), sets)
        return _choose_split(pipeline, fit, sets)

    labelled = sets.first if sets.first.has_targets else sets.labelled_held_out or sets.first
    task = method.infer_task(inspect_model(method.models, method.runner, labelled, method.loss_spec))
    validation = _validation_for_method(pipeline, task, sets)
    result = method.fit(task, sets.first, validation, method.stated_noise(task))
    fit = correct_noise(method, result, sets.first, validation)
    fit = _fit_stages(method, stages, 0, fit, sets)
    return _choose_split(pipeline, fit, sets)


def _require_data(pipeline: Pipeline, sets: Sets, inner: InnerFit | None, wrapper_name: str) -> None:
    """Refuse data that lacks what the method or a stage needs, and let the rest do without targets."""
    method = pipeline.method
    new_stages = pipeline.stages[inner.n_stages :] if inner else pipeline.stages
    needs = NOTHING_NEEDED if inner else method.needs
    for stage in new_stages:
        needs |= stage.needs
    if sets.training is None and method.trains and not inner:
        raise DataError(
            f"{wrapper_name} trains on its data, so held-out rows cannot stand in. Pass the training data too."
        )
    needs.require(wrapper_name, sets.first, sets.held_out)
    if sets.training and sets.held_out and not any(stage.needs.data for stage in new_stages):
        sets.held_out.preview()[0].required_targets()  # without targets it would go unused
    for data in filter(None, (sets.training, sets.held_out)):
        data.self_labelled = not data.has_targets


def _validation_for_method(pipeline: Pipeline, task: Task, sets: Sets) -> Data | None:
    """Return the held-out data that the method may use. A regression must have targets somewhere, for its noise."""
    method = pipeline.method
    validation = sets.labelled_held_out if sets.training else None
    estimates_noise = task.likelihood.fits_noise and method.needs_noise and method.options["noise_std"] is None
    if estimates_noise and not (validation or sets.first).has_targets:
        raise DataError(
            f"There are no targets in the {sets.first.name}, and a regression's noise needs some. Pass fit(x, y), "
            "validation=(x, y) or noise_std. For novelty alone, use NoveltyWrapper(model, task='regression'), or "
            "wrap(model, task='embedding') if the model has no head."
        )
    return None if any(stage.reserves_held_out(task) for stage in pipeline.stages) else validation


def _fit_stages(method: Method, stages: Sequence[Stage], first: int, fit: Fit, sets: Sets) -> Fit:
    """Fit the stages from index `first` on. They share one pass over each data set."""
    learners = [stages[index].learner(method, stages[:index], fit, sets) for index in range(first, len(stages))]
    active = [learner for learner in learners if learner is not None]
    return fit_learners(active, method, fit, sets) if active else fit


def _choose_split(pipeline: Pipeline, fit: Fit, sets: Sets) -> Fit:
    """Let calls use the second-order formula in place of draws, if it is accurate on a sample of the data."""
    if not pipeline.method.allows_second_order(fit):
        return fit
    data = sets.held_out or sets.first
    n_rows = sum(data.ranks.gather("the rows", data.size or data.rows_read))
    n_sampled = min(n_rows, _FORMULA_ROWS, _sketch_size(pipeline, fit, n_rows))
    n_positions = min(_FORMULA_POSITIONS, budgets.LARGE_CHUNK // fit.task.n_outputs)
    source, errors = generator(0, "second order"), []
    for batch in data.sample(math.ceil(n_sampled / data.ranks.size)):
        quota = math.ceil(n_positions * (batch.inputs.rows or 1) / n_sampled)
        for chunk, share in pipeline.chunks(batch.inputs, fit):
            assert isinstance(chunk, GaussianOutputs)
            positions = torch.randperm(len(chunk.outputs), generator=source, device="cpu")[: math.ceil(share * quota)]
            errors.append(second_order_errors(chunk, positions, fit.task.family, _FORMULA_MARGIN).cpu())
        if (torch.cat(errors) > _FORMULA_ERROR).sum() > (1 - _FORMULA_SHARE) * n_positions:
            break  # the remaining rows could not make up for these
    is_accurate = torch.cat(data.ranks.gather_lists("the formula's errors", errors)) <= _FORMULA_ERROR
    return replace(fit, second_order=bool(is_accurate.double().mean() >= _FORMULA_SHARE))


def fit_residuals(
    pipeline: Pipeline, call: Callable[[Inputs], UncertaintyOutput], fit: Fit, sets: Sets, inner: InnerFit | None
) -> ResidualDistribution:
    """Fit the distribution of the wrapper's standardised residuals, on a sample of the labelled held-out data."""
    task, data = fit.task, sets.labelled_held_out
    if data is None or not task.likelihood.has_distribution:
        return inner.fit.residuals if inner else ResidualDistribution()
    n_rows = sum(data.ranks.gather("the rows", data.size or data.rows_read))
    count = max(_FEWEST_RESIDUAL_ROWS, _sketch_size(pipeline, fit, n_rows))
    parts, n_read, n_values = [], 0, 0
    for batch in data.sample(math.ceil(count / data.ranks.size)):
        out = call(batch.inputs)
        layout = task.layout(out.prediction.shape)
        real = None if out.mask is None else layout.flatten(expand_mask(out.mask, out.prediction.shape))
        targets, _ = flat_targets(
            task, batch, FlatOutputs(layout, layout.flatten(out.prediction).nan_to_num(), None), real
        )
        parts.append((((layout.restore(targets) - out.prediction) / out.total.sqrt()).cpu(), real is not None))
        n_read, n_values = n_read + (batch.inputs.rows or 1), n_values + targets.numel()
        if n_read >= count or n_values * data.ranks.size > budgets.LARGE_CHUNK:  # a stream's length may be unknown
            break
    residuals, padded = zip(*data.ranks.gather_lists("the residuals", parts), strict=True)
    return ResidualDistribution.of(residuals, task, is_padded=any(padded))


def sketch_learnt_rows(
    pipeline: Pipeline, call: Callable[[Inputs], UncertaintyOutput], fit: Fit, sets: Sets, inner: InnerFit | None
) -> str:
    """Sketch the wrapper's results on its data, so that a rule can tell when it is given those rows again."""

    def sketch(data: Data, optimism: float, *, is_reference: bool) -> SketchedData:
        n_rows = sum(data.ranks.gather("the rows", data.size or data.rows_read))
        count = math.ceil(_sketch_size(pipeline, fit, n_rows) / data.ranks.size)
        parts = [sketched_values(call(batch.inputs)) for batch in data.sample(count)]
        sample = torch.cat(data.ranks.gather_lists("the sketch", parts))
        rows = RowSketch.of(sample, max(n_rows, len(sample)))
        return SketchedData(data.name, rows, None if math.isinf(optimism) else optimism, is_reference)

    sketches = [] if sets.training is None else [sketch(sets.training, math.inf, is_reference=True)]
    if sets.held_out is not None:
        new_stages = pipeline.stages[inner.n_stages :] if inner else pipeline.stages
        optimism = max((stage.optimism(fit, sets) for stage in new_stages), default=1.0)
        is_reference = sets.training is None and inner is None and pipeline.method.needs.data
        if optimism > 1 or is_reference:
            sketches.append(sketch(sets.held_out, optimism, is_reference=is_reference))
    return sketches_to_json(sketches)


def _sketch_size(pipeline: Pipeline, fit: Fit, n_rows: int) -> int:
    """Return how many rows to sketch: a small share of them, or more where calls are cheap."""
    n_weights = sum(parameter.numel() for parameter in pipeline.method.models[0].parameters())
    passes = 1 if pipeline.passes_once(fit) else _PASSES_OF_A_SAMPLING_CALL
    affordable = budgets.SKETCHED_WORK // max(1, n_weights * passes)
    return min(budgets.SKETCHED_ROWS, max(_FEWEST_SKETCHED_ROWS, affordable, int(_LEAST_SKETCHED_SHARE * n_rows)))
