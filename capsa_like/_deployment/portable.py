"""Operations that ONNX lacks, written in those that it has.

Its exporter would turn `expm1` into exp(x) − 1, which in float32 loses the digits of a small `epistemic`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def portable_forms() -> dict[Any, Callable[..., Any]]:
    aten = torch.ops.aten
    return {
        aten.expm1.default: lambda x: (x.double().exp() - 1).to(x.dtype),
        aten.log1p.default: _log1p,
        aten.log_sigmoid_forward.default: lambda x: (x.clamp(max=0) - _log1p((-x.abs()).exp()), x.new_zeros(0)),
        aten.linalg_cholesky_ex.default: _cholesky,
        aten.nansum.default: lambda x, *axes, **options: x.nan_to_num(0).sum(*axes, **options),
    }


def _log1p(x: Tensor) -> Tensor:
    wide = x.double()
    return torch.where(wide.abs() < 1e-8, wide, (1 + wide).log()).to(x.dtype)


def _cholesky(matrices: Tensor, **_: Any) -> tuple[Tensor, Tensor]:
    """One column at a time."""
    columns, index = [], torch.arange(matrices.shape[-1], device=matrices.device)
    for number in range(matrices.shape[-1]):
        pivot = matrices[..., number, number, None]
        columns.append(matrices[..., number] * (index >= number) / torch.where(pivot > 0, pivot, 1).sqrt())
        matrices = matrices - columns[-1][..., :, None] * columns[-1][..., None, :]
    return torch.stack(columns, -1), matrices.new_zeros(matrices.shape[:-2], dtype=torch.int32)
