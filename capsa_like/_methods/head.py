"""The bootstrap that refits the last layer on cached features."""

import torch
from torch import Tensor

from .._curvature import KFAC
from .._curvature.laplace import LaplaceFit, Solution
from .._curvature.layer import LastLayer, Weights, gibibytes
from .._errors import TooLargeError
from .._influence.gradients import Gradients
from .._likelihoods import REGRESSION
from .._linearised import Linearised, join
from .._model.data import Data, progress_bar
from .._model.sources import Indexed, rounded
from .._model.task import Task
from .._noise import fit_noise, squared_residuals
from .._resampling.heads import MAX_STEPS, HeadProblem, column_units, peak_values
from .changed_heads import ChangedHeads, split
from .fit import Fit
from .influence import head_gradients


class HeadBootstrap(ChangedHeads):
    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        layer, weights = LastLayer.find(self.model, self.runner, task, data, dense_gib=self.options["max_memory_gib"])
        noise, spare = self.given_noise(task), self._spare_memory(*weights.matrix.shape)
        held_out = layer.held_out_rows(validation, self.seed)
        once, times = data.each_once()
        rows, owners, size = self._cache(layer, once, spare)
        indices, examples = owners.unique(return_inverse=True)
        mass = None if times is None else times.to(owners.device)[owners]
        epoch = rows if mass is None else rows[torch.repeat_interleave(rounded(mass.cpu(), None))]
        judged = epoch if held_out is None else held_out
        solution = self._laplace(layer, weights, epoch, judged)
        problem = HeadProblem(rows, examples, task.name, solution, self.options["weights"], self.seed, mass)
        changes = problem.solve(
            self.options["n_members"],
            lambda: progress_bar(iter(range(MAX_STEPS)), data.progress, desc="heads", unit="step"),
        ).to(rows.outputs.dtype)
        if task.name == "regression" and noise is None:
            assert judged.targets is not None
            out = split(judged, changes, Fit(task, solution.noise))
            noise = fit_noise(squared_residuals(out.prediction, judged.targets), out.epistemic)
        present = indices.new_zeros(size, dtype=torch.bool).index_fill_(0, indices, True)
        tensors = {"changes": changes, "precision": solution.row_precisions, "examples": present}
        return Fit(task, noise, tensors, layer.facts)

    def _laplace(self, layer: LastLayer, weights: Weights, rows: Linearised, judged: Linearised) -> Solution:
        """It gives the prior, the noise that the refits assume, and their coordinates."""
        task, noise, units = layer.task, self.given_noise(layer.task), None
        if not layer.heads and task.name == "regression" and noise is None:  # here a weight may feed several outputs
            assert judged.targets is not None
            noise = squared_residuals(judged.outputs, judged.targets).mean(0)
        if not layer.heads and task.name in REGRESSION and self.options["prior_precision"] is None:
            units = column_units(weights.matrix[:, 0], rows.tail)
        laplace = LaplaceFit(KFAC, weights.matrix, task.name, task.n_outputs, noise)
        laplace.add(rows)
        prior = "evidence" if self.options["prior_precision"] is None else self.options["prior_precision"]
        return laplace.solve(prior, biased=weights.biased, training=judged, held_out=None, units=units)

    def gradients(self, fit: Fit, data: Data) -> Gradients:
        return head_gradients(self, fit, data)

    def _spare_memory(self, n_results: int, n_features: int) -> float:
        """The GiB left for cached features."""
        count, limit = self.options["n_members"], self.options["max_memory_gib"]
        fixed = gibibytes(KFAC.peak_values(n_results, n_features) + peak_values(0, n_results * n_features))
        each = gibibytes(n_results * n_features)
        if (needed := fixed + count * each) > limit:
            fitting = int(0.9 * (limit - fixed) / each)
            smaller = f"n_members={fitting}" if fitting >= 2 else "LaplaceWrapper"
            raise TooLargeError(
                f"Fitting {count} heads of {n_results} × {n_features} weights needs {needed:,.2f} GiB, and "
                f"the limit is {limit:g}. Use {smaller}, or a larger max_memory_gib."
            )
        return limit - needed

    def _cache(self, layer: LastLayer, data: Data, spare: float) -> tuple[Linearised, Tensor, int]:
        """Every labelled position, the index of the example that it belongs to, and how many indices there are."""
        parts, owners, seen, held, expected = [], [], 0, 0.0, data.size
        for rows, keep, batch in layer.labelled_rows(data):
            examples = torch.arange(seen, seen + len(keep), device="cpu") if batch.examples is None else batch.examples
            owners.append(examples.to(keep.device)[:, None].expand_as(keep)[keep])
            parts.append(rows)
            seen += len(keep)
            held += 2 * len(rows) * rows.width * rows.outputs.element_size() / 2**30  # joining copies them once
            # Where an example is one position, the first batch tells the size of all.
            total = max(seen, expected or 0) if keep.shape[1] == 1 and keep.all() else seen
            if (needed := held * total / seen) > spare:
                limit = self.options["max_memory_gib"]
                raise TooLargeError(
                    f"With the cached features of {total:,} examples, fit needs {limit - spare + needed:,.2f} GiB"
                    f"{'' if total == expected else ' or more'}, and the limit is {limit:g}. "
                    'Use method="influence", which caches nothing, or a larger max_memory_gib.'
                )
        return join(parts), torch.cat(owners), len(data.examples()) if isinstance(data.source, Indexed) else seen
