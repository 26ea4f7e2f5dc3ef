"""A hash of tensors that is the same on every device and in every process."""

import hashlib
from collections.abc import Iterable

import torch
from torch import Tensor


def digest(tensors: Iterable[Tensor]) -> str:
    state = hashlib.sha256()
    for tensor in tensors:
        values = tensor.detach().to_dense().cpu().flatten()
        state.update(str(tuple(tensor.shape)).encode())
        state.update(values.new_empty(len(values)).copy_(values).view(torch.uint8).numpy().data)
    return state.hexdigest()


def text_digest(words: Iterable[str]) -> str:
    return hashlib.sha256(" ".join(words).encode()).hexdigest()
