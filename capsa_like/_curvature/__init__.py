"""The Gauss-Newton matrix of one linear layer, one file per structure, and the posterior that it gives."""

from .diagonal import Diagonal
from .ekfac import EKFAC
from .full import Full
from .kfac import DENSE_RESULTS, KFAC
from .posterior import Curvature

CURVATURES: dict[str, type[Curvature]] = {"kfac": KFAC, "ekfac": EKFAC, "diagonal": Diagonal, "full": Full}
MOST_DENSE = 1024
"""Parameters whose curvature is kept whole by default."""
_MOST_DENSE_ON_TOKENS = 128  # or pixels, since a call pays for it at each


def default_curvature(n_results: int, n_features: int, *, one_a_row: bool) -> str:
    """The most exact that is cheap for a last layer."""
    if n_results * n_features <= (MOST_DENSE if one_a_row else _MOST_DENSE_ON_TOKENS):
        return "full"
    return "ekfac" if n_results <= DENSE_RESULTS // 8 else "kfac"
