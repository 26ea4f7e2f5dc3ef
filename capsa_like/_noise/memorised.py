"""Whether a regression model has memorised its training rows, and if so how far it will miss on new ones.

Its own tangent kernel tells: where even that cannot predict a left-out row as well as the model fits it, the fit is
memory. That kernel has seen the rows, so it understates the error. A Matérn kernel on the inputs has not.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._data.residuals import RowSample
from .._errors import DataError
from .._likelihoods.noise import chance_ratio
from .._model.functional_copy import alias, functional_copy
from .._model.inputs import Inputs
from .._model.outputs import RecurrentBackward, Runner
from .._model.selection import parameters_of
from .._model.task import Task
from .._model.trials import independent_rows
from .._runtime import budgets
from .._runtime.seeds import generator
from .leave_one_out import Kernel, matern_errors, standardised
from .rows import NoiseRows
from .witness import is_tabular, noise_and_wiggle, table_of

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
