"""Compare simple rankings at finding wrong labels, for classifiers trained on a pretrained model's features."""

import functools

import torch
import torch.nn.functional as F
from classifiers import Shuffled, cached, mlp
from shared import print_table, run_parts
from torch import nn
from trust_problems import Pretrained, Sentences, batches, cifar_sets, clinc_sets

import capsa_like as cl

NOISE_RATE, FOLDS, ROWS = 0.1, 5, 3000


def image_features(name, pixels, data, cache):
    x, y = cifar_sets(data, ROWS)[0]
    path, trunk = cache / f"trust_{name.partition('/')[2]}_features.pt", Pretrained(name, pixels)
    return cached(path, lambda: torch.cat([trunk(*inputs) for inputs, _ in batches(x)])), y


def text_features(data, cache):
    """Return the features and labels of the first 30 intents. Attribution takes minutes on all 150."""
    train, trunk = clinc_sets(data)[0], Sentences(nn.Identity(), unit=True).eval()
    features = cached(cache / "trust_minilm_features.pt", lambda: torch.cat([trunk(*inputs) for inputs, _ in train]))
    labels = torch.cat([y for _, y in train])
    return features[labels < 30], labels[labels < 30]


def train_classifier(x, y, *, widths, epochs, lr):
    model = mlp(x.shape[1], *widths)
    optimiser = torch.optim.Adam(model.parameters(), lr, fused=True)
    for _ in range(epochs):
        for inputs, labels in Shuffled((x, y), 128):
            optimiser.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimiser.step()
    return model.eval().requires_grad_(False)


def wrong_labels(x, y, kind):
    """Return a wrong label for each row: a random other class, or the other class whose mean is nearest."""
    classes = int(y.max()) + 1
    if kind == "random":
        return (y + torch.randint(1, classes, y.shape)) % classes
    means = torch.stack([x[y == label].mean(0) for label in range(classes)])
    return torch.cdist(x, means).scatter(1, y[:, None], torch.inf).argmin(1)


def suspicion(x, y, validation, train):
    """Return each method's score for every row. A wrong label should score high."""
    model, rows = train(x, y), torch.arange(len(y))
    out_of_fold = torch.empty(len(y))
    for fold in range(FOLDS):
        held_out = rows % FOLDS == fold
        logits = train(x[~held_out], y[~held_out])(x[held_out])
        out_of_fold[held_out] = F.cross_entropy(logits, y[held_out], reduction="none")
    return {
        "training loss": F.cross_entropy(model(x), y, reduction="none"),
        "attribution": cl.attribute(cl.LaplaceWrapper(model).fit(x, y), validation[0], (x, y)).mean(0),
        "wrap": -cl.wrap(model).fit((x, y), validation=validation)(x).prediction[rows, y].log(),
        "out-of-fold loss": out_of_fold,
    }


def precisions(features, labels, kind, train):
    """Return each ranking's precision at k, the number of wrong labels. The validation labels are noisy too."""
    torch.manual_seed(0)
    rows = torch.randperm(len(labels))[:ROWS]
    x, y = features[rows], labels[rows]
    is_wrong = torch.rand(ROWS) < NOISE_RATE
    y = torch.where(is_wrong, wrong_labels(x, y, kind), y)
    scores, is_wrong = suspicion(x[500:], y[500:], (x[:500], y[:500]), train), is_wrong[500:]
    count = int(is_wrong.sum())
    return {name: round(int(is_wrong[score.topk(count).indices].sum()) / count, 2) for name, score in scores.items()}


def label_noise(data, cache, out):
    dino = image_features("facebook/dinov2-small", 84, data, cache)
    problems = {
        "DINOv2, linear": (dino, {"widths": [6], "epochs": 30, "lr": 1e-3}),
        "DINOv2, MLP": (dino, {"widths": [128, 6], "epochs": 30, "lr": 1e-3}),
        "ResNet-50, linear": (
            image_features("microsoft/resnet-50", 96, data, cache),
            {"widths": [6], "epochs": 30, "lr": 1e-3},
        ),
        "MiniLM, linear": (text_features(data, cache), {"widths": [30], "epochs": 30, "lr": 1e-2}),
    }
    table = []
    for kind in ("random", "nearest class"):
        for name, (rows, recipe) in problems.items():
            train = functools.partial(train_classifier, **recipe)
            table.append({"wrong label": kind, "classifier": name} | precisions(*rows, kind, train))
    print_table(table)
    return table


if __name__ == "__main__":
    run_parts(__doc__, {"label_noise": label_noise})
