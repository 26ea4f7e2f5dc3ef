"""Train a member with the user's own function, and check that it did what a member needs."""

import itertools

import torch
from torch import Tensor, nn

from .._errors import ModelError, OptionError
from .._model import fingerprint
from .._model.batches import Inputs
from .._model.data import progress_bar
from .._model.outputs import alike
from .._model.twin import named_tensors, twin, with_tensors
from .._seeds import seeded_globals
from .initial import initial, own_tensors
from .job import Job, Member
from .loader import member_loader

_CONTRACT = "train_fn(member, loader) must train the module that it is given, in place, on the loader that it is given."


def train(job: Job, member: Member) -> dict[str, Tensor]:
    assert job.train_fn is not None
    weights, users = job.weights_of(member), fingerprint.fingerprint(job.model)
    epochs = iter(progress_bar(itertools.count(), job.data.progress, desc=f"member {member}", unit="epoch"))
    with seeded_globals(member.seed, job.device), torch.enable_grad():
        module = initial(job.model, job.init, for_user=True)
        loader = member_loader(job.data, weights, member.seed, epochs.__next__)
        shapes = {name: tensor.shape for name, tensor in named_tensors(module)}
        began = {name: tensor.detach().clone() for name, tensor in module.named_parameters() if tensor.requires_grad}
        try:
            job.train_fn(module, loader)
        except Exception as error:
            error.add_note(f"This came from train_fn, on member {member}.")
            raise
    tensors = dict(named_tensors(module.to(job.device)))
    if not torch.equal(users, fingerprint.fingerprint(job.model)):
        raise OptionError(f"train_fn changed the weights of the model itself, on member {member}. {_CONTRACT}")
    if odd := sorted(name for name, _ in shapes.items() ^ {name: t.shape for name, t in tensors.items()}.items()):
        raise OptionError(f"train_fn added, removed or reshaped {odd[0]!r} of member {member}. Do that to the model.")
    if all(torch.equal(tensors[name], tensor) for name, tensor in began.items()):
        raise OptionError(f"train_fn left the weights of member {member} as they were. {_CONTRACT}")
    if weights is not None and not loader.epochs.used:
        raise OptionError(f"train_fn never read its loader, so member {member} ignores its weights. {_CONTRACT}")
    own, inputs = own_tensors(tensors, job.model), job.data.preview()[0].inputs
    kept, trained = (_output(job, one, inputs) for one in (with_tensors(job.model, own), twin(module)))
    if kept.isfinite().all() and not alike(kept, trained):
        raise ModelError(
            f"Member {member} depends on something that train_fn changed outside its parameters and buffers, and only "
            "those are kept. Register it as a buffer, or set it on the model before wrapping."
        )
    return own


def _output(job: Job, module: nn.Module, inputs: Inputs) -> Tensor:
    with seeded_globals(job.seed, job.device):
        return job.runner(module, inputs).output
