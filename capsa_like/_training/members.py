"""Train a whole grid of members: those that are not saved yet, together where that is faster."""

from collections.abc import Iterator, Sequence

from torch import Tensor

from .._model.stacking import is_small
from .._model.twin import with_tensors
from . import adam, custom
from .checkpoints import Checkpoints
from .job import Job, Member
from .stack import Stacker, step_values

Own = dict[str, Tensor]
"""A member's tensors that differ from the model's. Frozen parameters are not among them."""


def train_members(job: Job, members: Sequence[Member], checkpoints: Checkpoints | None) -> list[Own]:
    done = {member: own for member in members if checkpoints and (own := checkpoints.load(member))}
    for member, own in _trained(job, members, set(members) - set(done)):
        inputs = job.data.preview()[0].inputs
        if not job.runner(with_tensors(job.model, own), inputs).output.isfinite().all():
            raise member.diverged("in training: its outputs are not finite", "Lower the learning rate.")
        if checkpoints:
            checkpoints.save(member, own)
        done[member] = own
    return [done[member] for member in members]


def _trained(job: Job, members: Sequence[Member], missing: set[Member]) -> Iterator[tuple[Member, Own]]:
    """The missing members, as they finish."""
    if not missing:
        return
    if job.train_fn is not None:
        yield from ((member, custom.train(job, member)) for member in members if member in missing)
        return
    values = step_values(job)
    stacker = Stacker.suited(job, members, values)
    size = stacker.size if stacker else 1
    for start in range(0, len(members), size):
        group = [member for member in members[start : start + size] if member in missing]
        if group and stacker and (stacked := stacker.train(group)):
            yield from zip(group, stacked, strict=True)
        else:
            yield from ((one, adam.train(job, one, own_masks=is_small(values, job.device))) for one in group)
