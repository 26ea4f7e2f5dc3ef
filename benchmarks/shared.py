"""What the benchmarks share: a plain training loop, a cache of trained models, and the four wrappers."""

from pathlib import Path

import torch

from capsa_like import BootstrapWrapper, DropoutWrapper, EnsembleWrapper, LaplaceWrapper

WRAPPERS = {
    "Laplace": LaplaceWrapper,
    "bootstrap": BootstrapWrapper,
    "dropout": DropoutWrapper,
    "ensemble": EnsembleWrapper,
}


def trained(build, loader, loss, *, seed, epochs, lr, cache: Path, weight_decay=0.0):
    """A model from `build()`, trained with Adam unless `cache` already holds its weights."""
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
    """Dicts with the same keys, as a Markdown table."""
    print("| " + " | ".join(rows[0]) + " |\n|" + "---|" * len(rows[0]))
    for row in rows:
        print("| " + " | ".join(map(str, row.values())) + " |")
    print(flush=True)
