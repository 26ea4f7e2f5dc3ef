"""Wrap a trained PyTorch model in one line to get its aleatoric and epistemic uncertainty."""

from ._decisions.acquisition import acquire
from ._decisions.attribution import attribute, top_attributions
from ._decisions.comparison import compare
from ._decisions.datamodel import Datamodel
from ._decisions.rules import AbstentionRule, ConformalRule, NoveltyRule
from ._decompose import decompose
from ._errors import CapsaError, CapsaWarning, NotFittedError
from ._evaluation.metrics import evaluate
from ._evaluation.plots import plot_bands, plot_decomposition, plot_histograms, plot_reliability, plot_risk_coverage
from ._evaluation.report import Report
from ._loading import load
from ._output import UncertaintyOutput
from ._wrappers.bootstrap import BootstrapWrapper
from ._wrappers.dropout import DropoutWrapper
from ._wrappers.ensemble import EnsembleWrapper
from ._wrappers.laplace import LaplaceWrapper

__all__ = [
    "AbstentionRule",
    "BootstrapWrapper",
    "CapsaError",
    "CapsaWarning",
    "ConformalRule",
    "Datamodel",
    "DropoutWrapper",
    "EnsembleWrapper",
    "LaplaceWrapper",
    "NotFittedError",
    "NoveltyRule",
    "Report",
    "UncertaintyOutput",
    "acquire",
    "attribute",
    "compare",
    "decompose",
    "evaluate",
    "load",
    "plot_bands",
    "plot_decomposition",
    "plot_histograms",
    "plot_reliability",
    "plot_risk_coverage",
    "top_attributions",
]

for _name in __all__:  # pickles then name the public path, and private modules are free to move
    globals()[_name].__module__ = __name__
