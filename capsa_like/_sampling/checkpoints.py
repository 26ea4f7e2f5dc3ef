"""A folder with one safetensors file for each finished member, so that an interrupted fit can resume.

Each file's header says what its member was trained from:

- "options", "data" and "model" must match this fit, or the folder is refused.
- "settings" has checksums of the source of the user's functions and of a few plain values. A change there may be
  harmless, as that of a comment or a counter is, so it gives a warning.
- "stack" lists the members that were trained together with it.
"""

import contextlib
import functools
import inspect
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch

from .._data.sources import Indexed, grouped
from .._errors import DataError, OptionError, warn
from .._likelihoods.criteria import loss_identity, serialise_loss
from .._model.fingerprint import describe_layer
from .._model.functional_copy import functional_copy, named_tensors
from .._runtime import files
from .._runtime.files import digest, text_digest
from .._runtime.randomness import derive_seed, seeded_globals
from .training_job import DEFAULT_EPOCHS, DEFAULT_LR, Job, Member, MemberState

FORMAT = 3
_OLD_DEFAULTS = {"loss": None, "variance": None, "ignore_index": None}
"""The values implied by a file that was written before these options existed."""


class Checkpoints:
    """The saved members of one job. Creating it checks every file, so a fit is refused before it trains anything."""

    def __init__(self, folder: str, job: Job, levels: list[str]):
        self._folder, self._job = Path(folder), job
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise OptionError(f"checkpoint_dir={folder!r} cannot be written to: {error.strerror}.") from error
        self._options = _options(job, levels)
        self._data = _data_checksums(job)
        self._settings = _settings_checksums(job)
        self._model_checksum = functools.cache(functools.partial(_model_checksum, job))
        self._stacks: dict[Path, list[str]] = {}
        changed: set[str] = set()
        for path in sorted(self._folder.glob("member_*.safetensors")):
            header, tensor_names = _read_header(path)
            self._require_same_job(path, header, tensor_names)
            self._stacks[path] = header["stack"]
            for name, checksum in self._settings.items():
                # Older files have the source of a method or a partial under ".func".
                if header["settings"].get(name, header["settings"].get(f"{name}.func", checksum)) != checksum:
                    changed.add(name)
        if changed:
            warn(
                f"Since the members in {folder} were saved, these have changed: {', '.join(sorted(changed)[:5])}. The "
                "saved members are used as they are. If that changes their training, pass another checkpoint_dir."
            )

    def load(self, member: Member) -> MemberState | None:
        path = self._path(member)
        if not path.exists():
            return None
        return {name: tensor.to(self._job.device) for name, tensor in safetensors.torch.load(path.read_bytes()).items()}

    def stack_of(self, member: Member) -> list[str]:
        """Return the names of the members that a saved one was trained together with."""
        return self._stacks.get(self._path(member), [])

    def save(self, member: Member, state: MemberState, stack: Sequence[Member]) -> None:
        header = {"format": FORMAT, "options": self._options, "data": self._data, "settings": self._settings}
        header |= {"model": self._model_checksum(frozenset(state)), "stack": list(map(str, stack))}
        files.write(self._path(member), header, state)

    def discard(self, members: Sequence[Member]) -> None:
        for member in members:
            self._path(member).unlink(missing_ok=True)

    def _path(self, member: Member) -> Path:
        return self._folder / f"member_{'_'.join(map(str, member.index))}.safetensors"

    def _require_same_job(self, path: Path, header: dict[str, Any], tensor_names: frozenset[str]) -> None:
        advice = "Fit as you did then, or pass another checkpoint_dir."
        for name, saved in (_OLD_DEFAULTS | header["options"]).items():
            if (now := self._options.get(name)) != saved:
                raise OptionError(
                    f"{path} was trained with {name}={saved!r}, but this fit has {name}={now!r}. {advice}"
                )
        for part, saved in header["data"].items():
            if saved != self._data[part] and self._data[part] == self._data_again[part]:
                raise DataError(f"{path} was trained on other data: the {part} differ. {advice}")
        if header["model"] != self._model_checksum(tensor_names):
            raise OptionError(
                f"{path} is from another model: its layers differ, or the weights that members share or start from. "
                + advice
            )

    @functools.cached_property
    def _data_again(self) -> dict[str, Any]:
        """The checksums of a second pass. Those that an unseeded augmentation changes cannot be compared."""
        return _data_checksums(self._job)


def saved_recipe(folder: str) -> dict[str, Any] | None:
    """Return the "epochs", "lr", "steps" and "decay" of a folder's members, if the user left them to the library."""
    path = min(Path(folder).glob("member_*.safetensors"), default=None)
    if path is None:
        return None
    # Only a tuned recipe has "steps". A file from before tuning lacks it, and has the default epochs and rate.
    options = {"steps": None, "decay": 0.0} | _read_header(path)[0]["options"]
    if options["steps"] or (options["epochs"], options["lr"]) == (DEFAULT_EPOCHS, DEFAULT_LR):
        return {name: options[name] for name in ("epochs", "lr", "steps", "decay")}
    return None


def _read_header(path: Path) -> tuple[dict[str, Any], frozenset[str]]:
    """Return a file's header, and the names of its tensors."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            header, names = json.loads((file.metadata() or {})[files.METADATA_KEY]), frozenset(file.keys())
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise DataError(f"{path} is corrupted, or is not a member. Delete it to train that member again.") from error
    if header["format"] > FORMAT:
        raise DataError(f"{path} has format {header['format']}, and this release reads {FORMAT}. Upgrade it.")
    return header, names


def _options(job: Job, levels: list[str]) -> dict[str, Any]:
    source, task = job.data.source, job.task
    return {
        "components": levels,
        "train_fn": None if job.train_fn is None else _function_name(job.train_fn),
        "output_fn": None if job.runner.output_fn is None else "a function",
        **{option: getattr(job, option) for option in ("weights", "init", "epochs", "lr", "steps", "decay", "seed")},
        "task": task.likelihood.name,
        "loss": loss_identity(job.loss),
        "variance": task.loss_spec.variance,
        "ignore_index": task.loss_spec.ignore_index,
        "class_dim": task.class_dim,
        "from_logits": task.from_logits,
        "batch_size": source.batch_size if isinstance(source, Indexed) else None,
    }


def _function_name(function: Any) -> str:
    """Return a callable's name, with the plain keywords of a partial, as in "train(lr=0.1)"."""
    if not isinstance(function, functools.partial):
        return getattr(function, "__name__", type(function).__name__)
    plain = {key: value for key, value in function.keywords.items() if isinstance(value, int | float | str)}
    return f"{_function_name(function.func)}({', '.join(f'{key}={value!r}' for key, value in sorted(plain.items()))})"


def _settings_checksums(job: Job) -> dict[str, str]:
    """Hash the source of the user's functions, and the plain values that they and the model hold directly.

    Those are a partial's keywords, an object's public attributes, and Lightning's `hparams`. They could be secrets, so
    only their checksums are saved.
    """
    loss = job.loss if serialise_loss(job.loss) is None else None
    functions = {"train_fn": job.train_fn, "loss": loss, "output_fn": job.runner.output_fn}
    texts = {}
    for name, function in functions.items():
        code: Any = function.func if isinstance(function, functools.partial) else function
        with contextlib.suppress(OSError, TypeError):  # it is None, is built in, or was typed at a prompt
            texts[f"the source of {name}"] = inspect.getsource(code if inspect.isroutine(code) else type(code))
    for name, holder in (functions | {"model": job.model, "hparams": getattr(job.model, "hparams", None)}).items():
        values = holder.keywords if isinstance(holder, functools.partial) else holder
        for key, value in (values if isinstance(values, Mapping) else getattr(values, "__dict__", {})).items():
            if isinstance(value, int | float | str | None) and key != "training" and not str(key).startswith("_"):
                texts[f"{name}.{key}"] = repr(value)
    return {name: text_digest(text.split())[:16] for name, text in texts.items()}


def _data_checksums(job: Job) -> dict[str, Any]:
    """Hash one pass in the order of the indices, whatever the sampler, with augmentation under a fixed seed."""
    data, inputs, targets = job.data, [], []
    with seeded_globals(derive_seed(job.seed, "digest"), job.device):
        if isinstance(data.source, Indexed):
            batches = data.read_groups(grouped(job.examples.nonzero()[:, 0].tolist(), data.source.batch_size or 1))
        else:
            batches = (batch for _, _, batch in data.stream(generator=None))
        for batch in batches:
            inputs.append(digest(batch.inputs.tensors))
            targets.append(digest([batch.required_targets().to("cpu", torch.float64).flatten()]))
    return {"lengths": len(inputs), "targets": text_digest(targets), "inputs": text_digest(inputs)}


def _model_checksum(job: Job, trained_names: frozenset[str]) -> str:
    """Hash the model's layers, and the weights that a member depends on if it has trained the named tensors.

    A fresh member does not depend on the model's trainable weights, so an untrained model may be built anew.
    """
    module = functional_copy(job.model)
    tensors = dict(named_tensors(module))
    layers = [describe_layer(layer) for _, layer in module.named_modules(remove_duplicate=False)]
    shapes = [f"{name} {tuple(tensor.shape)} {tensor.dtype}" for name, tensor in tensors.items()]
    values = digest(tensor for name, tensor in tensors.items() if job.init == "trained" or name not in trained_names)
    return text_digest([*layers, *shapes, values])
