"""The bootstrap that refits the last layer on cached features.

Refit the last layer on cached features, for all bootstrap members together.

A member's change Δ = W − Ŵ minimises Σᵢ wᵢ loss(outputsᵢ + Δ aᵢ) + ½δ‖Δ − ε‖², with its own ε ~ N(0, I/δ).
The search runs along the curvature's eigenvectors, scaled so that it is the identity: those of the whole Hessian if
that is small, and otherwise KFAC's. There a gradient's norm is about the distance to the minimum in posterior standard
deviations, whatever the scale of the features.

L-BFGS on many convex problems at once. `torch.optim.LBFGS` would make them share a line search.
"""

import functools
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.linalg import vecdot

from .._autodiff.head_jacobian import Linearised, join
from .._autodiff.last_layer import LastLayer, Weights, gibibytes
from .._core.fit import Fit
from .._core.method import with_tuned_loss
from .._core.predictive import split
from .._data.checks import OutputChecks
from .._data.data import Data, progress_bar
from .._data.sources import Indexed, rounded
from .._errors import DataError, TooLargeError
from .._laplace.curvatures import KFAC, DenseBasis, Full, KroneckerBasis
from .._laplace.engine import Gradients
from .._laplace.last_layer import HeadPosterior, HeadSolution, LaplaceFit
from .._laplace.prior import criterion_of_heads, least_passing, with_margin
from .._likelihoods.noise import fit_noise, mean_of, squared_residuals
from .._model.task import Task
from .._runtime import budgets
from .._runtime.budgets import chunks, require_free
from .._runtime.randomness import example_weights, generator
from .influence import ChangedHeads, draws_of_heads, head_gradients

HISTORY = 12

Objective = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""(points (m, K), which m problems they belong to) -> values (m,) and gradients (m, K)."""


def minimise(objective: Objective, start: Tensor, *, tolerance: float, steps: Iterable[int]) -> tuple[Tensor, Tensor]:
    """The minimisers (M, K), and each one's final gradient norm.

    Each step evaluates every unfinished problem once. One whose trial point is no better stays where it is and
    shortens its next step, so no problem waits for another's line search.
    """
    x = start.clone()
    value, gradient = objective(x, torch.arange(len(x), device=x.device))
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=HISTORY)
    length, scale = torch.ones_like(value), torch.ones_like(value)
    for _ in steps:
        (active,) = torch.where(gradient.norm(dim=1) > tolerance)
        if not len(active):
            break
        move = -length[:, None] * _inverse_hessian_times(gradient, history, scale)
        new_value, new_gradient = value.clone(), gradient.clone()
        new_value[active], new_gradient[active] = objective((x + move)[active], active)
        slope, new_slope = vecdot(gradient, move), vecdot(new_gradient, move)
        # Near the minimum the values differ by less than their rounding, but the slopes still tell.
        level = new_value <= value + 1e-12 * value.abs()
        better = (new_value <= value + 1e-4 * slope) | (level & (new_slope <= -0.9 * slope))
        accept = better & (gradient.norm(dim=1) > tolerance)
        change = torch.where(accept[:, None], new_gradient - gradient, 0)
        move = torch.where(accept[:, None], move, 0)
        bend = vecdot(move, change)
        history.append((move, change, torch.where(bend > 0, 1 / bend, 0)))
        scale = torch.where(bend > 0, bend / vecdot(change, change), scale)
        x, gradient, value = x + move, gradient + change, torch.where(accept, new_value, value)
        length = torch.where(accept, 1, length / 4)
    return x, gradient.norm(dim=1)


def _inverse_hessian_times(vector: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]], scale: Tensor) -> Tensor:
    """The two-loop recursion."""
    shares = []
    for move, change, inverse_bend in reversed(history):
        shares.append(inverse_bend * vecdot(move, vector))
        vector = vector.addcmul(shares[-1][:, None], change, value=-1)
    vector = scale[:, None] * vector
    for move, change, inverse_bend in history:
        vector = vector.addcmul((shares.pop() - inverse_bend * vecdot(change, vector))[:, None], move)
    return vector


MAX_STEPS = 3000
_TOLERANCE = 1e-5
_GOOD_ENOUGH = 1e-2  # if the steps run out
_ROUGH = 1e-2  # in each weight, on average
_STEPS_SAVED = 50


def peak_values(n_members: int, n_weights: int) -> int:
    """The float64 values that the heads and the solver need at most."""
    return n_members * n_weights + max(budgets.HEAD_SOLVER, _solver_values(n_weights))


def _solver_values(n_weights: int) -> int:
    return (2 * HISTORY + 10) * n_weights


def column_prior_scales(weights: Tensor, jacobian: Tensor) -> tuple[Tensor, float]:
    """A regression's prior scale for weights (K,) with a Jacobian (P, C, K), and ‖θ‖² on that scale.

    The weights that feed one output alone share a scale, as a row of a linear layer does, and the rest share another.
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


def _by_column(field: Tensor, dtype: torch.dtype) -> Tensor:
    """With the positions last in memory, as the members' outputs have them."""
    return field.movedim(0, -1).to(dtype, memory_format=torch.contiguous_format).contiguous().movedim(-1, 0)


class _Rotation:
    """Between weights (m, Z, D) and their coordinates along the eigenvectors."""

    def __init__(self, basis: DenseBasis | KroneckerBasis, *, on_features: bool):
        """With `on_features`, KFAC's V goes on the features, and what is called the weights is W V."""
        self._basis, self._on_features = basis, on_features

    def features(self, features: Tensor) -> Tensor:
        basis = self._basis
        return features @ basis.features if self._on_features and isinstance(basis, KroneckerBasis) else features

    def coordinates(self, weights: Tensor) -> Tensor:
        basis = self._basis
        if isinstance(basis, DenseBasis):
            return weights.flatten(1) @ basis.vectors.flatten(0, 1)
        rotated = weights if self._on_features else weights @ basis.features
        return (rotated if basis.preactivations is None else basis.preactivations.T @ rotated).flatten(1)

    def weights(self, coordinates: Tensor) -> Tensor:
        basis = self._basis
        if isinstance(basis, DenseBasis):
            return torch.einsum("mk,zdk->mzd", coordinates, basis.vectors)
        rotated = coordinates.unflatten(1, (-1, len(basis.features)))
        rotated = rotated if basis.preactivations is None else basis.preactivations @ rotated
        return rotated if self._on_features else rotated @ basis.features.T


@dataclass(frozen=True)
class HeadProblem:
    rows: Linearised
    examples: Tensor
    """The example that each position belongs to, numbered from 0."""
    task: Task
    solution: HeadSolution
    weights: str
    seed: int
    mass: Tensor | None
    """How often each position counts before any resampling, if not once."""
    rough: bool
    """Only the members' spread will be used, so a large head need not converge to the last digits."""

    def solve(self, members: Sequence[int], n_members: int, steps: Callable[[], Iterable[int]]) -> Tensor:
        """The Δ of these members out of `n_members`, (M, Z, D)."""
        posterior = self._whole_posterior(n_members) or self.solution.posterior
        cost = _solver_values(posterior.variances.numel()) + len(self.rows)
        groups = chunks(len(members), cost=cost, budget=budgets.HEAD_SOLVER)
        return torch.cat([self._solve(members[group], posterior, steps()) for group in groups])

    def _whole_posterior(self, n_members: int) -> HeadPosterior | None:
        """Its sum costs as much as Z·D / 2M steps, and it saves most of them."""
        solution, prior_scale, n_features = (
            self.solution,
            self.solution.posterior.prior_scale,
            self.rows.features.shape[1],
        )
        if n_features == 1 or len(prior_scale) * n_features > min(
            budgets.DENSE_PRECONDITIONER, _STEPS_SAVED * 2 * n_members
        ):
            return None
        curvature = Full(len(prior_scale), n_features, prior_scale.device)
        for part in chunks(len(self.rows), cost=self.rows.width):
            rows = self.rows[part].map(Tensor.double)
            curvature.add(solution.posterior.features(rows.features), rows.hessian(self.task.loss, solution.noise))
        values, basis = curvature.eigen(prior_scale)
        variances = 1 / (values + (solution.precision or 1e-12 * float(values.max()) + 1e-30))
        return replace(solution.posterior, basis=basis, variances=variances)

    def _weighted_loss(self, rows: Linearised, part: slice, outputs: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """For members' outputs (M, P, C) and weights (M, P): each one's loss, and its gradient in the outputs."""
        assert rows.targets is not None
        if self.task.tuning is None or self.task.tuning.refits:
            loss, slope = self.task.loss.value_and_gradient(outputs, rows.targets, rows.noise(self.solution.noise))
            return (weight * loss).sum(1), slope * weight[..., None]
        (gradient, curvature), moved = (field[part] for field in self._quadratic), outputs - rows.outputs
        mass = 1 if self.mass is None else self.mass[part, None]
        pull, bend = (weight[..., None] - mass) * gradient, mass * curvature * moved
        return (moved * (pull + bend / 2)).sum((1, 2)), pull + bend

    @cached_property
    def _quadratic(self) -> tuple[Tensor, Tensor]:
        """A loss that cannot be refitted stands as its gradient and its curvature at the trained weights."""
        assert self.rows.targets is not None
        outputs, targets, noise = self.rows.outputs.double(), self.rows.targets.double(), self.solution.noise
        curvature = self.task.loss.hessian(outputs, targets, noise).diagonal() * ~targets.isnan()
        return self.task.loss.value_and_gradient(outputs, targets, noise)[1], curvature

    def _solve(self, members: Sequence[int], posterior: HeadPosterior, steps: Iterable[int]) -> Tensor:
        delta, basis = self.solution.precision, posterior.basis
        assert isinstance(basis, DenseBasis | KroneckerBasis)
        std, prior_scale, n_examples = (
            posterior.variances.sqrt().flatten(),
            posterior.prior_scale[:, None],
            int(self.examples.max()) + 1,
        )
        weights = std.new_empty(len(members), len(self.rows))
        for row, member in zip(weights, members, strict=True):
            row.copy_(example_weights(self.weights, n_examples, self.seed, member).to(row)[self.examples])
        weights *= 1 if self.mass is None else self.mass
        shape, plain = (len(prior_scale), self.rows.features.shape[1]), _Rotation(basis, on_features=False)
        normal = [torch.randn(shape, generator=generator(self.seed, "centre", m), device="cpu") for m in members]
        centres = plain.coordinates(torch.stack(normal).to(std) * (delta**-0.5 if delta else 0))
        rotation = _Rotation(basis, on_features=len(self.rows) < len(members) * len(prior_scale))
        rough = self.rough and len(std) > budgets.PRECISE_HEAD
        # A rough search can do with float32 products, but not with the TF32 that an accelerator may make of them.
        dtype = self.rows.outputs.dtype if rough and std.is_cpu else torch.float64

        def objective(points: Tensor, which: Tensor) -> tuple[Tensor, Tensor]:
            offset, change = std * points - centres[which], prior_scale * rotation.weights(std * points)
            value, gradient = delta / 2 * offset.square().sum(1), change.new_zeros(change.shape)
            change, budget = change.to(dtype), budgets.CHUNK if rough else budgets.SMALL_CHUNK
            for part in chunks(len(self.rows), cost=len(which) * len(prior_scale), budget=budget):
                features = rotation.features(posterior.features(self.rows.features[part].double()))
                rows = replace(self.rows[part], features=features).map(lambda field: _by_column(field, dtype))
                loss, slope = self._weighted_loss(rows, part, rows.shifted(change), weights[which, part].to(dtype))
                value += loss
                gradient += rows.vjp(slope).mT.to(dtype) @ rows.features
            return value, std * (rotation.coordinates(prior_scale * gradient) + delta * offset)

        start = std.new_zeros(len(members), len(std))
        tolerance = _ROUGH * len(std) ** 0.5 if rough else _TOLERANCE
        points, remaining = minimise(objective, start, tolerance=tolerance, steps=steps)
        if not delta and not self.task.likelihood.in_target_units:
            # With no prior, a loss that does not rise when the step is doubled has its minimum at infinity.
            everyone = torch.arange(len(members), device=points.device)
            if (objective(2 * points, everyone)[0] <= objective(points, everyone)[0]).any():
                raise DataError(
                    "With prior_precision=0 the best head is infinite, because the features separate the classes. "
                    "Leave prior_precision automatic, or pass a positive one."
                )
        if not (remaining <= max(tolerance, _GOOD_ENOUGH)).all():
            raise DataError(
                f"The bootstrap heads did not converge in {MAX_STEPS} steps with a prior precision of {delta:.3g}. "
                "Pass a larger prior_precision."
            )
        return posterior.weights(plain.weights(std * points))


class HeadBootstrap(ChangedHeads):
    assumes_noise = True

    @property
    def refits(self) -> bool:
        return self.options["prior_precision"] is not None

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        task = with_tuned_loss(self, task, data, local=False)
        layer, weights = LastLayer.find(self.model, self.runner, task, data, dense_gib=self.options["max_memory_gib"])
        noise, spare = self.given_noise(task), self._spare_memory(*weights.matrix.shape)
        held_out, _ = layer.held_out_rows(validation, self.seed)
        rows, owners, mass, size = self._cache(layer, data, spare)
        indices, examples = owners.unique(return_inverse=True)
        epoch = rows if mass is None else rows[torch.repeat_interleave(rounded(mass.cpu(), None))]
        judged = epoch if held_out is None else held_out
        solution = self._laplace(layer, weights, epoch, held_out)
        automatic = self.options["prior_precision"] is None
        problem = HeadProblem(rows, examples, task, solution, self.options["weights"], self.seed, mass, automatic)
        count = self.options["n_members"]

        def solve(members: Sequence[int]) -> list[Tensor]:
            steps = functools.partial(
                progress_bar, range(MAX_STEPS), data.progress, desc="heads", unit="step", total=math.inf
            )
            return list(problem.solve(members, count, steps).to(rows.outputs.dtype))

        changes = torch.stack(data.ranks.divided("the heads", range(count), solve))
        if automatic:
            changes = _centred(changes, epoch, task, solution.noise)
        if task.likelihood.fits_noise and noise is None:
            assert judged.targets is not None
            out = split(draws_of_heads(judged, changes), task.likelihood, solution.noise)
            noise = fit_noise(squared_residuals(out.prediction, judged.targets), out.epistemic)
        present = indices.new_zeros(size, dtype=torch.bool).index_fill_(0, indices, True)
        tensors = {"changes": changes, "precision": solution.row_precisions, "examples": present}
        return Fit(task, noise, tensors, {"last_layer": layer.spec})

    def _laplace(
        self, layer: LastLayer, weights: Weights, rows: Linearised, held_out: Linearised | None
    ) -> HeadSolution:
        """It gives the prior, the noise that the refits assume, and their coordinates."""
        task, noise, prior_scale = layer.task, self.given_noise(layer.task), None
        if not layer.heads and task.likelihood.fits_noise and noise is None:  # here a weight may feed several outputs
            judged = rows if held_out is None else held_out
            assert judged.targets is not None
            noise = mean_of(squared_residuals(judged.outputs, judged.targets))
        if not layer.heads and task.likelihood.in_target_units and self.options["prior_precision"] is None:
            prior_scale = column_prior_scales(weights.matrix[:, 0], rows.post_head)
        laplace = LaplaceFit(KFAC, weights.matrix, task, noise)
        laplace.add(rows)
        prior = self.options["prior_precision"]
        return laplace.solve(
            prior, biased=weights.biased, training=rows, held_out=held_out, prior_scale=prior_scale, shrunk_later=True
        )

    def gradients(self, fit: Fit, data: Data) -> Gradients:
        return head_gradients(self, fit, data)

    def _spare_memory(self, n_preactivations: int, n_features: int) -> float:
        """The GiB left for cached features."""
        count, limit = self.options["n_members"], self.options["max_memory_gib"]
        fixed = gibibytes(
            KFAC.peak_values(n_preactivations, n_features) + peak_values(0, n_preactivations * n_features)
        )
        each = gibibytes(n_preactivations * n_features)
        if (needed := fixed + count * each) > limit:
            fitting = int(0.9 * (limit - fixed) / each)
            smaller = f"n_members={fitting}" if fitting >= 2 else "LaplaceWrapper"
            raise TooLargeError(
                f"Fitting {count} heads of {n_preactivations} × {n_features} weights needs {needed:,.2f} GiB, and "
                f"the limit is {limit:g}. Use {smaller}, or a larger max_memory_gib."
            )
        what = f"Fitting {count} heads of {n_preactivations} × {n_features} weights"
        require_free(
            (needed - gibibytes(peak_values(0, 0))) * 2**30,
            self.device,
            what,
            "Use fewer n_members, or LaplaceWrapper.",
        )
        return limit - needed

    def _cache(self, layer: LastLayer, data: Data, spare: float) -> tuple[Linearised, Tensor, Tensor | None, int]:
        """All ranks' labelled positions, their examples' indices, how often each counts, and the number of indices."""
        once, times = data.each_once()
        parts, owners, seen, held, expected = [], [], 0, 0.0, once.size
        checks = OutputChecks(layer.task, once)
        for rows, keep, batch in layer.labelled_rows(once, checks):
            examples = torch.arange(seen, seen + len(keep), device="cpu") if batch.examples is None else batch.examples
            owners.append(examples.to(keep.device)[:, None].expand_as(keep)[keep])
            parts.append(rows)
            seen += len(keep)
            held += 2 * len(rows) * rows.width * rows.outputs.element_size() / 2**30  # joining copies them once
            # Where an example is one position, the first batch tells the size of all.
            total = max(seen, expected or 0) if keep.shape[1] == 1 and keep.all() else seen
            self._require_cache(held * total / seen, spare, total, known=total == expected, whole=len(parts) == 1)
        data.kept = checks.finish()  # TRANSITIONAL
        own = len(once.examples()) if isinstance(once.source, Indexed) else seen, held, times is not None
        sizes, needs, repeated = zip(*data.ranks.gather("the cache's size", own), strict=True)
        self._require_cache(sum(needs), spare, sum(sizes), known=True)
        local = []
        if parts:
            index = torch.cat(owners)
            mass = index.new_ones(len(index), dtype=torch.float64) if times is None else times.to(index.device)[index]
            local.append((join(parts), index + sum(sizes[: data.ranks.rank]), mass))
            parts.clear()
        cached, indices, masses = zip(*data.ranks.joined("the features", local), strict=True)
        return join(cached), torch.cat(indices), torch.cat(masses) if any(repeated) else None, sum(sizes)

    def _require_cache(self, needed: float, spare: float, examples: int, *, known: bool, whole: bool = False) -> None:
        """`whole`: none of what is `needed` is held yet, or next to none."""
        if needed > spare:
            limit = self.options["max_memory_gib"]
            raise TooLargeError(
                f"With the cached features of {examples:,} examples, fit needs {limit - spare + needed:,.2f} GiB"
                f"{'' if known else ' or more'}, and the limit is {limit:g}. "
                'Use method="influence", which caches nothing, or a larger max_memory_gib.'
            )
        if whole:
            what = f"Caching the features of {examples:,} examples"
            require_free(needed * 2**30, self.device, what, 'Use method="influence", which caches nothing.')


def _centred(changes: Tensor, rows: Linearised, task: Task, noise: Tensor) -> Tensor:
    """The members around the trained weights, shrunk towards them until they pass the guard.

    The trained weights carry what a refit cannot see: weight decay, class weights, a robust loss, other rows.
    """
    spread = changes.double() - changes.double().mean(0)

    def guard_criterion(factor: float) -> float:
        return criterion_of_heads(rows, len(rows), spread / factor**0.5, task.likelihood, noise)

    factor = with_margin(least_passing(guard_criterion, 1.0, 1.0), 1.0, task.likelihood)
    return (spread / factor**0.5).to(changes.dtype)
