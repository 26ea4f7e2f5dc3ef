"""Active learning on MNIST from 20 labels. Each wrapper chooses rows, and one fixed recipe turns them into a score."""

import functools
import json
import math

import torch
from common import adam, cache, finish, images, options_for, panels
from torch import nn

from capsa_like import BootstrapWrapper, DropoutWrapper, EnsembleWrapper, LaplaceWrapper, acquire

BATCH = 32


def network():
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 5, 2), nn.ReLU(), nn.Flatten(), nn.Dropout(0.5)),
        *(nn.Linear(512, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 10)),
    )


def run(options, name, repeat, pool, labels, test, answers):
    """The test accuracy after each round."""
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(repeat))
    known, accuracies = torch.cat([order[labels[order] == digit][:2] for digit in range(10)]), []
    for number in range(options.rounds + 1):
        seed, x, y = 1000 * repeat + number, pool[known], labels[known]
        epochs = math.ceil(options.steps / math.ceil(len(x) / BATCH))
        torch.manual_seed(seed)
        loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), BATCH, shuffle=True)
        model = adam(epochs, lr=2e-3)(network().to(options.device), loader)
        with torch.no_grad():
            accuracies.append((model(test.to(options.device)).argmax(1).cpu() == answers).float().mean().item())
        if number == options.rounds:
            return accuracies
        left = order[~torch.isin(order, known)][: options.pool]
        if name == "random":
            chosen = left[: options.round]
        else:
            wrapped = wrappers(epochs)[name](model, seed=seed).fit(x, y, batch_size=BATCH, progress=False)
            chosen = left[acquire(wrapped, pool[left], options.round, options.strategy, batch_size=500)]
        known = torch.cat([known, chosen])


def wrappers(epochs):
    training = {"epochs": epochs, "lr": 2e-3}
    return {
        "bootstrap": functools.partial(BootstrapWrapper, method="retrain", **training),
        "ensemble": functools.partial(EnsembleWrapper, **training),
        "dropout": DropoutWrapper,
        "Laplace": LaplaceWrapper,
        "head bootstrap": BootstrapWrapper,
    }


def main():
    scale = {"repeats": (3, 1, 10), "rounds": (15, 1, 300), "round": (20, 5, 1), "pool": (5000, 60, 40000)}
    options = options_for(__file__, __doc__, **scale, steps=(200, 2, 1000), strategy=("bald",) * 3)
    data, results, (figure, ax) = (*images(options, "mnist_train"), *images(options, "mnist_test")), {}, panels(1)
    counts = [20 + options.round * number for number in range(options.rounds + 1)]
    for name in ["random", *wrappers(0)]:
        curves = []
        for repeat in range(options.repeats):
            path = cache(options, "active", name, repeat, *list(options.scale.values())[1:])
            if not path.exists():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_text(json.dumps(run(options, name, repeat, *data)))
            curves.append(json.loads(path.read_text()))
        curves = torch.tensor(curves)
        results[name] = {"final": curves[:, -1].tolist(), "mean_over_rounds": curves.mean(1).tolist()}
        ax.plot(counts, curves.mean(0), label=name, **{"color": "black", "linestyle": "--"} if name == "random" else {})
    ax.set(xlabel="labels", ylabel="test accuracy")
    ax.legend()
    finish(options, results, figure)


if __name__ == "__main__":
    main()
