"""Wrap a trained PyTorch model in one line to get its aleatoric and epistemic uncertainty."""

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
    "DropoutWrapper",
    "EnsembleWrapper",
    "LaplaceWrapper",
    "NotFittedError",
    "UncertaintyOutput",
    "decompose",
]

for _name in __all__:  # pickles then name the public path, and private modules are free to move
    globals()[_name].__module__ = __name__
