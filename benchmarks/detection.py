"""Measure the calibration and guarantees of detectors' boxes. Every box is judged by pycocotools' matching."""

import contextlib
import io
import time
from statistics import mean, median

import numpy as np
import torch
from detection_problems import ReplayForObjectDetection, digit_scenes, load_centernet, load_detr, read_coco
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from shared import print_table, run_parts
from sklearn.metrics import roc_auc_score

import capsa_like

N_BINS = 15
COVERAGE = 0.9
N_RULE_SPLITS = 200  # the guarantee is of a mean, which 30 splits of 128 images give only to within 0.03


def coco_of(rows):
    """Build a COCO data set from each image's corners, labels and scores."""
    annotations = []
    for image, (corners, labels, scores) in enumerate(rows):
        for index, (x1, y1, x2, y2) in enumerate(corners.tolist()):
            box = {"bbox": [x1, y1, x2 - x1, y2 - y1], "area": 1, "iscrowd": 0, "score": float(scores[index])}
            ids = {"id": len(annotations) + 1, "image_id": image, "category_id": int(labels[index]), "index": index}
            annotations.append(box | ids)
    coco = COCO()
    coco.dataset = {
        "annotations": annotations,
        "images": [{"id": image} for image in range(len(rows))],
        "categories": [{"id": label} for label in {box["category_id"] for box in annotations}],
    }
    coco.createIndex()
    return coco


def coco_matches(detections, objects):
    """Return, for each image, the index of the object that each box matches at an IoU of 0.5, or −1."""
    with contextlib.redirect_stdout(io.StringIO()):
        truth = coco_of([(corners, labels, labels * 0) for corners, labels in objects])
        boxes = coco_of([(row.boxes, row.labels, row.scores.double()) for row in detections])
        evaluation = COCOeval(truth, boxes, "bbox")
        settings = evaluation.params
        settings.iouThrs, settings.areaRng, settings.maxDets = np.array([0.5]), [[0, 2]], [10_000]
        evaluation.evaluate()
    matches = [torch.full_like(row.labels, -1) for row in detections]
    for result in filter(None, evaluation.evalImgs):
        for box, target in zip(result["dtIds"], result["dtMatches"][0], strict=True):
            if target:
                matches[result["image_id"]][boxes.anns[box]["index"]] = truth.anns[int(target)]["index"]
    return matches


def calibration_errors(p, is_matched):
    errors, bins = p - is_matched.float(), (p * N_BINS).long().clamp(max=N_BINS - 1)
    return {
        "ECE": bins.bincount(errors).abs().sum().item() / len(p),
        "gap above 0.5": errors[p > 0.5].mean().abs().item(),
        "AUROC": roc_auc_score(is_matched, p),
    }


def share_missed(keep, matches, objects):
    """Return the share of an image's objects that no kept box matches, as a mean over the images with objects."""
    rows = zip(keep.split(list(map(len, matches))), matches, objects, strict=True)
    return mean(1 - (match[mask] >= 0).sum().item() / len(labels) for mask, match, (_, labels) in rows if len(labels))


def edges_inside(inner, outer, matches, objects):
    """Yield, for each image with matched objects, whether each has all four edges between the two boxes."""
    counts = list(map(len, matches))
    for first, second, match, (corners, _) in zip(
        inner.split(counts), outer.split(counts), matches, objects, strict=True
    ):
        if (is_matched := match >= 0).any():
            low, high = first.minimum(second)[is_matched], first.maximum(second)[is_matched]
            yield ((low <= corners[match[is_matched]]) & (corners[match[is_matched]] <= high)).all(1).float()


def halves(n, seed):
    return torch.randperm(n, generator=torch.Generator().manual_seed(seed)).chunk(2)


def measure_split(model, columns, seed, settings):
    """Fit the wrapper and the rules on one half of the images, and measure them on the other."""
    fitting, test = ([[column[row] for row in half] for column in columns] for half in halves(len(columns[0]), seed))
    (images, targets, _, _), (test_images, _, matches, objects) = fitting, test
    wrapped = capsa_like.wrap(model, task="detection").fit(validation=(images, targets))
    held_out, out = wrapped.predict(images), wrapped.predict(test_images)

    results = {}
    for when, p in {"before": out.scores, "after": out.prediction}.items():
        results |= {f"{name}, {when}": value for name, value in calibration_errors(p, torch.cat(matches) >= 0).items()}
    results["missed by all boxes"] = share_missed(torch.ones_like(out.labels, dtype=torch.bool), matches, objects)
    for setting in settings:
        keep = capsa_like.RiskRule(max_missed=setting).fit(held_out, targets)(out)
        results[f"missed, at max_missed={setting}"] = share_missed(keep, matches, objects)
        results[f"boxes an image, at max_missed={setting}"] = keep.sum().item() / len(out)
    inside = list(edges_inside(*capsa_like.ConformalRule(COVERAGE).fit(held_out, targets)(out), matches, objects))
    results["edges inside, mean over images"] = mean(row.mean().item() for row in inside)
    results["edges inside, over all objects"] = torch.cat(inside).mean().item()
    return results


def missed_in_split(out, columns, seed, setting):
    """Return the share that `RiskRule` misses in one split. It uses only ranks, so all splits share a wrapper."""
    fitting, test = halves(len(out), seed)
    targets, matches, objects = columns
    keep = capsa_like.RiskRule(max_missed=setting).fit(out[fitting], [targets[row] for row in fitting])(out[test])
    return share_missed(keep, [matches[row] for row in test], [objects[row] for row in test])


def measure(model, images, targets, objects, n_splits, settings):
    """Average over splits, for each `max_missed` in `settings`. `objects` has each image's pixel corners and labels."""
    out = capsa_like.wrap(model, task="detection").fit(validation=(images, targets)).predict(images)
    matches = coco_matches(out, objects)
    n_different = (out.match(targets) != torch.cat(matches)).sum().item()
    print(f"{n_different} of {len(out.labels):,} boxes are matched otherwise than by pycocotools.\n")
    splits = [measure_split(model, (images, targets, matches, objects), seed, settings) for seed in range(n_splits)]
    values = {name: np.array([split[name] for split in splits]) for name in splits[0]}
    values[f"missed, at max_missed={settings[0]}, over {N_RULE_SPLITS} splits"] = np.array(
        [missed_in_split(out, (targets, matches, objects), seed, settings[0]) for seed in range(N_RULE_SPLITS)]
    )
    print_table(
        [
            {"measure": name, "mean": f"{row.mean():.3f}", "deviation between splits": f"{row.std(ddof=1):.3f}"}
            for name, row in values.items()
        ]
    )
    return {"matched otherwise": n_different} | {name: row.mean() for name, row in values.items()}


def detr_problem(data, cache):
    model = load_detr()
    images, targets = read_coco(data, model.config.label2id)
    return model, ReplayForObjectDetection(model, images, cache / "detr_coco.pt").eval(), images, targets


@torch.no_grad()
def run_detr(data, cache, out):
    _, replay, images, targets = detr_problem(data, cache)
    objects = []
    for image, target in zip(images, targets, strict=True):
        centres, sizes = (target["boxes"] * torch.tensor([image.shape[2], image.shape[1]] * 2)).chunk(2, 1)
        objects.append((torch.cat([centres - sizes / 2, centres + sizes / 2], 1), target["class_labels"]))
    return measure(replay, images, targets, objects, n_splits=30, settings=(0.4, 0.5))


@torch.no_grad()
def run_digits(data, cache, out):
    model, (images, targets) = load_centernet(data, cache), digit_scenes(data / "mnist_test.npz", 1000, seed=1)
    objects = [(target["boxes"], target["labels"]) for target in targets]
    return measure(model, images, targets, objects, n_splits=10, settings=(0.15, 0.25, 0.4))


@torch.no_grad()
def run_detr_call(data, cache, out):
    """Time a call of the real DETR against a bare pass, and check that it gives what the replay does."""
    model, replay, images, targets = detr_problem(data, cache)
    wrapped, replayed = (capsa_like.wrap(m).fit(validation=(images[:20], targets[:20])) for m in (model, replay))
    ratios = []
    for image in images[20:32]:
        model(image[None])  # the first pass at a new size is slower
        start = time.process_time()
        result = wrapped(image[None])
        middle = time.process_time()
        model(image[None])
        ratios.append((middle - start) / (time.process_time() - middle))
        torch.testing.assert_close(result.numpy(), replayed(image[None]).numpy(), rtol=1e-3, atol=1e-3)
    print(f"A call takes {median(ratios):.3f} passes.\n")
    return {"passes": median(ratios)}


if __name__ == "__main__":
    run_parts(__doc__, {"detr": run_detr, "digits": run_digits, "detr_call": run_detr_call})
