"""Measure the wrappers on LeNet-5 with 6,000 MNIST images, and Fashion-MNIST as the out-of-distribution set."""

import time
from statistics import mean, median

import numpy as np
import torch
import torch.nn.functional as F
from shared import WRAPPERS, print_table, trained
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

# The most NLL ratio, the least AUROC, and the most forward passes that each wrapper may show.
TARGETS = {
    "Laplace": (1.05, 0.85, 2),
    "bootstrap": (1.05, 0.90, 2),
    "dropout": (1.6, 0.70, 4),
    "ensemble": (1.0, 0.90, 5.5),
}


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Dropout(0.5)),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def load(path, rows=None):
    with np.load(path) as data:
        x, y = data["x"][:rows], data["y"][:rows]
    return torch.from_numpy(x).reshape(-1, 1, 28, 28) / 255, torch.from_numpy(y)


@torch.no_grad()
def passes(wrapped, model, x, repeats=200):
    """Return the median ratio of a call's time to that of the bare pass which follows it."""
    ratios = []
    for _ in range(repeats):
        start = time.perf_counter()
        wrapped(x)
        middle = time.perf_counter()
        model(x)
        ratios.append((middle - start) / (time.perf_counter() - middle))
    return median(ratios)


def scores(logits, y):
    return {"accuracy": (logits.argmax(1) == y).float().mean().item(), "nll": F.cross_entropy(logits, y).item()}


def auroc(in_scores, ood_scores):
    return roc_auc_score([0] * len(in_scores) + [1] * len(ood_scores), torch.cat([in_scores, ood_scores]))


def measure(data, cache, seed):
    loader = DataLoader(TensorDataset(*load(data / "mnist_train.npz", 6000)), batch_size=32, shuffle=True)
    (x, y), (ood, _) = load(data / "mnist_test.npz"), load(data / "fashion_test.npz")
    recipe = {"seed": seed, "epochs": 10, "lr": 1e-3, "weight_decay": 1e-4}
    model = trained(lenet, loader, F.cross_entropy, **recipe, cache=cache / f"lenet_{seed}.pt")
    with torch.no_grad():
        entropies = [torch.distributions.Categorical(logits=model(rows)).entropy() for rows in (x, ood)]
        results = {"bare model": scores(model(x), y) | {"auroc_total": auroc(*entropies)}}
    for name, wrapper in WRAPPERS.items():
        start = time.perf_counter()
        wrapped = wrapper(model, seed=seed).fit(loader)
        seconds = time.perf_counter() - start
        known, unknown = wrapped.predict(x), wrapped.predict(ood)
        results[name] = scores(known.logits, y) | {
            "auroc_epistemic": auroc(known.epistemic, unknown.epistemic),
            "auroc_total": auroc(known.total, unknown.total),
            "passes": passes(wrapped, model, x[:128]),
            "fit_seconds": seconds,
        }
        results[name]["nll_ratio"] = results[name]["nll"] / results["bare model"]["nll"]
        results[name]["accuracy_change"] = 100 * (results[name]["accuracy"] - results["bare model"]["accuracy"])
    return results


def run(data, cache, out):
    runs = [measure(data, cache, seed) for seed in range(3)]

    def cell(name, key, form):
        values = [run[name][key] for run in runs]
        return f"{mean(values):{form}} ({min(values):{form}} to {max(values):{form}})"

    def meets(result, nll_ratio, least_auroc, most_passes):
        quality = result["nll_ratio"] <= nll_ratio and result["auroc_epistemic"] >= least_auroc
        return quality and result["accuracy_change"] > -0.5 and result["passes"] <= most_passes

    print("Mean and range over three training seeds. The bare model:")
    print(", ".join(f"{key} {cell('bare model', key, '.3f')}" for key in runs[0]["bare model"]), end="\n\n")
    print_table(
        [
            {
                "wrapper": name,
                "accuracy change, points": cell(name, "accuracy_change", "+.2f"),
                "NLL ÷ bare": cell(name, "nll_ratio", ".2f"),
                "AUROC of epistemic": cell(name, "auroc_epistemic", ".3f"),
                "AUROC of total": f"{mean(run[name]['auroc_total'] for run in runs):.3f}",
                "call, in passes": cell(name, "passes", ".2f"),
                "fit, s": f"{mean(run[name]['fit_seconds'] for run in runs):.1f}",
                "seeds on target": f"{sum(meets(run[name], *target) for run in runs)} of {len(runs)}",
            }
            for name, target in TARGETS.items()
        ]
    )
    return runs
