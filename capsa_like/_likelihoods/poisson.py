"""Counts, y ~ Poisson(eᶻ). The outputs z are log rates."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import DataError, ModelError
from .._kernel.distributions import LogNormalCounts
from .._kernel.output import UncertaintyOutput
from .criteria import LossSpec, criterion
from .likelihood import Likelihood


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

    def distribution(self, out: UncertaintyOutput) -> LogNormalCounts:
        """Take the rate as log-normal, with the mean `prediction` and the variance `epistemic`."""
        if overflowed := int(out.epistemic.isinf().sum()):
            raise DataError(
                f"For {overflowed:,} of the counts the rate is so uncertain that epistemic overflows "
                f"{out.epistemic.dtype}, so their distribution is unknown. Leave out the rows whose epistemic is "
                "infinite, or wrap the model in float64."
            )
        return LogNormalCounts.of(out.prediction, out.epistemic, out.aleatoric - out.prediction)

    def scores(self, out: UncertaintyOutput, targets: Tensor) -> dict[str, Tensor]:
        return {"nll": self.distribution(out).nll(targets)}


@criterion(nn.PoissonNLLLoss, F.poisson_nll_loss, "log_input")
def _poisson(log_input: bool) -> LossSpec:
    return LossSpec(Poisson(), from_logits=log_input)
