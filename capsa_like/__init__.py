"""Wrap a trained PyTorch model in one line to get its aleatoric and epistemic uncertainty."""

from . import extend, testing
from ._detection.plot import plot_boxes
from ._detection.result import Detections
from ._detection.wrapper import DetectionWrapper
from ._errors import CapsaError, CapsaWarning, NotFittedError
from ._kernel.arrays import UncertaintyArrays
from ._kernel.output import UncertaintyOutput
from ._likelihoods.likelihood import OUT_OF_SCOPE
from ._likelihoods.quantile import QuantileLoss
from ._rules.conformal import ConformalRule, RiskRule
from ._rules.drift import DriftMonitor, plot_drift
from ._rules.selection import AbstentionRule, NoveltyRule
from ._text.classifier import as_classifier
from ._text.confidence import Confidence
from ._text.generate import generate, score_text
from ._text.generation import Generation
from ._tools.acquisition import acquire
from ._tools.attribution import Datamodel, attribute, top_attributions
from ._tools.comparison import Report, compare
from ._tools.explanation import explain
from ._tools.metrics import evaluate
from ._tools.pipelines import pipeline
from ._tools.prediction_plots import plot_bands, plot_map
from ._tools.results import cat, decompose
from ._tools.score_plots import (
    plot_decomposition,
    plot_explanation,
    plot_histograms,
    plot_reliability,
    plot_risk_coverage,
)
from ._wrappers.base import Wrapper
from ._wrappers.heads import MultiHead
from ._wrappers.laplace import LaplaceWrapper
from ._wrappers.loading import load
from ._wrappers.members import BootstrapWrapper, DropoutWrapper, EnsembleWrapper
from ._wrappers.staged import CalibrationWrapper, NoveltyWrapper, wrap

__all__ = [
    "AbstentionRule",
    "BootstrapWrapper",
    "CalibrationWrapper",
    "CapsaError",
    "CapsaWarning",
    "Confidence",
    "ConformalRule",
    "Datamodel",
    "DetectionWrapper",
    "Detections",
    "DriftMonitor",
    "DropoutWrapper",
    "EnsembleWrapper",
    "Generation",
    "LaplaceWrapper",
    "MultiHead",
    "NotFittedError",
    "NoveltyRule",
    "NoveltyWrapper",
    "OUT_OF_SCOPE",
    "QuantileLoss",
    "Report",
    "RiskRule",
    "UncertaintyArrays",
    "UncertaintyOutput",
    "Wrapper",
    "acquire",
    "as_classifier",
    "attribute",
    "cat",
    "compare",
    "decompose",
    "evaluate",
    "explain",
    "extend",
    "generate",
    "load",
    "pipeline",
    "plot_bands",
    "plot_boxes",
    "plot_decomposition",
    "plot_drift",
    "plot_explanation",
    "plot_histograms",
    "plot_map",
    "plot_reliability",
    "plot_risk_coverage",
    "score_text",
    "testing",
    "top_attributions",
    "wrap",
]
