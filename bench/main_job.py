"""Where the main job's wall time goes, from a cold kernel cache: fasticl train-grid --phi 15:180:15 --n 4:2048."""

import os
import resource
import sys
import tempfile
import time

import psutil

STEP_PARTS = ("data", "forward", "backward", "optimiser")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["FASTICL_CACHE"] = os.path.join(scratch, "cache")
        from joblib import cpu_count

        import fasticl
        from bench.machine import describe_machine, markdown

        grid, train = fasticl.Grid(phi="15:180:15", n="4:2048", preset="laptop"), fasticl.train
        started, began = time.time() - psutil.Process().create_time(), time.perf_counter()
        run = train(grid, sys.argv[1] if sys.argv[1:] else os.path.join(scratch, "run"), backend="cpu", quiet=True)
        total = started + time.perf_counter() - began

    # Each thread's time is shared out over the threads; tables and figures come after them, on one.
    parts = {"start-up": started}
    parts |= {part: run.seconds[part] / cpu_count() for part in ("compiling", *STEP_PARTS, "evaluation", "files")}
    parts |= {"tables and figures": run.seconds["tables and figures"]}
    parts["the rest (mostly a core idle at the end)"] = total - sum(parts.values())
    rest = 1 - sum(parts[part] for part in STEP_PARTS) / total
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1e9 if sys.platform == "darwin" else 1e6)
    print(f"{describe_machine()}\n")
    print(markdown(["Part", "Seconds", "Share"], [[name, f"{s:.1f}", f"{s / total:.1%}"] for name, s in parts.items()]))
    print(f"\n{total:.0f} s in all, {rest:.1%} of it outside the training steps; peak memory {peak:.2f} GB.")


if __name__ == "__main__":
    main()
