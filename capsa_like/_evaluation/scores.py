"""A few numbers for each prediction, from which every metric and curve follows. None depends on the rows' order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import torch
from torch import Tensor

from .._errors import DataError
from .labelled import Labelled, log_probabilities

BINS = 15


@dataclass(frozen=True)
class Scores:
    """Each field is (N,), over the labelled positions, and over their outputs outside classification."""

    regression: bool
    doubt: Tensor
    """What ranks the predictions: −log of the top probability, or the variance."""
    error: Tensor
    """1 for a wrong label, or the squared residual."""
    nll: Tensor
    brier: Tensor
    output: Tensor | None = None
    """In regression, the output that each is of."""

    @classmethod
    def of(cls, labelled: Labelled) -> Self:
        keep, present = labelled.keep, labelled.present
        if labelled.regression:
            scores = cls.gaussian(labelled.residuals[present].square(), labelled.variances[present])
            return replace(scores, output=present.nonzero()[:, 1])
        log_p, y = log_probabilities(labelled.out, labelled.layout)[keep], labelled.distributions[keep]
        top, guess = log_p.max(-1)
        nll = -torch.where(y > 0, y * log_p, 0).sum(-1)
        brier = (log_p.exp() - y).square().sum(-1) / (1 if labelled.out.task == "classification" else 2)
        wrong = 1 - y.gather(-1, guess[..., None])[..., 0]
        return cls(False, *(field[present[keep]] for field in (-top, wrong, nll, brier)))

    @classmethod
    def gaussian(cls, squared: Tensor, variances: Tensor) -> Self:
        return cls(True, variances, squared, (squared / variances + (2 * math.pi * variances).log()) / 2, squared)

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> Self:
        fields = ("doubt", "error", "nll", "brier", *["output"] * (parts[0].output is not None))
        return cls(parts[0].regression, *(torch.cat([getattr(part, name) for part in parts]) for name in fields))

    def ranked(self) -> tuple[Tensor, Tensor]:
        """The doubts in rising order, and their errors. Tied predictions share their mean error."""
        if not len(self.doubt):
            raise DataError("Every target is -100, NaN or padding, which means that it is ignored.")
        doubts, group, counts = self.doubt.unique(return_inverse=True, return_counts=True)
        errors = torch.zeros_like(doubts).index_add_(0, group, self.error) / counts
        return doubts.repeat_interleave(counts), errors.repeat_interleave(counts)

    def risks(self) -> Tensor:
        """The mean error of the k least doubtful predictions, for k from 1 to N."""
        errors = self.ranked()[1]
        return errors.cumsum(0) / torch.ones_like(errors).cumsum(0)

    def bins(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean confidence, the accuracy and the share of bins of equal mass, by rising confidence."""
        doubts, errors = self.ranked()
        parts = torch.stack([(-doubts).exp(), 1 - errors]).flip(1).tensor_split(min(BINS, len(doubts)), 1)
        confidence, accuracy = torch.stack([part.mean(1) for part in parts], 1)
        return confidence, accuracy, doubts.new_tensor([part.shape[1] / len(doubts) for part in parts])

    def coverage(self, level: float) -> float:
        """The share of targets inside the central Gaussian interval of that level."""
        return float((self.error <= NormalDist().inv_cdf((1 + level) / 2) ** 2 * self.doubt).double().mean())
