"""The bootstrap in which one Newton step stands in for each refit. A Laplace fit supplies (H + δI)⁻¹, as a part."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from .._data.data import Data
from .._data.resampling import dataset_weights
from .._errors import TooLargeError, warn
from .._kernel.terms import statistics_dtype
from .._laplace.gradients import Gradients, solve_in_place, weighted_sums
from .._laplace.guard import least_passing, with_margin
from .._laplace.method import Laplace
from .._laplace.network.gradients import NetworkGradients
from .._last_layer.discovery import find_last_layer
from .._methods.copies import Copies
from .._methods.fit import Fit
from .._methods.method import Method
from .._methods.needs import Needs
from .._methods.passes import check_data, with_noise, with_tuned_loss
from .._methods.predictive import Mixture, RowGroup
from .._model.inputs import Inputs
from .._model.placement import placement
from .._model.selection import parameters_of, select
from .._model.task import Task
from .._runtime.memory import require_free
from .._runtime.seeds import generator
from .changed_heads import ChangedHeads

_TRIED = 8
_RUINOUS = 50  # times the criterion that the automatic prior allows, which about doubles the model's loss


class Influence(Method):
    needs = Needs(passes=2)
    assumes_noise = True

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self._heads = ChangedHeads(model, options)
        self._copies = Copies(model, options, {"bootstrap": options["n_members"]})

    @property
    def refits(self) -> bool:
        return self.options["prior_precision"] is not None

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        once, times = data.each_once()
        size, masks = _n_parameters(self, data), data.ranks.gather("the examples", once.examples())
        examples, before, count = torch.cat(masks), sum(map(len, masks[: data.ranks.rank])), len(masks[data.ranks.rank])
        dtype = statistics_dtype(placement(self.model)[1])
        self._require_room(size, count, dtype)
        finds_noise = task.likelihood.fits_noise and self.options["noise_std"] is None
        if validation is not None and not finds_noise:
            check_data(self, task, validation)
        task = with_tuned_loss(self, task, data, local=False)
        laplace = laplace_for(self, self.options["curvature"], self.options["prior_precision"])
        part = laplace.learn(task, data, None)
        excess = torch.empty(count, self.options["n_members"], dtype=dtype, device="cpu")
        for member in range(excess.shape[1]):
            weights = dataset_weights(self.options["weights"], examples, self.seed, member)
            excess[:, member] = weights[before : before + count] - 1
        if times is not None:
            excess[: len(times)] *= times[:, None]
        automatic = self.options["prior_precision"] is None
        gradients = laplace.gradients(part, data).sampling(self.seed, data)
        sums = weighted_sums(gradients, once, excess)
        if automatic:
            _perturb_and_centre(laplace, part, sums)
        part = _trusted(laplace, part, gradients, sums, data, automatic=automatic)
        steps = solve_in_place(laplace.gradients(part, data), sums)
        if isinstance(gradients, NetworkGradients):
            fit = self._copies.fit_of(gradients.members(steps), task, data)
        else:
            fit = Fit(task, self.given_noise(task), {"changes": steps[0][:, 0].to(dtype)}, part.metadata)
        tensors = fit.tensors | {"precision": part.tensors["precision"], "examples": examples.to(self.device)}
        metadata = fit.metadata | {"curvature": part.metadata["curvature"]}
        fit = replace(fit, tensors=tensors, metadata=metadata, parts=(part,))
        return with_noise(self, fit, validation or data) if finds_noise else fit

    def gradients(self, fit: Fit, data: Data) -> Gradients:
        return laplace_for(self, fit.metadata["curvature"], self.options["prior_precision"]).gradients(
            fit.parts[0], data
        )

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup | Mixture]:
        return self._drawn(fit).predictive(inputs, fit)

    def is_tapped(self, fit: Fit) -> bool:
        return self._drawn(fit).is_tapped(fit)

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        return self._drawn(fit).sample(inputs, fit)

    def passes_once(self, fit: Fit) -> bool:
        return self._drawn(fit).passes_once(fit)

    def require_exportable(self, fit: Fit) -> None:
        self._drawn(fit).require_exportable(fit)

    def _drawn(self, fit: Fit) -> Method:
        return self._heads if "changes" in fit.tensors else self._copies

    def _require_room(self, size: int, examples: int, dtype: torch.dtype) -> None:
        """A member holds a weight for each example, and its step twice, or once in float64 and once more."""
        count, limit = self.options["n_members"], self.options["max_memory_gib"]
        each = (dtype.itemsize * examples + (dtype.itemsize + 8) * size) / 2**30
        if count * each > limit:
            ways = [f"n_members={int(limit / each)}"] * (limit / each >= 2)
            ways += ["fewer layers"] * (self.options["layers"] != "last")
            ways += ["a larger max_memory_gib"]
            raise TooLargeError(
                f"{count:,} members of {size:,} parameters, with weights for {examples:,} examples, need "
                f"{count * each:,.2f} GiB, and the limit is {limit:g}. Use {' or '.join(ways)}."
            )
        what = f"A bootstrap of {count:,} members of {size:,} parameters"
        require_free(count * each * 2**30, self.device, what, "Use fewer n_members, or fewer layers.")


def _perturb_and_centre(laplace: Laplace, fit: Fit, sums: list[Tensor]) -> None:
    """A model that fits its data perfectly has no gradients to reweight, so each member's prior gets its own centre.

    Their mean is then taken out: the model is the prediction, and the members give only its spread.
    """
    source = generator(laplace.seed, "centres")

    def normal(like: Tensor) -> Tensor:
        return torch.randn(like.shape, generator=source, dtype=torch.float32, device="cpu").to(like)

    for member in zip(*sums, strict=True):
        laplace.engine(fit).perturb(fit, list(member), normal)
    for each in sums:
        each -= each.mean(0)


def _trusted(laplace: Laplace, fit: Fit, sampled: Gradients, sums: list[Tensor], data: Data, *, automatic: bool) -> Fit:
    """The automatic prior, raised until the steps leave the training fit alone. The user's own is only checked.

    An example that the model gets confidently wrong has a full gradient and almost no curvature, so a Newton step
    overshoots. A few steps are tried, each with its mirror image, so that their mean is 0.
    """
    engine = laplace.engine(fit)

    def guard_criterion(factor: float) -> float:
        steps = laplace.gradients(engine.with_scaled_prior(fit, factor), data).solve([one[:_TRIED] for one in sums])
        return sampled.guard_criterion([torch.cat([step, -step]) for step in steps])

    if automatic:
        factor = least_passing(guard_criterion, 1.0, 1.0)
        if not isinstance(sampled, NetworkGradients):
            factor = with_margin(factor, 1.0, fit.task.likelihood)
        return engine.with_scaled_prior(fit, factor)
    if not guard_criterion(1.0) <= _RUINOUS:
        warn(
            f"With prior_precision={laplace.options['prior_precision']:g} the Newton steps overshoot, and the members "
            "lose the model's fit to its training data. Pass a larger one, or leave it automatic."
        )
    return fit


def _n_parameters(method: Method, data: Data) -> int:
    layers = method.options["layers"]
    if layers == "last":
        names = find_last_layer(method.model, method.runner, data.preview()[0].inputs).parameters
    else:
        names = select(method.model, [""] if layers == "all" else layers)
    return sum(parameter.numel() for name, parameter in parameters_of(method.model).items() if name in names)


def laplace_for(method: Method, curvature: str | None, prior: float | None, **more: Any) -> Laplace:
    fixed = {"fisher": "sampled", "link": "probit", "n_samples": 2, "backend": "native", "curvature": curvature}
    return Laplace(method.model, {**method.options, **fixed, "prior_precision": prior, **more})


def head_gradients(method: Method, fit: Fit, data: Data) -> Gradients:
    """The head bootstrap keeps no curvature, so this sums it again, under the prior and the noise of its fit."""
    precision, noise = fit.tensors["precision"].unique().tolist(), fit.noise
    laplace = laplace_for(
        method,
        method.options["curvature"],
        precision[0] if len(precision) == 1 else None,
        noise_std=None if noise is None else noise.sqrt().tolist(),
    )
    task = with_tuned_loss(method, fit.task, data, local=False)
    return laplace.gradients(laplace.learn(task, data, None), data)
