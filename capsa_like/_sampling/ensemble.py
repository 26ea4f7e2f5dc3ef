"""Ensembles: a list of the user's models, members that `fit` trains, and a post-hoc method on each member of either.

Trained members form a grid with up to two levels: a bootstrap's resamplings, and then an ensemble's seeds. A post-hoc
method on each member is a nest. A trunk is the modules that members share.

Shapes: M members, P positions (rows, tokens or pixels), and C outputs.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from .._core.fit import Fit, FitResult
from .._core.method import NOTHING_NEEDED, Method, Needs, check_data
from .._core.predictive import Mixture
from .._core.serialization import deserialize, serialize
from .._data.data import Data
from .._data.inspection import InspectedBatches
from .._errors import DataError, ModelError
from .._model.functional_copy import require_full_weights, standalone_copy
from .._model.inputs import Inputs
from .._model.parameters import placement
from .._model.run import ModelOutput, nearly_equal
from .._model.task import FlatOutputs, Task, stack_outputs
from .._model.trials import reusable_modules
from .._model.trunk import Trunk, common_modules
from .._runtime.budgets import require_free
from .._runtime.randomness import derive_seed
from .._runtime.state import stored
from .._runtime.torch_private import has_values, is_symbolic
from .._stages.noise import correct_for_memorisation, with_mean_corrections
from .multi_pass import MemberMethod, MemberTensors, MultiPassMethod, lacks_noise, with_estimated_noise
from .train_fn import resample
from .training import train_grid
from .training_job import DEFAULT_EPOCHS, DEFAULT_LR, Job, Member, member_grid, require_trainable

MethodFactory = Callable[[nn.Module, Mapping[str, Any]], Method]
"""Builds a post-hoc method from a model and the options."""


class ListedEnsemble(MultiPassMethod):
    """An ensemble of the user's own trained models. Modules that they share run once, where that is safe."""

    sources = ("seeds",)
    first_draw_is_the_model = True
    needs = NOTHING_NEEDED
    has_members = True

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self.n_draws = len(self.models)
        self.levels = {"seeds": self.n_draws}
        self._trunks: dict[Any, list[str]] = {}  # the shared modules that a trial found safe to run once

    @property
    def models(self) -> list[nn.Module]:
        assert isinstance(self.model, nn.ModuleList)
        return list(self.model)

    def infer_task(self, seen: InspectedBatches) -> Task:
        results = [returned for returned, _ in seen[: len(self.models)]]
        _require_one_shape(results)
        outputs = [result.output for result in results if result.output.any()]  # any members may give 0 for zeros
        if any(torch.equal(*pair) for pair in itertools.combinations(outputs, 2)):
            raise ModelError(
                "Two members give the same outputs, so `epistemic` would be too small. List each model once, and load "
                "each one's weights into a module of its own."
            )
        return super().infer_task(seen)

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[FlatOutputs]:
        shared = common_modules(self.models)
        if not shared or is_symbolic(inputs.rows) or not all(map(has_values, inputs.tensors)):
            yield self._run(inputs, fit.task, Trunk([]))
            return
        key = tuple(shared), tuple(inputs.kwargs)
        # On a warm-up batch of zeros, members could agree in a trunk that they use in different ways.
        if key not in self._trunks and not _is_constant(inputs):
            with torch.no_grad():
                self._trunks[key] = reusable_modules(shared, lambda trunk: self._run(inputs, fit.task, trunk).outputs)
        yield self._run(inputs, fit.task, Trunk(self._trunks.get(key, [])))

    def _run(self, inputs: Inputs, task: Task, trunk: Trunk) -> FlatOutputs:
        """Return every model's outputs, (M, P, C)."""
        with ExitStack() as borrowed:

            def member(index: int, model: nn.Module) -> Callable[..., Any]:
                if trunk:
                    return trunk.member(model, {}, first=index == 0)
                copy = self.runner.copies.borrow(model, keeps_graph=inputs.wants_gradient)
                return borrowed.enter_context(copy).module

            results = list(self.runner.run_each(itertools.starmap(member, enumerate(self.models)), inputs))
        _require_one_shape(results)
        return stack_outputs([task.read(result) for result in results])


def _is_constant(inputs: Inputs) -> bool:
    flat = (tensor.to_dense().flatten() for tensor in inputs.tensors)
    return not any(bool((values != values[:1]).any()) for values in flat)


def _require_one_shape(results: list[ModelOutput]) -> None:
    shapes = [tuple(result.output.shape) for result in results]
    if any(shape != shapes[0] for shape in shapes):
        raise ModelError(f"Every member must return one shape, but they returned {shapes}.")


@stored("trained ensemble")
@dataclass(frozen=True)
class TrainedState:
    """Members that `fit` has trained, with what is needed to draw their example weights again."""

    members: MemberTensors
    seed: int
    """The seed that they were trained under. A wrapper that reuses them may have another."""
    examples: Tensor | None
    """Under a bootstrap, a mask of the data set's indices that have weights."""


class TrainedEnsemble(MemberMethod):
    """Members that `fit` trains: an ensemble's seeds, a bootstrap's resamplings, or a grid of both."""

    needs = Needs(passes=2)
    has_members = True
    refits = True

    @property
    def grid(self) -> list[Member]:
        return member_grid(list(self.levels.values()), self.seed)

    def trained_model(self, fit: Fit[TrainedState]) -> nn.Module:
        return standalone_copy(self.model, fit.state.members.tensors[0])

    def fit(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> FitResult[TrainedState]:
        return with_estimated_noise(self, self.train(task, data, validation, noise), data, validation)

    def train(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> FitResult[TrainedState]:
        """Check the data and train the members, but do not estimate a regression's noise."""
        require_trainable(self.model)
        n_bytes = sum(parameter.nbytes for parameter in self.model.parameters() if parameter.requires_grad)
        what = f"Keeping {self.n_draws:,} members of {n_bytes / 2**20:,.1f} MiB of trainable weights"
        require_free(self.n_draws * n_bytes, self.device, what, "Pass fewer n_members, or freeze more layers.")
        residuals = []
        for data_set in filter(None, (data, validation)):
            data_set.require_repeatable()
            residuals.append(check_data(self, task, data_set))

        whole = data.from_all_ranks()
        job = self.job(task, whole)
        tensors = train_grid(job, self.levels, validation and validation.from_all_ranks(), data.ranks)
        examples = None if job.weights is None else job.examples.to(self.device)
        fit = Fit(task, noise=noise, state=TrainedState(self.member_tensors(tensors, task, whole), self.seed, examples))
        self._require_members_differ(fit, job)
        return FitResult(fit, *residuals)

    def job(self, task: Task, data: Data) -> Job:
        """Return the training job that the options describe."""
        require_full_weights(self.model, "Training members")
        options = self.options
        return Job(
            self.model,
            self.runner,
            task,
            data,
            epochs=options["epochs"] or DEFAULT_EPOCHS,
            lr=options["lr"] or DEFAULT_LR,
            is_automatic=not (options["train_fn"] or options["epochs"] or options["lr"]),
            **{name: options[name] for name in ("init", "train_fn", "weights", "seed", "loss", "checkpoint_dir")},
        )

    def _require_members_differ(self, fit: Fit, job: Job) -> None:
        """Raise if the first two members, which differ on the last level only, agree on all of the training data."""
        member_runner = self.member_runner(fit)
        pair = replace(member_runner, members=member_runner.members[:2])
        batches = itertools.chain(job.data.preview()[:1], job.data)  # the first nearly always settles it
        if all(nearly_equal(*draws.outputs) for batch in batches for draws in pair.read(batch.inputs)):
            advice = " Check that train_fn sets no seed of its own." if job.train_fn else ""
            if job.init == "trained":
                advice += ' Try init="fresh".'
            raise ModelError(
                f"Member {self.grid[0]} and member {self.grid[1]} came out the same, so `epistemic` would be too "
                f"small.{advice} If seeds play no part in this model's training, use LaplaceWrapper or the bootstrap."
            )


@dataclass(frozen=True)
class InnerFits:
    """Looks up the fits of the wrappers inside a nest, so that the nest can reuse them.

    Both are functions because an inner wrapper may be fitted, or fitted again, after the nest is built.
    """

    trained_ensemble: Callable[[], Fit | None]
    """Returns the fit of an inner wrapper that has trained the same grid of members, if there is one."""
    listed_wrappers: Callable[[], list[Fit] | None]
    """Returns the fits of a list of post-hoc wrappers, if all of them are fitted."""


NO_INNER_FITS = InnerFits(lambda: None, lambda: None)


class Nested(Method):
    """One post-hoc method on each member. The fit has the ensemble's state, and each member's fit in `parts`."""

    has_members = True

    def __init__(
        self,
        ensemble: ListedEnsemble | TrainedEnsemble,
        factories: Sequence[MethodFactory],
        options: Mapping[str, Any],
        inner_fits: InnerFits,
    ):
        """`factories` has one for all members, or one for each."""
        super().__init__(ensemble.model, options)
        self.ensemble = ensemble
        self.grid = member_grid(list(ensemble.levels.values()), self.seed)
        self._factories = factories
        self._inner_fits = inner_fits
        post_hoc = factories[0](ensemble.models[0], options)
        self._post_hoc_learns = post_hoc.needs.data
        self._post_hoc_trains = post_hoc.trains
        self.needs = post_hoc.needs | ensemble.needs | Needs(data=False, targets=False, passes=2)
        self._methods: tuple[TrainedState | None, Any, list[Method]] | None = None

    @property
    def models(self) -> list[nn.Module]:
        return self.ensemble.models

    @property
    def trains(self) -> bool:
        return self._post_hoc_trains or (self.ensemble.trains and not self._inner_fits.trained_ensemble())

    def trained_model(self, fit: Fit) -> nn.Module:
        return self.ensemble.trained_model(fit)

    def infer_task(self, seen: InspectedBatches) -> Task:
        return self.ensemble.infer_task(seen)

    def methods(self, fit: Fit[TrainedState | None]) -> list[Method]:
        """Return each member's method. They are cached until the members change or move, since they cache plans."""
        state, cached = fit.state, self._methods
        place = None if state is None else placement(self.model)
        if cached is None or cached[0] is not state or cached[1] != place:
            models = self.models
            if state is not None:
                models = [standalone_copy(self.model, tensors) for tensors in state.members.tensors]
            methods = [
                factory(model, {**self.options, "seed": derive_seed(member.seed, "post hoc")})
                for factory, model, member in zip(itertools.cycle(self._factories), models, self.grid)
            ]
            cached = self._methods = state, place, methods
        return cached[2]

    def fit(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> FitResult:
        if validation is not None:
            validation.require_repeatable()
        inner = self._inner_fits.trained_ensemble()
        result: FitResult
        if isinstance(self.ensemble, TrainedEnsemble) and inner is None:
            result = self.ensemble.train(task, data, validation, noise)
        else:
            state = None if inner is None else inner.state
            result = FitResult(Fit(task, noise=noise, state=state), check_data(self, task, data))

        result, memorised = self._fit_parts(result, data, validation)
        if not lacks_noise(result.fit):
            self.decompose(data.preview()[0].inputs, result.fit)  # a model that cannot be drawn from fails here
            return result
        result = with_estimated_noise(self, result, data, validation)
        if memorised:  # then the training residuals are too small, and the members' corrected noise takes their place
            return replace(result, fit=replace(result.fit, noise=_mean_noise(result.fit.parts)))
        return result

    def _fit_parts(self, result: FitResult, data: Data, validation: Data | None) -> tuple[FitResult, bool]:
        """Fit each member's method. Also return whether any member has memorised its training targets."""
        fit = result.fit
        if not self._post_hoc_learns:
            return replace(result, fit=self._with_empty_parts(fit)), False
        if fit.state is None or fit.state.examples is None:  # the user's own models, or members with no bootstrap
            parts, memorised = [], False
            for method in self.methods(fit):
                result, member_memorised = _fit_member(method, fit, data, validation)
                parts.append(result.fit)
                memorised |= member_memorised
            return replace(result, fit=replace(fit, parts=tuple(parts))), memorised  # with the last member's residuals

        # Each member of a bootstrap has its own data, so the ranks share out the members and not the rows.
        def fit_share(share: Sequence[tuple[Method, Data]]) -> list[Any]:
            fitted = (_fit_member(method, fit, member_data, held_out) for method, member_data in share)
            return [(serialize(member.fit), member_memorised) for member, member_memorised in fitted]

        pairs = list(zip(self.methods(fit), self._resampled_data(fit, data.from_all_ranks()), strict=True))
        held_out = validation and validation.from_all_ranks()
        serialized, flags = zip(*data.ranks.map_sharded("the members' fits", pairs, fit_share), strict=True)
        parts = [deserialize(header, tensors, self.loss_spec) for header, tensors in serialized]
        return replace(result, fit=replace(fit, parts=tuple(parts))), any(flags)

    def _with_empty_parts(self, fit: Fit) -> Fit:
        return replace(fit, parts=(Fit(fit.task),) * len(self.grid))

    def _resampled_data(self, fit: Fit, data: Data) -> list[Data]:
        """Return the data as each member of a bootstrap saw it in training, which is what its posterior rests on."""
        assert isinstance(self.ensemble, TrainedEnsemble)
        job = replace(self.ensemble.job(fit.task, data), seed=fit.state.seed)
        if not torch.equal(job.examples, trained_on := fit.state.examples.cpu()):
            raise DataError(
                f"The bootstrap inside has weights for {int(trained_on.sum())} examples, and this data has others "
                f"({int(job.examples.sum())}). Pass the data that it was fitted on, or wrap an unfitted bootstrap."
            )
        return [resample(data, job.weights_of(member), member.seed) for member in self.grid]

    def needs_fit(self) -> bool:
        if self._post_hoc_learns:
            return not self._inner_fits.listed_wrappers()
        return self.ensemble.needs.data and not self._inner_fits.trained_ensemble()

    def without_fit(self, inputs: Inputs) -> Fit | None:
        """Put a fit together from those of the wrappers inside, if they have learnt all that is needed."""
        if parts := self._inner_fits.listed_wrappers():
            if len({part.task.likelihood for part in parts}) > 1:
                names = [part.task.likelihood.name for part in parts]
                raise DataError(f"The members were fitted for different tasks: {names}.")
            stated = self.stated_noise(parts[0].task)
            noise = _mean_noise(parts) if stated is None else stated
            return with_mean_corrections(Fit(parts[0].task, noise=noise, parts=tuple(parts)), parts)
        if self._post_hoc_learns:
            return None
        fit = self._inner_fits.trained_ensemble() or self.ensemble.without_fit(inputs)
        return None if fit is None else self._with_empty_parts(replace(fit, noise=self.stated_noise(fit.task)))

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[Mixture]:
        members = (method.predictive(inputs, part) for method, part in zip(self.methods(fit), fit.parts, strict=True))
        yield Mixture(members, self.ensemble.levels, self.ensemble.first_draw_is_the_model)

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        return self.stacked(fit, lambda method, part: method.sample(inputs, part))

    def stacked(self, fit: Fit, function: Callable[[Any, Fit], Tensor]) -> Tensor:
        """Stack `function(method, part)` over the members, with a leading axis for each level."""
        results = list(map(function, self.methods(fit), fit.parts))
        return torch.stack(results).unflatten(0, list(self.ensemble.levels.values()))

    def require_exportable(self, fit: Fit) -> None:
        for method, part in zip(self.methods(fit), fit.parts, strict=True):
            method.require_exportable(part)


def _fit_member(method: Method, fit: Fit, data: Data, validation: Data | None) -> tuple[FitResult, bool]:
    """Fit a member's method as a wrapper around that member alone would, so that both ways to write a nest agree.

    Also return whether its noise had to be corrected because it has memorised its training targets.
    """
    result = method.fit(fit.task, data, validation, fit.noise)
    if not lacks_noise(fit) or validation is not None:
        return result, False
    corrected = correct_for_memorisation(method, result, data)
    return replace(result, fit=corrected), corrected is not result.fit


def _mean_noise(fits: Sequence[Fit]) -> Tensor | None:
    noises = [fit.noise for fit in fits if fit.noise is not None]
    return torch.stack(noises).mean(0) if noises else None
