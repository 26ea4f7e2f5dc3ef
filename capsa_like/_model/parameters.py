"""A model's parameters: which of them the option `layers` names, and on which device and in which dtype they are.

Names are those of the model inside `torch.compile` or `DataParallel`.
"""

import functools
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor, nn

from .._errors import ModelError, OptionError
from .._runtime.torch_private import TENSOR_REGISTRIES, registered_tensors
from .functional_copy import unwrapped_tree

_LISTED_LAYERS = 40  # the most that a message names
_COMPUTE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)  # narrower ones only store weights


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(unwrapped_tree(model).named_parameters())


def select_parameters(model: nn.Module, layers: Sequence[str]) -> list[str]:
    """Name each layer's trainable parameters, or all of them if it has none. The layer "" is the whole model."""
    chosen: set[str] = set()
    parameters, adapters = parameters_of(model), frozen_adapter_parameters(model)
    for layer, names in zip(layers, parameters_by_layer(model, layers), strict=True):
        for name in names:
            if parameters[name].is_complex() and parameters[name].requires_grad:
                raise ModelError(
                    f"{name!r} is complex, and Laplace varies real parameters. Freeze it, name other layers, or store "
                    "it as real and use torch.view_as_complex."
                )
        floating = [name for name in names if parameters[name].is_floating_point()]
        if not floating:
            raise ModelError(f"{repr(layer) if layer else 'The model'} has no floating-point parameters to vary.")
        chosen.update([name for name in floating if parameters[name].requires_grad or name in adapters] or floating)
    return [name for name in parameters if name in chosen]


def parameters_by_layer(model: nn.Module, layers: Iterable[str]) -> list[list[str]]:
    """Name the parameters in each of these modules. A parameter's own name stands for itself."""
    tree = unwrapped_tree(model)
    names = {id(parameter): name for name, parameter in tree.named_parameters()}
    modules = dict(model.named_modules(remove_duplicate=False)) | dict(tree.named_modules(remove_duplicate=False))
    parameters = dict(tree.named_parameters(remove_duplicate=False))
    groups = []
    for layer in layers:
        if layer not in modules and layer not in parameters:
            valid = [repr(name) for name, module in tree.named_modules() if name and list(module.parameters())]
            n_more = len(valid) - _LISTED_LAYERS
            more = f", and {n_more} more in model.named_modules()" if n_more > 0 else ""
            raise OptionError(
                f"The model has no layer {layer!r}. layers takes 'last', 'all', or a list of its modules with "
                f"parameters: {', '.join(valid[:_LISTED_LAYERS]) or 'it has none but itself'}{more}."
            )
        members = modules[layer].parameters() if layer in modules else [parameters[layer]]
        groups.append([names[id(parameter)] for parameter in members])
    return groups


def frozen_adapter_parameters(model: nn.Module) -> set[str]:
    """Name the parameters of peft's active adapters that are frozen only because they were loaded for inference."""
    tree = unwrapped_tree(model)
    configs = [item for part in tree.modules() for item in vars(part).get("peft_config", {}).items()]
    states = [vars(part)["_active_adapter"] for part in tree.modules() if "_active_adapter" in vars(part)]
    active = {name for state in states for name in ([state] if isinstance(state, str) else state)}
    loaded = {name for name, config in configs if config.inference_mode and name in active}
    return {name for name, p in tree.named_parameters() if not p.requires_grad and loaded.intersection(name.split("."))}


def input_placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Return the device and the floating dtype in which the model takes its inputs."""
    for registry in TENSOR_REGISTRIES:
        for tensor in registered_tensors(model, registry):
            if tensor is not None and tensor.dtype in _COMPUTE_DTYPES:
                return _execution_device(model) if tensor.is_meta else tensor.device, tensor.dtype
    return torch.get_default_device(), torch.get_default_dtype()


def placement(model: nn.Module) -> tuple[torch.device, torch.dtype]:
    """Return the device for fits and results, and the model's dtype. Sums need float64, which MPS lacks."""
    device, dtype = input_placement(model)
    return device if _has_float64(device) else torch.device("cpu"), dtype


@functools.cache
def _has_float64(device: torch.device) -> bool:
    try:
        torch.empty(0, dtype=torch.float64, device=device)
    except (TypeError, RuntimeError):
        return False
    return True


def _execution_device(model: nn.Module) -> torch.device:
    """Return where accelerate will load the offloaded weights, which it notes in a hook or a sequence of hooks."""
    outer_hooks = (vars(module).get("_hf_hook") for module in model.modules())
    hooks = (hook for outer in outer_hooks for hook in getattr(outer, "hooks", [outer]))
    devices = (getattr(hook, "execution_device", None) for hook in hooks)
    return torch.device(next((device for device in devices if device is not None), "meta"))
