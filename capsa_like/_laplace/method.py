"""Linearised Laplace: the posterior N(θ̂, (H + δI)⁻¹) around the trained weights θ̂, with H the GGN.

`fit` has three steps. A *collector* sums H over the data, in one of the structures of `curvatures.py`: `last_layer.py`
does so in closed form for a linear last layer, and `network.py` by autodiff for any layers. `prior.py` then chooses δ
and the regression noise, and `posterior.py` holds the result. A call goes through `predictive.py`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._autodiff.head_search import find_last_layer
from .._autodiff.last_layer import LastLayer, LastLayerSpec
from .._core.fit import Fit, FitResult
from .._core.method import Method, Needs, with_tuned_loss
from .._core.predictive import RowGroup
from .._data.data import Data
from .._errors import ModelError, NoFastRule, TooLargeError
from .._kernel.decomposition import Family
from .._model.inputs import Inputs
from .._model.parameters import parameters_of, select_parameters
from .._model.task import Task
from .._runtime.budgets import require_free
from .curvatures import CURVATURES, KFAC, Diagonal
from .gradients import Gradients, LastLayerGradients, NetworkGradients
from .last_layer import LastLayerCollector, LastLayerState
from .lowrank import LowRank, max_rank
from .network import NetworkCollector, NetworkState
from .posterior import LaplaceState, Posterior
from .predictive import LastLayerPredictor, Link, NetworkPredictor, TracedBlocks
from .prior import log_marginal_likelihood, solve

_MAX_REPEATED_PASSES = 3
_MAX_DRAWS_FOR_FORMULA = 100  # a user who asks for more draws wants more accuracy than the second-order formula has

Collector = LastLayerCollector | NetworkCollector
Predictor = LastLayerPredictor | NetworkPredictor


class Laplace(Method):
    """The method behind `LaplaceWrapper`, whose docstring explains the options."""

    assumes_noise = True

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self.needs = Needs(targets=False, passes=CURVATURES[options["curvature"]].passes if options["curvature"] else 1)
        self._link = Link(options["link"] or "mc", options["n_samples"], options["n_samples"], self.seed)
        self._may_skip_draws = options["link"] is None and options["n_samples"] <= _MAX_DRAWS_FOR_FORMULA
        self._latest: tuple[LaplaceState, Predictor] | None = None

    def fit(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> FitResult[LaplaceState]:
        if not task.loss_is_nll:  # only the GGN of a likelihood is free of the targets
            data.preview()[0].required_targets()
        task = with_tuned_loss(self, task, data, local=True)
        collector = self._collector(task, data)
        self._require_room(collector)

        collected = collector.collect(data, validation, noise)
        solution = solve(collected)
        for _ in range(_MAX_REPEATED_PASSES):  # with several regression outputs, H can depend on the solved noise
            if (recollected := collected.recollect(solution.noise)) is None:
                break
            collected, solution = recollected, solve(recollected)

        log_evidence = log_marginal_likelihood(collected, solution) if data.has_targets else None
        noise = solution.noise if task.likelihood.fits_noise else None
        fit = Fit(task, noise, state=collected.state(solution, log_evidence))
        return FitResult(fit, collected.training_residuals, collected.validation_residuals)

    def fit_few_rows(self, fit: Fit, data: Data, n_targets: int) -> Fit | None:
        """Fit the exact posterior over all layers, unless an option forbids it or the targets outnumber the rank.

        It is a Gaussian process with the model's tangent kernel, so away from the rows it returns to its prior.
        """
        chosen = [self.options[name] for name in ("layers", "curvature")]
        if chosen not in (["last", None], ["all", None], ["all", LowRank.name]):
            return None
        if self.options["prior_precision"] is not None or self.options["backend"] != "native":
            return None
        names, parameters = select_parameters(self.model, [""]), parameters_of(self.model)
        n_weights = sum(parameters[name].numel() for name in names)
        if n_targets > max_rank(n_weights) or not data.is_repeatable:
            return None
        options = {**self.options, "layers": "all", "curvature": LowRank.name, "prior_precision": "evidence"}
        return Laplace(self.model, options).fit(fit.task, data, None, fit.noise).fit

    def _collector(self, task: Task, data: Data) -> Collector:
        """Return the closed-form collector for a linear last layer, and otherwise the one that uses autodiff."""
        model, runner, options, layers = self.model, self.runner, self.options, self.options["layers"]
        if layers != "last":
            names = select_parameters(model, [""] if layers == "all" else layers)
        elif options["backend"] != "native" or not CURVATURES[options["curvature"] or "full"].has_closed_form:
            names = find_last_layer(model, runner, data.preview()[0].inputs).parameters
        else:
            try:
                return LastLayerCollector(*LastLayer.find(model, runner, task, data), options)
            except NoFastRule as error:
                names = error.parameters
        return NetworkCollector(model, runner, task, names, data, options)

    def _require_room(self, collector: Collector) -> None:
        """Refuse a curvature that needs too much memory, and name those that need less."""
        limit, needed = self.options["max_memory_gib"], collector.peak_bytes(collector.curvature)
        what = f"curvature={collector.curvature.name!r} {collector.description}"

        def remedies_within(n_bytes: float) -> list[str]:
            remedies = [
                f"curvature={other.name!r}" for other in (KFAC, Diagonal) if collector.peak_bytes(other) <= n_bytes
            ]
            return [*remedies, "fewer layers"] if isinstance(collector, NetworkCollector) else remedies

        if needed > limit * 2**30:
            remedies = " or ".join([*remedies_within(limit * 2**30), "a larger max_memory_gib"])
            raise TooLargeError(f"{what} needs {needed / 2**30:,.2f} GiB, and the limit is {limit:g}. Pass {remedies}.")
        remedies = " or ".join(remedies_within(needed - 1))
        require_free(needed, self.device, what, f"Pass {remedies}." if remedies else "Use DropoutWrapper.")

    def predictor(self, fit: Fit[LaplaceState]) -> Predictor:
        """Return the fit's predictor. The latest is cached, with the plans that its tracer has made."""
        if (latest := self._latest) is not None and latest[0] is fit.state:
            return latest[1]
        state, limit = fit.state, self.options["max_memory_gib"]
        if isinstance(state, LastLayerState):
            layer = LastLayer.from_spec(self.model, self.runner, fit.task, state.layer)
            predictor: Predictor = LastLayerPredictor(layer, state.posterior, self._link, limit)
        else:
            assert isinstance(state, NetworkState)
            joint = state.posterior.factors[0].joint
            traced = TracedBlocks(self.model, self.runner, fit.task, state.blocks, joint=joint)
            predictor = NetworkPredictor(traced, state.posterior, self._link, limit)
        self._latest = state, predictor
        return predictor

    def predictive(self, inputs: Inputs, fit: Fit[LaplaceState]) -> Iterator[RowGroup]:
        predictor = self.predictor(fit)
        if isinstance(predictor, NetworkPredictor):
            return predictor.predictive(inputs)
        return predictor.predictive(inputs, fit.sites, second_order=fit.second_order and self._may_skip_draws)

    def sample(self, inputs: Inputs, fit: Fit[LaplaceState]) -> Tensor:
        return self.predictor(fit).sample(inputs)

    def gradients(self, fit: Fit[LaplaceState], data: Data) -> Gradients:
        """Return the gradients in the fit's weights, for data like `data`."""
        predictor = self.predictor(fit)
        if isinstance(predictor, NetworkPredictor):
            return NetworkGradients(predictor.posterior_for(data.preview()[0].inputs), fit.noise, predictor.traced)
        posterior = predictor.posterior.to(torch.float64)
        if not fit.state.prior_precision.any():  # δ = 0 takes the pseudo-inverse, which drops flat directions
            variances = posterior.factors[0].variances
            variances = variances * (variances < 1e11 * variances.min())
            posterior = Posterior([replace(posterior.factors[0], variances=variances)])
        return LastLayerGradients(posterior, fit.noise, predictor.layer)

    def prior_precision(self, fit: Fit[LaplaceState]) -> Tensor:
        return fit.state.prior_precision

    def last_layer(self, fit: Fit[LaplaceState]) -> LastLayerSpec | None:
        return fit.state.layer if isinstance(fit.state, LastLayerState) else None

    def exposes_features(self, fit: Fit[LaplaceState]) -> bool:
        return isinstance(fit.state, LastLayerState)

    def allows_second_order(self, fit: Fit[LaplaceState]) -> bool:
        has_labels = fit.task.family is not Family.MOMENTS
        return self._may_skip_draws and has_labels and isinstance(fit.state, LastLayerState)

    def require_exportable(self, fit: Fit[LaplaceState]) -> None:
        if isinstance(fit.state, NetworkState):
            raise ModelError(
                "Laplace can be exported only on a linear last layer, with layers='last' and backend='native', and not "
                "under curvature='lowrank'. This fit needs backward passes through the model: see summary(). Use save "
                "and load, or an influence bootstrap."
            )
