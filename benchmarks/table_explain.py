"""Measure how often `explain` names the one corrupted column of a table first."""

from statistics import mean

import torch
from shared import print_table
from table_problems import TABLES, numeric_columns, read_table, split_table

import capsa_like

N_SPLITS = 3
CORRUPTIONS = {  # of a column in its original units, given its standard deviation
    "times 10": lambda column, std: 10 * column,
    "shifted by 4 deviations": lambda column, std: column + 4 * std,
    "code -999": lambda column, std: torch.full_like(column, -999),
}
UNSEEN_ID = "unseen id"


def named_first(wrapped, x, column, values):
    """Return the share of the changed rows in which the column has the highest value of all signals."""
    corrupted = x.clone()
    corrupted[:, column] = values
    signals = capsa_like.explain(wrapped, corrupted[(values - x[:, column]).abs() > 1e-3], batch_size=1024)
    return (torch.stack(list(signals.values())).argmax(0) == list(signals).index(f"column {column}")).float().mean()


def shares(split, table):
    """Yield each corruption's name with `named_first` of each column that it applies to."""
    wrapped = capsa_like.wrap(split.members[0]).fit(split.train, validation=split.validation)
    x, numeric = split.test[0], numeric_columns(table[:, :-1])
    for column, (centre, std) in enumerate(zip(table.mean(0)[:-1], table.std(0)[:-1], strict=True)):
        if column in numeric:
            for name, corrupt in CORRUPTIONS.items():
                values = (corrupt(x[:, column] * std + centre, std) - centre) / std
                yield name, named_first(wrapped, x, column, values).item()
        elif len(ids := split.train[0][:, column].unique()) > 1:  # the id after the last
            yield UNSEEN_ID, named_first(wrapped, x, column, (2 * ids[-1] - ids[-2]).expand(len(x))).item()


def run_explain(data, cache, out, tables=TABLES, n_splits=N_SPLITS):
    """Corrupt each column of the test rows in turn. Those with ten values or fewer count as categories."""
    results = {}
    for name in tables:
        table, results[name] = read_table(data, name), {}
        pairs = [pair for seed in range(n_splits) for pair in shares(split_table(data, cache, name, seed), table)]
        for kind in (*CORRUPTIONS, UNSEEN_ID):
            if values := [share for corruption, share in pairs if corruption == kind]:
                results[name][kind] = mean(values)
    kinds = {kind: [row[kind] for row in results.values() if kind in row] for kind in (*CORRUPTIONS, UNSEEN_ID)}
    rows = results | {"mean": {kind: mean(values) for kind, values in kinds.items() if values}}
    print_table(
        [{"table": name} | {k: f"{row[k]:.3f}" if k in row else "" for k in kinds} for name, row in rows.items()]
    )
    return results
