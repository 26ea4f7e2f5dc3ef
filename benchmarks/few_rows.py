"""Measure how many labelled rows a downloaded classifier needs, and how to split them between `validation` and a rule.

The data folder needs NLTK's corpus product_reviews_1 (Hu and Liu, 2004). The model's last layer is wrapped on cached
features, so novelty reads no early layer here.
"""

import re
import warnings
from collections import defaultdict
from statistics import mean

import torch
import torch.nn.functional as F
from classifiers import cached
from shared import print_table, run_parts
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import capsa_like as cl

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SIZES, REPEATS = (25, 50, 100, 200, 400), 5


def product_reviews(data):
    """Return the sentences whose opinions, written as in `battery[+2]##sentence`, all have one sign. 1 is positive."""
    rows = {}
    for path in sorted((data / "product_reviews_1").glob("*.txt")):
        for line in path.read_text("latin-1").splitlines():
            opinions, _, sentence = line.partition("##")
            signs = set(re.findall(r"\[([+-])\d\]", opinions))
            if len(signs) == 1 and sentence.strip():
                rows[sentence.strip()] = int(signs == {"+"})
    return list(rows.items())


def inputs_of(head, model, batches):
    features = []
    with head.register_forward_pre_hook(lambda _, inputs: features.append(inputs[0])):
        for batch in batches:
            model(**batch)
    return torch.cat(features)


def texts(data, cache):
    model = AutoModelForSequenceClassification.from_pretrained(MODEL)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    sentences, labels = zip(*sorted(product_reviews(data), key=lambda row: len(row[0])), strict=True)
    batches = (
        tokenizer(sentences[at : at + 32], padding=True, return_tensors="pt") for at in range(0, len(labels), 32)
    )
    features = cached(cache / "few_rows_texts.pt", lambda: inputs_of(model.classifier, model, batches))
    return model.classifier, features, torch.tensor(labels)


def measure(head, x, y):
    """Return means over random splits, on the rows that are left after 400 for `validation` and 400 for a rule."""
    quality, answered = defaultdict(lambda: defaultdict(list)), defaultdict(lambda: defaultdict(list))

    def record(size, probabilities, labels):
        quality[size]["NLL"].append(float(F.nll_loss(probabilities.log(), labels)))
        quality[size]["accuracy"].append(float((probabilities.argmax(1) == labels).float().mean()))

    for seed in range(REPEATS):
        order = torch.randperm(len(y), generator=torch.Generator().manual_seed(seed))
        validation, held_out, test = order.tensor_split([max(SIZES), 2 * max(SIZES)])
        record(0, head(x[test]).detach().softmax(1), y[test])
        for size in SIZES:
            wrapped = cl.wrap(head).fit(validation=(x[validation[:size]], y[validation[:size]]))
            held_out_result, out = wrapped.predict(x[held_out]), wrapped.predict(x[test])
            record(size, out.prediction, y[test])
            quality[size]["mean epistemic"].append(float(out.epistemic.mean()))
            for count in SIZES[1:]:
                with warnings.catch_warnings(action="ignore", category=cl.CapsaWarning):  # it may answer no row
                    rule = cl.AbstentionRule(max_error=0.1).fit(held_out_result[:count], y[held_out[:count]])
                answered[size][f"answered, rule on {count}"].append(float(rule(out).float().mean()))

    columns = [*quality[SIZES[0]], *answered[SIZES[0]]]
    table = []
    for size in quality:
        means = {name: round(mean(values), 3) for name, values in (quality[size] | answered[size]).items()}
        table.append({"validation rows": size} | {name: means.get(name, "") for name in columns})
    print_table(table)
    return table


if __name__ == "__main__":
    run_parts(__doc__, {"few_rows": lambda data, cache, out: measure(*texts(data, cache))})
