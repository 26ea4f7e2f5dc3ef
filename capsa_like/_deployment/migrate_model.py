"""Part of migrations.py."""

from typing import Any

from torch import Tensor

from .._core.fit import by_folder
from .._model.fingerprint import ModelRecord, ProbeConditions, ProbeRecord, ResultSample, TensorRange


def model_record(marks: dict[str, Any] | None, fingerprint: Tensor | None, probe: dict[str, Tensor]) -> ModelRecord:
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
