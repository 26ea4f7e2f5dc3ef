"""Compare the bootstraps with an ensemble and stacked training with a loop, and test attribution on flipped labels."""

import time
from statistics import mean, median

import torch
import torch.nn.functional as F
from images import auroc, lenet, load, passes
from shared import print_table, run_parts, trained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from capsa_like import BootstrapWrapper, EnsembleWrapper, attribute, top_attributions

RECIPE = {"epochs": 10, "lr": 1e-3, "weight_decay": 1e-4}
MLPS = {(16, 32, 32, 4): 32, (16, 64, 64, 4): 32, (64, 64, 64, 10): 128, (784, 64, 10): 32}  # widths: batch size
METHODS = {
    "head (the default)": {},
    "head, multinomial weights": {"weights": "multinomial"},
    "influence, last layer": {"method": "influence"},
    "influence, all layers": {"method": "influence", "layers": "all"},
    "retrain": {"method": "retrain"},
}


def cell(values, form):
    return f"{mean(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def methods(data, cache, out):
    loader = DataLoader(TensorDataset(*load(data / "mnist_train.npz", 6000)), batch_size=32, shuffle=True)
    (x, y), (ood, _) = load(data / "mnist_test.npz"), load(data / "fashion_test.npz")
    models = [
        trained(lenet, loader, F.cross_entropy, seed=s, **RECIPE, cache=cache / f"lenet_{s}.pt") for s in range(5)
    ]
    results = {}
    for seed, model in enumerate(models[:3]):
        wrappers = {name: BootstrapWrapper(model, seed=seed, **options) for name, options in METHODS.items()}
        for name, wrapped in (wrappers | {"ensemble of 5": EnsembleWrapper(model, seed=seed)}).items():
            start = time.perf_counter()
            wrapped.fit(loader)
            seconds, known = time.perf_counter() - start, wrapped.predict(x)
            with torch.no_grad():
                nll = float(F.cross_entropy(known.logits, y) / F.cross_entropy(model(x), y))
            scores = {"nll": nll, "auroc": auroc(known.epistemic, wrapped.predict(ood).epistemic), "fit": seconds}
            results.setdefault(name, []).append(scores | {"passes": passes(wrapped, model, x[:128], 15)})
    ensemble = results["ensemble of 5"][0]["fit"]
    print_table(
        [
            {
                "method": name,
                "NLL ÷ bare": cell([run["nll"] for run in runs], ".2f"),
                "AUROC of epistemic": cell([run["auroc"] for run in runs], ".3f"),
                "fit, s": f"{runs[0]['fit']:.1f}",
                "fit ÷ the ensemble's": f"{runs[0]['fit'] / ensemble:.3f}",
                "call, in passes": f"{runs[0]['passes']:.1f}",
            }
            for name, runs in results.items()
        ]
    )
    listed = EnsembleWrapper(models)
    ensemble_auroc = auroc(listed.predict(x).epistemic, listed.predict(ood).epistemic)
    print(f"Five models trained by the model's own recipe, as an ensemble: AUROC {ensemble_auroc:.3f}\n")
    return results | {"ensemble by the model's recipe": ensemble_auroc}


def mlp(widths):
    layers = [part for pair in zip(widths, widths[1:], strict=False) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def plain_loop(widths, x, y, batch_size, members, epochs):
    """Train the members one by one, with no `DataLoader` and no checks, as fast as a loop can."""
    for _ in range(members):
        model = mlp(widths)
        optimiser = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
        for _ in range(epochs):
            for rows in torch.randperm(len(x)).split(batch_size):
                optimiser.zero_grad()
                F.cross_entropy(model(x[rows]), y[rows]).backward()
                optimiser.step()


def stacking(data, cache, out, members=20, epochs=10, rows=2000):
    table = []
    for widths, batch_size in MLPS.items():
        torch.manual_seed(0)
        model, x = mlp(widths), torch.randn(rows, widths[0])
        y = x[:, : widths[-1]].argmax(1)
        wrapped = BootstrapWrapper(model, method="retrain", n_members=members, epochs=epochs)
        listed = list(zip(x.split(batch_size), y.split(batch_size), strict=True))  # a list of batches is never stacked
        runs = {
            "stacked": lambda: wrapped.fit(x, y, batch_size=batch_size),  # noqa: B023
            "our loop": lambda: wrapped.fit(listed),  # noqa: B023
            "a plain loop": lambda: plain_loop(widths, x, y, batch_size, members, epochs),  # noqa: B023
        }
        times = {name: [] for name in runs}
        for name in list(runs) * 3:
            start = time.perf_counter()
            runs[name]()
            times[name].append(time.perf_counter() - start)
        stacked = median(times.pop("stacked"))
        ratios = {name: f"{median(seconds):.1f} s, {median(seconds) / stacked:.1f}×" for name, seconds in times.items()}
        table.append({"MLP": "-".join(map(str, widths)), "batch": batch_size, "stacked": f"{stacked:.2f} s", **ratios})
    print_table(table)
    return table


def flipped(data, cache, out):
    (x, y), (test, _) = load(data / "mnist_train.npz", 6000), load(data / "mnist_test.npz", 500)
    results = {}
    for seed in range(3):
        source = torch.Generator().manual_seed(seed)
        wrong = torch.randperm(len(y), generator=source) < len(y) // 20
        labels = (y + wrong * torch.randint(1, 10, y.shape, generator=source)) % 10
        loader = DataLoader(TensorDataset(x, labels), batch_size=32, shuffle=True)
        model = trained(lenet, loader, F.cross_entropy, seed=seed, **RECIPE, cache=cache / f"flipped_{seed}.pt")
        with torch.no_grad():
            rankings = {"training loss": (F.cross_entropy(model(x), labels, reduction="none")[None], None)}
        for layers in ("last", "all"):
            wrapped = BootstrapWrapper(model, method="influence", layers=layers, n_members=8, seed=seed).fit(x, labels)
            tops = top_attributions(wrapped, test, (x, labels), 10)[1]
            rankings[f"attribution, {layers}"] = attribute(wrapped, test, (x, labels)), tops
        for name, (scores, tops) in rankings.items():
            overall = scores.mean(0)
            tops = overall.topk(10).indices if tops is None else tops
            metrics = {
                "of each row's top 10": wrong[tops].float().mean(),
                "of the total score": overall[wrong].sum() / overall.sum(),
                "of the top 300 overall": wrong[overall.topk(int(wrong.sum())).indices].float().mean(),
                "AUROC": auroc(overall[~wrong], overall[wrong]),
            }
            results.setdefault(name, []).append({key: float(value) for key, value in metrics.items()})
    print("The share that is flipped. By chance it is 0.05.\n")
    print_table(
        [
            {"ranking": name} | {key: cell([run[key] for run in runs], ".3f") for key in runs[0]}
            for name, runs in results.items()
        ]
    )
    return results


if __name__ == "__main__":
    run_parts(__doc__, {"stacking": stacking, "flipped": flipped, "methods": methods})
