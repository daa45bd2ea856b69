"""Where the main job's wall time goes, from a cold kernel cache: fasticl train-grid --phi 15:180:15 --n 4:2048."""

import os
import resource
import sys
import tempfile
import time
from typing import Any

import psutil

STEP_PARTS = ("data", "forward", "backward", "optimiser", "steps")


def main(**settings: Any) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FASTICL_CACHE"] = os.path.join(scratch, "cache")
        import torch

        import fasticl
        from bench.machine import describe_machine, markdown
        from fasticl.grid.machine import cores

        grid, train = fasticl.Grid(**{"phi": "15:180:15", "n": "4:2048", "preset": "laptop"} | settings), fasticl.train
        started, began = time.time() - psutil.Process().create_time(), time.perf_counter()
        run = train(grid, os.path.join(scratch, "run"), quiet=True)
        total = started + time.perf_counter() - began

    # Each thread's time is shared out over the threads; tables and figures come after them, on one.
    parts = {"start-up": started}
    gpu, timed = torch.cuda.is_available(), ("compiling", *STEP_PARTS, "evaluation", "files")
    parts |= {part: run.seconds[part] / (1 if gpu else cores()) for part in timed if part in run.seconds}
    parts |= {"tables and figures": run.seconds["tables and figures"]}
    parts["the rest (mostly a core idle at the end)"] = total - sum(parts.values())
    rest = 1 - sum(parts.get(part, 0) for part in STEP_PARTS) / total
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(f"{describe_machine(gpu)}\n")
    print(markdown(["Part", "Seconds", "Share"], [[name, f"{s:.1f}", f"{s / total:.1%}"] for name, s in parts.items()]))
    print(f"\n{total:.0f} s in all, {rest:.1%} of it outside the training steps; peak memory {peak:.2f} GB.")


if __name__ == "__main__":
    main()
