"""Fits a warm-up and a curriculum that nobody typed to a run that is shorter than the one they were chosen for."""

import math
from collections.abc import Iterable
from typing import Any

from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell

FITTED = ("warmup", "curriculum")


def fitted(cell: Cell, full: dict[str, Any], names: Iterable[str]) -> Cell:
    """The cell, in which each of these settings takes the share of the steps that it has in the `full` settings."""
    shares = {name: math.ceil(full[name] * cell["steps"] / full["steps"]) for name in names}
    return cell.replace(**shares) if shares and cell["steps"] < full["steps"] else cell


def refuse_an_endless_warm_up(cells: Iterable[Cell]) -> None:
    for cell in cells:
        if cell["warmup"] > cell.first_step + cell["steps"]:
            raise SettingsError(
                f"--warmup {cell['warmup']} outlasts --steps {cell['steps']}, so the rate would never reach --lr. "
                "Lower it, or leave it out."
            )
