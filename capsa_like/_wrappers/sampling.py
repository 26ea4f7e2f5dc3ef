"""The base of a user's own wrapper."""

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
from .._runtime.randomness import derive, seeded_globals
from .._runtime.torch_private import tree_leaves
from .._sampling.custom import STATE, Sampled, TrainingBatch, first_difference
from .base import Wrapper
from .nest import POST_HOC, SHARED, Level, SharedOptions, given_options
from .stored import Node

_OURS = {*vars(nn.Module()), "_arguments", "_estimator", "_building", "_compiled_call_impl"}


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
            cls.__init__ = _recording(cls.__init__)  # type: ignore[method-assign]

    def __init__(self, model: nn.Module, **options: Unpack[SharedOptions]):
        kind, calls = type(self), vars(self).get("_building", [])
        if kind.draws is SamplingWrapper.draws:
            raise WrongTypeError(f"{kind.__name__} needs a method draws(self, model, generator, *inputs).")
        learns = kind.learn is not SamplingWrapper.learn
        needs = replace(self.needs or Needs(passes=1 + learns), data=learns)
        own = {name: value for call in calls for name, value in call.items() if name not in (*SHARED, *options)}
        super().__init__(model, Level(POST_HOC, kind.__name__, own, functools.partial(Sampled, self, needs)), options)
        if calls:  # a constructor may set options itself, and would then not take them
            shared: Any = {name: value for name, value in calls[0].items() if name in SHARED and value is not None}
            self._arguments = {name: calls[0][name] for name in own if name in calls[0]} | given_options({}, {}, shared)

    def draws(self, model: nn.Module, generator: torch.Generator, *args: Any, **kwargs: Any) -> Iterable[Any]:
        """Yields two or more outputs, each as the model returns it for all rows of these inputs.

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
        """Returns tensors by name, which the fit keeps and `draws` finds in `self.state`.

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

    def _attributes(self) -> dict[str, Any]:
        """Those that the user's code has set."""
        own = {name: value for name, value in vars(self).items() if name not in _OURS}
        return own | dict(self.named_buffers(recurse=False)) | dict(self.named_parameters(recurse=False))

    def _attribute_marks(self) -> dict[str, Any]:
        def mark(leaf: Any) -> Any:
            plain = leaf is None or isinstance(leaf, int | float | str)
            return digest([leaf]) if isinstance(leaf, Tensor) else repr(leaf) if plain else type(leaf).__name__

        return {name: list(map(mark, tree_leaves(value))) for name, value in self._attributes().items()}

    def _stored_form(self) -> Node:
        """A file holds only the constructor's arguments, so it must make the rest again."""
        with seeded_globals(derive(self.seed, "again"), self._estimator.method.device):
            again = type(self)(self.model, **self._arguments)
        if changed := first_difference(self._attribute_marks(), again._attribute_marks()):
            raise OptionError(
                f"{type(self).__name__} cannot be saved: its {changed} is not what its constructor makes again from "
                "the same arguments. Pass that value as an argument, or return it from learn."
            )
        return super()._stored_form()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"attributes": self._attributes()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for name, value in state["attributes"].items():
            nn.Module.__setattr__(self, name, value)

    @classmethod
    def _stored_class(cls) -> Any:
        return cls


def _recording(constructor: Callable[..., None]) -> Callable[..., None]:
    """While constructors run, `_building` holds the options that each was given, from the outermost in."""
    signature = inspect.signature(constructor)

    @functools.wraps(constructor)
    def construct(self: SamplingWrapper, *args: Any, **kwargs: Any) -> None:
        bound = signature.bind(self, *args, **kwargs)
        passed: dict[str, Any] = {}
        bound.apply_defaults()
        for name, value in list(bound.arguments.items())[2:]:
            kind = signature.parameters[name].kind
            if kind is not inspect.Parameter.VAR_POSITIONAL:
                passed |= value if kind is inspect.Parameter.VAR_KEYWORD else {name: value}
        (calls := vars(self).setdefault("_building", [])).append(passed)
        try:
            constructor(self, *args, **kwargs)
        finally:
            if calls[0] is passed:
                del vars(self)["_building"]

    return construct
