"""Calibrate a detector on your own labelled images, choose its boxes with a guarantee, and draw them.

The folder holds images that the model was not trained on, best 100 or more, and boxes.jsonl with a line for each.
Its boxes are corners in pixels:
{"image": "1.jpg", "labels": ["cat", "remote"], "boxes": [[12, 50, 310, 470], [40, 70, 175, 118]]}
DETR needs timm: pip install transformers timm matplotlib
"""

import argparse
import json
import random
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection

import capsa_like

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", type=Path)
parser.add_argument("--model", default="facebook/detr-resnet-50", help="or a folder")
parser.add_argument("--max-missed", type=float, default=0.4, help="the share of an image's objects that may be missed")
arguments = parser.parse_args()

model = AutoModelForObjectDetection.from_pretrained(arguments.model)
processor = AutoImageProcessor.from_pretrained(arguments.model)


def read(line):
    """An image as the model's input, and its objects as in training: classes, and relative centres and sizes."""
    row = json.loads(line)
    image = Image.open(arguments.folder / row["image"]).convert("RGB")
    low, high = (torch.tensor(row["boxes"]).reshape(-1, 2, 2) / torch.tensor(image.size)).unbind(1)
    labels = [model.config.label2id[name] for name in row["labels"]]
    target = {"class_labels": labels, "boxes": torch.cat([(low + high) / 2, high - low], 1)}
    return processor(images=image, return_tensors="pt")["pixel_values"][0], target


lines = (arguments.folder / "boxes.jsonl").read_text().splitlines()
random.Random(0).shuffle(lines)
n_test = len(lines) // 4
test_images, test_targets = zip(*map(read, lines[:n_test]), strict=True)
images, targets = zip(*map(read, lines[n_test:]), strict=True)

wrapped = capsa_like.wrap(model, task="detection").fit(validation=(images, targets))
print(wrapped.summary())

validation = wrapped.predict(images)  # a detector's rules may be fitted on the same images
risk = capsa_like.RiskRule(max_missed=arguments.max_missed).fit(validation, targets)
edges = capsa_like.ConformalRule(0.9).fit(validation, targets)

out = wrapped.predict(test_images)
metrics = capsa_like.evaluate(out, test_targets)
print(f"Boxes above 0.5: confidence {metrics['confidence']:.2f}, precision {metrics['precision']:.2f}.")

keep, margins = risk(out), edges(out)
capsa_like.plot_boxes(out, test_images, row=0, keep=keep, margins=margins, names=model.config.id2label)
plt.savefig("boxes.png", dpi=150, bbox_inches="tight")
print(f"The rule keeps {keep.sum():,} of {len(keep):,} boxes. boxes.png shows those of one image.")
