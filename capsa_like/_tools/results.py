"""Make results without a wrapper's call: `decompose` from the user's own draws, and `cat` from other results."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .._core.predictive import Draws, checked_measure, split_uncertainty
from .._core.structured import StructuredResult
from .._errors import DataError, OptionError, WrongTypeError, check_integer
from .._kernel.decomposition import Family, statistics_dtype
from .._kernel.distributions import UNKNOWN_SHAPE
from .._kernel.layout import Layout
from .._kernel.output import Measure, UncertaintyOutput, with_fields, with_index, with_row_axis
from .._likelihoods.classification import are_fractions, look_like_probabilities
from .._likelihoods.criteria import spec_of_loss
from .._likelihoods.inference import likelihood_for_task
from .._likelihoods.likelihood import Likelihood, TaskName
from .._model.inputs import join_ragged
from .._runtime.torch_private import has_values
from .._text.generation import Generation, is_generation, join_generations

Result = TypeVar("Result", bound=UncertaintyOutput | Generation | StructuredResult)


def decompose(
    draws: Tensor,
    *,
    sources: Sequence[str] = ("seeds",),
    task: TaskName | Likelihood | nn.Module = "classification",
    class_dim: int | None = None,
    variance: Tensor | float | None = None,
    measure: Measure = "entropy",
) -> UncertaintyOutput:
    """Split the uncertainty of draws that you made yourself into `aleatoric` and `epistemic`.

    Args:
        draws: logits or regression means, with one leading axis for each source of randomness.
        sources: a name for each leading axis, outermost first. They are the keys of `components`.
        task: "classification", "binary", "multilabel", "regression", "heteroscedastic" or "count". Or a `QuantileLoss`,
            or a `Likelihood` of your own.
        class_dim: the class axis of a single draw, so the source axes are not counted. `None` is the last.
        variance: the regression noise, broadcast against `draws`. Without it, `aleatoric` is 0 in "regression".
        measure: what `epistemic` is for labels. "entropy" takes the mutual information, "variance" the variance of the
            probabilities summed over classes, and "pairwise_kl" the mean KL divergence between two draws. Real targets
            always get variances, and refuse "pairwise_kl".

    Example:
        ```python
        draws = torch.randn(5, 20, 8, 3)  # 5 seeds × 20 dropout masks × 8 rows × 3 classes
        out = capsa_like.decompose(draws, sources=("seeds", "dropout"))
        print(out.components["seeds"], out.components["dropout"])
        ```

    References:
        "entropy": Depeweg, Hernández-Lobato, Doshi-Velez and Udluft (2018), Decomposition of Uncertainty in Bayesian
        Deep Learning for Efficient and Risk-sensitive Learning.

        "variance": Sale, Hofman, Löhr, Wimmer, Nagler and Hüllermeier (2024), Label-wise Aleatoric and Epistemic
        Uncertainty Quantification.

        "pairwise_kl": Schweighofer, Aichberger, Ielanskyi and Hochreiter (2023), Introducing an Improved
        Information-Theoretic Measure of Predictive Uncertainty.

        Several sources: Jain and Bates, Frequentist Validity of Epistemic Uncertainty Estimators.
    """
    loss = None if isinstance(task, str) else spec_of_loss(task)
    likelihood = loss.likelihood if loss and loss.likelihood else likelihood_for_task(task)
    likelihood.require_targets("decompose")
    if not isinstance(draws, Tensor):
        raise WrongTypeError(f"draws must be a tensor, but it is a {type(draws).__name__}. Use torch.stack.")
    sources = (sources,) if isinstance(sources, str) else tuple(sources)
    levels, shape = draws.shape[: len(sources)], tuple(draws.shape[len(sources) :])
    if not sources or len(set(sources)) < len(sources) or len(levels) < len(sources) or 0 in levels:
        raise OptionError(
            f"sources={sources} must name each leading axis of the draws once, and none may be empty. "
            f"The draws have shape {tuple(draws.shape)}."
        )
    layout = Layout(shape, _class_axis(shape, class_dim, likelihood))
    likelihood = likelihood.for_outputs(layout, labelled=True)
    if likelihood.family is not Family.MOMENTS and draws.is_floating_point() and has_values(draws):
        _refuse_probabilities(layout.flatten(draws.detach()), likelihood.family)
    draws = draws.to(statistics_dtype(draws.dtype))
    noise = _check_variance(variance, draws, likelihood)
    flat = Draws(layout.flatten(draws), sources, None if noise is None else layout.flatten(noise))
    out = split_uncertainty(flat, likelihood, measure=checked_measure(measure, likelihood))
    return likelihood.with_layout(layout.restore_output(out), layout)


def _class_axis(shape: tuple[int, ...], class_dim: int | None, likelihood: Likelihood) -> int | None:
    """Find the class axis of one draw, counted from the end. It is `None` where every output stands alone."""
    dense_labels = likelihood.family is Family.BERNOULLI and likelihood.has_class_axis() and len(shape) > 2
    if not (likelihood.couples_outputs or (dense_labels and class_dim is not None)):
        return None
    class_dim = -1 if class_dim is None else check_integer("class_dim", class_dim)
    if not -len(shape) <= class_dim < len(shape) or shape[class_dim] < (1 if dense_labels else 2):
        raise OptionError(
            f"Classification needs two or more classes on class_dim={class_dim}, but one draw has shape {shape}. "
            'Pass the right class_dim, or task="binary" for a single logit.'
        )
    return class_dim % len(shape) - len(shape)


def _refuse_probabilities(draws: Tensor, family: Family) -> None:
    if are_fractions(draws[..., :1, :]) and look_like_probabilities(draws, family):  # one row clears most logits
        inverse = "log" if family is Family.CATEGORICAL else "logit"
        raise DataError(f"draws holds probabilities, but logits are needed. Pass draws.{inverse}().")


def _check_variance(variance: Any, draws: Tensor, likelihood: Likelihood) -> Tensor | None:
    """Broadcast the user's noise variance to the draws. It is `None` for a likelihood that has no noise."""
    if not (likelihood.fits_noise or likelihood.predicts_noise):
        if variance is not None:
            raise OptionError(f'variance is regression noise, but task={likelihood.name!r}. Pass task="regression".')
        return None
    if variance is None and likelihood.predicts_noise:
        raise OptionError('task="heteroscedastic" needs the predicted noise. Pass it as variance.')
    noise = torch.as_tensor(0 if variance is None else variance, dtype=draws.dtype, device=draws.device)
    if (noise < 0).any():
        raise DataError(f"variance must not be negative, but it reaches {noise.min():.3g}. Is it a log variance?")
    try:
        return noise.expand_as(draws)
    except RuntimeError:
        raise DataError(
            f"variance has shape {tuple(noise.shape)}, which does not broadcast to the draws' {tuple(draws.shape)}."
        ) from None


def cat(outs: Iterable[Result]) -> Result:
    """Join the results of several batches into one. Rows of different lengths are padded, as its `mask` says.

    Args:
        outs: results of one wrapper, or of `generate` on one model.

    Example:
        ```python
        joined = capsa_like.cat(wrapped(batch) for batch in x_new.split(200))
        print(len(joined))
        ```
    """
    parts: list[Any] = [outs] if isinstance(outs, UncertaintyOutput | Generation | StructuredResult) else list(outs)
    if len(set(map(type, parts))) == 1 and isinstance(parts[0], StructuredResult):
        return parts[0]._join(parts)  # type: ignore[return-value]
    if is_generation(parts):
        return join_generations(parts)  # type: ignore[return-value]
    if not parts or not all(isinstance(part, UncertaintyOutput) for part in parts):
        kinds = sorted({type(part).__name__ for part in parts})
        advice = " For several heads, join each head's: cat(out[name] for out in outs)." if "dict" in kinds else ""
        raise WrongTypeError(f"cat joins results of one kind, but it got {' and '.join(kinds) or 'none'}.{advice}")
    parts = list(map(with_row_axis, parts))
    if len(set(map(_origin, parts))) > 1:
        raise DataError("These results differ in their task, method or measure. Join those of one wrapper.")
    out = with_index(join_ragged(parts), [part.index for part in parts])
    if len({part.fit_id for part in parts}) > 1:  # such as the folds of a cross-validation
        out = with_fields(out, fit_id="", learnt_rows="")
    if len({part.residual_shape for part in parts}) > 1:
        out = with_fields(out, residual_shape=UNKNOWN_SHAPE)
    return out  # type: ignore[return-value]


def _origin(out: UncertaintyOutput) -> tuple[str, ...]:
    """List what must be equal in results that are joined."""
    return out.task, out.task_config, out.method, out.measure, *out.components, *out.extras
