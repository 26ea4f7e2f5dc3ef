"""Where a model runs, and where the statistics of its outputs are computed."""

import functools
import itertools

import torch
from torch import nn

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)  # narrower ones are only for storing weights


def entrance(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where the model takes its inputs, and as which floating type."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.dtype in _FLOATS:
            return _executes_on(model) if tensor.is_meta else tensor.device, tensor.dtype
    return torch.get_default_device(), torch.get_default_dtype()


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device of its fits and results, and the model's floating type. Sums need float64, which MPS lacks."""
    device, dtype = entrance(model)
    return device if _has_float64(device) else torch.device("cpu"), dtype


@functools.cache
def _has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def _executes_on(model: nn.Module) -> torch.device:
    """accelerate leaves an offloaded weight without values, and notes in a hook where it will be loaded."""
    hooks = (vars(module).get("_hf_hook") for module in model.modules())
    each = (own for hook in hooks for own in getattr(hook, "hooks", [hook]))
    devices = (getattr(hook, "execution_device", None) for hook in each)
    return torch.device(next((device for device in devices if device is not None), "meta"))
