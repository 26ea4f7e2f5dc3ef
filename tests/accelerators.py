"""What accelerators do that a CPU does not, played by the CPU."""

import contextlib
import sys

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from capsa_like._model import parameters
from capsa_like._runtime.torch_private import can_branch_cheaply

OTHER = torch.device("cpu", 1)


def make_waiting_costly(monkeypatch):
    """Make the library take the paths that avoid waiting for an accelerator, wherever it asks."""
    for module in [module for name, module in sys.modules.items() if name.startswith("capsa_like.")]:
        for name in [name for name, value in vars(module).items() if value is can_branch_cheaply]:
            monkeypatch.setattr(module, name, lambda _: False)


class TF32(TorchDispatchMode):
    """Rounds the operands of float32 convolutions to 10 bits, in a way that depends on the size of the batch.

    With `products`, those of matrix products too, as under `set_float32_matmul_precision("high")`.
    """

    def __init__(self, products=False):
        super().__init__()
        self.places = {"convolution": (0, 1), "convolution_backward": (0, 1, 2)}
        self.places |= dict.fromkeys(("mm", "bmm", "addmm", "baddbmm"), (-2, -1)) if products else {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        args = list(args)
        for place in self.places.get(func.overloadpacket.__name__.rstrip("_"), ()):
            if args[place].dtype == torch.float32:
                nearest = 0x1000 + 0x100 * (len(args[0]) % 3 - 1)
                args[place] = (args[place].contiguous().view(torch.int32) + nearest & -0x2000).view(torch.float32)
        return func(*args, **(kwargs or {}))


class Elsewhere(torch.Tensor):
    """A tensor on the device `OTHER`."""

    @staticmethod
    def __new__(cls, values):
        shape = {"strides": values.stride(), "storage_offset": values.storage_offset(), "dtype": values.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, values.shape, **shape, device=OTHER)
        tensor.values_ = values
        return tensor

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _SecondDevice(True).__torch_dispatch__(func, types, args, kwargs)

    def __repr__(self):
        return f"Elsewhere({self.values_})"

    def tolist(self):
        return self.values_.tolist()


class _SecondDevice(TorchDispatchMode):
    def __init__(self, has_float64):
        super().__init__()
        self.has_float64 = has_float64

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        is_involved = any(isinstance(leaf, Elsewhere) for leaf in tensors)
        if not is_involved and kwargs.get("device") != OTHER:
            return func(*args, **kwargs)
        indexes = name.startswith(("index", "_index_put")) and isinstance(args[1], list)
        operands = [leaf for leaf in args if isinstance(leaf, torch.Tensor)] if indexes else tensors
        mixed = any(not isinstance(leaf, Elsewhere) and leaf.ndim for leaf in operands)
        if is_involved and mixed and name not in ("copy_", "_foreach_copy_"):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}.")
        on_other_device = (
            kwargs["device"] == OTHER if kwargs.get("device") else name != "copy_" or isinstance(args[0], Elsewhere)
        )
        on_cpu = kwargs | ({"device": torch.device("cpu")} if "device" in kwargs else {})
        plain_args, plain_kwargs = tree_map_only(Elsewhere, lambda tensor: tensor.values_, (args, on_cpu))
        result = func(*plain_args, **plain_kwargs)
        if not on_other_device:
            return result
        if not self.has_float64 and any(getattr(leaf, "dtype", 0) == torch.float64 for leaf in tree_leaves(result)):
            raise TypeError("This device has no float64.")
        result = tree_map_only(torch.Tensor, Elsewhere, result)
        return return_and_correct_aliasing(func, args, kwargs, result) if is_involved else result


class _Moves(TorchFunctionMode):
    """Torch takes every CPU for one device in these."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == OTHER:
            return func(*args, **kwargs | {"device": "cpu"}).to(OTHER)
        if func is torch.Tensor.new_tensor and isinstance(args[0], Elsewhere):
            return func(args[0].values_, *args[1:], **kwargs).to(OTHER)
        on_cpu = func in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and not isinstance(args[0], Elsewhere)
        if on_cpu and any(isinstance(index, Elsewhere) and index.ndim for index in tree_leaves(args[1])):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor (cpu)")
        return func(*args, **kwargs)


@contextlib.contextmanager
def second_device(*, has_float64):
    parameters._has_float64.cache_clear()
    try:
        with _SecondDevice(has_float64), _Moves():
            yield OTHER
    finally:
        parameters._has_float64.cache_clear()


def move(module, device):
    """As `module.to`, which cannot change a tensor's class."""
    moved = {}
    for part in module.modules():
        for registry in (part._parameters, part._buffers):
            for name, tensor in registry.items():
                if tensor is not None and id(tensor) not in moved:
                    new = tensor.detach().to(device)
                    is_parameter = isinstance(tensor, torch.nn.Parameter)
                    moved[id(tensor)] = tensor, torch.nn.Parameter(new, tensor.requires_grad) if is_parameter else new
                registry[name] = None if tensor is None else moved[id(tensor)][1]
    return module
