"""Whether held-out rows are really new, from a hash of each row's inputs."""

import torch
from torch import Tensor, nn

from .._errors import DataError
from .._model.inputs import Inputs
from .._model.padding import real_inputs, spread_over

_ODD = (0x5851F42D4C957F2D, 0x14057B7EF767814F)  # products wrap around
_TOLERATED = 0.1  # the share of held-out rows that may be training rows, beyond what repeats explain


def row_ids(model: nn.Module, inputs: Inputs, device: torch.device | str = "cpu") -> Tensor:
    """One integer for each row. Padding plays no part, if it is zeros at the end or a mask marks it."""
    rows, real = inputs.rows or 1, real_inputs(model, inputs)
    ids = torch.zeros(rows, dtype=torch.int64, device=device)
    named = [tensor for _, value in sorted(inputs.kwargs.items()) for tensor in Inputs((value,), {}).tensors]
    for tensor in (*Inputs(inputs.args, {}).tensors, *named):
        if tensor.shape[:1] == (rows,):
            values = tensor.detach().to_dense()
            bits = (values.float().contiguous().view(torch.int32) if values.is_floating_point() else values).long()
            if real is not None and bits.shape[:2] == real.shape:
                counted = spread_over(real, bits.shape).reshape(rows, -1)
                bits, places = bits.reshape(rows, -1) * counted, counted.cumsum(1)
            else:
                bits = bits.reshape(rows, -1)
                places = torch.arange(1, 1 + bits.shape[1], device=bits.device)
            ids = _mixed(ids + _mixed(bits * (_mixed(places) | 1)).sum(1).to(device))
    return ids


def _mixed(values: Tensor) -> Tensor:
    """It keeps 0."""
    values = values * _ODD[0]
    return (values ^ (values >> 29)) * _ODD[1]


def require_unseen(held_out: Tensor, training: Tensor) -> None:
    """A new row repeats a training row about as often as training rows repeat each other (Good and Turing)."""
    if not (len(held_out) and len(training)):
        return
    distinct, counts = training.unique(return_counts=True)
    natural, found = (
        1 - float((counts == 1).sum()) / len(training),
        float(torch.isin(held_out, distinct).double().mean()),
    )
    if found > natural + _TOLERATED + 3 * (natural * (1 - natural) / len(held_out)) ** 0.5:
        raise DataError(
            f"{found:.0%} of the validation rows are in the training data too. A model is surer of its training rows "
            "than of new ones, so they would give wrong numbers. Pass rows that it was not trained on."
        )
