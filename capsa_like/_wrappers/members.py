"""The public wrappers that sample: the bootstrap, the ensemble and dropout."""

from collections.abc import Sequence
from os import PathLike
from typing import Any, Literal, Unpack

import torch
from torch import Tensor, nn

from .._core.method import Method
from .._errors import NotFittedError, OptionError, WrongTypeError, check_choice, check_integer, check_positive
from .._laplace.curvatures import CURVATURES
from .._model.parameters import parameters_by_layer
from .._runtime.randomness import WEIGHT_SAMPLERS, dataset_weights
from .._sampling.dropout import Dropout
from .._sampling.head_bootstrap import HeadBootstrap
from .._sampling.influence import Influence
from .._sampling.training_job import TrainFn
from .base import Wrapper
from .nest import (
    POST_HOC,
    RESAMPLING,
    SEEDS,
    TRAINING,
    CurvatureName,
    Init,
    Layers,
    Level,
    SharedOptions,
    checked_layers,
)

_DEFAULT_MEMBERS = {"head": 32, "retrain": 5, "influence": 100}
_POST_HOC_METHODS: dict[str, type[Method]] = {"head": HeadBootstrap, "influence": Influence}


class BootstrapWrapper(Wrapper):
    """Uncertainty from how the fit would change with other training data.

    Each member fits the training data under its own random example weights. `init`, `epochs`, `lr`, `checkpoint_dir`
    and `train_fn` are for `method="retrain"` only.

    Args:
        model: a trained module, which is never changed, or another wrapper.
        method: "head" refits the last layer, "retrain" trains the whole model again, and "influence" takes one Newton
            step in `layers`.
        n_members: `None` means 32 for "head", 5 for "retrain" and 100 for "influence".
        weights: "dirichlet", or "multinomial" for the counts of resampling with replacement.
        layers: for "influence": "last", "all", or a list of module names.
        prior_precision: the strength δ of a Gaussian prior, for "head" and "influence". `None` is automatic, and may
            improve between releases. 0 is plain maximum likelihood.
        curvature: for "influence": "full", "ekfac", "kfac", "diagonal" or "lowrank". `None` chooses by size.
        max_memory_gib: "head" and "influence" refuse a `fit` that needs more.
        init: "fresh" (the default) draws new initial weights, and "trained" starts from the model's.
        epochs: passes over the data for each member. `fit` finds this and `lr` if neither is given. It is 10 if only
            `lr` is.
        lr: Adam's learning rate. It is 0.001 if only `epochs` is given.
        checkpoint_dir: a folder that keeps each finished member, so that a later `fit` trains only the missing ones.
        train_fn: `train_fn(member, loader)` trains one member in place, instead of the built-in trainer. The loader
            repeats examples by their weights, so your loss needs none.
        options: those of every [`Wrapper`][capsa_like.Wrapper], such as `task`, `loss`, `output_fn` and `seed`.

    Example:
        ```python
        bootstrap = capsa_like.BootstrapWrapper(model, n_members=8).fit(x, y)
        print(bootstrap(x_new[:4]).epistemic, bootstrap.example_weights_.shape)
        ```

    References:
        Jain and Bates, Frequentist Validity of Epistemic Uncertainty Estimators.

        Rubin (1981), The Bayesian Bootstrap.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        method: Literal["head", "retrain", "influence"] = "head",
        n_members: int | None = None,
        weights: Literal["dirichlet", "multinomial"] = "dirichlet",
        layers: Layers = "last",
        prior_precision: float | None = None,
        curvature: CurvatureName | None = None,
        max_memory_gib: float = 8.0,
        init: Init | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        checkpoint_dir: str | PathLike[str] | None = None,
        train_fn: TrainFn | None = None,
        **options: Unpack[SharedOptions],
    ):
        check_choice("method", method, _DEFAULT_MEMBERS)
        check_choice("weights", weights, WEIGHT_SAMPLERS)
        if curvature is not None:
            check_choice("curvature", curvature, CURVATURES)
        if prior_precision is not None:
            prior_precision = check_positive("prior_precision", prior_precision, or_zero=True)
        n_members = _DEFAULT_MEMBERS[method] if n_members is None else n_members
        settings: dict[str, Any] = {
            "method": method,
            "n_members": check_integer("n_members", n_members, minimum=2),
            "weights": weights,
            "layers": checked_layers(layers),
            "prior_precision": prior_precision,
            "curvature": curvature,
            "max_memory_gib": check_positive("max_memory_gib", max_memory_gib),
        }
        training = {"init": init, "epochs": epochs, "lr": lr, "checkpoint_dir": checkpoint_dir, "train_fn": train_fn}
        _require_method(method, ["influence"], layers=None if layers == "last" else layers, curvature=curvature)
        _require_method(method, ["head", "influence"], prior_precision=prior_precision)
        _require_method(method, ["retrain"], **training)
        slot = RESAMPLING if method == "retrain" else POST_HOC
        name = f'BootstrapWrapper(method="{method}")'
        level = Level(slot, name, settings, _POST_HOC_METHODS.get(method), resamples=True)
        super().__init__(model, level, options, training)
        if isinstance(self.layers, list):
            for member in self._estimator.method.models:
                parameters_by_layer(member, self.layers)  # raises if a layer does not exist

    @property
    def prior_precision_(self) -> Tensor:
        """The δ that `fit` used for each row of the last layer's weight, or for each block of other `layers`."""
        if self.method == "retrain":
            raise OptionError('method="retrain" has no prior. Use weight decay in train_fn for one.')
        return self._estimator.for_each_member(
            self._estimator.required_fit(), lambda method, fit: method.prior_precision(fit).clone()
        )

    @property
    def example_weights_(self) -> Tensor:
        """Each member's weight for each index of the training set, (members, examples), on the CPU."""

        def weights(examples: Tensor | None, seed: int) -> Tensor:
            if examples is None:
                raise NotFittedError("This fit was saved without its examples. Call .fit again.")
            return torch.stack([dataset_weights(self.weights, examples, seed, m) for m in range(self.n_members)])

        fit = self._estimator.required_fit()
        if self.method == "retrain":
            return weights(fit.state.examples, fit.state.seed)
        return self._estimator.for_each_member(fit, lambda method, part: weights(part.state.examples, method.seed))


def _require_method(method: str, methods: list[str], **given: Any) -> None:
    """Raise if any of these options is set, and `method` is not among the `methods` that take them."""
    for name, value in given.items():
        if value is not None and method not in methods:
            wanted = " or ".join(map(repr, methods))
            raise OptionError(f"{name}={value!r} is for method={wanted}, but method={method!r}. Change one of them.")


class EnsembleWrapper(Wrapper):
    """Uncertainty from the disagreement of models that differ in their training seed.

    Args:
        model: a list of two or more trained models, which needs a `fit` only for regression noise. Or one model, whose
            architecture `fit` trains again from different seeds. That model itself is not a member.
        n_members: how many to train. `None` means 5.
        init: "fresh" (the default) draws new initial weights, and "trained" starts from the model's.
        epochs: passes over the data for each member. `fit` finds this and `lr` if neither is given. It is 10 if only
            `lr` is.
        lr: Adam's learning rate. It is 0.001 if only `epochs` is given.
        checkpoint_dir: a folder that keeps each finished member, so that a later `fit` trains only the missing ones.
        train_fn: `train_fn(member, loader)` trains one member in place, instead of the built-in trainer.
        options: those of every [`Wrapper`][capsa_like.Wrapper], such as `task`, `loss`, `output_fn` and `seed`.

    Example:
        ```python
        ensemble = capsa_like.EnsembleWrapper(model, n_members=3, epochs=15, lr=0.03).fit(x, y)
        print(ensemble(x_new[:4]).epistemic)
        ```

    References:
        Lakshminarayanan, Pritzel and Blundell (2017), Simple and Scalable Predictive Uncertainty Estimation using Deep
        Ensembles.
    """

    def __init__(
        self,
        model: nn.Module | Sequence[nn.Module],
        *,
        n_members: int | None = None,
        init: Init | None = None,
        epochs: int | None = None,
        lr: float | None = None,
        checkpoint_dir: str | PathLike[str] | None = None,
        train_fn: TrainFn | None = None,
        **options: Unpack[SharedOptions],
    ):
        training = {"init": init, "epochs": epochs, "lr": lr, "checkpoint_dir": checkpoint_dir, "train_fn": train_fn}
        if isinstance(model, Sequence) or type(model) is nn.ModuleList:
            model = _member_list(list(model))
            unused = [name for name, value in training.items() if value not in (None, TRAINING[name])]
            if n_members not in (None, len(model)):
                unused.append("n_members")
            if unused:
                raise OptionError(
                    f"{unused[0]} is for training members, but a list holds trained ones. "
                    "Leave it out, or pass one model."
                )
            n_members = len(model)
        count = 5 if n_members is None else check_integer("n_members", n_members, minimum=2)
        super().__init__(model, Level(SEEDS, "EnsembleWrapper", {"n_members": count}), options, training)


def _member_list(models: list[nn.Module]) -> nn.ModuleList:
    if wrong := [type(member).__name__ for member in models if not isinstance(member, nn.Module)]:
        raise WrongTypeError(f"Every member must be an nn.Module, but one is a {wrong[0]}.")
    if len(models) < 2:
        raise OptionError(
            f"An ensemble needs at least two members, but the list has {len(models)}. "
            "To train members, pass the model itself and call fit."
        )
    return nn.ModuleList(models)


class DropoutWrapper(Wrapper):
    """Uncertainty from Monte Carlo dropout: the model's dropout is turned on, and all else stays in eval mode.

    It needs a `fit` only to estimate a regression's noise.

    Args:
        model: a trained module, which is never changed, or a wrapper that has trained members.
        n_samples: the number of draws.
        p: for a model or a head without dropout, the rate of one that is added before its last layer. If it has
            dropout already, `p` is ignored with a warning.
        options: those of every [`Wrapper`][capsa_like.Wrapper], such as `task`, `loss`, `output_fn` and `seed`.

    Example:
        ```python
        dropout = capsa_like.DropoutWrapper(model, p=0.1, n_samples=50)
        print(dropout(x_new[:4]).epistemic)
        ```

    References:
        Gal and Ghahramani (2016), Dropout as a Bayesian Approximation: Representing Model Uncertainty in Deep Learning.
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
        settings = {"n_samples": check_integer("n_samples", n_samples, minimum=2), "p": p}
        super().__init__(model, Level(POST_HOC, "DropoutWrapper", settings, Dropout), options)
