"""A Hugging Face classifier as it comes. Its training data is not at hand, so dropout is the wrapper to use."""

import argparse

from transformers import AutoModelForSequenceClassification, AutoTokenizer

from capsa_like import DropoutWrapper

TEXTS = [
    "A warm, funny and beautifully acted film.",
    "Two hours of my life that I want back.",
    "Not as bad as the first one, which is not saying much.",
    "Der Zug nach Bremen fährt heute von Gleis vier.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilbert-base-uncased-finetuned-sst-2-english", help="or a folder")
name = parser.parse_args().model

model, tokenizer = AutoModelForSequenceClassification.from_pretrained(name), AutoTokenizer.from_pretrained(name)
out = DropoutWrapper(model, n_samples=50)(**tokenizer(TEXTS, padding=True, return_tensors="pt"))

print(f"{'label':<10}{'p':>6}{'aleatoric':>11}{'epistemic':>11}")
for text, row in zip(TEXTS, out, strict=True):
    label = model.config.id2label[int(row.prediction.argmax())]
    print(f"{label:<10}{row.prediction.max():>6.3f}{row.aleatoric:>11.4f}{row.epistemic:>11.4f}  {text}")
