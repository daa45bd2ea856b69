"""Scales the preset's warm-up and curriculum down for a run that has fewer steps than the preset."""

import math
from collections.abc import Iterable
from typing import Any

from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell

SCALED_SETTINGS = ("warmup", "curriculum")


def scaled_to_steps(cell: Cell, full: dict[str, Any], names: Iterable[str]) -> Cell:
    """Returns the cell with the settings `names` scaled by its steps relative to those of the `full` settings.

    A cell that has at least as many steps as `full` is returned unchanged.
    """
    scaled = {name: math.ceil(full[name] * cell["steps"] / full["steps"]) for name in names}
    return cell.replace(**scaled) if scaled and cell["steps"] < full["steps"] else cell


def check_warmup_ends(cells: Iterable[Cell]) -> None:
    """Raises `SettingsError` if a cell's training would end before its warm-up does."""
    for cell in cells:
        if cell["warmup"] > cell.first_step + cell["steps"]:
            raise SettingsError(
                f"--warmup {cell['warmup']} outlasts --steps {cell['steps']}, so the learning rate would never reach "
                "--lr. Lower it, or leave it out."
            )
