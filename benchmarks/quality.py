"""Measure each wrapper's uncertainty on real data. docs/benchmarks/index.md gives the layout of the data."""

import images
import regression
from shared import run_parts

if __name__ == "__main__":
    run_parts(__doc__, {"images": images.run, "uci": regression.run_uci, "gap": regression.run_gap})
