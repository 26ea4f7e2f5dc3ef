"""Measure how well scores find wrong answers under a JSON grammar, over the allowed tokens and over all tokens.

`score_text` gives the unconstrained scores of the same tokens.
"""

import csv
import functools

import numpy as np
from shared import print_table, run_parts
from sklearn.metrics import roc_auc_score
from text_problems import Task, batches

import capsa_like

FLAN, SMOL = "google/flan-t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
TOPICS = ("weather", "recipe", "traffic", "calories", "spelling", "insurance", "taxes", "vaccines")
INTENTS = ("alarm", "balance", "directions", "translate", "timer", "definition")
VERDICTS = {"entailment": "yes", "neutral": "it is not possible to tell", "contradiction": "no"}


def labelled(file_name, names):
    """Return a function that reads the rows whose label is among `names`, each with the text for its label."""
    names = names if isinstance(names, dict) else {name: name for name in names}

    def read(data):
        with (data / file_name).open(encoding="utf-8", newline="") as file:
            rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
            return [(row, names[row["label"]]) for row in rows if row["label"] in names]

    return read


def task(model, rows, prompt, count):
    return Task(model, rows, prompt, None, 1, 24, count)


_INTENTS, _LISTED = labelled("clinc150_test.tsv", INTENTS), ", ".join(INTENTS)
_NLI = "Premise: {premise}\nHypothesis: {hypothesis}\nDoes the premise entail the hypothesis?\nOPTIONS:\n- "
TASKS = {  # each with the form of an answer. T5's vocabulary has no braces
    "flan-t5-small, 8 topics that the prompt does not list": (
        task(FLAN, labelled("clinc150_test.tsv", TOPICS), "Give a one-word topic in JSON: {text}", 240),
        '"topic": "{}"',
    ),
    "flan-t5-small, 6 listed intents": (
        task(FLAN, _INTENTS, "{text}\nWhat is this request about? OPTIONS: " + _LISTED, 180),
        '{}", "done": true',
    ),
    "flan-t5-small, SNLI": (
        task(FLAN, labelled("snli_dev.tsv", VERDICTS), _NLI + "\n- ".join(VERDICTS.values()), 200),
        '{}", "done": true',
    ),
    "SmolLM2, 6 listed intents": (
        task(SMOL, _INTENTS, "{text}\nGive this request's topic (" + _LISTED + ") as JSON.", 120),
        '{{"topic": "{}"}}',
    ),
}


def next_tokens(answers, start, end_token, _, ids):
    """Return the tokens that continue one of `answers`, which begin at `start` in `ids`."""
    written = ids[start:].tolist()
    return sorted({a[len(written)] for a in answers if a[: len(written)] == written and a != written}) or [end_token]


def measure(task, form, data):
    model, tokenizer = task.load()
    pairs, end = task.prompts(data, tokenizer), tokenizer.eos_token_id
    answers = {label: [*tokenizer.encode(form.format(label), add_special_tokens=False), end] for _, label in pairs}
    constrained, unconstrained = [], []
    for prompts in batches(pairs):
        inputs = tokenizer(prompts, padding=True, return_tensors="pt")
        start = 1 if model.config.is_encoder_decoder else inputs.input_ids.shape[1]
        grammar = functools.partial(next_tokens, answers.values(), start, end)
        gen = capsa_like.generate(model, **inputs, max_new_tokens=task.max_new_tokens, prefix_allowed_tokens_fn=grammar)
        constrained.append(gen)
        unconstrained.append(capsa_like.score_text(model, gen.answers, **inputs))
    gen, plain = capsa_like.cat(constrained), capsa_like.cat(unconstrained)
    written = [row[row >= 0].tolist() for row in gen.answers]
    wrong = np.array([tokens != answers[label] for tokens, (_, label) in zip(written, pairs, strict=True)])
    scores = {"all tokens": plain.uncertainty, "uncertainty": gen.uncertainty, "overruled": gen.scores["overruled"]}
    figures = {"chance": 1 / len(answers), "accuracy": 1 - wrong.mean()}
    figures |= {f"AUROC, {name}": roc_auc_score(wrong, score.numpy()) for name, score in scores.items()}
    return {name: f"{figure:.2f}" for name, figure in figures.items()}


def run_grammar(data, cache, out):
    rows = [{"task": name} | measure(*task_and_form, data) for name, task_and_form in TASKS.items()]
    print_table(rows)
    return rows


if __name__ == "__main__":
    run_parts(__doc__, {"grammar": run_grammar})
