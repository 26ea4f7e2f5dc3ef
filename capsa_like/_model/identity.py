"""What tells a model from every other: a digest of each weight, and the kinds and settings of its stock layers."""

from typing import Any

import torch
from torch import Tensor, nn

from .._runtime.digest import digest
from .functional_copy import tree_of
from .lazy_weights import whole_tensors

Identity = dict[str, dict[str, Any]]

_NO_EFFECT = ("training", "inplace", "momentum", "sparse", "scale_grad_by_freq")  # on a prediction
_HEADS = ("num_heads", "num_attention_heads")  # in any library, no weight's shape shows how many there are


def identity(model: nn.Module) -> Identity:
    """A cast that loses nothing changes no digest. Counters are left out."""
    tree = tree_of(model)
    tensors = ((name, t) for name, t in whole_tensors(tree) if t.is_floating_point() or t.numel() > 1)
    parts = dict(tree.named_modules(remove_duplicate=False))
    return {
        "weights": {name: f"{tuple(t.shape)} {digest([_canonical(t)])[:20]}" for name, t in tensors},
        "layers": {name: describe(part) for name, part in parts.items() if _is_stock(part)},
        "settings": {name: own for name, part in parts.items() if (own := settings(part))},
    }


def difference(saved: Identity, given: Identity) -> str | None:
    """How the `given` model differs, as far as can be told without running it."""
    return weight_difference(saved, given) or layer_difference(saved, given)


def weight_difference(saved: Identity, given: Identity) -> str | None:
    then, now = saved["weights"], given["weights"]
    for names, verb in ((then.keys() - now.keys(), "lacks"), (now.keys() - then.keys(), "also has")):
        if names:
            return f"it {verb} {_some(sorted(names))}"
    changed = [name for name in then if then[name] != now[name]]
    for name in changed:
        if (was := then[name].rpartition(" ")[0]) != (shape := now[name].rpartition(" ")[0]):
            return f"its {name!r} has shape {shape}, not {was}"
    return f"it has other weights in {_some(changed)}" if changed else None


def layer_difference(saved: Identity, given: Identity) -> str | None:
    """Other libraries rename their own layers, so only those of torch count."""
    for name, own in saved.get("settings", {}).items():  # which files of 0.4.0 lack
        for key, was in own.items():
            if (value := given["settings"].get(name, {}).get(key, was)) != was:
                return f"its layer {name!r} has {key}={value}, not {was}"
    for name, kind in saved["layers"].items():
        if given["layers"].get(name, kind) != kind:
            return f"its layer {name!r} is a {given['layers'][name]}, not a {kind}"
    return None


def describe(layer: Any) -> str:
    """Its class, and a dropout's rate, which no tensor shows."""
    return type(layer).__name__ + (str(rate) if isinstance(rate := vars(layer).get("p"), float) else "")


def settings(layer: nn.Module) -> dict[str, str]:
    """Another library's attributes may be counters or names, so only torch's are all taken."""
    of_torch = type(layer).__module__.startswith("torch.nn.modules")
    names = [name for name in vars(layer) if name in _HEADS or (of_torch and name[0] != "_" and name not in _NO_EFFECT)]
    return {name: text for name in names if (text := _text(vars(layer)[name]))}


def _text(value: Any) -> str:
    """The same for 2, 2.0 and (2, 2). Empty for what is no plain setting."""
    if isinstance(value, tuple):
        parts = list(map(_text, value))
        return "" if not all(parts) else parts[0] if len(set(parts)) == 1 else f"({', '.join(parts)})"
    return repr(value) if isinstance(value, bool | str) else f"{value:.12g}" if isinstance(value, int | float) else ""


def _is_stock(layer: nn.Module) -> bool:
    return type(layer).__module__.startswith("torch.nn.modules") and not list(layer.children())


def _canonical(tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    narrow = tensor.detach().to_dense().float()
    return narrow if tensor.dtype != torch.float64 or narrow.double().equal(tensor.to_dense()) else tensor


def _some(names: list[str]) -> str:
    return repr(names[0]) + (f" and {len(names) - 1} more" if len(names) > 1 else "")
