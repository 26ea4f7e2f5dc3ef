"""What a model's outputs mean, and those outputs in the library's flat shapes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._errors import ModelError, OptionError
from .._kernel.layout import Layout
from .._kernel.terms import Family, statistics_dtype
from .._likelihoods.criteria import Meaning
from .._likelihoods.gaussian import VARIANCES
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.loss import Loss
from .._likelihoods.tuning import TunedLoss, Tuning
from .._runtime import registry
from .outputs import Returned

_FLAGS = ("whole_rows", "shared_variance")  # stored only where they are set


@dataclass(frozen=True)
class FlatOutputs:
    """A model's output as logits or regression means, (P, C), or draws of them, (draws, P, C)."""

    layout: Layout
    outputs: Tensor
    variance: Tensor | None
    """The noise that a heteroscedastic model predicts, shaped as `outputs`."""
    partial: bool = False
    """These are only some of the draws: the next reading has more, of the same rows."""

    @property
    def noise(self) -> Tensor:
        """For a loss in training: the model's own, or 1."""
        return self.outputs.new_ones(()) if self.variance is None else self.variance


def stack(readings: Sequence[FlatOutputs]) -> FlatOutputs:
    """Readings of the same rows as one, along a draws axis that is added unless they have one."""
    join = torch.stack if readings[0].outputs.ndim == 2 else torch.cat
    variances = [reading.variance for reading in readings if reading.variance is not None]
    return FlatOutputs(readings[0].layout, join([r.outputs for r in readings]), join(variances) if variances else None)


@dataclass(frozen=True)
class Task:
    likelihood: Likelihood
    class_dim: int | None
    """Counted from the end. `None`: each element of the output stands alone."""
    n_outputs: int
    next_token: bool = False
    """The output at one position predicts the label at the next."""
    guessed: bool = False
    """The task was inferred from the values of the first targets, so later ones can overturn it."""
    declared: Meaning = Meaning()
    """What the wrapper's options say. It may hold the user's function, so it is never stored or sent."""
    tuning: Tuning | None = None
    whole_rows: bool = False
    """As in `Layout`."""
    shared_variance: bool = False
    """The model's variance has no row axis."""

    @property
    def family(self) -> Family:
        return self.likelihood.family

    @property
    def from_logits(self) -> bool:
        return self.declared.from_logits

    @property
    def rank(self) -> int:
        """Of the loss's Hessian at one position."""
        return self.likelihood.rank(self.n_outputs)

    @cached_property
    def loss(self) -> Loss:
        own = self.declared.loss or self.likelihood
        return own if self.tuning is None else TunedLoss(own, self.likelihood, self.tuning)

    @property
    def loss_is_nll(self) -> bool:
        return self.declared.loss is None and self.likelihood.smooth

    def stored(self) -> dict[str, Any]:
        own = {"name": self.likelihood.name, "config": self.likelihood.config(), "from_logits": self.from_logits}
        shape = {"class_dim": self.class_dim, "n_outputs": self.n_outputs, "next_token": self.next_token}
        flags = {name: True for name in _FLAGS if getattr(self, name)}
        return own | shape | {"guessed": self.guessed} | flags

    @classmethod
    def restored(cls, stored: dict[str, Any], declared: Meaning) -> "Task":
        stated, name = declared.likelihood, stored["name"]
        kind = type(stated) if stated and stated.name == name else registry.lookup("likelihood", name)
        likelihood = kind(**stored.get("config", {}))
        if not isinstance(likelihood, type(stated or likelihood)) or stored["from_logits"] != declared.from_logits:
            raise OptionError(
                f"The saved fit is for task={name!r} with from_logits={stored['from_logits']}, and this wrapper's "
                "loss is not. Build the wrapper as it was when it was saved."
            )
        return cls(
            likelihood,
            stored["class_dim"],
            stored["n_outputs"],
            stored["next_token"],
            stored["guessed"],
            declared,
            **{name: stored[name] for name in _FLAGS if name in stored},
        )

    def layout(self, shape: torch.Size) -> Layout:
        axis = self.class_dim
        if self.whole_rows:
            if (layout := Layout(tuple(shape), axis, whole_rows=True)).n_outputs != self.n_outputs:
                raise ModelError(
                    f"The model returned shape {tuple(shape)}, where {self.n_outputs} outputs for each row were "
                    "expected. Pass inputs like those of fit, or class_dim if only one axis has a fixed size."
                )
            return layout
        varies = self.likelihood.classes_vary or (self.family is not Family.MOMENTS and len(shape) == 2 and axis == -1)
        if axis is not None and not varies and (len(shape) < -axis or shape[axis] != self.n_outputs):
            raise ModelError(
                f"The model returned shape {tuple(shape)}, where {self.n_outputs} outputs on axis {axis} were "
                "expected. Pass inputs like those of fit or of the first call, with a batch axis."
            )
        return Layout(tuple(shape), axis)

    def logits(self, returned: Returned) -> Tensor:
        """In the model's own shape."""
        output, activation = returned.output, returned.activation
        if self.from_logits:
            return output
        if activation is not None and activation.kind == self.likelihood.activation:
            return activation.logits()
        return self.likelihood.link(output.to(statistics_dtype(output.dtype)))

    def read(self, returned: Returned) -> FlatOutputs:
        logits = self.logits(returned)
        layout = self.layout(logits.shape)
        outputs = layout.flatten(logits).to(statistics_dtype(logits.dtype))
        if not self.likelihood.predicts_noise:
            return FlatOutputs(layout, outputs, None)
        second = layout.flatten(self._broadcast(returned.second, logits)).to(outputs.dtype)
        variance = VARIANCES[self.declared.variance or "variance"][0](second)
        if least := self.declared.least_variance:  # which torch's criterion leaves out of the gradient
            variance = variance + (variance.clamp(min=least) - variance).detach()
        return FlatOutputs(layout, outputs, variance)

    def _broadcast(self, second: Tensor | None, mean: Tensor) -> Tensor:
        """The variance in the mean's shape. As in `nn.GaussianNLLLoss`, it may lack the mean's last axis."""
        if second is not None:
            if second.numel() == mean.numel():
                return second.reshape(mean.shape)
            spread = second[..., None] if not self.shared_variance and second.shape == mean.shape[:-1] else second
            sizes = zip(reversed(spread.shape), reversed(mean.shape), strict=False)
            if spread.ndim <= mean.ndim and all(size in (1, wanted) for size, wanted in sizes):
                return spread.expand(mean.shape)
        got = "no variance" if second is None else f"a variance of shape {tuple(second.shape)}"
        raise ModelError(
            'task="heteroscedastic" needs (mean, variance), where the variance broadcasts to the mean, but the model '
            f"returned a mean of shape {tuple(mean.shape)} and {got}. Pass output_fn to return that pair, such as "
            "output_fn=lambda out: out.chunk(2, -1)."
        )

    def check_scale(self, returned: Returned) -> None:
        """Refuse probabilities passed as logits, the reverse, and a variance that is not one."""
        second, meant = returned.second, self.declared.variance or "variance"
        if returned.likelihood is not None and (meant != "variance" or not self.from_logits):
            raise OptionError(
                "The model returns a distribution, which says what its parameters mean. Leave out variance, "
                "from_logits, and a loss that takes probabilities or rates."
            )
        if self.likelihood.predicts_noise and meant != "log" and second is not None and (second <= 0).any():
            raise ModelError(
                f"The model's {meant} must be positive, but it reaches {second.min():.3g}. "
                'For a log variance, pass variance="log".'
            )
        values = self.layout(returned.output.shape).flatten(returned.output.detach())
        missing = values.isnan().any(-1)
        values = values[~missing] if missing.any() else values
        self.likelihood.check_outputs(values, from_logits=self.from_logits, activated=returned.activation is not None)
        if self.declared.normalised and (values.float().logsumexp(-1).abs() > 0.05).any():
            raise ModelError(
                "nn.NLLLoss needs log-probabilities, and the model's outputs are not. For logits, pass "
                "loss=nn.CrossEntropyLoss()."
            )
