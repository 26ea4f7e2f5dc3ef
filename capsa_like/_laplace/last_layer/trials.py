"""Trials of a last layer's posterior under other priors. They share its eigenvectors, so each is cheap."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from ..._kernel.covariance import matched_normal
from ..._kernel.terms import Family
from ..._last_layer.linearised import Linearised
from ..._likelihoods.likelihood import Likelihood
from ..._methods.predictive import GaussianOutputs
from ..._runtime import budgets
from ..._runtime.chunks import chunks
from ..._runtime.seeds import generator
from ..guard import Trial, trial_of
from ..prior import Trials
from .posterior import HeadPosterior

_DRAWS = 32
_ROWS_PER_DRAW = 128
_FEWEST_ROWS = 64


def under(posterior: HeadPosterior, eigenvalues: Tensor, delta: float) -> HeadPosterior:
    return replace(posterior, variances=(eigenvalues + delta).reciprocal_())


def head_trials(
    posterior: HeadPosterior, eigenvalues: Tensor, rows: Linearised, likelihood: Likelihood, noise: Tensor
) -> Trials:
    draws, width = likelihood.family is not Family.MOMENTS, len(posterior.prior_scale)
    rows = (_thinned(rows, _DRAWS * width) if draws else rows).map(Tensor.double)
    size = _ROWS_PER_DRAW if draws else len(rows)

    def trials(delta: float) -> Iterator[Trial]:
        """Each group of rows has standard draws of its own."""
        own, source = under(posterior, eigenvalues, delta), generator(0, "prior")
        for group in (rows[start : start + size] for start in range(0, len(rows), size)):
            normal = matched_normal(_DRAWS, width, source).to(group.outputs) if draws else None
            for block in chunks(len(group), cost=group.cost(1), budget=budgets.LARGE_CHUNK):
                some = group[block]
                gaussian = GaussianOutputs(
                    some.outputs, own.covariance(some), normal, some.variance, cost=some.cost(_DRAWS)
                )
                yield trial_of(some, gaussian, likelihood, noise)

    return trials


def _thinned(rows: Linearised, each: int) -> Linearised:
    """`each` is the number of logits drawn for one of them."""
    wide = min(2 * _ROWS_PER_DRAW, budgets.WIDE_PRIOR_TRIAL // each)
    order = torch.randperm(len(rows), generator=generator(0, "thinning"), device="cpu")
    return rows[order[: max(budgets.PRIOR_TRIAL // each, wide, _FEWEST_ROWS)]]
