"""Build two detectors with labelled images: DETR on COCO, and a small CenterNet on scenes of MNIST digits."""

import json
import re

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from PIL import Image
from safetensors.torch import load_file
from shared import trained
from torch import nn
from torch.nn import functional as F

DETR = "facebook/detr-resnet-50"
DETR_KEYS = {  # regular expressions, applied in order, from the checkpoint's names to those of the modules
    r"conv_encoder\.model\.conv1": "model.embedder.embedder.convolution",
    r"conv_encoder\.model\.bn1": "model.embedder.embedder.normalization",
    r"conv_encoder\.model\.layer(\d)": lambda match: f"model.encoder.stages.{int(match[1]) - 1}.layers",
    r"\.conv(\d)": lambda match: f".layer.{int(match[1]) - 1}.convolution",
    r"\.bn(\d)": lambda match: f".layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
    r"out_proj": "o_proj",
    r"\.fc(\d)": r".mlp.fc\1",
}
STRIDE = 4


def load_detr():
    """Load DETR, with its timm backbone's weights in transformers' ResNet-50, which needs no torchvision."""
    settings, _ = transformers.DetrConfig.get_config_dict(DETR)
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    model = transformers.DetrForObjectDetection(transformers.DetrConfig(**settings, backbone_config=backbone))
    weights = {}
    for key, weight in load_file(hf_hub_download(DETR, "model.safetensors")).items():
        for pattern, replacement in DETR_KEYS.items():
            key = re.sub(pattern, replacement, key)
        weights[key] = weight
    model.load_state_dict(weights)
    return model.eval()


def detr_processor():
    return transformers.DetrImageProcessorPil.from_pretrained(DETR, size={"shortest_edge": 320, "longest_edge": 533})


def read_coco(data, label2id):
    """Return DETR's inputs and targets, which have `class_labels`, and `boxes` as relative centres and sizes."""
    processor, images, targets = detr_processor(), [], []
    for row in map(json.loads, (data / "coco" / "boxes.jsonl").read_text().splitlines()):
        image = Image.open(data / "coco" / row["image"]).convert("RGB")
        low, high = (torch.tensor(row["boxes"]).reshape(-1, 2, 2) / torch.tensor(image.size)).unbind(1)
        labels = torch.tensor([label2id[name] for name in row["labels"]], dtype=torch.long)
        images.append(processor(images=image, return_tensors="pt")["pixel_values"][0])
        targets.append({"class_labels": labels, "boxes": torch.cat([(low + high) / 2, high - low], 1)})
    return images, targets


class ReplayForObjectDetection(nn.Module):
    """A stand-in for a Hugging Face detector that looks up an image's cached outputs by the sum of its pixels."""

    def __init__(self, model, images, path):
        super().__init__()
        if not path.exists():
            outputs = [model(image[None]) for image in images]
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save({key: torch.cat([out[key] for out in outputs]) for key in ("logits", "pred_boxes")}, path)
        outputs, self.config = torch.load(path), model.config
        self.logits, self.pred_boxes = nn.Parameter(outputs["logits"]), nn.Parameter(outputs["pred_boxes"])
        self.rows = {image.sum().item(): row for row, image in enumerate(images)}
        assert len(self.rows) == len(images)

    def forward(self, pixel_values, return_dict=True):
        rows = [self.rows[image.sum().item()] for image in pixel_values]
        return {"logits": self.logits[rows], "pred_boxes": self.pred_boxes[rows]}


def digit_scenes(path, n, seed):
    """Return noisy images of 48 to 80 pixels a side with 0 to 5 digits each, and targets in torchvision's format."""
    arrays, random = np.load(path), np.random.default_rng(seed)
    digits, classes = torch.tensor(arrays["x"]).reshape(-1, 1, 1, 28, 28) / 255, torch.tensor(arrays["y"]).long()
    images, targets = [], []
    for _ in range(n):
        height, width = random.integers(48, 81, 2)
        image, boxes = torch.zeros(1, height, width), []
        chosen = random.integers(len(digits), size=random.integers(6))
        for index in chosen:
            side = int(random.integers(14, 37))
            digit = F.interpolate(digits[index], side, mode="bilinear", antialias=True)[0]
            top, left = random.integers(height - side + 1), random.integers(width - side + 1)
            image[:, top : top + side, left : left + side] += random.uniform(0.4, 1) * digit
            rows, columns = (digit[0] > 0.2).nonzero().T
            boxes.append([left + columns.min(), top + rows.min(), left + columns.max() + 1, top + rows.max() + 1])
        images.append((image + torch.tensor(random.normal(0, 0.1, image.shape)).float()).clamp(0, 1))
        targets.append({"labels": classes[chosen], "boxes": torch.tensor(boxes).reshape(-1, 4).float()})
    return images, targets


def padded(images):
    height, width = (max(image.shape[axis] for image in images) for axis in (1, 2))
    return torch.stack([F.pad(image, (0, width - image.shape[2], 0, height - image.shape[1])) for image in images])


def centernet_layers():
    """Build layers from (B, 1, H, W) to (B, 14, H / 4, W / 4): the digits' logits, and log distances to the edges."""
    layers = []
    for inputs, outputs, stride, dilation in [(1, 16, 2, 1), (16, 32, 2, 1), (32, 48, 1, 1), (48, 48, 1, 2)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, dilation, dilation), nn.BatchNorm2d(outputs), nn.ReLU()]
    layers += [nn.Conv2d(48, 64, 1), nn.ReLU(), nn.Conv2d(64, 14, 1)]
    nn.init.constant_(layers[-1].bias[:10], -4)
    return nn.Sequential(*layers)


def centernet_loss(maps, targets):
    """Return the focal loss of Zhou et al. (2019) on heat maps of the centres, plus an L1 loss on the edges."""
    image = torch.cat([torch.full_like(target["labels"], row) for row, target in enumerate(targets)])
    labels, boxes = (torch.cat([target[key] for target in targets]) for key in ("labels", "boxes"))
    low, high = (boxes / STRIDE).chunk(2, 1)
    cell = ((low + high) / 2).long()
    (x, y), logits = cell.T, maps[:, :10]
    heat = torch.zeros(logits.shape)
    rows, columns = torch.arange(heat.shape[2])[:, None], torch.arange(heat.shape[3])
    bumps = torch.exp(-((rows - y[:, None, None]) ** 2 + (columns - x[:, None, None]) ** 2) / 1.5)
    heat = heat.index_put((image, labels), bumps, accumulate=True).clamp(max=1)
    p = logits.sigmoid()
    focal = torch.where(heat == 1, (1 - p) ** 2 * F.softplus(-logits), (1 - heat) ** 4 * p**2 * F.softplus(logits))
    distances = torch.cat([cell + 0.5 - low, high - cell - 0.5], 1)
    return (focal.sum() + 0.5 * (maps[image, 10:, y, x].exp() - distances).abs().sum()) / max(len(labels), 1)


class CenterNet(nn.Module):
    """A detector that returns `boxes`, `scores` and `labels` for each image in a list, as torchvision's do."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, images):
        return [self.detect(image) for image in images]

    def detect(self, image):
        maps = self.layers(image[None])[0]
        heat = maps[:10].sigmoid()
        labels, y, x = ((heat == F.max_pool2d(heat, 3, 1, 1)) & (heat > 0.05)).nonzero().T
        centres, distances = torch.stack([x, y], 1) + 0.5, maps[10:, y, x].T.exp()
        boxes = STRIDE * torch.cat([centres - distances[:, :2], centres + distances[:, 2:]], 1)
        boxes = boxes.clamp(min=0).minimum(torch.tensor([image.shape[2], image.shape[1]] * 2))
        return {"boxes": boxes, "scores": heat[labels, y, x], "labels": labels}


def load_centernet(data, cache):
    images, targets = digit_scenes(data / "mnist_train.npz", 8000, seed=0)
    batches = [(padded(images[i : i + 16]), targets[i : i + 16]) for i in range(0, len(images), 16)]
    layers = trained(centernet_layers, batches, centernet_loss, seed=0, epochs=3, lr=4e-3, cache=cache / "centernet.pt")
    return CenterNet(layers).eval()
