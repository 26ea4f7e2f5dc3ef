"""Find the last layer: the operations with weights that reach the output without passing through another.

The search watches operations and not modules, so it does not matter how the model is written. It cuts the autograd
graph after each operation that applies weights to features, and adds a probe there: zeros that require a gradient. The
probes that the output still depends on mark the last layer. Its linear maps are its heads, whose Jacobian has a closed
form (the "fast rule").

Shapes: a linear map takes D features to Z pre-activations, at each of Q positions.
"""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from .._errors import ModelError
from .._model.functional_copy import LazyWeights, gather_shards
from .._model.inputs import Inputs
from .._model.operations import ConvWindow, WeightTracker, differentiable_copy, gradient_probe, leaf_ids, tensor_leaves
from .._model.run import Runner, rounding_tolerance
from .._model.trials import try_or_none
from .._runtime import budgets
from .._runtime.randomness import generator
from .._runtime.state import stored
from .._runtime.torch_private import tree_map_only
from .rules import ARGUMENT_NAMES, CONVOLUTIONS, LINEAR_MAPS

OTHER_WRAPPERS = "EnsembleWrapper, and DropoutWrapper on a model with dropout, need no last layer."

_CONTRACTIONS = {
    *("linear", "bilinear", "einsum", "tensordot", "inner", "dot", "matmul", "rmatmul", "mm", "bmm", "mv"),
    *("addmm", "baddbmm", "addmv", "cosine_similarity", "cdist", "pairwise_distance", "multi_head_attention_forward"),
    *("vecdot", "multi_dot", "vdot", "addbmm", "convolution"),
    *(f"conv{kind}{axes}d" for kind in ("", "_transpose") for axes in (1, 2, 3)),
    *(f"{kind}{end}" for kind in ("lstm", "gru", "rnn_tanh", "rnn_relu") for end in ("", "_cell")),
}
_BROADCASTS = {"mul", "rmul", "multiply", "sub", "rsub", "subtract"}  # as in a product or a distance written out
_ADDITIONS = {"add", "radd", "iadd"}
_CONVERSIONS = {"to", "type_as", "view_as", "reshape_as", "expand_as"}  # only their first operand gives values


@stored("head")
@dataclass(frozen=True)
class Head:
    """One operation of the last layer. Linear maps on the same features are parts of one layer."""

    key: str
    """The names of the parameters that its weight is made from, joined by "+"."""
    occurrence: int
    """Which of the weight's uses in a forward pass this is."""
    n_occurrences: int
    added_bias: str | None
    """A parameter that the model adds to the result itself."""


@dataclass(frozen=True)
class LastLayerOps:
    """The result of the search."""

    heads: list[Head]
    """The last operations that are linear maps on features."""
    others: list[Head]
    """The last operations that are not."""
    parameters: list[str]
    """The weights and biases of both, in the model's order."""
    nonlinear_parameters: list[str]
    """The parameters among those that belong to no linear map."""
    output_values: int
    """The number of values in the model's output."""
    feature_values: int
    """The number of values in the heads' features, where that can be many more than the model itself holds. Else 0."""


class _LinearMap(NamedTuple):
    """What the search notes of a `LinearCall`. Bare objects stand for its input and result, to free those."""

    weight_shape: torch.Size
    biased: bool
    has_patches: bool
    input_token: object
    result_token: object


class _Operation(NamedTuple):
    """What the search notes of one operation that applies weights to features."""

    key: str
    use: int
    parameters: frozenset[str]
    probes: list[Tensor]
    linear: _LinearMap | None  # `None` for an `OtherCall`


def find_last_layer(model: nn.Module, runner: Runner, inputs: Inputs) -> LastLayerOps:
    """Find the last layer. If activations are large it runs only the first rows, as their graph fragments the heap."""
    rows = inputs.rows or 1

    def on_first_rows() -> LastLayerOps | None:
        layer, largest_result = _search(model, runner, inputs.select(slice(0, 2)))
        count = max(2, 2 * budgets.HEAD_SEARCH // largest_result)
        if count >= rows:
            return None
        if count > 2:
            layer, _ = _search(model, runner, inputs.select(slice(0, count)))
        outputs, features = layer.output_values * rows // count, layer.feature_values * rows // count
        return replace(layer, output_values=outputs, feature_values=features)

    layer = try_or_none("run on some of its rows", on_first_rows) if rows > 2 else None
    return layer or _search(model, runner, inputs)[0]


def _search(model: nn.Module, runner: Runner, inputs: Inputs) -> tuple[LastLayerOps, int]:
    """Return the last layer on these inputs, and the size of the largest result of an operation with weights."""
    operations: list[_Operation] = []
    uses: Counter[str] = Counter()
    tokens = WeakTensorKeyDictionary()

    def cut_graph(call: LinearCall | OtherCall) -> Any:
        probes: list[Tensor] = []

        def with_probe(result: Tensor) -> Tensor:
            probes.append(gradient_probe(result))
            return result.detach() + probes[-1]

        linear = None
        if isinstance(call, OtherCall):
            result = tree_map_only(Tensor, with_probe, call.run(Tensor.detach))
        else:
            result = with_probe(call.run(call.input))
            ends = (tokens.setdefault(tensor, object()) for tensor in (call.input, result))
            linear = _LinearMap(call.weight.shape, call.bias is not None, call.window is not None, *ends)
        operations.append(_Operation(call.key, uses[call.key], call.parameters, probes, linear))
        uses[call.key] += 1
        return result

    # The graph is read but never run, so it need keep no activations.
    save_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda nothing: nothing)
    with torch.inference_mode(False), torch.enable_grad(), save_nothing:
        module, parameters = differentiable_copy(model, _is_float_parameter)
        with WeightOps(module, inputs, cut_graph) as mode:
            try:
                output = runner(module, inputs.map(Tensor.detach)).output
            except _TakesGradient as stop:
                return _layer_of_energies(stop.energies, operations, parameters, inputs), 1
            except RuntimeError as error:
                if "saved tensor hooks" in str(error):  # which torch.func.grad and its relatives refuse
                    raise ModelError(
                        "The model takes a gradient with torch.func, which hides its last layer. Use "
                        f"torch.autograd.grad with create_graph=True. {OTHER_WRAPPERS}"
                    ) from error
                raise

    reached = leaf_ids(output)
    last = [op for op in operations if not reached.isdisjoint(map(id, op.probes))]
    trailing = {name: tensor for name, tensor in parameters.items() if id(tensor) in reached}  # used after the last cut
    nonlinear = {name for name, tensor in trailing.items() if _is_matrix(tensor)}
    nonlinear.update(*(op.parameters for op in last if op.linear is None))
    if not last and not nonlinear:
        raise _no_last_layer(model)

    heads = [Head(op.key, op.use, uses[op.key], added_bias=None) for op in last if op.linear]
    others = [Head(op.key, op.use, uses[op.key], added_bias=None) for op in last if not op.linear]
    maps = [op.linear for op in last if op.linear]
    # The first half of a low-rank adapter maps one head's input straight to another's, and is part of the layer.
    head_inputs = {linear.input_token for linear in maps}
    adapters = [op for op in operations if op.linear and {op.linear.input_token, op.linear.result_token} <= head_inputs]
    names = nonlinear.union(*(op.parameters for op in last + adapters))
    bias_sizes = {linear.weight_shape[0] for linear in maps if not linear.biased}
    if nonlinear:
        names |= mode.added & trailing.keys()
    elif candidates := {name for name, tensor in trailing.items() if tensor.numel() in bias_sizes}:
        heads = _with_added_biases(model, runner, inputs, heads, candidates)
        names |= {head.added_bias for head in heads if head.added_bias}

    ordered = [name for name, _ in module.named_parameters() if name in names]
    nonlinear_names = [name for name in ordered if name in nonlinear]
    features = max((_feature_values(op, output) for op in last), default=0)
    layer = LastLayerOps(heads, others, ordered, nonlinear_names, output.numel(), features)
    return layer, max((probe.numel() for op in operations for probe in op.probes), default=1)


def _is_float_parameter(name: str, tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.is_floating_point() and tensor.element_size() > 1


def _no_last_layer(model: nn.Module) -> ModelError:
    if any(".quantized" in type(module).__module__ for module in model.modules()):
        return ModelError(
            "The model's last layer is quantised, so it has no weights that could vary. Quantise the other layers "
            f"only, and keep the last in floating point. {OTHER_WRAPPERS}"
        )
    return ModelError(
        "The model's output does not depend differentiably on any linear layer, so it has no last layer. "
        f"TorchScript, no_grad or detach in forward hide one. {OTHER_WRAPPERS}"
    )


def _layer_of_energies(
    energies: list[Tensor], operations: list[_Operation], parameters: dict[str, Tensor], inputs: Inputs
) -> LastLayerOps:
    """Return the last layer of a model whose output is a gradient of `energies`, on which a bias has no effect."""
    reached = leaf_ids(*energies)
    last = {name for op in operations if not reached.isdisjoint(map(id, op.probes)) for name in op.parameters}
    names = [name for name, tensor in parameters.items() if name in last and tensor.ndim > 1]
    if not names:
        raise ModelError(f"The model takes the gradient of something that has no last layer. {OTHER_WRAPPERS}")
    n_forces = sum(map(Tensor.numel, inputs.tensors))
    return LastLayerOps([], [], parameters=names, nonlinear_parameters=names, output_values=n_forces, feature_values=0)


def _feature_values(operation: _Operation, output: Tensor) -> int:
    """Count the values in an operation's features if patches or upsampling multiply them. Otherwise return 0."""
    if operation.linear is None:
        return 0
    n_preactivations, n_features = operation.linear.weight_shape
    results = operation.probes[0].numel()
    if operation.linear.has_patches or output.numel() > results:
        return max(results, output.numel()) // n_preactivations * n_features
    return 0


def _with_added_biases(
    model: nn.Module, runner: Runner, inputs: Inputs, heads: list[Head], candidates: set[str]
) -> list[Head]:
    """Fill in `Head.added_bias`. A parameter is a map's bias if its gradient is the result's, summed over positions."""
    probes: dict[Any, Tensor] = {}
    axes: dict[tuple[str, int], int] = {}
    uses: Counter[str] = Counter()
    head_uses = {(head.key, head.occurrence) for head in heads}

    def cut_graph(call: LinearCall) -> Tensor:
        result, use = call.run(call.input).detach(), (call.key, uses[call.key])
        uses[call.key] += 1
        if use not in head_uses or call.bias is not None:
            return result
        axes[use], probes[use] = call.axis, gradient_probe(result)
        return result + probes[use]

    with torch.inference_mode(False), torch.enable_grad():
        module, parameters = differentiable_copy(model, lambda name, _: name in candidates)
        with LinearOps(module, cut_graph):
            output = runner(module, inputs.map(Tensor.detach)).output
        rng = generator(0, "last layer", device=output.device)
        cotangent = torch.randn(output.shape, generator=rng, device=output.device, dtype=output.dtype)
        leaves = parameters | probes
        values = torch.autograd.grad(output, list(leaves.values()), cotangent, materialize_grads=True)
    gradients: dict[Any, Tensor] = dict(zip(leaves, values, strict=True))

    def added_bias(use: tuple[str, int]) -> str | None:
        if use not in axes:
            return None
        summed = by_position(gradients[use], axes[use]).sum(0)
        tolerance = max(rounding_tolerance(model), torch.finfo(summed.dtype).eps ** 0.5) * summed.abs().max()
        same_size = (name for name, tensor in parameters.items() if tensor.numel() == len(summed))
        return next((name for name in same_size if (gradients[name].flatten() - summed).abs().max() < tolerance), None)

    return [replace(head, added_bias=added_bias((head.key, head.occurrence))) for head in heads]


@dataclass(frozen=True)
class LinearCall:
    """An operation that computes z = weight @ a + bias at each of Q positions."""

    key: str
    """The names of the tensors that the weight is made from, joined by "+"."""
    parameters: frozenset[str]
    """The names of the parameters behind the weight and the bias, without any buffers."""
    input: Tensor
    axis: int
    """The axis of z in the result, counted from the end."""
    weight: Tensor
    """(Z, D)"""
    bias: Tensor | None
    run: Callable[[Tensor], Tensor]
    """Runs the operation, on this input or another."""
    window: ConvWindow | None
    """The window of a convolution that reads more than one position."""

    def features(self) -> Tensor:
        """Return a at each position, (Q, D), as a copy that later writes to the input do not reach."""
        if self.window is None:
            return by_position(gather_shards(self.input), self.axis).clone()
        return by_position(self.window.patches(self.input.clone()), -1)


@dataclass(frozen=True)
class OtherCall:
    """An operation that applies weights to features, and is not a `LinearCall`."""

    key: str
    parameters: frozenset[str]
    run: Callable[[Callable[[Tensor], Tensor]], Any]
    """Runs the operation after applying a function to each of its features."""


class LinearOps(TorchFunctionMode):
    """Lets `on_linear` run each linear map whose weight is made from the module's own tensors alone."""

    def __init__(self, module: nn.Module, on_linear: Callable[[LinearCall], Tensor], keys: Collection[str] = ()):
        """If there are `keys`, only the maps with one of them are passed on."""
        super().__init__()
        self._on_linear, self._keys = on_linear, keys
        parameters = dict(module.named_parameters())
        self._parameters = frozenset(parameters)
        self._lazy = LazyWeights(module, parameters)
        # A tensor is fixed if it is made from parameters and buffers alone. Any other has the origin `None`.
        self._fixed = WeightTracker((*parameters.items(), *module.named_buffers()), lazy_weights=self._lazy)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in LINEAR_MAPS and (call := self._linear_call(func, args, kwargs)):
            return self._on_linear(call)
        return self._run(func, args, kwargs)

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = func(*args, **kwargs)
        first = args[0] if args else None
        # Most operations start with features, which settles it cheaply. `cat` and `einsum` start with no tensor.
        may_be_fixed = self._fixed.origin(first) is not None or isinstance(first, tuple | list | str)
        if may_be_fixed and isinstance(result, Tensor):
            self._fixed.mark([result], self._fixed.joint_origin(tensor_leaves((args, kwargs))))
        return result

    def _linear_call(self, func: Any, args: Any, kwargs: dict[str, Any]) -> LinearCall | None:
        """Describe a call, or return `None` if it is not a plain linear map from features."""
        names = ARGUMENT_NAMES[func]
        arguments = dict(zip(names, args, strict=False)) | kwargs
        weight: Any = arguments.get("weight", arguments.get("matrix"))
        index = names.index("input")
        if not (sources := self._fixed.origin(weight)) or index >= len(args) or arguments.keys() - names:
            return None
        key = "+".join(sorted(sources))
        if self._fixed.origin(args[index]) is not None or (self._keys and key not in self._keys):
            return None
        axis, window = -1, None
        if func in CONVOLUTIONS:
            window = ConvWindow.of(weight, arguments)
            window = None if window.is_pointwise else window
            is_fixed_filter = window is not None and sources.isdisjoint(self._parameters)
            if arguments.get("groups", 1) != 1 or is_fixed_filter:
                return None
            axis, weight = 1 - weight.ndim, weight.flatten(1)
        elif weight.ndim != 2:
            return None

        def run(features: Tensor) -> Tensor:
            return func(*args[:index], features, *args[index + 1 :], **kwargs)

        matrix = weight.T if "matrix" in arguments else weight
        bias_sources = self._fixed.origin(arguments.get("bias"))
        bias = None if bias_sources is None else arguments["bias"]
        parameters = self._parameters & sources.union(bias_sources or ())
        return LinearCall(key, parameters, args[index], axis, matrix, bias, run, window)


class WeightOps(LinearOps):
    """Lets `on_call` run every operation that applies weights to features, whether or not it is a linear map.

    Features are what depends on the inputs. All else is a weight here, such as a parameter times a constant mask.
    """

    def __init__(self, module: nn.Module, inputs: Inputs, on_call: Callable[[LinearCall | OtherCall], Any]):
        super().__init__(module, lambda call: self._mark(on_call(call), None))
        self._on_call = on_call
        self._weights = WeightTracker(module.named_parameters(), inputs.tensors, self._lazy)
        self.added: set[str] = set()
        """The parameters that were added to features."""

    def _mark(self, result: Any, parameters: frozenset[str] | None) -> Any:
        """Note that a result is made from these parameters, or with `None` that it is features, and return it."""
        self._weights.mark(tensor_leaves(result), parameters)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if func is torch.autograd.grad:
            if not kwargs.get("create_graph"):
                raise ModelError(
                    "The model takes a gradient in its forward without create_graph=True, so the result has no "
                    "derivative in the weights. Pass create_graph=True there in eval mode too, or use EnsembleWrapper."
                )
            raise _TakesGradient(tensor_leaves(args[0]))
        name = getattr(func, "__name__", "").partition(".")[0].strip("_").removeprefix("linalg_")
        operands = tensor_leaves(args[:1] if name in _CONVERSIONS else (args, kwargs))
        sources = list(map(self._weights.origin, operands))
        parameters = frozenset().union(*filter(None, sources))
        if None not in sources:
            return self._mark(super()._run(func, args, kwargs), parameters)
        if name in _ADDITIONS:
            self.added |= parameters
        features = [t for t, source in zip(operands, sources, strict=True) if source is None and t.is_floating_point()]
        weights = [t for t, source in zip(operands, sources, strict=True) if source]
        if not (features and weights and _acts_as_layer(name, features, weights)):
            if name == "setitem":
                self._mark(args[0], None)
            return self._mark(super()._run(func, args, kwargs), None)

        def run(change: Callable[[Tensor], Tensor]) -> Any:
            changed = {id(tensor): change(tensor) for tensor in features}
            new_args, new_kwargs = tree_map_only(Tensor, lambda tensor: changed.get(id(tensor), tensor), (args, kwargs))
            return func(*new_args, **new_kwargs)

        return self._mark(self._on_call(OtherCall("+".join(sorted(parameters)), parameters, run)), None)


class _TakesGradient(Exception):
    """Stops a pass at the point where the model differentiates these tensors, as for forces from an energy."""

    def __init__(self, energies: list[Tensor]):
        self.energies = energies


def _acts_as_layer(name: str, features: list[Tensor], weights: list[Tensor]) -> bool:
    """Return whether an operation mixes features with its weights, and does not just scale or shift each one."""
    has_matrix = any(map(_is_matrix, weights))
    if name in _BROADCASTS:
        return has_matrix and torch.broadcast_shapes(features[0].shape, weights[0].shape) != features[0].shape
    return name in _CONTRACTIONS and (has_matrix or len(features) == 1)


def _is_matrix(tensor: Tensor) -> bool:
    return sum(size > 1 for size in tensor.shape) > 1


def by_position(tensor: Tensor, axis: int) -> Tensor:
    """Return a tensor as (positions, the size of `axis`)."""
    return tensor.movedim(axis, -1).reshape(-1, tensor.shape[axis])
