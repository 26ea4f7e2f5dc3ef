"""Tell the positions that cannot reach a label, such as padding, from those that a ReLU happens to switch off.

Both have no gradient. KFAC must leave out only the first kind, so it takes one backward pass with the gates open.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.utils.hooks import RemovableHandle

_GATES = {"relu", "relu6", "hardtanh", "threshold", "max_pool1d", "max_pool2d", "max_pool3d"}
_GATES |= {f"adaptive_{name}" for name in _GATES if "pool" in name}


class Gates:
    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []

    def run(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        """The operation, with hooks that pass a gradient from its result to all of its input until `close`."""
        if name.strip("_").removesuffix("_with_indices") not in _GATES or not (args and args[0].requires_grad):
            return func(*args, **kwargs)
        arrived: list[Tensor] = []

        def leak(gradient: Tensor) -> Tensor:
            if not arrived or arrived[0] is None:
                return gradient
            spread = arrived[0] if arrived[0].shape == gradient.shape else F.interpolate(arrived[0], gradient.shape[2:])
            return gradient + spread

        self._handles.append(args[0].register_hook(leak))
        result = func(*args, **kwargs)
        if node := (result if isinstance(result, Tensor) else result[0]).grad_fn:
            # A node's hook runs after its tensor's, so this one sees what the next gate has leaked.
            self._handles.append(node.register_prehook(lambda gradients: arrived.append(gradients[0])))
        return result

    def close(self) -> None:
        for handle in self._handles:
            handle.remove()
