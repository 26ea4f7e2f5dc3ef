"""`compare` over seeds, named sets and the user's metrics, and its report as tables."""

import json
import pickle
import statistics
from xml.etree import ElementTree

import markdown
import pytest
import torch
from hugging_face import bert, encoding
from problems import problem
from transformers import BertForSequenceClassification

from capsa_like import CapsaError, DropoutWrapper, LaplaceWrapper, Report, compare, evaluate, load, wrap

NAMES = ["<b>a|b</b> & `c`", "_x_ *y* [z](u) \\", "$1 ~~2~~ 50% #{^}\n--"]


def test_a_list_is_one_method_over_seeds():
    (model, x, y), other = problem(), problem()[0]
    runs = [LaplaceWrapper(net, seed=seed).fit(x, y) for seed, net in enumerate([model, other, other])]
    sets, metrics = (
        {"near": 2 * x, "far": 9 * x},
        {"top": lambda out, y: out.prediction.gather(1, y[:, None]).mean()},
    )
    report = compare({"Laplace": runs, "dropout": DropoutWrapper(model)}, (x, y), sets, metrics=metrics, batch_size=40)
    expected = [
        {f"auroc_total_{name}": evaluate(run(x), y, run(rows))["auroc_total"] for name, rows in sets.items()}
        | {"nll": evaluate(run(x), y)["nll"], "top": metrics["top"](run(x), y).item()}
        for run in runs
    ]
    for key in expected[0]:
        values = [run[key] for run in expected]
        actual = report["Laplace"][key], report.spread["Laplace"][key]
        assert actual == pytest.approx((statistics.mean(values), statistics.stdev(values)), abs=1e-3)
    assert [len(run) for run in report.runs.values()] == [2, 3, 1] and report.spread["dropout"] == {}
    assert report["Laplace"]["fit_seconds"] > 0 == report["dropout"]["fit_seconds"]
    frame, plain = report.to_frame(), json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert frame.loc["Laplace", "nll_std"] == plain["Laplace"]["nll_std"] == report.spread["Laplace"]["nll"]
    assert pickle.loads(pickle.dumps(report)).spread == report.spread
    assert len(report.plot().containers) == 2


def test_a_dict_of_arguments_is_one_set_and_a_loaded_wrapper_has_no_fit_time(tmp_path):
    model, data = bert(BertForSequenceClassification), encoding(60) | {"labels": torch.randint(3, (60,))}
    wrap(model).fit(data).save(tmp_path / "file")
    wrappers, metrics = {"mine": load(tmp_path / "file", model)}, {"novel": lambda out, _: out.novelty.mean()}
    ood = encoding()
    one, named = (compare(wrappers, data, rows, metrics=metrics) for rows in (ood, {"far": ood}))
    assert one["mine"]["auroc_novelty"] == named["mine"]["auroc_novelty_far"] and "fit_seconds" not in one["mine"]
    assert one.to_dict()["bare model"]["novel"] is None and one["mine"]["novel"] > 0


def test_wrappers_must_find_the_same_rows_in_a_batch():
    model, x, y = problem()
    halves = [{"x": x[:40], "a": y[:40], "b": y[:40]}, {"x": x[40:], "a": y[40:], "b": (y[40:] + 1) % 3}]

    def report(batch_fn):
        first = DropoutWrapper(model, batch_fn=lambda batch: (batch["x"], {}, batch["a"]))
        second = [
            DropoutWrapper(model, batch_fn=function) for function in (batch_fn, lambda batch: first.batch_fn(batch))
        ]
        return compare({"first": first, "second": second}, map(dict, halves))

    for same in (None, lambda batch: (batch["x"], {}, batch.pop("a")[:, None]), lambda batch: batch["absent"]):
        assert report(same)["second"]["nll"] == pytest.approx(evaluate(DropoutWrapper(model)(x), y)["nll"])
    for other in (lambda batch: (batch["x"], {}, batch["b"]), lambda batch: (batch["x"].div_(2), {}, batch["a"])):
        with pytest.raises(CapsaError, match="'second' finds other inputs or targets"):
            report(other)


def test_cells_hold_the_mean_and_the_spread():
    report = Report({"a": [{"nll": 1.0, "n": 100}, {"nll": 2.0, "n": 100}], "b": {"nll": 0.25}})
    assert report.to_markdown(["nll"]) == "|  | nll |\n|---|--:|\n| a | 1.50 ± 0.71 |\n| b | 0.250 |"
    assert r"a & $1.5 \pm 0.7$ & $100 \pm 0$ \\" in report.to_latex(digits=2)


@pytest.mark.parametrize(
    ("values", "text", "latex"),
    [
        ([0.406, 0.606, 0.806], "0.606 ± 0.200", r"$0.606 \pm 0.200$"),
        ([-0.3, 0.0001, 0.3002], "0.000 ± 0.300", r"$0.000 \pm 0.300$"),
        ([-0.99996], "-1.00", "$-1.00$"),
        ([0.0, 0.0], "0.00 ± 0.00", r"$0.00 \pm 0.00$"),
        ([25200, 26400, 27600], "(2.64 ± 0.12)e4", r"$(2.64 \pm 0.12) \times 10^{4}$"),
        ([3.21e-6], "3.21e-6", r"$3.21 \times 10^{-6}$"),
        ([float("inf")], "inf", r"$\infty$"),
        ([float("nan")], "-", "-"),
    ],
)
def test_a_mean_and_its_spread_have_the_same_places(values, text, latex):
    report = Report({"a": [{"m": value} for value in values]})
    assert report.to_markdown().endswith(f"| a | {text} |") and f"a & {latex} " in report.to_latex()


def test_names_stay_text():
    report = Report({name: {"auroc_far": 1.0} for name in NAMES})
    for page in (markdown.markdown(report.to_markdown(), extensions=["tables"]), report.to_html()):
        rows = ElementTree.fromstring(page).findall("tbody/tr")
        assert [" ".join(row[0].text.split()) for row in rows] == [" ".join(name.split()) for name in NAMES]
        assert all(len(row) == 2 and not len(row[0]) for row in rows)
    assert [line.removesuffix(r" & $1.00$ \\") for line in report.to_latex().splitlines()[4:7]] == [
        r"\textless{}b\textgreater{}a\textbar{}b\textless{}/b\textgreater{} \& `c`",
        r"\_x\_ {*}y{*} {[}z{]}(u) \textbackslash{}",
        r"\$1 " + r"\textasciitilde{}" * 2 + "2" + r"\textasciitilde{}" * 2 + r" 50\% \#\{\textasciicircum{}\} -{}-",
    ]


def test_mistakes():
    model, x, y = problem()
    one = {"a": (wrapped := DropoutWrapper(model))}
    for call, message in [
        (lambda: compare({"a": []}, (x, y)), "lists of them"),
        (lambda: compare({"a": [wrapped, LaplaceWrapper(model)]}, (x, y)), "one method"),
        (lambda: compare(one, (x, y), metrics=[len]), "dict of functions"),
        (lambda: compare(one, (x, y), metrics={"nll": lambda out, y: 1}), "already"),
        (lambda: compare(one, (x, y), metrics={"mine": lambda out, y: out.total}), "one number"),
        (lambda: compare(one, (x, y)).to_latex(["nl"]), "'nll'"),
        (lambda: Report({"mine": {"nll": 1.0}}).plot(), "seconds_per_row, which 'mine' lacks"),
    ]:
        with pytest.raises(CapsaError, match=message):
            call()
