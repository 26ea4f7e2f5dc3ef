"""A sample of a model's weights, for changes that leave version counters alone: fused optimisers, `.data` edits."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, nn

from .._runtime.torch_private import saved_tensors

_SAMPLES = 64
_GOLDEN = 0.6180339887498949  # its multiples spread evenly, and never lock on to one column of a matrix


def fingerprint(model: nn.Module) -> Tensor:
    return _join(_samples(model))


def comparing(model: nn.Module, recorded: Tensor | None) -> Callable[[], bool]:
    """Starts to copy the samples to the host, and returns a function that says whether they match.

    Asked after the call's own work is queued, it waits only for that copy, so an accelerator never runs dry.
    """
    samples = _samples(model)
    if not samples or recorded is None:
        return lambda: recorded is not None and not len(recorded)
    joined = torch.cat(samples)
    copy, backend = joined.to("cpu", non_blocking=True), torch.get_device_module(joined.device)
    done = backend.Event()
    done.record(backend.current_stream(joined.device))

    def matches() -> bool:
        done.synchronize()
        current = copy.double().nan_to_num()
        if current.shape != recorded.shape or torch.equal(current, recorded):
            return current.shape == recorded.shape
        # Casting the model rounds its weights, and is not a change.
        parts = recorded.split([len(sample) for sample in samples])
        return torch.equal(current, _join([part.to(s.dtype) for part, s in zip(parts, samples, strict=True)]))

    return matches


@torch.no_grad()
def _samples(model: nn.Module) -> list[Tensor]:
    dense = [t for t in saved_tensors(model) if t.is_floating_point() and t.layout == torch.strided]
    return [tensor.take(_indices(tensor.numel(), tensor.device)) for tensor in dense]


def _join(samples: list[Tensor]) -> Tensor:
    if not samples:
        return torch.zeros(0, dtype=torch.float64, device="cpu")
    return torch.cat(samples).cpu().double().nan_to_num()


@functools.lru_cache(maxsize=1024)
def _indices(size: int, device: torch.device) -> Tensor:
    indices = range(size) if size <= _SAMPLES else [int(i * _GOLDEN % 1 * size) for i in range(_SAMPLES)]
    return torch.tensor(indices, dtype=torch.long, device=device)
