"""The interface of a method, what it needs of `fit`, and the passes over labelled data that any method may make."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._autodiff.last_layer import LastLayerSpec
from .._data.checks import OutputChecks, Residuals
from .._data.data import Data
from .._data.inspection import InspectedBatches
from .._data.targets import require_finite
from .._errors import DataError, OptionError
from .._kernel.output import UncertaintyOutput, concatenate
from .._likelihoods.criteria import LossSpec
from .._likelihoods.noise import fit_noise, squared_residuals, tune_loss
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.parameters import placement
from .._model.run import Runner
from .._model.task import Task, infer_task
from .._runtime import budgets
from .._runtime.randomness import StridedSample
from .fit import Fit, FitResult
from .predictive import Mixture, RowGroup, flat_result, group_results


@dataclass(frozen=True)
class Needs:
    """What a method asks of `fit`, which refuses data that falls short before it does any work.

    Set one as `needs` on your [`SamplingWrapper`][capsa_like.extend.SamplingWrapper].

    Attributes:
        data: whether there is anything to learn besides the task and a regression's noise. If not, a call needs no
            `fit`. A `SamplingWrapper` sets this itself, by whether it has a `learn`.
        targets: whether the training data must have targets.
        validation: whether `fit` must be given held-out data.
        passes: how often the training data is read. With more than one, a generator will not do.

    Example:
        ```python
        class ScaledJitter(capsa_like.extend.SamplingWrapper):
            needs = capsa_like.extend.Needs(targets=False)

            def learn(self, model, generator, data):
                return {"std": torch.cat([batch.args[0] for batch in data]).std(0)}

            def draws(self, model, generator, x):
                for noise in torch.randn(20, x.shape[1], generator=generator, device=x.device):
                    yield model(x + 0.1 * self.state["std"] * noise)

        print(ScaledJitter(model).fit(x)(x_new[:4]).epistemic)
        ```
    """

    data: bool = True
    targets: bool = True
    validation: bool = False
    passes: int = 1

    def __or__(self, other: "Needs") -> "Needs":
        return Needs(**{name: max(need, getattr(other, name)) for name, need in vars(self).items()})

    def require(self, wrapper_name: str, data: Data, validation: Data | None) -> None:
        """Refuse data that falls short of these needs."""
        if self.validation and validation is None:
            raise DataError(f"{wrapper_name} learns from held-out data. Pass it to fit as validation=(x, y).")
        if self.passes > 1:
            data.require_repeatable()
        if self.targets:
            data.preview()[0].required_targets()


NOTHING_NEEDED = Needs(data=False, targets=False)


class Method:
    """A way to turn one model into a distribution over its outputs, such as Laplace or an ensemble.

    A subclass supplies `fit`, `predictive` and `sample`. It keeps only caches: all that it learns is in the `Fit`.
    """

    needs = Needs()
    assumes_noise = False
    """Whether its posterior depends on the regression noise, so that it is fitted again if that is corrected."""
    has_members = False
    """Whether its draws are separately trained models, rather than perturbations of the user's."""

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        """`options` has the wrapper's checked options, with its nest's "loss_spec", "copies" and "exports_vmap"."""
        self.model, self.options = model, options
        self.loss_spec: LossSpec = options["loss_spec"]
        self.runner = Runner(
            options["output_fn"],
            self.loss_spec.from_logits,
            model,
            options["copies"],
            options["exports_vmap"],
            self.loss_spec.is_embedding,
        )
        self.seed: int = options["seed"]

    def fit(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> FitResult:
        """Learn from the data. `noise` is a regression's variance, (C,), or `None` if the method must estimate it."""
        raise NotImplementedError

    def fit_few_rows(self, fit: Fit, data: Data, n_targets: int) -> Fit | None:
        """Return a fit for a regression that has memorised its `n_targets` targets, or `None` to keep `fit`."""
        return None

    def last_layer(self, fit: Fit) -> LastLayerSpec | None:
        """Return the last layer if the method varies no other. A call then runs the model just once."""
        return None

    def prior_precision(self, fit: Fit) -> Tensor:
        """Return the prior's precision δ for each group of weights, in a method that has a prior."""
        raise NotImplementedError

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup | Mixture]:
        """Yield the distribution over the outputs, for one group of rows after another."""
        raise NotImplementedError

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        """Return draws of the outputs in the model's own shape, after an axis for each source."""
        raise NotImplementedError

    def decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        """Return the result without any stage."""
        return concatenate(list(group_results(self.predictive(inputs, fit), fit.task, fit.required_noise())))

    def exposes_features(self, fit: Fit) -> bool:
        """Whether a call runs the model once and yields its `layer_outputs`, so that stages need no extra pass."""
        return False

    def allows_second_order(self, fit: Fit) -> bool:
        """Whether the second-order formula may split its Gaussian logits. Such a method also `exposes_features`."""
        return False

    def require_exportable(self, fit: Fit) -> None:
        """Raise if a call cannot be traced."""

    def needs_fit(self) -> bool:
        """Whether a call is impossible before `fit`."""
        return self.needs.data

    def without_fit(self, inputs: Inputs) -> Fit | None:
        """Return the fit to use before any `fit`, if the method can do without one."""
        return None

    def trained_model(self, fit: Fit) -> nn.Module:
        """Return a model whose weights were trained on the data: the user's, or a member."""
        return self.models[0]

    @property
    def models(self) -> list[nn.Module]:
        """The user's models: one, or the members of a list."""
        return [self.model]

    @property
    def device(self) -> torch.device:
        return placement(self.models[0])[0]

    def infer_task(self, batches: InspectedBatches) -> Task:
        """Infer the task from the first batches. A method that refits need not have outputs that match the targets."""
        task = infer_task(self.models[0], batches, self.loss_spec, self.options["class_dim"])
        return replace(task, is_guessed=False) if self.refits and task.likelihood.in_target_units else task

    @property
    def refits(self) -> bool:
        """Whether its draws are fitted to the targets, so that the model's outputs need not match them."""
        return False

    @property
    def trains(self) -> bool:
        """Whether it needs the training data, so that `fit` refuses held-out rows alone."""
        return self.refits

    def stated_noise(self, task: Task) -> Tensor | None:
        """Return the variance of each output that `noise_std` states, if it is set."""
        if self.options["noise_std"] is None:
            return None
        std = torch.tensor(self.options["noise_std"], dtype=torch.float64, device=self.device)
        if std.numel() not in (1, task.n_outputs):
            raise OptionError(
                f"noise_std has {std.numel()} values, but the model has {task.n_outputs} outputs. "
                "Pass one value, or one for each output."
            )
        return std.square().expand(task.n_outputs)


def check_data(method: Method, task: Task, data: Data) -> Residuals:
    """Run the bare models over the data to look for mistakes, and return their residuals."""
    checks = OutputChecks(task, data)
    data.split_for(method.models[0], method.runner)
    for batch in data:
        for returned in method.runner.run_each(map(functional_copy, method.models), batch.inputs):
            checks.add(batch, task.read(returned))
    return checks.finish()


def estimate_noise(method: Method, fit: Fit, data: Data) -> tuple[Fit, Residuals]:
    """Return the fit with the regression noise estimated on this data, and the residuals of that pass."""
    squared, epistemic, residuals = residuals_and_epistemic(method, fit, data)
    return replace(fit, noise=fit_noise(squared, epistemic)), residuals


def residuals_and_epistemic(method: Method, fit: Fit, data: Data) -> tuple[Tensor, Tensor, Residuals]:
    """Return the method's squared residuals and its `epistemic`, both (P, C), and the pass's `Residuals`."""
    task, noiseless, parts = fit.task, torch.zeros((), device=method.device), []
    bare_model, checks = functional_copy(method.models[0]), OutputChecks(task, data)
    data.split_for(method.models[0], method.runner)
    for batch in data:
        reading = task.read(method.runner(bare_model, batch.inputs))
        out = concatenate([flat_result(group, task, noiseless)[1] for group in method.predictive(batch.inputs, fit)])
        require_finite("model's outputs", batch, out.prediction)
        targets, keep = checks.add(batch, reading, out.prediction)
        parts.append(torch.stack([out.prediction[keep], targets[keep], out.epistemic[keep]]))
    residuals = checks.finish()
    prediction, target, variance = torch.cat(data.ranks.gather_lists("the residuals", parts), 1)
    return squared_residuals(prediction, target), variance, residuals


def with_tuned_loss(method: Method, task: Task, data: Data, *, local: bool) -> Task:
    """Return the task with its loss scaled and smoothed, for a method that takes the loss's curvature.

    If `prior_precision` is a number, a smooth loss is not scaled. `local` is that of `Tuning`.
    """
    rescale, loss = not isinstance(method.options["prior_precision"], float | dict), task.loss
    if task.tuning is not None or (loss.smooth and not (rescale and loss.scale_is_arbitrary)):
        return task
    if not data.is_repeatable:
        raise DataError(
            f"Finding the scale of this loss takes a pass of its own, but the {data.name} can be read only once. "
            "Pass a DataLoader, a Dataset or a list of batches."
        )
    bare_model, checks = functional_copy(method.model), OutputChecks(task, data)
    sample = StridedSample(budgets.LOSS_SAMPLE)
    data.split_for(method.model, method.runner)
    for batch in data:
        reading = task.read(method.runner(bare_model, batch.inputs))
        targets, keep = checks.add(batch, reading)
        sampled = sample.choose(keep)
        sample.add(torch.stack([reading.outputs[sampled], targets[sampled]], 1))
    checks.finish()
    outputs, targets = torch.cat(data.ranks.gather_lists("the loss's sample", sample.parts)).double().unbind(1)
    tuning = tune_loss(loss, task.likelihood, outputs, targets, rescale=rescale, local=local)
    return replace(task, tuning=data.ranks.from_rank_zero("the loss's scale", tuning))
