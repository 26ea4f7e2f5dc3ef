"""Everything that `fit` learns, and its stored form in `state_dict` and pickles."""

import json
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .._errors import DataError, NotFittedError
from .._model.task import Task

FORMAT = 2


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
    fingerprint: Tensor | None = None

    def noise_for(self, outputs: Tensor, predicted: Tensor | None) -> Tensor | None:
        """The noise variance that the kernel needs for this task, if any."""
        if self.task.name != "regression":
            return predicted
        if self.noise is None:
            raise NotFittedError("Regression needs its noise. Call .fit(data), or pass noise_std.")
        return self.noise.to(outputs)

    def to(self, device: torch.device) -> "Fit":
        first = next(iter(self.tensors.values()), self.noise)
        if first is None or first.device == device:
            return self
        with torch.inference_mode(False):
            tensors = {name: tensor.to(device) for name, tensor in self.tensors.items()}
            return replace(self, tensors=tensors, noise=None if self.noise is None else self.noise.to(device))


def encode(fit: Fit, options: dict[str, Any]) -> Tensor:
    """A safetensors file as bytes. Its "header" entry is JSON with the format, the options and the facts."""
    header = {
        "format": FORMAT,
        "options": options,
        "task": asdict(fit.task),
        "facts": fit.facts,
        "n_items": fit.n_items,
    }
    tensors = {
        "header": _from_bytes(json.dumps(header).encode()),
        "noise": fit.noise,
        "fingerprint": fit.fingerprint,
    }
    tensors |= {f"tensors/{name}": tensor for name, tensor in fit.tensors.items()}
    stored = {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items() if tensor is not None}
    return _from_bytes(safetensors.torch.save(stored))


def decode(state: Tensor) -> tuple[Fit, dict[str, Any]]:
    """The fit, and the options that it was made under."""
    try:
        stored = safetensors.torch.load(state.cpu().numpy().tobytes())
    except (safetensors.SafetensorError, TypeError) as error:
        raise DataError("The saved fit is damaged. Its entry in the state_dict must stay whole, and uint8.") from error
    header = json.loads(stored["header"].numpy().tobytes())
    if header["format"] > FORMAT:
        raise DataError(f"The saved fit has format {header['format']}, and this release reads {FORMAT}. Upgrade it.")
    tensors = {name.removeprefix("tensors/"): t for name, t in stored.items() if name.startswith("tensors/")}
    task = Task(**header["task"])
    fit = Fit(task, stored.get("noise"), tensors, header["facts"], header["n_items"], stored["fingerprint"])
    return fit, header["options"]


def _from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
