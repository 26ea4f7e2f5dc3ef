"""The base class of a user's own wrapper.

A subclass is saved as the arguments of its constructor, so those are recorded, and any other attribute is checked.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, ClassVar, Unpack

import torch
from torch import Tensor, nn

from .._core.method import Needs
from .._errors import ModelError, OptionError, WrongTypeError
from .._runtime.files import digest
from .._runtime.randomness import derive_seed, seeded_globals
from .._runtime.torch_private import tree_leaves
from .._sampling.custom import STATE, CustomMethod, TrainingBatch, first_difference
from .base import Wrapper
from .nest import POST_HOC, SHARED, Level, SharedOptions, given_options
from .stored import Node

_LIBRARY_ATTRIBUTES = {*vars(nn.Module()), "_arguments", "_estimator", "_building", "_compiled_call_impl"}


class SamplingWrapper(Wrapper):
    """The base of your own method. Supply `draws`, and `learn` if it learns from the training data.

    It then fits, predicts, nests, compares, acquires, saves and loads as the other wrappers do. A constructor of your
    own takes the model, its own options by name, and `**options` to pass on. Its arguments are saved with the wrapper.

    Args:
        model: a trained module, which is never changed, or a wrapper that has trained members.
        options: those of every [`Wrapper`][capsa_like.Wrapper], such as `task`, `loss`, `output_fn` and `seed`.

    Example:
        ```python
        class Jitter(capsa_like.extend.SamplingWrapper):
            def draws(self, model, generator, x):
                for _ in range(20):
                    yield model(x + 0.1 * torch.randn(x.shape[1:], generator=generator, device=x.device))

        print(Jitter(model)(x_new[:4]).components["jitter"])
        ```
    """

    source: ClassVar[str]
    """The key in a result's `components`. It is the class's name in lower case, unless that sets another."""
    needs: ClassVar[Needs | None] = None
    """What `fit` must be given. `None` is labelled data that can be read many times, or nothing without a `learn`."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.source = vars(cls).get("source", cls.__name__.lower())
        if "__init__" in vars(cls):
            cls.__init__ = _recording_arguments(cls.__init__)  # type: ignore[method-assign]

    def __init__(self, model: nn.Module, **options: Unpack[SharedOptions]):
        cls = type(self)
        if cls.draws is SamplingWrapper.draws:
            raise WrongTypeError(f"{cls.__name__} needs a method draws(self, model, generator, *inputs).")
        learns = cls.learn is not SamplingWrapper.learn
        needs = replace(self.needs or Needs(passes=2 if learns else 1), data=learns)
        calls = vars(self).get("_building", [])  # the arguments of the subclasses' constructors, outermost first
        settings = {name: value for call in calls for name, value in call.items() if name not in (*SHARED, *options)}
        level = Level(POST_HOC, cls.__name__, settings, functools.partial(CustomMethod, self, needs))
        super().__init__(model, level, options)
        if calls:  # save only what the outermost constructor takes, since it may set other options itself
            outermost = calls[0]
            shared: Any = {name: value for name, value in outermost.items() if name in SHARED and value is not None}
            self._arguments = {name: outermost[name] for name in settings if name in outermost}
            self._arguments |= given_options({}, {}, shared)

    def draws(self, model: nn.Module, generator: torch.Generator, *args: Any, **kwargs: Any) -> Iterable[Any]:
        """Yield two or more outputs, each as the model returns it for all rows of these inputs.

        Args:
            model: a copy of the user's module in eval mode, for this call alone. It may be written to.
            generator: on the model's device, in the same state in every call. Draw all randomness from it, and the same
                numbers for every row, so that a row's result does not depend on its batch.
            args: the call's positional arguments.
            kwargs: its keyword arguments.
        """
        raise NotImplementedError

    def learn(
        self, model: nn.Module, generator: torch.Generator, data: Iterable[TrainingBatch]
    ) -> Mapping[str, Tensor]:
        """Return tensors by name, which the fit keeps and `draws` finds in `self.state`.

        Args:
            model: a copy of the user's module in eval mode, to train as you like.
            generator: on the model's device.
            data: each loop over it is one shuffled epoch. `batch.loss(model)` is a batch's mean loss.
        """
        return {}

    @property
    def state(self) -> dict[str, Tensor]:
        """Inside `draws`, what `learn` returned for this model, on its device and in its floating type."""
        if (state := STATE.get(None)) is None:
            raise ModelError("state can be read only inside draws, since each member of a nest has its own.")
        return state

    def _user_attributes(self) -> dict[str, Any]:
        """Return the attributes, buffers and parameters that the user's code has set."""
        plain = {name: value for name, value in vars(self).items() if name not in _LIBRARY_ATTRIBUTES}
        return plain | dict(self.named_buffers(recurse=False)) | dict(self.named_parameters(recurse=False))

    def _attribute_digests(self) -> dict[str, Any]:
        """Return a stand-in for each of the user's attributes, by which a change to it shows."""

        def summary(leaf: Any) -> str:
            if isinstance(leaf, Tensor):
                return digest([leaf])
            return repr(leaf) if leaf is None or isinstance(leaf, int | float | str) else type(leaf).__name__

        return {name: list(map(summary, tree_leaves(value))) for name, value in self._user_attributes().items()}

    def _stored_form(self) -> Node:
        """Raise unless the constructor rebuilds every attribute, since a file holds only its arguments."""
        with seeded_globals(derive_seed(self.seed, "again"), self._estimator.method.device):
            rebuilt = type(self)(self.model, **self._arguments)
        if changed := first_difference(self._attribute_digests(), rebuilt._attribute_digests()):
            raise OptionError(
                f"{type(self).__name__} cannot be saved: its {changed} is not what its constructor makes again from "
                "the same arguments. Pass that value as an argument, or return it from learn."
            )
        return super()._stored_form()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"attributes": self._user_attributes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, value in state["attributes"].items():
            nn.Module.__setattr__(self, name, value)

    @classmethod
    def _stored_class(cls) -> Any:
        return cls


def _recording_arguments(constructor: Callable[..., None]) -> Callable[..., None]:
    """Wrap a constructor, so that while it runs, `_building` holds its arguments after the model."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def construct(self: SamplingWrapper, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()
        passed: dict[str, Any] = {}
        for name, value in list(bound.arguments.items())[2:]:
            kind = signature.parameters[name].kind
            if kind is inspect.Parameter.VAR_KEYWORD:
                passed |= value
            elif kind is not inspect.Parameter.VAR_POSITIONAL:
                passed[name] = value
        calls = vars(self).setdefault("_building", [])
        calls.append(passed)
        try:
            constructor(self, *args, **kwargs)
        finally:
            if calls[0] is passed:
                del vars(self)["_building"]

    return construct
