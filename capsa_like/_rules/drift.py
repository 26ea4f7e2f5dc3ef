"""Whether a stream of results is still like the held-out ones.

What the monitor reads of each class, label or regression output, and the events whose rates it watches.

Scores that many rows share, as when one input is a large part of the traffic.

Rounding moves all those rows at once, by up to a percent under TF32. If that took them into another bin, it would look
like a change. So each such score has an interval around it, and all scores in the interval are made equal.
"""

import math
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from .._core.labelled import has_real_targets, is_categorical, row_means
from .._errors import DataError, WrongTypeError, check_integer, check_share
from .._tools.canvas import UNFAMILIAR, axes, entry, finished, free_colour
from .martingale import Finding, Urn, advanced, bins_of, new_counts, new_urn, tested, thinning_of
from .reading import UNCERTAINTY, Reading, Score, TextReading, checked_score
from .rule import Fitted, State, require_finite_scores

_FEWEST_TIED, _LEAST_SHARE = 4, 0.02  # of the held-out rows, to make a tie
_TIED = 1e-4  # of a score's size
_ABSORBED = 0.05  # the most of the other rows that an interval takes in


def rounding_reach(scores: np.ndarray, spread: np.ndarray | float) -> np.ndarray:
    """A generous bound on how far rounding moves these scores, given their standard deviation over all rows."""
    return 0.05 * spread + 0.005 * np.abs(scores)


def tie_intervals(scores: np.ndarray, jitter: float) -> list[list[float]]:
    """Disjoint intervals [low, high] around the tied values of one score (n,). Continuous scores have none."""
    ordered = np.sort(scores)
    stops = np.searchsorted(ordered, ordered + np.minimum(jitter, _TIED * np.abs(ordered)), side="right")
    tied, values = np.zeros(len(scores), bool), []
    for start in np.flatnonzero(stops - np.arange(len(scores)) >= max(_FEWEST_TIED, _LEAST_SHARE * len(scores))):
        if not tied[start]:
            values.append(ordered[start])
        tied[start : stops[start]] = True
    others, absorbed, spread = ordered[~tied], int(_ABSORBED * len(scores)), float(scores.std())
    intervals: list[list[float]] = []
    for value in values:
        reach = float(rounding_reach(value, spread))
        if len(others) > absorbed:
            reach = min(reach, np.sort(np.abs(others - value))[absorbed])
        low, high = float(value - reach), float(value + reach)
        if intervals and low <= intervals[-1][1]:
            intervals[-1][1] = max(high, intervals[-1][1])
        else:
            intervals.append([low, high])
    return intervals


def snapped(scores: np.ndarray, intervals: list[list[list[float]]]) -> np.ndarray:
    """The scores (n, K), with those that lie in one of their column's intervals moved to its middle."""
    result = scores.copy()
    for column, of_column in enumerate(intervals):
        if of_column:
            (lows, highs), values = np.array(of_column).T, scores[:, column]
            at = np.searchsorted(highs, values).clip(max=len(highs) - 1)
            result[:, column] = np.where((lows[at] <= values) & (values <= highs[at]), (lows + highs)[at] / 2, values)
    return result


MOST_OUTPUTS = 1024  # beyond this, outputs whose numbers differ by a multiple of it are pooled
_BANDS = np.linspace([0.05, 0.35, 0.85], [0.15, 0.65, 0.95], 5)  # (levels, cuts): quantiles among which a cut lies


class Outputs(NamedTuple):
    """For n rows and C outputs."""

    predicted: np.ndarray | None
    """(n, C): whether the row predicts the class or the label anywhere. `None` in regression."""
    means: np.ndarray
    """(n, C): a class's share of the row's tokens or pixels, or the mean prediction."""

    def events(self, cuts: np.ndarray | None) -> np.ndarray:
        """(n, kinds × C): whether each output is predicted, and whether its mean is above each cut."""
        above = [] if cuts is None else [self.means > cut for cut in cuts]
        return np.concatenate(above if self.predicted is None else [self.predicted, *above], 1)


def output_axis(reading: Reading) -> int | None:
    """The axis of `prediction` that holds several outputs with fixed meanings, counted from the end, if any does."""
    if isinstance(reading, TextReading) or reading.likelihood.classes_vary:
        return None
    shape, axis = reading.layout.shape, reading.layout.axis
    if is_categorical(reading.out):
        return axis
    if len(shape) < 2:
        return None
    if axis is None:  # channels come first or last, and are fewer than the pixels or steps
        axis = 1 - len(shape) if shape[1] < shape[-1] and bool(reading.real.all()) else -1
    is_padded = not bool((reading.real == reading.real.narrow(axis, 0, 1)).all())
    return None if is_padded or (shape[axis] == 1 and has_real_targets(reading.out)) else axis


def outputs_of(reading: Reading, axis: int) -> Outputs:
    out = reading.out
    logits = _by_position(out.logits, axis)
    width = min(logits.shape[2], MOST_OUTPUTS)
    if is_categorical(out):
        real = (reading.real & out.total.isfinite()).reshape(logits.shape[:2]).to(logits.dtype)
        counts = logits.new_zeros(len(logits), width).scatter_add_(1, logits.argmax(2) % width, real)
        shares = counts / real.sum(1, keepdim=True).clamp(min=1)
        return Outputs((counts > 0).numpy(), shares.numpy())
    real = _by_position(reading.real, axis)
    means = _pooled(_by_position(out.prediction, axis).where(real, 0)) / _pooled(real).clamp(min=1)
    return Outputs(None if has_real_targets(out) else (_pooled((logits > 0) & real) > 0).numpy(), means.numpy())


def mean_logits(reading: Reading, axis: int) -> np.ndarray:
    """(n, C): each output's mean over the row's real tokens or pixels."""
    logits = _by_position(reading.out.logits, axis)
    real = reading.real.unsqueeze(axis).expand_as(reading.out.logits) if is_categorical(reading.out) else reading.real
    used = _by_position(real, axis) & logits.isfinite()
    return (_pooled(logits.where(used, 0)) / _pooled(used).clamp(min=1)).numpy()


def cuts_of(means: np.ndarray) -> np.ndarray:
    """(3, C): a low, a middle and a high cut for each output, each in a gap so that no tied value is near it."""
    quantiles, spread = np.quantile(means, _BANDS, axis=0, method="nearest"), means.std(0)
    gaps = np.diff(quantiles, axis=0)
    low, gap = np.take_along_axis(quantiles, gaps.argmax(0)[None], 0)[0], gaps.max(0)
    is_tied = gap <= 0.01 * spread + 1e-5 * np.abs(low)
    return low + np.where(is_tied, rounding_reach(low, spread), gap / 2)


def _by_position(values: Tensor, axis: int) -> Tensor:
    """(n, positions, outputs)"""
    values = values.movedim(axis, -1)
    return values.reshape(len(values), math.prod(values.shape[1:-1]), values.shape[-1])


def _pooled(values: Tensor) -> Tensor:
    """(n, positions, outputs) -> sums (n, C)"""
    sums = values.sum(1, dtype=torch.float64)
    if sums.shape[1] <= MOST_OUTPUTS:
        return sums
    columns = torch.arange(sums.shape[1], device="cpu") % MOST_OUTPUTS
    return sums.new_zeros(len(sums), MOST_OUTPUTS).index_add_(1, columns, sums)


if TYPE_CHECKING:
    from matplotlib.axes import Axes

_FEWEST = 20
_CHUNK = 1024  # rows at a time
_HISTORY = 1024  # points, at most
_MOST_EVIDENCE = 700.0  # its log, so that a float can hold it
_JITTER, _ROUNDING = 1e-4, 1e-5  # of a score's deviation, and of its size
_FOR_CUTS = 8  # one held-out row in so many places the cuts of the outputs, and is left out of their counts
_PREDICTION, _CUSTOM = "prediction", "score"


class DriftMonitor(Fitted):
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

    _reads_text = True
    _judges_familiarity = True

    def __init__(self, false_alarms: float = 0.01, *, score: Score = None, seed: int = 0):
        self.false_alarms, self.score = check_share("false_alarms", false_alarms), checked_score(score)
        self.seed = check_integer("seed", seed, minimum=0)

    def fit(self, out: Any, *, mask: Any = None) -> Self:
        """Learn what an unchanged stream looks like, and return the monitor.

        Args:
            out: a result for 20 or more held-out rows that are like the traffic to come, in the order of their arrival
                if they have one. Or a model's bare logits, or what `generate` returned.
            mask: `True` at the real tokens of padded rows, if the result has no `mask`. `update` then needs one too.
        """
        reading = self._held_out(out, mask=mask)
        if len(reading) < _FEWEST:
            raise DataError(f"{self!r} needs at least {_FEWEST} held-out rows, but there are {len(reading)}.")
        watched = [_CUSTOM] if self.score is not None else _default_scores(reading)
        scores = np.stack([require_finite_scores(self._score(reading, name)).numpy() for name in watched], 1)
        axis = output_axis(reading) if self.score is None else None
        jitter = _JITTER * scores.std(0) + _ROUNDING * np.abs(scores).mean(0) + 1e-30
        ties = [tie_intervals(column, width) for column, width in zip(scores.T, jitter, strict=True)]
        scores = snapped(scores, ties)
        thinning = _thinning(reading, scores, axis)
        edges, gaps = bins_of(scores + jitter * self._noise(0, scores.shape))
        shares = np.array([max(1, len(watched) - 1) if name == "novelty" else 1 for name in watched])
        fitted = {"watched": watched, "edges": edges, "gaps": gaps / thinning, "jitter": jitter, "ties": ties}
        fitted |= {"shares": shares / shares.sum(), "thinning": thinning, "outputs": None}
        if axis is not None:
            fitted["shares"][-1] /= 2  # the prediction gives half of its share to the rates
            fitted |= _fitted_rates(reading, axis, thinning)
        self._keep(reading, _started(fitted | {"held_out": len(reading), "drawn": len(reading)}))
        return self

    def update(self, out: Any, *, mask: Any = None) -> bool:
        """Take the next rows of the stream.

        Args:
            out: a result of the same wrapper and `measure` as in `fit`. Any other is refused.
            mask: `True` at the real tokens, if `fit` had a mask.

        Returns:
            `True` once the stream has changed, and from then until `reset`.
        """
        reading = self._read(state := self._fitted(), out, mask)
        scores = np.stack([self._score(reading, name).numpy() for name in state["watched"]], 1)
        outputs, events = state["outputs"], None
        if outputs and reading.layout.shape[outputs["axis"]] == outputs["size"]:
            events = outputs_of(reading, outputs["axis"]).events(state["cuts"])
        with self._lock:
            state = self._fitted()
            if events is None:  # the axis changed its length, so it held pixels or steps, and no outputs
                state = state | {"outputs": None}
            rows, drawn = state["rows"] + len(scores), state["drawn"] + len(scores)
            scores = snapped(scores, state["ties"]) + state["jitter"] * self._noise(state["drawn"], scores.shape)
            bins = (~(scores[..., None] <= state["edges"])).sum(-1)  # NaN is the highest
            kept = self._kept_rows(state["rows"], rows, state["thinning"])
            for start in range(0, len(kept), _CHUNK):
                if state["alarm"]:
                    break
                chunk = kept[start : start + _CHUNK] - state["rows"]
                state = self._advanced(state, chunk, bins[chunk], None if events is None else events[chunk])
            self._state = state | {"rows": rows, "drawn": drawn}
        return state["alarm"] is not None

    def reset(self) -> Self:
        """Forgets the stream and the alarm, and keeps the held-out rows. The chance of a false alarm starts anew."""
        with self._lock:
            self._state = _started(self._fitted())
        return self

    @property
    def evidence_(self) -> float:
        """The evidence of a change. It starts at 1 or less, and stops at the alarm, which is at 1 / `false_alarms`."""
        return math.exp(self._fitted()["evidence"])

    @property
    def rows_(self) -> int:
        """How many rows it has had since `fit` or `reset`."""
        return self._fitted()["rows"]

    @property
    def alarmed_at_(self) -> int | None:
        """The row that raised the alarm, counted from 0. `None` before an alarm."""
        return (self._fitted()["alarm"] or {}).get("row")

    @property
    def changed_at_(self) -> int | None:
        """The likeliest first row of the change, counted from 0. `None` before an alarm."""
        return (self._fitted()["alarm"] or {}).get("since")

    def summary(self) -> str:
        """What it watches, and what it has found, in plain words."""
        state = self._fitted()
        found = f"No change in {state['rows']:,} rows: the evidence is {math.exp(state['evidence']):.3g}"
        found += f", and the alarm is at {1 / self.false_alarms:.4g}."
        if alarm := state["alarm"]:
            found = f"Alarm at row {alarm['row']:,}: the {alarm['score']} changed at about row {alarm['since']:,}."
        watched = state["watched"] + ([f"each {state['outputs']['noun']}"] if state["outputs"] else [])
        text = f"{self!r} compares {', '.join(watched)} with {state['held_out']:,} held-out rows. {found}"
        if state["thinning"] > 1:
            text += (
                f" The held-out rows depend on each other, so it reads one row in {state['thinning']:,}, and the "
                "chance of a false alarm is approximate."
            )
        return text

    def _score(self, reading: Reading, name: str) -> Tensor:
        if name != _PREDICTION:
            return reading.row_scores(self.score or name)
        out = reading.out
        values = out.logits.argmax(reading.layout.axis) + 0 * out.total if is_categorical(out) else out.prediction
        return row_means(values, reading.real)

    def _noise(self, drawn: int, shape: tuple[int, ...]) -> np.ndarray:
        """A row's noise depends on its place alone, so batches and restarts change nothing."""
        return np.random.Generator(np.random.PCG64(self.seed).advance(drawn * shape[1])).random(shape)

    def _kept_rows(self, start: int, stop: int, thinning: int) -> np.ndarray:
        """The rows to read, of those from `start` to `stop`: a random one of each block, so that no season aliases."""
        if thinning == 1:
            return np.arange(start, stop)
        blocks = np.arange(start // thinning, stop // thinning + 1)
        offsets = np.random.Generator(np.random.PCG64(self.seed).jumped().advance(int(blocks[0]))).random(len(blocks))
        rows = blocks * thinning + (offsets * thinning).astype(int)
        return rows[(start <= rows) & (rows < stop)]

    def _advanced(self, state: State, rows: np.ndarray, bins: np.ndarray, events: np.ndarray | None) -> State:
        """The state after these rows of the batch. The tests number only the rows that thinning keeps."""
        before, alarm = Urn(*(state[name] for name in Urn._fields)), None
        seen = (state["rows"] + int(rows[0])) // state["thinning"]
        urn, wealth = advanced(before, bins, seen)
        wealth += np.log(state["shares"])
        evidence, findings = wealth.max(1), dict[int, Finding]()
        if events is not None and (outputs := state["outputs"]):
            exclusive = state["cuts"] is None
            counts, found = tested(state["event_counts"], events, seen, outputs["rows"], exclusive=exclusive)
            state, log_share = state | {"event_counts": counts}, math.log(1 - state["shares"].sum())
            for finding in found:
                if finding.log_evidence + log_share > evidence[at := finding.end - seen]:
                    evidence[at], findings[at] = finding.log_evidence + log_share, finding
        if (reached := evidence >= -math.log(self.false_alarms)).any():
            last = int(reached.argmax())
            urn, evidence, at = advanced(before, bins[: last + 1], seen)[0], evidence[: last + 1], wealth[last].argmax()
            since, name = int(urn.start[at, urn.wealth[at].argmax()]), state["watched"][at]
            if last in findings:
                since, name = findings[last].start, _name_of(findings[last].event, state["outputs"])
            alarm = {"row": state["rows"] + int(rows[last]), "since": since * state["thinning"], "score": name}
        history, stride = state["history"], state["stride"]
        if len(new := evidence[-seen % stride :: stride]):
            history = np.concatenate([history, new])
        while len(history) > _HISTORY:
            history, stride = history[::2], 2 * stride
        moved = {"evidence": min(float(evidence[-1]), _MOST_EVIDENCE), "history": history, "stride": stride}
        return state | urn._asdict() | moved | {"alarm": alarm}

    def _restore(self, state: State) -> None:
        arrays = {name: value.numpy() for name, value in state.items() if isinstance(value, Tensor)}
        super()._restore({"thinning": 1, "ties": [], "outputs": None} | state | arrays)  # 0.11 had none of the three

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        super().__setstate__(attributes)
        if self._state is not None:
            self._restore(self._state)


def _default_scores(reading: Reading) -> list[str]:
    if isinstance(reading, TextReading):
        return [UNCERTAINTY, "length"]
    out = reading.out
    has = {"novelty": out.novelty is not None, "total": out.total.isfinite().any(), "epistemic": out.epistemic.any()}
    return [*filter(has.get, has), _PREDICTION]


def _has_one_class(reading: Reading) -> bool:
    return is_categorical(reading.out) and reading.layout.one_a_row


def _thinning(reading: Reading, scores: np.ndarray, axis: int | None) -> int:
    if axis is None:
        return thinning_of(scores, np.zeros((len(scores), 0)), None)
    logits = mean_logits(reading, axis)
    if _has_one_class(reading):  # then the prediction, which comes last, is the class
        return thinning_of(scores[:, :-1], logits, reading.out.logits.argmax(axis).flatten().numpy())
    return thinning_of(scores, logits, None)


def _fitted_rates(reading: Reading, axis: int, thinning: int) -> State:
    """The cuts come from other rows than the counts, so that Fisher's test stays exact."""
    outputs, counted, cuts = outputs_of(reading, axis), np.ones(len(reading), bool), None
    if not _has_one_class(reading):
        counted[::_FOR_CUTS] = False
        cuts = cuts_of(outputs.means[~counted])
    noun = "class" if is_categorical(reading.out) else "output" if has_real_targets(reading.out) else "label"
    facts = {"axis": axis, "size": reading.layout.shape[axis], "noun": noun, "rows": int(counted.sum()) / thinning}
    return {"outputs": facts, "cuts": cuts, "held_out_events": outputs.events(cuts)[counted].sum(0) / thinning}


def _name_of(event: int | None, outputs: dict[str, Any]) -> str:
    if event is None or outputs["size"] > MOST_OUTPUTS:
        return "mix of classes" if outputs["noun"] == "class" else f"mix of {outputs['noun']}s"
    return f"prediction of {outputs['noun']} {event % outputs['size']}"


def _started(state: State) -> State:
    """The state before the stream's first row. `history` holds the log evidence after every `stride`-th kept row."""
    stream = {
        "rows": 0,
        "evidence": math.log(state["shares"].max()),
        "history": np.zeros(0),
        "stride": 1,
        "alarm": None,
    }
    if state["outputs"]:
        stream["event_counts"] = new_counts(state["held_out_events"])
    return state | new_urn(state["gaps"])._asdict() | stream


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
    state, ax = monitor._fitted(), axes(ax)
    alarm, limit, colour = state["alarm"], 1 / monitor.false_alarms, free_colour(ax, (state["origin"] or [""])[0])
    last = alarm["row"] if alarm else max(0, state["rows"] - 1)
    rows = [*state["thinning"] * state["stride"] * np.arange(len(state["history"])), last]
    found = f"alarm at row {last:,}" if alarm else f"no alarm in {state['rows']:,} rows"
    ax.plot(rows, np.exp([*state["history"], state["evidence"]]), color=colour, label=entry(label, found))
    ax.axhline(limit, color=colour, linestyle="-.", linewidth=1.2, label=f"threshold at {limit:.4g}")
    if alarm:
        changed = f"{alarm['score']} changed at about row {alarm['since']:,}"
        ax.axvline(alarm["since"], color=UNFAMILIAR, linestyle=":", label=changed)
    ax.set_yscale("log")
    return finished(ax, "row of the stream", "evidence of a change")
