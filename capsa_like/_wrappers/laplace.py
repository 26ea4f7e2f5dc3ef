from typing import Any, Unpack

import torch
from torch import Tensor, nn

from .._curvature import CURVATURES
from .._curvature.laplace import LaplaceFit
from .._curvature.posterior import Posterior
from .._errors import TooLargeError, check_choice, check_integer, check_positive
from .._kernel import QUADRATURE_NODES, from_draws, from_gaussian
from .._likelihoods import REGRESSION
from .._model.batches import Inputs
from .._model.data import Data
from .._model.task import Task
from .._output import UncertaintyOutput, chunks, in_chunks
from .._reservoir import Reservoir
from .._seeds import generator
from .._spread import matched_normal
from .fit import Fit
from .last_layer import LastLayerWrapper, gibibytes
from .options import SharedOptions


class LaplaceWrapper(LastLayerWrapper):
    """A Gaussian posterior over the last layer's weights, with covariance Σ = (Σᵢ JᵢᵀΛᵢJᵢ + δI)⁻¹.

    Args:
        model: a trained module. It is never changed.
        curvature: "kfac", "diagonal" or "full".
        layers: "last".
        prior_precision: δ as a number, "evidence", or `None` for automatic, which uses `validation` if given.
        link: how Gaussian logits become probabilities: "mc" draws them, and "probit" integrates.
        n_samples: the number of draws for "mc" and for `sample`.
        backend: "native".
        max_memory_gib: `fit` refuses a curvature that needs more.
        options: `task`, `class_dim`, `from_logits`, `noise_std`, `output_fn`, `batch_fn` and `seed`.
    """

    _free_options = ("link", "n_samples", "max_memory_gib")

    def __init__(
        self,
        model: nn.Module,
        *,
        curvature: str = "kfac",
        layers: str = "last",
        prior_precision: float | str | None = None,
        link: str = "mc",
        n_samples: int = 100,
        backend: str = "native",
        max_memory_gib: float = 8.0,
        **options: Unpack[SharedOptions],
    ):
        check_choice("curvature", curvature, CURVATURES)
        check_choice("layers", layers, ["last"])
        check_choice("link", link, ["mc", "probit"])
        check_choice("backend", backend, ["native"])
        if isinstance(prior_precision, str):
            check_choice("prior_precision", prior_precision, ["evidence"])
        elif prior_precision is not None:
            prior_precision = check_positive("prior_precision", prior_precision)
        own = {
            "curvature": curvature,
            "layers": layers,
            "prior_precision": prior_precision,
            "link": link,
            "n_samples": check_integer("n_samples", n_samples, minimum=2),
            "backend": backend,
            "max_memory_gib": check_positive("max_memory_gib", max_memory_gib),
        }
        super().__init__(model, own, options)
        self._normal: Tensor | None = None

    def covariance(self, *args: Any, **kwargs: Any) -> Tensor:
        """J Σ Jᵀ for each row, token or pixel: (..., outputs, outputs)."""
        inputs = Inputs(args, kwargs)
        with self._calling(inputs):
            fit = self._current_fit(inputs)
            captured = self._capture(inputs, fit, exact=True)
            root = self._posterior(fit, captured.rows.outputs).spread(captured.rows).root()
            layout, size = captured.layout, root.shape[1]
            lone = layout.axis is None and len(layout.shape) > 1 and layout.shape[-1] == 1
            return (root @ root.mT).reshape(*(layout.shape[:-1] if lone else layout.positions), size, size)

    def _learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        heads, first = self._find_layer(task, data)
        weights, noise = first.weights(), self._given_noise(task)
        self._check_size(*weights.shape)
        laplace = LaplaceFit(CURVATURES[self.curvature], weights, task.name, task.n_outputs, noise)
        held_out = self._held_out_rows(task, heads, validation)
        reservoir = Reservoir(self.seed) if laplace.wants_sample(self.prior_precision) else None
        for rows, _, _ in self._labelled_rows(task, heads, data):
            laplace.add(rows)
            if reservoir:
                reservoir.add(rows)
        sample = reservoir.rows() if reservoir else None
        solution = laplace.solve(self.prior_precision, biased=first.biased, training=sample, held_out=held_out)
        posterior = solution.posterior
        tensors = {f"basis/{name}": tensor for name, tensor in vars(posterior.basis).items()}
        tensors |= {"variances": posterior.variances, "units": posterior.units}
        tensors = {name: tensor.to(first.rows.outputs.dtype) for name, tensor in tensors.items()}
        tensors["precision"] = solution.row_precisions
        return Fit(task, solution.noise if task.name == "regression" else None, tensors, self._facts(heads))

    def _check_size(self, n_results: int, n_features: int) -> None:
        sizes = {name: gibibytes(kind.peak_values(n_results, n_features)) for name, kind in CURVATURES.items()}
        if sizes[self.curvature] > self.max_memory_gib:
            fitting = [f"curvature={name!r}" for name, size in sizes.items() if size <= self.max_memory_gib]
            raise TooLargeError(
                f"curvature={self.curvature!r} for a last layer of {n_results} × {n_features} weights needs "
                f"{sizes[self.curvature]:,.2f} GiB, and the limit is {self.max_memory_gib:g}. "
                f"Pass {' or '.join([*fitting, 'a larger max_memory_gib'])}."
            )

    def _posterior(self, fit: Fit, like: Tensor) -> Posterior:
        tensors = {name: tensor.to(like.dtype) for name, tensor in fit.tensors.items()}
        basis = {name.removeprefix("basis/"): t for name, t in tensors.items() if name.startswith("basis/")}
        return Posterior(CURVATURES[self.curvature].basis(**basis), tensors["variances"], tensors["units"])

    def _decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        captured, task = self._capture(inputs, fit), fit.task.name
        posterior = self._posterior(fit, captured.rows.outputs)
        size = len(posterior.units)
        draws = self.link == "mc" and task not in REGRESSION

        def decompose(part: slice) -> UncertaintyOutput:
            rows = captured.rows[part]
            spread = posterior.spread(rows)
            if not draws:
                return from_gaussian(
                    rows.outputs, spread, "posterior", task, self._noise(fit, rows.outputs, rows.variance)
                )
            normal = self._shared_normal(size).to(rows.outputs, copy=True)
            return from_draws(spread.draw(rows.outputs, normal), ["posterior"], task, None)

        cost = size * (self.n_samples if draws else QUADRATURE_NODES)
        return captured.layout.restore_output(in_chunks(decompose, len(captured.rows), cost=cost))

    def _shared_normal(self, size: int) -> Tensor:
        normal = self._normal
        if normal is None or normal.shape[1] != size:
            normal = self._normal = matched_normal(self.n_samples, size, generator(self.seed, "link"))
        return normal

    def _sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        """Draws weights, where the call draws each row's logits: slower, but right between rows."""
        captured = self._capture(inputs, fit, exact=True)
        rows, posterior = captured.rows, self._posterior(fit, captured.rows.outputs)
        shape = (len(posterior.units), rows.features.shape[1])
        source, draws = generator(self.seed, "weights"), []
        for part in chunks(self.n_samples, cost=shape[0] * shape[1], budget=2**24):
            normal = torch.randn((part.stop - part.start, *shape), generator=source, dtype=torch.float32)
            draws.append(rows.shifted(posterior.changes(normal.to(rows.outputs))))
        return captured.layout.restore(torch.cat(draws))
