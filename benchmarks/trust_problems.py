"""Build whole classifiers, from pixels or tokens to logits, with held-out and out-of-distribution (OOD) rows."""

import csv
import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from classifiers import Shuffled, cached, cifar, holding_out
from images import lenet, load
from shared import trained
from torch import nn
from transformers import AutoModel, AutoTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


class Problem(NamedTuple):
    """Each set is a list of batches: (the model's arguments, labels). OOD rows have the label 0."""

    model: nn.Module
    head: nn.Linear
    train: list
    held_out: list
    test: list
    near: list
    far: dict[str, list]
    corrupted: dict[str, list]


def batches(x, y=None):
    y = torch.zeros(len(x), dtype=torch.long) if y is None else y
    return [((inputs,), labels) for inputs, labels in zip(x.split(100), y.split(100), strict=True)]


def blurred(x):
    """Blur images with a Gaussian whose deviation is 1.5 pixels."""
    line = torch.arange(-4.0, 5).square().div(-2 * 1.5**2).softmax(0)
    return F.conv2d(F.pad(x, [4] * 4, "replicate"), line.outer(line).expand(x.shape[1], 1, 9, 9), groups=x.shape[1])


def of_images(model, head, train, held_out, test, near, far):
    x = test[0][:300]
    noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0))
    corrupted = {"× 255": 255 * x, "dimmed": x / 5, "blurred": blurred(x), "noise": noise}
    far, corrupted = ({name: batches(rows) for name, rows in sets.items()} for sets in (far, corrupted))
    return Problem(model, head, batches(*train), batches(*held_out), batches(*test), batches(near), far, corrupted)


def part(rows, start, stop):
    return rows[0][start:stop], rows[1][start:stop]


def on_digits(data, cache, seed):
    known, test, near = holding_out(load(data / "mnist_train.npz", 12000), load(data / "mnist_test.npz", 5000), 6)
    train, held_out = part(known, 0, 6000), part(known, 6000, 7000)

    def build():
        return lenet()[:-1].append(nn.Linear(84, 6))

    recipe = {"epochs": 10, "lr": 1e-3, "weight_decay": 1e-4, "seed": seed}
    model = trained(build, Shuffled(train, 32), F.cross_entropy, cache=cache / f"trust_lenet_{seed}.pt", **recipe)
    grey = F.interpolate(cifar(data, "test", 500)[0].mean(1, keepdim=True), 28, mode="bilinear")
    far = {"Fashion-MNIST": load(data / "fashion_test.npz", 500)[0], "CIFAR-10": grey}
    return of_images(model, model[-1], train, held_out, test, near, far)


def cifar_sets(data, rows):
    """Return sets of six CIFAR-10 classes, with `rows` to train on and 1,000 held out, and the OOD sets."""
    known, test, near = holding_out(cifar(data, "train"), cifar(data, "test"), 6)
    far = {"MNIST": "mnist_test.npz", "Fashion-MNIST": "fashion_test.npz"}
    far = {name: F.pad(load(data / file, 300)[0], [2] * 4).repeat(1, 3, 1, 1) for name, file in far.items()}
    return part(known, 0, rows), part(known, 5000, 6000), test, near, far


def cnn():
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1), nn.MaxPool2d(2), nn.BatchNorm2d(outputs), nn.ReLU()

    pooled = nn.AdaptiveAvgPool2d(2), nn.Flatten()
    return nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 64), *pooled, nn.Linear(256, 6))


def on_cifar(data, cache, seed):
    sets, recipe = cifar_sets(data, 5000), {"epochs": 15, "lr": 1e-3, "weight_decay": 1e-4, "seed": seed}
    model = trained(cnn, Shuffled(sets[0], 64), F.cross_entropy, cache=cache / f"trust_cnn_{seed}.pt", **recipe)
    return of_images(model, model[-1], *sets)


class Pretrained(nn.Module):
    def __init__(self, name, pixels):
        super().__init__()
        self.trunk, self.pixels = AutoModel.from_pretrained(name).eval().requires_grad_(False), pixels

    def forward(self, x):
        images = (F.interpolate(x, self.pixels, mode="bilinear") - 0.45) / 0.226
        return self.trunk(pixel_values=images).pooler_output.flatten(1)


def linear_head(trunk, train, cache, name, seed, **recipe):
    features = cached(cache / f"trust_{name}_features.pt", lambda: torch.cat([trunk(*x) for x, _ in train]))
    labels = torch.cat([y for _, y in train])
    return trained(
        lambda: nn.Linear(features.shape[1], int(labels.max()) + 1),
        Shuffled((features, labels), 128),
        F.cross_entropy,
        seed=seed,
        cache=cache / f"trust_{name}_{seed}.pt",
        **recipe,
    )


def on_pretrained(name, pixels, data, cache, seed):
    sets, trunk = cifar_sets(data, 3000), Pretrained(name, pixels)
    recipe = {"epochs": 30, "lr": 1e-3, "weight_decay": 1e-3}
    head = linear_head(trunk, batches(*sets[0]), cache, name.partition("/")[2], seed, **recipe)
    return of_images(nn.Sequential(trunk, head).eval(), head, *sets)


class Sentences(nn.Module):
    """A text encoder with a head on its mean token."""

    def __init__(self, head, *, unit, name=MINILM):
        super().__init__()
        self.trunk, self.head, self.unit = AutoModel.from_pretrained(name), head, unit

    def forward(self, input_ids, attention_mask):
        tokens = self.trunk(input_ids, attention_mask).last_hidden_state
        mean = (tokens * attention_mask[..., None]).sum(1) / attention_mask.sum(1, keepdim=True)
        return self.head(F.normalize(mean) if self.unit else mean)


def table(path):
    with path.open(encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="\t", quoting=csv.QUOTE_NONE))[1:]


def text_batches(tokenizer, rows, size=100):
    """Return batches of (text, label) rows, sorted by length so that they need little padding."""
    rows = sorted(rows, key=lambda row: len(tokenizer.tokenize(row[0])))
    groups = [rows[start : start + size] for start in range(0, len(rows), size)]
    tokens = [tokenizer([text for text, _ in group], padding=True, return_tensors="pt") for group in groups]
    labels = [torch.tensor([label for _, label in group]) for group in groups]
    return [((batch["input_ids"], batch["attention_mask"]), y) for batch, y in zip(tokens, labels, strict=True)]


def clinc_sets(data, size=100):
    """Return CLINC150's sets. Out-of-scope rows are near OOD, and captions and news, cut to 12 words, are far OOD."""
    tokenizer = AutoTokenizer.from_pretrained(MINILM)
    train, dev, test = (table(data / f"clinc150_{name}.tsv") for name in ("train", "dev", "test"))
    intents = sorted({intent for _, intent in train} - {"oos"})
    batched = functools.partial(text_batches, tokenizer, size=size)

    def known(rows):
        return batched([(text, intents.index(intent)) for text, intent in rows if intent != "oos"])

    def other(name, column):
        texts = [" ".join(row[column].lower().rstrip(".").split()[:12]) for row in table(data / name)[:500]]
        return batched([(text, 0) for text in texts])

    far = {"SNLI": other("snli_dev.tsv", 1), "NTREX": other("ntrex_en_de.tsv", 0)}
    return known(train), known(dev), known(test), batched([(t, 0) for t, intent in test if intent == "oos"]), far, {}


def on_intents(data, cache, seed):
    sets, model = clinc_sets(data), Sentences(nn.Identity(), unit=True).eval().requires_grad_(False)
    model.head = linear_head(model, sets[0], cache, "minilm", seed, epochs=30, lr=1e-2)
    return Problem(model, model.head, *sets)


def fine_tuned(model, train, epochs=2):
    groups = [{"params": model.trunk.parameters(), "lr": 1e-4}, {"params": model.head.parameters(), "lr": 1e-2}]
    optimiser = torch.optim.AdamW(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0, epochs * len(train))
    for _ in range(epochs):
        for x, y in (train[number] for number in torch.randperm(len(train))):
            optimiser.zero_grad()
            with torch.enable_grad():
                F.cross_entropy(model.train()(*x), y).backward()
            optimiser.step()
            schedule.step()
    return model.state_dict()


def on_intents_end_to_end(data, cache, seed):
    torch.manual_seed(seed)
    sets, model = clinc_sets(data), Sentences(nn.Linear(384, 150), unit=False)
    model.load_state_dict(cached(cache / f"trust_minilm_whole_{seed}.pt", lambda: fine_tuned(model, sets[0])))
    return Problem(model.eval(), model.head, *sets)


PROBLEMS = {  # how each is made, and its number of seeds
    "LeNet, MNIST": (on_digits, 3),
    "CNN, CIFAR-10": (on_cifar, 3),
    "ResNet-50, CIFAR-10": (functools.partial(on_pretrained, "microsoft/resnet-50", 96), 1),
    "DINOv2, CIFAR-10": (functools.partial(on_pretrained, "facebook/dinov2-small", 84), 1),
    "MiniLM head, CLINC150": (on_intents, 1),
    "MiniLM whole, CLINC150": (on_intents_end_to_end, 1),
}
