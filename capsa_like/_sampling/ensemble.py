"""One post-hoc method on each trained member. The fit is the members', with each method's as a part.

Members trained from scratch: an ensemble's seeds, a bootstrap's resamplings, or a grid of both.

An ensemble of the user's own trained models.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._core.fit import Fit
from .._core.method import NOTHING_NEEDED, Method, Needs, check_data, with_noise
from .._core.predictive import Mixture
from .._core.serialization import deserialize, serialize
from .._data.data import Data
from .._data.inspection import Seen
from .._errors import DataError, ModelError, warn
from .._model.functional_copy import require_whole, standing_alone
from .._model.inputs import Inputs
from .._model.parameters import placement
from .._model.run import Returned, alike
from .._model.shared_pass import Trunk, common_modules, harmless
from .._model.task import FlatOutputs, Task, stack
from .._runtime.budgets import require_free
from .._runtime.randomness import derive
from .._runtime.ranks import Ranks
from .._runtime.torch_private import has_values, is_symbolic
from .._stages.noise import unmemorised, with_mean_corrections
from .checkpoints import Checkpoints, saved_recipe
from .members import Copies, WholeModel
from .train_fn import resampled
from .training import MEASURES, Own, clearly_worse, errors_of, longer, train_members, tuned
from .training_job import EPOCHS, LR, Job, Member, grid, require_trainable


class Listed(WholeModel):
    sources = ("seeds",)
    first_draw_is_the_model = True
    needs = NOTHING_NEEDED
    has_members = True

    def __init__(self, model: nn.Module, options: Mapping[str, Any]):
        super().__init__(model, options)
        self.n_draws = len(self.models)
        self._trunks: dict[Any, list[str]] = {}

    @property
    def models(self) -> list[nn.Module]:
        assert isinstance(self.model, nn.ModuleList)
        return list(self.model)

    def infer_task(self, seen: Seen) -> Task:
        first, *others = results = [returned for returned, _ in seen[: len(self.models)]]
        _require_one_shape(results)
        if first.output.any() and any(torch.equal(first.output, other.output) for other in others):
            raise ModelError(
                "Two members give the same outputs, so `epistemic` would be too small. List each model once, and load "
                "each one's weights into a module of its own."
            )
        return super().infer_task(seen)

    def _draws(self, inputs: Inputs, fit: Fit) -> Iterator[FlatOutputs]:
        def read(trunk: Trunk) -> FlatOutputs:
            with ExitStack() as lent:

                def member(number: int, model: nn.Module) -> Callable[..., Any]:
                    return (
                        trunk.member(model, {}, first=not number)
                        if trunk
                        else lent.enter_context(
                            self.runner.copies.borrow(model, keeps_graph=inputs.wants_gradient)
                        ).module
                    )

                results = list(self.runner.each(itertools.starmap(member, enumerate(self.models)), inputs))
            _require_one_shape(results)
            return stack([fit.task.read(result) for result in results])

        common = common_modules(self.models)
        if not common or is_symbolic(inputs.rows) or not all(map(has_values, inputs.tensors)):
            yield read(Trunk([]))
            return
        key = tuple(common), tuple(inputs.kwargs)
        if key not in self._trunks and _is_telling(inputs):
            with torch.no_grad():
                self._trunks[key] = harmless(common, lambda trunk: read(trunk).outputs)
        yield read(Trunk(self._trunks.get(key, [])))


def _is_telling(inputs: Inputs) -> bool:
    """On a warm-up of zeros, members could agree in a trunk that they use in different ways."""
    return any(bool((values != values[:1]).any()) for values in (t.to_dense().flatten() for t in inputs.tensors))


def _require_one_shape(results: list[Returned]) -> None:
    shapes = [tuple(result.output.shape) for result in results]
    if any(shape != shapes[0] for shape in shapes):
        raise ModelError(f"Every member must return one shape, but they returned {shapes}.")


class Trained(Copies):
    needs = Needs(passes=2)
    has_members = True

    @property
    def refits(self) -> bool:
        return True

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        fit = self.train(task, data, validation)
        return with_noise(self, fit, validation or data) if task.likelihood.fits_noise and fit.noise is None else fit

    def train(self, task: Task, data: Data, validation: Data | None) -> Fit:
        """All but the regression noise. Under a bootstrap, the tensor "examples" says which indices have weights."""
        require_trainable(self.model)
        sizes = [parameter.nbytes for parameter in self.model.parameters() if parameter.requires_grad]
        what = f"Keeping {self.n_draws:,} members of {sum(sizes) / 2**20:,.1f} MiB of trainable weights"
        require_free(self.n_draws * sum(sizes), self.device, what, "Pass fewer n_members, or freeze more layers.")
        for part in [data] if validation is None else [data, validation]:
            part.require_passes()
            check_data(self, task, part)
        ranks, data = data.ranks, data.whole()
        job, members = self._trained(self.job(task, data), validation and validation.whole(), ranks)
        examples = {} if job.weights is None else {"examples": job.examples.to(self.device)}
        fit = self.fit_of(members, task, data)
        fit = replace(fit, tensors=fit.tensors | examples, metadata=fit.metadata | {"seed": self.seed})
        self._compare_with_each_other(fit, data)
        return fit

    def trained_model(self, fit: Fit) -> nn.Module:
        return standing_alone(self.model, self.committee(fit).members[0])

    @property
    def members(self) -> list[Member]:
        return grid(list(self.levels.values()), self.seed)

    def job(self, task: Task, data: Data) -> Job:
        require_whole(self.model, "Training members")
        recipe = {name: self.options[name] for name in ("init", "train_fn", "seed", "loss")}
        recipe |= {"epochs": self.options["epochs"] or EPOCHS, "lr": self.options["lr"] or LR}
        return Job(self.model, self.runner, task, data, weights=self.options["weights"], **recipe)

    def _trained(self, job: Job, validation: Data | None, ranks: Ranks) -> tuple[Job, list[Own]]:
        """By the user's recipe, or that of the members which an earlier `fit` saved, or one that trials find."""
        folder, given = self.options["checkpoint_dir"], job.train_fn or self.options["epochs"] or self.options["lr"]
        saved = None if given or folder is None else ranks.first("the saved recipe", saved_recipe(folder))
        if not given:
            job = replace(job, **saved) if saved else tuned(job, validation)
            epochs, lr, decay = ranks.first("the recipe", (job.epochs, job.lr, job.decay))
            job = replace(job, epochs=epochs, lr=lr, decay=decay)
        while True:
            checkpoints = None if folder is None else Checkpoints(folder, job, list(self.levels))
            members = ranks.divided("the members", self.members, partial(train_members, job, checkpoints=checkpoints))
            if not (found := ranks.first("the members' fit", self._shortfall(members, job, validation))):
                return job, members
            if job.steps is None:
                advice = "Check train_fn." if job.train_fn else "Raise epochs, change lr, or leave both automatic."
                warn(f"{found} {advice}")
                return job, members
            if checkpoints and not saved:  # this fit wrote them, and they would bar any other recipe
                checkpoints.discard(self.members)
                ranks.gather("the folder", None)
            if saved or (again := longer(job)) is None:
                raise ModelError(
                    f"{found} The built-in trainer went as far as {job.epochs} epochs at lr={job.lr:g}. Pass the "
                    "loss that the model was trained with, a train_fn with its schedule, or epochs and lr."
                    + " Use another checkpoint_dir for that."
                    * bool(saved)
                )
            job = again

    def _shortfall(self, members: list[Own], job: Job, validation: Data | None) -> str | None:
        """In words, if members are clearly worse than the model. The user's recipe is judged by the mean alone."""
        automatic = job.steps is not None
        data = job.data if automatic or validation is None else validation
        errors = errors_of(job, members, data, weights=job.stacked_weights(self.members) if data is job.data else None)
        mean, each = errors.members.mean(0), errors.members[:, 0]
        others, worse = each.sort().values[:-1].median(), errors.falls_short
        if clearly_worse(each.max(), 2 * errors.model[0].maximum(others)):
            which = f"Member {self.members[int(each.argmax())]} is clearly worse than the model and the others"
            measure, error = 0, each.max()
        elif worse.any() if automatic else clearly_worse(mean[0], errors.model[0]):
            measure = int(worse.int().argmax()) if automatic else 0
            which, error = "The members are clearly worse than the model", mean[measure]
        else:
            return None
        return (
            f"{which}: on the {data.name} the {MEASURES[measure]} squared error is {error:.3g} of a constant's, and "
            f"the model's is {errors.model[measure]:.3g}."
        )

    def _compare_with_each_other(self, fit: Fit, data: Data) -> None:
        """The first two, which differ on the last level only."""
        committee = self.committee(fit)
        (pair,) = replace(committee, members=committee.members[:2]).read(data.preview()[0].inputs)
        if not alike(*pair.outputs):
            return
        found = f"Member {self.members[0]} and member {self.members[1]} came out the same, so `epistemic` is too small."
        if not (self.options["train_fn"] or self.options["epochs"] or self.options["lr"]):
            raise ModelError(
                f"{found} Seeds play no part in this model's training. Use LaplaceWrapper or the bootstrap."
            )
        warn(f"{found} Their training has no randomness that matters, or train_fn sets a seed of its own.")


@dataclass(frozen=True)
class InnerFits:
    """Fits that the wrappers inside already have. They are asked at each use, and never changed."""

    members: Callable[[], Fit | None]
    """That of a wrapper which has trained these very levels."""
    parts: Callable[[], list[Fit] | None]
    """Those of a list of post-hoc wrappers."""


MakeMethod = Callable[[nn.Module, Mapping[str, Any]], Method]

_MEMORISED = "memorised"

NO_INNER_FITS = InnerFits(lambda: None, lambda: None)


class Nested(Method):
    has_members = True

    def __init__(
        self, members: Listed | Trained, makers: Sequence[MakeMethod], options: Mapping[str, Any], inner_fits: InnerFits
    ):
        """`makers` has one for all members, or one for each."""
        super().__init__(members.model, options)
        self.members, self._makers, self._inner_fits = members, makers, inner_fits
        own, self._own_trains = (first := makers[0](members.models[0], options)).needs, first.trains
        self._learns, self.needs = own.data, own | members.needs | Needs(data=False, targets=False, passes=2)
        self.levels = members.levels if isinstance(members, Trained) else {"seeds": len(members.models)}
        self.grid = grid(list(self.levels.values()), self.seed)
        self._ready: tuple[Any, Any, list[Method]] | None = None

    @property
    def models(self) -> list[nn.Module]:
        return self.members.models

    @property
    def trains(self) -> bool:
        return self._own_trains or (self.members.trains and not self._inner_fits.members())

    def trained_model(self, fit: Fit) -> nn.Module:
        return self.members.trained_model(fit)

    def infer_task(self, seen: Seen) -> Task:
        return self.members.infer_task(seen)

    def methods(self, fit: Fit) -> list[Method]:
        """Kept between calls, with what each has learnt about its inputs."""
        members, ready = self.members, self._ready
        tensors, place = (fit.tensors, placement(self.model)) if isinstance(members, Trained) else (None, None)
        if ready is None or ready[0] is not tensors or ready[1] != place:
            models = members.models
            if isinstance(members, Trained):
                models = [standing_alone(self.model, own) for own in members.committee(fit).members]
            seeds = ({"seed": derive(member.seed, "post hoc")} for member in self.grid)
            each = zip(itertools.cycle(self._makers), models, seeds)
            methods = [make(model, {**self.options, **seed}) for make, model, seed in each]
            ready = self._ready = tensors, place, methods
        return ready[2]

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        if validation is not None:
            validation.require_passes()
        inner_fits = self._inner_fits.members()
        if isinstance(self.members, Trained) and inner_fits is None:
            fit = self.members.train(task, data, validation)
        else:
            check_data(self, task, data)
            fit = Fit(task) if inner_fits is None else Fit(task, None, inner_fits.tensors, inner_fits.metadata)
        fit = self._with_parts(replace(fit, noise=self.given_noise(task)), data, validation)
        if task.likelihood.fits_noise and fit.noise is None:
            fit = with_noise(self, fit, validation or data)
            if any(part.metadata.get(_MEMORISED) for part in fit.parts):
                noises = [noise for noise in (part.noise for part in fit.parts) if noise is not None]
                return replace(fit, noise=torch.stack(noises).mean(0))
            return fit
        self.decompose(data.preview()[0].inputs, fit)  # a model that cannot be drawn from fails here, not later
        return fit

    def _with_parts(self, fit: Fit, data: Data, validation: Data | None) -> Fit:
        if not self._learns:
            return self._with_blank_parts(fit)
        methods = self.methods(fit)
        if "examples" not in fit.tensors:
            return replace(fit, parts=tuple(_fit_member(method, fit, data, validation) for method in methods))
        pairs = list(zip(methods, self._data_of_members(fit, data.whole()), strict=True))
        held_out = validation and validation.whole()
        parts = data.ranks.divided(
            "the members' fits", pairs, lambda share: [serialize(_fit_member(m, fit, d, held_out)) for m, d in share]
        )
        return replace(fit, parts=tuple(deserialize(*part, self.declared) for part in parts))

    def _with_blank_parts(self, fit: Fit) -> Fit:
        return replace(fit, parts=(Fit(fit.task),) * len(self.grid))

    def _data_of_members(self, fit: Fit, data: Data) -> Iterator[Data]:
        """A resampled member's posterior is that of the data as it saw it."""
        assert isinstance(self.members, Trained)
        job = replace(self.members.job(fit.task, data), seed=fit.metadata["seed"])
        if not torch.equal(job.examples, trained_on := fit.tensors["examples"].cpu()):
            raise DataError(
                f"The bootstrap inside has weights for {int(trained_on.sum())} examples, and this data has others "
                f"({int(job.examples.sum())}). Pass the data that it was fitted on, or wrap an unfitted bootstrap."
            )
        return (resampled(data, job.weights_of(member), member.seed) for member in self.grid)

    def require_exportable(self, fit: Fit) -> None:
        for method, part in zip(self.methods(fit), fit.parts, strict=True):
            method.require_exportable(part)

    def needs_fit(self) -> bool:
        if self._learns:
            return not self._inner_fits.parts()
        return self.members.needs.data and not self._inner_fits.members()

    def without_fit(self, inputs: Inputs) -> Fit | None:
        if parts := self._inner_fits.parts():
            if len({part.task.likelihood for part in parts}) > 1:
                names = [part.task.likelihood.name for part in parts]
                raise DataError(f"The members were fitted for different tasks: {names}.")
            noises = [part.noise for part in parts if part.noise is not None]
            noise, given = torch.stack(noises).mean(0) if noises else None, self.given_noise(parts[0].task)
            return with_mean_corrections(
                Fit(parts[0].task, noise if given is None else given, parts=tuple(parts)), parts
            )
        fit = None if self._learns else self._inner_fits.members() or self.members.without_fit(inputs)
        return fit and self._with_blank_parts(replace(fit, noise=self.given_noise(fit.task)))

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[Mixture]:
        pairs = zip(self.methods(fit), fit.parts, strict=True)
        yield Mixture(
            (method.predictive(inputs, part) for method, part in pairs), self.levels, isinstance(self.members, Listed)
        )

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        return self.stacked(fit, lambda method, part: method.sample(inputs, part))

    def stacked(self, fit: Fit, function: Callable[[Any, Fit], Tensor]) -> Tensor:
        results = list(map(function, self.methods(fit), fit.parts))
        return torch.stack(results).unflatten(0, list(self.levels.values()))


def _fit_member(method: Method, fit: Fit, data: Data, validation: Data | None) -> Fit:
    """As a wrapper around that member alone would fit it, so that both ways to write the nest agree."""
    result = method.fit(fit.task, data, validation, method.given_noise(fit.task))
    part = result.fit
    if not fit.task.likelihood.fits_noise or fit.noise is not None or validation is not None:
        return part
    corrected = unmemorised(method, result, data)
    return part if corrected is part else replace(corrected, metadata=corrected.metadata | {_MEMORISED: True})
