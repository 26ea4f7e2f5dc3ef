"""Measure the quality of all-layer Laplace's default prior on four kinds of model."""

from functools import partial
from statistics import mean

import numpy as np
import regression
import torch
import torch.nn.functional as F
from images import auroc, lenet, load
from shared import print_table, run_parts, trained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from capsa_like import EnsembleWrapper, LaplaceWrapper

MEMBERS, SEEDS = 5, 3
PRIORS = {"evidence": ("evidence", False), "default": (None, False), "with validation": (None, True)}


def mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
    )


class Transformer(nn.Module):
    """A vision transformer with two layers over 16 patches of 7×7 pixels."""

    def __init__(self, width=48):
        super().__init__()
        self.patches, self.positions = nn.Conv2d(1, width, 7, 7), nn.Parameter(0.1 * torch.randn(16, width))
        options = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(width, 4, 2 * width, **options) for _ in range(2)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, 10)

    def forward(self, x):
        return self.head(self.norm(self.layers(self.patches(x).flatten(2).mT + self.positions)).mean(1))


MODELS = {"lenet": lenet, "mlp": mlp, "transformer": Transformer}
RECIPE = {"epochs": 10, "lr": 1e-3, "weight_decay": 1e-4}


def classifiers(data, cache, out):
    x, y = load(data / "mnist_train.npz", 8000)
    train, validation = (x[:6000], y[:6000]), (x[6000:], y[6000:])
    (x, y), (ood, _) = load(data / "mnist_test.npz"), load(data / "fashion_test.npz")
    loader, rows = DataLoader(TensorDataset(*train), batch_size=32, shuffle=True), []
    for name, build in MODELS.items():
        models = [
            trained(build, loader, F.cross_entropy, seed=seed, cache=cache / f"{name}_{seed}.pt", **RECIPE)
            for seed in range(MEMBERS)
        ]
        ensemble = EnsembleWrapper(models).predict(x).epistemic.mean()

        def measure(model, prior, validated, ensemble=ensemble):
            wrapped = LaplaceWrapper(model, layers="all", curvature="kfac", prior_precision=prior)
            known = wrapped.fit(*train, validation=validation if validated else None).predict(x)
            with torch.no_grad():
                ratio = F.cross_entropy(known.logits, y) / F.cross_entropy(model(x), y)
            return {
                "NLL ÷ bare": float(ratio),
                "AUROC of epistemic": auroc(known.epistemic, wrapped.predict(ood).epistemic),
                "epistemic ÷ ensemble's": float(known.epistemic.mean() / ensemble),
            }

        for label, options in PRIORS.items():
            runs = [measure(model, *options) for model in models[:SEEDS]]
            rows.append({"model": name, "prior": label} | {key: spread([run[key] for run in runs]) for key in runs[0]})
    print_table(rows)
    return rows


def fisher(data, cache, out):
    """Measure how far a row's `epistemic` under the sampled Fisher is from that under the exact one."""
    x, y = load(data / "mnist_train.npz", 6000)
    test, ood = load(data / "mnist_test.npz", 500)[0], load(data / "fashion_test.npz", 500)[0]
    loader, rows = DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True), []
    for name, build in MODELS.items():
        model = trained(build, loader, F.cross_entropy, seed=0, cache=cache / f"{name}_0.pt", **RECIPE)
        for curvature in ("kfac", "ekfac"):
            fitted = partial(LaplaceWrapper, model, layers="all", curvature=curvature)
            sampled = fitted().fit(x[:2048], y[:2048])
            exact = fitted(fisher="exact", prior_precision=float(sampled.prior_precision_[0])).fit(x[:2048], y[:2048])
            from_sampled, from_exact = (
                wrapped.predict(torch.cat([test, ood])).epistemic for wrapped in (sampled, exact)
            )
            errors = (from_sampled / from_exact - 1).abs().quantile(torch.tensor([0.5, 0.99])).tolist()
            areas = " · ".join(f"{auroc(*values.chunk(2)):.3f}" for values in (from_sampled, from_exact))
            rows.append(
                {"model": name, "curvature": curvature, "AUROC, sampled · exact": areas}
                | {"median error": f"{errors[0]:.1%}", "99th percentile": f"{errors[1]:.1%}"}
            )
    print_table(rows)
    return rows


def spread(values):
    return f"{mean(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def regressions(data, cache, out):
    """Compare the priors on UCI sets. The bare model's variance comes from the same residuals as the wrappers'."""
    rows = []
    for name in regression.SETS:
        table = torch.from_numpy(np.loadtxt(data / "uci" / f"{name}.csv", delimiter=",", dtype=np.float32))
        scores = {}
        for seed in range(5):
            train, validation, test = regression.split(table, seed)
            model = regression.trained_regressor(*train, seed, cache / f"{name}_{seed}.pt", dropout=0.05)
            for label, judged in {"bare": train, "bare, with validation": validation}.items():
                scores.setdefault(label, []).append(regression.bare_scores(model, judged, test))
            for label, (prior, validated) in PRIORS.items():
                wrapped = LaplaceWrapper(model, layers="all", curvature="kfac", prior_precision=prior)
                out = wrapped.fit(*train, validation=validation if validated else None).predict(test[0])
                scores.setdefault(label, []).append(regression.interval_scores(out.prediction, out.total, test[1]))
        cells = {
            label: f"{mean(run['coverage'] for run in runs):.1%} · {mean(run['nll'] for run in runs):.2f}"
            for label, runs in scores.items()
        }
        rows.append({"set": name} | cells)
    print("Coverage of the 95% interval · NLL\n")
    print_table(rows)
    return rows


PARTS = {"classifiers": classifiers, "fisher": fisher, "regressions": regressions}

if __name__ == "__main__":
    run_parts(__doc__, PARTS)
