"""Metrics against scikit-learn and plain loops, and `compare`."""

import dataclasses
import pickle
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from problems import TASKS, listed, problem
from sklearn import metrics
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

import capsa_like as cl
from capsa_like import CapsaError, compare, decompose, evaluate


@pytest.fixture(autouse=True)
def _without_a_screen():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def classified(rows=300, classes=4):
    out = decompose(2 * torch.randn(rows, classes).double() + torch.randn(5, rows, classes).double())
    return out, torch.multinomial(out.prediction.sqrt(), 1)[:, 0]


def regressed(rows=200, outputs=2):
    out = decompose(torch.randn(5, rows, outputs).double(), task="regression", variance=torch.rand(rows, outputs))
    return out, torch.randn(rows, outputs).double()


def test_classification_metrics():
    out, y = classified()
    p, labels = out.prediction.numpy(force=True), y.numpy(force=True)
    confidence, right = p.max(1), p.argmax(1) == labels
    order, bins = np.argsort(-confidence), (confidence * 15).astype(int)
    by_class = [(confidence - right)[p.argmax(1) == label] for label in range(4)]
    gaps = [abs(misses.mean()) - np.sqrt(np.log(8 / 0.05) / (2 * len(misses))) for misses in by_class]
    assert evaluate(out, y) == pytest.approx(
        {
            "accuracy": metrics.accuracy_score(labels, p.argmax(1)),
            "nll": metrics.log_loss(labels, p),
            "ece_worst_class": max(0, *gaps),
            "brier": ((p - np.eye(4)[labels]) ** 2).sum(1).mean(),
            "ece": sum(abs((confidence - right)[bins == number].sum()) for number in range(15)) / 300,
            "ace": np.mean([abs((confidence - right)[rows].mean()) for rows in np.split(order, 15)]),
            "aurc": np.mean([1 - right[order[:count]].mean() for count in range(1, 301)]),
            "augrc": np.trapezoid([0, *np.cumsum(~right[order])]) / 300**2,
            "coverage_at_risk": max(k for k in range(301) if (~right[order[:k]]).sum() <= 0.05 * k) / 300,
        }
    )


def test_each_binary_label_counts_as_a_prediction():
    out, y = decompose(torch.randn(4, 100, 3).double(), task="multilabel"), torch.rand(100, 3) < 0.5
    p, labels, actual = out.prediction.flatten().cpu(), y.flatten().cpu(), evaluate(out, y)
    expected = metrics.accuracy_score(labels, p > 0.5), metrics.log_loss(labels, p), metrics.brier_score_loss(labels, p)
    assert (actual["accuracy"], actual["nll"], actual["brier"]) == pytest.approx(expected)


def test_regression_metrics():
    out, y = regressed()
    normal = torch.distributions.Normal(out.prediction, out.total.sqrt())
    expected = (
        F.mse_loss(out.prediction, y).sqrt(),
        -normal.log_prob(y).mean(),
        ((normal.cdf(y) - 0.5).abs() <= 0.475).double().mean(),
    )
    assert dict(list(evaluate(out, y).items())[:3]) == pytest.approx(
        dict(zip(("rmse", "nll", "coverage_95"), map(float, expected), strict=True))
    )


@pytest.mark.parametrize("scale", [1e-12, 1, 1e4])
def test_auroc_ignores_the_scale_of_the_scores(scale):
    out, other = (
        decompose(scale * size * torch.randn(4, 80, 1), task="regression", variance=scale**2) for size in (1, 2)
    )
    expected = metrics.roc_auc_score([0] * 80 + [1] * 80, torch.cat([out.epistemic, other.epistemic]).cpu())
    assert evaluate(out, torch.zeros(80), other)["auroc_epistemic"] == pytest.approx(expected, abs=1e-6)


def test_forms_of_targets_and_the_order_of_tied_rows_make_no_difference():
    out, y = decompose(torch.randint(3, (1, 90, 3)).float() * torch.tensor([1, 1.1, 1.25])), torch.randint(3, (90,))
    expected, order = pytest.approx(evaluate(out, y)), y.argsort()
    for targets in (y.tolist(), y.numpy(force=True).astype("uint8"), y.float()[:, None], F.one_hot(y)):
        assert evaluate(out, targets) == expected
    assert evaluate(out[order], y[order]) == expected


def test_confidence_beyond_float32_still_ranks():
    out = decompose(torch.tensor([[[40.0, 0], [30, 0]]]))
    assert evaluate(out, [0, 1])["aurc"] == 0.25 and evaluate(out, [1, 0])["aurc"] == 0.75
    assert evaluate(out, [0, 1])["nll"] == pytest.approx(15) and evaluate(out, [0, 1])["ece"] == pytest.approx(0.5)


@pytest.mark.parametrize("class_dim", [1, 2])
def test_positions_are_found_on_any_axis_and_padding_is_ignored(class_dim):
    draws, y = torch.randn(3, 20, 4, 4), torch.randint(4, (20, 4))
    y[::2, -1] = -100
    unpadded = decompose(draws.movedim(class_dim + 1, -1)[:, y != -100])
    assert evaluate(decompose(draws, class_dim=class_dim), y) == pytest.approx(
        evaluate(unpadded, y[y != -100]), rel=1e-5
    )


def test_mistakes_in_evaluate(monkeypatch):
    out, y = classified()
    corrupted = decompose(torch.tensor([[[0.0, 1], [torch.nan, 0]]]))
    for message, arguments in {
        "wrapper's result": (out.logits, y),
        "300 rows": (out, y[:7]),
        "out of range": (out, y + 1),
        "first in row 1": (corrupted, [0, 1]),
        "no rows": (out[:0], y[:0]),
        "row axis": (out[0], y[0]),
        "ignored": (out, 0 * y - 100),
        "one wrapper for both": (out, y, regressed()[0]),
    }.items():
        with pytest.raises(CapsaError, match=message):
            evaluate(*arguments)
    monkeypatch.setitem(sys.modules, "torchmetrics.functional.classification", None)
    with pytest.raises(ImportError, match='extra "eval"'):
        evaluate(out, y)


@pytest.mark.parametrize("task", TASKS)
def test_compare_is_evaluate_for_each_wrapper_and_the_model(task):
    model, x, y = problem(task)
    wrappers = {"Laplace": cl.LaplaceWrapper(model).fit(x, y), "pair": listed(model).fit(x, y)}
    weighted = DataLoader(TensorDataset(x, y), 10, sampler=WeightedRandomSampler(torch.rand(97), 97))
    for data in ((x, y), weighted, iter(DataLoader(TensorDataset(x, y), 10, sampler=torch.randperm(97).tolist()))):
        report = compare(wrappers, data, 3 * x)
        assert list(report) == ["bare model", "Laplace", "pair"]
        rows = pickle.loads(pickle.dumps(report))
        assert all(row.pop("seconds_per_row") > 0 for row in rows.values())
        for name, wrapped in wrappers.items():
            assert rows[name].pop("fit_seconds") > 0
            assert rows[name] == pytest.approx(evaluate(wrapped(x), y, wrapped(3 * x)), abs=1e-3)
    bare = model(x)
    loss = {
        "classification": lambda: F.cross_entropy(bare, y),
        "regression": lambda: F.gaussian_nll_loss(bare, y, (bare - y).square().mean(0).expand_as(y), full=True),
        "heteroscedastic": lambda: F.gaussian_nll_loss(bare[0], y, bare[1], full=True),
    }.get(task, lambda: F.binary_cross_entropy_with_logits(bare, y))()
    assert report["bare model"]["nll"] == pytest.approx(loss.item(), rel=1e-4)
    assert "auroc_epistemic" not in report["bare model"]
    header, *lines = str(report).splitlines()
    assert len({len(line) for line in (header, *lines)}) == 1 and "auroc_epistemic" in header
    assert [points.get_offsets()[0, 1] for points in report.plot().collections] == [r["nll"] for r in report.values()]


def test_compare_shifts_a_language_models_labels_and_takes_batches_of_any_length():
    config = transformers.GPT2Config(
        vocab_size=9, n_positions=8, n_embd=8, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    model, tokens = transformers.GPT2LMHeadModel(config).eval(), [torch.randint(9, (3, length)) for length in (4, 7)]
    report = compare(
        {"dropout": cl.DropoutWrapper(model, n_samples=3)}, [{"input_ids": t, "labels": t} for t in tokens]
    )
    first, second = (model(t, labels=t).loss.item() for t in tokens)
    assert report["bare model"]["nll"] == pytest.approx((3 * first + 6 * second) / 9)


def test_compare_and_acquire_leave_out_padding():
    class Tagger(torch.nn.Embedding):
        def forward(self, input_ids, attention_mask):
            return super().forward(input_ids)

    wrapped, tokens = cl.EnsembleWrapper([Tagger(9, 3), Tagger(9, 3)], class_dim=-1), torch.randint(9, (40, 4))
    plain = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    padded = {
        "input_ids": torch.cat([tokens, torch.randint(9, (40, 6))], 1),
        "attention_mask": F.pad(1 + 0 * tokens, (0, 6)),
    }
    assert compare({"pair": wrapped}, plain | {"labels": tokens % 3}, padded)["pair"][
        "auroc_epistemic"
    ] == pytest.approx(0.5, abs=0.01)
    assert torch.equal(cl.acquire(wrapped, padded, 3), cl.acquire(wrapped, plain, 3))


def test_mistakes_in_compare():
    model, x, y = problem()
    dropout, labels = cl.DropoutWrapper(model), cl.DropoutWrapper(model, task="multilabel")
    for message, arguments in {
        "dict of wrappers": ([dropout], (x, y)),
        "LaplaceWrapper is not fitted": ({"a": dropout, "b": cl.LaplaceWrapper(model)}, (x, y)),
        "different tasks": ({"a": dropout, "b": labels}, (x, y)),
        "no targets": ({"a": dropout}, x, y),
    }.items():
        with pytest.raises(CapsaError, match=message):
            compare(*arguments)


@pytest.mark.parametrize("labels_at", ["left", "right", "anywhere"])
@pytest.mark.parametrize("tokens_at", ["left", "right", "anywhere"])
def test_labels_meet_their_tokens_however_each_is_padded(tokens_at, labels_at):
    def placed(rows, where, filling):
        gaps = [9 - len(row) for row in rows]
        before = [{"left": 0, "right": gap}.get(where, int(torch.randint(gap + 1, ()))) for gap in gaps]
        return torch.stack([F.pad(r, (b, g - b), value=filling) for r, b, g in zip(rows, before, gaps, strict=True)])

    rows = [torch.randint(3, (length,)) for length in torch.randint(3, 10, (30,)).tolist()]
    tokens = placed(rows, tokens_at, -1)
    out = dataclasses.replace(decompose(9.0 * F.one_hot(tokens.clamp(min=0), 3)[None]), mask=tokens >= 0)
    assert evaluate(out, placed(rows, labels_at, -100))["accuracy"] == 1
    without_first = placed([F.pad(row[1:], (1, 0), value=-100) for row in rows], labels_at, -100)
    if labels_at == "anywhere":
        with pytest.raises(CapsaError, match="list of rows"):
            evaluate(out, without_first)
    else:
        assert evaluate(out, without_first)["accuracy"] == 1


@pytest.mark.parametrize("task", ["classification", "binary", "multilabel"])
@pytest.mark.parametrize("precision", [0.14, 0.76])
def test_the_background_does_not_hide_a_miscalibrated_class(task, precision):
    marked = torch.arange(200_000) < 1000
    p = torch.where(marked, 0.76, 1e-4)
    y = (torch.rand(200_000) < torch.where(marked, precision, 1e-4)).long()
    logits = torch.stack([torch.zeros_like(p), p.logit()], 1) if task == "classification" else p.logit()
    shape = (-1, 4) if task == "multilabel" else (-1,)
    actual = evaluate(decompose(logits.view(*shape, *logits.shape[1:])[None], task=task), y.view(shape))
    assert actual["ece"] < 0.005
    assert actual["ece_worst_class"] == (pytest.approx(0.58, abs=0.06) if precision == 0.14 else 0)


def test_many_classes_with_few_rows_are_not_called_miscalibrated():
    out = decompose(6 * torch.randn(1, 1000, 300))
    assert evaluate(out, torch.multinomial(out.prediction, 1)[:, 0])["ece_worst_class"] == 0
