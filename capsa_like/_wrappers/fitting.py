"""The steps of `fit`: fit the method, the noise and the stages, then study their results on a sample of the data."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch

from .._core.fit import Fit
from .._core.learnt_rows import RowSketch, SketchedData, sketched_values, sketches_to_json
from .._core.method import NOTHING_NEEDED
from .._core.pipeline import Pipeline
from .._core.predictive import GaussianOutputs, second_order_errors
from .._core.residuals import ResidualDistribution
from .._core.stage import Bare, Sets, Stage, fit_learners
from .._data.batches import Batch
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

# Calls use the second-order formula if it is within this relative error at this share of the sampled positions. Their
# covariance is first multiplied by the margin, since new inputs are less certain than those that `fit` has seen.
_FORMULA_ERROR, _FORMULA_SHARE, _FORMULA_MARGIN = 0.02, 0.95, 2.0
_FORMULA_ROWS, _FORMULA_POSITIONS = 256, 4096  # the most that are sampled

_FEWEST_RESIDUAL_ROWS = 512
_FEWEST_SAMPLED_ROWS = 64
_LEAST_SAMPLED_SHARE = 1 / 16
_PASSES_OF_A_SAMPLING_CALL = 32  # a rough cost, for a method that runs the model more than once


@dataclass(frozen=True)
class InnerFit:
    """The fit of an inner wrapper. It is reused, so that only the stages after its first `n_stages` are fitted."""

    fit: Fit
    n_stages: int


def fit_pipeline(pipeline: Pipeline, sets: Sets, inner: InnerFit | None, wrapper_name: str) -> Fit:
    """Fit a method and its stages to the data."""
    method, stages = pipeline.method, pipeline.stages
    _require_data(pipeline, sets, inner, wrapper_name)
    if inner is None:
        labelled = sets.first if sets.first.has_targets else sets.labelled_held_out or sets.first
        task = method.infer_task(inspect_model(method.models, method.runner, labelled, method.loss_spec))
        validation = _validation_for_method(pipeline, task, sets)
        result = method.fit(task, sets.first, validation, method.stated_noise(task))
        fit = correct_noise(method, result, sets.first, validation)
    else:
        fit = replace(inner.fit, second_order=False)  # the new stages need draws, and change the formula's accuracy

    new = range(inner.n_stages if inner else 0, len(stages))
    learners = [stages[index].learner(method, stages[:index], fit, sets) for index in new]
    if any(learners):
        fit = fit_learners([learner for learner in learners if learner], method, fit, sets)
    if method.allows_second_order(fit):
        fit = replace(fit, second_order=_formula_is_accurate(pipeline, fit, sets.held_out or sets.first))
    return fit


def _new_stages(pipeline: Pipeline, inner: InnerFit | None) -> tuple[Stage, ...]:
    return pipeline.stages[inner.n_stages :] if inner else pipeline.stages


def _require_data(pipeline: Pipeline, sets: Sets, inner: InnerFit | None, wrapper_name: str) -> None:
    """Refuse data that lacks what the method or a stage needs. Mark a set without targets as self-labelled."""
    method, new_stages = pipeline.method, _new_stages(pipeline, inner)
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
    estimates_noise = task.likelihood.fits_noise and method.options["noise_std"] is None
    if estimates_noise and not isinstance(method, Bare) and not (validation or sets.first).has_targets:
        raise DataError(
            f"There are no targets in the {sets.first.name}, and a regression's noise needs some. Pass fit(x, y), "
            "validation=(x, y) or noise_std. For novelty alone, use NoveltyWrapper(model, task='regression'), or "
            "wrap(model, task='embedding') if the model has no head."
        )
    return None if any(stage.reserves_held_out(task) for stage in pipeline.stages) else validation


def _formula_is_accurate(pipeline: Pipeline, fit: Fit, data: Data) -> bool:
    """Whether the second-order formula agrees with integration on a sample of the data, so calls need no draws."""
    n_rows, n_affordable = _count_rows(pipeline, fit, data)
    n_sampled = min(n_rows, n_affordable, _FORMULA_ROWS)
    n_positions = min(_FORMULA_POSITIONS, budgets.LARGE_CHUNK // fit.task.n_outputs)
    source, errors = generator(0, "second order"), []
    for batch in _sample(data, n_sampled):
        quota = math.ceil(n_positions * (batch.inputs.rows or 1) / n_sampled)
        for chunk, share in pipeline.chunks(batch.inputs, fit):
            assert isinstance(chunk, GaussianOutputs)
            positions = torch.randperm(len(chunk.outputs), generator=source, device="cpu")[: math.ceil(share * quota)]
            errors.append(second_order_errors(chunk, positions, fit.task.family, _FORMULA_MARGIN).cpu())
        if (torch.cat(errors) > _FORMULA_ERROR).sum() > (1 - _FORMULA_SHARE) * n_positions:
            break  # the remaining rows could not make up for these
    is_accurate = torch.cat(data.ranks.gather_lists("the formula's errors", errors)) <= _FORMULA_ERROR
    return bool(is_accurate.double().mean() >= _FORMULA_SHARE)


def fit_residuals(
    pipeline: Pipeline, call: Callable[[Inputs], UncertaintyOutput], fit: Fit, sets: Sets, inner: InnerFit | None
) -> ResidualDistribution:
    """Fit the distribution of the wrapper's standardised residuals, on a sample of the labelled held-out data."""
    task, data = fit.task, sets.labelled_held_out
    if data is None or not task.likelihood.has_distribution:
        return inner.fit.residuals if inner else ResidualDistribution()
    _, n_affordable = _count_rows(pipeline, fit, data)
    count = max(_FEWEST_RESIDUAL_ROWS, n_affordable)
    parts, n_read, n_values = [], 0, 0
    for batch in _sample(data, count):
        out = call(batch.inputs)
        layout = task.layout(out.prediction.shape)
        real = None if out.mask is None else layout.flatten(expand_mask(out.mask, out.prediction.shape))
        predictions = FlatOutputs(layout, layout.flatten(out.prediction).nan_to_num(), None)
        targets, _ = flat_targets(task, batch, predictions, real)
        standardised = (layout.restore(targets) - out.prediction) / out.total.sqrt()
        parts.append((standardised.cpu(), out.mask is not None))
        n_read += batch.inputs.rows or 1
        n_values += targets.numel()
        if n_read >= count or n_values * data.ranks.size > budgets.LARGE_CHUNK:  # a stream's length may be unknown
            break
    residuals, padded = zip(*data.ranks.gather_lists("the residuals", parts), strict=True)
    return ResidualDistribution.of(residuals, task, is_padded=any(padded))


def sketch_learnt_rows(
    pipeline: Pipeline, call: Callable[[Inputs], UncertaintyOutput], fit: Fit, sets: Sets, inner: InnerFit | None
) -> str:
    """Sketch the wrapper's results on its data, so that a rule can tell when it is given those rows again."""

    def sketch(data: Data, optimism: float, *, is_reference: bool) -> SketchedData:
        n_rows, n_affordable = _count_rows(pipeline, fit, data)
        parts = [sketched_values(call(batch.inputs)) for batch in _sample(data, n_affordable)]
        sample = torch.cat(data.ranks.gather_lists("the sketch", parts))
        rows = RowSketch.of(sample, max(n_rows, len(sample)))
        return SketchedData(data.name, rows, None if math.isinf(optimism) else optimism, is_reference)

    sketches = [] if sets.training is None else [sketch(sets.training, math.inf, is_reference=True)]
    if sets.held_out is not None:
        optimism = max((stage.optimism(fit, sets) for stage in _new_stages(pipeline, inner)), default=1.0)
        is_reference = sets.training is None and inner is None and pipeline.method.needs.data
        if optimism > 1 or is_reference:
            sketches.append(sketch(sets.held_out, optimism, is_reference=is_reference))
    return sketches_to_json(sketches)


def _count_rows(pipeline: Pipeline, fit: Fit, data: Data) -> tuple[int, int]:
    """Return the rows on all ranks, and how many to call the wrapper on: a small share, or more if calls are cheap."""
    n_rows = sum(data.ranks.gather("the rows", data.size or data.rows_read))
    n_weights = sum(parameter.numel() for parameter in pipeline.method.models[0].parameters())
    passes = 1 if pipeline.passes_once(fit) else _PASSES_OF_A_SAMPLING_CALL
    within_budget = budgets.SKETCHED_WORK // max(1, n_weights * passes)
    n_affordable = max(_FEWEST_SAMPLED_ROWS, within_budget, int(_LEAST_SAMPLED_SHARE * n_rows))
    return n_rows, min(n_affordable, budgets.SKETCHED_ROWS)


def _sample(data: Data, count: int) -> Iterator[Batch]:
    """Return this rank's part of a sample of about `count` rows."""
    return data.sample(math.ceil(count / data.ranks.size))
