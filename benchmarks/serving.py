"""Measure resident memory over 10,000 calls from four threads, on batches of changing size. This needs Linux."""

import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from shared import WRAPPERS, print_table
from torch import nn

from capsa_like import LaplaceWrapper


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def main():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    x, rows = torch.randn(256, 16), []
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Dropout(0.1), nn.Linear(32, 3))
    wrappers = {name: wrap(model) for name, wrap in WRAPPERS.items()}
    for name, wrapped in (wrappers | {"Laplace, all layers": LaplaceWrapper(model, layers="all")}).items():
        wrapped.fit(x, x[:, :3].argmax(1))
        with ThreadPoolExecutor(4) as pool:
            sizes = []
            for _ in range(10):
                list(pool.map(lambda call, wrapped=wrapped: len(wrapped(x[: 1 + call % 32])), range(1000)))
                sizes.append(resident())
        rows.append({"wrapper": name, "MiB after 1,000 calls": f"{sizes[0]:.1f}", "after 10,000": f"{sizes[-1]:.1f}"})
    print_table(rows)


if __name__ == "__main__":
    main()
