"""Part of migrations.py."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from .._autodiff.last_layer import LastLayerSpec
from .._core.fit import Fit
from .._model.committee import Shortcuts
from .._sampling.custom import CustomState
from .._sampling.ensemble import TrainedState
from .._sampling.influence import BootstrapState, ChangedHeads
from .._sampling.members import MemberTensors


def sampling_state(
    tensors: dict[str, Tensor], facts: dict[str, Any], last_layer: LastLayerSpec | None, parts: tuple[Fit, ...]
) -> CustomState | BootstrapState | TrainedState | None:
    """Return the state of a bootstrap, an ensemble or a user's method, or None if these are not one's."""
    if "names" in facts:
        return CustomState({name: tensors[name] for name in facts["names"]})
    if last_layer is not None and "changes" in tensors:
        members = ChangedHeads(last_layer, tensors["changes"])
        return BootstrapState(members, tensors["precision"], tensors.get("examples"))
    if "factors" in facts or not any(key.startswith("0/") for key in tensors):  # Laplace numbers its factors too
        return None
    if "precision" in tensors:
        return BootstrapState(_member_tensors(tensors, facts), tensors["precision"], tensors.get("examples"))
    return TrainedState(_member_tensors(tensors, facts), facts.get("seed", 0), tensors.get("examples"))


def _member_tensors(tensors: dict[str, Tensor], facts: dict[str, Any]) -> MemberTensors:
    """Read the tensors that are named "<member's index>/<name in the model>"."""
    members: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for key, tensor in tensors.items():
        index, _, name = key.partition("/")
        if name:
            members[int(index)][name] = tensor
    saved = facts.get("shortcuts", {})
    shortcuts = Shortcuts(saved.get("cost"), saved.get("mostly_shared", False), saved.get("trunk", []))
    return MemberTensors([members[index] for index in sorted(members)], shortcuts)
