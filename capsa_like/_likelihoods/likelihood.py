"""`Likelihood`, the base of everything that depends on the kind of target, and how to find one by its task's name.

Nothing outside this folder branches on that name. Outputs and targets are flat, (P, C), for P positions (rows, tokens
or pixels) with C outputs each. A missing target is NaN.
"""

import functools
import inspect
import json
import math
from functools import cached_property
from statistics import NormalDist
from typing import Any, ClassVar, Literal, cast

import numpy as np
import torch
from torch import Tensor, nn

from .._errors import DataError, OptionError
from .._kernel.covariance import safe_sqrt
from .._kernel.decomposition import Family
from .._kernel.distributions import Distribution
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput, with_fields
from .._runtime import registry
from .loss import Loss, derivative

TaskName = Literal[
    "classification", "binary", "multilabel", "regression", "heteroscedastic", "count", "span", "embedding"
]
IGNORED = -100  # the target of a position whose label is missing
OUT_OF_SCOPE = -(2**30)
"""The target to give a row for which every answer is wrong, such as one of an unknown class.

`AbstentionRule` and `evaluate` count an answer to it as an error, and `ConformalRule` counts it as a miss. The other
rules and a wrapper's `validation` leave it out, and training data may not hold it. It is exact in int32 and float32.
A target of −100, by contrast, means only that the label is missing.

Example:
    ```python
    rows = torch.cat([x_new, x_new[:50] + 5])
    targets = torch.cat([y_new, torch.full((50,), capsa_like.OUT_OF_SCOPE)])
    print(capsa_like.AbstentionRule(max_error=0.15).fit(wrapped(rows), targets).summary())
    ```
"""
_HERMITE_NODES = 24


class Likelihood(Loss):
    """A kind of target: its distribution given the model's outputs. Pass an instance as a wrapper's `loss`.

    A subclass supplies `loss`, the negative log likelihood, and `moments`. Autograd gives the derivatives. If the mean
    is not the output itself, it supplies `link` too. Its constructor's arguments must be values that JSON can hold,
    kept under their own names: they are its `config`.

    Example:
        ```python
        class Exponential(capsa_like.extend.Likelihood):  # the outputs are log means
            def loss(self, outputs, targets):
                return outputs + targets * (-outputs).exp()

            def moments(self, outputs):
                return outputs.exp(), (2 * outputs).exp()

            def link(self, mean):
                return mean.log()

        line = nn.Linear(8, 1)
        waits = line(x).detach().exp() * torch.empty(600, 1).exponential_()
        print(capsa_like.LaplaceWrapper(line, loss=Exponential()).fit(x, waits)(x_new[:4]))
        ```
    """

    name: ClassVar[str]
    """A result's `task`. It is the class's name in lower case, unless that sets another."""
    unit: ClassVar[str] = "variance"
    family: ClassVar[Family] = Family.MOMENTS
    in_target_units: ClassVar[bool] = True
    """Whether the outputs are themselves the prediction, as they are without a `link`."""
    is_embedding = False
    """Whether the outputs are features, which predict no target."""
    fits_noise = False
    """Whether the targets have one noise variance for each output, which `fit` finds."""
    predicts_noise = False
    """Whether the model returns that variance, as the second of a pair."""
    predicts_the_mean = True
    """Whether an interval around the prediction says where the target lies."""
    has_distribution = False
    """Whether `distribution` gives one."""
    has_residual_shape = False
    """Whether that distribution takes its shape from the validation residuals."""
    min_target = -math.inf
    """The smallest possible target. No interval reaches below it."""
    couples_outputs = False
    """Whether a position's outputs have a meaning only together, as classes do."""
    classes_vary = False
    """Whether the classes are a row's tokens, so that their number follows the input."""
    activation: str | None = None
    """The function that ends a model which is wrapped with `from_logits=False`."""
    summed_criterion: type[nn.Module] | None = None
    """The matching criterion of torch, which BackPACK needs."""

    def __init_subclass__(cls, *, abstract: bool = False):
        cls.name = vars(cls).get("name", cls.__name__.lower())
        cls.in_target_units = cls.link is Likelihood.link
        if not abstract:
            registry.register("likelihood", cls.name, cls)

    def moments(self, outputs: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and the variance of the target, both shaped as the outputs.

        Args:
            outputs: the model's outputs.
        """
        raise NotImplementedError

    def link(self, mean: Tensor) -> Tensor:
        """The outputs whose target has this mean. A result's `logits` come from it.

        Args:
            mean: the first of the `moments`.
        """
        return mean

    def check(self, targets: Tensor) -> None:
        """Raises a `ValueError` for targets that cannot occur. By default, all can.

        Args:
            targets: a vector of targets, without the missing ones.
        """

    def config(self) -> dict[str, Any]:
        """Return the constructor's arguments, from the attributes of the same names."""
        names = _argument_names(cast(Any, type(self)))
        if absent := [name for name in names if not hasattr(self, name)]:
            raise OptionError(f"{type(self).__name__} must keep its argument as self.{absent[0]}, to be saved with it.")
        return {name: getattr(self, name) for name in names}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Likelihood) and type(other) is type(self) and other.config() == self.config()

    def __hash__(self) -> int:
        return hash(self.name)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.config().items())})"

    # The predictive distribution

    def mean(self, outputs: Tensor) -> Tensor:
        return self.moments(outputs)[0]

    def moments_under(self, outputs: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return `moments`, given the noise variance that was fitted or predicted, if the likelihood has one."""
        return self.moments(outputs) if noise is None else (outputs, noise)

    def gaussian_moments(
        self, outputs: Tensor, variances: Tensor, noise: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return E μ(z), E σ²(z) and Var μ(z) for z ~ N(outputs, variances). A link takes Gauss-Hermite quadrature."""
        if self.in_target_units:
            return *self.moments_under(outputs, noise), variances
        rule = np.polynomial.hermite_e.hermegauss(_HERMITE_NODES)
        nodes, weights = (outputs.new_tensor(values)[:, None, None] for values in rule)
        weights = weights / weights.sum()
        centre = self.mean(outputs)
        means, noises = self.moments(outputs + nodes * safe_sqrt(variances))
        shift = (weights * (means - centre)).sum(0)
        return centre + shift, (weights * noises).sum(0), (weights * (means - centre - shift).square()).sum(0)

    def distribution(self, out: UncertaintyOutput) -> Distribution:
        """Return the distribution of a result's targets, in the model's own shape."""
        self.require_targets("A quantile, a cdf or a draw of targets")
        if self.family is not Family.MOMENTS:
            advice = "Its prediction holds the probabilities of the labels."
        elif self.predicts_the_mean:
            advice = "Its likelihood gives only a mean and a variance. For intervals, use ConformalRule."
        else:
            advice = "Its prediction holds the model's own quantiles. For intervals, use ConformalRule."
        raise OptionError(
            f"quantile, cdf and sample_targets are for regression and counts, but the task is {self.name!r}. {advice}"
        )

    def with_task(self, out: UncertaintyOutput) -> UncertaintyOutput:
        """Fill in the task of the kernel's result, and its `logits` where there is a link."""
        linked = self.family is Family.MOMENTS and not self.in_target_units
        logits = self.link(out.prediction) if linked else out.logits
        return with_fields(out, logits=logits, task=self.name, task_config=self.task_config)

    @cached_property
    def task_config(self) -> str:
        """The JSON that a result needs, besides the name, to find this likelihood again. It is usually empty."""
        stored = {"module": registry.home_of(type(self)), "config": self.config()}
        return json.dumps(stored) if any(stored.values()) else ""

    def rank(self, n_outputs: int) -> int:
        """Return the rank of the loss's Hessian at one position."""
        return n_outputs

    def sensitivities(self, outputs: Tensor) -> Tensor:
        """Return vectors u, (P, rank, C), such that a small change d in the outputs adds Σ (u·d)² to `epistemic`."""
        with torch.enable_grad():
            slopes = derivative(self.mean(leaf := outputs.detach().requires_grad_()), leaf)
        return torch.diag_embed(slopes)

    def residual_scale(self, outputs: Tensor) -> Tensor:
        """Return what the size of each position's residuals is proportional to."""
        return torch.ones_like(outputs)

    # The model's outputs

    def for_outputs(self, layout: Layout, *, labelled: bool) -> "Likelihood":
        """Return the form of this likelihood that suits outputs of this shape. Raise if none does."""
        return self

    def has_class_axis(self) -> bool:
        """Whether one axis may list a position's outputs. If not, every element is a position."""
        return True

    def check_outputs(self, outputs: Tensor, *, from_logits: bool, activated: bool) -> None:
        """Raise if the model's outputs cannot be this task's. `activated` says that a softmax or sigmoid made them."""
        if not from_logits:
            raise OptionError(f"from_logits=False is for probabilities, but the task is {self.name!r}. Leave it out.")
        linked = self.link(self.mean(outputs.double()))
        if (torch.isfinite(linked) & ~torch.isclose(linked, outputs.double(), rtol=1e-3, atol=1e-3)).any():
            raise OptionError(f"{type(self).__name__}.link must give the outputs back from the mean of its moments.")

    def must_be_finite(self, outputs: Tensor) -> Tensor:
        """Return the values that must be finite for outputs (..., C) to be valid."""
        return outputs

    def check_fit(self, outputs: Tensor, targets: Tensor, variance: Tensor | None, *, guessed: bool, raw: bool) -> None:
        """Raise or warn if a sample of the training data suggests that the outputs mean something else.

        `guessed` says that the task was inferred, and `raw` that the outputs are as the model returned them.
        """

    # The targets

    def require_targets(self, caller: str) -> None:
        """Raise if the task has no targets, and so no uncertainty about them, which `caller` needs."""

    def from_one_target(self, targets: Tensor, n_outputs: int, name: str) -> Tensor | None:
        """Expand one target for each position, (P,), to (P, C). Return `None` if the task takes no such targets."""
        return None

    def checked_targets(self, targets: Tensor, name: str, *, guessed: bool) -> tuple[Tensor, Tensor]:
        """Validate the targets of the batch called `name`. Return them, and which positions have any, (P,)."""
        try:
            self.check(targets[present := ~targets.isnan()])
        except ValueError as error:
            raise DataError(f"The targets of {name} do not suit task={self.name!r}. {error}") from error
        return targets, present.any(-1)

    # Scoring predictions

    def errors(self, prediction: Tensor, targets: Tensor) -> Tensor:
        """Return the error of each output, by which trained members are compared."""
        return (prediction - targets).square()

    def best_constants(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the constant predictions with the lowest mean and the lowest median of `errors`, both (C,)."""
        return targets.nanmean(0), targets.nanmedian(0).values

    def scores(self, out: UncertaintyOutput, targets: Tensor) -> dict[str, Tensor]:
        """Return named scores of a flat result, each (P, C). The first is a proper score: here the Gaussian NLL."""
        squared = (targets - out.prediction).square()
        nll = (squared / out.total + (2 * math.pi * out.total).log()) / 2
        return {"nll": nll, "coverage_95": (squared <= NormalDist().inv_cdf(0.975) ** 2 * out.total).to(nll.dtype)}

    def interval(self, out: UncertaintyOutput, coverage: float) -> tuple[Tensor, Tensor, Tensor]:
        """Return the two ends that a conformal interval starts from, and the variance that scales its widening."""
        return out.prediction, out.prediction, out.total

    def span(self, out: UncertaintyOutput, start: Any, end: Any, score: str) -> Tensor:
        """Implement `UncertaintyOutput.span`."""
        raise DataError(
            f"span needs one class for each token, (rows, tokens, classes), but this result has task={self.name!r} and "
            f"shape {tuple(out.prediction.shape)}. Index one row with a slice, as in out[:1]."
        )

    def with_layout(self, out: UncertaintyOutput, layout: Layout) -> UncertaintyOutput:
        """Record in the result whatever `layout_of` cannot tell from its shapes."""
        return out

    def layout_of(self, out: UncertaintyOutput) -> Layout:
        """Recover the layout of the outputs that a result was made from."""
        shape = tuple(out.prediction.shape)
        return Layout(shape, -1 if len(shape) == 2 else None)


def likelihood_named(task: str, task_config: str = "") -> Likelihood:
    """Build the likelihood that has this `name` and `task_config`."""
    if not task_config:
        return _built_in(task)
    stored = json.loads(task_config)
    return registry.lookup("likelihood", task, stored.get("module"))(**stored.get("config", {}))


def likelihood_of(out: UncertaintyOutput) -> Likelihood:
    return likelihood_named(out.task, out.task_config)


@functools.cache
def _built_in(task: str) -> Likelihood:
    """Return the shared instance of a built-in likelihood that takes no arguments."""
    kind = registry.lookup("likelihood", task)
    if needed := _argument_names(kind):
        raise OptionError(f"task={task!r} needs its {needed[0]}. Pass loss={task.title()}Loss({needed[0]}) instead.")
    return kind()


@functools.lru_cache(maxsize=64)
def _argument_names(kind: type) -> list[str]:
    return list(inspect.signature(kind).parameters)


def is_out_of_scope(targets: Tensor) -> Tensor:
    """Mark the targets that are `OUT_OF_SCOPE`. A narrow dtype has none: the code would become 0 or −∞ in it."""
    return targets == OUT_OF_SCOPE if targets.element_size() >= 4 else torch.zeros_like(targets, dtype=torch.bool)
