"""Moved."""

from .functional_copy import CachedCopy, CopyCache, Snapshot  # noqa: F401 RENAMED

Twin = CachedCopy  # RENAMED
Twins = CopyCache  # RENAMED
