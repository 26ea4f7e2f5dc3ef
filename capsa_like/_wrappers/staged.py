"""The wrappers that add calibration or novelty to a model or to another wrapper, and `wrap`, which has both."""

from collections.abc import Mapping
from typing import Any, Literal, Unpack, overload

from torch import nn

from .._errors import OptionError, check_choice
from .._likelihoods.embedding import Embedding
from .._model.run import OutputFn
from .._model.task import is_hugging_face_detector
from .._runtime import registry
from .._stages.calibration import METHODS, Calibration, chosen_method
from .._stages.extrapolation import EXTRAPOLATION_NOTE
from .._stages.novelty import Novelty, NoveltyState
from .base import Wrapper
from .heads import MultiHead
from .laplace import SECOND_ORDER_NOTE, LaplaceWrapper
from .nest import Level, SharedOptions

_CALIBRATION, _NOVELTY = "calibration", "novelty"


class _Staged(Wrapper):
    """The base of the wrappers that add a stage. It reports on all the stages inside, whichever is outermost."""

    @property
    def method_(self) -> str | None:
        """The calibration in use: "temperature", "class_mix", "neighbours", "noise" or "dispersion".

        It is "none" if nothing helped, and `None` if calibration was left out.
        """
        return chosen_method(self._estimator.required_fit())

    def summary(self) -> str:
        """Describe what `fit` chose, and what that gained on held-out rows."""
        estimator = self._estimator
        fit = estimator.required_fit()
        sources = [level.name for level in estimator.nest.levels.values() if not level.stage]
        lines = [f"Task: {fit.task.likelihood.name}."]
        if fit.noise is not None and fit.noise.isnan().any():
            lines[0] += " Without targets its noise is unknown, so aleatoric and total are NaN."
        if fit.task.likelihood.is_embedding:
            lines[0] += " It predicts no target, so aleatoric, epistemic and total are NaN."
        else:
            lines.append(
                f"Epistemic: from {' and '.join(sources)}." if sources else "Epistemic: 0, as the model is bare."
            )
        if fit.second_order and estimator.method.allows_second_order(fit):
            lines.append(SECOND_ORDER_NOTE)
        novelty = fit.stage_state(NoveltyState)
        if novelty is not None and novelty.targets is not None and _CALIBRATION in estimator.nest.levels:
            lines.append(EXTRAPOLATION_NOTE)
        return "\n".join([*lines, *filter(None, (stage.summary(fit) for stage in estimator.pipeline.stages))])

    def extra_repr(self) -> str:
        fit, text = self._estimator.fit, super().extra_repr()
        if fit is None or _CALIBRATION not in self._estimator.nest.levels:
            return text
        return f"{text}, calibration: {chosen_method(fit) or 'left out'}"


class CalibrationWrapper(_Staged):
    """Corrects the probabilities, or a regression's noise, on held-out rows: `fit(train, validation=(x, y))`.

    It needs at least 20 such rows, and does best with a few hundred.

    Args:
        model: a trained module, which is never changed, or any wrapper. One that is fitted keeps its fit.
        method: "auto" takes whichever of the others wins by cross-validation, or none. "temperature" scales the logits
            or the noise, and shifts a binary label's logit too. "class_mix" adds a bias for each class. "neighbours"
            adds evidence from the training rows' features to the logits. "noise" lets a regression's `aleatoric` follow
            the input. "dispersion" lets counts vary more than Poisson's.
        required: with `False`, as in `wrap`, `fit` can do without held-out targets. It then only softens a model that
            is overconfident on its labelled training rows.
        options: those of every [`Wrapper`][capsa_like.Wrapper], such as `task`, `loss`, `output_fn` and `seed`.

    Example:
        ```python
        calibrated = capsa_like.CalibrationWrapper(model, method="temperature")
        calibrated.fit(validation=(x_new[:300], y_new[:300]))
        print(calibrated.method_, calibrated(x_new[300:304]).prediction)
        ```

    References:
        "temperature": Guo, Pleiss, Sun and Weinberger (2017), On Calibration of Modern Neural Networks.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        method: Literal["auto", "temperature", "class_mix", "neighbours", "noise", "dispersion"] = "auto",
        required: bool = True,
        **options: Unpack[SharedOptions],
    ):
        check_choice("method", method, ["auto", *METHODS])
        if not isinstance(required, bool):
            raise OptionError(f"required must be True or False, but it is {required!r}.")
        stage, settings = Calibration(method, required=required), {"method": method, "required": required}
        level = Level(_CALIBRATION, "CalibrationWrapper", settings, stage=stage, free_options=("required",))
        super().__init__(model, level, options)


class NoveltyWrapper(_Staged):
    """Adds `novelty` to a result: how unusual each row is. It needs no labels.

    `novelty` is −log of the chance that an in-distribution row looks as unusual, so 3 is one in 20. Held-out rows,
    passed to `fit` as `validation`, make that scale more exact. For a promised rate of false alarms, use
    [`NoveltyRule`][capsa_like.NoveltyRule]. [`explain`][capsa_like.explain] says what is unusual about a row.

    Args:
        model: a trained module, which is never changed, or any wrapper. One that is fitted keeps its fit.
        options: those of every [`Wrapper`][capsa_like.Wrapper], such as `task`, `loss`, `output_fn` and `seed`.

    Example:
        ```python
        novel = capsa_like.NoveltyWrapper(model).fit(x)
        print(novel(x_new).novelty.median(), novel(x_new + 5).novelty.median())
        ```
    """

    def __init__(self, model: nn.Module, **options: Unpack[SharedOptions]):
        super().__init__(model, Level(_NOVELTY, "NoveltyWrapper", {}, stage=Novelty()), options)


@overload
def wrap(model: nn.Module, *, task: Literal["detection"], **options: Any) -> Any: ...
@overload
def wrap(model: nn.Module, *, output_fn: Mapping[str, OutputFn], **options: Any) -> MultiHead: ...
@overload
def wrap(model: nn.Module, **options: Unpack[SharedOptions]) -> NoveltyWrapper: ...
def wrap(model: nn.Module, **options: Any) -> Any:
    """Give a trained model uncertainty, calibration and novelty, for one forward pass a call. Start here.

    It is `NoveltyWrapper(CalibrationWrapper(LaplaceWrapper(model)))`. Give its `fit` the training data, and a few
    hundred labelled held-out rows as `validation`. Without those rows it can only soften an overconfident model.
    In regression, `epistemic` has the component "extrapolation", which widens the intervals of novel rows.
    With `task="embedding"`, for a model with no head, it is `NoveltyWrapper(model)`, and needs no labels.

    Args:
        model: a trained module, which is never changed. Or another wrapper, which then takes the place of Laplace.
        options: those of every [`Wrapper`][capsa_like.Wrapper], such as `task`, `loss`, `output_fn` and `seed`.

    Returns:
        A wrapper that is not fitted yet. If `output_fn` is a dict, a [`MultiHead`][capsa_like.MultiHead]. For
        `task="detection"` or a Hugging Face detector, a [`DetectionWrapper`][capsa_like.DetectionWrapper].

    Example:
        ```python
        wrapped = capsa_like.wrap(model).fit(x, y, validation=(x_new[:300], y_new[:300]))
        print(wrapped.summary())

        out = wrapped(x_new[300:304])
        print(out.prediction, out.aleatoric, out.epistemic, out.novelty)
        ```
    """
    if options.get("task") == Embedding.name:
        return NoveltyWrapper(model, **options)
    is_detector = is_hugging_face_detector(model) and options.get("output_fn") is None
    if options.get("task") == "detection" or (is_detector and options.get("task") is None):
        options.pop("task", None)
        if unknown := sorted(options.keys() - {"iou", "output_fn", "batch_fn"}):
            raise OptionError(f"A detector has no option {unknown[0]!r}. Its options are iou, output_fn and batch_fn.")
        return registry.lookup("task", "detection")(model, **options)
    if isinstance(model, Wrapper | MultiHead):
        return NoveltyWrapper(CalibrationWrapper(model, required=False, **options))
    return NoveltyWrapper(CalibrationWrapper(LaplaceWrapper(model, **options), required=False))
