"""Describes the models behind a result, since a preset's models may differ from a paper's in ways that matter."""

import pandas as pd

from fasticl.grid.planted_head import planted_head
from fasticl.results.columns import departures
from fasticl.results.results import Results
from fasticl.settings.setting import format_value


def planted_among(results: Results, cells: pd.DataFrame) -> str:
    """Describes the planted heads in these rows of the table of cells. Returns "" if there are none."""
    return planted_head(cells.to_dict("records"), results.manifest.users_names())


def _values(cells: pd.DataFrame, name: str) -> str:
    """Returns a setting's distinct values joined by "or", or "" if the cells lack the setting."""
    return (
        " or ".join(format_value(value) for value in sorted(cells[name].dropna().unique().tolist()))
        if name in cells
        else ""
    )


def _departures(results: Results, cells: pd.DataFrame) -> str:
    """Describes how these cells' training differs from that of the task's paper. Each clause starts with "; "."""
    return "".join(
        f"; {template.format(values)}"
        for name, (in_paper, template) in departures(results.manifest.task).items()
        if (values := _values(cells, name)) not in ("", in_paper)
    )


def describe_models(results: Results, cell_indices: pd.Index) -> str:
    """Describes the size and training of each model among these cells. Returns "" if there are no cells."""
    every = results.all_cells.frame
    cells, described = every[every.index.isin(cell_indices)], []
    for model, rows in cells.groupby("model", sort=False):
        layers, width, optimiser, steps = (_values(rows, name) for name in ("layers", "width", "optimiser", "steps"))
        parts = [f"{layers} layer{'' if layers == '1' else 's'}" if layers else "", f"width {width}" if width else ""]
        is_local = model == "transformer" and (local := _values(rows, "local_layers")) not in ("", "0")
        parts += [f"a local bias in {local}" if is_local else ""]
        parts += [planted_among(results, rows), f"{steps} steps of {optimiser}"]
        described.append(f"{model} ({', '.join(filter(None, parts))})")
    if not described:
        return ""
    return f"{results.manifest.preset} preset: {', '.join(described)}{_departures(results, cells)}"
