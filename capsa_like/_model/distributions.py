"""A model's output that is one of `torch.distributions`."""

import torch.distributions as D
from torch import Tensor

from .._errors import ModelError
from .._likelihoods.bernoulli import Bernoulli
from .._likelihoods.categorical import Categorical
from .._likelihoods.gaussian import Heteroscedastic
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.poisson import Poisson

_GAUSSIANS = (D.Normal, D.MultivariateNormal, D.LowRankMultivariateNormal)


def read_distribution(distribution: D.Distribution) -> tuple[Tensor, Tensor | None, Likelihood]:
    """Its mean, logits or log rate; a Gaussian's variance; and the task that it stands for."""
    if isinstance(distribution, D.Independent):
        return read_distribution(distribution.base_dist)
    if isinstance(distribution, _GAUSSIANS):
        return distribution.mean, distribution.variance, Heteroscedastic()
    if isinstance(distribution, D.Categorical | D.OneHotCategorical):
        return distribution.logits, None, Categorical()
    if isinstance(distribution, D.Bernoulli):
        return distribution.logits, None, Bernoulli()
    if isinstance(distribution, D.Poisson):
        return distribution.rate.log(), None, Poisson()
    raise ModelError(
        f"The model returned a {type(distribution).__name__} distribution, for which there is no task. To use its "
        'mean and variance, pass output_fn=lambda d: (d.mean, d.variance) and task="heteroscedastic".'
    )


def with_parameters(distribution: D.Distribution, values: list[Tensor]) -> D.Distribution:
    """A distribution of the same kind, from new values of the tensors that `read_distribution` gives."""
    if isinstance(distribution, D.Independent):
        return D.Independent(with_parameters(distribution.base_dist, values), distribution.reinterpreted_batch_ndims)
    if isinstance(distribution, D.Normal):
        return D.Normal(values[0], values[1].sqrt(), validate_args=False)
    if isinstance(distribution, D.Poisson):
        return D.Poisson(values[0].exp(), validate_args=False)
    if isinstance(distribution, D.Categorical | D.OneHotCategorical | D.Bernoulli):
        return type(distribution)(logits=values[0], validate_args=False)
    raise ModelError(
        f"as_model() cannot return a {type(distribution).__name__}, as a result holds no covariance between outputs. "
        "Call the wrapper itself."
    )
