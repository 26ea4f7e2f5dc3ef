"""Calibrate a text classifier from the Hugging Face hub on your own labelled texts, and let it abstain."""

import argparse
import csv
import random
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from matplotlib.ticker import PercentFormatter
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import capsa_like as cl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", type=Path, help="with the columns text and label. A label is one of the model's class names")
parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english", help="or a folder")
parser.add_argument("--max-error", type=float, default=0.1, help="the share of answers that may be wrong")
parser.add_argument("--out", type=Path, default=Path("results/pretrained_text.png"), help="the picture to write")
arguments = parser.parse_args()

with arguments.csv.open(encoding="utf-8-sig", newline="") as file:
    records = list(csv.DictReader(file, restval=""))
if not records or not {"text", "label"} <= records[0].keys():
    parser.error(f"{arguments.csv} needs a header line that names the columns text and label, and rows below it.")

model = AutoModelForSequenceClassification.from_pretrained(arguments.model)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)
class_ids = {name.lower(): index for index, name in model.config.id2label.items()}
if unknown := sorted({record["label"].lower() for record in records} - class_ids.keys()):
    parser.error(f"The model has no class {unknown[0]!r}. Its classes are {', '.join(class_ids)}.")

rows = [(record["text"], class_ids[record["label"].lower()]) for record in records]
random.Random(0).shuffle(rows)
fifth = len(rows) // 5
validation, held_out, test = rows[:fifth], rows[fifth : 3 * fifth], rows[3 * fifth :]


def loader(rows):
    def collate(batch):
        texts, labels = zip(*batch, strict=True)
        return tokenizer(texts, padding=True, truncation=True, return_tensors="pt"), torch.tensor(labels)

    return DataLoader(rows, batch_size=8, collate_fn=collate)


def labels_of(rows):
    return torch.tensor([label for _, label in rows])


wrapped = cl.wrap(model).fit(validation=loader(validation))
rule = cl.AbstentionRule(max_error=arguments.max_error).fit(wrapped.predict(loader(held_out)), labels_of(held_out))
out, labels = wrapped.predict(loader(test)), labels_of(test)
answered = rule(out)
print(wrapped.summary(), rule.summary(), sep="\n\n")

# The rest draws the picture, which compares the wrapper and its rule with the model alone on the test rows.
with torch.no_grad():
    bare = torch.cat([model(**inputs).logits.softmax(1) for inputs, _ in loader(test)])
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), width_ratios=[2, 3], layout="constrained")

left.plot([0, 1], [0, 1], ":", color="grey", label="perfect calibration", scalex=False, scaley=False)
for name, probabilities, colour in ("model alone", bare, "tab:orange"), ("wrapped", out.prediction, "tab:blue"):
    confidence, predicted = probabilities.max(1)
    bins = confidence.argsort().tensor_split(5)
    stated = [float(confidence[members].mean()) for members in bins]
    observed = [float((predicted == labels)[members].float().mean()) for members in bins]
    left.plot(stated, observed, "o-", color=colour, label=name, clip_on=False)
lowest = min(value for line in left.lines[1:] for value in line.get_xydata().flat) - 0.03
left.set(xlim=(lowest, 1), ylim=(lowest, 1), xlabel="how sure it says it is", ylabel="how often it is right")
left.set_title("Calibration", pad=10)
for axis in left.xaxis, left.yaxis:
    axis.set_major_formatter(PercentFormatter(1, decimals=0))
left.legend(loc="upper left")

correct = torch.stack([bare.argmax(1), out.prediction.argmax(1)]) == labels
answers = torch.stack([torch.ones_like(answered), answered])
n_right, n_wrong, n_abstained = (answers & correct).sum(1), (answers & ~correct).sum(1), (~answers).sum(1)
names = [
    f"{name}\n{wrong / max(wrong + right, 1):.0%} of answers wrong"
    for name, right, wrong in zip(
        ["model alone", "wrapped, with a rule"], n_right.tolist(), n_wrong.tolist(), strict=True
    )
]
start = torch.zeros(2)
outcomes = ("right", n_right, "#9ecae1"), ("wrong", n_wrong, "#fb6a4a"), ("abstained", n_abstained, "#d9d9d9")
for outcome, counts, colour in outcomes:
    bars = right.barh(names, counts, 0.6, left=start, color=colour, label=outcome)
    right.bar_label(bars, [count or "" for count in counts.tolist()], label_type="center")
    start = start + counts
right.invert_yaxis()
right.set(xlim=(0, len(test)), xlabel="test texts")
right.set_title(f"Abstaining to keep the error under {arguments.max_error:.0%}", pad=10)
right.legend(loc="center", ncols=3, frameon=False)
right.spines[["top", "right"]].set_visible(False)

arguments.out.parent.mkdir(parents=True, exist_ok=True)
figure.savefig(arguments.out, dpi=100)
print(f"\nWrote {arguments.out}")
