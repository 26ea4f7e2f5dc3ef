"""One file for each kind of target, with the losses that go with it. Importing a file registers its likelihoods."""

from . import categorical, bernoulli, gaussian, poisson, quantile  # noqa: F401, I001 (errors list them in this order)
