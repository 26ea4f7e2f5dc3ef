"""The one pass over each data set that all stages learn from.

Steps that go around any method, and read what its pass through the model shows.

The model as it is: the pass that stages read, and the method of a nest that has only stages.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._autodiff.last_layer import LastLayer
from .._data.batches import Batch
from .._data.checks import Agreement, OutputChecks, require_unseen, row_ids
from .._data.data import Data
from .._data.inspection import require_repeatable
from .._kernel.output import UncertaintyOutput
from .._model.early_layers import Site, find_sites
from .._model.inputs import Inputs, padding_id
from .._model.run import Runner
from .._model.shared_pass import Inside, Tapped, read_inside
from .._model.task import FlatOutputs, Task
from .._model.trials import attempt
from .fit import FeatureSource, Fit
from .method import NOTHING_NEEDED, Method, Needs, check_data, with_noise
from .predictive import ByPositions, Chunk, Draws, RowGroup

_RANKS = 8


@dataclass(frozen=True)
class PlainPass:
    model: nn.Module
    runner: Runner
    task: Task
    layer: LastLayer | None
    sites: list[Site] | None

    @classmethod
    def of(cls, method: Method, fit: Fit) -> "PlainPass":
        model, spec = method.trained_model(fit), fit.feature_source.last_layer if fit.feature_source else None
        layer = None if spec is None else LastLayer.of(model, method.runner, fit.task, spec)
        return cls(model, method.runner, fit.task, layer, fit.sites)

    @classmethod
    def found(cls, method: Method, fit: Fit, data: Data, *, features: bool, early: bool) -> "PlainPass":
        """The fit's own, with what else is asked for. Stages that were fitted before go on reading the same."""
        own, inputs = cls.of(method, fit), data.preview()[0].inputs
        if features and fit.feature_source is None:
            if method.is_tapped(fit) and (spec := method.last_layer(fit)) is not None:
                return cls.found(
                    method, replace(fit, feature_source=FeatureSource(spec, None)), data, features=features, early=early
                )
            require_repeatable(own.model, own.runner, inputs)
            last = attempt("show a linear last layer", lambda: LastLayer.find(own.model, own.runner, own.task, data))
            own = replace(own, layer=last and last[0])
        return replace(own, sites=find_sites(own.model, own.runner, inputs)) if early else own

    def noted(self, fit: Fit) -> Fit:
        return replace(fit, feature_source=FeatureSource(self.layer.spec if self.layer else None, self.sites))

    def __call__(self, inputs: Inputs) -> Iterator[Tapped]:
        """For one group of rows after another."""
        if self.layer is not None:
            yield from (captured.tapped for captured in self.layer.captures(inputs, self.sites))
            return
        own, inside = read_inside(self.sites, self.model, inputs, self._read)
        features = own.outputs.log_softmax(1).clamp(min=-50) if self.task.likelihood.couples_outputs else own.outputs
        if self.task.likelihood.classes_vary:  # only their order tells anything
            features = F.pad(features, (0, _RANKS), value=-50).topk(_RANKS).values
        yield Tapped(own.layout, own.outputs, own.variance, features, inside)

    def _read(self, inputs: Inputs) -> FlatOutputs:
        with self.runner.copies.borrow(self.model, keeps_graph=inputs.wants_gradient) as twin:
            return self.task.read(self.runner(twin.module, inputs))


class Bare(Method):
    """Its one draw is the model's output, so `epistemic` is 0."""

    needs = NOTHING_NEEDED
    needs_noise = False

    def learn(self, task: Task, data: Data, validation: Data | None) -> Fit:
        """A regression's noise is NaN if there are no targets to tell it."""
        fit: Fit = Fit(task, self.given_noise(task))
        judged = validation or data
        if task.likelihood.fits_noise and fit.noise is None:
            if judged.has_targets:
                return with_noise(self, fit, judged)
            return replace(fit, noise=torch.full((task.n_outputs,), torch.nan, device=self.device))
        if task.likelihood.predicts_noise and data.has_targets:  # which keeps rows for the check of that noise
            check_data(self, task, data)
        return fit

    def predictive(self, inputs: Inputs, fit: Fit) -> Iterator[RowGroup]:
        return map(_group, PlainPass.of(self, fit)(inputs))

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        return torch.cat([own.layout.restore(own.outputs) for own in PlainPass.of(self, fit)(inputs)])[None]

    def is_tapped(self, fit: Fit) -> bool:
        return True

    def passes_once(self, fit: Fit) -> bool:
        return True


def _group(tapped: Tapped) -> RowGroup:
    def at(some: slice) -> Draws:
        return Draws(outputs[None, some], ["model"], None if variance is None else variance[some])

    outputs, variance = tapped.outputs, tapped.variance
    return RowGroup(tapped.layout, ByPositions(at, outputs.shape[0], outputs.shape[1]), tapped, outputs)


Readings = dict[str, Tensor]
"""What stages made of a pass, by name. Each tensor has the positions, or the rows, on axis 0."""


@dataclass(frozen=True)
class Observed:
    """One batch of a `fit`, as the model met it."""

    batch: Batch
    tapped: Tapped
    targets: Tensor
    """(P, C). Without labels they are the model's own predictions."""
    keep: Tensor
    """Which positions have any, (P,)."""
    ids: Tensor
    """A hash of the inputs behind each row of the output."""
    sites: list[Site]
    """What the summaries of `tapped` are of."""

    def ids_at(self, positions: Tensor) -> Tensor:
        """The id of the row that each of these positions belongs to."""
        return self.ids[positions // (len(self.keep) // len(self.ids))]


class Learner:
    """A stage during one `fit`. The learners of all stages share one pass over each data set."""

    reads_features = True
    reads_training = True
    reads_early_layers = False

    def observe(self, observed: Observed, *, held_out: bool) -> None:
        raise NotImplementedError

    def learnt(self, fit: Fit) -> Fit:
        raise NotImplementedError


@dataclass(frozen=True)
class Sets:
    """The data of a `fit`. At least one is there."""

    training: Data | None
    held_out: Data | None

    @property
    def first(self) -> Data:
        return next(filter(None, (self.training, self.held_out)))

    @property
    def labelled_held_out(self) -> Data | None:
        return self.held_out if self.held_out and self.held_out.has_targets else None


class Stage:
    """A subclass overrides what it uses. It keeps what it learns in the fit."""

    needs = Needs()

    def reserves_held_out(self, task: Task) -> bool:
        """Whether the method must do without the held-out rows."""
        return False

    def learner(self, method: Method, inner: Sequence["Stage"], fit: Fit, sets: Sets) -> Learner | None:
        """`inner` are the stages inside this one."""
        return None

    def optimism(self, fit: Fit, sets: Sets) -> float:
        """How many times larger the errors on new rows are than on the held-out rows that this stage learnt from.

        It is 1 where a rule can use those rows again as they are, and infinite where it cannot use them.
        """
        return 1.0

    def reads(self, fit: Fit) -> bool:
        """Whether a call needs `read`."""
        return False

    def read(self, tapped: Tapped, fit: Fit) -> Readings:
        raise NotImplementedError

    def transform(self, chunk: Chunk, start: int, readings: Readings, fit: Fit) -> Chunk:
        """Changes the predictive before the kernel splits it. The chunk begins at position `start` of the readings."""
        return chunk

    def finish(self, out: UncertaintyOutput, readings: Readings, fit: Fit) -> UncertaintyOutput:
        """Changes the result of a whole call, in the model's own shape."""
        return out

    def summary(self, fit: Fit) -> str | None:
        """What it learnt, in plain words."""
        return None


def joined(parts: Iterable[Readings]) -> Readings:
    """The tensors that all parts have, joined along their rows."""
    first, *others = parts
    names = [name for name in first if all(name in part for part in others)]
    return {name: torch.cat([first[name], *(part[name] for part in others)]) for name in names} if others else first


def survey(learners: Sequence[Learner], method: Method, fit: Fit, sets: Sets) -> Fit:
    features = any(learner.reads_features for learner in learners)
    early = any(learner.reads_early_layers for learner in learners)
    plain = PlainPass.found(method, fit, sets.first, features=features, early=early)
    held_out = None if sets.held_out is None else _pass(learners, plain, sets.held_out, held_out=True)
    if sets.training is not None:
        readers = [learner for learner in learners if learner.reads_training]
        seen, agreement = _pass(readers, plain, sets.training, held_out=False)
        if held_out is not None:
            require_unseen(held_out[0], seen)
            held_out[1].require_like(agreement, sets.training.ranks)
    if plain.layer and plain.layer.post_head.learning:
        plain.layer.post_head.merge(sets.first.ranks.gather("the last layer", plain.layer.post_head))
    fit = plain.noted(fit) if features else fit
    if (padding := padding_id(plain.model)) is not None:
        fit = replace(fit, padding_id=padding)
    for learner in learners:
        fit = learner.learnt(fit)
    return replace(fit, stages={name: tensor.to(method.device) for name, tensor in fit.stages.items()})


def _pass(learners: Sequence[Learner], plain: PlainPass, data: Data, *, held_out: bool) -> tuple[Tensor, Agreement]:
    """Gives the id of every row, and how well the model agrees with the targets. Without learners it does not run."""
    agreement = Agreement(plain.task)
    checks, every = OutputChecks(plain.task, data), [torch.zeros(0, dtype=torch.int64, device="cpu")]
    data.split_for(plain.model, plain.runner, plain.layer.grouping.cost if plain.layer and plain.layer.grouping else 0)
    for batch in data:
        ids = row_ids(plain.model, batch.inputs) if batch.inputs.rows else None
        if learners:
            tapped = _whole(list(plain(batch.inputs)))
            if ids is None:  # a batch that is one object, such as a graph, shows its rows only in the outputs
                ids = row_ids(plain.model, Inputs((tapped.layout.restore(tapped.outputs),), {}))
            targets, keep = checks.targets(batch, FlatOutputs(tapped.layout, tapped.outputs, tapped.variance))
            if not batch.labels_itself:
                agreement.add(tapped.outputs[keep], targets[keep])
            rows = tapped.layout.shape[0]
            own = ids.repeat_interleave(-(-rows // len(ids)))[:rows].to(keep.device)
            for learner in learners:
                learner.observe(Observed(batch, tapped, targets, keep, own, plain.sites or []), held_out=held_out)
        every += [] if ids is None else [ids]
    if learners:
        checks.finish()
    return torch.cat(data.ranks.gather("the rows", torch.cat(every))), agreement


def _whole(groups: list[Tapped]) -> Tapped:
    def cat(parts: Sequence[Tensor | None]) -> Tensor | None:
        return None if parts[0] is None else torch.cat(parts)  # type: ignore[arg-type]

    first, insides = groups[0], [group.inside for group in groups if group.inside]
    if len(groups) == 1:
        return first
    early = list(map(torch.cat, zip(*(inside.early for inside in insides), strict=True)))
    return Tapped(
        replace(first.layout, shape=(sum(group.layout.shape[0] for group in groups), *first.layout.shape[1:])),
        torch.cat([group.outputs for group in groups]),
        cat([group.variance for group in groups]),
        torch.cat([group.features for group in groups]),
        Inside(early, cat([inside.real for inside in insides])) if insides else None,
    )
