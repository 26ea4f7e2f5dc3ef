"""Measure the errors of six classifiers under label shift, before and after `adapt`.

`wrap` goes around each model's last layer, on the features that trust.py caches. So novelty reads no early layer.
"""

from collections import defaultdict
from statistics import mean

import numpy as np
import torch
from classifiers import cached
from shared import print_table, run_parts
from trust import features_of, labels
from trust_problems import PROBLEMS

import capsa_like as cl

N_MIXES, N_ROWS, FEW_ROWS, N_OOD = 10, 1000, 50, 250


def measured(problem, cache):
    """Return error rates, each a mean over class mixes. `adapt` sees one half of the test set, and the other is scored.

    The scored rows are weighted to the mix, and the adapted ones are drawn from it with replacement.
    """
    sets = {"test": problem.test, "near": problem.near, **problem.far, **problem.corrupted}
    features = cached(
        cache, lambda: features_of(problem, sets | {"train": problem.train, "held out": problem.held_out})
    )
    wrapped = cl.wrap(problem.head).fit(
        features["train"], labels(problem.train), validation=(features["held out"], labels(problem.held_out))
    )
    random, x, y = np.random.default_rng(0), features["test"], labels(problem.test)
    pool, scored = torch.from_numpy(random.permutation(len(y))).chunk(2)
    ood = features[next(iter(problem.far))][:N_OOD]

    def weights(rows, shares):
        values = shares[y[rows]] / y[rows].bincount()[y[rows]]
        return values / values.sum()

    def mistakes(wrapper):
        return (wrapper.predict(x[scored], batch_size=1024).prediction.argmax(1) != y[scored]).double()

    def adapted(rows):
        return mistakes(wrapped.adapt(rows, batch_size=1024))

    errors, before = defaultdict(list), mistakes(wrapped)
    for _ in range(N_MIXES):
        shares = torch.from_numpy(random.dirichlet([0.3] * problem.head.out_features))
        rows = x[random.choice(pool, N_ROWS, p=weights(pool, shares))]
        after = {
            "before": before,
            "adapted": adapted(rows),
            "true shares": mistakes(wrapped.adapt(class_shares=shares)),
            f"{FEW_ROWS} rows": adapted(rows[:FEW_ROWS]),
            "a fifth foreign": adapted(torch.cat([rows, ood])),
        }
        for name, wrong in after.items():
            errors[name].append(float(wrong @ weights(scored, shares)))
    errors["no shift, before"].append(float(before.mean()))
    for _ in range(3):
        rows = x[random.choice(pool, N_ROWS)]
        errors["no shift, adapted"].append(float(adapted(rows).mean()))
        errors[f"no shift, {FEW_ROWS} rows"].append(float(adapted(rows[:FEW_ROWS]).mean()))
    return {name: mean(values) for name, values in errors.items()}


@torch.no_grad()
def class_shift(data, cache, out):
    results, table = {}, []
    for number, (name, (make, _)) in enumerate(PROBLEMS.items()):
        errors = results[name] = measured(make(data, cache, 0), cache / f"trust_sets_{number}_0.pt")
        fewer = f"{1 - errors['adapted'] / errors['before']:.0%}"
        table.append({"model": name, "fewer errors": fewer} | {key: f"{rate:.2%}" for key, rate in errors.items()})
    print_table(table)
    return results


if __name__ == "__main__":
    run_parts(__doc__, {"class_shift": class_shift})
