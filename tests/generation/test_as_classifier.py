"""`as_classifier` against a plain loop over prompts and options, and under the wrappers."""

import copy

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import capsa_like
from capsa_like import CapsaError, as_classifier, wrap

CLOSE = {"atol": 1e-4, "rtol": 0}
TOKENS = {"vocab_size": 40, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "initializer_range": 0.3}
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = TOKENS | LAYERS | {"num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "gpt2": TOKENS | {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 24},
    "llama": TEXT | {"num_hidden_layers": 1},
    "gemma2": TEXT | {"final_logit_softcapping": 2.0, "sliding_window": 3},
    "cohere": TEXT | {"logit_scale": 0.5},
    "bloom": TOKENS | {"hidden_size": 16, "n_layer": 1, "n_head": 2},  # which takes no position_ids
    "mamba": TOKENS | {"hidden_size": 16, "num_hidden_layers": 1},
    "lfm2": TEXT | {"layer_types": ["conv", "full_attention"]},
    "bert": TEXT,  # which sees later tokens
    "t5": TOKENS | {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0},
    "bart": TOKENS | {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.3},
}
PROMPTS = [[5, 6, 7, 8, 9, 10], [11], [12, 13, 14]]
SHORT, LONG = [[20], [21], [22]], [[20], [21, 22, 23, 1], [21, 24]]


def built(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {name}.")
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy(CONFIGS[name]))
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return kind.from_config(config).eval()


def padded(rows, side="right"):
    ids = nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), batch_first=True, padding_side=side)
    return transformers.BatchEncoding({"input_ids": ids, "attention_mask": (ids != 0).long()})


def plain_loop(model, prompts, options):
    def log_prob(prompt, option):
        if model.config.is_encoder_decoder:
            logits = model(torch.tensor([prompt]), labels=torch.tensor([option])).logits[0]
        else:
            logits = model(torch.tensor([prompt + option])).logits[0, -len(option) - 1 : -1]
        return logits.log_softmax(1)[range(len(option)), option].sum()

    return torch.stack([torch.stack([log_prob(prompt, option) for option in options]) for prompt in prompts])


@pytest.mark.parametrize("name", [name for name in CONFIGS if name != "bert"])
@torch.no_grad()
def test_logits_are_the_options_log_probabilities(name):
    model = built(name)
    for options in (SHORT, LONG):
        classifier, expected = as_classifier(model, options), plain_loop(model, PROMPTS, options)
        for side in ("left", "right"):
            assert_close(classifier(**padded(PROMPTS, side)), expected, **CLOSE)
        assert_close(classifier(torch.tensor(PROMPTS[:1])), expected[:1], **CLOSE)


@pytest.mark.parametrize("name", ["gemma2", "t5"])
def test_options_in_several_passes_give_the_same_logits_and_gradients(name, monkeypatch):
    monkeypatch.setattr("capsa_like._runtime.budgets.LARGE_CHUNK", 1)
    model = built(name)
    results = as_classifier(model, LONG)(**padded(PROMPTS)), plain_loop(model, PROMPTS, LONG)
    assert_close(*results, **CLOSE)
    assert_close(*(torch.autograd.grad(logits.mean(), list(model.parameters())) for logits in results), **CLOSE)


@pytest.mark.parametrize("kind", ["LoraConfig", "PromptTuningConfig"])
def test_peft_models(kind):
    peft = pytest.importorskip("peft")
    settings = {"init_lora_weights": False} if kind == "LoraConfig" else {"num_virtual_tokens": 2}
    model = peft.get_peft_model(built("llama"), getattr(peft, kind)(task_type="CAUSAL_LM", **settings)).eval()
    assert_close(as_classifier(model, LONG)(**padded(PROMPTS, "left")), plain_loop(model, PROMPTS, LONG), **CLOSE)


@pytest.mark.parametrize(("options", "tokens", "positions"), [(SHORT, [6], [1]), (LONG, [6, 3], [1, 3])])
def test_the_prompt_is_read_once_and_the_head_runs_only_where_it_must(options, tokens, positions):
    model, read, scored = built("llama"), [], []
    classifier = as_classifier(model, options)
    model.model.embed_tokens.register_forward_hook(lambda _, args, out: read.append(out.shape[1]))
    model.lm_head.register_forward_hook(lambda _, args, out: scored.append(out.shape[1]))
    classifier(**padded(PROMPTS))
    assert (read, scored) == (tokens, positions)


def labelled(count):
    """Prompts of several lengths, whose last token gives the label, which a random model cannot know."""
    labels, lengths = torch.randint(3, (count,)).tolist(), torch.randint(3, 8, (count,)).tolist()
    return [
        ([*torch.randint(6, 20, (n,)).tolist(), 3 + label], label) for n, label in zip(lengths, labels, strict=True)
    ]


def collate(rows):
    prompts, labels = zip(*rows, strict=True)
    return padded(prompts), torch.tensor(labels)


@pytest.mark.parametrize("name", ["gpt2", "t5"])
def test_wrap_works_in_full_on_options_of_several_tokens(name, tmp_path):
    model, rows = built(name), labelled(300)
    untouched, (inputs, labels) = copy.deepcopy(model), collate(rows[200:])
    wrapped = wrap(as_classifier(model, LONG)).fit(rows[:120], validation=rows[120:200], collate_fn=collate)
    out = wrapped.predict(rows[200:], collate_fn=collate, batch_size=64)
    assert (out.prediction.argmax(1) == labels).float().mean() > 0.6  # only the features tell
    assert (out.epistemic > 0).all()
    for same in (wrapped.predict(inputs), wrapped(**padded([prompt for prompt, _ in rows[200:]], "left"))):
        assert_close([same.prediction, same.novelty], [out.prediction, out.novelty], atol=2e-3, rtol=2e-3)
    assert wrapped(**padded(torch.randint(25, 40, (9, 6)).tolist())).novelty.median() > out.novelty.quantile(0.9)
    assert capsa_like.ConformalRule(0.9).fit(out, labels)(out)[range(100), labels].sum() >= 90

    wrapped.save(path := tmp_path / "fit.safetensors")
    loaded, out = capsa_like.load(path, as_classifier(untouched, LONG))(**inputs), wrapped(**inputs)
    assert_close([loaded.prediction, loaded.epistemic, loaded.novelty], [out.prediction, out.epistemic, out.novelty])
    with pytest.raises(CapsaError):
        capsa_like.load(path, as_classifier(untouched, [*LONG[:2], [21, 25]]))(**inputs)
    assert_close(model.state_dict(), untouched.state_dict(), atol=0, rtol=0)
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    with pytest.raises(CapsaError, match="changed"):
        wrapped(**inputs)


def test_laplace_is_that_of_the_heads_rows_on_the_last_hidden_state():
    model, (inputs, labels) = built("llama"), collate(labelled(40))
    head = nn.Linear(16, 3, bias=False)
    with torch.no_grad():
        head.weight.copy_(model.lm_head.weight[20:23])
        states = model.model(**inputs).last_hidden_state[range(40), inputs["attention_mask"].sum(1) - 1]
    ours = capsa_like.LaplaceWrapper(as_classifier(model, SHORT)).fit(inputs, labels)(**inputs)
    expected = capsa_like.LaplaceWrapper(head).fit(states, labels)(states)
    assert_close([ours.prediction, ours.epistemic], [expected.prediction, expected.epistemic], **CLOSE)


def test_it_follows_the_models_weights_and_dropout():
    model = built("gpt2")
    classifier = as_classifier(model, LONG)
    with torch.no_grad():
        model.lm_head.weight.mul_(2)
    assert_close(classifier(**padded(PROMPTS)), plain_loop(model, PROMPTS, LONG), **CLOSE)
    assert (capsa_like.DropoutWrapper(classifier, n_samples=4)(**padded(PROMPTS)).epistemic > 0).all()


def test_options_may_be_a_tokenizers_padded_output():
    model = built("llama")
    with_start = padded([[2, *option] for option in LONG], "left")
    assert_close(as_classifier(model, with_start)(**padded(PROMPTS)), plain_loop(model, PROMPTS, LONG), **CLOSE)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["yes", "no"], "not text"),
        ({"yes": [5], "no": [6]}, "no input_ids"),
        ([], "each answer's token ids"),
        ([5, 6], "each answer's token ids"),
        ([[5]], "at least two"),
        ([[5], []], "no token"),
        ([[5], [40]], "not among"),
        ([[5], [6], [5]], "Options 0 and 2 have the same"),
        ([[5, 7], [6], [5]], r"Option 2, \[5\], begins option 0.*end token"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(CapsaError, match=message):
        as_classifier(built("llama"), options)


def test_bad_models_and_prompts_are_refused():
    model = built("gpt2")
    for bad, message in [("gpt2", "is a str"), (model.transformer, "cannot generate"), (built("bert"), "is_decoder")]:
        with pytest.raises(CapsaError, match=message):
            as_classifier(bad, SHORT)
    classifier, ids = as_classifier(model, LONG), torch.tensor([[5, 6], [7, 8]])
    for arguments, message in [
        ([padded(PROMPTS)["input_ids"]], "Pass attention_mask"),
        ([padded(PROMPTS, "left")["input_ids"].clamp(min=1)], "Pass attention_mask"),  # padded with the end token
        ([["Is it?"]], "tokenizer"),
        ([ids.float()], "integers"),
        ([ids, ids[:1]], "has shape"),
        ([ids, ids > 6], "row 0 is empty"),
        ([ids * 6], "not among"),
        ([ids.repeat(1, 11)], "25 tokens, and the model takes 24"),
    ]:
        with pytest.raises(CapsaError, match=message):
            classifier(*arguments)
