"""Quantiles of one real target, trained with the pinball loss (Koenker and Bassett, 1978)."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import torch
from torch import Tensor, nn

from .._errors import DataError, ModelError, OptionError, check_fraction
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput
from .._runtime import registry
from .criteria import LossSpec, criterion
from .likelihood import Likelihood


@registry.pickled
class QuantileLoss(nn.Module):
    """The mean pinball loss of a model with one output for each quantile. Train with it, and pass it as `loss`.

    Args:
        levels: the quantile that each output stands for, such as `[0.05, 0.5, 0.95]`.

    Example:
        ```python
        criterion, line = capsa_like.QuantileLoss([0.1, 0.5, 0.9]), nn.Linear(8, 3)
        targets = x[:, 0] + torch.randn(600)
        optimiser = torch.optim.Adam(line.parameters(), lr=0.05)
        for _ in range(100):
            optimiser.zero_grad()
            criterion(line(x), targets).backward()
            optimiser.step()

        quantiles = capsa_like.LaplaceWrapper(line, loss=criterion).fit(x, targets)(x_new[:1])
        print(quantiles.prediction, quantiles.epistemic.sqrt())  # each quantile, and its standard error
        ```

    References:
        Koenker and Bassett (1978), Regression Quantiles.
    """

    def __init__(self, levels: Sequence[float] | Tensor):
        super().__init__()
        values = np.ravel(levels.tolist() if isinstance(levels, Tensor) else levels).tolist()
        self.levels = [check_fraction("A quantile's level", level) for level in values]
        if not self.levels or len(set(self.levels)) < len(self.levels):
            raise OptionError(f"levels must name each output's quantile once, but it is {levels!r}.")

    def forward(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """The mean loss, as one number.

        Args:
            outputs: the predicted quantiles, shaped `(..., levels)`.
            targets: one for each prediction, shaped `(...)` or `(..., 1)`.
        """
        outputs = outputs[..., None] if len(self.levels) == 1 and outputs.shape[-1] != 1 else outputs
        if outputs.shape[-1] != len(self.levels) or targets.numel() * len(self.levels) != outputs.numel():
            raise DataError(
                f"QuantileLoss needs a last axis of {len(self.levels)} outputs and one target for each prediction, "
                f"but got shapes {tuple(outputs.shape)} and {tuple(targets.shape)}."
            )
        return _pinball(outputs, targets.reshape(*outputs.shape[:-1], 1), self.levels).mean()

    def extra_repr(self) -> str:
        return str(self.levels)


class Quantile(Likelihood):
    """One output for each of the `levels`, along the class axis `axis`.

    The target's variance is that of the Gaussian whose quantiles are closest. A single quantile takes a fitted noise.
    """

    smooth = False
    predicts_the_mean = False

    def __init__(self, levels: list[float], axis: int | None = None):
        self.levels, self.axis = levels, axis
        self.fits_noise = len(levels) == 1
        self.couples_outputs = len(levels) > 1

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return _pinball(outputs, targets, self.levels)

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs, self.residual_scale(outputs).square()

    def residual_scale(self, outputs: Tensor) -> Tensor:
        """Return the least-squares slope of the outputs on the standard normal's quantiles."""
        if self.fits_noise:
            return torch.ones_like(outputs)
        normal = np.array([NormalDist().inv_cdf(level) for level in self.levels])
        slope = outputs.new_tensor((normal - normal.mean()) / (len(normal) * normal.var()))
        return ((outputs - outputs[..., :1]) * slope).sum(-1, keepdim=True).abs().expand_as(outputs)

    def for_outputs(self, layout: Layout, *, labelled: bool) -> Likelihood:
        if layout.n_outputs != len(self.levels):
            raise ModelError(
                f"QuantileLoss has {len(self.levels)} levels, but the model returned shape {layout.shape}. It needs "
                "one output for each level: check those, and class_dim."
            )
        return Quantile(self.levels, layout.axis)

    def check_fit(self, outputs: Tensor, targets: Tensor, variance: Tensor | None, *, guessed: bool, raw: bool) -> None:
        """Raise if the shares of targets below the outputs match the levels, but in another order."""
        shares, levels = (targets < outputs).double().mean(0), outputs.new_tensor(self.levels)
        as_listed = (shares - levels).abs().max()
        reordered = (shares.sort().values - levels.sort().values).abs().max()
        if as_listed > 0.25 and reordered < 0.05:
            raise DataError(
                f"The outputs are the targets' quantiles at {[round(share, 2) for share in shares.tolist()]}, but "
                f"QuantileLoss has the levels {self.levels}. List them in the order of the outputs."
            )

    def from_one_target(self, targets: Tensor, n_outputs: int, name: str) -> Tensor:
        return targets[:, None].repeat(1, n_outputs)

    def errors(self, prediction: Tensor, targets: Tensor) -> Tensor:
        return self.loss(prediction, targets)

    def best_constants(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        best = targets[:, 0].nanquantile(targets.new_tensor(self.levels))
        return best, best

    def scores(self, out: UncertaintyOutput, targets: Tensor) -> dict[str, Tensor]:
        """Return the pinball loss, and for each level a score such as `below_0.05`, whose mean should be 0.05."""
        below = (targets <= out.prediction).to(targets.dtype)
        shares = {f"below_{level:g}": below[:, [k]].expand_as(below) for k, level in enumerate(self.levels)}
        return {"pinball": self.loss(out.prediction, targets)} | shares

    def interval(self, out: UncertaintyOutput, coverage: float) -> tuple[Tensor, Tensor, Tensor]:
        """Start from the two quantiles that are nearest to the interval's own (Romano, Patterson and Candès, 2019)."""
        if self.fits_noise:
            return out.prediction, out.prediction, torch.ones_like(out.total)
        order = sorted(range(len(self.levels)), key=self.levels.__getitem__)
        low = min(order[:-1], key=lambda k: abs(self.levels[k] - (1 - coverage) / 2))
        high = min(order[order.index(low) + 1 :], key=lambda k: abs(self.levels[k] - (1 + coverage) / 2))
        first, second = (out.prediction.narrow(self.axis or -1, k, 1) for k in (low, high))
        return first.minimum(second), first.maximum(second), torch.ones_like(first)

    def layout_of(self, out: UncertaintyOutput) -> Layout:
        return Layout(tuple(out.prediction.shape), self.axis)


def _pinball(outputs: Tensor, targets: Tensor, levels: list[float]) -> Tensor:
    """Return r (τ − [r < 0]) for the residuals r and the levels τ."""
    residuals = targets - outputs
    return residuals * (residuals.new_tensor(levels) - (residuals < 0).to(residuals.dtype))


@criterion(QuantileLoss, None, "levels")
def _quantiles(levels: list[float]) -> LossSpec:
    return LossSpec(Quantile(levels))
