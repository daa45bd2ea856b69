"""Compares the boundary that --refine finds with that of a dense 5° grid with as many seeds, at the laptop preset.

An optional argument names a folder in which to keep the two runs.
"""

import sys
import tempfile
from pathlib import Path

import fasticl
from bench.machine import markdown

SEEDS = 6

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        folder, rows = Path(sys.argv[1] if sys.argv[1:] else scratch), []
        for name, phi in (("refined", "30:180:30"), ("dense", "5:180:5")):
            grid = fasticl.Grid(phi=phi, seeds=SEEDS, preset="laptop")
            run = fasticl.train(grid, folder / name, refine=name == "refined", draw=False, quiet=True)
            (found,) = run.boundary().query("along == 'phi' and criterion == 'threshold'").itertuples()
            rows.append(
                [name, len(run.table("scores")), f"{found.critical:.1f}", f"{found.low:.1f} to {found.high:.1f}"]
            )
    print(markdown(["Grid", "Models", "Critical φ", "95% interval"], rows))
