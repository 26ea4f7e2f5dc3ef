"""Reproduce equation 3 on CIFAR-10: `epistemic` from resampling and from seeds, beside a plain ensemble's."""

import torch
from common import agreement, cache, finish, images, network, options_for, panels, samples
from scipy import stats

from capsa_like import BootstrapWrapper, EnsembleWrapper, decompose, evaluate

SOURCES = "resampling", "seeds"
SUBSETS = 20
SCALE = {
    "model": ("cnn", "cnn", "resnet18"),
    "resamplings": (4, 4, 10),
    "seeds": (4, 2, 10),
    "members": (8, 4, 10),
    "epochs": (15, 1, 15),
}


def shown(options, x):
    """Return images as the model takes them. "pooled_mlp" is small enough to train the published numbers of members."""
    return torch.nn.functional.avg_pool2d(x, 4) if options.model == "pooled_mlp" else x


def fitted(options):
    """Return the grid of resamplings × seeds and the plain ensemble, both fitted. Their members are cached."""
    (x, y), model = images(options, "cifar10_train"), network(options.model, 3).to(options.device)

    def ensemble(name, count):
        folder = cache(options, "cifar", name, options.model, options.epochs)
        return EnsembleWrapper(model, n_members=count, epochs=options.epochs, checkpoint_dir=folder)

    grid = BootstrapWrapper(ensemble("grid", options.seeds), method="retrain", n_members=options.resamplings)
    return grid.fit(shown(options, x), y), ensemble("plain", options.members).fit(shown(options, x), y)


def seeds_part(draws):
    return decompose(draws, sources=SOURCES).components["seeds"]


def random_members(draws, *counts):
    """Select `counts[level]` members at random on each level of the draws."""
    for level, count in enumerate(counts):
        draws = draws.index_select(level, torch.randperm(draws.shape[level])[:count])
    return draws


def spearman(pairs):
    """Return the mean Spearman correlation over pairs of scores."""
    return sum(stats.spearmanr(*pair).statistic for pair in pairs) / SUBSETS


def growth(grid, plain):
    """Return the rank correlation of "seeds" with the plain ensemble, by the sizes of the grid and the ensemble."""
    sides = sorted({min(side, len(grid)) for side in (2, 4, 6, len(grid))})
    sizes = sorted({min(size, len(plain)) for size in (2, 4, 8, 10, 20, len(plain))})
    scores = {size: [decompose(random_members(plain, size)).epistemic for _ in range(SUBSETS)] for size in sizes}
    correlations = {}
    for side in sides:
        parts = [seeds_part(random_members(grid, side, side)) for _ in range(SUBSETS)]
        row = {size: spearman(zip(parts, epistemics, strict=True)) for size, epistemics in scores.items()}
        correlations[f"{side} x {min(side, grid.shape[1])}"] = row
    return correlations


def split_half(score, draws):
    """Return the rank correlation between a score's values on two halves of the first level."""
    return spearman(map(score, random_members(draws, len(draws)).chunk(2)) for _ in range(SUBSETS))


def main():
    options = options_for(__file__, __doc__, **SCALE)
    x, y = images(options, "cifar10_test")
    draws, members = (samples(wrapped, shown(options, x), options.device) for wrapped in fitted(options))
    grid, plain = decompose(draws, sources=SOURCES), decompose(members)
    parts, corrected, (figure, (left, middle, right)) = grid.components, grid.corrected_components, panels(3)
    results = {
        "seeds_against_ensemble": agreement(left, plain.epistemic, parts["seeds"], ("plain ensemble", "seeds")),
        "resampling_against_seeds": agreement(middle, parts["seeds"], parts["resampling"], ("seeds", "resampling")),
        "seeds_over_resampling": parts["seeds"].mean() / parts["resampling"].mean(),
        "seeds_over_resampling_corrected": corrected["seeds"].mean() / corrected["resampling"].mean(),
        "plain": {name: part.mean() for name, part in parts.items()},
        "corrected": {name: part.mean() for name, part in corrected.items()},
        "accuracy": {"grid": evaluate(grid, y)["accuracy"], "ensemble": evaluate(plain, y)["accuracy"]},
        "growth": growth(draws, members),
        "split_half": {
            "seeds": split_half(seeds_part, draws),
            "ensemble": split_half(lambda half: decompose(half).epistemic, members),
        },
    }
    for name, row in results["growth"].items():
        right.plot(list(row), list(row.values()), marker="o", markersize=3, label=name)
    right.set(xlabel="members of the plain ensemble", ylabel="Spearman with seeds")
    right.legend(title="resamplings x seeds")
    finish(options, results, figure)


if __name__ == "__main__":
    main()
