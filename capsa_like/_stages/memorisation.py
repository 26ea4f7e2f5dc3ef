"""Whether a regression model has memorised its training rows, and if so how far it will miss on new ones.

Its own tangent kernel tells: where even that cannot predict a left-out row as well as the model fits it, the fit is
memory. That kernel has seen the rows, so it understates the error. A Matérn kernel on the inputs has not.

What an overfitted regression model will miss by, from kernel regressions that have not memorised its rows.

A method's results on the sample of training rows that its own pass has kept.

Kernel regression, as a witness of how well a regression's targets can be predicted on rows that were not seen.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._core.fit import Fit
from .._core.method import Method
from .._data.checks import RowSample
from .._data.targets import flat_targets
from .._errors import DataError
from .._likelihoods.noise import chance_ratio
from .._model.functional_copy import alias, functional_copy
from .._model.inputs import Inputs
from .._model.parameters import parameters_of
from .._model.run import RecurrentBackward, Runner
from .._model.task import FlatOutputs, Task
from .._model.trials import independent_rows
from .._runtime import budgets
from .._runtime.files import digest
from .._runtime.randomness import generator

_RIDGES = torch.logspace(-7, 1, 17, dtype=torch.float64, device="cpu")  # of the mean eigenvalue
_LENGTHS = (0.5, 1.0, 2.0, 4.0, 8.0)  # of the median distance between rows
_BANDS = (1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4)  # where six bands of eigenvectors part, from the top
_FLIPS = 128


@dataclass(frozen=True)
class Kernel:
    """The eigenvalues, rising, and the eigenvectors of a kernel matrix over N rows. In float64, on the CPU."""

    values: Tensor
    vectors: Tensor

    @classmethod
    def of(cls, matrix: Tensor) -> "Kernel":
        values, vectors = torch.linalg.eigh(matrix / matrix.diagonal().mean().clamp(min=1e-300))
        return cls(values.clamp(min=0), vectors)

    def errors(self, targets: Tensor) -> Tensor:
        """The mean squared leave-one-out error of ridge regression on each column of (N, K), under its best ridge."""
        return self._ridge_errors(targets)[1].amin(0)

    def errors_like(self, targets: Tensor, training_errors: Tensor) -> Tensor:
        """The same under the largest ridge that fits each column as closely as `training_errors`, (K,)."""
        training, left_out = self._ridge_errors(targets)
        closer = (training[1:] <= training_errors).sum(0, keepdim=True)  # the training error rises with the ridge
        return left_out.gather(0, closer)[0]

    def _ridge_errors(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The mean squared errors in training and left out, both (ridges, K)."""
        inverses = 1 / (self.values + _RIDGES[:, None])
        rotated, diagonals = self.vectors.T @ (targets - targets.mean(0)), inverses @ self.vectors.square().T
        duals = torch.stack([self.vectors @ (inverse[:, None] * rotated) for inverse in inverses])
        return (_RIDGES[:, None, None] * duals).square().mean(1), (duals / diagonals[..., None]).square().mean(1)

    def unevenness(self, residuals: Tensor) -> float:
        """How far residuals (N, K) are from fresh noise, which spreads evenly over the eigenvectors: a χ²."""
        return float(_scores(self._bands(residuals)).square().sum())

    def drain(self, residuals: Tensor) -> float:
        """The part of that which shows training to have taken the noise out of the upper eigenvectors.

        The very top is left out, since the last steps of training leave an error there that new rows have too.
        """
        top = self.vectors[:, -_edges(len(residuals))[0] :]
        bands = self._bands(residuals - top @ (top.T @ residuals))[:, 1:]
        scores = _scores(bands / bands.sum(1, keepdim=True))
        return float(scores[:-2].clamp(max=0).square().sum() + scores[-2:].clamp(min=0).square().sum())

    def _bands(self, residuals: Tensor) -> Tensor:
        """Their energy in each band, and then the same under random signs, which do not change fresh noise."""
        count = len(residuals)
        signs = 2 * torch.randint(2, (_FLIPS, count, 1), generator=generator(0, "signs"), device="cpu") - 1
        energy = (self.vectors.T @ torch.cat([residuals[None], signs * residuals])).square().sum(2).flip(1)
        return torch.stack([band.sum(1) for band in energy.tensor_split(_edges(count), 1)], 1)


def _edges(count: int) -> list[int]:
    return [2 + int(share * (count - 2)) for share in _BANDS]


def _scores(energies: Tensor) -> Tensor:
    """Of the first row among the others."""
    roots = energies.pow(1 / 3)  # which are nearly normal
    return ((roots[0] - roots[1:].mean(0)) / roots[1:].std(0)).nan_to_num()


def standardised(inputs: Tensor) -> Tensor:
    return ((inputs - inputs.mean(0)) / inputs.std(0)).nan_to_num(0, 0, 0)


def matern_errors(inputs: Tensor, targets: Tensor) -> Tensor:
    """`Kernel.errors` for a Matérn 3/2 kernel on inputs (N, D), under each column's best length."""
    distances = torch.cdist(inputs, inputs)
    distances *= 3**0.5 / distances[distances > 0].median().nan_to_num(1)
    kernels = (Kernel.of((1 + distances / length) * (-distances / length).exp()) for length in _LENGTHS)
    return torch.stack([kernel.errors(targets) for kernel in kernels]).amin(0)


@dataclass(frozen=True)
class NoiseRows:
    """Distinct rows of the training data. The tensors are (N, positions each, C), in float64 on the CPU."""

    inputs: list[Inputs]
    """One for each."""
    targets: Tensor
    """The prediction, where there is none."""
    predictions: Tensor
    present: Tensor
    aleatoric: Tensor
    epistemic: Tensor


def results_on(sample: RowSample, method: Method, fit: Fit) -> NoiseRows | None:
    """The rows of the commonest shape of outputs. A repeated row counts once."""
    by_shape: dict[torch.Size, dict[str, tuple]] = {}
    for batch in sample.batches:
        out = method.decompose(batch.inputs, fit)
        layout = fit.task.layout(out.prediction.shape)
        if layout.shape[0] != batch.inputs.rows:
            return None
        prediction, aleatoric, epistemic = map(layout.flatten, (out.prediction, out.aleatoric, out.epistemic))
        targets = flat_targets(fit.task, batch, FlatOutputs(layout, prediction, None))[0]
        each = torch.stack([targets, prediction, aleatoric, epistemic], -1).to("cpu", torch.float64)
        for number, values in enumerate(each.unflatten(0, (layout.shape[0], -1))):
            row = batch.inputs.select([number])
            if not values[..., 0].isnan().all():
                by_shape.setdefault(values.shape, {})[digest([*row.tensors, values[..., 0]])] = row, values
    if not by_shape:
        return None
    inputs, kept = zip(*max(by_shape.values(), key=len).values(), strict=True)
    targets, predictions, aleatoric, epistemic = torch.stack(kept).unbind(-1)
    present = ~targets.isnan()
    return NoiseRows(list(inputs), targets.where(present, predictions), predictions, present, aleatoric, epistemic)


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


_LEAST_WEIGHTS = 0.1  # for each target: a model with fewer cannot memorise them
_MOST_COLUMNS = 256
_SKETCH = 4093
_FEWEST_GRADIENTS = 64
_MEDIAN = 0.455  # of a squared standard normal

# The rest were chosen on six UCI sets, a recurrent forecaster and four synthetic tables.
_SUSPECT = 1.1  # the tangent kernel's error, over the model's
_CERTAIN = 500.0
_FAR = 2.5
_DRAINED, _UNEVEN = 12.0, 20.0  # which fresh noise passes less than once in a hundred times
_GROWTH = 8.0  # the power of that ratio by which the error grows on new rows, at most
_WORSE = 1.5  # an overfitted network's error, over the Matérn kernel's, where nothing tells more

# These were chosen on five synthetic tables and two UCI sets, at 3 to 60 rows.
_TOO_FEW, _ENOUGH = 16, 100  # targets of an output, between which the tests of the residuals gain their power
_TANGENT_OPTIMISM, _MATERN_OPTIMISM = 5, 24  # see `_few_rows_factor`


def can_memorise(model: nn.Module, runner: Runner, sample: RowSample) -> bool:
    """Whether it has enough weights, and rows that can be left out one at a time."""
    if not sample.batches or _n_weights(model) < _LEAST_WEIGHTS * sample.targets:
        return False
    return bool(independent_rows(model, runner, sample.batches[0].inputs))


def error_on_new_rows(
    model: nn.Module, runner: Runner, task: Task, rows: NoiseRows, sample: RowSample, stated: Tensor | None
) -> Tensor | None:
    """The mean squared error to expect of each output, (C,): 0 where it has not memorised, and `None` if none has.

    `stated` is the noise variance that the user gave, if any.
    """
    count, kept = len(rows.inputs), sum(batch.inputs.rows or 0 for batch in sample.batches)
    per_output = sample.targets / task.n_outputs * count / kept  # without repeats
    if count == 1:
        if per_output > 1 or stated is not None:
            return None
        raise DataError(
            "The training data has one distinct row, which cannot tell how far the model will miss on others. Pass "
            "more rows, or validation data that it was not trained on."
        )
    spaced = slice(None, None, -(-rows.targets[0].numel() // max(_MOST_COLUMNS, task.n_outputs)))
    targets, residuals = rows.targets[:, spaced], (rows.targets - rows.predictions)[:, spaced]
    share = rows.present[:, spaced].double().mean((0, 1)).clamp(min=1e-3)
    training_error = residuals.square().mean((0, 1)).maximum(1e-14 * targets.square().mean((0, 1))).clamp(min=1e-30)

    def by_output(errors: Tensor) -> Tensor:
        return errors.view(-1, task.n_outputs).mean(0)

    baseline = by_output(matern_errors(standardised(table_of(rows.inputs)), targets.flatten(1)))
    # On few rows, ridge regression with a linear model's own kernel is that model, so no baseline is needed.
    exact = per_output < _ENOUGH and _is_linear(model, runner, rows.inputs[:2])
    suspect = (baseline > _SUSPECT * training_error) | exact
    if not suspect.any():
        return None
    n_weights = _n_weights(model)
    some = slice(max(_FEWEST_GRADIENTS, budgets.TANGENT_KERNEL // n_weights))
    gradients = _gradients(model, runner, rows.inputs[some])
    if gradients is None:
        return None
    tangent = Kernel.of(gradients @ gradients.T)
    if exact:
        errors = tangent.errors_like(targets[some].flatten(1), residuals.flatten(1).square().mean(0))
    else:
        errors = tangent.errors(targets[some].flatten(1))
    loo_error = by_output(errors) * _few_rows_factor(count, _TANGENT_OPTIMISM)
    linear = exact or _is_linear(model, runner, rows.inputs[:2])
    learnt = 0.0 if linear else n_weights / sample.targets  # how much of the rows that kernel can have seen
    ratio = loo_error / training_error * min(max(learnt / 7, 1), 2)
    suspect &= ratio > _SUSPECT
    if not suspect.any():
        return None
    # Few residuals cannot show that they are not fresh noise, so less proof is asked of them.
    proof = min((per_output - _TOO_FEW) / (_ENOUGH - _TOO_FEW), 1)
    # On images or text, even a good model is far better than that kernel, and uneven: only a drain counts there.
    scaled = (residuals[some] / training_error.sqrt())[..., suspect].flatten(1)
    far = is_tabular(rows.inputs) and float(ratio.max()) > _FAR
    uneven = proof <= 0 or tangent.drain(scaled) > proof * _DRAINED
    uneven = uneven or (far and tangent.unevenness(scaled) > proof * _UNEVEN)
    # A few large residuals, as of near copies with different targets, hide both how uneven and how small the rest are.
    typical = residuals.square().where(rows.present[:, spaced], torch.nan).flatten(0, 1).nanmedian(0).values
    memorised = suspect if uneven else suspect & (ratio * training_error > _CERTAIN * typical / _MEDIAN)
    if not memorised.any():
        return None
    if exact:
        return loo_error / share * memorised
    blind = baseline > targets.var(0).mean(0) / 2
    if stated is not None:
        blind &= baseline / share > chance_ratio(count) * stated.cpu()
    if not is_tabular(rows.inputs) and (memorised & blind & (ratio > 1.5)).any():
        raise DataError(
            "The model has memorised its training targets, or they are too few to show that it has not. So its "
            "residuals there say nothing of its error on new rows, and no simpler model of these inputs can tell it. "
            "Pass validation data that it was not trained on."
        )
    growth = 1 + (_GROWTH - 1) * min(learnt, 1) * count / sample.rows
    closer = noise_and_wiggle(model, runner, task, rows.inputs, targets.flatten(1), spaced)
    most = _WORSE * baseline if closer is None else baseline.clamp(1.1 * by_output(closer), 3 * by_output(closer))
    most = most * _few_rows_factor(count, _MATERN_OPTIMISM)
    return (training_error * ratio**growth).minimum(most) / share * memorised


def _few_rows_factor(count: int, optimism: float) -> float:
    """How far the best of many leave-one-out errors on `count` rows falls short of the error on new rows."""
    return 1 + optimism * max(1 / count - 1 / _ENOUGH, 0)


def _is_linear(model: nn.Module, runner: Runner, rows: list[Inputs]) -> bool:
    """Whether the outputs are linear in the trained weights, so that their gradients do not depend on them."""
    here, moved = (_gradients(model, runner, rows, gain) for gain in (1.0, 0.5))
    return here is not None and moved is not None and torch.allclose(here, moved)


def _varied(model: nn.Module) -> dict[str, Tensor]:
    """What was trained, or all if the whole model has been frozen since."""
    real = {name: p for name, p in parameters_of(model).items() if p.is_floating_point()}
    return {name: p for name, p in real.items() if p.requires_grad} or real


def _n_weights(model: nn.Module) -> int:
    return sum(map(Tensor.numel, _varied(model).values()))


def _gradients(model: nn.Module, runner: Runner, rows: list[Inputs], gain: float = 1.0) -> Tensor | None:
    """A sketch of each row's gradient of one mixture of its outputs, (N, K). `None` if the model has none to give.

    They are taken at `gain` times its weights.
    """
    names = _varied(model).keys()
    leaves: dict[str, Tensor] = {}

    def leaf(name: str, tensor: Tensor) -> Tensor:
        return (
            leaves.setdefault(name, (gain * tensor.detach()).requires_grad_()) if name in names else alias(name, tensor)
        )

    def sketch(row: Inputs) -> Tensor:
        output = runner(module, row).output
        parts = torch.autograd.grad(output, list(leaves.values()), _signs(output), materialize_grads=True)
        whole = torch.cat([part.to_dense().flatten().float() for part in parts])
        if len(whole) <= _SKETCH:
            return whole
        blocks = F.pad(whole, (0, -len(whole) % _SKETCH)).view(-1, _SKETCH)
        return _signs(blocks[:, 0]) @ blocks

    with torch.enable_grad(), RecurrentBackward():
        module = functional_copy(model, substitute=leaf)
        try:
            return torch.stack(list(map(sketch, rows))).to("cpu", torch.float64).nan_to_num(0, 0, 0)
        except RuntimeError:  # it hides its gradients, or cannot take one row
            return None


def _signs(like: Tensor) -> Tensor:
    return (2 * torch.randint(2, like.shape, generator=generator(0, "sketch"), device="cpu") - 1).to(like)
