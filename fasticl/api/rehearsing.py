"""Refuses, before any training, a claim that could only be misjudged. The task's tests are tried on stand-ins."""

import pandas as pd
from torch import Tensor

from fasticl.api.planning import Plan
from fasticl.errors import SettingsError
from fasticl.grid.cell import Cell
from fasticl.results.claims import HOW_TO_CLOSE, Claim
from fasticl.results.measures import Measure
from fasticl.results.table import Table
from fasticl.settings.schema import TABLE_KEYS, named_scores
from fasticl.tasks.testing import stand_in

_PROMPTS = 16


def _refusal(claim: Claim, cause: str) -> SettingsError:
    return SettingsError(f"The claim '{claim.says}' {cause}")


def _rehearsed_rows(measure: Measure, cell: Cell, shift: float = 0) -> Table | None:
    """The measure's rows for one cell, from a stand-in whose outputs are moved by `shift`. None for other tables."""
    probe, form = stand_in(cell.layout, _PROMPTS), cell.task.table_form

    def predict(inputs: Tensor) -> Tensor:
        outputs = probe.predict(inputs)
        return outputs + shift * outputs.new_tensor(range(1, cell.layout.outputs + 1))

    tables, scores = cell.task.evaluate(probe._replace(predict=predict), cell.layout)
    scores = named_scores(tables["results"], form.key) | scores
    tables |= {"training": tables["results"], "scores": {name: [score] for name, score in scores.items()}}
    if measure.table not in tables:
        return None
    frame = pd.DataFrame(tables[measure.table])
    if measure.table == "training" or (form.by_step and measure.table != "scores"):
        frame = frame.merge(pd.DataFrame({"step": sorted(cell.test_steps())}), how="cross")
    keys = [key for key in ("step", form.key, *TABLE_KEYS.get(measure.table, ())) if key in frame]
    table = Table(measure.table, frame, keys, pd.Series(0, frame.index), pd.DataFrame())
    return table.select({name: given for name, given in measure.where.items() if name in keys})


def _fixed_value(measure: Measure, cell: Cell) -> float | None:
    """The column's mean, if no model could change it."""
    tables = [_rehearsed_rows(measure, cell, shift) for shift in (0, 1, -30)]
    if tables[0] is None or measure.over or measure.range_over or measure.column not in tables[0].frame:
        return None
    if measure.column.endswith(("accuracy", "error")):  # two poor models often score the same
        return None
    means = {float(table.frame[measure.column].mean()) for table in tables if table is not None}
    return means.pop() if len(means) == 1 else None


def _check_direction(claim: Claim, measure: Measure, cells: list[Cell]) -> None:
    line = [cell for cell in cells if cell["seed"] == cells[0]["seed"] and measure.along in cell.settings]
    if not line:
        return
    first, last = (_fixed_value(measure, end(line, key=lambda cell: cell[measure.along])) for end in (min, max))
    if first is not None and last is not None and first != last and (last > first) != measure.rising:
        does, fix = ("falls", "Delete `rising`") if measure.rising else ("rises", "Add `rising = true`")
        cause = f"{measure.column} {does} along {measure.along}"
        raise _refusal(claim, f"looks for a crossing the wrong way: {cause}. {fix}.")


def check_claim(claim: Claim, plan: Plan, may_be_open: set[str]) -> None:
    """An axis that the user has added for this run `may_be_open`."""
    for measure in claim.measures:
        open_keys = [axis for axis in measure.open_axes(plan.results) if axis not in may_be_open]
        read = plan.cells_at(measure.cells(plan.results).cell_indices)
        if read and (rows := _rehearsed_rows(measure, read[0])) is not None:
            open_keys += [key for key in rows.open_keys() if key not in measure.spanned]
        if open_keys:
            raise _refusal(claim, f"would span several values of {' and '.join(open_keys)}. {HOW_TO_CLOSE}")
        _check_direction(claim, measure, read)
