"""Compare intervals for tables, forecasts and simulators with their peers. docs/benchmarks/ gives the method."""

from statistics import geometric_mean, mean

import torch
from shared import print_table, run_parts
from table_explain import run_explain
from table_forecasts import run_forecasts
from table_peers import COVERAGE, PEERS
from table_problems import CUTS, TABLES, split_table
from table_simulators import run_lowrank_memory, run_simulators

import capsa_like

N_SPLITS, N_CUT_SPLITS, SHIFT = 10, 3, 4.0


def wrap_with_rule(split):
    wrapped = capsa_like.wrap(split.members[0]).fit(split.train, validation=split.validation)
    rule = capsa_like.ConformalRule(COVERAGE).fit(wrapped(split.calibration[0]), split.calibration[1])
    return lambda x: rule(wrapped(x))


METHODS = {"wrap": wrap_with_rule} | PEERS


def scores(interval, x, y):
    """Return the interval score (Winkler), and the shares of targets below and above the interval."""
    lower, upper = interval(x)
    outside = (lower - y).relu() + (y - upper).relu()
    values = {"score": upper - lower + 2 / (1 - COVERAGE) * outside, "below": y < lower, "above": y > upper}
    return {name: value.float().mean().item() for name, value in values.items()}


def coverage(interval, x, y):
    misses = scores(interval, x, y)
    return 1 - misses["below"] - misses["above"]


def run_intervals(data, cache, out, tables=TABLES, methods=METHODS, n_splits=N_SPLITS):
    """Measure the interval score and the misses in each tail, on in-distribution rows."""
    results = {}
    for table in tables:
        splits = [split_table(data, cache, table, seed) for seed in range(n_splits)]
        runs = {name: [scores(fit(split), *split.test) for split in splits] for name, fit in methods.items()}
        results[table] = {name: {key: mean(run[key] for run in runs[name]) for key in runs[name][0]} for name in runs}
    rows = []
    for table, result in results.items():
        ratios = {name: result[name]["score"] / result["split conformal"]["score"] for name in methods}
        rows.append({"table": table, **ratios, "wrap below": result["wrap"]["below"], "above": result["wrap"]["above"]})
    means = {key: geometric_mean(row[key] for row in rows) if key in methods else "" for key in rows[0]}
    print_rounded([*rows, means | {"table": "geometric mean"}])
    return results


def run_extrapolation(data, cache, out, tables=TABLES, methods=METHODS, n_splits=N_CUT_SPLITS):
    """Measure coverage where a range of an important column was cut from all fitted rows, or that column is shifted."""

    def covered(fit, table, seed, change):
        split = split_table(data, cache, table, seed, cut=change if change in CUTS else None)
        x, y = split.test
        if change == "shifted":
            x = x + SHIFT * (torch.arange(x.shape[1]) == split.column)
        return coverage(fit(split), x, y)

    results = {
        change: {
            name: {table: mean(covered(fit, table, seed, change) for seed in range(n_splits)) for table in tables}
            for name, fit in methods.items()
        }
        for change in (*CUTS, "shifted")
    }
    print_rounded(
        [
            {"column": change, "over tables": label} | {name: reduce(result[name].values()) for name in methods}
            for change, result in results.items()
            for label, reduce in (("mean", mean), ("least", min))
        ]
    )
    return results


def print_rounded(rows):
    print_table([{key: f"{v:.3f}" if isinstance(v, float) else v for key, v in row.items()} for row in rows])


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    parts = run_intervals, run_extrapolation, run_explain, run_forecasts, run_simulators, run_lowrank_memory
    run_parts(__doc__, {part.__name__.removeprefix("run_"): part for part in parts})
