"""The structures in which the GGN H = Σ JᵀΛJ is summed: its diagonal, KFAC, EKFAC and the full matrix.

Each is one class, which both collectors feed. For a linear last layer, H = Σₚ Λₚ ⊗ aₚaₚᵀ in closed form, over positions
p with features aₚ (D,) and a Hessian Λₚ (Z, Z) in the pre-activations. For other layers, autodiff supplies the
Jacobians along the columns v of a root of Λ, so that H = Σ (Jᵀv)(Jᵀv)ᵀ. `posterior.py` explains the shape (G, Z, D).
"""

from collections.abc import Sequence
from functools import cached_property
from typing import ClassVar, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .._autodiff.blocks import Block, Jacobians, JacobianSource, joined_jacobian
from .._autodiff.jacobians import BlockBasis, DenseJacobian, FactoredJacobian
from .._errors import ModelError
from .._likelihoods.loss import Hessian
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.ranks import Ranks
from .posterior import GGN, Eigen, JointGGN, Standardisation, eigh

CURVATURES: dict[str, type["Curvature"]] = {}

_PATCH_THINNING = 8  # a sampled Fisher keeps one in so many of an example's positions for KFAC's A
_MIN_THINNED_POSITIONS = 128  # so that an example keeps 16 positions
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Curvature:
    """A running sum of H over one block of weights. A subclass that sets `name` becomes a value of `curvature=`."""

    name: ClassVar[str]
    passes: ClassVar[int] = 1
    joint: ClassVar[bool] = False
    """Whether one sum couples all blocks, and so needs their exact, dense Jacobians."""
    has_closed_form: ClassVar[bool] = True
    """Whether it has `add_features`. If not, a linear last layer goes through autodiff too."""
    follows_shifts: ClassVar[bool] = True
    """Whether the sums determine those of shifted features."""
    decomposition: ClassVar[type[GGN]] = GGN
    """The class that makes a posterior from the results of `eigen`."""

    total: Tensor
    """The sum that the Jacobians go into."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            CURVATURES[cls.name] = cls

    def __init__(self, block: Block, like: Tensor):
        """`like` has the device and the type of the statistics."""
        self.block, self.like = block, like

    @classmethod
    def for_last_layer(cls, block: Block, like: Tensor) -> Self:
        """Return an empty sum for `add_features`."""
        return cls(block, like)

    @classmethod
    def for_blocks(cls, blocks: list[Block], like: Tensor) -> list["Curvature"]:
        """Return empty sums for `add_jacobians`: one for each block, or a single one if `joint`."""
        return [cls(block, like) for block in blocks]

    def add_features(self, features: Tensor, hessian: Hessian) -> None:
        """Add Σₚ Λₚ ⊗ aₚaₚᵀ for a last layer's features (P, D), in float64."""
        raise NotImplementedError

    def add_jacobians(self, jacobians: JacobianSource) -> None:
        """Add Σ (Jᵀv)(Jᵀv)ᵀ."""
        raise NotImplementedError

    def totals(self) -> list[Tensor]:
        """Return all running sums, so that those of other ranks can be added in place."""
        return [self.total]

    @staticmethod
    def merge(sums: Sequence["Curvature"], ranks: Ranks) -> None:
        """Add the other ranks' sums to those of `for_blocks`."""
        ranks.all_reduce("the curvature", [total for curvature in sums for total in curvature.totals()])

    def standardise(self, standardisation: Standardisation) -> None:
        """Turn a last layer's sums into those of the standardised features."""
        raise NotImplementedError

    def eigen(self, scale: Tensor | None) -> Eigen:
        """Diagonalise the H of the weights divided by `scale`, (G, Z, 1)."""
        raise NotImplementedError

    @staticmethod
    def peak_values(n_preactivations: int, n_features: int) -> int:
        """Return the most float64 values that a last layer needs, the eigensolver's work included."""
        return 5 * n_preactivations * n_features

    @classmethod
    def peak_bytes(cls, blocks: Sequence[Block], itemsize: int) -> int:
        """Return the most bytes that these blocks need, the eigensolver's work included."""
        return 3 * itemsize * sum(block.size for block in blocks)

    @classmethod
    def describe(cls, block: Block) -> str:
        """Return the structure that this block gets, as `summary` words it."""
        return cls.name


class Diagonal(Curvature):
    """H ≈ diag H. It ignores that features are correlated, which usually overstates the variance."""

    name = "diagonal"
    follows_shifts = False

    def __init__(self, block: Block, like: Tensor, basis: BlockBasis | None = None):
        """With a `basis` U ⊗ V, it sums the diagonal in that basis."""
        super().__init__(block, like)
        self.basis = basis or BlockBasis()
        self.total = like.new_zeros(block.shape)

    def add_features(self, features: Tensor, hessian: Hessian) -> None:
        """Add λ_zd = Σₚ (u_zᵀ Λₚ u_z) (v_dᵀ aₚ)²."""
        scale, left, right = self.basis.prior_scale, self.basis.left, self.basis.right
        if left is not None:
            along = hessian.along((scale * left)[0] if scale is not None else left[0])
        else:
            along = hessian.diagonal() if scale is None else scale.flatten().square() * hessian.diagonal()
        self.total[0].addmm_(along.T, (features if right is None else features @ right[0]).square())

    def add_jacobians(self, jacobians: JacobianSource) -> None:
        if (jacobian := jacobians.of(self.block)) is not None:
            self.total += jacobian.ggn_diagonal(self.basis)

    def standardise(self, standardisation: Standardisation) -> None:
        self.total *= standardisation.scale.square()

    def eigen(self, scale: Tensor | None) -> Eigen:
        """Rescale the diagonal. That is exact if `scale` is the basis's times a factor for each diagonal block of U."""
        basis, values = self.basis, self.total
        if scale is not None:
            gain = (scale if basis.prior_scale is None else scale / basis.prior_scale).square()
            if basis.left is not None:
                gain = basis.left.square().mT @ gain
            values = (gain * values).clamp_(min=0)
        return Eigen(values, basis.left, basis.right)


class KFAC(Curvature):
    """H ≈ G ⊗ A (Martens and Grosse, 2015; Ritter, Botev and Barber, 2018). It is exact if all positions share one Λ.

    G = Σ ggᵀ sums over the gradients g in the pre-activations, which for a last layer is Σ Λ. A is the mean of aaᵀ
    over the positions that reach a label. Both are float64, and a factor that is too wide keeps only its diagonal.
    """

    name = "kfac"

    def __init__(self, block: Block, like: Tensor, dense: tuple[bool, bool] | None = None):
        """`dense` says whether G and A are held whole."""
        super().__init__(block, like)
        groups, *widths = block.shape
        self.total, self._feature_products = (
            like.new_zeros((groups, width, width) if whole else (groups, width), dtype=torch.float64)
            for width, whole in zip(widths, dense or _dense_factors(block), strict=True)
        )
        self._count = like.new_zeros((), dtype=torch.float64)

    @classmethod
    def for_last_layer(cls, block: Block, like: Tensor) -> Self:
        return cls(block, like, dense=(block.n_preactivations <= budgets.DENSE_HEAD_FACTOR, True))

    @classmethod
    def for_blocks(cls, blocks: list[Block], like: Tensor) -> list[Curvature]:
        return [Diagonal(block, like) if block.kind == "flat" else cls(block, like) for block in blocks]

    def add_features(self, features: Tensor, hessian: Hessian) -> None:
        self.total += hessian.sum() if self.total.ndim == 3 else hessian.diagonal().sum(0)
        self._feature_products[0].addmm_(features.T, features)
        self._count += len(features)

    def add_jacobians(self, jacobians: JacobianSource) -> None:
        """Add to G. `add_inputs` adds to A."""
        if (jacobian := jacobians.of(self.block)) is not None:
            assert not isinstance(jacobian, DenseJacobian)
            _add_outer_products(self.total, jacobian.preactivations)

    def add_inputs(self, reach: Jacobians, sampled: list[int]) -> None:
        """Add to A the positions where `reach` has a gradient. `sampled` numbers the examples that may be thinned."""
        if (jacobian := reach.of(self.block)) is None:
            return
        if isinstance(jacobian, DenseJacobian):
            raise ModelError(
                f"The model uses {self.block.parameter!r} in another way than on its first rows, so it has no one "
                'Kronecker form. Pass curvature="diagonal", or leave it out of layers.'
            )
        active = (jacobian.preactivations != 0).any((1, 2, 4))  # (B, T)
        self._count += active.sum()
        if isinstance(jacobian, FactoredJacobian):
            _add_outer_products(self._feature_products, *_thin_patches(jacobian.features, active, sampled))
        else:  # an embedding, whose features are one-hot
            self._feature_products[0].index_add_(0, jacobian.indices.flatten(), active.flatten().double())

    def totals(self) -> list[Tensor]:
        return [self.total, self._feature_products, self._count]

    def standardise(self, standardisation: Standardisation) -> None:
        self._feature_products = standardisation.outer_products(self._feature_products)

    def eigen(self, scale: Tensor | None) -> Eigen:
        """With G = U diag(γ) Uᵀ and A = V diag(α) Vᵀ, the eigenvectors are U ⊗ V and the eigenvalues γ_z α_d."""
        (gamma, u), (alpha, v) = self._diagonalise(self._g(scale)), self._eigen_of_a
        return Eigen(gamma[:, :, None] * alpha[:, None], u, v)

    def diagonal_in(self, basis: BlockBasis) -> Tensor:
        """Return the diagonal of a last layer's G ⊗ A in another basis, (1, Z, D)."""
        g, u, v = self._g(basis.prior_scale), basis.left, basis.right
        assert v is not None
        gamma = g if u is None else (u * (g @ u)).sum(1)
        alpha = (v * (self._feature_products @ v)).sum(1) / self._count
        return gamma.clamp(min=0)[:, :, None] * alpha.clamp(min=0)[:, None]

    def _g(self, scale: Tensor | None) -> Tensor:
        """Return G for the weights divided by `scale`."""
        if scale is None:
            return self.total
        return self.total * (scale * scale.mT if self.total.ndim == 3 else scale[..., 0].square())

    @cached_property
    def _eigen_of_a(self) -> tuple[Tensor, Tensor | None]:
        """A's eigenvalues and eigenvectors. They do not depend on the scale, so a search for the noise reuses them."""
        return self._diagonalise(self._feature_products / self._count.clamp(min=1))

    def _diagonalise(self, factor: Tensor) -> tuple[Tensor, Tensor | None]:
        if factor.ndim == 2:
            return factor.clamp(min=0).to(self.like.dtype), None
        values, vectors = eigh(factor)
        # Dead units leave entries whose products are subnormal, which a CPU is slow to multiply.
        return values.to(self.like.dtype), F.hardshrink(vectors, 1e-14).to(self.like.dtype)

    @staticmethod
    def peak_values(n_preactivations: int, n_features: int) -> int:
        g = n_preactivations**2 if n_preactivations <= budgets.DENSE_HEAD_FACTOR else n_preactivations
        return 5 * (g + n_features**2 + n_preactivations * n_features)

    @classmethod
    def peak_bytes(cls, blocks: Sequence[Block], itemsize: int) -> int:
        factors = [
            block.n_groups * width**2
            for block in blocks
            if block.kind != "flat"
            for width, dense in zip(block.shape[1:], _dense_factors(block), strict=True)
            if dense
        ]
        eigensolver = 4 * max(factors, default=0)
        return super().peak_bytes(blocks, itemsize) + torch.float64.itemsize * (sum(factors) + eigensolver)

    @classmethod
    def describe(cls, block: Block) -> str:
        if block.kind == "flat":
            return Diagonal.name
        sides = [side for side, dense in zip(("outputs", "inputs"), _dense_factors(block), strict=True) if not dense]
        return f"{cls.name}, diagonal over {' and '.join(sides)}" if sides else cls.name


class EKFAC(KFAC):
    """KFAC's eigenvectors, with the diagonal of the true H in that basis as eigenvalues (George et al., 2018)."""

    name = "ekfac"
    passes = 2

    @staticmethod
    def second_pass(first: Curvature, scale: Tensor | None) -> Diagonal:
        """Return the empty sum of the corrected eigenvalues, in the basis that the first pass has found."""
        _, left, right = first.eigen(scale)
        return Diagonal(first.block, first.like, BlockBasis(scale, left, right))

    def extrapolate(self, corrected: Diagonal, on_sample: KFAC) -> None:
        """Extend a second pass over a sample to all the data, assuming that KFAC errs there as it does `on_sample`."""
        data_kfac, sample_kfac = self.diagonal_in(corrected.basis), on_sample.diagonal_in(corrected.basis)
        is_sampled = sample_kfac > 1e-9 * data_kfac
        corrected.total.div_(sample_kfac).masked_fill_(~is_sampled, 1).mul_(data_kfac)


class Full(Curvature):
    """H itself, (1, N, N) over all N weights, in float64."""

    name = "full"
    joint = True
    decomposition = JointGGN

    def __init__(self, block: Block, like: Tensor, parts: list[Block] | None = None):
        """`parts` are the blocks that lie end to end in `block`."""
        super().__init__(block, like)
        self._parts = parts or [block]
        self.total = like.new_zeros(1, block.size, block.size, dtype=torch.float64)

    @classmethod
    def for_blocks(cls, blocks: list[Block], like: Tensor) -> list[Curvature]:
        column = Block("all", "flat", 1, sum(block.size for block in blocks), 1)
        return [cls(column, like, blocks)]

    def add_features(self, features: Tensor, hessian: Hessian) -> None:
        hessians = rearrange(hessian.dense(), "position z y -> z 1 y position").contiguous()
        columns = rearrange(features, "position d -> d 1 position").contiguous()
        total = self.total.view(-1, features.shape[1])  # (Z·D·Z, D)
        budget = max(2 * budgets.CHUNK, min(budgets.HUGE_CHUNK, 4 * total.numel()))
        for rows in chunks(len(features), cost=len(total), budget=budget, device=features.device):
            total.addmm_((hessians[..., rows] * columns[..., rows]).flatten(0, 2), features[rows])

    def add_jacobians(self, jacobians: JacobianSource) -> None:
        if (jacobian := joined_jacobian(self._parts, jacobians)) is not None:
            _add_outer_products(self.total, jacobian.matrices.squeeze(-1))

    def standardise(self, standardisation: Standardisation) -> None:
        self.total = standardisation.outer_products(self.total)

    def eigen(self, scale: Tensor | None) -> Eigen:
        assert scale is not None
        column = scale.expand(self.block.shape).reshape(-1, 1)
        values, vectors = eigh((column * self.total).mul_(column.T))
        return Eigen(values.view(self.block.shape), vectors.contiguous())

    @staticmethod
    def peak_values(n_preactivations: int, n_features: int) -> int:
        return 5 * (n_preactivations * n_features) ** 2

    @classmethod
    def peak_bytes(cls, blocks: Sequence[Block], itemsize: int) -> int:
        return torch.float64.itemsize * cls.peak_values(sum(block.size for block in blocks), 1)


def _dense_factors(block: Block) -> tuple[bool, bool]:
    """Return whether KFAC holds G and A whole. One-hot features make A diagonal anyway."""
    _, n_preactivations, n_features = block.shape
    return n_preactivations <= budgets.DENSE_FACTOR, n_features <= budgets.DENSE_FACTOR and block.kind != "lookup"


def _add_outer_products(total: Tensor, vectors: Tensor, scale: Tensor | None = None) -> None:
    """Add Σ vvᵀ, or its diagonal, over scaled vectors (B, G, ..., width). Float64 keeps the small eigenvalues."""
    budget = max(budgets.SMALL_CHUNK, total.numel())
    for rows in chunks(len(vectors), cost=vectors.shape[1:].numel(), budget=budget, device=vectors.device):
        if vectors.stride(-1) != 1:  # a convolution's channels come first, and copying is fastest in that order
            part = rearrange(vectors[rows], "batch group ... width -> group width batch ...")
            part = part.to(torch.float64, memory_format=torch.contiguous_format).flatten(2).mT
        else:
            part = rearrange(vectors[rows], "batch group ... width -> group batch ... width")
            part = part.to(torch.float64, memory_format=torch.contiguous_format).flatten(1, -2)
        if scale is not None:
            part = part * scale[rows].reshape(-1, 1)
        if total.ndim == 3:
            total.baddbmm_(part.mT, part)
        else:
            total += part.square().sum(1)


def _thin_patches(features: Tensor, active: Tensor, sampled: list[int]) -> tuple[Tensor, Tensor]:
    """Subsample the active positions of features (B, G, T, D), and return them with the roots of their weights.

    Neighbouring patches overlap, so an eighth of them is enough. A wide layer keeps more, since A needs many for each
    feature. Steps of the golden ratio spread them evenly over an example, and from one example to the next.
    """
    minimum = max(features.shape[3], _MIN_THINNED_POSITIONS)
    if features.shape[2] * _PATCH_THINNING <= minimum or not any(sampled):
        return features, active
    numbers, counts = torch.tensor(sampled, device=active.device)[:, None], active.sum(1, keepdim=True).double()
    shares = torch.where(numbers > 0, (counts.clamp(min=minimum) / _PATCH_THINNING / counts).clamp(max=1), 1)
    steps = numbers * counts + active.cumsum(1)
    rows, places = (active & ((steps * _GOLDEN_RATIO).frac() < shares)).nonzero(as_tuple=True)
    return features[rows, :, places][:, :, None], shares[rows].rsqrt()
