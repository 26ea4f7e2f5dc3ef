"""Define the rows of the compatibility benchmark: every model of the zoo, and an MLP under each form of data."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from zoo import ZOO, after_head  # noqa: E402
from zoo_models import Net  # noqa: E402


def loader(make, rows, size=7, shuffle=False):
    """Return a `DataLoader` whose batches are `make(indices)`."""
    return DataLoader(range(rows), size, shuffle=shuffle, collate_fn=make)


@dataclass(frozen=True)
class Row:
    build: Callable
    """A function that returns a new `Case` with the training data in its plain form."""
    form: Callable | None = None
    """A function from the plain case to the case and the data that a library receives."""
    size: int = 7

    def problem(self):
        """Return (case, data). `None` as the data lets each library batch the case's rows in its own way."""
        return self.form(self.build()) if self.form else (self.build(), None)

    def equivalents(self):
        """Return the rows that hold the same information as this one, and so must give the same posterior."""
        if self.form:
            return {"the plain form": replace(self, form=None)}
        same = {"other batch sizes": replace(self, size=4)}
        if (self.build().targets == -100).any():
            same["extra rows of ignored labels"] = replace(self, build=lambda: _padded(self.build()))
        return same


def _padded(case):
    args = tuple(map(torch.cat, zip(case.args, case.new_args, strict=True)))
    kwargs = {name: torch.cat([x, case.new_kwargs[name]]) for name, x in case.kwargs.items()}
    extra = len((*args, *kwargs.values())[0]) - len(case.targets)
    targets = torch.cat([case.targets, torch.full_like(case.targets[:extra], -100)])
    return replace(case, args=args, kwargs=kwargs, targets=targets)


def _batches(make, **options):
    def form(case):
        return case, loader(lambda rows: make(case.args[0][rows], case.targets[rows]), len(case.targets), **options)

    return form


def _targets(convert):
    return _batches(lambda x, y: (x, convert(y)))


def _enclosed(forward, inputs=lambda x: ((x,), {}), make=lambda x, y: (x, y)):
    """Return a form that calls the model inside `forward(net, ...)`, which takes `inputs(x)`."""

    def form(case):
        model, data = Net(forward, inner=case.model).eval(), _batches(make)(case)[1]
        (args, kwargs), (new_args, new_kwargs) = inputs(case.args[0]), inputs(case.new_args[0])
        changes = {"args": args, "kwargs": kwargs, "new_args": new_args, "new_kwargs": new_kwargs}
        return replace(case, model=model, inner=model, head=f"inner.{case.head}", **changes), data

    return form


def _keywords(make):
    return _enclosed(lambda net, features: net.inner(features), lambda x: ((), {"features": x}), make)


def _encoding(x, y):
    from transformers import BatchEncoding

    return BatchEncoding({"features": x, "labels": y})


def _generator(case):
    return case, (batch for batch in case.batches())


def _one_output(function):
    def build():
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return after_head(function, outputs=1, task="regression")

    return build


_TWO_INPUTS = _enclosed(
    lambda net, first, second: net.inner(torch.cat([first, second], 1)),
    lambda x: (x.chunk(2, 1), {}),
    lambda x, y: (*x.chunk(2, 1), y),
)
MODELS = {name: Row(build) for name, build in ZOO.items()}
FORMS = {
    "batch [x, y]": Row(ZOO["mlp"], _batches(lambda x, y: [x, y])),
    "batch (x1, x2, y)": Row(ZOO["mlp"], _TWO_INPUTS),
    "batch ({...}, y)": Row(ZOO["mlp"], _keywords(lambda x, y: ({"features": x}, y))),
    "batch {..., labels}": Row(ZOO["mlp"], _keywords(lambda x, y: {"features": x, "labels": y})),
    "BatchEncoding": Row(ZOO["mlp"], _keywords(_encoding)),
    "shuffled loader": Row(ZOO["mlp"], _batches(lambda x, y: (x, y), shuffle=True)),
    "batches of one": Row(ZOO["mlp"], _batches(lambda x, y: (x, y), size=1)),
    "one-shot generator": Row(ZOO["mlp"], _generator),
    "NumPy batches": Row(ZOO["mlp"], _batches(lambda x, y: (x.numpy(), y.numpy()))),
    "float64 inputs": Row(ZOO["mlp"], _batches(lambda x, y: (x.double(), y))),
    "tuple output": Row(ZOO["mlp"], _enclosed(lambda net, x: (net.inner(x), x))),
    "dict output": Row(ZOO["mlp"], _enclosed(lambda net, x: {"logits": net.inner(x)})),
    "output (B, 1), targets (B,)": Row(_one_output(lambda _, z: z), _targets(lambda y: y[:, 0])),
    "output (B,), targets (B, 1)": Row(_one_output(lambda _, z: z[:, 0]), _targets(lambda y: y[:, None])),
    "int32 labels": Row(ZOO["mlp"], _targets(torch.Tensor.int)),
    "uint8 labels": Row(ZOO["mlp"], _targets(torch.Tensor.byte)),
    "float labels": Row(ZOO["mlp"], _targets(torch.Tensor.float)),
    "labels (B, 1)": Row(ZOO["mlp"], _targets(lambda y: y[:, None])),
    "one-hot labels": Row(ZOO["mlp"], _targets(lambda y: F.one_hot(y, 3).float())),
    "soft labels": Row(ZOO["mlp"], _targets(lambda y: 0.7 * F.one_hot(y, 3) + 0.1)),
    "boolean labels": Row(ZOO["multilabel"], _targets(torch.Tensor.bool)),
}
