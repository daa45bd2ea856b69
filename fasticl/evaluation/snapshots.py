"""Which of each cell's stored steps `eval --step` asks."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.settings.setting import Setting, normalise_name, spaced_steps

_STEP, _TIMES = Setting("step", "count", 0, low=0), Setting("step", "times", 0, high=10_000)
Steps = str | tuple[Any, ...]  # 'all', 'log:K' or some steps. None of them stands for the last


def read_steps(given: Any) -> Steps:
    if isinstance(given, str) and normalise_name(given) == "all":
        return "all"
    return (
        _TIMES.one(given)
        if isinstance(given, str) and normalise_name(given).startswith("log:")
        else _STEP.values(given)
    )


def chosen_steps(cell: Cell, kept: Sequence[int], steps: Steps) -> list[int]:
    """`kept` has the steps of the cell's snapshots. For log:K, they are the kept ones that lie nearest."""
    kept = sorted({*kept, cell["steps"]})
    if steps == "all":
        return kept
    if not isinstance(steps, str):
        return [step for step in steps or [cell["steps"]] if step in kept]
    wanted, trained = spaced_steps(steps, cell["steps"]), [step for step in kept if step]
    return sorted({min(trained, key=lambda step: abs(math.log(step / place))) for place in wanted})


def steps_at_hand(kept: Mapping[str, Sequence[int]], cells: Sequence[Cell], steps: Steps) -> dict[str, list[int]]:
    """By id. It refuses if no cell has any of the steps, and warns of a gap."""
    at_hand = {cell.id: chosen_steps(cell, kept[cell.id], steps) for cell in cells}
    snapshots = sorted({step for cell in cells for step in kept[cell.id]})
    if isinstance(steps, str) and not snapshots:
        raise SettingsError(f"--step {steps} asks snapshots, and this run kept none. Train with --snapshots log:20.")
    wanted = [chosen_steps(cell, cell.snapshot_steps(), steps) if isinstance(steps, str) else steps for cell in cells]
    if missing := sum(len({*own} - {*at_hand[cell.id]}) for cell, own in zip(cells, wanted)):
        cause = f"{missing} of the snapshots that --step asks for are not there"
        cause += f". The run kept steps {', '.join(map(str, snapshots))}." if snapshots else ". Train with --snapshots."
        if not any(at_hand.values()):
            raise SettingsError(cause)
        warnings.warn(f"{cause} The table leaves them out.", stacklevel=2)
    return at_hand
