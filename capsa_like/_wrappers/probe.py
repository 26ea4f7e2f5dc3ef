"""A few rows with what the model and the wrapper gave for them at `fit`, to tell whether a change to the model matters.

Real rows stay in memory and are never saved. A fit stores a probe of made-up rows, for `load`, pickles and state dicts.

Made-up inputs that stay within what the data showed, so that a file can hold a probe and no real row.

A recipe holds the form of a call and, for each column, about its 10% and 90% quantiles. The rows are drawn between
those, so an id stays within its table: on CUDA, an index that is out of range ends the process.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextvars import Context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .._core.fit import Fit, by_folder
from .._core.pipeline import Pipeline
from .._data.data import Data
from .._data.sources import Indexed
from .._kernel.decomposition import Family
from .._model import watch
from .._model.functional_copy import Substitute, alias, functional_copy, is_sharded
from .._model.inputs import Inputs, real_outputs, spread_over
from .._model.operations import DropoutOps
from .._model.parameters import entrance
from .._model.run import alike, given_back, held_back, is_held, rounding
from .._model.trials import attempt, batched, size
from .._model.watch import layers
from .._runtime.budgets import sized_for
from .._runtime.files import digest

_FEWEST_ROWS = 8  # distinct ones. The quantiles of fewer would come close to a row
_SYNTHETIC_ROWS = 32  # that the quantiles are taken from
_COLUMNS = 1024  # with quantiles of their own. Past this, axes are pooled
_SAMPLES = 256  # of a column


@dataclass(frozen=True)
class Recipe:
    form: dict[str, Any]
    """The call's "args" and "kwargs" as JSON holds them, with each tensor's shape in its place."""
    bounds: list[Tensor]
    """For each tensor, (2, *row): the lower and the upper bound, with size 1 on pooled axes."""

    @classmethod
    def of(cls, batches: Sequence[Inputs], n_rows: int) -> Self | None:
        """`None` if there are few rows, or if an argument could not be made up safely, as a graph's edges cannot."""
        first = batches[0]
        if not first.tensors or not all(batched(first)) or not all(map(_is_plain, first.tensors)):
            return None
        try:
            form = {
                "args": [_form(value, n_rows) for value in first.args],
                "kwargs": {name: _form(value, n_rows) for name, value in first.kwargs.items()},
            }
        except TypeError:
            return None
        batches = [batch for batch in batches if _layout(batch) == _layout(first)]
        step = max(1, sum(batch.rows or 0 for batch in batches) // _SYNTHETIC_ROWS)
        batches = [batch.select(slice(None, None, step)).map(Tensor.cpu) for batch in batches]
        if _distinct_rows(batches) < _FEWEST_ROWS:
            return None
        return cls(form, [_bounds(parts) for parts in zip(*(batch.tensors for batch in batches), strict=True)])

    def inputs(self) -> Inputs:
        """The same rows in every process and release, on the CPU."""
        bounds, bits = iter(self.bounds), np.random.PCG64(0)
        args = tuple(_built(form, bounds, bits) for form in self.form["args"])
        return Inputs(args, {name: _built(form, bounds, bits) for name, form in self.form["kwargs"].items()})


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_complex() and not tensor.is_nested and tensor.numel() > 0


def _layout(inputs: Inputs) -> list[Any]:
    return [list(inputs.kwargs), batched(inputs), *((tensor.ndim, tensor.dtype) for tensor in inputs.tensors)]


def _distinct_rows(batches: list[Inputs]) -> int:
    sums = [sum(t.reshape(len(t), -1).double().nan_to_num().cumsum(1).sum(1) for t in b.tensors) for b in batches]
    return len(torch.cat(sums).unique())  # type: ignore[arg-type]


def _form(value: Any, n_rows: int, *, nested: bool = False) -> dict[str, Any]:
    """Raises `TypeError` for what could be the rows' own data, such as a list of texts or of lengths."""
    if isinstance(value, Tensor):
        return {"shape": [n_rows, *value.shape[1:]]}
    if type(value) in (list, tuple):
        return {type(value).__name__: [_form(item, n_rows, nested=True) for item in value]}
    if type(value) is dict and all(isinstance(key, str) for key in value):
        return {"dict": {key: _form(item, n_rows, nested=True) for key, item in value.items()}}
    is_option = type(value) in (bool, int, float) or (type(value) is str and value.isidentifier())
    if value is None or (is_option and not nested):
        return {"value": value}
    raise TypeError(type(value))


def _bounds(parts: Sequence[Tensor]) -> Tensor:
    """Axes whose size varies between batches are pooled, and then the longest, until few columns are left."""
    shape = parts[0].shape
    kept = [axis for axis in range(1, len(shape)) if all(part.shape[axis] == shape[axis] for part in parts)]
    while math.prod(shape[axis] for axis in kept) > _COLUMNS:
        kept.remove(max(kept, key=shape.__getitem__))
    n_columns, last = math.prod(shape[axis] for axis in kept), tuple(range(-len(kept), 0))
    samples = torch.cat([part.movedim(tuple(kept), last).reshape(-1, n_columns) for part in parts])
    samples = samples[:: max(1, len(samples) // _SAMPLES) | 1]
    is_real, dtype = samples.is_floating_point(), samples.dtype
    ordered = (samples.double().nan_to_num(0, 0, 0) if is_real else samples.long()).sort(0).values
    skipped = max(1, len(ordered) // 10)
    bounds = torch.stack([ordered[skipped], ordered[-1 - skipped]])
    if is_real:  # halfway to the next, so that it is no row's value
        bounds, dtype = (bounds + torch.stack([ordered[skipped - 1], ordered[-skipped]])) / 2, torch.float32
    return bounds.to(dtype).reshape(2, *(shape[axis] if axis in kept else 1 for axis in range(1, len(shape))))


def _built(form: dict[str, Any], bounds: Iterator[Tensor], bits: np.random.PCG64) -> Any:
    ((kind, content),) = form.items()
    if kind == "shape":
        return _drawn(content, next(bounds), bits)
    if kind == "dict":
        return {key: _built(item, bounds, bits) for key, item in content.items()}
    if kind == "value":
        return content
    items = [_built(item, bounds, bits) for item in content]
    return items if kind == "list" else tuple(items)


def _drawn(shape: list[int], bounds: Tensor, bits: np.random.PCG64) -> Tensor:
    low, high = bounds.double()
    uniform = torch.from_numpy((bits.random_raw(math.prod(shape)) >> 11) / 2.0**53).view(shape)
    if bounds.is_floating_point():
        return (low + uniform * (high - low)).float()
    if len(shape) > 2:  # one draw for all of a token's integers keeps their order, as the corners of a box need
        uniform = uniform[..., :1].expand(shape)
    if len(shape) == 1:  # lengths must descend for a packed sequence
        uniform = uniform.sort(descending=True).values
    return (low + (uniform * (high - low + 1)).floor()).minimum(high).to(bounds.dtype)


T = TypeVar("T")
Values = dict[str, Tensor]

_SAMPLED_ROWS = 32
_ROWS = (2, 16)  # the fewest and the most
_INPUT_VALUES = 1024  # that its rows hold, within those limits
_KEPT_VALUES = 256  # of each output
_KEPT_COLUMNS = 4096
_GOLDEN = 0.6180339887498949  # its multiples spread evenly, and never lock on to one column
_MASKED = -5e3  # a logit below this stands for −∞, and its value follows the dtype
_HALF_PRECISION = 0.1  # the tolerance, as a share of the outputs' size
_FIELDS = ("logits", "total", "epistemic", "novelty")


@dataclass(frozen=True)
class Probe:
    pipeline: Pipeline
    fit: Callable[[], Fit]
    """It gives the wrapper's current one, so that no copy is left behind on a device."""
    inputs: Callable[[], Inputs]
    conditions: dict[str, Any]
    """The "arithmetic" at `fit` with its "tolerance", and a digest of the "layers"."""
    outputs: Values
    result: Values
    is_saved: bool = False

    @classmethod
    def taken(cls, pipeline: Pipeline, fit: Callable[[], Fit], inputs: Inputs) -> Self | None:
        """`None` if the model refuses these rows, or gives NaN or random outputs for them."""
        probe = cls(pipeline, fit, lambda: inputs, _conditions(pipeline), {}, {})
        outputs = probe._run(probe._outputs)
        if outputs is None or not all(values.isfinite().all() for values in outputs.values()):
            return None
        if not _all_alike(outputs, probe._run(probe._outputs), rounding(pipeline.method.models[0])):
            return None
        return replace(probe, outputs=outputs, result=probe._run(probe._result) or {})

    @classmethod
    def restored(cls, pipeline: Pipeline, fit: Callable[[], Fit]) -> Self | None:
        """The one that `with_saved_probe` put in the fit."""
        if (header := (fit().marks or {}).get("probe")) is None:
            return None
        folders = by_folder(fit().probe)
        recipe = Recipe(header["form"], [folders["bounds"][str(at)] for at in range(len(folders["bounds"]))])
        return cls(pipeline, fit, recipe.inputs, header["conditions"], folders["outputs"], folders["result"], True)

    def agrees(self) -> bool:
        return bool(self.verdict())

    def verdict(self) -> bool | None:
        """Whether the model gives what it gave at `fit`. `None` if it raises."""
        if (outputs := self._run(self._outputs)) is None:
            return None
        then, now = self.conditions, _conditions(self.pipeline)
        tolerance, is_same_arithmetic = (
            max(then["tolerance"], now["tolerance"]),
            then["arithmetic"] == now["arithmetic"],
        )
        on_cpus = tolerance < _HALF_PRECISION and then["arithmetic"][0] == now["arithmetic"][0] == "cpu"
        if not _all_alike(self.outputs, outputs, tolerance, by_spread=on_cpus):
            return False
        # A fit also depends on features, weights and dropout rates, which only the wrapper's result shows. Its draws
        # differ between devices and may between versions of torch, so it is asked only if it is reliable or needed.
        is_reliable = not self.is_saved and is_same_arithmetic and _all_alike(self.outputs, outputs, 0.0)
        if not self.result or not (is_reliable or then["layers"] != now["layers"]):
            return True
        return _results_agree(self.result, self._run(self._result), max(0.05, 3 * tolerance))

    def reads(self, tensors: list[Tensor]) -> bool:
        """Whether the outputs move when these tensors are given other values. Integers become 0, a safe index."""
        chosen = set(map(id, tensors))

        def disturbed(name: str, tensor: Tensor) -> Tensor:
            if id(tensor) not in chosen:
                return alias(name, tensor)
            return tensor.detach() / 2 + 0.25 if tensor.is_floating_point() else torch.zeros_like(tensor)

        outputs = self._run(self._outputs)
        return outputs is None or not _all_alike(outputs, self._run(partial(self._outputs, substitute=disturbed)), 0.0)

    def _run(self, function: Callable[[Inputs], T]) -> T | None:
        """Under the caller's autocast, but apart from all else that the call in progress has set up."""
        device, dtype = entrance(self.pipeline.method.models[0])

        def place(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)

        def run() -> T:
            home = self.pipeline.method.device
            with torch.inference_mode(False), torch.no_grad(), held_back(home), sized_for(home):
                return function(self.inputs().map(place))

        with given_back():
            return attempt("run on the rows of a probe", lambda: Context().run(run))

    def _outputs(self, inputs: Inputs, substitute: Substitute = alias) -> Values:
        """Of each of the user's models, with any dropout turned off."""
        method, task, found = self.pipeline.method, self.fit().task, Values()
        for number, model in enumerate(method.models):
            with DropoutOps(lambda *_: None, forced=False, in_place=True):
                flat = task.read(method.runner(functional_copy(model, substitute=substitute), inputs))
            real = self._real(inputs, flat.layout)
            outputs = flat.outputs if task.family is Family.MOMENTS else _unmasked(flat.outputs)
            for name, values in (("outputs", outputs), ("variance", flat.variance)):
                if values is not None:
                    found[f"{name} {number}"] = _summary(values if real is None else values[real])
        return found

    def _result(self, inputs: Inputs) -> Values:
        fit = self.fit().to(self.pipeline.method.device)
        out = self.pipeline.decompose(inputs, fit)
        layout = fit.task.layout(out.prediction.shape)
        real, found = self._real(inputs, layout), Values()
        for name in _FIELDS:
            if (values := getattr(out, name)) is not None:
                values = layout.flatten(values) if values.shape == layout.shape else values.reshape(-1, 1)
                values = values[real] if real is not None and len(values) == len(real) else values
                found[name] = _summary(_unmasked(values).nan_to_num(0, 0, 0))
        return found

    def _real(self, inputs: Inputs, layout: Any) -> Tensor | None:
        """Which positions are no padding, (P,). Implementations of attention differ at the others."""
        real = real_outputs(self.pipeline.method.models[0], inputs, layout)
        return None if real is None else spread_over(real, layout.positions).flatten().to(self.pipeline.method.device)


def first_batches(data: Data) -> list[Inputs]:
    """Of a stream, before `fit` reads it. A generator, or data with indices, is left to `sampled_batches`."""
    has_indices = isinstance(data.source, Indexed) and data.source.batch_size
    return (
        [] if (has_indices or not data.repeats) and data.ranks.size == 1 else [batch.inputs for batch in data.preview()]
    )


def sampled_batches(data: Data) -> list[Inputs]:
    return [batch.inputs for batch in itertools.islice(data.sample(_SAMPLED_ROWS), _SAMPLED_ROWS)]


def can_be_probed(model: nn.Module) -> bool:
    """Every rank would have to join a sharded model's pass, though a change may be on one alone."""
    return not any(map(is_sharded, model.parameters()))


def real_probe(pipeline: Pipeline, fit: Callable[[], Fit], batches: Sequence[Inputs]) -> Probe | None:
    """On a few rows of the first batch, or on all of it if they cannot be picked out."""
    first = batches[0]
    if all(batched(first)) and first.rows:
        rows = torch.linspace(0, first.rows - 1, _n_rows(first), device="cpu").round().long().tolist()
        some = attempt("run on some of its rows", lambda: first.select(rows).map(_kept))
        if some is not None and (probe := Probe.taken(pipeline, fit, some)) is not None:
            return probe
    return Probe.taken(pipeline, fit, first.map(_kept))


def with_saved_probe(pipeline: Pipeline, fit: Fit, batches: Sequence[Inputs]) -> Fit:
    """The fit with a probe of made-up rows, if there can be one."""
    recipe = Recipe.of(batches, _n_rows(batches[0]))
    if recipe is None or (probe := Probe.taken(pipeline, lambda: fit, recipe.inputs())) is None:
        return fit
    folders = {"bounds": dict(enumerate(recipe.bounds)), "outputs": probe.outputs, "result": probe.result}
    tensors = {f"{folder}/{name}": t for folder, entries in folders.items() for name, t in entries.items()}  # type: ignore[attr-defined]
    header = {"form": recipe.form, "conditions": probe.conditions}
    return replace(fit, marks=(fit.marks or {}) | {"probe": header}, probe=tensors)


def _n_rows(inputs: Inputs) -> int:
    """No more than this batch has, since that many are known to fit in memory."""
    rows = inputs.rows or 1
    return min(max(_INPUT_VALUES * rows // size(inputs), _ROWS[0]), _ROWS[1], rows)


def _kept(tensor: Tensor) -> Tensor:
    return tensor.detach().to("cpu", copy=True)


def _conditions(pipeline: Pipeline) -> dict[str, Any]:
    model = pipeline.method.models[0]
    device, dtype = entrance(model)
    is_autocast = is_held() or torch.is_autocast_enabled(device.type)
    is_half = is_autocast or any(t.is_floating_point() and t.element_size() < 4 for t in model.parameters())
    return {
        "arithmetic": [device.type, str(dtype), is_autocast],
        "tolerance": _HALF_PRECISION if is_half else 0.005,  # TF32's rounding, which also covers a cast to float32
        "layers": layers(pipeline.method.model, rates=True),
    }


def _unmasked(logits: Tensor) -> Tensor:
    return logits.masked_fill(logits < _MASKED, 0)


def _summary(values: Tensor) -> Tensor:
    """(P, C) -> some of its rows and their mean over all positions, with at most so many columns, on the CPU."""
    values = values[:, :: math.ceil(values.shape[1] / _KEPT_COLUMNS)].cpu().float()
    count = max(1, _KEPT_VALUES // values.shape[1])
    rows = range(len(values)) if len(values) <= count else [int(i * _GOLDEN % 1 * len(values)) for i in range(count)]
    return torch.cat([values[list(rows)], values.mean(0, keepdim=True)])


def _all_alike(then: Values, now: Values | None, tolerance: float, *, by_spread: bool = False) -> bool:
    """`tolerance` is a share of their size. `by_spread` narrows it for outputs that vary little around a large mean."""

    def are_alike(first: Tensor, second: Tensor) -> bool:
        spread = float((first - first[-1]).abs().max() / first.abs().max().clamp(min=1e-30))
        share = min(tolerance, max(spread / 10, 1e-4)) if by_spread and len(first) > 2 else tolerance
        return bool(second.isfinite().all()) and alike(first, second, share)

    return now is not None and then.keys() == now.keys() and all(are_alike(then[name], now[name]) for name in then)


def _results_agree(then: Values, now: Values | None, tolerance: float) -> bool:
    if now is None or then.keys() != now.keys() or any(then[name].shape != now[name].shape for name in then):
        return False
    floors = {"epistemic": 1e-4 * float(then["total"].abs().max()), "novelty": 10.0, "total": 1e-4}
    sizes = {name: max(float(values.abs().max()), floors.get(name, 0.0)) for name, values in then.items()}
    return all((then[name] - now[name]).abs().max() <= tolerance * sizes[name] for name in then)


def record_model(model: nn.Module, pipeline: Pipeline, fit: Fit, batches: list[Inputs]) -> tuple[Fit, Probe | None]:
    """Return the fit with its record of the model, and the probe of real rows, which is never saved."""
    fit, probe = replace(fit, fingerprint=None, marks=watch.marks(model), probe={}), None
    if batches and can_be_probed(model):
        fit = with_saved_probe(pipeline, fit, batches)
        probe = real_probe(pipeline, lambda: fit, batches)
    if not fit.probe:
        fit = replace(fit, marks=(fit.marks or {}) | {"adapters": watch.adapters(model)})
    return fit, probe


def outputs_digest(probe: Probe | None) -> str | None:
    """Return a digest of the model's outputs on the probe's rows, for the fit's id."""
    return None if probe is None else digest(probe.outputs.values())


def saved_probe(model: nn.Module, pipeline: Pipeline, fit: Fit) -> Probe | None:
    """Return the probe of synthetic rows that a fit holds, if it can be run."""
    return Probe.restored(pipeline, lambda: fit) if can_be_probed(model) else None


def watch_model(
    model: nn.Module, fit: Fit, probe: Probe | None, current_fit: Callable[[], Fit], *, verified: bool
) -> watch.Watch:
    """Start watching the model for changes. With `verified`, it is known to be the fit's model now."""
    watcher = watch.Watch(model, fit.marks, fit.fingerprint, probe and replace(probe, fit=current_fit))
    if verified:
        watcher.trust()
    return watcher


def without_checksums(fit: Fit) -> Fit:
    """Return the fit as `save` writes it. The file has exact digests of the weights instead."""
    marks = fit.marks and {name: fit.marks[name] for name in ("probe", "adapters") if name in fit.marks}
    return replace(fit, fingerprint=None, marks=marks)


def with_checksums(fit: Fit, model: nn.Module) -> Fit:
    """Undo `without_checksums`, for a model whose weights have been verified."""
    return replace(fit, marks=watch.marks(model) | (fit.marks or {}))
