"""Part of migrations.py."""

from typing import Any

from torch import Tensor

from .._core.fit import Fit
from .._model.early_layers import COLUMNS, Site
from .._stages import novelty
from .._stages.cross_validation import CalibrationState
from .._stages.label_calibration import EvidenceBank, LogitCorrection
from .._stages.noise import Misfit, NoiseFactor
from .._stages.noise_calibration import LocalFactor, NoiseScaling


def stage_states(
    tensors: dict[str, dict[str, Tensor]], facts: dict[str, Any], noise_scale: Tensor | None, fit: Fit
) -> list[Any]:
    """Return the states of the stages. The tensors and facts are by stage."""
    states: list[Any] = []
    if noise_scale is not None:
        states.append(NoiseFactor(noise_scale))
    if "misfit" in facts:
        states.append(Misfit(tensors["misfit"]["variance"]))
    if "calibration" in facts:
        states.append(_calibration_state(tensors.get("calibration", {}), facts["calibration"]))
    if "novelty" in facts:
        states.append(_novelty_state(tensors["novelty"], facts["novelty"], fit.sites or []))
    return states


def _calibration_state(tensors: dict[str, Tensor], facts: dict[str, Any]) -> CalibrationState:
    """Early formats lack "logit scale", "mean factor", "lowest", "optimism" and "held_out"."""
    method = facts["method"]
    correction: LogitCorrection | NoiseScaling | None = None
    if method == "neighbours":
        keys = "classes", "origin", "middle", "weights", "biases", "metric", "centres", "owners", "logit scale"
        tensors = {"logit scale": tensors["gain"].new_ones(1)} | tensors
        bank = EvidenceBank(*(tensors[key] for key in keys))
        correction = LogitCorrection(tensors["gain"], tensors["shift"], bank, tensors["coefficients"])
    elif "shift" in tensors:
        correction = LogitCorrection(tensors["gain"], tensors["shift"])
    elif method == "noise":
        floor = tensors.get("mean factor"), tensors.get("lowest")
        local = LocalFactor(tensors["origin"], tensors["weights"], tensors["limits"], *floor)
        correction = NoiseScaling(tensors["gain"], local)
    elif method != "none":
        correction = NoiseScaling(tensors["gain"], quadratic=tensors.get("quadratic"))
    facts = {"optimism": 1.0, "held_out": True} | facts
    return CalibrationState(method, correction, facts["nll"], facts["count"], facts["optimism"], facts["held_out"])


def _novelty_state(tensors: dict[str, Tensor], facts: dict[str, Any], sites: list[Site]) -> novelty.NoveltyState:
    """A site's score was named by the site's index. The scores were in the order that they still have."""

    def gaussian(name: str) -> novelty.Gaussian:
        return novelty.Gaussian(tensors[f"{name} floors"], tensors[f"{name} mean"], tensors[f"{name} whitening"])

    names, columns = facts["scores"], None
    if "columns" in names:
        columns = novelty.Histograms(*(tensors[f"column {k}"] for k in ("lows", "widths", "bins", "starts", "scores")))
    gaussians = [gaussian(name) for name in names if name.isdigit()]
    joint = gaussian("joint") if "joint" in names else None
    reference = novelty.Reference(tensors["centres"], "close centres" in tensors, gaussians, columns, joint)
    renamed = {"features": novelty.DISTANCE, "doubt": novelty.MEAN_LOG_PROB, "joint": novelty.JOINT_COLUMNS}
    signals = [sites[int(name)].reading if name.isdigit() else renamed.get(name, COLUMNS) for name in names]
    scale = novelty.Scale(signals, tensors["tails"], tensors.get("tail of layers"), tensors["tail"])
    return novelty.NoveltyState(reference, scale, facts["scored"], facts["held_out"])
