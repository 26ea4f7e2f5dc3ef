"""Compare `wrap` and the rules with their peers, on models and data that took no part in choosing our constants."""

import re
import warnings
from collections import defaultdict
from statistics import geometric_mean, mean

import matplotlib.pyplot as plt
import torch
from held_out_problems import CLASSIFIERS, REGRESSIONS, write_regression_tables
from shared import print_table, run_parts
from tables import METHODS, print_rounded, run_intervals
from trust import (
    averaged,
    detection_figures,
    detector_row,
    evaluate_logits,
    evaluation_sets,
    features_of,
    labels,
    loader,
    share_above,
)
from trust_peers import detectors, multi_layer_mahalanobis, temperature, temperature_and_biases

import capsa_like as cl

NOVELTY, N_RULES = "wrap's novelty", 200


def pooled(output, mask):
    """Average a block's output over its pixels, or over the tokens that are not padding."""
    if output.dim() == 4:
        return output.mean((2, 3))
    if output.dim() == 2:
        return output
    weights = torch.ones(output.shape[:2]) if mask is None else mask
    return (output * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)


def layer_features(problem, pattern, batches):
    """Return the last layer's inputs, and the pooled outputs of each block whose name matches the pattern."""
    blocks = [module for name, module in problem.model.named_modules() if re.fullmatch(pattern, name)]
    outputs, last, by_batch = [], [], []
    hooks = [block.register_forward_hook(lambda _, inputs, output: outputs.append(output)) for block in blocks]
    for x, y in batches:
        last.append(features_of(problem, {"batch": [(x, y)]})["batch"])
        by_batch.append([pooled(output, mask=x[1] if len(x) > 1 else None) for output in outputs])
        outputs.clear()
    for hook in hooks:
        hook.remove()
    return torch.cat(last), [torch.cat(block) for block in zip(*by_batch, strict=True)]


def guarantees(out, y, max_error):
    """Measure conformal sets on random halves of the test rows, and abstention with all of them as the population."""
    torch.manual_seed(0)
    wrong, runs = out.prediction.argmax(1) != y, []
    for _ in range(N_RULES):
        calibration, test = torch.randperm(len(y)).chunk(2)
        sets = cl.ConformalRule(0.9).fit(out[calibration], y[calibration])(out[test])
        drawn = torch.randint(len(y), (500,))
        with warnings.catch_warnings(action="ignore", category=cl.CapsaWarning):  # A rule may answer nothing.
            answered = cl.AbstentionRule(max_error).fit(out[drawn], y[drawn])(out)
        run = {
            "coverage": sets.gather(1, y[test, None]),
            "set size": sets.sum(1),
            "answered": answered,
            "over the limit": wrong[answered].sum() > max_error * answered.sum(),
        }
        runs.append({key: float(values.double().mean()) for key, values in run.items()})
    return {"max_error": max_error} | averaged(runs)


def measured(problem, pattern):
    """Measure one problem. Without training rows, `wrap` and the detectors are fitted on the held-out rows."""
    sets, head, y = evaluation_sets(problem), problem.head, labels(problem.test)
    train = [loader(problem.train)] if problem.train else []
    wrapped = cl.wrap(problem.model).fit(*train, validation=loader(problem.held_out))
    outs = {name: wrapped.predict(loader(batches)) for name, batches in sets.items()}

    last, blocks = {}, {}
    for name, batches in (sets | {"held out": problem.held_out, "train": problem.train}).items():
        if batches:
            last[name], blocks[name] = layer_features(problem, pattern, batches)
    logits, held_out = head(last["test"]), (head(last["held out"]), labels(problem.held_out))
    metrics = {
        "bare": evaluate_logits(logits, y),
        "temperature": evaluate_logits(logits / temperature(*held_out), y),
        "with biases": evaluate_logits(temperature_and_biases(*held_out)(logits), y),
        "wrap": cl.evaluate(outs["test"], y),
    }
    figures = {key: {name: metrics[name][key] for name in metrics} for key in ("accuracy", "nll", "aurc")}

    reference, classes = "train" if train else "held out", labels(problem.train or problem.held_out)
    scorers = detectors(head, last[reference], classes)
    scores = {name: {key: scorer(last[key]) for key in sets} for name, scorer in scorers.items()}
    multi_layer = multi_layer_mahalanobis(blocks[reference], classes)
    scores["multi-layer Mahalanobis"] = {key: multi_layer(blocks[key]) for key in sets}
    scores[NOVELTY] = {key: outs[key].novelty for key in sets}

    figures["method"], figures["above 3"] = wrapped.method_, share_above(outs["test"].novelty, 3)
    figures["rules"] = guarantees(outs["test"], y, max_error=(1 - figures["accuracy"]["bare"]) / 2)
    return figures | detection_figures(problem, scores)


def print_calibration(results):
    print_rounded([{"accuracy": name} | row["accuracy"] | {"method": row["method"]} for name, row in results.items()])
    for metric in ("nll", "aurc"):
        ratios = {
            name: {key: value / row[metric]["temperature"] for key, value in row[metric].items()}
            for name, row in results.items()
        }
        columns = next(iter(ratios.values()))
        ratios["geometric mean"] = {key: geometric_mean(row[key] for row in ratios.values()) for key in columns}
        print_rounded([{metric: name} | row for name, row in ratios.items()])


def detection_tables(results):
    """Return the mean over a problem's OOD sets or corruptions, for each measure, problem and detector."""
    tables = defaultdict(lambda: defaultdict(dict))
    for problem, row in results.items():
        for detector, aurocs in row["auroc"].items():
            measures = {
                "near OOD, AUROC": [aurocs["near"]],
                "far OOD, AUROC": [value for key, value in aurocs.items() if key != "near"],
                "corrupted images flagged": list(row["flagged"][detector].values()),
            }
            for measure, values in measures.items():
                if values:
                    tables[measure][problem][detector] = mean(values)
    return tables


def print_detection(results):
    print_table([detector_row(name, results.values()) for name in next(iter(results.values()))["auroc"]])
    for measure, table in detection_tables(results).items():
        print_rounded([{measure: problem} | row for problem, row in table.items()])
    flagged = {problem: row["flagged"][NOVELTY] for problem, row in results.items()}
    print_rounded([{"flagged by novelty": problem} | shares for problem, shares in flagged.items() if shares])


def plot_detection(results, path):
    """Plot each detector on each problem, and mark the peer with the best mean of near and far AUROC."""
    tables, problems = detection_tables(results), list(results)
    peers = [name for name in results[problems[0]]["auroc"] if name != NOVELTY]
    best = max(peers, key=lambda name: float(detector_row(name, results.values())["mean"]))
    groups = (
        ("other detectors", [name for name in peers if name != best], {"color": "0.7", "s": 18}),
        (best, [best], {"color": "tab:orange", "marker": "D", "s": 40}),
        (NOVELTY, [NOVELTY], {"color": "tab:blue", "marker": "|", "s": 260, "linewidth": 3}),
    )
    figure, panels = plt.subplots(1, len(tables), figsize=(10, 3.4), sharey=True, layout="constrained")
    for panel, (measure, table) in zip(panels, tables.items(), strict=True):
        for label, names, style in groups:
            points = [(row[name], problems.index(problem)) for problem, row in table.items() for name in names]
            panel.scatter(*zip(*points, strict=True), label=label, zorder=2, **style)
        panel.set(title=measure, yticks=range(len(problems)), yticklabels=problems, ylim=(len(problems) - 0.5, -0.5))
        panel.grid(axis="y", color="0.92")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path, dpi=110)


@torch.no_grad()
def classifiers(data, cache, out):
    results = {
        name: averaged([measured(make(data, cache, seed), pattern) for seed in range(n_seeds)])
        for name, (make, n_seeds, pattern) in CLASSIFIERS.items()
    }
    print_calibration(results)
    print_detection(results)
    plot_detection(results, out / "held-out.png")
    print_rounded([{"rules": name, "above 3": row["above 3"]} | row["rules"] for name, row in results.items()])
    return results


@torch.no_grad()
def regressions(data, cache, out):
    write_regression_tables(data, cache)
    methods = {name: fit for name, fit in METHODS.items() if name != "Gaussian process"}
    results = run_intervals(cache, cache, out, REGRESSIONS, methods)
    coverages = [
        {"coverage": table} | {name: 1 - misses["below"] - misses["above"] for name, misses in result.items()}
        for table, result in results.items()
    ]
    print_rounded(coverages)
    return results


if __name__ == "__main__":
    run_parts(__doc__, {"held_out_classifiers": classifiers, "held_out_tables": regressions})
