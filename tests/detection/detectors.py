"""Scenes whose boxes a scripted detector finds with known probabilities, and tiny Hugging Face detectors."""

import torch
import transformers
from torch import nn


class Scripted(nn.Module):
    """Returns the boxes that `scenes` wrote into the first rows of an image's first channel."""

    def __init__(self):
        super().__init__()
        self.scale, self.dropout, self.min_score = nn.Parameter(torch.tensor(100.0)), nn.Dropout(), 0.0

    def forward(self, images):
        tables = [self.dropout(image[0, :8, :6]) for image in images]
        tables = [table[table[:, 4] > self.min_score] for table in tables]
        return [{"boxes": t[:, :4] * self.scale, "scores": t[:, 4], "labels": (t[:, 5] * 10).round()} for t in tables]


def scenes(n, seed):
    """A box with the score sigmoid(2 z + 1) matches with a chance of sigmoid(z). Its edges err by 4% of its size."""
    source = torch.Generator().manual_seed(seed)
    images, targets = [], []
    for _ in range(n):
        height, width = torch.randint(70, 100, (2,), generator=source).tolist()
        count = int(torch.randint(0, 7, (), generator=source))
        corner, size = 5 + 40 * torch.rand(count, 2, generator=source), 8 + 14 * torch.rand(count, 2, generator=source)
        boxes, z = torch.cat([corner, corner + size], 1), 1.5 * torch.randn(count, generator=source)
        labels = torch.randperm(8, generator=source)[:count]
        image = torch.rand(2, height, width, generator=source)
        image[0, :8, :6] = 0
        image[0, :count, :6] = torch.cat([boxes / 100, (2 * z + 1).sigmoid()[:, None], labels[:, None] / 10], 1)
        is_real = torch.rand(count, generator=source) < z.sigmoid()
        boxes = (boxes + 0.04 * size.repeat(1, 2) * torch.randn(count, 4, generator=source))[is_real]
        labels = labels[is_real]
        if torch.rand((), generator=source) < 0.2:  # an object that is never proposed
            boxes, labels = (
                torch.cat([boxes, torch.tensor([[50.0, 50, 65, 65]])]),
                torch.cat([labels, torch.tensor([9])]),
            )
        images.append(image)
        targets.append({"boxes": boxes, "labels": labels})
    return images, targets


def hugging_face(kind):
    torch.manual_seed(0)
    if kind == "yolos":
        sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
        config = transformers.YolosConfig(
            image_size=[32, 32], patch_size=8, num_detection_tokens=6, num_labels=3, **sizes
        )
        model = transformers.YolosForObjectDetection(config)
    elif kind == "rt_detr":
        backbone = transformers.RTDetrResNetConfig(
            embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_indices=[1, 2]
        )
        sizes = dict.fromkeys(["d_model", "encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"], 16)
        sizes |= dict.fromkeys(["encoder_attention_heads", "decoder_attention_heads", "num_feature_levels"], 2)
        levels = {
            "encoder_in_channels": [8, 8],
            "decoder_in_channels": [16, 16],
            "feat_strides": [4, 8],
            "encode_proj_layers": [1],
        }
        config = transformers.RTDetrConfig(
            backbone_config=backbone, decoder_layers=1, num_queries=6, num_labels=3, **sizes, **levels
        )
        model = transformers.RTDetrForObjectDetection(config)
    else:
        backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
        sizes = {
            f"{part}_{name}": size
            for part in ("encoder", "decoder")
            for name, size in [("layers", 1), ("ffn_dim", 16), ("attention_heads", 2)]
        }
        config = transformers.DetrConfig(backbone_config=backbone, d_model=16, num_queries=6, num_labels=3, **sizes)
        model = transformers.DetrForObjectDetection(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=weight.shape[1:].numel() ** -0.5)
    return model
