"""Members trained from scratch: an ensemble's seeds, a bootstrap's resamplings, or a grid of both."""

from dataclasses import replace
from functools import partial

from torch import nn

from .._data.data import Data
from .._errors import ModelError, warn
from .._methods.copies import Copies
from .._methods.fit import Fit
from .._methods.needs import Needs
from .._methods.passes import check_data, with_noise
from .._model.functional_copy import standing_alone
from .._model.lazy_weights import require_whole
from .._model.outputs import alike
from .._model.task import Task
from .._runtime.memory import require_free
from .._runtime.ranks import Ranks
from .._training.checkpoints import Checkpoints, saved_recipe
from .._training.initial import require_trainable
from .._training.job import EPOCHS, LR, Job, Member, grid
from .._training.members import Own, train_members
from .._training.quality import MEASURES, clearly_worse, errors_of
from .._training.recipe import longer, tuned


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
