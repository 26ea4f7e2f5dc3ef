"""Whether a regression model has memorised its training rows, and if so how far it will miss on new ones.

Its own tangent kernel tells: where even that cannot predict a left-out row as well as the model fits it, the fit is
memory. That kernel has seen the rows, so it understates the error. A Matérn kernel on the inputs has not.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._data.residuals import RowSample
from .._errors import DataError
from .._model.functional_copy import alias, functional_copy
from .._model.inputs import Inputs
from .._model.outputs import RecurrentBackward, Runner
from .._model.selection import parameters_of
from .._model.task import Task
from .._runtime import budgets
from .._runtime.seeds import generator
from .leave_one_out import Kernel, matern_errors, standardised
from .witness import is_tabular, noise_and_wiggle, table_of

_FEWEST_ROWS = 20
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


@dataclass(frozen=True)
class NoiseRows:
    """Distinct rows of the training data. The tensors are (N, positions each, C), in float64 on the CPU."""

    inputs: list[Inputs]
    """One for each."""
    targets: Tensor
    """The prediction, where there is none."""
    predictions: Tensor
    present: Tensor


def can_memorise(model: nn.Module, sample: RowSample) -> bool:
    return bool(sample.batches) and sample.rows >= _FEWEST_ROWS and _n_weights(model) >= _LEAST_WEIGHTS * sample.targets


def error_on_new_rows(
    model: nn.Module, runner: Runner, task: Task, rows: NoiseRows, sample: RowSample
) -> Tensor | None:
    """The mean squared error to expect of each output, (C,): 0 where it has not memorised, and `None` if none has."""
    if len(rows.inputs) < _FEWEST_ROWS:
        return None
    spaced = slice(None, None, -(-rows.targets[0].numel() // max(_MOST_COLUMNS, task.n_outputs)))
    targets, residuals = rows.targets[:, spaced], (rows.targets - rows.predictions)[:, spaced]
    share = rows.present[:, spaced].double().mean((0, 1)).clamp(min=1e-3)
    own = residuals.square().mean((0, 1)).maximum(1e-14 * targets.square().mean((0, 1))).clamp(min=1e-30)

    def by_output(errors: Tensor) -> Tensor:
        return errors.view(-1, task.n_outputs).mean(0)

    witness = by_output(matern_errors(standardised(table_of(rows.inputs)), targets.flatten(1)))
    if (witness <= _SUSPECT * own).all():
        return None
    n_weights = _n_weights(model)
    some = slice(max(_FEWEST_GRADIENTS, budgets.TANGENT_KERNEL // n_weights))
    gradients = _gradients(model, runner, rows.inputs[some])
    if gradients is None:
        return None
    tangent = Kernel.of(gradients @ gradients.T)
    ratio = by_output(tangent.errors(targets[some].flatten(1))) / own
    moved = _gradients(model, runner, rows.inputs[:2], gain=0.5)
    linear = moved is not None and torch.allclose(moved, gradients[:2])
    learnt = 0.0 if linear else n_weights / sample.targets  # how much of the rows that kernel can have seen
    ratio, growth = ratio * min(max(learnt / 7, 1), 2), 1 + (_GROWTH - 1) * min(learnt, 1) * len(targets) / sample.rows
    suspect = (ratio > _SUSPECT) & (witness > _SUSPECT * own)
    if not suspect.any():
        return None
    # On images or text, even a good model is far better than that kernel, and uneven: only a drain counts there.
    scaled = (residuals[some] / own.sqrt())[..., suspect].flatten(1)
    far = is_tabular(rows.inputs) and ratio.max() > _FAR
    uneven = tangent.drain(scaled) > _DRAINED or (far and tangent.unevenness(scaled) > _UNEVEN)
    # A few large residuals, as of near copies with different targets, hide both how uneven and how small the rest are.
    typical = residuals.square().where(rows.present[:, spaced], torch.nan).flatten(0, 1).nanmedian(0).values
    memorised = suspect if uneven else suspect & (ratio * own > _CERTAIN * typical / _MEDIAN)
    if not memorised.any():
        return None
    grown, blind = own * ratio**growth, witness > targets.var(0).mean(0) / 2
    if not is_tabular(rows.inputs) and (memorised & blind & (ratio > 1.5)).any():
        raise DataError(
            "The model has memorised its training targets, so its residuals there say nothing of the noise, and no "
            "simpler model of these inputs can tell it. Pass validation data that it was not trained on, or noise_std."
        )
    closer = noise_and_wiggle(model, runner, task, rows.inputs, targets.flatten(1), spaced)
    most = _WORSE * witness if closer is None else witness.clamp(1.1 * by_output(closer), 3 * by_output(closer))
    return grown.minimum(most) / share * memorised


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
