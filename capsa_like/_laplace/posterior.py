"""The Gaussian posterior over the weights, and the eigendecomposition of the GGN from which it is made.

    H = Σᵢ JᵢᵀΛᵢJᵢ = Q diag(λ) Qᵀ                  the generalised Gauss-Newton matrix (GGN)
    Σ = (H + δI)⁻¹ = Q diag(1 / (λ + δ)) Qᵀ        the posterior's covariance under the prior N(0, I / δ)

Jᵢ is the model's Jacobian at example i, and Λᵢ the Hessian of the loss in the outputs. The weights come in blocks of
shape (G, Z, D): G groups, Z pre-activations and D features, with the bias last. A linear last layer is one block with
G = 1. H and δ refer to the weights divided by their *prior scale*, which frees an automatic prior from the targets'
units. S *vectors in the weights* are a list with one tensor (S, G, Z, D) for each factor of the posterior.
"""

import copy
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from .._autodiff.jacobians import BlockBasis, Jacobian
from .._kernel.covariance import Covariance, DenseCovariance, EigenCovariance, safe_sqrt
from .._runtime import budgets
from .._runtime.budgets import chunks, map_chunks
from .._runtime.state import stored, with_dtype

_ORDINARY_SIZE = 10.0  # features within this factor of unit size are not standardised
_LOG_STEP, _NEGLIGIBLE, _CUTOFF = 0.5, 1e-7, 20.0  # each costs `_low_rank_variances` a relative error of about 1e-7
_LOW_RANK_ERROR = 3e-6
_SPECTRUM_BINS = 2**15
_LOG_EIGENVALUE_RANGE = 80.0  # so a bin is 0.5% wide, and sums over a spectrum are right to about 1e-6


@stored("laplace posterior")
@dataclass(frozen=True)
class Posterior:
    """The distribution N(0, Σ) of θ − θ̂, as a product of independent factors."""

    factors: list["Factor"]

    @property
    def size(self) -> int:
        return sum(factor.variances.numel() for factor in self.factors)

    def to(self, dtype: torch.dtype) -> "Posterior":
        return self if self.factors[0].variances.dtype == dtype else with_dtype(self, dtype)

    def zeros(self, count: int) -> list[Tensor]:
        """Return `count` zero vectors in the weights."""
        return [factor.variances.new_zeros(count, *factor.variances.shape) for factor in self.factors]

    def solve(self, gradients: list[Tensor]) -> list[Tensor]:
        """Return (H + δI)⁻¹ g for each vector g."""
        return [factor.solve(part) for factor, part in zip(self.factors, gradients, strict=True)]

    def solve_in_place(self, gradients: list[Tensor]) -> list[Tensor]:
        """Overwrite the vectors with `solve` of them, a few at a time, and return them."""
        for chunk in chunks(len(gradients[0]), cost=self.size, budget=budgets.LARGE_CHUNK, device=gradients[0].device):
            for factor, part in zip(self.factors, gradients, strict=True):
                part[chunk] = factor.solve(part[chunk])
        return gradients

    def sample(self, count: int, source: torch.Generator) -> Iterator[Tensor]:
        """Yield `count` draws of θ − θ̂, factor by factor."""
        for factor in self.factors:
            std = factor.variances.sqrt()
            normal = torch.randn((count, *std.shape), generator=source, dtype=torch.float32, device=std.device)
            yield factor.model_weights(factor.times(std, normal.to(std.dtype)))

    def add_prior_pull(self, gradient: list[Tensor], normal_like: Callable[[Tensor], Tensor]) -> None:
        """Add δε to one vector, in place: the pull of a prior whose centre has moved by ε ~ N(0, I / δ)."""
        for factor, part in zip(self.factors, gradient, strict=True):
            pull = factor.prior_precision**0.5 * normal_like(part)
            if factor.basis.prior_scale is not None:
                pull = pull / factor.basis.prior_scale
            part += pull if factor.standardisation is None else factor.standardisation.original_features(pull)


@stored("laplace factor")
@dataclass(frozen=True)
class Factor:
    """A Gaussian over one block of weights, or over all of them, which is diagonal in `basis`."""

    basis: BlockBasis
    """The eigenvectors Q = left ⊗ right, and the prior scale."""
    variances: Tensor
    """1 / (λ + δ), shaped as the weights: (G, Z, D). Several blocks are laid end to end as a column, (1, N, 1)."""
    prior_precision: float
    """δ"""
    joint: bool = False
    """Whether Q has no Kronecker form. `basis.left` is then all of it, (1, Z·D, Z·D)."""
    standardisation: "Standardisation | None" = None
    """If given, the fields above describe a last layer's weights on the standardised features."""

    def times(self, diagonal: Tensor, vectors: Tensor) -> Tensor:
        """Return prior_scale · Q diag(diagonal) Qᵀ v for each of `vectors`, (S, G, Z, D)."""
        if not self.joint:
            return self.basis.root_times(vectors, diagonal)
        assert self.basis.left is not None and self.basis.prior_scale is not None
        q = self.basis.left[0]
        return self.basis.prior_scale * ((vectors.flatten(1) @ q * diagonal.flatten()) @ q.T).view(vectors.shape)

    def solve(self, gradients: Tensor) -> Tensor:
        """Return Σ g for each of `gradients`, (S, G, Z, D)."""
        gradients = self.standard_features(gradients)
        if self.basis.prior_scale is not None:
            gradients = self.basis.prior_scale * gradients
        return self.model_weights(self.times(self.variances, gradients))

    def output_covariance(self, jacobian: Jacobian, size: int) -> Tensor:
        """Return J Σ Jᵀ within each run of `size` outputs, (B, K / size, size, size)."""
        return jacobian.output_covariance(self.basis, self.variances, size)

    def preactivation_covariance(self, features: Tensor, *, square: bool = True) -> Covariance:
        """Return the covariance of W a, for a last layer's weights W (Z, D) and each a of `features`, (P, D).

        With Q = U ⊗ V that is U diag(v) Uᵀ, where v_z = Σ_d (Vᵀa)_d² / (λ_zd + δ). A joint Q gives a root with
        Z·D columns. With `square`, its Cholesky factor takes its place, so that a draw needs only Z normals.
        """
        basis, features = self.basis, self.standard_features(features)
        assert basis.prior_scale is not None
        if self.joint and not square:
            return DenseCovariance(self._wide_root(features))
        if self.joint:
            cost = self._root_weights.shape[1]
            return DenseCovariance(map_chunks(self._square_root, features, cost=cost, budget=budgets.LARGE_CHUNK))
        rotated = features if basis.right is None else features @ basis.right[0]
        std = safe_sqrt(functools.reduce(F.linear, self.variance_maps, rotated.square()))
        return EigenCovariance(None if basis.left is None else basis.left[0], std, basis.prior_scale.view(-1))

    @cached_property
    def variance_maps(self) -> tuple[Tensor, ...]:
        """Matrices that, applied in turn, multiply by the variances (Z, D). A vocabulary's have a low rank."""
        with torch.inference_mode(False):
            variances = self.variances[0]
            if len(variances) <= budgets.DENSE_HEAD_FACTOR or variances.dtype != torch.float32:
                return (variances,)
            return _low_rank_variances(variances, self.prior_precision) or (variances,)

    @cached_property
    def _root_weights(self) -> Tensor:
        """The matrix (D, Z·Z·D) that takes features to the root of their covariance, for a joint factor."""
        assert self.basis.left is not None and self.basis.prior_scale is not None
        with torch.inference_mode(False):
            root = self.basis.left[0] * self.variances.sqrt().flatten()
            root = root.unflatten(0, self.variances.shape[1:]) * self.basis.prior_scale.view(-1, 1, 1)
            return rearrange(root, "z d column -> d (z column)")

    def _wide_root(self, features: Tensor) -> Tensor:
        """Return R with Cov(W a) = R Rᵀ, (P, Z, Z·D)."""
        return (features @ self._root_weights).view(-1, self.variances.shape[1], self.variances.numel())

    def _square_root(self, features: Tensor) -> Tensor:
        """Return the Cholesky factor of R Rᵀ, (P, Z, Z)."""
        root = self._wide_root(features).double()
        matrices = torch.bmm(root, root.mT)
        jitter = torch.diag_embed(1e-13 * matrices.diagonal(dim1=1, dim2=2).detach() + 1e-300)
        return torch.linalg.cholesky_ex(matrices + jitter).L.to(features.dtype)

    def standard_features(self, features: Tensor) -> Tensor:
        """Return features, or gradients in the weights, as `basis` takes them."""
        return features if self.standardisation is None else self.standardisation.features(features)

    def model_weights(self, weights: Tensor) -> Tensor:
        """Return weights on the standardised features as weights of the model."""
        return weights if self.standardisation is None else self.standardisation.original_weights(weights)


def _low_rank_variances(variances: Tensor, delta: float) -> tuple[Tensor, Tensor] | None:
    """Return R (K, D) and L (Z, K) with L R = variances up to rounding, or `None` if no small K gives that.

    KFAC's variances are 1 / δ (1 + a_z b_d), and 1 / (1 + ab) = ∫ (t / a) exp(−t / a) exp(−tb) d log t. The trapezoid
    rule gives that integral to float32's precision in under 100 terms. All are positive, so nothing cancels.
    """
    row, column = divmod(int(variances.argmin()), variances.shape[1])
    a, b = ((1 / (delta * line.double()) - 1).clamp(min=_NEGLIGIBLE) for line in (variances[:, column], variances[row]))
    b = b / b.max()
    first, last = math.log(_NEGLIGIBLE * min(float(a.min()), 1)), math.log(_CUTOFF * float(a.max()))
    if not (last - first) / _LOG_STEP < variances.shape[1] / 2:
        return None
    t = torch.arange(first, last + _LOG_STEP, _LOG_STEP, dtype=a.dtype, device=a.device).exp()

    def decay(x: Tensor) -> Tensor:  # with no subnormal numbers, which are slow
        return (-x).exp() * (x < _CUTOFF)

    left, right = variances.new_empty(len(a), len(t)), decay(t[:, None] * b).float()
    for rows in chunks(len(a), cost=len(b), device=a.device):
        ratios = t / a[rows, None]
        left[rows] = _LOG_STEP / delta * ratios * decay(ratios)
        if not torch.allclose(left[rows] @ right, variances[rows], rtol=_LOW_RANK_ERROR, atol=0):
            return None
    return right, left


@dataclass(frozen=True)
class LaplaceState:
    """What a Laplace fit stores. Each collector has a subclass that says which weights the posterior covers."""

    curvature: str
    posterior: Posterior
    prior_precision: Tensor
    """The prior precision of the weights themselves, in float64: for each block, or each row of a last layer."""
    log_evidence: float | None
    """The log marginal likelihood, or `None` if the data had no targets."""

    def with_scaled_prior(self, multiple: float) -> Self:
        """Return the state under a multiple of its prior precision. The eigenvectors stay the same."""
        factors = []
        for factor in self.posterior.factors:
            variances = 1 / (1 / factor.variances + (multiple - 1) * factor.prior_precision)
            factors.append(replace(factor, variances=variances, prior_precision=multiple * factor.prior_precision))
        return replace(self, posterior=Posterior(factors), prior_precision=multiple * self.prior_precision)


class Eigen(NamedTuple):
    """The eigenvalues of one block of H, (G, Z, D), and its eigenvectors left ⊗ right. `None` is the identity."""

    values: Tensor
    left: Tensor | None = None
    right: Tensor | None = None


@dataclass
class GGN:
    """A block-diagonal H in its eigenbasis, which gives the posterior and the evidence under any δ for each block."""

    eigens: list[Eigen]
    prior_scales: Sequence[Tensor | None]
    block_sizes: list[int]
    dtype: torch.dtype
    """The type of the posterior's tensors."""
    standardisation: "Standardisation | None" = None
    scale: float = 1.0
    """A factor on all eigenvalues, by which a change in the regression noise reaches them."""

    def __post_init__(self) -> None:
        self._spectra = [Spectrum.of(eigen.values) for eigen in self.eigens]
        self._spectrum = Spectrum.join(self._spectra)

    def scaled(self, scale: float) -> Self:
        """Return a copy with another `scale`, which shares the spectra."""
        scaled = copy.copy(self)
        scaled.scale = scale
        return scaled

    def posterior(self, deltas: Sequence[float]) -> Posterior:
        """Return N(0, (H + δI)⁻¹), given a δ for each block."""
        factors = []
        for (values, left, right), prior_scale, delta in zip(self.eigens, self.prior_scales, deltas, strict=True):
            variances = (self.scale * values).add_(delta).reciprocal_()
            basis = BlockBasis(prior_scale, left, right)
            factors.append(Factor(basis, variances, delta, standardisation=self.standardisation))
        return Posterior(factors)

    def log_determinant(self, deltas: Sequence[float]) -> float:
        """Return log det(I + H / δ)."""
        pairs = zip(self._spectra, deltas, strict=True)
        return sum(spectrum.log_determinant(delta / self.scale) for spectrum, delta in pairs)

    def least_precision(self) -> float:
        """Return what stands in for δ = 0: just enough to hide the rounding in directions without curvature."""
        rounding = 1e-12 if self.dtype == torch.float64 else 1e-6
        return rounding * self.scale * float(self._spectrum.values.max()) + 1e-30

    def best_precision(self, squared_norms: Sequence[float]) -> float:
        """Return the one δ that maximises the evidence, given each block's ‖θ‖²."""
        return self._spectrum.best_precision(sum(squared_norms), self.scale)

    def best_precision_per_block(self, squared_norms: Sequence[float]) -> list[float]:
        """Return the δs that maximise the evidence. A block that the data says nothing about takes the common best."""
        common = self.best_precision(squared_norms)
        return [
            spectrum.best_precision(norm, self.scale) if norm and spectrum.values.any() else common
            for spectrum, norm in zip(self._spectra, squared_norms, strict=True)
        ]


class JointGGN(GGN):
    """One dense H over all blocks. Unless they share a δ, each prior needs a new eigendecomposition."""

    def posterior(self, deltas: Sequence[float]) -> Posterior:
        if len(set(deltas)) == 1:
            factor = replace(super().posterior(deltas[:1]).factors[0], joint=True)
        else:  # in units of the prior's standard deviation, δ is 1
            std, values, vectors = self._whitened(deltas)
            assert self.prior_scales[0] is not None
            basis = BlockBasis(std * self.prior_scales[0], vectors[None])
            factor = Factor(basis, 1 / (values.view(1, -1, 1) + 1), 1.0, joint=True)
        return Posterior([factor]).to(self.dtype)

    def log_determinant(self, deltas: Sequence[float]) -> float:
        return float(self._whitened(deltas)[1].log1p().sum())

    def best_precision_per_block(self, squared_norms: Sequence[float]) -> list[float]:
        """Iterate MacKay's update δ ← γ / ‖θ‖², with γ the number of the block's weights that the data determines."""
        deltas = [self.best_precision(squared_norms)] * len(squared_norms)
        for _ in range(100):
            _, values, vectors = self._whitened(deltas)
            determined = (vectors.square() @ (values / (values + 1)).to(vectors)).split(self.block_sizes)
            gammas, previous = torch.stack([part.sum() for part in determined]).tolist(), deltas
            deltas = [
                gamma / norm if norm and gamma > 1e-9 else delta
                for gamma, norm, delta in zip(gammas, squared_norms, previous, strict=True)
            ]
            if all(math.isclose(new, old, rel_tol=1e-4) for new, old in zip(deltas, previous, strict=True)):
                break
        return deltas

    def _whitened(self, deltas: Sequence[float]) -> tuple[Tensor, Tensor, Tensor]:
        """Return the prior's standard deviation s, (N, 1), and the eigenvalues and eigenvectors of s H s."""
        values, vectors, _ = self.eigens[0]
        assert vectors is not None
        std = self._prior_std(deltas)
        if len(set(deltas)) == 1:
            return std, self.scale / deltas[0] * values.flatten(), vectors[0]
        return std, *eigh(self.scale * std * self._matrix * std.T)

    def _prior_std(self, deltas: Sequence[float]) -> Tensor:
        like = self.eigens[0].values
        return torch.cat([like.new_full((n, 1), d**-0.5) for n, d in zip(self.block_sizes, deltas, strict=True)])

    @cached_property
    def _matrix(self) -> Tensor:
        values, vectors, _ = self.eigens[0]
        assert vectors is not None
        return (vectors[0] * values.flatten()) @ vectors[0].T


class Spectrum(NamedTuple):
    """Eigenvalues λ and how often each occurs, in float64 on the CPU. The evidence depends on H through these alone."""

    values: Tensor
    counts: Tensor

    @classmethod
    def of(cls, eigenvalues: Tensor) -> "Spectrum":
        """Pool many eigenvalues into bins, so that trying a δ is cheap."""
        flat = eigenvalues.flatten()
        if len(flat) <= _SPECTRUM_BINS:
            values = flat.to("cpu", torch.float64)
            return cls(values, torch.ones_like(values))
        sums, counts = torch.zeros(2, _SPECTRUM_BINS, dtype=torch.float64, device="cpu")
        for part in flat.split(budgets.LARGE_CHUNK):
            part = part.cpu()
            places = part.log().add_(_LOG_EIGENVALUE_RANGE).mul_(_SPECTRUM_BINS / (2 * _LOG_EIGENVALUE_RANGE))
            bins = places.clamp_(0, _SPECTRUM_BINS - 1).long()
            sums += torch.bincount(bins, part.double(), _SPECTRUM_BINS)
            counts += torch.bincount(bins, minlength=_SPECTRUM_BINS)
        return cls((sums / counts)[counts > 0], counts[counts > 0])

    @classmethod
    def join(cls, parts: Sequence["Spectrum"]) -> "Spectrum":
        return cls(torch.cat([part.values for part in parts]), torch.cat([part.counts for part in parts]))

    def log_determinant(self, delta: float) -> float:
        """Return log det(I + H / δ) = Σ log(1 + λ / δ)."""
        return float(self.counts @ (self.values / delta).log1p())

    def best_precision(self, squared_norm: float, scale: float) -> float:
        """Solve MacKay's condition δ‖θ‖² = Σ λ / (λ + δ) for scale · H. It has one root, found by bisection."""
        values, low, high = scale * self.values, 1e-12, 1e12
        while high / low > 1 + 1e-9:
            delta = math.sqrt(low * high)
            effective_parameters = float(self.counts @ (values / (values + delta)))
            low, high = (delta, high) if effective_parameters > delta * squared_norm else (low, delta)
        return high


@stored("feature standardisation")
@dataclass(frozen=True)
class Standardisation:
    """The map T a = (a − shift) · scale, which brings features in extreme units, such as a Unix time, to ordinary ones.

    One prior for all weights presumes features of a like size. Both fields are (D,), and a shift needs a bias.
    """

    shift: Tensor
    scale: Tensor

    @classmethod
    def of(
        cls, mean: Tensor, mean_square: Tensor, weights: Tensor, *, biased: bool, may_shift: bool, centre: bool
    ) -> "Standardisation | None":
        """Return the map for features with these moments, or `None` if they are all of an ordinary size.

        It brings a feature's spread, and its weight relative to the spread of the pre-activations, down to
        `_ORDINARY_SIZE`. It brings the mean to within that many standard deviations of 0, or with `centre` to 0.
        """
        n_inputs, shifts = len(mean) - biased, biased and may_shift
        if not n_inputs:
            return None
        mean, rms, slopes = mean[:n_inputs], mean_square[:n_inputs].sqrt(), weights[:, :n_inputs].abs()
        std = (rms.square() - mean.square()).clamp(min=0).sqrt()
        size = std if shifts else rms
        effects = (slopes * size.to(slopes)).norm(dim=1, keepdim=True)
        slope = (slopes / torch.where(effects > 0, effects, torch.inf)).amax(0).double() * (size > 0)
        scale = (slope / _ORDINARY_SIZE).clamp(min=1) / (size / _ORDINARY_SIZE).clamp(min=1)
        largest_mean = torch.zeros_like(std) if centre else (_ORDINARY_SIZE * std).maximum(2 / scale)
        shift = mean - mean.clamp(-largest_mean, largest_mean) if shifts else torch.zeros_like(mean)
        if not shift.any() and (scale == 1).all():
            return None
        if biased:
            shift, scale = F.pad(shift, (0, 1)), F.pad(scale, (0, 1), value=1)
        return cls(shift.to(weights.dtype).double(), scale.to(weights.dtype).double())  # as they will be stored

    def features(self, features: Tensor) -> Tensor:
        """Return T a along the last axis. Gradients in the weights transform in the same way."""
        return (features - self.shift * features[..., -1:]) * self.scale

    def original_features(self, features: Tensor) -> Tensor:
        """Invert `features`."""
        return features / self.scale + self.shift * features[..., -1:]

    def weights(self, weights: Tensor) -> Tensor:
        """Return W T⁻¹: the weights that do to the standardised features what W does to the original ones."""
        return _add_to_bias(weights, self.shift) / self.scale

    def original_weights(self, weights: Tensor) -> Tensor:
        """Invert `weights`."""
        return _add_to_bias(weights * self.scale, -self.shift)

    def outer_products(self, matrix: Tensor) -> Tensor:
        """Return (I ⊗ T) M (I ⊗ T)ᵀ for a sum M of outer products of features or of gradients, (1, Z·D, Z·D)."""
        for _ in range(2):
            matrix = self.features(matrix.unflatten(-1, (-1, len(self.scale)))).flatten(-2).mT
        return matrix


def _add_to_bias(weights: Tensor, shift: Tensor) -> Tensor:
    return torch.cat([weights[..., :-1], weights[..., -1:] + weights @ shift[:, None]], -1)


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Diagonalise positive semi-definite matrices (..., N, N), and clamp eigenvalues that rounding made negative.

    Dead units and a convolution's padding leave rows of zeros. They are set aside, since LAPACK can fail on them.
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
    except torch.linalg.LinAlgError:  # too many repeated eigenvalues, which a change at rounding level separates
        nudge = torch.linspace(1e-13, 2e-13, size, dtype=matrix.dtype, device=matrix.device)
        values, vectors = torch.linalg.eigh(matrix + torch.diag_embed(nudge * matrix.diagonal(dim1=-2, dim2=-1)))
    return values.clamp(min=0), vectors
