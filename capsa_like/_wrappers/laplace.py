"""`LaplaceWrapper`, and the table of its `summary`."""

from collections.abc import Iterator, Mapping
from typing import Any, Literal, NamedTuple, Unpack

from torch import Tensor, nn

from .._autodiff.last_layer import LastLayer
from .._core.fit import Fit
from .._errors import NotFittedError, OptionError, check_choice, check_integer, check_positive
from .._laplace.curvatures import CURVATURES
from .._laplace.last_layer import LastLayerState
from .._laplace.lowrank import LowRankFactor, max_rank
from .._laplace.method import Laplace
from .._laplace.network import NetworkState
from .._model.inputs import Inputs
from .._model.parameters import parameters_by_layer, parameters_of
from .._runtime.state import tensors_in
from .._sampling.ensemble import Nested
from .._stages.noise import few_rows_note
from .base import Wrapper
from .nest import POST_HOC, CurvatureName, Layers, Level, SharedOptions, checked_layers

SECOND_ORDER_NOTE = 'Split: by a second-order formula, which fit found to be accurate. Pass link="mc" for draws.'


class LaplaceWrapper(Wrapper):
    """Uncertainty from a Gaussian around the trained weights. Nothing is trained again.

    The Gaussian has covariance Σ = (Σᵢ JᵢᵀΛᵢJᵢ + δI)⁻¹. Jᵢ is the Jacobian of the model at training example i, Λᵢ the
    Hessian of the loss in the outputs, and δ the prior's precision.

    Args:
        model: a trained module, which is never changed, or a wrapper that has trained members.
        curvature: the form of Σ: "full", "ekfac", "kfac" or "diagonal". `None` takes the first of these that is cheap
            at the model's size. "lowrank" keeps the top 64 to 512 directions of "full", for few rows and many weights.
        layers: the weights that are uncertain: "last", "all", or a list of module names. Frozen parameters are left
            out, unless all of a layer's are frozen.
        prior_precision: δ. `None` is automatic, uses `validation` if `fit` has it, and may improve between releases. Or
            a positive number, a dict of them by module name, or "evidence" or "evidence_per_layer" to maximise
            `log_evidence_`.
        fisher: how the curvature is found outside `layers="last"`. "sampled" estimates it on large data, with one
            backward pass for each example. "exact" takes one for each of an example's outputs.
        link: how Gaussian logits become probabilities: "mc" draws them, and "probit" integrates without draws.
            `None` is "mc", unless `fit` finds that a second-order formula is as good on a linear last layer.
            Regression is exact under both, up to 256 outputs a row.
        n_samples: the number of draws for "mc" and for `sample`. With more than 100, a call always draws.
        backend: what computes the curvature: "native", or "backpack" with the extra of that name.
        max_memory_gib: work that needs more is refused before it is allocated. That covers the curvature, covariances,
            and outside `layers="last"` one row's draws.
        options: those of every [`Wrapper`][capsa_like.Wrapper], such as `task`, `loss`, `output_fn` and `seed`.

    Example:
        ```python
        laplace = capsa_like.LaplaceWrapper(model, layers="all").fit(x, y)
        print(laplace.summary())
        print(laplace(x_new[:4]).epistemic)
        ```

    References:
        MacKay (1992), A Practical Bayesian Framework for Backpropagation Networks.

        Immer, Korzepa and Bauer (2021), Improving Predictions of Bayesian Neural Nets via Local Linearization.

        "kfac": Ritter, Botev and Barber (2018), A Scalable Laplace Approximation for Neural Networks.

        "ekfac": George, Laurent, Bouthillier, Ballas and Vincent (2018), Fast Approximate Natural Gradient Descent in a
        Kronecker-factored Eigenbasis.

        "lowrank": Brand (2002), Incremental Singular Value Decomposition of Uncertain Data with Missing Values.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        curvature: CurvatureName | None = None,
        layers: Layers = "last",
        prior_precision: float | Literal["evidence", "evidence_per_layer"] | Mapping[str, float] | None = None,
        fisher: Literal["sampled", "exact"] = "sampled",
        link: Literal["mc", "probit"] | None = None,
        n_samples: int = 100,
        backend: Literal["native", "backpack"] = "native",
        max_memory_gib: float = 8.0,
        **options: Unpack[SharedOptions],
    ):
        if curvature is not None:
            check_choice("curvature", curvature, CURVATURES)
        check_choice("fisher", fisher, ["sampled", "exact"])
        if link is not None:
            check_choice("link", link, ["mc", "probit"])
        check_choice("backend", backend, ["native", "backpack"])
        laplace_options: dict[str, Any] = {
            "curvature": curvature,
            "layers": checked_layers(layers),
            "prior_precision": _checked_prior(prior_precision, layers),
            "fisher": fisher,
            "link": link,
            "n_samples": check_integer("n_samples", n_samples, minimum=2),
            "backend": backend,
            "max_memory_gib": check_positive("max_memory_gib", max_memory_gib),
        }
        level = Level(POST_HOC, "LaplaceWrapper", laplace_options, Laplace, free_options=("link", "n_samples"))
        super().__init__(model, level, options)
        for names in (self.layers, self.prior_precision):
            if isinstance(names, list | dict):
                for member in self._estimator.method.models:
                    parameters_by_layer(member, names)  # raises if a name is unknown

    @property
    def prior_precision_(self) -> Tensor:
        """The δ that `fit` used for each line of `summary`, or for each row of a linear last layer's weight."""
        return self._estimator.for_each_member(
            self._estimator.required_fit(), lambda method, fit: method.prior_precision(fit).clone()
        )

    @property
    def log_evidence_(self) -> float:
        """The Laplace estimate of the training data's log marginal likelihood, under the prior that `fit` used."""
        fit = self._estimator.required_fit()
        if fit.parts:
            raise OptionError("The evidence is defined for one model, and this wrapper has members. Wrap one model.")
        if not fit.task.loss_is_nll:
            raise OptionError(
                "This loss is not a negative log likelihood, so there is no evidence. Fit without loss to get it."
            )
        if fit.state.log_evidence is None:
            raise NotFittedError("This fit has no log evidence. Call .fit again, with targets.")
        return fit.state.log_evidence

    def summary(self) -> str:
        """A table of the parameter groups, with each one's structure, memory and prior, and of what is held fixed."""
        fit, method = self._estimator.required_fit(), self._estimator.method
        if not isinstance(method, Nested):
            table = _summary(method, fit)
            return f"{table}\n{SECOND_ORDER_NOTE}" if fit.second_order and method.allows_second_order(fit) else table
        tables = map(_summary, method.methods(fit), fit.parts)
        return "\n\n".join(f"member {member}\n{table}" for member, table in zip(method.grid, tables, strict=True))

    def covariance(self, *args: Any, **kwargs: Any) -> Tensor:
        """The covariance J Σ Jᵀ of the model's outputs, for each row, token or pixel.

        Args:
            args: the model's positional arguments.
            kwargs: its keyword arguments.

        Returns:
            A tensor shaped `(..., outputs, outputs)`. Around trained members, it has a leading axis for each level of
            them.
        """
        inputs = Inputs(args, kwargs)
        with self._estimator.call_context(inputs) as whole:
            return self._estimator.for_each_member(whole, lambda method, fit: method.predictor(fit).covariance(inputs))


def _checked_prior(prior: Any, layers: Any) -> float | str | dict[str, float] | None:
    if isinstance(prior, str):
        check_choice("prior_precision", prior, ["evidence", "evidence_per_layer"])
    if prior is None or isinstance(prior, str):
        return prior
    if not isinstance(prior, Mapping):
        return check_positive("prior_precision", prior)
    if layers == "last":
        raise OptionError("A prior_precision for each layer needs layers='all' or a list. For 'last', pass a number.")
    return {name: check_positive(f"prior_precision[{name!r}]", value) for name, value in prior.items()}


class _Line(NamedTuple):
    """One line of `summary`."""

    names: list[str]
    label: str
    structure: str
    n_parameters: int
    n_bytes: int
    precision: float | None


def _summary(method: Any, fit: Fit) -> str:
    sizes = {name: parameter.numel() for name, parameter in parameters_of(method.model).items()}
    if isinstance(fit.state, LastLayerState):
        return _table([_last_layer_line(fit.state, method.predictor(fit).layer)], sizes)
    lines = [_table(list(_block_lines(fit.state, sizes)), sizes)]
    if isinstance(factor := fit.state.posterior.factors[0], LowRankFactor):
        rank, n_weights = factor.directions.shape
        lines.append(f"Rank: {rank} of at most {max_rank(n_weights)}. All other directions keep the prior.")
    return "\n".join(filter(None, [*lines, few_rows_note(fit)]))


def _last_layer_line(state: LastLayerState, layer: LastLayer) -> _Line:
    basis, structure = state.posterior.factors[0].basis, state.curvature
    if basis.right is not None and basis.left is None:
        structure += ", diagonal over outputs"
    precisions = state.prior_precision.unique().tolist()
    n_bytes = sum(tensor.nbytes for tensor in tensors_in([state.posterior, state.prior_precision]))
    precision = precisions[0] if len(precisions) == 1 else None
    names = layer.names()
    return _Line(names, ", ".join(names), structure, state.posterior.size, n_bytes, precision)


def _block_lines(state: NetworkState, sizes: dict[str, int]) -> Iterator[_Line]:
    factors = state.posterior.factors
    for index, (block, precision) in enumerate(zip(state.blocks, state.prior_precision.tolist(), strict=True)):
        label, structure = block.parameter, CURVATURES[state.curvature].describe(block)
        if block.slices[0][1] != slice(0, sizes[block.parameter]):
            label += f" from element {block.start}"
        if block.bias is not None:
            label += f", {block.bias}"
        if block.parameter in state.unreached:
            structure += "; no gradient in fit"
        factor = factors[0 if factors[0].joint else index]
        n_bytes = sum(tensor.nbytes for tensor in tensors_in(factor)) * block.size // factor.variances.numel()
        yield _Line(block.names, label, structure, block.size, n_bytes, precision)


def _table(lines: list[_Line], sizes: dict[str, int]) -> str:
    """Format the lines with their totals, and with what is held fixed. `sizes` covers all the model's parameters."""
    cells = [("parameters", "structure", "count", "memory", "prior precision")]
    for line in lines:
        precision = "" if line.precision is None else f"{line.precision:.3g}"
        cells.append((line.label, line.structure, f"{line.n_parameters:,}", _memory(line.n_bytes), precision))
    n_uncertain = sum(line.n_parameters for line in lines)
    cells.append(("all of these", "", f"{n_uncertain:,}", _memory(sum(line.n_bytes for line in lines)), ""))
    uncertain = {name for line in lines for name in line.names}
    if fixed := [name for name in sizes if name not in uncertain]:
        others = f" and {len(fixed) - 2} more" if len(fixed) > 2 else ""
        count = sum(sizes[name] for name in fixed)
        cells.append((", ".join(fixed[:2]) + others, "held fixed: frozen, or not in layers", f"{count:,}", "", ""))
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    rows = (zip(row, "<<>>>", widths, strict=True) for row in cells)
    return "\n".join("  ".join(f"{cell:{side}{width}}" for cell, side, width in row).rstrip() for row in rows)


def _memory(n_bytes: int) -> str:
    return f"{n_bytes / 2**20:,.1f} MiB" if n_bytes >= 2**20 else f"{n_bytes / 2**10:,.1f} KiB"
