"""The contract suite: the promises that every wrapper keeps, as checks that you can run on your own."""

import copy
import functools
import io
import tempfile
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.testing import assert_close

from ._core.stage import Bare
from ._errors import CapsaError, CapsaWarning, NotFittedError, WrongTypeError
from ._kernel.output import UncertaintyOutput
from ._model.parameters import placement
from ._runtime.files import digest
from ._runtime.randomness import global_rng_state, seeded_globals
from ._runtime.torch_private import hook_count
from ._wrappers.base import arguments_of, estimator_of
from ._wrappers.loading import load
from ._wrappers.members import EnsembleWrapper
from ._wrappers.nest import is_function
from ._wrappers.sampling import SamplingWrapper

__all__ = ["check_wrapper"]

_FIELDS = ("prediction", "logits", "total", "aleatoric", "epistemic", "prediction_std")


@dataclass(frozen=True)
class _Case:
    """A fresh copy of the example, on which one promise is checked."""

    wrap: Callable[..., Any]
    model: nn.Module
    x: Tensor
    y: Tensor

    def fitted(self, model: nn.Module | None = None) -> Any:
        """Wrap and fit the model. A wrapper with calibration or novelty holds out the last third of the rows."""
        wrapped = self.wrap(self.model if model is None else model)
        if not any(level.stage for level in estimator_of(wrapped).nest.levels.values()):
            return wrapped.fit(self.x, self.y, progress=False)
        cut = 2 * len(self.x) // 3
        return wrapped.fit(self.x[:cut], self.y[:cut], validation=(self.x[cut:], self.y[cut:]), progress=False)


_PROMISES: dict[str, Callable[[_Case], None]] = {}


def check_wrapper(wrap: Callable[..., Any], example: tuple[nn.Module, Tensor, Tensor] | None = None) -> None:
    """Test that a wrapper keeps the promises of the built-in ones, such as leaving the model unchanged.

    Args:
        wrap: a wrapper's class, or a function from a model to a wrapper, such as `partial(Jitter, std=0.3)`.
        example: `(model, x, y)`, for a method that needs its own kind of model or input. It needs 8 or more rows, or 60
            for calibration or novelty. `None` takes a small classifier and a small regression model, on rows of four
            numbers.

    Raises:
        AssertionError: it names each promise that the wrapper breaks.

    Example:
        ```python
        class Jitter(capsa_like.extend.SamplingWrapper):
            def draws(self, model, generator, x):
                for noise in torch.randn(5, x.shape[1], generator=generator, device=x.device):
                    yield model(x + 0.1 * noise.to(x.dtype))

        capsa_like.testing.check_wrapper(Jitter, example=(model, x[:16], y[:16]))
        ```
    """
    if example is not None and not all(isinstance(part, Tensor) for part in example[1:]):
        raise WrongTypeError("example must be (model, x, y) with one tensor each for x and y, such as the token ids.")
    broken: dict[str, Exception] = {}
    device = torch.get_default_device() if example is None else placement(example[0])[0]
    quiet = warnings.catch_warnings(action="ignore", category=CapsaWarning)  # those are about the example
    with seeded_globals(0, device), torch.enable_grad(), quiet:
        for problem in _default_examples() if example is None else [example]:
            _Case(wrap, *copy.deepcopy(problem)).fitted()  # a wrapper that cannot run at all raises its own error
            for promise, check in _PROMISES.items():
                try:
                    check(_Case(wrap, *copy.deepcopy(problem)))
                except Exception as error:  # each is reported below
                    broken.setdefault(promise, error)
    if broken:
        lines = [f"- {name}: {type(error).__name__}: {' '.join(str(error).split())}" for name, error in broken.items()]
        raise AssertionError("The wrapper breaks these promises:\n" + "\n".join(lines)) from next(iter(broken.values()))


def _default_examples() -> Sequence[tuple[nn.Module, Tensor, Tensor]]:
    """Train a small classifier and a small regression model, and return each with its data."""
    x, examples = torch.randn(64, 4), []
    noisy = x @ torch.randn(4, 3) + torch.randn(64, 3)
    for y, loss in ((noisy.argmax(1), F.cross_entropy), (noisy, F.mse_loss)):
        model = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Dropout(0.1), nn.Linear(8, 3))
        optimiser = torch.optim.SGD(model.parameters(), 0.2)
        for _ in range(60):
            loss(model(x), y).backward()
            optimiser.step()
            optimiser.zero_grad()
        examples.append((model.eval(), x, y))
    return examples


def _promise(name: str) -> Callable[[Callable[[_Case], None]], None]:
    """Register the decorated check under the sentence that a failure reports."""
    return functools.partial(_PROMISES.__setitem__, name)


def _require_same(first: UncertaintyOutput, second: UncertaintyOutput, *, exactly: bool = True) -> None:
    for name in (*_FIELDS, *first.extras):
        a, b = getattr(first, name), getattr(second, name)
        rtol, atol = (0, 0) if exactly else (1e-3, 1e-3 if name in first.extras else 1e-5)
        _require(a.shape == b.shape and torch.allclose(a, b, rtol, atol), f"{name} differs.")


def _require(condition: Any, message: str) -> None:
    if not condition:
        raise AssertionError(message)


@_promise("a result's fields add up")
def _(case: _Case) -> None:
    wrapped = case.fitted()
    out = wrapped(case.x)
    _require(len(out) == len(case.x), f"{len(case.x)} rows gave {len(out)}.")
    _require(out.total.isfinite().all() and (out.epistemic >= 0).all(), "Some are negative or not finite.")
    bare = isinstance(estimator_of(wrapped).method, Bare)
    _require(bare or out.epistemic.sum() > 0, "epistemic is 0, so the draws are all the same.")
    assert_close(out.aleatoric + sum(out.components.values()), out.total)


@_promise("the model is never changed")
def _(case: _Case) -> None:
    def state() -> Any:
        modules = [(module.training, sorted(vars(module)), hook_count(module)) for module in case.model.modules()]
        flags = [(parameter.requires_grad, parameter.grad is None) for parameter in case.model.parameters()]
        return digest(case.model.state_dict().values()), modules, flags

    before = state()
    with suppress(NotFittedError):  # which is how a wrapper notices changed weights
        wrapped = case.fitted().train().eval()
        wrapped(case.x)
        wrapped.sample(case.x)
    _require(state() == before, "Its weights, buffers, gradients, mode or hooks differ. Use the copy that is passed.")


@_promise("the inputs are never changed")
def _(case: _Case) -> None:
    before = digest([case.x, case.y])
    case.fitted()(case.x)
    _require(digest([case.x, case.y]) == before, "They differ after a fit and a call.")


@_promise("a call repeats exactly")
def _(case: _Case) -> None:
    wrapped = case.fitted()
    _require_same(wrapped(case.x), wrapped(case.x))


@_promise("a row's result does not depend on its batch")
def _(case: _Case) -> None:
    wrapped = case.fitted()
    out = wrapped(case.x)
    for rows in ([5], [7, 3]):
        _require_same(wrapped(case.x[rows]), out[rows], exactly=False)


@_promise("the seed is the only randomness")
def _(case: _Case) -> None:
    def result_under(seed: int) -> UncertaintyOutput:
        with seeded_globals(seed, case.x.device):
            return case.fitted()(case.x)

    _require_same(result_under(1), result_under(2))


@_promise("the global random generators are left as they were")
def _(case: _Case) -> None:
    before = torch.get_rng_state().tolist(), global_rng_state()
    case.fitted()(case.x)
    _require((torch.get_rng_state().tolist(), global_rng_state()) == before, "Draw from the generator that is passed.")


@_promise("train mode makes no difference")
def _(case: _Case) -> None:
    _require_same(case.fitted(copy.deepcopy(case.model).train())(case.x), case.fitted(case.model.eval())(case.x))


@_promise("a sample is the same function in every call")
def _(case: _Case) -> None:
    wrapped = case.fitted()
    levels = wrapped.sample(case.x).ndim - wrapped(case.x).prediction.ndim
    assert_close(wrapped.sample(case.x[3:5]), wrapped.sample(case.x).narrow(levels, 3, 2), rtol=1e-3, atol=1e-4)


@_promise("a NaN stays in its row")
def _(case: _Case) -> None:
    if case.x.is_floating_point():
        wrapped, corrupted = case.fitted(), case.x.clone()
        corrupted[0] = torch.nan
        out = wrapped(corrupted)
        _require(all(field[0].isnan().all() for field in (out.total, *out.extras.values())), "A NaN row got a number.")
        _require_same(out[1:], wrapped(case.x)[1:], exactly=False)


@_promise("calls from several threads are safe")
def _(case: _Case) -> None:
    wrapped, batches = case.fitted(), case.x.tensor_split(4)
    default_device = torch.get_default_device()  # a new thread does not inherit it

    def call(rows: Tensor) -> UncertaintyOutput:
        with default_device:
            return wrapped(rows)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(call, batches))
    for rows, out in zip(batches, results, strict=True):
        _require_same(out, wrapped(rows), exactly=False)


@_promise("gradients reach an input that requires them, and otherwise no graph is kept")
def _(case: _Case) -> None:
    wrapped = case.fitted()
    out = wrapped(case.x)
    _require(not out.total.requires_grad, "The result holds a graph.")
    with torch.inference_mode():
        _require_same(wrapped(case.x.clone()), out, exactly=False)
    if case.x.is_floating_point():
        out = wrapped(case.x.requires_grad_())
        total = out.total if out.epistemic.any() else out.prediction.square()  # a bare model's may be one constant
        _require(total.requires_grad and torch.autograd.grad(total.sum(), case.x)[0].any(), "None reach the input.")


@_promise("a float64 model has float64 statistics")
def _(case: _Case) -> None:
    out = case.fitted().double()(case.x.double() if case.x.is_floating_point() else case.x)
    _require(out.epistemic.dtype == torch.float64, f"They are {out.epistemic.dtype}.")


@_promise("new weights ask for a new fit")
def _(case: _Case) -> None:
    wrapped = case.fitted()
    next(case.model.parameters()).data.add_(1e-3)
    with suppress(NotFittedError):
        wrapped(case.x)
        raise AssertionError("The call went ahead.")


@_promise("a failed fit leaves the wrapper as it was")
def _(case: _Case) -> None:
    wrapped = case.fitted()
    before = wrapped(case.x)
    with suppress(CapsaError):
        wrapped.fit([(case.x, case.y), (case.x, case.y + torch.inf)], progress=False)
    _require_same(wrapped(case.x), before)


@_promise("copies and state dicts give the same results")
def _(case: _Case) -> None:
    wrapped, rebuilt = case.fitted(), case.wrap(copy.deepcopy(case.model))
    torch.save(wrapped.state_dict(), file := io.BytesIO())
    rebuilt.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    for other in (rebuilt, copy.deepcopy(wrapped)):
        _require_same(other(case.x), wrapped(case.x))


@_promise("it saves and loads")
def _(case: _Case) -> None:
    wrapped = case.fitted()
    functions = {name: value for name, value in arguments_of(wrapped).items() if is_function(value)}
    with tempfile.TemporaryDirectory() as folder:
        wrapped.save(path := Path(folder, "wrapper.safetensors"))
        _require_same(load(path, estimator_of(wrapped).nest.model, **functions)(case.x), wrapped(case.x))


@_promise("it nests")
def _(case: _Case) -> None:
    wrapped = case.fitted()
    if isinstance(wrapped, SamplingWrapper) and wrapped.model is case.model:
        other = copy.deepcopy(case.model)
        next(other.parameters()).data.mul_(1.1)
        out = case.fitted(EnsembleWrapper([case.model, other]))(case.x)
        _require(list(out.components) == ["seeds", wrapped.source], f"Its components are {list(out.components)}.")
