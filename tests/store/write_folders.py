"""Writes run folders in the working directory, with whichever release of fasticl is on the path.

This script wrote each folder format-N/RELEASE, and test_released.py runs it with checkouts of earlier releases.
"""

import os
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import fasticl

SHORT = dict(preset="laptop", batch=5, test_prompts=8, evals=2, snapshots="10", warmup=0, layers=1, width=4)
OWN = dict(model=["gru", "project/net.py:Net"], steps=300, **SHORT)
CAP = dict(model="gru", steps=20, examples=4, phi="60,120", n=4, lr="1e-3,1e-2", schedule="constant", **SHORT)


def train(grid, out, **how):
    return fasticl.train(grid, out, quiet=True, checkpoint_every=0, workers=1, **how)


def write():
    shutil.copytree(Path(__file__).parent / "project", "project")
    first_release = not hasattr(fasticl.Run, "continued")

    own = train(fasticl.Grid("project/ramp.py:Ramp", label="1,01", **OWN), "own")
    if not first_release:
        own.evaluate(set={"slope": "1,2"}, step="10,300", name="steeper")
    os.environ["RAMP_BREAKS"] = "1"
    with suppress(fasticl.FasticlError):
        train(fasticl.Grid("project/ramp.py:Ramp", label="1,01,NA", **OWN), "own")

    cap = train(fasticl.Grid(decay="0.2,0.4", noise_var=0.1 + 0.2, **CAP), "cap")
    cap.evaluate(tasks="pool", context="1,3", prompts=4)
    cap.report()
    if not first_release:
        train(cap.continued({"decay": 0.2} if fasticl.__version__ == "0.1.0" else {}, steps=5), "further")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    write()
