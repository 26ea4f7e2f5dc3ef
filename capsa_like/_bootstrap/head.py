"""The bootstrap that refits the last layer on cached features."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._data.data import Data, progress_bar
from .._data.sources import Indexed, rounded
from .._errors import TooLargeError
from .._laplace.curvatures.kfac import KFAC
from .._laplace.gradients import Gradients
from .._laplace.guard import criterion_of_heads, least_passing, with_margin
from .._laplace.last_layer.solver import HeadSolution, LaplaceFit
from .._last_layer.layer import LastLayer, Weights, gibibytes
from .._last_layer.linearised import Linearised, join
from .._likelihoods.noise import fit_noise, mean_of, squared_residuals
from .._methods.fit import Fit
from .._methods.passes import with_tuned_loss
from .._methods.predictive import split
from .._model.task import Task
from .._runtime.memory import require_free
from .changed_heads import ChangedHeads, draws_of_heads
from .influence import head_gradients
from .refit import MAX_STEPS, HeadProblem, column_prior_scales, peak_values


class HeadBootstrap(ChangedHeads):
    assumes_noise = True

    @property
    def refits(self) -> bool:
        return self.options["prior_precision"] is not None

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        task = with_tuned_loss(self, task, data, local=False)
        layer, weights = LastLayer.find(self.model, self.runner, task, data, dense_gib=self.options["max_memory_gib"])
        noise, spare = self.given_noise(task), self._spare_memory(*weights.matrix.shape)
        held_out = layer.held_out_rows(validation, self.seed)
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
        return Fit(task, noise, tensors, layer.metadata)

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
        for rows, keep, batch in layer.labelled_rows(once):
            examples = torch.arange(seen, seen + len(keep), device="cpu") if batch.examples is None else batch.examples
            owners.append(examples.to(keep.device)[:, None].expand_as(keep)[keep])
            parts.append(rows)
            seen += len(keep)
            held += 2 * len(rows) * rows.width * rows.outputs.element_size() / 2**30  # joining copies them once
            # Where an example is one position, the first batch tells the size of all.
            total = max(seen, expected or 0) if keep.shape[1] == 1 and keep.all() else seen
            self._require_cache(held * total / seen, spare, total, known=total == expected, whole=len(parts) == 1)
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
