"""Finds a recipe's misspelt tables and columns before it trains. The task's tests are tried on a stand-in."""

import difflib
from collections.abc import Sequence

from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.settings import catalog
from fasticl.settings.schema import TRAIN_SET, named_scores
from fasticl.settings.setting import suggest
from fasticl.store.answers import nearest_name
from fasticl.store.cellfile import MARKS
from fasticl.tasks.testing import stand_in

_OF_CELLS = ("variant", "origin", "parameters", "backend", "precision", "status", "step")
_OF_A_TRAINING_SET = ["train_set_loss", "held_out_loss"]
_OF_BASELINES = [f"{kind}_{name}" for kind in ("mse", "distance") for name in catalog.BASELINES]


def _columns(cell: Cell, evals: dict[str, list[str]]) -> dict[str, list[str]]:
    """Of each table, besides the cells' own. `evals` has the keys of each `eval`'s table."""
    tables, scores = cell.task.evaluate(stand_in(cell.layout, 2), cell.layout)
    scored = [*scores, *named_scores(tables["results"], cell.task.table_form.key), *MARKS, *_OF_A_TRAINING_SET]
    answered = [*tables["results"], *_OF_BASELINES, "nearest", "excess_over_dmmse", "bayes_mc_error"]
    return {
        **{name: [*columns, "nearest"] for name, columns in tables.items()},
        **{table: [*keys, *answered] for name, keys in evals.items() for table in (name, nearest_name(name))},
        **dict.fromkeys(("scores", "unsettled", "diverged", "cells"), scored),
        "training": [*tables["results"], "nearest"],
        "phases": [*scored, "phase", "seeds", "agreeing", "diverged"],
        "boundary": ["along", "criterion", "critical", "low", "high", "met"],
        "onsets": ["criterion", "critical", "met"],
        "loss": ["loss"],
        "full-loss": ["loss"],
        TRAIN_SET: _OF_A_TRAINING_SET,
        "tried": ["loss", "chosen"],
    }


def check_columns(cells: Sequence[Cell], evals: dict[str, list[str]], used: list[tuple[str, list[str]]]) -> None:
    """`used` has each named table with its columns. A name that is like no other may be another cell's or eval's."""
    first, last = (_columns(cell, evals) for cell in (cells[0], cells[-1]))
    settings = {name for pairing in {cell.pairing for cell in cells} for name in pairing.settings}
    for table, columns in used:
        if table not in first and difflib.get_close_matches(table, first, cutoff=0.8):
            raise SettingsError(f"The recipe names a table '{table}'. {suggest(table, first)}")
        known = {*first.get(table, columns), *last.get(table, ()), *settings, *_OF_CELLS, "model"}
        for column in columns:
            if column not in known and difflib.get_close_matches(column, known, cutoff=0.6):
                raise SettingsError(f"The table {table} will have no column '{column}'. {suggest(column, known)}")
