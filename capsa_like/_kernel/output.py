"""The result that every wrapper returns, the functions that transform and join results, and its form as a pytree."""

import json
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import torch
from torch import Tensor

from .._errors import DataError, MissingAttributeError, WrongTypeError, check_choice, check_fraction
from .._runtime import registry
from .._runtime.torch_private import GetAttrKey, register_pytree_node, tree_map_only
from .arrays import (
    UncertaintyArrays,
    as_dict,
    as_frame,
    deserialise_index,
    index_of,
    require_same_order,
    serialise_index,
    shaped_like,
    to_numpy,
)
from .distributions import shape_after_mask

if TYPE_CHECKING:
    import pandas

Measure = Literal["entropy", "variance", "pairwise_kl"]

_FIELDS = ("prediction", "logits", "total", "aleatoric", "epistemic", "components", "prediction_std")
_MAPPED_FIELDS = (*_FIELDS, "corrected_components")  # those that `map_fields` transforms
_mapped_fields = operator.attrgetter(*_MAPPED_FIELDS)
_FIELDS_BY_SOURCE = ("components", "corrected_components")
_SETTING_DEFAULTS = {"ignore_index": None, "task_config": "", "measure": "entropy", "fit_id": "", "residual_shape": ""}
_ONE_ROW = "one row"  # the attribute that flags a result without its row axis, which shapes cannot always tell
_CONTEXT_KEY = "about"
_TRAINER_PADDING = -100
_NOT_A_TENSOR = (
    "An UncertaintyOutput is not a tensor. Use its .logits where you used the model's output, "
    "or .prediction for probabilities and regression means. To move or cast it, use .to()."
)


@registry.pickled
@dataclass(eq=False, repr=False)  # not frozen, since Lightning moves and casts a dataclass by setting its fields
class UncertaintyOutput:
    """A prediction and its uncertainty. Every wrapper returns one.

    It has a length, indexes by row, moves with `to`, joins others with [`cat`][capsa_like.cat], and is a pytree. It is
    not a tensor: use `.logits` where you used the model's output.

    | field | classes and binary labels | regression, counts and quantiles |
    |---|---|---|
    | `prediction` | the mean probabilities | the mean |
    | `logits` | their log, or a binary label's logit | `prediction`, or its log for counts |
    | `total` | the entropy of `prediction`, in nats | the variance of the target |
    | `aleatoric` | the mean entropy of the draws | the mean variance of the noise |
    | `epistemic` | the mutual information | the variance of the mean |

    `prediction`, `logits` and `prediction_std` have the shape of the model's output. So do the three uncertainties,
    less the class axis in classification.

    B draws understate `epistemic` by about 1/B, which is a fifth for an ensemble of five. Laplace matches its draws to
    the exact mean and variance, which removes that bias where the variance is small. Sampling error remains: with 100
    draws, a confident row's small `epistemic` can be several times off. Raise `n_samples` if single rows matter.

    Attributes:
        prediction: the mean over draws of the probabilities, or of the regression output.
        logits: `prediction` on the scale of the model's own output.
        total: `aleatoric + epistemic`.
        aleatoric: the noise in the target, which more data would not remove.
        epistemic: the disagreement between draws, which more data would reduce.
        components: `epistemic` by source: "posterior", "bootstrap", "dropout" or "seeds", or "model" for a bare model.
            Nested wrappers have several, and calibration can add "misfit" and "extrapolation". They sum to `epistemic`.
        prediction_std: the standard deviation of `prediction` over draws.
        task: the task's name, such as "classification".
        corrected_components: unbiased estimates of "resampling" and "seeds" where there are both, and otherwise empty.
            One row's can be negative, and they need not sum to `epistemic`.
        mask: `True` at the real tokens or pixels, over the first axes of `total`. `None` if no padding is known.
        method: the wrappers that made the result. It is empty for draws that were made elsewhere.
        ignore_index: the wrapper's, which metrics, plots and rules then leave out of the targets.
        task_config: what the task's name leaves open, such as the levels of quantiles, as JSON. Empty if nothing.
        extras: further fields with one value for each row, which can also be read as attributes.
        measure: how the uncertainty of labels was measured: "entropy", as in the table, or "variance" or "pairwise_kl",
            as in [`decompose`][capsa_like.decompose].
        fit_id: which fit of which model made the result, so that a rule can refuse another's. It is empty where that
            is unknown, as after joining the results of different fits.
        learnt_rows: an opaque sketch, by which a rule's `fit` recognises the rows that the wrapper was fitted on.
        index: the pandas index of the rows, if `predict` was given a data frame or a series. Otherwise `None`.
        residual_shape: an opaque form of the shape that `quantile` and `cdf` follow. It is empty for a Gaussian.

    Example:
        ```python
        out = wrapped(x_new)
        uncertain = out[out.epistemic.topk(3).indices]
        print(uncertain.prediction, uncertain.aleatoric, uncertain.novelty)
        print(uncertain[0].to_dict())  # ready for JSON
        ```

    References:
        Depeweg, Hernández-Lobato, Doshi-Velez and Udluft (2018), Decomposition of Uncertainty in Bayesian Deep Learning
        for Efficient and Risk-sensitive Learning.
    """

    prediction: Tensor
    logits: Tensor
    total: Tensor
    aleatoric: Tensor
    epistemic: Tensor
    components: dict[str, Tensor]
    prediction_std: Tensor
    task: str
    corrected_components: dict[str, Tensor] = field(default_factory=dict)
    mask: Tensor | None = None
    method: str = ""
    ignore_index: int | None = None
    task_config: str = ""
    extras: dict[str, Tensor] = field(default_factory=dict)
    measure: Measure = "entropy"
    fit_id: str = ""
    learnt_rows: str = ""
    index: Any = None
    residual_shape: str = ""

    @property
    def novelty(self) -> Tensor | Any:  # `Any` stands for `None`, so that users of `wrap` need no check
        """−log of the chance that an in-distribution row looks as unusual as each. `None` without `NoveltyWrapper`."""
        return self.extras.get("novelty")

    @property
    def unit(self) -> str:
        """The unit of `total`, `aleatoric` and `epistemic`: "nats" or "variance"."""
        likelihood = registry.find("likelihood", self.task, json.loads(self.task_config or "{}").get("module"))
        return "variance" if self.measure == "variance" else getattr(likelihood, "unit", "values")

    def span(self, start: Any, end: Any, *, score: Literal["nll", "total", "aleatoric", "epistemic"] = "nll") -> Tensor:
        """The uncertainty of the tokens `start:end`, as one number for each row. Higher is less certain.

        Args:
            start: the position of the first token, or one for each row. A result of one row takes any number.
            end: one past the last token, as in a slice.
            score: "nll" is −log of the chance that every token of the span has its predicted label, or in question
                answering that the answer is this span. "total", "aleatoric" and "epistemic" add up that field.
        """
        check_choice("score", score, ["nll", "total", "aleatoric", "epistemic"])
        return self._likelihood().span(self, start, end, score)

    def quantile(self, levels: Any) -> Tensor:
        """The target's quantiles, shaped `(*prediction.shape, levels)`. A single number as `levels` adds no axis.

        A regression's distribution has the shape of the validation residuals, in units of `total.sqrt()`, so it can be
        skewed. Without labelled validation data it is Gaussian. Counts get a log-normal rate with the variance
        `epistemic`, and whole numbers as quantiles. Other tasks refuse.

        Args:
            levels: one or more chances, each above 0 and below 1.

        Example:
            ```python
            forecast = capsa_like.decompose(torch.randn(5, 4), task="regression", variance=1.0)
            low, median, high = forecast.quantile([0.05, 0.5, 0.95]).unbind(-1)
            print(forecast.cdf(high), 1 - forecast.cdf(2.0))  # 0.95, and the chance of a target above 2
            ```
        """
        distribution = self._likelihood().distribution(self)
        z = torch.special.ndtri(torch.tensor(_checked_levels(levels), dtype=torch.float64, device="cpu"))
        values = distribution.quantile(z.to(self.prediction).view(-1, *[1] * self.prediction.ndim)).to(self.prediction)
        return values.movedim(0, -1) if isinstance(_as_list(levels), list | tuple) else values[0]

    def cdf(self, y: Any) -> Tensor:
        """The chance that each target is at most `y`, under the distribution of `quantile`. A NaN gives NaN.

        Args:
            y: one number, or a tensor, array or series with a value for each prediction. With as many axes as
                `prediction`, it broadcasts. Several values for each go on a new last axis, which the result keeps.
        """
        require_same_order("The result and y", self.index, index_of(y))
        distribution, values = self._likelihood().distribution(self), shaped_like(y, self.prediction)
        if values.ndim > self.prediction.ndim:
            return distribution.cdf(values.movedim(-1, 0)).movedim(0, -1).to(self.prediction)
        return distribution.cdf(values).to(self.prediction)

    def _likelihood(self) -> Any:
        stored = json.loads(self.task_config or "{}")
        return registry.lookup("likelihood", self.task, stored.get("module"))(**stored.get("config", {}))

    def to(self, *args: Any, **kwargs: Any) -> "UncertaintyOutput":
        """A copy with every field moved or cast.

        Args:
            args: those of `Tensor.to`, such as a device or a dtype.
            kwargs: its keyword arguments.
        """
        moved = map_values(lambda tensor: tensor.to(*args, **kwargs), self)
        return with_fields(moved, mask=None if self.mask is None else self.mask.to(moved.total.device))

    def cpu(self) -> "UncertaintyOutput":
        """The result on the CPU."""
        return self.to("cpu")

    def detach(self) -> "UncertaintyOutput":
        """The result without its gradients."""
        return map_values(Tensor.detach, self)

    def numpy(self) -> UncertaintyArrays:
        """The same fields as NumPy arrays, from any device."""
        tensors = {name: getattr(self, name) for name in (*_MAPPED_FIELDS, "novelty", "mask")}
        arrays = tree_map_only(Tensor, to_numpy, tensors)
        measure = "variance" if self.unit == "variance" else self.measure
        return UncertaintyArrays(**arrays, task=self.task, method=self.method, measure=measure)

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain lists and strings, for JSON. NaN and infinities, which JSON lacks, become `None`."""
        return as_dict(self.numpy())

    def to_frame(self, *, levels: Any = None) -> "pandas.DataFrame":
        """A pandas frame with one line for each row. It needs pandas.

        A field with a value for each class or output has a column for each, such as `prediction_0`. A classifier also
        gets its `label`, and that label's `probability`. On tokens or pixels, a cell holds the row's array, and a
        text's padding is left out. The frame has the result's `index`, if there is one.

        Args:
            levels: those of `quantile`, to add a column for each, such as `quantile_0.05`.
        """
        out, quantiles = with_row_axis(self), {}
        if levels is not None:
            levels = _checked_levels(levels)
            by_level = zip(levels, out.quantile(levels).unbind(-1), strict=True)
            quantiles = {f"quantile_{level:.7g}": to_numpy(values) for level, values in by_level}
        frame = as_frame(out.numpy(), quantiles)
        return frame if self.index is None else frame.set_axis(self.index)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Any]) -> "UncertaintyOutput":
        """The result that `transformers.Trainer` has collected from `as_model(with_uncertainty=True)`.

        Args:
            arrays: the last item of the `predictions` that `Trainer.predict` returns.
        """
        if not isinstance(arrays, Mapping) or _CONTEXT_KEY not in arrays:
            raise DataError("from_arrays takes the dict that Trainer collects: trainer.predict(data).predictions[-1].")

        def to_tensors(tree: Any) -> Any:
            return {k: to_tensors(v) for k, v in tree.items()} if isinstance(tree, Mapping) else torch.as_tensor(tree)

        (context,) = arrays[_CONTEXT_KEY]
        fields = to_tensors(arrays)
        mask, extras = fields.pop("mask", None), fields.pop("extras", {})
        out = _unflatten([fields[name] for name in _MAPPED_FIELDS if name in fields], context)
        if mask is not None and (padding := mask == _TRAINER_PADDING).any():
            out = map_fields(lambda t: t.masked_fill(padding[(..., *[None] * (t.ndim - padding.ndim))], 0), out)
        return replace(out, mask=None if mask is None else mask == 1, extras=extras)

    def __getitem__(self, rows: Any) -> "UncertaintyOutput":
        if isinstance(rows, str):
            raise WrongTypeError(f"An UncertaintyOutput is indexed by row. Read a field as in out.{rows}.")
        if isinstance(rows, tuple) and len(rows) != 1:
            raise WrongTypeError(f"Only rows can be indexed, but the index has {len(rows)} axes. {_NOT_A_TENSOR}")
        if hasattr(rows, "iloc"):  # a pandas series, which torch would read by its labels
            require_same_order("The result and the series that selects its rows", self.index, rows.index)
            rows = rows.to_numpy(copy=True)
        selected = map_fields(lambda tensor: tensor[rows], self)
        lost_axes = self.total.ndim - selected.total.ndim
        by_mask = getattr(rows, "ndim", 0) > 0  # a mask over tokens removes an axis too, but leaves rows
        vars(selected)[_ONE_ROW] = (lost_axes > 0 and not by_mask) or (lost_axes == 0 and _is_one_row(self))
        if by_mask and lost_axes > 0:
            selected.residual_shape = shape_after_mask(self.residual_shape)
        selected.index = None if self.index is None else _index_at(self, rows)
        if self.mask is None and not self.extras:
            return selected
        extras = {name: _select_by_row(values, rows) for name, values in self.extras.items()}
        return with_fields(selected, mask=None if self.mask is None else self.mask[rows], extras=extras)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name != "index"}
        return state if self.index is None else state | {"index": serialise_index(self.index)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"corrected_components": {}, "extras": {}} | state)  # older pickles lack them
        self.index = deserialise_index(state["index"]) if "index" in state else None

    def __len__(self) -> int:
        if not self.total.ndim:
            raise WrongTypeError("This result is one row, so it has no length. A slice, as in out[:1], keeps the rows.")
        return len(self.total)

    def __iter__(self) -> Iterator["UncertaintyOutput"]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        parts = {"total": self.total, "aleatoric": self.aleatoric, "epistemic": self.epistemic}
        real: Any = ... if self.mask is None else self.mask
        means = ", ".join(f"{name} {part.detach()[real].nanmean():.3g}" for name, part in parts.items())
        if self.novelty is not None:
            means += f"; mean novelty {self.novelty.nanmean():.3g}"
        return (
            f"UncertaintyOutput(task={self.task!r}, shape={tuple(self.prediction.shape)}, "
            f"components={list(self.components)}; mean {self.unit}: {means})"
        )

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        raise WrongTypeError(_NOT_A_TENSOR)

    if not TYPE_CHECKING:  # a type checker would take these for a promise that any field or operator works

        def __getattr__(self, name: str) -> Tensor:
            if name in vars(self).get("extras", ()):
                return self.extras[name]
            fields = f"Its fields are {', '.join(_MAPPED_FIELDS)}, novelty, mask, method and task."
            hint = _NOT_A_TENSOR if hasattr(Tensor, name) else fields
            raise MissingAttributeError(f"UncertaintyOutput has no attribute {name!r}. {hint}")

        def _refuse(self, *_: Any, **__: Any) -> NoReturn:
            raise WrongTypeError(_NOT_A_TENSOR)

        __array__ = __float__ = __neg__ = __pow__ = __matmul__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
        __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = __rtruediv__ = _refuse


def _as_list(values: Any) -> Any:
    return values.tolist() if hasattr(values, "tolist") else values


def _checked_levels(levels: Any) -> list[float]:
    levels = _as_list(levels)
    return [check_fraction("A level", level) for level in (levels if isinstance(levels, list | tuple) else [levels])]


def with_fields(out: UncertaintyOutput, **changes: Any) -> UncertaintyOutput:
    """Do what `dataclasses.replace` does, in a tenth of its time: every call of a wrapper makes several copies."""
    copy = object.__new__(UncertaintyOutput)
    vars(copy).update(vars(out), **changes)
    return copy


def map_fields(function: Callable[..., Tensor], *outputs: UncertaintyOutput) -> UncertaintyOutput:
    """Apply `function` to the corresponding tensors of the outputs. The mask and the extras stay the first's."""
    mapped = with_fields(outputs[0])
    for name, values in zip(_MAPPED_FIELDS, zip(*map(_mapped_fields, outputs), strict=True), strict=True):
        if name in _FIELDS_BY_SOURCE:
            setattr(mapped, name, {source: function(*[parts[source] for parts in values]) for source in values[0]})
        else:
            setattr(mapped, name, function(*values))
    return mapped


def map_values(function: Callable[[Tensor], Tensor], out: UncertaintyOutput) -> UncertaintyOutput:
    """Apply `function` to every tensor of a result but its mask."""
    extras = {name: function(values) for name, values in out.extras.items()}
    return with_fields(map_fields(function, out), extras=extras)


def concatenate(outputs: Sequence[UncertaintyOutput]) -> UncertaintyOutput:
    """Join outputs along their rows."""
    if len(outputs) == 1:
        return outputs[0]
    joined = map_fields(lambda *fields: torch.cat(fields), *outputs)
    mask = None if outputs[0].mask is None else torch.cat([out.mask for out in outputs])  # type: ignore[misc]
    return replace(joined, mask=mask, extras=joined_extras(outputs))


def joined_extras(outputs: Sequence[UncertaintyOutput]) -> dict[str, Tensor]:
    return {name: torch.cat([out.extras[name] for out in outputs]) for name in outputs[0].extras}


def with_index(out: UncertaintyOutput, parts: Sequence[Any]) -> UncertaintyOutput:
    """Give a joined result the pandas indexes of its parts, or no index unless they label all its rows."""
    if not parts or any(part is None for part in parts) or sum(map(len, parts)) != len(out):
        return with_fields(out, index=None)
    return with_fields(out, index=parts[0].append(list(parts[1:])) if len(parts) > 1 else parts[0])


def with_row_axis(out: UncertaintyOutput) -> UncertaintyOutput:
    """Turn a single row, such as `out[0]`, back into a batch of one. Leave any other result as it is."""
    return out[None] if _is_one_row(out) else out


def _is_one_row(out: UncertaintyOutput) -> bool:
    return vars(out).get(_ONE_ROW, False) or not out.total.ndim


def _index_at(out: UncertaintyOutput, rows: Any) -> Any:
    """Return the pandas index of `out[rows]`. A mask over tokens gives each token the label of its row."""
    if _is_one_row(out):
        return out.index if rows is None else None
    numbers = torch.arange(len(out), device=out.total.device)
    chosen = _select_by_row(numbers, rows)
    return out.index[chosen.reshape(-1).cpu().numpy()] if chosen.ndim <= 1 else None


def _select_by_row(values: Tensor, rows: Any) -> Tensor:
    """Index one value for each row. A mask over tokens or outputs gives each the value of its row."""
    if values.ndim == 1 and getattr(rows, "ndim", 0) > 1 and torch.as_tensor(rows).dtype == torch.bool:
        values = values.view(-1, *[1] * (rows.ndim - 1)).expand(rows.shape)
    return values[rows]


def require_same_fit(who: str, fitted_on: str, given: str) -> None:
    """Refuse a result whose `fit_id` is not the one that `who` was fitted on. An unknown id passes."""
    if fitted_on and given and fitted_on != given:
        raise DataError(
            f"{who} was fitted on the results of another model, or of another fit of this wrapper, and holds only for "
            "those. Fit it again on these results, or load the wrapper that was saved with it."
        )


def to_trainer_dict(out: UncertaintyOutput) -> dict[str, Any]:
    """Return nested dicts of tensors, which is all that `transformers.Trainer` can collect. `from_arrays` undoes it.

    The strings travel as a key. Tokens always get a mask, in which the −100 that joins batches marks padding too.
    """
    fields = {name: getattr(out, name) for name in (*_MAPPED_FIELDS, "extras") if name in _FIELDS or getattr(out, name)}
    if out.mask is not None or out.prediction.ndim > 2:
        fields["mask"] = (torch.ones_like(out.total) if out.mask is None else out.mask).to(torch.int8)
    _, context = _flatten(with_fields(out, mask=None, extras={}))
    return fields | {_CONTEXT_KEY: {context: out.total.new_zeros(len(out))}}


def _optional_children(out: UncertaintyOutput) -> list[str]:
    names = [] if out.mask is None else ["mask"]
    return [*names, "extras"] if out.extras else names


def _child_names(out: UncertaintyOutput) -> list[str]:
    return [*(_MAPPED_FIELDS if out.corrected_components else _FIELDS), *_optional_children(out)]


def _flatten(out: UncertaintyOutput) -> tuple[list[Any], str]:
    """Return the pytree's children, and its context "task|method|optional children|settings", less empty ends."""
    settings = {name: value for name, default in _SETTING_DEFAULTS.items() if (value := getattr(out, name)) != default}
    context = [out.task, out.method, ",".join(_optional_children(out)), json.dumps(settings) if settings else ""]
    return [getattr(out, name) for name in _child_names(out)], "|".join(context).rstrip("|")


def _flatten_with_keys(out: UncertaintyOutput) -> tuple[list[Any], str]:
    children, context = _flatten(out)
    return [(GetAttrKey(name), child) for name, child in zip(_child_names(out), children, strict=True)], context


def _unflatten(children: Iterable[Any], context: str) -> UncertaintyOutput:
    task, method, optional, settings = (*context.split("|", 3), "", "", "")[:4]
    values = list(children)
    fields = {name: values.pop() for name in reversed(optional.split(",")) if name}
    fields |= dict(zip(_MAPPED_FIELDS, values, strict=False)) | json.loads(settings or "{}")
    return UncertaintyOutput(**fields, task=task, method=method)


register_pytree_node(
    UncertaintyOutput,
    _flatten,
    _unflatten,
    serialized_type_name="capsa_like.UncertaintyOutput",
    flatten_with_keys_fn=_flatten_with_keys,
)
