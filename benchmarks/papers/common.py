"""The reproductions share this command line, data, models, correlations, and way of writing results."""

import argparse
import json
import time
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
import torch.nn.functional as F
from scipy import stats
from torch import nn


def options_for(script, description, **scale):
    """Parse the command line. Each of `scale` is an option, as (default, value under --quick, published value)."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, help="the folder of data sets")
    parser.add_argument("--quick", action="store_true", help="a tiny run, on generated data unless --data is given")
    parser.add_argument("--published", action="store_true", help="the published sizes, for a GPU")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for JSON, figures and trained models")
    for name, (default, _, published) in scale.items():
        parser.add_argument(f"--{name}", type=type(default), help=f"{default} by default, {published} if --published")
    options = parser.parse_args()
    if options.data is not None and not options.data.is_dir():
        parser.error(f"{options.data} is not a folder. docs/benchmarks/index.md says what belongs in it.")
    for name, values in scale.items():
        if getattr(options, name) is None:
            setattr(options, name, values[1 if options.quick else 2 if options.published else 0])
    options.name, options.start = Path(script).stem + "_quick" * options.quick, time.perf_counter()
    options.scale = {name: getattr(options, name) for name in scale}
    options.out.mkdir(parents=True, exist_ok=True)
    if options.quick:
        warnings.filterwarnings("ignore", ".*(clearly worse|overshoot)")
    torch.manual_seed(0)
    return options


def cache(options, *name):
    """Return the path at which a trained model, or a wrapper's members, are cached."""
    generated = ["generated"] * (options.data is None) + ["quick"] * options.quick
    return options.out / "models" / "_".join(map(str, [*generated, *name]))


def data_folder(options):
    if options.data is None and not options.quick:
        raise SystemExit("Pass --data with the folder of data sets, or --quick to run on generated data.")
    return options.data


def images(options, name, rows=None):
    """Return images as floats from 0 to 1, channels first, and their labels."""
    if data_folder(options) is None:
        shape, count = (3, 32, 32) if name.startswith("cifar") else (1, 28, 28), min(rows or 330, 330)
        classes = torch.rand(10, *shape, generator=torch.Generator().manual_seed(0))
        y = torch.arange(count) % 10
        return (classes[y] + torch.rand(count, *shape, generator=torch.Generator().manual_seed(len(name)))) / 2, y
    with np.load(options.data / f"{name}.npz") as data:
        x, y = torch.from_numpy(data["x"][:rows]), torch.from_numpy(data["y"][:rows])
    return (x.permute(0, 3, 1, 2).contiguous() if x.ndim == 4 else x[:, None]) / 255, y


def adam(epochs, lr=1e-3, weight_decay=0.0):
    """Return a training function, for a model or for `train_fn`."""

    def train(model, loader):
        device = next(model.train().parameters()).device
        optimiser = torch.optim.Adam(model.parameters(), lr, weight_decay=weight_decay, fused=True)
        for _ in range(epochs):
            for x, y in loader:
                optimiser.zero_grad()
                F.cross_entropy(model(x.to(device)), y.to(device)).backward()
                optimiser.step()
        return model.eval()

    return train


def cached(model, path, train):
    """Train the model with `train(model)`, unless `path` already holds its weights, and return it."""
    path = path.with_name(f"{path.name}.pt")
    if not path.exists():
        train(model)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    model.load_state_dict(torch.load(path, map_location="cpu"))
    return model.eval()


class _Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        self.main = nn.Sequential(*_normed(inputs, outputs, 3, stride), nn.ReLU(), *_normed(outputs, outputs, 3, 1))
        self.skip = nn.Identity() if stride == 1 else nn.Sequential(*_normed(inputs, outputs, 1, stride))

    def forward(self, x):
        return (self.main(x) + self.skip(x)).relu()


def _normed(inputs, outputs, kernel, stride):
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs)


def network(name, channels):
    """Build "mlp" for 28×28 digits, "pooled_mlp" for 8×8 images, a small "cnn", or "resnet18" with a 3×3 stem."""
    if name == "mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, 10))
    if name == "pooled_mlp":
        return nn.Sequential(nn.Flatten(), nn.Linear(64 * channels, 64), nn.ReLU(), nn.Linear(64, 10))
    if name == "cnn":
        layers = [part for pair in ((channels, 32), (32, 48), (48, 64)) for part in (*_normed(*pair, 3, 2), nn.ReLU())]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 10))
    if name != "resnet18":
        raise SystemExit(f"There is no model {name!r}. Use mlp, pooled_mlp, cnn or resnet18.")
    widths = [64, 64, 64, 128, 128, 256, 256, 512, 512]
    blocks = [_Residual(a, b, b // a) for a, b in zip(widths, widths[1:], strict=False)]
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 10)
    return nn.Sequential(*_normed(channels, 64, 3, 1), nn.ReLU(), *blocks, *head)


@torch.no_grad()
def samples(wrapped, x, device):
    return torch.cat([wrapped.sample(rows.to(device)).cpu() for rows in x.split(500)], -2)


def agreement(ax, reference, estimate, names):
    """Plot two positive scores of the same rows, and return their correlations and the ratio of their means."""
    reference, estimate = reference.double().numpy(), estimate.double().numpy()
    metrics = {
        "pearson": stats.pearsonr(reference, estimate).statistic,
        "spearman": stats.spearmanr(reference, estimate).statistic,
        "ratio": estimate.mean() / reference.mean(),
    }
    ax.scatter(reference, estimate, s=3, alpha=0.3, linewidths=0)
    ends = max(np.quantile([reference, estimate], 0.005), 1e-12), 1.5 * max(reference.max(), estimate.max(), 1e-12)
    ax.plot(ends, ends, color="grey", linestyle="--", linewidth=1)
    ax.set(xscale="log", yscale="log", xlim=ends, ylim=ends, xlabel=names[0], ylabel=names[1])
    ax.tick_params(which="minor", labelbottom=False, labelleft=False)
    ax.set_title(f"Spearman {metrics['spearman']:.2f}, ratio {metrics['ratio']:.2g}", fontsize=10)
    return metrics


def panels(columns, rows=1):
    return plt.subplots(rows, columns, figsize=(4 * columns, 3.5 * rows), layout="constrained")


def finish(options, results, figure):
    facts = {"options": options.scale, "device": options.device, "seconds": time.perf_counter() - options.start}
    text = json.dumps(results | facts, indent=1, default=float)
    (options.out / f"{options.name}.json").write_text(text)
    figure.savefig(options.out / f"{options.name}.png", dpi=80)
    plt.close(figure)
    print(text)
