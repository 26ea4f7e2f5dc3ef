"""Constrained decoding against a plain loop over each answer, and which answers count as truncated."""

import copy

import pytest
import torch
import transformers
from hugging_face import END, VOCABULARY, corpus, language_model, one_by_one, prompts
from torch.testing import assert_close

import capsa_like
from capsa_like import CapsaError, DropoutWrapper, EnsembleWrapper, LaplaceWrapper, generate, score_text
from capsa_like._runtime import budgets

CLOSE = {"atol": 2e-5, "rtol": 1e-4}
DECODINGS = {
    "greedy": {},
    "penalised": {"repetition_penalty": 3.0, "suppress_tokens": [4, 9], "remove_invalid_values": True},
    "sampled": {"do_sample": True, "temperature": 3.0, "top_k": 2, "num_return_sequences": 2},
    "beams": {"num_beams": 3, "num_return_sequences": 2, "bad_words_ids": [[4]]},
}


def grammar(answer):
    """Return the tokens that may follow. The first choice decides the later ones and the length."""
    if not answer:
        return [3]
    if len(answer) == 1:
        return [4, 5, 6, 7]
    return {2: [8], 3: [9, 10, answer[1] + 5, END] if answer[1] % 2 else [9, 10, 11]}.get(len(answer), [END])


class Grammar:
    """Applies `grammar` in place, and finds the start of the answers on its first call, as grammar libraries do."""

    def __init__(self, low=-torch.inf):
        self.low, self.calls = low, []

    def allowed(self, _, ids):
        self.calls.append(ids.tolist())
        return grammar(self.calls[-1][len(self.calls[0]) :])

    def __call__(self, input_ids, scores):
        for ids, row in zip(input_ids, scores, strict=True):
            row[~torch.isin(torch.arange(len(row)), torch.tensor(self.allowed(0, ids)))] += self.low
        return scores


def plain_loop(model, inputs, gen):
    """Yield each answer's log p, its log p and entropy among the allowed tokens, and whether there was a choice."""
    for answer, arguments in one_by_one(model, inputs, gen.answers):
        steps, answer = [], answer.tolist()
        for at, logits in enumerate(model(**arguments).logits[0, -len(answer) :].detach()):
            allowed = sorted(set(grammar(answer[:at])))
            p = logits[allowed].softmax(0)
            among = p[allowed.index(answer[at])].log(), -(p * p.log()).sum()
            steps.append([logits.log_softmax(0)[answer[at]], *among, len(allowed) > 1])
        yield torch.tensor(steps).T


def assert_as_a_plain_loop(model, inputs, gen):
    for row, (log_p, allowed_log_p, entropy, is_choice) in enumerate(plain_loop(model, inputs, gen)):
        real, n, nll = gen.tokens.mask[row], is_choice.sum(), -allowed_log_p.sum()
        assert_close([gen.log_prob[row, real], gen.allowed_log_prob[row, real]], [log_p, allowed_log_p], **CLOSE)
        expected = {"nll": nll, "perplexity": (nll / n).exp(), "mean_entropy": entropy.sum() / n}
        expected |= {"max_nll": -allowed_log_p.min(), "length": n, "forced": len(log_p) - n}
        expected["overruled"] = ((allowed_log_p - log_p) * is_choice).sum()
        assert_close({name: gen.scores[name][row] for name in expected}, expected, **CLOSE)
        assert_close(gen.uncertainty[row], (nll + entropy.sum()) / (n + 2), **CLOSE)
        if not gen.tokens.method:
            assert_close([gen.tokens.logits[row, real], gen.tokens.total[row, real]], [allowed_log_p, entropy], **CLOSE)


@pytest.mark.parametrize("decoding", DECODINGS)
@pytest.mark.parametrize(("name", "form"), [("gpt2", "function"), ("t5", "processor"), ("llama", "finite mask")])
def test_the_text_and_the_calls_are_the_models_and_the_scores_are_among_the_allowed_tokens(name, form, decoding):
    model = language_model(name)
    inputs = prompts(model)

    def run(function):
        constraint = Grammar(-1e9 if form == "finite mask" else -torch.inf)
        given = {"prefix_allowed_tokens_fn": constraint.allowed}
        if form != "function":
            given = {"logits_processor": [constraint]}
        torch.manual_seed(1)
        return function(**inputs, **given, **DECODINGS[decoding], max_new_tokens=6), constraint.calls

    (expected, expected_calls), (gen, calls) = run(model.generate), run(lambda **options: generate(model, **options))
    assert gen.sequences.equal(expected) and calls == expected_calls and not gen.truncated.any()
    assert_as_a_plain_loop(model, inputs, gen)


@pytest.mark.parametrize(("low", "decoding"), [(-1e8, "beams"), (-1e4, "penalised"), (-300, "greedy")])
def test_a_small_mask_is_a_constraint_and_a_temperature_is_none(low, decoding):
    model = language_model("gpt2")
    inputs, options = prompts(model), DECODINGS[decoding] | {"max_new_tokens": 6}

    def sharpen(input_ids, scores):
        return scores * 4 - 500

    assert_as_a_plain_loop(
        model, inputs, generate(model, **inputs, **options, logits_processor=[Grammar(low), sharpen])
    )
    gen = generate(model, **inputs, **options, logits_processor=[sharpen])
    assert_close(gen.allowed_log_prob, gen.log_prob, **CLOSE)


def test_a_processor_needs_no_module(monkeypatch):
    monkeypatch.setattr(Grammar.__call__, "__module__", None)  # as after `exec`
    model = language_model("gpt2")
    inputs = prompts(model)
    assert_as_a_plain_loop(model, inputs, generate(model, **inputs, max_new_tokens=2, logits_processor=[Grammar()]))


def test_the_warpers_of_transformers_are_no_constraint():
    model = language_model("gpt2")
    inputs, options = prompts(model), {"max_new_tokens": 4}
    warpers = [transformers.TopKLogitsWarper(VOCABULARY - 3), transformers.TemperatureLogitsWarper(0.5)]
    plain, warped = (generate(model, **inputs, **options, logits_processor=given) for given in ([], warpers))
    assert warped.uncertainty.equal(plain.uncertainty) and warped.allowed_log_prob is None

    def ban_nothing(input_ids, scores):
        return scores / 2

    gen = generate(model, **inputs, **options, logits_processor=[*warpers, ban_nothing])
    assert_close(gen.uncertainty, plain.uncertainty, **CLOSE)
    warpers = [transformers.SuppressTokensLogitsProcessor([5, 10]), Grammar(), transformers.TopKLogitsWarper(1)]
    assert_as_a_plain_loop(model, inputs, generate(model, **inputs, **options, logits_processor=warpers))


def test_a_model_whose_steps_may_depend_on_the_batch_is_scored_again_under_the_constraint():
    sizes = {"vocab_size": VOCABULARY, "hidden_size": 8, "n_layer": 1, "n_head": 2}
    config = transformers.BloomConfig(**sizes, initializer_range=0.3, eos_token_id=END, pad_token_id=0)
    model = transformers.BloomForCausalLM(config).eval()
    inputs = prompts(model)
    gen = generate(model, **inputs, **DECODINGS["beams"], max_new_tokens=4, logits_processor=[Grammar()])
    assert_as_a_plain_loop(model, inputs, gen)
    assert gen.truncated.equal(gen.answers[:, -1] != END)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_an_ensemble_splits_its_members_probabilities_among_the_allowed_tokens(name):
    members = [language_model(name) for _ in range(3)]
    inputs = prompts(members[0])
    options = DECODINGS["beams"] | {"max_new_tokens": 6, "logits_processor": [Grammar()]}
    gen = generate(EnsembleWrapper(members), **inputs, **options)
    assert_as_a_plain_loop(members[0], inputs, gen)
    for row, (answer, arguments) in enumerate(one_by_one(members[0], inputs, gen.answers)):
        logits = torch.stack([member(**arguments).logits[0, -len(answer) :].detach() for member in members], 1)
        for at, token in enumerate(answer.tolist()):
            allowed = sorted(set(grammar(answer[:at].tolist())))
            p = logits[at][:, allowed].softmax(1)
            expected = [p.mean(0)[allowed.index(token)], (p * (p / p.mean(0)).log()).sum(1).mean()]
            assert_close([gen.tokens.prediction[row, at], gen.tokens.epistemic[row, at]], expected, **CLOSE)


@pytest.mark.parametrize(("kind", "size"), [("laplace", VOCABULARY), ("wrap", 600), ("dropout", VOCABULARY)])
def test_a_wrapper_is_certain_of_forced_tokens(kind, size, monkeypatch):
    model = language_model("llama", vocab_size=size)
    inputs = prompts(model)
    if kind == "dropout":
        wrapped = DropoutWrapper(model, p=0.3, n_samples=4)
    else:
        wrapped = (LaplaceWrapper if kind == "laplace" else capsa_like.wrap)(model).fit(corpus(model))
    monkeypatch.setattr(budgets, "VOCABULARY_CHUNK", 7 * size)
    gen = generate(wrapped, **inputs, max_new_tokens=6, logits_processor=[Grammar()])
    assert_as_a_plain_loop(model, inputs, gen)
    choice, tokens = gen.allowed_log_prob < 0, gen.tokens
    assert not tokens.epistemic[~choice].any() and not tokens.total[~choice].any()
    assert (tokens.prediction[~choice] == 1).all()
    assert (tokens.epistemic[choice] > 0).all() and (tokens.total[choice] <= torch.tensor(4.0).log()).all()
    assert_close(gen.scores["epistemic"], tokens.epistemic.sum(1) / choice.sum(1))


def test_forced_tokens_do_not_count_as_agreement_between_samples():
    model = language_model("llama")
    inputs, pairs = prompts(model), []

    def same_choice(answers, samples):
        pairs.extend(zip(answers, samples, strict=True))
        return [answer[1] == sample[1] for answer, sample in zip(answers, samples, strict=True)]

    options, constraint, alone = {"max_new_tokens": 3, "n_samples": 4}, Grammar(), Grammar()
    gen = generate(model, **inputs, **options, logits_processor=[constraint])
    expected = generate(model, **inputs, **options, logits_processor=[Grammar()], similarity=same_choice)
    model.generate(**inputs, max_new_tokens=3, logits_processor=[alone])
    assert constraint.calls == alone.calls and all(sample[::2] == [3, 8] for _, sample in pairs)
    assert gen.scores["disagreement"].any() and gen.uncertainty.equal(expected.uncertainty)


def test_an_answer_that_is_all_forced_costs_nothing():
    model = language_model("bart", forced_eos_token_id=END)  # that end overrules the constraint
    gen = generate(model, **prompts(model), max_new_tokens=3, n_samples=1, prefix_allowed_tokens_fn=lambda *_: [5])
    assert gen.answers.tolist() == [[5, 5, END]] * 5 and gen.truncated.all() and (gen.log_prob < 0).all()
    expected = dict.fromkeys(gen.scores, 0) | {"perplexity": 1, "forced": 3}
    assert not gen.uncertainty.any() and {name: values.max() for name, values in gen.scores.items()} == expected


def test_what_was_fitted_without_a_constraint_refuses_answers_with_one(tmp_path):
    model = language_model("gpt2")
    inputs, correct = prompts(model, 60), torch.arange(60) % 9 > 0
    free = generate(model, **inputs, max_new_tokens=3)
    gen = generate(model, **prompts(model), max_new_tokens=3, logits_processor=[Grammar()])
    for fitted in (capsa_like.Confidence().fit(free, correct), capsa_like.AbstentionRule(0.5).fit(free, correct)):
        fitted.save(tmp_path / "saved")
        with pytest.raises(CapsaError, match=r"constrain|allowed"):
            capsa_like.load(tmp_path / "saved")(gen)


def test_what_cannot_be_scored_under_a_constraint_is_refused():
    model, ids = language_model("llama"), torch.tensor([[3, 4, 3]])
    with pytest.raises(CapsaError, match="assisted decoding"):
        generate(model, ids, max_new_tokens=3, assistant_model=copy.deepcopy(model), logits_processor=[Grammar()])
    with pytest.raises(CapsaError, match="left it no token"):
        generate(model, ids, max_new_tokens=3, suppress_tokens=[3], logits_processor=[Grammar()])


@pytest.mark.parametrize("options", [{}, {"num_beams": 2, "num_return_sequences": 2}, {"max_time": 1e-9}])
def test_an_answer_is_truncated_if_a_limit_and_no_end_token_stopped_it(options):
    model = language_model("gpt2", eos_token_id=[END, 5, 8])
    inputs = prompts(model, 30)
    gen = generate(model, **inputs, **options, max_new_tokens=2)
    expected = [not {END, 5, 8} & set(answer) for answer in gen.answers.tolist()]
    assert gen.truncated.tolist() == expected and 0 < sum(expected) < len(expected)
    if "num_beams" not in options:
        assert score_text(model, gen.answers, **inputs).truncated.tolist() == expected


@pytest.mark.parametrize("options", [{}, {"prompt_lookup_num_tokens": 1}])
def test_an_answer_that_a_criterion_stops_at_the_limit_is_not_truncated(options):
    model, ids = language_model("llama", eos_token_id=None), torch.tensor([[3, 4, 5]])
    for length in (5, 6):
        stop = [lambda input_ids, _, length=length: torch.tensor([input_ids.shape[1] >= length])]
        gen = generate(model, ids, **options, max_new_tokens=2, stopping_criteria=stop)
        assert gen.truncated.tolist() == [length == 6]
