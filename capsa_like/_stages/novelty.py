"""Several scores of how unusual a row is, joined into one on the scale of held-out rows.

Each score becomes −log of its tail chance. Those of the model's doubt and of its features are added as they are.
Early layers say little about an unknown class and much about a corrupted input, so they count only past their 90th
percentile, and then more. One odd value in a table, or odd colours, count only further out, and then decide alone.
The sum is put on the same scale once more.

The ways in which a row can be unusual. Each is one number, and higher is stranger.

−log of the chance that a familiar row scores as high, from the scores of held-out rows.

A tail is (2, knots): rising scores, and that value at each. It is linear between them, and goes on along its last
piece, which is an exponential fit to the highest scores.

How unusual the most unusual value in a table's row is, from a histogram of each column.

A column of ids has a bin for each id. Any other has even bins between its extreme quantiles. Each has three more: for
lower values, for higher ones, and for NaN. A bin's score is −log of the share of rows in bins that are as rare.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._core.fit import Fit
from .._core.method import Method, Needs
from .._core.stage import Learner, Observed, Readings, Sets, Stage, joined
from .._errors import DataError
from .._kernel.decomposition import Family
from .._kernel.output import UncertaintyOutput, with_fields
from .._model.early_layers import CHANNELS, COLOURS, COLUMNS, INPUT, MOMENTS, PADDING, TEXTURE, Site
from .._model.shared_pass import Tapped
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.randomness import generator
from .features import (
    SMALLEST_GROUP,
    Sample,
    Table,
    centres,
    covariance,
    first_of_each,
    folds,
    group_size,
    ledoit_wolf,
    narrowed,
    require_rows,
    some,
    whitening,
    with_near_copies_joined,
)

_MOST_IDS = 2**14
_MOST_UNSEEN = 0.05  # the share of rows with an id of their own, past which a column's ids are no categories
_FEWEST_BINS, _MOST_BINS = 4, 32
_OUTSIDE = 4  # values on each side that lie beyond the even bins
_COLUMN_ROUNDING = 0.005  # of a value, as in bfloat16
_RANGE = 12  # steps across a column's bins, in which the distance beyond them is measured


class _Histogram(NamedTuple):
    low: float
    width: float
    n_bins: int
    scores: Tensor


def histograms(table: Tensor) -> Table:
    """What `column_scores` compares with, from the in-distribution rows (rows, columns)."""
    lows, widths, sizes, scores = zip(*map(_histogram, table.to("cpu", torch.float64).T), strict=True)
    lengths = torch.tensor(list(map(len, scores)), device=table.device)
    bins = {"column lows": lows, "column widths": widths, "column bins": sizes}
    found = {name: table.new_tensor(values) for name, values in bins.items()}
    return found | {"column starts": lengths.cumsum(0) - lengths, "column scores": torch.cat(scores).to(table)}


def column_scores(table: Tensor, reference: Table) -> Tensor:
    """The score of each value, (rows, columns). It goes on rising with the distance beyond a column's bins."""
    places, n_bins = (table - reference["column lows"]) / reference["column widths"], reference["column bins"]
    beyond = (places - n_bins).maximum(-places).clamp(min=0).nan_to_num(0, 1e30)
    scores = reference["column scores"][reference["column starts"] + _bins(places, n_bins)]
    return scores + 2 * (beyond * (_RANGE / n_bins)).log1p()


def _bins(places: Tensor, n_bins: Tensor) -> Tensor:
    """0 for NaN, 1 for lower values, then the even bins, and one for higher values."""
    return (places.minimum(n_bins).clamp(min=-1).floor() + 2).nan_to_num(0).long()


def _histogram(column: Tensor) -> _Histogram:
    ordered = column[column.isfinite()].sort().values if column.isfinite().any() else column.new_zeros(1)
    unseen = (ordered.unique_consecutive(return_counts=True)[1] == 1).sum() / len(column)
    if ordered.equal(ordered.round()) and ordered[-1] - ordered[0] < _MOST_IDS and unseen <= _MOST_UNSEEN:
        low, width, n_bins = float(ordered[0]) - 0.5, 1.0, int(ordered[-1] - ordered[0]) + 1
    else:
        outside = min(_OUTSIDE, len(ordered) // 20)
        low, high = float(ordered[outside]), float(ordered[-1 - outside])
        slack = min(_COLUMN_ROUNDING * max(abs(low), abs(high)), (high - low) / 100 or torch.inf) + 1e-12
        n_bins = int(min(_MOST_BINS, max(_FEWEST_BINS, len(ordered) ** 0.5 / 2)))
        low, width = low - slack, (high - low + 2 * slack) / n_bins
    places = ((values - low) / width for values in (column, column.bfloat16().double()))  # a cast is no news
    each = [_bins(place, column.new_tensor(n_bins)).bincount(minlength=n_bins + 3) for place in places]
    counts = each[0] if width == 1 else torch.maximum(*each)
    rarest_first = each[0].sort().values
    as_rare = torch.searchsorted(rarest_first, counts + 1, right=True)  # a new row would raise its bin's count by 1
    rows = torch.cat([rarest_first.new_zeros(1), rarest_first.cumsum(0)])[as_rare]
    return _Histogram(low, width, n_bins, -((rows + 1) / (len(column) + 1)).log())


_KNOTS = 24
_BEYOND = 10  # held-out rows past the last knot, at least
_ROUNDING = 1e-4  # of the scores' size: closer ones count as tied, and tied ones get the lowest of their values
_FLAT = 2e-3  # of the scores' size: how far above a tie the tail starts to rise, so that rounding does not climb it


def fit_tail(scores: Tensor, rarest: float) -> Tensor:
    """It follows the scores down to a chance of `rarest`, if there are enough."""
    ordered, n = scores.double().sort().values, len(scores)
    levels = torch.linspace(0, -math.log(min(0.5, max(rarest, _BEYOND / n))), _KNOTS, device=scores.device).double()
    places = ((n + 1) * (1 - (-levels).exp()) - 1).clamp(0.5, n - 1)
    knots = torch.lerp(ordered[places.floor().long()], ordered[places.ceil().long()], places.frac())
    least = _ROUNDING * float(knots[_KNOTS // 2].abs()) + 1e-6
    ties = torch.searchsorted(ordered, knots + least) - torch.searchsorted(ordered, knots - least)
    knots = knots + (ties >= max(3, n / 50)) * (_FLAT / _ROUNDING * least)
    steps = least * torch.arange(_KNOTS, dtype=ordered.dtype, device=scores.device)
    knots = (knots - steps).cummax(0).values + steps
    excess = (ordered[int(places[-1]) + 1 :] - knots[-1]).mean().clamp(min=100 * least)
    return torch.stack([torch.cat([knots, knots[-1:] + excess]), torch.cat([levels, levels[-1:] + 1])]).to(scores)


def surprise(scores: Tensor, tails: Tensor) -> Tensor:
    """Scores (rows, K) under their tails (K, 2, knots)."""
    knots, levels = tails[:, 0], tails[:, 1]
    shares = ((scores[..., None] - knots[:, :-1]) / (knots[:, 1:] - knots[:, :-1])).clamp(min=0)
    shares = torch.cat([shares[..., :-1].clamp(max=1), shares[..., -1:]], -1)
    return (shares * (levels[:, 1:] - levels[:, :-1])).sum(-1)


_LEAST_SHRINKAGE = 0.01  # so that rounding, as under autocast, is not taken for news
_LEAST_DEVIATION = 0.05  # of a channel's usual one, before its logarithm is taken
_LEAST_SPREAD = 1e-3  # of a layer's widest, for a statistic that hardly varies
_CLOSE = 0.02  # between centres that float32 cosines can hardly tell apart, as in a model whose features collapse
_FAR = 1e12  # stands for an infinite value
JOINT = "joint"  # the name of the distance of a table's columns together
_RULED_OUT = -1e3  # a lower log probability is that of a masked class


def described(tapped: Tapped, family: Family, sites: list[Site]) -> Table:
    """For each row: its "features", a classifier's "doubt", a table's "columns", and each site's summary by number."""
    assert tapped.inside is not None
    rows, real = tapped.layout.shape[0], tapped.inside.real
    each = torch.Size(tapped.layout.positions[1:]).numel()

    def by_row(values: Tensor) -> Tensor:
        values = values.detach().unflatten(0, (rows, each))
        if real is None:
            return values.mean(1)
        counted = real.view(rows, each, 1)
        return values.where(counted, 0).sum(1) / counted.sum(1).clamp(min=1)

    table = {"features": F.normalize(narrowed(by_row(tapped.features)))}
    if family is not Family.MOMENTS:
        parts = chunks(tapped.outputs.shape[0], cost=tapped.outputs.shape[1])
        table["doubt"] = by_row(torch.cat([_doubt(tapped.outputs.detach()[part], family) for part in parts]))
    summaries = [summary.to(tapped.outputs.dtype) for summary in tapped.inside.early]
    of_table = [number for number, site in enumerate(sites) if site.reading in (COLUMNS, CHANNELS)]
    if of_table and all(summaries[number].shape[2] == sites[number].channels for number in of_table):
        table[COLUMNS] = torch.cat([summaries[number][:, 0] for number in of_table], 1)
    others = (number for number, site in enumerate(sites) if site.reading not in (COLUMNS, CHANNELS, PADDING))
    return table | {str(number): summaries[number] for number in others}


def _doubt(logits: Tensor, family: Family) -> Tensor:
    """The mean log probability of the classes, (P, 1). It ranks like an energy score, but ignores a shared shift."""
    if family is Family.BERNOULLI:
        return (F.logsigmoid(logits) + F.logsigmoid(-logits)).mean(1, keepdim=True) / 2
    log_p = logits.log_softmax(1)
    masked = (log_p < _RULED_OUT) & (logits < 10 * _RULED_OUT + 1)
    return log_p.masked_fill(masked, 0).sum(1, keepdim=True) / (~masked).sum(1, keepdim=True)


def reference_of(familiar: Table) -> Table:
    """What `scores` compares with: centres of the features, a table's histograms, and a Gaussian for each summary."""
    points = familiar["features"][first_of_each(familiar["ids"])]
    reference = {"centres": centres(points, group_size(len(points)))}
    cosines = (reference["centres"] @ reference["centres"].T).fill_diagonal_(-1)
    if (close := (cosines.amax(1) > 1 - _CLOSE**2 / 2).sum()) > 0:
        reference["close centres"] = close
    reference |= histograms(familiar[COLUMNS]) if COLUMNS in familiar else {}
    for layer, summary in _summaries(familiar).items():
        floors = _LEAST_DEVIATION * summary[:, 1:].nanmean(0).nan_to_num() + 1e-12
        values = _logged(summary, floors).nan_to_num(torch.nan, torch.nan, torch.nan)
        values = values.where(~values.isnan(), values.nanmean(0).nan_to_num())  # missing values that the model fills in
        mean, std = values.mean(0), values.std(0)
        std = std.clamp(min=_LEAST_SPREAD * float(std.median()) or _LEAST_SPREAD * float(std.max()) or 1.0)
        matrix = covariance(standard := (values - mean) / std)
        root = whitening(matrix, max(_LEAST_SHRINKAGE, ledoit_wolf(standard, matrix))).to(std) / std[:, None]
        reference |= {f"{layer} floors": floors, f"{layer} mean": mean, f"{layer} whitening": root}
    return reference


def _summaries(rows: Table) -> Table:
    """Those that get a Gaussian, (rows, statistics, channels): of the sites, and of a table that is not too wide."""
    found = {name: rows[name] for name in filter(str.isdigit, rows)}
    if COLUMNS in rows and rows[COLUMNS].shape[1] <= budgets.EARLY_CHANNELS:
        found[JOINT] = rows[COLUMNS][:, None]
    return found


def _logged(summary: Tensor, floors: Tensor) -> Tensor:
    """The means, and the logs of the deviations: a gain then moves all of those by one step."""
    return torch.cat([summary[:, :1], (summary[:, 1:] + floors).log()], 1).flatten(1)


def scores(rows: Table, reference: Table) -> Table:
    """The distance to the nearest centre as "features", "doubt", "columns", and squared Mahalanobis distances."""
    features, bank = rows["features"], reference["centres"]
    parts = chunks(features.shape[0], cost=len(bank), budget=budgets.LARGE_CHUNK)
    if "close centres" in reference:
        precise = bank.double()
        halves = precise.square().sum(1) / 2
        nearest = torch.cat([(features[part].double() @ precise.T - halves).argmax(1) for part in parts])
    else:
        nearest = torch.cat([(features[part] @ bank.T).argmax(1) for part in parts])
    found = {"features": (features - bank[nearest]).square().sum(1).sqrt()}  # from the cosine it would lose digits
    found |= {"doubt": rows["doubt"][:, 0]} if "doubt" in rows else {}
    if COLUMNS in rows:
        found[COLUMNS] = column_scores(rows[COLUMNS], reference).amax(1)
    for layer, summary in _summaries(rows).items():
        centred = _logged(summary, reference[f"{layer} floors"]) - reference[f"{layer} mean"]
        centred = centred.nan_to_num(0, _FAR, -_FAR)
        found[layer] = (centred @ reference[f"{layer} whitening"]).square().sum(1)
    return found


NAME = "novelty"
_TAIL, _FINAL_TAIL = 0.1, 0.01
_EARLY_WEIGHT = 1.5
_COLUMN_TAIL, _COLOUR_TAIL, _INPUT_WEIGHT = 0.04, 0.003, 5.0
_ENOUGH_SCORED = 2000


class Novelty(Stage):
    needs = Needs(targets=False)

    def learner(self, method: Method, inner: Sequence[Stage], fit: Fit, sets: Sets) -> Learner:
        return _Learner(fit, sets, method.seed)

    def optimism(self, fit: Fit, sets: Sets) -> float:
        return math.inf if sets.training is None else 1.0

    def reads(self, fit: Fit) -> bool:
        return True

    def read(self, tapped: Tapped, fit: Fit) -> Readings:
        tensors, names = fit.of_stage(NAME, tapped.outputs), fit.stage_metadata[NAME]["scores"]
        rows, sites = described(tapped, fit.task.family, fit.sites or []), fit.sites or []
        found = scores(rows if COLUMNS in names else _without_columns(rows), tensors)
        # An input of another width than in `fit` was no table after all, and its columns have no say.
        columns = [found[name] if name in found else torch.zeros_like(found["features"]) for name in names]
        return {NAME: _joint(torch.stack(columns, 1), names, sites, tensors)}

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        return with_fields(out, extras=out.extras | {NAME: readings[NAME]})

    def summary(self, fit: Fit) -> str:
        facts, sites = fit.stage_metadata[NAME], fit.sites or []
        what = (
            "features"
            if fit.feature_source and fit.feature_source.last_layer
            else "outputs (no linear last layer was found)"
        )
        signs = ["how flat its prediction is"] if "doubt" in facts["scores"] else []
        signs.append(f"the distance of its {what} to {len(fit.stages[f'{NAME}/centres']):,} centres of familiar rows")
        if layers := [site.operation for site in sites if site.reading in (MOMENTS, INPUT)]:
            signs.append(f"{len(layers)} early {'layers' if len(layers) > 1 else 'layer'} ({', '.join(layers)})")
        if COLUMNS in facts["scores"]:
            signs.append("each column of its input")
        if any(site.reading == COLOURS for site in sites):
            signs.append("the colours of its input")
        if any(site.reading == TEXTURE for site in sites):
            signs.append("the brightness, contrast and sharpness of its input")
        scale = f"Its scale comes from {facts['scored']:,} held-out rows, so 1 familiar row in 20 is above 3."
        if not facts["held_out"]:
            scale = (
                f"Its scale comes from {facts['scored']:,} training rows, which the model knows better than new ones, "
                "so more than 1 familiar row in 20 may be above 3. Pass validation for the true scale."
            )
        return f"Novelty: a row is judged by {'; '.join(signs)}. {scale}"


def _without_columns(rows: Table) -> Table:
    return {name: values for name, values in rows.items() if name != COLUMNS}


def _joint(found: Tensor, names: list[str], sites: list[Site], tails: Table) -> Tensor:
    """Of the scores (rows, names). Tails that are not there yet are fitted to these rows, and added."""

    def scaled(name: str, values: Tensor, rarest: float = _TAIL) -> Tensor:
        if name not in tails:
            tails[name] = torch.stack([fit_tail(column, rarest) for column in values.T])
        return surprise(values, tails[name])

    each = dict(zip(names, scaled("tails", found).unbind(1), strict=True))
    textures = [each.pop(str(number)) for number, site in enumerate(sites) if site.reading == TEXTURE]
    rarities = {str(number): _COLOUR_TAIL for number, site in enumerate(sites) if site.reading == COLOURS}
    of_inputs = [(each.pop(name), rare) for name, rare in (rarities | {COLUMNS: _COLUMN_TAIL}).items() if name in each]
    layers = [each.pop(name) for name in names if (name.isdigit() or name == JOINT) and name in each]
    early = [scaled("tail of layers", torch.stack(layers).sum(0)[:, None])[:, 0]] if layers else []
    alarms = [_EARLY_WEIGHT * (score + math.log(_TAIL)).clamp(min=0) for score in (*early, *textures)]
    alarms += [_INPUT_WEIGHT * (score + math.log(rare)).clamp(min=0) for score, rare in of_inputs]
    return scaled("tail", torch.stack([*each.values(), *alarms]).sum(0)[:, None], _FINAL_TAIL)[:, 0]


class _Learner(Learner):
    reads_early_layers = True

    def __init__(self, fit: Fit, sets: Sets, seed: int):
        self._family, self._sets = fit.task.family, sets
        each = {False: sets.training, True: sets.held_out}
        self._samples = {held_out: Sample(data, seed, budgets.NOVELTY_ROWS) for held_out, data in each.items() if data}

    def observe(self, observed: Observed, *, held_out: bool) -> None:
        tapped = observed.tapped
        rows = described(tapped, self._family, observed.sites) | {"ids": observed.ids}
        if tapped.layout.one_a_row and (self._family is Family.CATEGORICAL or self._is_binary(tapped)):
            targets = observed.targets.nan_to_num()
            rows["classes"] = targets.argmax(1) if targets.shape[1] > 1 else targets[:, 0].round().long()
        width = sum(values[0].numel() for values in rows.values())
        self._samples[held_out].add(len(observed.ids), width, lambda index: some(rows, index))

    def _is_binary(self, tapped: Tapped) -> bool:
        return self._family is Family.BERNOULLI and tapped.outputs.shape[1] == 1

    def learnt(self, fit: Fit) -> Fit:
        tables, sets = {held_out: sample.table() for held_out, sample in self._samples.items()}, self._sets
        if not all(COLUMNS in table for table in tables.values()):
            tables = {held_out: _without_columns(table) for held_out, table in tables.items()}
        familiar, judged = tables[sets.training is None], tables[sets.held_out is not None]
        require_rows("NoveltyWrapper", judged["ids"], sets.held_out or sets.first)
        joined_copies = with_near_copies_joined(familiar, familiar.get("classes"))
        needed = SMALLEST_GROUP + 2 * (judged is familiar)  # which leaves that many outside each fold
        if (count := len(joined_copies["ids"].unique())) < needed:
            raise DataError(
                f"NoveltyWrapper needs {needed} or more different rows in the {sets.first.name}, and has {count}. "
                "Near-copies, such as the frames of one video, count as one."
            )
        reference = reference_of(joined_copies)
        found = _cross_fitted(joined_copies) if judged is familiar else scores(judged, reference)
        names = [name for name in found if name != "doubt" or sets.held_out]  # a model is too sure of its training rows
        _joint(torch.stack([found[name] for name in names], 1), names, fit.sites or [], reference)
        metadata = {"scores": names, "scored": len(found["features"]), "held_out": sets.held_out is not None}
        return fit.with_stage(NAME, reference, metadata)


def _cross_fitted(rows: Table) -> Table:
    """The scores of rows against the other folds."""
    if COLUMNS in rows and _is_sorted(rows[COLUMNS]):  # then a run of rows is a range of values, and no episode
        rows = some(rows, torch.randperm(len(rows["ids"]), generator=generator(0, "folds"), device="cpu"))
    parts: list[Table] = []
    for fold in folds(rows["ids"], rows.get("classes")):
        if sum(len(part["features"]) for part in parts) < _ENOUGH_SCORED:
            parts.append(scores(some(rows, fold), reference_of(some(rows, ~fold))))
    return joined(parts)


def _is_sorted(table: Tensor) -> bool:
    """Whether the rows are in the order of a column with many values."""
    steps = table.diff(dim=0).sign()
    return bool(((steps.sum(0).abs() == steps.abs().sum(0)) & (steps.abs().mean(0) > 0.5)).any())
