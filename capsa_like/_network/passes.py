"""Passes over labelled data."""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from .._jacobians import Basis
from .._model.batches import Inputs
from .._model.data import TRAINING, Data
from .._model.twin import twin
from .._seeds import generator
from .._tracing.trace import Trace
from .._tracing.tracer import BUDGET, Tracer
from .blocks import Block, Jacobians
from .curvature import Curvature, Joint, Separate
from .probes import PROBES, Probes, rank
from .sums import Kronecker, Squares, Whole
from .survey import Survey

_SAMPLED_OUTPUTS = 4096

Summing = Squares | Kronecker | Whole


class Passes:
    exact: ClassVar[bool] = False
    """Never sample the outputs, however many there are."""

    def __init__(
        self, tracer: Tracer, blocks: list[Block], units: list[Tensor | None], structure: str, seed: int, like: Tensor
    ):
        """`like` has the device and the type of the statistics."""
        assert structure in ("kfac", "ekfac", "diagonal", "full"), f"{structure} has no sums over layers"
        self.tracer, self.blocks, self.units, self.like = tracer, blocks, units, like
        self._structure, self._seed = structure, seed
        size = sum(parameter.numel() for parameter in tracer.network.model.parameters())
        self._probes = Probes(tracer.network.task.name, size, seed, always_exact=self.exact or structure == "full")
        self.reached: set[str] = set()
        """The parameters that some output has depended on."""

    def survey(self, data: Data) -> Survey:
        """A pass without gradients."""
        network, survey = self.tracer.network, self._new_survey(data)
        data.split_for(network.model, network.runner)
        for batch in data:
            by_row = self.tracer.plan(batch.inputs).by_row
            survey.note(batch, network.read(twin(network.model), batch.inputs), by_row=by_row)
        survey.finish()
        return survey

    def curvature(self, data: Data, noise: Tensor) -> tuple[Curvature, Survey]:
        survey, pairs = self._new_survey(data), list(zip(self.blocks, self.units, strict=True))
        if self._structure == "full":
            whole = Whole(self.blocks, self.like)
            self._add([whole], data, noise, survey)
            return Joint(self.blocks, whole.total[0], self.units, self.like.dtype), survey
        sums = [
            Squares(block, Basis(units), self.like)
            if block.kind == "flat" or self._structure == "diagonal"
            else Kronecker(block, units, self.like)
            for block, units in pairs
        ]
        self._add(sums, data, noise, survey)
        eigen = [sums.pop(0).eigen() for _ in pairs]
        if self._structure == "ekfac":
            eigen = data.ranks.first("the basis", eigen)
            again = [Squares(block, eigen.pop(0)[0], self.like) for block in self.blocks]
            self._add(again, data, noise, None)
            eigen = [squares.eigen() for squares in again]
        return Separate(self.blocks, eigen), survey

    def _new_survey(self, data: Data) -> Survey:
        task = self.tracer.network.task
        positions = min(max(_SAMPLED_OUTPUTS // rank(task.name, task.n_outputs), 256), 1024)
        return Survey(task, data, self._seed, positions if data.name == TRAINING else 4 * positions)

    def _add(self, sums: Sequence[Summing], data: Data, noise: Tensor, survey: Survey | None) -> None:
        task = self.tracer.network.task
        self._probes.restart(data.ranks.rank)
        factors = [one for one in sums if isinstance(one, Kronecker)]
        gradients = min(PROBES, rank(task.name, task.n_outputs))
        for batch in data:
            by_row = self.tracer.plan(batch.inputs).by_row
            for rows, trace in self.tracer.traces(batch.inputs, gradients, gated=bool(factors)):
                part, reading = batch if rows is None else batch.select(rows), trace.reading
                if survey is None:
                    targets, keep = task.targets(part, reading)
                else:
                    targets, keep = survey.note(part, reading, by_row=by_row and rows is not None)
                if not keep.any():
                    continue
                self.reached |= trace.reached()
                if factors:
                    self._add_features(factors, trace, keep)
                own_noise = noise.to(reading.outputs) if reading.variance is None else reading.variance
                self.add_roots(sums, trace, part.inputs, keep[:, None] & ~targets.isnan(), own_noise)
        if survey is not None:
            survey.finish()
        data.ranks.add_up("the curvature", [total for one in sums for total in one.totals()])
        self.reached = set(data.ranks.joined("the parameters", self.reached))

    def add_roots(self, sums: Sequence[Summing], trace: Trace, inputs: Inputs, present: Tensor, noise: Tensor) -> None:
        """Adds the Jacobians of Λ's roots for one trace. `present` marks the outputs that have a target, (P, C)."""
        labelled = present.any(1).view(trace.examples, -1)
        for cotangents in self._probes.cotangents(trace.reading.outputs, noise, labelled, BUDGET // trace.width):
            jacobians = Jacobians(trace, cotangents * present)
            for one in sums:
                one.add(jacobians)

    @staticmethod
    def _add_features(factors: list[Kronecker], trace: Trace, keep: Tensor) -> None:
        outputs = trace.reading.outputs
        source = generator(0, "reach", device=outputs.device)
        cotangent = torch.randn(outputs.shape, generator=source, dtype=outputs.dtype, device=outputs.device)
        reach = Jacobians(trace, (keep[:, None] * cotangent)[None])
        assert trace.gates is not None
        trace.gates.close()
        for factor in factors:
            factor.add_features(reach)
