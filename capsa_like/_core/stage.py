"""Stages, which are steps around any method, such as calibration and novelty, and the passes that fit them.

A stage reads a `PlainPass`: the model run as it is, with its last layer's features and early layers recorded. In `fit`,
each stage makes a `Learner`. All learners share one pass over each data set, and each returns a frozen state. In a
call, the pipeline runs each stage's `read`, `transform` and `finish`, in that order.

Outputs are flat, (P, C): a row has one position, or one for each of its tokens or pixels.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._autodiff.last_layer import LastLayer
from .._data.batches import Batch
from .._data.checks import OutputChecks, TargetAgreement, require_unseen, row_ids
from .._data.data import Data
from .._data.inspection import require_repeatable
from .._kernel.output import UncertaintyOutput
from .._model.early_layers import EarlyFeatures, LayerOutputs, Site, find_sites, run_with_early_features
from .._model.inputs import Inputs, padding_id
from .._model.run import Runner
from .._model.task import FlatOutputs, Task
from .._model.trials import try_or_none
from .._runtime.state import map_tensors
from .fit import FeatureSource, Fit, FitResult
from .method import NOTHING_NEEDED, Method, Needs, check_data, estimate_noise
from .predictive import ByPositions, Chunk, Draws, RowGroup

# Without a last layer, log-probabilities serve as features: clamped, and only the top few if their number varies.
_MIN_LOG_PROB, _N_TOP_CLASSES = -50, 8

Readings = dict[str, Tensor]
"""What the stages read of a pass, by stage. Each tensor has the positions, or the rows, on axis 0."""


@dataclass(frozen=True)
class Sets:
    """The data sets of a `fit`. At least one is given."""

    training: Data | None
    held_out: Data | None

    @property
    def first(self) -> Data:
        """The training data, or else the held-out data."""
        return next(filter(None, (self.training, self.held_out)))

    @property
    def labelled_held_out(self) -> Data | None:
        return self.held_out if self.held_out and self.held_out.has_targets else None


class Stage:
    """A step around a method. A subclass overrides what it uses, and finds its state in the fit."""

    needs = Needs()

    def reserves_held_out(self, task: Task) -> bool:
        """Whether this stage keeps the held-out rows for itself, so that the method is not tuned on them."""
        return False

    def learner(self, method: Method, inner: Sequence["Stage"], fit: Fit, sets: Sets) -> "Learner | None":
        """Return what fits this stage, or `None` if it has nothing to learn. `inner` are the stages inside it."""
        return None

    def optimism(self, fit: Fit, sets: Sets) -> float:
        """Return how many times larger the errors on new rows are than on the held-out rows that fitted this stage.

        It is 1 where a rule can use those rows again as they are, and infinite where it cannot use them.
        """
        return 1.0

    def reads(self, fit: Fit) -> bool:
        """Whether a call needs `read`."""
        return False

    def read(self, layers: LayerOutputs, fit: Fit) -> Readings:
        """Compute what `transform` and `finish` need from the model's features and early layers."""
        raise NotImplementedError

    def transform(self, chunk: Chunk, start: int, readings: Readings, fit: Fit) -> Chunk:
        """Change the predictive before the kernel splits it. The chunk begins at position `start` of the readings."""
        return chunk

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        """Change the result of a whole call, which is in the model's own shape."""
        return out

    def summary(self, fit: Fit) -> str | None:
        """Describe the stage's state to the user."""
        return None


@dataclass(frozen=True)
class ObservedBatch:
    """One batch of a `fit`, with what the model computed for it."""

    batch: Batch
    layers: LayerOutputs
    targets: Tensor
    """(P, C). For data without targets, they are the model's own predictions."""
    labelled: Tensor
    """The indices of the positions that have a target."""
    ids: Tensor
    """A hash of the inputs behind each row of the output."""
    sites: list[Site]
    """The early layers that `layers` summarises."""

    def ids_at(self, positions: Tensor) -> Tensor:
        """Return the id of the row that each of these positions belongs to."""
        return self.ids[positions // (len(self.targets) // len(self.ids))]


class Learner:
    """Fits one stage: it observes every batch, and then returns the stage's state."""

    reads_features = True
    reads_training = True
    reads_early_layers = False

    def observe(self, observed: ObservedBatch, *, held_out: bool) -> None:
        raise NotImplementedError

    def state(self, fit: Fit) -> Any:
        """Return the stage's frozen state, on any device, or `None` to leave the stage out."""
        raise NotImplementedError


def fit_learners(learners: Sequence[Learner], method: Method, fit: Fit, sets: Sets) -> Fit:
    """Show the data to the learners, in one pass over each data set, and return the fit with their states."""
    plain = PlainPass.of(method, fit)
    reads_features = any(learner.reads_features for learner in learners)
    if reads_features and fit.feature_source is None:  # otherwise an inner wrapper has searched already
        plain = replace(plain, layer=_find_last_layer(plain, method, fit, sets.first))
    if any(learner.reads_early_layers for learner in learners):
        # An encoder without weights is given precomputed embeddings, whose coordinates are not a table's columns.
        is_precomputed = fit.task.likelihood.is_embedding and next(plain.model.parameters(), None) is None
        sites = [] if is_precomputed else find_sites(plain.model, plain.runner, sets.first.preview()[0].inputs)
        plain = replace(plain, sites=sites)

    if sets.held_out is not None:
        held_out_ids, held_out_agreement = _observe(learners, plain, sets.held_out, held_out=True)
    if sets.training is not None:
        readers = [learner for learner in learners if learner.reads_training]
        training_ids, training_agreement = _observe(readers, plain, sets.training, held_out=False)
        if sets.held_out is not None:
            require_unseen(held_out_ids, training_ids)
            held_out_agreement.require_consistent_with(training_agreement, sets.training.ranks)

    if plain.layer:
        plain.layer.merge_ranks(sets.first)
    if reads_features:
        fit = replace(fit, feature_source=FeatureSource(plain.layer.spec if plain.layer else None, plain.sites))
    if (padding := padding_id(plain.model)) is not None:
        fit = replace(fit, padding_id=padding)
    for learner in learners:
        if (state := learner.state(fit)) is not None:  # contiguous, so that it rounds as it will after a load
            fit = fit.with_stage_state(map_tensors(lambda tensor: tensor.to(method.device).contiguous(), state))
    return fit


def _find_last_layer(plain: "PlainPass", method: Method, fit: Fit, data: Data) -> LastLayer | None:
    """Return the method's last layer if the stages share its pass, or else search the model for one."""
    if method.exposes_features(fit) and (spec := method.last_layer(fit)) is not None:
        return LastLayer.from_spec(plain.model, plain.runner, plain.task, spec)
    require_repeatable(plain.model, plain.runner, data.preview()[0].inputs)
    if fit.task.likelihood.is_embedding:  # the outputs are the features
        return None
    search = try_or_none("show a linear last layer", lambda: LastLayer.find(plain.model, plain.runner, fit.task, data))
    return None if search is None else search[0]


def _observe(
    learners: Sequence[Learner], plain: "PlainPass", data: Data, *, held_out: bool
) -> tuple[Tensor, TargetAgreement]:
    """Show each batch to the learners. Return every row's id, and how well the model agrees with the targets.

    Without learners, the model does not run.
    """
    agreement, checks = TargetAgreement(plain.task), OutputChecks(plain.task, data)
    all_ids = [torch.zeros(0, dtype=torch.int64, device="cpu")]
    data.split_for(plain.model, plain.runner, plain.layer.grouping.cost if plain.layer and plain.layer.grouping else 0)
    for batch in data:
        ids = row_ids(plain.model, batch.inputs) if batch.inputs.rows else None
        if learners:
            layers = _concatenate_layers(list(plain(batch.inputs)))
            if ids is None:  # a batch that is one object, such as a graph, shows its rows only in the outputs
                ids = row_ids(plain.model, Inputs((layers.layout.restore(layers.outputs),), {}))
            targets, keep = checks.add(batch, FlatOutputs(layers.layout, layers.outputs, layers.variance))
            if not batch.self_labelled:
                agreement.add(layers.outputs[keep], targets[keep])
            n_rows = layers.layout.shape[0]
            output_ids = ids.repeat_interleave(math.ceil(n_rows / len(ids)))[:n_rows].to(keep.device)
            observed = ObservedBatch(batch, layers, targets, keep.nonzero()[:, 0], output_ids, plain.sites or [])
            for learner in learners:
                learner.observe(observed, held_out=held_out)
        if ids is not None:
            all_ids.append(ids)
    if learners:
        checks.finish()
    return torch.cat(data.ranks.gather("the rows", torch.cat(all_ids))), agreement


def _concatenate_layers(groups: list[LayerOutputs]) -> LayerOutputs:
    def cat_optional(parts: Sequence[Any]) -> Tensor | None:
        return None if parts[0] is None else torch.cat(list(parts))

    first = groups[0]
    if len(groups) == 1:
        return first
    early = [group.early_features for group in groups if group.early_features]
    summaries = list(map(torch.cat, zip(*(features.summaries for features in early), strict=True)))
    return LayerOutputs(
        replace(first.layout, shape=(sum(group.layout.shape[0] for group in groups), *first.layout.shape[1:])),
        torch.cat([group.outputs for group in groups]),
        cat_optional([group.variance for group in groups]),
        torch.cat([group.features for group in groups]),
        EarlyFeatures(summaries, cat_optional([features.mask for features in early])) if early else None,
    )


def concatenate_readings(groups: Iterable[Readings]) -> Readings:
    first, *others = groups
    if not others:
        return first
    return {stage: torch.cat([first[stage], *(group[stage] for group in others)]) for stage in first}


@dataclass(frozen=True)
class PlainPass:
    """Runs the model as it is, and records the input of its last `layer` and summaries of the early `sites`."""

    model: nn.Module
    runner: Runner
    task: Task
    layer: LastLayer | None
    sites: list[Site] | None

    @classmethod
    def of(cls, method: Method, fit: Fit) -> "PlainPass":
        model = method.trained_model(fit)
        spec = fit.feature_source.last_layer if fit.feature_source else None
        layer = None if spec is None else LastLayer.from_spec(model, method.runner, fit.task, spec)
        return cls(model, method.runner, fit.task, layer, fit.sites)

    def __call__(self, inputs: Inputs) -> Iterator[LayerOutputs]:
        """Yield the records of one group of rows after another. Without a last layer, outputs serve as features."""
        if self.layer is not None:
            yield from (captured.layer_outputs for captured in self.layer.captures(inputs, self.sites))
            return
        flat, early = run_with_early_features(self.sites, self.model, inputs, self._run)
        features = flat.outputs
        if self.task.likelihood.couples_outputs:
            features = features.log_softmax(1).clamp(min=_MIN_LOG_PROB)
        if self.task.likelihood.classes_vary:  # the classes are tokens, so an index has no meaning across rows
            features = F.pad(features, (0, _N_TOP_CLASSES), value=_MIN_LOG_PROB).topk(_N_TOP_CLASSES).values
        yield LayerOutputs(flat.layout, flat.outputs, flat.variance, features, early)

    def _run(self, inputs: Inputs) -> FlatOutputs:
        with self.runner.copies.borrow(self.model, keeps_graph=inputs.wants_gradient) as copy:
            return self.task.read(self.runner(copy.module, inputs))


class Bare(Method):
    """The method of a wrapper that has only stages. Its one draw is the model's output, so `epistemic` is 0."""

    needs = NOTHING_NEEDED

    def fit(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> FitResult:
        """Estimate a regression's noise, which is NaN if there are no targets."""
        fit: Fit = Fit(task=task, noise=noise)
        if task.likelihood.fits_noise and noise is None:
            if not (validation or data).has_targets:
                return FitResult(replace(fit, noise=torch.full((task.n_outputs,), torch.nan, device=self.device)))
            fit, residuals = estimate_noise(self, fit, validation or data)
            return FitResult(fit, validation=residuals) if validation else FitResult(fit, training=residuals)
        if task.likelihood.predicts_noise and data.has_targets:  # the predicted noise is checked for memorisation
            return FitResult(fit, training=check_data(self, task, data))
        return FitResult(fit)

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup]:
        return map(_as_one_draw, PlainPass.of(self, fit)(inputs))

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        return torch.cat([layers.layout.restore(layers.outputs) for layers in PlainPass.of(self, fit)(inputs)])[None]

    def exposes_features(self, fit: Fit) -> bool:
        return True


def _as_one_draw(layers: LayerOutputs) -> RowGroup:
    outputs, variance = layers.outputs, layers.variance

    def at(positions: slice) -> Draws:
        return Draws(outputs[None, positions], ["model"], None if variance is None else variance[positions])

    predictive = ByPositions(at, outputs.shape[0], outputs.shape[1], device=outputs.device)
    return RowGroup(layers.layout, predictive, layers, outputs)
