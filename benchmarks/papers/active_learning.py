"""Run active learning on MNIST from 20 labels. Each wrapper chooses rows, and one fixed recipe scores them."""

import functools
import json
import math

import torch
from common import adam, cache, finish, images, options_for, panels
from torch import nn

from capsa_like import BootstrapWrapper, DropoutWrapper, EnsembleWrapper, LaplaceWrapper, acquire

BATCH = 32
LR = {"cnn": 2e-3, "mlp": 1e-2}
FIRST_LABELS = 20
METHODS = "bootstrap,ensemble,dropout,Laplace,head"
SCALE = {
    "model": ("cnn",) * 3,  # or "mlp", on 14×14 pixels, which is ten times faster
    "methods": (METHODS,) * 3,
    "seed": (10, 10, 10),  # The first repeat has this seed. The default strategy was chosen on seeds 0 to 4.
    "repeats": (5, 2, 10),
    "labels": (320, 25, 320),
    "round": (20, 5, 1),
    "pool": (5000, 60, 40000),
    "steps": (200, 2, 1000),
    "strategy": ("default", "default", "bald"),
    "members": (5, 2, 5),
    "init": ("fresh",) * 3,
    "recipe": ("model",) * 3,  # members train as the model does, or as `fit` finds best if "automatic"
}


def digits(options, name):
    x, y = images(options, name)
    return nn.functional.avg_pool2d(x, 2).flatten(1) if options.model == "mlp" else x, y


def network(name):
    if name == "mlp":
        return nn.Sequential(nn.Linear(196, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 10))
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 5, 2), nn.ReLU(), nn.Conv2d(16, 32, 5, 2), nn.ReLU(), nn.Flatten(), nn.Dropout(0.5)),
        *(nn.Linear(512, 64), nn.ReLU(), nn.Dropout(0.5), nn.Linear(64, 10)),
    ).to(memory_format=torch.channels_last)


def epochs_for(steps, rows):
    return math.ceil(steps / math.ceil(rows / BATCH))


def trained(options, x, y, seed, steps):
    torch.manual_seed(seed)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), BATCH, shuffle=True)
    return adam(epochs_for(steps, len(x)), LR[options.model])(network(options.model).to(options.device), loader)


@torch.no_grad()
def accuracy(options, model, test, answers):
    predicted = torch.cat([model(rows.to(options.device)).argmax(1).cpu() for rows in test.split(250)])
    return (predicted == answers).float().mean().item()


def wrapper(options, name, rows):
    training = {"n_members": options.members, "init": options.init}
    if options.recipe != "automatic":
        training |= {"epochs": epochs_for(options.steps, rows), "lr": LR[options.model]}
    return {
        "bootstrap": functools.partial(BootstrapWrapper, method="retrain", **training),
        "ensemble": functools.partial(EnsembleWrapper, **training),
        "dropout": DropoutWrapper,
        "Laplace": LaplaceWrapper,
        "head": BootstrapWrapper,
    }[name]


def run(options, name, repeat, pool, labels, test, answers):
    """Return the rows in the order that they were labelled, and the test accuracy after each round."""
    order = torch.randperm(len(pool), generator=torch.Generator().manual_seed(repeat))
    known, accuracies = torch.cat([order[labels[order] == digit][: FIRST_LABELS // 10] for digit in range(10)]), []
    strategy = {} if options.strategy == "default" else {"strategy": options.strategy}
    while True:
        seed, x, y = 1000 * repeat + len(accuracies), pool[known], labels[known]
        model = trained(options, x, y, seed, options.steps)
        accuracies.append(accuracy(options, model, test, answers))
        if len(known) >= options.labels:
            return {"rows": known.tolist(), "accuracies": accuracies}
        left = order[~torch.isin(order, known)][: options.pool]
        if name == "random":
            chosen = left[: options.round]
        else:
            wrapped = wrapper(options, name, len(x))(model, seed=seed).fit(x, y, batch_size=BATCH, progress=False)
            chosen = left[acquire(wrapped, pool[left], options.round, batch_size=250, **strategy)]
        known = torch.cat([known, chosen])


def cached_run(options, name, repeat, data):
    keys = ["model", "labels", "round", "pool", "steps"] + ["strategy", "members", "init", "recipe"] * (
        name != "random"
    )
    path = cache(options, "active", name, repeat, *(options.scale[key] for key in keys))
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(run(options, name, repeat, *data)))
    return json.loads(path.read_text())


def measures(runs, labels):
    """Return each repeat's measures. `commonest` is the share of the commonest digit in 20 consecutive labels."""
    curves, rows = (torch.tensor([run[key] for run in runs]) for key in ("accuracies", "rows"))
    groups = labels[rows[:, FIRST_LABELS:]].split(20, 1)
    commonest = torch.stack([nn.functional.one_hot(group).float().mean(1).amax(1) for group in groups]).mean(0)
    return {"final": curves[:, -1], "mean_over_rounds": curves.mean(1), "commonest": commonest}


def standard_error(values):
    return values.std(0) / math.sqrt(len(values))


def summary(values, random):
    """Return the mean and the gain over random. All methods start a repeat alike, so the gains are paired."""
    gains = values - random
    statistics = {"mean": values.mean(), "error": standard_error(values)}
    return statistics | {"gain": gains.mean(), "gain_error": standard_error(gains)}


def main():
    options = options_for(__file__, __doc__, **SCALE)
    if unknown := set(options.methods.split(",")) - set(METHODS.split(",")):
        raise SystemExit(f"There is no method {min(unknown)!r}. Use some of {METHODS}.")
    if options.model not in LR:
        raise SystemExit(f"There is no model {options.model!r}. Use cnn or mlp.")
    data, results, (figure, axes) = (*digits(options, "mnist_train"), *digits(options, "mnist_test")), {}, panels(2)
    repeats = range(options.seed, options.seed + options.repeats)
    names = ["random", *options.methods.split(",")]
    runs = {name: [cached_run(options, name, repeat, data) for repeat in repeats] for name in names}
    curves = {name: torch.tensor([run["accuracies"] for run in repeats]) for name, repeats in runs.items()}
    counts = FIRST_LABELS + options.round * torch.arange(curves["random"].shape[1])
    random = measures(runs["random"], data[1])
    for name, method_runs in runs.items():
        results[name] = {key: summary(values, random[key]) for key, values in measures(method_runs, data[1]).items()}
        style = {"color": "black", "linestyle": "--"} if name == "random" else {}
        for ax, values in zip(axes, (curves[name], curves[name] - curves["random"]), strict=True):
            mean, error = values.mean(0), standard_error(values)
            (line,) = ax.plot(counts, mean, label=name, **style)
            ax.fill_between(counts, mean - error, mean + error, color=line.get_color(), alpha=0.15, linewidth=0)
    axes[0].set(xlabel="labels", ylabel="test accuracy, ± one standard error")
    axes[1].set(xlabel="labels", ylabel="gain over random")
    axes[0].legend()
    finish(options, results, figure)
    for name, summaries in results.items():
        cell = "{key} {mean:.3f} ± {error:.3f} ({gain:+.3f} ± {gain_error:.3f})"
        print(f"{name:10}", *(cell.format(key=key, **values) for key, values in summaries.items()), sep="  ")


if __name__ == "__main__":
    main()
