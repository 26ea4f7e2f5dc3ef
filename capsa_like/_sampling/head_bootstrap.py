"""The bootstrap that refits the last layer on cached features, for all members together.

With features aᵢ, and its own example weights wᵢ and prior centre ε ~ N(0, I/δ), a member's Δ = W − Ŵ, (Z, D), minimises

    Σᵢ wᵢ loss(outputsᵢ + Δ aᵢ) + ½δ‖Δ − ε‖²

L-BFGS searches in whitened coordinates, in which the curvature is the identity: the full GGN if that is small, one
block for each class if there are many, and otherwise KFAC. There a gradient's norm is about the distance to the minimum
in posterior standard deviations, whatever the scale of the features.

Shapes count M members, P labelled positions, C outputs, and the layer's Z pre-activations and D features.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
from torch import Tensor
from torch.linalg import vecdot

from .._autodiff.head_jacobian import Linearised, concatenate_positions
from .._autodiff.last_layer import LastLayer, LastLayerWeights, gibibytes
from .._core.fit import Fit, FitResult
from .._core.method import with_tuned_loss
from .._core.predictive import split_uncertainty
from .._data.checks import OutputChecks, Residuals
from .._data.data import Data, progress_bar
from .._data.sources import Indexed, random_round
from .._errors import DataError, TooLargeError
from .._kernel.decomposition import Family
from .._laplace.curvatures import KFAC
from .._laplace.gradients import criterion_of_heads
from .._laplace.last_layer import HeadSolution, solve_on_rows
from .._laplace.posterior import Factor, eigh
from .._laplace.prior import least_passing, with_margin
from .._likelihoods.noise import fit_noise, mse_per_output, squared_residuals
from .._model.task import Task
from .._runtime import budgets
from .._runtime.budgets import Joiner, chunks, require_free
from .._runtime.randomness import example_weights, generator
from .influence import BootstrapState, ChangedHeads, PostHocBootstrap, draws_of_heads

MAX_STEPS = 3000
_HISTORY = 12  # the steps that L-BFGS remembers
_SOLVER_COPIES = 2 * _HISTORY + 10  # L-BFGS holds this many copies of a member's weights
_TOLERANCE = 1e-5  # the search stops when the gradient's norm is below this
_FINAL_TOLERANCE = 1e-2  # a norm below this is accepted once the steps have run out
_ROUGH_TOLERANCE = 1e-2  # the limit on the gradient's root mean square, where only the members' spread matters
_STEPS_SAVED_BY_FULL_GGN = 50
_MANY_CLASSES = 32  # from here on, the curvature's differences from class to class matter more than their coupling
_STACKED_ROWS = budgets.CpuChunk(384)  # rows of weights in one product, as a CPU is slow on tall, thin ones


@dataclass(frozen=True)
class FeatureCache:
    """The labelled positions of all ranks, with each example held once."""

    rows: Linearised
    indices: Tensor
    """The index in the data set of each position's example, (P,)."""
    repeats: Tensor | None
    """How often an epoch holds each position on average, (P,). `None` if that is always once."""
    dataset_size: int


class HeadBootstrap(PostHocBootstrap):
    """The bootstrap whose members are the last layer, refitted to convergence."""

    def fit(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> FitResult[BootstrapState]:
        task = with_tuned_loss(self, task, data, local=False)
        layer, weights = LastLayer.find(self.model, self.runner, task, data, dense_gib=self.options["max_memory_gib"])
        spare_gib = self._require_solver_memory(*weights.matrix.shape)
        held_out, validation_residuals = layer.held_out_rows(validation, self.seed)
        cache, training_residuals = self._cache_features(layer, data, spare_gib)
        epoch = cache.rows
        if cache.repeats is not None:
            epoch = epoch[torch.repeat_interleave(random_round(cache.repeats.cpu(), None))]

        solution = self._solve_laplace(layer, weights, epoch, held_out, noise)
        automatic = self.options["prior_precision"] is None
        problem = RefitProblem(cache, task, solution, self.options["weights"], self.seed, automatic, data.progress)
        solve = partial(problem.solve, n_members=self.n_draws)
        changes = torch.stack(data.ranks.map_sharded("the heads", range(self.n_draws), solve))
        if automatic:
            changes = _centre_and_shrink(changes, epoch, task, solution.noise)

        if task.likelihood.fits_noise and noise is None:
            rows = epoch if held_out is None else held_out
            assert rows.targets is not None
            out = split_uncertainty(draws_of_heads(rows, changes), task.likelihood, solution.noise)
            noise = fit_noise(squared_residuals(out.prediction, rows.targets), out.epistemic)
        examples = cache.indices.new_zeros(cache.dataset_size, dtype=torch.bool).index_fill_(0, cache.indices, True)
        state = BootstrapState(ChangedHeads(layer.spec, changes), solution.row_precisions, examples)
        return FitResult(Fit(task, noise=noise, state=state), training_residuals, validation_residuals)

    def _solve_laplace(
        self,
        layer: LastLayer,
        weights: LastLayerWeights,
        rows: Linearised,
        held_out: Linearised | None,
        noise: Tensor | None,
    ) -> HeadSolution:
        """Fit a KFAC Laplace, which gives the refits their prior, their noise and their coordinates.

        A last layer that is not linear has no `heads`. Its K weights are held as one column, (K, 1), with the constant
        feature 1, and `rows.post_head` is its whole Jacobian. Laplace finds a regression's noise and prior scale on the
        assumption that each row of weights feeds one output. That fails for such a layer, so they are found here.
        """
        task, prior, prior_scale = layer.task, self.options["prior_precision"], None
        if not layer.heads:
            if task.likelihood.fits_noise and noise is None:
                noise_rows = rows if held_out is None else held_out
                assert noise_rows.targets is not None
                noise = mse_per_output(squared_residuals(noise_rows.outputs, noise_rows.targets))
            if task.likelihood.in_target_units and prior is None:
                prior_scale = _prior_scale_of_nonlinear_layer(weights.matrix[:, 0], rows.post_head)
        return solve_on_rows(layer, weights, rows, held_out, prior=prior, noise=noise, prior_scale=prior_scale)

    def _cache_features(self, layer: LastLayer, data: Data, spare_gib: float) -> tuple[FeatureCache, Residuals]:
        """Make one checked pass over the data, and gather the positions of all ranks."""
        distinct, repeats = data.without_repeats()
        checks = OutputChecks(layer.task, distinct)
        parts, index_parts = Joiner[Linearised](concatenate_positions), Joiner[Tensor](torch.cat)
        n_read, n_expected, gib = 0, distinct.size, 0.0
        for rows, keep, batch in layer.labelled_rows(distinct, checks):
            examples = batch.examples
            if examples is None:
                examples = torch.arange(n_read, n_read + len(keep), device="cpu")
            index_parts.append(examples.to(keep.device)[:, None].expand_as(keep)[keep])
            parts.append(rows)
            n_read += len(keep)
            gib += 2 * len(rows) * rows.width * rows.outputs.element_size() / 2**30  # joining copies them once
            # Where an example is one position, the first batch tells the size of all.
            n_examples = max(n_read, n_expected or 0) if keep.shape[1] == 1 and keep.all() else n_read
            needed = gib * n_examples / n_read
            self._require_cache_memory(needed, spare_gib, n_examples, is_exact=n_examples == n_expected)
            if parts.n_parts == 1:  # next to none of it is allocated yet
                what = f"Caching the features of {n_examples:,} examples"
                require_free(needed * 2**30, self.device, what, 'Use method="influence", which caches nothing.')
        residuals = checks.finish()

        size = len(distinct.example_mask()) if isinstance(distinct.source, Indexed) else n_read
        by_rank = data.ranks.gather("the cache's size", (size, gib, repeats is not None))
        sizes, gibs, repeated = zip(*by_rank, strict=True)
        self._require_cache_memory(sum(gibs), spare_gib, sum(sizes), is_exact=True)
        local = []
        if parts.n_parts:
            index = index_parts.finish()
            count = torch.ones_like(index, dtype=torch.float64) if repeats is None else repeats.to(index.device)[index]
            local.append((parts.finish(), index + sum(sizes[: data.ranks.rank]), count))
        all_rows, indices, counts = zip(*data.ranks.gather_lists("the features", local), strict=True)
        all_repeats = torch.cat(counts) if any(repeated) else None
        return FeatureCache(concatenate_positions(all_rows), torch.cat(indices), all_repeats, sum(sizes)), residuals

    def _require_solver_memory(self, n_preactivations: int, n_features: int) -> float:
        """Raise unless the curvature, the solver and the members fit. Return the GiB that are left for features."""
        limit, n_weights = self.options["max_memory_gib"], n_preactivations * n_features
        solver_values = max(budgets.HEAD_SOLVER, _SOLVER_COPIES * n_weights)
        fixed_gib = gibibytes(KFAC.peak_values(n_preactivations, n_features) + solver_values)
        what = f"Fitting {self.n_draws} heads of {n_preactivations} × {n_features} weights"
        if (needed := fixed_gib + self.n_draws * gibibytes(n_weights)) > limit:
            affordable = int(0.9 * (limit - fixed_gib) / gibibytes(n_weights))
            remedy = f"n_members={affordable}" if affordable >= 2 else "LaplaceWrapper"
            raise TooLargeError(
                f"{what} needs {needed:,.2f} GiB, and the limit is {limit:g}. Use {remedy}, or a larger max_memory_gib."
            )
        least = needed - gibibytes(budgets.HEAD_SOLVER)  # a small problem does not use the solver's whole budget
        require_free(least * 2**30, self.device, what, "Use fewer n_members, or LaplaceWrapper.")
        return limit - needed

    def _require_cache_memory(self, needed: float, spare: float, n_examples: int, *, is_exact: bool) -> None:
        """Raise if the features need more GiB than are spare. Unless `is_exact`, more examples may follow."""
        if needed > spare:
            limit = self.options["max_memory_gib"]
            raise TooLargeError(
                f"With the cached features of {n_examples:,} examples, fit needs {limit - spare + needed:,.2f} GiB"
                f"{'' if is_exact else ' or more'}, and the limit is {limit:g}. "
                'Use method="influence", which caches nothing, or a larger max_memory_gib.'
            )


def _prior_scale_of_nonlinear_layer(weights: Tensor, jacobian: Tensor) -> tuple[Tensor, float]:
    """Return a regression's prior scale, (K,), and ‖θ / scale‖², for weights θ (K,) with a Jacobian (P, C, K).

    The weights that feed one output alone form a group, as a row of a linear layer does, and the rest form one more.
    A group's scale is its norm. So each group that is not zero adds 1 to ‖θ / scale‖², which is therefore their count.

    A weight with a constant slope is a bias. Shifting the targets would change it, so the norm takes in its place the
    bias that would cancel the mean contribution of the group's other weights.
    """
    low, high, slopes = (part.double() for part in (jacobian.amin(0), jacobian.amax(0), jacobian.mean(0)))
    feeds, n_outputs = (low != 0) | (high != 0), len(slopes)
    group = torch.where(feeds.sum(0) == 1, feeds.int().argmax(0), n_outputs)
    in_group = group == torch.arange(n_outputs + 1, device=group.device)[:, None]  # (C + 1, K)
    is_bias = (high - low <= 1e-4 * slopes.abs()).all(0)
    varying = in_group * (weights.double() * ~is_bias)
    bias_slope = (slopes.abs() * in_group[:-1] * is_bias).amax(1)
    squares = varying.square().sum(1)
    squares[:-1] += torch.where(bias_slope > 0, (slopes * varying[:-1]).sum(1) / bias_slope, 0).square()
    is_nonzero = squares > 0
    return torch.where(is_nonzero, squares.sqrt(), 1)[group], float(is_nonzero.sum())


def _centre_and_shrink(changes: Tensor, rows: Linearised, task: Task, noise: Tensor) -> Tensor:
    """Centre the members' Δ, (M, Z, D), on the trained weights, and shrink them until they pass `guard_criterion`.

    The trained weights carry what a refit cannot see: weight decay, class weights, a robust loss, other rows.

    The criterion, from `_laplace/prior.py`, is at most 1 if two tests pass on the training rows: `epistemic` is at most
    half of `total`, and averaging over the members adds at most about 1% to the model's expected loss. The members'
    variance is divided by the least factor that passes, times a margin for classifiers.
    """
    spread = changes.double() - changes.double().mean(0)

    def criterion(factor: float) -> float:
        return criterion_of_heads(rows, len(rows), spread / factor**0.5, task.likelihood, noise)

    unshrunk = 1.0  # the search starts at this factor and never goes below it, so the spread cannot grow
    least = least_passing(criterion, floor=unshrunk, guess=unshrunk)
    factor = with_margin(least, floor=unshrunk, likelihood=task.likelihood)
    return (spread / factor**0.5).to(changes.dtype)


@dataclass(frozen=True)
class RefitProblem:
    """The members' objectives, as the module's docstring gives them."""

    cache: FeatureCache
    task: Task
    solution: HeadSolution
    weight_kind: str
    seed: int
    spread_only: bool
    """Whether only the members' spread will be used, so that a large head need not converge to the last digits."""
    progress: bool | None

    def solve(self, members: Sequence[int], n_members: int) -> list[Tensor]:
        """Return the Δ, (Z, D), of each of these members out of `n_members`."""
        whitening, rows = self._preconditioner(n_members), self.cache.rows
        cost = _SOLVER_COPIES * self.solution.factor.variances.numel() + len(rows)
        groups = chunks(len(members), cost=cost, budget=budgets.HEAD_SOLVER)
        changes = torch.cat([self._solve_together(members[group], whitening) for group in groups])
        return list(changes.to(rows.outputs.dtype))

    @property
    def _is_rough(self) -> bool:
        """Whether the search stops at `_ROUGH_TOLERANCE`."""
        return self.spread_only and self.solution.factor.variances.numel() > budgets.PRECISE_HEAD

    def _preconditioner(self, n_members: int) -> "_Whitening":
        """Return the coordinates of the search: those of the full GGN if that saves time, or else of an approximation.

        Summing the full GGN takes P·(Z·D)² multiplications, and a step of L-BFGS takes 2M·P·Z·D. So the sum costs as
        much as Z·D / 2M steps, which must be no more than it saves. With D = 1, KFAC is the full GGN already.
        """
        kfac, rows = self.solution.factor, self.cache.rows
        has_many_classes = self.task.family is Family.CATEGORICAL and kfac.variances.shape[1] >= _MANY_CLASSES
        if self._is_rough and has_many_classes and rows.features.shape[1] > 1:
            return self._whitening_by_class()
        most_weights = min(budgets.DENSE_PRECONDITIONER, _STEPS_SAVED_BY_FULL_GGN * 2 * n_members)
        if rows.features.shape[1] == 1 or kfac.variances.numel() > most_weights:
            return _Whitening(kfac)
        return _Whitening(self.solution.with_full_ggn(rows, self.task).factor)

    def _whitening_by_class(self) -> "_Whitening":
        """Approximate the GGN by one block for each class z, Σᵢ hᵢz aᵢaᵢᵀ ≈ n_z (S + μ_z μ_zᵀ).

        h is the diagonal of the loss's Hessian, and n_z = Σᵢ hᵢz. Weighted by h, μ_z is the class's mean feature and S
        the covariance within classes. KFAC shares the means too, so it understates a class's curvature along its own.
        """
        rows, solution, kfac = self.cache.rows, self.solution, self.solution.factor
        _, n_classes, n_features = kfac.variances.shape
        counts, sums = kfac.variances.new_zeros(n_classes, 1), kfac.variances.new_zeros(n_classes, n_features)
        products = sums.new_zeros(n_features, n_features)
        for positions in chunks(len(rows), cost=rows.width, device=sums.device):
            part = rows[positions].map(Tensor.double)
            features = kfac.standard_features(part.features)
            h = part.hessian(self.task.loss, solution.noise).diagonal().clamp(min=0) * solution.prior_scale.square()
            counts += h.sum(0)[:, None]
            sums.addmm_(h.T, features)
            products.addmm_(features.T * h.sum(1), features)
        counts.clamp_(min=1e-30)
        means = sums / counts.sqrt()  # √n_z μ_z
        values, vectors = eigh(products.addmm_(means.T, means, alpha=-1).div_(counts.sum()))
        variances = 1 / (counts * values + solution.precision)
        basis = replace(kfac.basis, left=None, right=vectors[None])
        return _Whitening(replace(kfac, basis=basis, variances=variances[None]), variances.sqrt() * (means @ vectors))

    def _solve_together(self, members: Sequence[int], whitening: "_Whitening") -> Tensor:
        """Return these members' Δ, (M, Z, D)."""
        rows, delta, posterior = self.cache.rows, self.solution.precision, whitening.posterior
        std, prior_scale, rough = whitening.std, self.solution.prior_scale[:, None], self._is_rough
        n_preactivations = len(prior_scale)
        weights = self._position_weights(members, std)
        eigenbasis = _Rotation(posterior, on_features=False)
        rotation = _Rotation(posterior, on_features=len(rows) < len(members) * n_preactivations)  # whichever is cheaper
        shape = n_preactivations, rows.features.shape[1]
        normal = [torch.randn(shape, generator=generator(self.seed, "centre", m), device="cpu") for m in members]
        centres = eigenbasis.coordinates(torch.stack(normal).to(std) * (delta**-0.5 if delta else 0))
        # A rough search can do with float32 products, but not with the TF32 that an accelerator may make of them.
        dtype = rows.outputs.dtype if rough and std.is_cpu else torch.float64

        def objective(points: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
            coordinates = whitening.coordinates(points)
            offset = coordinates - centres[active]
            changes = prior_scale * rotation.weights(coordinates)
            value = delta / 2 * offset.square().sum(1)
            gradient = changes.new_zeros(changes.shape)
            changes = changes.to(dtype)
            groups = chunks(len(active), cost=n_preactivations, budget=_STACKED_ROWS, device=std.device)
            cost = groups[0].stop * n_preactivations
            for positions in chunks(len(rows), cost=cost, budget=budgets.SMALL_CHUNK, device=std.device):
                features = rotation.features(posterior.standard_features(rows.features[positions].double()))
                part = replace(rows[positions], features=features).map(lambda field: _positions_last(field, dtype))
                part_weights = weights[active, positions].to(dtype)
                for group in groups:
                    outputs = part.shifted(changes[group])
                    loss, slope = self._weighted_loss(part, positions, outputs, part_weights[group])
                    value[group] += loss
                    gradient[group] += part.vjp(slope).mT.to(dtype) @ part.features
            return value, whitening.gradient(rotation.coordinates(prior_scale * gradient) + delta * offset)

        tolerance = _ROUGH_TOLERANCE * len(std) ** 0.5 if rough else _TOLERANCE
        steps = progress_bar(range(MAX_STEPS), self.progress, desc="heads", unit="step", total=math.inf)
        points, gradient_norms = batched_lbfgs(objective, std.new_zeros(len(members), len(std)), tolerance, steps)
        if not delta and not self.task.likelihood.in_target_units:
            # With no prior, a loss that does not rise when the step is doubled has its minimum at infinity.
            all_members = torch.arange(len(members), device=points.device)
            if (objective(2 * points, all_members)[0] <= objective(points, all_members)[0]).any():
                raise DataError(
                    "With prior_precision=0 the best head is infinite, because the features separate the classes. "
                    "Leave prior_precision automatic, or pass a positive one."
                )
        if not (gradient_norms <= max(tolerance, _FINAL_TOLERANCE)).all():
            raise DataError(
                f"The bootstrap heads did not converge in {MAX_STEPS} steps with a prior precision of {delta:.3g}. "
                "Pass a larger prior_precision."
            )
        return posterior.model_weights(prior_scale * eigenbasis.weights(whitening.coordinates(points)))

    def _position_weights(self, members: Sequence[int], like: Tensor) -> Tensor:
        """Return each member's weight for each position, (M, P). The positions of an example share its weight."""
        distinct, examples = self.cache.indices.unique(return_inverse=True)
        weights = like.new_empty(len(members), len(examples))
        for row, member in zip(weights, members, strict=True):
            row.copy_(example_weights(self.weight_kind, len(distinct), self.seed, member).to(row)[examples])
        return weights if self.cache.repeats is None else weights.mul_(self.cache.repeats)

    def _weighted_loss(
        self, rows: Linearised, positions: slice, outputs: Tensor, weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return each member's loss, (M,), and its gradient in the outputs, for outputs (M, P, C) and weights (M, P).

        That is Σᵢ wᵢ loss(outputsᵢ), unless `tuning.refits` is false. `tune_loss` sets it so for a loss that L-BFGS
        cannot minimise reliably: one with a kink, such as L1, or a regression loss that couples the outputs.
        Such a loss is replaced by a quadratic in the shift sᵢ of the outputs, whose minimum is one Newton step:

            Σᵢ (wᵢ − rᵢ) gᵢᵀsᵢ + ½ rᵢ sᵢᵀ diag(hᵢ) sᵢ

        g and h are the loss's gradient and curvature at the trained weights. rᵢ, the position's `repeats`, is the mean
        of wᵢ. Subtracting it treats the trained weights as the minimum, so that only the reweighting moves a member.
        """
        assert rows.targets is not None
        if self.task.tuning is None or self.task.tuning.refits:
            loss, slope = self.task.loss.value_and_gradient(outputs, rows.targets, rows.noise(self.solution.noise))
            return (weights * loss).sum(1), slope * weights[..., None]
        gradient, curvature = (field[positions] for field in self._quadratic_loss)
        shift = outputs - rows.outputs
        repeats = 1 if self.cache.repeats is None else self.cache.repeats[positions, None]
        first_order = (weights[..., None] - repeats) * gradient
        second_order = repeats * curvature * shift
        return (shift * (first_order + second_order / 2)).sum((1, 2)), first_order + second_order

    @cached_property
    def _quadratic_loss(self) -> tuple[Tensor, Tensor]:
        """The gradient and curvature at the trained weights, (P, C), which are g and h in `_weighted_loss`."""
        rows, noise = self.cache.rows, self.solution.noise
        assert rows.targets is not None
        outputs, targets = rows.outputs.double(), rows.targets.double()
        curvature = self.task.loss.hessian(outputs, targets, noise).diagonal() * ~targets.isnan()
        return self.task.loss.value_and_gradient(outputs, targets, noise)[1], curvature


def _positions_last(field: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a (P, ...) tensor in `dtype`, with the positions last in memory, as the members' outputs have them."""
    return field.movedim(0, -1).to(dtype, memory_format=torch.contiguous_format).contiguous().movedim(-1, 0)


@dataclass(frozen=True)
class _Whitening:
    """Converts points of the search, where the curvature is about the identity, to the eigenbasis: (M, Z·D)."""

    posterior: Factor
    spikes: Tensor | None = None
    """A vector u for each row of weights, (Z, D), if whitening by `posterior` alone leaves it the curvature I + uuᵀ."""

    @cached_property
    def std(self) -> Tensor:
        return self.posterior.variances.sqrt().flatten()

    def coordinates(self, points: Tensor) -> Tensor:
        return self.std * self._flatten_spikes(points)

    def gradient(self, in_coordinates: Tensor) -> Tensor:
        """Convert a gradient in the coordinates to one in the points. This is the transpose of `coordinates`."""
        return self._flatten_spikes(self.std * in_coordinates)

    def _flatten_spikes(self, vectors: Tensor) -> Tensor:
        """Multiply each row by (I + uuᵀ)^−½ = I − uuᵀ / (r + r²), where r² = 1 + ‖u‖²."""
        if self.spikes is None:
            return vectors
        by_row, r = vectors.unflatten(1, self.spikes.shape), (1 + self.spikes.square().sum(1)).sqrt()
        along = vecdot(by_row, self.spikes) / (r + r.square())
        return by_row.addcmul(along[..., None], self.spikes, value=-1).flatten(1)


@dataclass(frozen=True)
class _Rotation:
    """Converts between weights (M, Z, D) and their coordinates along the curvature's eigenvectors, (M, Z·D)."""

    posterior: Factor
    on_features: bool
    """Whether KFAC's input eigenvectors V are applied to the features, so that "weights" stands for W V."""

    def features(self, features: Tensor) -> Tensor:
        right = self.posterior.basis.right
        return features @ right[0] if self.on_features and right is not None else features

    def coordinates(self, weights: Tensor) -> Tensor:
        left, right = self.posterior.basis.left, self.posterior.basis.right
        if self.posterior.joint and left is not None:
            return weights.flatten(1) @ left[0]
        rotated = weights if self.on_features or right is None else weights @ right[0]
        return (rotated if left is None else left[0].T @ rotated).flatten(1)

    def weights(self, coordinates: Tensor) -> Tensor:
        left, right = self.posterior.basis.left, self.posterior.basis.right
        shape = self.posterior.variances.shape[1:]
        if self.posterior.joint and left is not None:
            return (coordinates @ left[0].T).unflatten(1, shape)
        rotated = coordinates.unflatten(1, shape)
        rotated = rotated if left is None else left[0] @ rotated
        return rotated if self.on_features or right is None else rotated @ right[0].T


def batched_lbfgs(
    objective: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]], start: Tensor, tolerance: float, steps: Iterable[int]
) -> tuple[Tensor, Tensor]:
    """Minimise M convex problems at once, and return the minimisers (M, K) and their gradients' norms.

    `objective` maps points (m, K), and the indices of their m problems, to values (m,) and gradients (m, K).
    Each step evaluates every unfinished problem once. One whose trial point is no better stays where it is and shortens
    its next step, so none waits for another's line search, as it would under `torch.optim.LBFGS`.
    """
    x = start.clone()
    value, gradient = objective(x, torch.arange(len(x), device=x.device))
    history: deque[tuple[Tensor, Tensor, Tensor]] = deque(maxlen=_HISTORY)  # the step s, the gradient's change y, 1/sᵀy
    step_size, gamma = torch.ones_like(value), torch.ones_like(value)
    for _ in steps:
        unfinished = gradient.norm(dim=1) > tolerance
        (active,) = torch.where(unfinished)
        if not len(active):
            break
        s = -step_size[:, None] * _inverse_hessian_times(gradient, history, gamma)
        new_value, new_gradient = value.clone(), gradient.clone()
        new_value[active], new_gradient[active] = objective((x + s)[active], active)
        slope, new_slope = vecdot(gradient, s), vecdot(new_gradient, s)
        armijo = new_value <= value + 1e-4 * slope
        # Near the minimum the values differ by less than their rounding, but the slopes still show progress.
        approximate_wolfe = (new_value <= value + 1e-12 * value.abs()) & (new_slope <= -0.9 * slope)
        accept = (armijo | approximate_wolfe) & unfinished
        y = torch.where(accept[:, None], new_gradient - gradient, 0)
        s = torch.where(accept[:, None], s, 0)
        curvature = vecdot(s, y)
        history.append((s, y, torch.where(curvature > 0, 1 / curvature, 0)))
        gamma = torch.where(curvature > 0, curvature / vecdot(y, y), gamma)
        x, gradient, value = x + s, gradient + y, torch.where(accept, new_value, value)
        step_size = torch.where(accept, 1, step_size / 4)
    return x, gradient.norm(dim=1)


def _inverse_hessian_times(vector: Tensor, history: deque[tuple[Tensor, Tensor, Tensor]], gamma: Tensor) -> Tensor:
    """Apply the inverse Hessian of L-BFGS, which starts from γI, by the two-loop recursion."""
    alphas = []
    for s, y, rho in reversed(history):
        alphas.append(rho * vecdot(s, vector))
        vector = vector.addcmul(alphas[-1][:, None], y, value=-1)
    vector = gamma[:, None] * vector
    for s, y, rho in history:
        vector = vector.addcmul((alphas.pop() - rho * vecdot(y, vector))[:, None], s)
    return vector
