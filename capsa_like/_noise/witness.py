"""What an overfitted regression model will miss by, from kernel regressions that have not memorised its rows."""

import torch
from torch import Tensor, nn

from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.outputs import RecurrentBackward, Runner
from .._model.task import Task
from .._runtime.seeds import generator
from .leave_one_out import matern_errors, standardised

_MOST_TABULAR = 512  # values in a row of the inputs
_BATCH = 128


def table_of(rows: list[Inputs]) -> Tensor:
    """Each row's inputs side by side, with zeros where it is shorter than others: (N, D)."""
    flat = [torch.cat([t.to_dense().flatten().to("cpu", torch.float64) for t in row.tensors]) for row in rows]
    return _filled(nn.utils.rnn.pad_sequence(flat, batch_first=True))


def _filled(x: Tensor) -> Tensor:
    """Each missing value as the mean of its column."""
    known = x.isfinite()
    return x.where(known, x.where(known, 0).sum(0) / known.sum(0).clamp(min=1))


def is_tabular(rows: list[Inputs]) -> bool:
    tensors = rows[0].tensors
    return sum(map(Tensor.numel, tensors)) <= _MOST_TABULAR and any(map(Tensor.is_floating_point, tensors))


def mixtures_of(rows: list[Inputs]) -> Tensor | None:
    """Inputs between the rows and as spread as they are, which stand for new ones. Only for one tensor of a table."""
    if not is_tabular(rows) or len(rows[0].tensors) > 1 or len({row.kind for row in rows}) > 1:
        return None
    x = _filled(torch.cat([row.tensors[0] for row in rows]))
    order = torch.randperm(len(x), generator=generator(0, "mixtures"), device="cpu")
    return (x.mean(0) + (x + x[order] - 2 * x.mean(0)) / 2**0.5).clamp(x.amin(0), x.amax(0))


def noise_and_wiggle(
    model: nn.Module, runner: Runner, task: Task, rows: list[Inputs], targets: Tensor, positions: slice
) -> Tensor | None:
    """For `targets` (N, K) at these `positions` of each row: (K,). `None` unless rows are one tensor of real numbers.

    The error is the sum of two leave-one-out errors, of a kernel that weighs each input as the model does. One is on
    the targets, and stands for their noise. The other is on the model's own outputs at mixtures of the rows, and
    stands for how far it strays between them.
    """
    if (mixed := mixtures_of(rows)) is None:
        return None
    x, module = _filled(torch.cat([row.tensors[0] for row in rows])), functional_copy(model)

    def outputs(some: Tensor) -> Tensor:
        reading = task.read(runner(module, rows[0].map(lambda _: some)))
        return reading.outputs.unflatten(0, (len(some), -1))[:, positions].flatten(1)

    def slopes(some: Tensor) -> Tensor:
        own = outputs(leaf := some.clone().requires_grad_())
        mixture = torch.randn(own.shape, generator=generator(0, "slopes"), device="cpu") / targets.std(0).clamp(1e-30)
        return torch.autograd.grad(own, leaf, mixture.to(own))[0]

    try:
        with torch.enable_grad(), RecurrentBackward():
            relevance = torch.cat(list(map(slopes, x.split(_BATCH)))).square().mean(0).sqrt() * x.std(0)
        strayed = torch.cat(list(map(outputs, mixed.split(_BATCH)))).to(targets)
    except RuntimeError:  # it has no gradient in its inputs
        return None
    if not (relevance.isfinite().all() and relevance.any() and strayed.isfinite().all()):
        return None
    own, between = (standardised(t.flatten(1).to(targets)) * relevance.flatten().to(targets) for t in (x, mixed))
    return matern_errors(own, targets) + matern_errors(between, strayed)
