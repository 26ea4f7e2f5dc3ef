"""KFAC's eigenvectors U ⊗ V, with the diagonal of the true H in that basis as eigenvalues. It takes two passes.

George et al. (2018). For a last layer, the second pass may be over a sample of the positions.

H ≈ G ⊗ A, with G the mean of Λ and A = Σ aaᵀ. Exact when Λ is the same at every position.

Martens and Grosse (2015); Ritter, Botev and Barber (2018).

H itself: (Z·D)² values.

H ≈ diag H. It ignores that features are correlated, which usually overstates the variance.

What every structure of the generalised Gauss-Newton matrix H = Σ JᵀΛJ provides, for each of the two engines.

For a last layer, H = Σₚ Λₚ ⊗ aₚaₚᵀ, with aₚ the layer's features and Λₚ the Hessian in its results. For any parameters,
the Jacobians arrive block by block, as those of Λ's roots.

Features in extreme units, such as a Unix time or a dose in kilograms, as they would be in ordinary ones.

One prior for all weights presumes features of a like size. Features that have one are left as they are.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .._autodiff.blocks import Block, Jacobians, Source, joined_jacobian
from .._autodiff.jacobians import BlockBasis, DenseJacobian, FactoredJacobian
from .._errors import ModelError, OptionError
from .._kernel.covariance import Covariance, DenseCovariance, EigenCovariance, safe_sqrt
from .._likelihoods.loss import Hessian
from .._runtime import budgets, registry
from .._runtime.budgets import chunks
from .._runtime.ranks import Ranks

_LIMIT = 10.0


@registry.stored_as("shift", "scale")
@dataclass(frozen=True)
class Standard:
    """The standard features are (a − shift) · scale, both (D,). A shift needs a bias, which is last."""

    shift: Tensor
    scale: Tensor

    @classmethod
    def of(
        cls, mean: Tensor, mean_square: Tensor, weights: Tensor, *, biased: bool, shifts: bool, centres: bool
    ) -> "Standard | None":
        """Brings a feature's spread, and its weight against the spread of the pre-activations, down to `_LIMIT`.

        Its mean is brought to within that many standard deviations of 0, or to 0 if it `centres`. `None` if no
        feature needs any of this.
        """
        free = len(mean) - biased
        if not free:
            return None
        mean, size, slopes = mean[:free], mean_square[:free].sqrt(), weights[:, :free].abs()
        std = (size.square() - mean.square()).clamp(min=0).sqrt()
        size = std if biased and shifts else size
        effects = (slopes * size.to(slopes)).norm(dim=1, keepdim=True)
        slope = (slopes / torch.where(effects > 0, effects, torch.inf)).amax(0).double() * (size > 0)
        scale = (slope / _LIMIT).clamp(min=1) / (size / _LIMIT).clamp(min=1)
        reach = (_LIMIT * std).maximum(2 / scale) * (not centres)
        shift = (mean - mean.clamp(-reach, reach)) * (biased and shifts)
        if not shift.any() and (scale == 1).all():
            return None
        shift, scale = F.pad(shift, (0, biased)), F.pad(scale, (0, biased), value=1)
        return cls(shift.to(weights.dtype).double(), scale.to(weights.dtype).double())  # as they will be stored

    def features(self, features: Tensor) -> Tensor:
        """T a, along the last axis. It also takes a gradient in the weights to one in the standard weights."""
        return (features - self.shift * features[..., -1:]) * self.scale

    def weights(self, standard: Tensor) -> Tensor:
        """W = W′ T: the weights that do to the features what these do to the standard ones."""
        return _with_bias(standard * self.scale, -self.shift)

    def standard_weights(self, weights: Tensor) -> Tensor:
        return _with_bias(weights, self.shift) / self.scale

    def products(self, sums: Tensor) -> Tensor:
        """Σ aaᵀ, (..., D, D), for the standard features."""
        return self.features(self.features(sums).mT).mT


def _with_bias(weights: Tensor, shift: Tensor) -> Tensor:
    return torch.cat([weights[..., :-1], weights[..., -1:] + weights @ shift[:, None]], -1)


CURVATURES: dict[str, type["Curvature"]] = {}

BlockEigen = list[tuple[BlockBasis, Tensor]]
"""Each block's eigenvectors and eigenvalues, for its weights divided by their prior scale."""


class HeadBasis(Protocol):
    """The eigenvectors Q of H: a dataclass of tensors with stored keys. `variances` is shaped as the eigenvalues."""

    def covariance(self, features: Tensor, variances: Tensor) -> Covariance:
        """The covariance of W @ features when W has covariance Q diag(variances) Qᵀ."""

    def root_times(self, normal: Tensor, variances: Tensor) -> Tensor:
        """Q diag(√variances) Qᵀ applied to each of S weight matrices, (S, Z, D)."""


class BlockSum(Protocol):
    """What a pass over the data adds up for some blocks."""

    total: Tensor

    def add(self, jacobians: Source) -> None: ...

    def totals(self) -> list[Tensor]:
        """The tensors that it sums into, so that other processes' sums can be added."""


@dataclass(frozen=True)
class BlockJob:
    blocks: list[Block]
    prior_scale: list[Tensor | None]
    like: Tensor
    """It has the device and the type of the statistics."""
    ranks: Ranks
    add: Callable[[Sequence[BlockSum]], None]
    """Makes one pass over the data."""


class Curvature:
    """A subclass sets `name`, and `curvature=` then takes it. An instance sums a last layer's H."""

    name: ClassVar[str]
    basis: ClassVar[type[HeadBasis]]
    passes: ClassVar[int] = 1
    shifts: ClassVar[bool] = True
    """Whether its sums tell what a shift of the features would do."""
    joint: ClassVar[bool] = False
    """Whether it couples all blocks, and so needs their exact, dense Jacobians."""

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            CURVATURES[cls.name] = cls

    def __init__(self, n_preactivations: int, n_features: int, device: torch.device):
        raise NotImplementedError

    @staticmethod
    def peak_values(n_preactivations: int, n_features: int) -> int:
        """How many float64 values it needs at most, the eigensolver's included."""
        raise NotImplementedError

    def add(self, features: Tensor, hessian: Hessian) -> None:
        raise NotImplementedError

    def totals(self) -> list[Tensor]:
        """The tensors that `add` sums into, so that other processes' sums can be added."""
        raise NotImplementedError

    def standardise(self, standard: Standard) -> None:
        """Makes the sums those of the standard features."""
        raise NotImplementedError

    def eigen(self, scale: Tensor) -> tuple[Tensor, HeadBasis]:
        """The eigenvalues and eigenvectors of H after Λ → diag(scale) Λ diag(scale)."""
        raise NotImplementedError

    @classmethod
    def over_blocks(cls, job: BlockJob) -> BlockEigen | Tensor:
        """H over any parameters. If it is `joint`, that is one matrix."""
        raise OptionError(f"curvature={cls.name!r} is for a linear last layer. Use layers='last', or another one.")

    @classmethod
    def peak_bytes(cls, blocks: Sequence[Block], itemsize: int) -> int:
        """What `over_blocks` holds at most, the eigensolver's work included."""
        return 3 * itemsize * sum(block.size for block in blocks)

    @classmethod
    def describe(cls, block: Block) -> str:
        """For `summary`."""
        return cls.name


def add_outer(total: Tensor, vectors: Tensor, scale: Tensor | None = None) -> None:
    """Adds Σ vvᵀ over scaled vectors (B, G, ..., width), or its diagonal. Float64 keeps the small eigenvalues."""
    for part in chunks(len(vectors), cost=vectors.shape[1:].numel(), budget=max(budgets.SMALL_CHUNK, total.numel())):
        some = vectors[part].transpose(0, 1)
        if some.stride(-1) != 1:  # a convolution's channels come first, and copying is fastest in that order
            some = some.movedim(-1, 1).to(torch.float64, memory_format=torch.contiguous_format).flatten(2).mT
        else:
            some = some.to(torch.float64, memory_format=torch.contiguous_format).flatten(1, -2)
        some = some if scale is None else some * scale[part].reshape(-1, 1)
        if total.ndim == 3:
            total.baddbmm_(some.mT, some)
        else:
            total += some.square().sum(1)


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """For positive semi-definite matrices (..., N, N), whose zero eigenvalues rounding can make negative.

    Dead units and a convolution's padding leave rows of zeros. They are set aside: LAPACK can fail on them.
    """
    size = matrix.shape[-1]
    (live,) = matrix.diagonal(dim1=-2, dim2=-1).reshape(-1, size).any(0).nonzero(as_tuple=True)
    if len(live) < size:
        values, vectors = matrix.new_zeros(matrix.shape[:-1]), torch.diag_embed(matrix.new_ones(matrix.shape[:-1]))
        if len(live):
            values[..., live], vectors[..., live[:, None], live] = eigh(matrix[..., live[:, None], live])
        return values, vectors
    try:
        values, vectors = torch.linalg.eigh(matrix)
    except torch.linalg.LinAlgError:  # too many repeated eigenvalues, which a change at rounding level parts
        nudge = torch.linspace(1e-13, 2e-13, size, dtype=matrix.dtype, device=matrix.device)
        values, vectors = torch.linalg.eigh(matrix + torch.diag_embed(nudge * matrix.diagonal(dim1=-2, dim2=-1)))
    return values.clamp(min=0), vectors


@registry.stored_as()
@dataclass(frozen=True)
class StandardBasis:
    def covariance(self, features: Tensor, variances: Tensor) -> Covariance:
        return EigenCovariance(None, safe_sqrt(features.square() @ variances.T), features.new_ones(()))

    def root_times(self, normal: Tensor, variances: Tensor) -> Tensor:
        return variances.sqrt() * normal


class Diagonal(Curvature):
    name = "diagonal"
    basis = StandardBasis
    shifts = False

    def __init__(self, n_preactivations: int, n_features: int, device: torch.device):
        self._h = torch.zeros(n_preactivations, n_features, dtype=torch.float64, device=device)

    @staticmethod
    def peak_values(n_preactivations: int, n_features: int) -> int:
        return 5 * n_preactivations * n_features

    def add(self, features: Tensor, hessian: Hessian) -> None:
        self._h.addmm_(hessian.diagonal().T, features.square())

    def totals(self) -> list[Tensor]:
        return [self._h]

    def standardise(self, standard: Standard) -> None:
        self._h *= standard.scale.square()

    def eigen(self, scale: Tensor) -> tuple[Tensor, HeadBasis]:
        return scale[:, None].square() * self._h.clamp(min=0), StandardBasis()

    @classmethod
    def over_blocks(cls, job: BlockJob) -> BlockEigen:
        sums = [
            DiagonalGGN(block, BlockBasis(prior_scale), job.like)
            for block, prior_scale in zip(job.blocks, job.prior_scale, strict=True)
        ]
        job.add(sums)
        return [one.eigen() for one in sums]


class DiagonalGGN:
    """The diagonal of H in a given basis: the standard one, or KFAC's for EKFAC."""

    def __init__(self, block: Block, basis: BlockBasis, like: Tensor):
        self.block, self.basis, self.total = block, basis, like.new_zeros(block.shape)

    def add(self, jacobians: Source) -> None:
        if (own := jacobians.of(self.block)) is not None:
            self.total += own.squares(self.basis)

    def totals(self) -> list[Tensor]:
        return [self.total]

    def eigen(self) -> tuple[BlockBasis, Tensor]:
        return self.basis, self.total


@registry.stored_as("vectors")
@dataclass(frozen=True)
class DenseBasis:
    vectors: Tensor
    """(Z, D, Z·D)"""

    def covariance(self, features: Tensor, variances: Tensor) -> Covariance:
        def covariance(rows: slice) -> Tensor:
            root = ((features[rows] @ self.vectors).transpose(0, 1) * variances.sqrt()).double()
            return root @ root.mT

        cost = len(self.vectors) * len(variances)
        matrices = torch.cat(
            [covariance(rows) for rows in chunks(features.shape[0], cost=cost, budget=budgets.LARGE_CHUNK)]
        )
        jitter = torch.diag_embed(1e-13 * matrices.diagonal(dim1=1, dim2=2).detach() + 1e-300)
        return DenseCovariance(torch.linalg.cholesky_ex(matrices + jitter).L.to(features.dtype))

    def root_times(self, normal: Tensor, variances: Tensor) -> Tensor:
        vectors = self.vectors.flatten(0, 1)
        return ((normal.flatten(1) @ vectors * variances.sqrt()) @ vectors.T).reshape(normal.shape)


class Full(Curvature):
    name = "full"
    basis = DenseBasis
    joint = True

    def __init__(self, n_preactivations: int, n_features: int, device: torch.device):
        self._h = torch.zeros(
            n_preactivations, n_preactivations, n_features, n_features, dtype=torch.float64, device=device
        )

    @staticmethod
    def peak_values(n_preactivations: int, n_features: int) -> int:
        return 5 * (n_preactivations * n_features) ** 2

    def add(self, features: Tensor, hessian: Hessian) -> None:
        dense, flat = hessian.dense(), self._h.view(-1, features.shape[1])
        for rows in chunks(
            len(features), cost=len(flat), budget=max(2 * budgets.CHUNK, min(budgets.HUGE_CHUNK, 4 * flat.numel()))
        ):
            weighted = dense[rows].flatten(1)[:, :, None] * features[rows, None]  # (P, Z·Z, D)
            flat.addmm_(weighted.flatten(1).T, features[rows])

    def totals(self) -> list[Tensor]:
        return [self._h]

    def standardise(self, standard: Standard) -> None:
        self._h = standard.products(self._h)

    def eigen(self, scale: Tensor) -> tuple[Tensor, HeadBasis]:
        scaled = torch.outer(scale, scale)[:, :, None, None] * self._h
        values, vectors = eigh(scaled.transpose(1, 2).flatten(2).flatten(0, 1))
        return values, DenseBasis(vectors.unflatten(0, (len(scale), -1)))

    @classmethod
    def over_blocks(cls, job: BlockJob) -> Tensor:
        job.add([whole := DenseGGN(job.blocks, job.like)])
        return whole.total[0]

    @classmethod
    def peak_bytes(cls, blocks: Sequence[Block], itemsize: int) -> int:
        return torch.float64.itemsize * cls.peak_values(sum(block.size for block in blocks), 1)


class DenseGGN:
    """H itself, over all blocks laid end to end."""

    def __init__(self, blocks: Sequence[Block], like: Tensor):
        self._blocks, size = list(blocks), sum(block.size for block in blocks)
        self.total = like.new_zeros(1, size, size, dtype=torch.float64)

    def add(self, jacobians: Source) -> None:
        if (own := joined_jacobian(self._blocks, jacobians)) is not None:
            add_outer(self.total, own.matrices.squeeze(-1))

    def totals(self) -> list[Tensor]:
        return [self.total]


_THINNING = 8
_FEWEST = 128  # so that an example keeps 16 positions
_GOLDEN = (5**0.5 - 1) / 2


@registry.stored_as("features", "results")
@dataclass(frozen=True)
class KroneckerBasis:
    features: Tensor
    """V, the eigenvectors of A: (D, D)."""
    preactivations: Tensor | None = None
    """U, the eigenvectors of G: (Z, Z). `None` is the identity."""

    def covariance(self, features: Tensor, variances: Tensor) -> Covariance:
        """U diag(v) Uᵀ, with v_c = Σ_d (Vᵀa)_d² / (γ_c α_d + δ)."""
        own = (features @ self.features).square() @ variances.T
        return EigenCovariance(self.preactivations, safe_sqrt(own), own.new_ones(()))

    def root_times(self, normal: Tensor, variances: Tensor) -> Tensor:
        if self.preactivations is None:
            return (variances.sqrt() * (normal @ self.features)) @ self.features.T
        return (
            self.preactivations
            @ (variances.sqrt() * (self.preactivations.T @ normal @ self.features))
            @ self.features.T
        )


class KFAC(Curvature):
    name = "kfac"
    basis = KroneckerBasis

    def __init__(self, n_preactivations: int, n_features: int, device: torch.device):
        shape = (
            (n_preactivations, n_preactivations)
            if n_preactivations <= budgets.DENSE_HEAD_FACTOR
            else (n_preactivations,)
        )
        self._g = torch.zeros(shape, dtype=torch.float64, device=device)
        self._a = torch.zeros(n_features, n_features, dtype=torch.float64, device=device)
        self._a_eigen: tuple[Tensor, Tensor] | None = None
        self._count = self._a.new_zeros(())

    @staticmethod
    def peak_values(n_preactivations: int, n_features: int) -> int:
        g = n_preactivations**2 if n_preactivations <= budgets.DENSE_HEAD_FACTOR else n_preactivations
        return 5 * (g + n_features**2 + n_preactivations * n_features)

    def add(self, features: Tensor, hessian: Hessian) -> None:
        self._g += hessian.sum() if self._g.ndim == 2 else hessian.diagonal().sum(0)
        self._a.addmm_(features.T, features)
        self._a_eigen = None
        self._count += len(features)

    def totals(self) -> list[Tensor]:
        return [self._g, self._a, self._count]

    def standardise(self, standard: Standard) -> None:
        self._a, self._a_eigen = standard.products(self._a), None

    def along(self, basis: KroneckerBasis, scale: Tensor) -> Tensor:
        """The diagonal of G ⊗ A in a basis, (Z, D)."""
        u, v = None if basis.preactivations is None else scale[:, None] * basis.preactivations, basis.features
        gamma = scale.square() * self._g if u is None else (u * (self._g @ u)).sum(0)
        return torch.outer(gamma.clamp(min=0) / self._count, (v * (self._a @ v)).sum(0).clamp(min=0))

    def eigen(self, scale: Tensor) -> tuple[Tensor, KroneckerBasis]:
        u: Tensor | None = None
        if self._g.ndim == 2:
            gamma, u = eigh(scale[:, None] * self._g * scale / self._count)
        else:
            gamma = scale.square() * self._g.clamp(min=0) / self._count
        alpha, v = self._a_eigen = self._a_eigen or eigh(self._a)
        return torch.outer(gamma, alpha), KroneckerBasis(v, u)

    @classmethod
    def over_blocks(cls, job: BlockJob) -> BlockEigen:
        sums = [
            DiagonalGGN(block, BlockBasis(prior_scale), job.like)
            if block.kind == "flat"
            else KroneckerGGN(block, prior_scale, job.like)
            for block, prior_scale in zip(job.blocks, job.prior_scale, strict=True)
        ]
        job.add(sums)
        return [sums.pop(0).eigen() for _ in job.blocks]  # each is freed as soon as it has been used

    @classmethod
    def peak_bytes(cls, blocks: Sequence[Block], itemsize: int) -> int:
        factors = [
            block.groups * width**2
            for block in blocks
            if block.kind != "flat"
            for width, dense in zip(block.shape[1:], _dense_factors(block), strict=True)
            if dense
        ]
        return super().peak_bytes(blocks, itemsize) + 8 * sum(factors) + 4 * 8 * max(factors, default=0)

    @classmethod
    def describe(cls, block: Block) -> str:
        if block.kind == "flat":
            return "diagonal"
        sides = [side for side, dense in zip(("outputs", "inputs"), _dense_factors(block), strict=True) if not dense]
        return cls.name + (f", diagonal over {' and '.join(sides)}" if sides else "")


class KroneckerGGN:
    """H ≈ G ⊗ A: G = Σ ggᵀ over the pre-activations' gradients, and A the mean aaᵀ of positions that reach a label."""

    def __init__(self, block: Block, prior_scale: Tensor | None, like: Tensor):
        self.block, self._prior_scale, self._like = block, prior_scale, like
        groups, *widths = block.shape
        self.total, self.features = (
            like.new_zeros(groups, width, *[width] * dense, dtype=torch.float64)
            for width, dense in zip(widths, _dense_factors(block), strict=True)
        )
        self.count = like.new_zeros((), dtype=torch.float64)

    def add_features(self, reach: Jacobians, late: list[int]) -> None:
        """`reach` has a gradient at just the positions that count. `late` numbers the examples that may be thinned."""
        if (own := reach.of(self.block)) is None:
            return
        if isinstance(own, DenseJacobian):
            raise ModelError(
                f"The model uses {self.block.name!r} in another way than on its first rows, so it has no one "
                'Kronecker form. Pass curvature="diagonal", or leave it out of layers.'
            )
        active = (own.preactivations != 0).any((1, 2, 4))
        self.count += active.sum()
        if isinstance(own, FactoredJacobian):
            add_outer(self.features, *_thinned(own.features, active, late))
        else:
            self.features[0].index_add_(0, own.indices.flatten(), active.flatten().double())

    def add(self, jacobians: Source) -> None:
        if (own := jacobians.of(self.block)) is not None:
            assert not isinstance(own, DenseJacobian)
            add_outer(self.total, own.preactivations)

    def totals(self) -> list[Tensor]:
        return [self.total, self.features, self.count]

    def eigen(self) -> tuple[BlockBasis, Tensor]:
        preactivations, dtype = self.total, self._like.dtype
        if self._prior_scale is not None:
            preactivations = preactivations * (
                self._prior_scale * self._prior_scale.mT
                if preactivations.ndim == 3
                else self._prior_scale[..., 0].square()
            )
        (gamma, left), (alpha, right) = (
            eigh(factor) if factor.ndim == 3 else (factor, None)
            for factor in (preactivations, self.features / self.count.clamp(min=1))
        )
        # Dead units leave entries whose products are subnormal, which a CPU is slow to multiply.
        left, right = (None if side is None else F.hardshrink(side, 1e-14).to(dtype) for side in (left, right))
        return BlockBasis(self._prior_scale, left, right), gamma.to(dtype)[:, :, None] * alpha.to(dtype)[:, None]


def _thinned(features: Tensor, active: Tensor, late: list[int]) -> tuple[Tensor, Tensor]:
    """Some of the active positions of late examples, (n, G, 1, D), each with the root of how many it stands for.

    Neighbouring patches overlap, so an eighth says nearly all. A wide layer keeps more, since A needs many for each
    feature. Steps of the golden ratio spread them evenly over an example, and from one example to the next.
    """
    fewest = max(features.shape[3], _FEWEST)
    if features.shape[2] * _THINNING <= fewest or not any(late):
        return features, active
    numbers, counts = torch.tensor(late, device=active.device)[:, None], active.sum(1, keepdim=True).double()
    shares = torch.where(numbers > 0, (counts.clamp(min=fewest) / _THINNING / counts).clamp(max=1), 1)
    steps = numbers * counts + active.cumsum(1)
    rows, places = (active & ((steps * _GOLDEN).frac() < shares)).nonzero(as_tuple=True)
    return features[rows, :, places][:, :, None], shares[rows].rsqrt()


def _dense_factors(block: Block) -> tuple[bool, bool]:
    """Whether G and A are held whole. One-hot features make A diagonal anyway."""
    _, preactivations, features = block.shape
    return preactivations <= budgets.DENSE_FACTOR, features <= budgets.DENSE_FACTOR and block.kind != "lookup"


class EKFAC(KFAC):
    """Add every position, call `fix_basis`, and add them again."""

    name = "ekfac"
    passes = 2
    _fixed: tuple[KroneckerBasis, Tensor, Tensor] | None = None

    def fix_basis(self, scale: Tensor) -> None:
        values, basis = super().eigen(scale)
        self._fixed = basis, scale, values.zero_()

    def add(self, features: Tensor, hessian: Hessian) -> None:
        """In the second pass, λ_cd = Σₚ (u_cᵀ Λₚ u_c) (v_dᵀ aₚ)²."""
        if self._fixed is None:
            return super().add(features, hessian)
        basis, scale, values = self._fixed
        u = basis.preactivations
        along = scale.square() * hessian.diagonal() if u is None else hessian.along(scale[:, None] * u)
        values.addmm_(along.T, (features @ basis.features).square())

    def extrapolate(self, sample: KFAC) -> None:
        """After a second pass over a sample, of which this is the KFAC: KFAC errs on the whole as it does there."""
        assert self._fixed is not None
        basis, scale, values = self._fixed
        whole, part = self.along(basis, scale), sample.along(basis, scale)
        seen = part > 1e-9 * whole
        values.div_(part).masked_fill_(~seen, 1).mul_(whole)

    def totals(self) -> list[Tensor]:
        return super().totals() if self._fixed is None else [self._fixed[2]]

    def eigen(self, scale: Tensor) -> tuple[Tensor, KroneckerBasis]:
        """`scale` may differ from the basis's by one factor for each block of G, as a regression's noise does."""
        assert self._fixed is not None
        basis, fixed, values = self._fixed
        gain = (scale / fixed).square()
        gain = gain if basis.preactivations is None else gain @ basis.preactivations.square()
        return torch.mul(gain[:, None], values).clamp_(min=0), basis

    @classmethod
    def over_blocks(cls, job: BlockJob) -> BlockEigen:
        eigen = job.ranks.first("the basis", super().over_blocks(job))
        again = [DiagonalGGN(block, eigen.pop(0)[0], job.like) for block in job.blocks]
        job.add(again)
        return [one.eigen() for one in again]
