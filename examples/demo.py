"""Train on the digits 0 to 6, wrap the model, and see what notices 7, 8 and 9, or pixels that were not scaled."""

import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from capsa_like import BootstrapWrapper, DropoutWrapper, EnsembleWrapper, LaplaceWrapper, wrap

KNOWN, EPOCHS, LR, SHOWN = 7, 20, 3e-3, 8
PICTURE = Path("results/demo.png")


def train(loader):
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, KNOWN)
    )
    optimiser = torch.optim.Adam(model.parameters(), LR)
    for _ in range(EPOCHS):
        for x, y in loader:
            optimiser.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimiser.step()
    return model.eval()


def scores(logits, y):
    seen = y < KNOWN
    accuracy = (logits[seen].argmax(1) == y[seen]).float().mean()
    return f"{accuracy:>10.1%}{F.cross_entropy(logits[seen], y[seen]):>7.3f}"


def draw(outputs, x, y):
    figure = plt.figure(figsize=(12, 5.2), layout="constrained")
    figure.suptitle("Test digits by epistemic uncertainty, as true digit → prediction. Red: a digit never trained on.")
    sides = figure.subfigures(1, 2, wspace=0.06)
    for side, title, descending in zip(sides, ("most certain", "least certain"), (False, True), strict=True):
        side.suptitle(title, fontweight="bold")
        for (name, out), axes in zip(outputs.items(), side.subplots(len(outputs), SHOWN), strict=True):
            axes[0].set_ylabel(name)
            for row, axis in zip(out.epistemic.argsort(descending=descending), axes, strict=False):
                axis.imshow(x[row].view(8, 8), cmap="gray_r")
                colour = "black" if y[row] < KNOWN else "red"
                axis.set_title(f"{y[row]} → {out.prediction[row].argmax()}", color=colour, fontsize=10)
                axis.set(xticks=[], yticks=[])
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=90)


def main():
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    images, part = images.float() / 16, torch.rand(len(labels))
    in_test, in_training, held_out = part < 0.3, (part > 0.5) & (labels < KNOWN), (part >= 0.3) & (part <= 0.5)
    validation = images[held_out & (labels < KNOWN)], labels[held_out & (labels < KNOWN)]
    loader = DataLoader(TensorDataset(images[in_training], labels[in_training]), batch_size=32, shuffle=True)
    x, y = images[in_test], labels[in_test]
    unseen = y >= KNOWN
    model = train(loader)

    print(f"Trained on the digits 0 to {KNOWN - 1}. The others are unseen.\n")

    trusted = wrap(model).fit(loader, validation=validation, progress=False)
    print(trusted.summary(), end="\n\n")
    for name, rows in {"seen digits": x[~unseen], "unseen digits": x[unseen], "pixels × 16": 16 * x[~unseen]}.items():
        print(f"{name:<14}{(trusted(rows).novelty > 3).float().mean():>5.0%} have a novelty above 3")

    wrappers = {
        "Laplace": LaplaceWrapper(model),
        "bootstrap": BootstrapWrapper(model),
        "dropout": DropoutWrapper(model),
        "ensemble": EnsembleWrapper(model, epochs=EPOCHS, lr=LR),
    }
    print(f"\n{'':<10}{'on seen digits':>17}{'mean epistemic':>18}")
    print(f"{'':<10}{'accuracy':>10}{'NLL':>7}{'seen':>10}{'unseen':>8}{'AUROC':>8}{'fit, s':>8}")
    with torch.no_grad():
        print(f"{'the model':<10}{scores(model(x), y)}")
    outputs = {}
    for name, wrapped in wrappers.items():
        start = time.perf_counter()
        wrapped.fit(loader, progress=False)
        seconds = time.perf_counter() - start
        out = outputs[name] = wrapped(x)
        print(
            f"{name:<10}{scores(out.logits, y)}{out.epistemic[~unseen].mean():>10.3f}"
            f"{out.epistemic[unseen].mean():>8.3f}{roc_auc_score(unseen, out.epistemic):>8.3f}{seconds:>8.1f}"
        )
    draw(outputs, x, y)
    print("\nAUROC is how well epistemic tells unseen digits from seen ones: 0.5 is chance, and 1 is perfect.")
    print(f"The most and least certain inputs are in {PICTURE}.")


if __name__ == "__main__":
    main()
