"""A few rows with what the model and the wrapper gave for them at `fit`, to tell whether a change to the model matters.

Real rows stay in memory and are never saved. A fit stores a probe of made-up rows, for `load`, pickles and state dicts.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextvars import Context
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self, TypeVar

import torch
from torch import Tensor, nn

from .._data.data import Data
from .._data.sources import Indexed
from .._kernel.terms import Family
from .._methods.fit import Fit, by_folder
from .._methods.pipeline import Pipeline
from .._model import autocast
from .._model.dropout_ops import DropoutOps
from .._model.functional_copy import Substitute, alias, functional_copy
from .._model.inputs import Inputs
from .._model.lazy_weights import is_sharded
from .._model.outputs import alike, rounding
from .._model.padding import real_outputs, spread_over
from .._model.placement import entrance
from .._model.row_groups import batched, size
from .._model.synthetic import Recipe
from .._model.trials import attempt
from .._model.watch import layers
from .._runtime.chunks import sized_for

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
            with torch.inference_mode(False), torch.no_grad(), autocast.held_back(home), sized_for(home):
                return function(self.inputs().map(place))

        with autocast.given_back():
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
    is_autocast = autocast.is_held() or torch.is_autocast_enabled(device.type)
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
