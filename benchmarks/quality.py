"""How good each wrapper's uncertainty is on real data. docs/benchmarks.md gives the method and the data layout."""

import images
import regression
from shared import run_parts

if __name__ == "__main__":
    run_parts(__doc__, {"images": images.run, "uci": regression.run_uci, "gap": regression.run_gap})
