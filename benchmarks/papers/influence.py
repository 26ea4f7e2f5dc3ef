"""Compare the influence bootstrap on LeNet-5's last two dense layers with dropout and with real refits."""

import torch
from common import adam, agreement, cache, cached, finish, images, options_for, panels
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from capsa_like import BootstrapWrapper, DropoutWrapper, evaluate


def lenet():
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(400, 120), nn.ReLU(), nn.Dropout(0.5)),
        *(nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def main():
    options = options_for(
        __file__, __doc__, members=(100, 4, 100), epochs=(10, 1, 10), curvature=("kfac", "kfac", "full")
    )
    (x, y), (test, answers) = images(options, "mnist_train", 6000), images(options, "mnist_test")
    loader, train = DataLoader(TensorDataset(x, y), 32, shuffle=True), adam(options.epochs, weight_decay=1e-4)
    model = cached(lenet().to(options.device), cache(options, "influence", options.epochs), lambda m: train(m, loader))
    shared = {"n_members": options.members, "weights": "multinomial"}
    steps = shared | {"method": "influence", "layers": ["10", "12"], "curvature": options.curvature}
    outs = {
        "dropout": DropoutWrapper(model).predict(test),
        "influence, published prior": BootstrapWrapper(model, prior_precision=1e-5 * len(x), **steps)
        .fit(x, y)
        .predict(test),
        "influence, automatic prior": BootstrapWrapper(model, **steps).fit(x, y).predict(test),
    }
    with torch.no_grad():  # The refits train the same two layers further, under the same example weights.
        features, new = (model[:10](rows.to(options.device)) for rows in (x, test))
    folder = cache(options, "influence", options.epochs, "refits")
    training = {"method": "retrain", "init": "trained", "epochs": options.epochs, "checkpoint_dir": folder}
    outs["refits"] = BootstrapWrapper(model[10:], **training, **shared).fit(features, y).predict(new)
    results = {name: evaluate(out, answers) | {"epistemic": out.epistemic.mean()} for name, out in outs.items()}
    figure, axes = panels(2, 2)
    for row, name in zip(axes, ["influence, published prior", "influence, automatic prior"], strict=True):
        for ax, other in zip(row, ["dropout", "refits"], strict=True):
            results[name][other] = agreement(ax, outs[other].epistemic, outs[name].epistemic, (other, name))
    finish(options, results, figure)


if __name__ == "__main__":
    main()
