"""The benchmarks share this command line, training loop, cache of trained models, and four wrappers."""

import argparse
import json
from pathlib import Path

import torch

from capsa_like import BootstrapWrapper, DropoutWrapper, EnsembleWrapper, LaplaceWrapper

WRAPPERS = {
    "Laplace": LaplaceWrapper,
    "bootstrap": BootstrapWrapper,
    "dropout": DropoutWrapper,
    "ensemble": EnsembleWrapper,
}


@torch.enable_grad()
def trained(build, loader, loss, *, seed, epochs, lr, cache: Path, weight_decay=0.0):
    """Return a model from `build()`, trained with Adam unless `cache` already holds its weights."""
    torch.manual_seed(seed)
    model = build()
    if cache.exists():
        model.load_state_dict(torch.load(cache))
        return model.eval()
    optimiser = torch.optim.Adam(model.parameters(), lr, weight_decay=weight_decay, foreach=True)
    for _ in range(epochs):
        for x, y in loader:
            optimiser.zero_grad()
            loss(model(x), y).backward()
            optimiser.step()
    cache.parent.mkdir(parents=True, exist_ok=True)
    torch.save(model.state_dict(), cache)
    return model.eval()


def print_table(rows):
    """Print dicts with the same keys as a Markdown table."""
    print("| " + " | ".join(rows[0]) + " |\n|" + "---|" * len(rows[0]))
    for row in rows:
        print("| " + " | ".join(map(str, row.values())) + " |")
    print(flush=True)


def run_parts(description, parts):
    """Run the parts that the command line names. Each takes the data folder, the model cache and the output folder."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for figures, JSON and trained models")
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder. docs/benchmarks/index.md says what belongs in it.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    for part in arguments.only:
        print(f"## {part}\n", flush=True)
        results = parts[part](arguments.data, arguments.out / "models", arguments.out)
        (arguments.out / f"{part}.json").write_text(json.dumps(results, indent=1))
