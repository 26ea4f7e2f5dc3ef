"""Members trained from scratch: an ensemble's seeds, a bootstrap's resamplings, or a grid of both."""

import warnings
from dataclasses import replace

import torch
from torch import Tensor

from .._errors import CapsaWarning
from .._kernel import from_draws
from .._likelihoods import REGRESSION
from .._memory import require_free
from .._model.data import Data
from .._model.outputs import alike
from .._model.task import Task
from .._model.twin import twin
from .._training.checkpoints import Checkpoints
from .._training.initial import require_trainable
from .._training.job import Job, Member, grid
from .._training.members import train_members
from .copies import Copies
from .fit import Fit


class Trained(Copies):
    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        fit = self.train(task, data, validation)
        return self._with_noise(fit, validation or data) if task.name == "regression" and fit.noise is None else fit

    def train(self, task: Task, data: Data, validation: Data | None) -> Fit:
        """All but the regression noise. Under a bootstrap, the tensor "examples" says which indices have weights."""
        require_trainable(self.model)
        sizes = [parameter.nbytes for parameter in self.model.parameters() if parameter.requires_grad]
        what = f"Keeping {self.n_draws:,} members of {sum(sizes) / 2**20:,.1f} MiB of trainable weights"
        require_free(self.n_draws * sum(sizes), self.device, what, "Pass fewer n_members, or freeze more layers.")
        for part in [data] if validation is None else [data, validation]:
            part.require_passes()
            self._check(task, part)
        ranks, data = data.ranks, data.whole()
        job, folder = self.job(task, data), self.options["checkpoint_dir"]
        examples = {} if job.weights is None else {"examples": job.examples.to(self.device)}
        checkpoints = None if folder is None else Checkpoints(folder, job, list(self.levels))
        members = ranks.divided("the members", self.members, lambda own: train_members(job, own, checkpoints))
        fit = self.fit_of(members, task, data)
        fit = replace(fit, tensors=fit.tensors | examples, facts=fit.facts | {"seed": self.seed})
        self._compare_with_model(fit, job, data if validation is None else validation.whole())
        self._compare_with_each_other(fit, data)
        return fit

    @property
    def members(self) -> list[Member]:
        return grid(list(self.levels.values()), self.seed)

    def job(self, task: Task, data: Data) -> Job:
        recipe = {name: self.options[name] for name in ("init", "epochs", "lr", "train_fn", "seed")}
        return Job(self.model, self.runner, task, data, weights=self.options["weights"], **recipe)

    def _compare_with_model(self, fit: Fit, job: Job, data: Data) -> None:
        own, members = self._errors(fit, job, data)
        others = float(members.sort().values[:-1].median())
        advice = "Check train_fn." if job.train_fn else "Raise epochs, change lr, or pass your own train_fn."
        if not _comparable(error := float(members.max()), 2 * max(own, others)):
            which = f"Member {self.members[int(members.argmax())]} is clearly worse than the model and the others"
        elif not _comparable(error := float(members.mean()), own):
            which = "The members are clearly worse than the model"
        else:
            return
        warnings.warn(
            f"{which}: on the {data.name} the squared error is {error:.3g} of the targets' variance, and the model's "
            f"is {own:.3g}. {advice}",
            CapsaWarning,
            stacklevel=4,
        )

    def _compare_with_each_other(self, fit: Fit, data: Data) -> None:
        """The first two, which differ on the last level only."""
        committee = self.committee(fit)
        (pair,) = replace(committee, members=committee.members[:2]).read(data.preview()[0].inputs)
        if alike(*pair.outputs):
            warnings.warn(
                f"Member {self.members[0]} and member {self.members[1]} came out the same, so `epistemic` is too "
                "small. Their training has no randomness that matters, or train_fn sets a seed of its own.",
                CapsaWarning,
                stacklevel=4,
            )

    def _errors(self, fit: Fit, job: Job, data: Data) -> tuple[float, Tensor]:
        """Squared errors (of probabilities, for labels) in units of the targets' variance: the model's, and (M,).

        On its training data, a bootstrap member answers for its excess on each example by that example's weight.
        """
        task, plain, committee = fit.task, twin(self.model), self.committee(fit)
        weights = job.stacked_weights(self.members) if data is job.data else None
        sums = torch.zeros(len(committee.members) + 3, task.n_outputs, dtype=torch.float64, device=self.device)
        count = 0
        for batch in data:
            reading = task.read(self.runner(plain, batch.inputs))
            targets, keep = task.targets(batch, reading)
            outputs = torch.cat([reading.outputs[None], next(committee.read(batch.inputs)).outputs])[:, keep]
            noise, targets = None if task.name not in REGRESSION else targets.new_zeros(()), targets[keep].double()
            predictions = from_draws(outputs.flatten(0, 1)[None], ["one"], task.name, noise).prediction
            errors = (predictions.view_as(outputs) - targets).square()
            if weights is not None:
                errors[1:] = errors[0].lerp(errors[1:], weights[:, batch.owners(len(keep))].to(errors)[:, keep, None])
            sums += torch.cat([targets[None], targets.square()[None], errors]).sum(1)
            count += len(targets)
        mean, square, errors = sums[0] / count, sums[1] / count, sums[2:] / count
        variance = (square - mean.square()).clamp(min=1e-30)
        scaled = (errors / (variance if task.name in REGRESSION else variance.mean())).mean(1)
        return float(scaled[0]), scaled[1:]


def _comparable(error: float, reference: float) -> bool:
    return error - reference <= (0.02 if error > 1.5 * reference else 0.1)
