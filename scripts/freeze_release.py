"""Save one of everything that a user can save, with what it gives, for `tests/saved/` to open in later releases.

Run it with the release on the path: `PYTHONPATH=<its checkout>:tests python scripts/freeze_release.py <new .zip>`.
"""

import copy
import functools
import io
import operator
import pickle
import sys
import tempfile
import warnings
import zipfile
from pathlib import Path

import torch
import transformers
from problems import OneBox
from torch import nn

import capsa_like as cl

FIELDS = ("prediction", "logits", "total", "aleatoric", "epistemic", "prediction_std")
OUTPUTS = {"classification": 3, "binary": 1, "multilabel": 2, "regression": 2, "heteroscedastic": 2}
PAIR = functools.partial(torch.chunk, chunks=2, dim=1)
QUICK = {"n_members": 2, "epochs": 2, "init": "trained"}


def network(task):
    last = [nn.Softplus()] * (task == "heteroscedastic")
    return nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Dropout(0.1), nn.Linear(3, OUTPUTS[task]), *last).eval()


def targets(task, x):
    labels = {"classification": x[:, :3].argmax(1), "binary": (x[:, :1] > 0).float(), "multilabel": x[:, :2] > 0}
    return labels.get(task, x[:, : 2 if task == "regression" else 1] + torch.randn(len(x), 1))


def nested(model, **options):
    retrained = cl.BootstrapWrapper(cl.EnsembleWrapper(model, **QUICK), method="retrain", n_members=2)
    return cl.LaplaceWrapper(retrained, **options)


KINDS = {
    "laplace": cl.LaplaceWrapper,
    "all layers": functools.partial(cl.LaplaceWrapper, layers="all"),
    "heads": functools.partial(cl.BootstrapWrapper, n_members=3),
    "influence": functools.partial(cl.BootstrapWrapper, method="influence", n_members=3),
    "dropout": functools.partial(cl.DropoutWrapper, n_samples=4),
    "ensemble": functools.partial(cl.EnsembleWrapper, **QUICK),
    "nested": nested,
}


STAGED = [
    ("classification", "neighbours", {"task": "classification"}),
    ("classification", "class_mix", {"task": "classification"}),
    ("binary", "temperature", {"task": "binary"}),
    ("regression", "noise", {"task": "regression"}),
    ("regression", "auto", {"noise_std": 0.01}),
    ("multilabel", "dispersion", {"task": "count"}),
]


def fields(out):
    return {name: getattr(out, name).detach() for name in (*FIELDS, *getattr(out, "extras", ()))}


def saved(saveable):
    with tempfile.TemporaryDirectory() as folder:
        saveable.save(Path(folder, "file"))
        return Path(folder, "file").read_bytes()


def exported(wrapped, x):
    program, file = wrapped.export(x), io.BytesIO()
    for node in program.graph.nodes:  # A node's metadata names the files of this machine.
        for key in ("stack_trace", "from_node", "nn_module_stack"):
            node.meta.pop(key, None)
    torch.export.save(program, file)
    return file.getvalue()


def cases():
    for task in OUTPUTS:
        yield task, task, {"task": task} | ({"output_fn": PAIR} if task == "heteroscedastic" else {})
    if hasattr(cl, "QuantileLoss"):
        yield "weighted", "classification", {"loss": nn.CrossEntropyLoss(torch.arange(1.0, 4), ignore_index=9)}
        yield "count", "multilabel", {"loss": nn.PoissonNLLLoss()}
        yield "quantile", "regression", {"loss": cl.QuantileLoss([0.1, 0.9])}
        yield "log variance", "heteroscedastic", {"variance": "log", "output_fn": PAIR}


def wrappers(x):
    for name, task, options in cases():
        for kind, wrap in KINDS.items():
            wrapped = wrap(model := network(task), **options).fit(x, targets(task, x))
            entry = {"model": model, "pickle": wrapped, "state_dict": wrapped.state_dict(), "file": saved(wrapped)}
            if (name, kind) in (("classification", "laplace"), ("regression", "heads"), ("binary", "nested")):
                entry["program"] = exported(wrapped, x[:3])
            yield (name, kind), entry | {"out": fields(wrapped(x[:3])), "functions": options.keys() & {"output_fn"}}


def staged(x):
    for task, method, options in STAGED:
        model, held_out = network(task), torch.randn(60, 4)
        wrapped = cl.NoveltyWrapper(cl.CalibrationWrapper(cl.LaplaceWrapper(model, **options), method=method))
        wrapped.fit(x, targets(task, x), validation=(held_out, targets(task, held_out)))
        entry = {"model": model, "pickle": wrapped, "state_dict": wrapped.state_dict(), "file": saved(wrapped)}
        yield (task, method), entry | {"out": fields(wrapped(x[:3])), "functions": set()}


def special(x):
    """Yield the wrappers whose fitted state has parts that no other wrapper's has."""

    def rows(task):
        return (held_out := torch.randn(60, 4)), targets(task, held_out)

    classifier = cl.wrap(network("classification"))
    classifier.fit(rows("classification"), validation=rows("classification"))
    lowrank = cl.LaplaceWrapper(network("regression"), layers="all", curvature="lowrank", task="regression")
    wrappers = {
        "adapted": classifier.adapt(class_shares=[0.7, 0.2, 0.1]),
        "embedding": cl.wrap(network("classification"), task="embedding").fit(x),
        "lowrank": lowrank.fit(rows("regression")),
        "few rows": cl.LaplaceWrapper(network("binary"), task="regression").fit(x[:1], x[:1, :1]),
    }
    for name, wrapped in wrappers.items():
        model = next(part for part in wrapped.modules() if not isinstance(part, cl.Wrapper))
        entry = {"model": model, "pickle": wrapped, "state_dict": wrapped.state_dict(), "file": saved(wrapped)}
        yield (name, ""), entry | {"out": fields(wrapped(x[:3])), "functions": set()}


def intervals(x):
    """Freeze a regression with skewed residuals, with its quantiles and draws, and a rule for each output."""
    model = network("regression")
    parts = [(part, model(part).detach() + torch.empty(200, 2).exponential_()) for part in torch.randn(3, 200, 4)]
    wrapped = cl.wrap(model, task="regression").fit(parts[0], validation=parts[1])
    rule = cl.ConformalRule(by="output", bounds=(-5, None)).fit(wrapped(parts[2][0]), parts[2][1])
    out = wrapped(3 * x[:3])
    return model, saved(wrapped), out, out.quantile([0.1, 0.9]), rule, saved(rule), rule(out)


def detection():
    images = torch.rand(2, 60, 1, 8, 8) * torch.rand(2, 60, 1, 1, 1)
    boxes = torch.tensor([[1.0, 1, 7, 7]]) + 0.3 * torch.randn(2, 60, 1, 4)
    objects = [[{"boxes": box, "labels": [0]} for box in part] for part in boxes]
    wrapped = cl.wrap(OneBox(), task="detection").fit(validation=(images[0], objects[0]))
    rules = [rule.fit(wrapped(images[1]), objects[1]) for rule in (cl.RiskRule(0.3), cl.ConformalRule(0.8))]
    detections = wrapped(new := images[1, :3].clone())
    return wrapped, saved(wrapped), new, detections, [(rule, saved(rule), rule(detections)) for rule in rules]


def replies():
    content = [{"token": token, "logprob": -0.5} for token in ('{"a":', "1", "}")]
    gen = cl.Generation.from_logprobs({"choices": [{"logprobs": {"content": content}, "finish_reason": "length"}]})
    return gen, gen.text(), gen.fields()


def others(x):
    y = targets("classification", x)
    wrapped = cl.LaplaceWrapper(network("classification")).fit(torch.randn_like(x))
    out, new = wrapped(x), wrapped(x + 0.1)
    agreed = out.prediction.argmax(1)
    rules = cl.AbstentionRule(0.3).fit(out, agreed), cl.NoveltyRule(0.3).fit(out), cl.ConformalRule(0.7).fit(out, y)
    rules += (cl.ConformalRule(0.7, by="class", score="adaptive").fit(out, y).update(out, y),)
    monitor = cl.DriftMonitor().fit(out)
    monitor.update(new)
    watched = (copy.deepcopy(monitor), saved(monitor), monitor.update(new), monitor.evidence_)
    datamodel, report = cl.Datamodel(x[:3], x[3]), cl.compare({"Laplace": [wrapped, wrapped]}, (x, y))
    try:
        cl.LaplaceWrapper(wrapped.model, link="none")
    except cl.CapsaError as caught:
        error = caught
    return {
        "result": (new, fields(new)),
        "rules": [(rule, saved(rule), rule(new)) for rule in rules],
        "monitors": [watched],
        "datamodel": (datamodel, saved(datamodel), datamodel(torch.eye(3))),
        "report": (report, {name: dict(row) for name, row in report.items()}),
        "as_model": (wrapped.as_model(), wrapped.as_model()(x[:3])),
        "layer of as_model": (wrapped.as_model()[0], wrapped.model[0](x[:3]).detach()),
        "error": (error, str(error)),
    }


def heads(x):
    """Freeze a model with two heads, as a pickle, a file and a state dict."""
    model, picks = (
        network("classification"),
        {"first": operator.itemgetter((..., 0)), "rest": operator.itemgetter((..., slice(1, None)))},
    )
    wrapped = cl.wrap(model, output_fn=picks, task={"first": "regression", "rest": "classification"})
    wrapped.fit(x, {"first": model(x)[:, 0].detach() + torch.randn(len(x)), "rest": x[:, :2].argmax(1)})
    outs = {name: fields(out) for name, out in wrapped(x[:3]).items()}
    return wrapped, saved(wrapped), wrapped.state_dict(), model, picks, outs


def text():
    sizes = {"vocab_size": 9, "n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 8, "initializer_range": 1.0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    gen = cl.generate(model, torch.randint(1, 9, (60, 3)), max_new_tokens=3, n_samples=1)
    correct = gen.uncertainty < gen.uncertainty.median()
    fitted = cl.Confidence().fit(gen, correct), cl.AbstentionRule(0.3).fit(gen, correct)
    return gen, [(saveable, saved(saveable), saveable(gen)) for saveable in fitted]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    x = torch.randn(60, 4)
    contents = {
        "torch": str(torch.__version__),
        "x": x[:3].clone(),
        "wrappers": dict([*wrappers(x), *staged(x), *special(x)]),
        "intervals": intervals(x),
        "detection": detection(),
        "replies": replies(),
        "text": text(),
        "heads": heads(x),
    } | others(x)
    with zipfile.ZipFile(sys.argv[1], "x", zipfile.ZIP_LZMA) as archive:
        archive.writestr("everything.pickle", pickle.dumps(contents))
