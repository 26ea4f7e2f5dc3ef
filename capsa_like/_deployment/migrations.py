"""Read a saved fit of any format. This is the only code that knows the keys of formats 1 to 6.

Those formats hold a flat dict of tensors, named like paths, and a header with a dict of "facts" for the method and one
for each stage. Each only added entries to the one before, so one reader serves them all.
"""

from dataclasses import replace
from typing import Any

from torch import Tensor

from .._autodiff.head_jacobian import PostHead
from .._autodiff.head_search import Head
from .._autodiff.last_layer import LastLayerSpec, RowGrouping
from .._core.fit import FeatureSource, Fit, by_folder
from .._core.serialization import FORMAT, Header, deserialize, require_from_logits, saved_likelihood
from .._data.checks import InputSketch
from .._errors import DataError
from .._likelihoods.criteria import Meaning
from .._likelihoods.noise import Tuning
from .._model.early_layers import Site
from .._model.task import Task
from .._runtime import registry
from .migrate_laplace import laplace_state
from .migrate_model import model_record
from .migrate_sampling import sampling_state
from .migrate_stages import stage_states

Tensors = dict[str, Tensor]


def read_fit(header: Header, tensors: Tensors, options: dict[str, Any], loss_spec: Meaning) -> Fit:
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
        model_record=model_record(header.get("marks"), tensors.get("fingerprint"), folders["probe"]),
        id=header.get("id", ""),
        learnt_rows=header.get("learnt_rows", ""),
    )
    states = stage_states(by_folder(folders["stages"]), stage_facts, tensors.get("noise_scale"), fit)
    fit = replace(fit, stage_states=tuple(states))
    if "reused" in stage_facts:
        fit = fit.with_stage_state(InputSketch(tensors["stages/reused/table"], **stage_facts["reused"]))
    return fit


def _task(facts: dict[str, Any], loss_spec: Meaning) -> Task:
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


def _method_fit(task: Task, header: Header, tensors: Tensors, curvature: str | None) -> Fit:
    """Read a method's fit with its parts. Before format 4, only the options said what the `curvature` was."""
    folders, facts = by_folder(tensors), {"curvature": curvature} | header["facts"]
    part_tensors = by_folder(folders["parts"])
    parts = tuple(
        _method_fit(task, part, part_tensors[str(index)], facts["curvature"])
        for index, part in enumerate(header.get("parts", ()))
    )
    if tuning := header.get("tuning"):
        task = replace(task, tuning=registry.from_stored(Tuning, tuning))
    last_layer = _last_layer(facts) if "heads" in facts else None
    state = sampling_state(folders["tensors"], facts, last_layer, parts)
    if state is None and "names" not in facts:
        state = laplace_state(folders["tensors"], facts, last_layer)
    return Fit(task, tensors.get("noise"), state, parts)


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
