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


def test_hugging_face(run, tmp_path):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "film", "of"]
    transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)}).save_pretrained(tmp_path)
    config = transformers.DistilBertConfig(vocab_size=len(words), dim=8, n_layers=1, n_heads=2, hidden_dim=8)
    transformers.DistilBertForSequenceClassification(config).save_pretrained(tmp_path)
    assert (run("examples/hugging_face.py", "--model", str(tmp_path))["out"].epistemic > 0).all()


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
