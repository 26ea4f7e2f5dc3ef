"""Everything that `fit` learns, and its stored form."""

import itertools
import json
import operator
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .._errors import DataError, NotFittedError
from .._likelihoods.criteria import Meaning
from .._likelihoods.noise import Tuning
from .._model.early_layers import Site
from .._model.task import Task
from .._runtime import registry
from .._runtime.files import checksum, on_host, text_digest
from .._runtime.ranks import Ranks

FORMAT = 6


@dataclass(frozen=True)
class Fit:
    """Never modified, so a call in another thread sees either the old fit or the new one."""

    task: Task
    noise: Tensor | None = None
    """The variance of a regression target, (C,)."""
    tensors: dict[str, Tensor] = field(default_factory=dict)
    metadata: dict[str, Any] = field(default_factory=dict)
    """Values that JSON can hold."""
    n_items: int | None = None
    """How many items came before the target in a training batch, if that was a tuple."""
    columns: Any = None
    """The names in the training data's frames, as JSON holds them."""
    fingerprint: Tensor | None = None
    """A sample of the weights, which fits before format 6 hold."""
    noise_scale: Tensor | None = None
    """What `aleatoric` is multiplied by: at each place in a regression's row, or for each output's own variance."""
    marks: dict[str, Any] | None = None
    """What a `Watch` compares the model with."""
    probe: dict[str, Tensor] = field(default_factory=dict)
    """The bounds of some made-up rows, with the model's outputs and the wrapper's result on them, on the CPU."""
    parts: tuple["Fit", ...] = ()
    """Those of other methods that this one is built on."""
    stages: dict[str, Tensor] = field(default_factory=dict)
    """What the stages around the method have learnt, as "stage/name"."""
    stage_metadata: dict[str, Any] = field(default_factory=dict)
    """By stage, and under "layer" and "sites" where in the model they read."""
    id: str = ""
    """A digest of all the rest and of the options, which results carry. Fits before format 6 have none."""
    learnt_rows: str = ""
    """Sketches of the data, as `_evaluation/learnt_rows.py` encodes them."""

    @cached_property
    def sites(self) -> list[Site] | None:
        stored = self.stage_metadata.get("sites")
        return None if stored is None else [Site(*site) for site in stored]

    def of_stage(self, stage: str, like: Tensor) -> dict[str, Tensor]:
        """Its tensors, with the real-valued ones in this one's type."""
        own = by_folder(self.stages)[stage]
        return {name: tensor.to(like.dtype) if tensor.is_floating_point() else tensor for name, tensor in own.items()}

    def with_stage(self, stage: str, tensors: dict[str, Tensor], metadata: dict[str, Any]) -> "Fit":
        own = {f"{stage}/{name}": tensor.contiguous() for name, tensor in tensors.items()}
        return replace(self, stages=self.stages | own, stage_metadata=self.stage_metadata | {stage: metadata})

    def required_noise(self) -> Tensor | None:
        if self.noise is None and self.task.likelihood.fits_noise:
            raise NotFittedError("Regression needs its noise. Call .fit(data), or pass noise_std.")
        return self.noise

    def to(self, device: torch.device) -> "Fit":
        own = itertools.chain(self.tensors.values(), self.stages.values())
        first = next(own, self.noise_scale if self.noise is None else self.noise)
        parts = tuple(part.to(device) for part in self.parts)
        if (first is None or first.device == device) and all(map(operator.is_, parts, self.parts)):
            return self
        with torch.inference_mode(False):
            tensors = {name: tensor.to(device) for name, tensor in self.tensors.items()}
            noise = None if self.noise is None else self.noise.to(device)
            scale = None if self.noise_scale is None else self.noise_scale.to(device)
            stages = {name: tensor.to(device) for name, tensor in self.stages.items()}
        return replace(self, tensors=tensors, noise=noise, noise_scale=scale, parts=parts, stages=stages)


def flattened(fit: Fit) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """A header that JSON can hold, and the tensors by name."""
    header = {"format": FORMAT, "task": fit.task.stored(), "n_items": fit.n_items, "columns": fit.columns}
    header |= {"marks": fit.marks, "stages": fit.stage_metadata, "id": fit.id, "learnt_rows": fit.learnt_rows}
    header |= _metadata(fit)
    tensors = {"fingerprint": fit.fingerprint, "noise_scale": fit.noise_scale} | _tensors(fit, "")
    tensors |= {f"stages/{name}": tensor for name, tensor in fit.stages.items()}
    tensors |= {f"probe/{name}": tensor for name, tensor in fit.probe.items()}
    return header, {name: tensor for name, tensor in tensors.items() if tensor is not None}


def unflattened(header: dict[str, Any], stored: dict[str, Tensor], options: dict[str, Any], declared: Meaning) -> Fit:
    """`options` are those that it was made under."""
    if header["format"] > FORMAT:
        raise DataError(f"The saved fit has format {header['format']}, and this release reads {FORMAT}. Upgrade it.")
    fit = _restored(Task.restored(header["task"], declared), header, stored)
    if header["format"] < 4:  # which took a Laplace fit's curvature from the options
        fit = _with_curvature(fit, options.get("curvature") or options.get("curvature (of the post hoc level)"))
    kept: Any = {name: header.get(name) for name in ("n_items", "columns", "marks")}
    kept |= {name: header.get(name, "") for name in ("id", "learnt_rows")}
    kept |= {"stages": by_folder(stored)["stages"], "stage_metadata": header.get("stages", {})}
    kept |= {"probe": by_folder(stored)["probe"]}
    return replace(fit, fingerprint=stored.get("fingerprint"), noise_scale=stored.get("noise_scale"), **kept)


def with_id(fit: Fit, options: dict[str, Any]) -> Fit:
    """The fit with its id. The same model, data and options give the same id again."""
    header, tensors = flattened(replace(fit, id="", learnt_rows=""))
    return replace(fit, id=checksum(header | {"options": options}, tensors)[:16])


def id_without_fit(options: dict[str, Any], weights: str, inner: Iterable[str]) -> str:
    """The id of a wrapper that needs no `fit`, from those of its weights, if known, and of the fits inside it."""
    return weights and text_digest([json.dumps(options, sort_keys=True), weights, *inner])[:16]


def from_first_rank(fit: Fit, ranks: Ranks) -> Fit:
    """It is sent in its stored form, which holds none of the user's code."""
    return fit if ranks.size == 1 else unflattened(*ranks.first("the result", flattened(fit)), {}, fit.task.declared)


def _with_curvature(fit: Fit, curvature: str | None) -> Fit:
    metadata = {"curvature": curvature} | fit.metadata
    return replace(
        fit, metadata=metadata, parts=tuple(_with_curvature(part, metadata["curvature"]) for part in fit.parts)
    )


def encode(fit: Fit, options: dict[str, Any]) -> Tensor:
    """A safetensors file as bytes. Its "header" entry is JSON, with the options too."""
    header, tensors = flattened(fit)
    tensors["header"] = _from_bytes(json.dumps(header | {"options": options}).encode())
    return _from_bytes(safetensors.torch.save(on_host(tensors)))


def _metadata(fit: Fit) -> dict[str, Any]:
    tuning = fit.task.tuning and registry.to_stored(fit.task.tuning)
    return {"facts": fit.metadata, "tuning": tuning, "parts": list(map(_metadata, fit.parts))}


def _tensors(fit: Fit, prefix: str) -> dict[str, Tensor | None]:
    found = {f"{prefix}noise": fit.noise} | {f"{prefix}tensors/{name}": t for name, t in fit.tensors.items()}
    for number, part in enumerate(fit.parts):
        found |= _tensors(part, f"{prefix}parts/{number}/")
    return found


def decode(state: Tensor) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """What `unflattened` takes. The header's "options" are those that the fit was made under."""
    try:
        stored = safetensors.torch.load(state.cpu().numpy().tobytes())
    except (safetensors.SafetensorError, TypeError) as error:
        raise DataError("The saved fit is damaged. Its entry in the state_dict must stay whole, and uint8.") from error
    return json.loads(stored["header"].numpy().tobytes()), stored


def _restored(task: Task, header: dict[str, Any], stored: dict[str, Tensor]) -> Fit:
    folders = by_folder(stored)
    each = by_folder(folders["parts"])
    parts = tuple(_restored(task, part, each[str(number)]) for number, part in enumerate(header.get("parts", ())))
    tuning = header.get("tuning") and registry.from_stored(Tuning, header["tuning"])
    return Fit(replace(task, tuning=tuning), stored.get("noise"), folders["tensors"], header["facts"], parts=parts)


def by_folder(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """{"a/b": t} -> {"a": {"b": t}}. A folder that is not there is empty."""
    folders: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        folder, _, name = key.partition("/")
        folders[folder][name] = tensor
    return folders


def _from_bytes(data: bytes) -> Tensor:
    return torch.frombuffer(bytearray(data), dtype=torch.uint8)
