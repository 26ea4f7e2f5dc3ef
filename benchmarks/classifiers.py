"""Build seven trained classifiers, each with training, test and out-of-distribution (OOD) rows."""

import csv
import functools
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from images import lenet, load
from shared import trained
from sklearn.datasets import load_digits
from torch import nn
from transformers import AutoModel, AutoTokenizer


class Problem(NamedTuple):
    model: nn.Module
    train: tuple[torch.Tensor, torch.Tensor]
    test: tuple[torch.Tensor, torch.Tensor]
    ood: torch.Tensor


class Shuffled:
    """An iterable of shuffled batches, without a DataLoader's cost for each row."""

    def __init__(self, rows, size):
        self.rows, self.size = rows, size

    def __iter__(self):
        x, y = self.rows
        return ((x[indices], y[indices]) for indices in torch.randperm(len(y)).split(self.size))


def problem(build, train, test, ood, cache, batch=64, **recipe):
    model = trained(build, Shuffled(train, batch), F.cross_entropy, seed=0, cache=cache, **recipe)
    return Problem(model, train, test, ood)


def mlp(*widths):
    layers = [layer for pair in zip(widths, widths[1:], strict=False) for layer in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers[:-1])


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()

    return nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 32), *mlp(512, 64, 6))


def holding_out(train, test, classes):
    """Return the training and test rows of the first `classes` classes, and the test inputs of the other classes."""
    return *((x[y < classes], y[y < classes]) for x, y in (train, test)), test[0][test[1] >= classes]


def cached(path, compute):
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with torch.no_grad():
            torch.save(compute(), path)
    return torch.load(path)


def mnist(data):
    return load(data / "mnist_train.npz", 6000), load(data / "mnist_test.npz"), load(data / "fashion_test.npz")[0]


def cifar(data, part, rows=None):
    with np.load(data / f"cifar10_{part}.npz") as file:
        return torch.from_numpy(file["x"][:rows]).permute(0, 3, 1, 2) / 255, torch.from_numpy(file["y"][:rows])


def dino_features(data):
    """Return DINOv2's features of CIFAR-10 at 84 pixels, as training, test and OOD rows."""
    trunk = AutoModel.from_pretrained("facebook/dinov2-small").eval()

    def features(x):
        images = (F.interpolate(x, 84, mode="bilinear") - 0.45) / 0.226
        return trunk(pixel_values=images).pooler_output

    parts = holding_out(cifar(data, "train", 4000), cifar(data, "test"), 6)
    train, test, ood = (torch.cat(list(map(features, x.split(100)))) for x in (parts[0][0], parts[1][0], parts[2]))
    return (train, parts[0][1]), (test, parts[1][1]), ood


def clinc_features(data):
    """Return MiniLM's unit-length embeddings of CLINC150. Its out-of-scope rows are the OOD set."""
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer, trunk = AutoTokenizer.from_pretrained(name), AutoModel.from_pretrained(name).eval()

    def features(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return F.normalize((trunk(**batch).last_hidden_state * batch["attention_mask"][..., None]).sum(1))

    def read(part):
        with (data / f"clinc150_{part}.tsv").open(encoding="utf-8") as file:
            _, *rows = csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        texts, intents = zip(*sorted(rows, key=lambda row: len(row[0])), strict=True)
        x = torch.cat([features(list(texts[start : start + 128])) for start in range(0, len(texts), 128)])
        names, order = [*sorted(set(intents) - {"oos"}), "oos"], torch.randperm(len(x), generator=torch.Generator())
        return x[order], torch.tensor(list(map(names.index, intents)))[order]

    return holding_out(read("train"), read("test"), 150)


def digits():
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(y), generator=torch.Generator())
    x, y = torch.tensor(x / 16).float()[order], torch.tensor(y)[order]
    return holding_out((x[:900], y[:900]), (x[900:], y[900:]), 8)


def classifiers(data, cache):
    """Yield (name, problem) for each classifier. Models and features are cached in `cache`."""
    clinc = functools.partial(cached, cache / "clinc.pt", lambda: clinc_features(data))
    recipes = {
        "MLP, digits": (lambda: mlp(64, 64, 8), digits, {"epochs": 60, "lr": 3e-3, "weight_decay": 1e-4}),
        "LeNet, MNIST": (lenet, lambda: mnist(data), {"epochs": 10, "lr": 1e-3, "weight_decay": 1e-4, "batch": 32}),
        "MLP, MNIST": (lambda: mlp(784, 256, 128, 10), lambda: mnist(data), {"epochs": 20, "lr": 1e-3}),
        "CNN, CIFAR-10": (
            cnn,
            lambda: holding_out(cifar(data, "train"), cifar(data, "test"), 6),
            {"epochs": 6, "lr": 1e-3},
        ),
        "DINOv2 head, CIFAR-10": (
            lambda: nn.Linear(384, 6),
            lambda: cached(cache / "dino.pt", lambda: dino_features(data)),
            {"epochs": 20, "lr": 1e-3, "weight_decay": 1e-3},
        ),
        "MiniLM head, CLINC150": (lambda: nn.Linear(384, 150), clinc, {"epochs": 30, "lr": 1e-2, "batch": 256}),
        "MiniLM MLP, CLINC150": (lambda: mlp(384, 256, 150), clinc, {"epochs": 15, "lr": 3e-3, "batch": 128}),
    }
    for number, (name, (build, rows, recipe)) in enumerate(recipes.items()):
        yield name, problem(build, *rows(), cache / f"classifier_{number}.pt", **recipe)
