"""Prints a preset's loss on fresh tasks inside the cap, which is the measure by which its values are chosen.

Give settings as NAME=VALUES, for example:

    python -m bench.preset preset=small phi=15,120 seed=100,101 lr=3.5e-3,6e-3
"""

import sys
import tempfile
from typing import Any

import fasticl

if __name__ == "__main__":
    settings: dict[str, Any] = {"preset": "laptop", "phi": "15,45,120,180", "seed": "100:103:1"}
    settings |= dict(word.split("=", 1) for word in sys.argv[1:])
    with tempfile.TemporaryDirectory() as folder:
        run = fasticl.train(fasticl.Grid(**settings), folder, draw=False)
        losses = run.evaluate(tasks="fresh", prompts=2048, baselines=False)
    print(losses.set_index(run.axes)["mse"].unstack("seed").to_string(float_format="{:.2g}".format))
