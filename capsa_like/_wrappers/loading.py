"""Open what `save` wrote."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeVar, overload

from torch import Tensor, nn

from .._errors import WrongTypeError
from .._model.run import OutputFn
from .._runtime import registry
from .._runtime.files import FilePath, by_folder
from . import stored
from .base import Wrapper
from .heads import MultiHead, options_by_head

T = TypeVar("T")
Models = nn.Module | Sequence[nn.Module]


@overload
def load(path: FilePath, model: Models | None = None, *, kind: type[T], **callables: Any) -> T: ...
@overload
def load(path: FilePath, model: Models, *, output_fn: Mapping[str, OutputFn], **callables: Any) -> MultiHead: ...  # type: ignore[overload-overlap]
@overload
def load(path: FilePath, model: Models, **callables: Any) -> Wrapper: ...
@overload
def load(path: FilePath, model: None = None, **callables: Any) -> Any: ...
def load(path: FilePath, model: Any = None, *, kind: type | None = None, **callables: Any) -> Any:
    """The wrapper, rule, monitor, confidence or datamodel that was saved at `path`. No code in a file is run.

    Args:
        path: a file that `save` wrote, in this release or an earlier one.
        model: for a wrapper, the model or the list of models that the innermost wrapper was given.
        kind: the class that you expect. Any other is refused, and a type checker then knows the result.
        callables: `output_fn` if the wrapper had one. `batch_fn`, `train_fn` and a function that was its `loss` may
            be left out until they are needed. For a rule or a monitor, `score` if that was a function.

    Example:
        ```python
        wrapped.save("wrapper.safetensors")
        capsa_like.NoveltyRule().fit(wrapped(x_new[:500])).save("rule.safetensors")

        served = capsa_like.load("wrapper.safetensors", model)
        is_novel = capsa_like.load("rule.safetensors", kind=capsa_like.NoveltyRule)(served(x_new[500:]))
        ```
    """
    loaded = registry.open_file(path, model, callables)
    if kind is not None and not isinstance(loaded, kind):
        raise WrongTypeError(f"{path} holds a {type(loaded).__name__}, but kind={kind.__name__}.")
    return loaded


@registry.reader("wrapper")
def _load_wrapper(
    contents: dict[str, Any], tensors: dict[str, Tensor], model: Any, functions: dict[str, Any]
) -> Wrapper:
    """Open a file that holds one wrapper, or one nest."""
    models = model if isinstance(model, Sequence | nn.ModuleList) else [model]
    if any(isinstance(member, Wrapper) for member in models):
        raise WrongTypeError("load builds the wrappers itself. Pass the model that the innermost one was given.")
    return stored.rebuild(contents, tensors, model, functions)


@registry.reader("heads")
def _load_heads(
    contents: dict[str, Any], tensors: dict[str, Tensor], model: Any, functions: dict[str, Any]
) -> MultiHead:
    """Open a file that holds a wrapper for each head."""
    folders, head_functions = by_folder(tensors), options_by_head(list(contents["heads"]), functions)
    heads = {}
    for index, (name, head) in enumerate(contents["heads"].items()):
        heads[name] = _load_wrapper(head, folders[str(index)], model, head_functions[name])
    return MultiHead(heads)
