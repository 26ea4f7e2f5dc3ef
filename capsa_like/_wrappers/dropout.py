from typing import Unpack

from torch import nn

from .._dropout.method import Dropout
from .._errors import OptionError, check_integer, check_positive
from .base import Wrapper
from .nest import POST_HOC, Level
from .options import SharedOptions


class DropoutWrapper(Wrapper):
    """Monte Carlo dropout: the model's own dropout turned on, and nothing else. Only regression needs a `fit`.

    Args:
        model: a trained module, which is never changed, or a wrapper that has trained members.
        n_samples: the number of draws.
        p: for a model without dropout, the rate of one added before its last layer.
        options: those of every wrapper, such as `task`, `loss`, `output_fn` and `seed`.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        n_samples: int = 100,
        p: float | None = None,
        **options: Unpack[SharedOptions],
    ):
        if p is not None and (p := check_positive("p", p)) >= 1:
            raise OptionError(f"p is the share of features to drop, so it must be below 1, but it is {p}.")
        own = {"n_samples": check_integer("n_samples", n_samples, minimum=2), "p": p}
        super().__init__(model, Level(POST_HOC, "DropoutWrapper", own, Dropout), options)
