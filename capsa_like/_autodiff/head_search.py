"""Find the last layer: the operations with weights that reach the output without passing through another.

See every operation that applies parameters to features, whether or not it is a linear map on them.

See a model's linear maps as operations, whichever module or function makes them.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .._errors import ModelError, NoFastRule
from .._model.functional_copy import Arrivals, alias, functional_copy, gathered
from .._model.inputs import Inputs
from .._model.operations import WeightTracker, Window, leaves_behind, probe, tensors_in
from .._model.run import Runner, rounding
from .._model.trials import attempt
from .._runtime import budgets
from .._runtime.randomness import generator
from .._runtime.state import stored
from .._runtime.torch_private import tree_map_only

_NOT_AN_OPERAND = tuple | list | str  # as the first argument of `cat` and `einsum` is
_CONVOLUTION = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")
_ARGUMENTS: dict[Any, tuple[str, ...]] = {
    F.linear: ("input", "weight", "bias"),
    torch.addmm: ("bias", "input", "transposed"),
    **dict.fromkeys([torch.matmul, torch.mm, Tensor.matmul, Tensor.mm, Tensor.__matmul__], ("input", "transposed")),
    **dict.fromkeys([F.conv1d, F.conv2d, F.conv3d], _CONVOLUTION),
}


@dataclass(frozen=True)
class LinearCall:
    """z = weight @ a + bias at each position of the result."""

    key: str
    """The names of the parameters that the weight is made from."""
    parameters: frozenset[str]
    """Those of the weight and the bias, less any buffers."""
    input: Tensor
    axis: int
    """The axis of z in the result, counted from the end."""
    weight: Tensor
    """(Z, D)"""
    bias: Tensor | None
    run: Callable[[Tensor], Tensor]
    """The operation, on this input or another."""
    window: Window | None
    """For a convolution that reads more than one position."""

    def features(self) -> Tensor:
        """a at each position, (Q, D), as a copy that later writes to the input do not reach."""
        if self.window is None:
            return by_position(gathered(self.input), self.axis).clone()
        return by_position(self.window.patches(self.input.clone()), -1)


def by_position(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])


class LinearOps(TorchFunctionMode):
    """Hands `on_linear` each product with a weight: a matrix that comes from the module's own tensors alone."""

    def __init__(self, module: nn.Module, on_linear: Callable[[LinearCall], Tensor], keys: Collection[str] = ()):
        """With `keys`, it hands over only those products."""
        super().__init__()
        self._on_linear, self._keys = on_linear, keys
        parameters = dict(module.named_parameters())
        self._parameters = frozenset(parameters)
        self._arrivals = Arrivals(module, parameters)
        self._own = WeightTracker((*parameters.items(), *module.named_buffers()), arrivals=self._arrivals)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _ARGUMENTS and (call := self._linear_call(func, args, kwargs)):
            return self._on_linear(call)
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        first = args[0] if args else None
        if isinstance(result, Tensor) and (self._own.origin(first) is not None or isinstance(first, _NOT_AN_OPERAND)):
            self._own.mark([result], self._own.joint_origin(tensors_in((args, kwargs))))
        return result

    def _linear_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> LinearCall | None:
        names = _ARGUMENTS[func]
        given = dict(zip(names, args, strict=False)) | kwargs
        weight: Any = given.get("weight", given.get("transposed"))
        position = names.index("input")
        if not (sources := self._own.origin(weight)) or position >= len(args) or given.keys() - set(names):
            return None
        key = "+".join(sorted(sources))
        if self._own.origin(args[position]) is not None or (self._keys and key not in self._keys):
            return None
        axis, window = -1, None
        if names is _CONVOLUTION:
            window = None if (whole := Window.of(weight, given)).is_pointwise else whole
            if given.get("groups", 1) != 1 or (window and sources.isdisjoint(self._parameters)):  # a fixed filter
                return None
            axis, weight = 1 - weight.ndim, weight.flatten(1)
        elif weight.ndim != 2:
            return None

        def run(features: Tensor) -> Tensor:
            return func(*args[:position], features, *args[position + 1 :], **kwargs)

        matrix = weight.T if "transposed" in given else weight
        of_bias = self._own.origin(given.get("bias"))
        bias = None if of_bias is None else given["bias"]
        parameters = self._parameters & sources.union(of_bias or ())
        return LinearCall(key, parameters, args[position], axis, matrix, bias, run, window)


_CONTRACTIONS = {
    *("linear", "bilinear", "einsum", "tensordot", "inner", "dot", "matmul", "rmatmul", "mm", "bmm", "mv"),
    *("addmm", "baddbmm", "addmv", "cosine_similarity", "cdist", "pairwise_distance", "multi_head_attention_forward"),
    *("vecdot", "multi_dot", "vdot", "addbmm", "convolution"),
    *(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)),
    *(f"{kind}{end}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for end in ("", "_cell")),
}
_BROADCASTS = {"mul", "rmul", "multiply", "sub", "rsub", "subtract"}  # as in a product or a distance written out
_SUMS = {"add", "radd", "iadd"}
_LIKE_OTHERS = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # only their first operand gives values


@dataclass(frozen=True)
class OtherCall:
    """An operation with weights that is not a `LinearCall`."""

    key: str
    parameters: frozenset[str]
    run: Callable[[Callable[[Tensor], Tensor]], Any]
    """The operation, on a function of each of its features."""


class TakesGradient(Exception):
    """Stops a pass at the point where the model differentiates these tensors, as for forces from an energy."""

    def __init__(self, energies: list[Tensor]):
        self.energies = energies


class WeightOps(LinearOps):
    """Features are what depends on the inputs. All else is a weight, such as a parameter times a constant mask."""

    def __init__(self, module: nn.Module, inputs: Inputs, on_call: Callable[[LinearCall | OtherCall], Any]):
        super().__init__(module, lambda call: self._marked(on_call(call), None))
        self._on_call = on_call
        self._weights = WeightTracker(module.named_parameters(), inputs.tensors, self._arrivals)
        self.added: set[str] = set()
        """The parameters that were added to features."""

    def _marked(self, result: Any, parameters: frozenset[str] | None) -> Any:
        self._weights.mark(tensors_in(result), parameters)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.autograd.grad:
            if not kwargs.get("create_graph"):
                raise ModelError(
                    "The model takes a gradient in its forward without create_graph=True, so the result has no "
                    "derivative in the weights. Pass create_graph=True there in eval mode too, or use EnsembleWrapper."
                )
            raise TakesGradient(tensors_in(args[0]))
        name = getattr(func, "__name__", "").partition(".")[0].strip("_").removeprefix("linalg_")
        operands = tensors_in(args[:1] if name in _LIKE_OTHERS else (args, kwargs))
        sources = list(map(self._weights.origin, operands))
        parameters = frozenset().union(*filter(None, sources))
        if None not in sources:
            return self._marked(super()._run(func, args, kwargs), parameters)
        if name in _SUMS:
            self.added |= parameters
        features = [t for t in operands if self._weights.origin(t) is None and t.is_floating_point()]
        weights = [operand for operand, source in zip(operands, sources, strict=True) if source]
        if not (features and weights and _applies(name, features, weights)):
            self._marked(args[0] if name == "setitem" else (), None)
            return self._marked(super()._run(func, args, kwargs), None)

        def run(change: Callable[[Tensor], Tensor]) -> Any:
            changed = {id(tensor): change(tensor) for tensor in features}
            own, named = tree_map_only(Tensor, lambda tensor: changed.get(id(tensor), tensor), (args, kwargs))
            return func(*own, **named)

        return self._marked(self._on_call(OtherCall("+".join(sorted(parameters)), parameters, run)), None)


def _applies(name: str, features: list[Tensor], weights: list[Tensor]) -> bool:
    matrix = any(map(is_matrix, weights))
    if name in _BROADCASTS:
        return matrix and torch.broadcast_shapes(features[0].shape, weights[0].shape) != features[0].shape
    return name in _CONTRACTIONS and (matrix or len(features) == 1)


def is_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1


OTHER_WRAPPERS = "EnsembleWrapper, and DropoutWrapper on a model with dropout, need no last layer."


@stored("head")
@dataclass(frozen=True)
class Head:
    """One linear map of the last layer. Heads on the same features are parts of one layer."""

    key: str
    use: int
    """Which of the weight's `uses` in a forward pass this is."""
    uses: int
    added_bias: str | None
    """A parameter that the model adds to the result itself."""


@dataclass(frozen=True)
class LastLayerOps:
    heads: list[Head]
    """Those of the last operations that are linear maps on features."""
    others: list[Head]
    parameters: list[str]
    """The weights and biases of both, in the model's order."""
    unusual: list[str]
    """Those that belong to no linear map."""
    output_values: int
    feature_values: int
    """How many values the heads' features hold, where that can be many more than the model itself does. Else 0."""

    def require_linear(self) -> None:
        if self.unusual:
            raise NoFastRule(
                f"The model ends in an operation on {self.unusual[0]!r}, which is not a linear layer, a product with "
                "a matrix or a plain convolution.",
                self.parameters,
            )


@dataclass(frozen=True)
class _Use:
    """What is noted of one operation. It holds none of its values."""

    key: str
    use: int
    parameters: frozenset[str]
    probes: list[Tensor]
    linear: "_Linear | None"


@dataclass(frozen=True)
class _Linear:
    shape: torch.Size
    """The weight's."""
    biased: bool
    patches: bool
    source: object
    """Stands for the input tensor, and `result` for the result."""
    result: object


def find_last_layer(model: nn.Module, runner: Runner, inputs: Inputs) -> LastLayerOps:
    """Of a batch with large activations it takes the first rows, as a graph among those fragments the heap."""
    rows = inputs.rows or 1

    def on_first_rows() -> LastLayerOps | None:
        last_ops, widest = _trace(model, runner, inputs.select(slice(0, 2)))
        if (some := max(2, 2 * budgets.DISCOVERY // widest)) >= rows:
            return None
        last_ops = last_ops if some == 2 else _trace(model, runner, inputs.select(slice(0, some)))[0]
        outputs, features = (values * rows // some for values in (last_ops.output_values, last_ops.feature_values))
        return replace(last_ops, output_values=outputs, feature_values=features)

    found = attempt("run on some of its rows", on_first_rows) if rows > 2 else None
    return found or _trace(model, runner, inputs)[0]


def _trace(model: nn.Module, runner: Runner, inputs: Inputs) -> tuple[LastLayerOps, int]:
    """Also gives the size of the largest result. The graph is read but never run, so it keeps no activations."""
    found: list[_Use] = []
    uses: Counter[str] = Counter()
    parameters: dict[str, Tensor] = {}
    tags = WeakTensorKeyDictionary()

    def differentiable(name: str, tensor: Tensor) -> Tensor:
        if isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.element_size() > 1:
            return parameters.setdefault(name, tensor.detach().requires_grad_())
        return alias(name, tensor)

    def cut(call: LinearCall | OtherCall) -> Any:
        probes: list[Tensor] = []

        def probed(result: Tensor) -> Tensor:
            probes.append(probe(result))
            return result.detach() + probes[-1]

        if isinstance(call, OtherCall):
            result, linear = tree_map_only(Tensor, probed, call.run(Tensor.detach)), None
        else:
            result = probed(call.run(call.input))
            source, own = (tags.setdefault(tensor, object()) for tensor in (call.input, result))
            linear = _Linear(call.weight.shape, call.bias is not None, call.window is not None, source, own)
        found.append(_Use(call.key, uses[call.key], call.parameters, probes, linear))
        uses[call.key] += 1
        return result

    forgetful = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing)
    with torch.inference_mode(False), torch.enable_grad(), forgetful:
        module = functional_copy(model, substitute=differentiable)
        with WeightOps(module, inputs, cut) as ops:
            try:
                output = runner(module, inputs.map(Tensor.detach)).output
            except TakesGradient as stop:
                return _of_a_gradient(stop.energies, found, parameters, inputs), 1
            except RuntimeError as error:
                if "saved tensor hooks" in str(error):  # which torch.func.grad and its kin refuse
                    raise ModelError(
                        "The model takes a gradient with torch.func, which hides its last layer. Use "
                        f"torch.autograd.grad with create_graph=True. {OTHER_WRAPPERS}"
                    ) from error
                raise
    reached = {id(leaf) for leaf in leaves_behind(output)}
    last = [use for use in found if any(id(leaf) in reached for leaf in use.probes)]
    after = {name: tensor for name, tensor in parameters.items() if id(tensor) in reached}
    unusual = {name for name, tensor in after.items() if is_matrix(tensor)}
    unusual = unusual.union(*(use.parameters for use in last if use.linear is None))
    if not last and not unusual and any(".quantized" in type(part).__module__ for part in model.modules()):
        raise ModelError(
            "The model's last layer is quantised, so it has no weights that could vary. Quantise the other layers "
            f"only, and keep the last in floating point. {OTHER_WRAPPERS}"
        )
    if not last and not unusual:
        raise ModelError(
            "The model's output does not depend differentiably on any linear layer, so it has no last layer. "
            f"TorchScript, no_grad or detach in forward hide one. {OTHER_WRAPPERS}"
        )
    heads, others = (
        [Head(use.key, use.use, uses[use.key], None) for use in last if (use.linear is not None) == wanted]
        for wanted in (True, False)
    )
    maps = [use.linear for use in last if use.linear]
    sizes = {linear.shape[0] for linear in maps if not linear.biased}
    if not unusual and (candidates := {name for name, tensor in after.items() if tensor.numel() in sizes}):
        heads = _with_added_biases(model, runner, inputs, heads, candidates)
    names = unusual.union(*(use.parameters for use in (*last, *_adapters(found, maps))))
    if unusual:
        names |= ops.added & after.keys()
    every = (name for name, _ in module.named_parameters() if name in parameters or name in names)
    ordered = [name for name in every if name in names or any(name == head.added_bias for head in heads)]
    feature_values = max((_feature_values(use, output) for use in last), default=0)
    last_ops = LastLayerOps(
        heads, others, ordered, [name for name in ordered if name in unusual], output.numel(), feature_values
    )
    return last_ops, max((leaf.numel() for use in found for leaf in use.probes), default=1)


def _of_a_gradient(
    energies: list[Tensor], found: list[_Use], parameters: dict[str, Tensor], inputs: Inputs
) -> LastLayerOps:
    """The last layer of what is differentiated. It has no fast rule, and a bias does not reach the gradient."""
    reached = {id(leaf) for energy in energies for leaf in leaves_behind(energy)}
    last = {name for use in found if any(id(leaf) in reached for leaf in use.probes) for name in use.parameters}
    names = [name for name, tensor in parameters.items() if name in last and tensor.ndim > 1]
    if not names:
        raise ModelError(f"The model takes the gradient of something that has no last layer. {OTHER_WRAPPERS}")
    return LastLayerOps([], [], names, names, sum(map(Tensor.numel, inputs.tensors)), 0)


def _adapters(found: list[_Use], heads: list[_Linear]) -> list[_Use]:
    """The first halves of low-rank adapters: maps from one head's input straight to another's."""
    sources = {head.source for head in heads}
    return [use for use in found if use.linear and {use.linear.source, use.linear.result} <= sources]


def _feature_values(use: _Use, output: Tensor) -> int:
    if use.linear is None:
        return 0
    (n_preactivations, n_features), results = use.linear.shape, use.probes[0].numel()
    grows = use.linear.patches or output.numel() > results
    return max(results, output.numel()) // n_preactivations * n_features if grows else 0


def _with_added_biases(
    model: nn.Module, runner: Runner, inputs: Inputs, heads: list[Head], candidates: set[str]
) -> list[Head]:
    """A parameter is a map's bias if its gradient is the result's, summed over positions."""
    leaves: dict[Any, Tensor] = {}
    axes: dict[tuple[str, int], int] = {}
    uses: Counter[str] = Counter()
    places = {(head.key, head.use) for head in heads}

    def differentiable(name: str, tensor: Tensor) -> Tensor:
        return leaves.setdefault(name, tensor.detach().requires_grad_()) if name in candidates else alias(name, tensor)

    def cut(call: LinearCall) -> Tensor:
        result, place = call.run(call.input).detach(), (call.key, uses[call.key])
        uses[call.key] += 1
        if place not in places or call.bias is not None:
            return result
        axes[place] = call.axis
        return result + leaves.setdefault(place, probe(result))

    with torch.inference_mode(False), torch.enable_grad():
        module = functional_copy(model, substitute=differentiable)
        with LinearOps(module, cut):
            output = runner(module, inputs.map(Tensor.detach)).output
        source = generator(0, "last layer", device=output.device)
        direction = torch.randn(output.shape, generator=source, device=output.device, dtype=output.dtype)
        found = torch.autograd.grad(output, list(leaves.values()), direction, materialize_grads=True)
    gradients = dict(zip(leaves, found, strict=True))

    def added_bias(place: tuple[str, int]) -> str | None:
        if place not in axes:
            return None
        summed = by_position(gradients[place], axes[place]).sum(0)
        tolerance = max(rounding(model), torch.finfo(summed.dtype).eps ** 0.5) * summed.abs().max()
        alike = (name for name, own in gradients.items() if name in candidates and own.numel() == len(summed))
        return next((name for name in alike if (gradients[name].flatten() - summed).abs().max() < tolerance), None)

    return [replace(head, added_bias=added_bias((head.key, head.use))) for head in heads]
