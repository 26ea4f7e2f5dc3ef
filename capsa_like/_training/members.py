"""Train a whole grid of members: those that are not saved yet, together where that is faster."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from .._model.functional_copy import with_tensors
from .._model.stacking import is_small
from . import adam, custom
from .checkpoints import Checkpoints
from .job import Job, Member
from .stack import Stacker, has_dropout, step_values

Own = dict[str, Tensor]
"""A member's tensors that differ from the model's. Frozen parameters are not among them."""


def train_members(job: Job, members: Sequence[Member], checkpoints: Checkpoints | None) -> list[Own]:
    done = {member: own for member in members if checkpoints and (own := checkpoints.load(member))}
    missing = {str(member) for member in members if member not in done}
    # A stack's size changes its rounding, so one that was saved in part runs again whole.
    due = {m for m in members if m not in done or (checkpoints and missing.intersection(checkpoints.stack_of(m)))}
    for finished in _trained(job, members, due) if due else ():
        for member, own in finished.items():
            if member not in done:
                done[member] = _require_finite(job, member, own)
                if checkpoints:
                    checkpoints.save(member, own, list(finished))
    return [done[member] for member in members]


def _trained(job: Job, members: Sequence[Member], due: set[Member]) -> Iterator[dict[Member, Own]]:
    """The members that are due, as they finish: alone, or a stack at a time."""
    if job.train_fn is not None:
        yield from ({member: custom.train(job, member)} for member in members if member in due)
        return
    values = step_values(job)
    small = is_small(values, job.device)
    own_masks = small and has_dropout(job)
    stacker = Stacker.suited(job, members, values, own_masks) if small else None
    size = stacker.size if stacker else 1
    for start in range(0, len(members), size):
        group = [member for member in members[start : start + size] if member in due]
        if group and stacker and (stacked := stacker.train(group)):
            yield dict(zip(group, stacked, strict=True))
        else:
            yield from ({one: adam.train(job, one, own_masks=own_masks)} for one in group)


def _require_finite(job: Job, member: Member, own: Own) -> Own:
    returned = job.runner(with_tensors(job.model, own), job.data.preview()[0].inputs)
    if not job.task.likelihood.usable(job.task.read(returned).outputs).isfinite().all():
        raise member.diverged("in training: its outputs are not finite", "Lower the learning rate.")
    return own
