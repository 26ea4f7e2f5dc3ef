"""Wrap a trained PyTorch model in one line to get its aleatoric and epistemic uncertainty."""

from ._decisions.attribution import attribute, top_attributions
from ._decisions.datamodel import Datamodel
from ._errors import CapsaError, CapsaWarning, NotFittedError
from ._kernel import decompose
from ._output import UncertaintyOutput
from ._wrappers.bootstrap import BootstrapWrapper
from ._wrappers.dropout import DropoutWrapper
from ._wrappers.ensemble import EnsembleWrapper
from ._wrappers.laplace import LaplaceWrapper

__all__ = [
    "BootstrapWrapper",
    "CapsaError",
    "CapsaWarning",
    "Datamodel",
    "DropoutWrapper",
    "EnsembleWrapper",
    "LaplaceWrapper",
    "NotFittedError",
    "UncertaintyOutput",
    "attribute",
    "decompose",
    "top_attributions",
]

for _name in __all__:  # pickles then name the public path, and private modules are free to move
    globals()[_name].__module__ = __name__
