"""The model linearised in its last layer's weights: outputs + T (ΔW a) at each position.

The features a are the layer's input. T, the post-head Jacobian, is the derivative of whatever follows the layer: a
temperature, a reshape, a log-softmax, pooling or upsampling. T is built from vector-Jacobian products in one of four
forms, and then tested on a random vector.

`fit` tries the forms in turn and notes those that pass. A call takes a noted one, and searches again if the test
fails. Reading that result would stall an accelerator, so there a row that fails gets NaN instead, unless some operation
after the layer routes by value, as a sort or a maximum does.

Shapes: the layer takes D features to Z pre-activations at Q positions. The model has C outputs at P positions.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._errors import ModelError, NoFastRule
from .._kernel.covariance import Covariance, DenseCovariance
from .._likelihoods.loss import Hessian, Loss, OutputHessian
from .._model.inputs import pad_to_shape
from .._model.operations import graph_nodes
from .._runtime import budgets
from .._runtime.budgets import is_out_of_memory, selects_all
from .._runtime.randomness import generator
from .._runtime.state import stored
from .._runtime.torch_private import can_branch_cheaply, has_values, is_symbolic

_FORMS = ("diagonal", "pooled", "mixed", "dense")  # cheapest first. Saved fits hold these names
_GOLDEN_RATIO = 0.618034  # the fractional parts of its multiples never repeat
_ROUTING_NODES = (  # of autograd, for operations in which the values choose where each input goes
    *("Sort", "Topk", "Kthvalue", "Median", "Max", "Min", "Amax", "Amin", "AdaptiveMax", "Cummax", "Cummin"),
    *("Where", "Gather", "Scatter", "Index", "Masked", "Relu", "LeakyRelu", "Clamp", "Threshold", "Hardtanh"),
)


@dataclass(frozen=True)
class Linearised:
    """P positions of the linearised model."""

    outputs: Tensor
    """(P, C)"""
    features: Tensor
    """The layer's input, with a last column of ones if it has a bias: (P, D)."""
    post_head: Tensor
    """T, the derivative of the outputs in the layer's pre-activations: (P, C, Z), or (P, C) if it is diagonal."""
    variance: Tensor | None
    """A heteroscedastic model's noise, (P, C)."""
    targets: Tensor | None = None
    """(P, C)"""

    def __len__(self) -> int:
        return len(self.outputs)

    @property
    def positions(self) -> int:
        """P. Unlike `len`, this stays symbolic under `torch.export`."""
        return self.outputs.shape[0]

    def __getitem__(self, index: Any) -> "Linearised":
        if selects_all(index, self.positions):
            return self
        outputs = self.outputs[index]

        def take(field: Tensor) -> Tensor:
            if field is self.outputs:
                return outputs
            is_expanded = field.shape[0] > 0 and not field.stride(0)  # a Jacobian of ones stays one value in memory
            return field[:1].expand(outputs.shape[0], *field.shape[1:]) if is_expanded else field[index]

        return self.map(take)

    def chunks(self, cost: int, budget: int = budgets.LARGE_CHUNK) -> Iterator["Linearised"]:
        """Yield runs of positions within the `budget`, at `cost` values for each position."""
        return (self[part] for part in budgets.chunks(len(self), cost=cost, budget=budget, device=self.outputs.device))

    def map(self, function: Callable[[Tensor], Tensor]) -> "Linearised":
        fields: Any = [None if field is None else function(field) for field in vars(self).values()]
        return Linearised(*fields)

    @property
    def width(self) -> int:
        """The number of values that one position holds."""
        return sum(math.prod(field.shape[1:]) for field in vars(self).values() if field is not None)

    def cost(self, n_draws: int) -> int:
        """Return the number of values that one position needs for its covariance and for draws from it."""
        n_preactivations = self.post_head.shape[-1]
        covariance = 0 if self._is_diagonal else n_preactivations**2
        return self.features.shape[1] + n_preactivations * n_draws + covariance

    def noise(self, fitted: Tensor) -> Tensor:
        """Return the noise variance: the model's own if it predicts one, and otherwise `fitted`."""
        return fitted if self.variance is None else self.variance

    def jvp(self, change: Tensor) -> Tensor:
        """Return T Δz for a change in the pre-activations: (..., P, Z) -> (..., P, C)."""
        if self._is_diagonal:
            return self.post_head * change
        return torch.einsum("pcz,...pz->...pc", self.post_head, change)

    def vjp(self, gradient: Tensor) -> Tensor:
        """Return Tᵀ g for a gradient in the outputs: (..., P, C) -> (..., P, Z)."""
        if self._is_diagonal:
            return self.post_head * gradient
        return torch.einsum("pcz,...pc->...pz", self.post_head, gradient)

    def shifted(self, changes: Tensor) -> Tensor:
        """Return the outputs after each of S changes in the weights: (S, Z, D) -> (S, P, C)."""
        return self.outputs + self.jvp((changes @ self.features.T).mT)

    def output_covariance(self, covariance: Covariance) -> Covariance:
        """Return T Σ Tᵀ for the covariance Σ of the pre-activations."""
        if self.post_head.stride() == (0, 0) and self.post_head.shape[1] > 1:  # made by `identity_post_head`
            return covariance
        if self._is_diagonal:
            return covariance.scaled(self.post_head)
        return DenseCovariance(self.post_head @ covariance.root())

    def hessian(self, loss: Loss, noise: Tensor) -> Hessian:
        """Return Tᵀ Λ T, the loss's Hessian in the pre-activations. An output with no target adds nothing to it."""
        assert self.targets is not None
        hessian = loss.hessian(self.outputs, self.targets, self.noise(noise))
        if (missing := self.targets.isnan()).any():
            hessian = hessian.scaled((~missing).to(self.outputs))
        return hessian.scaled(self.post_head) if self._is_diagonal else _SandwichedHessian(self.post_head, hessian)

    @property
    def _is_diagonal(self) -> bool:
        return self.post_head.ndim == 2


@dataclass(frozen=True)
class _SandwichedHessian:
    """Tᵀ Λ T for a dense T, (P, C, Z). It is built only on request, since it has Z² values for each position."""

    post_head: Tensor
    inner: OutputHessian

    def dense(self) -> Tensor:
        return self.post_head.mT @ self.inner.times(self.post_head)

    def diagonal(self) -> Tensor:
        return (self.post_head * self.inner.times(self.post_head)).sum(1)

    def sum(self) -> Tensor:
        return self.post_head.flatten(0, 1).T @ self.inner.times(self.post_head).flatten(0, 1)

    def along(self, directions: Tensor) -> Tensor:
        return _SandwichedHessian(self.post_head @ directions, self.inner).diagonal()


def concatenate_positions(parts: Sequence[Linearised]) -> Linearised:
    """Join batches. Where the classes are tokens, a shorter batch is padded with classes that it rules out."""
    if len(parts) == 1:
        return parts[0]
    widths = {part.outputs.shape[1] for part in parts}
    if len(widths) > 1 or any(part.post_head.ndim == 3 for part in parts):
        parts = [replace(part, post_head=_as_dense(part.post_head)) for part in parts]
    if len(widths) > 1:
        parts = [_pad_classes(part, max(widths)) for part in parts]
    fields = zip(*(vars(part).values() for part in parts), strict=True)
    joined: Any = [None if tensors[0] is None else torch.cat(tensors) for tensors in fields]
    return Linearised(*joined)


def _pad_classes(rows: Linearised, count: int) -> Linearised:
    return replace(
        rows,
        outputs=pad_to_shape(rows.outputs, [count], -math.inf),
        post_head=pad_to_shape(rows.post_head, [count, rows.post_head.shape[2]], 0),
        targets=None if rows.targets is None else pad_to_shape(rows.targets, [count], 0),
    )


def identity_post_head(outputs: Tensor) -> Tensor:
    """Return a diagonal T of ones, which is a single value in memory."""
    return outputs.new_ones(()).expand(outputs.shape)


def _as_dense(post_head: Tensor) -> Tensor:
    return torch.diag_embed(post_head) if post_head.ndim == 2 else post_head


class _Candidate(NamedTuple):
    """The features and T in one form, as `Linearised` holds them, and the positions where its test failed."""

    features: Tensor
    post_head: Tensor
    failed: Tensor


@dataclass(frozen=True)
class PostHeadForms:
    """Builds and tests each form of T on one batch, in which the layer runs at Q positions."""

    vjp: Callable[[Tensor], Tensor]
    """Maps a cotangent of the outputs, (P, C), to the pre-activations, (Q, Z). It is differentiable if that one is."""
    outputs: Tensor
    features: Tensor
    """(Q, D)"""
    n_preactivations: int
    dtype: torch.dtype
    """The model's type for the pre-activations."""
    rows: int
    differentiable: bool
    free_shift: bool
    """Whether T may be wrong by a shift of all a position's logits, which changes no probability. A log-softmax then
    counts as the identity."""

    def suits(self, form: str) -> bool:
        """Return whether the shapes allow a form."""
        (positions, n_outputs), layer_positions = self.outputs.shape, self.features.shape[0]
        if form == "dense":
            size = self.outputs.numel() * self.n_preactivations
            return positions % layer_positions == 0 and size <= budgets.POST_HEAD_JACOBIAN
        if self.n_preactivations != n_outputs:
            return False
        if form == "pooled":
            return layer_positions > positions and layer_positions % positions == 0
        return form == "mixed" or layer_positions == positions

    def build(self, form: str) -> _Candidate:
        return {"diagonal": self._diagonal, "pooled": self._pooled, "mixed": self._mixed, "dense": self._dense}[form]()

    def build_if_valid(self, form: str) -> _Candidate | None:
        """Build a form, or return `None` if its test fails anywhere."""
        try:
            candidate = self.build(form)
        except RuntimeError as error:
            if form != "mixed" or is_out_of_memory(error):  # it needs second derivatives, which some operations lack
                raise
            return None
        return None if candidate.failed.any() else candidate

    def _diagonal(self) -> _Candidate:
        """Assume that each pre-activation moves one output."""
        slopes = self._slopes()[:, 0]
        return _Candidate(self.features, slopes, self._differs(slopes * self._test_cotangent, self._test_vjp))

    def _pooled(self) -> _Candidate:
        """Assume a weighted sum of consecutive positions, which is the same as pooling the features."""
        shares = self._slopes().mean(-1, keepdim=True)
        features = (shares * self.features.unflatten(0, (shares.shape[0], -1))).sum(1)
        failed = self._differs(shares * self._test_cotangent[:, None], self._test_vjp)
        return _Candidate(features, identity_post_head(self.outputs), failed)

    def _mixed(self) -> _Candidate:
        """Assume any mixing of positions that treats all channels alike. The features go through it, Z at a time."""
        width = self.n_preactivations
        cotangent = torch.zeros_like(self.outputs, requires_grad=True)
        vjp = self.vjp(cotangent)

        def jvp(columns: Tensor) -> Tensor:
            count = columns.shape[1]
            tangent = F.pad(columns, (0, width - count))
            (moved,) = torch.autograd.grad(vjp, cotangent, tangent, retain_graph=True, create_graph=self.differentiable)
            return moved[:, :count] - moved[:, -1:] if self.free_shift else moved[:, :count]

        step = width - 1 if self.free_shift else width  # a last channel that carries nothing measures the shift
        features = torch.cat([jvp(columns) for columns in self.features.split(step, 1)], 1)
        # One random column must come through the first channel as it does through all of them.
        column = self._normal(self.features.shape[0], 1)
        gains = 1 - 1.5 * (torch.arange(width, dtype=column.dtype, device=column.device) * _GOLDEN_RATIO % 1)
        expected = jvp(column) * (gains - gains[-1] if self.free_shift else gains)
        return _Candidate(features, identity_post_head(self.outputs), self._differs(jvp(column * gains), expected))

    def _dense(self) -> _Candidate:
        """Assume any function of one position's pre-activations, whose result may be reshaped into several."""
        outputs, layer_positions = self.outputs, self.features.shape[0]
        units = torch.eye(int(outputs.numel() // layer_positions), dtype=outputs.dtype, device=outputs.device)
        dense = torch.stack([self.vjp(unit.repeat(layer_positions).view(outputs.shape)) for unit in units], 1)
        failed = self._differs(self._test_cotangent.reshape(layer_positions, 1, -1) @ dense, self._test_vjp)
        features = self.features[:, None].expand(-1, outputs.shape[0] // layer_positions, -1).flatten(0, 1)
        return _Candidate(features, dense.reshape(*outputs.shape, self.n_preactivations), failed)

    def _slopes(self) -> Tensor:
        """Return each output's derivative in its own channel, (P, Q / P, C), if it depends on no other channel."""
        outputs = self.outputs
        signs = 1 - 2 * (torch.arange(outputs.shape[1], device=outputs.device) % 2).to(outputs.dtype)
        signs = signs - signs.mean() if self.free_shift else signs
        return (self.vjp(signs.expand_as(outputs)) / signs).unflatten(0, (outputs.shape[0], -1))

    def _normal(self, *shape: int) -> Tensor:
        dtype, device = self.outputs.dtype, self.outputs.device
        if is_symbolic(shape[0]):  # an exported program has no generator
            return (1e3 * torch.arange(math.prod(shape), device=device)).sin().view(shape).to(dtype)
        return torch.randn(shape, generator=generator(0, "tail", device=device), dtype=dtype, device=device)

    @cached_property
    def _test_cotangent(self) -> Tensor:
        cotangent = self._normal(*self.outputs.shape)
        return cotangent - cotangent.mean(-1, keepdim=True) if self.free_shift else cotangent

    @cached_property
    def _test_vjp(self) -> Tensor:
        return self.vjp(self._test_cotangent)

    @torch.no_grad()
    def _differs(self, predicted: Tensor, expected: Tensor) -> Tensor:
        """Mark the positions that differ by more than rounding, which for float32 may be that of TF32."""
        tolerance = 0.01 if self.dtype == torch.float32 else torch.finfo(self.dtype).eps ** 0.5
        error = (predicted.reshape(expected.shape) - expected).abs()
        size = expected.nan_to_num().abs().amax(-1, keepdim=True) + 0.1 * expected.abs().nanmean()
        return (error > tolerance * size).any(-1)


@stored("post head")
@dataclass(frozen=True)
class PostHead:
    """What `fit` has seen of the operations after the last layer."""

    forms: list[str]
    """The forms of T that were needed. It is empty if nothing follows the layer."""
    shift: str | None
    """What becomes of a shift that all class logits share: it is "kept", or "normalised" away by a log-softmax.

    `None` if it is neither, if batches disagreed, or if the outputs are not class logits.
    """


class PostHeadSearch:
    """Chooses the form of T for each batch. While `learning`, it adds each new one to `seen`."""

    def __init__(self, seen: PostHead, *, learning: bool = False):
        self.seen, self.learning = seen, learning

    def merge(self, searches: list["PostHeadSearch"]) -> None:
        """Combine what the searches of all ranks have seen."""
        shifts = {search.seen.shift for search in searches if search.seen.forms}
        forms = list(dict.fromkeys(form for search in searches for form in search.seen.forms))
        self.seen = PostHead(forms, shifts.pop() if len(shifts) == 1 else None)

    def linearise(self, batch: PostHeadForms, *, exact: bool, check_rows: Callable[[], None]) -> tuple[Tensor, Tensor]:
        """Return the features and T. With `exact`, T has no `free_shift`. `check_rows` raises if rows are mixed."""
        outputs = batch.outputs
        if not outputs.shape[0]:
            return batch.features[:0], outputs.new_zeros(*outputs.shape, batch.n_preactivations)
        if exact and batch.free_shift:
            if self.seen.shift == "normalised":
                features, post_head = self.linearise(batch, exact=False, check_rows=check_rows)
                return features, _through_log_softmax(outputs, post_head)
            batch = replace(batch, free_shift=False)
            if self.seen.shift is None:
                return self._search(batch, first=[], check_rows=check_rows)
        seen_forms = [form for form in reversed(_FORMS) if form in self.seen.forms and batch.suits(form)]
        if self.learning or not seen_forms:
            return self._search(batch, seen_forms, check_rows)
        features, post_head, failed = batch.build(seen_forms[0])
        if (can_branch_cheaply(failed) or _form_may_vary(outputs, seen_forms[0])) and failed.any():
            return self._search(batch, first=[], check_rows=check_rows)
        return nan_in_failed_rows(features, failed, batch.rows), post_head

    def _search(self, batch: PostHeadForms, first: list[str], check_rows: Callable[[], None]) -> tuple[Tensor, Tensor]:
        """Return the features and T in the first form that passes its test, starting with those in `first`."""
        for form in (*first, *(form for form in _FORMS if form not in first and batch.suits(form))):
            if (candidate := batch.build_if_valid(form)) is None:
                continue
            if form == "mixed" and form not in self.seen.forms:
                check_rows()
            if self.learning and form not in self.seen.forms:
                shift = _effect_of_shift(batch, form) if batch.free_shift else None
                agrees = not self.seen.forms or shift == self.seen.shift
                self.seen = PostHead([*self.seen.forms, form], shift if agrees else None)
            return candidate.features, candidate.post_head
        raise NoFastRule(
            f"The last layer gives {batch.n_preactivations} values at each of {len(batch.features)} positions, and the "
            f"operations after it mix them into {batch.outputs.shape[1]} outputs at each of {len(batch.outputs)}, in a "
            "way that cannot be followed. Check class_dim, pass output_fn to pick an earlier output, or use "
            "EnsembleWrapper or DropoutWrapper."
        )


def nan_in_failed_rows(features: Tensor, failed: Tensor, rows: int) -> Tensor:
    """Put NaN in the features of each row with a failed position, or of all rows if they cannot be told apart."""
    if not rows or features.shape[0] % rows or failed.shape[0] % rows:
        rows = 1
    failed_rows = failed.view(rows, failed.shape[0] // rows).any(1)[:, None, None]
    return features.unflatten(0, (rows, features.shape[0] // rows)).masked_fill(failed_rows, math.nan).flatten(0, 1)


def _form_may_vary(outputs: Tensor, form: str) -> bool:
    """Return whether values choose where each pre-activation goes, so that a form from `fit` may well fail."""
    if form == "dense" or not has_values(outputs) or is_symbolic(outputs.shape[0]):
        return False
    return any(type(node).__name__.startswith(_ROUTING_NODES) for node in graph_nodes(outputs))


def _effect_of_shift(batch: PostHeadForms, form: str) -> str | None:
    """Return `PostHead.shift` for a form that holds up to a free shift."""
    if form == "dense" or replace(batch, free_shift=False).build_if_valid(form):
        return "kept"
    normalised = (batch.outputs.logsumexp(-1).abs() <= torch.finfo(batch.dtype).eps ** 0.5).all()
    return "normalised" if normalised else None


def _through_log_softmax(outputs: Tensor, post_head: Tensor) -> Tensor:
    """Return (I − 1pᵀ) T, since a log-softmax takes away the mean change."""
    if outputs.numel() * post_head.shape[-1] > budgets.POST_HEAD_JACOBIAN:
        raise ModelError(
            f"The model ends in a log-softmax of {outputs.shape[1]} classes at {len(outputs)} positions, whose "
            "Jacobian is too large. Pass fewer rows, or output_fn to pick the logits before it."
        )
    post_head = _as_dense(post_head)
    return post_head - outputs.softmax(-1)[:, None] @ post_head
