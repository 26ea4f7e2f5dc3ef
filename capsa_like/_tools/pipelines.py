"""`pipeline`: the classification pipelines of `transformers`, with uncertainty in their records.

The pipeline runs `wrapped.as_model(with_uncertainty=True)`, whose logits carry the wrapper's result. A mixin passes
each row's result on from `_forward` to `postprocess`, and adds its numbers to the records there.
"""

import copy
import functools
import math
from collections.abc import Iterator
from typing import Any, Literal

from .._errors import ModelError, OptionError, check_choice, import_extra
from .._kernel.decomposition import Family
from .._kernel.output import UncertaintyOutput
from .._likelihoods.likelihood import likelihood_of
from .._wrappers.base import Wrapper, estimator_of

PipelineTask = Literal[
    "text-classification", "sentiment-analysis", "token-classification", "ner", "image-classification"
]
Record = dict[str, Any]

_ACTIVATIONS = {Family.CATEGORICAL: "softmax", Family.BERNOULLI: "sigmoid", Family.MOMENTS: "none"}
_CLASS_PREFIXES = {
    "text-classification": "Text",
    "sentiment-analysis": "Text",
    "token-classification": "Token",
    "ner": "Token",
    "image-classification": "Image",
}
_RESULT_KEY = "uncertainty"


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
    check_choice("task", task, _CLASS_PREFIXES)
    transformers = import_extra("transformers", "transformers")
    method = estimator_of(wrapped).method
    if reserved := sorted(options.keys() & {"model", "pipeline_class", "device_map", "dtype"}):
        raise OptionError(f"{reserved[0]} is set by the wrapper. Leave it out, and move or cast the wrapper itself.")
    model: Any = wrapped.as_model(with_uncertainty=True)
    if not hasattr(getattr(model, "config", None), "id2label"):
        raise ModelError(f"A pipeline needs a Hugging Face model, but this is a {type(model).__name__}.")
    if checkpoint := model.config.name_or_path:
        options.setdefault("image_processor" if task == "image-classification" else "tokenizer", checkpoint)
    base = getattr(transformers, f"{_CLASS_PREFIXES[task]}ClassificationPipeline")
    subclass = _with_mixin(base, _EntityMixin if _CLASS_PREFIXES[task] == "Token" else _LabelMixin)
    return transformers.pipeline(task, model, pipeline_class=subclass, **{"device": method.device} | options)


@functools.cache
def _with_mixin(base: type, mixin: type) -> type:
    return type(base.__name__, (mixin, base), {})


class _ResultMixin:
    """Adds a list of each row's result to the model's outputs, from which a batching pipeline takes one item a row."""

    _logits_ndim: int

    def _forward(self, model_inputs: Any) -> dict[str, Any]:
        outputs = super()._forward(model_inputs)  # type: ignore[misc]
        out = outputs["logits"].uncertainty.cpu()
        if out.logits.ndim != self._logits_ndim:
            raise ModelError(
                f"A {type(self).__name__} takes logits with {self._logits_ndim} axes, but the model's have shape "
                f"{tuple(out.logits.shape)}. Name the task that the model was trained for."
            )
        return {**outputs, _RESULT_KEY: [out[row : row + 1] for row in range(len(out))]}


class _LabelMixin(_ResultMixin):
    """For text and image classification, where a record is one label of one row."""

    model: Any
    _logits_ndim = 2

    def postprocess(self, model_outputs: Any, **options: Any) -> Any:
        out = _row_result(model_outputs)
        options.setdefault("function_to_apply", _ACTIVATIONS[likelihood_of(out).family])
        records = super().postprocess(model_outputs, **options)  # type: ignore[misc]
        label_ids = {label: index for index, label in self.model.config.id2label.items()}

        def extend(record: Record) -> Record:
            return _add_uncertainty(record, out, [[label_ids[record["label"]] if out.total.numel() > 1 else 0]])

        return extend(records) if isinstance(records, dict) else list(map(extend, records))


class _EntityMixin(_ResultMixin):
    """For token classification, where a record is a token or an entity of several words."""

    _chunk_results: Iterator[UncertaintyOutput]
    _logits_ndim = 3

    def postprocess(self, all_outputs: Any, **options: Any) -> list[Record]:
        """Queue the result of each chunk of a text, as the base class calls `aggregate` on each chunk in turn."""
        clone = copy.copy(self)  # so that calls in several threads stay apart
        clone._chunk_results = map(_row_result, all_outputs)
        return super(_EntityMixin, clone).postprocess(all_outputs, **options)  # type: ignore[misc]

    def aggregate(self, pre_entities: list[Record], aggregation_strategy: Any) -> list[Record]:
        out = next(self._chunk_results)
        if likelihood_of(out).family is not Family.CATEGORICAL:
            raise ModelError(f"This pipeline takes one class for each token, but the wrapper has task={out.task!r}.")
        entities = super().aggregate(pre_entities, aggregation_strategy)  # type: ignore[misc]
        return [_add_uncertainty(e, out, _scored_tokens(e, pre_entities, aggregation_strategy)) for e in entities]


def _scored_tokens(entity: Record, tokens: list[Record], strategy: str) -> list[list[int]]:
    """For each word of an entity, list the tokens that its score comes from. Often only one per word was labelled."""
    if "index" in entity:
        return [[entity["index"]]]
    if entity["start"] is None:
        raise OptionError("Entities need a tokenizer that gives offsets. Pass aggregation_strategy='none'.")
    words: list[list[Record]] = []
    for token in tokens:
        if entity["start"] <= token["start"] and token["end"] <= entity["end"]:
            if not (words and token["is_subword"] and strategy != "simple"):
                words.append([])
            words[-1].append(token)
    if strategy == "first":
        words = [word[:1] for word in words]
    elif strategy == "max":
        words = [[max(word, key=lambda token: token["scores"].max())] for word in words]
    return [[token["index"] for token in word] for word in words]


def _row_result(outputs: Any) -> UncertaintyOutput:
    """Take one row's result from its outputs. A pipeline that makes no batches leaves it in a list."""
    result = outputs[_RESULT_KEY]
    return result[0] if isinstance(result, list) else result


def _add_uncertainty(record: Record, out: UncertaintyOutput, groups: list[list[int]]) -> Record:
    """Add one row's uncertainty to a record, averaged within each group of labels or tokens and then over groups."""

    def mean(field: Any) -> Any:
        return sum(field.flatten()[group].mean() for group in groups) / len(groups)

    added = {"aleatoric": mean(out.aleatoric), "epistemic": mean(out.epistemic), "novelty": out.novelty}
    return {name: _json_value(value) for name, value in (record | added).items()}


def _json_value(value: Any) -> Any:
    value = value.item() if hasattr(value, "item") else value
    return None if isinstance(value, float) and not math.isfinite(value) else value
