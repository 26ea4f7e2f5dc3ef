"""Tiny Hugging Face models, built from configs."""

import torch
import transformers


def bert(kind, **options):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return kind(transformers.BertConfig(vocab_size=11, num_labels=3, initializer_range=0.3, **sizes, **options))


def encoding(rows=20):
    mask = (torch.arange(6) < torch.randint(2, 7, (rows, 1))).long()
    return {"input_ids": torch.randint(1, 11, (rows, 6)) * mask, "attention_mask": mask}
