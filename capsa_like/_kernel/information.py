"""The mutual information that active learning scores rows by: BALD, EPIG and BatchBALD, all in nats.

Standardised draws of N rows are (N, L, S, K): L outputs that are treated as separate problems, S draws, and for labels
the probabilities of K classes. In regression K is 1, and a draw is (μ − E μ) / (σ √S), so that the inner product of two
rows is their epistemic covariance in units of the noise.
"""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.special import entr

from .._runtime import budgets
from .._runtime.budgets import chunks
from .decomposition import Family


def standardise_draws(draws: Tensor, family: Family, noise: Tensor) -> Tensor:
    """Turn logits or means (S, N, C), and the noise variance (N, C), into standardised draws (N, L, S, K)."""
    if family is Family.MOMENTS:
        return ((draws - draws.mean(0)) / (len(draws) * noise).sqrt()).permute(1, 2, 0)[..., None]
    p = draws.softmax(-1)[:, :, None] if family is Family.CATEGORICAL else torch.stack([-draws, draws], -1).sigmoid()
    return p.permute(1, 2, 0, 3)


def bald(epistemic: Tensor, aleatoric: Tensor, family: Family) -> Tensor:
    """Return I(y; draw) for each output: `epistemic` for labels, and ½ log(1 + epistemic / aleatoric) otherwise."""
    return (epistemic / aleatoric).log1p() / 2 if family is Family.MOMENTS else epistemic


def epig(rows: Tensor, targets: Tensor, family: Family) -> Tensor:
    """Return the mean over target rows of I(y; y*), (N,), between the label y of a row and y* of a target row.

    That is H(y) + H(y*) − H(y, y*) for labels, and −½ log(1 − ρ²) for real targets with the correlation ρ.
    """
    targets = targets.double()

    def information(chunk: Tensor) -> Tensor:
        joint = torch.einsum("nlsk,tlsj->ntlkj", chunk, targets)
        if family is Family.MOMENTS:
            variance, target_variance = (1 + draws.square().sum((2, 3)) for draws in (chunk, targets))
            return -(-joint[..., 0, 0].square() / (variance[:, None] * target_variance)).log1p().sum(2).mean(1) / 2
        entropy, target_entropy = (entr(draws.mean(2)).sum((1, 2)) for draws in (chunk, targets))
        return (entropy[:, None] + target_entropy - entr(joint / chunk.shape[2]).sum((2, 3, 4))).mean(1)

    cost = len(targets) * rows.shape[1] * rows.shape[3] ** 2 + rows[:1].numel()
    parts = chunks(len(rows), cost=cost, budget=budgets.LARGE_CHUNK, device=rows.device)
    return torch.cat([information(rows[part].double()) for part in parts])


class Belief(Protocol):
    """BatchBALD's state: the joint distribution of the draws and the labels of the rows chosen so far."""

    def gains(self, rows: Tensor) -> Tensor:
        """Return I(y; draw | the chosen labels) for each row, (N,)."""

    def given(self, row: Tensor) -> "Belief":
        """Return the state after choosing this row, (L, S, K), too."""


def initial_belief(row: Tensor, family: Family, generator: torch.Generator) -> Belief:
    """Return the state in which no row is chosen. `row` (L, S, K) gives the shapes and the device."""
    outputs, count, _ = row.shape
    if family is Family.MOMENTS:
        return _GaussianBelief(torch.eye(count, dtype=torch.float64, device=row.device).expand(outputs, -1, -1))
    return _LabelBelief(row.new_full((outputs, 1, count), 1 / count, dtype=torch.float64), generator)


@dataclass(frozen=True)
class _GaussianBelief:
    """The outputs as a Gaussian process: a linear model whose S features are the standardised draws."""

    covariance: Tensor  # of its coefficients, (L, S, S)

    def gains(self, rows: Tensor) -> Tensor:
        features = rows[..., 0].double()
        return (torch.einsum("nls,lst->nlt", features, self.covariance) * features).sum(2).log1p().sum(1) / 2

    def given(self, row: Tensor) -> "_GaussianBelief":
        cross = self.covariance @ row.double()
        return _GaussianBelief(self.covariance - cross * cross.mT / (1 + row.double().mT @ cross))


@dataclass(frozen=True)
class _LabelBelief:
    """M outcomes of the chosen labels: all of them, or a sample once they are too many."""

    joint: Tensor  # the probability of each outcome together with each draw, (L, M, S)
    generator: torch.Generator

    def gains(self, rows: Tensor) -> Tensor:
        def information(p: Tensor) -> Tensor:  # H(y, outcome) − H(outcome) − H(y | draw)
            joint_entropy = entr(torch.einsum("lms,nlsk->nlmk", self.joint, p)).sum((1, 2, 3))
            return joint_entropy - entr(self.joint.sum(2)).sum() - (entr(p).sum(3) * self.joint.sum(1)).sum((1, 2))

        cost = self.joint[..., 0].numel() * rows.shape[3]
        parts = chunks(len(rows), cost=cost, budget=budgets.LARGE_CHUNK, device=rows.device)
        return torch.cat([information(rows[part].double()) for part in parts])

    def given(self, row: Tensor) -> "_LabelBelief":
        joint = torch.einsum("lms,lsk->lmks", self.joint, row.double()).flatten(1, 2)
        limit = budgets.BATCHBALD_OUTCOMES
        if joint.shape[1] <= limit:
            return _LabelBelief(joint, self.generator)
        offset = float(torch.rand((), generator=self.generator, device="cpu"))  # systematic resampling
        quantiles = (torch.arange(limit, dtype=joint.dtype, device=joint.device) + offset) / limit
        cumulative = joint.sum(2).cumsum(1)
        chosen = torch.searchsorted(cumulative, quantiles * cumulative[:, -1:]).clamp(max=joint.shape[1] - 1)
        sample = joint.take_along_dim(chosen[..., None], 1)
        return _LabelBelief(sample / sample.sum(2, keepdim=True) / limit, self.generator)
