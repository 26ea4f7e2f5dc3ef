"""Labels that are each 0 or 1, or a fraction between. The outputs are their logits."""

import json
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._errors import ModelError
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput, with_fields
from .._kernel.terms import Family
from .criteria import Meaning, criterion
from .hessians import RankOneHessian
from .labels import Labels, OutputWeights
from .likelihood import Likelihood
from .loss import Loss


class Bernoulli(Labels, abstract=True):
    """One label or several, as the outputs' shape says."""

    name = "binary or multilabel"
    family = Family.BERNOULLI
    activation = "sigmoid"

    def value_and_gradient(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
        missing = targets.isnan()
        own, y = outputs.masked_fill(missing, 0), targets.masked_fill(missing, 0.5)
        return ((1 - y) * own - F.logsigmoid(own)).masked_fill(missing, 0).sum(-1), own.sigmoid() - y

    def hessian(self, outputs: Tensor, targets: Tensor, noise: Tensor) -> RankOneHessian:
        return RankOneHessian.of_diagonal(outputs.sigmoid() * (-outputs).sigmoid())

    def mean(self, outputs: Tensor) -> Tensor:
        return outputs.sigmoid()

    def link(self, mean: Tensor) -> Tensor:
        limits = torch.finfo(mean.dtype)
        return mean.clamp(limits.tiny, 1 - limits.eps).logit()

    def for_outputs(self, layout: Layout, *, labelled: bool) -> Likelihood:
        return Binary() if layout.axis is None else Multilabel()

    def checked(self, targets: Tensor, name: str, *, guessed: bool) -> tuple[Tensor, Tensor]:
        self._require_fractions(targets[present := ~targets.isnan()], name, guessed)
        return targets, present.any(-1)

    def explains(self, targets: Tensor) -> bool:
        return bool(((targets == 0) | (targets == 1)).all())


class Binary(Bernoulli):
    summed_criterion = nn.BCEWithLogitsLoss

    def has_class_axis(self) -> bool:
        return False

    def for_outputs(self, layout: Layout, *, labelled: bool) -> Likelihood:
        if not labelled and layout.shape[1:] == (2,):
            raise ModelError(
                f'task="binary" is for a single logit, but the model returned shape {layout.shape}. '
                'Pass task="classification" for two classes, or task="multilabel" for two labels.'
            )
        return self


class Multilabel(Bernoulli):
    def for_outputs(self, layout: Layout, *, labelled: bool) -> Likelihood:
        return self

    def placed(self, out: UncertaintyOutput, layout: Layout) -> UncertaintyOutput:
        dense = layout.axis is not None and len(layout.shape) > 2
        return with_fields(out, task_config=f'{{"class_dim": {layout.axis}}}') if dense else out

    def layout_of(self, out: UncertaintyOutput) -> Layout:
        axis = json.loads(out.task_config).get("class_dim") if out.task_config else None
        return super().layout_of(out) if axis is None else Layout(tuple(out.prediction.shape), axis)


class WeightedBinaryCrossEntropy(Loss):
    """−weight (pos_weight · y log σ(z) + (1 − y) log σ(−z))"""

    scale_is_arbitrary = True

    def __init__(self, weight: Any, pos_weight: Any):
        self._weight, self._positive = OutputWeights("weight", weight), OutputWeights("pos_weight", pos_weight)

    def loss(self, outputs: Tensor, targets: Tensor) -> Tensor:
        positive = self._positive.like(outputs) * targets * F.logsigmoid(outputs)
        return -self._weight.like(outputs) * (positive + (1 - targets) * F.logsigmoid(-outputs))

    def require_suited(self, layout: Layout) -> None:
        for weights in (self._weight, self._positive):
            weights.require_suited(layout, broadcast=True)


@criterion(nn.BCEWithLogitsLoss, F.binary_cross_entropy_with_logits, "weight", "pos_weight")
def _with_logits(weight: Any, pos_weight: Any) -> Meaning:
    plain = weight is None and pos_weight is None
    return Meaning(Bernoulli(), None if plain else WeightedBinaryCrossEntropy(weight, pos_weight))


@criterion(nn.BCELoss, F.binary_cross_entropy, "weight")
def _with_probabilities(weight: Any) -> Meaning:
    return replace(_with_logits(weight, None), from_logits=False)
