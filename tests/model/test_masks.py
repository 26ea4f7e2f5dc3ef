"""A padding mask means the same by position as by keyword, and inside a peft model."""

import peft
import pytest
import torch
import transformers
from hugging_face import bert, encoding
from problems import assert_same
from torch import nn
from torch.testing import assert_close

from capsa_like import CapsaError, DropoutWrapper, LaplaceWrapper, as_classifier, wrap


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, 6), nn.Linear(6, 2)

    def forward(self, ids, token_type_ids, attention_mask):
        start, end = self.head(self.embedding(ids)).unbind(-1)
        return {"start_logits": start, "end_logits": end}


def with_lora(model):
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=["query"])).eval()


def test_labels_under_a_positional_mask_are_left_out_of_a_fit():
    model, inputs, labels = bert(transformers.BertForTokenClassification), encoding(), torch.randint(3, (20, 6))
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    expected = LaplaceWrapper(model).fit((ids, mask, labels.masked_fill(mask == 0, -100)))(ids, mask)
    assert_same(LaplaceWrapper(model).fit((ids, mask, labels))(ids, mask), expected)


def test_a_tokenizers_batch_takes_a_list_of_labels():
    model, inputs, labels = bert(transformers.BertForSequenceClassification), encoding(), torch.randint(3, (20,))
    fits = [LaplaceWrapper(model).fit(validation=(inputs, y)) for y in (labels, labels.tolist())]
    assert_same(*(wrapped(**inputs) for wrapped in fits))


def test_a_span_is_ruled_out_by_the_mask_and_not_by_the_second_argument():
    ids, token_types, mask = (
        torch.randint(20, (2, 4)),
        torch.tensor([[0, 1, 1, 1]] * 2),
        torch.tensor([[1, 1, 1, 0]] * 2),
    )
    out = DropoutWrapper(Reader(), p=0.1, n_samples=2)(ids, token_types, mask)
    assert torch.equal(out.prediction[:, 0] > 0, mask == 1)


def test_a_peft_model_gets_a_positional_mask_and_pools_as_its_base_does():
    inputs = encoding()
    ids, mask = inputs["input_ids"], inputs["attention_mask"]
    tagger, encoder = with_lora(bert(transformers.BertForTokenClassification)), with_lora(bert(transformers.BertModel))
    assert torch.equal(DropoutWrapper(tagger, n_samples=2)(ids, mask).mask, mask == 1)
    embedder = wrap(encoder, task="embedding").fit(torch.randint(1, 9, (40, 6)))
    assert_close(embedder(ids).prediction, encoder(ids).last_hidden_state.mean(1))


def test_right_padded_prompts_are_told_apart_by_their_tokens():
    config = transformers.GPT2Config(vocab_size=20, n_embd=8, n_layer=1, n_head=1, bos_token_id=0, eos_token_id=0)
    classifier = as_classifier(transformers.GPT2LMHeadModel(config).eval(), [[3], [4]])
    mask = (torch.arange(12) < 5).long().expand(40, 12)
    rows = {"input_ids": torch.randint(1, 20, (40, 12)) * mask, "attention_mask": mask, "labels": torch.arange(40) % 2}
    with pytest.raises(CapsaError, match="validation rows are in the training data"):
        wrap(classifier).fit(rows, validation={name: values[:30] for name, values in rows.items()})
