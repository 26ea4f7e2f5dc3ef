from typing import Any, Unpack

from torch import Tensor, nn

from .._curvature import CURVATURES
from .._errors import check_choice, check_integer, check_positive
from .._model.batches import Inputs
from .._model.data import Data
from .._model.task import Task
from .._output import UncertaintyOutput
from .base import Wrapper
from .fit import Fit
from .laplace_engine import Settings
from .laplace_last import LastLayerLaplace
from .options import SharedOptions


class LaplaceWrapper(Wrapper):
    """A Gaussian posterior over the last layer's weights, with covariance Σ = (Σᵢ JᵢᵀΛᵢJᵢ + δI)⁻¹.

    Args:
        model: a trained module. It is never changed.
        curvature: "kfac", "diagonal" or "full".
        layers: "last".
        prior_precision: δ as a number, "evidence", or `None` for automatic, which uses `validation` if given.
        link: how Gaussian logits become probabilities: "mc" draws them, and "probit" integrates.
        n_samples: the number of draws for "mc" and for `sample`.
        backend: "native".
        max_memory_gib: `fit` refuses a curvature that needs more.
        options: `task`, `class_dim`, `from_logits`, `noise_std`, `output_fn`, `batch_fn` and `seed`.
    """

    _free_options = ("link", "n_samples", "max_memory_gib")

    def __init__(
        self,
        model: nn.Module,
        *,
        curvature: str = "kfac",
        layers: str = "last",
        prior_precision: float | str | None = None,
        link: str = "mc",
        n_samples: int = 100,
        backend: str = "native",
        max_memory_gib: float = 8.0,
        **options: Unpack[SharedOptions],
    ):
        check_choice("curvature", curvature, CURVATURES)
        check_choice("layers", layers, ["last"])
        check_choice("link", link, ["mc", "probit"])
        check_choice("backend", backend, ["native"])
        if isinstance(prior_precision, str):
            check_choice("prior_precision", prior_precision, ["evidence"])
        elif prior_precision is not None:
            prior_precision = check_positive("prior_precision", prior_precision)
        own: dict[str, Any] = {
            "curvature": curvature,
            "layers": layers,
            "prior_precision": prior_precision,
            "link": link,
            "n_samples": check_integer("n_samples", n_samples, minimum=2),
            "backend": backend,
            "max_memory_gib": check_positive("max_memory_gib", max_memory_gib),
        }
        super().__init__(model, own, options)
        self._last = LastLayerLaplace(model, self._runner, Settings(**own, seed=self.seed))

    @property
    def prior_precision_(self) -> Tensor:
        """The δ that `fit` used for each row of the last layer's weight. Rows differ only in regression."""
        return self._required_fit().tensors["precision"].clone()

    def covariance(self, *args: Any, **kwargs: Any) -> Tensor:
        """J Σ Jᵀ for each row, token or pixel: (..., outputs, outputs)."""
        inputs = Inputs(args, kwargs)
        with self._calling(inputs):
            return self._last.covariance(inputs, self._current_fit(inputs))

    def _learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        return self._last.learn(task, data, validation, self._given_noise(task))

    def _decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        return self._last.decompose(inputs, fit)

    def _sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        return self._last.sample(inputs, fit)
