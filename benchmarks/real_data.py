"""Measure `wrap` on a skewed class mix, on near-copies among the validation rows, and on corrupted table columns."""

import pandas
import torch
import torch.nn.functional as F
from classifiers import Shuffled, cached, mlp
from shared import print_table, run_parts, trained
from torch import nn
from trust import averaged, features_of, labels
from trust_peers import temperature_and_biases
from trust_problems import PROBLEMS

import capsa_like as cl

VIEWS = 8


def heads(data, cache):
    """Yield each classifier with its last layer's features, on which calibration acts as on the whole model."""
    for number, (name, (make, _)) in enumerate(PROBLEMS.items()):
        problem = make(data, cache, 0)
        sets = {"train": problem.train, "held out": problem.held_out, "test": problem.test}
        features = cached(cache / f"real_data_{number}.pt", lambda: features_of(problem, sets))  # noqa: B023
        yield number, name, problem, {key: (features[key], labels(batches)) for key, batches in sets.items()}


def thinned(rows, shares, source):
    """Keep each row with its class's share as the probability."""
    kept = torch.rand(len(rows[1]), generator=source) < shares[rows[1]]
    return rows[0][kept], rows[1][kept]


@torch.no_grad()
def class_mix(data, cache, out):
    """Measure the NLL when the classes' shares fall geometrically from one to a twentieth, in three random orders."""
    results = {}
    for _, name, problem, sets in heads(data, cache):
        runs, head = [], problem.head
        for seed in range(3):
            source, classes = torch.Generator().manual_seed(seed), head.out_features
            shares = torch.logspace(0, -1.3, classes)[torch.randperm(classes, generator=source)]
            validation, (x, y) = (thinned(sets[key], shares, source) for key in ("held out", "test"))
            wrapped = cl.CalibrationWrapper(cl.LaplaceWrapper(head)).fit(sets["train"], validation=validation)
            peer = F.cross_entropy(temperature_and_biases(head(validation[0]), validation[1])(head(x)), y)
            nll = {"bare": F.cross_entropy(head(x), y), "wrap": F.cross_entropy(wrapped(x).logits, y)}
            runs.append({"method": wrapped.method_} | {key: float(value / peer) for key, value in nll.items()})
        results[name] = averaged(runs) | {"worst": max(run["wrap"] for run in runs)}
    print_table([{"NLL ÷ the peer's": name} | formatted(row) for name, row in results.items()])
    return results


def jittered_features(problem, batches):
    """Return the features after the pixels or token embeddings get 3% relative noise and a gain of about 3%."""

    def jitter(values):
        gain = 1 + 0.03 * torch.randn(len(values), *[1] * (values.ndim - 1))
        return gain * values + 0.03 * values.std() * torch.randn_like(values)

    if len(batches[0][0]) == 1:
        return features_of(problem, {"view": [((jitter(x),), y) for (x,), y in batches]})["view"]
    with problem.model.trunk.get_input_embeddings().register_forward_hook(lambda _, __, tokens: jitter(tokens)):
        return features_of(problem, {"view": batches})["view"]


@torch.no_grad()
def views(data, cache, out):
    """Compare about 500 validation rows in one view each with the same rows in eight shuffled views."""
    results = {}
    for number, name, problem, sets in heads(data, cache):
        torch.manual_seed(0)
        batches = problem.held_out[:: len(problem.held_out) // 5]
        make = lambda: [jittered_features(problem, batches) for _ in range(VIEWS)]  # noqa: B023, E731
        view_features, (x, y) = cached(cache / f"real_data_views_{number}.pt", make), sets["test"]
        order = torch.randperm(VIEWS * len(view_features[0]))
        one, many = (
            (view_features[0], labels(batches)),
            (torch.cat(view_features)[order], labels(batches).repeat(VIEWS)[order]),
        )
        results[name] = {}
        for setting, training in {"with training data": sets["train"], "alone": None}.items():
            single, copied = (cl.wrap(problem.head).fit(training, validation=rows)(x) for rows in (one, many))
            ratio = F.cross_entropy(copied.logits, y) / F.cross_entropy(single.logits, y)
            results[name] |= {f"NLL, {setting}": float(ratio), f"above 3, {setting}": flagged(copied)}
    print_table([{"eight views ÷ one": name} | formatted(row) for name, row in results.items()])
    return results


class TableModel(nn.Module):
    def __init__(self, n_numbers, n_ids):
        """Each embedding has a spare row, for an id that the data lacks."""
        super().__init__()
        self.embeddings = nn.ModuleList(nn.Embedding(count + 1, 4) for count in n_ids)
        self.n_numbers, self.layers = n_numbers, mlp(n_numbers + 4 * len(n_ids), 64, 64, 2)

    def forward(self, table):
        ids = table[:, self.n_numbers :].long().T
        embedded = [embedding(column) for embedding, column in zip(self.embeddings, ids, strict=True)]
        return self.layers(torch.cat([table[:, : self.n_numbers], *embedded], 1))


@torch.no_grad()
def table(data, cache, out):
    """Measure the least share of Adult's test rows with novelty above 3, over corrupted columns and seeds."""
    frame = pandas.read_csv(data / "tables" / "adult.csv")
    y = torch.tensor(frame.pop("income").eq(">50K").to_numpy()).long()
    numbers, ids = frame.select_dtypes("number"), frame.select_dtypes(exclude="number").fillna("?")
    ids = ids.apply(lambda column: column.astype("category").cat.codes)
    x = torch.tensor(pandas.concat([(numbers - numbers.mean()) / numbers.std(), ids], axis=1).to_numpy()).float()
    n_numbers, n_ids, runs = numbers.shape[1], (ids.max() + 1).tolist(), []
    for seed in range(3):
        order = torch.randperm(len(x), generator=torch.Generator().manual_seed(seed))
        train, validation, test = (
            (x[part], y[part]) for part in order.tensor_split([6 * len(x) // 10, 8 * len(x) // 10])
        )
        recipe = {"seed": seed, "epochs": 10, "lr": 3e-3, "cache": cache / f"adult_{seed}.pt"}
        model = trained(lambda: TableModel(n_numbers, n_ids), Shuffled(train, 128), F.cross_entropy, **recipe)
        wrapped, rows = cl.wrap(model).fit(train, validation=validation), test[0]
        damage = {
            "a placeholder of −999": dict.fromkeys(range(n_numbers), -999),
            "8 deviations up": {column: rows[:, column] + 8 for column in range(n_numbers)},
            "8 deviations down": {column: rows[:, column] - 8 for column in range(n_numbers)},
            "an unseen id": dict(enumerate(n_ids, n_numbers)),
        }
        runs.append({"sound": flagged(wrapped(rows))})
        for name, values in damage.items():
            runs[-1][name] = min(flagged(wrapped(with_column(rows, *change))) for change in values.items())
    results = {name: (max if name == "sound" else min)(run[name] for run in runs) for name in runs[0]}
    print_table([formatted(results)])
    return results


def with_column(rows, column, values):
    changed = rows.clone()
    changed[:, column] = values
    return changed


def flagged(out):
    return float((out.novelty > 3).double().mean())


def formatted(row):
    return {key: value if isinstance(value, str) else f"{value:.3f}" for key, value in row.items()}


if __name__ == "__main__":
    run_parts(__doc__, {"class_mix": class_mix, "views": views, "table": table})
