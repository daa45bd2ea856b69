"""Finds a recipe's misspelt tables and columns before it trains, by taking two of its cells through two steps."""

import copy
import difflib
import tempfile
import warnings
from typing import Any

from fasticl.analysis.claims import Claim
from fasticl.analysis.measures import Measure
from fasticl.api.train import train
from fasticl.errors import FasticlError, SettingsError
from fasticl.figures.charts import Chart
from fasticl.grid.grid import Grid
from fasticl.settings import catalog
from fasticl.settings.setting import suggest

# Tables and columns that only some runs have.
_TABLES = ("results", "scores", "phases", "boundary", "loss", "training", "positions", "diverged", "unsettled", "tried")
_SOMETIMES = {"variant", "nearest", "excess_over_dmmse", "bayes_mc_error"}
_SOMETIMES |= {f"{kind}_{name}" for kind in ("mse", "distance") for name in catalog.BASELINES}


def _named(charts: list[Chart], claims: list[Claim]) -> list[tuple[str, list[str]]]:
    """Each table that is used, with its columns."""
    measures = [own for claim in claims for own in (claim.measure, claim.against) if isinstance(own, Measure)]
    named = [(m.table, [m.column, m.over, m.along, m.range_over, *m.where]) for m in measures]
    named += [
        (c.table, [c.x, *c.y, *c.lines, *c.panels, *c.dashed, c.colour, c.minus, c.least_over, *c.where])
        for c in charts
    ]
    return named + [("scores", list(claim.control)) for claim in claims]


def check_columns(grids: list[Grid], evals: list[dict[str, Any]], charts: list[Chart], claims: list[Claim]) -> None:
    if not charts and not claims:
        return
    small, settings = copy.copy(grids[0]), {name for grid in grids for cell in grid.cells for name in cell.settings}
    brief = {"steps": 2, "batch": 2, "test_prompts": 2, "evals": 2, "snapshots": "", "lr": 1e-9}
    small.cells = [cell.replace(**brief) for cell in dict.fromkeys([small.cells[0], small.cells[-1]])]
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        run = train(small, folder, backend="reference", draw=False, quiet=True)
        for asked in evals:
            quick: dict[str, Any] = {"prompts": 2, "baselines": ["ridge"], "step": 2}
            run.evaluate(**asked | quick, backend="reference")
        for table, columns in _named(charts, claims):
            try:
                known = {*run.table(table), *settings, *_SOMETIMES}
            except FasticlError:
                if table in _TABLES:
                    continue
                tables = [*_TABLES, *(path.stem for path in run.path.glob("*.csv"))]
                if not difflib.get_close_matches(table, tables, cutoff=0.8):
                    continue  # an earlier `eval` may have written it
                raise SettingsError(f"The recipe names a table '{table}'. {suggest(table, tables)}") from None
            for column in (column for column in columns if column and column not in known):
                if difflib.get_close_matches(column, known, cutoff=0.6):  # otherwise, other cells may have it
                    raise SettingsError(f"The table {table} will have no column '{column}'. {suggest(column, known)}")
