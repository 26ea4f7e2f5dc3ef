"""The outputs' distribution under a posterior, by one of two routes.

Backwards: one backward pass for each output gives each position's exact covariance. Forwards: one pass for each
draw of the weights, which is cheaper when a row has many outputs.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .._chunks import chunks, in_chunks
from .._errors import TooLargeError
from .._kernel import from_draws, from_gaussian
from .._likelihoods import REGRESSION
from .._memory import require_draws
from .._model.batches import Inputs
from .._model.task import Reading
from .._output import UncertaintyOutput
from .._seeds import generator
from .._spread import DenseSpread, EigenSpread, Spread, safe_sqrt
from .._tracing.trace import Trace
from .._tracing.tracer import BUDGET, Tracer
from .blocks import Jacobians
from .posterior import Posterior
from .probes import one_at_a_time, orthogonal_to, rank

MOST_CLASSES = 128  # above these, "mc" takes the forward route
_MOST_REGRESSED = 256


@dataclass(frozen=True)
class Link:
    """How a call averages over the outputs' distribution."""

    normal: Tensor | None
    """The standard draws of "mc" on the backward route, (S, at least C). `None` for "probit"."""
    n_draws: int
    """Of the weights, on the forward route."""
    seed: int


@dataclass(frozen=True)
class Predictor:
    tracer: Tracer
    posterior: Posterior
    max_memory_gib: float = math.inf

    def decompose(
        self, inputs: Inputs, link: Link, noise: Tensor | None
    ) -> Iterator[tuple[slice | None, Reading, UncertaintyOutput]]:
        """For each group of rows, the model's own outputs and their decomposition, both flat."""
        task = self.tracer.network.task
        positions = self.tracer.plan(inputs).positions
        if task.name in REGRESSION:
            many = positions * task.n_outputs > _MOST_REGRESSED
        else:
            many = positions > 1 or task.n_outputs > MOST_CLASSES

        def noise_of(reading: Reading) -> Tensor | None:
            own = reading.variance if noise is None else noise.to(reading.outputs)
            return None if own is None else own.expand_as(reading.outputs)

        if many and link.normal is not None:
            for rows, reading, moves in self.moves(inputs, link.n_draws, link.seed):
                yield rows, reading, _from_moves(reading.outputs, moves, task.name, noise_of(reading))
            return
        for rows, trace in self.tracer.traces(inputs, rank(task.name, task.n_outputs)):
            reading = trace.reading
            yield rows, reading, _from_spread(reading.outputs, self._spread(trace), task.name, noise_of(reading), link)

    def moves(self, inputs: Inputs, count: int, seed: int) -> Iterator[tuple[slice | None, Reading, Tensor]]:
        """How the outputs move under `count` draws of the weights, (S, P, C). The draws ignore the inputs."""
        plan = self.tracer.plan(inputs)
        outputs = plan.positions * self.tracer.network.task.n_outputs
        if (needed := 2 * count * outputs * plan.dtype.itemsize / 2**30) > self.max_memory_gib:
            raise TooLargeError(
                f"{count} draws of a row's {outputs:,} outputs need {needed:,.2f} GiB, and the limit is "
                f"{self.max_memory_gib:g}. Pass a smaller n_samples, layers='last', or a larger max_memory_gib."
            )
        for rows, tangents in self.tracer.tangents(inputs, count):
            require_draws(count, tangents.reading.outputs)
            source = generator(seed, "weights", device=tangents.reading.outputs.device)
            parts = chunks(count, cost=self.posterior.size, budget=2**23)
            moves = [tangents.push(self.posterior.changes(part.stop - part.start, source)) for part in parts]
            yield rows, tangents.reading, torch.cat(moves)

    def covariances(self, inputs: Inputs) -> Iterator[tuple[Reading, Tensor]]:
        """(P, C, C) for each group of rows."""
        for _, trace in self.tracer.traces(inputs, self.tracer.network.task.n_outputs):
            yield trace.reading, self._covariance(trace, _identity(trace.reading.outputs), together=True)

    def _spread(self, trace: Trace) -> Spread:
        outputs = trace.reading.outputs
        if self.tracer.network.task.name != "classification":
            variances = self._covariance(trace, _identity(outputs), together=False).view_as(outputs)
            return EigenSpread(None, safe_sqrt(variances), outputs.new_ones(()))
        # Only differences of logits matter. Leaving their mean out saves a pass, and the rounding of its variance.
        contrasts = _contrasts(outputs.shape[1], outputs.dtype, outputs.device)
        return DenseSpread(contrasts.T @ _root(self._covariance(trace, contrasts, together=True)))

    def _covariance(self, trace: Trace, directions: Tensor, *, together: bool) -> Tensor:
        """Of each position's outputs along the directions (R, C): (P, R, R), or only its diagonal, (P·R, 1, 1)."""
        outputs, size = trace.reading.outputs, len(directions) if together else 1
        if not (positions := len(outputs) // trace.examples):
            return outputs.new_zeros(0, size, size)
        parts, everywhere = [], directions.expand(trace.examples, positions, -1, -1)
        for part in chunks(positions * len(directions) // size, cost=size * trace.width, budget=BUDGET):
            jacobians = Jacobians(trace, one_at_a_time(everywhere, slice(part.start * size, part.stop * size)))
            zero = outputs.new_zeros(trace.examples, part.stop - part.start, size, size)
            parts.append(zero + self.posterior.covariance(jacobians, size))
        return torch.cat(parts, 1).flatten(0, 1)


@functools.lru_cache(maxsize=16)
@torch.inference_mode(False)
def _contrasts(classes: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """(C − 1, C): orthonormal, and each sums to 0."""
    uniform = torch.full((classes,), classes**-0.5, dtype=dtype, device=device)
    return orthogonal_to(uniform, torch.eye(classes - 1, dtype=dtype, device=device))


def _root(matrices: Tensor) -> Tensor:
    """Cholesky factors. Rounding can make a singular covariance indefinite, by up to 1% if products are in TF32."""
    exact = matrices.double()
    diagonal = torch.diag_embed(exact.diagonal(dim1=1, dim2=2).detach() + 1e-280)
    rounding = torch.finfo(matrices.dtype).eps * (32 + 4 * matrices.shape[-1])
    failed = torch.linalg.cholesky_ex(exact.detach() + rounding * diagonal).info[:, None, None] != 0
    root, info = torch.linalg.cholesky_ex(exact + (rounding + 0.01 * failed.double()) * diagonal)
    return root.masked_fill(info[:, None, None] != 0, torch.nan).to(matrices.dtype)


def _identity(outputs: Tensor) -> Tensor:
    return torch.eye(outputs.shape[1], dtype=outputs.dtype, device=outputs.device)


def _from_spread(outputs: Tensor, spread: Spread, task: str, noise: Tensor | None, link: Link) -> UncertaintyOutput:
    if link.normal is None or task in REGRESSION:
        return from_gaussian(outputs, spread, "posterior", task, noise)
    normal = link.normal[:, : rank(task, outputs.shape[1])].to(outputs)
    return from_draws(spread.draw(outputs, normal), ["posterior"], task, None)


def _from_moves(outputs: Tensor, moves: Tensor, task: str, noise: Tensor | None) -> UncertaintyOutput:
    """Each draw is used with its mirror image, so the draws' mean is exact."""

    def decompose(part: slice) -> UncertaintyOutput:
        draws = outputs[part] + torch.cat([moves[:, part], -moves[:, part]])
        return from_draws(draws, ["posterior"], task, None if noise is None else noise[part])

    return in_chunks(decompose, len(outputs), cost=2 * len(moves) * outputs.shape[1])
