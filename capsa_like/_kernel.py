"""Every entropy, mutual information and variance split.

`from_draws` and `from_gaussian` take the library's flat shapes: draws (*levels, P, C), means (P, C).
Probabilities are worked on as logs with the class axis at -2, since reductions over a short last axis are slow.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ._errors import DataError, OptionError, WrongTypeError, check_choice, check_integer
from ._layout import Layout
from ._likelihoods import REGRESSION, TASKS, are_fractions, look_like_probabilities
from ._output import UncertaintyOutput, in_chunks
from ._spread import Spread, safe_sqrt
from ._torch_private import has_values

_LOG_ZERO = -1e30  # stands in for log 0, so that 0·log 0 and its gradient are 0
QUADRATURE_NODES = 33
_WIDEST_STD = 12.0  # the widest logit distribution that the nodes resolve


def decompose(
    draws: Tensor,
    *,
    sources: Sequence[str] = ("seeds",),
    task: str = "classification",
    class_dim: int = -1,
    variance: Tensor | float | None = None,
) -> UncertaintyOutput:
    """Split the uncertainty of draws made elsewhere.

    Args:
        draws: logits or regression means, with one leading axis per source.
        sources: a name for each leading axis, outermost first. They are the keys of `components`.
        task: "classification", "binary", "multilabel", "regression" or "heteroscedastic".
        class_dim: the class axis of a single draw, so the source axes are not counted.
        variance: the regression noise, broadcast against `draws`. Without it, "regression" has none.
    """
    check_choice("task", task, TASKS)
    if not isinstance(draws, Tensor):
        raise WrongTypeError(f"draws must be a tensor, but it is a {type(draws).__name__}. Use torch.stack.")
    sources = (sources,) if isinstance(sources, str) else tuple(sources)
    levels, shape = draws.shape[: len(sources)], tuple(draws.shape[len(sources) :])
    if not sources or len(set(sources)) < len(sources) or len(levels) < len(sources) or 0 in levels:
        raise OptionError(
            f"sources={sources} must name each leading axis of the draws once, and none may be empty. "
            f"The draws have shape {tuple(draws.shape)}."
        )
    given, draws = draws, draws.to(statistics_dtype(draws.dtype))
    layout = Layout(shape, _class_axis(shape, class_dim) if task == "classification" else None)
    if task not in REGRESSION and given.is_floating_point() and has_values(given):
        _refuse_probabilities(layout.flatten(given.detach()), task)
    noise = _noise(variance, draws, task)
    flat = from_draws(layout.flatten(draws), sources, task, None if noise is None else layout.flatten(noise))
    return layout.restore_output(flat)


def _class_axis(shape: tuple[int, ...], class_dim: int) -> int:
    if not -len(shape) <= check_integer("class_dim", class_dim) < len(shape) or shape[class_dim] < 2:
        raise OptionError(
            f"Classification needs two or more classes on class_dim={class_dim}, but one draw has shape {shape}. "
            'Pass the right class_dim, or task="binary" for a single logit.'
        )
    return class_dim % len(shape) - len(shape)


def _refuse_probabilities(draws: Tensor, task: str) -> None:
    if are_fractions(draws[..., :1, :]) and look_like_probabilities(draws, task):  # one row clears most logits
        inverse = "log" if task == "classification" else "logit"
        raise DataError(f"draws holds probabilities, but logits are needed. Pass draws.{inverse}().")


def _noise(variance: Any, draws: Tensor, task: str) -> Tensor | None:
    if task not in REGRESSION:
        if variance is not None:
            raise OptionError(f'variance is regression noise, but task={task!r}. Pass task="regression".')
        return None
    if variance is None and task == "heteroscedastic":
        raise OptionError('task="heteroscedastic" needs the predicted noise. Pass it as variance.')
    noise = torch.as_tensor(0 if variance is None else variance, dtype=draws.dtype, device=draws.device)
    if (noise < 0).any():
        raise DataError(f"variance must not be negative, but it reaches {noise.min():.3g}. Is it a log variance?")
    try:
        return noise.expand_as(draws)
    except RuntimeError:
        raise DataError(
            f"variance has shape {tuple(noise.shape)}, which does not broadcast to the draws' {tuple(draws.shape)}."
        ) from None


def statistics_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def from_draws(draws: Tensor, sources: Sequence[str], task: str, noise: Tensor | None) -> UncertaintyOutput:
    """The decomposition of draws (*levels, P, C). `noise` broadcasts against them, and is for regression."""

    def split(rows: slice) -> UncertaintyOutput:
        part = draws[..., rows, :]
        if noise is not None:
            return _total_variance(part, noise.expand_as(draws)[..., rows, :], sources, task)
        return _chain_rule(_log_probabilities(part, task), sources, task, part.shape[-2:])

    out = in_chunks(split, draws.shape[-2], cost=math.prod(draws.shape[:-2]) * draws.shape[-1])
    if tuple(sources[:2]) != ("resampling", "seeds") or min(draws.shape[:2]) < 2:
        return out
    return replace(out, corrected_components=_corrected(out.components, *draws.shape[:2]))


def _corrected(components: dict[str, Tensor], resamplings: int, seeds: int) -> dict[str, Tensor]:
    """The analysis of variance of a B × S grid, which holds for the mutual information to second order.

    With true parts r and s, the plain estimates average (B − 1)/B · (r + s/S) and (S − 1)/S · s.
    """
    within = components["seeds"] * (seeds / (seeds - 1))
    between = components["resampling"] * (resamplings / (resamplings - 1))
    return {"resampling": between - within / seeds, "seeds": within}


def _total_variance(draws: Tensor, noise: Tensor, sources: Sequence[str], task: str) -> UncertaintyOutput:
    """Var y = E σ² + Σ over levels of E (that level's mean − the mean of the level above)²."""
    origin = draws[(0,) * len(sources)].detach()  # spares the means the rounding of a large common offset
    level, components = draws - origin, {}
    for source in reversed(sources):
        parent = level.mean(-3, keepdim=True)
        components[source] = _mean_over_draws((level - parent).square())
        level = parent.squeeze(-3)
    return _regression(origin + level, _mean_over_draws(noise), {s: components[s] for s in sources}, task)


def _chain_rule(log_p: Tensor, sources: Sequence[str], task: str, shape: torch.Size) -> UncertaintyOutput:
    """I(y; levels) = Σ over levels of E KL(that level's mean ‖ the mean of the level above).

    This equals H(mean) − mean H, which cancels in float32; here every term is non-negative.
    """
    level, components = log_p, {}
    for source in reversed(sources):
        parent = _log_mean(level)
        divergence, excess = _divergence(level - parent)
        level = parent.squeeze(-3)
        components[source] = _mean_over_draws(level.exp() * divergence.mean(-3).clamp(min=0)).sum(0)
    aleatoric = _mean_over_draws(log_p.exp() * log_p).sum(0).abs()
    if len(sources) > 1:
        excess = torch.expm1(log_p - level)
    std = level.exp() * safe_sqrt(_mean_over_draws((excess - _mean_over_draws(excess)).square()))
    return _labels(level, std, aleatoric, {s: components[s] for s in sources}, task, shape)


def _divergence(d: Tensor) -> tuple[Tensor, Tensor]:
    """For d = log p − log q: (p log(p/q) − p + q) / q, which weighted by q sums over classes to the KL, and p/q − 1.

    The first is d·eᵈ − expm1(d) ≈ d²/2. Its rounding error is proportional to d, as is the effect of d's own.
    """
    excess = torch.expm1(d)
    return torch.addcmul(-excess, d, excess + 1), excess


def _log_probabilities(logits: Tensor, task: str) -> Tensor:
    """(..., P, C) -> (..., C, P) in classification, and (..., 2, P·C) for independent labels."""
    if task != "classification":
        flat = logits.flatten(-2)
        return torch.stack([F.logsigmoid(flat), F.logsigmoid(-flat)], -2).clamp(min=_LOG_ZERO)
    logits = logits.mT.contiguous()
    shifted = (logits - logits.detach().amax(-2, keepdim=True)).clamp(min=_LOG_ZERO)
    # log_softmax rounds a confident top class to exactly 0. Summing the rest apart from it keeps its digits.
    weight = shifted.exp()
    top = weight.detach().floor()
    return shifted - torch.log1p((weight - top).sum(-2, keepdim=True) + (top.sum(-2, keepdim=True) - 1))


def _log_mean(log_p: Tensor) -> Tensor:
    """log mean exp over the innermost level, exact when all draws are equal."""
    peak = log_p.detach().amax(-3, keepdim=True)
    return peak + (log_p - peak).exp().mean(-3, keepdim=True).log()


def _mean_over_draws(values: Tensor) -> Tensor:
    return values.mean(tuple(range(values.ndim - 2))) if values.ndim > 2 else values


def distortion(outputs: Tensor, out: UncertaintyOutput, task: str) -> tuple[Tensor, Tensor]:
    """KL(p ‖ p̄) and H(p), both (P,), for a model's own logits (P, C) and their average over draws.

    If p is right, they are the loss that averaging adds, and the loss itself.
    """
    own, averaged = (_log_probabilities(logits.double(), task) for logits in (outputs, out.logits))
    added = averaged.exp() * _divergence((own - averaged).clamp(max=500))[0]
    return added.sum(0).view(len(outputs), -1).sum(1), (own.exp() * -own).sum(0).view(len(outputs), -1).sum(1)


def from_gaussian(mean: Tensor, spread: Spread, source: str, task: str, noise: Tensor | None) -> UncertaintyOutput:
    """The decomposition of outputs distributed as N(mean, V), without drawing.

    Regression is exact. For labels, the mutual information Σₖ E[pₖ log(pₖ / p̄ₖ)] needs only the marginal of
    each pₖ = sigmoid(lₖ), with lₖ the log odds of class k against the rest. lₖ is taken as Gaussian, which is
    exact for two classes and at small variance, and integrated on a fixed grid.
    """
    if noise is not None:
        return _regression(mean, noise.expand_as(mean), {source: spread.variances()}, task)
    nodes = torch.linspace(-6, 6, QUADRATURE_NODES, dtype=mean.dtype, device=mean.device)[:, None, None]
    weights = torch.softmax(-nodes.square() / 2, 0)
    if task == "classification":
        odds, std, top = _one_against_rest(mean, spread)
    else:
        odds, std = (
            torch.stack([mean.flatten(), -mean.flatten()]),
            safe_sqrt(spread.variances()).flatten()[None],
        )
    # Past the widest std a sigmoid is a step: p̄ depends only on odds / std, and its entropy falls as 1 / std.
    temper = _WIDEST_STD / std.clamp(min=_WIDEST_STD)
    log_odds = temper * (odds.clamp(_LOG_ZERO, -_LOG_ZERO) + std * nodes)
    if task == "classification":
        log_odds = _normalise(log_odds, weights, top)
    log_p = F.logsigmoid(log_odds)
    peak = log_p.detach().amax(0)
    log_mean = peak + torch.log((weights * (log_p - peak).exp()).sum(0) / weights.sum())
    entropy = (weights * log_p.exp() * log_p).sum(0).abs()
    divergence, excess = _divergence(log_p - log_mean)
    epistemic = log_mean.exp() * (weights * divergence).sum(0).clamp(min=0) + (1 - temper) * entropy
    spread_of_p = log_mean.exp() * safe_sqrt((weights * (excess - (weights * excess).sum(0)).square()).sum(0))
    return _labels(log_mean, spread_of_p, (temper * entropy).sum(0), {source: epistemic.sum(0)}, task, mean.shape)


def _one_against_rest(mean: Tensor, spread: Spread) -> tuple[Tensor, Tensor, Tensor]:
    """Mean and std of lₖ = zₖ − logsumexp(the others) to first order in z, and the top class's mask: (C, P).

    In float64, because the variance that all logits share can be huge and has to cancel.
    """
    logits, spread = mean.double().clamp(min=_LOG_ZERO), spread.double()
    top = torch.zeros_like(mean, dtype=torch.bool).scatter(1, logits.argmax(1, keepdim=True), True)
    own = spread.variances()

    def against(mixture: Tensor) -> Tensor:  # Var(zₖ − mixture·z)
        cross = spread.times(mixture)
        return own - 2 * cross + (mixture * cross).sum(1, keepdim=True)

    # Dividing by 1 − pₖ is safe for all but the top class, which gets the others' softmax directly.
    p, others = logits.softmax(1), logits.masked_fill(top, -math.inf)
    rest = (1 - p).masked_fill(top, 1)
    odds = torch.where(top, logits - others.logsumexp(1, keepdim=True), logits.log_softmax(1) - rest.log())
    variance = torch.where(top, against(others.softmax(1)), against(p) / rest.square())
    return odds.T.to(mean.dtype), safe_sqrt(variance).T.to(mean.dtype), top.T


def _normalise(log_odds: Tensor, weights: Tensor, top: Tensor) -> Tensor:
    """Shift log odds (nodes, C, P) until the mean probabilities sum to 1.

    The first order misses that noise raises a logsumexp on average. The top class is lowered by c. The others
    are lowered by c·√(1 − p̄_top), since their odds are already exact when the top class has all the mass.
    Newton's method solves log Σ p̄_others = log(1 − p̄_top) for c; only its last step needs a gradient.
    """
    tiny = torch.finfo(log_odds.dtype).tiny ** 0.5
    lead, others = (log_odds * top).sum(1, keepdim=True), log_odds.masked_fill(top, _LOG_ZERO)

    def mass(odds: Tensor) -> tuple[Tensor, Tensor]:  # Σ p̄, and the slope of its log
        p = torch.sigmoid(odds)
        total = (weights * p.sum(1, keepdim=True)).sum(0) + tiny
        return total, (weights * (p * (1 - p)).sum(1, keepdim=True)).sum(0).add(tiny) / total

    def newton(c: Tensor) -> Tensor:
        miss, miss_slope = mass(c - lead)
        taken, taken_slope = mass(others - c * miss.sqrt())
        slope = miss_slope + taken_slope * miss.sqrt() * (1 + c.clamp(min=0) * miss_slope / 2)
        return c + ((taken.log() - miss.log()) / slope.detach()).clamp(-10, 10)

    with torch.no_grad():
        c = torch.zeros_like(lead[0])
        for _ in range(6):
            c = newton(c)
    c = newton(c)
    return log_odds - torch.where(top, c, c * mass(c - lead)[0].sqrt())


def _labels(
    log_mean: Tensor,
    std: Tensor,
    aleatoric: Tensor,
    components: dict[str, Tensor],
    task: str,
    shape: torch.Size,
) -> UncertaintyOutput:
    """Lay results with the class axis first out as (P, C)."""
    log_mean = log_mean.masked_fill(log_mean <= _LOG_ZERO / 2, -math.inf)
    if task == "classification":
        return _output(log_mean.exp().T, log_mean.T, std.T, aleatoric, components, task)
    prediction, logits, std, aleatoric = (
        field.reshape(shape) for field in (log_mean[0].exp(), log_mean[0] - log_mean[1], std[0], aleatoric)
    )
    return _output(prediction, logits, std, aleatoric, {s: c.reshape(shape) for s, c in components.items()}, task)


def _regression(mean: Tensor, noise: Tensor, components: dict[str, Tensor], task: str) -> UncertaintyOutput:
    unknown = 0 * mean  # carries a NaN in the mean into the other fields
    components = {source: part + unknown for source, part in components.items()}
    std = safe_sqrt(functools.reduce(torch.add, components.values()))
    return _output(mean, mean.clone(), std, noise + unknown, components, task)


def _output(
    prediction: Tensor,
    logits: Tensor,
    std: Tensor,
    aleatoric: Tensor,
    components: dict[str, Tensor],
    task: str,
) -> UncertaintyOutput:
    epistemic = functools.reduce(torch.add, components.values())
    return UncertaintyOutput(prediction, logits, aleatoric + epistemic, aleatoric, epistemic, components, std, task)
