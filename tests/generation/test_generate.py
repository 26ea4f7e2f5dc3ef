"""`generate` and `score_text` against the model's own `generate`, and a plain pass over each row alone."""

import pickle
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from accelerators import move, second_device
from hugging_face import END, LANGUAGE_MODELS, PAD, VOCABULARY, bert, corpus, language_model, one_by_one, prompts
from torch.testing import assert_close

import capsa_like
from capsa_like import CapsaError, DropoutWrapper, EnsembleWrapper, LaplaceWrapper, generate, score_text
from capsa_like._runtime import budgets

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
DECODINGS = {
    "greedy": {},
    "penalised": {"repetition_penalty": 3.0, "min_new_tokens": 2, "use_cache": False},
    "sampled": {"do_sample": True, "temperature": 3.0, "top_k": 9, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "no_repeat_ngram_size": 1},
    "sampled beams": {"num_beams": 2, "do_sample": True, "temperature": 3.0},
}


def assert_as_a_plain_pass(model, inputs, gen):
    for row, (answer, arguments) in enumerate(one_by_one(model, inputs, gen.answers)):
        log_p, real = model(**arguments).logits[0, -len(answer) :].log_softmax(1).detach(), gen.tokens.mask[row]
        chosen, entropy = log_p[range(len(answer)), answer], -(log_p.exp() * log_p).sum(1)
        assert_close(gen.log_prob[row, real], chosen, **CLOSE)
        expected = [
            -chosen.sum(),
            (-chosen.mean()).exp(),
            entropy.mean(),
            -chosen.min(),
            torch.tensor(float(len(chosen))),
        ]
        assert_close([values[row] for values in list(gen.scores.values())[:5]], expected, **CLOSE)
    assert not gen.log_prob[~gen.tokens.mask].any()


@pytest.mark.parametrize("decoding", DECODINGS)
@pytest.mark.parametrize("name", ["gpt2", "llama", "t5"])
def test_the_text_is_the_models_and_its_scores_are_those_of_a_plain_pass(name, decoding, monkeypatch):
    monkeypatch.setattr("capsa_like._text.recorder._INITIAL_CAPACITY", 2)
    model, options = language_model(name), DECODINGS[decoding] | {"max_new_tokens": 7, "eos_token_id": [END, 5, 8]}
    inputs = prompts(model)
    torch.manual_seed(1)
    expected, state = model.generate(**inputs, **options), torch.get_rng_state()
    calls = []
    model.get_output_embeddings().register_forward_hook(lambda *_: calls.append(1))
    torch.manual_seed(1)
    gen = generate(model, **inputs, **options)
    assert gen.sequences.equal(expected) and torch.get_rng_state().equal(state) and len(calls) <= 7
    for answer, row in zip(gen.answers.tolist(), expected[:, gen.prompt_length :].tolist(), strict=True):
        length = next((at + 1 for at, token in enumerate(row) if token in (END, 5, 8)), len(row))
        assert answer == row[:length] + [-100] * (len(answer) - length)
    assert_as_a_plain_pass(model, inputs, gen)
    assert_close(gen.tokens.prediction, gen.log_prob.exp())
    assert not gen.tokens.epistemic.any() and gen.tokens.total.shape == gen.answers.shape


@pytest.mark.parametrize("name", LANGUAGE_MODELS)
def test_given_answers_score_as_each_row_alone_with_a_few_logits_at_a_time(name, monkeypatch):
    model = language_model(name)
    inputs, answers = prompts(model), torch.randint(3, VOCABULARY, (5, 4))
    answers[1, 1:], answers[2, 3:] = -100, -100
    monkeypatch.setattr(budgets, "VOCABULARY_CHUNK", 5 * VOCABULARY)
    sizes = []
    handle = model.get_output_embeddings().register_forward_hook(lambda _, __, logits: sizes.append(logits.numel()))
    gen = score_text(model, answers, **inputs)
    handle.remove()
    assert max(sizes) <= 5 * VOCABULARY
    assert_as_a_plain_pass(model, inputs, gen)
    shifts = (inputs["attention_mask"] == 0).sum(1).tolist()
    flipped = {k: torch.stack([row.roll(-by) for row, by in zip(v, shifts, strict=True)]) for k, v in inputs.items()}
    if not model.config.is_encoder_decoder:
        assert_close(score_text(model, answers, **flipped).log_prob, gen.log_prob, **CLOSE)


def test_answers_in_the_forms_that_a_tokenizer_gives():
    model = language_model("t5")
    inputs, lists = prompts(model, 2), [[4, END], [5, 6, 7, END]]
    filled = torch.tensor([[4, END, PAD, PAD], lists[1]])
    left = {"input_ids": [[PAD, PAD, 4, END], lists[1]], "attention_mask": [[0, 0, 1, 1], [1] * 4]}
    expected = score_text(model, filled.masked_fill(filled == PAD, -100), **inputs)
    for form in (lists, filled, filled.int().numpy(force=True), left):
        assert score_text(model, form, **inputs).log_prob.equal(expected.log_prob)
    one = {name: values[:1] for name, values in inputs.items()}
    assert_as_a_plain_pass(model, one, score_text(model, lists, **one))


def test_a_causal_tokenizers_start_token_and_padding_are_not_part_of_an_answer():
    model = language_model("gpt2", pad_token_id=END)
    inputs = prompts(model, 2)
    expected = score_text(model, [[4], [5, 6]], **inputs).log_prob
    labels = inputs | {"labels": [[4], [5, 6]]}
    for form in ({"input_ids": [[2, 4], [2, 5, 6]]}, torch.tensor([[END, 4], [5, 6]]), labels):
        assert score_text(model, form, **inputs).log_prob.equal(expected)


def test_a_corpus_gives_the_same_fit_whichever_side_it_is_padded_on():
    model = language_model("gpt2")
    left, inputs = corpus(model), prompts(model)
    order = left["attention_mask"].argsort(dim=1, descending=True, stable=True)
    right = {name: data.gather(1, order) for name, data in left.items()}
    gens = [generate(LaplaceWrapper(model).fit(data), **inputs, max_new_tokens=2) for data in (left, right)]
    assert_close(gens[0].tokens.epistemic, gens[1].tokens.epistemic, rtol=1e-3, atol=1e-6)


def test_a_head_that_cannot_run_alone_is_scored_from_whole_logits(monkeypatch):
    model = language_model("llama")
    monkeypatch.setattr(type(model), "get_decoder", lambda self: self.lm_head)
    inputs, wrapped = prompts(model), LaplaceWrapper(model).fit(corpus(model))
    gen = generate(wrapped, **inputs, max_new_tokens=3)
    assert_as_the_wrappers_call(wrapped, model, inputs, gen)
    assert_as_a_plain_pass(model, inputs, score_text(model, gen.answers, **inputs))


def test_a_row_that_a_criterion_stops_ends_there_and_not_in_its_padding():
    class FirstRowStops(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            return (torch.arange(len(input_ids)) == 0) & (input_ids.shape[1] >= 8)

    model = language_model("gpt2", pad_token_id=END)
    inputs = prompts(model)
    gen = generate(model, **inputs, min_new_tokens=5, max_new_tokens=5, stopping_criteria=[FirstRowStops()])
    assert gen.scores["length"].tolist() == [2, 5, 5, 5, 5]
    assert_as_a_plain_pass(model, inputs, gen)


@pytest.mark.parametrize("way", ["lookup", "assistant", "exit", "guidance", "embeddings", "dict", "prompt tuning"])
def test_other_ways_to_decode(way):
    model = language_model("llama", num_hidden_layers=2)
    inputs = {"input_ids": torch.tensor([[3, 4, 5, 3, 4]]), "attention_mask": torch.ones(1, 5, dtype=torch.long)}
    given = inputs | {
        "lookup": {"prompt_lookup_num_tokens": 2},
        "assistant": {"assistant_model": language_model("llama")},
        "exit": {"assistant_early_exit": 1},
        "guidance": {"guidance_scale": 2.0},
        "dict": {"return_dict_in_generate": True, "output_scores": True},
    }.get(way, {})
    if way == "embeddings":
        given["inputs_embeds"] = model.get_input_embeddings()(given.pop("input_ids")).detach()
        again = score_text(model, generate(model, **given, max_new_tokens=5).answers, **given)
        assert_as_a_plain_pass(model, inputs, again)
    if way == "prompt tuning":
        model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))
        assert_as_a_plain_pass(model, inputs, score_text(model, [[4, 5]], **inputs))
    gen, expected = generate(model, **given, max_new_tokens=5), model.generate(**given, max_new_tokens=5)
    assert gen.sequences.equal(expected.sequences if way == "dict" else expected)
    assert (gen.output is not None) == (way == "dict")
    assert_as_a_plain_pass(model, inputs, gen)
    if way in ("lookup", "assistant", "exit"):
        plain, assisted = (generate(model, **arguments, max_new_tokens=5, n_samples=3) for arguments in (inputs, given))
        assert assisted.answers.equal(plain.answers)
        assert_close(assisted.scores, plain.scores, **CLOSE)


def test_an_answer_may_repeat_its_prompt():
    model, ids = language_model("llama"), torch.tensor([[3, 4, 5], [6, 7, 8]])
    inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    assert_as_a_plain_pass(model, inputs, score_text(model, [[3, 4, 5, END], [6, 7, 8, 6]], **inputs))
    one = {name: rows[:1] for name, rows in inputs.items()}
    assert_as_a_plain_pass(model, one, score_text(model, [[3, 4, 5, 9, 9]], **one))


class Script:
    """Allows one answer, and keeps its place in it."""

    def __init__(self):
        self.left, self.lock = [5, 7, 9], threading.Lock()

    def allowed(self, *_):
        return [self.left.pop(0) if self.left else END]

    def __call__(self, input_ids, scores):
        return scores.masked_fill(torch.arange(VOCABULARY) != self.allowed()[0], -torch.inf)


def stop_after_two():
    calls = 0

    def stop(input_ids, scores, **kwargs):
        nonlocal calls
        calls += 1
        return torch.full((len(input_ids),), calls >= 2)

    return stop


def test_each_sample_starts_the_users_callbacks_afresh():
    model, ids = language_model("llama"), torch.tensor([[3, 4]])
    options = {"max_new_tokens": 5, "n_samples": 2}
    for callbacks, answer in (
        ({"logits_processor": [Script()]}, [5, 7, 9, END]),
        ({"prefix_allowed_tokens_fn": Script().allowed}, [5, 7, 9, END]),
        ({"logits_processor": [Script()], "stopping_criteria": [stop_after_two()]}, [5, 7]),
    ):
        gen = generate(model, ids, **options, **callbacks)
        assert gen.answers.tolist() == [answer] and gen.scores["disagreement"] == 0
    tokens = (token for token in [5, *[END] * 9])
    with pytest.raises(CapsaError, match="cannot be copied"):
        generate(model, ids, **options, prefix_allowed_tokens_fn=lambda *_: [next(tokens)])


def test_prompts_on_the_cpu_for_a_model_elsewhere():
    model, inputs = language_model("gpt2"), {"input_ids": torch.tensor([[3, 4], [5, 6]], device="cpu")}
    data, expected = prompts(model, 8), generate(model, **inputs, max_new_tokens=2)
    with second_device(has_float64=True) as device:
        move(model, device)
        wrappers = LaplaceWrapper(model, prior_precision=1.0).fit(data), DropoutWrapper(model, n_samples=2)
        gens = [generate(wrapped, **inputs, max_new_tokens=2) for wrapped in wrappers]
        gens.append(score_text(model, expected.answers, **inputs))
    for gen in gens:
        assert gen.uncertainty.device == gen.sequences.device == gen.tokens.total.device == torch.device("cpu")
        assert_close(gen.log_prob, expected.log_prob, **CLOSE)


def test_a_model_in_train_mode_is_left_as_it_is_and_threads_can_share_it():
    model = language_model("gpt2")
    batches = [prompts(model) for _ in range(4)]
    expected = [generate(model, **inputs, max_new_tokens=4).log_prob for inputs in batches]
    before = set(vars(model.train()))
    with ThreadPoolExecutor(4) as pool:
        assert_close(
            list(pool.map(lambda inputs: generate(model, **inputs, max_new_tokens=4).log_prob, batches)), expected
        )
    assert model.training and set(vars(model)) == before


def with_adapter(model):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config).eval()


def assert_as_the_wrappers_call(wrapped, model, inputs, gen):
    for row, (answer, arguments) in enumerate(one_by_one(model, inputs, gen.answers)):
        out, real, tokens = wrapped(**arguments), gen.tokens.mask[row], gen.tokens[row]
        out = replace(out, extras={})[0][-len(answer) :]
        assert_close([tokens.epistemic[real], tokens.aleatoric[real]], [out.epistemic, out.aleatoric], **CLOSE)
        assert_close(tokens.prediction[real], out.prediction[range(len(answer)), answer], **CLOSE)
        assert_close(gen.scores["epistemic"][row], out.epistemic.mean(), **CLOSE)
    assert gen.scores["epistemic"].min() > 0


def calibrated(model):
    held_out = corpus(model)
    held_out["labels"] = held_out["input_ids"]
    wrapped = capsa_like.NoveltyWrapper(capsa_like.CalibrationWrapper(LaplaceWrapper(model), method="temperature"))
    return wrapped.fit(corpus(model), validation=held_out)


WRAPPED = {
    **{f"Laplace {name}": (name, lambda model: LaplaceWrapper(model).fit(corpus(model))) for name in LANGUAGE_MODELS},
    "stages": ("gpt2", calibrated),
    "dropout": ("t5", lambda model: DropoutWrapper(model, n_samples=4)),
    "added dropout": ("llama", lambda model: DropoutWrapper(model, n_samples=4, p=0.2)),
    "Laplace on LoRA": ("llama", lambda model: LaplaceWrapper(model, layers="all", n_samples=4).fit(corpus(model))),
    "ensemble of LoRA": ("llama", lambda model: EnsembleWrapper([model, with_adapter(language_model("llama"))])),
}


@pytest.mark.parametrize("kind", WRAPPED)
def test_a_wrapper_leaves_the_text_and_adds_what_its_call_gives(kind, monkeypatch):
    name, make = WRAPPED[kind]
    model = with_adapter(language_model(name)) if "LoRA" in kind else language_model(name)
    wrapped, inputs, options = make(model), prompts(model, 2), {"max_new_tokens": 4, "num_beams": 2}
    monkeypatch.setattr(budgets, "VOCABULARY_CHUNK", 3 * VOCABULARY)
    bare, gen = generate(model, **inputs, **options), generate(wrapped, **inputs, **options)
    assert gen.sequences.equal(model.generate(**inputs, **options))
    assert gen.log_prob.equal(bare.log_prob) and gen.uncertainty.equal(bare.uncertainty)
    if kind != "added dropout":  # whose mask follows the shape of the head's input
        assert_as_the_wrappers_call(wrapped, model, inputs, gen)
    assert_close(score_text(wrapped, gen.answers, **inputs).tokens.epistemic, gen.tokens.epistemic, **CLOSE)


@pytest.mark.parametrize("name", ["gemma2", "t5"])
def test_laplace_on_the_head_never_runs_the_trunk_again(name):
    model = language_model(name)
    calls, inputs, options = [], prompts(model), {"min_new_tokens": 4, "max_new_tokens": 4}
    next(
        module for module in model.get_decoder().modules() if isinstance(module, torch.nn.Linear)
    ).register_forward_hook(lambda *_: calls.append(1))
    wrapped = LaplaceWrapper(model).fit(corpus(model))
    calls.clear()
    generate(wrapped, **inputs, **options)
    assert len(calls) == 4


def test_a_tokenizers_padding_in_the_labels_is_no_target():
    model = language_model("t5")
    data = corpus(model)
    data["labels"][::2, 2:] = torch.tensor([END, PAD])
    clean = data | {"labels": data["labels"].masked_fill(data["labels"] == PAD, -100)}
    assert LaplaceWrapper(model).fit(data).log_evidence_ == LaplaceWrapper(model).fit(clean).log_evidence_


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_samples_have_their_own_seed_and_do_not_depend_on_the_batch(name):
    model = language_model(name, initializer_factor=0.3)
    inputs, options = prompts(model, 3), {"max_new_tokens": 4, "n_samples": 3}
    for decoding in (DECODINGS["sampled"], DECODINGS["beams"]):
        torch.manual_seed(1)
        expected, state = model.generate(**inputs, **decoding, max_new_tokens=4), torch.get_rng_state()
        torch.manual_seed(1)
        assert generate(model, **inputs, **decoding, **options).sequences.equal(expected)
        assert torch.get_rng_state().equal(state)
    pairs = []
    gen = generate(model, **inputs, **options)
    generate(model, **inputs, **options, similarity=lambda *both: pairs.append(both) or [1] * 3)
    for row, disagreement in enumerate(gen.scores["disagreement"]):
        row_pairs = [(answers[row], samples[row]) for answers, samples in pairs]
        shared = [
            2 * sum(min(a.count(t), b.count(t)) for t in set(a)) / len(a + b) if a + b else 1 for a, b in row_pairs
        ]
        assert float(disagreement) == pytest.approx(1 - sum(shared) / 3, abs=1e-6)
    alone = generate(model, inputs["input_ids"][2:][:, inputs["attention_mask"][2] == 1], **options)
    assert_close(alone.uncertainty, gen.uncertainty[2:], **CLOSE)
    generate(model, **inputs, **options, seed=1, similarity=lambda *both: pairs.append(both) or [1] * 3)
    assert pairs[3:] != pairs[:3]


def test_samples_follow_the_models_distribution_whatever_the_answers_temperature():
    model, ids, drawn = language_model("gpt2", eos_token_id=None), torch.tensor([[3, 4]]), []
    options = {"do_sample": True, "temperature": 0.1, "top_k": 2, "max_new_tokens": 2, "n_samples": 200}
    generate(model, ids, **options, similarity=lambda _, samples: drawn.extend(samples) or [0])
    first = model(ids).logits[0, -1].softmax(0)
    second = first @ model(torch.cat([ids.expand(VOCABULARY, 2), torch.arange(VOCABULARY)[:, None]], 1)).logits[
        :, -1
    ].softmax(1)
    for tokens, p in zip(torch.tensor(drawn).T, (first, second), strict=True):
        assert (tokens.bincount(minlength=VOCABULARY) / 200 - p).cumsum(0).abs().max() < 0.12


def test_an_empty_answer_is_its_end_token_and_a_token_that_is_ruled_out_adds_no_entropy():
    model = language_model("bart")
    model.final_logits_bias[0, END], model.final_logits_bias[0, 4] = 10, -torch.inf
    gen = generate(model, **prompts(model), max_new_tokens=3, n_samples=2)
    assert gen.answers.tolist() == [[END]] * 5 and not gen.scores["disagreement"].any()
    assert all(values.isfinite().all() for values in (gen.uncertainty, *gen.scores.values()))


def test_batches_join_and_rows_come_apart():
    model = language_model("llama")
    inputs = prompts(model)
    first = generate(model, **inputs, max_new_tokens=2)
    second = generate(model, inputs["input_ids"][:1, 3:], min_new_tokens=4, max_new_tokens=4)
    both = pickle.loads(pickle.dumps(capsa_like.cat([first, second])))
    assert both.uncertainty.equal(torch.cat([first.uncertainty, second.uncertainty]))
    assert both.sequences[5].tolist() == [PAD] * 3 + second.sequences[0].tolist()
    assert both[:5].log_prob[:, :2].equal(first.log_prob) and both[-1].tokens.total.equal(second.tokens.total)
    assert_close(both.tokens.prediction.prod(1), (-both.scores["nll"]).exp())
    assert_close(both.tokens.span(0, 1), -both.log_prob[:, 0])
    with pytest.raises(CapsaError, match="cannot be joined"):
        capsa_like.cat([first, generate(model, **inputs, max_new_tokens=2, n_samples=1)])


def test_what_cannot_work_is_refused_with_its_cause():
    model, t5 = language_model("llama"), language_model("t5")
    inputs, two = prompts(model), {"max_new_tokens": 2}
    ids, stale = inputs["input_ids"], LaplaceWrapper(other := language_model("llama")).fit(corpus(model))
    torch.nn.init.normal_(other.lm_head.weight)
    never_pads = language_model("bart")
    never_pads.final_logits_bias[0, [PAD, 2]] = -30
    cases = [
        ("cannot generate", lambda: generate(bert(transformers.BertForSequenceClassification), ids)),
        ("cannot generate", lambda: generate(torch.nn.Linear(2, 2), ids)),
        ("Hugging Face model", lambda: generate("gpt2", ids)),
        ("padded on the right", lambda: generate(model, **{name: values.flip(1) for name, values in inputs.items()})),
        ("padded on the right", lambda: generate(model, ids.flip(1))),
        ("padded on the right", lambda: generate(model, ids.flip(1), eos_token_id=PAD)),
        ("is empty", lambda: generate(model, ids, attention_mask=0 * ids)),
        ("return_tensors", lambda: generate(model, "a prompt")),
        ("return_tensors", lambda: generate(model, input_ids=ids.tolist())),
        ("return_tensors", lambda: generate(model, input_ids=ids[0])),
        ("not fitted", lambda: generate(LaplaceWrapper(model), ids)),
        ("has changed", lambda: generate(stale, ids, **two)),
        ("answers too", lambda: LaplaceWrapper(t5).fit(prompts(t5))),
        ("with n_samples", lambda: generate(model, ids, similarity=max)),
        ("from 0 to 1", lambda: generate(model, ids, **two, n_samples=1, similarity=lambda a, b: [2] * 5)),
        ("capsa_like.generate", lambda: DropoutWrapper(model).as_model().generate(ids)),
        ("wrapper itself", lambda: generate(DropoutWrapper(model).as_model(), ids)),
        ("has no token", lambda: score_text(model, [[3], []], input_ids=ids[:2])),
        ("not text", lambda: score_text(model, ["yes"], input_ids=ids[:1])),
        ("not among", lambda: score_text(model, [[VOCABULARY]], input_ids=ids[:1])),
        ("5 prompts and 2", lambda: score_text(model, [[3], [4]], **inputs)),
        ("repeats input_ids", lambda: score_text(model, model.generate(**inputs, **two), **inputs)),
        ("repeats input_ids", lambda: score_text(model, ids.masked_fill(torch.arange(6) < 5, -100), **inputs)),
        ("end in the pad token", lambda: score_text(never_pads, [[3, PAD]], input_ids=ids[:1])),
        ("start token", lambda: score_text(never_pads, [[2, 3]], input_ids=ids[:1])),
        ("is for generate", lambda: score_text(model, [[3]], input_ids=ids[:1], temperature=2)),
        (
            "repeats input_ids",
            lambda: score_text(model, [[3, 4, 5, 6], [3, 4, 5, 7]], input_ids=torch.tensor([[3, 4, 5]])),
        ),
        ("only a mask", lambda: generate(model, torch.tensor([[0, 0, 3], [3, 4, 5]]), eos_token_id=PAD)),
        (
            "set_adapter",
            lambda: generate(DropoutWrapper(with_adapter(language_model("llama"))), ids, adapter_names=["b"] * 5),
        ),
        ("the model takes 4", lambda: score_text(language_model("gpt2", n_positions=4), [[3]], input_ids=ids[:1])),
        ("For text, pass", lambda: LaplaceWrapper(model).fit([[3, 4], [5]])),
        ("For text, pass", lambda: LaplaceWrapper(model).fit({"input_ids": [[3, 4], [5]]})),
        ("capsa_like.generate", lambda: LaplaceWrapper(model).generate),
        ("whole of gen", lambda: capsa_like.evaluate(generate(model, ids, **two).tokens, ids[:, :2])),
    ]
    for message, call in cases:
        with pytest.raises(CapsaError, match=message):
            call()
