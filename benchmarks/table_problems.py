"""Read and split the regression tables, and train five 2×64 MLPs on each split."""

import itertools
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from torch import nn

TABLES = ("abalone", "airfoil", "california", "diamonds", "insurance")
UCI = ("concrete", "energy", "kin8nm", "power", "wine_red", "yacht")  # Our constants were chosen on these.
CUTS = {"top": (0.85, 1.0), "bottom": (0.0, 0.15), "middle": (1 / 3, 2 / 3)}  # quantiles of the important column
MAX_ROWS, N_MEMBERS, STEPS, BATCH = 4000, 5, 1000, 128


@dataclass(frozen=True)
class Split:
    """A table's standardised rows, as pairs (x, y). `test` has the rows that were cut, if there is a cut."""

    name: str
    train: tuple
    validation: tuple
    calibration: tuple
    test: tuple
    column: int
    """The numeric column that correlates most with the target."""
    members: list
    """The trained networks. Every method but the ensemble uses the first."""


def read_table(data, name):
    """Return the table as floats, with one-hot categories and the target last."""
    if name in UCI:
        frame = pd.read_csv(data / "uci" / f"{name}.csv", header=None)
    else:
        frame = pd.read_csv(data / "tables" / f"{name}.csv")
    inputs = pd.get_dummies(frame.iloc[:, :-1], drop_first=True)
    return torch.tensor(pd.concat([inputs, frame.iloc[:, -1]], axis=1).to_numpy("float32"))


def numeric_columns(x):
    return [index for index, column in enumerate(x.T) if len(column.unique()) > 10]


def split_table(data, cache: Path, name, seed, cut=None):
    """Split 50:15:15:20. A `cut` moves a range of the important column out of all the other parts, into `test`."""
    table = read_table(data, name)
    column = max(numeric_columns(table[:, :-1]), key=lambda c: table[:, [c, -1]].T.corrcoef()[0, 1].abs())
    table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(seed))[:MAX_ROWS]]
    if cut is not None:
        low, high = table[:, column].quantile(torch.tensor(CUTS[cut]))
        is_cut = (table[:, column] >= low) & (table[:, column] <= high)
        table, cut_rows = table[~is_cut], table[is_cut]
    parts = list(table.tensor_split([int(share * len(table)) for share in (0.5, 0.65, 0.8)]))
    if cut is not None:
        parts[-1] = cut_rows
    mean, std = parts[0].mean(0), parts[0].std(0)
    parts = [(part - mean) / std.where(std > 0, 1) for part in parts]
    pairs = [(part[:, :-1], part[:, -1:]) for part in parts]
    label = f"{name}_{cut or 'whole'}_{seed}"
    return Split(label, *pairs, column, trained_members(*pairs[0], seed, cache / "tables" / f"{label}.pt"))


@torch.enable_grad()
def trained_members(x, y, seed, cache: Path):
    """Train the networks side by side, each on different batches, unless `cache` already holds them."""
    torch.manual_seed(seed)
    sizes = list(itertools.pairwise([x.shape[1], 64, 64, y.shape[1]]))
    layers = [[nn.Linear(*size) for size in sizes] for _ in range(N_MEMBERS)]
    members = nn.ModuleList(nn.Sequential(a, nn.ReLU(), b, nn.ReLU(), c) for a, b, c in layers).eval()
    if cache.exists():
        members.load_state_dict(torch.load(cache))
        return list(members)
    weights = torch.func.stack_module_state(list(members))[0]
    optimiser = torch.optim.AdamW(weights.values(), 5e-3, weight_decay=0.1, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
    for rows in torch.randint(len(x), (STEPS, N_MEMBERS, BATCH)):
        hidden = x[rows]
        for layer in ("0", "2", "4"):
            hidden = torch.baddbmm(weights[f"{layer}.bias"][:, None], hidden, weights[f"{layer}.weight"].mT)
            hidden = hidden if layer == "4" else hidden.relu()
        optimiser.zero_grad()
        (hidden - y[rows]).square().mean((1, 2)).sum().backward()
        optimiser.step()
        schedule.step()
    for index, member in enumerate(members):
        member.load_state_dict({key: value[index] for key, value in weights.items()})
    cache.parent.mkdir(parents=True, exist_ok=True)
    torch.save(members.state_dict(), cache)
    return list(members)
