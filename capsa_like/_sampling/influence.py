"""Each training example's part in a row's first-order bootstrap uncertainty.

Under weights w the outputs move by Σᵢ (wᵢ − 1) dᵢ, with dᵢ = J (H + δI)⁻¹ ∇ log pᵢ. The weights have variance 1 and are
all but independent, so `epistemic` is a sum over examples of a square of dᵢ.

The bootstrap in which one Newton step stands in for each refit. A Laplace fit supplies (H + δI)⁻¹, as a part.

Members that differ in their last layer alone. A fit holds their "changes" to it, (M, Z, D).
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._autodiff.head_jacobian import Linearised
from .._autodiff.head_search import find_last_layer
from .._autodiff.last_layer import Capture, LastLayer
from .._core.fit import Fit
from .._core.method import Method, Needs, check_data, with_noise, with_tuned_loss
from .._core.predictive import ByPositions, Draws, Mixture, RowGroup
from .._data.batches import Batch
from .._data.data import Data
from .._errors import ModelError, TooLargeError, warn
from .._kernel.decomposition import statistics_dtype
from .._laplace.engine import Gradients, solve_in_place, weighted_sums
from .._laplace.method import Laplace
from .._laplace.network import NetworkGradients
from .._laplace.prior import least_passing, with_margin
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.parameters import parameters_of, placement, select
from .._model.run import Runner
from .._model.task import Task
from .._model.trials import independent_rows
from .._runtime import budgets
from .._runtime.budgets import chunks, require_draws, require_free
from .._runtime.randomness import dataset_weights, generator
from .members import Copies


class ChangedHeads(Method):
    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup]:
        for captured in self._captures(inputs, fit):
            draws = draws_of_heads(captured.rows, fit.tensors["changes"])
            yield RowGroup(
                captured.layout, draws, captured.tapped if self.is_tapped(fit) else None, captured.rows.outputs
            )

    def is_tapped(self, fit: Fit) -> bool:
        return bool(fit.metadata["last_layer"].heads)

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        def draws(captured: Capture) -> Tensor:
            require_draws(len(changes := fit.tensors["changes"]), captured.rows.outputs)
            return captured.layout.restore(captured.rows.shifted(changes.to(captured.rows.outputs.dtype)))

        return torch.cat(list(map(draws, self._captures(inputs, fit))), 1)

    def passes_once(self, fit: Fit) -> bool:
        return True

    def require_exportable(self, fit: Fit) -> None:
        if not fit.metadata["last_layer"].heads:
            raise ModelError(
                "The model does not end in a linear layer, so each call needs a Jacobian, and cannot be exported. "
                "Use save and load, or an ensemble."
            )

    def _captures(self, inputs: Inputs, fit: Fit) -> Iterator[Capture]:
        return LastLayer.of(self.model, self.runner, fit.task, fit.metadata["last_layer"]).captures(
            inputs, fit.sites if self.is_tapped(fit) else None
        )


def draws_of_heads(rows: Linearised, changes: Tensor) -> ByPositions:
    def at(part: slice) -> Draws:
        some = rows[part]
        return Draws(some.shifted(changes), ["bootstrap"], some.variance)

    changes = changes.to(rows.outputs.dtype)
    return ByPositions(at, rows.positions, changes.shape[0] * changes.shape[1])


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
        part = laplace.fit(task, data, None, self.given_noise(task)).fit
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
            fit = Fit(
                task,
                self.given_noise(task),
                {"changes": steps[0][:, 0].to(dtype)},
                {"last_layer": laplace.last_layer(part)},
            )
        tensors = fit.tensors | {"precision": laplace.prior_precision(part), "examples": examples.to(self.device)}
        metadata = fit.metadata | {"curvature": laplace.curvature(part)}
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
    return laplace.gradients(laplace.fit(task, data, None, noise).fit, data)


@dataclass(frozen=True)
class RowVectors:
    """Some rows, each as its vectors (H + δI)⁻¹ Jᵀu."""

    vectors: list[Tensor]
    owners: Tensor
    """The row of each vector, counted from 0."""
    count: int

    @classmethod
    def join(cls, parts: list["RowVectors"]) -> "RowVectors":
        if len(parts) == 1:
            return parts[0]
        *starts, count = itertools.accumulate((part.count for part in parts), initial=0)
        vectors = list(map(torch.cat, zip(*(part.vectors for part in parts), strict=True)))
        return cls(vectors, torch.cat([part.owners + start for part, start in zip(parts, starts, strict=True)]), count)


@dataclass(frozen=True)
class Attribution:
    model: torch.nn.Module
    runner: Runner
    task: Task
    gradients: Gradients
    max_memory_gib: float

    def groups(self, batches: Iterable[Batch]) -> Iterator[RowVectors]:
        """As many rows at a time as one pass over the training data can serve."""
        zeros = self.gradients.zeros(1)
        like, size = zeros[0], sum(map(Tensor.numel, zeros))
        room = min(budgets.ATTRIBUTION, int(self.max_memory_gib * 2**29 / like.element_size()))
        most = min(budgets.ATTRIBUTION_VECTORS, max(1, room // size))
        held: list[RowVectors] = []
        for batch in batches:
            for inputs, count, vectors in self._parts(batch.inputs, most, size * like.element_size()):
                if held and sum(len(part.owners) for part in held) + vectors > most:
                    yield RowVectors.join(held)
                    held = []
                solved = solve_in_place(self.gradients, self.gradients.of_outputs(inputs))
                owners = torch.arange(count, device=like.device).repeat_interleave(vectors // count)
                held.append(RowVectors(solved, owners, count))
        yield RowVectors.join(held)

    def _parts(self, inputs: Inputs, most: int, vector_bytes: int) -> Iterator[tuple[Inputs, int, int]]:
        """Parts of a batch, each with its number of rows of output and of vectors."""
        reading = self.task.read(self.runner(functional_copy(self.model), inputs))
        count, vectors = reading.layout.shape[0], len(reading.outputs) * self.task.rank
        splits = vectors > most and count == inputs.rows and independent_rows(self.model, self.runner, inputs)
        parts = chunks(count, cost=vectors // count, budget=most) if splits else [slice(0, count)]
        if (needed := 2 * vector_bytes * parts[0].stop * (vectors // count) / 2**30) > self.max_memory_gib:
            raise TooLargeError(
                f"Attributing {parts[0].stop} row(s) of {vectors // count:,} outputs needs {needed:,.2f} GiB, and the "
                f"limit is {self.max_memory_gib:g}. Use output_fn to pick fewer outputs, fewer layers, or a larger "
                "max_memory_gib."
            )
        for part in parts:
            rows = part.stop - part.start
            yield inputs.select(part) if splits else inputs, rows, rows * (vectors // count)

    def squares(self, rows: RowVectors, data: Data, times: Tensor | None) -> Iterator[tuple[Tensor, Tensor]]:
        """For each batch, its examples and their parts in each row, (rows, examples), in float64."""
        for batch, pieces in self.gradients.of_examples(data):
            assert batch.examples is not None
            examples = batch.examples.sort().values
            effects = rows.vectors[0].new_zeros(len(rows.owners), len(examples), dtype=torch.float64)
            for owners, jacobians in pieces:
                places = torch.searchsorted(examples, owners.flatten().contiguous()).to(effects.device)
                for vectors, jacobian in zip(rows.vectors, jacobians, strict=True):
                    if jacobian is not None:
                        effects.index_add_(1, places, jacobian.dots(vectors).flatten(1).double())
            squared = (effects if times is None else effects * times[examples].to(effects)).square()
            yield examples, squared.new_zeros(rows.count, len(examples)).index_add_(0, rows.owners, squared)
