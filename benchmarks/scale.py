"""Measure peak memory and time on a wide head, pretrained models and ten times the rows, in a process for each case.

The data is random, which affects neither. The pretrained models need `transformers`, and are downloaded by name.
"""

import argparse
import json
import resource
import subprocess
import sys
import time

import torch
from shared import print_table
from torch import nn
from torch.utils.data import DataLoader, Dataset

from capsa_like import BootstrapWrapper, CapsaError, DropoutWrapper, LaplaceWrapper

TOKENS = 64
PRETRAINED = {  # the class that loads it, the rows of the fit, and those of the call
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": ("AutoModelForSequenceClassification", 128, 2),
    "dslim/bert-base-NER": ("AutoModelForTokenClassification", 128, 2),
    "microsoft/resnet-50": ("AutoModelForImageClassification", 128, 2),
    "distilbert/distilgpt2": ("AutoModelForCausalLM", 128, 1),
}


def timed(function):
    start = time.perf_counter()
    result = function()
    return result, time.perf_counter() - start


def measure(wrapped, data, call):
    """Return the seconds for `fit`, unless there is no data, and for one call."""
    fit = None if data is None else timed(lambda: wrapped.fit(data, progress=False))[1]
    out, seconds = timed(lambda: call(wrapped))
    if not (out.total.isfinite().all() and out.epistemic.mean() > 0):
        raise RuntimeError(f"The result is not usable: {out}")
    return {"fit": fit, "call": seconds}


def head(curvature):
    model, x = nn.Linear(512, 1000), torch.randn(2048 + 256, 512)
    y = torch.multinomial(model(x[:2048]).softmax(-1), 1)[:, 0]
    return measure(LaplaceWrapper(model, curvature=curvature), (x[:2048], y), lambda wrapped: wrapped(x[2048:]))


def pretrained(name, wrapper):
    import transformers

    kind, rows, called = PRETRAINED[name]
    model = getattr(transformers, kind).from_pretrained(name)
    config, images = model.config, "Image" in kind
    if images:
        inputs = {"pixel_values": torch.randn(rows, 3, 224, 224)}
    else:
        inputs = {"input_ids": torch.randint(1000, config.vocab_size, (rows, TOKENS))}
    shape = (rows, TOKENS) if "Token" in kind else (rows,)
    labels = inputs["input_ids"] if "Causal" in kind else torch.randint(config.num_labels, shape)
    few = {key: value[:called] for key, value in inputs.items()}
    if wrapper == "dropout":
        return measure(DropoutWrapper(model, p=0.1 if images else None), None, lambda wrapped: wrapped(**few))
    wrapped = {"Laplace": LaplaceWrapper, "bootstrap": BootstrapWrapper}[wrapper](model)
    return measure(wrapped, {**inputs, "labels": labels}, lambda wrapped: wrapped(**few))


class Stream:
    """An iterable of batches that are generated as they are read, and are the same in every pass."""

    def __init__(self, model, rows):
        self.model, self.rows = model, rows

    def __iter__(self):
        source = torch.Generator().manual_seed(0)
        for _ in range(self.rows // 250):
            x = torch.randn(250, 784, generator=source)
            yield x, torch.multinomial(self.model(x).softmax(-1), 1, generator=source)[:, 0]


def stream(layers, rows):
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
    x = torch.randn(32, 784)
    return measure(
        LaplaceWrapper(model, layers=layers, curvature="kfac"), Stream(model, rows), lambda wrapped: wrapped(x)
    )


class GeneratedExamples(Dataset):
    """A data set whose examples are generated as they are read, so that it takes no memory."""

    def __init__(self, model, rows):
        self.model, self.rows = model, rows

    def __len__(self):
        return self.rows

    def __getitems__(self, indices):
        source = torch.Generator().manual_seed(indices[0])
        x = torch.randn(len(indices), 784, generator=source)
        with torch.no_grad():
            return x, torch.multinomial(self.model(x).softmax(-1), 1, generator=source)[:, 0]


def bootstrap(options, rows):
    model = nn.Sequential(nn.Linear(784, 84), nn.ReLU(), nn.Linear(84, 10))
    model[2].weight.data *= 20  # This makes it as confident as a trained classifier.
    x, data = torch.randn(32, 784), DataLoader(GeneratedExamples(model, rows), 250, collate_fn=lambda batch: batch)
    return measure(BootstrapWrapper(model, **options), data, lambda wrapped: wrapped(x))


CASES = {"head": head, "pretrained": pretrained, "stream": stream, "bootstrap": bootstrap}


def run_here(kind, *arguments):
    torch.manual_seed(0)
    start = time.perf_counter()
    try:
        result = CASES[kind](*arguments)
    except CapsaError as error:
        result = {"refusal": str(error), "fit": time.perf_counter() - start}
    unit = 1 if sys.platform == "darwin" else 1024
    print(json.dumps(result | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30}))


def run_apart(*case):
    done = subprocess.run([sys.executable, __file__, "--case", json.dumps(case)], capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"The case {case} failed:\n{done.stderr}")
    return json.loads(done.stdout.splitlines()[-1])


def cells(result):
    seconds = {f"{step}, s": "–" if result.get(step) is None else f"{result[step]:.2f}" for step in ("fit", "call")}
    return seconds | {"peak, GiB": f"{result['peak']:.2f}"}


def head_table(_):
    print("A 512→1000 head, fitted on 2,048 rows and called on 256. The target is under 2 GiB.\n")
    print_table([{"curvature": name or "default", **cells(run_apart("head", name))} for name in (None, "diagonal")])


def pretrained_table(options):
    print(f"Rows are {TOKENS} tokens or 224×224 pixels. The target is under 4 GiB.\n")
    table = []
    for name, (_, rows, called) in PRETRAINED.items():
        for wrapper in options.wrappers if name in options.models else []:
            result = run_apart("pretrained", name, wrapper)
            sizes = {"rows fitted": "–" if wrapper == "dropout" else rows, "rows called": called}
            table.append({"model": name, "wrapper": wrapper, **sizes, **cells(result), "": result.get("refusal", "")})
    print_table(table)


def stream_table(options):
    print("A 784-256-256-10 MLP. The target for ten times the rows is the same peak, and at most 11 times the time.\n")
    growth_table("stream", {layers: layers for layers in options.layers}, options.rows)


def bootstrap_table(_):
    print("A 784-84-10 MLP, with the default number of members.\n")
    influence = {"method": "influence"}
    methods = {"head": {}, "influence": influence, "influence, all layers": influence | {"layers": "all"}}
    growth_table("bootstrap", methods, 60_000)
    for name, options in list(methods.items())[:2]:
        result = run_apart("bootstrap", options | {"max_memory_gib": 0.75 if name == "head" else 0.2}, 600_000)
        print(f"{name}, after {result['fit']:.2f} s and at {result['peak']:.2f} GiB: {result['refusal']}\n")


def growth_table(kind, cases, fewer):
    table = []
    for name, case in cases.items():
        results = {rows: run_apart(kind, case, rows) for rows in (fewer, 10 * fewer)}
        for rows, result in results.items():
            ratios = {f"{key}, relative": f"{result[key] / results[fewer][key]:.2f}" for key in ("fit", "peak")}
            table.append({"case": name, "rows": f"{rows:,}", **cells(result), **ratios})
    print_table(table)


TABLES = {"head": head_table, "pretrained": pretrained_table, "stream": stream_table, "bootstrap": bootstrap_table}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=TABLES, nargs="+", default=list(TABLES))
    parser.add_argument("--models", choices=PRETRAINED, nargs="+", default=list(PRETRAINED), metavar="NAME")
    wrappers = ["Laplace", "dropout", "bootstrap"]
    parser.add_argument("--wrappers", choices=wrappers, nargs="+", default=wrappers[:2])
    parser.add_argument("--layers", choices=["last", "all"], nargs="+", default=["last", "all"])
    parser.add_argument("--rows", type=int, default=50_000, help="the shorter stream's")
    parser.add_argument("--case", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.case:
        return run_here(*options.case)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    for name in options.only:
        print(f"## {name}\n")
        TABLES[name](options)


if __name__ == "__main__":
    main()
