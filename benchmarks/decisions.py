"""Compare the guarantees, set sizes and time of the rules and the drift monitor with MAPIE's and TorchCP's."""

import functools
import warnings
from statistics import mean, median

import torch
import torch.nn.functional as F
from classifiers import Shuffled, cached, mlp
from decisions_peers import mapie_interval, mapie_sets, torchcp_sets
from images import load
from racing import race
from shared import print_table, run_parts, trained
from torch import nn
from transformers import AutoTokenizer
from trust import CPU, labels, loader, uneven
from trust_problems import MINILM, PROBLEMS, table

import capsa_like as cl
from capsa_like._kernel.output import concatenate

IMAGES, TEXT = ("LeNet, MNIST", "CNN, CIFAR-10"), ("MiniLM head, CLINC150", "MiniLM whole, CLINC150")


def results(name, data, cache):
    """Return the result of `wrap`, the bare logits and the labels for each set. `wrap` validates on held-out rows."""

    def computed():
        problem = PROBLEMS[name][0](data, cache, 0)
        wrapped = cl.wrap(problem.model).fit(loader(problem.train), validation=loader(problem.held_out))
        sets = {"held out": problem.held_out, "test": problem.test, "near": problem.near, **problem.corrupted}
        if name in TEXT:
            texts = [text for text, intent in table(data / "clinc150_dev.tsv") if intent == "oos"]
            tokens = AutoTokenizer.from_pretrained(MINILM)(texts, padding=True, return_tensors="pt")
            sets["held-out near"] = [((tokens["input_ids"], tokens["attention_mask"]), torch.zeros(len(texts)))]
        return {
            key: (wrapped.predict(loader(batches)), torch.cat([problem.model(*x) for x, _ in batches]), labels(batches))
            for key, batches in sets.items()
        }

    return cached(cache / f"decisions_{list(PROBLEMS).index(name)}.pt", computed)


def with_out_of_scope(known, unknown):
    y = torch.cat([known[2], torch.full((len(unknown[2]),), cl.OUT_OF_SCOPE)])
    return {"wrap": concatenate([known[0], unknown[0]]), "softmax": torch.cat([known[1], unknown[1]])}, y


def wrong_in(out, y):
    return getattr(out, "logits", out).argmax(1) != y


def percent(values):
    return f"{mean(map(float, values)):.1%}"


@torch.no_grad()
def abstention(data, cache, out):
    warnings.simplefilter("ignore", cl.CapsaWarning)  # Some rules warn that they answer nothing.
    splits, shifted = [], []
    for name in TEXT:
        sets = results(name, data, cache)
        (outs, y), (devs, known) = (
            with_out_of_scope(sets[a], sets[b]) for a, b in (("test", "near"), ("held out", "held-out near"))
        )
        later, now = ((targets == cl.OUT_OF_SCOPE).double().mean() for targets in (y, known))
        weights = torch.where(known == cl.OUT_OF_SCOPE, later / now, (1 - later) / (1 - now))
        for kind, output in outs.items():
            torch.manual_seed(0)
            wrong, halves = wrong_in(output, y), [torch.randperm(len(y)).chunk(2) for _ in range(100)]
            rules = [cl.AbstentionRule(0.05).fit(output[fit], y[fit]) for fit, _ in halves]
            answers = [(rule(output[test]), wrong[test]) for rule, (_, test) in zip(rules, halves, strict=True)]
            errs = [errors[answer].double().mean().nan_to_num() for answer, errors in answers]
            row = {"answers": percent(answer.double().mean() for answer, _ in answers), "errs": percent(errs)}
            exact = (
                cl.AbstentionRule(0.05).fit(output[at], y[at])(output)
                for at in torch.randint(len(y), (100, len(y) // 2))
            )
            row["promises broken"] = sum(int(wrong[answer].double().mean() > 0.05) for answer in exact)
            splits.append({"model": name, "on": kind} | row | {"splits over 5%": sum(int(e > 0.05) for e in errs)})
            row = {"model": name, "on": kind, "best threshold answers": f"{best_share(output, wrong):.1%}"}
            for label, row_weights in {"plain": None, "weights": weights}.items():
                answer = cl.AbstentionRule(0.05).fit(devs[kind], known, weights=row_weights)(output)
                row[f"{label}: answers; errs"] = f"{answer.double().mean():.1%}; {wrong[answer].double().mean():.1%}"
            shifted.append(row)
    print_table(splits)
    print_table(shifted)
    return {"splits": splits, "shifted": shifted}


def best_share(out, wrong):
    """Return the largest share that any threshold answers with at most 5% errors, to within half a percent."""
    answers = (cl.AbstentionRule(answer_share=step / 200).fit(out)(out) for step in range(1, 200))
    return max(
        (float(answered.double().mean()) for answered in answers if wrong[answered].double().mean() <= 0.05), default=0
    )


def covers(sets, y):
    return sets.gather(1, y[:, None])[:, 0].double()


@torch.no_grad()
def sets(data, cache, out):
    summary = []
    for name in (*IMAGES, *TEXT):
        torch.manual_seed(0)
        wrapped, logits, y = results(name, data, cache)["test"]
        runs = {key: [] for key in ("MAPIE", "TorchCP", "ours, bare", "wrap, allow_empty", "wrap")}
        gap = 0.0
        for fit, test in (torch.randperm(len(y)).chunk(2) for _ in range(20)):
            bare = cl.ConformalRule(allow_empty=True).fit(logits[fit], y[fit])
            peers = {"MAPIE": mapie_sets, "TorchCP": torchcp_sets}
            peers = {key: peer(logits[fit], y[fit], logits[test]) for key, peer in peers.items()}
            gap = max(
                gap,
                *(abs(threshold + torch.tensor(-bare.threshold_).expm1().item()) for threshold, _ in peers.values()),
            )
            by_method = {key: peer_sets for key, (_, peer_sets) in peers.items()} | {"ours, bare": bare(logits[test])}
            for key, empty in (("wrap, allow_empty", True), ("wrap", False)):
                by_method[key] = cl.ConformalRule(allow_empty=empty).fit(wrapped[fit], y[fit])(wrapped[test])
            for key, predicted_sets in by_method.items():
                runs[key].append(
                    torch.stack([predicted_sets.double().sum(1).mean(), covers(predicted_sets, y[test]).mean()])
                )
        cells = {key: "{:.3f}; {:.3f}".format(*torch.stack(values).mean(0)) for key, values in runs.items()}
        summary.append({"size; coverage": name} | cells | {"thresholds differ by": f"{gap:.0e}"})
    print_table(summary)
    model, (x, y) = regressor(cache), uneven(1, 1000)[:2]
    ours = cl.ConformalRule().fit(model(x), y).threshold_
    print(f"Half the width of a regression's interval: {ours:.6f}, and MAPIE's {mapie_interval(model(x), y):.6f}\n")
    return summary


def regressor(cache):
    recipe = {"seed": 0, "epochs": 40, "lr": 3e-3, "cache": cache / "decisions_uneven.pt"}
    return trained(lambda: mlp(5, 64, 64, 1), Shuffled(uneven(0, 4000)[:2], 64), F.mse_loss, **recipe)


def faint_digits(data, start, stop):
    """Return noisy digits in frames of three times their area, with their strokes as the foreground mask."""
    images = F.pad(load(data / "mnist_train.npz", stop)[0][start:], [10] * 4)
    noise = torch.randn(images.shape, generator=torch.Generator().manual_seed(start))
    return images + noise, (images > 0.5).float()


@torch.no_grad()
def rare(data, cache, out):
    torch.manual_seed(0)
    wrapped, logits, y = results(IMAGES[1], data, cache)["test"]
    chances, runs = torch.where(y == 3, 0.02 / (y == 3).sum(), 0.98 / (y != 3).sum()), []
    for fit, test in (torch.randperm(len(y)).chunk(2) for _ in range(100)):
        fit, test = fit[chances[fit].multinomial(2000, replacement=True)], test[y[test] == 3]
        by_rule = [cl.ConformalRule(by=by).fit(wrapped[fit], y[fit])(wrapped[test]) for by in (None, "class")]
        by_rule.append(torchcp_sets(logits[fit], y[fit], logits[test], by_class=True)[1])
        runs.append(torch.stack([predicted_sets[:, 3].double().mean() for predicted_sets in by_rule]))
    metrics = dict(zip(("2% class", "by class", "TorchCP by class"), torch.stack(runs).mean(0).tolist(), strict=True))

    def segmenter():
        return nn.Sequential(
            nn.Conv2d(1, 8, 5, padding=2), nn.ReLU(), nn.Conv2d(8, 8, 5, padding=2), nn.ReLU(), nn.Conv2d(8, 1, 1)
        )

    train, held_out, (x, y) = (faint_digits(data, *ends) for ends in ((0, 1000), (1000, 1200), (1200, 2200)))
    recipe = {"seed": 0, "epochs": 5, "lr": 3e-3, "cache": cache / "decisions_segmenter.pt"}
    model = trained(segmenter, Shuffled(train, 32), F.binary_cross_entropy_with_logits, **recipe)
    masks, runs = cl.wrap(model).fit(*train, validation=held_out).predict(x), []
    for order in (torch.randperm(len(y)) for _ in range(10)):
        fit, test = order[:200], order[200:]
        by_rule = [cl.ConformalRule(by=by).fit(masks[fit], y[fit])(masks[test])[..., 1] for by in ("overall", None)]
        marked = cl.RiskRule(0.1).fit(masks[fit], y[fit])(masks[test])
        missed = ((y[test] * ~marked).sum((1, 2, 3)) / y[test].sum((1, 2, 3))).mean()
        runs.append(
            torch.stack(
                [*(predicted_sets[y[test] == 1].float().mean() for predicted_sets in by_rule), missed, y.mean()]
            )
        )
    names = "foreground, overall", "foreground, default", "RiskRule misses", "share of foreground"
    metrics |= dict(zip(names, torch.stack(runs).mean(0).tolist(), strict=True))
    print_table([{name: f"{value:.3f}" for name, value in metrics.items()}])
    return metrics


@torch.no_grad()
def updates(data, cache, out):
    """Measure coverage with and without `update` on 5,000 rows that come singly. The noise triples after 1,000."""
    wrapped = cl.wrap(regressor(cache)).fit(*uneven(0, 4000)[:2], validation=uneven(1, 1000)[:2])
    (x, y), (stream, targets, std) = uneven(2, 500)[:2], uneven(3, 5000)
    targets[1000:] += 8**0.5 * std[1000:, None] * torch.randn(4000, 1, generator=torch.Generator().manual_seed(0))
    result, summary = wrapped(stream), []
    for updated in (False, True):
        rule, hits = cl.ConformalRule(0.9).fit(wrapped(x), y), []
        for row in range(len(stream)):
            lower, upper = rule(row_result := result[row : row + 1])
            hits.append(bool(lower <= targets[row] <= upper))
            if updated:
                rule.update(row_result, targets[row : row + 1])
        summary.append({"update": updated, "coverage": f"{mean(hits):.3f}", "last 3,000": f"{mean(hits[2000:]):.3f}"})
    print_table(summary)
    return summary


@torch.no_grad()
def reuse(data, cache, out):
    """Measure the rules' guarantees when the same 200 held-out rows serve both `wrap` and the rules."""
    warnings.simplefilter("ignore", cl.CapsaWarning)
    torch.manual_seed(0)
    slopes, summary = 0.7 * torch.randn(20, 5), []

    def classes(seed, rows):
        x = torch.randn(rows, 20, generator=(source := torch.Generator().manual_seed(seed)))
        return x, (x @ slopes).softmax(1).multinomial(1, generator=source)[:, 0]

    recipe = {"seed": 0, "epochs": 20, "lr": 3e-3, "cache": cache / "decisions_classes.pt"}
    classifier = trained(lambda: mlp(20, 64, 64, 5), Shuffled(classes(0, 1000), 64), F.cross_entropy, **recipe)
    for name, model, rows, tolerance in (
        ("classifier", classifier, classes, None),
        ("regression", regressor(cache), uneven, 0.7),
    ):
        runs, (new, truth) = {"other rows": [], "the same rows": []}, rows(1, 4000)[:2]
        for seed in range(2, 62):
            held_out = {"other rows": rows(100 + seed, 200)[:2], "the same rows": rows(seed, 200)[:2]}
            wrapped = cl.wrap(model).fit(
                *rows(0, 4000 if tolerance else 1000)[:2], validation=held_out["the same rows"]
            )
            later = wrapped(new)
            wrong = ((later.prediction - truth).abs() > tolerance)[:, 0] if tolerance else wrong_in(later, truth)
            for key, (x, y) in held_out.items():
                region = cl.ConformalRule(allow_empty=True).fit(known := wrapped(x), y)(later)
                inside = (region[0] <= truth) & (truth <= region[1]) if tolerance else covers(region, truth)
                answer = cl.AbstentionRule(0.2, tolerance=tolerance).fit(known, y)(later)
                rates = inside, cl.NoveltyRule().fit(known)(later), wrong[answer].double().mean() > 0.2
                runs[key].append([float(rate.double().mean()) for rate in rates])
        summary.append(
            {"model": name}
            | {key: "{:.3f}; {:.3f}; {:.2f}".format(*torch.tensor(values).mean(0)) for key, values in runs.items()}
        )
    print_table(summary)
    return summary


def drawn(out, rows):
    return out[torch.randint(len(out), (rows,))]


@torch.no_grad()
def drift(data, cache, out):
    """Measure false alarms and delays. Rows are resampled, so held-out rows and unchanged streams match."""
    summary = []
    for name in (*IMAGES, *TEXT):
        torch.manual_seed(0)
        outs = {key: outputs[0] for key, outputs in results(name, data, cache).items()}
        in_distribution, row = outs["test"], {"model": name}
        monitors = (cl.DriftMonitor(0.01, seed=seed).fit(drawn(in_distribution, 1000)) for seed in range(500))
        if name in IMAGES:
            row["false alarms in 500"] = sum(monitor.update(drawn(in_distribution, 20000)) for monitor in monitors)
        mixed = concatenate([drawn(in_distribution, 4000), drawn(outs["near"], 2000)])
        changes = {key: outs[key] for key in ("dimmed", "blurred", "× 255") if key in outs} | {"a third new": mixed}
        for key, changed in changes.items():
            delays = []
            for seed in range(41):
                monitor = cl.DriftMonitor(0.01, seed=seed).fit(drawn(in_distribution, 1000))
                alarmed = not monitor.update(drawn(in_distribution, 2000)) and monitor.update(drawn(changed, 5000))
                delays.append(monitor.alarmed_at_ - 1999 if alarmed else float("inf"))
            row[key] = median(delays)
        summary.append(dict.fromkeys(summary[0] if summary else (), "") | row)
        cl.plot_drift(monitor).figure.savefig(out / f"drift_{len(summary)}.png")
    print_table(summary)
    return summary


def windows(rows):
    """Return windows of 24 past and 12 future steps of a stationary AR(1) series with a coefficient of 0.9."""
    values = [0.0]
    for shock in torch.randn(rows + 135).tolist():
        values.append(0.9 * values[-1] + 0.436 * shock)
    steps = torch.tensor(values[100:]).unfold(0, 36, 1)[:rows]
    return steps[:, :24].clone(), steps[:, 24:].clone()


@torch.no_grad()
def series(data, cache, out):
    """Run 100 monitors on streams of 20,000 overlapping windows, each with a new held-out series.

    To save time, ten monitors share a stream. Their seeds differ, so thinning keeps other rows of it for each.
    """
    torch.manual_seed(0)
    past, validation, summary = windows(2000), windows(300), []
    recipe = {"seed": 0, "epochs": 10, "lr": 3e-3, "cache": cache / "decisions_forecaster.pt"}
    model = trained(lambda: mlp(24, 32, 12), Shuffled(past, 64), F.mse_loss, **recipe)
    wrapped = cl.wrap(model).fit(*past, validation=validation)
    torch.manual_seed(1)
    alarms, delays = {300: 0, 1500: 0}, {300: [], 1500: []}
    for seed in range(100):
        held_out = wrapped(windows(1500)[0])
        if seed % 10 == 0:
            stream = concatenate([wrapped(batch) for batch in windows(20000)[0].split(1000)])
            shifted = wrapped(windows(1500)[0] + 6)
        for rows in alarms:
            monitor = cl.DriftMonitor(0.01, seed=seed).fit(held_out[:rows])
            alarms[rows] += monitor.update(stream)
            delays[rows].append(monitor.alarmed_at_ + 1 if monitor.reset().update(shifted) else float("inf"))
    for rows, count in alarms.items():
        summary.append(
            {"held-out rows": rows, "false alarms in 100": count, "rows to find a shift": median(delays[rows])}
        )
    print_table(summary)
    return summary


def class_mix(data, cache, out):
    """Measure the median rows until an alarm, when the shares of the classes change after 1,000 unchanged rows."""

    def logits(rows, shares):
        y = shares.multinomial(rows, replacement=True)
        return 8 * F.one_hot(y, len(shares)) + torch.randn(rows, len(shares))

    torch.manual_seed(0)
    summary = []
    for classes, held_out in ((2, 1000), (10, 1000), (100, 10000), (1000, 2000)):
        even, first = torch.ones(classes), torch.arange(classes) == 0
        changes = {
            "vanishes": (even, even * ~first),
            "appears": (even * ~first, even),
            "doubles": (even, even + first),
            "half of all vanish": (even, even * (torch.arange(classes) % 2)),
        }
        row = {"classes": classes, "held-out rows": held_out}
        for name, (before, after) in changes.items():
            delays = []
            for seed in range(5):
                monitor = cl.DriftMonitor(0.01, seed=seed).fit(logits(held_out, before))
                alarmed = not monitor.update(logits(1000, before))
                alarmed = alarmed and any(monitor.update(logits(2000, after)) for _ in range(5))
                delays.append(monitor.alarmed_at_ - 999 if alarmed else float("inf"))
            row[name] = median(delays)
        summary.append(row)
    print_table(summary)
    return summary


@torch.no_grad()
def speed(data, cache, out):
    problem = PROBLEMS[IMAGES[0]][0](data, cache, 0)
    wrapped = cl.wrap(problem.model).fit(loader(problem.train), validation=loader(problem.held_out))
    known, y, x = wrapped.predict(loader(problem.test)), labels(problem.test), problem.test[0][0][0][:1]
    rules = cl.AbstentionRule(0.05), cl.NoveltyRule(), cl.ConformalRule()
    calls = {"wrap": functools.partial(wrapped, x), "bare model": functools.partial(problem.model, x)}
    calls |= {type(rule).__name__: functools.partial(rule.fit(known, y), wrapped(x)) for rule in rules}
    monitor, rows = cl.DriftMonitor(1e-9).fit(known), [drawn(known, 1) for _ in range(100_000)]
    calls["DriftMonitor"] = lambda: monitor.update(rows.pop())
    timings = race(calls, CPU, duration=5)
    assert monitor.alarmed_at_ is None, "after an alarm, an update does less"
    print_table(
        [
            {"one row": name, "µs": f"{1e6 * timing['seconds']:.0f}", "÷ wrap": f"{timing['ratio']:.2f}"}
            for name, timing in timings.items()
        ]
    )
    return timings


if __name__ == "__main__":
    parts = abstention, sets, rare, updates, reuse, drift, series, class_mix, speed
    run_parts(__doc__, {part.__name__: part for part in parts})
