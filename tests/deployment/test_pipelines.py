"""Results through the pipelines and the trainers of other libraries."""

import collections
import copy
import itertools
import json
import pickle

import lightning
import pytest
import torch
import transformers
from hugging_face import bert, encoding
from lightning.fabric.utilities.apply_func import apply_to_collection
from PIL import Image
from problems import Then, assert_same, problem
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from capsa_like import CapsaError, LaplaceWrapper, UncertaintyOutput, cat, pipeline, wrap

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film", "##s", "cast"]
TEXTS = ["a good film", "bad", "bad films a good cast a films"]
Pair = collections.namedtuple("Pair", ["logits", "other"])


@pytest.fixture
def tokenizer():
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(WORDS)})


def numbers(record):
    return torch.tensor([record[name] for name in ("aleatoric", "epistemic", "novelty")], device="cpu")


def as_json(records):
    return json.loads(json.dumps(records, allow_nan=False))


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_text(task, tokenizer):
    wrapped = wrap(bert(transformers.BertForSequenceClassification), task=task).fit(encoding(60))
    classify = pipeline("text-classification", wrapped, tokenizer=tokenizer)
    for records in (classify(TEXTS, top_k=None), classify(TEXTS, top_k=None, batch_size=2)):
        for text, row in zip(TEXTS, as_json(records), strict=True):
            out = wrapped.predict(dict(tokenizer(text, return_tensors="pt")))[0]
            for record in row:
                label = int(record["label"][-1])
                expected = [
                    part if task == "classification" else part[label] for part in (out.aleatoric, out.epistemic)
                ]
                assert_close(numbers(record), torch.stack([*expected, out.novelty]), rtol=1e-3, atol=1e-4)
                assert record["score"] == pytest.approx(out.prediction[label].item(), abs=1e-4)
    assert classify(TEXTS[0])[0] == pytest.approx(classify(TEXTS, top_k=None)[0][0])


@pytest.mark.parametrize("strategy", ["none", "simple", "first", "max", "average"])
def test_an_entity_is_uncertain_at_the_tokens_of_its_score(strategy, tokenizer):
    wrapped = wrap(bert(transformers.BertForTokenClassification)).fit(encoding(60))
    tag = pipeline("ner", wrapped, tokenizer=tokenizer, aggregation_strategy=strategy, batch_size=2)
    for text, row in zip(TEXTS, as_json(tag(TEXTS)), strict=True):
        inputs = tokenizer(text, return_tensors="pt", return_offsets_mapping=True)
        spans = inputs.pop("offset_mapping")[0].tolist()
        out = wrapped.predict(dict(inputs))[0]
        owners, top = range(len(spans)) if strategy in ("none", "simple") else inputs.word_ids(), out.prediction.amax(1)
        assert row
        for record in row:
            inside = [at for at, (start, end) in enumerate(spans) if record["start"] <= start < end <= record["end"]]
            words = [list(word) for _, word in itertools.groupby(inside, owners.__getitem__)]
            words = [{"first": word[:1], "max": [word[top[word].argmax()]]}.get(strategy, word) for word in words]
            means = torch.stack(
                [torch.stack([out.aleatoric[word].mean(), out.epistemic[word].mean()]) for word in words]
            )
            assert_close(numbers(record), torch.stack([*means.mean(0), out.novelty]), rtol=1e-3, atol=1e-5)
            score = sum(out.prediction[word].mean(0).max() for word in words) / len(words)
            assert record["score"] == pytest.approx(score.item(), abs=1e-4)


def test_a_task_that_is_not_the_models_is_refused(tokenizer):
    for task, kind in [("ner", "Sequence"), ("text-classification", "Token")]:
        wrapped = LaplaceWrapper(bert(getattr(transformers, f"BertFor{kind}Classification"))).fit(encoding())
        with pytest.raises(CapsaError, match="Name the task"):
            pipeline(task, wrapped, tokenizer=tokenizer)("a film")


def test_each_chunk_of_a_long_text_keeps_its_own_numbers(tokenizer):
    with torch.device("cpu"):  # these weights label the last word apart from the first chunk
        wrapped = LaplaceWrapper(bert(transformers.BertForTokenClassification)).fit(encoding())
    tokenizer.model_max_length = 6
    tag = pipeline("ner", wrapped, tokenizer=tokenizer, aggregation_strategy="first")
    whole, end = tag("a good bad film cast cast a bad", stride=0), tag("cast cast a bad")
    assert whole[-1]["epistemic"] == pytest.approx(end[-1]["epistemic"]) and whole[-1]["novelty"] is None


def test_images():
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[4], depths=[1], num_labels=3)
    model, processor = transformers.ResNetForImageClassification(config).eval(), transformers.ViTImageProcessor(size=8)
    images = [Image.fromarray(array.cpu().numpy()) for array in torch.randint(256, (40, 9, 9, 3), dtype=torch.uint8)]
    wrapped = wrap(model).fit(pixels := dict(processor(images, return_tensors="pt")))
    records = as_json(pipeline("image-classification", wrapped, image_processor=processor)(images[:3], batch_size=2))
    out = wrapped.predict(pixels)[:3]
    actual = torch.stack([numbers(row[0]) for row in records])
    assert_close(actual, torch.stack([out.aleatoric, out.epistemic, out.novelty], 1), rtol=1e-3, atol=1e-4)


def test_a_saved_model_finds_its_tokenizer_and_the_stand_in_is_not_saved(tokenizer, tmp_path):
    bert(transformers.BertForSequenceClassification).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    wrapped = LaplaceWrapper(transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)).fit(encoding())
    assert pipeline("sentiment-analysis", wrapped)("good")[0]["epistemic"] > 0
    with pytest.raises(CapsaError, match="bare model alone"):
        wrapped.as_model().save_pretrained(tmp_path / "again")
    for task, model, message in [("translation", wrapped, "ner"), ("ner", wrap(problem()[0]), "Hugging Face")]:
        with pytest.raises(CapsaError, match=message):
            pipeline(task, model)


@pytest.mark.parametrize("pack", [lambda z: z, lambda z: (z, 1), lambda z: Pair(z, 1), lambda z: {"logits": z}])
def test_any_output_carries_the_result(pack):
    net, x, y = problem()
    wrapped = LaplaceWrapper(Then(net, pack)).fit(x, y)
    stand_in = copy.copy(wrapped.as_model(with_uncertainty=True))
    for rows in (x[:3], x[3:8]):
        result = stand_in(rows)
        assert isinstance(result, type(pack(x)))
        assert_same(result.uncertainty, wrapped(rows))
    logits = tree_leaves(pickle.loads(pickle.dumps(result)))[0]
    assert_same(logits.uncertainty, wrapped(rows))


@pytest.mark.parametrize("kind", [transformers.BertForSequenceClassification, transformers.BertForTokenClassification])
def test_trainer_collects_results(kind, tokenizer, tmp_path):
    wrapped, rows = wrap(bert(kind)).fit(encoding(60)), [tokenizer(text) for text in TEXTS]
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_eval_batch_size=2, disable_tqdm=True, dataloader_pin_memory=False
    )
    collate = transformers.DataCollatorWithPadding(tokenizer)
    trainer = transformers.Trainer(wrapped.as_model(with_uncertainty=True), arguments, collate)
    out = UncertaintyOutput.from_arrays(trainer.predict(rows).predictions[-1]).cpu()
    expected = wrapped.predict(rows, batch_size=2, collate_fn=collate)
    assert_same(out, expected)
    assert_close((out.mask, out.novelty), (expected.mask, expected.novelty))
    assert (out.task, out.method) == (expected.task, expected.method)


def test_lightning_collects_and_casts_results():
    class Lit(lightning.LightningModule):
        def predict_step(self, batch):
            return wrapped(batch)

    net, x, y = problem()
    wrapped = wrap(net).fit(x, y)
    trainer = lightning.Trainer(devices=1, logger=False, enable_progress_bar=False)
    assert_same(out := cat(trainer.predict(Lit(), DataLoader(x, 32))), wrapped.predict(x))
    assert apply_to_collection(out, torch.Tensor, torch.Tensor.double).novelty.dtype == torch.float64
