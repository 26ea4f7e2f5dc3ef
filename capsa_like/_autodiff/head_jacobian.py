"""Differentiate whatever follows the last layer: a temperature, a reshape, a log-softmax, pooling, upsampling.

Each form is built from products with its Jacobian, and then tested on a random vector. `fit` tries the forms
in turn and notes those that pass. A call takes a noted one. It searches again if the test fails. An accelerator is
spared that wait unless some operation after the layer routes by value, and a row that fails there gets NaN.

Positions of a model that is linear in its last layer's weights: outputs + post_head @ (ΔW @ features).
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._errors import ModelError, NoFastRule
from .._kernel.covariance import Covariance, DenseCovariance
from .._likelihoods.loss import Hessian, Loss, OutputHessian
from .._model.inputs import padded
from .._model.operations import nodes_behind
from .._runtime import budgets
from .._runtime.budgets import is_all, is_out_of_memory
from .._runtime.randomness import generator
from .._runtime.state import stored
from .._runtime.torch_private import has_values, is_symbolic, waiting_is_free


@dataclass(frozen=True)
class Linearised:
    outputs: Tensor
    """(P, C)"""
    features: Tensor
    """The layer's input, with a last column of ones if it has a bias: (P, D)."""
    post_head: Tensor
    """The derivative of the outputs in the layer's Z pre-activations: (P, C, Z), or (P, C) if it is diagonal."""
    variance: Tensor | None
    """A heteroscedastic model's noise, (P, C)."""
    targets: Tensor | None = None
    """(P, C)"""

    def __len__(self) -> int:
        return len(self.outputs)

    @property
    def positions(self) -> int:
        """As `len`, which would fix the number in a trace."""
        return self.outputs.shape[0]

    def __getitem__(self, index: Any) -> "Linearised":
        if is_all(index, self.positions):
            return self
        outputs = self.outputs[index]

        def take(field: Tensor) -> Tensor:
            if field is self.outputs:
                return outputs
            repeated = field.shape[0] > 0 and not field.stride(0)  # a Jacobian of ones stays one value in memory
            return field[:1].expand(outputs.shape[0], *field.shape[1:]) if repeated else field[index]

        return self.map(take)

    def map(self, function: Callable[[Tensor], Tensor]) -> "Linearised":
        fields: Any = [None if field is None else function(field) for field in vars(self).values()]
        return Linearised(*fields)

    @property
    def width(self) -> int:
        """The values held for one position."""
        return sum(math.prod(field.shape[1:]) for field in vars(self).values() if field is not None)

    def cost(self, n_draws: int) -> int:
        """The values that one position needs for its covariance and for draws from it."""
        n_preactivations = self.post_head.shape[-1]
        return self.features.shape[1] + n_preactivations * (
            n_draws + (n_preactivations if self.post_head.ndim == 3 else 0)
        )

    def with_dense_post_head(self) -> "Linearised":
        return self if self.post_head.ndim == 3 else replace(self, post_head=torch.diag_embed(self.post_head))

    def noise(self, fitted: Tensor) -> Tensor:
        """The noise variance: the model's own if it predicts one."""
        return fitted if self.variance is None else self.variance

    def jvp(self, change: Tensor) -> Tensor:
        """A change in the layer's pre-activations, (..., P, Z), as one in the outputs, (..., P, C)."""
        return (
            self.post_head * change
            if self.post_head.ndim == 2
            else torch.einsum("pcz,...pz->...pc", self.post_head, change)
        )

    def vjp(self, gradient: Tensor) -> Tensor:
        """The transpose of `jvp`."""
        return (
            self.post_head * gradient
            if self.post_head.ndim == 2
            else torch.einsum("pcz,...pc->...pz", self.post_head, gradient)
        )

    @property
    def _is_the_layer(self) -> bool:
        """Nothing follows it, so `post_head` is a single 1 in memory."""
        return self.post_head.stride() == (0, 0) and self.post_head.shape[1] > 1

    def output_covariance(self, covariance: Covariance) -> Covariance:
        if self._is_the_layer:
            return covariance
        return (
            covariance.scaled(self.post_head)
            if self.post_head.ndim == 2
            else DenseCovariance(self.post_head @ covariance.root())
        )

    def hessian(self, loss: Loss, noise: Tensor) -> Hessian:
        """The loss's, in the layer's pre-activations. An output with no target adds nothing to it."""
        assert self.targets is not None
        hessian = loss.hessian(self.outputs, self.targets, self.noise(noise))
        if (missing := self.targets.isnan()).any():
            hessian = hessian.scaled((~missing).to(self.outputs))
        return (
            hessian.scaled(self.post_head) if self.post_head.ndim == 2 else SandwichedHessian(self.post_head, hessian)
        )

    def shifted(self, changes: Tensor) -> Tensor:
        """The outputs after each of S changes in the weights, (S, Z, D) -> (S, P, C)."""
        return self.outputs + self.jvp((changes @ self.features.T).mT)


@dataclass(frozen=True)
class SandwichedHessian:
    """Tᵀ Λ T for a dense post-head Jacobian T, (P, C, Z). It is built on request only: it has Z² values a position."""

    post_head: Tensor
    inner: OutputHessian

    def dense(self) -> Tensor:
        return self.post_head.mT @ self.inner.times(self.post_head)

    def diagonal(self) -> Tensor:
        return (self.post_head * self.inner.times(self.post_head)).sum(1)

    def sum(self) -> Tensor:
        return self.post_head.flatten(0, 1).T @ self.inner.times(self.post_head).flatten(0, 1)

    def along(self, directions: Tensor) -> Tensor:
        return SandwichedHessian(self.post_head @ directions, self.inner).diagonal()


def _with_classes(rows: Linearised, count: int) -> Linearised:
    """Where the classes are tokens, a shorter batch gets more that it rules out."""
    return replace(
        rows,
        outputs=padded(rows.outputs, [count], -math.inf),
        post_head=padded(rows.post_head, [count, rows.post_head.shape[2]], 0),
        targets=None if rows.targets is None else padded(rows.targets, [count], 0),
    )


def join(parts: Sequence[Linearised]) -> Linearised:
    if len(parts) == 1:
        return parts[0]
    if any(part.post_head.ndim == 3 for part in parts):
        parts = [part.with_dense_post_head() for part in parts]
    if len(widths := {part.outputs.shape[1] for part in parts}) > 1:
        parts = [_with_classes(part.with_dense_post_head(), max(widths)) for part in parts]
    fields: Any = {name: [getattr(part, name) for part in parts] for name in vars(parts[0])}
    joined: Any = {name: None if values[0] is None else torch.cat(values) for name, values in fields.items()}
    return Linearised(**joined)


_GOLDEN = 0.618034  # its multiples never repeat
_FORMS = ("diagonal", "pooled", "mixed", "dense")  # cheapest first. Fits store these names

_ROUTING = (
    *("Sort", "Topk", "Kthvalue", "Median", "Max", "Min", "Amax", "Amin", "AdaptiveMax", "Cummax", "Cummin"),
    *("Where", "Gather", "Scatter", "Index", "Masked", "Relu", "LeakyRelu", "Clamp", "Threshold", "Hardtanh"),
)

Followed = tuple[Tensor, Tensor, Tensor]
"""Features (P, D) and a post-head Jacobian, as `Linearised` holds them, and where the test failed, by row."""


@dataclass(frozen=True)
class PostHeadForms:
    """The forms, on one batch. With `free_shift` all outputs may move together, so a log-softmax is the identity."""

    vjp: Callable[[Tensor], Tensor]
    """A cotangent of the outputs, (P, C), to the pre-activations, (Q, Z). Differentiable if that cotangent is."""
    outputs: Tensor
    features: Tensor
    """(Q, D)"""
    width: int
    """Z"""
    dtype: torch.dtype
    """The model's type for the pre-activations."""
    rows: int
    differentiable: bool
    free_shift: bool

    def suits(self, form: str) -> bool:
        """Whether the shapes allow it."""
        (positions, n_outputs), places = self.outputs.shape, self.features.shape[0]
        if form == "dense":
            return positions % places == 0 and self.outputs.numel() * self.width <= budgets.POST_HEAD_JACOBIAN
        fits = {"diagonal": places == positions, "pooled": places > positions and places % positions == 0}
        return self.width == n_outputs and fits.get(form, True)

    def follow(self, form: str) -> Followed:
        return {"diagonal": self._diagonal, "pooled": self._pooled, "mixed": self._mixed, "dense": self._dense}[form]()

    def passed(self, form: str) -> tuple[Tensor, Tensor] | None:
        try:
            features, post_head, failed = self.follow(form)
        except RuntimeError as error:
            if form != "mixed" or is_out_of_memory(error):  # it needs second derivatives, which some operations lack
                raise
            return None
        return None if failed.any() else (features, post_head)

    def _diagonal(self) -> Followed:
        """Each pre-activation moves one output."""
        slopes = self._slopes()[:, 0]
        return self.features, slopes, self._differs(slopes * self._test, self._pulled)

    def _pooled(self) -> Followed:
        """Pooling after the layer is pooling of its features."""
        shares = self._slopes().mean(-1, keepdim=True)
        features = (shares * self.features.unflatten(0, (shares.shape[0], -1))).sum(1)
        return features, self._ones(), self._differs(shares * self._test[:, None], self._pulled)

    def _mixed(self) -> Followed:
        """Any mixing of positions that treats all channels alike. The features go through it, Z at a time."""
        cotangent = torch.zeros_like(self.outputs, requires_grad=True)
        pulled = self.vjp(cotangent)

        def jvp(columns: Tensor) -> Tensor:
            count = columns.shape[1]
            tangent = F.pad(columns, (0, self.width - count))
            (moved,) = torch.autograd.grad(
                pulled, cotangent, tangent, retain_graph=True, create_graph=self.differentiable
            )
            return moved[:, :count] - moved[:, -1:] if self.free_shift else moved[:, :count]

        step = self.width - self.free_shift  # a last channel that carries nothing measures the shift
        features = torch.cat([jvp(columns) for columns in self.features.split(step, 1)], 1)
        # One random column must come through the first channel as it does through all of them.
        column = self._normal(self.features.shape[0], 1)
        gains = 1 - 1.5 * (torch.arange(self.width, dtype=column.dtype, device=column.device) * _GOLDEN % 1)
        expected = jvp(column) * (gains - gains[-1] if self.free_shift else gains)
        return features, self._ones(), self._differs(jvp(column * gains), expected)

    def _dense(self) -> Followed:
        """Any function of one place's pre-activations, which may be reshaped into several positions."""
        outputs, places = self.outputs, self.features.shape[0]
        units = torch.eye(int(outputs.numel() // places), dtype=outputs.dtype, device=outputs.device)
        dense = torch.stack([self.vjp(unit.repeat(places).view(outputs.shape)) for unit in units], 1)
        failed = self._differs(self._test.reshape(places, 1, -1) @ dense, self._pulled)
        features = self.features[:, None].expand(-1, outputs.shape[0] // places, -1).flatten(0, 1)
        return features, dense.reshape(*outputs.shape, self.width), failed

    def _slopes(self) -> Tensor:
        """(P, places each, C)"""
        outputs = self.outputs
        signs = 1 - 2 * (torch.arange(outputs.shape[1], device=outputs.device) % 2).to(outputs.dtype)
        signs = signs - signs.mean() if self.free_shift else signs
        return (self.vjp(signs.expand_as(outputs)) / signs).unflatten(0, (outputs.shape[0], -1))

    def _ones(self) -> Tensor:
        return self.outputs.new_ones(()).expand(self.outputs.shape)

    def _normal(self, *shape: int) -> Tensor:
        device = self.outputs.device
        if is_symbolic(shape[0]):  # a program has no generator
            return (1e3 * torch.arange(math.prod(shape), device=device)).sin().view(shape).to(self.outputs.dtype)
        return torch.randn(
            shape, generator=generator(0, "tail", device=device), dtype=self.outputs.dtype, device=device
        )

    @cached_property
    def _test(self) -> Tensor:
        test = self._normal(*self.outputs.shape)
        return test - test.mean(-1, keepdim=True) if self.free_shift else test

    @cached_property
    def _pulled(self) -> Tensor:
        return self.vjp(self._test)

    @torch.no_grad()
    def _differs(self, guess: Tensor, expected: Tensor) -> Tensor:
        error = (guess.reshape(expected.shape) - expected).abs()
        size = expected.nan_to_num().abs().amax(-1, keepdim=True) + 0.1 * expected.abs().nanmean()
        return (error > _tolerance(self.dtype) * size).any(-1)


@stored("post head")
@dataclass
class PostHead:
    """What `fit` has seen of what follows the last layer. A call that this does not cover searches again."""

    forms: list[str] = field(default_factory=list)
    shift: str | None = None
    """How class logits move together: "kept" if the forms hold for that too, or "normalised" by a log-softmax."""
    learning: bool = False

    def merge(self, others: list["PostHead"]) -> None:
        """Takes in what was seen on other data."""
        shifts = {post_head.shift for post_head in others if post_head.forms}
        self.forms = list(dict.fromkeys(form for post_head in others for form in post_head.forms))
        self.shift = shifts.pop() if len(shifts) == 1 else None

    def follow(self, trial: PostHeadForms, *, exact: bool, require_rows: Callable[[], None]) -> tuple[Tensor, Tensor]:
        """Features and the Jacobian. `exact` overrules a free shift. `require_rows` raises if rows are mixed."""
        outputs = trial.outputs
        if not outputs.shape[0]:
            return trial.features[:0], outputs.new_zeros(*outputs.shape, trial.width)
        if exact and trial.free_shift:
            if self.shift == "normalised":
                return _normalised(outputs, *self.follow(trial, exact=False, require_rows=require_rows))
            trial = replace(trial, free_shift=False)
            if self.shift is None:
                return self._search(trial, [], require_rows)
        known = [form for form in reversed(_FORMS) if form in self.forms and trial.suits(form)]
        if self.learning or not known:
            return self._search(trial, known, require_rows)
        features, post_head, failed = trial.follow(known[0])
        if (waiting_is_free(failed) or _may_change(outputs, known[0])) and failed.any():
            return self._search(trial, [], require_rows)
        return spoiled(features, failed, trial.rows), post_head

    def _search(
        self, trial: PostHeadForms, known: list[str], require_rows: Callable[[], None]
    ) -> tuple[Tensor, Tensor]:
        for form in (*known, *(form for form in _FORMS if form not in known and trial.suits(form))):
            if (found := trial.passed(form)) is None:
                continue
            if form == "mixed" and form not in self.forms:
                require_rows()
            if self.learning and form not in self.forms:
                shift = _shift(trial, form) if trial.free_shift else None
                self.shift = shift if not self.forms or shift == self.shift else None
                self.forms.append(form)
            return found
        raise NoFastRule(
            f"The last layer gives {trial.width} values at each of {len(trial.features)} positions, and the operations "
            f"after it mix them into {trial.outputs.shape[1]} outputs at each of {len(trial.outputs)}, in a way that "
            "cannot be followed. Check class_dim, pass output_fn to pick an earlier output, or use EnsembleWrapper or "
            "DropoutWrapper."
        )


def _tolerance(dtype: torch.dtype) -> float:
    """Products in float32 may be rounded to TF32, in a call if not in `fit`."""
    return 0.01 if dtype == torch.float32 else torch.finfo(dtype).eps ** 0.5


def spoiled(features: Tensor, failed: Tensor, rows: int) -> Tensor:
    """NaN in the features of each row that has a failure, or in all of them if rows cannot be told apart."""
    rows = rows if rows and not features.shape[0] % rows and not failed.shape[0] % rows else 1
    bad = failed.view(rows, failed.shape[0] // rows).any(1)[:, None, None]
    return features.unflatten(0, (rows, features.shape[0] // rows)).masked_fill(bad, math.nan).flatten(0, 1)


def _may_change(outputs: Tensor, form: str) -> bool:
    """Whether values choose where each pre-activation goes, so that the wait for the test cannot be spared."""
    if form == "dense" or not has_values(outputs) or is_symbolic(outputs.shape[0]):
        return False
    return any(type(node).__name__.startswith(_ROUTING) for node in nodes_behind(outputs))


def _shift(trial: PostHeadForms, form: str) -> str | None:
    if form == "dense" or replace(trial, free_shift=False).passed(form):
        return "kept"
    normalised = (trial.outputs.logsumexp(-1).abs() <= torch.finfo(trial.dtype).eps ** 0.5).all()
    return "normalised" if normalised else None


def _normalised(outputs: Tensor, features: Tensor, post_head: Tensor) -> tuple[Tensor, Tensor]:
    """A log-softmax takes away the mean change: (I − 1pᵀ) T."""
    if outputs.numel() * post_head.shape[-1] > budgets.POST_HEAD_JACOBIAN:
        raise ModelError(
            f"The model ends in a log-softmax of {outputs.shape[1]} classes at {len(outputs)} positions, whose "
            "Jacobian is too large. Pass fewer rows, or output_fn to pick the logits before it."
        )
    post_head = torch.diag_embed(post_head) if post_head.ndim == 2 else post_head
    return features, post_head - outputs.softmax(-1)[:, None] @ post_head
