"""A folder with one safetensors file for each finished member. Each file says what its member was made from.

The values that a user's function can be seen to depend on: its source, and the plain ones that it holds or names.
"""

import contextlib
import functools
import inspect
import json
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from .._data.sources import Indexed, grouped
from .._errors import DataError, OptionError, warn
from .._likelihoods.criteria import as_data, loss_as_data
from .._model.fingerprint import describe
from .._model.functional_copy import functional_copy, named_tensors
from .._runtime import files
from .._runtime.files import digest, text_digest
from .._runtime.randomness import derive, seeded_globals
from .training_job import EPOCHS, LR, Job, Member

_DEPTH = 4
_MOST_ITEMS = 100  # a larger container is data


def settings(**roots: Any) -> dict[str, str]:
    """A digest of each by its path, since the values themselves could be secrets."""
    found = (pair for name, value in roots.items() for pair in _walk(name, value, _DEPTH))
    return {path: text_digest(text.split())[:16] for path, text in found}


def _walk(path: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    if value is None or isinstance(value, int | float | str):
        yield path, repr(value)
    elif depth and not isinstance(value, Tensor | type) and not inspect.ismodule(value):
        if inspect.isfunction(value):
            with contextlib.suppress(OSError):  # it was typed at a prompt
                yield f"the source of {path}", inspect.getsource(value)
        parts = _parts(value)
        for name, part in parts.items() if len(parts) <= _MOST_ITEMS else ():
            yield from _walk(f"{path}.{name}", part, depth - 1)


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return {key: item for key, item in value.items() if isinstance(key, str | int)}
    if isinstance(value, list | tuple):
        return dict(enumerate(value[: _MOST_ITEMS + 1]))
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if inspect.ismethod(value):
        return {"func": value.__func__, "self": value.__self__}
    if inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # a variable of its closure is not set yet
            seen = inspect.getclosurevars(value)
            named = {**seen.globals, **seen.nonlocals, **(value.__kwdefaults__ or {}), "defaults": value.__defaults__}
            return {k: v for k, v in named.items() if not inspect.isfunction(v) or v.__module__ == value.__module__}
    public = getattr(value, "__dict__", {}).items()
    return {name: item for name, item in public if not name.startswith("_") and name != "training"}


FORMAT = 3
_ADDED = {"loss": None, "variance": None, "ignore_index": None}
"""What the options that an older file lacks were then."""


class Checkpoints:
    """Making one checks every file in the folder, so a fit is refused before it trains anything."""

    def __init__(self, folder: str, job: Job, levels: list[str]):
        self._folder, self._job = Path(folder), job
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise OptionError(f"checkpoint_dir={folder!r} cannot be written to: {error.strerror}.") from error
        self._options, self._data, self._settings = _options(job, levels), _data(job), _settings(job)
        self._model = functools.cache(functools.partial(_model, job))
        self._stacks: dict[Path, list[str]] = {}
        changed = {name for path in sorted(self._folder.glob("member_*.safetensors")) for name in self._check(path)}
        if changed:
            warn(
                f"Since the members in {folder} were saved, these have changed: {', '.join(sorted(changed)[:5])}. The "
                "saved members are used as they are. If that changes their training, pass another checkpoint_dir."
            )

    def load(self, member: Member) -> dict[str, Tensor] | None:
        path = self._path(member)
        if not path.exists():
            return None
        return {name: t.to(self._job.device) for name, t in safetensors.torch.load(path.read_bytes()).items()}

    def stack_of(self, member: Member) -> list[str]:
        """The members that a saved one was trained together with."""
        return self._stacks.get(self._path(member), [])

    def save(self, member: Member, own: dict[str, Tensor], stack: Sequence[Member]) -> None:
        header = {"format": FORMAT, "options": self._options, "data": self._data, "settings": self._settings}
        header |= {"model": self._model(frozenset(own)), "stack": list(map(str, stack))}
        files.write(self._path(member), header, own)

    def discard(self, members: Sequence[Member]) -> None:
        for member in members:
            self._path(member).unlink(missing_ok=True)

    def _path(self, member: Member) -> Path:
        return self._folder / f"member_{'_'.join(map(str, member.index))}.safetensors"

    def _check(self, path: Path) -> list[str]:
        """Refuses a file from another fit. Returns the settings that differ, which may be harmless."""
        saved, names = _header(path)
        self._stacks[path] = saved["stack"]
        advice = "Fit as you did then, or pass another checkpoint_dir."
        for name, value in (_ADDED | saved["options"]).items():
            if (now := self._options.get(name)) != value:
                raise OptionError(
                    f"{path} was trained with {name}={value!r}, but this fit has {name}={now!r}. {advice}"
                )
        for part, value in saved["data"].items():
            if value != self._data[part] == self._data_again[part]:  # a part that never repeats tells nothing
                raise DataError(f"{path} was trained on other data: the {part} differ. {advice}")
        if saved["model"] != self._model(names):
            raise OptionError(
                f"{path} is from another model: its layers differ, or the weights that members share or start from. "
                + advice
            )
        return [name for name, value in saved["settings"].items() if self._settings.get(name, value) != value]

    @functools.cached_property
    def _data_again(self) -> dict[str, Any]:
        """Differs from `_data` where an augmentation has a generator of its own."""
        return _data(self._job)


def saved_recipe(folder: str) -> dict[str, Any] | None:
    """The "epochs", "lr", "steps" and "decay" of the members in a folder, if they were trained with default options."""
    path = min(Path(folder).glob("member_*.safetensors"), default=None)
    options = {"steps": None, "decay": 0.0} | _header(path)[0]["options"] if path else {}
    default = options.get("steps") or (options.get("epochs"), options.get("lr")) == (EPOCHS, LR)
    return {name: options[name] for name in ("epochs", "lr", "steps", "decay")} if default else None


def _header(path: Path) -> tuple[dict[str, Any], frozenset[str]]:
    """With the names of the file's tensors."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            saved, names = json.loads((file.metadata() or {})[files.KEY]), frozenset(file.keys())
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise DataError(f"{path} is damaged, or is not a member. Delete it to train that member again.") from error
    if saved["format"] > FORMAT:
        raise DataError(f"{path} has format {saved['format']}, and this release reads {FORMAT}. Upgrade it.")
    return saved, names


def _options(job: Job, levels: list[str]) -> dict[str, Any]:
    source, task, function = job.data.source, job.task, job.train_fn
    name = None if function is None else getattr(_inner(function), "__name__", type(_inner(function)).__name__)
    if isinstance(function, functools.partial):
        plain = {key: value for key, value in function.keywords.items() if isinstance(value, int | float | str)}
        name = f"{name}({', '.join(f'{key}={value!r}' for key, value in sorted(plain.items()))})"
    return {
        "components": levels,
        "train_fn": name,
        "output_fn": None if job.runner.output_fn is None else "a function",
        **{option: getattr(job, option) for option in ("weights", "init", "epochs", "lr", "steps", "decay", "seed")},
        "task": task.likelihood.name,
        "loss": loss_as_data(job.loss),
        "variance": task.declared.variance,
        "ignore_index": task.declared.ignore_index,
        "class_dim": task.class_dim,
        "from_logits": task.from_logits,
        "batch_size": source.batch_size if isinstance(source, Indexed) else None,
    }


def _inner(function: Any) -> Any:
    return function.func if isinstance(function, functools.partial) else function


def _settings(job: Job) -> dict[str, str]:
    hparams = getattr(job.model, "hparams", None)  # Lightning's
    loss = job.loss if as_data(job.loss) is None else None
    return settings(train_fn=job.train_fn, loss=loss, output_fn=job.runner.output_fn, model=job.model, hparams=hparams)


def _data(job: Job) -> dict[str, Any]:
    """One pass in the order of the indices, whatever the sampler, with augmentation under a seed of its own."""
    data, inputs, targets = job.data, [], []
    with seeded_globals(derive(job.seed, "digest"), job.device):
        if isinstance(data.source, Indexed):
            batches = data.picked(grouped(job.examples.nonzero()[:, 0].tolist(), data.source.batch_size or 1))
        else:
            batches = (batch for _, _, batch in data.stream(None))
        for batch in batches:
            inputs.append(digest(batch.inputs.tensors))
            targets.append(digest([batch.required_targets().to("cpu", torch.float64).flatten()]))
    return {"lengths": len(inputs), "targets": text_digest(targets), "inputs": text_digest(inputs)}


def _model(job: Job, own: frozenset[str]) -> str:
    """The layers, and the values that a member with these tensors of its own depends on.

    A fresh member does not depend on the model's trainable weights, so an untrained model may be built anew.
    """
    module = functional_copy(job.model)
    tensors = dict(named_tensors(module))
    layers = [describe(part) for _, part in module.named_modules(remove_duplicate=False)]
    shapes = [f"{name} {tuple(tensor.shape)} {tensor.dtype}" for name, tensor in tensors.items()]
    values = digest(tensor for name, tensor in tensors.items() if job.init == "trained" or name not in own)
    return text_digest([*layers, *shapes, values])
