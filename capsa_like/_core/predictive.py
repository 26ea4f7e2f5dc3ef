"""What a method says of the model's outputs, and the one function that takes it to the kernel.

A predictive is `Draws` or `GaussianOutputs`, over flat outputs (P, C). The other forms hand those out a few at a time,
so that memory stays bounded. Each is read once, in order.
"""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import get_args

import torch
from torch import Tensor

from .._errors import OptionError, check_choice
from .._kernel.covariance import Covariance, EigenCovariance
from .._kernel.decomposition import Family, from_covariances, from_draws, nest, of_moments, pool
from .._kernel.gaussian import from_common_classes, from_gaussian, has_long_tail
from .._kernel.layout import Layout, gathered, in_chunks
from .._kernel.output import Measure, UncertaintyOutput
from .._likelihoods.likelihood import Likelihood
from .._model.shared_pass import Tapped
from .._model.task import Task
from .._runtime import budgets
from .._runtime.budgets import chunks, is_all, require_draws


@dataclass(frozen=True)
class Draws:
    outputs: Tensor
    """(*levels, P, C), with one level for each source."""
    sources: Sequence[str]
    variance: Tensor | None = None
    """The noise that a heteroscedastic model predicts. It broadcasts against the outputs."""


@dataclass(frozen=True)
class GaussianOutputs:
    outputs: Tensor
    """The mean."""
    covariance: Covariance
    normal: Tensor | None = None
    """Standard draws (S, Z) with which to average labels. `None` integrates."""
    variance: Tensor | None = None
    cost: int = 0
    """The values that those draws hold for one position, if they should not all be made at once."""


Chunk = Draws | GaussianOutputs
Transform = Callable[[Chunk, int], Chunk]
"""It also gets the number of the chunk's first position."""


@dataclass(frozen=True)
class ByPositions:
    at: Callable[[slice], Chunk]
    positions: int
    cost: int
    """The values held for one of them."""
    budget: int = budgets.CHUNK


@dataclass(frozen=True)
class ByDraws:
    parts: Iterable[Draws]
    """Of the same positions, with one source."""


Predictive = Chunk | ByPositions | ByDraws


@dataclass(frozen=True)
class RowGroup:
    """Some of a call's rows."""

    layout: Layout
    predictive: Predictive
    tapped: Tapped | None = None
    model_outputs: Tensor | None = None
    """The outputs of the method's model as it is, (P, C), if the method computes them anyway."""


@dataclass(frozen=True)
class Mixture:
    """A grid of members, each with a predictive of its own for all rows."""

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
            for part in chunks(predictive.positions, cost=predictive.cost, budget=predictive.budget):
                yield predictive.at(part), start + part.start
        else:
            for chunk in predictive.parts if isinstance(predictive, ByDraws) else [predictive]:
                yield chunk, start
        start += math.prod(group.layout.positions)
    return start


def split(
    predictive: Predictive,
    likelihood: Likelihood,
    noise: Tensor | None = None,
    transform: Transform | None = None,
    start: int = 0,
) -> UncertaintyOutput:
    """The flat result. `noise` is a regression's fitted variance, and `transform` meets each chunk first."""
    family = likelihood.family

    def of(own: Predictive, first: int = 0) -> UncertaintyOutput:
        if isinstance(own, ByPositions):
            return in_chunks(lambda some: of(own.at(some), some.start), own.positions, cost=own.cost, budget=own.budget)
        if isinstance(own, ByDraws):
            return pooled(own.parts)
        chunk = own if transform is None else transform(own, start + first)
        variance = chunk.variance if noise is None or not likelihood.fits_noise else noise.to(chunk.outputs)
        return of_draws(chunk, variance) if isinstance(chunk, Draws) else of_gaussian(chunk, variance)

    def pooled(parts: Iterable[Draws]) -> UncertaintyOutput:
        out, count = None, 0
        for part in parts:
            count += len(part.outputs)
            out = of(part) if out is None else pool(out, of(part), len(part.outputs) / count, family)
        assert out is not None
        return out

    def of_draws(draws: Draws, variance: Tensor | None) -> UncertaintyOutput:
        if family is not Family.MOMENTS:
            return from_draws(draws.outputs, draws.sources, family, None)
        means, variance = likelihood.moments_under(draws.outputs, variance)
        return from_draws(means, draws.sources, family, variance)

    def of_gaussian(gaussian: GaussianOutputs, variance: Tensor | None) -> UncertaintyOutput:
        mean, covariance, normal = gaussian.outputs, gaussian.covariance, gaussian.normal
        if family is Family.MOMENTS:
            prediction, aleatoric, epistemic = likelihood.averaged(mean, covariance.variances(), variance)
            return of_moments(prediction, aleatoric.expand_as(mean), {"posterior": epistemic})
        if normal is None:
            return from_gaussian(mean, covariance, "posterior", family)

        def drawn(rows: slice | Tensor) -> UncertaintyOutput:
            centres, own = _at(mean, covariance, rows)

            def of_some(some: slice) -> UncertaintyOutput:
                centre, part = _at(centres, own, some)
                return from_draws(part.draw(centre, normal), ["posterior"], family, None)

            return in_chunks(of_some, centres.shape[0], cost=gaussian.cost)

        independent = isinstance(covariance, EigenCovariance) and covariance.basis is None
        if independent and has_long_tail(mean, family):
            return from_common_classes(mean, covariance.variances(), normal, "posterior", drawn)
        return drawn(slice(None))

    return likelihood.stamped(of(predictive))


def _at(mean: Tensor, covariance: Covariance, rows: slice | Tensor) -> tuple[Tensor, Covariance]:
    return (mean, covariance) if is_all(rows, mean.shape[0]) else (mean[rows], covariance.at(rows))


def checked_measure(measure: Measure, likelihood: Likelihood) -> Measure:
    """A real target has one split, into variances, which the kernel takes by default."""
    check_choice("measure", measure, get_args(Measure))
    if likelihood.family is Family.MOMENTS and measure == "pairwise_kl":
        raise OptionError(f'measure="pairwise_kl" is for labels, but the task is {likelihood.name!r}. Leave it out.')
    return "entropy" if likelihood.family is Family.MOMENTS else measure


def measured(draws: Draws, likelihood: Likelihood, measure: Measure) -> UncertaintyOutput:
    """`split`, under a checked measure."""
    if measure == "entropy":
        return split(draws, likelihood)
    return likelihood.stamped(from_covariances(draws.outputs, draws.sources, likelihood.family, measure))


def _measured_group(
    group: RowGroup | Mixture, task: Task, transform: Transform | None, start: int, measure: Measure
) -> tuple[Layout, UncertaintyOutput]:
    """On the very draws that the entropy would take, so the prediction is the same."""
    if isinstance(group, RowGroup) and isinstance(own := group.predictive, ByPositions):

        def of(some: slice) -> UncertaintyOutput:
            return measured(_all_draws(own.at(some), transform, start + some.start), task.likelihood, measure)

        return group.layout, in_chunks(of, own.positions, cost=own.cost, budget=own.budget)
    layout, draws = _joined_draws([group], task, transform, start)
    return layout, measured(draws, task.likelihood, measure)


def _all_draws(own: Predictive, transform: Transform | None, start: int) -> Draws:
    if isinstance(own, ByPositions):
        return _all_draws(own.at(slice(0, own.positions)), transform, start)
    if isinstance(own, ByDraws):
        parts = [_all_draws(part, transform, start) for part in own.parts]
        return Draws(torch.cat([part.outputs for part in parts]), parts[0].sources)
    chunk = own if transform is None else transform(own, start)
    if isinstance(chunk, Draws):
        return chunk
    if chunk.normal is None:
        raise OptionError('This measure needs draws, and link="probit" makes none. Use link="mc".')
    require_draws(len(chunk.normal), chunk.outputs)
    return Draws(chunk.covariance.draw(chunk.outputs, chunk.normal), ["posterior"])


def _joined_draws(
    groups: Iterable[RowGroup | Mixture], task: Task, transform: Transform | None, start: int
) -> tuple[Layout, Draws]:
    """Of consecutive groups of rows."""
    layouts, parts = [], []
    for group in groups:
        if isinstance(group, RowGroup):
            layout, draws = group.layout, _all_draws(group.predictive, transform, start)
        else:
            own, members = zip(*(_joined_draws(m, task, transform, start) for m in group.members), strict=True)
            stacked = torch.stack([member.outputs for member in members]).unflatten(0, list(group.levels.values()))
            layout, draws = own[0], Draws(stacked, [*group.levels, *members[0].sources])
        layouts.append(layout)
        parts.append(draws)
        start += math.prod(layout.positions)
    shape = torch.Size([sum(layout.shape[0] for layout in layouts), *layouts[0].shape[1:]])
    return task.layout(shape), Draws(torch.cat([part.outputs for part in parts], -2), parts[0].sources)


def flat_result(
    group: RowGroup | Mixture, task: Task, noise: Tensor | None, transform: Transform | None = None, start: int = 0
) -> tuple[Layout, UncertaintyOutput]:
    if isinstance(group, RowGroup):
        return group.layout, split(group.predictive, task.likelihood, noise, transform, start)
    each = [gathered(results(member, task, noise, transform, start)) for member in group.members]
    layout = task.layout(each[0].prediction.shape)
    return layout, task.likelihood.stamped(nest(list(map(layout.flatten_output, each)), group.levels, task.family))


def results(
    groups: Iterable[RowGroup | Mixture],
    task: Task,
    noise: Tensor | None,
    transform: Transform | None = None,
    start: int = 0,
    measure: Measure = "entropy",
) -> Iterator[UncertaintyOutput]:
    """In the model's own shape."""
    for group in groups:
        if measure == "entropy":
            layout, out = flat_result(group, task, noise, transform, start)
        else:
            layout, out = _measured_group(group, task, transform, start, measure)
        start += math.prod(layout.positions)
        yield layout.restore_output(out)
