"""Laplace on a last layer, which needs only that layer's features: one forward pass, whatever the outputs."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from .._chunks import chunks, in_chunks
from .._curvature import CURVATURES, default_curvature
from .._curvature.kfac import KroneckerBasis
from .._curvature.laplace import LaplaceFit
from .._curvature.posterior import Posterior
from .._curvature.standard import Standard
from .._influence.gradients import Gradients
from .._influence.last import LastLayerGradients
from .._kernel import from_draws, from_gaussian
from .._last_layer.capture import Capture
from .._last_layer.layer import LastLayer
from .._likelihoods import REGRESSION
from .._linearised import Linearised
from .._memory import require_draws
from .._model.batches import Inputs
from .._model.data import Data
from .._model.task import Task
from .._output import UncertaintyOutput, concatenate
from .._reservoir import Reservoir
from .._seeds import generator
from .fit import Fit
from .laplace_engine import Engine
from .laplace_summary import Group


class LastLayerLaplace(Engine):
    def learn(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> Fit:
        settings, prior = self.settings, self.settings.prior_precision
        assert not isinstance(prior, dict)
        layer, weights = LastLayer.find(self.model, self.runner, task, data)
        n_results, n_features = weights.matrix.shape
        structure = settings.curvature or default_curvature(n_results, n_features, one_a_row=weights.one_a_row)
        self.require_room(
            structure,
            f"for a last layer of {n_results} × {n_features} weights",
            lambda curvature: torch.float64.itemsize * CURVATURES[curvature].peak_values(n_results, n_features),
        )
        laplace = LaplaceFit(CURVATURES[structure], weights.matrix, task.name, task.n_outputs, noise, data.ranks)
        held_out = layer.held_out_rows(validation, settings.seed)
        one_pass = structure == "ekfac" and settings.curvature is None
        sample = self._add(layer, data, laplace, sample=one_pass or laplace.wants_sample(prior))
        again = None if one_pass else (rows for rows, _, _ in layer.labelled_rows(data, judge=False))
        solution = laplace.solve(prior, biased=weights.biased, training=sample, held_out=held_out, again=again)
        posterior = solution.posterior
        tensors = {f"basis/{name}": tensor for name, tensor in vars(posterior.basis).items() if tensor is not None}
        tensors |= {"variances": posterior.variances, "units": posterior.units}
        tensors |= vars(posterior.standard) if posterior.standard else {}
        tensors = {name: tensor.to(weights.matrix.dtype).contiguous() for name, tensor in tensors.items()}
        tensors["precision"] = solution.row_precisions
        facts = layer.facts | {"log_evidence": laplace.log_evidence(solution), "curvature": structure}
        return Fit(task, solution.noise if task.name == "regression" else None, tensors, facts)

    def _add(self, layer: LastLayer, data: Data, laplace: LaplaceFit, *, sample: bool) -> Linearised | None:
        """One pass. Gives a sample of its positions, if asked for one."""
        reservoir = Reservoir(self.settings.seed, data.start) if sample else None
        for rows, _, _ in layer.labelled_rows(data):
            laplace.add(rows)
            if reservoir:
                reservoir.add(rows)
        if reservoir is None:
            return None
        reservoir.merge(data.ranks)
        return reservoir.rows()

    def _posterior(self, fit: Fit, like: Tensor) -> Posterior:
        tensors = {name: tensor.to(like.dtype) for name, tensor in fit.tensors.items()}
        basis = {name.removeprefix("basis/"): t for name, t in tensors.items() if name.startswith("basis/")}
        standard = Standard(tensors["shift"], tensors["scale"]) if "shift" in tensors else None
        kind = CURVATURES[fit.facts["curvature"]].basis
        return Posterior(kind(**basis), tensors["variances"], tensors["units"], standard)

    def _captures(self, inputs: Inputs, fit: Fit, *, exact: bool) -> Iterator[Capture]:
        return LastLayer.of(self.model, self.runner, fit.task, fit.facts).captures(inputs, exact=exact)

    def decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        return concatenate([self._decompose(captured, fit) for captured in self._captures(inputs, fit, exact=False)])

    def _decompose(self, captured: Capture, fit: Fit) -> UncertaintyOutput:
        rows, task = captured.rows, fit.task.name
        posterior = self._posterior(fit, rows.outputs)

        def decompose(block: slice) -> UncertaintyOutput:
            """A spread reads all the weights' variances, so it is taken for more positions at once than draws are."""
            some = rows[block]
            outputs, spread = some.outputs, posterior.spread(some)
            if self.settings.link != "mc" or task in REGRESSION:
                return from_gaussian(outputs, spread, "posterior", task, fit.noise_for(outputs, some.variance))
            normal = self.shared_normal(len(posterior.units), outputs)
            return in_chunks(
                lambda part: from_draws(spread.at(part).draw(outputs[part], normal), ["posterior"], task, None),
                some.positions,
                cost=some.cost(len(normal)),
            )

        return captured.layout.restore_output(in_chunks(decompose, rows.positions, cost=rows.cost(1), budget=2**22))

    def covariance(self, inputs: Inputs, fit: Fit) -> Tensor:
        def covariance(captured: Capture) -> Tensor:
            outputs = captured.rows.outputs
            self.require_covariances(len(outputs), outputs.shape[1], outputs.dtype)
            root = self._posterior(fit, outputs).spread(captured.rows).root()
            return captured.layout.restore_covariance(root @ root.mT)

        return torch.cat([covariance(captured) for captured in self._captures(inputs, fit, exact=True)])

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        """Draws weights, where the call draws each row's logits: slower, but right between rows."""
        return torch.cat([self._sample(captured, fit) for captured in self._captures(inputs, fit, exact=True)], 1)

    def _sample(self, captured: Capture, fit: Fit) -> Tensor:
        rows, posterior = captured.rows, self._posterior(fit, captured.rows.outputs)
        require_draws(self.settings.n_samples, rows.outputs)
        shape, device = (len(posterior.units), rows.features.shape[1]), rows.outputs.device
        source, draws = generator(self.settings.seed, "weights", device=device), []
        for part in chunks(self.settings.n_samples, cost=shape[0] * shape[1], budget=2**24):
            normal = torch.randn((part.stop - part.start, *shape), generator=source, dtype=torch.float32, device=device)
            draws.append(rows.shifted(posterior.changes(normal.to(rows.outputs))))
        return captured.layout.restore(torch.cat(draws))

    def gradients(self, fit: Fit, data: Data) -> Gradients:
        layer = LastLayer.of(self.model, self.runner, fit.task, fit.facts)
        posterior = self._posterior(fit, fit.tensors["precision"])
        if not fit.tensors["precision"].any():  # the pseudo-inverse: what has no curvature has no gradient either
            variances = posterior.variances
            posterior = replace(posterior, variances=variances * (variances < 1e11 * variances.min()))
        return LastLayerGradients(layer, posterior, fit.noise)

    def stiffened(self, fit: Fit, factor: float) -> Fit:
        variances, precision, units = (fit.tensors[name] for name in ("variances", "precision", "units"))
        added = (factor - 1) * float(precision[0] * units[0].square())
        return replace(
            fit, tensors=fit.tensors | {"variances": 1 / (1 / variances + added), "precision": factor * precision}
        )

    def perturb(self, fit: Fit, gradients: list[Tensor], normal: Callable[[Tensor], Tensor]) -> None:
        pull = fit.tensors["precision"].sqrt()[:, None] * normal(gradients[0])
        if "shift" in fit.tensors:  # it is on the standard weights
            pull = pull / fit.tensors["scale"] + fit.tensors["shift"] * pull[..., -1:]
        gradients[0] += pull

    def groups(self, fit: Fit) -> list[Group]:
        tensors, structure = fit.tensors, fit.facts["curvature"]
        if CURVATURES[structure].basis is KroneckerBasis and "basis/results" not in tensors:
            structure += ", diagonal over outputs"
        name = ", ".join(LastLayer.of(self.model, self.runner, fit.task, fit.facts).names())
        precisions = tensors["precision"].unique().tolist()
        size = sum(tensor.nbytes for tensor in tensors.values())
        return [
            Group(name, structure, tensors["variances"].numel(), size, precisions[0] if len(precisions) == 1 else None)
        ]
