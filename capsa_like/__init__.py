"""Wrap a trained PyTorch model in one line to get its aleatoric and epistemic uncertainty."""

import importlib as _importlib
import sys as _sys
import typing as _typing

from ._output import UncertaintyOutput  # at once, since torch.export.load needs it registered

if _typing.TYPE_CHECKING:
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

_HOMES = {
    "_decisions.acquisition": ["acquire"],
    "_decisions.attribution": ["attribute", "top_attributions"],
    "_decisions.comparison": ["compare"],
    "_decisions.datamodel": ["Datamodel"],
    "_decisions.rules": ["AbstentionRule", "ConformalRule", "NoveltyRule"],
    "_decompose": ["decompose"],
    "_errors": ["CapsaError", "CapsaWarning", "NotFittedError"],
    "_evaluation.metrics": ["evaluate"],
    "_evaluation.plots": [
        "plot_bands",
        "plot_decomposition",
        "plot_histograms",
        "plot_reliability",
        "plot_risk_coverage",
    ],
    "_evaluation.report": ["Report"],
    "_loading": ["load"],
    "_output": ["UncertaintyOutput"],
    "_wrappers.bootstrap": ["BootstrapWrapper"],
    "_wrappers.dropout": ["DropoutWrapper"],
    "_wrappers.ensemble": ["EnsembleWrapper"],
    "_wrappers.laplace": ["LaplaceWrapper"],
}
"""Each is imported when one of its names is first used."""


def _publish() -> None:
    """Pickles then name the public path, and private modules are free to move."""
    for home, names in _HOMES.items():
        for name in names:
            if (found := getattr(_sys.modules.get(f"{__name__}.{home}"), name, None)) is not None:
                found.__module__, globals()[name] = __name__, found


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not _typing.TYPE_CHECKING:  # which would take every name for a valid one

    def __getattr__(name: str) -> _typing.Any:
        for home, names in _HOMES.items():
            if name in names:
                _importlib.import_module(f".{home}", __name__)
                _publish()
                return globals()[name]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


_publish()
