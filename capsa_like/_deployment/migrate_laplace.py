"""Part of migrations.py."""

from typing import Any

from torch import Tensor

from .._autodiff.blocks import Block
from .._autodiff.jacobians import BlockBasis
from .._autodiff.last_layer import LastLayerSpec
from .._core.fit import by_folder
from .._laplace.last_layer import LastLayerState
from .._laplace.network import NetworkState
from .._laplace.posterior import Factor, Posterior, Standardisation

_BLOCK_KEYS = ("name", "kind", "groups", "results", "features", "start", "transposed", "bias", "bias_start")


def laplace_state(tensors: dict[str, Tensor], facts: dict[str, Any], last_layer: LastLayerSpec | None) -> Any:
    """Return the state of a Laplace fit, or None if these are not one's."""
    if "factors" in facts:
        return _network_laplace_state(tensors, facts)
    if "variances" not in tensors or last_layer is None:
        return None
    precision, prior_scale, joint = tensors["precision"], tensors["units"], "basis/vectors" in tensors
    left = tensors["basis/vectors"].flatten(0, 1) if joint else tensors.get("basis/results")
    left, right = (None if side is None else side[None] for side in (left, tensors.get("basis/features")))
    factor = Factor(
        BlockBasis(prior_scale[None, :, None], left, right),
        tensors["variances"].view(1, len(prior_scale), -1),
        float(precision[0] * prior_scale[0].square()),
        joint,
        Standardisation(tensors["shift"], tensors["scale"]) if "shift" in tensors else None,
    )
    return LastLayerState(facts["curvature"], Posterior([factor]), precision, facts.get("log_evidence"), last_layer)


def _network_laplace_state(tensors: dict[str, Tensor], facts: dict[str, Any]) -> NetworkState:
    folders, precision, factors, blocks = by_folder(tensors), tensors["precision"], [], []
    for index, factor in enumerate(facts["factors"]):
        folder = folders[str(index)]
        basis = BlockBasis(folder.get("units"), folder.get("left"), folder.get("right"))
        size = 1.0 if basis.prior_scale is None else float(basis.prior_scale.log().mean().exp())
        delta = 1.0 if factor["joint"] else float(precision[index]) * size**2  # a joint factor's "units" include δ
        factors.append(Factor(basis, folder["variances"], delta, factor["joint"]))
        blocks += [Block(*(block[key] for key in _BLOCK_KEYS)) for block in factor["blocks"]]
    log_evidence, unreached = facts.get("log_evidence"), facts.get("unreached", [])
    return NetworkState(facts["curvature"], Posterior(factors), precision, log_evidence, blocks, unreached)
