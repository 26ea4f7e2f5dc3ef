"""Moved."""

from .early_layers import EarlyFeatures, LayerOutputs, run_with_early_features  # noqa: F401 RENAMED
from .trials import assigns_attributes, reusable_modules  # noqa: F401 RENAMED
from .trunk import SharedPass, Trunk, common_modules, trunk_of  # noqa: F401 RENAMED

Inside = EarlyFeatures  # RENAMED
Tapped = LayerOutputs  # RENAMED
read_inside = run_with_early_features  # RENAMED
harmless = reusable_modules  # RENAMED
keeps_notes = assigns_attributes  # RENAMED
