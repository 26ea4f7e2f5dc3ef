"""`Generation.fields` against a plain product over the tokens that overlap each value's bytes."""

import math
import random
import re
from dataclasses import replace
from itertools import accumulate, pairwise

import pytest
import tokenizers
import torch
import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

import capsa_like
from capsa_like import CapsaError, Generation

# Each value is marked as «path|text».
DOCUMENT = r"""{"items": [{"né": «items.0.né|"é🦜\"}, \\"», "price" :«items.0.price|-1.5e+3»},
 [«items.1.0|"鬱"»,«items.1.1|"鬱```"»,«items.1.2|null»], «items.2|[ ]»], "\u00e9\":": «é":|true», "e": «e|{}»,
 "a.b": «a\.b|""», "a": {"b": «a.b|12»}, "twice": {"x": 1}, "twice": «twice|"\ud83e\udd9c"»}"""
FRAMES = ["%s", " \n%s\n", "Voilà:\n```json\n%s\n```\nDone.", "```\n%s```"]


def cut(marked, seed):
    """Random tokens of the text's bytes, and for each value the positions of those that overlap it."""
    data, spans = b"", {}
    for plain, path, value in re.findall(r"([^«]*)(?:«(.*?)\|(.*?)»)?", marked):
        data += plain.encode() + value.encode()
        if value:
            spans[path] = set(range(len(data) - len(value.encode()), len(data)))
    stops = accumulate(random.Random(seed).choices(range(1, 6), k=len(data)))
    bounds = list(pairwise([0, *(stop for stop in stops if stop < len(data)), len(data)]))
    overlaps = {
        path: [i for i, bound in enumerate(bounds) if span & set(range(*bound))] for path, span in spans.items()
    }
    return [data[start:stop] for start, stop in bounds], overlaps


def products(overlaps, log_prob):
    expected = {path: math.prod(math.exp(log_prob[i]) for i in positions) for path, positions in overlaps.items()}
    return pytest.approx(expected, rel=1e-4, abs=0)


def reply_of(tokens, log_prob):
    content = [{"bytes": list(data), "logprob": value} for data, value in zip(tokens, log_prob, strict=True)]
    return {"choices": [{"logprobs": {"content": content}}]}


@pytest.mark.parametrize("frame", FRAMES)
def test_the_fields_of_replies(frame):
    for seed in range(10):
        tokens, overlaps = cut(frame % DOCUMENT, seed)
        log_prob = (-0.1 - torch.rand(len(tokens), generator=torch.Generator().manual_seed(seed))).tolist()
        assert Generation.from_logprobs(reply_of(tokens, log_prob)).fields() == [products(overlaps, log_prob)]


def test_the_fields_of_a_local_model():
    torch.manual_seed(0)
    rows = [cut(frame % DOCUMENT, seed) for seed, frame in enumerate(FRAMES * 2)]
    alphabet = bytes_to_unicode()
    spelled = [["".join(alphabet[byte] for byte in data) for data in tokens] for tokens, _ in rows]
    vocabulary = {text: i for i, text in enumerate(["<end>", *sorted({text for row in spelled for text in row})])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<end>"))
    backend.decoder = tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>")
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    gpt = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=len(vocabulary), **sizes))
    answers = [[*(vocabulary[text] for text in row), 0] for row in spelled]
    gen = capsa_like.score_text(gpt, answers, input_ids=torch.tensor([[1, 2]]))

    def expected(log_prob):
        return [products(overlaps, values) for (_, overlaps), values in zip(rows, log_prob.tolist(), strict=True)]

    assert gen.fields(tokenizer) == expected(gen.log_prob)
    constrained = replace(gen, allowed_log_prob=gen.log_prob / 10)
    assert capsa_like.cat([constrained[:1], constrained[1:]]).fields(tokenizer) == expected(gen.log_prob / 10)
    dictated = {"prefix_allowed_tokens_fn": lambda _, ids: [answers[0][len(ids) - 1]], "max_new_tokens": 200}
    forced = capsa_like.generate(gpt, torch.tensor([[1]]), **dictated)
    assert forced.fields(tokenizer) == [dict.fromkeys(rows[0][1], 1.0)]
    with pytest.raises(CapsaError, match="Pass its tokenizer"):
        gen.fields()


def test_only_json_has_fields():
    texts = ["Paris", '{"a": [1, 2', '{"a": 1} or not', "{'a': 1}", "1 apple", "```python\nx\n```", "", "[" * 10**4]
    gen = Generation.from_logprobs([reply_of([text.encode()], [0.0]) for text in [*texts, "9" * 5000]])
    assert gen.fields() == [None] * len(texts) + [{"": 1.0}]
