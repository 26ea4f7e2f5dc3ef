"""A linear stand-in for training, which makes a bootstrap of fixed rows cost one matrix product.

Ridge regression with an intercept, for many targets at once.

Which training examples make a prediction uncertain.
"""

from collections.abc import Callable, Iterator
from typing import Any, Literal, Self

import torch
from torch import Tensor

from .._core.predictive import Draws, split
from .._data.batches import CollateFn, to_tensor
from .._errors import DataError, OptionError, check_choice, check_integer, check_positive
from .._kernel.decomposition import statistics_dtype
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput
from .._laplace.method import Laplace
from .._likelihoods.classification import Binary
from .._model.parameters import placement
from .._runtime import budgets, files, registry
from .._runtime.budgets import chunks
from .._runtime.randomness import WEIGHTS, example_weights
from .._sampling.head_bootstrap import HeadBootstrap
from .._sampling.influence import Attribution, Influence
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


def ridge(inputs: Tensor, targets: Tensor, penalty: float | None) -> tuple[Tensor, Tensor]:
    """(N, D) and (N, T) -> coefficients (D, T) and intercepts (T,).

    Without a penalty, each target gets the one with the least leave-one-out error, which one SVD gives for all.
    """
    centre, mean = inputs.mean(0), targets.mean(0)
    left, singular, right = torch.linalg.svd(inputs - centre, full_matrices=False)
    real = singular > 1e-6 * singular[0]  # bootstrap weights have a fixed sum, up to their rounding
    left, singular, right = left[:, real], singular[real, None], right[real]
    rotated, squares = left.T @ (targets - mean), singular.square()

    def left_out_error(penalty: Tensor) -> Tensor:
        kept = squares / (squares + penalty)
        leverage = left.square() @ kept + 1 / len(inputs)
        return ((targets - mean - left @ (kept * rotated)) / (1 - leverage)).square().sum(0)

    chosen: Tensor | float | None = penalty
    if chosen is None:
        tried = squares.mean() * torch.logspace(-6, 3, 28, dtype=inputs.dtype, device=inputs.device)
        chosen = tried[torch.stack(list(map(left_out_error, tried))).argmin(0)]
    coefficients = right.T @ (singular / (squares + chosen) * rotated)
    return coefficients, mean - centre @ coefficients


@registry.pickled
class Datamodel:
    """A linear stand-in for training, which makes a bootstrap of some fixed rows cost one matrix product.

    Given a weight for each training example, it predicts the rows' margins as `weights @ coefficients + bias`. A row's
    margin is its true class's logit less the best other. Pass published coefficients, or use `fit`.

    Args:
        coefficients: an array shaped `(training examples, rows)`.
        bias: an array shaped `(rows,)`.

    Example:
        ```python
        bootstrap = capsa_like.BootstrapWrapper(model, method="influence").fit(x, y)
        logits, true = bootstrap.sample(x_new[:5]), nn.functional.one_hot(y_new[:5], 3).bool()
        margins = logits[:, true] - logits.masked_fill(true, -torch.inf).amax(2)

        datamodel = capsa_like.Datamodel.fit(bootstrap.example_weights_, margins)
        print(datamodel.uncertainty().epistemic)
        ```

    References:
        Ilyas, Park, Engstrom, Leclerc and Madry (2022), Datamodels: Predicting Predictions from Training Data.

        Jain and Bates, Frequentist Validity of Epistemic Uncertainty Estimators.
    """

    def __init__(self, coefficients: Any, bias: Any):
        coefficients, bias = _numbers("coefficients", coefficients), _numbers("bias", bias)
        if coefficients.ndim != 2 or bias.shape != coefficients.shape[1:] or not len(coefficients):
            raise DataError(
                f"coefficients must be (training examples, rows) and bias (rows,), but they have shapes "
                f"{tuple(coefficients.shape)} and {tuple(bias.shape)}."
            )
        self.coefficients, self.bias = coefficients, bias.to(coefficients)

    @classmethod
    def fit(cls, weights: Any, margins: Any, *, penalty: float | None = None) -> Self:
        """Ridge regression on many training runs.

        Args:
            weights: (runs, training examples), such as a bootstrap's `example_weights_`, or masks of subsets.
            margins: (runs, rows), from the model of each run.
            penalty: on the squared coefficients. `None` chooses each row's by leave-one-out error; 0 is least squares.
        """
        weights, margins = _numbers("weights", weights), _numbers("margins", margins)
        if weights.ndim != 2 or margins.ndim != 2 or len(weights) != len(margins) or len(weights) < 3:
            raise DataError(
                "weights must be (runs, training examples) and margins (runs, rows), for three or more runs, but they "
                f"have shapes {tuple(weights.shape)} and {tuple(margins.shape)}."
            )
        if (weights == weights[0]).all():
            raise DataError("Every run has the same weights, so they say nothing of any example's effect.")
        penalty = None if penalty is None else check_positive("penalty", penalty, or_zero=True)
        coefficients, bias = ridge(weights.to(margins.device, torch.float64), margins.double(), penalty)
        return cls(coefficients.to(margins.dtype), bias.to(margins.dtype))

    def __call__(self, weights: Any) -> Tensor:
        """The margins of models that were trained under these example weights, shaped `(..., rows)`.

        Args:
            weights: an array shaped `(..., training examples)`.
        """
        weights = _numbers("weights", weights)
        if weights.shape[-1:] != self.coefficients.shape[:1]:
            raise DataError(
                f"weights needs a last axis of {len(self.coefficients)} examples, but has shape {tuple(weights.shape)}."
            )
        return weights.to(self.coefficients) @ self.coefficients + self.bias

    def uncertainty(
        self, n_draws: int = 100, *, weights: Literal["dirichlet", "multinomial"] = "dirichlet", seed: int = 0
    ) -> UncertaintyOutput:
        """A binary result of shape `(rows,)`, whose probability is that of the true class against the best other.

        The draws are the example weights that a `BootstrapWrapper` with these options has. They average 1.

        Args:
            n_draws: the number of draws.
            weights: "dirichlet", or "multinomial" for the counts of resampling with replacement.
            seed: the source of the draws.
        """
        check_choice("weights", weights, WEIGHTS)
        draws, size = range(check_integer("n_draws", n_draws, minimum=2)), len(self.coefficients)
        seed = check_integer("seed", seed, minimum=0)
        parts = (draws[part] for part in chunks(len(draws), cost=size, budget=budgets.HUGE_CHUNK))
        margins = [self(torch.stack([example_weights(weights, size, seed, draw) for draw in part])) for part in parts]
        layout = Layout(tuple(self.bias.shape), None)
        return layout.restore_output(split(Draws(layout.flatten(torch.cat(margins)), ["bootstrap"]), Binary()))

    def save(self, path: files.FilePath) -> None:
        """Write one safetensors file, for [`load`][capsa_like.load].

        Args:
            path: the file to write. An interrupted save leaves an earlier file as it was.
        """
        files.save(path, {"datamodel": {}}, {"coefficients": self.coefficients, "bias": self.bias})

    def __repr__(self) -> str:
        return "Datamodel({:,} training examples, {:,} rows)".format(*self.coefficients.shape)


@registry.reader("datamodel")
def _loaded(contents: dict[str, Any], tensors: dict[str, Tensor], *_: Any) -> Datamodel:
    return Datamodel(tensors["coefficients"], tensors["bias"])


def _numbers(name: str, values: Any) -> Tensor:
    tensor = values.detach() if isinstance(values, Tensor) else to_tensor(values, f"The {name}")
    if not tensor.isfinite().all():
        raise DataError(f"The {name} hold NaN or infinite values. Leave out the runs or rows that have them.")
    return tensor.to(statistics_dtype(tensor.dtype))
