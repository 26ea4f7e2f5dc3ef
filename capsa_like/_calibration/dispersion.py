"""Overdispersion in counts: their variance is rate · (gain + quadratic · rate), where Poisson's is the rate."""

import torch
from torch import Tensor

from .._features.dependence import folds
from .._features.sample import Table, some
from .choice import Candidate

_NATS = 2.0  # by which it has to win


def overdispersion(rows: Table) -> dict[str, Candidate]:
    """The candidates for rows with "targets", the rate as "noise", and "epistemic", all (P, C)."""
    ones = rows["noise"].new_ones(rows["noise"].shape[1])
    poisson = _losses(rows, {"gain": ones, "quadratic": 0 * ones})
    crossed = torch.empty_like(poisson)
    for fold in folds(rows["ids"]):
        crossed[fold] = _losses(some(rows, fold), _fitted(some(rows, ~fold)))
    return {"none": Candidate({}, poisson), "dispersion": Candidate(_fitted(rows), crossed, _NATS)}


def _losses(rows: Table, tensors: Table) -> Tensor:
    """The NLL of each position under a negative binomial with that variance, plus the epistemic one."""
    rate, counts = rows["noise"].clamp(min=1e-30), rows["targets"].nan_to_num()
    excess = (tensors["gain"] - 1 + tensors["quadratic"] * rate + rows["epistemic"] / rate).clamp(min=1e-8)
    shape = rate / excess
    ways = (counts + shape).lgamma() - shape.lgamma() - (counts + 1).lgamma()
    nll = (shape + counts) * excess.log1p() - counts * excess.log() - ways
    return nll.masked_fill(rows["targets"].isnan(), 0).sum(1)


def _fitted(rows: Table) -> Table:
    """Each output's two terms, by maximum likelihood under a wide prior on their logs."""
    mean_rate = rows["noise"].mean(0).clamp(min=1e-30)
    logs = mean_rate.new_zeros(2, len(mean_rate)).requires_grad_()
    optimiser = torch.optim.LBFGS([logs], max_iter=60, tolerance_change=1e-7, line_search_fn="strong_wolfe")

    def tensors() -> Table:
        linear, quadratic = logs.clamp(-20, 20).exp()
        return {"gain": 1 + linear, "quadratic": quadratic / mean_rate}

    def objective() -> Tensor:
        optimiser.zero_grad()
        value = (_losses(rows, tensors()).sum() + (logs / 4).square().sum() / 2) / len(rows["noise"])
        value.backward()
        return value.detach()

    optimiser.step(objective)
    return {name: tensor.detach() for name, tensor in tensors().items()}
