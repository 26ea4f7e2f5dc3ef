"""Compare every wrapper on a device with float64 on the CPU, and print what a call costs.

The models have the sizes of ResNet-50 and of BERT, with random weights and rows, so nothing is downloaded.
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
from einops import rearrange
from torch import Tensor, nn

from ._kernel.output import UncertaintyOutput
from ._wrappers.base import Wrapper
from ._wrappers.laplace import LaplaceWrapper
from ._wrappers.members import BootstrapWrapper, DropoutWrapper, EnsembleWrapper
from ._wrappers.staged import wrap

N_CLASSES = 4
N_TRAINING, N_HELD_OUT, N_TEST = 40, 40, 4
N_ROWS = N_TRAINING + N_HELD_OUT + N_TEST

TOLERANCES = {"float32": 0.01, "TF32": 0.05, "bfloat16": 0.25, "autocast": 0.25}
_SAMPLING_TOLERANCES = {"dropout": 0.2, "trained ensemble": 1.0}  # added, as each device draws other random numbers

WRAPPERS: dict[str, Callable[[nn.Module], Wrapper]] = {
    "wrap": wrap,
    "Laplace": functools.partial(LaplaceWrapper, prior_precision=10),
    "Laplace, 2 layers": functools.partial(LaplaceWrapper, layers="all", curvature="kfac", prior_precision=1000),
    "bootstrap": functools.partial(BootstrapWrapper, prior_precision=10),
    "influence": functools.partial(BootstrapWrapper, method="influence", prior_precision=10),
    "dropout": functools.partial(DropoutWrapper, n_samples=1000),
    "listed ensemble": lambda model: EnsembleWrapper([model, _with_halved_head(model)]),
    "trained ensemble": functools.partial(EnsembleWrapper, n_members=2, init="trained", epochs=1, lr=1e-4),
}


@dataclass(frozen=True)
class Problem:
    """A classifier with a frozen `trunk` and two trainable layers, and its training, held-out and test rows in turn."""

    model: nn.Module
    x: Tensor
    y: Tensor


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
    version = next((dist.version for dist in importlib.metadata.distributions(name="capsa_like")), "(not installed)")
    print(f"capsa_like {version}, torch {torch.__version__}, {device} ({card})")
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        failed = check(device, options.precision, small=options.small)
    seconds = time.perf_counter() - start
    print(f"\n{failed or 'None'} failed, in {seconds:.0f} s. Errors are against float64 on the CPU.")
    return min(failed, 1)


def check(device: torch.device, precisions: list[str], *, small: bool) -> int:
    """Print a line for each model, precision and wrapper, and return the number that failed."""
    failed = 0
    for build in (resnet, bert):
        torch.manual_seed(0)
        with torch.device("cpu"):
            problem = build(small)
        expected = _reference_results(problem)
        print(f"\n{build.__name__:<30}{'prediction':>12}{'epistemic':>11}{'passes':>8}")
        for precision in precisions:
            model = copy.deepcopy(problem.model).to(device, torch.bfloat16 if precision == "bfloat16" else None)
            for name in WRAPPERS:
                try:
                    with _use_precision(precision, device):
                        line = _run_case(name, Problem(model, problem.x, problem.y), expected[name], precision)
                except Exception as error:
                    line = f"\n{''.join(traceback.format_exception(error, limit=-4))}FAILED"
                failed += line.endswith("FAILED")
                print(f"{precision:<10}{name:<20}{line}", flush=True)
    return failed


def _run_case(name: str, problem: Problem, expected: UncertaintyOutput, precision: str) -> str:
    """Report the largest error in a probability, the relative error in `epistemic`, and a call's cost in passes."""
    wrapped, x = _fit(name, problem)
    out = wrapped(x).to("cpu").to(torch.float64)
    prediction_error = float((out.prediction - expected.prediction).abs().max())
    epistemic_error = float((out.epistemic - expected.epistemic).abs().sum() / (expected.epistemic.sum() + 1e-4))
    passes = _best_time(wrapped, x) / _best_time(problem.model, x)
    tolerance = TOLERANCES[precision] + _SAMPLING_TOLERANCES.get(name, 0)
    verdict = "ok" if prediction_error <= tolerance and epistemic_error <= tolerance else "FAILED"
    return f"{prediction_error:>12.1e}{epistemic_error:>11.1e}{passes:>8.2f}  {verdict}"


def _reference_results(problem: Problem) -> dict[str, UncertaintyOutput]:
    """Compute each wrapper's result in float64. No wrapper varies the trunk, so that runs only once."""
    model: Any = copy.deepcopy(problem.model).double()
    features = model.trunk(problem.x.double() if problem.x.is_floating_point() else problem.x)
    model.trunk = nn.Identity()
    fitted = {name: _fit(name, Problem(model, features, problem.y)) for name in WRAPPERS}
    return {name: wrapped(x) for name, (wrapped, x) in fitted.items()}


def _fit(name: str, problem: Problem) -> tuple[Wrapper, Tensor]:
    """Fit the named wrapper, and return it with the test rows, on the model's device and in its dtype."""
    x, y, weight = problem.x, problem.y, next(problem.model.parameters())
    held_out = (x[N_TRAINING:-N_TEST], y[N_TRAINING:-N_TEST]) if name == "wrap" else None
    wrapped = WRAPPERS[name](problem.model).fit(x[:N_TRAINING], y[:N_TRAINING], validation=held_out, progress=False)
    return wrapped, x[-N_TEST:].to(weight.device, weight.dtype if x.is_floating_point() else x.dtype)


def _with_halved_head(model: Any) -> nn.Module:
    member = copy.deepcopy(model, {id(model.trunk): model.trunk})
    member.head.weight.data *= 0.5
    return member


@contextmanager
def _use_precision(name: str, device: torch.device) -> Iterator[None]:
    matmul_precision, allow_tf32 = torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32
    torch.set_float32_matmul_precision("high" if name == "TF32" else "highest")
    torch.backends.cudnn.allow_tf32 = name != "float32"
    try:
        with torch.autocast(device.type, torch.bfloat16, enabled=name == "autocast"):
            yield
    finally:
        torch.set_float32_matmul_precision(matmul_precision)
        torch.backends.cudnn.allow_tf32 = allow_tf32


@torch.no_grad()
def _best_time(call: Callable[[Tensor], Any], x: Tensor) -> float:
    seconds = []
    for _ in range(4):
        start = time.perf_counter()
        call(x)
        torch.get_device_module(x.device).synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds)


def resnet(small: bool) -> Problem:
    width, depths, size = (4, (1, 1), 16) if small else (64, (3, 4, 6, 3), 64)
    layers, channels = [_conv_norm(3, width, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], width
    for stage, depth in enumerate(depths):
        for block in range(depth):
            layers.append(Bottleneck(channels, width * 2**stage, stride=2 if stage > 0 and block == 0 else 1))
            channels = 4 * width * 2**stage
    return _add_head(layers, channels, torch.randn(N_ROWS, 3, size, size))


def bert(small: bool) -> Problem:
    words, width, depth = (50, 16, 1) if small else (30_000, 768, 12)
    layers = [nn.Embedding(words, width), *(TransformerBlock(width) for _ in range(depth))]
    return _add_head(layers, width, torch.randint(words, (N_ROWS, 8)))


@torch.no_grad()
def _add_head(layers: list[nn.Module], width: int, x: Tensor) -> Problem:
    """Finish a classifier, scale it so that its logits differ between rows, and draw the labels from it."""
    trunk = nn.Sequential(*layers, MeanPool()).requires_grad_(False)
    hidden, head = nn.Linear(width, 64), nn.Linear(64, N_CLASSES)
    model = nn.Sequential(OrderedDict(trunk=trunk, hidden=hidden, tanh=nn.Tanh(), dropout=nn.Dropout(0.1), head=head))
    features = trunk(x)  # in train mode, which gives BatchNorm its statistics
    hidden.weight /= hidden(features).std(0)[:, None]
    hidden.bias.sub_(hidden(features).mean(0))
    head.weight *= 2 / model.eval()(x).std()
    return Problem(model, x, torch.multinomial(model(x).softmax(1), 1)[:, 0])


def _conv_norm(channels: int, width: int, kernel: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(channels, width, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(width, momentum=None))


class Bottleneck(nn.Module):
    def __init__(self, channels: int, width: int, stride: int):
        super().__init__()
        reduce, mix = _conv_norm(channels, width, 1), _conv_norm(width, width, 3, stride)
        self.branch = nn.Sequential(reduce, nn.ReLU(), mix, nn.ReLU(), _conv_norm(width, 4 * width, 1))
        self.skip = nn.Identity() if channels == 4 * width else _conv_norm(channels, 4 * width, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.skip(x) + 0.2 * self.branch(x)).relu()


class TransformerBlock(nn.Module):
    def __init__(self, width: int):
        super().__init__()
        self.qkv, self.out, self.norm = nn.Linear(width, 3 * width), nn.Linear(width, width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = rearrange(self.qkv(x), "row token (qkv head d) -> qkv row head token d", qkv=3, head=4)
        attended = F.scaled_dot_product_attention(query, key, value)
        x = x + self.out(rearrange(attended, "row head token d -> row token (head d)"))
        return self.norm(x + self.mlp(x))


class MeanPool(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.mean(1) if x.ndim == 3 else x.mean((2, 3))


if __name__ == "__main__":
    sys.exit(main())
