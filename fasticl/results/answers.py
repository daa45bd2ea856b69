"""The tables of one `eval`: its answers, and each cell's nearest baseline."""

from collections.abc import Sequence

from fasticl.results.cells import Cells
from fasticl.results.gather import Rows
from fasticl.results.nearest import nearest
from fasticl.results.table import Table
from fasticl.settings import catalog
from fasticl.settings.schema import distance_columns
from fasticl.store.answers import Answers, nearest_name

_QUESTIONS = [question.name for question in catalog.QUESTIONS]


def answer_tables(name: str, answers: Answers, cells: Cells, owners: dict[str, int]) -> dict[str, Table]:
    """`owners` has the place in the table of cells of each cell that is done."""
    rows = Rows()
    for cell_id, owner in owners.items():
        rows.add(owner, answers.by_cell.get(cell_id, {}))
    frame = rows.frame(answers.keys)
    distances = distance_columns(frame.columns)
    if "context" not in answers.keys or not distances:
        return {name: cells.table(name, frame, answers.keys, nearest(frame, distances))}
    distances = {baseline: distances[baseline] for baseline in catalog.BASELINES if baseline in distances}

    # A model is one cell at one step, and it is nearest to a baseline over all of the questions that it was asked.
    models: Sequence[str] = [key for key in answers.keys if key not in _QUESTIONS]
    by_model = frame.groupby([frame.index, *models], sort=False, dropna=False)
    means = by_model[list(distances.values())].mean().reset_index(models)
    return {
        name: cells.table(name, frame, answers.keys, nearest(frame, distances)),
        nearest_name(name): cells.table(nearest_name(name), means, models, nearest(means, distances)),
    }
