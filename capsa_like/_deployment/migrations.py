"""Read a saved fit of any format. This is the only code that knows the keys of formats 1 to 6.

Those formats hold a flat dict of tensors, named like paths, and a header with a dict of "facts" for the method and one
for each stage. Each format only added entries to the one before, so one reader serves them all.
"""

from collections import defaultdict
from dataclasses import replace
from typing import Any

from torch import Tensor

from .._autodiff.blocks import Block
from .._autodiff.head_jacobian import PostHead
from .._autodiff.head_search import Head
from .._autodiff.jacobians import BlockBasis
from .._autodiff.last_layer import LastLayerSpec, RowGrouping
from .._core.fit import FeatureSource, Fit
from .._core.serialization import FORMAT, Header, deserialize, require_from_logits, saved_likelihood
from .._data.checks import InputSketch
from .._errors import DataError
from .._laplace.last_layer import LastLayerState
from .._laplace.network import NetworkState
from .._laplace.posterior import Factor, Posterior, Standardisation
from .._likelihoods.criteria import LossSpec
from .._likelihoods.noise import Tuning
from .._model.early_layers import COLUMNS, Site
from .._model.fingerprint import ModelRecord, ProbeConditions, ProbeRecord, ResultSample, TensorRange
from .._model.member_runner import Shortcuts
from .._model.task import Task
from .._runtime.files import by_folder
from .._sampling.custom import CustomState
from .._sampling.ensemble import TrainedState
from .._sampling.influence import BootstrapState, ChangedHeads
from .._sampling.multi_pass import MemberTensors
from .._stages import novelty
from .._stages.cross_validation import CalibrationState
from .._stages.label_calibration import EvidenceBank, LogitCorrection
from .._stages.noise import Misfit, NoiseFactor
from .._stages.noise_calibration import LocalFactor, NoiseScaling

_BLOCK_KEYS = ("name", "kind", "groups", "results", "features", "start", "transposed", "bias", "bias_start")


def read_fit(header: Header, tensors: dict[str, Tensor], options: dict[str, Any], loss_spec: LossSpec) -> Fit:
    """Rebuild a saved fit. `options` are those that it was made under."""
    if header["format"] > FORMAT:
        raise DataError(f"The saved fit has format {header['format']}, and this release reads {FORMAT}. Upgrade it.")
    if header["format"] >= 7:
        return deserialize(header, tensors, loss_spec)
    curvature = options.get("curvature") or options.get("curvature (of the post hoc level)")
    fit = _method_fit(_task(header["task"], loss_spec), header, tensors, curvature)
    folders, stage_facts = by_folder(tensors), header.get("stages", {})
    fit = replace(
        fit,
        feature_source=_feature_source(stage_facts),
        padding_id=stage_facts.get("padding"),
        n_items=header.get("n_items"),
        columns=header.get("columns"),
        model_record=_model_record(header.get("marks"), tensors.get("fingerprint"), folders["probe"]),
        id=header.get("id", ""),
        learnt_rows=header.get("learnt_rows", ""),
    )
    states = _stage_states(by_folder(folders["stages"]), stage_facts, tensors.get("noise_scale"), fit)
    fit = replace(fit, stage_states=tuple(states))
    if "reused" in stage_facts:
        fit = fit.with_stage_state(InputSketch(tensors["stages/reused/table"], **stage_facts["reused"]))
    return fit


def _task(facts: dict[str, Any], loss_spec: LossSpec) -> Task:
    return Task(
        saved_likelihood(facts["name"], facts.get("config", {}), loss_spec),
        facts["class_dim"],
        facts["n_outputs"],
        facts["next_token"],
        facts["guessed"],
        require_from_logits(facts["from_logits"], loss_spec),
        whole_rows=facts.get("whole_rows", False),
        shared_variance=facts.get("shared_variance", False),
    )


def _method_fit(task: Task, header: Header, tensors: dict[str, Tensor], curvature: str | None) -> Fit:
    """Read a method's fit with its parts. Before format 4, only the options said what the `curvature` was."""
    folders, facts = by_folder(tensors), {"curvature": curvature} | header["facts"]
    part_tensors = by_folder(folders["parts"])
    parts = tuple(
        _method_fit(task, part, part_tensors[str(index)], facts["curvature"])
        for index, part in enumerate(header.get("parts", ()))
    )
    if tuning := header.get("tuning"):
        task = replace(task, tuning=_tuning(tuning))
    last_layer = _last_layer(facts) if "heads" in facts else None
    state = _sampling_state(folders["tensors"], facts, last_layer)
    if state is None and "names" not in facts:
        state = _laplace_state(folders["tensors"], facts, last_layer)
    return Fit(task, tensors.get("noise"), state, parts)


def _tuning(facts: dict[str, Any]) -> Tuning:
    return Tuning(**{"min_spread" if key == "least_spread" else key: value for key, value in facts.items()})


def _last_layer(facts: dict[str, Any]) -> LastLayerSpec:
    heads = [Head(head["key"], head["use"], head["uses"], head["added_bias"]) for head in facts["heads"]]
    tail, grouping = facts.get("tail", {}), facts.get("grouping")
    return LastLayerSpec(
        heads,
        facts.get("parameters", []),
        PostHead(tail.get("forms", []), tail.get("shift")),
        RowGrouping(grouping["cost"], grouping["batched"]) if grouping else None,
    )


def _feature_source(stage_facts: dict[str, Any]) -> FeatureSource | None:
    if "layer" not in stage_facts:
        return None
    layer, sites = stage_facts["layer"], stage_facts.get("sites")
    return FeatureSource(
        _last_layer(layer) if layer else None, None if sites is None else [Site(*site) for site in sites]
    )


def _laplace_state(tensors: dict[str, Tensor], facts: dict[str, Any], last_layer: LastLayerSpec | None) -> Any:
    """Return the state of a Laplace fit, or None if these are not one's."""
    if "factors" in facts:
        return _network_laplace_state(tensors, facts)
    if "variances" not in tensors or last_layer is None:
        return None
    precision, prior_scale, joint = tensors["precision"], tensors["units"], "basis/vectors" in tensors
    left = tensors["basis/vectors"].flatten(0, 1) if joint else tensors.get("basis/results")
    left, right = (None if side is None else side[None] for side in (left, tensors.get("basis/features")))
    factor = Factor(
        BlockBasis(prior_scale[None, :, None], left, right),
        tensors["variances"].view(1, len(prior_scale), -1),
        float(precision[0] * prior_scale[0].square()),
        joint,
        Standardisation(tensors["shift"], tensors["scale"]) if "shift" in tensors else None,
    )
    return LastLayerState(facts["curvature"], Posterior([factor]), precision, facts.get("log_evidence"), last_layer)


def _network_laplace_state(tensors: dict[str, Tensor], facts: dict[str, Any]) -> NetworkState:
    folders, precision, factors, blocks = by_folder(tensors), tensors["precision"], [], []
    for index, factor in enumerate(facts["factors"]):
        folder = folders[str(index)]
        basis = BlockBasis(folder.get("units"), folder.get("left"), folder.get("right"))
        size = 1.0 if basis.prior_scale is None else float(basis.prior_scale.log().mean().exp())
        delta = 1.0 if factor["joint"] else float(precision[index]) * size**2  # a joint factor's "units" include δ
        factors.append(Factor(basis, folder["variances"], delta, factor["joint"]))
        blocks += [Block(*(block[key] for key in _BLOCK_KEYS)) for block in factor["blocks"]]
    log_evidence, unreached = facts.get("log_evidence"), facts.get("unreached", [])
    return NetworkState(facts["curvature"], Posterior(factors), precision, log_evidence, blocks, unreached)


def _sampling_state(
    tensors: dict[str, Tensor], facts: dict[str, Any], last_layer: LastLayerSpec | None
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


def _stage_states(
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
    signals = [sites[int(name)].summary if name.isdigit() else renamed.get(name, COLUMNS) for name in names]
    scale = novelty.Scale(signals, tensors["tails"], tensors.get("tail of layers"), tensors["tail"])
    return novelty.NoveltyState(reference, scale, facts["scored"], facts["held_out"])


def _model_record(marks: dict[str, Any] | None, fingerprint: Tensor | None, probe: dict[str, Tensor]) -> ModelRecord:
    """Read the record of the model from the header's "marks" and the tensors under "fingerprint" and "probe"."""
    marks = marks or {}
    probe_record = _probe_record(marks["probe"], by_folder(probe)) if "probe" in marks else None
    return ModelRecord(marks.get("names"), marks.get("checksums"), fingerprint, probe_record, marks.get("adapters"))


def _probe_record(header: dict[str, Any], folders: dict[str, dict[str, Tensor]]) -> ProbeRecord:
    bounds = (folders["bounds"][str(index)] for index in range(len(folders["bounds"])))

    def argument(form: dict[str, Any]) -> Any:
        ((tag, content),) = form.items()
        if tag == "shape":
            return TensorRange(content, next(bounds))
        if tag == "dict":
            return {key: argument(item) for key, item in content.items()}
        if tag == "value":
            return content
        return (list if tag == "list" else tuple)(map(argument, content))

    recipe = argument({"tuple": header["form"]["args"]}), argument({"dict": header["form"]["kwargs"]})
    saved, outputs, result = header["conditions"], folders["outputs"], folders["result"]
    conditions = ProbeConditions(tuple(saved["arithmetic"]), saved["tolerance"], saved["layers"])
    names = [f"{kind} {number}" for number in range(len(outputs)) for kind in ("outputs", "variance")]
    samples = [outputs[name] for name in names if name in outputs]
    return ProbeRecord(recipe, conditions, samples, ResultSample(**result) if result else None)
