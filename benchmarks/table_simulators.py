"""Measure the intervals of networks fitted to a few simulator runs, and the memory of a low-rank curvature."""

import itertools
import math
import multiprocessing
import resource
import time
from statistics import geometric_mean, mean

import torch
from shared import print_table
from table_peers import fit_gaussian_process
from torch import nn

import capsa_like

RUNS, ACTIVATIONS, SEEDS = (12, 25, 60), (nn.Tanh, nn.ReLU), (0, 1)
N_TEST, STEPS, NOISE_STD, Z = 300, 1000, 0.01, 1.96
FEWEST_FOR_NOVELTY = 20  # `wrap` refuses fewer rows


def forrester(u):
    return (6 * u[:, 0] - 2) ** 2 * (12 * u[:, 0] - 4).sin()


def branin(u):
    a, b = 15 * u[:, 0] - 5, 15 * u[:, 1]
    valley = b - 5.1 * (a / (2 * math.pi)) ** 2 + 5 * a / math.pi - 6
    return valley**2 + 10 * (1 - 1 / (8 * math.pi)) * a.cos() + 10


def borehole(u):
    low = torch.tensor([0.05, 100, 63070, 990, 63.1, 700, 1120, 9855])
    high = torch.tensor([0.15, 50000, 115600, 1110, 116, 820, 1680, 12045])
    radius, reach, upper_flow, upper_head, lower_flow, lower_head, length, conductivity = low.lerp(high, u).T
    log_ratio = (reach / radius).log()
    resistance = 1 + 2 * length * upper_flow / (log_ratio * radius**2 * conductivity) + upper_flow / lower_flow
    return 2 * math.pi * upper_flow * (upper_head - lower_head) / (log_ratio * resistance)


SIMULATORS = {forrester: 1, branin: 2, borehole: 8}  # each takes points of the unit cube, in this many dimensions
WRAPPERS = {
    "wrap": capsa_like.wrap,
    "LaplaceWrapper": capsa_like.LaplaceWrapper,
    "lowrank, all layers": lambda model, **options: capsa_like.LaplaceWrapper(
        model, layers="all", curvature="lowrank", **options
    ),
}


def network(n_inputs, width, activation):
    return nn.Sequential(
        nn.Linear(n_inputs, width), activation(), nn.Linear(width, width), activation(), nn.Linear(width, 1)
    ).eval()


@torch.enable_grad()
def surrogate(simulator, n_runs, activation, seed, cache):
    """Return a 2×64 MLP trained on runs at uniform points, with those runs and test rows, all standardised."""
    torch.manual_seed(seed)
    u = torch.rand(n_runs + N_TEST, SIMULATORS[simulator])
    x, y = (u - 0.5) * 12**0.5, simulator(u)[:, None]
    y = (y - y[:n_runs].mean()) / y[:n_runs].std()
    model = network(x.shape[1], 64, activation)
    path = cache / "simulators" / f"{simulator.__name__}_{n_runs}_{activation.__name__}_{seed}.pt"
    if not path.exists():
        optimiser = torch.optim.Adam(model.parameters(), 5e-3, fused=True)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, STEPS)
        for _ in range(STEPS):
            optimiser.zero_grad()
            (model(x[:n_runs]) - y[:n_runs]).square().mean().backward()
            optimiser.step()
            schedule.step()
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), path)
    model.load_state_dict(torch.load(path))
    return model, (x[:n_runs], y[:n_runs]), (x[n_runs:], y[n_runs:])


def coverage_and_score(prediction, std, y):
    """Return the coverage of the 95% interval, and its interval score (Winkler)."""
    outside = ((y - prediction).abs() - Z * std).relu()
    return (outside == 0).float().mean().item(), (2 * Z * std + 2 / 0.05 * outside).mean().item()


def run_simulators(data, cache, out):
    """Compare the coverage and score of 95% intervals with a Gaussian process's, with no validation rows."""
    fits = []
    for simulator, n_runs, activation, seed in itertools.product(SIMULATORS, RUNS, ACTIVATIONS, SEEDS):
        model, runs, (x, y) = surrogate(simulator, n_runs, activation, seed, cache)
        for noise_std in (None, NOISE_STD):
            results = {"Gaussian process": coverage_and_score(*fit_gaussian_process(*runs, noise_std)(x), y)}
            best_std = (model(x) - y).abs().quantile(0.95) / Z  # This oracle sees the test targets.
            results["best constant width"] = coverage_and_score(model(x), best_std, y)
            for name, wrapper in WRAPPERS.items():
                if name == "wrap" and n_runs < FEWEST_FOR_NOVELTY:
                    continue
                result = wrapper(model, noise_std=noise_std).fit(*runs)(x)
                results[name] = coverage_and_score(result.prediction, result.total.sqrt(), y)
            case = {"simulator": simulator.__name__, "runs": n_runs, "activation": activation.__name__, "seed": seed}
            for name, (coverage, score) in results.items():
                ratio = score / results["Gaussian process"][1]
                fits.append(case | {"noise_std": noise_std, "method": name, "coverage": coverage, "score": ratio})
    rows = []
    for method, noise_std in itertools.product(
        [*WRAPPERS, "best constant width", "Gaussian process"], (None, NOISE_STD)
    ):
        group = [fit for fit in fits if (fit["method"], fit["noise_std"]) == (method, noise_std)]
        coverages = [fit["coverage"] for fit in group]
        row = {"method": method, "noise_std": str(noise_std), "mean coverage": f"{mean(coverages):.2f}"}
        row |= {"least": f"{min(coverages):.2f}", "score": f"{geometric_mean(fit['score'] for fit in group):.1f}"}
        for n_runs in RUNS:
            scores = [fit["score"] for fit in group if fit["runs"] == n_runs]
            row[f"at {n_runs} runs"] = f"{geometric_mean(scores):.1f}" if scores else "refused"
        rows.append(row)
    print_table(rows)
    return fits


def measure_memory(n_rows):
    torch.manual_seed(0)
    model, x = network(8, 1000, nn.Tanh), torch.randn(n_rows + 100, 8)
    y = model(x).detach() + 0.01 * torch.randn(len(x), 1)
    start = time.process_time()
    capsa_like.LaplaceWrapper(model, layers="all", curvature="lowrank").fit(x[:n_rows], y[:n_rows])(x[n_rows:])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20  # Linux counts KiB
    return {"rows": n_rows, "peak GiB": f"{peak:.2f}", "CPU seconds": f"{time.process_time() - start:.0f}"}


def run_lowrank_memory(data, cache, out, sizes=(30,)):
    """Measure the peak memory of a whole process that fits a million weights and predicts 100 rows."""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = pool.map(measure_memory, sizes, chunksize=1)
    print_table(rows)
    return rows
