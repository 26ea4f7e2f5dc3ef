"""The one pass over each data set that all stages learn from."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._data.coding import Agreement
from .._data.data import Data
from .._data.output_checks import OutputChecks
from .._data.overlap import require_unseen, row_ids
from .._model.inputs import Inputs
from .._model.padding import padding_id
from .._model.taps import Inside, Tapped
from .._model.task import FlatOutputs
from .fit import Fit
from .method import Method
from .plain import PlainPass
from .stage import Learner, Observed, Sets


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
        fit = replace(fit, stage_metadata=fit.stage_metadata | {"padding": padding})
    for learner in learners:
        fit = learner.learnt(fit)
    return replace(fit, stages={name: tensor.to(method.device) for name, tensor in fit.stages.items()})


def _pass(learners: Sequence[Learner], plain: PlainPass, data: Data, *, held_out: bool) -> tuple[Tensor, Agreement]:
    """Gives the id of every row, and how well the model agrees with the targets. Without learners it does not run."""
    agreement = Agreement(plain.task)
    checks, every = OutputChecks(plain.task, data), [torch.zeros(0, dtype=torch.int64, device="cpu")]
    data.split_for(
        plain.model, plain.runner, plain.layer.grouping["cost"] if plain.layer and plain.layer.grouping else 0
    )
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
