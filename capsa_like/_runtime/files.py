"""The files that `save` writes, which are safetensors with a JSON header in their metadata, and their checksums."""

import hashlib
import json
import os
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .._errors import DataError, WrongTypeError

FORMAT = 9  # the version of the files that `save` writes
METADATA_KEY = "capsa_like"
FilePath = str | os.PathLike[str]


def save(path: FilePath, contents: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write JSON `contents` and tensors, with the format and a checksum."""
    write(path, {"format": FORMAT, "contents": contents, "checksum": checksum(contents, tensors)}, tensors)


def read(path: FilePath) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return what `save` was given. Raise `DataError` for a corrupted file, or for one of a newer format."""
    _as_path(path).open("rb").close()  # for Python's own errors, which name the path
    try:
        with safetensors.safe_open(_as_path(path), "pt") as file:
            metadata, names = file.metadata() or {}, file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names} if METADATA_KEY in metadata else {}
        header = json.loads(metadata.get(METADATA_KEY, "{}"))
    except (safetensors.SafetensorError, ValueError) as error:
        raise DataError(f"{path} is truncated or damaged, or is not a file that save wrote ({error}).") from error
    if isinstance(version := header.get("format"), int) and version > FORMAT:
        raise DataError(f"{path} has the newer format {version}, and this release reads {FORMAT}. Upgrade capsa_like.")
    if "contents" not in header:
        raise DataError(f"{path} is a safetensors file, but not one that save wrote. Is it a model's or a member's?")
    if header.get("checksum") != checksum(header["contents"], tensors):
        raise DataError(f"{path} is damaged: its contents do not match their checksum. Copy it or save it again.")
    return header["contents"], tensors


def write(path: FilePath, header: dict[str, Any], tensors: Mapping[str, Tensor]) -> None:
    """Write a safetensors file with a JSON header, atomically: it appears whole or not at all."""
    target = _as_path(path).resolve()
    contents = safetensors.torch.save(on_host(tensors), {METADATA_KEY: json.dumps(header)})
    partial = target.with_name(f".{target.name[:100]}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("xb") as file:
            if target.is_file():
                shutil.copymode(target, partial)
            file.write(contents)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def on_host(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors as safetensors wants them: on the CPU, contiguous, and sharing no memory."""
    if too_wide := [name for name, tensor in tensors.items() if tensor.dtype == torch.complex128]:
        raise WrongTypeError(
            f"{too_wide[0]!r} is complex128, which safetensors cannot hold. Use torch.view_as_complex."
        )
    return {name: tensor.detach().cpu().contiguous().clone() for name, tensor in tensors.items()}


def _as_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise WrongTypeError(f"path must be a str or a Path, but it is a {type(path).__name__}.")
    return Path(path).expanduser()


def checksum(contents: dict[str, Any], tensors: Mapping[str, Tensor]) -> str:
    names = sorted(tensors)
    description = json.dumps([contents, [(name, str(tensors[name].dtype)) for name in names]])
    return text_digest([description, digest(tensors[name] for name in names)])


def digest(tensors: Iterable[Tensor]) -> str:
    """Return a SHA-256 of the shapes and bytes of tensors, which is the same on every device and in every process."""
    state = hashlib.sha256()
    for tensor in tensors:
        values = tensor.detach().to_dense().cpu().flatten()
        state.update(str(tuple(tensor.shape)).encode())
        state.update(values.new_empty(len(values)).copy_(values).view(torch.uint8).numpy().data)
    return state.hexdigest()


def text_digest(words: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()


def by_folder(tensors: dict[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Group tensors by the first part of their names: {"a/b": t} gives {"a": {"b": t}}. An absent group is empty."""
    folders: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        folder, _, name = key.partition("/")
        folders[folder][name] = tensor
    return folders
