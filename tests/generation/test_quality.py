"""What is made of generated text: metrics, a confidence, rules, and shading."""

import html
import io
import pickle
import re

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hugging_face import language_model, prompts
from safetensors.torch import load_file
from sklearn.metrics import roc_auc_score
from torch.testing import assert_close

import capsa_like
from capsa_like import AbstentionRule, CapsaError, Confidence, DriftMonitor, Generation, evaluate, generate
from capsa_like._kernel.decomposition import pad_tokens, single_model_output
from capsa_like._text.generation import scores_of, uncertainty_of


def generation(answers, log_prob):
    mask = answers != -100
    tokens = pad_tokens(
        single_model_output(log_prob[mask], -2 * log_prob[mask] * torch.rand(int(mask.sum())), "classification"), mask
    )
    scores = scores_of(tokens.logits, tokens.total, tokens)
    return Generation(answers, answers, tokens.logits, tokens, scores, uncertainty_of(scores), 0, 0)


def population(rows, by="nll", scale=1.0):
    """Answers, and the chance that each is right."""
    answers = torch.ones(rows, 8, dtype=torch.long).masked_fill(torch.arange(8) > torch.randint(8, (rows, 1)), -100)
    gen = generation(answers, -scale * torch.rand(rows, 8) * torch.rand(rows, 1))
    return gen, (-gen.scores["nll"]).exp() if by == "nll" else (4 - gen.scores["length"]).sigmoid()


def test_the_metrics_are_those_of_a_plain_loop():
    gen, chance = population(41)

    def area(order, quality):
        return np.mean([quality[order[: 41 - rejected]].mean() for rejected in range(20)])

    for quality in (chance.numpy(force=True), chance.bernoulli().bool().numpy(force=True)):
        metrics, grades = evaluate([gen[:9], gen[9:]], [quality[:9], quality[9:]]), quality.astype(float)
        best, ours = area(np.argsort(-grades), grades), area(gen.uncertainty.argsort().numpy(force=True), grades)
        assert metrics["prr"] == pytest.approx((ours - grades.mean()) / (best - grades.mean()))
        assert ("auroc" in metrics) == (quality.dtype == bool)
    assert metrics["auroc"] == pytest.approx(roc_auc_score(~quality, gen.uncertainty))
    assert evaluate(gen, chance)["prr_nll"] == pytest.approx(1)
    order = torch.randperm(41)
    assert evaluate(gen[order], quality[order]) == pytest.approx(metrics)
    assert evaluate(gen, [*quality[:40].tolist(), float("nan")]) == pytest.approx(evaluate(gen[:40], quality[:40]))


@pytest.mark.parametrize("by", ["nll", "length"])
def test_a_confidence_is_the_expected_quality(by, tmp_path):
    (gen, chance), (new, truth) = population(600, by), population(2000, by)
    confidence = Confidence().fit(gen, chance.bernoulli().bool())
    predicted = confidence(new)
    assert (predicted - truth).abs().mean() < 0.07 and abs(predicted.mean() - truth.mean()) < 0.04
    assert_close(confidence(new[3]), predicted[3:4])
    confidence.save(tmp_path / "confidence")
    torch.save(confidence, buffer := io.BytesIO())
    assert capsa_like.load(tmp_path / "confidence")(new).equal(predicted)
    assert torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)(new).equal(predicted)


def test_a_confidence_stays_finite_where_the_scores_separate_the_answers_or_do_not_vary():
    gen = population(60)[0]
    good = gen.uncertainty < gen.uncertainty.median()
    assert ((Confidence().fit(gen, good)(gen) > 0.5) == good).float().mean() > 0.85
    sure = generation(gen.answers[:, :1], torch.zeros(60, 1))
    assert_close(Confidence().fit(sure, torch.arange(60) < 15)(sure), torch.full((60,), 0.25), atol=1e-3, rtol=0)


@pytest.mark.parametrize("score", [None, "perplexity", "confidence"])
def test_a_rule_on_answers_keeps_its_promise(score, tmp_path):
    new, truth = population(5000)
    functions = {"score": Confidence().fit(new[:200], truth[:200])} if score == "confidence" else {}
    rules = []
    for _ in range(20):
        gen, chance = population(500)
        rules.append(AbstentionRule(0.35, **{"score": score} | functions).fit(gen, chance.bernoulli().bool()))
    answered = [rule(new) for rule in rules]
    assert sum(float(1 - truth[rows].mean()) > 0.35 for rows in answered) <= 3
    assert torch.stack(answered).float().mean() > 0.1
    rules[0].save(tmp_path / "rule")
    assert capsa_like.load(tmp_path / "rule", **functions)(new).equal(answered[0])


def test_fits_on_answers_refuse_those_of_another_model(tmp_path):
    model, other = language_model("llama"), language_model("llama")
    inputs, options = prompts(model, 60), {"max_new_tokens": 3}
    gen, others = generate(model, **inputs, **options), generate(other, **inputs, **options)
    Confidence().fit(gen, torch.rand(60)).save(tmp_path / "confidence")
    given = capsa_like.score_text(model, gen.answers, **inputs)
    cast = generate(model.bfloat16(), **inputs, **options)
    for fitted in (capsa_like.load(tmp_path / "confidence"), AbstentionRule(answer_share=0.5).fit(gen)):
        for same in (given, cast, capsa_like.cat([others, gen])):
            fitted(same)
        for changed in (others[:9].to("cpu"), pickle.loads(pickle.dumps(others)), capsa_like.cat([others, others])):
            with pytest.raises(CapsaError, match="another model"):
                fitted(changed)


def test_a_wrappers_answers_carry_its_fit_or_else_its_weights():
    model, other = language_model("gpt2"), language_model("gpt2")
    inputs = prompts(model, 2)
    wrappers = [capsa_like.LaplaceWrapper(model).fit(prompts(model, 20)) for _ in range(2)]
    wrappers += [capsa_like.EnsembleWrapper([model, second]) for second in (other, language_model("gpt2"))]
    ids = [generate(wrapped, **inputs, max_new_tokens=1).tokens.fit_id for wrapped in wrappers]
    assert len(set(ids)) == 4 and all(ids) and ids[0] == wrappers[0](**inputs).fit_id


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_confidence_knows_its_answers_in_other_batches_and_saves_none_of_them(dtype, tmp_path):
    model = language_model("llama")
    inputs, options = prompts(model, 200), {"max_new_tokens": 4}
    gen = generate(model, **inputs, **options)
    Confidence().fit(gen[:100], torch.rand(100)).save(tmp_path / "confidence")
    confidence, model = capsa_like.load(tmp_path / "confidence"), model.to(dtype)
    parts = [{name: rows[at : at + 25] for name, rows in inputs.items()} for at in range(0, 100, 25)]
    assert confidence.has_seen(capsa_like.cat([generate(model, **part, **options) for part in parts]))
    assert confidence.has_seen(gen) and not confidence.has_seen(gen[100:])
    saved = torch.cat([tensor.flatten().double() for tensor in load_file(tmp_path / "confidence").values()])
    scores = torch.cat([gen.uncertainty, gen.scores["nll"], gen.scores["mean_entropy"]]).cpu().double()
    assert len(saved) < 30 and (torch.cat([scores, (scores + 0.01).log()])[:, None] - saved).abs().min() > 1e-7


@pytest.mark.parametrize("rows", [40, 4000])
def test_an_older_confidence_still_knows_its_answers(rows):
    gen, chance = population(2 * rows)
    state = Confidence().fit(gen[:rows], chance[:rows]).__getstate__()["state"]
    state = {name: value for name, value in state.items() if name not in ("sketches", "fit_id")}
    older = Confidence()
    older.__setstate__({"state": state | {"seen": gen.scores["nll"][:rows].cpu().double().unique()}})
    assert older.has_seen(gen[:rows]) and not older.has_seen(gen[rows:])


def test_a_monitor_notices_that_answers_have_become_less_sure():
    monitor = DriftMonitor().fit(population(300)[0])
    assert not monitor.update(population(300)[0]) and monitor.update(population(300, scale=4)[0])


def test_grades_that_cannot_be_used_are_refused():
    gen, chance = population(300)
    right, out = chance.bernoulli(), capsa_like.decompose(torch.randn(2, 300, 3))
    confidence, rule = Confidence().fit(gen, chance), AbstentionRule(answer_share=0.5).fit(gen)
    sampled = population(3)[0]
    sampled.scores["disagreement"] = torch.zeros(3)
    cases = [
        ("Scale them", lambda: evaluate(gen, 100 * chance)),
        ("needs one quality", lambda: evaluate(gen, chance[1:])),
        ("have the quality 1", lambda: evaluate(gen, [True] * 300)),
        ("at least 30", lambda: confidence.fit(gen[:9], chance[:9])),
        ("not fitted", lambda: Confidence()(gen)),
        ("what generate returns", lambda: confidence(out)),
        ("with samples", lambda: confidence(sampled)),
        ("with samples", lambda: rule(sampled)),
        ("fitted for generated text", lambda: rule(out)),
        ("right or wrong", lambda: AbstentionRule(0.2).fit(gen, chance)),
        (
            "Confidence was fitted on these answers",
            lambda: AbstentionRule(0.2, score=confidence).fit(gen[:200], right[:200]),
        ),
        ("Use AbstentionRule", lambda: capsa_like.ConformalRule(0.9).fit(gen, right)),
        ("one kind", lambda: capsa_like.cat([gen, out])),
    ]
    for message, call in cases:
        with pytest.raises(CapsaError, match=message):
            call()


def test_shaded_text_is_the_text_and_cannot_command_a_page_or_a_terminal():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({letter: at for at, letter in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = tokenizers.pre_tokenizers.ByteLevel(False), tokenizers.decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    text = '<img src="x"> & 東京 😀\x1b[2J'
    ids = tokenizer([text], return_tensors="pt").input_ids
    gen = generation(ids, torch.linspace(-1, 0, ids.shape[1])[None])
    shaded = gen.highlight(tokenizer)
    assert gen.text(tokenizer) == ["".join(piece for piece, _ in shaded.pieces[0])] == [text]
    assert shaded.pieces[0][0] == ("<", pytest.approx(1 - np.exp(-1)))
    spelt = text.replace("\x1b", "\\x1b")
    assert html.unescape(re.sub("</?(p|span)[^>]*>", "", shaded._repr_html_())) == spelt and "<img" not in shaded.html
    assert re.sub("\x1b\\[[0-9;]*m", "", str(shaded)) == spelt
