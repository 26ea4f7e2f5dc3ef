"""One file for each kind of target, with the losses that go with it. Importing a file registers its likelihoods."""

from . import classification, embedding, gaussian, poisson, quantile  # noqa: F401
