"""What one label tells about the draws, given others, or about another label. It extends the kernel to pairs and sets.

Draws of N rows are (N, L, S, K): L outputs that are treated as separate problems, S draws, and for labels the
probabilities of K classes. In regression K is 1, and a draw is its deviation from the mean over the noise's std and √S.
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
    """Logits or means (S, N, C), and the noise variance (N, C), in the form above."""
    if family is Family.MOMENTS:
        return ((draws - draws.mean(0)) / (len(draws) * noise).sqrt()).permute(1, 2, 0)[..., None]
    p = draws.softmax(-1)[:, :, None] if family is Family.CATEGORICAL else torch.stack([-draws, draws], -1).sigmoid()
    return p.permute(1, 2, 0, 3)


def bald(epistemic: Tensor, aleatoric: Tensor, family: Family) -> Tensor:
    """Between each output's label and the draws, in nats."""
    return (epistemic / aleatoric).log1p() / 2 if family is Family.MOMENTS else epistemic


def epig(rows: Tensor, targets: Tensor, family: Family) -> Tensor:
    """EPIG, (N,): the mean over the target rows of the mutual information between a row's label and theirs."""
    others = targets.double()

    def information(own: Tensor) -> Tensor:
        joint = torch.einsum("nlsk,tlsj->ntlkj", own, others)
        if family is Family.MOMENTS:
            first, second = (1 + draws.square().sum((2, 3)) for draws in (own, others))
            return -(-joint[..., 0, 0].square() / (first[:, None] * second)).log1p().sum(2).mean(1) / 2
        first, second = (entr(draws.mean(2)).sum((1, 2)) for draws in (own, others))
        return (first[:, None] + second - entr(joint / own.shape[2]).sum((2, 3, 4))).mean(1)

    cost = len(targets) * rows.shape[1] * rows.shape[3] ** 2 + rows[:1].numel()
    return torch.cat(
        [information(rows[part].double()) for part in chunks(len(rows), cost=cost, budget=budgets.LARGE_CHUNK)]
    )


class Belief(Protocol):
    """About the draws, once the labels of some rows are known, but not what they are."""

    def gains(self, rows: Tensor) -> Tensor:
        """What each row's label would add, (N,)."""

    def given(self, row: Tensor) -> "Belief": ...


def initial_belief(row: Tensor, family: Family, source: torch.Generator) -> Belief:
    outputs, count, _ = row.shape
    if family is Family.MOMENTS:
        return _Gaussian(torch.eye(count, dtype=torch.float64, device=row.device).expand(outputs, -1, -1))
    return _Outcomes(row.new_full((outputs, 1, count), 1 / count, dtype=torch.float64), source)


@dataclass(frozen=True)
class _Gaussian:
    """The outputs are a Gaussian process with the draws' covariance."""

    covariance: Tensor
    """Of the draws' coefficients, (L, S, S)."""

    def gains(self, rows: Tensor) -> Tensor:
        own = rows[..., 0].double()
        return (torch.einsum("nls,lst->nlt", own, self.covariance) * own).sum(2).log1p().sum(1) / 2

    def given(self, row: Tensor) -> "_Gaussian":
        pulled = self.covariance @ row.double()
        return _Gaussian(self.covariance - pulled * pulled.mT / (1 + row.double().mT @ pulled))


@dataclass(frozen=True)
class _Outcomes:
    joint: Tensor
    """The probability of each of M outcomes of the known labels together with each draw, (L, M, S)."""
    source: torch.Generator

    def gains(self, rows: Tensor) -> Tensor:
        """H(label | outcome) − H(label | draw)"""

        def gains(own: Tensor) -> Tensor:
            with_label = entr(torch.einsum("lms,nlsk->nlmk", self.joint, own)).sum((1, 2, 3))
            return with_label - entr(self.joint.sum(2)).sum() - (entr(own).sum(3) * self.joint.sum(1)).sum((1, 2))

        cost = self.joint[..., 0].numel() * rows.shape[3]
        return torch.cat(
            [gains(rows[part].double()) for part in chunks(len(rows), cost=cost, budget=budgets.LARGE_CHUNK)]
        )

    def given(self, row: Tensor) -> "_Outcomes":
        joint = torch.einsum("lms,lsk->lmks", self.joint, row.double()).flatten(1, 2)
        if joint.shape[1] <= budgets.BATCHBALD_OUTCOMES:
            return _Outcomes(joint, self.source)
        offset = float(torch.rand((), generator=self.source, device="cpu"))  # systematic resampling
        marks = (
            torch.arange(budgets.BATCHBALD_OUTCOMES, dtype=joint.dtype, device=joint.device) + offset
        ) / budgets.BATCHBALD_OUTCOMES
        edges = joint.sum(2).cumsum(1)
        chosen = torch.searchsorted(edges, marks * edges[:, -1:]).clamp(max=joint.shape[1] - 1)
        kept = joint.take_along_dim(chosen[..., None], 1)
        return _Outcomes(kept / kept.sum(2, keepdim=True) / budgets.BATCHBALD_OUTCOMES, self.source)


standardised = standardise_draws  # RENAMED
own_information = bald  # RENAMED
predictive_information = epig  # RENAMED
no_labels = initial_belief  # RENAMED
