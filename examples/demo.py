"""Train on the digits 0 to 6, wrap the model, and score ambiguous and of out-of-distribution images."""

import time
from pathlib import Path

import matplotlib.pyplot as plt
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from capsa_like import BootstrapWrapper, DropoutWrapper, EnsembleWrapper, LaplaceWrapper, plot_bands, wrap

KNOWN, EPOCHS, LR = 7, 20, 3e-3
NUMBERS = {  # what each means, and the colour and the full length of its bars
    "aleatoric": ("noise in the data:\nseveral labels fit", "#8fc1e3", 1.0),
    "epistemic": ("what the model\nhas not learnt", "#0072b2", 0.1),
    "novelty": ("unlike the training\ndata, if above 3", "#d62728", 6.0),
}
PICTURE = Path("results/demo.png")


def train(model, batches, loss, epochs):
    optimiser = torch.optim.Adam(model.parameters(), LR)
    for _ in range(epochs):
        for x, y in batches:
            optimiser.zero_grad()
            loss(model(x), y).backward()
            optimiser.step()
    model.eval()


def scores(logits, y):
    seen = y < KNOWN
    accuracy = (logits[seen].argmax(1) == y[seen]).float().mean()
    return f"{accuracy:>10.1%}{F.cross_entropy(logits[seen], y[seen]):>7.3f}"


def regression_with_a_gap():
    """The training points, a grid along x, and the result on that grid."""
    x = (1.25 + 1.75 * torch.rand(180, 1)) * torch.tensor([[1], [-1]]).repeat(90, 1)
    y = torch.sin(1.5 * x) + 0.1 * torch.randn(180, 1)
    seen, grid = (x[:120], y[:120]), torch.linspace(-3, 3, 200)[:, None]
    model = nn.Sequential(nn.Linear(1, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    train(model, [seen], F.mse_loss, epochs=200)
    return seen, grid, wrap(model).fit(*seen, validation=(x[120:], y[120:]), progress=False)(grid)


def blends(x, y, count):
    """Images that are half a 3 and half a 5, each with one of those labels at random."""
    three, five = (x[y == digit][torch.randint((y == digit).sum(), (count,))] for digit in (3, 5))
    return (three + five) / 2, 3 + 2 * torch.randint(2, (count,))


def known_and_blends(x, y):
    more_x, more_y = blends(x, y, len(y) // 10)
    return torch.cat([x[y < KNOWN], more_x]), torch.cat([y[y < KNOWN], more_y])


def kinds_of_images(x, y):
    return {
        ("Ordinary", "a digit from 0 to 6"): x[y < KNOWN],
        ("Ambiguous", "half a 3 and half a 5"): blends(x, y, 200)[0],
        ("New class", "a 7, an 8 or a 9"): x[y >= KNOWN],
        ("Corrupted", "scrambled pixels"): x[y < KNOWN][:, torch.randperm(64)],
    }


def typical(out):
    """The row whose ranks in the three numbers are nearest to the middle."""
    ranks = torch.stack([getattr(out, name).argsort().argsort() for name in NUMBERS])
    return (ranks - (len(out) - 1) / 2).square().sum(0).argmin()


def draw_regression(panel, seen, grid, out):
    panel.suptitle("A regression: unsure where it had no data", fontweight="bold")
    ax = plot_bands(grid, out, train=seen, ax=panel.subplots())
    ax.plot(grid, torch.sin(1.5 * grid), color="black", linestyle=":", linewidth=1)
    names = [
        "prediction",
        "95% interval: aleatoric + epistemic",
        "epistemic alone",
        "training points",
        "the true curve",
    ]
    ax.legend([ax.lines[0], *ax.collections, ax.lines[1]], names, loc="upper left", frameon=False, fontsize=11)
    ax.set(ylabel="y", xlim=(-3, 3), ylim=(-2.4, 5.2), yticks=[-2, -1, 0, 1, 2])
    ax.spines[["top", "right"]].set_visible(False)


def draw_images(panel, wrapped, kinds):
    panel.suptitle("A classifier: three numbers say when it is unsure, and why", fontweight="bold")
    panel.supxlabel(
        "Trained on the digits 0 to 6, and on blends of 3 and 5 with either label. Each column has its own scale.\n"
        "Each test image is the one of its kind that ranks nearest to the median in all three numbers.",
        size=10,
        color="0.35",
    )
    table = panel.subplots(len(kinds), 4, width_ratios=[0.6, 1, 1, 1])
    for ((kind, how), images), (picture, *cells) in zip(kinds.items(), table, strict=True):
        row = typical(out := wrapped(images))
        chance, digit = out.prediction[row].max(0)
        picture.imshow(images[row].view(8, 8), cmap="gray_r", vmin=0, vmax=1)
        picture.set(xticks=[], yticks=[])
        place = {"xy": (-0.1, 0.58), "xycoords": "axes fraction", "ha": "right"}
        picture.annotate(kind, **place, va="bottom", fontweight="bold")
        picture.annotate(f"{how}\npredicts {digit}, at {chance:.0%}", **place, va="top", size=11)
        for (name, (_, colour, longest)), ax in zip(NUMBERS.items(), cells, strict=True):
            value = float(getattr(out, name)[row])
            text = f"{value:.3f}" if name == "epistemic" else f"{value:.2f}" if value < 100 else f"{value:,.0f}"
            ax.barh(0, longest, 0.36, color="0.94")
            ax.barh(0, min(value, longest), 0.36, color=colour)
            ax.text(0, 0.21, text + " (off the scale)" * (value > longest), va="bottom")
            ax.set(xlim=(0, 1.08 * longest), ylim=(-0.4, 0.6))
            ax.set_axis_off()
        cells[-1].vlines(3, -0.24, 0.18, color="black", linewidth=1.2)
    for (name, (meaning, *_)), ax in zip(NUMBERS.items(), table[0, 1:], strict=True):
        ax.set_title(f"$\\bf{{{name}}}$\n{meaning}", size=11, loc="left")


def draw(wrapped, x, y):
    plt.rcParams["font.size"] = 12
    figure = plt.figure(figsize=(13, 5.6), layout="constrained")
    figure.get_layout_engine().set(w_pad=0.08, h_pad=0.06)
    left, right = figure.subfigures(1, 2, wspace=0.04, width_ratios=[2, 3])
    draw_regression(left, *regression_with_a_gap())
    draw_images(right, wrapped, kinds_of_images(x, y))
    PICTURE.parent.mkdir(exist_ok=True)
    figure.savefig(PICTURE, dpi=105)


def main():
    torch.manual_seed(0)
    images, labels = (torch.tensor(array) for array in load_digits(return_X_y=True))
    images, part = images.float() / 16, torch.rand(len(labels))
    in_test, in_training, held_out = part < 0.3, part > 0.5, (part >= 0.3) & (part <= 0.5)
    training, validation = (known_and_blends(images[rows], labels[rows]) for rows in (in_training, held_out))
    loader = DataLoader(TensorDataset(*training), batch_size=64, shuffle=True)
    x, y = images[in_test], labels[in_test]
    unseen = y >= KNOWN
    model = nn.Sequential(
        nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.2), nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, KNOWN)
    )
    train(model, loader, F.cross_entropy, EPOCHS)

    print(f"Trained on the digits 0 to {KNOWN - 1}, and on blends of 3 and 5. The other digits are unseen.\n")

    trusted = wrap(model).fit(loader, validation=validation, progress=False)
    print(trusted.summary(), end="\n\n")
    for name, rows in {"seen digits": x[~unseen], "unseen digits": x[unseen], "pixels × 16": 16 * x[~unseen]}.items():
        print(f"{name:<14}{(trusted(rows).novelty > 3).float().mean():>5.0%} have a novelty above 3")

    draw(trusted, x, y)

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
    for name, wrapped in wrappers.items():
        start = time.perf_counter()
        wrapped.fit(loader, progress=False)
        seconds = time.perf_counter() - start
        out = wrapped(x)
        print(
            f"{name:<10}{scores(out.logits, y)}{out.epistemic[~unseen].mean():>10.3f}"
            f"{out.epistemic[unseen].mean():>8.3f}{roc_auc_score(unseen, out.epistemic):>8.3f}{seconds:>8.1f}"
        )
    print("\nAUROC is how well epistemic tells unseen digits from seen ones: 0.5 is chance, and 1 is perfect.")
    print(f"{PICTURE} shows what wrap says of a regression, and of four kinds of image.")


if __name__ == "__main__":
    main()
