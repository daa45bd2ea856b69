"""Draws the figures that a user requests one at a time: a chart of any table, and one cell's attention maps."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import msgspec
from matplotlib.figure import Figure

from fasticl.errors import SettingsError
from fasticl.figures.attention import draw_attention
from fasticl.figures.chart import Chart
from fasticl.figures.panels import draw_chart
from fasticl.figures.style import files_of
from fasticl.process import seeded
from fasticl.results.results import Results
from fasticl.runs.options import to_json_value
from fasticl.runs.stored_cells import draw_prompts
from fasticl.settings.setting import Setting, as_list, normalise_name
from fasticl.store.code import FolderCode
from fasticl.store.folder import Folder

if TYPE_CHECKING:
    from torch import Tensor

    from fasticl.tasks.evaluation import Trace

_INCHES = Setting("size", "real", 1)


def chart_keys(name: str, x: str, y: Any, keys: dict[str, Any]) -> dict[str, Any]:
    """Converts the arguments of `Run.chart` to the keys of a recipe's `[[figure]]` section."""
    keys = keys | {key: as_list(keys[key]) for key in keys.keys() & {"lines", "panels", "dashed"}}
    if isinstance(keys.get("size"), str):
        keys["size"] = [_INCHES.one(side) for side in re.split("[x×,]", normalise_name(keys["size"]))]
    keys.setdefault("log_y", not all(column.endswith("accuracy") for column in as_list(y)))
    return to_json_value({"name": name, "x": x, "y": as_list(y), **keys})


def add_chart(folder: Folder, chart: Chart) -> tuple[Results, Figure]:
    """Draws a chart, writes its files, and records it in the folder's view so that later commands redraw it.

    Returns the results under the view that has the chart, and the figure.
    """
    with folder.outputs() as outputs:
        results = Results(folder)
        results.require_cells()
        figure = draw_chart(results, chart)
        charts = results.view.charts | {chart.name: msgspec.to_builtins(chart)}
        results = results.with_view(msgspec.structs.replace(results.view, charts=charts))
        folder.write_view(results.view)
        outputs.write(files_of({chart.name: figure}))
    return results, figure


def write_attention_maps(
    results: Results, code: FolderCode, cell_id: str, trace: "Callable[[Tensor], Trace]"
) -> Figure:
    """Draws a cell's attention maps on one test prompt, and writes their files. `trace` runs the cell's model."""
    inputs = draw_prompts(results, code, cell_id, 1).inputs
    with seeded(0):  # a model may keep its dropout on in eval mode
        maps = trace(inputs).attention
    if not maps:
        raise SettingsError(
            "That cell's model has no softmax over its tokens, so it has no attention maps. Select another cell."
        )
    cells = results.all_cells
    axis_values = cells.frame.loc[results.cell_ids.index(cell_id), list(cells.axes)].to_dict()
    tokens = None if inputs.is_floating_point() else inputs[0].tolist()
    figure = draw_attention(results, [layer[0].numpy() for layer in maps], axis_values, tokens)
    with results.folder.outputs() as outputs:
        outputs.write(files_of({"attention": figure}))
    return figure
