"""Linear layers compared as maps, so that weights which were only rearranged, as by merging a LoRA, are no change.

Unlike the rows of a probe, a dense random vector meets every weight.
"""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from .._runtime.seeds import generator
from .._runtime.torch_private import drop_hooks, saved_tensors
from .functional_copy import functional_copy
from .outputs import alike
from .placement import entrance
from .state import named_modules
from .trials import attempt


@dataclass(frozen=True)
class LinearMap:
    width: int
    response: Tensor
    is_rounded: bool
    """Whether it was computed in half precision."""
    was_one_layer: bool


def linear_maps(model: nn.Module) -> dict[str, LinearMap]:
    """By prefix, the outermost modules that are an `nn.Linear`, or that stand for one."""
    found: dict[str, LinearMap] = {}
    outer = None
    for prefix, module in named_modules(model):
        if (outer is not None and prefix.startswith(outer)) or not _may_be_linear(module):
            continue
        width = vars(module)["in_features"]
        if (response := attempt("run a linear layer alone", partial(_response, module, width))) is not None:
            found[outer := prefix] = LinearMap(width, response, _is_rounded(module), not module._modules)
    return found


def unexplained(names: set[str], maps: dict[str, LinearMap], model: nn.Module, *, only_weights: bool) -> set[str]:
    """The changed tensors, less those of layers that are the same map in another form.

    Half precision would hide a step of training, so there a change to the `only_weights` is never explained.
    """
    modules = dict(named_modules(model))
    for prefix, known in maps.items():
        inside, module = {name for name in names if name.startswith(prefix)}, modules.get(prefix)
        if not inside or module is None or (known.was_one_layer and not module._modules) or _has_ids(module):
            continue
        is_rounded = known.is_rounded or _is_rounded(module)
        response = attempt("run a linear layer alone", partial(_response, module, known.width))
        if response is None or (is_rounded and only_weights):
            continue
        if alike(known.response, response, 0.03 if is_rounded else 0.0 if _is_exact(module) else 0.005):
            names = names - inside
    return names


def _may_be_linear(module: nn.Module) -> bool:
    has_sizes = all(isinstance(vars(module).get(name), int) for name in ("in_features", "out_features"))
    is_whole = has_sizes and all(type(t) in (Tensor, nn.Parameter) and not t.is_meta for t in saved_tensors(module))
    return is_whole and not _has_ids(module)


def _has_ids(module: nn.Module) -> bool:
    return any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules())


def _is_rounded(module: nn.Module) -> bool:
    return any(tensor.is_floating_point() and tensor.element_size() < 4 for tensor in saved_tensors(module))


def _is_exact(module: nn.Module) -> bool:
    """On an accelerator, the merge may have been computed in TF32."""
    return entrance(module)[0].type == "cpu"


def _response(module: nn.Module, width: int) -> Tensor | None:
    """In float32 on the CPU, and without the user's hooks. `None` if the module is not affine."""
    device, dtype = entrance(module)
    copy = functional_copy(module, apart=True)
    for part in copy.modules():
        drop_hooks(part)
    first, second = torch.randn(2, width, generator=generator(0, "linear maps"), device="cpu")
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        results = copy(torch.stack([first, second, (first + second) / 2]).to(device, dtype)).cpu().float()
    is_affine = alike(results[:2].mean(0), results[2], 0.05 if _is_rounded(module) else 0.005)
    return results[:2] if is_affine else None
