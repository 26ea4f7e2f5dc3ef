"""Pipelines of `transformers` whose records hold their uncertainty."""

import copy
import functools
import math
from collections.abc import Iterator
from typing import Any, Literal, get_args

from .._errors import ModelError, OptionError, check_choice, optional
from .._kernel.decomposition import Family
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import likelihood_of
from .._wrappers.base import Wrapper, estimator_of

PipelineTask = Literal[
    "text-classification", "sentiment-analysis", "token-classification", "ner", "image-classification"
]
Record = dict[str, Any]

_ACTIVATIONS = {Family.CATEGORICAL: "softmax", Family.BERNOULLI: "sigmoid", Family.MOMENTS: "none"}
_BASES = dict(zip(get_args(PipelineTask), ["Text", "Text", "Token", "Token", "Image"], strict=True))
_KEY = "uncertainty"


def pipeline(task: PipelineTask, wrapped: Wrapper, **options: Any) -> Any:
    """A `transformers` pipeline whose records also hold `aleatoric`, `epistemic` and `novelty`, ready for JSON.

    A record's `score` is the wrapper's prediction. An entity's uncertainty is the mean over the same tokens as its
    `score`, and it has its text's `novelty`. `novelty` is `None` if the wrapper has none.

    Args:
        task: "text-classification", "token-classification" or "image-classification", or an alias of theirs.
        wrapped: a fitted wrapper of a Hugging Face model.
        options: those of `transformers.pipeline`, such as `tokenizer`, `image_processor`, `batch_size` and
            `aggregation_strategy`. A model from `from_pretrained` finds its own tokenizer or image processor.

    Example:
        ```python
        import json

        import transformers

        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
        tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
        sizes = {"hidden_size": 12, "num_hidden_layers": 1, "intermediate_size": 12}
        bert = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=8, **sizes))
        reviews = capsa_like.LaplaceWrapper(bert).fit({"input_ids": torch.randint(8, (50, 4))})

        classify = capsa_like.pipeline("text-classification", reviews, tokenizer=tokenizer)
        print(json.dumps(classify(["good film", "bad film"])))
        ```
    """
    check_choice("task", task, _BASES)
    transformers, method = optional("transformers", "transformers"), estimator_of(wrapped).method
    if fixed := sorted(options.keys() & {"model", "pipeline_class", "device_map", "dtype"}):
        raise OptionError(f"{fixed[0]} is the wrapper's to say. Leave it out, and move or cast the wrapper itself.")
    if not hasattr(getattr(model := wrapped.as_model(with_uncertainty=True), "config", None), "id2label"):
        raise ModelError(f"A pipeline needs a Hugging Face model, but this is a {type(model).__name__}.")
    if home := model.config.name_or_path:  # type: ignore[union-attr]
        options.setdefault("image_processor" if task == "image-classification" else "tokenizer", home)
    kind = _joined(
        _Entities if _BASES[task] == "Token" else _Labels,
        getattr(transformers, f"{_BASES[task]}ClassificationPipeline"),
    )
    return transformers.pipeline(task, model, pipeline_class=kind, **{"device": method.device} | options)


@functools.cache
def _joined(own: type, base: type) -> type:
    return type(base.__name__, (own, base), {})


class _Carrying:
    """A pipeline hands each row its item of a list, or the whole list if it makes no batches."""

    _axes: int
    """Of the logits that it takes."""

    def _forward(self, model_inputs: Any) -> dict[str, Any]:
        outputs = super()._forward(model_inputs)  # type: ignore[misc]
        out = outputs["logits"].uncertainty.cpu()
        if out.logits.ndim != self._axes:
            raise ModelError(
                f"A {type(self).__name__} takes logits with {self._axes} axes, but the model's have shape "
                f"{tuple(out.logits.shape)}. Name the task that the model was trained for."
            )
        return {**outputs, _KEY: [out[row : row + 1] for row in range(len(out))]}


class _Labels(_Carrying):
    model: Any
    _axes = 2

    def postprocess(self, model_outputs: Any, **options: Any) -> Any:
        out = _result_in(model_outputs)
        options = {"function_to_apply": _ACTIVATIONS[likelihood_of(out).family]} | options
        found = super().postprocess(model_outputs, **options)  # type: ignore[misc]
        numbers = {label: number for number, label in self.model.config.id2label.items()}

        def extended(record: Record) -> Record:
            return _extended(record, out, [[numbers[record["label"]] if out.total.numel() > 1 else 0]])

        return extended(found) if isinstance(found, dict) else list(map(extended, found))


class _Entities(_Carrying):
    _results: Iterator[UncertaintyOutput]
    _axes = 3

    def postprocess(self, all_outputs: Any, **options: Any) -> list[Record]:
        """A long text comes in chunks, and each goes through `aggregate` in turn."""
        own = copy.copy(self)  # so that calls in several threads stay apart
        own._results = map(_result_in, all_outputs)
        return super(_Entities, own).postprocess(all_outputs, **options)  # type: ignore[misc]

    def aggregate(self, pre_entities: list[Record], aggregation_strategy: Any) -> list[Record]:
        out = next(self._results)
        if likelihood_of(out).family is not Family.CATEGORICAL:
            raise ModelError(f"This pipeline takes one class for each token, but the wrapper has task={out.task!r}.")

        def words(entity: Record) -> list[list[int]]:
            if "index" in entity:
                return [[entity["index"]]]
            if entity["start"] is None:
                raise OptionError("Entities need a tokenizer that gives offsets. Pass aggregation_strategy='none'.")
            tokens = [t for t in pre_entities if entity["start"] <= t["start"] and t["end"] <= entity["end"]]
            return _scored_words(tokens, aggregation_strategy)

        entities = super().aggregate(pre_entities, aggregation_strategy)  # type: ignore[misc]
        return [_extended(entity, out, words(entity)) for entity in entities]


def _scored_words(tokens: list[Record], strategy: str) -> list[list[int]]:
    """For each word of an entity, the places of the pieces that its score comes from. Often only one was trained."""
    words: list[list[Record]] = []
    for token in tokens:
        if not (words and token["is_subword"] and strategy != "simple"):
            words.append([])
        words[-1].append(token)
    if strategy in ("first", "max"):
        words = [[word[0] if strategy == "first" else max(word, key=lambda t: t["scores"].max())] for word in words]
    return [[token["index"] for token in word] for word in words]


def _result_in(outputs: Any) -> UncertaintyOutput:
    return outputs[_KEY][0] if isinstance(outputs[_KEY], list) else outputs[_KEY]


def _extended(record: Record, out: UncertaintyOutput, groups: list[list[int]]) -> Record:
    """With the mean of the means of these groups of labels or tokens, in a result's one row."""
    fields = {"aleatoric": out.aleatoric.flatten(), "epistemic": out.epistemic.flatten()}
    parts = {name: sum(own[group].mean() for group in groups) / len(groups) for name, own in fields.items()}
    return {name: _plain(value) for name, value in (record | parts | {"novelty": out.novelty}).items()}


def _plain(value: Any) -> Any:
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
