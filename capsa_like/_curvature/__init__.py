"""The Gauss-Newton matrix of one linear layer, one file per structure, and the posterior that it gives."""

from .diagonal import Diagonal
from .ekfac import EKFAC
from .full import Full
from .kfac import DENSE_RESULTS, KFAC
from .posterior import Curvature

CURVATURES: dict[str, type[Curvature]] = {"kfac": KFAC, "ekfac": EKFAC, "diagonal": Diagonal, "full": Full}
MOST_DENSE = 1024
"""Parameters whose curvature is kept whole by default."""


def default_curvature(n_results: int, n_features: int, positions: int) -> str:
    """The most exact that is cheap for a last layer, where one row of the inputs has so many `positions`."""
    if (n_results * n_features) ** 2 * positions <= MOST_DENSE**2:
        return "full"
    return "ekfac" if n_results <= DENSE_RESULTS // 8 else "kfac"
