"""The examples run, and so does each reproduction on generated data."""

import contextlib
import http.client
import json
import math
import os
import random
import runpy
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib
import pytest
import torch
import transformers
from hugging_face import require_download
from PIL import Image
from torch.utils._pytree import tree_leaves

matplotlib.use("agg")
pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
PAPERS = sorted({path.stem for path in ROOT.glob("benchmarks/papers/*.py")} - {"common"})


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(script, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.syspath_prepend((ROOT / script).parent)
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        with torch.device("cpu"):
            return runpy.run_path(str(ROOT / script), run_name="__main__")

    return run


@pytest.mark.parametrize("name", PAPERS)
def test_a_reproduction_writes_its_numbers_and_its_figure(name, run, tmp_path):
    run(f"benchmarks/papers/{name}.py", "--quick")
    results = json.loads((tmp_path / "results" / f"{name}_quick.json").read_text())
    numbers = [leaf for leaf in tree_leaves(results) if isinstance(leaf, float)]
    assert len(numbers) > 5 and all(map(math.isfinite, numbers))
    assert (tmp_path / "results" / f"{name}_quick.png").stat().st_size > 5000


def test_image_classification(run):
    scope = run("examples/image_classification.py")
    assert scope["report"]["bootstrap"]["auroc_epistemic"] > 0.8 and scope["answer"].float().mean() > 0.5


def test_own_method(run):
    report = run("examples/own_method.py")["report"]
    assert min(row["accuracy"] for row in report.values()) > 0.75


def test_tabular_regression(run):
    assert 0.8 < run("examples/tabular_regression.py")["inside"].float().mean() < 1


def test_active_learning(run):
    accuracies = run("examples/active_learning.py")["accuracies"]
    assert accuracies["batchbald"] > accuracies["random"]


def test_answer_or_abstain(run):
    require_download("google/flan-t5-small")
    scope = run("examples/answer_or_abstain.py", "--questions", "180")
    correct = scope["correct"][scope["new"]].float()
    assert correct[scope["answered"]].mean() > max(0.8, correct.mean())


def test_pretrained_text(run, tmp_path):
    """The model is untrained, but a text's words give its label away, so calibration can make it accurate."""
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijkl"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 8, "initializer_range": 0.2}
    config = transformers.DistilBertConfig(vocab_size=len(words), id2label={0: "BAD", 1: "GOOD"}, **sizes)
    torch.manual_seed(0)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path)
    source, kinds = random.Random(0), [("abcdef", "good"), ("ghijkl", "bad")]
    lines = [f"{' '.join(source.choices(letters, k=12))},{label}" for letters, label in kinds * 150]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *lines]))

    scope = run("examples/pretrained_text.py", "rows.csv", "--model", str(tmp_path))
    correct = scope["out"].prediction.argmax(1) == scope["labels"]
    assert scope["answered"].float().mean() > 0.5 and correct[scope["answered"]].float().mean() > 0.9
    assert (tmp_path / "results" / "pretrained_text.png").stat().st_size > 5000


def test_pretrained_images(run, tmp_path):
    """The folders name two of the model's three classes, and a white image is unlike either."""
    labels = {0: "green", 1: "red, crimson", 2: "blue"}
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], id2label=labels)
    torch.manual_seed(0)
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size=8).save_pretrained(tmp_path)
    for name, colour in ("red", [150, 0, 0]), ("blue", [0, 0, 150]):
        (folder := tmp_path / "photos" / name).mkdir(parents=True)
        for number, pixels in enumerate(torch.randint(100, (45, 8, 8, 3)) + torch.tensor(colour)):
            Image.fromarray(pixels.byte().cpu().numpy()).save(folder / f"{number}.png")
    Image.new("RGB", (8, 8), "white").save(tmp_path / "white.png")

    scope = run("examples/pretrained_images.py", "photos", "--model", str(tmp_path), "--show", "white.png")
    assert scope["class_ids"] == [2, 1] and scope["coverage"] > 0.8 and scope["ood_rule"](scope["result"]).all()
    assert (tmp_path / "results" / "pretrained_images.png").stat().st_size > 2000


def test_distributed_fit(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = f"-m torch.distributed.run --nproc-per-node 2 --master-addr 127.0.0.1 --master-port {port}".split()
    env = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, *launch, ROOT / "examples/distributed.py"], cwd=tmp_path, env=env, check=True)
    assert (tmp_path / "wrapper.safetensors").stat().st_size > 1000


@contextlib.contextmanager
def service(folder):
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, ROOT / "examples/service.py", "--port", "0", "--folder", folder]
    with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
        try:
            port = int(process.stdout.readline().rpartition(":")[2])

            def ask(body=None):
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
                    connection.request(*("POST", "/ask", json.dumps(body)) if body else ("GET", "/status"))
                    return json.load(connection.getresponse())

            yield ask
        finally:
            process.terminate()


def test_the_service_answers_hands_over_and_keeps_its_alarm_over_a_restart(tmp_path):
    made_up, source = runpy.run_path(str(ROOT / "examples/service.py"))["made_up"], random.Random(1)
    with service(tmp_path) as ask, ThreadPoolExecutor(4) as pool:
        assert ask({"text": "what is the balance of my account"})["intent"] == "balance"
        assert "error" in ask({"text": 3})
        replies = list(pool.map(ask, [{"text": made_up(source, 0.1)[0]} for _ in range(200)]))
        assert 5 < sum(reply["hand_over"] for reply in replies) < 80 and not ask()["drift"]
        replies = [ask({"text": made_up(source, 1.0)[0]}) for _ in range(40)]
        assert sum(reply["hand_over"] for reply in replies) > 24 and replies[-1]["drift"]
    with service(tmp_path) as ask:
        assert ask()["drift"] and ask()["requests"] == 241
