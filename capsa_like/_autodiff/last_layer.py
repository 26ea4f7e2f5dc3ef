"""Run a model and linearise it in its last layer's weights, for Laplace, the bootstrap and the stages.

`LastLayer.find` inspects the model once. After that, each batch takes one of three routes to a `Capture`:
- directly, if the output is that of one `nn.Linear`, with no look at the model's other operations;
- through the heads, if the last layer is made of linear maps, by differentiating whatever follows them;
- densely otherwise, with the layer's weights as one column, so that its feature is 1 and T is its whole Jacobian.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Iterator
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
from .._model.early_layers import (
    EarlyFeatures,
    LayerOutputs,
    Site,
    repeated_blocks,
    run_with_early_features,
    stop_reading_early,
)
from .._model.functional_copy import CachedCopy, functional_copy, gather_shards, named_tensors, require_full_weights
from .._model.inputs import Inputs
from .._model.operations import differentiable_copy, gradient_probe
from .._model.run import RecurrentBackward, Runner
from .._model.task import FlatOutputs, Task
from .._model.trials import batched_flags, input_size, row_groups, rows_are_independent
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.randomness import Reservoir, numpy_stream
from .._runtime.state import stored
from .._runtime.torch_private import is_bare, is_symbolic, stop_intercepting, version
from .head_jacobian import (
    Linearised,
    PostHead,
    PostHeadForms,
    PostHeadSearch,
    concatenate_positions,
    identity_post_head,
    nan_in_failed_rows,
)
from .head_search import OTHER_WRAPPERS, Head, LastLayerOps, LinearCall, LinearOps, by_position, find_last_layer

_FEATURES_PER_OUTPUT = 4  # features are copied less often than outputs, so a group of rows may hold more of them
_MIN_SAMPLED_POSITIONS = 512
# These take a fused path when no mode watches their operations, and it gives padding other values than `fit` saw.
_FUSING_MODULES = (nn.TransformerEncoder, nn.TransformerEncoderLayer, nn.MultiheadAttention)
_STATELESS_ARGUMENTS = (Tensor, int, float, str, type(None))


@stored("row grouping")
@dataclass(frozen=True)
class RowGrouping:
    """How to cut a batch into groups of rows, where features are large and rows are independent."""

    cost: float
    """The number of values that a pass holds for each value of the inputs."""
    has_rows: list[bool]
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
class LastLayerWeights:
    """The trained weights, with what a method needs to choose its defaults."""

    matrix: Tensor
    """(Z, D), in the type of the statistics, with the bias as a last column."""
    biased: bool
    one_position_per_row: bool
    """Whether the layer gives one prediction for each row, as against tokens or pixels."""


@dataclass(frozen=True)
class Capture:
    """The result of one forward pass."""

    layout: Layout
    rows: Linearised
    parameters: list[tuple[Tensor, Tensor | None]]
    """Each head's weight, (Z, D), and its bias."""
    early_features: EarlyFeatures | None = None

    @property
    def layer_outputs(self) -> LayerOutputs:
        """The outputs and the features as the stages read them, without the bias's column."""
        features = self.rows.features[:, :-1] if self.biased else self.rows.features
        return LayerOutputs(self.layout, self.rows.outputs, self.rows.variance, features, self.early_features)

    @property
    def biased(self) -> bool:
        return self.parameters[0][1] is not None

    def weights(self) -> Tensor:
        """Return the layer's weights in the outputs' type, with the bias as a last column: (Z, D)."""
        parts = []
        for weight, bias in self.parameters:
            matrix = gather_shards(weight)
            if bias is not None:
                matrix = torch.cat([matrix, gather_shards(bias).expand(len(matrix))[:, None]], 1)
            parts.append(matrix)
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).detach().to(self.rows.outputs)


@dataclass(frozen=True)
class LastLayer:
    """A model with its last layer, which linearises batches."""

    model: nn.Module
    runner: Runner
    task: Task
    heads: list[Head]
    """Empty if there is no fast rule, in which case `parameters` get a dense Jacobian."""
    parameters: list[str]
    post_head: PostHeadSearch
    grouping: RowGrouping | None = None

    @classmethod
    def find(
        cls, model: nn.Module, runner: Runner, task: Task, data: Data, *, dense_gib: float | None = None
    ) -> tuple["LastLayer", LastLayerWeights]:
        """Find the last layer from the data's preview.

        If it has no fast rule, raise `NoFastRule`, unless `dense_gib` allows memory for a dense Jacobian.
        """
        inputs = data.preview()[0].inputs
        ops = find_last_layer(model, runner, inputs)
        require_repeatable(model, runner, inputs)
        layer = cls(model, runner, task, ops.heads, ops.parameters, PostHeadSearch(PostHead([], None), learning=True))
        try:
            if ops.nonlinear_parameters:
                raise NoFastRule(
                    f"The model ends in an operation on {ops.nonlinear_parameters[0]!r}, which is not a linear layer, "
                    "a product with a matrix or a plain convolution."
                )
            return layer._try_on_preview(data, inputs, ops.feature_values / _FEATURES_PER_OUTPUT)
        except NoFastRule as error:
            layer._require_independent_rows(inputs)
            if not ops.parameters:
                raise ModelError(str(error)) from None
            if dense_gib is None:
                raise NoFastRule(str(error), ops.parameters) from None
        require_full_weights(model, "A last layer that is not linear")
        layer = replace(layer, heads=[], post_head=PostHeadSearch(PostHead([], None)))
        return layer._try_on_preview(data, inputs, _dense_jacobian_size(model, ops, inputs, dense_gib))

    def _try_on_preview(self, data: Data, inputs: Inputs, values: float) -> tuple["LastLayer", LastLayerWeights]:
        """Capture the preview. `values` is the size of a capture of `inputs`, or 0 if rows need no grouping."""
        layer = self
        if values and rows_are_independent(self.model, self.runner, inputs):
            layer = replace(self, grouping=RowGrouping(values / input_size(inputs), batched_flags(inputs)))
            layer._limit_batches(data)
        first, *others = data.preview()
        captured = layer.capture(first.inputs)
        if layer.post_head.seen.forms:  # a form can suit a few rows by chance
            for batch in others:
                layer.capture(batch.inputs)
        return layer, LastLayerWeights(captured.weights(), captured.biased, captured.layout.one_position_per_row)

    @classmethod
    def from_spec(cls, model: nn.Module, runner: Runner, task: Task, spec: LastLayerSpec) -> "LastLayer":
        """Rebuild the last layer that a fit stored."""
        return cls(model, runner, task, spec.heads, spec.parameters, PostHeadSearch(spec.post_head), spec.grouping)

    @property
    def spec(self) -> LastLayerSpec:
        return LastLayerSpec(self.heads, self.parameters, self.post_head.seen, self.grouping)

    def names(self) -> list[str]:
        """Return `parameters`, or for a fit that did not store them, each head's weight and the bias beside it."""
        if self.parameters:
            return self.parameters
        wanted = {name for head in self.heads for name in head.key.split("+")}
        wanted |= {name.removesuffix("weight") + "bias" for name in wanted}
        wanted |= {head.added_bias for head in self.heads if head.added_bias}
        return [name for name, _ in functional_copy(self.model).named_parameters() if name in wanted]

    def labelled_rows(self, data: Data, checks: OutputChecks | None) -> Iterator[tuple[Linearised, Tensor, Batch]]:
        """Yield each batch's positions that have a target, the mask that picked them as (rows, -1), and the batch.

        `checks` sees every batch. The caller finishes it after the pass, which gives the residuals.
        """
        self._limit_batches(data)
        for batch in data:
            rows, mask = self._labelled(batch, checks)
            if len(rows):
                yield rows, mask, batch
        self.merge_ranks(data)

    def _labelled(self, batch: Batch, checks: OutputChecks | None) -> tuple[Linearised, Tensor]:
        try:
            captured = self.capture(batch.inputs)
        except NoFastRule as error:
            raise ModelError(f"The last layer acts differently on {batch.name} than on the first. {error}") from None
        flat = FlatOutputs(captured.layout, captured.rows.outputs, captured.rows.variance)
        targets, mask = checks.add(batch, flat) if checks else flat_targets(self.task, batch, flat)
        n_rows = captured.layout.shape[0] if batch.examples is None else len(batch.examples)
        return replace(captured.rows, targets=targets)[mask], mask.view(n_rows, -1) if mask.any() else mask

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

    def merge_ranks(self, data: Data) -> None:
        """After a pass in `fit`, share among the ranks what each has seen of the operations after the layer."""
        if self.post_head.learning:
            self.post_head.merge(data.ranks.gather("the last layer", self.post_head))

    def _limit_batches(self, data: Data) -> None:
        data.split_for(self.model, self.runner, self.grouping.cost if self.grouping else 0.0)

    def captures(self, inputs: Inputs, sites: list[Site] | None = None, *, exact: bool = False) -> Iterator[Capture]:
        """Capture one group of rows after another, each with the summaries of the early layers in `sites`."""
        grouping = self.grouping
        groups = row_groups(inputs, grouping.cost) if grouping and grouping.has_rows == batched_flags(inputs) else []
        capture = functools.partial(self.capture, exact=exact)
        for part in map(inputs.select, groups) if len(groups) > 1 else [inputs]:
            captured, early = run_with_early_features(sites, self.model, part, capture)
            yield captured if early is None else replace(captured, early_features=early)

    def capture(self, inputs: Inputs, *, exact: bool = False) -> Capture:
        """Run the model once. Unless `exact`, class logits may be linearised up to a shift that all of them share."""
        if not self.heads:
            return self._capture_densely(inputs)
        nothing_follows = not self.post_head.learning and not self.post_head.seen.forms
        if (
            len(self.heads) == 1
            and nothing_follows
            and self.task.class_dim in (None, -1)
            and self.runner.copies.can_lend(self.model, keeps_graph=inputs.wants_gradient)
            and not is_symbolic(inputs.rows)
        ):
            with self.runner.copies.borrow(self.model, keeps_graph=False) as copy:
                if captured := self._capture_directly(copy, inputs):
                    return captured
        return self._capture_heads(inputs, exact)

    def _capture_directly(self, copy: CachedCopy, inputs: Inputs) -> Capture | None:
        """Capture a model that returns one `nn.Linear`'s result unchanged. Otherwise never try this copy again."""
        head = self.heads[0]
        if head not in copy.cache:
            copy.cache[head] = _plain_linear(copy.module, head), repeated_blocks(copy.module)
        (layer, blocks), arguments = copy.cache[head], (*inputs.args, *inputs.kwargs.values())
        # If this route fails the model runs again, which would be wrong for an argument such as a key-value cache.
        if layer is None or not all(isinstance(value, _STATELESS_ARGUMENTS) for value in arguments):
            return None
        weight, bias = layer.weight, layer.bias
        result: Any = None
        features: Any = None
        result_version = None

        def forward(input: Tensor) -> Tensor:
            nonlocal result, features, result_version
            result = F.linear(input, layer.weight, layer.bias)
            features = input.clone() if bias is None else F.pad(input, (0, 1), value=1.0)
            result_version = version(result)
            return result

        vars(layer)["forward"] = forward
        intercepted = stop_reading_early(blocks)
        try:
            with torch.inference_mode(False), torch.no_grad():
                returned = self.runner(copy.module, inputs)
        finally:
            del vars(layer)["forward"]
            for block in intercepted:
                stop_intercepting(block)
        is_output = result is not None and returned.is_from(result, self.task.logits(returned))
        if is_output and version(result) == result_version and layer.weight is weight:
            flat = self.task.read(returned)
            outputs, features = flat.outputs, features if features.ndim == 2 else by_position(features, -1)
            if features.shape[0] == outputs.shape[0]:
                rows = Linearised(outputs, features.to(outputs), identity_post_head(outputs), flat.variance)
                return Capture(flat.layout, rows, [(weight, bias)])
        copy.cache[head] = None, []
        return None

    def _capture_heads(self, inputs: Inputs, exact: bool) -> Capture:
        """Capture any linear heads. The graph starts at them, unless the inputs want a gradient."""
        heads, task, keeps_graph = self.heads, self.task, inputs.wants_gradient
        # A weight's uses are counted from the end, since their number may vary between calls.
        from_end = {head: head.n_occurrences - head.occurrence for head in heads}
        calls: dict[str, deque[tuple[Any, ...]]] = defaultdict(lambda: deque(maxlen=max(from_end.values())))

        def record(call: LinearCall) -> Tensor:
            result, features = call.run(call.input), call.features()
            if not keeps_graph:
                result, features = result.detach(), features.detach()
            probe = gradient_probe(result)
            result = result + probe
            calls[call.key].append((call, features, probe, result, result.grad_fn))
            return result

        borrowed = self.runner.copies.borrow(self.model, keeps_graph=keeps_graph)
        with torch.inference_mode(False), torch.enable_grad(), borrowed as copy:
            with LinearOps(copy.module, record, {head.key for head in heads}):
                returned = self.runner(copy.module, inputs if keeps_graph else inputs.map(Tensor.detach))
            if any(len(calls[head.key]) < from_end[head] for head in heads):
                raise _not_from_layer(heads)
            recorded = [calls[head.key][-from_end[head]] for head in heads]
            used, head_features, probes, results, nodes = zip(*recorded, strict=True)
            biases = [
                call.bias if head.added_bias is None else dict(named_tensors(copy.module))[head.added_bias].flatten()
                for head, call in zip(heads, used, strict=True)
            ]
            flat = task.read(returned)
            outputs, n_rows = flat.outputs, flat.layout.shape[0]
            features = self._shared_features(head_features, biases, n_rows).to(outputs)

            def vjp(cotangent: Tensor) -> Tensor:
                create_graph = keeps_graph or cotangent.requires_grad
                gradients = torch.autograd.grad(
                    outputs, probes, cotangent, retain_graph=True, create_graph=create_graph, allow_unused=True
                )
                if any(gradient is None for gradient in gradients):
                    raise _not_from_layer(heads)
                by_head = [by_position(gather_shards(g), call.axis) for g, call in zip(gradients, used, strict=True)]
                return torch.cat(by_head, -1).to(cotangent)

            is_output = len(heads) == 1 and returned.is_from(results[0], task.logits(returned))
            untouched = is_output and results[0].grad_fn is nodes[0]  # an in-place operation replaces the node
            if untouched and features.shape[0] == outputs.shape[0] and task.class_dim in (None, used[0].axis):
                post_head = identity_post_head(outputs)
            elif not outputs.requires_grad:
                raise _not_from_layer(heads)
            else:
                width, free_shift = sum(len(call.weight) for call in used), task.family is Family.CATEGORICAL
                forms = PostHeadForms(vjp, outputs, features, width, results[0].dtype, n_rows, keeps_graph, free_shift)
                check_rows = functools.partial(self._require_independent_rows, inputs)
                features, post_head = self.post_head.linearise(forms, exact=exact, check_rows=check_rows)
        rows = Linearised(outputs, features, post_head, flat.variance)
        parameters = [(call.weight, bias) for call, bias in zip(used, biases, strict=True)]
        return Capture(flat.layout, rows if keeps_graph else rows.map(Tensor.detach), parameters)

    def _shared_features(self, by_head: tuple[Tensor, ...], biases: list[Tensor | None], n_rows: int) -> Tensor:
        """Return the features that all heads read. Where they differ, `fit` raises, and a call gives the row NaN."""
        features, *others = by_head
        shared = all(other.shape == features.shape for other in others)
        if shared and others:
            equal_by_head = [torch.isclose(other, features, 0, 0, equal_nan=True).all(-1) for other in others]
            equal = torch.stack(equal_by_head).all(0)
            features = nan_in_failed_rows(features, ~equal, n_rows)
            shared = not self.post_head.learning or bool(equal.all())
        keys = [head.key for head in self.heads]
        if not shared or len(set(keys)) < len(keys) or len({bias is None for bias in biases}) > 1:
            raise NoFastRule(
                f"The model's output comes from several last layers ({', '.join(keys[:5])}), which are not distinct, "
                "do not share their input, or differ in having a bias. Pass output_fn to pick the output of one. "
                + OTHER_WRAPPERS
            )
        return features if biases[0] is None else F.pad(features, (0, 1), value=1.0)

    def _capture_densely(self, inputs: Inputs) -> Capture:
        """Capture a layer with no fast rule. Its Jacobian is built by rows or by columns, whichever are fewer."""
        keeps_graph = inputs.wants_gradient
        with torch.inference_mode(False), torch.enable_grad():
            module, leaves = differentiable_copy(self.model, lambda name, _: name in self.parameters)
            with RecurrentBackward():
                flat = self.task.read(self.runner(module, inputs if keeps_graph else inputs.map(Tensor.detach)))
            outputs, weights = flat.outputs, [leaves[name] for name in self.parameters]
            n_weights = sum(map(Tensor.numel, weights))
            cost = outputs.numel() + sum(map(Tensor.numel, inputs.tensors))
            jacobian = None
            if outputs.numel() > n_weights and outputs.requires_grad:
                jacobian = _jacobian_by_columns(outputs, weights, cost, keeps_graph)
            if jacobian is None:
                jacobian = _jacobian_by_rows(outputs.flatten(), weights, cost, keeps_graph)
        ones = outputs.new_ones(len(outputs), 1)
        rows = Linearised(outputs, ones, jacobian.view(*outputs.shape, n_weights), flat.variance)
        column = torch.cat([weight.detach().flatten() for weight in weights])[:, None].to(outputs.device)
        return Capture(flat.layout, rows if keeps_graph else rows.map(Tensor.detach), [(column, None)])

    def _require_independent_rows(self, inputs: Inputs) -> None:
        if rows_are_independent(self.model, self.runner, inputs) is False:
            raise ModelError(
                "A row's output depends on the other rows of its batch, so this last layer cannot be followed. Check "
                f"that rows are on axis 0, or pass output_fn to pick an output from before they mix. {OTHER_WRAPPERS}"
            )


class PositionSample:
    """A uniform sample of the positions that a pass over the data linearises."""

    def __init__(self, seed: int, start: int = 0):
        """`start` is how many positions other ranks hold before these."""
        self._rng = numpy_stream(seed, "reservoir", start)
        self.reservoir: Reservoir[Linearised] = Reservoir(_take, [np.inf], join=concatenate_positions)

    def add(self, rows: Linearised) -> None:
        if not self.reservoir.seen:
            minimum = max(
                min(_MIN_SAMPLED_POSITIONS, budgets.WIDE_RESERVOIR // rows.width), _MIN_SAMPLED_POSITIONS // 4
            )
            self.reservoir.limits[0] = max(minimum, budgets.RESERVOIR // rows.width)
        self.reservoir.add(rows, self._rng.random(len(rows)))

    def rows(self) -> Linearised:
        """Return the sample, in the order of the data."""
        return concatenate_positions([part.units for part in self.reservoir.parts()])


def _take(rows: Linearised, chosen: np.ndarray) -> Linearised:
    return rows[torch.from_numpy(chosen)]


def _plain_linear(module: nn.Module, head: Head) -> nn.Module | None:
    """Return the one `nn.Linear` without hooks that holds a head's weight, if it can be captured directly."""
    if head.added_bias is not None or any(isinstance(part, _FUSING_MODULES) for part in module.modules()):
        return None
    weight = dict(module.named_parameters()).get(head.key)
    owners = [part for part in module.modules() if type(part) is nn.Linear and is_bare(part) and part.weight is weight]
    return owners[0] if len(owners) == 1 else None


def _jacobian_by_rows(values: Tensor, leaves: list[Tensor], cost: int, create_graph: bool) -> Tensor:
    """Return the Jacobian (values, the leaves' elements) in the wider of their types. `cost` is that of one row."""
    if not len(values):
        return values.new_zeros(0, sum(map(Tensor.numel, leaves)))
    if not values.requires_grad:
        raise _not_from_layer([])

    def vjp(cotangents: Tensor) -> Tensor:
        batched = cotangents.ndim == 2
        parts = torch.autograd.grad(
            values, leaves, cotangents, True, create_graph, allow_unused=True, is_grads_batched=batched
        )
        if any(part is None for part in parts):
            raise _not_from_layer([])
        return torch.cat([part.flatten(1 if batched else 0) for part in parts], -1)

    index, blocks = torch.arange(len(values), device=values.device), []
    for rows in chunks(len(values), cost=cost + len(values), budget=budgets.LARGE_CHUNK, device=values.device):
        units = (index[rows, None] == index).to(values.dtype)
        try:
            blocks.append(vjp(units))
        except RuntimeError:  # an operation that cannot be batched; any other error recurs in the loop
            blocks.append(torch.stack([vjp(unit) for unit in units]))
    return torch.cat(blocks).to(values.device, torch.promote_types(values.dtype, blocks[0].dtype))


def _jacobian_by_columns(outputs: Tensor, weights: list[Tensor], cost: int, create_graph: bool) -> Tensor | None:
    """Return J by differentiating Jᵀu in u, or `None` if an operation has no second derivative."""
    cotangent = torch.zeros_like(outputs, requires_grad=True)
    try:
        vjp = torch.cat([g.flatten() for g in torch.autograd.grad(outputs, weights, cotangent, create_graph=True)])
        return _jacobian_by_rows(vjp, [cotangent], cost, create_graph).T.contiguous().to(outputs.device)
    except RuntimeError:
        return None


def _dense_jacobian_size(model: nn.Module, ops: LastLayerOps, inputs: Inputs, limit_gib: float) -> int:
    """Return the number of values in the dense Jacobian for these inputs, and raise if one row's is too large."""
    parameters = functional_copy(model).named_parameters()
    values = ops.output_values * sum(tensor.numel() for name, tensor in parameters if name in ops.parameters)
    if (needed_gib := 4 * gibibytes(values // (inputs.rows or 1))) > limit_gib:
        raise TooLargeError(
            f"The last layer ({', '.join(ops.parameters[:5])}) needs its whole Jacobian, which takes "
            f"{needed_gib:,.2f} GiB to compute for one row, and the limit is {limit_gib:g}. Use LaplaceWrapper, or a "
            "larger max_memory_gib."
        )
    return values


def gibibytes(float64_values: int) -> float:
    """Return the memory that so many float64 values take."""
    return float64_values * torch.float64.itemsize / 2**30


def _not_from_layer(heads: list[Head]) -> ModelError:
    layer = (
        f"the last layer that was fitted ({heads[0].key})" if heads else "the whole of the last layer that was fitted"
    )
    return ModelError(
        f"This call's output does not come from {layer}. Call the model as fit did, or fit one wrapper for each of "
        "its heads."
    )
