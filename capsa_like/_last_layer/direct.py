"""The common case, with no look at the model's other operations: its output is that of one `nn.Linear`."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._model.inputs import Inputs
from .._model.outputs import Runner
from .._model.task import Task
from .._model.twins import Twin
from .._runtime.torch_private import is_bare, version
from .capture import Capture
from .discovery import Head
from .linearised import Linearised

# These take another path when nothing watches their operations, and it gives padding other values than `fit` saw.
_FUSING = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_PLAIN = (Tensor, int, float, str, type(None))


def capture_directly(twin: Twin, runner: Runner, task: Task, head: Head, inputs: Inputs) -> Capture | None:
    """Each call proves the case by the identity of its output. If one does not, this copy is not tried again."""
    if head not in twin.notes:
        twin.notes[head] = _layer_of(twin.module, head)
    layer, arguments = twin.notes[head], (*inputs.args, *inputs.kwargs.values())
    if layer is None or not all(isinstance(own, _PLAIN) for own in arguments):  # a cache could not be run again
        return None
    weight, bias, seen = layer.weight, layer.bias, list[Any]()

    def forward(input: Tensor) -> Tensor:
        result = F.linear(input, layer.weight, layer.bias)
        seen[:] = result, input.clone() if bias is None else F.pad(input, (0, 1), value=1.0), version(result)
        return result

    vars(layer)["forward"] = forward
    try:
        with torch.inference_mode(False), torch.no_grad():
            returned = runner(twin.module, inputs)
    finally:
        del vars(layer)["forward"]
    if not (
        seen
        and returned.is_from(seen[0], task.logits(returned))
        and version(seen[0]) == seen[2]
        and layer.weight is weight
    ):
        twin.notes[head] = None
        return None
    reading, features = task.read(returned), seen[1]
    outputs, features = reading.outputs, features if features.ndim == 2 else features.reshape(-1, features.shape[-1])
    if features.shape[0] != outputs.shape[0]:
        twin.notes[head] = None
        return None
    rows = Linearised(outputs, features.to(outputs), outputs.new_ones(()).expand(outputs.shape), reading.variance)
    return Capture(reading.layout, rows, [(weight, bias)])


def _layer_of(module: nn.Module, head: Head) -> Any:
    weight, modules = dict(module.named_parameters()).get(head.key), list(module.modules())
    owners = [own for own in modules if type(own) is nn.Linear and is_bare(own) and own.weight is weight]
    suits = len(owners) == 1 and head.added_bias is None and not any(isinstance(own, _FUSING) for own in modules)
    return owners[0] if suits else None
