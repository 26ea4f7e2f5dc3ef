"""Sum the same curvature with BackPACK's backward passes in place of the native ones.

BackPACK knows a model as a chain of the modules that it has rules for, and can be wrong without notice on anything
else. So its sums over the first rows are checked against the native ones.
"""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor, nn

from .._autodiff.blocks import Block
from .._autodiff.jacobians import DenseJacobian
from .._errors import WARNING_FILTERS, ModelError, OptionError
from .._kernel.decomposition import Family
from .._kernel.layout import Layout
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.loss import OutputHessian
from .._model.inputs import Inputs
from .._model.task import Task
from .._runtime.torch_private import unwrap
from .curvatures import KFAC, Curvature, Diagonal

_USE_NATIVE = 'Pass backend="native", which sums the same curvature.'


class Backpack:
    """The back end for one fit."""

    def __init__(self, model: nn.Module, task: Task, blocks: Sequence[Block]):
        self._model, self._task, self._blocks = model, task, blocks
        self._extended: _ExtendedModel | None = None

    def add(
        self,
        sums: Sequence[Curvature],
        inputs: Inputs,
        layout: Layout,
        present: Tensor,
        hessian: OutputHessian,
        add_natively: Callable[[Sequence[Curvature]], None],
    ) -> None:
        """Add a batch to `sums`. `present` marks the outputs that have a target, (P, C)."""
        likelihood, labelled = self._task.likelihood, present.any(1)
        if not present[labelled].all():
            raise ModelError(f"BackPACK needs all of a row's targets or none, and some are missing. {_USE_NATIVE}")
        if not self._task.loss_is_nll:
            raise OptionError(f"BackPACK cannot honour this loss. {_USE_NATIVE}")
        if likelihood.summed_criterion is None or len(labelled) != inputs.rows or inputs.kwargs:
            raise ModelError(
                "BackPACK needs positional inputs, one prediction for each row, and classification, binary or "
                f"regression. This is {likelihood.name} with outputs of shape {layout.shape}. {_USE_NATIVE}"
            )
        inputs = inputs.select(labelled.nonzero()[:, 0].tolist())
        if self._extended is None:
            add_natively(expected := copy.deepcopy(sums))
            self._extended = self._extend(sums, expected, inputs, hessian)
        self._extended.add(sums, inputs, hessian)

    def _extend(
        self, empty: Sequence[Curvature], expected: Sequence[Curvature], inputs: Inputs, hessian: OutputHessian
    ) -> "_ExtendedModel":
        """Return an extended copy of the model whose sums over these inputs are the `expected` ones."""
        try:
            import backpack  # noqa: F401
        except ImportError as error:
            raise OptionError(
                f'backend="backpack" needs backpack-for-pytorch, which the extra "backpack" installs. {_USE_NATIVE}'
            ) from error
        cause = None
        for convert in (False, True):  # the converter rewrites sums, such as a residual, as modules
            sums = copy.deepcopy(empty)
            try:
                extended = _ExtendedModel(self._model, self._task.likelihood, self._blocks, convert)
                extended.add(sums, inputs, hessian)
            except Exception as error:  # it reports what it lacks in many ways, and the first is raised below
                cause = cause or error
                continue
            pairs = zip(expected, sums, strict=True)
            if all((a.total - b.total).norm() <= 0.01 * a.total.norm() + 1e-20 for a, b in pairs):
                return extended
        reason = f"{type(cause).__name__}: {cause}" if cause else "its curvature is not that of the model's gradients"
        raise ModelError(f"BackPACK does not support this model ({reason}). {_USE_NATIVE}") from cause


class _ExtendedModel:
    """A copy of the model, since BackPACK leaves hooks on modules and results on parameters."""

    def __init__(self, model: nn.Module, likelihood: Likelihood, blocks: Sequence[Block], convert: bool):
        from backpack import extend

        module = copy.deepcopy(unwrap(model)).eval().requires_grad_(False)
        names = {name for block in blocks for name in block.names}
        self._weights: Any = {name: p.requires_grad_() for name, p in module.named_parameters() if name in names}
        for part in module.modules():
            if getattr(part, "inplace", False):
                part.inplace = False  # type: ignore[assignment]
        self._module, self._likelihood = extend(module, use_converter=convert), likelihood
        assert likelihood.summed_criterion is not None
        self._criterion = extend(likelihood.summed_criterion(reduction="sum"))

    def add(self, sums: Sequence[Curvature], inputs: Inputs, hessian: OutputHessian) -> None:
        from backpack import backpack, extensions

        def extension_for(curvature: Curvature) -> Any:
            if isinstance(curvature, KFAC):
                return _expanded_kflr
            if isinstance(curvature, Diagonal) and all(part is None for part in vars(curvature.basis).values()):
                return extensions.DiagGGNExact
            return extensions.SqrtGGNExact

        needed = [extension_for(curvature) for curvature in sums]
        with torch.enable_grad(), WARNING_FILTERS, warnings.catch_warnings(action="ignore", category=UserWarning):
            loss = self._loss(self._module(*inputs.map(Tensor.clone).args), hessian)
            with backpack(*(extension() for extension in set(needed))):
                loss.backward()
        for curvature, extension in zip(sums, needed, strict=True):
            block = curvature.block
            if extension is _expanded_kflr:
                g = self._weights[block.parameter].kflr[0]
                curvature.total += g if curvature.total.ndim == 3 else g.diagonal()
            elif extension is extensions.DiagGGNExact:
                curvature.total += block.gather({n: self._weights[n].diag_ggn_exact.flatten() for n in block.names})
            else:
                curvature.add_jacobians(self)

    def of(self, block: Block) -> DenseJacobian:
        """Return a block's Jacobian along the roots of Λ, from the last backward pass."""
        roots = block.gather({name: self._weights[name].sqrt_ggn_exact.flatten(2) for name in block.names})
        return DenseJacobian(rearrange(roots, "root batch group z d -> batch group root z d"))

    def _loss(self, outputs: Tensor, hessian: OutputHessian) -> Tensor:
        """Return a loss with the Hessian Λ. The GGN does not depend on the targets, so they are zeros."""
        from backpack import extend

        if self._likelihood.family is Family.CATEGORICAL:
            return self._criterion(outputs, outputs.new_zeros(len(outputs), dtype=torch.long))
        if self._likelihood.fits_noise:  # squared error has the Hessian 2
            precision = hessian.diagonal()[0]
            whiten = nn.utils.skip_init(nn.Linear, len(precision), len(precision), bias=False)
            whiten.weight = nn.Parameter((precision / 2).sqrt().diag().to(outputs), requires_grad=False)
            outputs = extend(whiten)(outputs)
        return self._criterion(outputs, torch.zeros_like(outputs))


def _expanded_kflr() -> Any:
    """Return BackPACK's KFLR, except that a convolution's positions count as examples, where it would sum them."""
    from backpack.extensions import KFLR
    from backpack.extensions.secondorder.hbp.convnd import HBPConvNd

    class Expanded(HBPConvNd):
        def weight(self, extension: Any, module: nn.Module, g_in: Any, g_out: Any, roots: Tensor) -> list[Tensor]:
            vectors = rearrange(roots, "root batch channel ... -> (root batch ...) channel")
            return [vectors.T @ vectors]

    extension = KFLR()
    for n_axes, kind in enumerate((nn.Conv1d, nn.Conv2d, nn.Conv3d), 1):
        extension.set_module_extension(kind, Expanded(n_axes), overwrite=True)
    return extension
