"""The bootstraps that need no retraining, and the one of them that is built on influence functions.

Member m counts example i with a random weight wᵢ of mean 1. In place of a refit, it takes one Newton step from the
trained weights:

    Δ = (H + δI)⁻¹ Σᵢ (wᵢ − 1) ∇ log pᵢ

H is the loss's Hessian, and δ the prior precision. A Laplace fit supplies (H + δI)⁻¹, and is kept as the fit's one
part, for attribution. The guard tests whether the steps keep the model's fit to its data: its criterion passes up to 1.

Shapes: M members, and a last layer with Z outputs and D features.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._autodiff.head_jacobian import Linearised
from .._autodiff.head_search import find_last_layer
from .._autodiff.last_layer import LastLayer, LastLayerSpec
from .._core.fit import Fit, FitResult
from .._core.method import Needs, check_data, with_tuned_loss
from .._core.predictive import ByPositions, Draws, RowGroup
from .._data.checks import NO_RESIDUALS
from .._data.data import Data
from .._errors import ModelError, TooLargeError, warn
from .._kernel.decomposition import statistics_dtype
from .._laplace.gradients import Gradients, NetworkGradients
from .._laplace.method import Laplace
from .._laplace.posterior import Posterior
from .._laplace.prior import least_passing, with_margin
from .._model.inputs import Inputs
from .._model.parameters import parameters_of, placement, select_parameters
from .._model.task import Task
from .._runtime.budgets import require_draws, require_free
from .._runtime.randomness import dataset_weights, generator
from .._runtime.state import stored
from .multi_pass import MemberMethod, MemberTensors, with_estimated_noise

_GUARDED_MEMBERS = 8  # `_with_guarded_prior` tries the steps of this many members
_RUINOUS_CRITERION = 50  # the guard's criterion at which the steps about double the model's loss


@stored("changed heads")
@dataclass(frozen=True)
class ChangedHeads:
    """Members that differ from the model in its last layer alone, so that they all share one pass."""

    last_layer: LastLayerSpec
    changes: Tensor
    """Each member's W − Ŵ, (M, Z, D)."""


@stored("post-hoc bootstrap")
@dataclass(frozen=True)
class BootstrapState:
    """What the head bootstrap and the influence bootstrap learn."""

    members: ChangedHeads | MemberTensors
    precision: Tensor
    """The prior's δ for each row of the last layer's weight, or for each block of other layers."""
    examples: Tensor | None
    """A mask of the data set's indices that have weights. `None` in a file from before it was saved."""


class PostHocBootstrap(MemberMethod):
    """Runs the members of a `BootstrapState`: changed heads in one pass, and any others as a `MemberMethod` does."""

    assumes_noise = True

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options, {"bootstrap": options["n_members"]})

    @property
    def refits(self) -> bool:
        return self.options["prior_precision"] is not None

    def laplace(self, prior_precision: float | None) -> Laplace:
        """Return the Laplace method that computes (H + δI)⁻¹ for these layers. It never predicts."""
        fixed = {"fisher": "sampled", "link": "probit", "n_samples": 2, "backend": "native"}
        return Laplace(self.model, {**self.options, **fixed, "prior_precision": prior_precision})

    def prior_precision(self, fit: Fit[BootstrapState]) -> Tensor:
        return fit.state.precision

    def last_layer(self, fit: Fit[BootstrapState]) -> LastLayerSpec | None:
        members = fit.state.members
        return members.last_layer if isinstance(members, ChangedHeads) else None

    def exposes_features(self, fit: Fit) -> bool:
        layer = self.last_layer(fit)
        return layer is not None and bool(layer.heads)

    def require_exportable(self, fit: Fit) -> None:
        layer = self.last_layer(fit)
        if layer is not None and not layer.heads:
            raise ModelError(
                "The model does not end in a linear layer, so each call needs a Jacobian, and cannot be exported. "
                "Use save and load, or an ensemble."
            )

    def predictive(self, inputs: Inputs, fit: Fit[BootstrapState]) -> Iterator[RowGroup]:
        members = fit.state.members
        if isinstance(members, MemberTensors):
            yield from super().predictive(inputs, fit)
            return
        layer = LastLayer.from_spec(self.model, self.runner, fit.task, members.last_layer)
        for captured in layer.captures(inputs, fit.sites if layer.heads else None):
            draws = draws_of_heads(captured.rows, members.changes)
            layer_outputs = captured.layer_outputs if layer.heads else None
            yield RowGroup(captured.layout, draws, layer_outputs, captured.rows.outputs)

    def sample(self, inputs: Inputs, fit: Fit[BootstrapState]) -> Tensor:
        members = fit.state.members
        if isinstance(members, MemberTensors):
            return super().sample(inputs, fit)
        groups = []
        for captured in LastLayer.from_spec(self.model, self.runner, fit.task, members.last_layer).captures(inputs):
            rows = captured.rows
            require_draws(len(members.changes), rows.outputs)
            groups.append(captured.layout.restore(rows.shifted(members.changes.to(rows.outputs.dtype))))
        return torch.cat(groups, 1)


def draws_of_heads(rows: Linearised, changes: Tensor) -> ByPositions:
    """Return the outputs under each of the last layer's `changes`, (M, Z, D), a few positions at a time."""
    changes = changes.to(rows.outputs.dtype)

    def draws_at(positions: slice) -> Draws:
        part = rows[positions]
        return Draws(part.shifted(changes), ["bootstrap"], part.variance)

    return ByPositions(draws_at, rows.positions, changes.shape[0] * changes.shape[1], device=rows.outputs.device)


class Influence(PostHocBootstrap):
    """The bootstrap in which one Newton step stands in for each refit."""

    needs = Needs(passes=2)

    def fit(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> FitResult[BootstrapState]:
        distinct, repeats = data.without_repeats()
        n_parameters = self._count_parameters(data)
        masks = data.ranks.gather("the examples", distinct.example_mask())
        dtype = statistics_dtype(placement(self.model)[1])
        self._require_memory(n_parameters, len(masks[data.ranks.rank]), dtype)
        validation_residuals = NO_RESIDUALS
        if validation is not None and (noise is not None or not task.likelihood.fits_noise):
            validation_residuals = check_data(self, task, validation)  # otherwise the pass for the noise checks it

        task = with_tuned_loss(self, task, data, local=False)
        prior = self.options["prior_precision"]
        laplace = self.laplace(prior)
        result = laplace.fit(task, data, validation=None, noise=noise)
        gradients = laplace.gradients(result.fit, data).sampling(self.seed, data)
        sums = gradients.weighted_sums(distinct, self._excess_weights(masks, data.ranks.rank, repeats, dtype))
        if prior is None:
            self._perturb_and_centre(result.fit.state.posterior, sums)
        laplace_fit = _with_guarded_prior(laplace, result.fit, gradients, sums, data)
        steps = laplace.gradients(laplace_fit, data).posterior.solve_in_place(sums)

        members: ChangedHeads | MemberTensors
        if isinstance(gradients, NetworkGradients):
            members = self.member_tensors(gradients.members(steps), task, data)
        else:
            layer = laplace.last_layer(laplace_fit)
            assert layer is not None
            members = ChangedHeads(layer, steps[0][:, 0].to(dtype))
        state = BootstrapState(members, laplace.prior_precision(laplace_fit), torch.cat(masks).to(self.device))
        fit = Fit(task, noise=noise, state=state, parts=(laplace_fit,))
        return with_estimated_noise(self, FitResult(fit, result.training, validation_residuals), data, validation)

    def _excess_weights(self, masks: list[Tensor], rank: int, repeats: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Return w − 1 for this rank's examples, (examples, M), times how often an epoch `repeats` each.

        `masks` marks each rank's examples. The weights are drawn for all ranks at once, so they ignore the sharding.
        """
        examples, start, count = torch.cat(masks), sum(map(len, masks[:rank])), len(masks[rank])
        excess = torch.empty(count, self.n_draws, dtype=dtype, device="cpu")
        for member in range(self.n_draws):
            weights = dataset_weights(self.options["weights"], examples, self.seed, member)
            excess[:, member] = weights[start : start + count] - 1
        if repeats is not None:
            excess[: len(repeats)] *= repeats[:, None]
        return excess

    def _perturb_and_centre(self, posterior: Posterior, sums: list[Tensor]) -> None:
        """Give each member's prior a random centre, and then subtract the members' mean, both in place.

        A model that fits its data perfectly has no gradients to reweight, so the centres are all of its spread.
        With the mean removed, the model stays the prediction.
        """
        source = generator(self.seed, "centres")

        def normal(like: Tensor) -> Tensor:
            return torch.randn(like.shape, generator=source, dtype=torch.float32, device="cpu").to(like)

        for member_sums in zip(*sums, strict=True):
            posterior.add_prior_pull(list(member_sums), normal)
        for block in sums:
            block -= block.mean(0)

    def _count_parameters(self, data: Data) -> int:
        layers = self.options["layers"]
        if layers == "last":
            names = find_last_layer(self.model, self.runner, data.preview()[0].inputs).parameters
        else:
            names = select_parameters(self.model, [""] if layers == "all" else layers)
        return sum(parameter.numel() for name, parameter in parameters_of(self.model).items() if name in names)

    def _require_memory(self, n_parameters: int, n_examples: int, dtype: torch.dtype) -> None:
        """Raise unless each member has room for its example weights, and for its step in float64 and in `dtype`."""
        limit = self.options["max_memory_gib"]
        member_gib = (dtype.itemsize * n_examples + (dtype.itemsize + 8) * n_parameters) / 2**30
        what = f"{self.n_draws:,} members of {n_parameters:,} parameters"
        if (needed := self.n_draws * member_gib) > limit:
            remedies = []
            if limit / member_gib >= 2:
                remedies.append(f"n_members={int(limit / member_gib)}")
            if self.options["layers"] != "last":
                remedies.append("fewer layers")
            raise TooLargeError(
                f"{what}, with weights for {n_examples:,} examples, need {needed:,.2f} GiB, and the limit is "
                f"{limit:g}. Use {' or '.join([*remedies, 'a larger max_memory_gib'])}."
            )
        require_free(needed * 2**30, self.device, f"A bootstrap of {what}", "Use fewer n_members, or fewer layers.")


def _with_guarded_prior(laplace: Laplace, fit: Fit, gradients: Gradients, sums: list[Tensor], data: Data) -> Fit:
    """Raise an automatic prior until the steps keep the model's fit to its data. A user's prior is only checked.

    An example that the model gets confidently wrong has a full gradient and almost no curvature, so a Newton step
    overshoots. A few steps are tried on the sample that `gradients` kept, each with its negative, so their mean is 0.
    """
    prior = laplace.options["prior_precision"]

    def criterion(factor: float) -> float:
        scaled = laplace.gradients(replace(fit, state=fit.state.with_scaled_prior(factor)), data)
        steps = scaled.posterior.solve([block[:_GUARDED_MEMBERS] for block in sums])
        return gradients.guard_criterion([torch.cat([step, -step]) for step in steps])

    if prior is None:
        factor = least_passing(criterion, floor=1.0, guess=1.0)
        if not isinstance(gradients, NetworkGradients):
            factor = with_margin(factor, floor=1.0, likelihood=fit.task.likelihood)
        return replace(fit, state=fit.state.with_scaled_prior(factor))
    if not criterion(1.0) <= _RUINOUS_CRITERION:  # NaN fails too
        warn(
            f"With prior_precision={prior:g} the Newton steps overshoot, and the members lose the model's fit to its "
            "training data. Pass a larger one, or leave it automatic."
        )
    return fit
