"""A few numbers for each prediction, from which every metric and curve follows. None depends on the rows' order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Self

import torch
from torch import Tensor

from .._errors import DataError
from .._likelihoods.likelihood import gaussian_scores, likelihood_of
from .labelled import Labelled, is_categorical, log_probabilities

BINS = 15


@dataclass(frozen=True)
class Scores:
    """Each field is (N,), over the labelled positions, and over their outputs outside classification."""

    regression: bool
    doubt: Tensor
    """What ranks the predictions: −log of the top probability, or the variance."""
    error: Tensor
    """1 for a wrong label, or the likelihood's error of a real target."""
    means: dict[str, Tensor]
    """The values whose means are metrics. They leave out what is out of scope."""
    output: Tensor | None = None
    """For real targets, the output that each is of. For labels, the predicted class, or 2 × label + its value."""

    @classmethod
    def of(cls, labelled: Labelled) -> Self:
        keep, present = labelled.keep, labelled.present
        if labelled.regression:
            likelihood, flat = likelihood_of(labelled.out), labelled.layout.flatten_output(labelled.out)
            errors, means = (
                likelihood.errors(flat.prediction, labelled.targets),
                likelihood.scores(flat, labelled.targets),
            )
            means = ({"mse": errors} if likelihood.predicts_the_mean else {}) | means
            kept = {name: values[present] for name, values in means.items()}
            return cls(True, labelled.variances[present], errors[present], kept, present.nonzero()[:, 1])
        judged = keep | labelled.out_of_scope
        log_p, y = log_probabilities(labelled.out, labelled.layout)[judged], labelled.distributions[judged]
        (top, guess), used = log_p.max(-1), present[judged]
        answered = used | labelled.out_of_scope[judged, None]
        nll = -torch.where(y > 0, y * log_p, 0).sum(-1)
        brier = (log_p.exp() - y).square().sum(-1) / (1 if is_categorical(labelled.out) else 2)
        wrong = 1 - y.gather(-1, guess[..., None])[..., 0] * used
        predicted = guess + 2 * torch.arange(guess.shape[1], device=guess.device)
        return cls(
            False, -top[answered], wrong[answered], {"nll": nll[used], "brier": brier[used]}, predicted[answered]
        )

    @classmethod
    def join(cls, parts: Sequence["Scores"]) -> Self:
        def joined(name: str) -> Tensor:
            return torch.cat([getattr(part, name) for part in parts])

        means = {name: torch.cat([part.means[name] for part in parts]) for name in parts[0].means}
        output = None if parts[0].output is None else joined("output")
        return cls(parts[0].regression, joined("doubt"), joined("error"), means, output)

    def under_best_noise(self) -> "Scores":
        """For a model that states no variance: each output gets the constant that suits these targets best."""
        assert self.output is not None
        noise = (self.output.bincount(self.error) / self.output.bincount())[self.output]
        return replace(self, doubt=noise, means=self.means | gaussian_scores(self.error, noise))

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

    def coverage_at(self, risk: float) -> float:
        """The largest share that a threshold on the doubt answers with a mean error of at most `risk`."""
        doubts = self.ranked()[0]
        ends = torch.cat([doubts[1:] > doubts[:-1], doubts.new_ones(1, dtype=torch.bool)])
        safe = (ends & (self.risks() <= risk + 1e-12)).nonzero()
        return (int(safe.max()) + 1) / len(doubts) if len(safe) else 0.0

    def bins(self) -> tuple[Tensor, Tensor, Tensor]:
        """The mean confidence, the accuracy and the share of bins of equal mass, by rising confidence."""
        doubts, errors = self.ranked()
        parts = torch.stack([(-doubts).exp(), 1 - errors]).flip(1).tensor_split(min(BINS, len(doubts)), 1)
        confidence, accuracy = torch.stack([part.mean(1) for part in parts], 1)
        return confidence, accuracy, doubts.new_tensor([part.shape[1] / len(doubts) for part in parts])

    def worst_class_gap(self) -> float:
        """The largest |mean confidence − precision| among the predictions of one class, beyond sampling error.

        That error is Hoeffding's bound over all K predicted classes at 5%, √(log(2K / 0.05) / 2n) for n predictions.
        """
        assert self.output is not None
        _, group, counts = self.output.unique(return_inverse=True, return_counts=True)
        gaps = group.bincount((-self.doubt).exp() - (1 - self.error)).abs() / counts
        chance = (math.log(2 * len(counts) / 0.05) / (2 * counts)).sqrt()
        return float((gaps - chance).max().clamp(min=0))

    def coverage(self, level: float) -> float:
        """The share of targets inside the central Gaussian interval of that level."""
        return float((self.error <= NormalDist().inv_cdf((1 + level) / 2) ** 2 * self.doubt).double().mean())
