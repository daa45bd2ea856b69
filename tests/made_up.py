"""Run folders whose cells have made-up results, for testing tables, figures and claims with no training."""

import numpy as np

import fasticl
from fasticl.runs.register import CellRegistry, components_of, register_grids
from fasticl.store.cellfile import Record, write_cell
from fasticl.store.code import FolderCode, store_code
from fasticl.store.folder import Folder
from fasticl.tasks.evaluation import placeholder_predictor


def made_up(path, grid, value=lambda cell: 1.0, *, loss=lambda cell: 1.0, marked=lambda cell: False, engine="cpu fp32"):
    """Adds the grid's cells to a folder, and opens it.

    `value` is called with a cell's settings, the key of an evaluation condition and `step`. It returns the task's main
    value or a dict of results. NaN makes the cell diverge, and None leaves it untrained. `loss` returns the cell's
    training loss, and `marked` returns its convergence flag `no_context`. Both are called with the cell's settings.
    An empty `engine` requests no precision for the untrained cells.
    """
    folder = Folder(path)
    with folder.writing():
        parts = components_of([grid])
        manifest, (cells,) = register_grids(folder, [grid], FolderCode(folder, [(part.role, part) for part in parts]))
        for part in parts:
            store_code(folder, part)
        for cell in CellRegistry(folder, manifest).add_cells(cells, engine.partition(" ")[2]):
            if record := _record(cell, value, marked, manifest.tests_version):
                record.backend = engine
                losses = np.full(record.step, loss(cell.settings), np.float32)
                write_cell(folder.cell(cell.id), record, {"params": np.zeros(1, np.float32), "losses": losses})
        folder.change(manifest)
    return fasticl.Run(path)


def _record(cell, value, marked, version):
    form, evaluations = cell.task.table_form, []
    if form.key == "test":
        results = cell.task.evaluate(placeholder_predictor(cell.layout, 2), cell.layout).tables["results"]
    else:
        results = {form.key: [getattr(condition, form.key) for condition in cell.task.default_conditions()]}
    for step in sorted(cell.evaluation_steps()):
        rows = [value(cell.settings | {form.key: key, "step": step}) for key in results[form.key]]
        if None in rows:
            return None
        rows = [row if isinstance(row, dict) else {form.value: row} for row in rows]
        table = results | {column: [float(row[column]) for row in rows] for column in rows[0]}
        scores = cell.task.scores(dict(zip(table[form.key], table[form.value])))
        flags = {"no_context": marked(cell.settings), "still_falling": False}
        evaluations.append(
            {"step": step, "version": version, "tables": {"results": table}, "scores": scores, "marks": flags}
        )
    state = "diverged" if np.isnan(table[form.value]).any() else "done"
    return Record(cell.id, [], [("all", [cell.model.size])], cell["steps"], state, tests=evaluations, scores=scores)


class Plain(fasticl.Task):
    """A task for made-up results. It has two settings and one evaluation condition, `train`."""

    k: float = 1.0
    kind: str = "a"
    phases = {"learns": "train"}  # noqa: RUF012
    threshold = 1.0

    def sample(self, rng):
        x = rng.normal(4, 2)
        return fasticl.Prompts(x, x[..., 0])
