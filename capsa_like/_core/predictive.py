"""A method's distribution over the model's outputs, and the functions that take it to the kernel.

A predictive is `Draws` or `GaussianOutputs`, over flat outputs (P, C). `ByPositions` and `ByDraws` yield those a
chunk at a time, so that memory stays bounded. A `RowGroup` adds the layout of the rows, and a `Mixture` joins the
members of a nest. Each is read once, in order.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from .._errors import OptionError, check_choice
from .._kernel.covariance import Covariance, EigenCovariance
from .._kernel.decomposition import (
    Family,
    combine_members,
    from_draws,
    from_draws_with_measure,
    moments_output,
    pool_draws,
)
from .._kernel.gaussian import from_common_classes, from_gaussian, from_second_order, has_long_tail
from .._kernel.layout import Layout, concatenate_stream, in_chunks
from .._kernel.output import Measure, UncertaintyOutput
from .._likelihoods.likelihood import Likelihood
from .._model.early_layers import LayerOutputs
from .._model.task import Task
from .._runtime import budgets
from .._runtime.budgets import chunks, require_draws, selects_all

_NEGLIGIBLE_NATS = 1e-9


@dataclass(frozen=True)
class Draws:
    """Samples of the model's outputs."""

    outputs: Tensor
    """(*levels, P, C), with one level for each source."""
    sources: Sequence[str]
    variance: Tensor | None = None
    """The noise that a heteroscedastic model predicts. It broadcasts against the outputs."""


@dataclass(frozen=True)
class GaussianOutputs:
    """A Gaussian over the model's outputs at each position."""

    outputs: Tensor
    """The mean."""
    covariance: Covariance
    normal: Tensor | None = None
    """Standard draws (S, Z) with which to average labels. `None` integrates."""
    variance: Tensor | None = None
    cost: int = 0
    """How many values those draws take for one position, so that they are made in chunks. 0 makes all at once."""
    second_order: bool = False
    """Whether labels are averaged by the second-order formula, which `fit` has found to be accurate."""


Chunk = Draws | GaussianOutputs
Transform = Callable[[Chunk, int], Chunk]
"""A stage's change to a chunk, given the index of the chunk's first position."""


@dataclass(frozen=True)
class ByPositions:
    """A predictive that `at` computes for a slice of its positions at a time."""

    at: Callable[[slice], Chunk]
    positions: int
    cost: int
    """How many values a chunk holds for each position."""
    budget: int = budgets.CHUNK
    device: torch.device | None = None


@dataclass(frozen=True)
class ByDraws:
    """A predictive whose draws come a few at a time."""

    parts: Iterable[Draws]
    """Successive draws for the same positions, from one source."""


Predictive = Chunk | ByPositions | ByDraws


@dataclass(frozen=True)
class RowGroup:
    """The predictive for some of a call's rows."""

    layout: Layout
    predictive: Predictive
    layer_outputs: LayerOutputs | None = None
    """The features and early layers that stages read, if the method's pass shows them."""
    model_outputs: Tensor | None = None
    """The outputs of the method's model as it is, (P, C), if the method computes them anyway."""


@dataclass(frozen=True)
class Mixture:
    """A grid of members, each with a predictive for all the rows."""

    members: Iterable[Iterable["RowGroup | Mixture"]]
    levels: dict[str, int]
    starts_with_the_model: bool = False
    """Whether the first member is the user's first model, and not one that `fit` has trained."""


def predictive_chunks(groups: Iterable[RowGroup | Mixture], start: int = 0) -> Generator[tuple[Chunk, int], None, int]:
    """Yield each chunk of a predictive with the index of its first position, and return the index after the last.

    A position comes once for each member of a mixture, and once for each part of its draws.
    """
    for group in groups:
        if isinstance(group, Mixture):
            end = start
            for member in group.members:
                end = yield from predictive_chunks(member, start)
            start = end
            continue
        predictive = group.predictive
        if isinstance(predictive, ByPositions):
            for part in chunks(
                predictive.positions, cost=predictive.cost, budget=predictive.budget, device=predictive.device
            ):
                yield predictive.at(part), start + part.start
        else:
            for chunk in predictive.parts if isinstance(predictive, ByDraws) else [predictive]:
                yield chunk, start
        start += math.prod(group.layout.positions)
    return start


def split_uncertainty(
    predictive: Predictive,
    likelihood: Likelihood,
    noise: Tensor | None = None,
    transform: Transform | None = None,
    start: int = 0,
    measure: Measure = "entropy",
    *,
    class_first: bool = False,
) -> UncertaintyOutput:
    """Return the flat result of a predictive.

    `noise` is a regression's fitted variance. `transform` is applied to each chunk first, and `start` is the index of
    the first position in the whole call. `measure` must come from `checked_measure`, and all measures take the same
    draws. `class_first` is that of `in_chunks`.
    """
    if isinstance(predictive, ByPositions):

        def split(part: slice) -> UncertaintyOutput:
            return split_uncertainty(predictive.at(part), likelihood, noise, transform, start + part.start, measure)

        cost, budget, device = predictive.cost, predictive.budget, predictive.device
        return in_chunks(split, predictive.positions, cost=cost, budget=budget, device=device, class_first=class_first)
    if measure != "entropy":
        draws = _all_draws(predictive, transform, start)
        return likelihood.with_task(from_draws_with_measure(draws.outputs, draws.sources, likelihood.family, measure))
    if isinstance(predictive, ByDraws):
        out, count = None, 0
        for part in predictive.parts:
            count += len(part.outputs)
            latest = split_uncertainty(part, likelihood, noise, transform, start)
            out = latest if out is None else pool_draws(out, latest, len(part.outputs) / count, likelihood.family)
        assert out is not None
        return likelihood.with_task(out)
    chunk = predictive if transform is None else transform(predictive, start)
    variance = chunk.variance if noise is None or not likelihood.fits_noise else noise.to(chunk.outputs)
    if isinstance(chunk, Draws):
        return likelihood.with_task(_split_draws(chunk, likelihood, variance))
    return likelihood.with_task(_split_gaussian(chunk, likelihood, variance))


def _split_draws(draws: Draws, likelihood: Likelihood, variance: Tensor | None) -> UncertaintyOutput:
    if likelihood.family is not Family.MOMENTS:
        return from_draws(draws.outputs, draws.sources, likelihood.family, None)
    means, variance = likelihood.moments_under(draws.outputs, variance)
    return from_draws(means, draws.sources, likelihood.family, variance)


def _split_gaussian(gaussian: GaussianOutputs, likelihood: Likelihood, variance: Tensor | None) -> UncertaintyOutput:
    mean, covariance, normal, family = gaussian.outputs, gaussian.covariance, gaussian.normal, likelihood.family
    if family is Family.MOMENTS:
        prediction, aleatoric, epistemic = likelihood.gaussian_moments(mean, covariance.variances(), variance)
        return moments_output(prediction, aleatoric.expand_as(mean), {"posterior": epistemic})
    if gaussian.second_order:
        return from_second_order(mean, covariance, "posterior", family)
    if normal is None:
        return from_gaussian(mean, covariance, "posterior", family)

    def by_sampling(rows: slice | Tensor) -> UncertaintyOutput:
        row_mean, row_covariance = _at(mean, covariance, rows)

        def draw_at(positions: slice) -> UncertaintyOutput:
            part_mean, part_covariance = _at(row_mean, row_covariance, positions)
            return from_draws(part_covariance.draw(part_mean, normal), ["posterior"], family, None)

        return in_chunks(draw_at, row_mean.shape[0], cost=gaussian.cost, device=mean.device)

    independent = isinstance(covariance, EigenCovariance) and covariance.basis is None
    if independent and has_long_tail(mean, family):
        return from_common_classes(mean, covariance.variances(), normal, "posterior", by_sampling)
    return by_sampling(slice(None))


def _at(mean: Tensor, covariance: Covariance, rows: slice | Tensor) -> tuple[Tensor, Covariance]:
    """Select some positions of a Gaussian, with no new views if that is all of them."""
    return (mean, covariance) if selects_all(rows, mean.shape[0]) else (mean[rows], covariance.at(rows))


def second_order_errors(gaussian: GaussianOutputs, positions: Tensor, family: Family, margin: float) -> Tensor:
    """Return the relative error of the second-order formula at these positions, under `margin` times the covariance.

    It is the larger of the errors in `epistemic` and in `total`, against integration.
    """
    mean, covariance = _at(gaussian.outputs, gaussian.covariance, positions)
    covariance = covariance.scaled(mean.new_full((), margin**0.5))
    formula, exact = (split(mean, covariance, "posterior", family) for split in (from_second_order, from_gaussian))
    values, expected = (torch.stack([out.epistemic, out.total]) for out in (formula, exact))
    return ((values - expected).abs() / (expected + _NEGLIGIBLE_NATS)).amax(0).flatten()


def checked_measure(measure: Measure, likelihood: Likelihood) -> Measure:
    """Return the measure to use. Real targets have only the split into variances, which the default gives."""
    check_choice("measure", measure, get_args(Measure))
    if likelihood.family is Family.MOMENTS and measure == "pairwise_kl":
        raise OptionError(f'measure="pairwise_kl" is for labels, but the task is {likelihood.name!r}. Leave it out.')
    return "entropy" if likelihood.family is Family.MOMENTS else measure


def _all_draws(predictive: Predictive, transform: Transform | None, start: int) -> Draws:
    """Return all of a predictive's draws at once."""
    if isinstance(predictive, ByPositions):
        return _all_draws(predictive.at(slice(0, predictive.positions)), transform, start)
    if isinstance(predictive, ByDraws):
        parts = [_all_draws(part, transform, start) for part in predictive.parts]
        return Draws(torch.cat([part.outputs for part in parts]), parts[0].sources)
    chunk = predictive if transform is None else transform(predictive, start)
    if isinstance(chunk, Draws):
        return chunk
    if chunk.normal is None:
        raise OptionError('This measure needs draws, and link="probit" makes none. Use link="mc".')
    require_draws(len(chunk.normal), chunk.outputs)
    return Draws(chunk.covariance.draw(chunk.outputs, chunk.normal), ["posterior"])


def _joined_draws(
    groups: Iterable[RowGroup | Mixture], task: Task, transform: Transform | None, start: int
) -> tuple[Layout, Draws]:
    """Return all the draws of consecutive groups of rows, with an axis for each level of a mixture."""
    layouts, parts = [], []
    for group in groups:
        if isinstance(group, RowGroup):
            layout, draws = group.layout, _all_draws(group.predictive, transform, start)
        else:
            by_member = [_joined_draws(member, task, transform, start) for member in group.members]
            member_layouts, members = zip(*by_member, strict=True)
            stacked = torch.stack([member.outputs for member in members]).unflatten(0, list(group.levels.values()))
            layout, draws = member_layouts[0], Draws(stacked, [*group.levels, *members[0].sources])
        layouts.append(layout)
        parts.append(draws)
        start += math.prod(layout.positions)
    shape = torch.Size([sum(layout.shape[0] for layout in layouts), *layouts[0].shape[1:]])
    return task.layout(shape), Draws(torch.cat([part.outputs for part in parts], -2), parts[0].sources)


def flat_result(
    group: RowGroup | Mixture,
    task: Task,
    noise: Tensor | None,
    transform: Transform | None = None,
    start: int = 0,
    measure: Measure = "entropy",
) -> tuple[Layout, UncertaintyOutput]:
    """Return a group's layout and its result in flat shapes."""
    likelihood = task.likelihood
    if isinstance(group, RowGroup):
        class_first = group.layout.is_class_first
        out = split_uncertainty(group.predictive, likelihood, noise, transform, start, measure, class_first=class_first)
        return group.layout, out
    if measure != "entropy":  # only the entropy's split can be combined from the members' results
        layout, draws = _joined_draws([group], task, transform, start)
        return layout, split_uncertainty(draws, likelihood, measure=measure)
    by_member = [concatenate_stream(group_results(member, task, noise, transform, start)) for member in group.members]
    layout = task.layout(by_member[0].prediction.shape)
    out = combine_members([layout.flatten_output(member) for member in by_member], group.levels, task.family)
    return layout, likelihood.with_task(out)


def group_results(
    groups: Iterable[RowGroup | Mixture],
    task: Task,
    noise: Tensor | None,
    transform: Transform | None = None,
    start: int = 0,
    measure: Measure = "entropy",
) -> Iterator[UncertaintyOutput]:
    """Yield the result of each group of rows, in the model's own shape."""
    for group in groups:
        layout, out = flat_result(group, task, noise, transform, start, measure)
        start += math.prod(layout.positions)
        yield layout.restore_output(out)
