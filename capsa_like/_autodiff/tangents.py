"""J Δθ for many Δθ: how the outputs move under draws of the weights, at one cost for any number of outputs."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .._model.graph import leaves_behind
from .._model.inputs import Inputs
from .._runtime.seeds import generator
from .recorder import UnfusedOps
from .trace import Network, detached


class Tangents:
    """Jᵀv is linear in v, so differentiating it in v gives J. That needs a differentiable backward pass.

    Without one, `by_rows` builds the dense Jacobian.
    """

    def __init__(self, network: Network, inputs: Inputs, *, by_rows: bool = False):
        self._keeps_graph = inputs.wants_gradient
        with torch.inference_mode(False), torch.enable_grad():
            module, leaves = network.differentiable()
            with UnfusedOps(twice=True):
                returned = network.runner(module, inputs if self._keeps_graph else inputs.map(Tensor.detach))
            reading = network.task.read(returned)
            outputs = reading.outputs
            reached = {id(leaf) for leaf in leaves_behind(outputs)}
            self._leaves = {name: leaf for name, leaf in leaves.items() if id(leaf) in reached}
            self._dummy = torch.randn(
                outputs.shape, generator=generator(0, device=outputs.device), device=outputs.device
            )
            self._dummy = self._dummy.to(outputs.dtype).requires_grad_()
            self._rows: list[Tensor] | None = None
            if by_rows:
                rows = [self._vjp(value, None, self._keeps_graph) for value in outputs.flatten()]
                self._rows = [torch.stack(column).reshape(len(rows), -1) for column in zip(*rows, strict=True)]
            else:
                self._pulled = self._vjp(outputs, self._dummy, True)
        self.reading = reading if self._keeps_graph else detached(reading)

    def _vjp(self, outputs: Tensor, cotangent: Tensor | None, graph: bool) -> tuple[Tensor, ...]:
        leaves = list(self._leaves.values())
        options = {"retain_graph": True, "create_graph": graph, "materialize_grads": True}
        return torch.autograd.grad(outputs, leaves, cotangent, **options) if leaves else ()

    def jvp(self, changes: Mapping[str, Tensor]) -> Tensor:
        """(S, elements) for each parameter -> (S, P, C)"""
        outputs = self.reading.outputs
        moved = outputs.new_zeros(len(next(iter(changes.values()))), *outputs.shape)
        if self._rows is not None:
            for name, rows in zip(self._leaves, self._rows, strict=True):
                moved = moved + (changes[name] @ rows.T.to(outputs)).view_as(moved)
            return moved
        live = {name: pulled for name, pulled in zip(self._leaves, self._pulled, strict=True) if pulled.requires_grad}
        options = {"retain_graph": True, "create_graph": self._keeps_graph, "materialize_grads": True}
        for draw in range(len(moved) if live else 0):
            directions = [changes[name][draw].view(pulled.shape).to(pulled) for name, pulled in live.items()]
            moved[draw] = torch.autograd.grad(list(live.values()), self._dummy, directions, **options)[0]
        return moved

    def error(self) -> float:
        """How far ⟨v, J Δ⟩ is from ⟨Jᵀv, Δ⟩. A backward pass that leaves autograd makes the first too small."""
        pulled = {
            name: part.detach().to(self._dummy.device).double()
            for name, part in zip(self._leaves, self._pulled, strict=True)
        }
        norms = {name: part.norm().clamp(min=1e-30) for name, part in pulled.items()}
        if not pulled:
            return 0.0
        moved = self.jvp({name: (part / norms[name]).reshape(1, -1) for name, part in pulled.items()})
        return abs(float((moved * self._dummy.detach()).sum() / sum(norms.values())) - 1)
