"""How good each wrapper's uncertainty is on real data. docs/benchmarks.md gives the method and the data layout."""

import argparse
import json
from pathlib import Path

import images
import regression
import torch

PARTS = {"images": images.run, "uci": regression.run_uci, "gap": regression.run_gap}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets")
    parser.add_argument("--out", type=Path, default=Path("results"), help="for figures, JSON and trained models")
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    arguments = parser.parse_args()
    if not arguments.data.is_dir():
        parser.error(f"{arguments.data} is not a folder. docs/benchmarks.md says what belongs in it.")
    arguments.out.mkdir(parents=True, exist_ok=True)
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    for part in arguments.only:
        print(f"## {part}\n", flush=True)
        results = PARTS[part](arguments.data, arguments.out / "models", arguments.out)
        (arguments.out / f"{part}.json").write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
