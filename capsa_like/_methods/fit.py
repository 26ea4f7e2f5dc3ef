"""Everything that `fit` learns, and its stored form."""

import json
import operator
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .._errors import DataError, NotFittedError
from .._files import on_host
from .._model.task import Task

FORMAT = 4


@dataclass(frozen=True)
class Fit:
    """Never modified, so a call in another thread sees either the old fit or the new one."""

    task: Task
    noise: Tensor | None = None
    """The variance of a regression target, (C,)."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    facts: dict[str, Any] = field(default_factory=dict)
    """Values that JSON can hold."""
    n_items: int | None = None
    """How many items came before the target in a training batch, if that was a tuple."""
    columns: Any = None
    """The names in the training data's frames, as JSON holds them."""
    fingerprint: Tensor | None = None
    noise_scale: Tensor | None = None
    """What `aleatoric` is multiplied by: at each place in a regression's row, or for each output's own variance."""
    marks: dict[str, Any] | None = None
    """What a `Watch` compares the model with."""
    parts: tuple["Fit", ...] = ()
    """Those of other methods that this one is built on."""

    def noise_for(self, outputs: Tensor, predicted: Tensor | None) -> Tensor | None:
        """The noise variance that the kernel needs for this task, if any."""
        if self.task.name != "regression":
            return predicted
        if self.noise is None:
            raise NotFittedError("Regression needs its noise. Call .fit(data), or pass noise_std.")
        return self.noise.to(outputs)

    def to(self, device: torch.device) -> "Fit":
        first = next(iter(self.tensors.values()), self.noise_scale if self.noise is None else self.noise)
        parts = tuple(part.to(device) for part in self.parts)
        if (first is None or first.device == device) and all(map(operator.is_, parts, self.parts)):
            return self
        with torch.inference_mode(False):
            tensors = {name: tensor.to(device) for name, tensor in self.tensors.items()}
            noise = None if self.noise is None else self.noise.to(device)
            scale = None if self.noise_scale is None else self.noise_scale.to(device)
        return replace(self, tensors=tensors, noise=noise, noise_scale=scale, parts=parts)


def flattened(fit: Fit) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A header that JSON can hold, and the tensors by name."""
    header = {"format": FORMAT, "task": asdict(fit.task), "n_items": fit.n_items, "columns": fit.columns}
    header |= {"marks": fit.marks} | _facts(fit)
    tensors = {"fingerprint": fit.fingerprint, "noise_scale": fit.noise_scale} | _tensors(fit, "")
    return header, {name: tensor for name, tensor in tensors.items() if tensor is not None}


def unflattened(header: dict[str, Any], stored: dict[str, Tensor], options: dict[str, Any]) -> Fit:
    """`options` are those that it was made under."""
    if header["format"] > FORMAT:
        raise DataError(f"The saved fit has format {header['format']}, and this release reads {FORMAT}. Upgrade it.")
    fit = _restored(Task(**header["task"]), header, stored)
    if header["format"] < 4:  # which took a Laplace fit's curvature from the options
        fit = _with_curvature(fit, options.get("curvature") or options.get("curvature (of the post hoc level)"))
    kept: Any = {name: header.get(name) for name in ("n_items", "columns", "marks")}
    return replace(fit, fingerprint=stored.get("fingerprint"), noise_scale=stored.get("noise_scale"), **kept)


def _with_curvature(fit: Fit, curvature: str | None) -> Fit:
    facts = {"curvature": curvature} | fit.facts
    return replace(fit, facts=facts, parts=tuple(_with_curvature(part, facts["curvature"]) for part in fit.parts))


def encode(fit: Fit, options: dict[str, Any]) -> Tensor:
    """A safetensors file as bytes. Its "header" entry is JSON, with the options too."""
    header, tensors = flattened(fit)
    tensors["header"] = _from_bytes(json.dumps(header | {"options": options}).encode())
    return _from_bytes(safetensors.torch.save(on_host(tensors)))


def _facts(fit: Fit) -> dict[str, Any]:
    return {"facts": fit.facts, "parts": list(map(_facts, fit.parts))}


def _tensors(fit: Fit, prefix: str) -> dict[str, Tensor | None]:
    found = {f"{prefix}noise": fit.noise} | {f"{prefix}tensors/{name}": t for name, t in fit.tensors.items()}
    for number, part in enumerate(fit.parts):
        found |= _tensors(part, f"{prefix}parts/{number}/")
    return found


def decode(state: Tensor) -> tuple[Fit, dict[str, Any]]:
    """The fit, and the options that it was made under."""
    try:
        stored = safetensors.torch.load(state.cpu().numpy().tobytes())
    except (safetensors.SafetensorError, TypeError) as error:
        raise DataError("The saved fit is damaged. Its entry in the state_dict must stay whole, and uint8.") from error
    header = json.loads(stored["header"].numpy().tobytes())
    return unflattened(header, stored, header["options"]), header["options"]


def _restored(task: Task, header: dict[str, Any], stored: dict[str, Tensor]) -> Fit:
    folders = by_folder(stored)
    each = by_folder(folders["parts"])
    parts = tuple(_restored(task, part, each[str(number)]) for number, part in enumerate(header.get("parts", ())))
    return Fit(task, stored.get("noise"), folders["tensors"], header["facts"], parts=parts)


def by_folder(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """{"a/b": t} -> {"a": {"b": t}}. A folder that is not there is empty."""
    folders: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        folder, _, name = key.partition("/")
        folders[folder][name] = tensor
    return folders


def _from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
