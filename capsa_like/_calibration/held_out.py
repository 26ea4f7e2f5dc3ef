"""A method's draws for some held-out positions, cut down to what a calibration needs."""

import math
from collections import deque

import torch
from torch import Tensor

from .._features.sample import Table
from .._kernel.covariance import matched_normal
from .._kernel.terms import Family
from .._methods.fit import Fit
from .._methods.method import Method
from .._methods.predictive import Chunk, Draws, results
from .._methods.stage import Observed
from .._model.padding import padded
from .._runtime import budgets
from .._runtime.chunks import chunks
from .._runtime.seeds import generator

DRAWS = 32
COLUMNS = 32
_LOWEST = -1e30  # stands for −∞
_MASKED = 1e3  # a logit that is this many usual margins below the highest is that of a masked class
_SURPRISING = 2.0  # the expected number of rows of a class, past which its absence is not put down to chance


def drawn(method: Method | None, fit: Fit, observed: Observed, positions: Tensor) -> Table:
    """At these positions of the batch: "draws" (n, S, K), and the "columns", "log_counts" and "targets" (n, K).

    Without a method, the one draw is the model's own output.
    """
    outputs, targets = observed.tapped.outputs, observed.targets
    classes = fit.task.family is Family.CATEGORICAL
    parts = [positions[part] for part in chunks(len(positions), cost=outputs.shape[1], budget=budgets.LARGE_CHUNK)]
    columns, counts = map(
        torch.cat, zip(*(_columns(outputs[own], targets[own], classes) for own in parts), strict=True)
    )
    if method is None:
        draws = outputs[positions[:, None], columns][:, None]
    else:
        draws = _draws(method, fit, observed, positions, columns)
    draws = (draws - draws.amax(2, keepdim=True) if classes else draws).clamp(_LOWEST, -_LOWEST)
    targets = targets[positions[:, None], columns]
    table = {"draws": draws, "columns": columns, "log_counts": counts.log(), "targets": targets}
    if fit.task.likelihood.classes_vary:
        return {name: padded(own, [COLUMNS], _LOWEST * (name == "draws")) for name, own in table.items()}
    return table


def ready_to_fit(table: Table, classes: bool) -> Table:
    """What `drawn` gave, in float64, with the "labels" (n,) among the columns if each position has one class.

    No scale would save a label whose class is masked, so it is left out.
    """
    draws, log_counts, targets = (table[name].double() for name in ("draws", "log_counts", "targets"))
    margins = -draws[:, 0].topk(2).values[:, 1] if classes else draws[:, 0].abs().flatten()
    margins = margins[(margins > 0) & (margins < -_LOWEST / 2)].sort().values
    limit = _MASKED * max(1.0, float(margins[len(margins) // 4]) if len(margins) else 1.0)
    rows = {"draws": draws.clamp(-limit, limit), "log_counts": log_counts, "columns": table["columns"]}
    if not classes:
        return rows | {"targets": targets}
    rows["targets"] = targets = targets.masked_fill(draws.amax(1) <= -limit, 0)
    return rows | {"labels": targets.argmax(1)} if ((targets > 0).sum(1) <= 1).all() else rows


def without_lacking(rows: Table, classes: bool) -> Table:
    """The rows without the classes, or the binary labels, that lack a value which chance would have given them.

    Rows that were split by class, or filtered, say nothing about those.
    """
    targets, logits = rows["targets"], rows["draws"][:, 0]
    if not classes:
        known, p = ~targets.isnan(), logits.sigmoid()
        absent = torch.stack([targets, 1 - targets]).nansum(1) == 0
        expected = (torch.stack([p, 1 - p]) * known).sum(1)
        lacking = (absent & ((expected > _SURPRISING) | absent.all(1, keepdim=True))).any(0)
        return rows | {"targets": targets.masked_fill(lacking, torch.nan)}
    absent = by_class(targets, rows) == 0
    expected = by_class((logits + rows["log_counts"]).softmax(1), rows)
    lacking = absent & ((expected > _SURPRISING) | ((~absent).sum() < 2))
    exact = rows["log_counts"] == 0  # the other columns each stand for many classes
    return rows | {"shift": torch.zeros_like(targets).masked_fill(lacking[rows["columns"]] & exact, _LOWEST)}


def by_class(values: Tensor, rows: Table) -> Tensor:
    """The sum of `values` (n, K) for each class up to the last that the rows' columns name."""
    columns = rows["columns"].flatten()
    return values.new_zeros(int(columns.max()) + 1).index_add_(0, columns, values.flatten())


def _columns(logits: Tensor, targets: Tensor, classes: bool) -> tuple[Tensor, Tensor]:
    """Which outputs are kept, and how many each stands for.

    Of many classes, the label and the likeliest stand for themselves. The rest go by rank into bins of growing
    size, each of which has its middle class stand for it.
    """
    size = logits.shape[1]
    if size <= COLUMNS or not classes:
        return torch.arange(size, device=logits.device).expand_as(logits), torch.ones_like(logits)
    half = COLUMNS // 2
    growth = [round((size - COLUMNS + 1) ** (step / half)) - 1 for step in range(half + 1)]
    edges = torch.tensor(
        [*range(half), *(half + step + more for step, more in enumerate(growth))], device=logits.device
    )
    order = logits.double().clamp(-1e12, 1e12).add(targets, alpha=1e13).argsort(dim=1, descending=True, stable=True)
    return order[:, (edges[:-1] + edges[1:] - 1) // 2], edges.diff().to(logits).expand(len(logits), -1)


def _draws(method: Method, fit: Fit, observed: Observed, positions: Tensor, columns: Tensor) -> Tensor:
    """Chunks come in any order and may repeat positions, so each draw is noted with the one that it belongs to."""
    values, owners, normals = [], [], dict[int, Tensor]()

    def note(chunk: Chunk, start: int) -> Chunk:
        (inside,) = ((positions >= start) & (positions < start + chunk.outputs.shape[-2])).nonzero(as_tuple=True)
        cost = DRAWS * chunk.outputs.shape[-1]
        for which in (inside[part] for part in chunks(len(inside), cost=cost, budget=budgets.LARGE_CHUNK)):
            at = positions[which] - start
            if isinstance(chunk, Draws):
                draws = chunk.outputs.flatten(0, -3)[:, at]
            else:
                if (width := chunk.covariance.width) not in normals:
                    normals[width] = matched_normal(DRAWS, width, generator(method.seed, "link")).to(chunk.outputs)
                draws = chunk.covariance.at(at).draw(chunk.outputs[at], normals[width])
            values.append(draws.gather(2, columns[which].expand(len(draws), -1, -1)).flatten(0, 1))
            owners.append(which.repeat(len(draws)))
        return chunk

    deque(results(method.predictive(observed.batch.inputs, fit), fit.task, None, note), 0)
    draws = torch.cat(values)[torch.cat(owners).argsort(stable=True)].unflatten(0, (len(positions), -1))
    return draws[:, :: math.ceil(draws.shape[1] / DRAWS)]
