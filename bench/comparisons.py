"""Times what checking a user-defined transformer adds to the main job (see bench/main_job.py).

The checks are the inspection of the module, and its comparisons with a plain loop before and after training.
"""

import os
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import fasticl
from bench.machine import describe_machine, markdown
from fasticl.backends import compare
from fasticl.grid.machine import cores
from fasticl.inspection import user_model

_MODEL = f"{Path(__file__).parents[1] / 'docs/examples/my_models.py'}:Transformer"
# The functions that are timed for each part. Only the last part runs on all cores at once.
_PARTS: dict[str, list[tuple[Any, str]]] = {
    "inspection": [
        (user_model, "inspect_module"),
        (user_model, "sees_other_sequences"),
        (user_model.UserModelSpec, "check"),
    ],
    "before training": [(compare, "before_training")],
    "after training, for each cell": [(compare, "after_training")],
}


def main(**settings: Any) -> None:
    seconds: dict[str, float] = defaultdict(float)

    def timed(part: str, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            began, before = time.perf_counter(), seconds[part]
            result = function(*arguments)
            elapsed = time.perf_counter() - began
            seconds[part] = before + elapsed if part == "inspection" else seconds[part] + elapsed  # its calls nest
            return result

        return call

    with tempfile.TemporaryDirectory() as scratch, ExitStack() as patches:
        patches.enter_context(mock.patch.dict(os.environ, FASTICL_CACHE=os.path.join(scratch, "cache")))
        for part, functions in _PARTS.items():
            for target, name in functions:
                patches.enter_context(mock.patch.object(target, name, timed(part, getattr(target, name))))
        began = time.perf_counter()
        grid = fasticl.Grid(**{"model": _MODEL, "phi": "15:180:15", "n": "4:2048", "preset": "laptop"} | settings)
        fasticl.train(grid, os.path.join(scratch, "run"), backend="cpu", quiet=True)
        total = time.perf_counter() - began

    seconds["after training, for each cell"] /= cores()
    added = sum(seconds.values())
    print(f"{describe_machine()}\n")
    print(markdown(["Part", "Seconds"], [[part, f"{took:.2f}"] for part, took in seconds.items()]))
    print(f"\nThe checks add {added / (total - added):.1%} to the other {total - added:.0f} s.")


if __name__ == "__main__":
    main()
