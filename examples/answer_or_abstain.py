"""A small language model answers questions on short texts, and hands over those that it is likely to get wrong."""

import argparse
import random

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

import capsa_like

NAMES = ["Anna", "Ben", "Carla", "David", "Elena", "Frank", "Grace", "Hugo"]
CITIES = ["Oslo", "Lima", "Cairo", "Paris", "Tokyo", "Dublin", "Rome", "Boston"]
JOBS = ["nurse", "pilot", "farmer", "lawyer", "chef", "teacher"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google/flan-t5-small", help="an encoder-decoder, or its folder")
parser.add_argument("--questions", type=int, default=900, help="a third each for the confidence, the rule and a test")
arguments = parser.parse_args()


def question():
    """With its answer. As in a search, the text does not always hold it."""
    name, city, job = map(random.choice, (NAMES, CITIES, JOBS))
    cases = [(f"{name} lives in {city}.", f"Where does {name} live?", city)]
    cases += [(f"{name} is a {job}.", f"What is {name}'s job?", job)]
    (fact, asked, answer), (other, _, _) = random.sample(cases, 2)
    return f"{other} {fact if random.random() < 0.7 else ''} {asked}".replace("  ", " "), answer


random.seed(0)
prompts, truths = zip(*(question() for _ in range(arguments.questions)), strict=True)
model, tokenizer = (
    AutoModelForSeq2SeqLM.from_pretrained(arguments.model),
    AutoTokenizer.from_pretrained(arguments.model),
)

batches = (tokenizer(prompts[at : at + 50], padding=True, return_tensors="pt") for at in range(0, len(prompts), 50))
gen = capsa_like.cat(capsa_like.generate(model, **inputs, max_new_tokens=4) for inputs in batches)
correct = torch.tensor([truth in text for text, truth in zip(gen.text(tokenizer), truths, strict=True)])

first, second, new = torch.arange(len(gen)).tensor_split(3)
confidence = capsa_like.Confidence().fit(gen[first], correct[first])
rule = capsa_like.AbstentionRule(max_error=0.2, score=confidence).fit(gen[second], correct[second])
answered = rule(gen[new])

print(rule.summary())
print(f"Of {len(new)} new questions, the model alone gets {1 - correct[new].float().mean():.0%} wrong.")
print(f"With the rule it answers {answered.sum()}, and gets {(~correct[new] & answered).sum()} of those wrong.\n")
for row in new[:8]:
    response = gen[row]
    print(
        f"{confidence(response).item():.2f}  "
        f"{response.text(tokenizer)[0] if rule(response) else '(handed over)':<15}{prompts[row]}"
    )
