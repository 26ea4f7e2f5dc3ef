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
_LOWEST = -1e4  # against a draw's highest logit


def drawn(method: Method, fit: Fit, observed: Observed, positions: Tensor) -> Table:
    """At these positions of the batch: "draws" (n, S, K), and the "columns", "log_counts" and "targets" (n, K)."""
    outputs, targets = observed.tapped.outputs, observed.targets
    classes = fit.task.family is Family.CATEGORICAL
    parts = [positions[part] for part in chunks(len(positions), cost=outputs.shape[1], budget=budgets.LARGE_CHUNK)]
    columns, counts = map(
        torch.cat, zip(*(_columns(outputs[own], targets[own], classes) for own in parts), strict=True)
    )
    draws = _draws(method, fit, observed, positions, columns)
    draws = (draws - draws.amax(2, keepdim=True)).clamp(min=_LOWEST) if classes else draws.clamp(_LOWEST, -_LOWEST)
    own = targets[positions[:, None], columns]
    own = own.masked_fill(draws.amax(1) == _LOWEST, 0) if classes else own  # no scale would save a class that is masked
    table = {"draws": draws, "columns": columns, "log_counts": counts.log(), "targets": own}
    if fit.task.likelihood.classes_vary:
        return {name: padded(own, [COLUMNS], _LOWEST * (name == "draws")) for name, own in table.items()}
    return table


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
    order = logits.double().clamp(min=-1e6).add(targets, alpha=1e7).argsort(dim=1, descending=True, stable=True)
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
