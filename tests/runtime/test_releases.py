"""Everything that a release could save opens whole. `scripts/freeze_release.py` adds a release."""

import copy
import functools
import io
import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from problems import FIELDS, problem
from torch import nn
from torch.testing import assert_close

import capsa_like as cl

ARCHIVES = sorted((Path(__file__).parents[1] / "saved").glob("release_*.zip"))
PAIR = functools.partial(torch.chunk, chunks=2, dim=1)


@pytest.fixture(autouse=True)
def _on_the_cpu():
    with torch.device("cpu"):
        yield


@pytest.fixture(scope="module", params=ARCHIVES, ids=lambda path: path.stem)
def release(request):
    with zipfile.ZipFile(request.param) as archive, torch.device("cpu"):
        return pickle.loads(archive.read("everything.pickle"))


def assert_gives(out, fields):
    given = {name: getattr(out, name) for name in (*FIELDS, *out.extras)}
    assert_close(given, fields, rtol=1e-3, atol=1e-6, equal_nan=out.task == "embedding")


def loaded(contents, folder, *model, **functions):
    (folder / "file").write_bytes(contents)
    return cl.load(folder / "file", *model, **functions)


@pytest.mark.slow
def test_wrappers_as_pickles_files_and_state_dicts(release, tmp_path):
    assert len(release["wrappers"]) >= 35
    for entry in release["wrappers"].values():
        from_file = loaded(entry["file"], tmp_path, entry["model"], **dict.fromkeys(entry["functions"], PAIR))
        for wrapped in (entry["pickle"], from_file):
            assert_gives(wrapped(release["x"]), entry["out"])
        from_file.load_state_dict(entry["state_dict"])
        assert_gives(from_file(release["x"]), entry["out"])


@pytest.mark.slow
def test_exported_programs(release, request):
    if torch.__version__ < release["torch"].partition("+")[0]:
        pytest.skip("torch does not open the programs of its later releases")
    programs = {task: entry for (task, _), entry in release["wrappers"].items() if "program" in entry}
    assert len(programs) == 3
    task, entry = list(programs.items())[ARCHIVES.index(request.node.callspec.params["release"]) % 3]  # they take turns
    out = torch.export.load(io.BytesIO(entry["program"])).module()(release["x"])
    assert_gives(out, entry["out"])
    assert out.task == task and out.mask is None and out.ignore_index is None


def test_results_rules_and_the_rest(release, tmp_path):
    out, fields = release["result"]
    assert_gives(out[:].to("cpu"), fields)
    for rule, file, expected in release["rules"]:
        assert rule(out).equal(expected) and loaded(file, tmp_path)(out).equal(expected)
    for monitor, file, *expected in release.get("monitors", []):
        for opened in (copy.deepcopy(monitor), loaded(file, tmp_path)):
            assert [opened.update(out), opened.evidence_] == pytest.approx(expected)
    gen, fitted = release.get("text", (None, []))
    for opened, file, expected in fitted:
        assert_close([opened(gen[:]), loaded(file, tmp_path)(gen)], [expected] * 2)
    for pickled, file, state, model, picks, expected in filter(None, [release.get("heads")]):
        (from_file := loaded(file, tmp_path, model, output_fn=picks)).load_state_dict(state)
        for opened in (pickled, from_file, loaded(file, tmp_path, model, output_fn=picks)):
            for name, result in opened(release["x"]).items():
                assert_gives(result, expected[name])
    datamodel, file, expected = release["datamodel"]
    assert_close([opened(torch.eye(3)) for opened in (datamodel, loaded(file, tmp_path))], [expected] * 2)
    assert dict(release["report"][0]) == release["report"][1]
    assert_close(release["as_model"][0](release["x"]).log_softmax(1), release["as_model"][1].log_softmax(1))
    with pytest.warns(cl.CapsaWarning, match="on its own"):
        assert_close(release["layer of as_model"][0](release["x"]), release["layer of as_model"][1])
    assert isinstance(release["error"][0], cl.CapsaError) and str(release["error"][0]) == release["error"][1]


def test_intervals_detections_and_replies(release, tmp_path):
    if "intervals" not in release:
        pytest.skip("this release had none")
    model, file, out, quantiles, rule, rule_file, interval = release["intervals"]
    for result in (out, loaded(file, tmp_path, model)(3 * release["x"])):
        assert_close(result.quantile([0.1, 0.9]), quantiles, rtol=1e-3, atol=1e-4)
        assert_close([rule(result), loaded(rule_file, tmp_path)(result)], [interval] * 2, rtol=1e-3, atol=1e-4)
    pickled, file, images, detections, rules = release["detection"]
    for wrapped in (pickled, loaded(file, tmp_path, pickled.model)):
        again = wrapped(images)
        for name in ("boxes", "prediction", "box_std", "novelty"):
            assert_close(getattr(again, name), getattr(detections, name), rtol=1e-3, atol=1e-4)
        for rule, rule_file, expected in rules:
            assert_close([rule(again), loaded(rule_file, tmp_path)(detections)], [expected] * 2, rtol=1e-3, atol=1e-4)
    gen, text, fields = release["replies"]
    assert gen.text() == text and gen.fields() == [pytest.approx(row) for row in fields] and gen.truncated.all()


def test_an_older_fit_is_not_taken_for_one_under_a_new_option(release):
    entry = release["wrappers"]["classification", "laplace"]
    for name, value in {"loss": nn.CrossEntropyLoss(torch.arange(1.0, 4)), "ignore_index": 2}.items():
        with pytest.raises(cl.CapsaError, match=f"made with {name}=None"):
            wrapped = cl.LaplaceWrapper(entry["model"], task="classification", **{name: value})
            wrapped.load_state_dict(entry["state_dict"])
    plain = cl.LaplaceWrapper(entry["model"], task="classification", loss=nn.CrossEntropyLoss())
    plain.load_state_dict(entry["state_dict"])
    assert_gives(plain(release["x"]), entry["out"])


def test_new_pickles_name_only_public_names(release):
    quantiles = cl.LaplaceWrapper(nn.Linear(4, 2), loss=cl.QuantileLoss([0.1, 0.9]))
    quantiles.fit(x := problem()[1], x[:, 0])
    objects = [entry["pickle"] for entry in release["wrappers"].values()] + [rule for rule, _, _ in release["rules"]]
    objects += [release[name][0] for name in ("result", "datamodel", "report", "as_model", "error")]
    pickled = pickle.dumps([*objects, quantiles, quantiles(x)])
    assert b"capsa_like._" not in pickled
    assert list(map(type, pickle.loads(pickled)))[: len(objects)] == list(map(type, objects))


def test_a_result_opens_under_weights_only(release):
    torch.save(release["result"][0], file := io.BytesIO())
    assert_gives(torch.load(io.BytesIO(file.getvalue()), weights_only=True), release["result"][1])
