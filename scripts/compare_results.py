"""Check that the working tree gives the results of a git revision, for every wrapper, task and nesting.

For changes that should move no number: `python scripts/compare_results.py <revision>`.
"""

import functools
import io
import itertools
import os
import subprocess
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

ROOT = Path(__file__).resolve().parents[1]
TOLERANCE = 1e-7  # of a field's largest value. The models are in float64


def wrappers(cl, problems):
    laplace, bootstrap, seeds = cl.LaplaceWrapper, cl.BootstrapWrapper, problems.WRAPPERS["trained"]
    kinds = dict(problems.WRAPPERS)
    for layers, curvature in itertools.product(("last", "all"), ("kfac", "ekfac", "diagonal")):
        kinds[f"{curvature} on {layers}"] = functools.partial(laplace, layers=layers, curvature=curvature)
    kinds["evidence"] = functools.partial(laplace, layers="all", prior_precision="evidence_per_layer")
    kinds["heads under a prior"] = functools.partial(bootstrap, n_members=3, prior_precision=2.0)
    for name, inner in itertools.product(("laplace", "bootstrap", "influence", "dropout"), (seeds, problems.listed)):
        outer = problems.WRAPPERS[name]
        kinds[f"{name} on {'seeds' if inner is seeds else 'a list'}"] = lambda m, o=outer, i=inner, **k: o(i(m), **k)
    return kinds


def staged(cl, problems):
    """Return the wrappers with calibration and novelty, which are fitted with and without held-out rows too."""
    kinds = {"wrap": cl.wrap, "novelty": cl.NoveltyWrapper}
    for name in ("dropout", "bootstrap", "network"):
        kinds[f"wrap on {name}"] = lambda m, inner=problems.WRAPPERS[name], **k: cl.wrap(inner(m, **k))
    return kinds


def cases(problems):
    """Yield a problem for each task with one prediction a row, and two problems with one a token."""
    for task in ("classification", "binary", "multilabel", "regression", "heteroscedastic"):
        yield task, *problems.double_problem(task), {}
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(0.1), nn.Linear(6, 3)).double().eval()
    x = torch.randn(60, 3, 4).double()
    noisy = model(x).detach() + torch.randn(60, 3, 3) * torch.tensor([0.3, 1, 2])[:, None]
    yield "tags", model, x, noisy.argmax(-1), {"class_dim": -1}
    yield "forecast", model, x, noisy, {"class_dim": -1}


def results(cl, wrapped, x, y):
    out = wrapped(x[:40])
    values = [tree_leaves(out), wrapped.sample(x[:2]), wrapped.noise_std_, list(cl.evaluate(out, y[:40]).values())]
    if isinstance(wrapped, cl.LaplaceWrapper) and not hasattr(wrapped.model, "fit"):
        values += [wrapped.prior_precision_, wrapped.log_evidence_, cl.attribute(wrapped, x[:2], (x, y))]
    if out.epistemic.any():
        values.append(cl.acquire(wrapped, x[:20], 3, "batchbald" if x.ndim == 2 else "bald"))
    return [torch.as_tensor(leaf, dtype=torch.float64) for leaf in tree_leaves(values) if leaf is not None]


def record(path):
    import problems

    import capsa_like as cl

    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    recorded, kinds = {}, wrappers(cl, problems) | staged(cl, problems)
    for case, model, x, y, options in cases(problems):
        for (kind, wrap), held_out in itertools.product(kinds.items(), (None, (x[:50] + 0.3, y[:50]))):
            wrapped = wrap(model, **options).fit(x, y, validation=held_out)
            recorded[case, kind, held_out is not None] = results(cl, wrapped, x, y)
    torch.save(recorded, path)


def difference(before, after):
    return max(float((a - b).abs().max() / a.abs().max().clamp(min=1e-12)) for a, b in zip(before, after, strict=True))


def main(revision):
    with tempfile.TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", revision, "capsa_like"], cwd=ROOT)
        with tarfile.open(fileobj=io.BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        paths = {source: Path(folder, name) for source, name in ((folder, "before.pt"), (ROOT, "after.pt"))}
        runs = [
            subprocess.Popen(
                [sys.executable, __file__, "--record", path],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (source, ROOT / "tests")))},
            )
            for source, path in paths.items()
        ]
        if [run.wait() for run in runs] != [0, 0]:
            sys.exit("A run failed.")
        before, after = map(torch.load, paths.values())
    differences = {key: difference(before[key], after[key]) for key in before}
    moved = {key: value for key, value in differences.items() if not value <= TOLERANCE}
    print(f"{len(before)} fits. The largest relative difference is {max(differences.values()):.1e}.")
    sys.exit("\n".join(f"{key}: {value:.1e}" for key, value in moved.items()) or 0)


if __name__ == "__main__":
    record(sys.argv[2]) if sys.argv[1] == "--record" else main(sys.argv[1])
