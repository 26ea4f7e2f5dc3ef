"""Train networks on the six UCI sets, from undertrained to interpolating."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from classifiers import Shuffled, mlp
from regression import SETS
from shared import trained

# The most training rows, the hidden width, the steps, the batch size and the learning rate.
REGIMES = {
    "undertrained": (8000, 50, 60, 64, 1e-3),
    "trained": (8000, 50, 2000, 64, 3e-3),
    "overfitted": (1200, 128, 6000, 64, 2e-3),
    "interpolating": (150, 128, 2500, 150, 2e-3),
}


def regressors(data, cache, seed=0):
    """Yield (set, regime, model, training rows, test rows), with standardised rows. Models are cached in `cache`."""
    for name in SETS:
        table = torch.from_numpy(np.loadtxt(data / "uci" / f"{name}.csv", delimiter=",", dtype=np.float32))
        table = table[torch.randperm(len(table), generator=torch.Generator().manual_seed(seed))]
        for regime, (most, width, steps, batch, lr) in REGIMES.items():
            rows = min(most, int(0.7 * len(table)))
            standardised = (table - table[:rows].mean(0)) / table[:rows].std(0)
            train, test = ((part[:, :-1], part[:, -1:]) for part in (standardised[:rows], standardised[rows:]))
            model = trained(
                lambda inputs=table.shape[1] - 1, width=width: mlp(inputs, width, width, 1),
                Shuffled(train, batch),
                F.mse_loss,
                seed=seed,
                epochs=math.ceil(steps / math.ceil(rows / batch)),
                lr=lr,
                cache=cache / f"{name}_{regime}_{seed}.pt",
            )
            yield name, regime, model, train, test
