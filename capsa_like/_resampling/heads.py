"""Refit the last layer on cached features, for all bootstrap members together.

A member's change Δ = W − Ŵ minimises Σᵢ wᵢ loss(outputsᵢ + Δ aᵢ) + ½δ‖Δ − ε‖², with its own ε ~ N(0, I/δ).
The search runs along KFAC's eigenvectors U ⊗ V, scaled so that its Hessian is the identity.
There a gradient's norm is about the distance to the minimum in posterior standard deviations, whatever the scale of
the features.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._curvature.kfac import KroneckerBasis
from .._curvature.laplace import Solution
from .._errors import DataError
from .._likelihoods import REGRESSION, TASKS
from .._linearised import Linearised
from .._output import chunks
from .._seeds import generator
from .lbfgs import HISTORY, minimise
from .weights import example_weights

MAX_STEPS = 3000
_TOLERANCE = 1e-5
_GOOD_ENOUGH = 1e-2  # if the steps run out
_SOLVER_VALUES = 2**26


def peak_values(n_members: int, n_weights: int) -> int:
    """The float64 values that the heads and the solver need at most."""
    return n_members * n_weights + max(_SOLVER_VALUES, _solver_values(n_weights))


def _solver_values(n_weights: int) -> int:
    return (2 * HISTORY + 10) * n_weights


def column_units(weights: Tensor, jacobian: Tensor) -> tuple[Tensor, float]:
    """Units for a regression's automatic prior on weights (K,) with a Jacobian (P, C, K), and ‖θ‖² in those units.

    The weights that feed one output alone share a unit, as a row of a linear layer does, and the rest share another.
    A weight with a constant slope is a bias, and counts as if the targets were centred.
    """
    low, high, slopes = (part.double() for part in (jacobian.amin(0), jacobian.amax(0), jacobian.mean(0)))
    feeds, n_outputs = (low != 0) | (high != 0), len(slopes)
    group = torch.where(feeds.sum(0) == 1, feeds.int().argmax(0), n_outputs)
    members = group == torch.arange(n_outputs + 1, device=group.device)[:, None]  # (C + 1, K)
    constant = (high - low <= 1e-4 * slopes.abs()).all(0)
    varying = members * (weights.double() * ~constant)
    gain = (slopes.abs() * members[:-1] * constant).amax(1)
    squares = varying.square().sum(1)
    squares[:-1] += torch.where(gain > 0, (slopes * varying[:-1]).sum(1) / gain, 0).square()
    return torch.where(squares > 0, squares.sqrt(), 1)[group], float((squares > 0).sum())


@dataclass(frozen=True)
class HeadProblem:
    rows: Linearised
    examples: Tensor
    """The example that each position belongs to, numbered from 0."""
    task: str
    solution: Solution
    weights: str
    seed: int

    def solve(self, n_members: int, steps: Callable[[], Iterable[int]]) -> Tensor:
        """Each member's Δ, (M, Z, D)."""
        cost = _solver_values(self.solution.posterior.variances.numel()) + len(self.rows)
        groups = chunks(n_members, cost=cost, budget=_SOLVER_VALUES)
        return torch.cat([self._solve(range(n_members)[group], steps()) for group in groups])

    def _solve(self, members: range, steps: Iterable[int]) -> Tensor:
        posterior, delta, likelihood = self.solution.posterior, self.solution.precision, TASKS[self.task]
        variances, units, basis = posterior.variances, posterior.units[:, None], posterior.basis
        assert isinstance(basis, KroneckerBasis)
        u, v, std, n_examples = basis.results, basis.features, variances.sqrt(), int(self.examples.max()) + 1
        weights = torch.stack([example_weights(self.weights, n_examples, self.seed, m) for m in members])
        weights = weights.to(variances.device)[:, self.examples]
        normal = [torch.randn(std.shape, generator=generator(self.seed, "centre", m), device="cpu") for m in members]
        centres = torch.stack(normal).to(variances) * (delta**-0.5 if delta else 0) @ v
        centres = centres if u is None else u.T @ centres
        few_rows = len(self.rows) < len(members) * len(units)  # then V costs less on the features than on the weights

        def rotated_change(points: Tensor) -> Tensor:
            """Δ V"""
            change = std * points.unflatten(1, std.shape)
            return units * (change if u is None else u @ change)

        def objective(points: Tensor, which: Tensor) -> tuple[Tensor, Tensor]:
            offset = std * points.unflatten(1, std.shape) - centres[which]
            change = rotated_change(points) if few_rows else rotated_change(points) @ v.T
            value, gradient = delta / 2 * offset.square().sum((1, 2)), torch.zeros_like(change)
            for part in chunks(len(self.rows), cost=len(which) * len(units), budget=2**18):
                rows, weight = self.rows[part].map(Tensor.double), weights[which, part]
                rows = replace(rows, features=rows.features @ v) if few_rows else rows
                assert rows.targets is not None
                loss, slope = likelihood.loss(rows.shifted(change), rows.targets, rows.noise(self.solution.noise))
                value += (weight * loss).sum(1)
                gradient += rows.pull(slope * weight[..., None]).mT @ rows.features
            gradient = units * (gradient if few_rows else gradient @ v)
            return value, (std * ((gradient if u is None else u.T @ gradient) + delta * offset)).flatten(1)

        start = variances.new_zeros(len(members), variances.numel())
        points, remaining = minimise(objective, start, tolerance=_TOLERANCE, steps=steps)
        if not delta and self.task not in REGRESSION:
            # With no prior, a loss that does not rise when the step is doubled has its minimum at infinity.
            everyone = torch.arange(len(members), device=points.device)
            if (objective(2 * points, everyone)[0] <= objective(points, everyone)[0]).any():
                raise DataError(
                    "With prior_precision=0 the best head is infinite, because the features separate the classes. "
                    "Leave prior_precision automatic, or pass a positive one."
                )
        if not (remaining <= _GOOD_ENOUGH).all():
            raise DataError(
                f"The bootstrap heads did not converge in {MAX_STEPS} steps with a prior precision of {delta:.3g}. "
                "Pass a larger prior_precision."
            )
        return rotated_change(points) @ v.T
