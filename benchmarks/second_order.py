"""Compare Laplace's second-order formula, and 100 draws, with 2,000 draws on clean and corrupted inputs."""

import torch
from classifiers import cached
from shared import print_table, run_parts
from speed_models import segmenter
from trust import features_of, labels
from trust_problems import PROBLEMS, blurred

from capsa_like import LaplaceWrapper

ROWS = 200
NEGLIGIBLE = 1e-9  # These nats avoid 0 / 0, as a very confident row can have an `epistemic` of 0.


def errors(model, data, sets, **options):
    """Return each set's median and 95th percentile of the relative error in `epistemic`, by default and by draws."""
    wrapped = LaplaceWrapper(model, **options).fit(*data)
    drawn, exact = (LaplaceWrapper(model, link="mc", n_samples=count, **options) for count in (100, 2000))
    for other in (drawn, exact):
        other.load_state_dict(wrapped.state_dict())
    rows = []
    for name, x in sets.items():
        default, few, many = (wrapper(x).epistemic.flatten() for wrapper in (wrapped, drawn, exact))
        row = {"inputs": name, "split": "draws" if default.equal(few) else "formula"}
        for label, values in (("default", default), ("100 draws", few)):
            error = (values - many).abs() / (many + NEGLIGIBLE)
            row |= {f"{label}, median": f"{error.median():.3f}", f"{label}, 95%": f"{error.quantile(0.95):.3f}"}
        rows.append(row)
    return rows


def show(results):
    print_table([{"model": name} | row for name, rows in results.items() for row in rows])
    return results


@torch.no_grad()
def pixels(data, cache, out):
    results = {}
    for classes in (2, 4, 21):
        torch.manual_seed(0)
        model, x, y = segmenter(classes, "cpu")
        new = torch.randn(1, 3, 32, 32)
        sets = {"clean": new, "blurred": blurred(new), "× 10": 10 * new, "× 255": 255 * new}
        results[f"U-Net, {classes} classes"] = errors(model, (x, y), sets, class_dim=1)
    return show(results)


@torch.no_grad()
def classifiers(data, cache, out):
    """Measure the errors on the features of `trust.py`'s models, where Laplace acts as on the whole model."""
    results = {}
    for number, (name, (make, _)) in enumerate(PROBLEMS.items()):
        problem = make(data, cache, 0)
        sets = {"test": problem.test, "near": problem.near, **problem.far, **problem.corrupted}
        sets |= {"train": problem.train, "held out": problem.held_out}
        features = cached(cache / f"trust_sets_{number}_0.pt", lambda p=problem, s=sets: features_of(p, s))
        label, shifts = ("corrupted", problem.corrupted) if problem.corrupted else ("other text", problem.far)
        shifted = torch.cat([features[key][: ROWS // len(shifts)] for key in shifts])
        new = {"clean": features["test"][:ROWS], label: shifted}
        results[name] = errors(problem.head, (features["train"], labels(problem.train)), new)
    return show(results)


if __name__ == "__main__":
    run_parts(__doc__, {"pixels": pixels, "classifiers": classifiers})
