"""Where a model runs, and where the statistics of its outputs are computed.

Which parameters `layers` names. Names are those of the model inside `torch.compile` or `DataParallel`.

The adapters that peft adds to a model.
"""

import functools
import itertools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from .._errors import ModelError, OptionError
from .functional_copy import unwrapped_tree


def frozen_adapter_parameters(model: nn.Module) -> set[str]:
    """The parameters of active adapters that were trained, and are frozen only because they were loaded to predict."""
    tree = unwrapped_tree(model)
    configs = [item for part in tree.modules() for item in vars(part).get("peft_config", {}).items()]
    states = [vars(part)["_active_adapter"] for part in tree.modules() if "_active_adapter" in vars(part)]
    active = {name for state in states for name in ([state] if isinstance(state, str) else state)}
    loaded = {name for name, config in configs if config.inference_mode and name in active}
    return {name for name, p in tree.named_parameters() if not p.requires_grad and loaded.intersection(name.split("."))}


_LISTED = 40


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(unwrapped_tree(model).named_parameters())


def select_parameters(model: nn.Module, layers: Sequence[str]) -> list[str]:
    """Each layer's trainable parameters, or all of them if it has none. The layer "" is the whole model."""
    chosen: set[str] = set()
    parameters, dormant = parameters_of(model), frozen_adapter_parameters(model)
    for layer, names in zip(layers, parameters_by_layer(model, layers), strict=True):
        if odd := [name for name in names if parameters[name].is_complex() and parameters[name].requires_grad]:
            raise ModelError(
                f"{odd[0]!r} is complex, and Laplace varies real parameters. Freeze it, name other layers, or store "
                "it as real and use torch.view_as_complex."
            )
        real = [name for name in names if parameters[name].is_floating_point()]
        if not real:
            raise ModelError(f"{repr(layer) if layer else 'The model'} has no floating-point parameters to vary.")
        chosen.update([name for name in real if parameters[name].requires_grad or name in dormant] or real)
    return [name for name in parameters if name in chosen]


def parameters_by_layer(model: nn.Module, layers: Iterable[str]) -> list[list[str]]:
    """The parameters in each of these modules. A parameter's own name stands for itself."""
    tree = unwrapped_tree(model)
    names = {id(parameter): name for name, parameter in tree.named_parameters()}
    modules = dict(model.named_modules(remove_duplicate=False)) | dict(tree.named_modules(remove_duplicate=False))
    lone = dict(tree.named_parameters(remove_duplicate=False))
    found = []
    for layer in layers:
        if layer not in modules and layer not in lone:
            valid = [repr(name) for name, module in tree.named_modules() if name and list(module.parameters())]
            more = f", and {len(valid) - _LISTED} more in model.named_modules()" if len(valid) > _LISTED else ""
            raise OptionError(
                f"The model has no layer {layer!r}. layers takes 'last', 'all', or a list of its modules with "
                f"parameters: {', '.join(valid[:_LISTED]) or 'it has none but itself'}{more}."
            )
        found.append([names[id(p)] for p in (modules[layer].parameters() if layer in modules else [lone[layer]])])
    return found


_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)  # narrower ones are only for storing weights


def input_placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Where the model takes its inputs, and as which floating type."""
    for tensor in itertools.chain(model.parameters(), model.buffers()):
        if tensor.dtype in _FLOATS:
            return _executes_on(model) if tensor.is_meta else tensor.device, tensor.dtype
    return torch.get_default_device(), torch.get_default_dtype()


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """The device of its fits and results, and the model's floating type. Sums need float64, which MPS lacks."""
    device, dtype = input_placement(model)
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


dormant_adapters = frozen_adapter_parameters  # RENAMED
entrance = input_placement  # RENAMED
members = parameters_by_layer  # RENAMED
select = select_parameters  # RENAMED
