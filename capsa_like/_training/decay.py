"""The weight decay that a trained model's weights imply."""

import torch
from torch import Tensor

from .._data.targets import flat_targets
from .._model.functional_copy import alias, functional_copy
from .._model.outputs import RecurrentBackward
from .job import Job


def implied_decay(job: Job) -> float:
    """The λ ≥ 0 under which scaling all trained weights would not lower the mean loss + ½λ‖θ‖².

    That is the model's own weight decay, or what its early stopping amounts to.
    """
    scale = torch.ones((), device=job.device, requires_grad=True)
    trained = [parameter for parameter in job.model.parameters() if parameter.requires_grad]
    slope, count = 0.0, 0

    def scaled(name: str, tensor: Tensor) -> Tensor:
        return tensor.detach() * scale if tensor.requires_grad else alias(name, tensor)

    for batch in job.data:
        with torch.enable_grad(), RecurrentBackward():
            reading = job.task.read(job.runner(functional_copy(job.model, substitute=scaled), batch.inputs))
            targets, keep = flat_targets(job.task, batch, reading)
            loss = job.task.loss.value(reading.outputs, targets, reading.noise)[keep].sum()
            slope, count = slope + float(torch.autograd.grad(loss, scale)[0]), count + int(keep.sum())
    decay = -slope / count / max(sum(float(p.detach().float().square().sum()) for p in trained), 1e-30)
    return decay if decay > 0 else 0.0
