"""Which parameters `layers` names. Names are those of the model inside `torch.compile` or `DataParallel`."""

from collections.abc import Iterable, Sequence

from torch import Tensor, nn

from .._errors import ModelError, OptionError
from .adapters import dormant_adapters
from .functional_copy import tree_of

_LISTED = 40


def parameters_of(model: nn.Module) -> dict[str, Tensor]:
    return dict(tree_of(model).named_parameters())


def select(model: nn.Module, layers: Sequence[str]) -> list[str]:
    """Each layer's trainable parameters, or all of them if it has none. The layer "" is the whole model."""
    chosen: set[str] = set()
    parameters, dormant = parameters_of(model), dormant_adapters(model)
    for layer, names in zip(layers, members(model, layers), strict=True):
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


def members(model: nn.Module, layers: Iterable[str]) -> list[list[str]]:
    """The parameters in each of these modules. A parameter's own name stands for itself."""
    tree = tree_of(model)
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
