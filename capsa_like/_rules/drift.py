"""A monitor that raises an alarm once a stream of results is no longer exchangeable with a calibration set.

It runs the tests of `exchangeability`: a test martingale on each of K scores, and Fisher's test on the rates of events
of each of C outputs. Test i has a share wᵢ of the false-alarm rate α, and the shares sum to 1. The evidence is
maxᵢ wᵢ Wᵢ over the tests' evidences Wᵢ, so by the union bound it ever reaches 1/α with a chance of at most α.

An event is that a row predicts a class or label, or has an output above a cut. Where rows depend on each other, the
tests read only one in every `thinning`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from .._core.labelled import has_real_targets, is_categorical, row_means
from .._errors import DataError, WrongTypeError, check_fraction, check_integer
from .._runtime.registry import from_stored, stored_as, to_stored
from .._tools.canvas import OOD_COLOUR, axes_or_new, free_colour, label_axes, legend_entry
from .exchangeability import (
    Martingale,
    WindowTest,
    advance_martingale,
    estimate_thinning,
    new_event_counts,
    new_martingale,
    quantile_bins,
    rounding_bound,
    run_window_tests,
    snap_ties,
    tie_intervals,
)
from .result_view import UNCERTAINTY, ResultView, Score, TextView, check_score, require_finite
from .rule import Calibrated, Signature

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MIN_ROWS = 20
_ROWS_AT_ONCE = 1024
_MAX_HISTORY = 1024  # points
_MAX_LOG_EVIDENCE = 700.0  # so that a float can hold the evidence
_JITTER, _ROUNDING = 1e-4, 1e-5  # of a score's standard deviation, and of its size
_MAX_OUTPUTS = 1024  # beyond this, outputs whose numbers differ by a multiple of it are pooled
_CUT_EVERY = 8  # one calibration row in so many places the cuts of the outputs, and is left out of their counts
_CUT_QUANTILES = np.linspace([0.05, 0.35, 0.85], [0.15, 0.65, 0.95], 5)  # each column has the range of one cut
_PREDICTION, _CUSTOM = "prediction", "score"


@stored_as("watched", "edges", "gaps", "jitter", "shares", "held_out", "thinning", "ties", "cuts", "held_out_events")
@dataclass(frozen=True)
class _Reference:
    """What `fit` keeps of the calibration set. Counts are divided by `thinning`."""

    score_names: list[str]
    edges: np.ndarray
    """(K, bins − 1): the quantiles that cut each score into bins."""
    gaps: np.ndarray
    """(K, bins): how many gaps between sorted calibration scores each bin spans."""
    jitter: np.ndarray
    """(K,): the width of the noise that breaks ties."""
    shares: np.ndarray
    """(K,): each score's share of α. The events have the rest."""
    n_rows: int
    thinning: int = 1
    ties: Sequence[list[list[float]]] = ()
    cuts: np.ndarray | None = None
    """(3, C): a row's mean output above a cut is an event. `None` where a row has one class."""
    event_counts: np.ndarray | None = None


@stored_as("axis", "size", "noun", "rows")
@dataclass(frozen=True)
class _OutputAxis:
    """The axis of the classes, labels or regression outputs whose events are counted."""

    axis: int
    size: int
    noun: str
    n_counted: float
    """The number of calibration rows behind the reference's `event_counts`."""


@stored_as("drawn", "rows", "evidence", "history", "stride", "event_counts")
@dataclass(frozen=True)
class _Stream:
    """What the monitor has seen since `fit` or `reset`."""

    noise_offset: int
    """The number of rows that have had tie-breaking noise. `reset` keeps it."""
    n_rows: int
    log_evidence: float
    history: np.ndarray
    """The log evidence after every `stride`-th row that thinning keeps."""
    stride: int
    event_counts: np.ndarray | None = None


@stored_as("row", "since", "score")
@dataclass(frozen=True)
class _Alarm:
    row: int
    change_point: int
    cause: str


@dataclass(frozen=True)
class _State:
    signature: Signature
    reference: _Reference
    outputs: _OutputAxis | None
    martingale: Martingale
    stream: _Stream
    alarm: _Alarm | None


class DriftMonitor(Calibrated[_State]):
    """Watches results in the order of their arrival, and alarms once they differ from the held-out ones.

    The chance that it ever alarms on an unchanged stream, however long, is at most `false_alarms`. That chance is over
    the held-out rows and the stream, which must be exchangeable. If the held-out rows depend on each other, as windows
    of a series do, it thins the stream, and that chance is approximate. It needs no labels, and threads can share it.

    Args:
        false_alarms: that chance.
        score: the one thing to watch: the name of a field or a component, or a function of the result. `None` watches
            `novelty`, `total`, `epistemic`, the prediction, and each class, label or output. Of generated text, it
            watches `uncertainty` and length.
        seed: of the noise that breaks ties between scores, and of the rows that thinning keeps.

    Example:
        ```python
        monitor = capsa_like.DriftMonitor(false_alarms=0.01).fit(wrapped(x_new[:300]))
        print(monitor.update(wrapped(x_new[300:500])))  # False
        print(monitor.update(wrapped(x_new[500:] + 3)))  # True
        print(monitor.summary())
        ```
    """

    _takes_text = True
    _detects_ood = True

    def __init__(self, false_alarms: float = 0.01, *, score: Score = None, seed: int = 0):
        self.false_alarms, self.score = check_fraction("false_alarms", false_alarms), check_score(score)
        self.seed = check_integer("seed", seed, minimum=0)

    def fit(self, out: Any, *, mask: Any = None) -> Self:
        """Learn what an unchanged stream looks like, and return the monitor.

        Args:
            out: a result for 20 or more held-out rows that are like the traffic to come, in the order of their arrival
                if they have one. Or a model's bare logits, or what `generate` returned.
            mask: `True` at the real tokens of padded rows, if the result has no `mask`. `update` then needs one too.
        """
        view = self._calibration_view(out, mask=mask)
        if len(view) < _MIN_ROWS:
            raise DataError(f"{self!r} needs at least {_MIN_ROWS} held-out rows, but there are {len(view)}.")
        if self.score is None:
            names, axis = _default_scores(view), _find_output_axis(view)
        else:
            names, axis = [_CUSTOM], None
        scores = np.stack([require_finite(self._score(view, name)).numpy() for name in names], 1)
        jitter = _JITTER * scores.std(0) + _ROUNDING * np.abs(scores).mean(0) + 1e-30
        ties = [tie_intervals(column, width) for column, width in zip(scores.T, jitter, strict=True)]
        scores = snap_ties(scores, ties)
        thinning = _thinning(view, scores, axis)
        edges, gaps = quantile_bins(scores + jitter * self._noise(0, scores.shape))
        weights = np.array([max(1, len(names) - 1) if name == "novelty" else 1 for name in names])
        shares = weights / weights.sum()  # `novelty` gets as much as all other scores together
        outputs = cuts = counts = None
        if axis is not None:
            shares[-1] /= 2  # the prediction gives half of its share to the events
            outputs, cuts, counts = _fit_events(view, axis, thinning)
        reference = _Reference(names, edges, gaps / thinning, jitter, shares, len(view), thinning, ties, cuts, counts)
        with self._lock:
            self._state = _initial_state(Signature.of(view), reference, outputs, noise_offset=len(view))
        return self

    def update(self, out: Any, *, mask: Any = None) -> bool:
        """Take the next rows of the stream.

        Args:
            out: a result of the same wrapper and `measure` as in `fit`. Any other is refused.
            mask: `True` at the real tokens, if `fit` had a mask.

        Returns:
            `True` once the stream has changed, and from then until `reset`.
        """
        state = self._fitted()
        view = self._view(state.signature, out, mask)
        reference, outputs, events = state.reference, state.outputs, None
        scores = np.stack([self._score(view, name).numpy() for name in reference.score_names], 1)
        if outputs and view.layout.shape[outputs.axis] == outputs.size:
            events = _events(*_summarise_outputs(view, outputs.axis), reference.cuts)
        with self._lock:
            state = self._fitted()
            reference, first_row, offset = state.reference, state.stream.n_rows, state.stream.noise_offset
            if events is None:  # if the axis changed its length, it held pixels or steps, and no outputs
                state = replace(state, outputs=None)
            scores = snap_ties(scores, reference.ties) + reference.jitter * self._noise(offset, scores.shape)
            bins = (~(scores[..., None] <= reference.edges)).sum(-1)  # NaN is the highest
            rows = self._thinned_rows(first_row, first_row + len(view), reference.thinning) - first_row
            for start in range(0, len(rows), _ROWS_AT_ONCE):
                if state.alarm:
                    break
                chunk = rows[start : start + _ROWS_AT_ONCE]
                state = self._advance(state, first_row + chunk, bins[chunk], None if events is None else events[chunk])
            stream = replace(state.stream, n_rows=first_row + len(view), noise_offset=offset + len(view))
            self._state = replace(state, stream=stream)
        return state.alarm is not None

    def reset(self) -> Self:
        """Forget the stream and the alarm, and keep the held-out rows. The chance of a false alarm starts anew."""
        with self._lock:
            state = self._fitted()
            self._state = _initial_state(state.signature, state.reference, state.outputs, state.stream.noise_offset)
        return self

    @property
    def evidence_(self) -> float:
        """The evidence of a change. It starts at 1 or less, and stops at the alarm, which is at 1 / `false_alarms`."""
        return math.exp(self._fitted().stream.log_evidence)

    @property
    def rows_(self) -> int:
        """How many rows it has had since `fit` or `reset`."""
        return self._fitted().stream.n_rows

    @property
    def alarmed_at_(self) -> int | None:
        """The row that raised the alarm, counted from 0. `None` before an alarm."""
        return alarm.row if (alarm := self._fitted().alarm) else None

    @property
    def changed_at_(self) -> int | None:
        """The likeliest first row of the change, counted from 0. `None` before an alarm."""
        return alarm.change_point if (alarm := self._fitted().alarm) else None

    def summary(self) -> str:
        """Describe what it watches, and what it has found, in plain words."""
        state = self._fitted()
        reference, stream = state.reference, state.stream
        watched = reference.score_names + ([f"each {state.outputs.noun}"] if state.outputs else [])
        text = f"{self!r} compares {', '.join(watched)} with {reference.n_rows:,} held-out rows. "
        if alarm := state.alarm:
            text += f"Alarm at row {alarm.row:,}: the {alarm.cause} changed at about row {alarm.change_point:,}."
        else:
            text += f"No change in {stream.n_rows:,} rows: the evidence is {math.exp(stream.log_evidence):.3g}"
            text += f", and the alarm is at {1 / self.false_alarms:.4g}."
        if reference.thinning > 1:
            text += (
                f" The held-out rows depend on each other, so it reads one row in {reference.thinning:,}, and the "
                "chance of a false alarm is approximate."
            )
        return text

    def _score(self, view: ResultView, name: str) -> Tensor:
        if name != _PREDICTION:
            return view.row_scores(self.score or name)
        out = view.out
        if not is_categorical(out):
            return row_means(out.prediction, view.valid)
        classes = out.logits.argmax(view.layout.axis).to(out.total)
        return row_means(classes.where(out.total.isfinite(), torch.nan), view.valid)

    def _noise(self, offset: int, shape: tuple[int, ...]) -> np.ndarray:
        """Draw uniform noise (rows, K). A row's depends on its number alone, so batches and restarts change nothing."""
        return np.random.Generator(np.random.PCG64(self.seed).advance(offset * shape[1])).random(shape)

    def _thinned_rows(self, start: int, stop: int, thinning: int) -> np.ndarray:
        """Choose the rows to read from `start` to `stop`: a random one of each block, so that no season aliases."""
        if thinning == 1:
            return np.arange(start, stop)
        blocks = np.arange(start // thinning, stop // thinning + 1)
        offsets = np.random.Generator(np.random.PCG64(self.seed).jumped().advance(int(blocks[0]))).random(len(blocks))
        rows = blocks * thinning + (offsets * thinning).astype(int)
        return rows[(start <= rows) & (rows < stop)]

    def _advance(self, state: _State, rows: np.ndarray, bins: np.ndarray, events: np.ndarray | None) -> _State:
        """Test these rows of the stream, up to an alarm. The tests number only the rows that thinning keeps."""
        reference, outputs, stream = state.reference, state.outputs, state.stream
        n_seen = int(rows[0]) // reference.thinning
        martingale, log_wealth = advance_martingale(state.martingale, bins, n_seen)
        log_wealth += np.log(reference.shares)
        log_evidence = log_wealth.max(1)

        counts = stream.event_counts
        leading: dict[int, WindowTest] = {}  # at the rows where a window's test beats every martingale
        if events is not None and outputs and counts is not None:
            counts, tests = run_window_tests(
                counts, events, n_seen, outputs.n_counted, exclusive=reference.cuts is None
            )
            log_share = math.log(1 - reference.shares.sum())
            for test in tests:
                if test.log_evidence + log_share > log_evidence[row := test.end - n_seen]:
                    log_evidence[row] = test.log_evidence + log_share
                    leading[row] = test

        alarm = None
        if (reached := log_evidence >= -math.log(self.false_alarms)).any():
            last = int(reached.argmax())
            log_evidence = log_evidence[: last + 1]
            martingale = advance_martingale(state.martingale, bins[: last + 1], n_seen)[0]
            if outputs and last in leading:
                start, cause = leading[last].start, _event_name(leading[last].event, outputs)
            else:
                k = log_wealth[last].argmax()
                best_bet = martingale.log_wealth[k].argmax()
                start, cause = int(martingale.best_start[k, best_bet]), reference.score_names[k]
            alarm = _Alarm(int(rows[last]), start * reference.thinning, cause)

        stride = stream.stride
        history = np.concatenate([stream.history, log_evidence[-n_seen % stride :: stride]])
        while len(history) > _MAX_HISTORY:
            history, stride = history[::2], 2 * stride
        latest = min(float(log_evidence[-1]), _MAX_LOG_EVIDENCE)
        stream = _Stream(stream.noise_offset, stream.n_rows, latest, history, stride, counts)
        return _State(state.signature, reference, outputs, martingale, stream, alarm)

    def _to_stored(self, state: _State) -> dict[str, Any]:
        stored: dict[str, Any] = {
            "outputs": to_stored(state.outputs) if state.outputs else None,
            "alarm": to_stored(state.alarm) if state.alarm else None,
        }
        for part in (state.signature, state.reference, state.martingale, state.stream):
            stored |= to_stored(part)
        return stored

    def _from_stored(self, stored: dict[str, Any]) -> _State:
        stored = {key: value.numpy() if isinstance(value, Tensor) else value for key, value in stored.items()}
        return _State(
            from_stored(Signature, stored),
            from_stored(_Reference, stored),
            from_stored(_OutputAxis, stored["outputs"]) if stored.get("outputs") else None,
            from_stored(Martingale, stored),
            from_stored(_Stream, stored),
            from_stored(_Alarm, stored["alarm"]) if stored["alarm"] else None,
        )


def plot_drift(monitor: DriftMonitor, *, ax: "Axes | None" = None, label: str = "") -> "Axes":
    """The evidence of a change along the stream, up to the alarm.

    One line shows the evidence that raises the alarm. After an alarm, another shows the likeliest start of the change.

    Args:
        monitor: a fitted monitor.
        ax: the axes to draw on. `None` makes new ones.
        label: the curve's name in the legend, for several on one `ax`.

    Returns:
        The axes.

    Example:
        ```python
        unseen = wrapped(x_new[:600])
        monitor = capsa_like.DriftMonitor().fit(unseen[:300])
        monitor.update(unseen[300:])
        monitor.update(wrapped(3 * x[:100]))
        capsa_like.plot_drift(monitor)
        ```
    """
    if not isinstance(monitor, DriftMonitor):
        raise WrongTypeError(f"monitor must be a DriftMonitor, but it is a {type(monitor).__name__}.")
    state, ax = monitor._fitted(), axes_or_new(ax)
    stream, alarm, threshold = state.stream, state.alarm, 1 / monitor.false_alarms
    colour = free_colour(ax, state.signature.origin[0] if state.signature.origin else "")
    last = alarm.row if alarm else max(0, stream.n_rows - 1)
    rows = [*state.reference.thinning * stream.stride * np.arange(len(stream.history)), last]
    outcome = f"alarm at row {last:,}" if alarm else f"no alarm in {stream.n_rows:,} rows"
    ax.plot(rows, np.exp([*stream.history, stream.log_evidence]), color=colour, label=legend_entry(label, outcome))
    ax.axhline(threshold, color=colour, linestyle="-.", linewidth=1.2, label=f"threshold at {threshold:.4g}")
    if alarm:
        changed = f"{alarm.cause} changed at about row {alarm.change_point:,}"
        ax.axvline(alarm.change_point, color=OOD_COLOUR, linestyle=":", label=changed)
    ax.set_yscale("log")
    return label_axes(ax, "row of the stream", "evidence of a change")


def _initial_state(
    signature: Signature, reference: _Reference, outputs: _OutputAxis | None, noise_offset: int
) -> _State:
    counts = None if reference.event_counts is None else new_event_counts(reference.event_counts)
    start = math.log(reference.shares.max())  # every martingale starts at 1
    stream = _Stream(noise_offset, n_rows=0, log_evidence=start, history=np.zeros(0), stride=1, event_counts=counts)
    return _State(signature, reference, outputs, new_martingale(reference.gaps), stream, alarm=None)


def _default_scores(view: ResultView) -> list[str]:
    if isinstance(view, TextView):
        return [UNCERTAINTY, "length"]
    out = view.out
    is_available = {
        "novelty": out.novelty is not None,
        "total": out.total.isfinite().any(),
        "epistemic": out.epistemic.nansum() > 0,
    }
    return [*(name for name in is_available if is_available[name]), _PREDICTION]


def _has_one_class(view: ResultView) -> bool:
    return is_categorical(view.out) and view.layout.one_position_per_row


def _thinning(view: ResultView, scores: np.ndarray, axis: int | None) -> int:
    """Estimate the thinning from the scores, and from each row's mean logits if the outputs have an axis."""
    if axis is None:
        return estimate_thinning(scores, np.zeros((len(scores), 0)), classes=None)
    logits = _by_position(view.out.logits, axis)
    valid = view.valid.unsqueeze(axis).expand_as(view.out.logits) if is_categorical(view.out) else view.valid
    mean_logits = _pooled_mean(logits, _by_position(valid, axis) & logits.isfinite())
    if _has_one_class(view):  # then the prediction, which comes last, is the class
        return estimate_thinning(scores[:, :-1], mean_logits, view.out.logits.argmax(axis).flatten().numpy())
    return estimate_thinning(scores, mean_logits, classes=None)


def _find_output_axis(view: ResultView) -> int | None:
    """Return the axis of `prediction` that holds several outputs with fixed meanings, counted from the end, if any."""
    if isinstance(view, TextView) or view.likelihood.classes_vary:
        return None
    shape, axis = view.layout.shape, view.layout.axis
    if is_categorical(view.out):
        return axis
    if len(shape) < 2:
        return None
    if axis is None:  # channels come first or last, and are fewer than the pixels or steps
        axis = 1 - len(shape) if shape[1] < shape[-1] and view.valid.all() else -1
    is_padded = (view.valid != view.valid.narrow(axis, 0, 1)).any()
    return None if is_padded or (shape[axis] == 1 and has_real_targets(view.out)) else axis


def _fit_events(view: ResultView, axis: int, thinning: int) -> tuple[_OutputAxis, np.ndarray | None, np.ndarray]:
    """Place the cuts and count the events. The cuts come from other rows than the counts, so Fisher's test is exact."""
    predicted, means = _summarise_outputs(view, axis)
    counted, cuts = np.ones(len(view), bool), None
    if not _has_one_class(view):
        counted[::_CUT_EVERY] = False
        cuts = _place_cuts(means[~counted])
    noun = "class" if is_categorical(view.out) else "output" if has_real_targets(view.out) else "label"
    outputs = _OutputAxis(axis, view.layout.shape[axis], noun, int(counted.sum()) / thinning)
    return outputs, cuts, _events(predicted, means, cuts)[counted].sum(0) / thinning


def _summarise_outputs(view: ResultView, axis: int) -> tuple[np.ndarray | None, np.ndarray]:
    """Return two arrays (rows, C): whether a row predicts a class or a label anywhere, and the output's mean.

    The first is `None` in regression. The mean of a class is its share of the row's tokens or pixels.
    """
    out = view.out
    logits = _by_position(out.logits, axis)
    if is_categorical(out):
        width = min(logits.shape[2], _MAX_OUTPUTS)
        valid = (view.valid & out.total.isfinite()).reshape(logits.shape[:2]).to(logits.dtype)
        counts = logits.new_zeros(len(logits), width).scatter_add_(1, logits.argmax(2) % width, valid)
        return (counts > 0).numpy(), (counts / valid.sum(1, keepdim=True).clamp(min=1)).numpy()
    valid = _by_position(view.valid, axis)
    predicted = None if has_real_targets(out) else (_pooled_sum((logits > 0) & valid) > 0).numpy()
    return predicted, _pooled_mean(_by_position(out.prediction, axis), valid)


def _events(predicted: np.ndarray | None, means: np.ndarray, cuts: np.ndarray | None) -> np.ndarray:
    """Return booleans (rows, kinds × C): whether each output is predicted, and whether its mean is above each cut."""
    above = [] if cuts is None else [means > cut for cut in cuts]
    return np.concatenate(above if predicted is None else [predicted, *above], 1)


def _place_cuts(means: np.ndarray) -> np.ndarray:
    """Return a low, a middle and a high cut for each output, (3, C), each in a gap so that no tied value is near it."""
    quantiles, std = np.quantile(means, _CUT_QUANTILES, axis=0, method="nearest"), means.std(0)
    gaps = np.diff(quantiles, axis=0)
    low, gap = np.take_along_axis(quantiles, gaps.argmax(0)[None], 0)[0], gaps.max(0)
    is_tied = gap <= 0.01 * std + 1e-5 * np.abs(low)
    return low + np.where(is_tied, rounding_bound(low, std), gap / 2)


def _event_name(event: int | None, outputs: _OutputAxis) -> str:
    if event is None or outputs.size > _MAX_OUTPUTS:
        return "mix of classes" if outputs.noun == "class" else f"mix of {outputs.noun}s"
    return f"prediction of {outputs.noun} {event % outputs.size}"


def _by_position(values: Tensor, axis: int) -> Tensor:
    """Reshape to (rows, positions, outputs), where the outputs are on `axis`."""
    return rearrange(values.movedim(axis, -1), "row ... output -> row (...) output")


def _pooled_mean(values: Tensor, valid: Tensor) -> np.ndarray:
    return (_pooled_sum(values.where(valid, 0)) / _pooled_sum(valid).clamp(min=1)).numpy()


def _pooled_sum(values: Tensor) -> Tensor:
    """Sum (rows, positions, outputs) to (rows, C), with at most `_MAX_OUTPUTS` columns."""
    sums = values.sum(1, dtype=torch.float64)
    if sums.shape[1] <= _MAX_OUTPUTS:
        return sums
    columns = torch.arange(sums.shape[1], device="cpu") % _MAX_OUTPUTS
    return sums.new_zeros(len(sums), _MAX_OUTPUTS).index_add_(1, columns, sums)
