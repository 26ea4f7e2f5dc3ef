"""Compares every wrapper on a device with float64 on the CPU, and prints what a call costs. It needs no network.

Models of the size of ResNet-50 and of BERT, with random weights and rows, so that nothing is downloaded.
"""

import argparse
import copy
import functools
import importlib.metadata
import platform
import sys
import time
import traceback
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ._kernel.output import UncertaintyOutput
from ._wrappers.base import Wrapper
from ._wrappers.laplace import LaplaceWrapper
from ._wrappers.members import BootstrapWrapper, DropoutWrapper, EnsembleWrapper
from ._wrappers.staged import wrap

CLASSES, TRAINING, HELD_OUT, NEW = 4, 40, 40, 4


@dataclass(frozen=True)
class Problem:
    model: nn.Module
    """It ends in `last`, a dropout and `head`."""
    x: Tensor
    y: Tensor


class Bottleneck(nn.Module):
    def __init__(self, given: int, width: int, stride: int):
        super().__init__()
        sizes = (given, width, 1, 1), (width, width, 3, stride), (width, 4 * width, 1, 1)
        first, second, third = (_convolution(*own) for own in sizes)
        self.branch = nn.Sequential(first, nn.ReLU(), second, nn.ReLU(), third)
        self.skip = nn.Identity() if given == 4 * width else _convolution(given, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.skip(x) + 0.2 * self.branch(x)).relu()


def _convolution(given: int, width: int, size: int, stride: int) -> nn.Module:
    convolution = nn.Conv2d(given, width, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width, momentum=None))


class Attention(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.mix, self.out, self.norm = nn.Linear(width, 3 * width), nn.Linear(width, width), nn.LayerNorm(width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.mix(x).unflatten(2, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(query, key, value).transpose(1, 2).flatten(2))
        return self.norm(x + self.feed(x))


class Mean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1) if x.ndim == 3 else x.mean((2, 3))


def resnet(small: bool) -> Problem:
    width, counts = (4, (1, 1)) if small else (64, (3, 4, 6, 3))
    layers, given = [_convolution(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, count in enumerate(counts):
        for block in range(count):
            layers.append(Bottleneck(given, width << stage, 1 + (stage > 0 and block == 0)))
            given = 4 * width << stage
    return _problem(layers, given, torch.randn(TRAINING + HELD_OUT + NEW, 3, *[16 if small else 64] * 2))


def bert(small: bool) -> Problem:
    words, width, depth = (50, 16, 1) if small else (30_000, 768, 12)
    layers = [nn.Embedding(words, width), *(Attention(width) for _ in range(depth))]
    return _problem(layers, width, torch.randint(words, (TRAINING + HELD_OUT + NEW, 8)))


@torch.no_grad()
def _problem(layers: list[nn.Module], width: int, x: Tensor) -> Problem:
    """The labels are drawn from the model, whose logits are scaled to differ between rows."""
    parts: OrderedDict[str, nn.Module] = OrderedDict(trunk=nn.Sequential(*layers, Mean()).requires_grad_(False))
    last, head = nn.Linear(width, 64), nn.Linear(64, CLASSES)
    parts.update(last=last, bend=nn.Tanh(), dropout=nn.Dropout(0.1), head=head)
    model = nn.Sequential(parts)
    features = parts["trunk"](x)  # in train mode, which gives BatchNorm its statistics
    last.weight /= last(features).std(0)[:, None]
    last.bias.sub_(last(features).mean(0))
    head.weight *= 2 / model.eval()(x).std()
    return Problem(model, x, torch.multinomial(model(x).softmax(1), 1)[:, 0])


def _listed(model: Any) -> Wrapper:
    other = copy.deepcopy(model, {id(model.trunk): model.trunk})
    other.head.weight.data *= 0.5
    return EnsembleWrapper([model, other])


WRAPPERS: dict[str, Callable[[nn.Module], Wrapper]] = {
    "wrap": wrap,
    "Laplace": functools.partial(LaplaceWrapper, prior_precision=10),
    "Laplace, 2 layers": functools.partial(LaplaceWrapper, layers="all", curvature="kfac", prior_precision=1000),
    "bootstrap": functools.partial(BootstrapWrapper, prior_precision=10),
    "influence": functools.partial(BootstrapWrapper, method="influence", prior_precision=10),
    "dropout": functools.partial(DropoutWrapper, n_samples=1000),
    "listed ensemble": _listed,
    "trained ensemble": functools.partial(EnsembleWrapper, n_members=2, init="trained", epochs=1, lr=1e-4),
}
TOLERANCES = {"float32": 0.01, "TF32": 0.05, "bfloat16": 0.25, "autocast": 0.25}
_RANDOM = {"dropout": 0.2, "trained ensemble": 1.0}  # each device has its own generator


@contextmanager
def _precision(name: str, device: torch.device) -> Iterator[None]:
    before = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("high" if name == "TF32" else "highest")
    torch.backends.cudnn.allow_tf32 = name != "float32"
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=name == "autocast"):
            yield
    finally:
        torch.set_float32_matmul_precision(before[0])
        torch.backends.cudnn.allow_tf32 = before[1]


def _fitted(name: str, model: nn.Module, problem: Problem) -> tuple[Wrapper, Tensor]:
    """With the new rows, as the model takes them."""
    x, y, like = problem.x, problem.y, next(model.parameters())
    held_out = (x[TRAINING:-NEW], y[TRAINING:-NEW]) if name == "wrap" else None
    wrapped = WRAPPERS[name](model).fit(x[:TRAINING], y[:TRAINING], validation=held_out, progress=False)
    return wrapped, x[-NEW:].to(like.device, like.dtype if x.is_floating_point() else x.dtype)


def _in_float64(problem: Problem) -> dict[str, UncertaintyOutput]:
    """No wrapper varies the trunk, so it runs once."""
    model: Any = copy.deepcopy(problem.model).double()
    features = model.trunk(problem.x.double() if problem.x.is_floating_point() else problem.x)
    model.trunk = nn.Identity()
    fitted = {name: _fitted(name, model, Problem(model, features, problem.y)) for name in WRAPPERS}
    return {name: wrapped(x) for name, (wrapped, x) in fitted.items()}


def _errors(out: UncertaintyOutput, expected: UncertaintyOutput) -> tuple[float, float]:
    """The largest in a probability, and that in `epistemic` as a share of it."""
    own = out.to("cpu").to(torch.float64)
    apart = (own.epistemic - expected.epistemic).abs().sum() / (expected.epistemic.sum() + 1e-4)
    return float((own.prediction - expected.prediction).abs().max()), float(apart)


@torch.no_grad()
def _seconds(call: Callable[[Tensor], Any], x: Tensor) -> float:
    taken = []
    for _ in range(4):
        start = time.perf_counter()
        call(x)
        torch.get_device_module(x.device).synchronize()
        taken.append(time.perf_counter() - start)
    return min(taken)


def _line(name: str, precision: str, model: nn.Module, problem: Problem, expected: UncertaintyOutput) -> str:
    with _precision(precision, next(model.parameters()).device):
        wrapped, x = _fitted(name, model, problem)
        errors = _errors(wrapped(x), expected)
        passes = _seconds(wrapped, x) / _seconds(model, x)
    right = all(error <= TOLERANCES[precision] + _RANDOM.get(name, 0) for error in errors)
    return f"{errors[0]:>12.1e}{errors[1]:>11.1e}{passes:>8.2f}  {'ok' if right else 'FAILED'}"


def check(device: torch.device, precisions: list[str], *, small: bool) -> int:
    """Prints a line for each case, and gives the number that failed."""
    failed = 0
    for build in (resnet, bert):
        torch.manual_seed(0)
        with torch.device("cpu"):
            problem = build(small)
        expected = _in_float64(problem)
        print(f"\n{build.__name__:<30}{'prediction':>12}{'epistemic':>11}{'passes':>8}")
        for precision in precisions:
            model = copy.deepcopy(problem.model).to(device, torch.bfloat16 if precision == "bfloat16" else None)
            for name in WRAPPERS:
                try:
                    line = _line(name, precision, model, problem, expected[name])
                except Exception as error:
                    line = f"\n{''.join(traceback.format_exception(error, limit=-4))}FAILED"
                failed += line.endswith("FAILED")
                print(f"{precision:<10}{name:<20}{line}", flush=True)
    return failed


def main() -> int:
    parser = argparse.ArgumentParser("python -m capsa_like.check", description=__doc__)
    parser.add_argument("--device", default=str(torch.accelerator.current_accelerator(check_available=True) or "cpu"))
    parser.add_argument("--precision", choices=TOLERANCES, nargs="+", default=list(TOLERANCES))
    parser.add_argument("--small", action="store_true", help="tiny models, for a machine with no accelerator")
    options = parser.parse_args()
    try:
        device = torch.zeros(1, device=options.device).device
    except (RuntimeError, AssertionError) as error:
        parser.error(f"torch cannot use the device {options.device!r}: {str(error).splitlines()[0].partition('. ')[0]}")
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine()
    version = next((found.version for found in importlib.metadata.distributions(name="capsa_like")), "(not installed)")
    print(f"capsa_like {version}, torch {torch.__version__}, {device} ({card})")
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        failed = check(device, options.precision, small=options.small)
    print(
        f"\n{failed or 'None'} failed, in {time.perf_counter() - start:.0f} s. Errors are against float64 on the CPU."
    )
    return min(failed, 1)


if __name__ == "__main__":
    sys.exit(main())
