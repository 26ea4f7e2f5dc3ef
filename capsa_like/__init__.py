"""Wrap a trained PyTorch model in one line to get its aleatoric and epistemic uncertainty."""

from . import extend, testing
from ._decisions.acquisition import acquire
from ._decisions.attribution import attribute, top_attributions
from ._decisions.comparison import compare
from ._decisions.datamodel import Datamodel
from ._decisions.decompose import decompose
from ._decisions.rules import AbstentionRule, ConformalRule, NoveltyRule
from ._errors import CapsaError, CapsaWarning, NotFittedError
from ._evaluation.metrics import evaluate
from ._evaluation.plots import plot_bands, plot_decomposition, plot_histograms, plot_reliability, plot_risk_coverage
from ._evaluation.report import Report
from ._kernel.output import UncertaintyOutput
from ._likelihoods.quantile import QuantileLoss
from ._runtime.registry import load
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
]
