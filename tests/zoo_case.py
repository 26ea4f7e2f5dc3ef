"""One row of the zoo: a model, data drawn from its own likelihood, and the facts that references need."""

from dataclasses import dataclass, field

import torch
from torch import nn

TRAINING_ROWS, NEW_ROWS = 12, 4
ROWS = TRAINING_ROWS + NEW_ROWS
NOISE_STD = 0.5


@dataclass
class Case:
    model: nn.Module
    """What a user passes, in eval mode."""
    inner: nn.Module
    """The same without `torch.compile` or a parallel wrapper. Names below are its own."""
    args: tuple
    kwargs: dict
    targets: torch.Tensor
    new_args: tuple
    new_kwargs: dict
    """With `new_args`, rows that are not in the training data."""
    head: str
    """The name of the last layer's module."""
    dropout: bool
    task: str
    class_dim: int
    shifted: bool
    """Whether position t predicts the label at t + 1."""
    options: dict = field(default_factory=dict)
    """What every wrapper needs to be told."""

    @property
    def head_names(self):
        return [f"{self.head}.{name}" for name, _ in self.inner.get_submodule(self.head).named_parameters()]

    @property
    def dtype(self):
        return next(self.inner.parameters()).dtype

    def batches(self, size=7):
        """The training data, with an uneven last batch."""
        parts = [slice(start, start + size) for start in range(0, len(self.targets), size)]
        if self.kwargs:
            return [{**{k: v[part] for k, v in self.kwargs.items()}, "labels": self.targets[part]} for part in parts]
        return [(*(x[part] for x in self.args), self.targets[part]) for part in parts]

    def on_new(self, function):
        """`function(*new_args, **new_kwargs)`, for a wrapper or one of its methods."""
        return function(*self.new_args, **self.new_kwargs)


def main_output(output):
    if isinstance(output, dict):
        return output["logits"]
    return output[0] if isinstance(output, tuple) else getattr(output, "logits", output)


def case(
    model,
    inputs,
    head=None,
    *,
    task="classification",
    class_dim=-1,
    ignored=None,
    dropout=False,
    shifted=False,
    dtype=None,
    enclose=None,
):
    """Gives `model` generic weights and statistics, and draws its targets.

    `inputs` is a tensor, a tuple or a dict, of `ROWS` rows. `head` defaults to the last item of a `Sequential`, or to
    "head". `ignored` marks the positions whose label is -100.
    """
    args, kwargs = ((), inputs) if isinstance(inputs, dict) else (inputs if type(inputs) is tuple else (inputs,), {})
    _randomise(model, args, kwargs)
    output = model(*args, **kwargs)
    targets = _draw_targets(output, task, class_dim)
    if shifted:
        targets = targets.roll(1, 1)
    if ignored is not None:
        targets = targets.masked_fill(ignored, -100)
    if dtype:
        model, args = model.to(dtype), tuple(x.to(dtype) for x in args)
    options = {} if task == "classification" else {"task": task}
    if task == "regression":
        options["noise_std"] = NOISE_STD
    if main_output(output).ndim > 2 and not hasattr(output, "logits"):
        options["class_dim"] = class_dim

    def rows(part):
        return tuple(x[part] for x in args), {name: x[part] for name, x in kwargs.items()}

    training, new = slice(TRAINING_ROWS), slice(TRAINING_ROWS, None)
    head = head or (str(len(model) - 1) if isinstance(model, nn.Sequential) else "head")
    outer = enclose(model).eval() if enclose else model
    facts = (head, dropout, task, class_dim, shifted, options)
    return Case(outer, model, *rows(training), targets[training], *rows(new), *facts)


@torch.no_grad()
def _randomise(model, args, kwargs):
    """No parameter keeps a special value such as 0 or 1, and running statistics come from the data."""
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * (0.8 * parameter[0].numel() ** -0.5 if parameter.ndim > 1 else 0.2)
    for module in model.modules():
        if isinstance(module, nn.Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx] = 0
    if any(buffer.is_floating_point() for buffer in model.buffers()):
        for _ in range(8):
            model.train()(*args, **kwargs)
    model.eval()


@torch.no_grad()
def _draw_targets(output, task, class_dim):
    mean = main_output(output).detach()
    if task == "classification":
        return (mean - torch.empty_like(mean).exponential_().log()).argmax(class_dim)
    if task in ("binary", "multilabel"):
        return mean.sigmoid().bernoulli()
    return mean + torch.randn_like(mean) * (output[1].sqrt() if task == "heteroscedastic" else NOISE_STD)
