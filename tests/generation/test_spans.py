"""One score for a run of tokens, from token classifiers and extractive question answering."""

import pytest
import torch
import transformers
from hugging_face import bert, encoding
from torch.testing import assert_close

import capsa_like
from capsa_like import BootstrapWrapper, CapsaError, EnsembleWrapper, LaplaceWrapper


def reader():
    model = bert(transformers.BertForSequenceClassification)
    model.config.num_labels = 2
    return transformers.BertForQuestionAnswering(model.config).eval()


def questions():
    """Two batches of different lengths."""
    ends = {name: torch.randint(2, (20,)) for name in ("start_positions", "end_positions")}
    return [{name: values[:, :length] for name, values in encoding().items()} | ends for length in (6, 4)]


def test_a_span_of_labels_adds_up_its_tokens():
    members, inputs = [bert(transformers.BertForTokenClassification).eval() for _ in range(2)], encoding(4)
    out, ends = EnsembleWrapper(members)(**inputs), inputs["attention_mask"].sum(1)
    p = sum(model(**inputs).logits.softmax(2) for model in members) / 2
    assert_close(out.span(1, ends), torch.stack([-p[row, 1:end].amax(1).prod().log() for row, end in enumerate(ends)]))
    assert_close(out.span(0, 2, score="epistemic"), out.epistemic[:, :2].sum(1))
    assert_close(out[:1].span([0, 1], 2), torch.cat([out.span(0, 2)[:1], out.span(1, 2)[:1]]))
    for start, end in ((1, None), (1, 1), (-1, 2), (0, ends + 1), (0.5, 2), ([0, 0], 2)):
        with pytest.raises(CapsaError, match="token"):
            out.span(start, end)
    with pytest.raises(CapsaError, match=r"out\[:1\]"):
        out[0].span(0, 1)


def test_an_answers_score_is_the_chance_of_its_start_and_its_end_among_the_real_tokens():
    members, inputs = [reader(), reader()], encoding(4)
    out, ends = EnsembleWrapper(members)(**inputs), inputs["attention_mask"].sum(1)
    for row, end in enumerate(ends):
        alone = [model(inputs["input_ids"][row : row + 1, :end]) for model in members]
        first, last = (
            sum(output[name][0].softmax(0) for output in alone) / 2 for name in ("start_logits", "end_logits")
        )
        assert_close(out.span(1, ends)[row], -(first[1] * last[-1]).log())
    with pytest.raises(CapsaError, match="add 1"):
        out.span(1, 1)


@pytest.mark.parametrize("make", [LaplaceWrapper, BootstrapWrapper, capsa_like.wrap])
def test_a_question_answering_model_is_fitted_as_it_is_on_batches_of_any_length(make, tmp_path):
    model, data = reader(), questions()
    wrapped = make(model).fit(data, validation=questions())
    wrapped.save(tmp_path / "wrapper")
    out, length = capsa_like.load(tmp_path / "wrapper", model).predict(data), int(data[1]["attention_mask"][0].sum())
    alone = wrapped(data[1]["input_ids"][:1, :length]).cpu()
    assert out.task == "span" and out.prediction.shape == (40, 2, 6) and out.epistemic.min() > 0
    assert_close(
        [out[20:21].span(0, 2), out.epistemic[20:21]], [alone.span(0, 2), alone.epistemic], atol=1e-5, rtol=1e-3
    )
    targets = torch.stack([data[0]["start_positions"], data[0]["end_positions"]], 1).repeat(2, 1)
    assert capsa_like.evaluate(out, targets)["nll"] == pytest.approx(
        float(-out.logits.gather(2, targets[..., None]).mean())
    )
