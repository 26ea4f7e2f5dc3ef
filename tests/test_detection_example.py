"""The detection example runs on a folder of images, with a tiny random detector."""

import json
import runpy
import sys
from pathlib import Path

import matplotlib
import pytest
import torch
import transformers
from PIL import Image

matplotlib.use("agg")
pytestmark = pytest.mark.slow
EXAMPLE = Path(__file__).parents[1] / "examples" / "object_detection.py"


def test_object_detection(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), ".", "--model", str(tmp_path)])
    torch.manual_seed(0)
    with torch.device("cpu"), torch.no_grad():
        sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
        config = transformers.YolosConfig(**sizes, image_size=(32, 32), num_detection_tokens=4, initializer_range=0.3)
        model = transformers.YolosForObjectDetection(config).eval()
        processor = transformers.YolosImageProcessorPil(size={"shortest_edge": 32, "longest_edge": 64})
        model.save_pretrained(tmp_path)
        processor.save_pretrained(tmp_path)

        lines = []  # the objects are two of the model's own boxes, a little moved
        for index in range(32):
            image = Image.fromarray(torch.randint(256, (40, 40 + 20 * (index % 2), 3), dtype=torch.uint8).numpy())
            image.save(f"{index}.png")
            out = model(processor(images=image, return_tensors="pt")["pixel_values"])
            boxes = processor.post_process_object_detection(out, 0, [image.size[::-1]])[0]
            labels = [config.id2label[label] for label in boxes["labels"][:2].tolist()]
            corners = boxes["boxes"][:2] + 0.3 * torch.randn(2, 4)
            lines.append(json.dumps({"image": f"{index}.png", "labels": labels, "boxes": corners.tolist()}))
        Path("boxes.jsonl").write_text("\n".join(lines))
        scope = runpy.run_path(str(EXAMPLE), run_name="__main__")

    assert scope["metrics"]["max_recall"] == 1 and 0 < scope["keep"].sum() < len(scope["keep"])
    assert (tmp_path / "boxes.png").stat().st_size > 5000
