"""Record a fit's model, and probe it: run it on a few fixed rows to tell whether a change to it matters.

A new fit is probed on real rows, which stay in memory and are never saved. For `load`, pickles and state dicts, the fit
also stores a probe of synthetic rows. Those are drawn between about the 10% and 90% quantiles of each column, so that
an id stays within its table: on CUDA, an index that is out of range ends the process. A recipe says how to draw them:
it is the call's arguments, with a shape and those bounds for each tensor.

Shapes: P positions (rows, tokens or pixels), with C outputs at each.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .._core.fit import Fit
from .._core.pipeline import Pipeline
from .._data.data import Data
from .._data.sources import Indexed
from .._kernel.decomposition import Family
from .._kernel.layout import Layout
from .._model.fingerprint import (
    ModelRecord,
    ProbeConditions,
    ProbeRecord,
    ResultSample,
    TensorRange,
    active_adapters,
    checksums_of,
    layers_digest,
    spread_indices,
    state_by_name,
    weights_among,
)
from .._model.functional_copy import Substitute, alias, functional_copy, is_sharded
from .._model.inputs import Inputs, expand_mask, output_token_mask
from .._model.operations import DropoutMode
from .._model.parameters import input_placement
from .._model.run import is_autocast_suspended, nearly_equal, resume_autocast, rounding_tolerance, suspend_autocast
from .._model.trials import batched_flags, input_size, try_or_none
from .._runtime.torch_private import tree_map_only
from .._stages.class_shift import with_target_shares

_MIN_ROWS, _MAX_ROWS = 2, 16  # the size of a probe
_INPUT_VALUES = 1024  # a probe has as many rows as hold this many values, within those limits
_OUTPUT_VALUES = 256  # a probe records about this many values of each output
_OUTPUT_COLUMNS = 4096  # and at most this many columns
_MASKED_LOGIT = -5e3  # a logit below this stands for −∞, and its value follows the dtype
_HALF_PRECISION_TOLERANCE = 0.1
_FULL_PRECISION_TOLERANCE = 0.005  # TF32's rounding, which also covers a cast to float32
_QUANTILE_ROWS = 32  # the bounds of synthetic rows are taken from this many real ones
_MIN_DISTINCT_ROWS = 8  # the quantiles of fewer would come close to a real row
_QUANTILE_COLUMNS = 1024  # past this many columns, axes are pooled and share their bounds
_QUANTILE_SAMPLES = 256  # a column's quantiles are taken from about this many values

T = TypeVar("T")
Recipe = tuple[tuple[Any, ...], dict[str, Any]]


def record_model(model: nn.Module, pipeline: Pipeline, fit: Fit, batches: list[Inputs]) -> tuple[Fit, "Probe | None"]:
    """Return the fit with its record of the model, and the probe of real rows, which is never saved."""
    fit = with_checksums(replace(fit, model_record=None), model)
    synthetic = real = None
    if batches and _can_be_probed(model):
        if (recipe := _recipe_of(batches)) is not None:
            synthetic = Probe.record_on(_synthetic_inputs(recipe), pipeline, fit)
        real = _real_probe(batches[0], pipeline, fit)
    if synthetic is None:
        record = replace(_record_of(fit), adapters=active_adapters(model))
    else:
        record = replace(_record_of(fit), probe=replace(synthetic.record, recipe=recipe))
    return replace(fit, model_record=record), real


def saved_probe(model: nn.Module, pipeline: Pipeline, fit: Fit) -> "Probe | None":
    """Return the probe of synthetic rows that a fit holds, if it can be run."""
    record = _record_of(fit).probe
    if record is None or record.recipe is None or not _can_be_probed(model):
        return None
    return Probe(pipeline, lambda: fit, partial(_synthetic_inputs, record.recipe), record)


def without_checksums(fit: Fit) -> Fit:
    """Return the fit as `save` writes it. The file has exact digests of the weights instead."""
    return replace(fit, model_record=replace(_record_of(fit), weight_names=None, checksums=None, fingerprint=None))


def with_checksums(fit: Fit, model: nn.Module) -> Fit:
    """Return the fit with checksums of the model's weights, which must be those that it was made with."""
    weights = weights_among(state_by_name(model))
    record = replace(_record_of(fit), weight_names=list(weights), checksums=list(map(checksums_of, weights.values())))
    return replace(fit, model_record=record)


def first_batches(data: Data) -> list[Inputs]:
    """Return the batches to probe, before `fit` reads them, or none if `sampled_batches` can give them afterwards."""
    has_indices = isinstance(data.source, Indexed) and data.source.batch_size
    if (has_indices or not data.is_repeatable) and data.ranks.size == 1:
        return []
    return [batch.inputs for batch in data.preview()]


def sampled_batches(data: Data) -> list[Inputs]:
    """Return the batches to probe, from data that `fit` has read."""
    return [batch.inputs for batch in itertools.islice(data.sample(_QUANTILE_ROWS), _QUANTILE_ROWS)]


def _record_of(fit: Fit) -> ModelRecord:
    return fit.model_record or ModelRecord()


def _can_be_probed(model: nn.Module) -> bool:
    """Return `False` for a sharded model: every rank must join its pass, but a change may prompt only one to probe."""
    return not any(map(is_sharded, model.parameters()))


@dataclass(frozen=True)
class Probe:
    """A few rows, with what the model and the wrapper gave for them at `fit`."""

    pipeline: Pipeline
    current_fit: Callable[[], Fit]
    """A function, so that no copy of the fit is left behind on a device when the wrapper moves."""
    make_inputs: Callable[[], Inputs]
    record: ProbeRecord

    @classmethod
    def record_on(cls, inputs: Inputs, pipeline: Pipeline, fit: Fit) -> "Probe | None":
        """Run a new probe. Return `None` if the model refuses these rows, or gives NaN or random outputs for them."""
        empty = ProbeRecord(recipe=None, conditions=_conditions(pipeline), outputs=[], result=None)
        probe = cls(pipeline, lambda: fit, lambda: inputs, empty)
        outputs = probe._run(probe._model_outputs)
        if outputs is None or not all(values.isfinite().all() for values in outputs):
            return None
        if not _outputs_agree(outputs, probe._run(probe._model_outputs), rounding_tolerance(pipeline.method.models[0])):
            return None
        return replace(probe, record=replace(probe.record, outputs=outputs, result=probe._run(probe._wrapper_result)))

    def verdict(self) -> bool | None:
        """Return whether the model gives what it gave at `fit`, or `None` if it raises."""
        if (outputs := self._run(self._model_outputs)) is None:
            return None
        record, before, now = self.record, self.record.conditions, _conditions(self.pipeline)
        tolerance = max(before.tolerance, now.tolerance)
        is_precise = tolerance < _HALF_PRECISION_TOLERANCE and before.arithmetic[0] == now.arithmetic[0] == "cpu"
        if not _outputs_agree(record.outputs, outputs, tolerance, by_spread=is_precise):
            return False
        # A fit also depends on features, weights and dropout rates, which only the wrapper's result shows. Its draws
        # differ between devices and may between versions of torch. So it is compared only if it is reliable (real rows,
        # so this process, with the same arithmetic and equal outputs), or if a layer's settings have changed.
        is_reliable = record.recipe is None and before.arithmetic == now.arithmetic
        is_reliable = is_reliable and _outputs_agree(record.outputs, outputs, tolerance=0.0)
        if record.result is None or not (is_reliable or before.layers != now.layers):
            return True
        result = self._run(self._wrapper_result)
        return result is not None and _results_agree(record.result, result, max(0.05, 3 * tolerance))

    def depends_on(self, tensors: list[Tensor]) -> bool:
        """Return whether the outputs move when these tensors get other values. Integers become 0, a safe index."""
        ids = set(map(id, tensors))

        def perturb(name: str, tensor: Tensor) -> Tensor:
            if id(tensor) not in ids:
                return alias(name, tensor)
            return tensor.detach() / 2 + 0.25 if tensor.is_floating_point() else torch.zeros_like(tensor)

        if (outputs := self._run(self._model_outputs)) is None:
            return True
        return not _outputs_agree(outputs, self._run(partial(self._model_outputs, substitute=perturb)), tolerance=0.0)

    def _run(self, function: Callable[[Inputs], T]) -> T | None:
        """Try `function` on the rows, under the caller's autocast but outside the context of any call in progress."""
        device, dtype = input_placement(self.pipeline.method.models[0])

        def place(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)

        def run() -> T:
            with torch.inference_mode(False), torch.no_grad(), suspend_autocast(self.pipeline.method.device):
                return function(self.make_inputs().map(place))

        with resume_autocast():
            return try_or_none("run on the rows of a probe", lambda: Context().run(run))

    def _model_outputs(self, inputs: Inputs, substitute: Substitute = alias) -> list[Tensor]:
        """Return samples of the outputs and the variance of each of the user's models, with any dropout turned off."""
        method, task, samples = self.pipeline.method, self.current_fit().task, []
        for model in method.models:
            with DropoutMode(lambda *_: None, forced=False, in_place=True):
                flat = task.read(method.runner(functional_copy(model, substitute=substitute), inputs))
            mask = self._position_mask(inputs, flat.layout)
            for values in (flat.outputs if task.family is Family.MOMENTS else _unmasked(flat.outputs), flat.variance):
                if values is not None:
                    samples.append(_sample_rows(values if mask is None else values[mask]))
        return samples

    def _wrapper_result(self, inputs: Inputs) -> ResultSample:
        fit = with_target_shares(self.current_fit(), None).to(self.pipeline.method.device)  # `adapt` keeps the record
        result = self.pipeline.decompose(inputs, fit)
        layout = fit.task.layout(result.prediction.shape)
        mask, samples = self._position_mask(inputs, layout), {}
        for name in ResultSample._fields:
            if (values := getattr(result, name)) is not None:
                values = layout.flatten(values) if values.shape == layout.shape else values.reshape(-1, 1)
                values = values[mask] if mask is not None and len(values) == len(mask) else values
                samples[name] = _sample_rows(_unmasked(values).nan_to_num(0, 0, 0))
        return ResultSample(**samples)

    def _position_mask(self, inputs: Inputs, layout: Layout) -> Tensor | None:
        """Return which positions are not padding, (P,). Implementations of attention differ at the others."""
        mask = output_token_mask(self.pipeline.method.models[0], inputs, layout)
        return None if mask is None else expand_mask(mask, layout.positions).flatten().to(self.pipeline.method.device)


def _real_probe(batch: Inputs, pipeline: Pipeline, fit: Fit) -> Probe | None:
    """Probe a few rows of the batch, or all of it if they cannot be picked out."""

    def cpu_copy(inputs: Inputs) -> Inputs:
        return inputs.map(lambda tensor: tensor.detach().to("cpu", copy=True))

    if all(batched_flags(batch)) and batch.rows:
        rows = torch.linspace(0, batch.rows - 1, _n_probe_rows(batch), device="cpu").round().long().tolist()
        subset = try_or_none("run on some of its rows", lambda: cpu_copy(batch.select(rows)))
        if subset is not None and (probe := Probe.record_on(subset, pipeline, fit)) is not None:
            return probe
    return Probe.record_on(cpu_copy(batch), pipeline, fit)


def _n_probe_rows(batch: Inputs) -> int:
    """Return a number of rows that is at most the batch's, since that many are known to fit in memory."""
    rows = batch.rows or 1
    return min(max(_INPUT_VALUES * rows // input_size(batch), _MIN_ROWS), _MAX_ROWS, rows)


def _conditions(pipeline: Pipeline) -> ProbeConditions:
    model = pipeline.method.models[0]
    device, dtype = input_placement(model)
    is_autocast = is_autocast_suspended() or torch.is_autocast_enabled(device.type)
    is_half = is_autocast or any(p.is_floating_point() and p.element_size() < 4 for p in model.parameters())
    tolerance = _HALF_PRECISION_TOLERANCE if is_half else _FULL_PRECISION_TOLERANCE
    layers = layers_digest(pipeline.method.model, with_floats=True)
    return ProbeConditions((device.type, str(dtype), is_autocast), tolerance, layers)


def _unmasked(logits: Tensor) -> Tensor:
    return logits.masked_fill(logits < _MASKED_LOGIT, 0)


def _sample_rows(values: Tensor) -> Tensor:
    """Return some rows and columns of (P, C) on the CPU, with the mean over all positions as the last row."""
    values = values[:, :: math.ceil(values.shape[1] / _OUTPUT_COLUMNS)].cpu().float()
    rows = spread_indices(len(values), max(1, _OUTPUT_VALUES // values.shape[1]), values.device)
    return torch.cat([values[rows], values.mean(0, keepdim=True)])


def _outputs_agree(before: list[Tensor], after: list[Tensor] | None, tolerance: float, by_spread: bool = False) -> bool:
    """Compare to a relative `tolerance`. `by_spread` narrows it for outputs that vary little around a large mean."""

    def agree(first: Tensor, second: Tensor) -> bool:
        spread = float((first - first[-1]).abs().max() / first.abs().max().clamp(min=1e-30))
        narrowed = min(tolerance, max(spread / 10, 1e-4)) if by_spread and len(first) > 2 else tolerance
        return bool(second.isfinite().all()) and nearly_equal(first, second, narrowed)

    return after is not None and len(before) == len(after) and all(map(agree, before, after))


def _results_agree(before: ResultSample, after: ResultSample, tolerance: float) -> bool:
    """Compare each field relative to its largest value, or to a floor below which it is only noise."""

    def agree(first: Tensor | None, second: Tensor | None, floor: float) -> bool:
        if first is None or second is None:
            return first is second
        scale = max(float(first.abs().max()), floor)
        return first.shape == second.shape and bool((first - second).abs().max() <= tolerance * scale)

    return (
        agree(before.total, after.total, floor=1e-4)
        and agree(before.logits, after.logits, floor=0.0)
        and agree(before.epistemic, after.epistemic, floor=1e-4 * float(before.total.abs().max()))
        and agree(before.novelty, after.novelty, floor=10.0)
    )


def _recipe_of(batches: Sequence[Inputs]) -> Recipe | None:
    """Return how to draw such inputs, or `None` if there are few rows or that is unsafe, as for a graph's edges."""
    first = batches[0]
    if not first.tensors or not all(batched_flags(first)):
        return None
    if not all(map(_can_be_synthesised, (*first.args, *first.kwargs.values()))):
        return None
    batches = [batch for batch in batches if _structure(batch) == _structure(first)]
    step = max(1, sum(batch.rows or 0 for batch in batches) // _QUANTILE_ROWS)
    batches = [batch.select(slice(None, None, step)).map(Tensor.cpu) for batch in batches]
    if _count_distinct_rows(batches) < _MIN_DISTINCT_ROWS:
        return None
    bounds = map(_quantile_bounds, zip(*(batch.tensors for batch in batches), strict=True))

    def describe(tensor: Tensor) -> TensorRange:
        return TensorRange([_n_probe_rows(first), *tensor.shape[1:]], next(bounds))

    return tree_map_only(Tensor, describe, (tuple(first.args), dict(first.kwargs)))


def _can_be_synthesised(value: Any, *, nested: bool = False) -> bool:
    """Accept dense tensors and options. A list of plain values, such as texts or lengths, could be the rows' data."""
    if isinstance(value, Tensor):
        return value.layout == torch.strided and not value.is_complex() and not value.is_nested and value.numel() > 0
    if type(value) is dict and all(isinstance(key, str) for key in value):
        value = list(value.values())
    if type(value) in (list, tuple):
        return all(_can_be_synthesised(item, nested=True) for item in value)
    is_option = type(value) in (bool, int, float) or (type(value) is str and value.isidentifier())
    return value is None or (is_option and not nested)


def _structure(inputs: Inputs) -> list[Any]:
    return [list(inputs.kwargs), batched_flags(inputs), *((tensor.ndim, tensor.dtype) for tensor in inputs.tensors)]


def _count_distinct_rows(batches: list[Inputs]) -> int:
    def row_hashes(tensor: Tensor) -> Tensor:
        return tensor.reshape(len(tensor), -1).double().nan_to_num().cumsum(1).sum(1)

    return len(torch.cat([torch.stack(list(map(row_hashes, batch.tensors))).sum(0) for batch in batches]).unique())


def _quantile_bounds(batches: Sequence[Tensor]) -> Tensor:
    """Return `TensorRange.bounds`. Axes whose size varies are pooled, and then the longest, to limit the columns."""
    shape = batches[0].shape
    axes = [axis for axis in range(1, len(shape)) if all(batch.shape[axis] == shape[axis] for batch in batches)]
    while (n_columns := math.prod(shape[axis] for axis in axes)) > _QUANTILE_COLUMNS:
        axes.remove(max(axes, key=shape.__getitem__))
    last_axes = tuple(range(-len(axes), 0))
    samples = torch.cat([batch.movedim(tuple(axes), last_axes).reshape(-1, n_columns) for batch in batches])
    samples = samples[:: max(1, len(samples) // _QUANTILE_SAMPLES) | 1]
    ordered = (samples.double().nan_to_num(0, 0, 0) if samples.is_floating_point() else samples.long()).sort(0).values
    skipped = max(1, len(ordered) // 10)
    bounds = torch.stack([ordered[skipped], ordered[-1 - skipped]])
    if samples.is_floating_point():  # halfway to the next value, so that a bound is no row's value
        bounds = ((bounds + torch.stack([ordered[skipped - 1], ordered[-skipped]])) / 2).float()
    else:
        bounds = bounds.to(samples.dtype)
    return bounds.reshape(2, *(shape[axis] if axis in axes else 1 for axis in range(1, len(shape))))


def _synthetic_inputs(recipe: Recipe) -> Inputs:
    """Draw uniformly between the bounds, on the CPU. The rows are the same in every process and release."""
    bits = np.random.PCG64(0)

    def draw(tensor_range: TensorRange) -> Tensor:
        shape, bounds = tensor_range.shape, tensor_range.bounds
        low, high = bounds.double()
        mantissas = bits.random_raw(math.prod(shape)) >> 11  # the top 53 of 64 bits
        uniform = torch.from_numpy(mantissas / 2.0**53).view(shape)
        if bounds.is_floating_point():
            return (low + uniform * (high - low)).float()
        if len(shape) > 2:  # one draw for all of a token's integers keeps their order, as the corners of a box need
            uniform = uniform[..., :1].expand(shape)
        if len(shape) == 1:  # lengths must descend for a packed sequence
            uniform = uniform.sort(descending=True).values
        return (low + (uniform * (high - low + 1)).floor()).minimum(high).to(bounds.dtype)

    return Inputs(*tree_map_only(TensorRange, draw, recipe))
