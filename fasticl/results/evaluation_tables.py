"""Builds the tables of one `fasticl eval`: its results, and each model's nearest baseline."""

from fasticl.results.cells import Cells
from fasticl.results.gather import Rows
from fasticl.results.nearest import split_nearest
from fasticl.results.table import Table
from fasticl.settings import catalog
from fasticl.settings.schema import NO_NEAREST, distance_columns
from fasticl.store.evaluations import StoredEvaluation, nearest_name

_CONDITION_KEYS = [setting.name for setting in catalog.EVALUATION_SETTINGS]


def has_nearest_table(evaluation: StoredEvaluation) -> bool:
    """Whether an evaluation has results by context length, with distances from the baselines."""
    return "context" in evaluation.keys and any(map(distance_columns, evaluation.by_cell.values()))


def evaluation_table(
    name: str, evaluation: StoredEvaluation, cells: Cells, cell_indices: dict[str, int], by_model: bool = False
) -> Table:
    """Builds a table of an evaluation's results. `cell_indices` maps the id of each cell to include to its index.

    With `by_model`, each cell has one row for each step, which names the baseline that is nearest on average over all
    the evaluation conditions.
    """
    rows = Rows()
    for cell_id, cell_index in cell_indices.items():
        rows.add(cell_index, evaluation.by_cell.get(cell_id, {}))
    frame, keys = rows.frame(evaluation.keys), evaluation.keys
    distances = distance_columns(frame.columns)
    if "context" in keys:
        distances = {baseline: distances[baseline] for baseline in catalog.BASELINES if baseline in distances}
    if by_model:
        name, keys = nearest_name(name), [key for key in keys if key not in _CONDITION_KEYS]
        averaged = [column for column in (*distances.values(), NO_NEAREST) if column in frame]
        frame = frame.groupby([frame.index, *keys], sort=False, dropna=False)[averaged].mean().reset_index(keys)
    frame, nearest = split_nearest(frame, distances)
    return cells.table(name, frame, keys, nearest)
