"""Measure how well uncertainty ranks generated answers, beside lm-polygraph, and what it costs.

Run `--only answers` first, then text_peer.py in the peer's own environment, and then the other parts.
"""

import functools
import json
import multiprocessing
import time
import warnings
from dataclasses import replace

import numpy as np
import torch
from racing import with_peak
from shared import print_table, run_parts
from text_answers import answers, laplace
from text_problems import OTHERS, TASKS, batches

import capsa_like
from capsa_like import AbstentionRule, Confidence
from capsa_like._text.generation import uncertainty_of
from capsa_like._tools.metrics import prediction_rejection_ratio as prr

JUDGED, SPLITS, RESAMPLES = 200, 100, 1000


def forms(name, data, cache):
    """Return a task's answers as `generate` gives them with each of its options, and their quality."""
    parts, quality = answers(name, data, cache)
    whole = capsa_like.cat(parts)

    def without(*names):
        scores = {key: score for key, score in whole.scores.items() if key not in names}
        return replace(whole, scores=scores, uncertainty=uncertainty_of(scores))

    gens = {"": without("epistemic", "disagreement"), ", Laplace": without("disagreement")}
    return gens | {", 5 samples": without("epistemic")}, quality.double()


def interval(statistic, rows):
    """Format a statistic with the central 95% of a bootstrap over prompts."""
    draws = torch.randint(rows, (RESAMPLES, rows), generator=torch.Generator().manual_seed(0))
    low, high = np.quantile([statistic(indices) for indices in draws], [0.025, 0.975])
    return f"{statistic(torch.arange(rows)):.2f} ({low:.2f} to {high:.2f})"


def ratio(uncertainty, quality):
    return interval(lambda rows: prr(uncertainty[rows], quality[rows]), len(quality))


def splits(rows):
    return [torch.randperm(rows, generator=torch.Generator().manual_seed(seed)) for seed in range(SPLITS)]


def peer(name, cache):
    saved = json.loads((cache / f"{name}.peer").read_text())
    scores = {key: torch.tensor(values, dtype=torch.float64).nan_to_num() for key, values in saved["scores"].items()}
    return scores, torch.tensor(saved["quality"], dtype=torch.float64)


def ranking(data, cache, out):
    table = {}
    for name in TASKS:
        (gens, quality), (peer_scores, peer_quality) = forms(name, data, cache), peer(name, cache)
        scores, ours = gens[", Laplace"].scores, gens[""].uncertainty
        uncertainties = {key: scores[key] for key in ("nll", "perplexity", "mean_entropy", "epistemic")}
        uncertainties |= {"uncertainty": ours, "uncertainty, 5 samples": gens[", 5 samples"].uncertainty}
        column = {"mean quality": f"{quality.mean():.2f}"} | {
            key: ratio(score, quality) for key, score in uncertainties.items()
        }
        better = scores[max(("nll", "perplexity"), key=lambda key: prr(scores[key], quality))]
        column["uncertainty less the better of nll and perplexity"] = interval(
            lambda rows, a=ours, b=better, q=quality: prr(a[rows], q[rows]) - prr(b[rows], q[rows]), len(quality)
        )
        for key, peer_score in peer_scores.items():
            column[f"lm-polygraph, {key}"] = ratio(peer_score, peer_quality)
        for key, value in column.items():
            table.setdefault(key, {"": key} | dict.fromkeys(TASKS, "–"))[name] = value
    print_table(list(table.values()))
    return table


def others(data, cache, out):
    rows = []
    for name, task in OTHERS.items():
        model, tokenizer = task.load()
        pairs = task.prompts(data, tokenizer)
        encodings = (tokenizer(prompts, padding=True, return_tensors="pt") for prompts in batches(pairs))
        gen = capsa_like.cat(
            capsa_like.generate(model, **inputs, max_new_tokens=task.max_new_tokens) for inputs in encodings
        )
        quality = [
            task.quality(text, reference) for text, (_, reference) in zip(gen.text(tokenizer), pairs, strict=True)
        ]
        uncertainties = {key: gen.scores[key] for key in ("nll", "perplexity")} | {"uncertainty": gen.uncertainty}
        rows.append(
            {"": name} | {key: ratio(score, torch.tensor(quality).double()) for key, score in uncertainties.items()}
        )
    print_table(rows)
    return rows


def confidence(data, cache, out):
    """Measure `Confidence` over splits. The interval resamples prompts, each scored by the fits that left it out."""
    rows = []
    for name in TASKS:
        (gens, quality), (peer_scores, peer_quality) = forms(name, data, cache), peer(name, cache)
        for form, gen in gens.items():
            usable = [key for key in peer_scores if key.startswith("free") or "samples" in form]
            best = max(usable, key=lambda key: prr(peer_scores[key], peer_quality))
            runs, by_split = [], torch.full((SPLITS, len(gen)), torch.nan)
            for number, order in enumerate(splits(len(gen))):
                judged, new = order[:JUDGED], order[JUDGED:]
                predicted = by_split[number, new] = Confidence().fit(gen[judged], quality[judged])(gen[new])
                ratios = [prr(-predicted, quality[new]), prr(gen.uncertainty[new], quality[new])]
                runs.append(
                    [
                        *ratios,
                        prr(peer_scores[best][new], peer_quality[new]),
                        abs(predicted.mean() - quality[new].mean()),
                    ]
                )
            means, pooled = np.mean(runs, 0), -by_split.nanmean(0)
            apart = interval(
                lambda at, a=pooled, q=quality, b=peer_scores[best], r=peer_quality: (
                    prr(a[at], q[at]) - prr(b[at], r[at])
                ),
                len(gen),
            )
            names = ["Confidence", "uncertainty", "peer's best", "|confidence − quality|"]
            rows.append({"": name + form} | {key: f"{value:.3f}" for key, value in zip(names, means, strict=True)})
            rows[-1] |= {"which": best, "less the peer's": apart}
    print_table(rows)
    return rows


def abstention(data, cache, out):
    """Measure abstention with the prompts as a population of known error. Each rule is fitted on 500 draws from it."""
    rows = []
    for name, task in TASKS.items():
        gens, quality = forms(name, data, cache)
        gen, wrong = gens[""], (quality < task.good).double()
        errors = wrong[gen.uncertainty.argsort()].cumsum(0) / torch.arange(1, len(gen) + 1)
        for max_error in (round(float(wrong.mean()) * share, 2) for share in (0.5, 0.7, 0.85)):
            runs = []
            for seed in range(SPLITS):
                drawn = torch.randint(len(gen), (500,), generator=torch.Generator().manual_seed(seed))
                with warnings.catch_warnings(action="ignore", category=capsa_like.CapsaWarning):
                    answered = AbstentionRule(max_error).fit(gen[drawn], wrong[drawn] == 0)(gen)
                runs.append([float(answered.double().mean()), wrong[answered].sum() > max_error * answered.sum()])
            share, broken = np.mean(runs, 0)
            best = (max([-1, *(errors <= max_error).nonzero()[:, 0].tolist()]) + 1) / len(gen)
            rows.append({"": name, "errs on all": f"{wrong.mean():.2f}", "max_error": max_error})
            rows[-1] |= {"broken": round(SPLITS * broken), "answers": f"{share:.2f}", "best threshold": f"{best:.2f}"}
    print_table(rows)
    return rows


def speed(data, cache, out):
    """Time generation on prompts of middling length, as the fastest of three interleaved rounds."""
    rows = []
    for name, task in TASKS.items():
        model, tokenizer = task.load()
        wrapped, pairs = laplace(task, model, tokenizer, data, cache), task.prompts(data, tokenizer)
        for count, beams in ((1, 1), (1, 4), (8, 1)):
            inputs = tokenizer(
                [prompt for prompt, _ in pairs[len(pairs) // 2 :][:count]], padding=True, return_tensors="pt"
            )
            options, times = {**inputs, "max_new_tokens": task.max_new_tokens, "num_beams": beams}, []
            for _ in range(3):
                for candidate in (None, model, wrapped):
                    start = time.perf_counter()
                    gen = model.generate(**options) if candidate is None else capsa_like.generate(candidate, **options)
                    times.append(time.perf_counter() - start)
            bare, ours, with_laplace = np.reshape(times, (3, 3)).min(0)
            apart = (capsa_like.score_text(model, gen.answers, **inputs).log_prob - gen.log_prob).abs().max()
            rows.append({"": name, "rows": count, "beams": beams, "model.generate, s": f"{bare:.2f}"})
            rows[-1] |= {
                "bare": f"{ours / bare:.2f}",
                "Laplace": f"{with_laplace / bare:.2f}",
                "log p off by": f"{apart:.0e}",
            }
    print_table(rows)
    return rows


def _peak(way, tokens, data, cache):
    task = TASKS["t5-small, NTREX"]
    model, tokenizer = task.load()
    candidate = laplace(task, model, tokenizer, data, cache) if way == "Laplace" else model
    options = {**tokenizer("translate English to German: Hello.", return_tensors="pt")}
    write = model.generate if way == "model.generate" else functools.partial(capsa_like.generate, candidate)
    write(**options, max_new_tokens=2)  # The first call reads the weights from their file.
    options |= {"min_new_tokens": tokens, "max_new_tokens": tokens}
    return with_peak(lambda: write(**options), torch.device("cpu"))[1]


def memory(data, cache, out):
    """Measure the peak resident MiB that one answer of t5-small adds, in a new process for each case."""
    rows = []
    for way in ("model.generate", "bare", "Laplace"):
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            short, long = (pool.apply(_peak, (way, tokens, data, cache)) for tokens in (100, 1000))
        rows.append({"": way, "100 tokens": round(short), "1,000 tokens": round(long), "more": round(long - short)})
    print_table(rows)
    return rows


def every_answer(data, cache, out):
    return {name: len(answers(name, data, cache)[1]) for name in TASKS}


if __name__ == "__main__":
    parts = {
        "answers": every_answer,
        "ranking": ranking,
        "others": others,
        "confidence": confidence,
        "text-abstention": abstention,
    }
    run_parts(__doc__, parts | {"text-speed": speed, "text-memory": memory})
