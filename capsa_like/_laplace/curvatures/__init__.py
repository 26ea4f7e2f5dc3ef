"""One file for each structure of the curvature. Importing a file registers it."""

from . import diagonal, ekfac, full, kfac  # noqa: F401
