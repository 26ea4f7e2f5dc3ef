"""Models that end in many kinds of last layer."""

import torch
import torch.nn.functional as F
from torch import nn


class Model(nn.Module):
    """Every layer that a case may use, with the head declared first."""

    def __init__(self, forward):
        super().__init__()
        self.head, self.other, self.wide = nn.Linear(4, 3), nn.Linear(4, 3), nn.Linear(4, 6)
        self.body, self.pixels, self.patches = nn.Linear(4, 4), nn.Conv1d(4, 3, 1), nn.Conv1d(4, 3, 3, padding=1)
        self.matrix, self.offset = nn.Parameter(torch.randn(4, 3)), nn.Parameter(torch.randn(3))
        self.temperature = nn.Parameter(torch.tensor(1.7))
        self.down, self.up = nn.Linear(4, 2, bias=False), nn.Linear(2, 3, bias=False)
        self.grouped, self.transposed = nn.Conv1d(4, 6, 2, groups=2), nn.ConvTranspose1d(4, 3, 2, 2)
        self.register_buffer("blur", torch.rand(3, 3, 2))
        self.run = forward

    def forward(self, x):
        return self.run(self, self.body(x).tanh())


def with_unused_head(m, a):
    out = m.head(a[:, 0])
    return out, m.other(a[:, 0])


def overwritten(m, a):
    features = a[:, 0].clone()
    out = m.head(features)
    if not m.head.weight.requires_grad:  # which the dense reference needs it for
        features.zero_()
    out *= 2
    return out


HEAD, PATCHES = ["head.weight", "head.bias"], ["patches.weight", "patches.bias"]
CASES = {
    "unused head": (with_unused_head, HEAD),
    "in place": (overwritten, HEAD),
    "temperature": (lambda m, a: m.head(a[:, 0]) / m.temperature, HEAD),
    "temperature per row": (lambda m, a: m.head(a[:, 0]) * a[:, 1, :1].detach().exp(), HEAD),
    "log-softmax": (lambda m, a: m.head(a[:, 0]).log_softmax(-1), HEAD),
    "bounded": (lambda m, a: 3 * m.head(a[:, 0]).tanh(), HEAD),
    "mixed": (lambda m, a: m.head(a[:, 0]).cumsum(-1), HEAD),
    "sliced": (lambda m, a: m.wide(a[:, 0])[:, 1:4], ["wide.weight", "wide.bias"]),
    "reshaped": (lambda m, a: m.wide(a[:, 0]).view(-1, 2, 3), ["wide.weight", "wide.bias"]),
    "tokens": (lambda m, a: m.head(a), HEAD),
    "last token": (lambda m, a: m.head(a)[:, -1], HEAD),
    "pooled": (lambda m, a: (m.head(a) * a[..., :1].detach().softmax(1)).sum(1), HEAD),
    "1×1 convolution": (lambda m, a: m.pixels(a.mT).mT, ["pixels.weight", "pixels.bias"]),
    "matrix product": (lambda m, a: a[:, 0] @ m.matrix + m.offset, ["matrix", "offset"]),
    "addmm": (lambda m, a: torch.addmm(m.offset, a[:, 0], m.matrix), ["matrix", "offset"]),
    "functional": (lambda m, a: F.linear(a[:, 0], m.matrix.T), ["matrix"]),
    "two heads": (
        lambda m, a: torch.cat([m.head(a[:, 0]), m.other(a[:, 0])], -1),
        [*HEAD, "other.weight", "other.bias"],
    ),
    "patches": (lambda m, a: m.patches(a.mT).mT, PATCHES),
    "pooled patches": (lambda m, a: m.patches(a.mT).mean(-1), PATCHES),
    "pooled log-softmax": (lambda m, a: m.head(a).mean(1).log_softmax(-1), HEAD),
    "upsampled": (lambda m, a: F.interpolate(m.patches(a.mT), size=7, mode="linear").mT, PATCHES),
    "upsampled log-softmax": (lambda m, a: F.interpolate(m.head(a).mT, scale_factor=2).mT.log_softmax(-1), HEAD),
    "running sum": (lambda m, a: m.head(a).cumsum(1), HEAD),
    "time first": (lambda m, a: m.head(a.transpose(0, 1)).transpose(0, 1), HEAD),
}
SLOW = {  # with the parameters in the model's order
    "different features": (lambda m, a: m.head(a[:, 0]) + m.other(a[:, 1]), [*HEAD, "other.weight", "other.bias"]),
    "skip": (lambda m, a: m.head(a[:, 0]) + a[:, 1, :3], [*HEAD, "body.weight", "body.bias"]),
    "adapter": (lambda m, a: m.head(a) + m.up(m.down(a)), [*HEAD, "down.weight", "up.weight"]),
    "max pooling": (lambda m, a: m.head(a).amax(1), HEAD),
    "fixed filter": (lambda m, a: F.conv1d(m.head(a).mT, m.blur).mT, HEAD),
    "grouped": (lambda m, a: m.grouped(a.mT).mean(-1)[:, 1:4], ["grouped.weight", "grouped.bias"]),
    "transposed": (lambda m, a: m.transposed(a.mT).mT, ["transposed.weight", "transposed.bias"]),
    "einsum": (lambda m, a: (torch.einsum("btd,dc->bc", a, m.matrix) + m.offset) / m.temperature, ["matrix", "offset"]),
    "masked": (lambda m, a: F.linear(a, m.head.weight * torch.ones(3, 4).triu().to(a), m.head.bias), HEAD),
    "cosine": (lambda m, a: 3 * F.cosine_similarity(a[:, 0, :, None], m.matrix), ["matrix"]),
    "distance": (lambda m, a: -(a[:, 0, :, None] - m.matrix).square().sum(1), ["matrix"]),
}


def data(model):
    x = torch.randn(12, 5, 4, dtype=torch.float64)
    out = model(x)
    return x, torch.randint(3, (out[0] if isinstance(out, tuple) else out).shape[:-1])
