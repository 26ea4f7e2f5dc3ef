"""Which training examples make a prediction uncertain."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from .._bootstrap.attribution import Attribution
from .._bootstrap.head import HeadBootstrap
from .._bootstrap.influence import Influence
from .._data.collate import CollateFn
from .._errors import DataError, OptionError, check_integer
from .._kernel.terms import statistics_dtype
from .._laplace.method import Laplace
from .._model.placement import placement
from .._wrappers.base import Wrapper, estimator_of

Effects = Iterator[tuple[Tensor, Tensor]]


def attribute(
    wrapped: Wrapper,
    x: Any,
    data: Any,
    *,
    batch_size: int = 128,
    collate_fn: CollateFn | None = None,
    progress: bool | None = None,
) -> Tensor:
    """Each training example's share of each row's first-order bootstrap `epistemic`, summed over the row's outputs.

    Args:
        wrapped: a fitted head or influence bootstrap, or a fitted `LaplaceWrapper`.
        x: the rows to explain, in any form that `predict` takes.
        data: the training data, in any form that `fit` takes, such as a loader or `(x, y)`.
        batch_size: for data that is not in batches yet.
        collate_fn: makes a batch from a list of a dataset's rows.
        progress: whether to show a bar. `None` shows one on a terminal or in a notebook.

    Returns:
        (rows of x, examples), on the CPU. Column i is the dataset's example i, and a row sums to 1.
    """

    def table(squares: Effects, rows: int, size: int) -> list[Tensor]:
        shares = torch.zeros(rows, size, dtype=torch.float64, device="cpu")
        for examples, own in squares:
            shares[:, examples] = own.cpu()
        return [shares.div_(shares.sum(1, keepdim=True))]

    return _reduced(wrapped, x, data, table, batch_size, collate_fn, progress, None)[0]


def top_attributions(
    wrapped: Wrapper,
    x: Any,
    data: Any,
    k: int,
    *,
    batch_size: int = 128,
    collate_fn: CollateFn | None = None,
    progress: bool | None = None,
) -> tuple[Tensor, Tensor]:
    """The `k` largest of each row of `attribute`, and their examples' indices, in memory that ignores the data's size.

    Returns:
        (shares, indices), both (rows of x, k) on the CPU, with the largest share first.
    """

    def largest(squares: Effects, rows: int, size: int) -> list[Tensor]:
        best, indices = (torch.zeros(rows, 0, dtype=dtype, device="cpu") for dtype in (torch.float64, torch.long))
        total = best.new_zeros(rows, 1)
        for examples, own in squares:
            best, indices = torch.cat([best, own.cpu()], 1), torch.cat([indices, examples.expand(rows, -1)], 1)
            total += best[:, -len(examples) :].sum(1, keepdim=True)
            best, places = best.topk(min(k, best.shape[1]))
            indices = indices.gather(1, places)
        if best.shape[1] < k:
            raise DataError(f"k={k}, but only {best.shape[1]} examples of the training data have a label.")
        return [best / total, indices]

    shares, indices = _reduced(
        wrapped, x, data, largest, batch_size, collate_fn, progress, check_integer("k", k, minimum=1)
    )
    return shares, indices


def _reduced(
    wrapped: Wrapper,
    x: Any,
    data: Any,
    reduce: Callable[[Effects, int, int], list[Tensor]],
    batch_size: int,
    collate_fn: CollateFn | None,
    progress: bool | None,
    k: int | None,
) -> list[Tensor]:
    """`reduce(squares, rows, examples)` for each group of rows, joined. Its first result is the shares."""
    estimator = estimator_of(wrapped)
    method, results = estimator.method, []
    if not isinstance(method, Laplace | Influence | HeadBootstrap):
        raise OptionError(
            'Attribution needs the curvature of one model. Use BootstrapWrapper(model, method="influence"), '
            "the head bootstrap or LaplaceWrapper, with no other wrapper inside."
        )
    fit = estimator.current_fit() or estimator.required_fit()
    with estimator.working():
        rows = estimator.unlabelled(x, "rows to explain", batch_size, collate_fn)
        training = estimator.labelled(data, None, batch_size, collate_fn, progress)
        once, times = training.each_once()
        examples = once.examples()
        if k is not None and k > (count := int(examples.sum())):
            raise DataError(f"k={k}, but the training data has {count} examples.")
        gradients = method.gradients(fit, training)
        attribution = Attribution(method.model, method.runner, fit.task, gradients, wrapped.max_memory_gib)
        dtype = statistics_dtype(placement(method.model)[1])
        for group in attribution.groups(rows):
            with estimator.fenced():  # every group meets the same augmentation
                shares, *others = reduce(attribution.squares(group, once, times), group.count, len(examples))
            results.append([shares.to(dtype), *others])
    return list(map(torch.cat, zip(*results, strict=True)))
