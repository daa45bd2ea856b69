"""The tables of one `eval`: its answers, and each cell's nearest baseline."""

from fasticl.results.cells import Cells
from fasticl.results.gather import Rows
from fasticl.results.nearest import split_nearest
from fasticl.results.table import Table
from fasticl.settings import catalog
from fasticl.settings.schema import NO_NEAREST, distance_columns
from fasticl.store.evaluations import StoredEvaluation, nearest_name

_QUESTIONS = [question.name for question in catalog.EVALUATION_SETTINGS]


def has_nearest_table(answers: StoredEvaluation) -> bool:
    return "context" in answers.keys and any(map(distance_columns, answers.by_cell.values()))


def evaluation_table(
    name: str, answers: StoredEvaluation, cells: Cells, cell_indices: dict[str, int], by_model: bool = False
) -> Table:
    """`owners` has the place in the table of cells of each cell that is done.

    A model is one cell at one step. `by_model`, it has one row, and the baseline that is nearest over all questions.
    """
    rows = Rows()
    for cell_id, cell_index in cell_indices.items():
        rows.add(cell_index, answers.by_cell.get(cell_id, {}))
    frame, keys = rows.frame(answers.keys), answers.keys
    distances = distance_columns(frame.columns)
    if "context" in keys:
        distances = {baseline: distances[baseline] for baseline in catalog.BASELINES if baseline in distances}
    if by_model:
        name, keys = nearest_name(name), [key for key in keys if key not in _QUESTIONS]
        averaged = [column for column in (*distances.values(), NO_NEAREST) if column in frame]
        frame = frame.groupby([frame.index, *keys], sort=False, dropna=False)[averaged].mean().reset_index(keys)
    frame, nearest = split_nearest(frame, distances)
    return cells.table(name, frame, keys, nearest)
