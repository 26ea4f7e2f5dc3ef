"""Novelty: several out-of-distribution (OOD) scores of a row, joined into one on the scale of held-out rows.

A `Reference`, fitted on in-distribution rows, gives K raw scores, where higher is more unusual. The `Scale` of
`novelty_scale.py` joins them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.fit import Fit
from .._core.method import Method, Needs
from .._core.stage import Learner, ObservedBatch, Readings, Sets, Stage
from .._errors import DataError
from .._kernel.decomposition import Family
from .._kernel.output import UncertaintyOutput, with_fields
from .._model.early_layers import CHANNELS, COLOURS, COLUMNS, INPUT, MOMENTS, PADDING, TEXTURE, LayerOutputs, Site
from .._runtime import budgets
from .._runtime.budgets import map_chunks
from .._runtime.randomness import generator
from .._runtime.state import stored, with_dtype
from .cross_validation import make_folds, near_copy_ids, require_enough_rows
from .extrapolation import TargetMoments, TargetSums
from .features import (
    MIN_CLUSTER_SIZE,
    Rows,
    Sample,
    cluster_centres,
    covariance,
    first_with_each_id,
    impute,
    ledoit_wolf,
    sketch_features,
    whitening,
)
from .novelty_scale import DISTANCE, JOINT_COLUMNS, MEAN_LOG_PROB, Scale

NOVELTY = "novelty"  # the key of the result in readings and extras

_MASKED_LOG_PROB = -1e3  # anything lower is that of a masked class
_ENOUGH_CROSS_FITTED = 2000  # rows, after which no more folds are scored

# Centres and Gaussians.
_CLOSE_DISTANCE = 0.02  # between centres that float32 cosines can hardly tell apart, as where features collapse
_MIN_SHRINKAGE = 0.01  # so that rounding, as under autocast, does not look novel
_MIN_DEVIATION = 0.05  # of a channel's usual one, before its logarithm is taken
_MIN_SPREAD = 1e-3  # of a layer's widest, for a statistic that hardly varies
_INFINITE = 1e12

# Histograms.
_MAX_IDS = 2**14
_MAX_SINGLETONS = 0.05  # the share of rows with an id of their own, past which a column's ids are no categories
_MIN_BINS, _MAX_BINS = 4, 32
_N_OUTSIDE = 4  # values on each side that lie beyond the even bins
_COLUMN_ROUNDING = 0.005  # of a value, as in bfloat16
_RANGE_STEPS = 12  # across a column's bins. The distance beyond them is measured in such steps
_ROWS_PER_STEP = 4  # of the outermost bin's, where that makes the steps shorter: a dense edge is a sharp one


@dataclass(frozen=True)
class RowSummaries(Rows):
    """What novelty reads of N rows. Tokens and pixels are averaged over a row."""

    features: Tensor
    """The last layer's input at length 1, (N, D)."""
    mean_log_prob: Tensor | None
    """A classifier's, (N,)."""
    table: Tensor | None
    """The inputs, if they are a table, (N, columns)."""
    sites: list[Tensor]
    """For each other site, the mean and the deviations of each channel, (N, statistics, channels)."""


@stored("novelty gaussian")
@dataclass(frozen=True)
class Gaussian:
    """A Gaussian over a site's means and log deviations. A gain on the input moves all those logs by one step."""

    floors: Tensor
    """Added to the deviations before their logarithm, (statistics − 1, channels)."""
    mean: Tensor
    whitening: Tensor

    @classmethod
    def fit(cls, summaries: Tensor) -> "Gaussian":
        floors = _MIN_DEVIATION * summaries[:, 1:].nanmean(0).nan_to_num() + 1e-12
        values = impute(cls._coordinates(summaries, floors))  # the model may fill in missing values itself
        mean, std = values.mean(0), values.std(0)
        std = std.clamp(min=_MIN_SPREAD * float(std.median()) or _MIN_SPREAD * float(std.max()) or 1.0)
        standard = (values - mean) / std
        matrix = covariance(standard)
        root = whitening(matrix, max(_MIN_SHRINKAGE, ledoit_wolf(standard, matrix)))
        return cls(floors, mean, root.to(std) / std[:, None])

    def squared_mahalanobis(self, summaries: Tensor) -> Tensor:
        centred = (self._coordinates(summaries, self.floors) - self.mean).nan_to_num(0, _INFINITE, -_INFINITE)
        return (centred @ self.whitening).square().sum(1)

    @staticmethod
    def _coordinates(summaries: Tensor, floors: Tensor) -> Tensor:
        if not len(floors):
            return summaries.flatten(1)
        return torch.cat([summaries[:, :1], (summaries[:, 1:] + floors).log()], 1).flatten(1)


@stored("novelty histograms")
@dataclass(frozen=True)
class Histograms:
    """A histogram of each column of a table. Fields are (columns,), unless they say otherwise.

    A column of ids has a bin for each id. Any other has even bins between its extreme quantiles. Each has three more:
    for NaN, for lower values and for higher ones. A bin's score is −log of the share of rows in bins that are as rare.
    """

    lows: Tensor
    widths: Tensor
    n_bins: Tensor
    starts: Tensor
    """Where each column's bins start in `scores`."""
    scores: Tensor
    """(bins of all columns,)"""
    edge_counts: Tensor | None = None
    """The rows in each column's first and last even bin, (2, columns)."""

    @classmethod
    def fit(cls, table: Tensor) -> "Histograms":
        lows, widths, n_bins, scores, edges = zip(*map(_histogram, table.to("cpu", torch.float64).T), strict=True)
        lengths = torch.tensor(list(map(len, scores)), device=table.device)
        bins = table.new_tensor(lows), table.new_tensor(widths), table.new_tensor(n_bins)
        return cls(*bins, lengths.cumsum(0) - lengths, torch.cat(scores).to(table), torch.stack(edges, 1).to(table))

    def surprisals(self, table: Tensor) -> Tensor:
        """Return the score of each value, (N, columns). It goes on rising with the distance beyond a column's bins."""
        places = (table - self.lows) / self.widths
        below, above = self._steps_per_bin
        steps = ((places - self.n_bins) * above).maximum(-places * below).clamp(min=0).nan_to_num(0, 1e30)
        scores = self.scores[self.starts + _bin_index(places, self.n_bins)]
        return scores.add(steps.log1p(), alpha=2)

    @cached_property
    def _steps_per_bin(self) -> tuple[Tensor, ...]:
        """Below and above the bins."""
        steps = (_RANGE_STEPS / self.n_bins).expand(2, -1)
        return (steps if self.edge_counts is None else steps.maximum(self.edge_counts / _ROWS_PER_STEP)).unbind()


@stored("novelty reference")
@dataclass(frozen=True)
class Reference:
    """The statistics of in-distribution rows that new rows are scored against."""

    centres: Tensor
    """Unit vectors along the means of clusters of features, (centres, D)."""
    has_close_centres: bool
    """Whether it takes float64 to find the nearest."""
    sites: list[Gaussian]
    columns: Histograms | None
    joint_columns: Gaussian | None
    """For a table that is not too wide."""

    @classmethod
    def fit(cls, rows: RowSummaries, ids: Tensor) -> "Reference":
        points = rows.features[first_with_each_id(ids)]
        centres = cluster_centres(points, len(points))
        has_close_centres = bool((centres @ centres.T).fill_diagonal_(-1).max() > 1 - _CLOSE_DISTANCE**2 / 2)
        columns = joint_columns = None
        if rows.table is not None:
            columns = Histograms.fit(rows.table)
            if rows.table.shape[1] <= budgets.EARLY_CHANNELS:
                joint_columns = Gaussian.fit(rows.table[:, None])
        return cls(centres, has_close_centres, list(map(Gaussian.fit, rows.sites)), columns, joint_columns)

    def scores(self, rows: RowSummaries) -> Tensor:
        """Return the raw scores (N, K), in the order of `signals`."""
        distances = self._distance_to_nearest_centre(rows.features)
        scores, table = [distances], rows.table
        if rows.mean_log_prob is not None:
            scores.append(rows.mean_log_prob)
        # An input of another width than in `fit` was no table after all, so its columns score 0.
        if self.columns is not None:
            scores.append(torch.zeros_like(distances) if table is None else self.columns.surprisals(table).amax(1))
        scores += map(Gaussian.squared_mahalanobis, self.sites, rows.sites)
        if (joint := self.joint_columns) is not None:
            scores.append(torch.zeros_like(distances) if table is None else joint.squared_mahalanobis(table[:, None]))
        return torch.stack(scores, 1)

    def signals(self, rows: RowSummaries, sites: list[Site]) -> list[str]:
        """Return what each of the scores of these rows measures."""
        signals = [DISTANCE] if rows.mean_log_prob is None else [DISTANCE, MEAN_LOG_PROB]
        if self.columns is not None:
            signals.append(COLUMNS)
        signals += [site.summary for site in sites if _has_gaussian(site)]
        return signals if self.joint_columns is None else [*signals, JOINT_COLUMNS]

    def _distance_to_nearest_centre(self, features: Tensor) -> Tensor:
        nearest = map_chunks(self._nearest_centre, features, cost=len(self.centres), budget=budgets.LARGE_CHUNK)
        return torch.linalg.vector_norm(features - self.centres[nearest], dim=1)  # from the cosine it would lose digits

    def _nearest_centre(self, features: Tensor) -> Tensor:
        if not self.has_close_centres:
            return F.linear(features, self.centres).argmax(1)
        return F.linear(features.double(), *self._precise_centres).argmax(1)

    @cached_property
    def _precise_centres(self) -> tuple[Tensor, Tensor]:
        """The centres c in float64, and −½‖c‖², so that the nearest to x has the largest c·x − ½‖c‖²."""
        centres = self.centres.double()
        return centres, -centres.square().sum(1) / 2


@stored("novelty")
@dataclass(frozen=True)
class NoveltyState:
    reference: Reference
    scale: Scale
    n_scored: int
    """The number of rows that the scale was fitted to."""
    held_out: bool
    """Whether those were held-out rows, as against training rows."""
    targets: TargetMoments | None = None
    """A regression's, for the extrapolation variance."""


class Novelty(Stage):
    """The stage that adds `novelty` to a result."""

    needs = Needs(targets=False)

    def learner(self, method: Method, inner: Sequence[Stage], fit: Fit, sets: Sets) -> Learner:
        return _NoveltyLearner(fit, sets, method.seed)

    def optimism(self, fit: Fit, sets: Sets) -> float:
        return math.inf if sets.training is None else 1.0

    def reads(self, fit: Fit) -> bool:
        return True

    def read(self, layers: LayerOutputs, fit: Fit) -> Readings:
        state, rows = state_and_rows(layers, fit)
        return {NOVELTY: state.scale.novelty(state.reference.scores(rows))}

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        return with_fields(out, extras=out.extras | {NOVELTY: readings[NOVELTY]})

    def summary(self, fit: Fit) -> str:
        state = _state(fit)
        signals, n_centres = state.scale.signals, len(state.reference.centres)
        has_last_layer = fit.feature_source is not None and fit.feature_source.last_layer is not None
        source = "features" if has_last_layer else "outputs (no linear last layer was found)"
        if fit.task.likelihood.is_embedding:
            source = "embedding"
        signs = ["how flat its prediction is"] if MEAN_LOG_PROB in signals else []
        signs.append(f"the distance of its {source} to {n_centres:,} centres of in-distribution rows")
        if layers := [site.name for site in fit.sites or [] if site.summary in (MOMENTS, INPUT)]:
            signs.append(f"{len(layers)} early {'layers' if len(layers) > 1 else 'layer'} ({', '.join(layers)})")
        if COLUMNS in signals:
            signs.append("each column of its input")
        if COLOURS in signals:
            signs.append("the colours of its input")
        if TEXTURE in signals:
            signs.append("the brightness, contrast and sharpness of its input")
        if state.held_out:
            origin = "held-out rows, so 1 in-distribution row in 20 is above 3."
        else:
            origin = (
                "training rows, which the model knows better than new ones, so more than 1 in-distribution row in 20 "
                "may be above 3. Pass validation for the true scale."
            )
        return f"Novelty: a row is judged by {'; '.join(signs)}. Its scale comes from {state.n_scored:,} {origin}"


def state_and_rows(layers: LayerOutputs, fit: Fit) -> tuple[NoveltyState, RowSummaries]:
    """Return the fit's state in the type of a pass, and the summaries of that pass's rows."""
    state = with_dtype(_state(fit), layers.outputs.dtype)
    family = fit.task.family if MEAN_LOG_PROB in state.scale.signals else None
    return state, _summarise(layers, fit.sites or [], family)


def _state(fit: Fit) -> NoveltyState:
    state = fit.stage_state(NoveltyState)
    assert state is not None
    return state


@dataclass(frozen=True)
class _SampledRows(Rows):
    summaries: RowSummaries
    ids: Tensor
    classes: Tensor | None
    """The label of each row, if it has just one."""


class _NoveltyLearner(Learner):
    """Fits the reference on training rows and the scale on held-out rows. One data set serves both by cross-fitting."""

    reads_early_layers = True

    def __init__(self, fit: Fit, sets: Sets, seed: int):
        self._family, self._sets, self._targets = fit.task.family, sets, TargetSums(fit, sets)
        self._samples: dict[bool, Sample[_SampledRows]] = {
            held_out: Sample(data, seed, budgets.NOVELTY_ROWS)
            for held_out, data in ((False, sets.training), (True, sets.held_out))
            if data is not None
        }

    def observe(self, observed: ObservedBatch, *, held_out: bool) -> None:
        self._targets.add(observed)
        layers, classes = observed.layers, None
        is_binary = self._family is Family.BERNOULLI and layers.outputs.shape[1] == 1
        if layers.layout.one_position_per_row and (self._family is Family.CATEGORICAL or is_binary):
            targets = observed.targets.nan_to_num()
            classes = targets.argmax(1) if targets.shape[1] > 1 else targets[:, 0].round().long()
        summaries = _summarise(layers, observed.sites, self._family)
        tensors = summaries.features, summaries.mean_log_prob, summaries.table, *summaries.sites, observed.ids, classes
        width = sum(tensor[0].numel() for tensor in tensors if tensor is not None)
        if self._sets.held_out is None:  # a model is too sure of its training rows
            summaries = replace(summaries, mean_log_prob=None)
        sample = self._samples[held_out]
        sample.add(_SampledRows(summaries, observed.ids, classes)[sample.choose(len(observed.ids), width)])

    def state(self, fit: Fit) -> NoveltyState:
        samples = [sample.rows() for sample in self._samples.values()]
        if any(rows.summaries.table is None for rows in samples):
            samples = [replace(rows, summaries=replace(rows.summaries, table=None)) for rows in samples]
        rows, scored, cross_fits = samples[0], samples[-1], len(samples) == 1
        require_enough_rows("NoveltyWrapper", scored.ids, self._sets.held_out or self._sets.first, fit.task)
        rows = replace(rows, ids=near_copy_ids(rows.summaries.features, rows.ids, rows.classes))
        needed = MIN_CLUSTER_SIZE + 2 if cross_fits else MIN_CLUSTER_SIZE  # so that a cluster is outside each fold
        if (count := len(rows.ids.unique())) < needed:
            raise DataError(
                f"NoveltyWrapper needs {needed} or more different rows in the {self._sets.first.name}, and has "
                f"{count}. Near-copies, such as the frames of one video, count as one."
            )
        reference = Reference.fit(rows.summaries, rows.ids)
        scores = _cross_fitted_scores(rows) if cross_fits else reference.scores(scored.summaries)
        scale = Scale.fit(scores, reference.signals(scored.summaries, fit.sites or []))
        if (targets := self._targets.moments()) is not None and not cross_fits:
            spaced = torch.arange(0, len(rows.ids), -(-len(rows.ids) // _ENOUGH_CROSS_FITTED), device="cpu")
            targets = targets.starting_above(scale.novelty(reference.scores(rows.summaries[spaced])))
        return NoveltyState(reference, scale, len(scores), self._sets.held_out is not None, targets)


def _cross_fitted_scores(rows: _SampledRows) -> Tensor:
    """Score the rows of each fold against a reference from the other folds."""
    table = rows.summaries.table
    if table is not None and _is_sorted(table):  # then a run of rows is a range of values, and no episode
        rows = rows[torch.randperm(len(table), generator=generator(0, "folds"), device="cpu")]
    scores: list[Tensor] = []
    for fold in make_folds(rows.ids, rows.classes):
        if sum(map(len, scores)) < _ENOUGH_CROSS_FITTED:
            scores.append(Reference.fit(rows.summaries[~fold], rows.ids[~fold]).scores(rows.summaries[fold]))
    return torch.cat(scores)


def _is_sorted(table: Tensor) -> bool:
    """Whether the rows are in the order of a column with many values."""
    steps = table.diff(dim=0).sign()
    return bool(((steps.sum(0).abs() == steps.abs().sum(0)) & (steps.abs().mean(0) > 0.5)).any())


def _summarise(layers: LayerOutputs, sites: list[Site], family: Family | None) -> RowSummaries:
    """Reduce a pass to what novelty reads of each row. Only a `family` of labels gives a mean log probability."""
    assert layers.early_features is not None
    outputs, is_token = layers.outputs.detach(), layers.early_features.mask
    shape = layers.layout.shape[0], torch.Size(layers.layout.positions[1:]).numel()

    def mean_by_row(values: Tensor) -> Tensor:
        if is_token is None and shape[1] == 1:
            return values
        values = values.unflatten(0, shape)
        if is_token is None:
            return values.mean(1)
        counted = is_token.view(*shape, 1)
        return values.where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)

    mean_log_prob = table = None
    if family is not None and family is not Family.MOMENTS:
        by_position = map_chunks(partial(_mean_log_prob, family=family), outputs, cost=outputs.shape[1])
        mean_log_prob = mean_by_row(by_position)[:, 0]
    early = [
        (site, summary.to(outputs.dtype)) for site, summary in zip(sites, layers.early_features.summaries, strict=True)
    ]
    tabular = [(site, summary) for site, summary in early if site.summary in (COLUMNS, CHANNELS)]
    if tabular and all(summary.shape[2] == site.n_channels for site, summary in tabular):
        table = torch.cat([summary[:, 0] for _, summary in tabular], 1)
    features = F.normalize(sketch_features(mean_by_row(layers.features.detach())))
    return RowSummaries(features, mean_log_prob, table, [summary for site, summary in early if _has_gaussian(site)])


def _has_gaussian(site: Site) -> bool:
    return site.summary not in (COLUMNS, CHANNELS, PADDING)


def _mean_log_prob(logits: Tensor, family: Family) -> Tensor:
    """Return the mean log probability of the classes, (P, 1). It ranks like an energy score, but ignores a shift."""
    if family is Family.BERNOULLI:
        return (F.logsigmoid(logits) + F.logsigmoid(-logits)).mean(1, keepdim=True) / 2
    log_p = logits.log_softmax(1)
    masked = (log_p < _MASKED_LOG_PROB) & (logits < 10 * _MASKED_LOG_PROB + 1)
    return log_p.masked_fill(masked, 0).sum(1, keepdim=True) / (~masked).sum(1, keepdim=True)


def _histogram(column: Tensor) -> tuple[float, float, int, Tensor, Tensor]:
    """Return the lower edge, the width and the number of a column's even bins, all scores, and the edge counts."""
    ordered = column[column.isfinite()].sort().values if column.isfinite().any() else column.new_zeros(1)
    singletons = (ordered.unique_consecutive(return_counts=True)[1] == 1).sum() / len(column)
    if ordered.equal(ordered.round()) and ordered[-1] - ordered[0] < _MAX_IDS and singletons <= _MAX_SINGLETONS:
        low, width, n_bins = float(ordered[0]) - 0.5, 1.0, int(ordered[-1] - ordered[0]) + 1
    else:
        outside = min(_N_OUTSIDE, len(ordered) // 20)
        low, high = float(ordered[outside]), float(ordered[-1 - outside])
        slack = min(_COLUMN_ROUNDING * max(abs(low), abs(high)), (high - low) / 100 or torch.inf) + 1e-12
        n_bins = int(min(_MAX_BINS, max(_MIN_BINS, len(ordered) ** 0.5 / 2)))
        low, width = low - slack, (high - low + 2 * slack) / n_bins

    def count(values: Tensor) -> Tensor:
        return _bin_index((values - low) / width, column.new_tensor(n_bins)).bincount(minlength=n_bins + 3)

    counts = count(column)
    rarest_first = counts.sort().values
    if width != 1:  # a cast to bfloat16 must not make a value rare
        counts = counts.maximum(count(column.bfloat16().double()))
    as_rare = torch.searchsorted(rarest_first, counts + 1, right=True)  # a new row would raise its bin's count by 1
    n_rows = torch.cat([rarest_first.new_zeros(1), rarest_first.cumsum(0)])[as_rare]
    return low, width, n_bins, -((n_rows + 1) / (len(column) + 1)).log(), counts[[2, -2]]


def _bin_index(places: Tensor, n_bins: Tensor) -> Tensor:
    """Return 0 for NaN, 1 for lower values, then the even bins, and one more for higher values."""
    return (places.minimum(n_bins).clamp(min=-1).floor() + 2).nan_to_num(0).long()
