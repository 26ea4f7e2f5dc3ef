"""Compare the bootstrap's mutual information with the exact posterior's, in logistic regression on generated data."""

import numpy as np
import torch
import torch.nn.functional as F
from common import finish, options_for, panels
from torch import nn

from capsa_like import BootstrapWrapper

SLOPE, INTERCEPT = 1.5, -0.5
NEW = torch.special.ndtri(torch.linspace(0.01, 0.99, 50, dtype=torch.float64))[:, None]  # quantiles of the feature


def exact(x, y):
    """Return the mutual information at `NEW` under N(0, 1) priors, by quadrature on an adaptive grid."""
    centre, std = torch.zeros(2, dtype=torch.float64), torch.ones(2, dtype=torch.float64)
    for _ in range(8):
        offsets = torch.linspace(-6, 6, 41, dtype=torch.float64)
        grid = centre + std * torch.cartesian_prod(offsets, offsets)
        fit = F.logsigmoid((2 * y - 1) * (x * grid[:, 0] + grid[:, 1])).sum(0)
        posterior = (fit - grid.square().sum(1) / 2).softmax(0)
        centre = posterior @ grid
        std = (posterior @ (grid - centre).square()).sqrt().maximum(std / 4)
    p = (NEW * grid[:, 0] + grid[:, 1]).sigmoid()
    mean, entropies = (torch.special.entr(q) + torch.special.entr(1 - q) for q in (p @ posterior, p))
    return mean - entropies @ posterior


def main():
    options = options_for(__file__, __doc__, members=(1000, 20, 100), repeats=(10, 1, 1), largest=(10000, 300, 10000))
    sizes = np.geomspace(100, options.largest, 5).round().astype(int).tolist()
    curves = torch.zeros(len(sizes), options.repeats, 2, len(NEW), dtype=torch.float64)
    for row, n in zip(curves, sizes, strict=True):
        for repeat in range(options.repeats):
            x = torch.randn(n, 1, dtype=torch.float64)
            y = (SLOPE * x + INTERCEPT).sigmoid().bernoulli()
            model = nn.Linear(1, 1).double().to(options.device)
            wrapped = BootstrapWrapper(model, n_members=options.members, prior_precision=0, seed=repeat, task="binary")
            row[repeat] = torch.stack([exact(x, y), wrapped.fit(x, y).predict(NEW).epistemic[:, 0]])
    means = curves.mean(3)
    ratios, (figure, (left, right)) = means[..., 1] / means[..., 0], panels(2)
    slopes = np.polyfit(np.log(sizes), means.mean(1).log().numpy(), 1)[0]
    for number, (name, style) in enumerate({"exact posterior": "-", "bootstrap": "o"}.items()):
        left.plot(NEW[:, 0], curves[-1, 0, number], style, markersize=3, label=name)
        right.loglog(sizes, means[..., number].mean(1), style, label=name)
    left.set(xlabel="x", ylabel="mutual information, nats", title=f"one data set of {sizes[-1]:,}")
    right.set(xlabel="n", ylabel="mean mutual information, nats", title=f"slopes {slopes[0]:.2f} and {slopes[1]:.2f}")
    right.legend()
    results = {
        str(n): {"ratio": ratio.mean(), "least": ratio.min(), "most": ratio.max()}
        for n, ratio in zip(sizes, ratios, strict=True)
    }
    worst = (curves[-1, :, 1] / curves[-1, :, 0] - 1).abs().max()
    finish(options, results | {"slope_exact": slopes[0], "slope_bootstrap": slopes[1], "worst_point": worst}, figure)


if __name__ == "__main__":
    main()
