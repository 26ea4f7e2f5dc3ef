"""The same curvature, with BackPACK's backward passes in place of our own.

BackPACK knows a model as a chain of the modules that it has rules for, and can be wrong without notice on anything
else. So its first rows are checked against the native sums.

Passes over labelled data.

What a pass over labelled data learns besides curvature: its loss, its residuals, and a sample of its examples.
"""

import copy
import itertools
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._autodiff.blocks import Block, Jacobians
from .._autodiff.jacobians import DenseJacobian
from .._autodiff.trace import Trace
from .._autodiff.tracer import Tracer
from .._data.batches import Batch
from .._data.checks import OutputChecks
from .._data.data import Data, Role
from .._data.targets import flat_targets
from .._errors import WARNING_FILTERS, ModelError, OptionError
from .._kernel.decomposition import Family
from .._likelihoods.gaussian import log_likelihood
from .._likelihoods.likelihood import Likelihood
from .._likelihoods.loss import OutputHessian
from .._likelihoods.noise import mean_squared, squared_residuals
from .._model.functional_copy import functional_copy
from .._model.inputs import Inputs
from .._model.task import FlatOutputs, Task
from .._runtime import budgets
from .._runtime.budgets import chunks
from .._runtime.randomness import Reservoir, generator, stream
from .._runtime.torch_private import tree_map, unwrap
from .curvatures import CURVATURES, BlockJob, BlockSum, DiagonalGGN, KroneckerGGN
from .network_posterior import BlockDiagonal, DenseCurvature, NetworkCurvature, Probes

_FEWEST = 16
_BATCH = 256


class _Examples(NamedTuple):
    batch: Batch
    by_row: bool
    """If not, the whole batch is one example."""

    def take(self, rows: np.ndarray) -> "_Examples":
        return _Examples(self.batch.take(rows), True) if self.by_row else self


class PassStatistics:
    def __init__(self, task: Task, data: Data, seed: int, positions: int):
        """The sample holds about `positions` labelled positions."""
        self._task, self._checks = task, OutputChecks(task, data)
        self._source, self._ranks = stream(seed, "sample", data.start), data.ranks
        self._reservoir: Reservoir[_Examples] = Reservoir(
            _Examples.take, [positions, budgets.SAMPLED_INPUTS], fewest=_FEWEST
        )
        self.count = 0
        self._counts: Any = 0  # of each output's targets
        self._summed: Any = 0.0  # the loss, or in regression each output's squared residuals

    def note(self, batch: Batch, reading: FlatOutputs, *, by_row: bool) -> tuple[Tensor, Tensor]:
        """Checks a batch, and gives `Task.targets`. `by_row`: its rows can stand alone."""
        every, keep = self._checks.targets(batch, reading)
        outputs, targets = reading.outputs[keep], every[keep]
        self.count += len(outputs)
        counted = targets[:, :1] if self._task.likelihood.classes_vary else targets
        self._counts = self._counts + (~counted.isnan()).sum(0)
        if self._task.likelihood.fits_noise:
            self._summed = self._summed + squared_residuals(outputs, targets).nansum(0)
        elif len(outputs):
            noise = outputs.new_ones(()) if reading.variance is None else reading.variance[keep]
            self._summed = self._summed + self._task.loss.value(outputs, targets, noise).double().sum()
        counts = keep.view(reading.layout.shape[0] if by_row else 1, -1).sum(1).cpu().numpy()
        if len(labelled := np.flatnonzero(counts)):
            values = sum(tensor.numel() for tensor in batch.inputs.tensors) // len(counts)
            sizes = np.stack([counts[labelled], np.full(len(labelled), values)], 1)
            examples = batch if len(labelled) == len(counts) else batch.take(labelled)
            self._reservoir.add(_Examples(examples, by_row), -self._source.random(len(labelled)), sizes)
        return every, keep

    def finish(self) -> None:
        self._checks.finish()
        self.merge()

    def merge(self) -> None:
        """Takes in the other ranks' surveys."""
        sums = zip(*self._ranks.gather("the sums", (self.count, self._counts, self._summed)), strict=True)
        self.count, self._counts, self._summed = map(sum, sums)
        self._reservoir.merge(self._ranks)

    @property
    def mean_squared(self) -> Tensor:
        """The mean squared residual of each output in regression, (C,)."""
        return mean_squared(self._summed, self._counts)

    def log_likelihood(self, noise: Tensor) -> float:
        likelihood = self._task.likelihood
        return log_likelihood(likelihood, self._summed, self._counts, noise, of_residuals=likelihood.fits_noise)

    def sample(self) -> list[Batch]:
        """Uniform over examples, whatever their batches were. Rows of one shape are stacked again."""
        forms: dict[Any, list[Batch]] = defaultdict(list)
        batches: list[Batch] = []
        for (batch, by_row), keys in ((part.units, part.keys) for part in self._reservoir.parts()):
            tensors = [*batch.inputs.tensors, *([] if batch.targets is None else [batch.targets])]
            if by_row and all(tensor.shape[:1] == (len(keys),) for tensor in tensors):
                forms[batch.inputs.kind, *(tensor.shape[1:] for tensor in tensors)].append(batch)
            else:
                batches += [batch.select([row]) for row in range(len(keys))] if by_row else [batch]
        for whole in map(_stacked, forms.values()):
            batches += map(whole.select, chunks(whole.inputs.rows or 1, cost=1, budget=_BATCH))
        return batches


def _stacked(examples: list[Batch]) -> Batch:
    def join(*leaves: Any) -> Any:
        return torch.cat(leaves) if isinstance(leaves[0], Tensor) and len(leaves) > 1 else leaves[0]

    args, kwargs, targets = tree_map(join, *((e.inputs.args, e.inputs.kwargs, e.targets) for e in examples))
    return Batch(Inputs(args, kwargs), targets, None, examples[0].name, examples[0].labels_itself)


class Passes:
    def __init__(
        self,
        tracer: Tracer,
        blocks: list[Block],
        prior_scale: list[Tensor | None],
        structure: str,
        seed: int,
        like: Tensor,
        *,
        exact: bool,
    ):
        """`like` has the device and the type of the statistics. With `exact`, nothing is sampled."""
        self.tracer, self.blocks, self.prior_scale, self.like = tracer, blocks, prior_scale, like
        self._structure, self._seed = CURVATURES[structure], seed
        size = sum(parameter.numel() for parameter in tracer.network.model.parameters())
        self._probes = Probes(tracer.network.task, size, seed, always_exact=exact)
        self.reached: set[str] = set()
        """The parameters that some output has depended on."""

    def statistics(self, data: Data) -> PassStatistics:
        """A pass without gradients."""
        network, statistics = self.tracer.network, self._new_statistics(data)
        data.split_for(network.model, network.runner)
        for batch in data:
            by_row = self.tracer.plan(batch.inputs).by_row
            statistics.note(batch, network.read(functional_copy(network.model), batch.inputs), by_row=by_row)
        statistics.finish()
        return statistics

    def curvature(self, data: Data, noise: Tensor) -> tuple[NetworkCurvature, PassStatistics]:
        noted = itertools.chain([statistics := self._new_statistics(data)], itertools.repeat(None))
        job = BlockJob(
            self.blocks, self.prior_scale, self.like, data.ranks, lambda sums: self._add(sums, data, noise, next(noted))
        )
        if isinstance(found := self._structure.over_blocks(job), Tensor):
            return DenseCurvature(self.blocks, found, self.prior_scale, self.like.dtype), statistics
        return BlockDiagonal(self.blocks, found), statistics

    def _new_statistics(self, data: Data) -> PassStatistics:
        task = self.tracer.network.task
        positions = min(max(budgets.SAMPLED_OUTPUTS // task.rank, 256), 1024)
        return PassStatistics(task, data, self._seed, positions if data.role is Role.TRAINING else 4 * positions)

    def _add(self, sums: Sequence[BlockSum], data: Data, noise: Tensor, statistics: PassStatistics | None) -> None:
        task = self.tracer.network.task
        factors = [one for one in sums if isinstance(one, KroneckerGGN)]
        self._probes.restart(data.ranks.rank, pooled=bool(factors))
        for batch in data:
            gradients = self._probes.expected(task.rank)
            by_row = self.tracer.plan(batch.inputs).by_row
            for rows, trace in self.tracer.traces(batch.inputs, gradients, gated=bool(factors)):
                part, reading = batch if rows is None else batch.select(rows), trace.reading
                if statistics is None:
                    targets, keep = flat_targets(task, part, reading)
                else:
                    targets, keep = statistics.note(part, reading, by_row=by_row and rows is not None)
                if not keep.any():
                    continue
                self.reached |= trace.reached()
                if factors:
                    self._add_features(factors, trace, keep, self._probes.numbers(keep.view(trace.examples, -1)))
                own_noise = noise.to(reading.outputs) if reading.variance is None else reading.variance
                hessian = task.loss.hessian(reading.outputs, targets, own_noise)
                self.add_roots(sums, trace, part.inputs, keep[:, None] & ~targets.isnan(), hessian)
        if statistics is not None:
            statistics.finish()
        data.ranks.add_up("the curvature", [total for one in sums for total in one.totals()])
        self.reached = set(data.ranks.joined("the parameters", self.reached))

    def add_roots(
        self, sums: Sequence[BlockSum], trace: Trace, inputs: Inputs, present: Tensor, hessian: OutputHessian
    ) -> None:
        """Adds the Jacobians of Λ's roots for one trace. `present` marks the outputs that have a target, (P, C)."""
        labelled = present.any(1).view(trace.examples, -1)
        for cotangents in self._probes.cotangents(
            trace.reading.outputs, hessian, labelled, budgets.TRACE // trace.width
        ):
            jacobians = Jacobians(trace, cotangents * present)
            for one in sums:
                one.add(jacobians)

    @staticmethod
    def _add_features(factors: list[KroneckerGGN], trace: Trace, keep: Tensor, late: list[int]) -> None:
        outputs = trace.reading.outputs
        source = generator(0, "reach", device=outputs.device)
        cotangent = torch.randn(outputs.shape, generator=source, dtype=outputs.dtype, device=outputs.device)
        reach = Jacobians(trace, (keep[:, None] * cotangent)[None])
        assert trace.gates is not None
        trace.gates.close()
        for factor in factors:
            factor.add_features(reach, late)


_NATIVE = 'Pass backend="native", which sums the same curvature.'


class BackpackPasses(Passes):
    _module: "_Extended | None" = None

    def add_roots(
        self, sums: Sequence[BlockSum], trace: Trace, inputs: Inputs, present: Tensor, hessian: OutputHessian
    ) -> None:
        task, keep = self.tracer.network.task, present.any(1)
        if not present[keep].all():
            raise ModelError(f"BackPACK needs all of a row's targets or none, and some are missing. {_NATIVE}")
        if not task.loss_is_nll:
            raise OptionError(f"BackPACK cannot honour this loss. {_NATIVE}")
        if task.likelihood.summed_criterion is None or len(keep) != inputs.rows or inputs.kwargs:
            raise ModelError(
                "BackPACK needs positional inputs, one prediction for each row, and classification, binary or "
                f"regression. This is {task.likelihood.name} with outputs of shape {trace.reading.layout.shape}. "
                + _NATIVE
            )
        self._module = self._module or self._checked(sums, trace, inputs, keep, hessian)
        self._module.add(sums, inputs.select(keep.nonzero()[:, 0].tolist()), hessian)

    def _checked(
        self, sums: Sequence[BlockSum], trace: Trace, inputs: Inputs, keep: Tensor, hessian: OutputHessian
    ) -> "_Extended":
        try:
            import backpack  # noqa: F401
        except ImportError as error:
            raise OptionError(
                f'backend="backpack" needs backpack-for-pytorch, which the extra "backpack" installs. {_NATIVE}'
            ) from error
        native, cause = copy.deepcopy(sums), None
        super().add_roots(native, trace, inputs, keep[:, None], hessian)
        for convert in (False, True):  # the converter rewrites sums, such as a residual, as modules
            theirs = copy.deepcopy(sums)
            try:
                module = _Extended(self.tracer.network.model, self.tracer.network.task.likelihood, self.blocks, convert)
                module.add(theirs, inputs.select(keep.nonzero()[:, 0].tolist()), hessian)
            except Exception as error:  # it reports what it lacks in many ways, and the first is raised below
                cause = cause or error
                continue
            if all(
                (a.total - b.total).norm() <= 0.01 * a.total.norm() + 1e-20 for a, b in zip(native, theirs, strict=True)
            ):
                return module
        reason = f"{type(cause).__name__}: {cause}" if cause else "its curvature is not that of the model's gradients"
        raise ModelError(f"BackPACK does not support this model ({reason}). {_NATIVE}") from cause


class _Extended:
    """A copy of the model, since BackPACK leaves hooks on modules and results on parameters."""

    def __init__(self, model: nn.Module, likelihood: Likelihood, blocks: Sequence[Block], convert: bool):
        from backpack import extend

        module = copy.deepcopy(unwrap(model)).eval().requires_grad_(False)
        names = {name for block in blocks for name in block.names}
        self._chosen = {name: p.requires_grad_() for name, p in module.named_parameters() if name in names}
        for part in module.modules():
            if getattr(part, "inplace", False):
                part.inplace = False  # type: ignore[assignment]
        self._module, self._likelihood = extend(module, use_converter=convert), likelihood
        assert likelihood.summed_criterion is not None
        self._loss = extend(likelihood.summed_criterion(reduction="sum"))

    def add(self, sums: Sequence[BlockSum], inputs: Inputs, hessian: OutputHessian) -> None:
        from backpack import backpack, extensions

        def diagonal(one: BlockSum) -> bool:
            return isinstance(one, DiagonalGGN) and one.basis.left is None and one.basis.right is None

        makers = {
            _expanded_kflr
            if isinstance(one, KroneckerGGN)
            else extensions.DiagGGNExact
            if diagonal(one)
            else extensions.SqrtGGNExact
            for one in sums
        }
        with torch.enable_grad(), WARNING_FILTERS, warnings.catch_warnings(action="ignore", category=UserWarning):
            loss = self._loss_of(self._module(*inputs.map(Tensor.clone).args), hessian)
            with backpack(*(make() for make in makers)):
                loss.backward()
        for one in sums:
            if isinstance(one, KroneckerGGN):
                factor = self._found(one.block.name, "kflr")[0]
                one.total += factor if one.total.ndim == 3 else factor.diagonal()
            elif isinstance(one, DiagonalGGN) and diagonal(one):
                squares = one.block.gather({n: self._found(n, "diag_ggn_exact").flatten() for n in one.block.names})
                one.total += squares if one.basis.prior_scale is None else squares * one.basis.prior_scale.square()
            else:
                one.add(self)

    def of(self, block: Block) -> DenseJacobian:
        roots = {name: self._found(name, "sqrt_ggn_exact").flatten(2) for name in block.names}  # (K, B, elements)
        return DenseJacobian(block.gather(roots).permute(1, 2, 0, 3, 4))

    def _found(self, name: str, field: str) -> Any:
        return getattr(self._chosen[name], field)

    def _loss_of(self, outputs: Tensor, hessian: OutputHessian) -> Tensor:
        """The Gauss-Newton matrix does not depend on the targets."""
        from backpack import extend

        if self._likelihood.family is Family.CATEGORICAL:
            return self._loss(outputs, outputs.new_zeros(len(outputs), dtype=torch.long))
        if self._likelihood.fits_noise:  # squared error has the Hessian 2
            precision = hessian.diagonal()[0]
            whiten = nn.utils.skip_init(nn.Linear, len(precision), len(precision), bias=False)
            whiten.weight = nn.Parameter((precision / 2).sqrt().diag().to(outputs), requires_grad=False)
            outputs = extend(whiten)(outputs)
        return self._loss(outputs, torch.zeros_like(outputs))


def _expanded_kflr() -> Any:
    """BackPACK's KFLR, except that a convolution's positions count as examples, where it would sum them first."""
    from backpack.extensions import KFLR
    from backpack.extensions.secondorder.hbp.convnd import HBPConvNd

    class Expanded(HBPConvNd):
        def weight(self, extension: Any, module: nn.Module, g_in: Any, g_out: Any, roots: Tensor) -> list[Tensor]:
            vectors = roots.movedim(2, -1).flatten(0, -2)
            return [vectors.T @ vectors]

    extension = KFLR()
    for rank, kind in enumerate((nn.Conv1d, nn.Conv2d, nn.Conv3d), 1):
        extension.set_module_extension(kind, Expanded(rank), overwrite=True)
    return extension
