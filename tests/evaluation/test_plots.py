"""What the plots draw, against scipy, scikit-learn and plain loops."""

import math
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from PIL import Image
from scipy import stats
from sklearn.metrics import roc_auc_score
from torch import nn

import capsa_like as cl
from capsa_like import CapsaError, decompose, evaluate, plot_map
from capsa_like._tools.canvas import OOD_COLOUR, colour_of


@pytest.fixture(autouse=True)
def _without_a_screen():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def classified(rows=300, classes=4, spread=1.0):
    out = decompose(2 * torch.randn(rows, classes).double() + spread * torch.randn(5, rows, classes).double())
    return out, torch.multinomial(out.prediction**2, 1)[:, 0]


def regressed(rows=200, outputs=2):
    out = decompose(torch.randn(5, rows, outputs).double(), task="regression", variance=torch.rand(rows, outputs))
    return out, torch.randn(rows, outputs).double()


def segmented(height=6, width=8, rows=2):
    return decompose(torch.randn(4, rows, 5, height, width).double(), class_dim=1)


def array(tensor):
    return tensor.numpy(force=True)


def legend(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def drawn(ax, start):
    """The one artist whose entry in the legend starts so."""
    (artist,) = [artist for artist in (*ax.lines, *ax.collections) if artist.get_label().startswith(start)]
    return artist


def pixels(ax):
    return ax.images[-1].get_array().filled(np.nan)


def test_reliability_has_the_bins_their_wilson_intervals_and_the_figures_of_evaluate():
    (out, y), ax = classified(), plt.subplots()[1]
    assert cl.plot_reliability(out, y, ax=ax, label="ours") is ax
    confidence, right, metrics = array(out.prediction).max(1), array(out.logits.argmax(1) == y), evaluate(out, y)
    bins = np.split(confidence.argsort(), 15)
    np.testing.assert_allclose(ax.lines[-1].get_xydata(), [[confidence[b].mean(), right[b].mean()] for b in bins])
    bars = [stats.binomtest(right[b].sum(), 20).proportion_ci(method="wilson") for b in bins]
    np.testing.assert_allclose(np.array(ax.collections[0].get_segments())[..., 1], bars, atol=1e-9)
    assert legend(ax) == ["calibrated", f"ours: ECE {metrics['ece']:.3g}, ACE {metrics['ace']:.3g}"]


def test_curves_of_a_regression_end_at_its_metrics():
    out, y = regressed()
    metrics, ax = evaluate(out, y), cl.plot_reliability(out, y)
    assert ax.lines[-1].get_xydata()[-1] == pytest.approx([0.95, metrics["coverage_95"]])
    bar = stats.binomtest(round(400 * metrics["coverage_95"]), 400).proportion_ci(method="wilson")
    assert ax.collections[0].get_segments()[-1][:, 1] == pytest.approx(bar)
    assert legend(ax)[-1] == f"{metrics['coverage_95']:.1%} inside at 95%"
    ax = cl.plot_risk_coverage(out, y)
    assert ax.lines[-1].get_xydata()[-1] == pytest.approx([1, metrics["rmse"]])
    assert ax.lines[-2].get_ydata()[0] == pytest.approx((out.prediction - y).abs().min().item())
    assert legend(ax)[-1] == f"RMSE {metrics['rmse']:.3g}"


def test_risk_has_its_area_and_the_oracle():
    out, y = classified()
    ax, aurc, right = cl.plot_risk_coverage(out, y), evaluate(out, y)["aurc"], (out.logits.argmax(1) == y).sum().item()
    assert ax.lines[-1].get_ydata().mean() == pytest.approx(aurc) and legend(ax)[-1] == f"AURC {aurc:.3g}"
    assert ax.lines[-2].get_ydata() == pytest.approx([max(0, k - right) / k for k in range(1, 301)])


@pytest.mark.parametrize("tokens", [(), (3,)])
def test_risk_marks_what_a_rule_answers(tokens):
    out = decompose(3 * torch.randn(1, 300, *tokens, 4).double())
    y = torch.distributions.Categorical(logits=3 * out.logits).sample()
    y[:40], y[40:50] = -100, cl.OUT_OF_SCOPE
    rule = cl.AbstentionRule(answer_share=0.6).fit(out)
    answered = rule(out)[40:]
    expected = answered.double().mean().item(), (out.logits.argmax(-1) != y)[40:][answered].double().mean().item()
    point = drawn(cl.plot_risk_coverage(out, y, rule=rule), "AbstentionRule").get_offsets()[0]
    assert point.tolist() == pytest.approx(expected)


def test_a_threshold_parts_the_rows_as_its_rule_does():
    (out, y), (real, _) = classified(), regressed(outputs=1)
    rule = cl.AbstentionRule(0.3).fit(out, y)
    assert drawn(cl.plot_risk_coverage(out, y, rule=rule), "max_error").get_ydata()[0] == 0.3
    rule = cl.AbstentionRule(answer_share=0.7).fit(out[:100])
    place = drawn(cl.plot_reliability(out, y, rule=rule), "AbstentionRule").get_xdata()[0]
    assert torch.equal(out.prediction.amax(1) > place - 1e-9, rule(out))
    rule = cl.AbstentionRule(answer_share=0.7, tolerance=3).fit(real[:100])
    place = drawn(cl.plot_histograms(real, None, rule=rule), "AbstentionRule").get_xdata()[0]
    assert torch.equal(real.total[:, 0] < place + 1e-9, rule(real))
    for score, end in {"aleatoric": (0, 0), "epistemic": (0, 1), "total": (1, 0)}.items():
        rule = cl.NoveltyRule(0.2, score=score).fit(out[:100])
        place = drawn(cl.plot_decomposition(out, rule=rule), "NoveltyRule").get_xydata()[end]
        assert torch.equal(getattr(out, score) > place + 1e-9, rule(out))


def test_a_rule_that_answers_nothing_has_no_line():
    out, y = classified()
    with pytest.warns(cl.CapsaWarning, match="answer nothing"):
        rule = cl.AbstentionRule(0.05).fit(out, (y + 1) % 4)
    assert "AbstentionRule treats all rows alike" in legend(cl.plot_reliability(out, y, rule=rule))
    assert "AbstentionRule answers 0.0%" in legend(cl.plot_risk_coverage(out, y, rule=rule))


def test_a_rule_is_refused_by_name_where_its_threshold_has_no_axis():
    (out, y), (real, _) = classified(), regressed(outputs=1)
    novel, flag = replace(out, extras={"novelty": torch.rand(300)}), cl.NoveltyRule().fit(out)
    for message, (plot, *arguments, rule) in {
        "NoveltyRule is on epistemic, but plot_reliability": (cl.plot_reliability, out, y, flag),
        "no axis for the threshold of NoveltyRule": (cl.plot_risk_coverage, out, y, flag),
        "threshold of AbstentionRule": (cl.plot_bands, y[:200], real, cl.AbstentionRule(answer_share=0.5).fit(real)),
        "ConformalRule is on a score": (cl.plot_histograms, out, out, cl.ConformalRule().fit(out, y)),
        "AbstentionRule is on a score": (cl.plot_reliability, novel, y, cl.AbstentionRule(answer_share=0.5).fit(novel)),
        "NoveltyRule is on novelty": (cl.plot_decomposition, novel, cl.NoveltyRule().fit(novel)),
        "for each group": (cl.plot_decomposition, out, cl.NoveltyRule().fit(out, groups=y % 2)),
        "was fitted for": (cl.plot_decomposition, real, flag),
        "not fitted": (cl.plot_decomposition, out, cl.NoveltyRule()),
        "it is a float": (cl.plot_decomposition, out, 0.5),
        "it is a DriftMonitor": (cl.plot_decomposition, out, cl.DriftMonitor()),
    }.items():
        with pytest.raises(CapsaError, match=message):
            plot(*arguments, rule=rule)
    with pytest.raises(CapsaError, match="on epistemic, but plot_histograms shows total"):
        cl.plot_histograms(out, out, score="total", rule=flag)
    assert not plt.get_fignums()


def test_histograms_and_the_scatter_show_every_row_and_the_auroc():
    out, certain = classified()[0], decompose(torch.zeros(2, 50, 4))
    heights = [sum(bar.get_height() for bar in bars) for bars in cl.plot_histograms(out, certain).containers]
    assert heights == pytest.approx([1, 1])
    other = classified(spread=1.5)[0]
    total, epistemic = (
        roc_auc_score([0] * 300 + [1] * 300, array(torch.cat(pair)))
        for pair in ((out.total, other.total), (out.epistemic, other.epistemic))
    )
    ax = cl.plot_histograms(out, other, score="total")
    assert legend(ax) == ["in-distribution", f"out-of-distribution: AUROC {total:.3f}"]
    ax = cl.plot_decomposition(out, other)
    assert legend(ax) == ["in-distribution", f"out-of-distribution: AUROC of epistemic {epistemic:.3f}"]
    assert np.array_equal(ax.collections[0].get_offsets(), array(torch.stack([out.aleatoric, out.epistemic], 1)))


def test_histograms_show_the_novelty_of_embeddings():
    wrapped = cl.NoveltyWrapper(nn.Linear(3, 4), task="embedding").fit(torch.randn(200, 3))
    out, other = wrapped(torch.randn(50, 3)), wrapped(2 * torch.randn(50, 3))
    expected = roc_auc_score([0] * 50 + [1] * 50, array(torch.cat([out.novelty, other.novelty])))
    for options in ({}, {"score": "novelty"}):
        assert legend(cl.plot_histograms(out, other, **options))[1].endswith(f"AUROC {expected:.3f}")


def test_bands_take_dates():
    (out, y), days = regressed(20, 1), pd.date_range("2024-03-01", periods=20)[::-1]
    for x in (days, days.to_numpy(), pd.Series(days.tz_localize("Asia/Tokyo")), list(days.date)):
        line = cl.plot_bands(x, out, y, history=(x, y)).lines[0]
        assert list(line.get_xdata()) == sorted(x)
        assert np.array_equal(line.get_ydata(), array(out.prediction[:, 0].flip(0)))
    with pytest.raises(CapsaError, match="both must be dates"):
        cl.plot_bands(days, out, history=(range(20), y))


def test_bands_are_the_intervals_of_total_and_epistemic_with_the_points_and_a_rule():
    (out, y), x = regressed(), torch.randn(200, 1)
    train, rule = (torch.randn(30), torch.randn(30, 2)), cl.ConformalRule().fit(out, y)
    y[0] = torch.nan
    ax = cl.plot_bands(x, out, y, train=train, level=math.erf(2**-0.5), output=1, rule=rule)
    assert (np.diff(ax.lines[0].get_xdata()) > 0).all()
    for band, variance in zip(ax.collections, (out.total, out.epistemic), strict=False):
        highest = (out.prediction + variance.sqrt())[:, 1].max().item()
        assert band.get_paths()[0].vertices[:, 1].max() == pytest.approx(highest)
    assert f"targets: {((y - out.prediction).square() <= out.total)[1:, 1].double().mean():.1%} inside" in legend(ax)
    assert np.array_equal(drawn(ax, "training").get_offsets(), array(torch.stack([train[0], train[1][:, 1]], 1)))
    for line, end in zip(ax.lines[1:], rule(out), strict=True):
        assert np.array_equal(line.get_ydata(), array(end[x[:, 0].argsort(), 1]))


def test_mistakes_in_bands():
    (out, y), x = regressed(), torch.randn(200, 1)
    for message, (*arguments, options) in {
        "Pass output": (x, out, {}),
        "one number for each row": (y, out, {}),
        "each of 200 rows": (x[:9], out, {}),
        "regression": (x, classified()[0], {}),
        "targets have shape": (x, out, y.T, {"output": 0}),
        "a pair": (x, out, {"output": 0, "train": x}),
        r"train\[0\] needs": (x, out, {"output": 0, "train": (y, y)}),
        "targets of train": (x, out, {"output": 0, "train": (x, y[:9])}),
        "one matplotlib Axes": (x, out, {"output": 0, "ax": Figure()}),
    }.items():
        with pytest.raises(CapsaError, match=message):
            cl.plot_bands(*arguments, **options)


def test_a_map_is_the_field_of_one_row_with_its_unit():
    out = segmented()
    ax = plot_map(out, row=1, score="total", vmax=1.2)
    assert np.array_equal(pixels(ax), array(out.total[1])) and ax.images[0].get_clim() == (0, 1.2)
    assert ax.images[0].colorbar.ax.get_ylabel() == "total, nats"
    assert np.array_equal(pixels(plot_map(out[1], score="total")), pixels(ax))


@pytest.mark.parametrize("axis", [1, -1])
@pytest.mark.parametrize("task", ["regression", "multilabel"])
def test_a_map_takes_one_output_or_their_mean(task, axis):
    draws = torch.randn(4, 1, 3, 6, 8).double()
    out = decompose(draws.movedim(2, axis + (axis > 0)), task=task, class_dim=axis if task == "multilabel" else None)
    planes = array(out.epistemic.movedim(axis, 1)[0])
    np.testing.assert_allclose(pixels(plot_map(out)), planes.mean(0))
    np.testing.assert_allclose(pixels(plot_map(out, output=2)), planes[2])


def test_every_form_of_an_image_gives_the_same_picture_under_the_map():
    out, batch = segmented(), torch.randint(256, (2, 3, 24, 32), dtype=torch.uint8)
    batch[1, :, 0, 0], batch[1, :, 0, 1] = 0, 255
    chw, hwc, ax = batch[1], array(batch[1].movedim(0, -1)), Figure().subplots()
    colour = [batch, batch.movedim(1, -1), chw, chw[None], hwc, Image.fromarray(hwc).convert("RGBA")]
    colour += [(chw / 255).requires_grad_(), (chw - 100.0) / 58, hwc.astype("uint16") * 257]
    for images, expected in ((colour, hwc.mean(-1)), ([chw[0], chw[:1], hwc[..., :1]], hwc[..., 0])):
        for image in images:
            under, over = plot_map(out, image, row=1, ax=ax).images[-2:]
            np.testing.assert_allclose(under.get_array(), expected / 255, atol=1e-6)
            assert under.get_extent() == over.get_extent()


def test_masked_pixels_are_left_out_of_the_map_and_its_scale():
    out = segmented()
    shown = out.epistemic < out.epistemic[0].max()
    expected = array(out.epistemic[0].where(shown[0], torch.nan))
    for result, mask in ((out, shown), (out, array(shown[0].int())), (replace(out, mask=shown), None)):
        ax = plot_map(result, row=0, mask=mask)
        np.testing.assert_array_equal(pixels(ax), expected)
        assert ax.images[0].get_clim()[1] == np.nanmax(expected) and legend(ax) == ["masked"]
    small = segmented(3, 5, rows=1)
    ax = plot_map(cl.cat([small, out]), torch.rand(12, 20), row=0)
    assert np.array_equal(pixels(ax), array(small.epistemic[0]))


def test_a_map_outlines_the_mask_of_a_rule():
    y = torch.zeros(30, 1, 6, 8)
    y[..., 1:3, 4:] = 1
    out = decompose((8 * y - 4).expand(2, -1, -1, -1, -1), task="binary")
    corners = drawn(plot_map(out, row=0, rule=cl.RiskRule().fit(out, y)), "mask of RiskRule").get_xydata()
    assert np.nanmin(corners, 0).tolist() == [3.5, 0.5] and np.nanmax(corners, 0).tolist() == [7.5, 2.5]
    assert np.nansum(np.abs(np.diff(corners, axis=0))) == 12


def test_mistakes_in_a_map():
    out = segmented()
    for message, (result, options) in {
        "wrapper's result": (out.total, {}),
        "each pixel": (classified()[0], {}),
        "Pass row, a number from 0 to 1": (out, {"row": None}),
        "out has 2 rows": (out, {"row": 2}),
        "out has 1 output": (out, {"output": 1}),
        "not valid": (out, {"score": "epistemc"}),
        "one value for each row": (replace(out, extras={"novelty": torch.rand(2)}), {"score": "novelty"}),
        "1, 3 or 4 channels": (out, {"image": torch.rand(2, 6, 8)}),
        "holds 3 images": (out, {"image": torch.rand(3, 1, 6, 8)}),
        "not an array": (out, {"image": "cat.png"}),
        "mask needs": (out, {"mask": torch.ones(8, 6)}),
        "labels != 255": (out, {"mask": torch.full((6, 8), 255)}),
        "vmax": (out, {"vmax": 0}),
    }.items():
        with pytest.raises(CapsaError, match=message):
            plot_map(result, **{"row": 0} | options)
    assert not plt.get_fignums()


def test_a_method_has_one_colour_in_every_plot_and_curves_on_one_axes_differ():
    (out, y), (real, _) = ((replace(result, method="Mine"), y) for result, y in (classified(), regressed(outputs=1)))
    colours = [
        cl.plot_reliability(out, y).lines[-1].get_color(),
        cl.plot_risk_coverage(out, y).lines[-1].get_color(),
        cl.plot_histograms(out, out).patches[0].get_facecolor(),
        cl.plot_decomposition(out).collections[0].get_facecolor()[0],
        cl.plot_bands(y[:200], real).lines[0].get_color(),
        cl.plot_drift(cl.DriftMonitor().fit(out)).lines[0].get_color(),
    ]
    assert set(map(to_hex, colours)) == {colour_of("Mine")}
    ax = Figure().subplots()
    assert len({cl.plot_risk_coverage(out, y, ax=ax).lines[-1].get_color() for _ in range(3)}) == 3
    taken = [OOD_COLOUR]
    for _ in range(40):
        taken.append(colour_of("Mine", taken))
    assert len(set(taken)) == 41


def test_the_wrappers_have_the_same_colours_in_every_process():
    model, x = nn.Sequential(nn.Dropout(), nn.Linear(2, 3)), torch.randn(40, 2)
    kinds = cl.wrap, cl.LaplaceWrapper, cl.BootstrapWrapper, cl.DropoutWrapper
    methods = [kind(model).fit(x, model(x).argmax(1))(x).method for kind in kinds]
    methods += ["", cl.EnsembleWrapper([model, nn.Linear(2, 3)])(x).method]
    reserved, others = set(map(colour_of, methods)), [colour_of(f"Method{number}") for number in range(50)]
    assert len(reserved) == 6 and not reserved & set(others)
    assert others[:4] == ["#9aa5f0", "#8c564b", "#882255", "#ff8c69"]  # so they depend on no salted hash


@pytest.mark.parametrize("label", ["_private", r"$5 or $\oops{"])
def test_a_users_text_stays_text(label, tmp_path):
    out, y = classified(30)
    named = decompose(torch.randn(3, 30, 4), sources=[label])
    left, right = (figure := Figure()).subplots(1, 2)
    cl.plot_reliability(out, y, ax=left, label=label).legend()
    cl.plot_histograms(named, None, score=label, ax=right).set_xscale("linear")
    with plt.rc_context({"svg.fonttype": "none"}):
        figure.savefig(tmp_path / "plot.svg")
    text = (tmp_path / "plot.svg").read_text("utf-8")
    assert f"{label}: ECE" in text and f"{label}, nats</text>" in text
