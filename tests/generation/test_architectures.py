"""Models that take images or sound, keep a state of their own, or decode in their own way, against their `generate`."""

import copy

import pytest
import torch
import transformers
from torch.testing import assert_close

from capsa_like import CapsaError, DropoutWrapper, EnsembleWrapper, generate, score_text

CLOSE = {"atol": 3e-4, "rtol": 1e-4}
FOUR = {"max_new_tokens": 4, "min_new_tokens": 4}
IMAGE = 39
TOKENS = {"vocab_size": 40, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2}
LAYERS = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = TOKENS | LAYERS | {"num_key_value_heads": 2, "initializer_range": 0.3}
VISION = LAYERS | {"image_size": 8, "patch_size": 4}
CAUSAL = {
    "rwkv": TOKENS | {"hidden_size": 16, "num_hidden_layers": 2, "rescale_every": 1},
    "xlnet": TOKENS | {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "initializer_range": 0.3},
    "roberta": TEXT | {"is_decoder": True},
    "bert": TEXT,  # which sees later tokens
    "bart": TOKENS | {"d_model": 16, "decoder_layers": 1, "decoder_ffn_dim": 8, "forced_eos_token_id": None},
    "recurrent_gemma": TEXT | {"num_hidden_layers": 3, "lru_width": 16, "w_init_variance_scale": 1.0},
}
WITH_IMAGES = {
    "llava": {"vision_config": VISION | {"model_type": "clip_vision_model"}, "vision_feature_layer": -1}
    | {"text_config": TEXT | {"model_type": "llama"}, "image_token_index": IMAGE},
    "paligemma": {"vision_config": VISION | {"model_type": "siglip_vision_model"}, "projection_dim": 16}
    | {"text_config": TEXT | {"model_type": "gemma", "head_dim": 8}, "image_token_index": IMAGE, "hidden_size": 16},
    "qwen2_vl": {"vision_config": {"depth": 1, "embed_dim": 16, "hidden_size": 16, "num_heads": 2, "patch_size": 2}}
    | {"text_config": TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}}}
    | {"image_token_id": IMAGE, "video_token_id": 38, "vision_start_token_id": 37, "vision_end_token_id": 36},
}


def built(name):
    if name not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {name}.")
    config = transformers.AutoConfig.for_model(name, **copy.deepcopy((CAUSAL | WITH_IMAGES)[name]))
    kind = transformers.AutoModelForCausalLM if name in CAUSAL else transformers.AutoModelForImageTextToText
    model = kind.from_config(config).eval()
    model.generation_config.suppress_tokens = [0, 36, 37, 38, IMAGE]
    return model


def padded(rows):
    ids = torch.tensor([[0] * (max(map(len, rows)) - len(row)) + row for row in rows])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def stepwise(model, inputs, answer):
    """The log probabilities with which the model's own `generate` writes this answer to one prompt."""
    start = inputs["input_ids"].shape[1]
    options = {"max_new_tokens": len(answer), "output_logits": True, "return_dict_in_generate": True}
    out = model.generate(**inputs, **options, prefix_allowed_tokens_fn=lambda _, ids: [answer[len(ids) - start]])
    return torch.cat(out.logits).log_softmax(1)[range(len(answer)), answer]


@pytest.mark.parametrize("name", CAUSAL)
def test_scores_are_those_of_the_models_steps_on_each_prompt_alone(name):
    model, rows = built(name), [[5, 6, 7, 8], [9, 10]]
    untouched = copy.deepcopy(model)
    gen = generate(model, **padded(rows), **FOUR)
    given = score_text(model, [gen.answers[0, :2], gen.answers[1]], **padded(rows))
    assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    assert gen.sequences.equal(untouched.generate(**padded(rows), **FOUR))
    for row, length in enumerate([2, 4]):
        expected = stepwise(untouched, padded(rows[row : row + 1]), gen.answers[row].tolist())
        assert_close([gen.log_prob[row], given.log_prob[row, :length]], [expected, expected[:length]], **CLOSE)


def test_a_wrapper_that_needs_one_causal_pass_is_refused_before_any_text():
    def no_text(*_):
        raise AssertionError

    for name in ("xlnet", "bert"):
        with pytest.raises(CapsaError, match="step by step"):
            generate(DropoutWrapper(built(name)), **padded([[5, 6]]), prefix_allowed_tokens_fn=no_text)


@pytest.mark.parametrize("name", ["recurrent_gemma", "bert"])
def test_samples_of_a_model_that_does_not_return_its_state(name):
    model, inputs, drawn = built(name), padded([[5, 6, 7, 8], [9, 10]]), []
    for use_cache in (True, False) if name == "recurrent_gemma" else (True,):
        generate(
            model, **inputs, **FOUR, use_cache=use_cache, n_samples=2, similarity=lambda _, s: drawn.append(s) or [1, 1]
        )
    assert drawn[:2] == drawn[-2:]


def with_images(name, counts, images):
    """Prompts with so many images each. `pixel_values` comes first, as it may."""
    image = [37, *[IMAGE] * 4, 36] if name == "qwen2_vl" else [IMAGE] * 4
    inputs = {"pixel_values": images} | padded([image * count + [5, 6] for count in counts])
    if name == "paligemma":
        inputs["token_type_ids"] = torch.zeros_like(inputs["input_ids"])
    if name == "qwen2_vl":
        inputs["pixel_values"] = images.repeat(1, 2, 1, 1).reshape(-1, 24)
        inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]] * len(images))
        inputs["mm_token_type_ids"] = (inputs["input_ids"] == IMAGE).long()
    return inputs if len(images) else padded([[5, 6]])


@pytest.mark.filterwarnings("ignore:Two members give the same outputs")
@pytest.mark.parametrize(
    ("name", "counts"), [("llava", [2, 0]), ("llava", [1, 1]), ("paligemma", [1, 2]), ("qwen2_vl", [2, 1])]
)
def test_each_answer_is_scored_with_the_images_of_its_prompt(name, counts):
    model, images = built(name), torch.randn(sum(counts), 3, 8, 8)
    shifted = copy.deepcopy(model)  # with other logits, since equal members are refused, but the same probabilities
    shifted.get_output_embeddings().register_forward_hook(lambda _, __, logits: logits + 1)
    inputs, ensemble = with_images(name, counts, images), EnsembleWrapper([model, shifted])
    gen = generate(ensemble, **inputs, **FOUR, do_sample=True, num_return_sequences=2)
    for prompt, prompt_images in enumerate(images.split(counts)):
        alone, answers = with_images(name, [len(prompt_images)], prompt_images), gen[2 * prompt : 2 * prompt + 2]
        expected = torch.stack([stepwise(model, alone, answer) for answer in answers.answers.tolist()])
        actual = [
            answers.log_prob,
            answers.tokens.prediction.log(),
            score_text(model, answers.answers, **alone).log_prob,
        ]
        assert_close(actual, [expected] * 3, **CLOSE)
    assert_close(score_text(model, gen.answers[::2], **inputs).log_prob, gen.log_prob[::2], **CLOSE)
    assert (generate(DropoutWrapper(model, p=0.2, n_samples=2), **inputs, **FOUR).scores["epistemic"] > 0).all()


def whisper():
    sizes = {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("attention_heads", "ffn_dim")}
    sizes |= {"encoder_layers": 1, "decoder_layers": 1, "d_model": 8, "num_mel_bins": 4, "max_source_positions": 5}
    tokens = TOKENS | {"decoder_start_token_id": 2, "begin_suppress_tokens": None, "suppress_tokens": [0]}
    model = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **tokens, init_std=0.5))
    model.generation_config = transformers.GenerationConfig(**tokens, no_timestamps_token_id=39)
    return model.eval()


@pytest.mark.parametrize("case", ["some retried", "all retried", "some silent", "all silent"])
def test_whisper_tries_again_or_hears_no_speech(case):
    model, sound = whisper(), 3 * torch.randn(4, 4, 10)
    threshold = 0.0 if "all" in case else -float(generate(model, sound, max_new_tokens=4).scores["nll"].mean()) / 4
    options = {"max_new_tokens": 4, "logprob_threshold": threshold}
    options |= {"temperature": (0.0, 1.0)} if "retried" in case else {"temperature": 0.0, "no_speech_threshold": 0.0}
    torch.manual_seed(1)
    expected = model.generate(sound, **options)
    torch.manual_seed(1)
    gen = generate(model, sound, **options, n_samples=1)
    assert gen.sequences.equal(expected)
    for row, tokens in enumerate(expected.tolist()):
        answer = [*(int(token) for token in tokens if token), 1][:4]
        logits = model(sound[row, None], decoder_input_ids=torch.tensor([[2, 39, *answer[:-1]]])).logits[0, 1:]
        assert gen.answers[row, gen.tokens.mask[row]].tolist() == answer
        assert_close(gen.log_prob[row, : len(answer)], logits.log_softmax(1)[range(len(answer)), answer], **CLOSE)
    with pytest.raises(CapsaError, match="Cut the sound"):
        generate(model, torch.randn(1, 4, 30), return_timestamps=True)
