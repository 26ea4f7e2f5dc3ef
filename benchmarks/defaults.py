"""Measure the loss, `epistemic` and the intervals of wrappers with default options and no validation data."""

import functools
import time
from statistics import geometric_mean, mean

import torch
import torch.nn.functional as F
from classifiers import classifiers
from images import auroc
from posteriors import MODELS, exact_problem
from regressors import regressors
from shared import print_table, run_parts

from capsa_like import BootstrapWrapper, LaplaceWrapper

WRAPPERS = {
    "Laplace": LaplaceWrapper,
    "bootstrap": BootstrapWrapper,
    "influence": functools.partial(BootstrapWrapper, method="influence"),
}


def table(results, cell):
    """Print a table of `results`, which maps each case to its numbers by wrapper."""
    print_table(
        [{"case": case} | {name: cell(values) for name, values in row.items()} for case, row in results.items()]
    )


@torch.no_grad()
def run_classifiers(data, cache, out):
    results = {}
    for name, (model, train, (x, y), ood) in classifiers(data, cache):
        bare_nll = F.cross_entropy(model(x), y).item()
        entropies = (torch.distributions.Categorical(logits=model(rows)).entropy() for rows in (x, ood))
        print(f"{name}: NLL {bare_nll:.3f}, and its entropy has AUROC {auroc(*entropies):.3f}", flush=True)
        for rows in (len(train[1]), 200):
            row = results[f"{name}, {rows:,} rows"] = {}
            for method, wrapper in WRAPPERS.items():
                start = time.perf_counter()
                wrapped = wrapper(model).fit(train[0][:rows], train[1][:rows])
                seconds, known, unknown = time.perf_counter() - start, wrapped.predict(x), wrapped.predict(ood)
                row[method] = (
                    F.cross_entropy(known.logits, y).item() / bare_nll,
                    auroc(known.epistemic, unknown.epistemic),
                )
                row[method] += (seconds,)
    print("\nNLL ÷ the model's · AUROC of epistemic · seconds to fit\n")
    table(results, lambda values: "{:.3f} · {:.3f} · {:.1f}".format(*values))
    for method in WRAPPERS:
        ratios, aurocs, _ = zip(*(row[method] for row in results.values()), strict=True)
        print(
            f"{method}: worst {max(ratios):.3f}, geometric mean {geometric_mean(ratios):.3f}; AUROC {mean(aurocs):.3f}"
        )
    return results


def run_posteriors(data, cache, out):
    results = {}
    for name in MODELS:
        for rows in (200, 1000, 5000):
            model, train, new, exact = exact_problem(name, rows)
            epistemics = {method: wrapper(model).fit(*train)(new).epistemic for method, wrapper in WRAPPERS.items()}
            results[f"{name}, {rows:,} rows"] = {
                method: (epistemic.mean() / exact.mean()).item() for method, epistemic in epistemics.items()
            }
    print("Mean epistemic on new rows ÷ the exact posterior's\n")
    table(results, "{:.2f}".format)
    return results


def run_intervals(data, cache, out):
    results = {}
    for seed in range(2):
        for name, regime, model, train, (x, y) in regressors(data, cache, seed):
            for method, wrapper in WRAPPERS.items():
                result = wrapper(model).fit(*train).predict(x)
                covered = ((result.prediction - y).abs() <= 1.96 * result.total.sqrt()).float().mean().item()
                results.setdefault(f"{name}, {regime}", {}).setdefault(method, []).append(covered)
    print("Coverage of the 95% interval on new rows, for two splits\n")
    table(results, lambda coverages: "{:.2f}, {:.2f}".format(*coverages))
    for method in WRAPPERS:
        coverages = [covered for row in results.values() for covered in row[method]]
        print(f"{method}: least {min(coverages):.3f}, mean {mean(coverages):.3f}")
    return results


if __name__ == "__main__":
    run_parts(__doc__, {"classifiers": run_classifiers, "posteriors": run_posteriors, "intervals": run_intervals})
