"""One call of a fitted wrapper: the method gives a predictive, the stages adjust it, and the kernel splits it."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .._data.checks import InputSketch, row_ids
from .._kernel.layout import concatenate_stream
from .._kernel.output import Measure, UncertaintyOutput, with_fields
from .._model.early_layers import LayerOutputs
from .._model.inputs import Inputs
from .._runtime.torch_private import has_values
from .fit import Fit
from .labelled import flatten_rows
from .method import Method
from .predictive import Chunk, Draws, Mixture, RowGroup, group_results, predictive_chunks
from .stage import PlainPass, Readings, Stage, concatenate_readings


@dataclass(frozen=True)
class Pipeline:
    """A method with the stages around it, from the inside out. All that they have learnt is in a `Fit`."""

    method: Method
    stages: tuple[Stage, ...] = ()

    @property
    def needs_data(self) -> bool:
        """Whether a stage must learn from data before any call."""
        return any(stage.needs.data for stage in self.stages)

    def passes_once(self, fit: Fit) -> bool:
        """Whether a call runs the model just once, so that an argument such as a cache may keep state."""
        if self.method.exposes_features(fit):
            return True
        return self.method.last_layer(fit) is not None and not self._reading_stages(fit)

    def decompose(self, inputs: Inputs, fit: Fit, measure: Measure = "entropy") -> UncertaintyOutput:
        """Return the prediction and its uncertainty for one batch."""
        if measure != "entropy" and fit.second_order:  # the other measures need draws
            fit = replace(fit, second_order=False)
        return self._decompose(self.method.predictive(inputs, fit), inputs, fit, measure)

    def decompose_with_logsumexp(self, inputs: Inputs, fit: Fit) -> tuple[UncertaintyOutput, Tensor | None]:
        """Also return the logsumexp of the bare model's logits, (P,), if the method computes them anyway."""
        parts: list[Tensor] = []

        def recorded(groups: Iterable[RowGroup | Mixture]) -> Iterator[RowGroup | Mixture]:
            for group in groups:
                if isinstance(group, RowGroup) and group.model_outputs is not None:
                    parts.append(group.model_outputs.logsumexp(-1))
                elif isinstance(group, Mixture) and group.starts_with_the_model:
                    members = (recorded(member) if index == 0 else member for index, member in enumerate(group.members))
                    group = replace(group, members=members)
                yield group

        out = self._decompose(recorded(self.method.predictive(inputs, fit)), inputs, fit, "entropy")
        return out, torch.cat(parts) if parts else None

    def by_position(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        """Return the result without the stages that judge whole rows, for a call on some of a row's tokens."""
        stages = tuple(stage for stage in self.stages if not stage.reads(fit))
        if fit.feature_source is not None:
            fit = replace(fit, feature_source=replace(fit.feature_source, sites=None))
        return Pipeline(self.method, stages).decompose(inputs, without_input_sketch(fit))

    def chunks(self, inputs: Inputs, fit: Fit) -> Iterator[tuple[Chunk, float]]:
        """Yield each chunk as the kernel would get it, with its share of the batch. The method `exposes_features`."""
        for group in self.method.predictive(inputs, fit):
            assert isinstance(group, RowGroup) and group.layer_outputs is not None
            readings = self._read(group.layer_outputs, fit)
            n_rows = group.layout.shape[0]
            n_positions = math.prod(group.layout.positions) * max(1, (inputs.rows or 1) / n_rows)
            for chunk, start in predictive_chunks([group]):
                yield self._transform(readings, fit, chunk, start), len(chunk.outputs) / n_positions

    def sample(self, inputs: Inputs, fit: Fit, n_sources: int) -> Tensor:
        """Return the method's draws after the stages, with one leading axis for each of `n_sources`."""
        draws = self.method.sample(inputs, fit)
        if not fit.stage_states:
            return draws
        layout = fit.task.layout(torch.Size(draws.shape[n_sources:]))
        chunk = self._transform(self._read_in_extra_pass(inputs, fit), fit, Draws(layout.flatten(draws), []), 0)
        return layout.restore(chunk.outputs)

    def _decompose(
        self, groups: Iterable[RowGroup | Mixture], inputs: Inputs, fit: Fit, measure: Measure
    ) -> UncertaintyOutput:
        noise = fit.required_noise()
        readings_by_group: list[Readings] = []

        def split(groups: Iterable[RowGroup | Mixture], readings: Readings) -> Iterator[UncertaintyOutput]:
            return group_results(groups, fit.task, noise, partial(self._transform, readings, fit), measure=measure)

        def read_and_split() -> Iterator[UncertaintyOutput]:
            for group in groups:
                assert isinstance(group, RowGroup) and group.layer_outputs is not None
                readings_by_group.append(self._read(group.layer_outputs, fit))
                yield from split([group], readings_by_group[-1])

        if self._reading_stages(fit) and self.method.exposes_features(fit):  # the stages share the method's pass
            out = concatenate_stream(read_and_split())
            readings = concatenate_readings(readings_by_group)
        else:
            readings = self._read_in_extra_pass(inputs, fit)
            out = concatenate_stream(split(groups, readings))
        for stage in self.stages:
            out = stage.finish(out, readings, fit)
        sketch = fit.stage_state(InputSketch)
        return out if sketch is None else self._with_sketch_readings(out, inputs, sketch)

    def _reading_stages(self, fit: Fit) -> list[Stage]:
        """Return the stages that read the model's features or early layers in a call."""
        return [stage for stage in self.stages if stage.reads(fit)]

    def _read(self, layer_outputs: LayerOutputs, fit: Fit) -> Readings:
        readings: Readings = {}
        for stage in self._reading_stages(fit):
            readings |= stage.read(layer_outputs, fit)
        return readings

    def _read_in_extra_pass(self, inputs: Inputs, fit: Fit) -> Readings:
        """Run the bare model once more, for stages that read its features where the method does not expose them."""
        if not self._reading_stages(fit):
            return {}
        return concatenate_readings(self._read(layers, fit) for layers in PlainPass.of(self.method, fit)(inputs))

    def _transform(self, readings: Readings, fit: Fit, chunk: Chunk, start: int) -> Chunk:
        for stage in self.stages:
            chunk = stage.transform(chunk, start, readings, fit)
        return chunk

    def _with_sketch_readings(self, out: UncertaintyOutput, inputs: Inputs, sketch: InputSketch) -> UncertaintyOutput:
        """Add the extras by which a rule recognises the validation rows of a format 5 fit. A trace gets none."""
        if not has_values(out.total) or out.total.shape[:1] != (inputs.rows,):
            return out
        device = sketch.table.device
        ids = row_ids(self.method.models[0], inputs, device) if len(out) else torch.zeros(0, device=device).long()
        is_nan = flatten_rows(out.logits.isnan()).any(1)
        extras = {key: value.to(out.total).masked_fill(is_nan, torch.nan) for key, value in sketch.read(ids).items()}
        return with_fields(out, extras=out.extras | extras)


def without_input_sketch(fit: Fit) -> Fit:
    """Return the fit without the sketch of validation inputs that format 5 holds."""
    return replace(fit, stage_states=tuple(state for state in fit.stage_states if not isinstance(state, InputSketch)))
