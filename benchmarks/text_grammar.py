"""Answers under a JSON grammar: how well `uncertainty` finds the wrong ones, among the allowed tokens and among all.

The model names the intent of a CLINC150 request. `score_text` gives the unconstrained scores of the same tokens.
"""

import csv
import functools

import numpy as np
import torch
from shared import print_table, run_parts
from sklearn.metrics import roc_auc_score
from text_problems import Task, batches

import capsa_like

INTENTS = ("weather", "recipe", "traffic", "calories", "spelling", "insurance", "taxes", "vaccines")
PROMPT = "Give a one-word topic in JSON: {text}"
FORM = '"topic": "{}"'  # of an answer. T5's vocabulary has no braces
RESAMPLES = 1000


def requests(data):
    with (data / "clinc150_test.tsv").open(encoding="utf-8", newline="") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        return [(row, row["label"]) for row in rows if row["label"] in INTENTS]


def next_tokens(answers, end_token, _, ids):
    """The grammar: the tokens that continue one of `answers` after `ids`, of which the first starts the decoder."""
    written = ids[1:].tolist()
    return sorted({a[len(written)] for a in answers if a[: len(written)] == written and a != written}) or [end_token]


def measure(data, cache, out):
    task = Task("google/flan-t5-small", requests, PROMPT, None, 1, 24, None)
    model, tokenizer = task.load()
    pairs, end = task.prompts(data, tokenizer), tokenizer.eos_token_id
    answers = {label: [*tokenizer.encode(FORM.format(label), add_special_tokens=False), end] for _, label in pairs}
    grammar = functools.partial(next_tokens, answers.values(), end)
    constrained, unconstrained = [], []
    for prompts in batches(pairs):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        gen = capsa_like.generate(model, **inputs, max_new_tokens=task.max_new_tokens, prefix_allowed_tokens_fn=grammar)
        constrained.append(gen)
        unconstrained.append(capsa_like.score_text(model, gen.answers, **inputs))
    gen, plain = capsa_like.cat(constrained), capsa_like.cat(unconstrained)
    written = [row[row >= 0].tolist() for row in gen.answers]
    wrong = np.array([tokens != answers[label] for tokens, (_, label) in zip(written, pairs, strict=True)])

    forced = torch.zeros_like(gen.tokens.mask)
    for row, tokens in enumerate(written):
        for at in range(len(tokens)):
            forced[row, at] = len(grammar(row, gen.sequences[row, : at + 1])) == 1
    cost = plain.tokens.total - plain.log_prob  # each token's part of `uncertainty`

    def auroc(scored, rows=slice(None)):
        return roc_auc_score(wrong[rows], scored.uncertainty.numpy()[rows])

    resamples = np.random.default_rng(0).integers(len(wrong), size=(RESAMPLES, len(wrong)))
    low, high = np.quantile([auroc(gen, rows) - auroc(plain, rows) for rows in resamples], [0.025, 0.975])
    result = {
        "accuracy": f"{1 - wrong.mean():.2f}",
        "forced tokens": f"{forced.sum() / gen.tokens.mask.sum():.0%}",
        "their share of the unconstrained score": f"{cost[forced].sum() / cost.sum():.0%}",
        "AUROC among all tokens": f"{auroc(plain):.3f}",
        "AUROC among allowed tokens": f"{auroc(gen):.3f}",
        "gain, 95% interval": f"{low:.2f} to {high:.2f}",
    }
    print_table([result])
    return result


if __name__ == "__main__":
    run_parts(__doc__, {"grammar": measure})
