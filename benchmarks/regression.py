"""Measure interval coverage on six UCI sets, and `epistemic` on a 1-D problem with a gap in its data."""

import math
import warnings
from collections import defaultdict
from statistics import mean

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from shared import WRAPPERS, print_table, trained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from capsa_like import CapsaWarning

SETS = ("concrete", "energy", "kin8nm", "power", "wine_red", "yacht")
STEPS, LR, BATCH = 1500, 5e-3, 64


class Regressor(nn.Module):
    """An MLP that takes raw inputs and predicts in the target's units, so the wrappers see nothing scaled."""

    def __init__(self, x, y, dropout):
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Linear(x.shape[1], 50), nn.ReLU(), nn.Linear(50, 50), nn.ReLU(), nn.Dropout(dropout)),
            nn.Linear(50, 1),
        )
        for name, value in {"x_mean": x.mean(0), "x_std": x.std(0), "y_mean": y.mean(), "y_std": y.std()}.items():
            self.register_buffer(name, value)

    def forward(self, x):
        return self.net((x - self.x_mean) / self.x_std).squeeze(-1) * self.y_std + self.y_mean


def schedule(rows):
    return {"epochs": math.ceil(STEPS / math.ceil(rows / BATCH)), "lr": LR}


def trained_regressor(x, y, seed, cache, dropout):
    loader = DataLoader(TensorDataset(x, y), BATCH, shuffle=True)
    return trained(lambda: Regressor(x, y, dropout), loader, F.mse_loss, seed=seed, cache=cache, **schedule(len(x)))


def split(table, seed):
    """Split a table into training, validation and test rows, each as (x, y)."""
    shuffled = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(seed))]
    parts = shuffled.tensor_split([int(0.7 * len(table)), int(0.85 * len(table))])
    return [(part[:, :-1], part[:, -1]) for part in parts]


def fit_all(x, y, validation, seed, cache, dropout):
    """Return the model, and each fitted wrapper with whether it warned. Ensemble members get the model's schedule."""
    model = trained_regressor(x, y, seed, cache, dropout)
    fitted = {}
    for name, wrapper in WRAPPERS.items():
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", CapsaWarning)
            wrapped = wrapper(model, seed=seed, **(schedule(len(x)) if name == "ensemble" else {}))
            fitted[name] = wrapped.fit(x, y, validation=validation, batch_size=BATCH), bool(caught)
    return model, fitted


def interval_scores(prediction, variance, y):
    z = (y - prediction) / variance.sqrt()
    return {
        "coverage": (z.abs() <= 1.96).float().mean().item(),
        "rmse": F.mse_loss(prediction, y).sqrt().item(),
        "nll": (z.square() + torch.log(2 * math.pi * variance)).mean().item() / 2,
    }


@torch.no_grad()
def bare_scores(model, validation, test):
    """Score the bare model, with its mean squared validation error as the variance of every row."""
    return interval_scores(model(test[0]), F.mse_loss(model(validation[0]), validation[1]), test[1])


def run_uci(data, cache, out):
    results, rows = {}, []
    for name in SETS:
        table = torch.from_numpy(np.loadtxt(data / "uci" / f"{name}.csv", delimiter=",", dtype=np.float32))
        splits = results[name] = defaultdict(list)
        for seed in range(5):
            training, validation, test = split(table, seed)
            model, fitted = fit_all(*training, validation, seed, cache / f"{name}_{seed}.pt", dropout=0.05)
            splits["bare model"].append(bare_scores(model, validation, test) | {"warned": False})
            for method, (wrapped, warned) in fitted.items():
                result = wrapped.predict(test[0])
                splits[method].append(interval_scores(result.prediction, result.total, test[1]) | {"warned": warned})
        rows.append({"set": name} | {method: summary(scores) for method, scores in splits.items()})
    print("Coverage of the 95% interval · RMSE · NLL, each a mean over five splits. * marks a fit that warned.\n")
    print_table(rows)
    return results


def summary(splits):
    coverage, rmse, nll, warned = (mean(s[key] for s in splits) for key in ("coverage", "rmse", "nll", "warned"))
    return f"{coverage:.1%} · {rmse:.3g} · {nll:.2f}" + " *" * bool(warned)


def gap_problem(seed, rows):
    generator = torch.Generator().manual_seed(seed)
    x = (1 + 2 * torch.rand(rows, generator=generator)) * (1 - 2 * (torch.arange(rows) % 2))
    return x[:, None], torch.sin(1.5 * x) + 0.1 * torch.randn(rows, generator=generator)


def run_gap(data, cache, out):
    grid = torch.linspace(-5, 5, 501)
    on_data = (grid.abs() >= 1) & (grid.abs() <= 3)
    regions = {"inside the gap": grid.abs() < 0.5, "beyond the range": grid.abs() > 4}
    ratios = {name: defaultdict(list) for name in WRAPPERS}
    for seed in range(5):
        train = gap_problem(seed, 200)
        _, fitted = fit_all(*train, gap_problem(100 + seed, 100), seed, cache / f"gap_{seed}.pt", dropout=0.05)
        results = {name: wrapped.predict(grid[:, None]) for name, (wrapped, _) in fitted.items()}
        for name, result in results.items():
            for region, mask in regions.items():
                ratios[name][region].append((result.epistemic[mask].mean() / result.epistemic[on_data].mean()).item())
        if seed == 0:
            plot_gap(grid, train, results, out / "gap.png")
    print("Mean epistemic in a region ÷ its mean on the data: median and range over five seeds.\n")
    print_table(
        [
            {"wrapper": name} | {r: f"{np.median(v):.1f} ({min(v):.1f} to {max(v):.1f})" for r, v in by_region.items()}
            for name, by_region in ratios.items()
        ]
    )
    return ratios


def plot_gap(grid, train, results, path):
    figure, axes = plt.subplots(2, len(results), figsize=(13, 5), sharex=True, sharey="row", layout="constrained")
    for (name, result), (top, bottom) in zip(results.items(), axes.T, strict=True):
        width = 1.96 * result.total.sqrt()
        top.fill_between(grid, result.prediction - width, result.prediction + width, alpha=0.3, label="95% interval")
        top.plot(grid, result.prediction, label="prediction")
        top.plot(grid, torch.sin(1.5 * grid), "k:", linewidth=1, label="truth")
        top.plot(train[0][:, 0], train[1], "k.", markersize=2, label="training data")
        top.set(title=name, ylim=(-3.5, 3.5))
        bottom.semilogy(grid, result.epistemic, color="C1")
        bottom.set_xlabel("x (grey where there is data)")
        for side in (-1, 1):
            bottom.axvspan(side, 3 * side, color="0.9")
    axes[0, 0].set_ylabel("y")
    axes[1, 0].set_ylabel("epistemic variance")
    axes[0, 0].legend(fontsize=8, loc="lower left", ncols=2)
    figure.savefig(path, dpi=90)
