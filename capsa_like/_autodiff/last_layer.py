"""What the methods that vary the last layer's weights share: one pass over the data, and one per call.

A uniform sample of the positions that a pass over the data linearises.

The common case, with no look at the model's other operations: its output is that of one `nn.Linear`.

A last layer with no fast rule, as one column of K weights: its features are 1, and `post_head` is its Jacobian.

Linearise the model in its last layer's weights.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._data.batches import Batch
from .._data.checks import NO_RESIDUALS, OutputChecks, Residuals
from .._data.data import Data
from .._data.inspection import require_repeatable
from .._data.targets import flat_targets
from .._errors import ModelError, NoFastRule, TooLargeError
from .._kernel.decomposition import Family
from .._kernel.layout import Layout
from .._model.copy_cache import Twin
from .._model.early_layers import Site
from .._model.functional_copy import alias, functional_copy, gathered, named_tensors, require_whole
from .._model.inputs import Inputs
from .._model.operations import probe
from .._model.run import RecurrentBackward, Runner
from .._model.shared_pass import Inside, Tapped, read_inside
from .._model.task import FlatOutputs, Task
from .._model.trials import batched, independent_rows, row_groups, size
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.randomness import Reservoir, stream
from .._runtime.state import stored
from .._runtime.torch_private import is_bare, is_symbolic, version
from .head_jacobian import Linearised, PostHead, PostHeadForms, join, spoiled
from .head_search import OTHER_WRAPPERS, Head, LastLayerOps, LinearCall, LinearOps, by_position, find_last_layer


@dataclass(frozen=True)
class Capture:
    layout: Layout
    rows: Linearised
    parameters: list[tuple[Tensor, Tensor | None]]
    """Each head's weight (Z, D) and bias."""
    inside: Inside | None = None

    @property
    def tapped(self) -> Tapped:
        rows = self.rows
        features = rows.features[:, :-1] if self.biased else rows.features
        return Tapped(self.layout, rows.outputs, rows.variance, features, self.inside)

    @property
    def biased(self) -> bool:
        return self.parameters[0][1] is not None

    def weights(self) -> Tensor:
        """The layer's weights in the outputs' type, with the bias as a last column as in the features: (Z, D)."""
        whole = [(gathered(w), None if b is None else gathered(b)) for w, b in self.parameters]
        joined = [w if b is None else torch.cat([w, b.expand(len(w))[:, None]], 1) for w, b in whole]
        return (joined[0] if len(joined) == 1 else torch.cat(joined)).detach().to(self.rows.outputs)


def capture(
    model: nn.Module,
    runner: Runner,
    task: Task,
    heads: list[Head],
    post_head: PostHead,
    inputs: Inputs,
    *,
    exact: bool = False,
) -> Capture:
    """One forward pass. Unless `exact`, class logits may be linearised up to a shift that all of them share.

    The graph starts at the heads, so the trunk keeps no activations unless the inputs want a gradient.
    """
    keys, wants_gradient = {head.key for head in heads}, inputs.wants_gradient
    kept = max(head.uses - head.use for head in heads)  # uses count from the end, as their number may vary
    calls: dict[str, deque[tuple[LinearCall, Tensor, Tensor, Tensor, Any]]] = defaultdict(lambda: deque(maxlen=kept))

    def record(call: LinearCall) -> Tensor:
        zeros = probe(result := call.run(call.input))
        result = (result if wants_gradient else result.detach()) + zeros
        features = call.features() if wants_gradient else call.features().detach()
        calls[call.key].append((call, features, zeros, result, result.grad_fn))
        return result

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        runner.copies.borrow(model, keeps_graph=wants_gradient) as twin,
    ):
        module = twin.module
        with LinearOps(module, record, keys):
            returned = runner(module, inputs if wants_gradient else inputs.map(Tensor.detach))
        if any(len(calls[head.key]) < head.uses - head.use for head in heads):
            raise _unused(heads)
        used, inputs_of, probes, results, nodes = zip(*(calls[h.key][h.use - h.uses] for h in heads), strict=True)
        biases = [
            call.bias if head.added_bias is None else dict(named_tensors(module))[head.added_bias].flatten()
            for head, call in zip(heads, used, strict=True)
        ]
        reading = task.read(returned)
        outputs, n_rows = reading.outputs, reading.layout.shape[0]
        features = _shared_features(heads, inputs_of, biases, n_rows, wait=post_head.learning).to(outputs)

        def vjp(cotangent: Tensor) -> Tensor:
            graph = wants_gradient or cotangent.requires_grad
            gradients = torch.autograd.grad(
                outputs, probes, cotangent, retain_graph=True, create_graph=graph, allow_unused=True
            )
            if any(gradient is None for gradient in gradients):
                raise _unused(heads)
            by_head = [by_position(gathered(g), call.axis) for g, call in zip(gradients, used, strict=True)]
            return torch.cat(by_head, -1).to(cotangent)

        untouched = (
            len(heads) == 1 and returned.is_from(results[0], task.logits(returned)) and results[0].grad_fn is nodes[0]
        )
        if untouched and features.shape[0] == outputs.shape[0] and task.class_dim in (None, used[0].axis):
            slopes = outputs.new_ones(()).expand(outputs.shape)
        elif not outputs.requires_grad:
            raise _unused(heads)
        else:
            width, classes = sum(len(call.weight) for call in used), task.family is Family.CATEGORICAL
            trial = PostHeadForms(vjp, outputs, features, width, results[0].dtype, n_rows, wants_gradient, classes)
            features, slopes = post_head.follow(
                trial, exact=exact, require_rows=lambda: require_independent_rows(model, runner, inputs)
            )
    rows = Linearised(outputs, features, slopes, reading.variance)
    parameters = [(call.weight, bias) for call, bias in zip(used, biases, strict=True)]
    return Capture(reading.layout, rows if wants_gradient else rows.map(Tensor.detach), parameters)


def require_independent_rows(model: nn.Module, runner: Runner, inputs: Inputs) -> None:
    if independent_rows(model, runner, inputs) is False:
        raise ModelError(
            "A row's output depends on the other rows of its batch, so this last layer cannot be followed. Check that "
            f"rows are on axis 0, or pass output_fn to pick an output from before they mix. {OTHER_WRAPPERS}"
        )


def _shared_features(
    heads: list[Head], inputs: tuple[Tensor, ...], biases: list[Tensor | None], n_rows: int, *, wait: bool
) -> Tensor:
    """Unless it may `wait` for the comparison of the heads' inputs, rows where they differ get NaN."""
    features, *others = inputs
    same = all(other.shape == features.shape for other in others)
    if same and others:
        equal = torch.stack([torch.isclose(other, features, 0, 0, equal_nan=True).all(-1) for other in others]).all(0)
        same, features = not wait or bool(equal.all()), spoiled(features, ~equal, n_rows)
    if not same or len({head.key for head in heads}) < len(heads) or len({bias is None for bias in biases}) > 1:
        raise NoFastRule(
            f"The model's output comes from several last layers ({', '.join(head.key for head in heads[:5])}), "
            "which are not distinct, do not share their input, or differ in having a bias. Pass output_fn to pick the "
            f"output of one. {OTHER_WRAPPERS}"
        )
    return features if biases[0] is None else nn.functional.pad(features, (0, 1), value=1.0)


def _unused(heads: list[Head]) -> ModelError:
    return ModelError(
        f"This call's output does not come from the last layer that was fitted ({heads[0].key}). "
        "Call the model as fit did, or fit one wrapper for each of its heads."
    )


def capture_dense(model: nn.Module, runner: Runner, task: Task, names: Sequence[str], inputs: Inputs) -> Capture:
    """The Jacobian comes by rows or by columns, whichever are fewer."""
    leaves: dict[str, Tensor] = {}
    graph = inputs.wants_gradient

    def differentiable(name: str, tensor: Tensor) -> Tensor:
        return leaves.setdefault(name, tensor.detach().requires_grad_()) if name in names else alias(name, tensor)

    with torch.inference_mode(False), torch.enable_grad():
        module = functional_copy(model, substitute=differentiable)
        with RecurrentBackward():
            reading = task.read(runner(module, inputs if graph else inputs.map(Tensor.detach)))
        outputs, weights = reading.outputs, [leaves[name] for name in names]
        size, cost = sum(map(Tensor.numel, weights)), outputs.numel() + sum(map(Tensor.numel, inputs.tensors))
        jacobian = None
        if outputs.numel() > size and outputs.requires_grad:
            jacobian = _by_columns(outputs, weights, cost, graph)
        if jacobian is None:
            jacobian = _jacobian(outputs.flatten(), weights, cost, graph)
    rows = Linearised(outputs, outputs.new_ones(len(outputs), 1), jacobian.view(*outputs.shape, size), reading.variance)
    column = torch.cat([weight.detach().flatten() for weight in weights])[:, None]
    return Capture(reading.layout, rows if graph else rows.map(Tensor.detach), [(column.to(outputs.device), None)])


def _by_columns(outputs: Tensor, weights: list[Tensor], cost: int, graph: bool) -> Tensor | None:
    """Jᵀu is linear in u, so its Jacobian in u is Jᵀ. `None` if an operation has no second derivative."""
    cotangent = torch.zeros_like(outputs, requires_grad=True)
    try:
        pulled = torch.autograd.grad(outputs, weights, cotangent, create_graph=True)
        return (
            _jacobian(torch.cat([part.flatten() for part in pulled]), [cotangent], cost, graph)
            .T.contiguous()
            .to(outputs.device)
        )
    except RuntimeError:
        return None


def _jacobian(values: Tensor, leaves: list[Tensor], cost: int, graph: bool) -> Tensor:
    """(values, all the leaves' elements), in the wider of their types."""
    if not len(values):
        return values.new_zeros(0, sum(map(Tensor.numel, leaves)))
    if not values.requires_grad:
        raise _unused_weights()

    def gradients(cotangents: Tensor, together: bool) -> Tensor:
        parts = torch.autograd.grad(
            values, leaves, cotangents, True, graph, allow_unused=True, is_grads_batched=together
        )
        if any(part is None for part in parts):
            raise _unused_weights()
        return torch.cat([part.flatten(int(together)) for part in parts], -1)

    index, blocks = torch.arange(len(values), device=values.device), []
    for some in chunks(len(values), cost=cost + len(values), budget=budgets.LARGE_CHUNK):
        units = (index[some, None] == index).to(values.dtype)
        try:
            blocks.append(gradients(units, True))
        except RuntimeError:  # an operation that cannot be batched; a fault of another kind recurs
            blocks.append(torch.stack([gradients(unit, False) for unit in units]))
    return torch.cat(blocks).to(values.device, torch.promote_types(values.dtype, blocks[0].dtype))


def _unused_weights() -> ModelError:
    return ModelError(
        "This call's output does not come from the whole of the last layer that was fitted. "
        "Call the model as fit did, or fit one wrapper for each of its heads."
    )


# These take another path when nothing watches their operations, and it gives padding other values than `fit` saw.
_FUSING = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_PLAIN = (Tensor, int, float, str, type(None))


def capture_directly(twin: Twin, runner: Runner, task: Task, head: Head, inputs: Inputs) -> Capture | None:
    """Each call proves the case by the identity of its output. If one does not, this copy is not tried again."""
    if head not in twin.notes:
        twin.notes[head] = _layer_of(twin.module, head)
    layer, arguments = twin.notes[head], (*inputs.args, *inputs.kwargs.values())
    if layer is None or not all(isinstance(own, _PLAIN) for own in arguments):  # a cache could not be run again
        return None
    weight, bias, seen = layer.weight, layer.bias, list[Any]()

    def forward(input: Tensor) -> Tensor:
        result = F.linear(input, layer.weight, layer.bias)
        seen[:] = result, input.clone() if bias is None else F.pad(input, (0, 1), value=1.0), version(result)
        return result

    vars(layer)["forward"] = forward
    try:
        with torch.inference_mode(False), torch.no_grad():
            returned = runner(twin.module, inputs)
    finally:
        del vars(layer)["forward"]
    if not (
        seen
        and returned.is_from(seen[0], task.logits(returned))
        and version(seen[0]) == seen[2]
        and layer.weight is weight
    ):
        twin.notes[head] = None
        return None
    reading, features = task.read(returned), seen[1]
    outputs, features = reading.outputs, features if features.ndim == 2 else features.reshape(-1, features.shape[-1])
    if features.shape[0] != outputs.shape[0]:
        twin.notes[head] = None
        return None
    rows = Linearised(outputs, features.to(outputs), outputs.new_ones(()).expand(outputs.shape), reading.variance)
    return Capture(reading.layout, rows, [(weight, bias)])


def _layer_of(module: nn.Module, head: Head) -> Any:
    weight, modules = dict(module.named_parameters()).get(head.key), list(module.modules())
    owners = [own for own in modules if type(own) is nn.Linear and is_bare(own) and own.weight is weight]
    suits = len(owners) == 1 and head.added_bias is None and not any(isinstance(own, _FUSING) for own in modules)
    return owners[0] if suits else None


_FEWEST = 512


class PositionSample:
    def __init__(self, seed: int, start: int = 0):
        """`start` is how many positions other ranks hold before these."""
        self._source = stream(seed, "reservoir", start)
        self.reservoir: Reservoir[Linearised] = Reservoir(_take, [np.inf], join=join)

    def add(self, rows: Linearised) -> None:
        if not self.reservoir.seen:
            fewest = max(min(_FEWEST, budgets.WIDE_RESERVOIR // rows.width), _FEWEST // 4)
            self.reservoir.limits[0] = max(fewest, budgets.RESERVOIR // rows.width)
        self.reservoir.add(rows, self._source.random(len(rows)))

    def rows(self) -> Linearised:
        """In the stream's order."""
        return join([part.units for part in self.reservoir.parts()])


def _take(rows: Linearised, chosen: np.ndarray) -> Linearised:
    return rows[torch.from_numpy(chosen)]


_FEATURES_PER_OUTPUT = 4  # features are copied less often than outputs, so a group of rows may hold more of them


@dataclass(frozen=True)
class Weights:
    matrix: Tensor
    """(Z, D), in the type of the statistics."""
    biased: bool
    one_a_row: bool
    """Whether the layer gives one prediction for each row, as against tokens or pixels."""


@stored("row grouping")
@dataclass(frozen=True)
class RowGrouping:
    """How to cut a batch into groups of rows, where features are large and rows are independent."""

    cost: float
    """The values that a pass holds for each value of the inputs."""
    batched: list[bool]
    """Which input tensors have a row axis."""


@stored("last layer")
@dataclass(frozen=True)
class LastLayerSpec:
    """What a fit stores of a `LastLayer`: all but the model, the runner and the task."""

    heads: list[Head]
    parameters: list[str]
    post_head: PostHead
    grouping: RowGrouping | None


@dataclass(frozen=True)
class LastLayer:
    model: nn.Module
    runner: Runner
    task: Task
    heads: list[Head]
    """Empty if there is no fast rule, and `parameters` are differentiated as they are."""
    parameters: list[str]
    post_head: PostHead
    grouping: RowGrouping | None = None

    @classmethod
    def find(
        cls, model: nn.Module, runner: Runner, task: Task, data: Data, *, dense_gib: float | None = None
    ) -> tuple["LastLayer", Weights]:
        """Reads only the preview. With no fast rule it raises `NoFastRule`, unless a Jacobian may take `dense_gib`."""
        inputs = data.preview()[0].inputs
        last_ops = find_last_layer(model, runner, inputs)
        require_repeatable(model, runner, inputs)
        layer = cls(model, runner, task, last_ops.heads, last_ops.parameters, PostHead(learning=True))
        try:
            last_ops.require_linear()
            return layer._tried(data, inputs, last_ops.feature_values / _FEATURES_PER_OUTPUT)
        except NoFastRule as error:
            require_independent_rows(model, runner, inputs)
            if not last_ops.parameters:
                raise ModelError(str(error)) from None
            if dense_gib is None:
                raise NoFastRule(str(error), last_ops.parameters) from None
        require_whole(model, "A last layer that is not linear")
        values = _jacobian_values(model, last_ops, inputs, dense_gib)
        return replace(layer, heads=[], post_head=PostHead())._tried(data, inputs, values)

    def _tried(self, data: Data, inputs: Inputs, values: float) -> tuple["LastLayer", Weights]:
        """`values`: how many a capture of `inputs` holds, if that is many more than the model does."""
        layer = self
        if values and independent_rows(self.model, self.runner, inputs):
            layer = replace(self, grouping=RowGrouping(values / size(inputs), batched(inputs)))
            layer._split(data)
        first, *others = data.preview()
        captured = layer.capture(first.inputs)
        for batch in others if layer.post_head.forms else []:  # a form can suit a few rows by chance
            layer.capture(batch.inputs)
        return layer, Weights(captured.weights(), captured.biased, captured.layout.one_a_row)

    @classmethod
    def of(cls, model: nn.Module, runner: Runner, task: Task, spec: LastLayerSpec) -> "LastLayer":
        return cls(model, runner, task, spec.heads, spec.parameters, spec.post_head, spec.grouping)

    @property
    def spec(self) -> LastLayerSpec:
        post_head = PostHead(list(self.post_head.forms), self.post_head.shift)
        return LastLayerSpec(self.heads, self.parameters, post_head, self.grouping)

    def names(self) -> list[str]:
        """`parameters`, or for a fit that did not store them, each head's weight and the bias beside it."""
        if self.parameters:
            return self.parameters
        wanted = {name for head in self.heads for name in head.key.split("+")}
        wanted |= {name.removesuffix("weight") + "bias" for name in wanted}
        wanted |= {head.added_bias for head in self.heads if head.added_bias}
        return [name for name, _ in functional_copy(self.model).named_parameters() if name in wanted]

    def capture(self, inputs: Inputs, *, exact: bool = False) -> Capture:
        if not self.heads:
            return capture_dense(self.model, self.runner, self.task, self.parameters, inputs)
        copies = self.runner.copies
        if (
            self._is_one_layer
            and copies.holds(self.model, keeps_graph=inputs.wants_gradient)
            and not is_symbolic(inputs.rows)
        ):
            with copies.borrow(self.model, keeps_graph=False) as twin:
                if captured := capture_directly(twin, self.runner, self.task, self.heads[0], inputs):
                    return captured
        return capture(self.model, self.runner, self.task, self.heads, self.post_head, inputs, exact=exact)

    @property
    def _is_one_layer(self) -> bool:
        """As far as `fit` has seen, nothing follows it."""
        plain = len(self.heads) == 1 and not self.post_head.forms and not self.post_head.learning
        return plain and self.task.class_dim in (None, -1)

    def captures(self, inputs: Inputs, sites: list[Site] | None = None, *, exact: bool = False) -> Iterator[Capture]:
        """For one group of rows after another, with the summaries of these early layers."""
        known = self.grouping
        groups = row_groups(inputs, known.cost) if known and known.batched == batched(inputs) else []
        for part in map(inputs.select, groups) if len(groups) > 1 else [inputs]:
            captured, inside = read_inside(sites, self.model, part, functools.partial(self.capture, exact=exact))
            yield captured if inside is None else replace(captured, inside=inside)

    def labelled_rows(self, data: Data, checks: OutputChecks | None) -> Iterator[tuple[Linearised, Tensor, Batch]]:
        """For each batch: its positions that have a target, and the mask that picked them, (rows, positions each).

        `checks` sees every batch. The caller finishes it after the pass, which gives the residuals.
        """
        self._split(data)
        for batch in data:
            rows, keep = self._labelled(batch, checks.targets if checks else functools.partial(flat_targets, self.task))
            if len(rows):
                yield rows, keep, batch
        if self.post_head.learning:
            self.post_head.merge(data.ranks.gather("the last layer", self.post_head))

    def _labelled(
        self, batch: Batch, targets_of: Callable[[Batch, FlatOutputs], tuple[Tensor, Tensor]]
    ) -> tuple[Linearised, Tensor]:
        try:
            captured = self.capture(batch.inputs)
        except NoFastRule as error:
            raise ModelError(f"The last layer acts differently on {batch.name} than on the first. {error}") from None
        rows = captured.rows
        targets, keep = targets_of(batch, FlatOutputs(captured.layout, rows.outputs, rows.variance))
        n_rows = captured.layout.shape[0] if batch.examples is None else len(batch.examples)
        return replace(rows, targets=targets)[keep], keep.view(n_rows, -1) if keep.any() else keep

    def _split(self, data: Data) -> None:
        data.split_for(self.model, self.runner, self.grouping.cost if self.grouping else 0.0)

    def held_out_rows(self, validation: Data | None, seed: int) -> tuple[Linearised | None, Residuals]:
        """Return a sample of the validation data's positions, and the residuals of the pass that took it."""
        if validation is None:
            return None, NO_RESIDUALS
        sample, checks = PositionSample(seed, validation.start), OutputChecks(self.task, validation)
        for rows, _, _ in self.labelled_rows(validation, checks):
            sample.add(rows)
        residuals = checks.finish()
        sample.reservoir.merge(validation.ranks)
        return sample.rows(), residuals


def _jacobian_values(model: nn.Module, last_ops: LastLayerOps, inputs: Inputs, limit: float) -> int:
    count = sum(
        tensor.numel() for name, tensor in functional_copy(model).named_parameters() if name in last_ops.parameters
    )
    values = last_ops.output_values * count
    if (each := gibibytes(values // (inputs.rows or 1))) > limit / 4:
        raise TooLargeError(
            f"The last layer ({', '.join(last_ops.parameters[:5])}) needs its whole Jacobian, which takes "
            f"{4 * each:,.2f} GiB to compute for one row, and the limit is {limit:g}. Use LaplaceWrapper, or a larger "
            "max_memory_gib."
        )
    return values


def gibibytes(float64_values: int) -> float:
    return float64_values * torch.float64.itemsize / 2**30
