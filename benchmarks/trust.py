"""Compare `wrap` with a temperature and pytorch-ood on calibration, novelty, uneven noise and cost."""

import functools
import time
from collections import defaultdict
from statistics import geometric_mean, mean

import torch
import torch.nn.functional as F
from classifiers import Shuffled, cached, mlp
from racing import race, with_peak
from regressors import regressors
from shared import print_table, run_parts, trained
from sklearn.metrics import roc_auc_score
from speed_models import bert, resnet
from trust_peers import detectors, temperature
from trust_problems import PROBLEMS

import capsa_like as cl

CPU = torch.device("cpu")


def loader(batches):
    return [(*x, y) for x, y in batches]


def labels(batches):
    return torch.cat([y for _, y in batches])


def auroc(in_scores, ood_scores):
    return roc_auc_score([0] * len(in_scores) + [1] * len(ood_scores), torch.cat([in_scores, ood_scores]).double())


def features_of(problem, sets):
    """Return the inputs of the model's last layer, for each set."""
    features, inputs = {}, []
    hook = problem.head.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0]))
    for name, batches in sets.items():
        for x, _ in batches:
            problem.model(*x)
        features[name] = torch.cat(inputs)
        inputs.clear()
    hook.remove()
    return features


def evaluation_sets(problem):
    return {"test": problem.test, "near": problem.near, **problem.far, **problem.corrupted}


def evaluate_logits(logits, y):
    return cl.evaluate(cl.decompose(logits.expand(2, -1, -1)), y)


def share_above(scores, threshold):
    return float((scores > threshold).double().mean())


def detection_figures(problem, scores):
    """Return each detector's AUROCs, and the share of corrupted rows that it flags at 5% false alarms."""
    figures = {"auroc": {}, "flagged": {}}
    for name, by_set in scores.items():
        test = by_set["test"]
        figures["auroc"][name] = {key: auroc(test, by_set[key]) for key in ("near", *problem.far)}
        figures["flagged"][name] = {key: share_above(by_set[key], test.quantile(0.95)) for key in problem.corrupted}
    return figures


def measured(problem, cache):
    """Measure one problem. The peers and plain Laplace run on the head's features, as they would in the whole model."""
    sets = evaluation_sets(problem)
    fitting_sets = {"train": problem.train, "held out": problem.held_out}
    features = cached(cache, lambda: features_of(problem, sets | fitting_sets))
    head, y, test = problem.head, labels(problem.train), labels(problem.test)
    wrapped = cl.wrap(problem.model).fit(loader(problem.train), validation=loader(problem.held_out))
    outs = {name: wrapped.predict(loader(batches)) for name, batches in sets.items()}
    laplace = cl.LaplaceWrapper(head).fit(features["train"], y)
    scaled = head(features["test"]) / temperature(head(features["held out"]), labels(problem.held_out))
    results = {"wrap": outs["test"], "Laplace": laplace(features["test"])}
    baseline = evaluate_logits(scaled, test)
    figures = {"accuracy": baseline["accuracy"], "method": wrapped.method_}
    for name, out in results.items():
        figures |= {f"{key}, {name}": cl.evaluate(out, test)[key] / baseline[key] for key in ("nll", "aurc")}
    scorers = detectors(head, features["train"], y) | {"Laplace's epistemic": lambda rows: laplace(rows).epistemic}
    scores = {name: {key: scorer(features[key]) for key in sets} for name, scorer in scorers.items()}
    scores |= {f"wrap's {name}": {key: getattr(outs[key], name) for key in sets} for name in ("epistemic", "novelty")}
    figures["above 3"] = share_above(outs["test"].novelty, 3)
    no_validation = cl.wrap(problem.model).fit(loader(problem.train)).predict(loader(problem.test))
    figures["above 3, no validation"] = share_above(no_validation.novelty, 3)
    return figures | detection_figures(problem, scores)


def averaged(runs):
    if isinstance(runs[0], dict):
        return {key: averaged([run[key] for run in runs]) for key in runs[0]}
    return ", ".join(dict.fromkeys(runs)) if isinstance(runs[0], str) else mean(runs)


@torch.no_grad()
def classifiers(data, cache, out):
    results = {}
    for number, (name, (make, seeds)) in enumerate(PROBLEMS.items()):
        runs = [measured(make(data, cache, seed), cache / f"trust_sets_{number}_{seed}.pt") for seed in range(seeds)]
        results[name] = averaged(runs)
    ratios = [f"{key}, {name}" for key in ("nll", "aurc") for name in ("Laplace", "wrap")]
    rows = [
        {"model": name, "accuracy": f"{figures['accuracy']:.3f}", "method": figures["method"]}
        | {key: f"{figures[key]:.3f}" for key in (*ratios, "above 3", "above 3, no validation")}
        | {f"near, {key}": f"{figures['auroc'][key]['near']:.3f}" for key in figures["auroc"] if "'s" in key}
        for name, figures in results.items()
    ]
    overall = {key: f"{geometric_mean(figures[key] for figures in results.values()):.3f}" for key in ratios}
    print_table([*rows, dict.fromkeys(rows[0], "") | {"model": "geometric mean"} | overall])
    print_table([detector_row(name, results.values()) for name in next(iter(results.values()))["auroc"]])
    return results


def detector_row(name, models):
    """Return a detector's mean AUROCs over the models, and the least share of each corruption that it flags."""
    near = [figures["auroc"][name]["near"] for figures in models]
    far = [value for figures in models for key, value in figures["auroc"][name].items() if key != "near"]
    flagged = defaultdict(list)
    for key, share in (pair for figures in models for pair in figures["flagged"][name].items()):
        flagged[key].append(share)
    aurocs = {"near": mean(near), "far": mean(far), "worst far": min(far), "mean": (mean(near) + mean(far)) / 2}
    worst = {key: f"{min(shares):.0%}" for key, shares in flagged.items()}
    return {"score": name} | {key: f"{value:.3f}" for key, value in aurocs.items()} | worst


def uneven(seed, rows):
    """Return inputs, targets and the noise's deviation, which grows tenfold along one of five inputs."""
    source = torch.Generator().manual_seed(seed)
    x = 4 * torch.rand(rows, 5, generator=source) - 2
    std = 0.1 * 10 ** ((x[:, :1] + 2) / 4)
    return x, (2 * x[:, :1]).sin() + x[:, 1:2] * x[:, 2:3] / 2 + std * torch.randn(rows, 1, generator=source), std[:, 0]


@torch.no_grad()
def noise(data, cache, out):
    results = {"uneven": [], "uci": defaultdict(list)}
    for seed in range(3):
        x, y, std = uneven(seed, 13000)
        train, held_out, (x, y, std) = (
            (x[:4000], y[:4000]),
            (x[4000:5000], y[4000:5000]),
            (x[5000:], y[5000:], std[5000:]),
        )
        recipe = {"seed": seed, "epochs": 40, "lr": 3e-3, "cache": cache / f"uneven_{seed}.pt"}
        model = trained(lambda: mlp(5, 64, 64, 1), Shuffled(train, 64), F.mse_loss, **recipe)
        figures = {}
        for name, make in {"Laplace": cl.LaplaceWrapper, "wrap": cl.wrap}.items():
            result = make(model).fit(*train, validation=held_out)(x)
            quarters = ((y - result.prediction).abs() <= 1.645 * result.total.sqrt())[std.argsort()].view(4, -1)
            quietest, *_, noisiest = quarters.double().mean(1).tolist()
            figures[name] = {"quietest": quietest, "noisiest": noisiest, "nll": cl.evaluate(result, y)["nll"]}
        results["uneven"].append(figures)
        for name, regime, model, train, (x, y) in regressors(data, cache, seed):
            half = min(1000, len(x) // 2)
            fits = (make(model).fit(*train, validation=(x[:half], y[:half])) for make in (cl.LaplaceWrapper, cl.wrap))
            before, after = (cl.evaluate(fit(x[half:]), y[half:])["nll"] for fit in fits)
            results["uci"][name].append({"regime": regime, "change": after - before})
    means = averaged(results["uneven"]).items()
    print_table([{"wrapper": name} | {key: f"{value:.3f}" for key, value in row.items()} for name, row in means])
    rows = []
    for name, runs in results["uci"].items():
        changes = defaultdict(list)
        for run in runs:
            changes[run["regime"]].append(run["change"])
        rows.append({"NLL, wrap − Laplace": name} | {key: f"{mean(values):+.3f}" for key, values in changes.items()})
    print_table(rows)
    return results


@torch.no_grad()
def speed(data, cache, out):
    """Time calls against the bare model, with calibration by neighbours, which costs the most."""
    results = []
    for name, (model, x, _), rows in (
        ("ResNet-18", resnet(18, 224, 400, CPU), 16),
        ("MiniLM", bert("MiniLM", 3000, CPU), 32),
    ):
        y, cut = torch.arange(len(x)) % 3, 3 * len(x) // 4
        staged = cl.NoveltyWrapper(cl.CalibrationWrapper(cl.LaplaceWrapper(model), method="neighbours"))
        staged.fit(x[:cut], y[:cut], validation=(x[cut:], y[cut:]), batch_size=32)
        calls = {"bare": model, "Laplace": cl.LaplaceWrapper(model).fit(x[:64], y[:64]), "wrap": staged}
        times = race({key: functools.partial(call, x[:rows]) for key, call in calls.items()}, CPU, duration=30)
        results.append(
            {"model": name, "rows": rows} | {key: f"{times[key]['ratio']:.2f}" for key in ("Laplace", "wrap")}
        )
    print_table(results)
    return results


@torch.no_grad()
def size(data, cache, out):
    """Measure time, memory and saved size on a linear head, so that all of the cost is the library's."""
    results = []
    for rows, width, classes in ((15_000, 384, 150), (150_000, 384, 150), (50_000, 2048, 1000)):
        torch.manual_seed(0)
        head, y = torch.nn.Linear(width, classes), torch.randint(classes, (rows + 3000,))
        head.weight.normal_(std=3 / width**0.5)
        x = head.weight[y] + torch.randn(len(y), width)
        row = {"rows": f"{rows:,}", "features": width, "classes": classes}
        staged = cl.NoveltyWrapper(cl.CalibrationWrapper(cl.LaplaceWrapper(head), method="neighbours"))
        for name, wrapped in {"Laplace": cl.LaplaceWrapper(head), "wrap": staged}.items():
            start = time.perf_counter()
            fit = functools.partial(wrapped.fit, x[:rows], y[:rows], validation=(x[rows:], y[rows:]))
            peak, seconds = with_peak(fit, CPU)[1], time.perf_counter() - start
            call = race({name: functools.partial(wrapped, x[:128])}, CPU, duration=1)[name]["seconds"]
            state = wrapped.get_extra_state().numel() / 2**20
            row[name] = f"{seconds:.0f} s, {peak:.0f} MiB; {state:.1f} MiB; {1000 * call:.0f} ms"
        results.append(row)
    print_table(results)
    return results


if __name__ == "__main__":
    run_parts(__doc__, {"classifiers": classifiers, "noise": noise, "speed": speed, "size": size})
