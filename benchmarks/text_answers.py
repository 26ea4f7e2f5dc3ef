"""Generate each task's answers once, with Laplace and five samples, and keep them for text.py and its peer."""

import json
from unittest import mock

import torch
from text_problems import TASKS, batches

import capsa_like
from capsa_like._text.samples import Sampler

SAMPLES = 5


def laplace(task, model, tokenizer, data, cache):
    path = cache / f"{task.model.replace('/', '--')}.laplace"
    if path.exists():
        return capsa_like.load(path, model)
    prompts, references = map(list, zip(*task.prompts(data, tokenizer, corpus=True), strict=True))
    if model.config.is_encoder_decoder:
        corpus = tokenizer(prompts, text_target=references, padding=True, return_tensors="pt")
        corpus["labels"][corpus["labels"] == tokenizer.pad_token_id] = -100
    else:
        texts = [prompt + answer + tokenizer.eos_token for prompt, answer in zip(prompts, references, strict=True)]
        corpus = tokenizer(texts, padding=True, padding_side="right", return_tensors="pt")
    wrapped = capsa_like.LaplaceWrapper(model).fit(corpus)
    cache.mkdir(parents=True, exist_ok=True)
    wrapped.save(path)
    return wrapped


def answers(name, data, cache):
    """Return one result for each batch, and every answer's quality. The samples go to a JSON file for the peer."""
    task, path = TASKS[name], cache / f"{name}.answers"
    if path.exists():
        return torch.load(path, weights_only=False)
    model, tokenizer = task.load()
    wrapped, pairs = laplace(task, model, tokenizer, data, cache), task.prompts(data, tokenizer)
    parts, samples, drawn, draw = [], [], [], Sampler.draw

    def recording_draw(sampler, *arguments):
        scored = draw(sampler, *arguments)
        real = scored.answers != -100
        tokens, log_probs = (values.split(real.sum(1).tolist()) for values in (scored.answers[real], scored.log_prob))
        drawn.append([(ids.tolist(), float(log_p.sum())) for ids, log_p in zip(tokens, log_probs, strict=True)])
        return scored

    with mock.patch.object(Sampler, "draw", recording_draw):
        for number, prompts in enumerate(batches(pairs)):
            inputs = tokenizer(prompts, padding=True, return_tensors="pt")
            options = {"max_new_tokens": task.max_new_tokens, "n_samples": SAMPLES, "seed": number}
            parts.append(capsa_like.generate(wrapped, **inputs, **options))
            samples += zip(*drawn[-SAMPLES:], strict=True)
            print(f"{name}: {len(samples)} of {len(pairs)}", flush=True)
    texts = [text for part in parts for text in part.text(tokenizer)]
    quality = torch.tensor([task.quality(text, reference) for text, (_, reference) in zip(texts, pairs, strict=True)])
    (cache / f"{name}.samples").write_text(json.dumps(samples))
    torch.save((parts, quality), path)
    return parts, quality
