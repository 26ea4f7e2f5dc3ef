"""Tiny Hugging Face models, built from configs."""

import huggingface_hub
import pytest
import torch
import transformers


def bert(kind, **options):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return kind(transformers.BertConfig(vocab_size=11, num_labels=3, initializer_range=0.3, **sizes, **options))


def encoding(rows=20):
    mask = (torch.arange(6) < torch.randint(2, 7, (rows, 1))).long()
    return {"input_ids": torch.randint(1, 11, (rows, 6)) * mask, "attention_mask": mask}


VOCABULARY, PAD, END = 13, 0, 1
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "eos_token_id": END, "bos_token_id": 2}
_DECODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_DECODER |= {"num_key_value_heads": 2, "initializer_range": 0.3}
_BART = {"d_model": 8, "init_std": 0.3, "decoder_start_token_id": 2, "forced_eos_token_id": None}
_BART |= {f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")}
LANGUAGE_MODELS = {
    "gpt2": {"n_embd": 8, "n_layer": 1, "n_head": 2, "initializer_range": 0.3},  # learned positions, a tied head
    "llama": _DECODER,
    "gemma2": _DECODER | {"head_dim": 8, "final_logit_softcapping": 2.0},  # a curve after the head
    "t5": {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": PAD},
    "bart": _BART,  # a bias after the head
}


def language_model(name, **options):
    config = transformers.AutoConfig.for_model(name, **_TOKENS | LANGUAGE_MODELS[name] | options)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    return kind.from_config(config).eval()


def prompts(model, rows=5):
    """The first is the longest."""
    lengths = torch.randint(2, 7, (rows, 1)).index_fill(0, torch.tensor(0), 6)
    mask = (torch.arange(6) < lengths).long()
    mask = mask if model.config.is_encoder_decoder else mask.flip(1)
    return {"input_ids": torch.randint(3, VOCABULARY, (rows, 6)) * mask, "attention_mask": mask}


def corpus(model):
    labels = {"labels": torch.randint(2, VOCABULARY, (40, 4))} if model.config.is_encoder_decoder else {}
    return prompts(model, 40) | labels


def one_by_one(model, inputs, answers):
    """For each answer: its tokens, and the arguments of a plain call whose last positions predict them."""
    for row, answer in enumerate(answers):
        at, answer = row * len(inputs["input_ids"]) // len(answers), answer[answer != -100]
        prompt = inputs["input_ids"][at][inputs["attention_mask"][at] == 1]
        if model.config.is_encoder_decoder:
            start = torch.tensor([model.config.decoder_start_token_id])
            yield answer, {"input_ids": prompt[None], "decoder_input_ids": torch.cat([start, answer[:-1]])[None]}
        else:
            yield answer, {"input_ids": torch.cat([prompt, answer[:-1]])[None]}


def require_download(name):
    """The suite also runs where there is no network."""
    try:
        huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.model", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
