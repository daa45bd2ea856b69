"""The tables of one `eval`: its answers, and each cell's nearest baseline."""

from collections.abc import Sequence

import pandas as pd

from fasticl.results.cells import Cells
from fasticl.results.gather import Rows
from fasticl.results.table import Table
from fasticl.settings import catalog
from fasticl.store.answers import Answers, nearest_name

_QUESTIONS = [question.name for question in catalog.QUESTIONS]


def _nearest(distances: pd.DataFrame) -> pd.DataFrame:
    """Of baselines that lie equally near, to a part in ten thousand, the simplest is named."""
    is_nearest = distances.le(distances.min(axis=1) * (1 + 1e-4), axis=0)
    return pd.DataFrame({"nearest": is_nearest.idxmax(axis=1).str.removeprefix("distance_")})


def answer_tables(name: str, answers: Answers, cells: Cells, owners: dict[str, int]) -> dict[str, Table]:
    """`owners` has the place in the table of cells of each cell that is done."""
    rows = Rows()
    for cell_id, owner in owners.items():
        rows.add(owner, answers.by_cell.get(cell_id, {}))
    frame = rows.frame(answers.keys)
    distances = [f"distance_{baseline}" for baseline in catalog.BASELINES if f"distance_{baseline}" in frame]
    if "context" not in answers.keys or not distances:
        return {name: cells.table(name, frame, answers.keys)}

    # A model is one cell at one step, and it is nearest to a baseline over all of the questions that it was asked.
    models: Sequence[str] = [key for key in answers.keys if key not in _QUESTIONS]
    means = frame.groupby([frame.index, *models], sort=False, dropna=False)[distances].mean().reset_index(models)
    return {
        name: cells.table(name, frame, answers.keys, _nearest(frame[distances])),
        nearest_name(name): cells.table(nearest_name(name), means, models, _nearest(means[distances])),
    }
