"""Wrap a trained PyTorch model in one line to get its aleatoric and epistemic uncertainty."""

from . import extend, testing
from ._decisions.acquisition import acquire
from ._decisions.attribution import attribute, top_attributions
from ._decisions.cat import cat
from ._decisions.comparison import compare
from ._decisions.datamodel import Datamodel
from ._decisions.decompose import decompose
from ._errors import CapsaError, CapsaWarning, NotFittedError
from ._evaluation.metrics import evaluate
from ._evaluation.plots import plot_bands, plot_decomposition, plot_histograms, plot_reliability, plot_risk_coverage
from ._evaluation.report import Report
from ._generation.text import generate, score_text
from ._kernel.output import UncertaintyOutput
from ._likelihoods.likelihood import OUT_OF_SCOPE
from ._likelihoods.quantile import QuantileLoss
from ._rules.abstention import AbstentionRule
from ._rules.conformal import ConformalRule
from ._rules.drift import DriftMonitor, plot_drift
from ._rules.novelty import NoveltyRule
from ._rules.risk import RiskRule
from ._runtime.registry import load
from ._text.confidence import Confidence
from ._text.generation import Generation
from ._wrappers.bootstrap import BootstrapWrapper
from ._wrappers.dropout import DropoutWrapper
from ._wrappers.ensemble import EnsembleWrapper
from ._wrappers.laplace import LaplaceWrapper
from ._wrappers.staged import CalibrationWrapper, NoveltyWrapper, wrap

__all__ = [
    "AbstentionRule",
    "BootstrapWrapper",
    "CalibrationWrapper",
    "CapsaError",
    "CapsaWarning",
    "ConformalRule",
    "Datamodel",
    "DropoutWrapper",
    "EnsembleWrapper",
    "LaplaceWrapper",
    "NotFittedError",
    "NoveltyRule",
    "NoveltyWrapper",
    "QuantileLoss",
    "Report",
    "UncertaintyOutput",
    "acquire",
    "attribute",
    "compare",
    "decompose",
    "evaluate",
    "extend",
    "load",
    "plot_bands",
    "plot_decomposition",
    "plot_histograms",
    "plot_reliability",
    "plot_risk_coverage",
    "testing",
    "top_attributions",
    "wrap",
    "OUT_OF_SCOPE",
    "DriftMonitor",
    "RiskRule",
    "plot_drift",
    "Generation",
    "generate",
    "cat",
    "Confidence",
    "score_text",
]
