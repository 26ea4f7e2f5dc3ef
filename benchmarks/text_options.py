"""Measure the quality and cost of prompted language models as classifiers: bare, with a temperature, and wrapped.

Each prompt passes through the model once. What the classifier's last layer receives is cached, and the wrappers are
fitted on that layer alone. The part "options-check" compares that with wrapping the whole classifier.
"""

import csv
import functools
import random
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from shared import print_table, run_parts
from torch import nn
from torch.overrides import TorchFunctionMode
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

import capsa_like

MODELS = {"flan-t5-small": "google/flan-t5-small", "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct"}
TRAINING, LABELLED, FURTHER, SPLITS, BATCH = 300, 500, 400, 5, 16
INTENTS = ["balance", "book_flight", "calories", "lost_luggage", "oil_change_how"]
INTENTS += ["pay_bill", "recipe", "report_fraud", "traffic", "transfer"]


class Task(NamedTuple):
    files: list[str]
    prompt: str
    options: dict[str, str]  # for each label
    cue: str = ""  # ends a causal model's prompt


TASKS = {
    "SNLI": Task(
        ["snli_test"],
        '{premise}\nDoes it follow that "{hypothesis}" yes, maybe or no?',
        {"entailment": "yes", "neutral": "maybe", "contradiction": "no"},
        cue="\nAnswer:",
    ),
    "CLINC150": Task(
        ["clinc150_train", "clinc150_dev", "clinc150_test"],
        'Request: "{text}"\nTopic of the request:',
        {intent: intent.removesuffix("_how").replace("_", " ") for intent in INTENTS},
    ),
}


@functools.cache
def load(name):
    kind = AutoModelForSeq2SeqLM if "t5" in name else AutoModelForCausalLM
    return kind.from_pretrained(MODELS[name], dtype=torch.float32), AutoTokenizer.from_pretrained(MODELS[name])


def problem(name, task, data):
    """Return the classifier, a function from row numbers to its inputs, the prompts' lengths and the labels."""
    (model, tokenizer), rows = load(name), []
    for file in task.files:
        with open(data / f"{file}.tsv", newline="") as lines:
            table = csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE)
            rows += [row for row in table if row["label"] in task.options]
    rows = random.Random(0).sample(rows, LABELLED + FURTHER)
    cue, space = ("", "") if model.config.is_encoder_decoder else (task.cue, " ")
    prompts = tokenizer([task.prompt.format(**row) + cue for row in rows])["input_ids"]
    options = tokenizer([space + option for option in task.options.values()], add_special_tokens=False)

    def inputs(numbers):
        return dict(tokenizer.pad({"input_ids": [prompts[number] for number in numbers]}, return_tensors="pt"))

    labels = torch.tensor([list(task.options).index(row["label"]) for row in rows])
    return capsa_like.as_classifier(model, options), inputs, torch.tensor(list(map(len, prompts))), labels


class LastLinear(TorchFunctionMode):
    """A mode that records the arguments of the last `F.linear`: features, weight and offset."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is F.linear:
            self.args = args
        return func(*args, **(kwargs or {}))


class CachedClassifier(nn.Module):
    """The classifier's last layer, on its features and offset side by side."""

    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, x):
        features, offset = x.split(self.weight.shape[::-1], 1)
        return F.linear(features, self.weight, offset)


def cached(name, task_name, data, cache):
    """Return the last layer, its inputs and the labels."""
    path = cache / f"options {name} {task_name}.pt"
    if not path.exists():
        classifier, inputs, lengths, labels = problem(name, TASKS[task_name], data)
        order, parts = lengths.argsort(), []
        for numbers in order.split(BATCH):
            with torch.no_grad(), LastLinear() as last:
                classifier(**inputs(numbers))
            parts.append(torch.cat([last.args[0], last.args[2]], 1))
        cache.mkdir(parents=True, exist_ok=True)
        torch.save((classifier.weight.detach(), torch.cat(parts)[order.argsort()], labels), path)
    weight, x, y = torch.load(path)
    return CachedClassifier(weight).eval(), x, y


def measures(probabilities, y):
    """Return accuracy, NLL, and the coverage and size of 90% sets, which each half of the rows calibrates in turn."""
    sets = torch.zeros_like(probabilities, dtype=torch.bool)
    is_even = torch.arange(len(y)) % 2 == 0
    for half in (is_even, ~is_even):
        rule = capsa_like.ConformalRule(0.9).fit(as_result(probabilities[half]), y[half])
        sets[~half] = rule(as_result(probabilities[~half]))
    accuracy, nll = (probabilities.argmax(1) == y).double().mean(), F.nll_loss(probabilities.log(), y)
    return [accuracy, nll, sets[range(len(y)), y].double().mean(), sets.sum(1).double().mean()]


def as_result(probabilities):
    return capsa_like.decompose(probabilities.log()[None], task="classification")


def quality(data, cache, out):
    """Average over random splits into labelled and further rows. The temperature is fitted on all the labelled ones."""
    rows, ratios = [], []
    for name in MODELS:
        for task_name in TASKS:
            model, x, y = cached(name, task_name, data, cache)
            logits, results = model(x).detach().double(), {"bare": [], "temperature": [], "wrap": []}
            for seed in range(SPLITS):
                order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
                train, held_out, labelled, new = *order[:LABELLED].tensor_split([TRAINING]), *order.split(LABELLED)
                gain = min(torch.logspace(-3, 1, 400), key=lambda g: F.cross_entropy(g * logits[labelled], y[labelled]))
                wrapped = capsa_like.wrap(model).fit(x[train], y[train], validation=(x[held_out], y[held_out]))
                results["bare"].append(measures(logits[new].softmax(1), y[new]))
                results["temperature"].append(measures((gain * logits[new]).softmax(1), y[new]))
                results["wrap"].append(measures(wrapped(x[new]).prediction.double(), y[new]))
            means = {way: torch.tensor(values).mean(0).tolist() for way, values in results.items()}
            ratios.append(means["wrap"][1] / means["temperature"][1])
            for way, values in means.items():
                cells = zip(("accuracy", "NLL", "coverage", "set size"), values, strict=True)
                rows.append({"": f"{name}, {task_name}", "method": way} | {key: f"{v:.3f}" for key, v in cells})
    print_table(rows)
    mean = sum(ratios) / len(ratios)
    print(f"NLL of wrap over a temperature's: {[round(ratio, 2) for ratio in ratios]}, mean {mean:.2f}\n")
    return rows


def check(data, cache, out):
    """Fit `wrap` on the whole classifier and on its cached last layer, on the shortest prompts, and compare them."""
    rows = []
    for name, task_name in (("flan-t5-small", "SNLI"), ("flan-t5-small", "CLINC150")):
        classifier, inputs, lengths, y = problem(name, TASKS[task_name], data)
        model, x, _ = cached(name, task_name, data, cache)
        train, held_out, new = lengths.argsort()[:136].split(64)
        whole, part = capsa_like.wrap(classifier), capsa_like.wrap(model)
        whole.fit([(inputs(train), y[train])], validation=[(inputs(held_out), y[held_out])])
        part.fit([(x[train], y[train])], validation=[(x[held_out], y[held_out])])
        real, ours = whole(**inputs(new)), part(x[new])
        gaps = {key: (getattr(real, key) - getattr(ours, key)).abs().max() for key in ("prediction", "epistemic")}
        rows.append({"": f"{name}, {task_name}"} | {f"{key} off by": f"{gap:.0e}" for key, gap in gaps.items()})
    print_table(rows)
    return rows


@torch.no_grad()
def cost(data, cache, out):
    """Time a call against the model's pass with its head at one position, as the fastest of five interleaved rounds."""
    rows = []
    for name in MODELS:
        for task_name, task in TASKS.items():
            classifier, inputs, lengths, _ = problem(name, task, data)
            model, longest = classifier.model, classifier.options.shape[1]
            row = {"": f"{name}, {task_name}", "options": len(task.options), "tokens in the longest": longest}
            for count in (1, 8):
                batch, times = inputs(lengths.argsort()[len(lengths) // 2 :][:count]), []
                last = {"logits_to_keep": 1}
                if model.config.is_encoder_decoder:
                    last = {"decoder_input_ids": torch.zeros(count, 1, dtype=torch.long)}
                for call in [functools.partial(model, **last, use_cache=False), classifier] * 5:
                    start = time.process_time()
                    call(**batch)
                    times.append(time.process_time() - start)
                row[f"passes, batch of {count}"] = f"{min(times[1::2]) / min(times[::2]):.2f}"
            rows.append(row)
    print_table(rows)
    return rows


if __name__ == "__main__":
    run_parts(__doc__, {"options": quality, "options-check": check, "options-cost": cost})
