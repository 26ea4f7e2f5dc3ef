"""Features in extreme units, such as a Unix time or a dose in kilograms, as they would be in ordinary ones.

One prior for all weights presumes features of a like size. Features that have one are left as they are.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ..._runtime import registry

_LIMIT = 10.0


@registry.stored_as("shift", "scale")
@dataclass(frozen=True)
class Standard:
    """The standard features are (a − shift) · scale, both (D,). A shift needs a bias, which is last."""

    shift: Tensor
    scale: Tensor

    @classmethod
    def of(
        cls, mean: Tensor, mean_square: Tensor, weights: Tensor, *, biased: bool, shifts: bool, centres: bool
    ) -> "Standard | None":
        """Brings a feature's spread, and its weight against the spread of the pre-activations, down to `_LIMIT`.

        Its mean is brought to within that many standard deviations of 0, or to 0 if it `centres`. `None` if no
        feature needs any of this.
        """
        free = len(mean) - biased
        if not free:
            return None
        mean, size, slopes = mean[:free], mean_square[:free].sqrt(), weights[:, :free].abs()
        std = (size.square() - mean.square()).clamp(min=0).sqrt()
        size = std if biased and shifts else size
        effects = (slopes * size.to(slopes)).norm(dim=1, keepdim=True)
        slope = (slopes / torch.where(effects > 0, effects, torch.inf)).amax(0).double() * (size > 0)
        scale = (slope / _LIMIT).clamp(min=1) / (size / _LIMIT).clamp(min=1)
        reach = (_LIMIT * std).maximum(2 / scale) * (not centres)
        shift = (mean - mean.clamp(-reach, reach)) * (biased and shifts)
        if not shift.any() and (scale == 1).all():
            return None
        shift, scale = F.pad(shift, (0, biased)), F.pad(scale, (0, biased), value=1)
        return cls(shift.to(weights.dtype).double(), scale.to(weights.dtype).double())  # as they will be stored

    def features(self, features: Tensor) -> Tensor:
        """T a, along the last axis. It also takes a gradient in the weights to one in the standard weights."""
        return (features - self.shift * features[..., -1:]) * self.scale

    def weights(self, standard: Tensor) -> Tensor:
        """W = W′ T: the weights that do to the features what these do to the standard ones."""
        return _with_bias(standard * self.scale, -self.shift)

    def standard_weights(self, weights: Tensor) -> Tensor:
        return _with_bias(weights, self.shift) / self.scale

    def products(self, sums: Tensor) -> Tensor:
        """Σ aaᵀ, (..., D, D), for the standard features."""
        return self.features(self.features(sums).mT).mT


def _with_bias(weights: Tensor, shift: Tensor) -> Tensor:
    return torch.cat([weights[..., :-1], weights[..., -1:] + weights @ shift[:, None]], -1)
