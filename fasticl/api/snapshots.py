"""Which of each cell's stored steps `eval --step` asks."""

import math
import warnings
from collections.abc import Sequence
from typing import Any

from fasticl.errors import FolderError
from fasticl.grid.cell import Cell
from fasticl.settings.setting import Setting, keyword, spaced_steps
from fasticl.store.folder import Folder

_STEP, _TIMES = Setting("step", "count", 0, low=0), Setting("step", "times", 0, high=10_000)
Steps = str | tuple[Any, ...]  # 'all', 'log:K' or some steps. None of them stands for the last


def read_steps(given: Any) -> Steps:
    if isinstance(given, str) and keyword(given) == "all":
        return "all"
    return _TIMES.one(given) if isinstance(given, str) and keyword(given).startswith("log:") else _STEP.values(given)


def _chosen(cell: Cell, kept: list[int], steps: Steps) -> list[int]:
    if steps == "all":
        return kept
    if not isinstance(steps, str):
        return [step for step in steps or [cell["steps"]] if step in kept]
    wanted, trained = spaced_steps(steps, cell["steps"]), [step for step in kept if step]
    return sorted({min(trained, key=lambda step: abs(math.log(step / place))) for place in wanted})


def steps_at_hand(folder: Folder, cells: Sequence[Cell], steps: Steps) -> dict[str, list[int]]:
    """By id. For log:K they are the kept ones that lie nearest. It refuses if no cell has any, and warns of a gap."""
    at_hand = {}
    for cell in cells:
        listed = cell.snapshot_steps() if isinstance(steps, str) else steps
        kept = {cell["steps"], *(step for step in listed if folder.snapshot(cell.id, step).exists())}
        at_hand[cell.id] = _chosen(cell, sorted(kept), steps)
    snapshots = sorted({step for cell in cells for step in cell.snapshot_steps()}) if steps else []
    if isinstance(steps, str) and not snapshots:
        raise FolderError(f"--step {steps} asks snapshots, and this run kept none. Train with --snapshots log:20.")
    if steps and not isinstance(steps, str) and (missing := len(steps) * len(cells) - sum(map(len, at_hand.values()))):
        cause = f"{missing} of the snapshots that --step asks for are not there"
        cause += f". The run kept steps {', '.join(map(str, snapshots))}." if snapshots else ". Train with --snapshots."
        if not any(at_hand.values()):
            raise FolderError(cause)
        warnings.warn(f"{cause} The table leaves them out.", stacklevel=2)
    return at_hand
