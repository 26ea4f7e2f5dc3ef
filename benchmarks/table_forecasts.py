"""Measure forecast intervals for each step when the targets arrive late, and for a sum over steps."""

import pandas as pd
import torch
from shared import print_table
from torch import nn

import capsa_like

COVERAGE, CONTEXT, HORIZON = 0.9, 96, 24
SUM_STEPS, SUM_CONTEXT, N_SERIES = 12, 24, 5


def windows(series, context, horizon):
    """Return every window of a series, as the inputs and the steps that follow them."""
    return series.unfold(0, context + horizon, 1).contiguous().split([context, horizon], 1)


def wrapped_line(train, validation):
    """Fit a linear forecaster by least squares, and wrap it."""
    x, y = train
    solution = torch.linalg.lstsq(nn.functional.pad(x, (0, 1), value=1).double(), y.double()).solution
    model = nn.Linear(x.shape[1], y.shape[1])
    model.load_state_dict({"weight": solution[:-1].T, "bias": solution[-1]})
    return capsa_like.wrap(model).fit(train, validation=validation)


def online_intervals(rule, out, y, every, *, pass_intervals):
    """Predict intervals in time order. After each `every` rows, update on those whose last step has been observed."""
    intervals, n_known = torch.zeros(2, *y.shape), 0
    for now in range(0, len(y), every):
        arrived = slice(n_known, max(0, now - HORIZON + 1))
        rule.update(out[arrived], y[arrived], intervals=intervals[:, arrived] if pass_intervals else None)
        n_known = arrived.stop
        intervals[:, now : now + every] = torch.stack(rule(out[now : now + every]))
    return intervals


def is_covered(lower, upper, y):
    return ((lower <= y) & (y <= upper)).float()


def oil_temperature(data):
    """Score intervals for ETTh1's target, split 50:15:15:20 in time order. No window reaches into another part."""
    series = torch.tensor(pd.read_csv(data / "etth1.csv")["OT"].to_numpy("float32"))
    parts = series.tensor_split([int(share * len(series)) for share in (0.5, 0.65, 0.8)])
    mean, std = parts[0].mean(), parts[0].std()
    train, validation, calibration, (x, y) = (windows((part - mean) / std, CONTEXT, HORIZON) for part in parts)
    wrapped = wrapped_line(train, validation)
    held_out, out = wrapped(calibration[0]), wrapped(x)

    def by_step(score=None):
        return capsa_like.ConformalRule(COVERAGE, by="output", score=score).fit(held_out, calibration[1])

    split_conformal = capsa_like.ConformalRule(COVERAGE, by="output").fit(held_out.prediction, calibration[1])
    intervals = {
        "update every hour": online_intervals(by_step(), out, y, 1, pass_intervals=True),
        "update every day": online_intervals(by_step(), out, y, 24, pass_intervals=True),
        "update every day, without intervals=": online_intervals(by_step(), out, y, 24, pass_intervals=False),
        "no update": by_step()(out),
        'no update, score="aleatoric"': by_step(score="aleatoric")(out),
        "split conformal for each step": split_conformal(out.prediction),
    }
    results = {}
    for name, (lower, upper) in intervals.items():
        coverage = is_covered(lower, upper, y).mean(0)
        score = upper - lower + 2 / (1 - COVERAGE) * ((lower - y).relu() + (y - upper).relu())
        values = {"least coverage": coverage.min(), "greatest": coverage.max(), "interval score": score.mean()}
        results[name] = {key: value.item() for key, value in values.items()}
    return results


def sum_coverage(seed):
    """Return the coverage of a sum over steps, on an AR(1) series with φ = 0.8 and centred exponential noise."""
    torch.manual_seed(seed)
    noise = torch.empty(4000 + 2000 + 4000 + 100).exponential_() - 1
    series = noise.unfold(0, 101, 1) @ 0.8 ** torch.arange(100, -1, -1.0)
    train, validation, (x, y) = (windows(part, SUM_CONTEXT, SUM_STEPS) for part in series.split([4000, 2000, 4000]))
    x, y = x[::SUM_STEPS], y[::SUM_STEPS]  # sums that do not overlap
    draws = wrapped_line(train, validation).sample_targets(x, n_draws=400)
    shuffled = torch.stack([step[torch.randperm(len(step))] for step in draws.unbind(-1)], -1)
    levels = torch.tensor([1 - COVERAGE, 1 + COVERAGE]) / 2
    return [is_covered(*steps.sum(-1).quantile(levels, 0), y.sum(-1)).mean().item() for steps in (draws, shuffled)]


def run_forecasts(data, cache, out):
    """Measure each step's coverage on ETTh1, and the coverage of a sum on stationary series."""
    steps = oil_temperature(data)
    by_method = torch.tensor([sum_coverage(seed) for seed in range(N_SERIES)]).T
    sums = {
        name: {"mean coverage": values.mean().item(), "least": values.min().item(), "greatest": values.max().item()}
        for name, values in zip(("sample_targets", "independent steps"), by_method, strict=True)
    }
    for title, results in (("ETTh1", steps), (f"sum of {SUM_STEPS} steps", sums)):
        print_table([{title: name} | {key: f"{v:.3f}" for key, v in row.items()} for name, row in results.items()])
    return {"steps": steps, "sums": sums}
