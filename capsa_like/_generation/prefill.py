"""Read the prompts once for an answer and all its samples."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from .._model.inputs import Inputs
from .._runtime.torch_private import intercept, release
from .language_model import LanguageModel


class Prefill:
    """Keeps what the encoder, or a causal model's first step, returned, with its cache. The prompts must not change."""

    def __init__(self, model: LanguageModel):
        self._module = model.core if model.is_causal else model.core.get_encoder()
        self._kept: tuple[Any, Any] | None = None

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
        if self._kept is None or self._kept[0] != shapes:
            self._kept = shapes, call(*args, **kwargs)
        return copy.deepcopy(self._kept[1])
