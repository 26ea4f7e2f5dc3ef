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
    """Which training examples a row's uncertainty comes from: each example's share of the row's `epistemic`.

    The shares are those of the bootstrap to first order, summed over the row's outputs.

    Args:
        wrapped: a fitted head or influence bootstrap, a fitted `LaplaceWrapper`, or `wrap` of one of those or a model.
        x: the rows to explain, in any form that `predict` takes.
        data: the training data, in any form that `fit` takes, such as a loader or `(x, y)`.
        batch_size: the rows in a batch, for data that is not in batches yet.
        collate_fn: makes a batch from a list of a dataset's rows, such as texts of different lengths.
        progress: whether to show a bar. `None` shows one on a terminal or in a notebook.

    Returns:
        A tensor shaped `(rows, examples)`, on the CPU. Column i is the dataset's example i, and a row sums to 1.

    Example:
        ```python
        laplace = capsa_like.LaplaceWrapper(model).fit(x, y)
        shares = capsa_like.attribute(laplace, x_new[:4], (x, y))
        print(shares.argmax(1))  # for each row, the training example that matters most
        ```

    References:
        Koh and Liang (2017), Understanding Black-box Predictions via Influence Functions.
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
    """The `k` largest shares of [`attribute`][capsa_like.attribute] for each row, without holding the whole table.

    Args:
        wrapped: a fitted head or influence bootstrap, a fitted `LaplaceWrapper`, or `wrap` of one of those or a model.
        x: the rows to explain, in any form that `predict` takes.
        data: the training data, in any form that `fit` takes, such as a loader or `(x, y)`.
        k: how many training examples to keep for each row.
        batch_size: the rows in a batch, for data that is not in batches yet.
        collate_fn: makes a batch from a list of a dataset's rows, such as texts of different lengths.
        progress: whether to show a bar. `None` shows one on a terminal or in a notebook.

    Returns:
        `(shares, indices)`, both shaped `(rows, k)` and on the CPU, with the largest share first.

    Example:
        ```python
        laplace = capsa_like.LaplaceWrapper(model).fit(x, y)
        shares, indices = capsa_like.top_attributions(laplace, x_new[:4], (x, y), k=3)
        print(shares[0], y[indices[0]])
        ```

    References:
        Koh and Liang (2017), Understanding Black-box Predictions via Influence Functions.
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
            "the head bootstrap, LaplaceWrapper or wrap, on a model and not on members."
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
        attribution = Attribution(method.model, method.runner, fit.task, gradients, method.options["max_memory_gib"])
        dtype = statistics_dtype(placement(method.model)[1])
        for group in attribution.groups(rows):
            with estimator.fenced():  # every group meets the same augmentation
                shares, *others = reduce(attribution.squares(group, once, times), group.count, len(examples))
            results.append([shares.to(dtype), *others])
    return list(map(torch.cat, zip(*results, strict=True)))
