"""What `fit` learns from the standardised validation residuals, (y − prediction) / √total, of the finished wrapper.

That is each output's quantile function, which results carry, and a Gaussian copula over the outputs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.special import log_ndtr, ndtr, ndtri

from .._errors import DataError
from .._kernel.distributions import KNOTS, shape_to_json
from .._kernel.layout import Layout
from .._model.task import Task
from .._runtime import budgets
from .._runtime.randomness import generator
from .._runtime.state import stored

_FEWEST_RESIDUALS = 20
_TAIL_RESIDUALS = 3  # a quantile with fewer beyond it is extrapolated
_LEAST_GAUSSIAN_WEIGHT = 1e-3  # so that the quantiles rise even where residuals are tied
_MAX_SHAPES = 256  # a row with more values gets a shape for each channel, and more channels than this share one
_MAX_CORRELATED, _MAX_FACTORS = 2048, 64


@stored("residual distribution")
@dataclass(frozen=True)
class ResidualDistribution:
    """The shape of the residuals, and their correlation. The defaults stand for independent Gaussians."""

    shape: str = ""
    """A result's `residual_shape`."""
    loadings: Tensor | None = None
    """L, (C, factors): off its diagonal, L Lᵀ is the correlation of the outputs' normal scores."""
    whole_rows: bool = False
    """Whether those C outputs are all the values of a row, or those of one token or pixel."""

    @classmethod
    def of(cls, batches: Sequence[Tensor], task: Task, *, is_padded: bool) -> Self:
        """Fit to batches of residuals in the model's own shape, with NaN where there is no target."""
        row_shape = batches[0].shape[1:]
        is_regular = not is_padded and all(batch.shape[1:] == row_shape for batch in batches)
        whole_rows = task.whole_rows or (is_regular and math.prod(row_shape) <= _MAX_CORRELATED)
        shape = ""
        if task.likelihood.has_residual_shape:
            shape = _fitted_shape(batches, task, whole_rows=whole_rows and math.prod(row_shape) <= _MAX_SHAPES)
        return cls(shape, _loadings(_columns(batches, task, whole_rows=whole_rows)), whole_rows)

    def normal_scores(self, n_draws: int, like: Tensor, task: Task, source: torch.Generator) -> Tensor:
        """Draw standard normals, (n_draws, *like.shape), with the outputs' correlation and independent rows."""

        def draw(*shape: int) -> Tensor:
            return torch.randn(n_draws, *shape, generator=source, dtype=torch.float32, device="cpu").to(like)

        if self.loadings is None:
            return draw(*like.shape)
        layout, loadings = _layout(like.shape, task, whole_rows=self.whole_rows), self.loadings.to(like)
        if layout.n_outputs != len(loadings):
            raise DataError(
                f"The correlation between outputs was fitted on rows of {len(loadings)} values, but these have "
                f"{layout.n_outputs}. Fit with validation rows of this size."
            )
        positions, unique = math.prod(layout.positions), (1 - loadings.square().sum(1)).clamp(min=0).sqrt()
        shared = draw(positions, loadings.shape[1]) @ loadings.T
        return layout.restore(shared + unique * draw(positions, len(loadings)))


def _layout(shape: torch.Size, task: Task, *, whole_rows: bool) -> Layout:
    return Layout(tuple(shape), None, whole_rows=True) if whole_rows else task.layout(shape)


def _columns(batches: Sequence[Tensor], task: Task, *, whole_rows: bool) -> Tensor:
    """Return a bounded sample of the positions, (P, C), in float64."""
    flat = torch.cat([_layout(batch.shape, task, whole_rows=whole_rows).flatten(batch) for batch in batches])
    count = max(budgets.SKETCHED_ROWS, budgets.NOISE_RESIDUALS // flat.shape[1])
    return flat[torch.randperm(len(flat), generator=generator(0, "residuals"), device="cpu")[:count]].double()


def _fitted_shape(batches: Sequence[Tensor], task: Task, *, whole_rows: bool) -> str:
    """Return each output's quantile function as JSON, laid out to broadcast, or nothing if all are Gaussian."""
    columns, axis = _columns(batches, task, whole_rows=whole_rows), task.class_dim
    if not 1 < columns.shape[1] <= _MAX_SHAPES:
        columns, outputs = columns.reshape(-1, 1)[: budgets.NOISE_RESIDUALS], []
    elif whole_rows:
        outputs = list(batches[0].shape[1:])
    else:
        outputs = [-1] + [1] * (-1 - (axis or -1))
    knots = columns.new_tensor(KNOTS)
    values = torch.stack([_quantile_function(column[column.isfinite()], knots) for column in columns.T])
    return "" if (values == knots).all() else shape_to_json(values.view(*outputs, len(knots)))


def _quantile_function(residuals: Tensor, knots: Tensor) -> Tensor:
    """Estimate the quantiles at the normal scores `knots`, shrunk towards those scores themselves.

    Each is Harrell and Davis's (1982) weighted mean of all the residuals. The Gaussian gets a weight of 1 / D², where
    D is the Anderson-Darling statistic: its mean is 1 for Gaussian residuals, and grows with n for any others.
    """
    n, ordered = len(residuals), residuals.sort().values
    if n < _FEWEST_RESIDUALS:
        return knots
    ranks = (torch.arange(n, dtype=ordered.dtype, device="cpu") + 0.5) / n
    statistic = -n - 2 * float(ranks @ (log_ndtr(ordered) + log_ndtr(-ordered.flip(0))))
    if statistic <= 1:
        return knots

    inner = knots[n * ndtr(-knots.abs()) >= _TAIL_RESIDUALS]
    a, b = (n + 1) * ndtr(inner[:, None]), (n + 1) * ndtr(-inner[:, None])
    values = ((a - 1) * ranks.log() + (b - 1) * (-ranks).log1p()).softmax(1) @ ordered
    low_slope, high_slope = ((values[i] - values[j]) / (inner[i] - inner[j]) for i, j in ((0, 2), (-1, -3)))
    below, above = knots[knots < inner[0]] - inner[0], knots[knots > inner[-1]] - inner[-1]
    values = torch.cat([values[0] + low_slope * below, values, values[-1] + high_slope * above])
    return values.lerp(knots, max(statistic**-2, _LEAST_GAUSSIAN_WEIGHT))


def _loadings(columns: Tensor) -> Tensor | None:
    """Return the main factors of the correlation of the columns' normal scores, shrunk by its sampling variance."""
    n_outputs, present = columns.shape[1], columns.isfinite().double()
    if not 1 < n_outputs <= _MAX_CORRELATED:
        return None
    values = columns.T.nan_to_num(math.inf, math.inf, math.inf).contiguous()
    ordered = values.sort().values
    ranks = (torch.searchsorted(ordered, values) + torch.searchsorted(ordered, values, right=True)).T / 2
    scores = ndtri(ranks / present.sum(0)).where(present > 0, 0)

    pairs, squares = present.T @ present, scores.square().T @ present  # over the positions that have both targets
    usable = (pairs >= _FEWEST_RESIDUALS).fill_diagonal_(False)
    correlation = (scores.T @ scores / (squares * squares.T).sqrt()).nan_to_num(0).where(usable, 0)
    variance = ((1 - correlation.square()).square() / pairs)[usable].sum()
    weight = 1 - variance / correlation.square().sum()  # Schäfer and Strimmer (2005)
    if not weight > 0:
        return None
    eigenvalues, vectors = torch.linalg.eigh((weight * correlation).fill_diagonal_(1))
    loadings = (vectors * eigenvalues.clamp(min=0).sqrt())[:, -_MAX_FACTORS:]
    return (loadings / loadings.norm(dim=1, keepdim=True).clamp(min=1)).float().contiguous()
