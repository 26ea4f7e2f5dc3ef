"""`Generation.from_logprobs`, on the `openai` package's types and on replies that llama.cpp gave for SmolLM2-135M."""

import copy
import json
import math
import pickle
from pathlib import Path

import pytest
import torch
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response
from torch.testing import assert_close

import capsa_like
from capsa_like import AbstentionRule, CapsaError, CapsaWarning, Confidence, DriftMonitor, Generation

read = Generation.from_logprobs
LLAMA_CPP = json.loads(Path(__file__).with_name("llama_cpp_replies.json").read_text())
HEADER = {"id": "1", "created": 0, "model": "m"}


def token(text, p, top=()):
    def entry(data, p):
        return {"token": data.decode(errors="replace"), "bytes": list(data), "logprob": math.log(p) if p > 0 else p}

    data = text.encode() if isinstance(text, str) else text
    return entry(data, p) | {"top_logprobs": [entry(data if q == p else data + b"x", q) for q in top]}


def chat(tokens, text=None, reason="stop", model="m"):
    choice = {"index": 0, "finish_reason": reason, "message": {"role": "assistant", "content": text}}
    if text is None:
        del choice["message"]
    return HEADER | {
        "object": "chat.completion",
        "model": model,
        "choices": [choice | {"logprobs": {"content": tokens}}],
    }


def response(*parts):
    content = [{"type": "output_text", "annotations": [], "text": text, "logprobs": tokens} for text, tokens in parts]
    message = {"id": "2", "type": "message", "role": "assistant", "status": "incomplete", "content": content}
    options = {"parallel_tool_calls": False, "tool_choice": "auto", "tools": [], "created_at": 0}
    output = [{"id": "3", "type": "reasoning", "summary": []}, message]
    cut = {"incomplete_details": {"reason": "max_output_tokens"}}
    return HEADER | options | cut | {"object": "response", "output": output}


def completion(text, tokens, log_probs, tops, reason="length"):
    logprobs = {"tokens": tokens, "token_logprobs": log_probs, "top_logprobs": tops}
    choice = {"index": 0, "finish_reason": reason, "text": text, "logprobs": logprobs}
    return HEADER | {"object": "text_completion", "choices": [choice]}


def entropy(*probabilities):
    return float(torch.distributions.Categorical(torch.tensor(probabilities)).entropy())


def test_every_form_gives_the_closed_form_as_an_object_and_as_a_dict():
    tokens = [token("caf", 0.5, [0.5, 0.3]), token(b"\xc3", 0.1, [0.6, 0.2]), token(b"\xa9", 0.9, [0.9, 0.1])]
    tops = [{"caf": 0.5, "x": 0.3}, {"y": 0.6, "z": 0.2, "bytes:\\xc3": 0.1}, {"bytes:\\xa9": 0.9, "x": 0.1}]
    tops = [{text: math.log(p) for text, p in top.items()} for top in tops]
    log_prob = [entry["logprob"] for entry in tokens]
    entropies = [entropy(0.5, 0.3, 0.2), entropy(0.6, 0.2, 0.1, 0.1), entropy(0.9, 0.1)]
    forms = {
        ChatCompletion: chat(tokens, "café", "length"),
        Response: response(("caf", tokens[:1]), ("é", tokens[1:])),
        Completion: completion("café", ["caf", "bytes:\\xc3", "bytes:\\xa9"], log_prob, tops),
    }
    objects = [kind.model_validate(reply) for kind, reply in forms.items()]
    for replies in [*objects, *forms.values(), objects, iter(forms.values())]:
        gen = read(replies)[-1]
        assert gen.text() == ["café"] and gen.truncated.tolist() == [True]
        assert_close(gen.log_prob, torch.tensor([log_prob]))
        assert_close(gen.tokens.total, torch.tensor([entropies]))
        assert_close(gen.uncertainty, torch.tensor([(sum(entropies) - sum(log_prob)) / 5]))
        assert gen.highlight().pieces == [[("caf", pytest.approx(0.5)), ("é", pytest.approx(0.9))]]


def test_the_replies_of_llama_cpp():
    replies = [LLAMA_CPP[name] for name in ("chat", "choices", "schema", "completion")]
    choices = [choice for reply in replies for choice in reply["choices"]]
    gen = read([*map(ChatCompletion.model_validate, replies[:3]), Completion.construct(**replies[3])])
    assert gen.text() == [choice.get("text") or choice["message"]["content"] for choice in choices]
    assert gen.truncated.tolist() == [False, True, True, False, True]
    nll = [-sum(entry["logprob"] for entry in choice["logprobs"]["content"]) for choice in choices]
    assert_close(gen.scores["nll"], torch.tensor(nll))

    p = gen.log_prob[3].exp()  # ``` json \n { \n " city ": " Paris ", \n " big ": ␣ true
    expected = {"city": float(p[8:11].prod()), "big": float(p[16])}
    assert gen.fields() == [None, None, None, pytest.approx(expected, rel=1e-5), None]


def test_a_character_whose_first_tokens_llama_cpp_left_out_has_no_probability():
    split = LLAMA_CPP["split"]
    assert len(split["choices"][0]["logprobs"]["content"]) < split["usage"]["completion_tokens"]
    with pytest.warns(CapsaWarning, match="first in row 1.* a character took several tokens"):
        gen = read([LLAMA_CPP["chat"], split])
    assert gen.text()[1] == '{"a": "é🦜", "b": "鬱"}'
    assert gen.uncertainty.isnan().tolist() == [False, True]
    assert [math.isnan(p) for p in gen.fields()[1].values()] == [True, True]


def test_the_numbers_that_stand_for_a_tiny_probability():
    zero = -3.4028235e38
    tokens = [token("a", -9999.0, [0.98, 0.005]), token("b", 1.0, [1.0, -9999.0]), token("c", zero, [1.0, zero])]
    gen = read(chat([*tokens, token("d", -9999.0, [0.5, 0.499]), token("e", -9999.0, [1.0, -9999.0])]))
    assert_close(gen.log_prob.exp()[0], torch.tensor([0.005, 1, 0, 0.001, 1e-6]))
    assert_close(gen.tokens.total[0, :3], torch.tensor([entropy(0.98, 0.005, 0.015), 0, 0]))
    assert all(values.isfinite().all() for values in gen.scores.values())


def test_null_lists_and_bytes():
    gen = read(chat([{"token": "é", "logprob": math.log(0.8), "bytes": None, "top_logprobs": None}], reason=None))
    assert gen.text() == ["é"] and gen.truncated is None
    assert_close(gen.scores["mean_entropy"], torch.tensor([entropy(0.8, 0.2)]))


def test_tokens_outside_the_message_are_scored_but_are_not_text():
    tokens = [token(text, 0.5) for text in ("<think>", "[1]", "</think>\n[", "1", "]", "<|im_end|>")]
    gen = read(chat(tokens, "[1]"))
    assert gen.text() == ["[1]"] and gen.scores["length"] == 6
    assert gen.fields() == [{"0": pytest.approx(0.5)}]
    assert [text for text, _ in gen.highlight().pieces[0]] == ["[", "1", "]"]


@pytest.mark.parametrize("content", ["", None])
def test_a_reply_that_is_cut_off_in_its_reasoning_has_no_answer(content):
    reply = chat([token(text, 0.99) for text in ("<think>", "```json\n", "[1]", "\n```")], "", "length")
    reply["choices"][0]["message"]["content"] = content
    with pytest.warns(CapsaWarning, match="row 0.* cut off"):
        gen = read([ChatCompletion.model_validate(reply), chat([token("[1]", 0.9)], "[1]")])
    assert gen.text() == ["", "[1]"] and gen.fields() == [None, {"0": pytest.approx(0.9)}]
    chance = torch.linspace(0.5, 0.95, 100)
    judged, correct = read([chat([token("a", p)]) for p in chance.tolist()]), chance > 0.6
    for score in ({}, {"score": Confidence().fit(judged[::2], correct[::2])}):
        assert AbstentionRule(0.3, **score).fit(judged[1::2], correct[1::2])(gen).tolist() == [False, True]


def test_a_filtered_reply_is_truncated():
    tokens = [token("a", 0.5)]
    filtered = response(("a", tokens)) | {"incomplete_details": {"reason": "content_filter"}}
    assert read([chat(tokens, "a", "content_filter"), filtered]).truncated.tolist() == [True, True]


def test_text_stays_text():
    shown = read(chat([token("<script>\x1b[2J", 0.5)])).highlight()
    assert "<script>" not in shown.html and "\x1b[2J" not in repr(shown)


@pytest.mark.parametrize(
    ("replies", "message"),
    [
        ([chat([token("a", 0.5)]), chat(None, "a")], "Reply 1 .* logprobs=True"),
        (response(("a", [token("a", 0.5)]), ("b", None)), "message.output_text.logprobs"),
        (completion("a", None, None, None), "logprobs=5"),
        (completion("ab", ["a", "b"], [None, -1.0], None), "echo"),
        (completion("a", ["a"], [-1.0], None, reason=None), "stream"),
        ([ChatCompletionChunk.model_validate(chunk) for chunk in LLAMA_CPP["stream"]], "stream"),
        (chat([token("a", 0.5, [0.5]), token("b", 1.0)]), "speculative"),
        (chat([token("a", 0.5)], "a and more"), "Reply 0 .* do not spell"),
        (chat([token("a", 2.0)]), "has the logprob 0.69"),
        (chat([{"logprob": -1.0}]), "cannot be read"),
        ({"error": {"message": "busy"}}, "no choices"),
        ("text", "is a str"),
        ([chat([token("a", 0.5)]), chat([], "", "length")], "Reply 1 .* cut off before its answer"),
        (chat(None, "", "tool_calls"), "a tool call"),
        (ChatCompletion.model_validate(LLAMA_CPP["chat"]).choices[0], "is a Choice .* not their choices"),
        ([], "no replies"),
        ([chat([token("a", 0.5)]), chat([token("a", 0.5)], model="n")], "from m .* from n"),
        ([chat([token("a", 0.5)]), chat([token("a", 0.5, [0.5])])], "top_logprobs=0.*top_logprobs=1"),
    ],
)
def test_bad_replies_are_refused(replies, message):
    with pytest.raises(CapsaError, match=message):
        read(replies)


def test_top_logprobs_makes_replies_compare():
    gen = read([chat([token("a", 0.1, top)]) for top in ([0.5], [0.5, 0.3, 0.1])], top_logprobs=1)
    assert_close(gen.scores["mean_entropy"], torch.tensor([entropy(0.5, 0.1, 0.4)] * 2))


def test_rows_keep_their_text_through_cat_indexing_and_pickles():
    first, second = read(chat([token("secret", 0.5)])), read(chat([token("b", 0.2), token("", 0.9)], reason="length"))
    gen = capsa_like.cat([first, second]).to("cpu")
    assert gen[[1, 0]].text() == ["b", "secret"] and gen[[1, 0]].truncated.tolist() == [True, False]
    assert b"secret" not in pickle.dumps(gen[1]) and gen[:0].text() == []
    restored = pickle.loads(pickle.dumps(gen))
    assert restored.text() == gen.text() and restored.source == gen.source

    old = copy.copy(first)
    del vars(old)["truncated"]
    assert capsa_like.cat([pickle.loads(pickle.dumps(old))[0], second]).truncated is None


def test_the_tools_take_replies_of_their_own_source_only(tmp_path):
    torch.manual_seed(0)
    chance = 0.5 + 0.5 * torch.rand(600)
    correct = torch.rand(600) < chance
    replies = [chat([token("yes", p, [p, (1 - p) / 2])]) for p in chance.tolist()]
    gen = read(replies)
    assert capsa_like.evaluate(gen, correct)["auroc"] > 0.65
    Confidence().fit(gen[:200], correct[:200]).save(tmp_path / "confidence")
    confidence = capsa_like.load(tmp_path / "confidence")
    assert (confidence(gen[200:]) - chance[200:]).abs().mean() < 0.08
    assert confidence.has_seen(read(replies[:200])) and not confidence.has_seen(gen[200:])
    rule = AbstentionRule(max_error=0.25, score=confidence).fit(gen[200:], correct[200:])
    monitor = DriftMonitor().fit(gen)
    for tool in (confidence, rule, monitor.update, lambda other: capsa_like.cat([gen, other])):
        tool(read(replies[:3]))
        for other in (read(replies[0] | {"model": "n"}), read(replies[0], top_logprobs=1)):
            with pytest.raises(CapsaError, match="m with top_logprobs=2"):
                tool(other)
