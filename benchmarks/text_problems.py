"""Define prompts, reference answers and measures of quality. Nothing of ours is imported, so the peer can use this."""

import csv
import json
import random
import re
import string
from collections import Counter
from dataclasses import dataclass

import torch
import transformers

BATCH = 32


def word_f1(answer, reference):
    """Return SQuAD's word-level F1, which ignores case, punctuation and articles."""

    def words(text):
        plain = text.lower().translate(str.maketrans("", "", string.punctuation))
        return Counter(re.sub(r"\b(a|an|the)\b", " ", plain).split())

    answer_words, reference_words = words(answer), words(reference)
    return 2 * (answer_words & reference_words).total() / max(1, answer_words.total() + reference_words.total())


def chrf(answer, reference):
    """Return chrF (Popović, 2015) with β = 2, on character n-grams up to 6 without spaces."""

    def grams(text, n):
        text = "".join(text.split())
        return Counter(text[at : at + n] for at in range(len(text) - n + 1))

    pairs = [(grams(answer, n), grams(reference, n)) for n in range(1, 7)]
    precision, recall = (sum((a & b).total() / max(1, (a, b)[side].total()) for a, b in pairs) / 6 for side in (0, 1))
    return 5 * precision * recall / max(1e-12, 4 * precision + recall)


def questions(data):
    passages = map(json.loads, (data / "xquad_en.jsonl").read_text("utf-8").splitlines())
    return [
        ({**question, "context": passage["context"]}, question["answer"])
        for passage in passages
        for question in passage["questions"]
    ]


def sentences(data):
    with (data / "ntrex_en_de.tsv").open(encoding="utf-8", newline="") as file:
        return [(row, row["german"]) for row in csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)]


def originals(data):
    return [(row, row["english"]) for row, _ in sentences(data)]


@dataclass(frozen=True)
class Task:
    model: str
    rows: object
    template: str
    quality: object
    good: float
    """The quality from which an answer counts as correct."""
    max_new_tokens: int
    count: int
    start: int = 0

    def load(self):
        causal = not transformers.AutoConfig.from_pretrained(self.model).is_encoder_decoder
        kind = transformers.AutoModelForCausalLM if causal else transformers.AutoModelForSeq2SeqLM
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.model, padding_side="left" if causal else "right")
        return kind.from_pretrained(self.model, dtype=torch.float32), tokenizer

    def prompts(self, data, tokenizer, corpus=False):
        """Return (prompt, reference) pairs by rising length, to save padding. `corpus` gives other rows to fit on."""
        rows = self.rows(data)
        random.Random(0).shuffle(rows)
        rows = rows[-(48 if tokenizer.chat_template else 150) :] if corpus else rows[self.start :][: self.count]
        pairs = [(self.template.format(**row), reference) for row, reference in rows]
        if tokenizer.chat_template:
            chat = {"tokenize": False, "add_generation_prompt": True}
            pairs = [(tokenizer.apply_chat_template([{"role": "user", "content": p}], **chat), r) for p, r in pairs]
        return sorted(pairs, key=lambda pair: len(tokenizer(pair[0]).input_ids))


_ASKED = "{context}\n\nAnswer in a few words from the text: {question}"
TASKS = {
    "flan-t5-small, XQuAD": Task(
        "google/flan-t5-small", questions, "question: {question} context: {context}", word_f1, 0.5, 20, 600
    ),
    "t5-small, NTREX": Task(
        "google-t5/t5-small", sentences, "translate English to German: {english}", chrf, 0.45, 96, 600
    ),
    "SmolLM2, XQuAD": Task("HuggingFaceTB/SmolLM2-135M-Instruct", questions, _ASKED, word_f1, 0.01, 24, 500),
}

OTHERS = {  # these played no part in the choice of `uncertainty`
    "flan-t5-small, XQuAD, other questions and wording": Task(
        "google/flan-t5-small", questions, "Read this: {context}\n\nNow answer: {question}", word_f1, 0.5, 20, 440, 600
    ),
    "flan-t5-small, NTREX, from German": Task(
        "google/flan-t5-small", originals, "Translate to English: {german}", chrf, 0.45, 64, 400, 600
    ),
}


def batches(pairs):
    return [[prompt for prompt, _ in pairs[at : at + BATCH]] for at in range(0, len(pairs), BATCH)]
