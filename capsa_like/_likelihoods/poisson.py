"""Counts, y ~ Poisson(eᶻ). The outputs z are log rates."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import DataError, ModelError
from .._kernel.distributions import NegativeBinomial
from .._kernel.output import UncertaintyOutput
from .criteria import LossSpec, criterion
from .likelihood import Likelihood

_MAX_RELATIVE_VARIANCE = 10.0  # about where the 95% quantile of a gamma variable with a mean of 1 is highest


class Poisson(Likelihood):
    """A count whose mean and variance are both the rate eᶻ."""

    name = "count"
    min_target = 0.0
    has_distribution = True

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return outputs.exp() - targets * outputs + (targets + 1).lgamma()

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        rate = outputs.exp()
        return rate, rate

    def link(self, mean: Tensor) -> Tensor:
        return mean.clamp(min=torch.finfo(mean.dtype).tiny).log()

    def check(self, targets: Tensor) -> None:
        if (targets < 0).any():
            raise ValueError(f"A count cannot be negative, and they reach {targets.min():g}.")

    def gaussian_moments(
        self, outputs: Tensor, variances: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Use the closed form: with Gaussian outputs the rate is log-normal."""
        rate = (outputs + variances / 2).exp()
        return rate, rate, rate.square() * variances.expm1()

    def check_outputs(self, outputs: Tensor, *, from_logits: bool, activated: bool) -> None:
        if not from_logits and (outputs < 0).any():
            raise ModelError(
                f"The model's outputs are taken for rates, but they reach {outputs.min():.3g}. For log rates, pass "
                "loss=nn.PoissonNLLLoss() and leave from_logits=True."
            )

    def check_fit(self, outputs: Tensor, targets: Tensor, variance: Tensor | None, *, guessed: bool, raw: bool) -> None:
        as_is, as_log, constant = (
            self.errors(p, targets).nanmean() for p in (outputs, outputs.exp(), targets.nanmean(0))
        )
        if raw and outputs.min() >= 0 and as_is < min(as_log / 2, 1.2 * constant):
            raise DataError(
                "The model's outputs match the counts as they are, so they are rates and not log rates. "
                "Pass loss=nn.PoissonNLLLoss(log_input=False)."
            )

    def distribution(self, out: UncertaintyOutput) -> NegativeBinomial:
        """Take the rate as a gamma variable, whose variance gives `total`, up to a limit on `epistemic`.

        Past that limit a gamma variable gathers at 0, so that more uncertainty would give narrower intervals.
        """
        epistemic = out.epistemic.minimum(_MAX_RELATIVE_VARIANCE * out.prediction.square())
        return NegativeBinomial.of(out.prediction, epistemic + (out.aleatoric - out.prediction).clamp(min=0))

    def scores(self, out: UncertaintyOutput, targets: Tensor) -> dict[str, Tensor]:
        return {"nll": self.distribution(out).nll(targets)}


@criterion(nn.PoissonNLLLoss, F.poisson_nll_loss, "log_input")
def _poisson(log_input: bool) -> LossSpec:
    return LossSpec(Poisson(), from_logits=log_input)
