"""Whether a regression model has memorised its training rows, and if so how far it will miss on new ones.

Two kernel ridge regressions on a sample of the rows give leave-one-out (LOO) errors in closed form:

- The model's own tangent kernel tests it: where even that cannot predict a left-out row as well as the model fits the
  row, the model has memorised it. That kernel has seen the rows, so it understates the error on new ones.
- A Matérn kernel on the inputs has not seen them, so it serves as a baseline, and caps the estimate.

Fresh noise is what the residuals of unseen rows would be. A sketch is a random projection of a gradient.

Shapes: N rows, C outputs, and K columns of targets, which are the outputs at some of a row's positions.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor, nn

from .._core.fit import Fit
from .._core.method import Method
from .._data.checks import RowSample
from .._data.targets import flat_targets
from .._errors import DataError
from .._likelihoods.noise import max_chance_ratio
from .._model.functional_copy import alias, functional_copy
from .._model.inputs import Inputs
from .._model.parameters import parameters_of
from .._model.run import RecurrentBackward, Runner
from .._model.task import FlatOutputs, Task
from .._model.trials import rows_are_independent
from .._runtime import budgets
from .._runtime.files import digest
from .._runtime.randomness import generator
from .features import impute

_RIDGES = torch.logspace(-7, 1, 17, dtype=torch.float64, device="cpu")  # of the mean eigenvalue
_LENGTH_SCALES = (0.5, 1.0, 2.0, 4.0, 8.0)  # of the median distance between rows
_BAND_EDGES = (1 / 64, 1 / 16, 1 / 4, 1 / 2, 3 / 4)  # where six bands of eigenvectors part, from the top
_N_SIGN_FLIPS = 128
_MAX_TABULAR_WIDTH = 512  # values in a row of the inputs
_MAX_TARGET_COLUMNS = 256
_MIN_WEIGHTS_PER_TARGET = 0.1  # a model with fewer cannot memorise them
_MIN_GRADIENT_ROWS = 64
_SKETCH_WIDTH = 4093
_BATCH_SIZE = 128
_CHI2_MEDIAN = 0.455  # of a squared standard normal

# These were chosen on six UCI sets, a recurrent forecaster and four synthetic tables.
_SUSPECT_RATIO, _HIGH_RATIO, _CERTAIN_RATIO = 1.1, 2.5, 500.0  # of a kernel's LOO error to the model's training error
_DEPLETED, _UNEVEN = 12.0, 20.0  # χ² that fresh noise passes less than once in a hundred times
_MAX_POWER = 8.0  # of that ratio, by which the error grows on new rows
_OVERFIT_FACTOR = 1.5  # an overfitted network's error, over the Matérn kernel's, where nothing tells more

# These were chosen on five synthetic tables and two UCI sets, at 3 to 60 rows.
_FEW_TARGETS, _ENOUGH_TARGETS = 16, 100  # of an output, between which the tests of the residuals gain their power
_TANGENT_OPTIMISM, _MATERN_OPTIMISM = 5, 24  # in rows: the best LOO error on n rows is about 1 + this / n times too low


class UnknownNoiseError(DataError):
    """The training residuals cannot tell the model's error on new rows."""


@dataclass(frozen=True)
class TrainingRows:
    """Distinct training rows with a method's results. The tensors are (N, positions, C), in float64 on the CPU."""

    inputs: list[Inputs]
    """One for each row."""
    targets: Tensor
    """The prediction stands in where a target is not `present`."""
    predictions: Tensor
    present: Tensor
    aleatoric: Tensor
    epistemic: Tensor


def can_memorise(model: nn.Module, runner: Runner, sample: RowSample) -> bool:
    """Whether the model has enough weights, and rows that can be left out one at a time."""
    if not sample.batches or _n_weights(model) < _MIN_WEIGHTS_PER_TARGET * sample.targets:
        return False
    return bool(rows_are_independent(model, runner, sample.batches[0].inputs))


def predict_training_rows(sample: RowSample, method: Method, fit: Fit) -> TrainingRows | None:
    """Run the method on the sample, and keep the distinct labelled rows with the commonest shape of outputs."""
    by_shape: dict[torch.Size, dict[str, tuple]] = {}
    for batch in sample.batches:
        out = method.decompose(batch.inputs, fit)
        layout = fit.task.layout(out.prediction.shape)
        if layout.shape[0] != batch.inputs.rows:
            return None
        prediction, aleatoric, epistemic = map(layout.flatten, (out.prediction, out.aleatoric, out.epistemic))
        targets = flat_targets(fit.task, batch, FlatOutputs(layout, prediction, None))[0]
        fields = torch.stack([targets, prediction, aleatoric, epistemic], -1).to("cpu", torch.float64)
        for index, values in enumerate(fields.unflatten(0, (layout.shape[0], -1))):
            row = batch.inputs.select([index])
            if not values[..., 0].isnan().all():
                by_shape.setdefault(values.shape, {})[digest([*row.tensors, values[..., 0]])] = row, values
    if not by_shape:
        return None
    inputs, results = zip(*max(by_shape.values(), key=len).values(), strict=True)
    targets, predictions, aleatoric, epistemic = torch.stack(results).unbind(-1)
    present = ~targets.isnan()
    return TrainingRows(list(inputs), targets.where(present, predictions), predictions, present, aleatoric, epistemic)


def error_on_new_rows(
    model: nn.Module, runner: Runner, task: Task, rows: TrainingRows, sample: RowSample, stated_noise: Tensor | None
) -> Tensor | None:
    """Return each output's expected mean squared error, (C,): 0 where it has not memorised, and `None` if none has."""

    def by_output(errors: Tensor) -> Tensor:
        return errors.view(-1, task.n_outputs).mean(0)

    n_rows, n_sampled = len(rows.inputs), sum(batch.inputs.rows or 0 for batch in sample.batches)
    n_targets = sample.targets / task.n_outputs * n_rows / n_sampled  # of one output in all the data, without repeats
    if n_rows == 1:
        if n_targets > 1 or stated_noise is not None:
            return None
        raise UnknownNoiseError(
            "The training data has one distinct row, which cannot tell how far the model will miss on others. Pass "
            "more rows, or validation data that it was not trained on."
        )
    positions = slice(None, None, -(-rows.targets[0].numel() // max(_MAX_TARGET_COLUMNS, task.n_outputs)))
    targets, present = rows.targets[:, positions], rows.present[:, positions]
    residuals = targets - rows.predictions[:, positions]
    share_present = present.double().mean((0, 1)).clamp(min=1e-3)
    training_error = residuals.square().mean((0, 1)).maximum(1e-14 * targets.square().mean((0, 1))).clamp(min=1e-30)

    # An output is suspect if the model fits it better than both kernels can predict a left-out row.
    baseline = by_output(_matern_loo_errors(_standardise(_as_table(rows.inputs)), targets.flatten(1)))
    # On few rows, ridge regression with a linear model's own kernel is that model, so no baseline is needed.
    is_exact = n_targets < _ENOUGH_TARGETS and _is_linear(model, runner, rows.inputs[:2])
    suspect = (baseline > _SUSPECT_RATIO * training_error) | is_exact
    if not suspect.any():
        return None
    subset = slice(max(_MIN_GRADIENT_ROWS, budgets.TANGENT_KERNEL // _n_weights(model)))
    if (gradients := _gradient_sketches(model, runner, rows.inputs[subset])) is None:
        return None
    tangent = _Kernel(gradients @ gradients.T)
    if is_exact:
        errors = tangent.matched_loo_errors(targets[subset].flatten(1), residuals.flatten(1).square().mean(0))
    else:
        errors = tangent.loo_errors(targets[subset].flatten(1))
    loo_error = by_output(errors) * _few_rows_factor(n_rows, _TANGENT_OPTIMISM)
    is_linear = is_exact or _is_linear(model, runner, rows.inputs[:2])
    # With more weights for each target, training adapts the tangent kernel more to the rows, so its LOO error is too
    # low and is raised, up to twofold. A linear model's kernel does not depend on its training.
    capacity = 0.0 if is_linear else _n_weights(model) / sample.targets
    ratio = loo_error / training_error * min(max(capacity / 7, 1), 2)
    suspect &= ratio > _SUSPECT_RATIO
    if not suspect.any():
        return None

    # It is memorised if its residuals do not look like fresh noise, or if they are very much too small.
    is_tabular = _is_tabular(rows.inputs)
    scaled = (residuals[subset] / training_error.sqrt())[..., suspect].flatten(1)
    strictness = min((n_targets - _FEW_TARGETS) / (_ENOUGH_TARGETS - _FEW_TARGETS), 1)  # few residuals prove little
    is_uneven = strictness <= 0 or tangent.depletion(scaled) > strictness * _DEPLETED
    # On images or text, even a good model is far better than that kernel, and uneven: only depletion counts there.
    if not is_uneven and is_tabular and float(ratio.max()) > _HIGH_RATIO:
        is_uneven = tangent.unevenness(scaled) > strictness * _UNEVEN
    # A few large residuals, as of near-copies with different targets, hide both how uneven and how small the rest are.
    median = residuals.square().where(present, torch.nan).flatten(0, 1).nanmedian(0).values
    memorised = suspect if is_uneven else suspect & (ratio * training_error > _CERTAIN_RATIO * median / _CHI2_MEDIAN)
    if not memorised.any():
        return None
    if is_exact:
        return loo_error / share_present * memorised

    # The error grows from the training error by a power of the ratio, up to a cap from the Matérn kernel.
    baseline_fails = baseline > targets.var(0).mean(0) / 2
    if stated_noise is not None:
        baseline_fails &= baseline / share_present > max_chance_ratio(n_rows) * stated_noise.cpu()
    if not is_tabular and (memorised & baseline_fails & (ratio > 1.5)).any():
        raise UnknownNoiseError(
            "The model has memorised its training targets, or they are too few to show that it has not. So its "
            "residuals there say nothing of its error on new rows, and no simpler model of these inputs can tell it. "
            "Pass validation data that it was not trained on."
        )
    power = 1 + (_MAX_POWER - 1) * min(capacity, 1) * n_rows / sample.rows
    if (weighted := _weighted_loo_errors(model, runner, task, rows.inputs, targets.flatten(1), positions)) is None:
        cap = _OVERFIT_FACTOR * baseline
    else:
        cap = baseline.clamp(1.1 * by_output(weighted), 3 * by_output(weighted))
    cap = cap * _few_rows_factor(n_rows, _MATERN_OPTIMISM)
    return (training_error * ratio**power).minimum(cap) / share_present * memorised


def _few_rows_factor(n_rows: int, optimism: float) -> float:
    """Return the error on new rows over the best of many LOO errors, which on few rows is low by luck."""
    return 1 + optimism * max(1 / n_rows - 1 / _ENOUGH_TARGETS, 0)


class _Kernel:
    """The eigenvalues, rising, and the eigenvectors of a kernel matrix (N, N). They are in float64, on the CPU."""

    def __init__(self, matrix: Tensor):
        values, self.vectors = torch.linalg.eigh(matrix / matrix.diagonal().mean().clamp(min=1e-300))
        self.values: Tensor = values.clamp(min=0)
        self._band_edges = [2 + int(share * (len(values) - 2)) for share in _BAND_EDGES]

    def loo_errors(self, targets: Tensor) -> Tensor:
        """Return the mean squared LOO error of ridge regression on each column of (N, K), under its best ridge."""
        return self._ridge_errors(targets)[1].amin(0)

    def matched_loo_errors(self, targets: Tensor, training_errors: Tensor) -> Tensor:
        """Return the LOO errors under the largest ridge that fits each column as closely as `training_errors`, (K,)."""
        training, left_out = self._ridge_errors(targets)
        ridge = (training[1:] <= training_errors).sum(0, keepdim=True)  # the training error rises with the ridge
        return left_out.gather(0, ridge)[0]

    def _ridge_errors(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean squared training errors λα and LOO errors α / diag (K + λI)⁻¹, both (ridges, K)."""
        inverses = 1 / (self.values + _RIDGES[:, None])
        rotated, diagonals = self.vectors.T @ (targets - targets.mean(0)), inverses @ self.vectors.square().T
        duals = torch.stack([self.vectors @ (inverse[:, None] * rotated) for inverse in inverses])
        return (_RIDGES[:, None, None] * duals).square().mean(1), (duals / diagonals[..., None]).square().mean(1)

    def unevenness(self, residuals: Tensor) -> float:
        """Return a χ² of how far residuals (N, K) are from fresh noise, which spreads evenly over the eigenvectors."""
        return float(_z_scores(self._band_energies(residuals)).square().sum())

    def depletion(self, residuals: Tensor) -> float:
        """Return the part of that χ² which shows that training has taken the noise out of the upper eigenvectors.

        The very top is left out, since the last steps of training leave an error there that new rows have too.
        """
        top = self.vectors[:, -self._band_edges[0] :]
        energies = self._band_energies(residuals - top @ (top.T @ residuals))[:, 1:]
        z = _z_scores(energies / energies.sum(1, keepdim=True))
        return float(z[:-2].clamp(max=0).square().sum() + z[-2:].clamp(min=0).square().sum())

    def _band_energies(self, residuals: Tensor) -> Tensor:
        """Return the energy in each band, (1 + flips, bands): of the residuals, and then of them with random signs.

        Fresh noise is as likely with any signs, so the later rows are the null distribution of the first.
        """
        flips = torch.randint(2, (_N_SIGN_FLIPS, len(residuals), 1), generator=generator(0, "signs"), device="cpu")
        energy = (self.vectors.T @ torch.cat([residuals[None], (2 * flips - 1) * residuals])).square().sum(2).flip(1)
        return torch.stack([band.sum(1) for band in energy.tensor_split(self._band_edges, 1)], 1)


def _z_scores(energies: Tensor) -> Tensor:
    """Return the z-scores of the first row among the other rows."""
    roots = energies.pow(1 / 3)  # which are nearly normal
    return ((roots[0] - roots[1:].mean(0)) / roots[1:].std(0)).nan_to_num()


def _matern_loo_errors(inputs: Tensor, targets: Tensor) -> Tensor:
    """Return the LOO errors (K,) of a Matérn 3/2 kernel on inputs (N, D), under each column's best length scale."""
    distances = torch.cdist(inputs, inputs)
    distances *= 3**0.5 / distances[distances > 0].median().nan_to_num(1)
    kernels = (_Kernel((1 + distances / length) * (-distances / length).exp()) for length in _LENGTH_SCALES)
    return torch.stack([kernel.loo_errors(targets) for kernel in kernels]).amin(0)


def _weighted_loo_errors(
    model: nn.Module, runner: Runner, task: Task, rows: list[Inputs], targets: Tensor, positions: slice
) -> Tensor | None:
    """Estimate the error (K,) on new rows, for `targets` (N, K) at these `positions`. It needs `interpolated_inputs`.

    It is the sum of two LOO errors of a Matérn kernel that weighs each input as the model does. One is on the targets,
    and stands for their noise. The other is on the model's own outputs between the rows, and stands for how far it
    strays there.
    """
    if (between := interpolated_inputs(rows)) is None:
        return None
    x, module = impute(torch.cat([row.tensors[0] for row in rows])), functional_copy(model)

    def outputs_at(inputs: Tensor) -> Tensor:
        outputs = task.read(runner(module, rows[0].map(lambda _: inputs))).outputs
        return rearrange(outputs, "(n p) c -> n p c", n=len(inputs))[:, positions].flatten(1)

    def slopes_at(inputs: Tensor) -> Tensor:
        outputs = outputs_at(leaf := inputs.clone().requires_grad_())
        normal = torch.randn(outputs.shape, generator=generator(0, "slopes"), device="cpu")
        return torch.autograd.grad(outputs, leaf, (normal / targets.std(0).clamp(1e-30)).to(outputs))[0]

    def loo_errors(inputs: Tensor, values: Tensor) -> Tensor:
        return _matern_loo_errors(_standardise(inputs.flatten(1).to(values)) * relevance.flatten().to(values), values)

    try:
        with torch.enable_grad(), RecurrentBackward():
            relevance = torch.cat(list(map(slopes_at, x.split(_BATCH_SIZE)))).square().mean(0).sqrt() * x.std(0)
        outputs_between = torch.cat(list(map(outputs_at, between.split(_BATCH_SIZE)))).to(targets)
    except RuntimeError:  # the model has no gradient in its inputs
        return None
    if not (relevance.isfinite().all() and relevance.any() and outputs_between.isfinite().all()):
        return None
    return loo_errors(x, targets) + loo_errors(between, outputs_between)


def interpolated_inputs(rows: list[Inputs]) -> Tensor | None:
    """Return inputs between the rows and as spread as they are. `None` unless the rows are one tensor of a table."""
    if not _is_tabular(rows) or len(rows[0].tensors) > 1 or len({row.stacking_key for row in rows}) > 1:
        return None
    x = impute(torch.cat([row.tensors[0] for row in rows]))
    order = torch.randperm(len(x), generator=generator(0, "mixtures"), device="cpu")
    return (x.mean(0) + (x + x[order] - 2 * x.mean(0)) / 2**0.5).clamp(x.amin(0), x.amax(0))


def _is_tabular(rows: list[Inputs]) -> bool:
    tensors = rows[0].tensors
    return sum(map(Tensor.numel, tensors)) <= _MAX_TABULAR_WIDTH and any(map(Tensor.is_floating_point, tensors))


def _as_table(rows: list[Inputs]) -> Tensor:
    """Return each row's inputs side by side, (N, D), with zeros where it is shorter than others."""
    flat = [torch.cat([t.to_dense().flatten().to("cpu", torch.float64) for t in row.tensors]) for row in rows]
    return impute(nn.utils.rnn.pad_sequence(flat, batch_first=True))


def _standardise(x: Tensor) -> Tensor:
    return ((x - x.mean(0)) / x.std(0)).nan_to_num(0, 0, 0)


def _is_linear(model: nn.Module, runner: Runner, rows: list[Inputs]) -> bool:
    """Whether the outputs are linear in the trained weights, so that their gradients do not depend on them."""
    here, moved = (_gradient_sketches(model, runner, rows, gain) for gain in (1.0, 0.5))
    return here is not None and moved is not None and torch.allclose(here, moved)


def _trained_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Return those that require gradients, or all if the whole model has been frozen since."""
    floating = {name: p for name, p in parameters_of(model).items() if p.is_floating_point()}
    return {name: p for name, p in floating.items() if p.requires_grad} or floating


def _n_weights(model: nn.Module) -> int:
    return sum(map(Tensor.numel, _trained_parameters(model).values()))


def _gradient_sketches(model: nn.Module, runner: Runner, rows: list[Inputs], gain: float = 1.0) -> Tensor | None:
    """Return a sketch of each row's gradient of a signed sum of its outputs, at `gain` times the model's weights.

    It is `None` if the model hides its gradients, or cannot take one row.
    """
    names = _trained_parameters(model).keys()
    leaves: dict[str, Tensor] = {}

    def substitute(name: str, tensor: Tensor) -> Tensor:
        if name not in names:
            return alias(name, tensor)
        return leaves.setdefault(name, (gain * tensor.detach()).requires_grad_())

    def sketch(row: Inputs) -> Tensor:
        output = runner(module, row).output
        parts = torch.autograd.grad(output, list(leaves.values()), _random_signs(output), materialize_grads=True)
        gradient = torch.cat([part.to_dense().flatten().float() for part in parts])
        if len(gradient) <= _SKETCH_WIDTH:
            return gradient
        blocks = F.pad(gradient, (0, -len(gradient) % _SKETCH_WIDTH)).view(-1, _SKETCH_WIDTH)
        return _random_signs(blocks[:, 0]) @ blocks

    with torch.enable_grad(), RecurrentBackward():
        module = functional_copy(model, substitute=substitute)
        try:
            return torch.stack(list(map(sketch, rows))).to("cpu", torch.float64).nan_to_num(0, 0, 0)
        except RuntimeError:
            return None


def _random_signs(like: Tensor) -> Tensor:
    return (2 * torch.randint(2, like.shape, generator=generator(0, "sketch"), device="cpu") - 1).to(like)
