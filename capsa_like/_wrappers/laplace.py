from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from torch import Tensor, nn

from .._curvature import CURVATURES
from .._errors import NoFastRule, NotFittedError, OptionError, check_choice, check_integer, check_positive
from .._model.batches import Inputs
from .._model.data import Data
from .._model.ends import find_ends
from .._model.task import Task
from .._output import UncertaintyOutput
from .._tracing.selection import members, parameters_of
from .base import Wrapper
from .fit import Fit
from .laplace_engine import Engine, Prior, Settings, table
from .laplace_last import LastLayerLaplace
from .laplace_network import NetworkLaplace
from .options import SharedOptions


class LaplaceWrapper(Wrapper):
    """A Gaussian posterior over the model's weights, with covariance Σ = (Σᵢ JᵢᵀΛᵢJᵢ + δI)⁻¹.

    Args:
        model: a trained module. It is never changed.
        curvature: "kfac", "ekfac", "diagonal" or "full".
        layers: "last", "all", or a list of module names. Frozen parameters are left out, unless all of a layer's are.
        prior_precision: δ as a number, a dict of numbers by module name, "evidence", "evidence_per_layer", or `None`
            for automatic, which uses `validation` if given.
        link: how Gaussian logits become probabilities: "mc" draws them, and "probit" integrates.
        n_samples: the number of draws for "mc" and for `sample`.
        backend: what sums the curvature: "native" or "backpack".
        max_memory_gib: `fit` refuses a curvature that needs more.
        options: `task`, `class_dim`, `from_logits`, `noise_std`, `output_fn`, `batch_fn` and `seed`.
    """

    _free_options = ("link", "n_samples", "max_memory_gib")

    def __init__(
        self,
        model: nn.Module,
        *,
        curvature: str = "kfac",
        layers: str | Sequence[str] = "last",
        prior_precision: float | str | Mapping[str, float] | None = None,
        link: str = "mc",
        n_samples: int = 100,
        backend: str = "native",
        max_memory_gib: float = 8.0,
        **options: Unpack[SharedOptions],
    ):
        check_choice("curvature", curvature, CURVATURES)
        check_choice("link", link, ["mc", "probit"])
        check_choice("backend", backend, ["native", "backpack"])
        own: dict[str, Any] = {
            "curvature": curvature,
            "layers": _checked_layers(layers),
            "prior_precision": _checked_prior(prior_precision, layers),
            "link": link,
            "n_samples": check_integer("n_samples", n_samples, minimum=2),
            "backend": backend,
            "max_memory_gib": check_positive("max_memory_gib", max_memory_gib),
        }
        super().__init__(model, own, options)
        for names in (self.layers, self.prior_precision):
            if isinstance(names, list | dict):
                members(model, names)
        settings = Settings(**own, seed=self.seed)
        self._last = LastLayerLaplace(model, self._runner, settings)
        self._network = NetworkLaplace(model, self._runner, settings)

    @property
    def prior_precision_(self) -> Tensor:
        """The δ that `fit` used for each line of `summary`, or for each row of a linear last layer's weight."""
        return self._required_fit().tensors["precision"].clone()

    @property
    def log_evidence_(self) -> float:
        """The Laplace estimate of the training data's log marginal likelihood, under the prior that `fit` used."""
        facts = self._required_fit().facts
        if "log_evidence" not in facts:
            raise NotFittedError("This fit was saved without its log evidence. Call .fit again.")
        return facts["log_evidence"]

    def summary(self) -> str:
        """A table of the parameter groups, with each one's structure, memory and prior, and of what is held fixed."""
        fit = self._required_fit()
        return table(self._engine(fit).groups(fit), {name: p.numel() for name, p in parameters_of(self.model).items()})

    def covariance(self, *args: Any, **kwargs: Any) -> Tensor:
        """J Σ Jᵀ for each row, token or pixel: (..., outputs, outputs)."""
        inputs = Inputs(args, kwargs)
        with self._calling(inputs) as fit:
            return self._engine(fit).covariance(inputs, fit)

    def _engine(self, fit: Fit) -> Engine:
        return self._network if "factors" in fit.facts else self._last

    def _learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        arguments = task, data, validation, self._given_noise(task)
        if self.curvature == "ekfac":
            data.require_passes()
        if self.layers != "last":
            return self._network.learn(*arguments)
        try:
            if self.backend == "native":
                return self._last.learn(*arguments)
            names = find_ends(self.model, self._runner, data.preview()[0].inputs).parameters
        except NoFastRule as error:
            names = error.parameters
        return self._network.learn_on(names, *arguments)

    def _decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        return self._engine(fit).decompose(inputs, fit)

    def _sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        return self._engine(fit).sample(inputs, fit)


def _checked_layers(layers: Any) -> str | list[str]:
    if isinstance(layers, str) and layers in ("last", "all"):
        return layers
    if not isinstance(layers, list | tuple) or not layers or not all(isinstance(name, str) for name in layers):
        raise OptionError(f"layers={layers!r} is not valid. Use 'last', 'all', or a list of module names.")
    return list(layers)


def _checked_prior(prior: Any, layers: Any) -> Prior:
    if isinstance(prior, str):
        check_choice("prior_precision", prior, ["evidence", "evidence_per_layer"])
    if prior is None or isinstance(prior, str):
        return prior
    if not isinstance(prior, Mapping):
        return check_positive("prior_precision", prior)
    if layers == "last":
        raise OptionError("A prior_precision for each layer needs layers='all' or a list. For 'last', pass a number.")
    return {name: check_positive(f"prior_precision[{name!r}]", value) for name, value in prior.items()}
