"""Active learning: choose the rows of an unlabelled pool that are most worth labelling.

Every strategy ranks by a mutual information, whose formulas are in `_kernel/information.py`. The pool is streamed, and
the draws of only its best rows are held.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .._core.labelled import valid_mask
from .._core.stage import Bare
from .._data.batches import CollateFn
from .._data.data import Data
from .._errors import DataError, OptionError, WrongTypeError, check_choice, check_integer
from .._kernel.decomposition import Family
from .._kernel.information import bald, epig, initial_belief, standardise_draws
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import likelihood_of
from .._runtime import budgets
from .._runtime.randomness import generator
from .._wrappers.base import Wrapper, call_on, estimator_of

Strategy = Literal["bald", "batchbald", "epig", "power"]

_EPIG_TARGETS = 100  # rows that are taken from the pool if no `target` is given
_GAIN_BLOCK = 256  # candidates whose BatchBALD gains are recomputed together


def acquire(
    wrapped: Wrapper,
    pool: Any,
    k: int,
    strategy: Strategy = "power",
    *,
    target: Any = None,
    batch_size: int = 128,
    collate_fn: CollateFn | None = None,
    seed: int | None = None,
) -> Tensor:
    """Choose `k` rows of an unlabelled pool to label next.

    A row's score is the mutual information between its label and the wrapper's draws, summed over its outputs, tokens
    or pixels. The highest scores often belong to rows that are alike, so the default samples by score.

    Args:
        wrapped: any wrapper that can be called.
        pool: unlabelled rows, in any form that `predict` takes.
        k: how many to choose.
        strategy: "power" samples rows in proportion to their scores, and those that score 0 last. "bald" takes the
            highest scores. "batchbald" takes the rows whose labels tell most together, and "epig" those that tell most
            about the labels of `target`. These two need one prediction for each row, so no tokens or pixels.
        target: for "epig", rows like those that the model will be used on. `None` takes 100 from the pool.
        batch_size: for data that is not in batches yet.
        collate_fn: makes a batch from a list of a dataset's rows.
        seed: for the strategy's own randomness. `None` is the wrapper's. "power" draws anew whenever the pool's size
            changes, so a pool that shrinks needs no new seed in each round.

    Returns:
        `k` different indices into the pool, in the order that they were chosen, on the CPU. A loader's indices are
            those of its dataset.

    Example:
        ```python
        pool = x[300:]
        chosen = capsa_like.acquire(wrapped, pool, k=10)
        to_label = pool[chosen]
        highest = capsa_like.acquire(wrapped, pool, k=10, strategy="bald")
        ```

    References:
        "power": Kirsch et al. (2023), Stochastic Batch Acquisition: A Simple Baseline for Deep Active Learning.

        "bald": Houlsby, Huszár, Ghahramani and Lengyel (2011), Bayesian Active Learning for Classification and
        Preference Learning.

        "batchbald": Kirsch, van Amersfoort and Gal (2019), BatchBALD: Efficient and Diverse Batch Acquisition for Deep
        Bayesian Active Learning.

        "epig": Bickford Smith et al. (2023), Prediction-Oriented Bayesian Active Learning.
    """
    estimator = estimator_of(wrapped)
    estimator.nest.require_targets("acquire")
    if isinstance(estimator.method, Bare):
        raise OptionError("A bare model has no epistemic uncertainty to rank rows by. Use capsa_like.wrap(model).")
    if isinstance(pool, UncertaintyOutput):
        raise WrongTypeError("pool must be the rows themselves, but it is a wrapper's result.")
    check_choice("strategy", strategy, get_args(Strategy))
    if target is not None and strategy != "epig":
        raise OptionError(f'target is for strategy="epig", but strategy={strategy!r}. Leave it out.')
    k = check_integer("k", k, minimum=1)
    seed = wrapped.seed if seed is None else check_integer("seed", seed, minimum=0)
    rng = generator(seed, "acquire")
    with torch.no_grad():
        data = estimator.read_unlabelled(pool, "pool", batch_size, collate_fn).without_repeats()[0]
        if data.size is not None:
            _require_rows(k, data.size)
        batches = _bald_scores(wrapped, data, with_draws=strategy in ("batchbald", "epig"))
        if strategy == "power":
            batches = _add_gumbel_noise(list(batches), seed)
        elif strategy == "epig":
            targets = _target_draws(wrapped, data, target, batch_size, rng)
            batches = (rows.rescored(epig(rows.draws, targets, rows.family)) for rows in batches)
        best = _top_rows(batches, k, draw_budget=budgets.BATCHBALD_DRAWS if strategy == "batchbald" else 0)
        _require_rows(k, len(best.indices))
        return _greedy_batchbald(best, k, rng) if strategy == "batchbald" else best.indices


@dataclass(frozen=True)
class _Candidates:
    """N rows of the pool, with their scores."""

    indices: Tensor  # (N,), on the CPU
    scores: Tensor  # (N,), on the CPU
    draws: Tensor  # (N, outputs, draws, values of a label), or (N, 0) where they are not needed
    family: Family

    def rescored(self, scores: Tensor) -> "_Candidates":
        """Return the same rows with new scores, and without their draws."""
        return replace(self, scores=scores.cpu(), draws=self.draws[:, :0])


def _bald_scores(wrapped: Wrapper, data: Data, *, with_draws: bool) -> Iterator[_Candidates]:
    """Yield each batch, scored by the mutual information between a row's labels and the draws."""
    start = 0
    for batch in data:
        out = call_on(wrapped, batch)
        indices = torch.arange(start, start + len(out), device="cpu") if batch.examples is None else batch.examples
        start += len(out)
        if with_draws and (out.prediction.ndim > 2 or len(out) != len(indices)):
            raise OptionError(
                f"This strategy needs one prediction for each row, but the output has shape {tuple(out.logits.shape)}"
                f' for {len(indices)} rows. Use strategy="bald" or "power".'
            )
        likelihood = likelihood_of(out)
        information = bald(out.epistemic, out.aleatoric, likelihood.family).where(valid_mask(out), 0)
        scores = information.reshape(len(indices), -1).sum(1).cpu().double()
        if nan_rows := indices[scores.isnan()].tolist():
            raise DataError(f"Row {nan_rows[0]} of the {data.name} gives NaN. Remove or repair it.")
        draws = out.logits.new_zeros(len(indices), 0)
        if with_draws:
            draws = wrapped.sample(*batch.inputs.args, **batch.inputs.kwargs)
            draws = draws.reshape(-1, len(out), out.logits[0].numel())
            if likelihood.family is Family.MOMENTS and not likelihood.in_target_units:
                draws = likelihood.mean(draws)
            draws = standardise_draws(draws, likelihood.family, out.aleatoric.reshape(len(out), -1))
        yield _Candidates(indices, scores, draws, likelihood.family)


def _top_rows(batches: Iterable[_Candidates], k: int, *, draw_budget: int = 0) -> _Candidates:
    """Keep the `k` rows with the highest scores, best first, or more while their draws fit in `draw_budget` values."""

    def merge(parts: list[_Candidates], count: int) -> _Candidates:
        scores = torch.cat([part.scores for part in parts])
        order = scores.argsort(descending=True, stable=True)[:count]
        indices, draws = torch.cat([part.indices for part in parts]), torch.cat([part.draws for part in parts])
        return _Candidates(indices[order], scores[order], draws[order], parts[0].family)

    held: list[_Candidates] = []
    n_held = 0
    for rows in batches:
        n_wanted = max(k, draw_budget // max(1, rows.draws[0].numel()))
        held.append(rows)
        n_held += len(rows.scores)
        if n_held > n_wanted + max(n_wanted // 2, 4096):
            held, n_held = [merge(held, n_wanted)], n_wanted
    if not held:
        _require_rows(k, 0)
    return merge(held, n_wanted)


def _add_gumbel_noise(batches: list[_Candidates], seed: int) -> Iterator[_Candidates]:
    """Rescore by log score + Gumbel noise, whose top k are a sample in proportion to the scores, without replacement.

    The noise depends on the pool's size, or each round under one seed would favour the same places in the pool.
    Scores are kept finite and above 0, so that the noise also breaks the ties at either end.
    """
    rng = generator(seed, "acquire", sum(len(rows.scores) for rows in batches))
    limits = torch.finfo(torch.float64)
    for rows in batches:
        gumbel = -(-_uniform(rows, rng).log()).log()
        yield rows.rescored(rows.scores.clamp(limits.tiny, limits.max).log() + gumbel)


def _target_draws(wrapped: Wrapper, pool: Data, target: Any, batch_size: int, rng: torch.Generator) -> Tensor:
    """Return the draws at EPIG's target rows: those of `target`, or else a uniform sample of the pool."""
    if target is not None:
        data = estimator_of(wrapped).read_unlabelled(target, "target rows", batch_size, pool.reader.collate_fn)
        return torch.cat([rows.draws for rows in _bald_scores(wrapped, data, with_draws=True)])
    if not pool.is_repeatable:
        raise DataError("EPIG takes its target rows from the pool, which can be read only once. Pass target.")
    batches = _bald_scores(wrapped, pool, with_draws=True)
    return _top_rows((replace(rows, scores=_uniform(rows, rng)) for rows in batches), _EPIG_TARGETS).draws


def _greedy_batchbald(rows: _Candidates, k: int, rng: torch.Generator) -> Tensor:
    """Choose `k` rows one at a time, each with the largest gain in joint information, and return their indices.

    The search is lazy greedy: a row's gain only falls as others are chosen, so its last gain is an upper bound.
    Once the chosen labels identify the draw, every gain is 0, and a tiny share of a row's BALD score breaks the tie.
    """
    belief = initial_belief(rows.draws[0], rows.family, rng)
    tie_break = 1e-6 * rows.scores
    bounds = belief.gains(rows.draws).cpu() + tie_break
    chosen: list[int] = []
    for _ in range(k):
        best, best_gain = 0, -torch.inf
        remaining = bounds.argsort(descending=True, stable=True)[: len(bounds) - len(chosen)]
        for block in remaining.split(_GAIN_BLOCK):
            if bounds[block[0]] <= best_gain:
                break
            bounds[block] = gains = belief.gains(rows.draws[block]).cpu() + tie_break[block]
            if gains.max() > best_gain:
                best, best_gain = int(block[gains.argmax()]), float(gains.max())
        belief = belief.given(rows.draws[best])
        bounds[best] = -torch.inf
        chosen.append(best)
    return rows.indices[chosen]


def _uniform(rows: _Candidates, rng: torch.Generator) -> Tensor:
    return torch.rand(len(rows.scores), generator=rng, dtype=torch.float64, device="cpu")


def _require_rows(k: int, pool_size: int) -> None:
    if k > pool_size:
        raise DataError(f"k={k}, but the pool has {pool_size} rows.")
