"""How predictions depend on single training examples: by influence functions, and by a fitted linear datamodel.

Under example weights w, the outputs move by Σᵢ (wᵢ − 1) dᵢ to first order, with dᵢ = J (H + δI)⁻¹ ∇ log pᵢ. A
bootstrap's weights have variance 1 and are all but independent, so `epistemic` is a sum over examples of Σᵤ (uᵀdᵢ)²,
where u runs over the directions in which the likelihood is sensitive to the outputs. Attribution gives those terms. It
solves for each vector (H + δI)⁻¹ Jᵀu of the rows to explain, and takes its product with every training gradient.

J is the Jacobian of a row's outputs in the weights, H the loss's curvature, δ the prior precision, and pᵢ the
likelihood of example i.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor

from .._core.fit import Fit
from .._core.method import Method, with_tuned_loss
from .._core.predictive import Draws, split_uncertainty
from .._data.batches import Batch, CollateFn, to_tensor
from .._data.data import Data
from .._errors import DataError, OptionError, TooLargeError, check_choice, check_integer, check_positive
from .._kernel.decomposition import statistics_dtype
from .._kernel.layout import Layout
from .._kernel.output import UncertaintyOutput
from .._laplace.gradients import Gradients
from .._laplace.method import Laplace
from .._likelihoods.classification import Binary
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.parameters import placement
from .._model.task import Task
from .._model.trials import rows_are_independent
from .._runtime import budgets, files, registry
from .._runtime.budgets import chunks
from .._runtime.randomness import WEIGHT_SAMPLERS, example_weights
from .._sampling.influence import Influence, PostHocBootstrap
from .._wrappers.base import Wrapper, estimator_of

Contributions = Iterator[tuple[Tensor, Tensor]]
"""For each training batch, its examples' indices, and their terms of each row's `epistemic`, (rows, examples)."""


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

    def all_shares(contributions: Contributions, n_rows: int, n_examples: int) -> list[Tensor]:
        shares = torch.zeros(n_rows, n_examples, dtype=torch.float64, device="cpu")
        for examples, terms in contributions:
            shares[:, examples] = terms.cpu()
        return [shares.div_(shares.sum(1, keepdim=True))]

    return _attribute(wrapped, x, data, all_shares, batch_size, collate_fn, progress)[0]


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
    k = check_integer("k", k, minimum=1)

    def top_shares(contributions: Contributions, n_rows: int, n_examples: int) -> list[Tensor]:
        top = torch.zeros(n_rows, 0, dtype=torch.float64, device="cpu")
        indices, total = top.long(), top.new_zeros(n_rows, 1)
        for examples, terms in contributions:
            terms = terms.cpu()
            total += terms.sum(1, keepdim=True)
            top, places = torch.cat([top, terms], 1).topk(min(k, top.shape[1] + len(examples)))
            indices = torch.cat([indices, examples.expand(n_rows, -1)], 1).gather(1, places)
        if top.shape[1] < k:
            raise DataError(f"k={k}, but only {top.shape[1]} examples of the training data have a label.")
        return [top / total, indices]

    shares, indices = _attribute(wrapped, x, data, top_shares, batch_size, collate_fn, progress, k)
    return shares, indices


def _attribute(
    wrapped: Wrapper,
    x: Any,
    data: Any,
    reduce: Callable[[Contributions, int, int], list[Tensor]],
    batch_size: int,
    collate_fn: CollateFn | None,
    progress: bool | None,
    k: int | None = None,
) -> list[Tensor]:
    """Call `reduce(contributions, n_rows, n_examples)` for each group of rows, and join its results, shares first."""
    estimator = estimator_of(wrapped)
    method = estimator.method
    if not isinstance(method, Laplace | PostHocBootstrap):
        raise OptionError(
            'Attribution needs the curvature of one model. Use BootstrapWrapper(model, method="influence"), '
            "the head bootstrap, LaplaceWrapper or wrap, on a model and not on members."
        )
    fit = estimator.current_fit() or estimator.required_fit()
    results = []
    with estimator.pass_context():
        rows = estimator.read_unlabelled(x, "rows to explain", batch_size, collate_fn)
        training = estimator.read_labelled(data, None, batch_size, collate_fn, progress)
        distinct, repeats = training.without_repeats()
        examples = distinct.example_mask()
        if k is not None and k > (count := int(examples.sum())):
            raise DataError(f"k={k}, but the training data has {count} examples.")
        gradients = _gradients_of(method, fit, training)
        dtype = statistics_dtype(placement(method.model)[1])
        for group in _solved_groups(method, fit.task, gradients, rows):
            with estimator.seeded():  # every group meets the same augmentation
                contributions = _contributions(gradients, group, distinct, repeats)
                shares, *others = reduce(contributions, len(group.vectors_per_row), len(examples))
            results.append([shares.to(dtype), *others])
    return list(map(torch.cat, zip(*results, strict=True)))


def _gradients_of(method: Laplace | PostHocBootstrap, fit: Fit, data: Data) -> Gradients:
    """Return the gradients and the (H + δI)⁻¹ that belong to a fit."""
    if isinstance(method, Laplace):
        return method.gradients(fit, data)
    if isinstance(method, Influence):
        return method.laplace(method.options["prior_precision"]).gradients(fit.parts[0], data)
    # The head bootstrap keeps no curvature, so it is summed again, under the prior and the noise of its fit.
    precisions = method.prior_precision(fit).unique().tolist()
    laplace = method.laplace(precisions[0] if len(precisions) == 1 else None)
    task = with_tuned_loss(method, fit.task, data, local=False)
    return laplace.gradients(laplace.fit(task, data, None, fit.noise).fit, data)


@dataclass(frozen=True)
class _SolvedRows:
    """A group of rows to explain, as their vectors (H + δI)⁻¹ Jᵀu."""

    vectors: list[Tensor]
    """One tensor for each block of the posterior, with the vectors on axis 0."""
    vectors_per_row: list[int]

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        vectors = list(map(torch.cat, zip(*(part.vectors for part in parts), strict=True)))
        return cls(vectors, [count for part in parts for count in part.vectors_per_row])


def _solved_groups(method: Method, task: Task, gradients: Gradients, batches: Iterable[Batch]) -> Iterator[_SolvedRows]:
    """Yield the rows to explain in groups, each as large as one pass over the training data has memory for."""
    limit, zeros = method.options["max_memory_gib"], gradients.posterior.zeros(1)
    vector_size, itemsize = sum(map(Tensor.numel, zeros)), zeros[0].element_size()
    max_values = min(budgets.ATTRIBUTION, int(limit * 2**30 / (2 * itemsize)))  # joining copies them once
    max_vectors = min(budgets.ATTRIBUTION_VECTORS, max(1, max_values // vector_size))
    pending: list[_SolvedRows] = []
    for batch in batches:
        for inputs, n_rows, per_row in _split_batch(method, task, batch.inputs, max_vectors):
            if (needed := 2 * n_rows * per_row * vector_size * itemsize / 2**30) > limit:
                raise TooLargeError(
                    f"Attributing {n_rows} row(s) of {per_row:,} outputs needs {needed:,.2f} GiB, and the limit is "
                    f"{limit:g}. Use output_fn to pick fewer outputs, fewer layers, or a larger max_memory_gib."
                )
            if pending and sum(len(part.vectors[0]) for part in pending) + n_rows * per_row > max_vectors:
                yield _SolvedRows.join(pending)
                pending = []
            vectors = gradients.posterior.solve_in_place(gradients.of_outputs(inputs))
            pending.append(_SolvedRows(vectors, [per_row] * n_rows))
    yield _SolvedRows.join(pending)


def _split_batch(method: Method, task: Task, inputs: Inputs, max_vectors: int) -> Iterator[tuple[Inputs, int, int]]:
    """Split a batch if it is too large and can be. Yield each part, its number of rows, and its vectors per row."""
    flat = task.read(method.runner(functional_copy(method.model), inputs))
    n_rows, n_vectors = flat.layout.shape[0], len(flat.outputs) * task.rank
    per_row = n_vectors // n_rows
    if n_vectors > max_vectors and n_rows == inputs.rows and rows_are_independent(method.model, method.runner, inputs):
        for part in chunks(n_rows, cost=per_row, budget=max_vectors):
            yield inputs.select(part), part.stop - part.start, per_row
    else:
        yield inputs, n_rows, per_row


def _contributions(gradients: Gradients, rows: _SolvedRows, data: Data, repeats: Tensor | None) -> Contributions:
    """Yield Σᵤ (uᵀdᵢ)² in float64. An example that an epoch `repeats` has that many times the effect dᵢ."""
    row_of_vector = torch.repeat_interleave(torch.tensor(rows.vectors_per_row, device=rows.vectors[0].device))
    for batch, pieces in gradients.of_examples(data):
        assert batch.examples is not None
        examples = batch.examples.sort().values
        effects = rows.vectors[0].new_zeros(len(row_of_vector), len(examples), dtype=torch.float64)
        for owners, jacobians in pieces:
            columns = torch.searchsorted(examples, owners.flatten().contiguous()).to(effects.device)
            for vectors, jacobian in zip(rows.vectors, jacobians, strict=True):
                if jacobian is not None:
                    effects.index_add_(1, columns, jacobian.dots(vectors).flatten(1).double())
        if repeats is not None:
            effects *= repeats[examples].to(effects)
        terms = effects.new_zeros(len(rows.vectors_per_row), len(examples))
        yield examples, terms.index_add_(0, row_of_vector, effects.square())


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
        coefficients, bias = _finite_tensor("coefficients", coefficients), _finite_tensor("bias", bias)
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
        weights, margins = _finite_tensor("weights", weights), _finite_tensor("margins", margins)
        if weights.ndim != 2 or margins.ndim != 2 or len(weights) != len(margins) or len(weights) < 3:
            raise DataError(
                "weights must be (runs, training examples) and margins (runs, rows), for three or more runs, but they "
                f"have shapes {tuple(weights.shape)} and {tuple(margins.shape)}."
            )
        if (weights == weights[0]).all():
            raise DataError("Every run has the same weights, so they say nothing of any example's effect.")
        penalty = None if penalty is None else check_positive("penalty", penalty, or_zero=True)
        coefficients, bias = _ridge(weights.to(margins.device, torch.float64), margins.double(), penalty)
        return cls(coefficients.to(margins.dtype), bias.to(margins.dtype))

    def __call__(self, weights: Any) -> Tensor:
        """The margins of models that were trained under these example weights, shaped `(..., rows)`.

        Args:
            weights: an array shaped `(..., training examples)`.
        """
        weights = _finite_tensor("weights", weights)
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
        check_choice("weights", weights, WEIGHT_SAMPLERS)
        n_draws = check_integer("n_draws", n_draws, minimum=2)
        seed = check_integer("seed", seed, minimum=0)
        n_examples, margins = len(self.coefficients), []
        for part in chunks(n_draws, cost=n_examples, budget=budgets.HUGE_CHUNK):
            drawn = [example_weights(weights, n_examples, seed, draw) for draw in range(n_draws)[part]]
            margins.append(self(torch.stack(drawn)))
        layout = Layout(tuple(self.bias.shape), None)
        draws = Draws(layout.flatten(torch.cat(margins)), ["bootstrap"])
        return layout.restore_output(split_uncertainty(draws, Binary()))

    def save(self, path: files.FilePath) -> None:
        """Write one safetensors file, for [`load`][capsa_like.load].

        Args:
            path: the file to write. An interrupted save leaves an earlier file as it was.
        """
        files.save(path, {"datamodel": {}}, {"coefficients": self.coefficients, "bias": self.bias})

    def __repr__(self) -> str:
        return "Datamodel({:,} training examples, {:,} rows)".format(*self.coefficients.shape)


def _ridge(inputs: Tensor, targets: Tensor, penalty: Tensor | float | None) -> tuple[Tensor, Tensor]:
    """Regress targets (N, T) on inputs (N, D), and return the coefficients (D, T) and the intercepts (T,).

    Without a `penalty`, each target gets the one with the least leave-one-out error, which one SVD gives for all.
    """
    input_mean, target_mean = inputs.mean(0), targets.mean(0)
    left, singular, right = torch.linalg.svd(inputs - input_mean, full_matrices=False)
    nonzero = singular > 1e-6 * singular[0]  # bootstrap weights have a fixed sum, up to their rounding
    left, singular, right = left[:, nonzero], singular[nonzero, None], right[nonzero]
    rotated, eigenvalues = left.T @ (targets - target_mean), singular.square()

    def loo_error(penalty: Tensor) -> Tensor:
        shrinkage = eigenvalues / (eigenvalues + penalty)
        leverage = left.square() @ shrinkage + 1 / len(inputs)
        return ((targets - target_mean - left @ (shrinkage * rotated)) / (1 - leverage)).square().sum(0)

    if penalty is None:
        grid = eigenvalues.mean() * torch.logspace(-6, 3, 28, dtype=inputs.dtype, device=inputs.device)
        penalty = grid[torch.stack(list(map(loo_error, grid))).argmin(0)]
    coefficients = right.T @ (singular / (eigenvalues + penalty) * rotated)
    return coefficients, target_mean - input_mean @ coefficients


@registry.reader("datamodel")
def _load_datamodel(contents: dict[str, Any], tensors: dict[str, Tensor], *_: Any) -> Datamodel:
    return Datamodel(tensors["coefficients"], tensors["bias"])


def _finite_tensor(name: str, values: Any) -> Tensor:
    tensor = values.detach() if isinstance(values, Tensor) else to_tensor(values, f"The {name}")
    if not tensor.isfinite().all():
        raise DataError(f"The {name} hold NaN or infinite values. Leave out the runs or rows that have them.")
    return tensor.to(statistics_dtype(tensor.dtype))
