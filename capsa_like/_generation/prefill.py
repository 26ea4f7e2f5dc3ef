"""Read the prompts once for an answer and all its samples."""

import copy
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from .._model.inputs import Inputs
from .._model.snapshot import Snapshot
from .._runtime.torch_private import intercept, release
from .language_model import LanguageModel


class Prefill:
    """Keeps what the encoder, or a causal model's first step, returned, with its cache. The prompts must not change."""

    def __init__(self, model: LanguageModel):
        self._module = model.core if model.is_causal else model.core.get_encoder()
        self._kept: tuple[Any, Any] | None = None
        self._is_replayable = True

    @contextmanager
    def shared(self) -> Iterator[None]:
        """Around one run of `generate`."""
        intercept(self._module, self._first_call)
        try:
            yield
        finally:
            release(self._module)

    def _first_call(self, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Beams have more rows than samples do, so those two do not share it."""
        release(self._module)
        shapes = [tensor.shape for tensor in Inputs(args, kwargs).tensors]
        if not self._is_replayable:
            return call(*args, **kwargs)
        if self._kept is None or self._kept[0] != shapes:
            modules = Snapshot(self._module)
            output = call(*args, **kwargs)
            # The output must be all that the call leaves behind. RecurrentGemma keeps its state in its modules.
            self._is_replayable = modules.holds() and (_has_cache(output) or not _has_cache(kwargs))
            if not self._is_replayable:
                return output
            self._kept = shapes, output
        return copy.deepcopy(self._kept[1])


def _has_cache(values: Any) -> bool:
    each = values.values() if isinstance(values, Mapping) else values
    return any(type(value).__name__.endswith("Cache") for value in each)
