"""The architectures of the zoo that `nn.Sequential` cannot express. All are tiny."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn


class Net(nn.Module):
    """Named layers and parameters, and a `forward(net, *inputs)` that joins them.

    `net.tanh` is a module, so that a library that follows modules meets only the trap that a row is about.
    """

    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.tanh = function, nn.Tanh()
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv1, self.norm1 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.conv2, self.norm2 = nn.Conv2d(width, width, 3, padding=1, bias=False), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)

    def forward(self, x):
        out = self.norm2(self.conv2(self.relu(self.norm1(self.conv1(x)))))
        out += x
        return self.relu(out)


class Branches(nn.Module):
    def __init__(self, *branches):
        super().__init__()
        self.branches = nn.ModuleList(branches)

    def forward(self, x):
        return torch.cat([branch(x) for branch in self.branches], 1)


class Encoder(nn.Module):
    """Takes its rows on axis 0, whichever axis they have inside."""

    def __init__(self, batch_first, layers=1):
        super().__init__()
        self.batch_first = batch_first
        self.embed = nn.Linear(3, 4)
        layer = nn.TransformerEncoderLayer(4, 2, 6, dropout=0.2, batch_first=batch_first)
        self.encoder = nn.TransformerEncoder(layer, layers, enable_nested_tensor=batch_first)
        self.head = nn.Linear(4, 3)

    def forward(self, x, padding=None):
        x = self.embed(x)
        x = self.encoder(x if self.batch_first else x.transpose(0, 1), src_key_padding_mask=padding)
        x = x if self.batch_first else x.transpose(0, 1)
        if padding is None:
            return self.head(x.mean(1))
        return self.head(x.masked_fill(padding[..., None], 0).sum(1) / (~padding).sum(1, keepdim=True))


class Attention(nn.Module):
    """Self-attention with one projection for queries, keys and values."""

    def __init__(self, width, rate, causal=False):
        super().__init__()
        self.rate, self.causal = rate, causal
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4).unbind(0)
        rate = self.rate if self.training else 0.0
        out = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=self.causal)
        return self.proj(out.transpose(1, 2).flatten(2))


class Recurrent(nn.Module):
    def __init__(self, kind, **options):
        super().__init__()
        self.rnn = kind(3, 3, batch_first=True, **options)
        self.head = nn.Linear(3 * (1 + self.rnn.bidirectional), 3)

    def forward(self, x, lengths=None):
        if lengths is None:
            return self.head(self.rnn(x)[0][:, -1])
        packed = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        states = rnn.pad_packed_sequence(self.rnn(packed)[0], batch_first=True)[0]
        return self.head(states.sum(1) / lengths[:, None])


class Adapted(nn.Module):
    """A frozen layer with a low-rank update, applied beside it or merged into its weight."""

    def __init__(self, inputs, outputs, merged):
        super().__init__()
        self.merged = merged
        self.base = nn.Linear(inputs, outputs).requires_grad_(False)
        self.down, self.up = nn.Linear(inputs, 2, bias=False), nn.Linear(2, outputs, bias=False)

    def forward(self, x):
        if self.merged:
            return F.linear(x, self.base.weight + 0.5 * self.up.weight @ self.down.weight, self.base.bias)
        return self.base(x) + 0.5 * self.up(self.down(x))


class DropPath(nn.Module):
    """Stochastic depth, which is not a dropout and stays off."""

    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def forward(self, x):
        if not self.training:
            return x
        return x * x.new_empty(len(x), *[1] * (x.ndim - 1)).bernoulli_(1 - self.rate).div_(1 - self.rate)


class VisionTransformer(nn.Module):
    """Laid out as timm's: patches, a class token, a position table, layer scale and stochastic depth."""

    def __init__(self):
        super().__init__()
        self.cls_token, self.pos_embed = nn.Parameter(torch.zeros(1, 1, 4)), nn.Parameter(torch.zeros(1, 5, 4))
        self.gamma = nn.Parameter(torch.ones(4))
        self.patch_embed, self.pos_drop = nn.Conv2d(2, 4, 2, stride=2), nn.Dropout(0.1)
        self.norm1, self.attn, self.drop_path = nn.LayerNorm(4), Attention(4, 0.2), DropPath(0.3)
        self.norm2, self.mlp = nn.LayerNorm(4), nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 4))
        self.norm, self.head = nn.LayerNorm(4), nn.Linear(4, 3)

    def forward(self, x):
        x = self.patch_embed(x).flatten(2).transpose(1, 2)
        x = self.pos_drop(torch.cat([self.cls_token.expand(x.shape[0], -1, -1), x], 1) + self.pos_embed)
        x = x + self.drop_path(self.attn(self.norm1(x)) * self.gamma)
        x = x + self.drop_path(self.mlp(self.norm2(x)))
        return self.head(self.norm(x)[:, 0])


class MobileNet(nn.Module):
    """Laid out as timm's: a depthwise block, squeeze and excitation, and functional dropout beside BatchNorm."""

    def __init__(self):
        super().__init__()
        self.rate = 0.2
        self.conv_stem, self.bn1 = nn.Conv2d(2, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4)
        self.conv_dw, self.bn2 = nn.Conv2d(4, 4, 3, padding=1, groups=4, bias=False), nn.BatchNorm2d(4)
        self.conv_reduce, self.conv_expand = nn.Conv2d(4, 2, 1), nn.Conv2d(2, 4, 1)
        self.act, self.drop_path, self.classifier = nn.SiLU(inplace=True), DropPath(0.3), nn.Linear(4, 3)

    def forward(self, x):
        x = self.act(self.bn1(self.conv_stem(x)))
        branch = self.act(self.bn2(self.conv_dw(x)))
        gate = self.conv_expand(self.act(self.conv_reduce(branch.mean((2, 3), keepdim=True)))).sigmoid()
        x = (x + self.drop_path(branch * gate)).mean((2, 3))
        return self.classifier(F.dropout(x, p=self.rate, training=self.training))
