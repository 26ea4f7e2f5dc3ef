"""Laplace on a last layer, which needs only that layer's features: one forward pass, whatever the outputs."""

import torch
from torch import Tensor

from .._curvature import CURVATURES
from .._curvature.laplace import LaplaceFit
from .._curvature.posterior import Posterior
from .._errors import TooLargeError
from .._kernel import QUADRATURE_NODES, from_draws, from_gaussian
from .._likelihoods import REGRESSION
from .._model.batches import Inputs
from .._model.data import Data
from .._model.task import Task
from .._output import UncertaintyOutput, chunks, in_chunks
from .._reservoir import Reservoir
from .._seeds import generator
from .fit import Fit
from .laplace_engine import Engine
from .last_layer import LastLayer, gibibytes


class LastLayerLaplace(Engine):
    def learn(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> Fit:
        settings, prior = self.settings, self.settings.prior_precision
        assert not isinstance(prior, dict)
        layer, first = LastLayer.find(self.model, self.runner, task, data)
        weights = first.weights()
        self._check_size(*weights.shape)
        laplace = LaplaceFit(CURVATURES[settings.curvature], weights, task.name, task.n_outputs, noise)
        held_out = layer.held_out_rows(validation, settings.seed)
        reservoir = Reservoir(settings.seed) if laplace.wants_sample(prior) else None
        for rows, _, _ in layer.labelled_rows(data):
            laplace.add(rows)
            if reservoir:
                reservoir.add(rows)
        sample = reservoir.rows() if reservoir else None
        solution = laplace.solve(prior, biased=first.biased, training=sample, held_out=held_out)
        posterior = solution.posterior
        tensors = {f"basis/{name}": tensor for name, tensor in vars(posterior.basis).items()}
        tensors |= {"variances": posterior.variances, "units": posterior.units}
        tensors = {name: tensor.to(first.rows.outputs.dtype) for name, tensor in tensors.items()}
        tensors["precision"] = solution.row_precisions
        return Fit(task, solution.noise if task.name == "regression" else None, tensors, layer.facts)

    def _check_size(self, n_results: int, n_features: int) -> None:
        curvature, limit = self.settings.curvature, self.settings.max_memory_gib
        sizes = {name: gibibytes(kind.peak_values(n_results, n_features)) for name, kind in CURVATURES.items()}
        if sizes[curvature] > limit:
            fitting = [f"curvature={name!r}" for name, size in sizes.items() if size <= limit]
            raise TooLargeError(
                f"curvature={curvature!r} for a last layer of {n_results} × {n_features} weights needs "
                f"{sizes[curvature]:,.2f} GiB, and the limit is {limit:g}. "
                f"Pass {' or '.join([*fitting, 'a larger max_memory_gib'])}."
            )

    def _posterior(self, fit: Fit, like: Tensor) -> Posterior:
        tensors = {name: tensor.to(like.dtype) for name, tensor in fit.tensors.items()}
        basis = {name.removeprefix("basis/"): t for name, t in tensors.items() if name.startswith("basis/")}
        return Posterior(CURVATURES[self.settings.curvature].basis(**basis), tensors["variances"], tensors["units"])

    def decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        captured, task = LastLayer.of(self.model, self.runner, fit).capture(inputs), fit.task.name
        posterior = self._posterior(fit, captured.rows.outputs)
        size = len(posterior.units)
        draws = self.settings.link == "mc" and task not in REGRESSION

        def decompose(part: slice) -> UncertaintyOutput:
            rows = captured.rows[part]
            spread = posterior.spread(rows)
            if not draws:
                noise = fit.noise_for(rows.outputs, rows.variance)
                return from_gaussian(rows.outputs, spread, "posterior", task, noise)
            normal = self.shared_normal(size, rows.outputs)
            return from_draws(spread.draw(rows.outputs, normal), ["posterior"], task, None)

        cost = size * (self.settings.n_samples if draws else QUADRATURE_NODES)
        return captured.layout.restore_output(in_chunks(decompose, len(captured.rows), cost=cost))

    def covariance(self, inputs: Inputs, fit: Fit) -> Tensor:
        captured = LastLayer.of(self.model, self.runner, fit).capture(inputs, exact=True)
        root = self._posterior(fit, captured.rows.outputs).spread(captured.rows).root()
        return captured.layout.restore_covariance(root @ root.mT)

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        """Draws weights, where the call draws each row's logits: slower, but right between rows."""
        captured = LastLayer.of(self.model, self.runner, fit).capture(inputs, exact=True)
        rows, posterior = captured.rows, self._posterior(fit, captured.rows.outputs)
        shape = (len(posterior.units), rows.features.shape[1])
        source, draws = generator(self.settings.seed, "weights"), []
        for part in chunks(self.settings.n_samples, cost=shape[0] * shape[1], budget=2**24):
            normal = torch.randn((part.stop - part.start, *shape), generator=source, dtype=torch.float32)
            draws.append(rows.shifted(posterior.changes(normal.to(rows.outputs))))
        return captured.layout.restore(torch.cat(draws))
