"""Tiny models built from configs: keyword inputs, `.logits`, `problem_type`, ignored and shifted labels."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from hugging_face import bert, encoding
from problems import WRAPPERS, assert_same, quietly
from torch.testing import assert_close

from capsa_like import BootstrapWrapper, CapsaError, DropoutWrapper, LaplaceWrapper


@pytest.mark.parametrize("kind", WRAPPERS)
def test_sequence_classifier(kind):
    model, inputs, labels = bert(transformers.BertForSequenceClassification), encoding(), torch.randint(3, (20,))
    wrapped = quietly(WRAPPERS[kind](model).fit, [transformers.BatchEncoding({**inputs, "labels": labels})])
    out = wrapped(**inputs)
    assert out.task == "classification" and (out.epistemic > 0).all()
    assert_same(wrapped.predict(inputs, batch_size=3), out)
    assert model.training and model.config.problem_type is None


def test_the_config_names_the_task():
    model = bert(transformers.BertForSequenceClassification, problem_type="multi_label_classification")
    assert DropoutWrapper(model)(**encoding()).task == "multilabel"


def test_dropout_includes_attention_dropout():
    model, inputs = bert(transformers.BertForSequenceClassification, hidden_dropout_prob=0.0), encoding(2)
    draws = DropoutWrapper(model, n_samples=3000).sample(**inputs)
    with torch.no_grad():
        expected = model.train()(**{name: value.repeat(3000, 1) for name, value in inputs.items()}).logits
    assert_close(draws.std(0), expected.view(3000, 2, 3).std(0), rtol=0.15, atol=0)


@pytest.mark.parametrize("wrapper", [LaplaceWrapper, BootstrapWrapper])
def test_padding_does_not_change_a_token_classifier_fit(wrapper):
    model, inputs = bert(transformers.BertForTokenClassification), encoding()
    batch = {**inputs, "labels": torch.randint(3, (20, 6)).masked_fill(inputs["attention_mask"] == 0, -100)}
    padded = {name: F.pad(value, (0, 3), value=-100 * (name == "labels")) for name, value in batch.items()}
    out = wrapper(model).fit([batch])(**inputs)
    assert out.epistemic.shape == (20, 6)
    assert_same(wrapper(model).fit([padded])(**inputs), out)


def test_a_causal_model_is_fitted_to_the_next_token():
    config = transformers.GPT2Config(vocab_size=5, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    ids = (torch.arange(6) + torch.randint(5, (30, 1))) % 5
    wrapped = BootstrapWrapper(transformers.GPT2LMHeadModel(config), n_members=4, prior_precision=1)
    out = wrapped.fit({"input_ids": ids, "labels": ids})(input_ids=ids)
    assert torch.equal(out.prediction.argmax(-1)[:, :-1], ids[:, 1:])


def test_an_encoder_decoder_gets_its_decoders_inputs_from_the_labels():
    sizes = {"d_model": 4, "d_kv": 2, "d_ff": 4, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(
        transformers.T5Config(vocab_size=11, **sizes, decoder_start_token_id=0)
    )
    batch = {**encoding(), "labels": torch.randint(11, (20, 3))}
    inputs = {**encoding(), "decoder_input_ids": F.pad(batch["labels"][:, :-1], (1, 0))}
    spelt_out = batch | {"decoder_input_ids": inputs["decoder_input_ids"]}
    assert_same(*(LaplaceWrapper(model).fit([one])(**inputs) for one in (batch, spelt_out)))


def test_labels_are_aligned_as_the_models_own_loss_aligns_them():
    """Despite its name, this class scores each position against its own label."""
    sizes = {"d_model": 16, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    model = transformers.BartForCausalLM(transformers.BartConfig(vocab_size=5, init_std=0.3, **sizes))
    ids = (torch.arange(6) + torch.randint(5, (30, 1))) % 5
    wrapped = BootstrapWrapper(model, n_members=4, prior_precision=0.1).fit({"input_ids": ids, "labels": (ids + 1) % 5})
    assert (wrapped(input_ids=ids).prediction.argmax(-1) == (ids + 1) % 5).float().mean() > 0.9


def test_an_encoder_decoder_without_a_method_to_shift_its_labels():
    sizes = {f"{side}_{n}": 1 for side in ("encoder", "decoder") for n in ("layers", "attention_heads", "ffn_dim")}
    model = transformers.M2M100ForConditionalGeneration(transformers.M2M100Config(vocab_size=11, d_model=4, **sizes))
    batch = {**encoding(), "labels": torch.randint(3, 11, (20, 3))}
    inputs = {**encoding(), "decoder_input_ids": F.pad(batch["labels"][:, :-1], (1, 0), value=2)}
    spelt_out = batch | {"decoder_input_ids": inputs["decoder_input_ids"]}
    assert_same(*(LaplaceWrapper(model).fit([one])(**inputs) for one in (batch, spelt_out)))


def test_a_vocabulary_on_the_last_of_four_axes_holds_the_classes():
    config = transformers.GPT2Config(vocab_size=11, n_embd=4, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    out = DropoutWrapper(transformers.GPT2DoubleHeadsModel(config), n_samples=2)(torch.randint(11, (4, 2, 6)))
    assert_close(out.prediction.sum(-1), torch.ones(4, 2, 6))


def test_a_cache_and_a_loss_are_not_mistaken():
    config = transformers.GPT2Config(vocab_size=11, n_embd=4, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(11, (4, 6))
    with torch.no_grad():
        cache = model(ids[:, :4]).past_key_values
    with pytest.raises(CapsaError, match="use_cache=False"):
        DropoutWrapper(model)(ids[:, 4:], past_key_values=cache)
    wrapped = LaplaceWrapper(model).fit({"input_ids": ids, "labels": ids})
    cached, whole = wrapped(ids[:, 4:], past_key_values=cache), wrapped(ids)
    for name in ("prediction", "logits", "total", "aleatoric", "epistemic", "prediction_std"):
        assert_close(getattr(cached, name), getattr(whole, name)[:, 4:], rtol=1e-4, atol=1e-5)
    with pytest.raises(CapsaError, match="such as a loss"):
        wrapped(ids[:1], labels=ids[:1], return_dict=False)
