"""Object detection: matching, calibration, rules, forms of data, refusals and files."""

import copy
import json
import math
import pickle
import re
from types import SimpleNamespace

import pytest
import torch
from detectors import Scripted, hugging_face, scenes
from torch.utils.data import DataLoader

import capsa_like as cl

VALIDATION, (IMAGES, TARGETS) = scenes(400, 0), scenes(600, 1)


@pytest.fixture(scope="module")
def wrapped():
    return cl.wrap(Scripted(), task="detection").fit(validation=VALIDATION)


@pytest.fixture(scope="module")
def detections(wrapped):
    return wrapped.predict(IMAGES, batch_size=100)


def small(**options):
    return cl.wrap(Scripted(), task="detection", **options).fit(validation=(IMAGES[:40], TARGETS[:40]))


def assert_same(first, second):
    assert first.numpy().keys() == second.numpy().keys()
    for name, values in first.numpy().items():
        torch.testing.assert_close(values, second.numpy()[name], atol=1e-4, rtol=1e-4)


def iou(a, b):
    overlap = max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
    return overlap / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - overlap)


def plain_matches(detections, targets, keep=None):
    matches = [-1] * len(detections.image)
    for row, target in enumerate(targets):
        free = dict(enumerate(zip(target["boxes"].tolist(), target["labels"].tolist(), strict=True)))
        boxes = ((detections.image == row) & (True if keep is None else keep)).nonzero()[:, 0].tolist()
        for box in sorted(boxes, key=lambda box: -detections.scores[box]):
            overlaps = [
                (iou(detections.boxes[box].tolist(), b), k) for k, (b, c) in free.items() if c == detections.labels[box]
            ]
            if overlaps and max(overlaps)[0] >= 0.5:
                matches[box] = max(overlaps)[1]
                del free[matches[box]]
    return torch.tensor(matches)


def test_matching_in_a_crowd_is_that_of_a_plain_loop(wrapped):
    torch.manual_seed(0)
    images, centre = torch.rand(30, 2, 70, 70), torch.tensor([20.0, 20, 50, 50])
    images[:, 0, :8, :4] = (centre + 4 * torch.randn(30, 8, 4)) / 100
    images[:, 0, :8, 5] = torch.randint(2, (30, 8)) / 10
    targets = [{"boxes": centre + 4 * torch.randn(5, 4), "labels": torch.randint(2, (5,))} for _ in images]
    crowd = wrapped(images)
    matches = crowd.match(targets)
    assert matches.equal(plain_matches(crowd, targets)) and 60 < (matches >= 0).sum() < 150
    keep = crowd.scores > 0.5  # a threshold changes no match, so the missed share is monotone
    assert plain_matches(crowd, targets, keep).equal(matches.where(keep, -1))


def test_calibration_recovers_the_true_chances_and_errors(detections):
    truth = ((detections.scores.logit() - 1) / 2).sigmoid()
    assert (detections.prediction - truth).abs().mean() < 0.025
    assert detections.prediction[detections.scores.argsort()].diff().min() >= 0
    torch.testing.assert_close(detections.total, torch.distributions.Bernoulli(detections.prediction).entropy())
    relative = detections.box_std / (detections.boxes[:, 2:] - detections.boxes[:, :2]).repeat(1, 2)
    assert relative.mean() == pytest.approx(0.04, rel=0.1)


def test_metrics_and_novelty(wrapped, detections):
    y, p = (plain_matches(detections, TARGETS) >= 0).float(), detections.prediction
    dimmed = wrapped([image * torch.tensor([1, 0.8])[:, None, None] for image in IMAGES[:50]])
    metrics, n_objects = cl.evaluate(detections, TARGETS, dimmed), sum(len(target["labels"]) for target in TARGETS)
    assert metrics["brier"] == pytest.approx(float((p - y).square().mean()))
    assert metrics["precision"] == pytest.approx(float(y[p > 0.5].mean()))
    assert metrics["recall"] == pytest.approx(float(y[p > 0.5].sum()) / n_objects)
    assert metrics["ece"] < 0.05 and metrics["auroc_novelty"] > 0.95
    assert 0.02 < (detections.novelty > 3).float().mean() < 0.09
    assert cl.NoveltyRule().fit(detections)(dimmed).float().mean() > 0.9


def missed_shares(detections, targets, keep):
    hits = detections.image[plain_matches(detections, targets, keep) >= 0].bincount(minlength=len(targets))
    counts = torch.tensor([len(target["labels"]) for target in targets])
    return (1 - hits / counts)[counts > 0]


def test_the_risk_rule_takes_the_highest_safe_threshold_and_counts_objects_never_proposed(detections):
    part, targets = detections[:200], TARGETS[:200]
    rule = cl.RiskRule(0.3).fit(part, targets)
    keep = rule(part)
    one_fewer = keep & (part.prediction > part.prediction[keep].min())
    shares = [missed_shares(part, targets, mask) for mask in (keep, one_fewer, None)]
    safe, unsafe, best = ((float(share.sum()) + 1) / (len(share) + 1) for share in shares)
    assert safe <= 0.3 < unsafe
    pooled = 1 - (part.match(targets)[keep] >= 0).sum() / sum(len(target["labels"]) for target in targets)
    assert f"{shares[0].mean():.1%} of an image's objects, on average over {len(shares[0])} images" in rule.summary()
    assert f"{pooled:.1%} of all the objects" in rule.summary()
    with pytest.raises(cl.CapsaError, match=f"never proposes.*{math.ceil(1000 * best) / 1000}"):
        cl.RiskRule(0.05).fit(part, targets)
    assert cl.RiskRule(math.ceil(1000 * best) / 1000).fit(part, targets)(part).any()


def test_conformal_boxes_hold_the_edges(detections):
    rule, new = cl.ConformalRule(0.9).fit(detections[:300], TARGETS[:300]), detections[300:]
    inner, outer = rule(new)
    matches = new.match(TARGETS[300:])
    boxes = (matches >= 0).nonzero()[:, 0]
    true = torch.stack([TARGETS[300 + new.image[box]]["boxes"][matches[box]] for box in boxes])
    outwards = torch.tensor([-1, -1, 1, 1])
    inside = ((true - inner[boxes]) * outwards >= 0) & ((outer[boxes] - true) * outwards >= 0)
    assert 0.86 < inside.all(1).float().mean() < 0.95
    assert rule.threshold_ == pytest.approx(0.04 * 2.226, rel=0.1)  # the 90% quantile of the largest of four |normals|


@pytest.mark.parametrize("rule", [cl.RiskRule(0.4), cl.ConformalRule(joint=True)])
def test_rules_take_groups_save_and_refuse_other_results(rule, detections, tmp_path):
    groups = torch.arange(len(detections)) % 2
    rule.fit(detections, TARGETS, groups=groups).save(tmp_path / "rule")
    alone = copy.deepcopy(rule).fit(detections[1::2], TARGETS[1::2])
    torch.testing.assert_close(cl.load(tmp_path / "rule")(detections[:9], groups=1), alone(detections[:9]))
    assert "an image's" in rule.summary() and not re.search("mask|positives|target", rule.summary())
    for other, message in [(small()(IMAGES[:2]), "another fit"), (cl.decompose(torch.randn(2, 3, 4)), "Detections")]:
        with pytest.raises(cl.CapsaError, match=message):
            alone(other)


def edited(boxes=lambda boxes: boxes, shift=0):
    return [{"boxes": boxes(target["boxes"]), "labels": target["labels"] + shift} for target in TARGETS[:60]]


MISTAKES = {
    "like (x, y, width, height) in pixels": edited(lambda b: torch.cat([b[:, :2], b[:, 2:] - b[:, :2]], 1)),
    "like (centre x": edited(lambda b: torch.cat([(b[:, :2] + b[:, 2:]) / 2, b[:, 2:] - b[:, :2]], 1)),
    "y before x": edited(lambda b: b[:, [1, 0, 3, 2]]),
    "made for images 0.8 times": edited(lambda b: b * 0.8),
    "made for images 2 times": edited(lambda b: b * 2),
    "relative to": [
        t | {"boxes": t["boxes"] / torch.tensor(i.shape[:0:-1]).repeat(2)}
        for i, t in zip(IMAGES, edited(), strict=False)
    ],
    "1 too high": edited(shift=1),
    "1 too low": edited(shift=-1),
    "numbered otherwise": [target | {"labels": 2 * target["labels"]} for target in edited()],
    "order of the images": edited()[::-1],
    "has ['boxes', 'class_labels']": [{"boxes": t["boxes"], "class_labels": t["labels"]} for t in edited()],
    "cannot be an object": [{"boxes": [[9, 9, 3, 3]], "labels": [0]}, *edited()[1:]],
}


@pytest.mark.parametrize("cause", MISTAKES)
def test_wrong_targets_are_refused_with_the_cause(cause, detections):
    for use in (
        lambda targets: cl.wrap(Scripted(), task="detection").fit(validation=(IMAGES[:60], targets)),
        lambda targets: cl.evaluate(detections[:60], targets),
        lambda targets: cl.RiskRule(0.5).fit(detections[:60], targets),
    ):
        with pytest.raises(cl.CapsaError, match=re.escape(cause)):
            use(MISTAKES[cause])


def test_shuffled_targets_are_refused_where_many_match_by_chance_and_fixed_scenes_are_not():
    torch.manual_seed(0)
    cells = torch.tensor([[10.0, 10, 20, 20]]) + 12 * torch.arange(4)[:, None]
    images, scores = torch.rand(150, 2, 70, 70), torch.where(torch.rand(150, 4) < 0.4, 0.95, 0.02)
    images[:, 0, :8, :6] = 0
    images[:, 0, :4, :4], images[:, 0, :4, 4] = cells / 100, scores
    targets = [{"boxes": cells[row], "labels": [0] * int(row.sum())} for row in torch.rand(150, 4) < scores]
    rows = list(zip(images, targets, strict=True))
    loader = DataLoader(rows, 50, shuffle=True, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    out = cl.wrap(Scripted(), task="detection").fit(validation=loader).predict(loader)
    assert cl.evaluate(out, [target for _, target in loader.dataset])["precision"] == pytest.approx(0.95, abs=0.03)
    shuffled = [target for _, batch in loader for target in batch]
    for use in (cl.evaluate, cl.RiskRule(0.2).fit, cl.ConformalRule().fit):
        with pytest.raises(cl.CapsaError, match=r"order of the images.*loader\.dataset"):
            use(out, shuffled)
    row = int((scores > 0.5).sum(1).argmax())
    assert cl.evaluate(out[[row] * 30], [{"boxes": cells, "labels": [0] * 4}] * 30)["precision"] == 1


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_an_image_with_one_invalid_pixel_is_novel(value, wrapped, detections):
    image = torch.rand(2, 200, 70)
    image[0, :8, :6], image[1, 100, 9] = 0, value  # in a line that the measures of texture skip
    out = wrapped([image, IMAGES[1]])
    assert out.novelty.tolist() == pytest.approx([math.inf, float(detections.novelty[1])], abs=1e-4)
    assert cl.NoveltyRule().fit(detections)(out)[0]
    with pytest.raises(cl.CapsaError, match="image 30, .* NaN or infinite"):
        cl.wrap(Scripted(), task="detection").fit(validation=([*IMAGES[:30], image], TARGETS[:31]))


def test_a_forgotten_task_is_named():
    pair = IMAGES[:40], TARGETS[:40]
    loader = DataLoader(list(zip(*pair, strict=True)), 8, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    for data in (pair, loader):
        with pytest.raises(cl.CapsaError, match='task="detection"'):
            cl.wrap(Scripted()).fit(validation=data)


def test_the_monitor_does_not_advise_training_data(wrapped):
    with pytest.raises(cl.CapsaError, match=r"separate calibration data\.$"):
        cl.DriftMonitor().fit(wrapped(VALIDATION[0][:100]))


def test_other_post_processing_is_refused_but_a_counter_is_not(tmp_path):
    class Counting(Scripted):
        def __init__(self, min_score=0, max_boxes=100):
            super().__init__()
            self.min_score, self.config, self.calls = min_score, {"nms": SimpleNamespace(max_boxes=max_boxes)}, 0

        def forward(self, images):
            self.calls += 1
            return super().forward(images)

    wrapped = cl.wrap(Counting(), task="detection").fit(validation=(IMAGES[:40], TARGETS[:40]))
    wrapped.model(IMAGES[:1])
    wrapped.save(tmp_path / "fit")
    loaded = cl.load(tmp_path / "fit", Counting(min_score=0.0))
    assert_same(loaded(IMAGES[:3]), wrapped(IMAGES[:3]))
    for options, cause in [
        ({"min_score": 0.5}, "min_score=0.5, not 0"),
        ({"max_boxes": 9}, "nms.max_boxes=9, not 100"),
    ]:
        with pytest.raises(cl.CapsaError, match=cause):
            cl.load(tmp_path / "fit", Counting(**options))
        restored = cl.wrap(Counting(**options), task="detection")
        restored.load_state_dict(wrapped.state_dict())
        with pytest.raises(cl.NotFittedError, match=cause):
            restored(IMAGES[:1])
    loaded.model.min_score = 0.5
    with pytest.raises(cl.NotFittedError, match="min_score"):
        loaded(IMAGES[:1])


def test_every_form_of_data_gives_the_same_result():
    rows, reference = list(zip(IMAGES[:40], TARGETS[:40], strict=True)), small()
    loader = DataLoader(rows, 7, shuffle=True, collate_fn=lambda rows: tuple(zip(*rows, strict=True)))
    for data in (rows, loader, [(IMAGES[:2], TARGETS[:2]), (IMAGES[2:40], TARGETS[2:40])]):
        assert_same(cl.wrap(Scripted(), task="detection").fit(validation=data).predict(data), reference(IMAGES[:40]))


def test_results_index_join_and_convert(wrapped, detections):
    assert_same(cl.cat([detections[:3], wrapped([]), wrapped(IMAGES[3:9])]), detections[:9])
    assert_same(detections[[7, 2]], wrapped([IMAGES[7], IMAGES[2]]))
    assert_same(pickle.loads(pickle.dumps(detections)), detections)
    assert json.loads(json.dumps(detections.to_dict()))["labels"] == detections.labels.tolist()
    assert detections.to_frame()["x2"].tolist() == detections.boxes[:, 2].tolist()
    empty = wrapped(torch.zeros(1, 2, 30, 30))
    assert empty.boxes.shape == (0, 4) and empty.total.shape == (0,) and empty.novelty > 3
    assert cl.evaluate(empty, [{"boxes": [[1, 1, 5, 5]], "labels": [3]}])["recall"] == 0


def test_a_fit_survives_files_pickles_and_state_dicts_and_notices_another_model(tmp_path):
    wrapped, restored = small(iou=0.6), cl.wrap(Scripted(), task="detection", iou=0.6)
    assert wrapped.model.training  # and its dropout would have moved the boxes
    rule = cl.RiskRule(0.5).fit(wrapped(IMAGES[:40]), TARGETS[:40])
    wrapped.save(tmp_path / "fit")
    restored.load_state_dict(wrapped.state_dict())
    assert b"capsa_like._" not in pickle.dumps(wrapped)
    for other in (cl.load(tmp_path / "fit", Scripted()), pickle.loads(pickle.dumps(wrapped)), restored):
        assert_same(other(IMAGES[:5]), wrapped(IMAGES[:5]))
        assert rule(other(IMAGES[:5])).any() and other.summary() == wrapped.summary()
    wrapped.model.note = "harmless"
    wrapped(IMAGES[:1])
    wrapped.model.min_score = 0.9
    restored.model.scale.data += 1
    for changed in (wrapped, restored):
        with pytest.raises(cl.NotFittedError, match="has changed"):
            changed(IMAGES[:1])
    with pytest.raises(cl.CapsaError, match="another model"):
        cl.load(tmp_path / "fit", restored.model)


@pytest.mark.parametrize("method", [cl.LaplaceWrapper, cl.BootstrapWrapper, cl.DropoutWrapper, cl.EnsembleWrapper])
def test_the_methods_point_to_wrap(method, wrapped):
    images = torch.stack([image[:, :70, :70] for image in IMAGES[:30]])
    for use in (
        lambda: method(Scripted(), task="detection"),
        lambda: method(wrapped),
        lambda: method(hugging_face("yolos")),
        lambda: method(Scripted()).fit([(IMAGES[:30], TARGETS[:30])]),
        lambda: cl.wrap(Scripted()).fit(images),
    ):
        with pytest.raises(cl.CapsaError, match=re.escape('wrap(model, task="detection")')):
            use()


@pytest.mark.parametrize("kind", ["yolos", "detr", "rt_detr"])
def test_hugging_face_detectors_with_padding(kind):
    model, pixels = hugging_face(kind), torch.randn(24, 3, 32, 48)
    mask = torch.ones(24, 32, 48, dtype=torch.long)
    mask[::2, :, 32:] = 0
    batch = {"pixel_values": pixels * mask[:, None], "pixel_mask": mask}
    with torch.no_grad():
        out = copy.deepcopy(model).eval()(**({"pixel_values": batch["pixel_values"]} if kind == "yolos" else batch))
    if kind == "rt_detr":
        scores, index = out.logits.sigmoid().flatten(1).topk(6)
        labels, queries = index % 3, index // 3
    else:
        scores, labels = out.logits.softmax(2)[..., :-1].max(2)
        scores, queries = scores.sort(descending=True)
        labels = labels.gather(1, queries)
    centres = out.pred_boxes.gather(1, queries[..., None].expand(-1, -1, 4))
    widths = mask[:, 0].sum(1)
    frames = torch.stack([widths if kind == "detr" else torch.full((24,), 48), torch.full((24,), 32)], 1).repeat(1, 2)
    in_pixels = centres * frames[:, None]
    corners = torch.cat([in_pixels[..., :2] - in_pixels[..., 2:] / 2, in_pixels[..., :2] + in_pixels[..., 2:] / 2], 2)
    # As a processor that pads gives them: relative to the padded image.
    relative = in_pixels[:, :2] / torch.tensor([48, 32, 48, 32])
    targets = [{"boxes": b, "class_labels": c[:2], "size": [32, 48]} for b, c in zip(relative, labels, strict=True)]

    wrapped = cl.wrap(model).fit(validation=[batch | {"labels": targets}])
    detections = wrapped(**batch)
    assert model.training and detections.sizes[:, 1].equal(widths)
    torch.testing.assert_close((detections.scores, detections.labels), (scores.flatten(), labels.flatten()))
    torch.testing.assert_close(detections.boxes, corners.flatten(0, 1), atol=1e-3, rtol=0)
    assert detections.match(targets).view(24, 6).equal(torch.tensor([0, 1, -1, -1, -1, -1]).expand(24, 6))
    assert_same(wrapped([pixels[1], pixels[0, :, :, :32]])[0], detections[1])
    for boxes, cause in [(corners / torch.tensor([48, 32, 48, 32]), "like corners"), (in_pixels, "height. in pixels")]:
        with pytest.raises(cl.CapsaError, match=cause):
            detections.match([target | {"boxes": wrong[:2]} for target, wrong in zip(targets, boxes, strict=True)])


def test_the_plot_draws_the_kept_boxes_and_escapes_names(detections):
    from matplotlib.figure import Figure

    keep, row = detections.prediction > 0.3, int(detections.image.bincount().argmax())
    ax = cl.plot_boxes(detections, IMAGES, row=row, keep=keep, names=["$a^$"] * 9, ax=Figure().subplots())
    ax.figure.draw_without_rendering()
    assert [line.get_xdata()[0] for line in ax.lines][::-1] == detections.boxes[
        keep & (detections.image == row), 0
    ].tolist()
