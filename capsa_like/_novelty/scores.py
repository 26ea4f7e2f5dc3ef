"""The ways in which a row can be unusual. Each is one number, and higher is stranger."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._features.centres import centres, first_of_each, group_size
from .._features.covariance import covariance, ledoit_wolf, whitening
from .._features.sample import Table, narrowed
from .._kernel.terms import Family
from .._model.early_layers import CHANNELS, COLUMNS, PADDING, Site
from .._model.taps import Tapped
from .._runtime import budgets
from .._runtime.chunks import chunks
from .columns import column_scores, histograms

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
