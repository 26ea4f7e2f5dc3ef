"""Check which models and forms of data each library handles, by value against brute-force references.

The checks are the same for every library. Logits are compared up to a shift that they all share.
  exact    The diagonal or the full curvature must give the dense covariance of the outputs on new rows.
  KFAC     An approximation has no one right value, so it must meet conditions that every correct one meets. Under
           a huge prior δ, δ · covariance is J Jᵀ: no parameter is left out. The covariance is the same for other
           batch sizes, with extra rows of ignored labels, and for the plain form of the data. Under a moderate
           prior, the total variance is within a factor of 4 of the full curvature's. A subtler fault passes.
  dropout  On the models that have dropout, each output's mean and variance over 4,000 draws must be within five
           standard errors of train mode with BatchNorm and stochastic depth off. A small omission passes.

There are four verdicts.
  right           It passes the check.
  clear refusal   It fails with a message from a `raise` or an `assert` in the library or one of its back ends. Or
                  it fails in any way after their own code has issued a warning, or torch has warned of
                  "incorrect results".
  obscure error   Any other exception.
  silently wrong  It fails the check, with no exception and no such warning.

A peer's cell is the best verdict, in that order, over the settings in peers.py. Peers get an adapter that gives them
one input and one output tensor, and labels that are already shifted. Ours gets the model as it is, and in the exact
columns must pass with both curvatures. No model is edited, and the data of a form row is passed as it is.
BackPACK reads no data itself, so those rows do not apply to it.
"""

import argparse
import contextlib
import dis
import functools
import importlib.metadata
import io
import json
import sys
import traceback
import warnings
from collections import Counter
from pathlib import Path

import forms
import peers
import torch
from shared import print_table
from zoo_reference import Dense, dropout_draws, relative_error, standard_errors_apart, tolerance

VERDICTS = RIGHT, REFUSAL, OBSCURE, WRONG = "right", "clear refusal", "obscure error", "silently wrong"
PRIOR, HUGE_PRIOR, DRAWS = 2.0, 1e9, 4000
LIBRARIES = {  # the distribution, and the packages whose messages count as its own
    "ours": ("capsa_like", {"capsa_like"}),
    "laplace-torch": ("laplace-torch", {"laplace", "curvlinops", "backpack", "asdl"}),
    "BackPACK": ("backpack-for-pytorch", {"backpack"}),
    "curvlinops": ("curvlinops-for-pytorch", {"curvlinops"}),
    "baal": ("baal", {"baal"}),
}


def our_settings(layers, *curvatures):
    structures = {"kfac": "kron", "diagonal": "diag", "full": "full"}
    return {curvature: (structures[curvature], peers.ours(layers, curvature)) for curvature in curvatures}


COLUMNS = {  # (library, layers, check): its settings, each as (structure, function)
    ("ours", "last", "KFAC"): our_settings("last", "kfac"),
    ("laplace-torch", "last", "KFAC"): peers.laplace_torch("last", ["kron"]),
    ("ours", "last", "exact"): our_settings("last", "diagonal", "full"),
    ("laplace-torch", "last", "exact"): peers.laplace_torch("last", ["diag", "full"]),
    ("ours", "all", "KFAC"): our_settings("all", "kfac"),
    ("laplace-torch", "all", "KFAC"): peers.laplace_torch("all", ["kron"]),
    ("BackPACK", "all", "KFAC"): peers.backpack("kron"),
    ("curvlinops", "all", "KFAC"): peers.curvlinops("kron"),
    ("ours", "all", "exact"): our_settings("all", "diagonal", "full"),
    ("laplace-torch", "all", "exact"): peers.laplace_torch("all", ["diag", "full"]),
    ("BackPACK", "all", "exact"): peers.backpack("diag"),
    ("curvlinops", "all", "exact"): peers.curvlinops("full"),
    ("ours", "", "dropout"): {"default": ("dropout", peers.our_dropout)},
    ("baal", "", "dropout"): peers.baal(),
}


@functools.cache
def references(build, layers):
    case = build()
    return case, Dense(case, layers)


def fault(row, layers, structure, run):
    """Describe what is wrong with the values that `run` gives, or return `None` if they are right."""
    if structure == "dropout":
        gap = standard_errors_apart(run(row.build(), DRAWS), dropout_draws(row.build(), 5 * DRAWS))
        return None if gap < 5 else f"{gap:.0f} standard errors from train mode"
    case, dense = references(row.build, layers)
    full, limit = dense.covariance(PRIOR), max(tolerance(case), 1e-5)

    def centred(covariance):
        covariance = covariance.detach().double().reshape(full.shape)
        for axis in (-1, -2) if case.task == "classification" else ():
            covariance = covariance - covariance.mean(axis, keepdim=True)
        return covariance

    def off(actual, expected):
        if actual.numel() != expected.numel():
            return f"shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
        error = relative_error(centred(actual), centred(expected))
        return None if error < limit else f"off by {error:.1%}"

    covariance = run(row, PRIOR)
    if structure != "kron":
        return off(covariance, full if structure == "full" else dense.covariance(PRIOR, "diagonal"))
    if error := off(HUGE_PRIOR * run(row, HUGE_PRIOR).double(), dense.prior_covariance()):
        return f"under a huge prior, {error}"
    for change, equivalent in row.equivalents().items():
        if error := off(run(equivalent, PRIOR), covariance):
            return f"against {change}, {error}"
    ratio = torch.einsum("pcc->", centred(covariance)) / torch.einsum("pcc->", centred(full))
    return None if 1 / 4 < ratio < 4 else f"{ratio:.2g} times the full curvature's variance"


def judge(check, packages):
    """Return (verdict, reason) for `check()`, which returns a fault or `None`."""
    library_warnings = []

    def in_library(frame):
        return frame.f_globals.get("__name__", "").split(".")[0] in packages

    def note(message, category, *_):
        issuer = next(f for f, _ in traceback.walk_stack(sys._getframe(1)) if f.f_globals["__name__"] != "warnings")
        by_name = "warn" in issuer.f_code.co_names  # This excludes warnings from torch's C++.
        from_library = in_library(issuer) and by_name and not issubclass(category, DeprecationWarning | FutureWarning)
        if from_library or "incorrect results" in str(message):
            library_warnings.append(str(message))

    with warnings.catch_warnings(action="always"), contextlib.redirect_stdout(io.StringIO()):
        warnings.showwarning = note
        try:
            reason = check()
            verdict = WRONG if reason else RIGHT
        except Exception as error:
            last = error.__traceback__
            while last.tb_next:
                last = last.tb_next
            raised = dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
            verdict = REFUSAL if raised and in_library(last.tb_frame) and str(error) else OBSCURE
            reason = f"{type(error).__name__}: {error}"[:300]
    if verdict in (OBSCURE, WRONG) and library_warnings:
        return REFUSAL, f"{reason}, after the warning: {library_warnings[0][:200]}"
    return verdict, reason


def cell(row, column):
    """Return a cell's verdict and each attempt behind it, or `None` where the row does not apply."""
    library, layers, check = column
    if (row.form and library == "BackPACK") or (check == "dropout" and (row.form or not row.build().dropout)):
        return None
    attempts = []
    for setting, (structure, run) in COLUMNS[column].items():
        torch.manual_seed(0)
        torch.compiler.reset()
        verdict, reason = judge(functools.partial(fault, row, layers, structure, run), LIBRARIES[library][1])
        attempts.append({"setting": setting, "verdict": verdict, "reason": reason})
        if verdict == RIGHT and library != "ours":
            break
    pick = max if library == "ours" else min
    return {"verdict": pick((attempt["verdict"] for attempt in attempts), key=VERDICTS.index), "attempts": attempts}


def title(column):
    library, layers, check = column
    return f"{library}, {f'{layers} {check}'.strip()}"


def counts(cells, columns):
    """Count each column's verdicts, and the rows where no setting is right and some setting is silently wrong."""
    table = []
    for name in map(title, columns):
        if judged := [row[name] for row in cells if row[name]]:
            tally = Counter(cell["verdict"] for cell in judged)
            misled = sum(c["verdict"] != RIGHT and any(a["verdict"] == WRONG for a in c["attempts"]) for c in judged)
            verdicts = {verdict: tally[verdict] for verdict in VERDICTS}
            table.append({"column": name, "rows": len(judged), **verdicts, "never right, once silently wrong": misled})
    return table


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=LIBRARIES, nargs="+", default=list(LIBRARIES), help="the libraries to run")
    parser.add_argument("--rows", choices=forms.MODELS | forms.FORMS, nargs="+", metavar="ROW", help="the rows to run")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for compatibility.json")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    try:
        versions = {name: importlib.metadata.version(LIBRARIES[name][0]) for name in arguments.only if name != "ours"}
    except importlib.metadata.PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed. docs/benchmarks/ has the commands; or pass --only ours.")
    versions["torch"] = torch.__version__
    print(", ".join(f"{name} {version}" for name, version in versions.items()), end="\n\n", flush=True)
    columns = [column for column in COLUMNS if column[0] in arguments.only]
    results, failed = {"versions": versions}, []
    for part, rows in {"models": forms.MODELS, "forms": forms.FORMS}.items():
        names = [name for name in rows if not arguments.rows or name in arguments.rows]
        cells = {name: {title(column): cell(rows[name], column) for column in columns} for name in names}
        results[part] = {"cells": cells, "counts": counts(cells.values(), columns)}
        if results[part]["counts"]:
            print(f"## {part}\n")
            print_table([{"": n} | {k: c["verdict"] if c else "n/a" for k, c in cells[n].items()} for n in names])
            print_table(results[part]["counts"])
        for name in names:
            attempts = [(k, a) for k, c in cells[name].items() if c and k.startswith("ours") for a in c["attempts"]]
            failed += [f"{name} ({k}, {a['setting']}): {a['reason']}" for k, a in attempts if a["verdict"] != RIGHT]
    arguments.out.mkdir(parents=True, exist_ok=True)
    (arguments.out / "compatibility.json").write_text(json.dumps(results, indent=1))
    if failed:
        sys.exit("Ours is not right on:\n" + "\n".join(failed))


if __name__ == "__main__":
    main()
