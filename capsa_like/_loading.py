"""Open what any `save` wrote. A file names only the classes listed here, so loading runs no code of its own."""

from typing import Any

from . import _files
from ._decisions.datamodel import Datamodel
from ._decisions.rules import AbstentionRule, ConformalRule, NoveltyRule
from ._errors import WrongTypeError
from ._wrappers import stored
from ._wrappers.bootstrap import BootstrapWrapper
from ._wrappers.dropout import DropoutWrapper
from ._wrappers.ensemble import EnsembleWrapper
from ._wrappers.laplace import LaplaceWrapper

_WRAPPERS = {kind.__name__: kind for kind in (BootstrapWrapper, DropoutWrapper, EnsembleWrapper, LaplaceWrapper)}
_RULES: dict[str, Any] = {kind.__name__: kind for kind in (AbstentionRule, ConformalRule, NoveltyRule)}


def load(path: _files.FilePath, model: Any = None, **callables: Any) -> Any:
    """The wrapper, rule or datamodel that was saved at `path`.

    Args:
        path: a file that `save` wrote.
        model: for a wrapper, the model or the list of models that the innermost wrapper was given.
        callables: `output_fn` if the wrapper had one. `batch_fn` and `train_fn` may be left out until they are needed.
    """
    contents, tensors = _files.read(path)
    if "wrapper" in contents:
        return stored.rebuild(contents, tensors, model, callables, _WRAPPERS)
    if callables:
        raise WrongTypeError(f"{path} holds no wrapper, so it takes no {next(iter(callables))}.")
    if "rule" not in contents:
        return Datamodel(**tensors)
    rule = _RULES[contents["rule"]](**contents["options"])
    rule._fitted = contents["kind"], float(tensors["threshold"])
    rule._margin, rule._origin = contents.get("margin", 0.0), contents.get("origin")
    return rule
