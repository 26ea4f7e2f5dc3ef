from typing import Unpack

import torch
from torch import Tensor, nn

from .._curvature import KFAC
from .._curvature.laplace import LaplaceFit, Solution
from .._errors import TooLargeError, check_choice, check_integer, check_positive
from .._kernel import from_draws
from .._likelihoods import REGRESSION
from .._linearised import Linearised, join
from .._model.batches import Inputs
from .._model.data import Data, progress_bar
from .._model.task import Task
from .._noise import fit_noise, squared_residuals
from .._output import UncertaintyOutput, concatenate, in_chunks
from .._resampling.heads import MAX_STEPS, HeadProblem, column_units, peak_values
from .._resampling.weights import WEIGHTS
from .base import Wrapper
from .fit import Fit
from .last_layer import LastLayer, Weights, gibibytes
from .options import SharedOptions


class BootstrapWrapper(Wrapper):
    """Copies of the last layer, each refitted to the training data under its own random example weights.

    Args:
        model: a trained module. It is never changed.
        method: "head".
        n_members: the number of refits. `None` means 32.
        weights: "dirichlet", or "multinomial" for resampling counts.
        layers: "last".
        prior_precision: δ, which holds each refit near its own random perturbation of the trained weights.
            `None` is automatic, and 0 is plain maximum likelihood.
        max_memory_gib: `fit` refuses heads and cached features that need more.
        options: `task`, `class_dim`, `from_logits`, `noise_std`, `output_fn`, `batch_fn` and `seed`.
    """

    _free_options = ("max_memory_gib",)

    def __init__(
        self,
        model: nn.Module,
        *,
        method: str = "head",
        n_members: int | None = None,
        weights: str = "dirichlet",
        layers: str = "last",
        prior_precision: float | None = None,
        max_memory_gib: float = 8.0,
        **options: Unpack[SharedOptions],
    ):
        check_choice("method", method, ["head"])
        check_choice("weights", weights, WEIGHTS)
        check_choice("layers", layers, ["last"])
        if prior_precision is not None:
            prior_precision = check_positive("prior_precision", prior_precision, or_zero=True)
        own = {
            "method": method,
            "n_members": 32 if n_members is None else check_integer("n_members", n_members, minimum=2),
            "weights": weights,
            "layers": layers,
            "prior_precision": prior_precision,
            "max_memory_gib": check_positive("max_memory_gib", max_memory_gib),
        }
        super().__init__(model, own, options)

    @property
    def prior_precision_(self) -> Tensor:
        """The δ that `fit` used for each row of the last layer's weight. Rows differ only in regression."""
        return self._required_fit().tensors["precision"].clone()

    def _learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        layer, weights = LastLayer.find(self.model, self._runner, task, data, dense_gib=self.max_memory_gib)
        noise, spare = self._given_noise(task), self._spare_memory(*weights.matrix.shape)
        held_out = layer.held_out_rows(validation, self.seed)
        rows, examples = self._cache(layer, data, spare)
        judged = rows if held_out is None else held_out
        solution = self._laplace(layer, weights, rows, judged)
        problem = HeadProblem(rows, examples, task.name, solution, self.weights, self.seed)
        changes = problem.solve(
            self.n_members,
            lambda: progress_bar(iter(range(MAX_STEPS)), data.progress, desc="heads", unit="step"),
        ).to(rows.outputs.dtype)
        if task.name == "regression" and noise is None:
            assert judged.targets is not None
            out = self._split(judged, changes, Fit(task, solution.noise))
            noise = fit_noise(squared_residuals(out.prediction, judged.targets), out.epistemic)
        return Fit(task, noise, {"changes": changes, "precision": solution.row_precisions}, layer.facts)

    def _laplace(self, layer: LastLayer, weights: Weights, rows: Linearised, judged: Linearised) -> Solution:
        """It gives the prior, the noise that the refits assume, and their coordinates."""
        task, noise, units = layer.task, self._given_noise(layer.task), None
        if not layer.heads and task.name == "regression" and noise is None:  # here a weight may feed several outputs
            assert judged.targets is not None
            noise = squared_residuals(judged.outputs, judged.targets).mean(0)
        if not layer.heads and task.name in REGRESSION and self.prior_precision is None:
            units = column_units(weights.matrix[:, 0], rows.tail)
        laplace = LaplaceFit(KFAC, weights.matrix, task.name, task.n_outputs, noise)
        laplace.add(rows)
        prior = "evidence" if self.prior_precision is None else self.prior_precision
        return laplace.solve(prior, biased=weights.biased, training=judged, held_out=None, units=units)

    def _spare_memory(self, n_results: int, n_features: int) -> float:
        """The GiB left for cached features."""
        fixed = gibibytes(KFAC.peak_values(n_results, n_features) + peak_values(0, n_results * n_features))
        each = gibibytes(n_results * n_features)
        needed = fixed + self.n_members * each
        if needed > self.max_memory_gib:
            fitting = int(0.9 * (self.max_memory_gib - fixed) / each)
            smaller = f"n_members={fitting}" if fitting >= 2 else "LaplaceWrapper"
            raise TooLargeError(
                f"Fitting {self.n_members} heads of {n_results} × {n_features} weights needs {needed:,.2f} GiB, and "
                f"the limit is {self.max_memory_gib:g}. Use {smaller}, or a larger max_memory_gib."
            )
        return self.max_memory_gib - needed

    def _cache(self, layer: LastLayer, data: Data, spare: float) -> tuple[Linearised, Tensor]:
        """Every labelled position, and the number of the example that it belongs to."""
        parts, owners, seen, held = [], [], 0, 0.0
        for rows, keep, batch in layer.labelled_rows(data):
            held += 2 * len(rows) * rows.width * rows.outputs.element_size() / 2**30  # joining copies them once
            if held > spare:
                raise TooLargeError(
                    f"The cached features pass {spare:,.2f} GiB at {batch.name}, which is all that max_memory_gib="
                    f"{self.max_memory_gib:g} leaves. Raise that, or use LaplaceWrapper, which caches nothing."
                )
            examples = torch.arange(seen, seen + len(keep), device="cpu") if batch.examples is None else batch.examples
            owners.append(examples.to(keep.device)[:, None].expand_as(keep)[keep])
            seen += len(keep)
            parts.append(rows)
        return join(parts), torch.cat(owners).unique(return_inverse=True)[1]

    def _split(self, rows: Linearised, changes: Tensor, fit: Fit) -> UncertaintyOutput:
        def decompose(part: slice) -> UncertaintyOutput:
            some = rows[part]
            noise = fit.noise_for(some.outputs, some.variance)
            return from_draws(some.shifted(changes), ["bootstrap"], fit.task.name, noise)

        return in_chunks(decompose, len(rows), cost=changes.shape[0] * changes.shape[1])

    def _decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        outputs = []
        for captured in LastLayer.of(self.model, self._runner, fit).captures(inputs):
            changes = fit.tensors["changes"].to(captured.rows.outputs.dtype)
            outputs.append(captured.layout.restore_output(self._split(captured.rows, changes, fit)))
        return concatenate(outputs)

    def _sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        captures, changes = LastLayer.of(self.model, self._runner, fit).captures(inputs), fit.tensors["changes"]
        return torch.cat([c.layout.restore(c.rows.shifted(changes.to(c.rows.outputs.dtype))) for c in captures], 1)
