"""The task of a model with no head. Its output is one vector for each row, and predicts no target."""

import torch
from torch import Tensor

from .._errors import OptionError
from .._kernel.output import UncertaintyOutput, with_fields
from .likelihood import Likelihood


class Embedding(Likelihood):
    """A result holds the embedding as its `prediction` and `logits`. It has no components, and NaN as uncertainty."""

    is_embedding = True
    predicts_the_mean = False

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        return outputs, torch.full_like(outputs, torch.nan)

    def with_task(self, out: UncertaintyOutput) -> UncertaintyOutput:
        unknown = out.total  # NaN, from `moments`
        return with_fields(super().with_task(out), epistemic=unknown, prediction_std=unknown, components={})

    def require_targets(self, caller: str) -> None:
        raise OptionError(
            f'{caller} needs a model that predicts a target, and under task="embedding" there is none, so a result has '
            "only prediction and novelty. Those come from wrap or NoveltyWrapper, and serve NoveltyRule, DriftMonitor "
            "and explain. For the rest, wrap the model with a trained head."
        )
