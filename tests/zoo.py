"""The model zoo: `ZOO[name]()` builds a small `Case`, the same each time. References are in `zoo_reference`."""

import atexit
import functools
import tempfile
import warnings

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations
from zoo_case import ROWS, case
from zoo_models import Adapted, Attention, Branches, Encoder, MobileNet, Net, Recurrent, Residual, VisionTransformer


def randn(*shape):
    return torch.randn(ROWS, *shape)


def lengths():
    return torch.arange(ROWS) * 3 % 4 + 2


def padding():
    """(ROWS, 5), `True` after the end of each sequence."""
    return torch.arange(5) >= lengths()[:, None]


def tokens():
    return torch.randint(1, 7, (ROWS, 5)).masked_fill(padding(), 0)


def mlp(*middle, outputs=3):
    return nn.Sequential(nn.Linear(4, 6), *(middle or [nn.Tanh()]), nn.Linear(6, outputs))


def flat(x, *layers, **facts):
    """The layers, then a linear head on all that they return."""
    body = nn.Sequential(*layers, nn.Flatten())
    return case(nn.Sequential(*body, nn.Linear(body(x).shape[1], 3)), x, **facts)


def after_head(function, outputs=3, task="classification", **parts):
    def forward(net, x):
        return function(net, net.head(net.tanh(net.body(x))))

    return case(Net(forward, body=nn.Linear(4, 6), head=nn.Linear(6, outputs), **parts), randn(4), task=task)


def regularised(**facts):
    return case(mlp(nn.BatchNorm1d(6), nn.Tanh(), nn.Dropout(0.2)), randn(4), dropout=True, **facts)


def residual():
    stem = nn.Conv2d(2, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(inplace=True)
    return flat(randn(2, 4, 4), *stem, Residual(3), nn.AdaptiveAvgPool2d(1))


def branches():
    pooled = nn.Sequential(nn.MaxPool2d(3, 1, 1), nn.Conv2d(2, 1, 1))
    joined = Branches(nn.Conv2d(2, 2, 1), nn.Conv2d(2, 2, 3, padding=1), pooled)
    return flat(randn(2, 4, 4), joined, nn.ReLU(), nn.AvgPool2d(2))


def bare_parameters():
    def forward(net, x):
        x = torch.cat([net.token.expand(len(x), -1, -1), x @ net.matrix], 1) + net.positions
        return net.head((x * net.gain).tanh().mean(1))

    shapes = {"token": (1, 1, 4), "positions": (6, 4), "matrix": (3, 4), "gain": ()}
    bare = {name: nn.Parameter(torch.full(shape, 0.0 if shape else 1.0)) for name, shape in shapes.items()}
    return case(Net(forward, **bare, head=nn.Linear(4, 3)), randn(5, 3))


def cross_attention():
    def forward(net, queries, memory):
        return net.head(net.attention(queries, memory, memory)[0].tanh().mean(1))

    attention = nn.MultiheadAttention(4, 2, dropout=0.3, kdim=3, vdim=3, batch_first=True)
    return case(Net(forward, attention=attention, head=nn.Linear(4, 3)), (randn(2, 4), randn(5, 3)), dropout=True)


def self_attention():
    def forward(net, x):
        x = x.transpose(0, 1)
        return net.head((x + net.attention(x, x, x, need_weights=False)[0]).tanh().mean(0))

    attention = nn.MultiheadAttention(4, 2, dropout=0.3)
    return case(Net(forward, attention=attention, head=nn.Linear(4, 3)), randn(5, 4), dropout=True)


def embedding():
    return flat(tokens(), nn.Embedding(7, 4, padding_idx=0), nn.Tanh())


def tied_head():
    def forward(net, ids):
        return net.head(net.tanh(net.mix(net.embed(ids))))

    model = Net(forward, embed=nn.Embedding(7, 4), mix=nn.Linear(4, 4), head=nn.Linear(4, 7, bias=False))
    model.head.weight = model.embed.weight
    return case(model, tokens(), ignored=padding())


def called_twice():
    def forward(net, x):
        return net.head(net.tanh(net.shared(net.tanh(net.shared(x)))))

    return case(Net(forward, shared=nn.Linear(4, 4), head=nn.Linear(4, 3)), randn(4))


def normalised(norm):
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        layers = norm(nn.Conv1d(2, 3, 3)), nn.Tanh(), nn.Flatten(), norm(nn.Linear(6, 3))
    return case(nn.Sequential(*layers), randn(2, 4))


def lora(merged):
    trunk = nn.Linear(4, 5).requires_grad_(False), nn.Tanh(), Adapted(5, 6, merged), nn.Tanh()
    return case(nn.Sequential(*trunk, nn.Linear(6, 3)), randn(4))


def head_first():
    def forward(net, x):
        return net.head(net.tanh(net.body(x)))

    return case(Net(forward, head=nn.Linear(6, 3), body=nn.Linear(4, 6)), randn(4))


def auxiliary_head():
    def forward(net, x):
        features = net.tanh(net.body(x))
        output = net.head(features)
        net.discarded(features)
        return output

    heads = {name: nn.Linear(6, 3) for name in ("head", "discarded", "never_run")}
    return case(Net(forward, body=nn.Linear(4, 6), **heads), randn(4))


def segmentation():
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 3, 1))
    return case(model, randn(2, 2, 4), class_dim=1, ignored=torch.rand(ROWS, 2, 4) < 0.3)


def functional_dropout():
    def forward(net, x):
        return net.head(F.dropout(net.tanh(net.norm(net.body(x))), net.rate, net.training))

    model = Net(forward, body=nn.Linear(4, 6), norm=nn.BatchNorm1d(6), head=nn.Linear(6, 3), rate=0.3)
    return case(model, randn(4), dropout=True)


def channel_dropout(convolution, dropout, *size):
    """Pooling after the dropout makes the spread depend on whole channels being dropped."""
    pool = getattr(nn, f"AdaptiveAvgPool{len(size)}d")(1)
    return flat(randn(2, *size), convolution(2, 5, 2), nn.Sigmoid(), dropout(0.3), pool, dropout=True)


def heteroscedastic():
    def forward(net, x):
        features = net.tanh(net.body(x))
        return net.head(features), F.softplus(net.variance(features)) + 0.05

    model = Net(forward, body=nn.Linear(4, 6), head=nn.Linear(6, 2), variance=nn.Linear(6, 2))
    return case(model, randn(4), task="heteroscedastic")


def bert(kind, **facts):
    import transformers

    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 6}
    config = transformers.BertConfig(vocab_size=7, max_position_embeddings=8, num_labels=3, **sizes)
    inputs = {"input_ids": tokens(), "attention_mask": (~padding()).long()}
    return case(getattr(transformers, kind)(config), inputs, "classifier", dropout=True, **facts)


def resnet():
    import transformers

    sizes = {"num_channels": 2, "embedding_size": 2, "hidden_sizes": [4], "depths": [1]}
    config = transformers.ResNetConfig(layer_type="basic", num_labels=3, **sizes)
    return case(transformers.ResNetForImageClassification(config), {"pixel_values": randn(2, 8, 8)}, "classifier.1")


def gpt2():
    import transformers

    sizes = {"n_positions": 8, "n_embd": 4, "n_layer": 1, "n_head": 2, "n_inner": 6}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=7, bos_token_id=0, eos_token_id=0, **sizes))
    inputs = {"input_ids": tokens(), "attention_mask": (~padding()).long()}
    return case(model, inputs, "lm_head", ignored=padding(), dropout=True, shifted=True)


def distributed(model):
    if not dist.is_initialized():
        folder = tempfile.TemporaryDirectory()
        dist.init_process_group("gloo", store=dist.FileStore(f"{folder.name}/store", 1), rank=0, world_size=1)
        atexit.register(folder.cleanup)
        atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return nn.parallel.DistributedDataParallel(model)


_BUILDERS = {
    "mlp": lambda: case(mlp(), randn(4)),
    "residual": residual,
    "branches": branches,
    "conv1d": lambda: flat(randn(2, 7), nn.Conv1d(2, 3, 3, stride=2), nn.Tanh()),
    "conv2d": lambda: flat(randn(2, 5, 6), nn.Conv2d(2, 3, (2, 3)), nn.ReLU(), nn.MaxPool2d(2)),
    "conv3d": lambda: flat(randn(2, 3, 3, 3), nn.Conv3d(2, 2, 2), nn.Tanh()),
    "grouped": lambda: flat(randn(4, 4, 4), nn.Conv2d(4, 6, 3, groups=2), nn.Tanh()),
    "depthwise": lambda: flat(randn(3, 4, 4), nn.Conv2d(3, 3, 3, groups=3), nn.Tanh()),
    "dilated": lambda: flat(randn(2, 5, 5), nn.Conv2d(2, 2, 2, dilation=2), nn.Tanh()),
    "transposed": lambda: flat(randn(3, 2, 2), nn.ConvTranspose2d(3, 2, 3, 2, 1, output_padding=1), nn.Tanh()),
    "transposed_grouped": lambda: flat(randn(4, 3), nn.ConvTranspose1d(4, 2, 3, 2, groups=2), nn.Tanh()),
    "same_padding": lambda: flat(randn(2, 3, 3), nn.Conv2d(2, 2, (2, 3), padding="same"), nn.Tanh()),
    "circular": lambda: flat(randn(2, 3, 3), nn.Conv2d(2, 2, 3, padding=1, padding_mode="circular"), nn.Tanh()),
    "layer_norm": lambda: case(mlp(nn.LayerNorm(6), nn.Tanh()), randn(4)),
    "group_norm": lambda: flat(randn(2, 5), nn.Conv1d(2, 4, 3), nn.GroupNorm(2, 4), nn.Tanh()),
    "bare_parameters": bare_parameters,
    "encoder": lambda: case(Encoder(True, layers=2), randn(5, 3), dropout=True),
    "encoder_time_first": lambda: case(Encoder(False), randn(5, 3), dropout=True),
    "encoder_padded": lambda: case(Encoder(True), (randn(5, 3), padding()), dropout=True),
    "self_attention": self_attention,
    "cross_attention": cross_attention,
    "sdpa": lambda: flat(randn(3, 4), Attention(4, 0.3, causal=True), nn.Tanh(), dropout=True),
    "lstm": lambda: case(Recurrent(nn.LSTM), randn(5, 3)),
    "lstm_stacked": lambda: case(Recurrent(nn.LSTM, num_layers=2, dropout=0.3), randn(5, 3), dropout=True),
    "lstm_bidirectional": lambda: case(Recurrent(nn.LSTM, bidirectional=True), randn(5, 3)),
    "lstm_packed": lambda: case(Recurrent(nn.LSTM, num_layers=2, dropout=0.3), (randn(5, 3), lengths()), dropout=True),
    "gru": lambda: case(Recurrent(nn.GRU, num_layers=2, dropout=0.3), randn(5, 3), dropout=True),
    "embedding": embedding,
    "tied_head": tied_head,
    "called_twice": called_twice,
    "weight_norm": lambda: normalised(parametrizations.weight_norm),
    "weight_norm_hook": lambda: normalised(nn.utils.weight_norm),
    "spectral_norm": lambda: normalised(parametrizations.spectral_norm),
    "spectral_norm_hook": lambda: normalised(nn.utils.spectral_norm),
    "lora": lambda: lora(merged=False),
    "lora_merged": lambda: lora(merged=True),
    "frozen": lambda: case(mlp().requires_grad_(False), randn(4)),
    "head_first": head_first,
    "auxiliary_head": auxiliary_head,
    "temperature": lambda: after_head(lambda net, z: z / net.heat, heat=nn.Parameter(torch.tensor(2.0))),
    "log_softmax": lambda: after_head(lambda _, z: z.log_softmax(-1)),
    "reshape": lambda: after_head(lambda _, z: z.view(-1, 2, 3), outputs=6),
    "segmentation": segmentation,
    "dropout": regularised,
    "functional_dropout": functional_dropout,
    "dropout1d": lambda: channel_dropout(nn.Conv1d, nn.Dropout1d, 6),
    "dropout2d": lambda: channel_dropout(nn.Conv2d, nn.Dropout2d, 3, 4),
    "dropout3d": lambda: channel_dropout(nn.Conv3d, nn.Dropout3d, 3, 3, 3),
    "alpha_dropout": lambda: case(mlp(nn.SELU(), nn.AlphaDropout(0.2)), randn(4), dropout=True),
    "feature_alpha_dropout": lambda: channel_dropout(nn.Conv1d, nn.FeatureAlphaDropout, 6),
    "hf_sequence": lambda: bert("BertForSequenceClassification"),
    "hf_token": lambda: bert("BertForTokenClassification", ignored=padding()),
    "hf_image": resnet,
    "hf_gpt2": gpt2,
    "timm_vit": lambda: case(VisionTransformer(), randn(2, 4, 4), dropout=True),
    "timm_mobilenet": lambda: case(MobileNet(), randn(2, 4, 4), "classifier", dropout=True),
    "compiled": lambda: regularised(enclose=functools.partial(torch.compile, backend="eager")),
    "data_parallel": lambda: regularised(enclose=nn.DataParallel),
    "distributed": lambda: regularised(enclose=distributed),
    "bfloat16": lambda: regularised(dtype=torch.bfloat16),
    "float16": lambda: regularised(dtype=torch.float16),
    "float64": lambda: regularised(dtype=torch.float64),
    "binary": lambda: after_head(lambda _, z: z.squeeze(-1), outputs=1, task="binary"),
    "multilabel": lambda: case(mlp(), randn(4), task="multilabel"),
    "regression": lambda: case(mlp(outputs=2), randn(4), task="regression"),
    "heteroscedastic": heteroscedastic,
    "per_token": lambda: case(mlp(), randn(5, 4), ignored=padding()),
}


def _seeded(build):
    def seeded():
        with torch.random.fork_rng(range(torch.cuda.device_count())):
            torch.manual_seed(0)
            return build()

    return seeded


ZOO = {name: _seeded(build) for name, build in _BUILDERS.items()}
