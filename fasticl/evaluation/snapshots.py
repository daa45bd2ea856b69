"""Parses `eval --step`, and chooses which of each cell's snapshots to evaluate."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.settings.setting import Setting, normalise_name, spaced_steps

_STEP, _TIMES = Setting("step", "count", 0, low=0), Setting("step", "times", 0, high=10_000)
Steps = str | tuple[Any, ...]  # 'all', 'log:K' or a tuple of steps. An empty tuple means the last step


def read_steps(given: Any) -> Steps:
    if isinstance(given, str) and normalise_name(given) == "all":
        return "all"
    return (
        _TIMES.one(given)
        if isinstance(given, str) and normalise_name(given).startswith("log:")
        else _STEP.values(given)
    )


def chosen_steps(cell: Cell, kept: Sequence[int], steps: Steps) -> list[int]:
    """Returns the steps to evaluate, among the cell's last step and its snapshots' steps `kept`.

    For `log:K`, these are the stored steps that are nearest to K logarithmically spaced ones.
    """
    kept = sorted({*kept, cell["steps"]})
    if steps == "all":
        return kept
    if not isinstance(steps, str):
        return [step for step in steps or [cell["steps"]] if step in kept]
    wanted, trained = spaced_steps(steps, cell["steps"]), [step for step in kept if step]
    return sorted({min(trained, key=lambda step: abs(math.log(step / target))) for target in wanted})


def steps_at_hand(kept: Mapping[str, Sequence[int]], cells: Sequence[Cell], steps: Steps) -> dict[str, list[int]]:
    """Returns the steps to evaluate for each cell id.

    It warns if some requested snapshots are missing, and raises SettingsError if all of them are.
    """
    available = {cell.id: chosen_steps(cell, kept[cell.id], steps) for cell in cells}
    snapshots = sorted({step for cell in cells for step in kept[cell.id]})
    if isinstance(steps, str) and not snapshots:
        raise SettingsError(f"--step {steps} needs snapshots, but this run kept none. Train with --snapshots log:20.")
    wanted = [chosen_steps(cell, cell.snapshot_steps(), steps) if isinstance(steps, str) else steps for cell in cells]
    if missing := sum(len({*requested} - {*available[cell.id]}) for cell, requested in zip(cells, wanted)):
        cause = f"{missing} of the snapshots that --step asks for are not there"
        cause += f". The run kept steps {', '.join(map(str, snapshots))}." if snapshots else ". Train with --snapshots."
        if not any(available.values()):
            raise SettingsError(cause)
        warnings.warn(f"{cause} The table leaves them out.", stacklevel=2)
    return available
