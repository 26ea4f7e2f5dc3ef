"""Compare the time and peak memory of fits and calls with the bare model's and the peers'. Samplers make 100 draws."""

import argparse
import compileall
import copy
import json
import subprocess
import sys
import warnings
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

import speed_peers as peers
import torch
from racing import race, with_peak
from shared import print_table
from speed_models import bert, language_model, on_mnist, resnet, segmenter, table
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader, TensorDataset

import capsa_like
from capsa_like import BootstrapWrapper, DropoutWrapper, EnsembleWrapper, LaplaceWrapper, decompose

PASS = "a pass"


def batches(x, y, size=128):
    return DataLoader(TensorDataset(x, y), batch_size=size)


def probabilities(result):
    if hasattr(result, "prediction"):
        return result.prediction
    return result.logits.softmax(-1) if hasattr(result, "logits") else result


def agree(tolerance, *, skip=(PASS,)):
    """Return a check that each runner's probabilities are close to ours, in mean total variation distance."""

    def check(results):
        ours = probabilities(results["ours"])
        for name in results.keys() - set(skip):
            if not (gap := float((probabilities(results[name]) - ours).abs().sum(-1).mean() / 2)) <= tolerance:
                raise RuntimeError(f"{name} differs from ours by {gap:.3g}.")
        if not (results["ours"].epistemic.sum() > 0 and results["ours"].total.isfinite().all()):
            raise RuntimeError(f"The result is not usable: {results['ours']}")

    return check


def calls(work, options, wrapped, model, x, others=None, tolerance=0.0, **timing):
    """Time the calls on all of `x`, and on a single row."""
    runners = {"ours": wrapped, PASS: model} | (others or {})
    for rows in (x, x[:1]):
        bound = {name: partial(run, rows) for name, run in runners.items()}
        yield f"{work}, {len(rows)} row{'s' * (len(rows) > 1)}", race(bound, options.device, agree(tolerance), **timing)


def last_layer(options):
    cases = [("ResNet-18", partial(resnet, 18, 224, 32))] + [("MiniLM", partial(bert, "MiniLM", n)) for n in (16, 128)]
    cases += [("BERT-base", partial(bert, "BERT-base", 32))] if options.device.type != "cpu" else []
    for name, build in cases:
        model, x, y = build(options.device)
        for label, kind in {"Laplace": LaplaceWrapper, "head bootstrap": BootstrapWrapper}.items():
            yield from calls(f"{label} on {name}", options, kind(model).fit(x, y), model, x, rounds=15)
    model, x, y = resnet(50, 224, 16, options.device)
    wrapped = LaplaceWrapper(model, prior_precision=1e3).fit(x, y)
    yield from calls("Laplace on ResNet-50", options, wrapped, model, x, rounds=9)


def probit(options):
    model, x, y = on_mnist("LeNet", options)
    wrapped = LaplaceWrapper(model, link="probit", curvature="kfac", prior_precision=100).fit(x, y)
    peer = peers.laplace_torch(model, batches(x, y), "last_layer", "curvlinops", 100.0)
    others = {"laplace-torch": partial(peer, pred_type="glm", link_approx="probit")}
    yield from calls("probit on LeNet", options, wrapped, model, x[:128], others, 0.02)


def tokens(options):
    model, x, y = language_model(36, options)
    wrapped = LaplaceWrapper(model).fit(x[4:], y[4:], batch_size=4)
    yield from calls("Laplace on distilgpt2", options, wrapped, model, x[:4])


def one_row(options):
    cases = {"an MLP": table, "MiniLM": partial(bert, "MiniLM", 128), "ResNet-18": partial(resnet, 18, 224, 64)}
    for name, build in cases.items():
        model, x, y = build(options.device)
        for label, kind in {
            "Laplace": LaplaceWrapper,
            "head bootstrap": BootstrapWrapper,
            "wrap": capsa_like.wrap,
        }.items():
            held_out = (x[-32:], y[-32:]) if label == "wrap" else None
            wrapped = kind(model).fit(x[:-32], y[:-32], validation=held_out)
            runners = {"ours": partial(wrapped, x[:1]), PASS: partial(model, x[:1])}
            yield f"{label} on {name}, 1 row", race(runners, options.device, agree(0), duration=4)


def pixels(options):
    for classes in (2, 4, 21):
        model, x, y = segmenter(classes, options.device)
        image = torch.randn(1, 3, 512, 512, device=options.device)
        wrapped, drawn = (LaplaceWrapper(model, class_dim=1, link=link) for link in (None, "mc"))
        drawn.load_state_dict(wrapped.fit(x, y, batch_size=16).state_dict())
        runners = {"ours": partial(wrapped, image), PASS: partial(model, image), "draws": partial(drawn, image)}
        yield f"Laplace on a U-Net at 512 px, {classes} classes", race(runners, options.device, duration=1, rounds=2)


def operations(options):
    """Count the operations that a warm call adds to the model's, views included, with an accelerator's chunk sizes."""

    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            self.count += 1
            return func(*args, **(kwargs or {}))

    def count(call, rows):
        call(rows)
        with Counter() as counter:
            call(rows)
        return counter.count

    model, x, y = resnet(50, 32, 128, options.device)
    wrapped = LaplaceWrapper(model, prior_precision=1e3).fit(x, y)
    with mock.patch("capsa_like._runtime.budgets._is_accelerator", lambda _: True):  # Accelerators get larger chunks.
        for rows in (x[:1], x):
            print(
                f"Laplace on ResNet-50, {len(rows)} rows: {count(wrapped, rows) - count(model, rows)} more operations"
            )
    yield from ()


def last_layer_fit(options):
    model, x, y = resnet(18, 224, 1024, options.device)
    loader = batches(x, y, 32)
    runners = {"ours": lambda: LaplaceWrapper(model).fit(loader), PASS: lambda: [model(rows) for rows, _ in loader]}
    yield "Laplace fit on ResNet-18, 1,024 rows", race(runners, options.device, rounds=2)


def all_layers(options):
    for name in ("LeNet", "MLP"):
        model, x, y = on_mnist(name, options)
        loader, others = batches(x[:2048], y[:2048]), {}
        wrapped = LaplaceWrapper(model, layers="all", curvature="kfac", prior_precision=1000).fit(loader)
        for backend in peers.LAPLACE_BACKENDS:
            peer = peers.laplace_torch(model, loader, "all", backend, 1000.0)
            others[f"laplace-torch ({backend})"] = partial(peer, pred_type="glm", link_approx="mc", n_samples=100)
        yield from calls(f"all-layer KFAC on {name}", options, wrapped, model, x[-32:], others, 0.02, duration=2)


def all_layers_fit(options):
    """Time all-layer fits. The peers' priors differ from ours, so only `all_layers` compares the posteriors."""

    def check(results):
        torch.testing.assert_close(results["curvlinops"], results["BackPACK"], rtol=1e-3, atol=0)

    for name in ("LeNet", "MLP"):
        model, x, y = on_mnist(name, options)
        loader = batches(x[:2048], y[:2048])
        runners = {
            "ours": partial(LaplaceWrapper(model, layers="all", curvature="kfac").fit, loader),
            "ours (evidence)": partial(
                LaplaceWrapper(model, layers="all", curvature="kfac", prior_precision="evidence").fit, loader
            ),
            **{
                f"laplace-torch ({backend})": partial(peers.laplace_torch, model, loader, "all", backend)
                for backend in peers.LAPLACE_BACKENDS
            },
            "curvlinops": partial(peers.curvlinops_kfac, model, loader),
            "BackPACK": partial(peers.backpack_kfac, model, loader),
        }
        yield f"all-layer KFAC fit on {name}, 2,048 rows", race(runners, options.device, check)


def large(options):
    """Time all-layer KFAC on larger models. The prior is fixed, as it affects neither a call's cost nor the peak."""
    for name, build in {"ResNet-18 at 32 px": partial(resnet, 18, 32), "MiniLM": partial(bert, "MiniLM")}.items():
        model, x, y = build(128, options.device)
        wrapped = LaplaceWrapper(model, layers="all", curvature="kfac", prior_precision=1e4)
        peak = with_peak(partial(wrapped.fit, x, y), options.device)[1]
        for work, result in calls(f"all-layer KFAC on {name}", options, wrapped, model, x[:32]):
            result["ours"]["MiB"] = max(peak, result["ours"]["MiB"])
            yield f"{work}; the peak includes fit", result


def dropout(options):
    model, x, _ = on_mnist("LeNet", options)
    in_train_mode, cached = copy.deepcopy(model).train(), peers.baal_cached(model)
    others = {
        "baal (cached)": lambda rows: peers.entropy_difference(cached(rows))[0],
        "a loop": lambda rows: peers.entropy_difference(torch.stack([in_train_mode(rows) for _ in range(100)]))[0],
    }
    yield from calls("dropout on LeNet", options, DropoutWrapper(model), model, x[:128], others, 0.03)


def ensembles(options):
    def listed(work, members, x):
        def loop(rows):
            outputs = [member(rows) for member in members]
            return peers.entropy_difference(torch.stack([getattr(output, "logits", output) for output in outputs]))[0]

        return calls(work, options, EnsembleWrapper(members), members[0], x, {"a loop": loop}, 1e-5)

    models, images, _ = zip(*(on_mnist("LeNet", options, seed) for seed in range(5)), strict=True)
    yield from listed("5 LeNets", models, images[0][:128])
    models, images, labels = zip(*(resnet(18, 224, 16, options.device) for _ in range(5)), strict=True)
    yield from listed("5 ResNet-18s", models, images[0])
    for model in models:
        model.resnet = models[0].resnet.requires_grad_(False)
    yield from listed("5 heads on one ResNet-18", models, images[0])
    wrapped = EnsembleWrapper(models[0], epochs=1).fit(images[0][:4], labels[0][:4])
    yield from calls("5 members trained on a frozen ResNet-18", options, wrapped, models[0], images[0])


def kernel(options):
    def check(results):
        for name in formulas:
            torch.testing.assert_close(results["ours"].epistemic, results[name][1], rtol=1e-3, atol=0)

    draws = 3 * torch.randn(256, 1000, device=options.device) + torch.randn(100, 256, 1000, device=options.device)
    formulas = {"H(mean) − mean H": peers.usual_entropy_difference, "the same by log_softmax": peers.entropy_difference}
    runners = {name: partial(formula, draws) for name, formula in ({"ours": decompose} | formulas).items()}
    yield "decompose on 100 × 256 × 1,000", race(runners, options.device, check)


def growth(options):
    """Time a 256-512-C MLP with dropout on 256 rows, 100 classes and 100 draws, and on ten times as many of each."""

    def call(kind, count, rows=256, classes=100, draws=100):
        layers = nn.Linear(256, 512), nn.ReLU(), nn.Dropout(0.1), nn.Linear(512, classes)
        model, x = nn.Sequential(*layers).to(options.device), torch.randn(rows, 256, device=options.device)
        wrapped = kind(model, **{count: draws}).fit(x[:64], model(x[:64]).argmax(1))
        return partial(wrapped, x)

    kinds = {
        "Laplace": (partial(LaplaceWrapper, prior_precision=10), "n_samples"),
        "influence bootstrap": (partial(BootstrapWrapper, method="influence", prior_precision=1e3), "n_members"),
        "dropout": (DropoutWrapper, "n_samples"),
    }
    for name, kind in kinds.items():
        larger = {"rows": 2560, "classes": 1000, "draws": 1000}
        runners = {"ours": call(*kind)} | {f"10× the {key}": call(*kind, **{key: n}) for key, n in larger.items()}
        yield f"{name} on an MLP", race(runners, options.device, duration=2)


def importing(options):
    compileall.compile_dir(Path(capsa_like.__file__).parent, quiet=1)  # pip compiles on install too.
    code = "import time, torch; start = time.time(); import capsa_like; print(time.time() - start)"
    taken = median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    yield "`import capsa_like`, after torch", {"ours": {"seconds": taken}}


PARTS = (
    last_layer,
    one_row,
    pixels,
    operations,
    probit,
    tokens,
    last_layer_fit,
    all_layers,
    all_layers_fit,
    large,
    dropout,
    ensembles,
    kernel,
)
PARTS = {part.__name__: part for part in (*PARTS, growth, importing)}


def line(work, result):
    """Format a row of the table, with the other runners' times as multiples of ours."""
    ours, others = result["ours"], [(name, timing) for name, timing in result.items() if name not in ("ours", PASS)]
    return {
        "work": work,
        "ms": f"{1000 * ours['seconds']:,.1f}",
        "passes": f"{1 / result[PASS]['ratio']:.2f}" if PASS in result else "",
        "peak MiB (a pass's)": " ".join(
            form.format(result[name]["MiB"])
            for name, form in (("ours", "{:,.0f}"), (PASS, "({:,.0f})"))
            if "MiB" in result.get(name, ())
        ),
        "others": "; ".join(f"{name} {timing['ratio']:,.2f}×, {timing['MiB']:,.0f} MiB" for name, timing in others),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for JSON and trained models")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    options = parser.parse_args()
    if not options.data.is_dir():
        parser.error(f"{options.data} is not a folder. docs/benchmarks/index.md says what belongs in it.")
    options.out.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")  # the labels are random, and the peers are noisy
    machine = torch.cuda.get_device_name(options.device) if options.device.type == "cuda" else options.device
    print(f"torch {torch.__version__} on {machine}, {torch.get_num_threads()} threads\n")
    for part in options.only:
        torch.manual_seed(0)
        with torch.no_grad():
            results = dict(PARTS[part](options))
        if results:
            print_table([line(*pair) for pair in results.items()])
        (options.out / f"speed_{part}.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
