"""Inputs may hold NaN or infinite values, if the model fills them in before they meet a weight."""

import torch
from torch import Tensor, nn

from .._errors import DataError
from .._model.functional_copy import alias, functional_copy
from .._model.inputs import Inputs
from .._model.outputs import RecurrentBackward, Runner
from .._model.trials import attempt
from .batches import Batch
from .targets import is_finite


class MissingValues:
    """A model that hides such a value only later has finite outputs, but NaN in its features or its gradients.

    One backward pass shows that. It runs only on rows where a column is NaN, or infinite, for the first time.
    """

    def __init__(self, model: nn.Module, runner: Runner):
        self._model, self._runner = model, runner
        self._tried: set[tuple[int, str, int]] = set()

    def require_filled(self, batch: Batch) -> None:
        rows = self._untried_rows(batch.inputs)
        if not rows:
            return
        if attempt("give its gradients", lambda: self._spoils_gradients(batch.inputs.select(rows))):
            raise DataError(
                f"The inputs in {batch.name} hold NaN or infinite values, which reach the model's weights. Remove or "
                "repair those rows, or fill the values in at the start of the model's forward."
            )

    def _untried_rows(self, inputs: Inputs) -> list[int]:
        rows = set()
        for number, tensor in enumerate(inputs.tensors):
            if not tensor.is_floating_point() or tensor.shape[:1] != (inputs.rows,) or is_finite(tensor):
                continue
            values = tensor.to_dense().reshape(len(tensor), -1, tensor.shape[-1] if tensor.ndim > 1 else 1)
            for kind, found in (("nan", values.isnan().any(1).cpu()), ("inf", values.isinf().any(1).cpu())):
                for column in found.any(0).nonzero()[:, 0].tolist():
                    if (number, kind, column) not in self._tried:
                        self._tried.add((number, kind, column))
                        rows.add(int(found[:, column].nonzero()[0]))
        return sorted(rows)

    def _spoils_gradients(self, inputs: Inputs) -> bool:
        weights: dict[str, Tensor] = {}

        def differentiable(name: str, tensor: Tensor) -> Tensor:
            if isinstance(tensor, nn.Parameter) and tensor.is_floating_point():
                return weights.setdefault(name, tensor.detach().requires_grad_())
            return alias(name, tensor)

        with torch.enable_grad(), RecurrentBackward():
            output = self._runner(functional_copy(self._model, substitute=differentiable), inputs).output
            gradients = torch.autograd.grad(output, list(weights.values()), torch.ones_like(output), allow_unused=True)
        return not all(is_finite(gradient) for gradient in gradients if gradient is not None)
