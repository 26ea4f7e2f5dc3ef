"""Measure how well seven scores tell corrupted CIFAR-10 images from clean ones, with the models of equation3.py."""

import torch
import torch.nn.functional as F
from common import finish, images, options_for, panels
from equation3 import SCALE, fitted, shown
from sklearn.metrics import roc_auc_score


def filtered(x, kernel):
    kernel = (kernel / kernel.sum()).expand(3, 1, -1, -1)
    return F.conv2d(F.pad(x, [kernel.shape[-1] // 2] * 4, mode="reflect"), kernel, groups=3)


def blurred(x, std):
    line = (-(torch.arange(-4.0, 5) / std).square() / 2).exp()
    return filtered(x, line.outer(line))


def streaked(x, length):
    return filtered(x, (length / 2 + 0.5 - torch.arange(-4.0, 5).abs()).clamp(0, 1).diag())


def pixelated(x, size):
    return F.interpolate(F.interpolate(x, size, mode="area"), x.shape[-1])


def foggy(x, depth):
    cloud = F.interpolate(torch.rand(len(x), 1, 4, 4), x.shape[-1], mode="bicubic")
    return (x + depth * cloud) / (1 + depth)


CORRUPTIONS = {  # each with its five strengths
    "Gaussian noise": (lambda x, s: x + s * torch.randn_like(x), [0.04, 0.06, 0.08, 0.1, 0.14]),
    "shot noise": (lambda x, s: torch.poisson(x * s) / s, [500, 250, 100, 50, 25]),
    "impulse noise": (
        lambda x, s: torch.rand_like(x).round().where(torch.rand_like(x) < s, x),
        [0.01, 0.02, 0.03, 0.05, 0.08],
    ),
    "speckle noise": (lambda x, s: x * (1 + s * torch.randn_like(x)), [0.06, 0.1, 0.15, 0.2, 0.3]),
    "Gaussian blur": (blurred, [0.4, 0.6, 0.8, 1.0, 1.4]),
    "motion blur": (streaked, [2, 3, 4, 6, 8]),
    "pixelation": (pixelated, [28, 24, 20, 16, 12]),
    "contrast": (lambda x, s: x.mean((2, 3), keepdim=True).lerp(x, s), [0.75, 0.5, 0.4, 0.3, 0.15]),
    "brightness": (lambda x, s: x + s, [0.05, 0.1, 0.15, 0.2, 0.3]),
    "fog": (foggy, [0.2, 0.5, 0.75, 1.0, 1.5]),
}


def scores(grid, plain, x):
    resampled, ensemble = grid.predict(x), plain.predict(x)
    return {
        "bootstrap information": resampled.epistemic,
        "its seeds part": resampled.components["seeds"],
        "its resampling part": resampled.components["resampling"],
        "ensemble information": ensemble.epistemic,
        "top softmax": -ensemble.logits.amax(1),
        "bootstrap entropy": resampled.total,
        "ensemble entropy": ensemble.total,
    }


def main():
    options = options_for(__file__, __doc__, **SCALE, rows=(2000, 10, 10000))
    x, wrappers = images(options, "cifar10_test", options.rows)[0], fitted(options)
    clean, is_corrupted = scores(*wrappers, shown(options, x)), [0] * len(x) + [1] * len(x)
    aurocs = torch.zeros(len(CORRUPTIONS), 5, len(clean))
    for row, (corrupt, strengths) in zip(aurocs, CORRUPTIONS.values(), strict=True):
        for severity, strength in enumerate(strengths):
            corrupted = scores(*wrappers, shown(options, corrupt(x, strength).clamp(0, 1)))
            row[severity] = torch.tensor(
                [roc_auc_score(is_corrupted, torch.cat([clean[n], corrupted[n]])) for n in clean]
            )
    by_score = dict(zip(clean, aurocs.mean(0).T.tolist(), strict=True))
    by_corruption = dict(zip(CORRUPTIONS, aurocs[..., 0].tolist(), strict=True))
    figure, axes = panels(2)
    titles = "mean over corruptions", "bootstrap information"
    for ax, curves, title in zip(axes, (by_score, by_corruption), titles, strict=True):
        for name, curve in curves.items():
            ax.plot(range(1, 6), curve, marker="o", markersize=3, label=name)
        ax.set(xlabel="severity", ylabel="AUROC", xticks=range(1, 6), title=title)
        ax.legend(fontsize=7)
    at_severity_5 = {
        name: dict(zip(clean, row[-1].tolist(), strict=True)) for name, row in zip(CORRUPTIONS, aurocs, strict=True)
    }
    finish(options, {"by_score": by_score, "by_corruption": by_corruption, "at_severity_5": at_severity_5}, figure)


if __name__ == "__main__":
    main()
