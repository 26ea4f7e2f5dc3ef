"""Calibrate an image classifier from the Hugging Face hub on your own photographs, and decide what to do with each."""

import argparse
import random
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from PIL import Image
from torch.utils.data import DataLoader
from transformers import AutoImageProcessor, AutoModelForImageClassification

import capsa_like as cl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="with a folder of images for each class, named as the model names it")
parser.add_argument("--model", default="microsoft/resnet-18", help="or a folder")
parser.add_argument("--coverage", type=float, default=0.95, help="how often a set must hold the true class")
parser.add_argument("--show", type=Path, nargs="+", help="the images to draw. The default is six test images")
parser.add_argument("--out", type=Path, default=Path("results/pretrained_images.png"), help="the picture to write")
arguments = parser.parse_args()

paths = sorted(path for path in arguments.folder.glob("*/*") if path.suffix.lower() in Image.registered_extensions())
names = sorted({path.parent.name for path in paths})
if len(names) < 2:
    parser.error(f"{arguments.folder} needs at least two folders of images, one for each class.")

model = AutoModelForImageClassification.from_pretrained(arguments.model)
processor = AutoImageProcessor.from_pretrained(arguments.model)


def class_id(name):
    """The model's class of this name. An ImageNet label lists several names, as in "tabby, tabby cat"."""
    labels = model.config.id2label
    matches = [index for index, label in labels.items() if name == str(index) or name in (label, *label.split(", "))]
    if len(matches) != 1:
        parser.error(f"{len(matches)} classes are named {name!r}. Name the folder by a class's number in id2label.")
    return matches[0]


def pixels(paths):
    return processor([Image.open(path).convert("RGB") for path in paths], return_tensors="pt")


def labels_of(paths):
    return torch.tensor([names.index(path.parent.name) for path in paths])


def loader(paths):
    return DataLoader(paths, batch_size=16, collate_fn=lambda batch: (pixels(batch), labels_of(batch)))


class_ids = [class_id(name) for name in names]
random.Random(0).shuffle(paths)
third = len(paths) // 3
validation, held_out, test = paths[:third], paths[third : 2 * third], paths[2 * third :]

wrapped = cl.wrap(model, output_fn=lambda output: output.logits[:, class_ids]).fit(validation=loader(validation))
held_out_result = wrapped.predict(loader(held_out))
set_rule = cl.ConformalRule(coverage=arguments.coverage).fit(held_out_result, labels_of(held_out))
ood_rule = cl.NoveltyRule(false_alarms=0.05).fit(held_out_result)

out, labels = wrapped.predict(loader(test)), labels_of(test)
sets = set_rule(out)
coverage = sets.gather(1, labels[:, None]).float().mean()
print(wrapped.summary(), end="\n\n")
print(f"On {len(test)} test images, the accuracy is {cl.evaluate(out, labels)['accuracy']:.0%}.")
print(f"A set has {sets.sum(1).float().mean():.2f} classes on average, and {coverage:.0%} hold the true class.")
print(f"{ood_rule(out).float().mean():.0%} of the images are flagged as out-of-distribution.")

# The rest draws each image above its probabilities, with the classes of its set in colour.
shown = arguments.show or test[:6]
result = wrapped(**pixels(shown))
figure, axes = plt.subplots(
    2, len(shown), figsize=(2.1 * len(shown), 4.2), height_ratios=[2, 1], squeeze=False, layout="constrained"
)
columns = zip(shown, result, set_rule(result), ood_rule(result), *axes, strict=True)
for path, row, in_set, is_ood, top, bottom in columns:
    if is_ood:
        decision, colour = "reject: out of\ndistribution", "tab:red"
    elif in_set.sum() == 1:
        decision, colour = f"answer:\n{names[int(row.prediction.argmax())]}", "tab:green"
    else:
        decision, colour = f"unsure: one of\n{int(in_set.sum())} classes", "tab:orange"
    top.imshow(Image.open(path).convert("RGB"))
    top.set_title(decision, color=colour, weight="bold", parse_math=False)
    top.set_xlabel(f"{path.stem}\nnovelty {float(row.novelty):.1f}", parse_math=False)
    top.set(xticks=[], yticks=[])
    for rank, index in enumerate(row.prediction.argsort(descending=True)[:3].tolist()):
        probability = float(row.prediction[index])
        bottom.barh(-rank, probability, color=colour if in_set[index] and not is_ood else "grey", alpha=0.4)
        bottom.text(0.02, -rank, f"{probability:.0%} {names[index]}", va="center", parse_math=False)
    bottom.set(xlim=(0, 1))
    bottom.axis("off")

arguments.out.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(arguments.out, dpi=90)
print(f"Wrote {arguments.out}")
