"""Which rows of an unlabelled pool are most worth labelling."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from .._core.labelled import counted
from .._core.stage import Bare
from .._data.batches import CollateFn
from .._data.data import Data
from .._errors import DataError, OptionError, WrongTypeError, check_choice, check_integer
from .._kernel.decomposition import Family
from .._kernel.information import no_labels, own_information, predictive_information, standardised
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import likelihood_of
from .._runtime import budgets
from .._runtime.randomness import generator
from .._wrappers.base import Wrapper, call_on, estimator_of

Strategy = Literal["bald", "batchbald", "epig", "power"]

_TARGETS = 100
_BLOCK = 256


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
    if isinstance(estimator.method, Bare):
        raise OptionError("A bare model has no epistemic uncertainty to rank rows by. Use capsa_like.wrap(model).")
    if isinstance(pool, UncertaintyOutput):
        raise WrongTypeError("pool must be the rows themselves, but it is a wrapper's result.")
    check_choice("strategy", strategy, get_args(Strategy))
    if target is not None and strategy != "epig":
        raise OptionError(f'target is for strategy="epig", but strategy={strategy!r}. Leave it out.')
    k = check_integer("k", k, minimum=1)
    seed = wrapped.seed if seed is None else check_integer("seed", seed, minimum=0)
    source = generator(seed, "acquire")
    with torch.no_grad():
        data = estimator.unlabelled(pool, "pool", batch_size, collate_fn)
        data = data.each_once()[0]
        if data.size is not None:
            _require_rows(k, data.size)
        if strategy == "batchbald":
            return _batch(_best(_read(wrapped, data, draws=True), k, spare=budgets.BATCHBALD_DRAWS), k, source)
        if strategy == "epig":
            targets = _targets(wrapped, data, target, batch_size, source)
            parts = _read(wrapped, data, draws=True)
            parts = (part.scored(predictive_information(part.draws, targets, part.family)) for part in parts)
        else:
            parts = _read(wrapped, data, draws=False)
        return _best(_perturbed(list(parts), seed) if strategy == "power" else parts, k).indices


@dataclass(frozen=True)
class _Rows:
    indices: Tensor
    scores: Tensor
    """Both (N,), on the CPU."""
    draws: Tensor
    """(N, L, S, K) as `standardised` gives them, or (N, 0)."""
    family: Family

    def scored(self, scores: Tensor) -> "_Rows":
        return _Rows(self.indices, scores.cpu(), self.draws[:, :0], self.family)


def _read(wrapped: Wrapper, data: Data, *, draws: bool) -> Iterator[_Rows]:
    """Each batch, scored by the information of its own labels."""
    seen = 0
    for batch in data:
        args, kwargs, out = batch.inputs.args, batch.inputs.kwargs, call_on(wrapped, batch)
        indices = (
            torch.arange(seen, seen := seen + len(out), device="cpu") if batch.examples is None else batch.examples
        )
        if draws and (out.prediction.ndim > 2 or len(out) != len(indices)):
            raise OptionError(
                f"This strategy needs one prediction for each row, but the output has shape {tuple(out.logits.shape)}"
                f' for {len(indices)} rows. Use strategy="bald" or "power".'
            )
        likelihood = likelihood_of(out)
        each = own_information(out.epistemic, out.aleatoric, family := likelihood.family)
        each = each.where(counted(out), 0)
        scores = each.reshape(len(indices), -1).sum(1).cpu().double()
        if broken := indices[scores.isnan()].tolist():
            raise DataError(f"Row {broken[0]} of the {data.name} gives NaN. Remove or repair it.")
        own = out.logits.new_zeros(len(indices), 0)
        if draws:
            shape = len(out), out.logits[0].numel()
            sample = wrapped.sample(*args, **kwargs).reshape(-1, *shape)
            sample = likelihood.mean(sample) if family is Family.MOMENTS and not likelihood.in_target_units else sample
            own = standardised(sample, family, out.aleatoric.reshape(len(out), -1))
        yield _Rows(indices, scores, own, family)


def _best(parts: Iterable[_Rows], k: int, *, spare: int = 0, exactly: bool = True) -> _Rows:
    """The rows with the highest scores, in order: `k`, or as many as have `spare` values in their draws."""

    def trimmed() -> _Rows:
        scores = torch.cat([part.scores for part in held])
        order = scores.argsort(descending=True, stable=True)[:most]
        indices, draws = (torch.cat([getattr(part, name) for part in held]) for name in ("indices", "draws"))
        return _Rows(indices[order], scores[order], draws[order], held[0].family)

    held: list[_Rows] = []
    count = 0
    for part in parts:
        most, count = max(k, spare // max(1, part.draws[0].numel())), count + len(part.scores)
        held.append(part)
        if count > most + max(most // 2, 4096):
            held, count = [trimmed()], most
    if exactly:
        _require_rows(k, count)
    return trimmed()


def _perturbed(parts: list[_Rows], seed: int) -> Iterator[_Rows]:
    """Log scores plus Gumbel noise, whose highest are a sample in proportion to the scores, without replacement.

    The noise depends on the pool's size, or each round under one seed would favour the same places in the pool.
    Scores are kept finite and above 0, so that the noise also breaks the ties at either end.
    """
    source, limits = generator(seed, "acquire", sum(len(part.scores) for part in parts)), torch.finfo(torch.float64)
    for part in parts:
        yield part.scored(part.scores.clamp(limits.tiny, limits.max).log() - (-_uniform(part, source).log()).log())


def _targets(wrapped: Wrapper, pool: Data, target: Any, batch_size: int, source: torch.Generator) -> Tensor:
    if target is not None:
        rows = estimator_of(wrapped).unlabelled(target, "target rows", batch_size, pool.reader.collate_fn)
        return torch.cat([part.draws for part in _read(wrapped, rows, draws=True)])
    if not pool.repeats:
        raise DataError("EPIG takes its target rows from the pool, which can be read only once. Pass target.")
    parts = (_Rows(p.indices, _uniform(p, source), p.draws, p.family) for p in _read(wrapped, pool, draws=True))
    return _best(parts, _TARGETS, exactly=False).draws


def _batch(rows: _Rows, k: int, source: torch.Generator) -> Tensor:
    """Greedy BatchBALD. A row's gain only falls as others are chosen, so its last one says if it is worth another look.

    Once the chosen labels identify the draw, every gain is 0, and a trace of a row's own information breaks the tie.
    """
    belief, own = no_labels(rows.draws[0], rows.family, source), 1e-6 * rows.scores
    bounds, chosen = belief.gains(rows.draws).cpu() + own, []
    for left in range(len(own), len(own) - k, -1):
        best, highest = 0, -torch.inf
        for block in bounds.argsort(descending=True, stable=True)[:left].split(_BLOCK):
            if bounds[block[0]] <= highest:
                break
            bounds[block] = gains = belief.gains(rows.draws[block]).cpu() + own[block]
            if gains.max() > highest:
                best, highest = int(block[gains.argmax()]), float(gains.max())
        belief, bounds[best] = belief.given(rows.draws[best]), -torch.inf
        chosen.append(best)
    return rows.indices[chosen]


def _uniform(rows: _Rows, source: torch.Generator) -> Tensor:
    return torch.rand(len(rows.scores), generator=source, dtype=torch.float64, device="cpu")


def _require_rows(k: int, count: int) -> None:
    if k > count:
        raise DataError(f"k={k}, but the pool has {count} rows.")
