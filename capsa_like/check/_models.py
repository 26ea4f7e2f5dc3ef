"""Models of the size of ResNet-50 and of BERT, with random weights and rows, so that nothing is downloaded."""

from collections import OrderedDict
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CLASSES, TRAINING, HELD_OUT, NEW = 4, 40, 40, 4


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    """It ends in `last`, a dropout and `head`."""
    x: Tensor
    y: Tensor


class Bottleneck(nn.Module):
    def __init__(self, given: int, width: int, stride: int):
        super().__init__()
        sizes = (given, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)
        first, second, third = (_convolution(*own) for own in sizes)
        self.branch = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)
        self.skip = nn.Identity() if given == 4 * width else _convolution(given, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.skip(x) + 0.2 * self.branch(x)).relu()


def _convolution(given: int, width: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(given, width, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width, momentum=None))


class Attention(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.mix, self.out, self.norm = nn.Linear(width, 3 * width), nn.Linear(width, width), nn.LayerNorm(width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.mix(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return self.norm(x + self.feed(x))


class Mean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1) if x.ndim == 3 else x.mean((2, 3))


def resnet(small: bool) -> Problem:
    width, counts = (4, (1, 1)) if small else (64, (3, 4, 6, 3))
    layers, given = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, count in enumerate(counts):
        for block in range(count):
            layers.append(Bottleneck(given, width << stage, 1 + (stage > 0 and block == 0)))
            given = 4 * width << stage
    return _problem(layers, given, torch.randn(TRAINING + HELD_OUT + NEW, 3, *[16 if small else 64] * 2))


def bert(small: bool) -> Problem:
    words, width, depth = (50, 16, 1) if small else (30_000, 768, 12)
    layers = [nn.Embedding(words, width), *(Attention(width) for _ in range(depth))]
    return _problem(layers, width, torch.randint(words, (TRAINING + HELD_OUT + NEW, 8)))


@torch.no_grad()
def _problem(layers: list[nn.Module], width: int, x: Tensor) -> Problem:
    """The labels are drawn from the model, whose logits are scaled to differ between rows."""
    parts: OrderedDict[str, nn.Module] = OrderedDict(trunk=nn.Sequential(*layers, Mean()).requires_grad_(False))
    last, head = nn.Linear(width, 64), nn.Linear(64, CLASSES)
    parts.update(last=last, bend=nn.Tanh(), dropout=nn.Dropout(0.1), head=head)
    model = nn.Sequential(parts)
    features = parts["trunk"](x)  # in train mode, which gives BatchNorm its statistics
    last.weight /= last(features).std(0)[:, None]
    last.bias.sub_(last(features).mean(0))
    head.weight *= 2 / model.eval()(x).std()
    return Problem(model, x, torch.multinomial(model(x).softmax(1), 1)[:, 0])
