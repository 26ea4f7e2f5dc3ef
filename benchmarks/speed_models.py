"""Build the models and inputs of `speed.py`. Where the weights cannot change the time, they are random."""

import csv

import torch
import torch.nn.functional as F
import transformers
from all_layers import mlp
from images import lenet, load
from shared import trained
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

RESNET_18 = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 10}
MINILM = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536, "num_labels": 3}


def on_mnist(name, options, seed=0):
    """Return the model of the quality benchmarks, with its training images and labels."""
    x, y = load(options.data / "mnist_train.npz", 6000)
    loader = DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True)
    recipe = {"epochs": 10, "lr": 1e-3, "weight_decay": 1e-4, "cache": options.out / f"models/{name.lower()}_{seed}.pt"}
    model = trained({"LeNet": lenet, "MLP": mlp}[name], loader, F.cross_entropy, seed=seed, **recipe)
    return model.to(options.device), x.to(options.device), y.to(options.device)


def resnet(depth, pixels, rows, device):
    """Return ResNet-18 with 10 classes or ResNet-50 with 1,000, and random images and labels."""
    config = transformers.ResNetConfig(**RESNET_18 if depth == 18 else {"num_labels": 1000})
    model, x = transformers.ResNetForImageClassification(config), torch.randn(rows, 3, pixels, pixels)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        model.train()(x[: max(4, 2048 // pixels // 4)])  # gives BatchNorm the statistics of these weights
    return model.eval().to(device), x.to(device), torch.randint(config.num_labels, (rows,), device=device)


def bert(name, rows, device):
    """Return a classifier of MiniLM's or BERT-base's size, with rows of 32 tokens and 3 classes."""
    config = transformers.BertConfig(**MINILM if name == "MiniLM" else {"num_labels": 3})
    model = transformers.BertForSequenceClassification(config).eval().to(device)
    return model, torch.randint(config.vocab_size, (rows, 32), device=device), torch.randint(3, (rows,), device=device)


def language_model(rows, options):
    """Return pretrained distilgpt2 and rows of 64 real tokens, as the cost depends on the predictions' entropy."""
    with open(options.data / "mnli_matched_dev.tsv", encoding="utf-8", newline="") as file:
        text = [row["premise"] for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    sentences = tokenizer([f" {sentence}" for sentence in list(dict.fromkeys(text))[: 8 * rows]]).input_ids
    x = torch.tensor([token for sentence in sentences for token in sentence][: 64 * rows], device=options.device).view(
        rows, 64
    )
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval().to(options.device), x, x


def table(device):
    """Return a 30-64-64-3 MLP, with rows whose labels are drawn from its predictions."""
    model = (
        nn.Sequential(nn.Linear(30, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3)).eval().to(device)
    )
    x = torch.randn(512, 30, device=device)
    return model, x, torch.multinomial(model(x).softmax(1), 1)[:, 0]


class UNet(nn.Module):
    """A U-Net of three levels, with 16 to 64 channels."""

    def __init__(self, classes):
        super().__init__()

        def block(inputs, width):
            first, second = nn.Conv2d(inputs, width, 3, padding=1), nn.Conv2d(width, width, 3, padding=1)
            return nn.Sequential(first, nn.ReLU(), second, nn.ReLU())

        self.down = nn.ModuleList([block(3, 16), block(16, 32), block(32, 64)])
        self.up, self.head = nn.ModuleList([block(96, 32), block(48, 16)]), nn.Conv2d(16, classes, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(F.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for block in self.up:
            x = block(torch.cat([F.interpolate(x, scale_factor=2), skips.pop()], 1))
        return self.head(x)


def segmenter(classes, device):
    """Return a U-Net, with 200 images of 32 × 32 pixels whose labels are drawn from its predictions."""
    model, x = UNet(classes).eval().to(device), torch.randn(200, 3, 32, 32, device=device)
    return model, x, torch.distributions.Categorical(logits=model(x).movedim(1, -1)).sample()
