"""Train a member with the user's own function, and check that it did what a member needs."""

import itertools

import torch
from torch import Tensor, nn

from .._data.data import progress_bar
from .._errors import ModelError, OptionError, warn
from .._model import fingerprint
from .._model.functional_copy import functional_copy, named_tensors, with_tensors
from .._model.inputs import Inputs
from .._model.outputs import alike
from .._runtime.seeds import seeded_globals
from .._runtime.torch_private import NormWithStatistics, unwrap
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
        loader.epochs.least = 1 + any(isinstance(part, NormWithStatistics) for part in module.modules())
        shapes = {name: tensor.shape for name, tensor in named_tensors(module)}
        began = {name: tensor.detach().clone() for name, tensor in module.named_parameters() if tensor.requires_grad}
        try:
            returned = job.train_fn(module, loader)
        except Exception as error:
            error.add_note(f"This came from train_fn, on member {member}.")
            raise
    if isinstance(returned, nn.Module) and returned is not job.model and module not in returned.modules():
        module = unwrap(returned)  # such as a copy from its best epoch
    tensors = dict(named_tensors(module.to(job.device)))
    if not torch.equal(users, fingerprint.fingerprint(job.model)):
        raise OptionError(f"train_fn changed the weights of the model itself, on member {member}. {_CONTRACT}")
    if odd := sorted(name for name, _ in shapes.items() ^ {name: t.shape for name, t in tensors.items()}.items()):
        raise OptionError(f"train_fn added, removed or reshaped {odd[0]!r} of member {member}. Do that to the model.")
    if all(torch.equal(tensors[name], tensor) for name, tensor in began.items()):
        raise OptionError(f"train_fn left the weights of member {member} as they were. {_CONTRACT}")
    if weights is not None:
        _check_reading(member, loader.epochs.read, int(job.examples.sum()))
    frozen = [name for name, start in began.items() if not tensors[name].requires_grad and start.equal(tensors[name])]
    if job.init == "fresh" and frozen and any(p.requires_grad for p in module.parameters()):
        warn(
            f"train_fn froze {frozen[0]!r} after it was drawn anew, so it stays random. Freeze it in the model before "
            'wrapping, or pass init="trained".'
        )
    own, inputs = own_tensors(tensors, job.model), job.data.preview()[0].inputs
    kept, trained = (_output(job, one, inputs) for one in (with_tensors(job.model, own), functional_copy(module)))
    if kept.isfinite().all() and not alike(kept, trained):
        raise ModelError(
            f"Member {member} depends on something that train_fn changed outside its parameters and buffers, and only "
            "those are kept. Register it as a buffer, or set it on the model before wrapping."
        )
    return own


def _check_reading(member: Member, read: float, examples: int) -> None:
    advice = "Train on that loader, or apply loader.weights yourself to the examples of loader.dataset."
    if not read:
        raise OptionError(f"train_fn never read its loader, so member {member} ignores its weights. {advice}")
    if read < examples / 2:
        warn(f"train_fn read under half an epoch of its loader, which alone carries the bootstrap's weights. {advice}")


def _output(job: Job, module: nn.Module, inputs: Inputs) -> Tensor:
    with seeded_globals(job.seed, job.device):
        return job.runner(module, inputs).output
