"""Steps that go around any method, in its one pass through the model."""

import functools
import operator
from dataclasses import dataclass, replace

from torch import Tensor

from .._data.data import Data
from .._errors import OptionError
from .._kernel.chunked import gathered
from .._kernel.output import UncertaintyOutput
from .._model.inputs import Inputs
from .fit import Fit
from .method import Method
from .needs import Needs
from .predictive import Chunk, Mixture, RowGroup, result


class Stage:
    """A subclass overrides what it uses. It keeps what it learns in the fit, under `stages` or a field of its own."""

    needs = Needs()
    taps: tuple[str, ...] = ()
    """What it reads besides the outputs: "features"."""

    def learn(self, earlier: "Pipeline", fit: Fit, data: Data, validation: Data | None) -> Fit:
        """`earlier` is the method with the stages inside this one, and `fit` is theirs."""
        return fit

    def transform(self, chunk: Chunk, fit: Fit) -> Chunk:
        """Changes the predictive before the kernel splits it."""
        return chunk

    def fields(self, group: RowGroup | Mixture, fit: Fit) -> dict[str, Tensor]:
        """What it adds to a result's `extras`: one value for each row of the group."""
        return {}

    def finish(self, out: UncertaintyOutput, fit: Fit) -> UncertaintyOutput:
        """Changes the result of a whole call, in the model's own shape."""
        return out


@dataclass(frozen=True)
class Pipeline:
    method: Method
    stages: tuple[Stage, ...] = ()
    """From the inside out."""

    @property
    def needs(self) -> Needs:
        return functools.reduce(operator.or_, (stage.needs for stage in self.stages), self.method.needs)

    def learn(self, fit: Fit, data: Data, validation: Data | None) -> Fit:
        """The stages' part of a fit, given the method's."""
        for number, stage in enumerate(self.stages):
            if lacking := [tap for tap in stage.taps if tap not in self.method.offers(fit)]:
                raise OptionError(f"{type(stage).__name__} needs the {lacking[0]}, which this wrapper does not have.")
            fit = stage.learn(Pipeline(self.method, self.stages[:number]), fit, data, validation)
        return fit

    def decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        def transform(chunk: Chunk) -> Chunk:
            return functools.reduce(lambda own, stage: stage.transform(own, fit), self.stages, chunk)

        def with_extras(group: RowGroup | Mixture) -> UncertaintyOutput:
            own = result(group, fit.task, noise, transform)
            extras = {name: values for stage in self.stages for name, values in stage.fields(group, fit).items()}
            return replace(own, extras=extras) if extras else own

        noise = fit.required_noise()
        out = gathered(map(with_extras, self.method.predictive(inputs, fit)))
        return functools.reduce(lambda own, stage: stage.finish(own, fit), self.stages, out)
