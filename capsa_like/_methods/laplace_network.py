"""Laplace on any set of parameters, which needs the gradients of the outputs."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor, nn

from .._curvature import MOST_DENSE
from .._errors import CapsaWarning, ModelError, OptionError
from .._influence.gradients import Gradients
from .._influence.network import NetworkGradients
from .._last_layer.ends import find_ends
from .._likelihoods import REGRESSION
from .._model import offsets
from .._model.batches import Inputs
from .._model.data import Data
from .._model.first_look import require_repeatable
from .._model.outputs import Runner, alike
from .._model.task import Task
from .._model.twin import alias, twin
from .._network.backpack import BackpackPasses
from .._network.blocks import Block, find_blocks
from .._network.learn import learn
from .._network.passes import Passes
from .._network.posterior import Factor, Posterior
from .._network.predict import MOST_CLASSES, Link, Predictor
from .._network.sums import dense_factors, peak_bytes
from .._network.units import head_units, squared_norm
from .._output import UncertaintyOutput, concatenate
from .._tracing.selection import members, parameters_of, select
from .._tracing.trace import Network, Trace
from .._tracing.tracer import Tracer
from .fit import Fit
from .laplace_engine import Engine, Settings
from .laplace_summary import Group

_MOST_EKFAC = 2**20  # parameters


class NetworkLaplace(Engine):
    def __init__(self, model: nn.Module, runner: Runner, settings: Settings):
        super().__init__(model, runner, settings)
        self._ready: tuple[Fit, Predictor] | None = None

    def learn(self, task: Task, data: Data, validation: Data | None, noise: Tensor | None) -> Fit:
        layers = self.settings.layers
        return self.learn_on(select(self.model, [""] if layers == "all" else layers), task, data, validation, noise)

    def learn_on(
        self, names: Sequence[str], task: Task, data: Data, validation: Data | None, noise: Tensor | None
    ) -> Fit:
        settings, network = self.settings, Network(self.model, self.runner, task, frozenset(names))
        inputs = data.preview()[0].inputs
        require_repeatable(self.model, self.runner, inputs)
        few = Tracer(network).few(inputs)
        trace = Trace(network, few)
        blocks, like = find_blocks(trace), trace.reading.outputs.new_zeros(())
        structure = settings.curvature or self._default_curvature(blocks, trace, data, like)
        self.require_room(
            structure,
            f"over {sum(block.size for block in blocks):,} parameters",
            lambda curvature: peak_bytes(blocks, curvature, like.element_size()),
            "fewer layers",
        )
        self._check_gradients(network, few, trace.reached())
        weights = {name: leaf.detach().flatten().to(like.dtype) for name, leaf in trace.leaves.items()}
        prior = settings.prior_precision
        relative = task.name in REGRESSION and not isinstance(prior, float | dict)
        units: list[Tensor | None] = head_units(blocks, weights, self._head(few)) if relative else [None] * len(blocks)
        kind = BackpackPasses if settings.backend == "backpack" else Passes
        passes = kind(self._tracer(task, blocks, structure), blocks, units, structure, settings.seed, like)

        def squared_norms() -> list[float]:
            pairs = zip(blocks, units, strict=True)
            return [squared_norm(block, weights, own) * (block.name in passes.reached) for block, own in pairs]

        given = self._given_precisions(blocks, prior) if isinstance(prior, float | dict) else prior
        solution = learn(passes, data, validation, given, noise, squared_norms)
        tensors, factors = solution.posterior.stored()
        precisions = [delta / _size(own) ** 2 for delta, own in zip(solution.deltas, units, strict=True)]
        tensors["precision"] = like.new_tensor(precisions, dtype=torch.float64)
        unreached = sorted(set(names) - passes.reached)
        facts = {"factors": factors, "unreached": unreached, "log_evidence": solution.log_evidence}
        facts["curvature"] = structure
        return Fit(task, solution.noise if task.name == "regression" else None, tensors, facts)

    def _default_curvature(self, blocks: list[Block], trace: Trace, data: Data, like: Tensor) -> str:
        """The most exact that is cheap. EKFAC takes a second pass, and the dense one a gradient for every output."""
        size, single = sum(block.size for block in blocks), trace.reading.layout.one_a_row
        if size <= MOST_DENSE and single:
            return "full"
        fits = peak_bytes(blocks, "ekfac", like.element_size()) <= self.settings.max_memory_gib * 2**30
        return "ekfac" if size <= _MOST_EKFAC and fits and data.repeats else "kfac"

    def _tracer(self, task: Task, blocks: list[Block], curvature: str) -> Tracer:
        dense = [block for block in blocks if block.kind == "flat" or curvature == "full"]
        names, flat = ({name for block in some for name in block.names} for some in (blocks, dense))
        return Tracer(Network(self.model, self.runner, task, names, flat))

    def _head(self, inputs: Inputs) -> list[str]:
        try:
            return find_ends(self.model, self.runner, inputs).parameters
        except ModelError:  # it has no linear layer
            return []

    def _check_gradients(self, network: Network, inputs: Inputs, reached: set[str]) -> None:
        """A parameter without a gradient is harmless if it is unused. Changing it tells."""
        if not reached:
            raise ModelError(
                f"The model's output has no gradient in the parameters of layers={self.settings.layers!r}. "
                "They are unused, or no_grad, detach or TorchScript hides them. Name other layers."
            )
        hidden = sorted(set(network.names) - reached)
        if not hidden:
            return

        def changed(name: str, tensor: Tensor) -> Tensor:
            return 1.5 * tensor.detach() + 0.1 if name in hidden else alias(name, tensor)

        modules = twin(self.model), twin(self.model, substitute=changed)
        if not alike(*(self.runner(module, inputs).output for module in modules)):
            warnings.warn(
                f"The output has no gradient in {hidden[:5]}{' and others' * (len(hidden) > 5)}, though it depends on "
                "some of them, so they count as certain. Remove the no_grad or detach that hides them, or freeze them.",
                CapsaWarning,
                stacklevel=7,
            )

    def _given_precisions(self, blocks: list[Block], prior: float | dict[str, float]) -> list[float]:
        """Where the names of a dict overlap, the smallest layer wins."""
        if not isinstance(prior, dict):
            return [prior] * len(blocks)
        layers = sorted(zip(members(self.model, prior), prior.values(), strict=True), key=lambda pair: -len(pair[0]))
        own = {name: delta for names, delta in layers for name in names}
        if missing := [name for block in blocks for name in block.names if name not in own]:
            raise OptionError(
                f'prior_precision has no value for {missing[:5]}. Add their layers, or "" for all others.'
            )
        if split := next((block for block in blocks if len({own[name] for name in block.names}) > 1), None):
            raise OptionError(f"{split.name} and {split.bias} share one prior, but prior_precision gives them two.")
        return [own[block.name] for block in blocks]

    def _predictor(self, fit: Fit, inputs: Inputs) -> Predictor:
        """Kept between calls, with the plans that its tracer has made."""
        ready = self._ready
        if ready is None or ready[0] is not fit:
            posterior = Posterior.load(fit.tensors, fit.facts["factors"])
            tracer = self._tracer(fit.task, posterior.blocks, fit.facts["curvature"])
            ready = fit, Predictor(tracer, posterior, self.settings.max_memory_gib)
        if (dtype := ready[1].tracer.plan(inputs).dtype) != ready[1].posterior.factors[0].variances.dtype:
            with torch.inference_mode(False):
                tensors = {name: tensor.to(dtype) for name, tensor in fit.tensors.items()}
            ready = fit, replace(ready[1], posterior=Posterior.load(tensors, fit.facts["factors"]))
        self._ready = ready
        return ready[1]

    def decompose(self, inputs: Inputs, fit: Fit) -> UncertaintyOutput:
        predictor, settings = self._predictor(fit, inputs), self.settings
        link = Link(None, settings.n_samples, settings.seed)
        if settings.link == "mc":
            size = min(fit.task.n_outputs, MOST_CLASSES)
            link = replace(link, normal=self.shared_normal(size, predictor.posterior.factors[0].variances))
        parts = []
        for _, reading, out in predictor.decompose(inputs, link, fit.noise):
            offsets.note(self.model, fit.task, reading.outputs)
            parts.append(reading.layout.restore_output(out))
        return concatenate(parts)

    def sample(self, inputs: Inputs, fit: Fit) -> Tensor:
        parts = self._predictor(fit, inputs).moves(inputs, self.settings.n_samples, self.settings.seed)
        return torch.cat([reading.layout.restore(reading.outputs + moves) for _, reading, moves in parts], 1)

    def covariance(self, inputs: Inputs, fit: Fit) -> Tensor:
        predictor = self._predictor(fit, inputs)
        plan = predictor.tracer.plan(inputs)
        self.require_covariances(plan.positions * (inputs.rows or 1), fit.task.n_outputs, plan.dtype)
        parts = predictor.covariances(inputs)
        return torch.cat([reading.layout.restore_covariance(matrices) for reading, matrices in parts])

    def gradients(self, fit: Fit, data: Data) -> Gradients:
        predictor = self._predictor(fit, data.preview()[0].inputs)
        return NetworkGradients(predictor.tracer, predictor.posterior, fit.noise)

    def stiffened(self, fit: Fit, factor: float) -> Fit:
        def stiffer(own: Factor, precision: float) -> Factor:
            return replace(own, variances=1 / (1 / own.variances + (factor - 1) * _delta(own, precision)))

        precision, factors = fit.tensors["precision"], Posterior.load(fit.tensors, fit.facts["factors"]).factors
        tensors = Posterior(list(map(stiffer, factors, precision.tolist()))).stored()[0]
        return replace(fit, tensors=tensors | {"precision": factor * precision})

    def perturb(self, fit: Fit, gradients: list[Tensor], normal: Callable[[Tensor], Tensor]) -> None:
        factors = Posterior.load(fit.tensors, fit.facts["factors"]).factors
        for own, factor, precision in zip(gradients, factors, fit.tensors["precision"].tolist(), strict=False):
            units = factor.basis.units
            own += _delta(factor, precision) ** 0.5 * normal(own) / (1 if units is None else units)

    def groups(self, fit: Fit) -> list[Group]:
        posterior, sizes = (
            Posterior.load(fit.tensors, fit.facts["factors"]),
            {n: p.numel() for n, p in parameters_of(self.model).items()},
        )
        precisions = fit.tensors["precision"].tolist()
        found: list[Group] = []
        for factor in posterior.factors:
            held = sum(t.nbytes for t in (*vars(factor.basis).values(), factor.variances) if t is not None)
            for block in factor.blocks:
                whole = block.runs[0][1] == slice(0, sizes[block.name])
                rows = "" if whole else f" from element {block.start}"
                bias = "" if block.bias is None else f", {block.bias}"
                unreached = "; no gradient in fit" * (block.name in fit.facts["unreached"])
                share = held * block.size // factor.variances.numel()
                found.append(
                    Group(
                        block.name + rows + bias,
                        _structure(block, fit.facts["curvature"]) + unreached,
                        block.size,
                        share,
                        precisions[len(found)],
                    )
                )
        return found


def _structure(block: Block, curvature: str) -> str:
    if curvature in ("diagonal", "full"):
        return curvature
    if block.kind == "flat":
        return "diagonal"
    sides = [side for side, dense in zip(("outputs", "inputs"), dense_factors(block), strict=True) if not dense]
    return curvature + (f", diagonal over {' and '.join(sides)}" if sides else "")


def _delta(factor: Factor, precision: float) -> float:
    """The prior precision in a factor's own units, which for a joint one are those of δ."""
    return 1.0 if factor.joint else precision * _size(factor.basis.units) ** 2


def _size(units: Tensor | None) -> float:
    return 1.0 if units is None else float(units.log().mean().exp())
