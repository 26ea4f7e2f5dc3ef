"""The Gauss-Newton matrix of one linear layer, one file per structure, and the posterior that it gives."""

from .diagonal import Diagonal
from .ekfac import EKFAC
from .full import Full
from .kfac import KFAC
from .posterior import Curvature

CURVATURES: dict[str, type[Curvature]] = {"kfac": KFAC, "ekfac": EKFAC, "diagonal": Diagonal, "full": Full}
