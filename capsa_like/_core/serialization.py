"""Convert a `Fit` to a JSON header and named tensors, and back.

This is the form in which a fit is saved, hashed and sent between ranks. It holds no code. In the header, a plain value
or a list stands for itself, and anything else is an object with a tag, such as `{"tensor": "state/variances"}`.
`_deployment/migrations.py` reads the formats before the current one.
"""

import json
from dataclasses import replace
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from .._errors import DataError, OptionError
from .._likelihoods.criteria import LossSpec
from .._likelihoods.likelihood import Likelihood
from .._runtime import registry
from .._runtime.files import checksum, on_host
from .._runtime.state import STORED_CLASSES, STORED_NAMES, fields_of
from .fit import Fit

FORMAT = 8

Header = dict[str, Any]


def serialize(fit: Fit) -> tuple[Header, dict[str, Tensor]]:
    """Return the header and the tensors of a fit. Each tensor is named by its path in the tree."""
    tensors: dict[str, Tensor] = {}

    def encode(node: Any, path: str) -> Any:
        if node is None or isinstance(node, bool | int | float | str):
            return node
        if isinstance(node, Tensor):
            tensors[path] = node
            return {"tensor": path}
        if isinstance(node, Likelihood):
            return {"likelihood": node.name, "config": node.config()}
        if isinstance(node, LossSpec):  # it may hold the user's function, and the wrapper's options restore it
            return {"from_logits": node.from_logits}
        if type(node) in STORED_NAMES:
            fields = {name: encode(child, f"{path}/{name}") for name, child in fields_of(node).items()}
            return {"class": STORED_NAMES[type(node)], "fields": fields}
        if isinstance(node, dict):
            return {"dict": {key: encode(child, f"{path}/{key}") for key, child in node.items()}}
        if isinstance(node, list | tuple):
            items = [encode(child, f"{path}/{index}") for index, child in enumerate(node)]
            return items if isinstance(node, list) else {"tuple": items}
        raise TypeError(f"{path} is a {type(node).__name__}, which is not marked as `stored`.")

    return {"format": FORMAT, "fit": encode(fit, "fit")}, tensors


def deserialize(header: Header, tensors: dict[str, Tensor], loss_spec: LossSpec) -> Fit:
    """Rebuild a fit of the current format. `loss_spec` is what the options of the wrapper that gets it say."""

    def decode(node: Any) -> Any:
        match node:
            case {"tensor": path}:
                return tensors[path]
            case {"likelihood": name, "config": config}:
                return saved_likelihood(name, config, loss_spec)
            case {"from_logits": from_logits}:
                return require_from_logits(from_logits, loss_spec)
            case {"class": name, "fields": fields}:
                if name not in STORED_CLASSES:
                    raise DataError(f"This release has no {name!r}, which the saved fit holds. Upgrade capsa_like.")
                return STORED_CLASSES[name](**{field: decode(child) for field, child in fields.items()})
            case {"dict": children}:
                return {key: decode(child) for key, child in children.items()}
            case {"tuple": items}:
                return tuple(map(decode, items))
            case list():
                return list(map(decode, node))
        return node

    return decode(header["fit"])


def saved_likelihood(name: str, config: dict[str, Any], loss_spec: LossSpec) -> Likelihood:
    """Build the likelihood that a fit names, and raise if the wrapper's options state another."""
    stated = loss_spec.likelihood
    if stated is not None and stated.name == name:
        return type(stated)(**config)
    likelihood = registry.lookup("likelihood", name)(**config)
    if stated is not None and not isinstance(likelihood, type(stated)):
        raise _other_loss(f"task={name!r}")
    return likelihood


def require_from_logits(from_logits: bool, loss_spec: LossSpec) -> LossSpec:
    """Return `loss_spec` if it reads the model's outputs as the saved fit did."""
    if from_logits != loss_spec.from_logits:
        raise _other_loss(f"from_logits={from_logits}")
    return loss_spec


def _other_loss(setting: str) -> OptionError:
    return OptionError(
        f"The saved fit is for {setting}, and this wrapper's loss is not. "
        "Build the wrapper as it was when it was saved."
    )


def with_id(fit: Fit, options: dict[str, Any]) -> Fit:
    """Return the fit with its id. The same model, data and options give the same id again."""
    header, tensors = serialize(replace(fit, id="", learnt_rows=""))
    return replace(fit, id=checksum(header | {"options": options}, tensors)[:16])


def pack(header: Header, tensors: dict[str, Tensor]) -> Tensor:
    """Return the bytes of a safetensors file with the header as one more entry, for a `state_dict` or a pickle."""
    entries = tensors | {"header": _as_tensor(json.dumps(header).encode())}
    return _as_tensor(safetensors.torch.save(on_host(entries)))


def unpack(packed: Tensor) -> tuple[Header, dict[str, Tensor]]:
    """Return what `pack` was given."""
    try:
        tensors = safetensors.torch.load(packed.cpu().numpy().tobytes())
    except (safetensors.SafetensorError, TypeError) as error:
        raise DataError("The saved fit is damaged. Its entry in the state_dict must stay whole, and uint8.") from error
    return json.loads(tensors.pop("header").numpy().tobytes()), tensors


def _as_tensor(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
