"""report.html: the figures, each cell's curves and the settings, in one page that loads nothing."""

import base64
import hashlib
import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd

from fasticl.analysis.phases import groups
from fasticl.analysis.run_data import RunData
from fasticl.analysis.tables import thin_curve
from fasticl.figures import draw_all, render, style
from fasticl.figures.layout import plane_of
from fasticl.settings.setting import describe, show
from fasticl.store.cellfile import MARKS, Record
from fasticl.store.files import write_whole


def _short(values: list[Any]) -> list[Any]:
    finite = [None if isinstance(value, float) and not math.isfinite(value) else value for value in values]
    return [float(f"{value:.4g}") if isinstance(value, float) else value for value in finite]


def _curves(run: RunData) -> dict[str, dict[str, list[Any]]]:
    """By the label of a place in the grid: each seed's test results and training loss, as [name, xs, ys]."""
    manifest, task = run.manifest, run.task
    key, value, points = task.keys[0], task.value, 60 if len(manifest.cells) <= 2000 else 15
    found: dict[str, dict[str, list[Any]]] = defaultdict(lambda: {"test": [], "train": []})
    for cell_id, record, arrays in run.folder.survey(run.cell_ids, whole=True):
        if not isinstance(record, Record):
            continue
        place = {axis: value for axis, value in manifest.place(cell_id).items() if axis in run.axes}
        seed = f"seed {place.pop('seed')}"
        curves, tables = found[style.label(place)], [test["tables"]["results"] for test in record.tests]
        steps, losses = thin_curve(arrays["losses"], points)
        curves["train"].append([f"{seed} (diverged)" if record.state == "diverged" else seed, steps, _short(losses)])
        if record.state == "done" and task.by_step:
            for row, name in enumerate(tables[0][key]):
                values = _short([table[value][row] for table in tables])
                curves["test"].append([f"{name}, {seed}", [test["step"] for test in record.tests], values])
        elif record.state == "done":
            curves["test"].append([seed, tables[-1][key], _short(tables[-1][value])])
    return found


def _grids(run: RunData) -> list[dict[str, Any]]:
    """The diagram's panels, with a box for each place."""
    task, axes = run.task, [axis for axis in run.axes if axis != "seed"]
    places = run.table("scores").filter([*axes, "variant"]).drop_duplicates() if axes else pd.DataFrame(index=[0])
    table = run.phases(run.view.threshold) if task.phases else places
    plane, curves = plane_of(run, table), _curves(run)
    panels = []
    for facet, rows in groups(table.assign(_row=0), plane.facets):
        boxes = []
        for row in rows.to_dict("records"):
            name = style.label({axis: row[axis] for axis in axes})
            x, y = (ticks.index(row[axis]) if axis else 0 for axis, ticks in ((plane.x, plane.xs), (plane.y, plane.ys)))
            disputed = bool(row.get("agreeing", 0) < row.get("seeds", 0))
            signs = {"disputed": disputed, "unsettled": any(row.get(mark) for mark in MARKS)}
            boxes.append({"x": x, "y": y, "name": name, "phase": row.get("phase", ""), **signs, **curves[name]})
        ticks = {"xs": list(map(style.tick, plane.xs)), "ys": list(map(style.tick, plane.ys))}
        panels.append(
            {"title": style.label(facet), "x": style.title(plane.x), "y": style.title(plane.y), **ticks, "boxes": boxes}
        )
    return panels


def _settings(run: RunData) -> list[tuple[str, str]]:
    values: dict[str, dict[Any, None]] = defaultdict(dict)
    for cell_id in run.manifest.cells:
        for name, value in run.manifest.settings(cell_id).items():
            values[name][value] = None
    environment = dict(run.manifest.environment)
    rows = [("task", run.task.name), ("preset", run.preset)]
    for name, taken in values.items():
        listed = list(taken) if any(isinstance(value, str) for value in taken) else sorted(taken)
        rows += [(name, ", ".join(map(show, listed)))] if listed != [""] else []
    versions = describe(environment.pop("versions", {}))
    return [*rows, *environment.items(), ("versions", versions)]


def write_report(run: RunData) -> Path:
    task = run.task
    counts = {"models": len(run.cell_ids), "of them unfinished": run.gathered.unfinished}
    counts |= {"not settled": len(run.gathered.unsettled), "diverged": len(run.gathered.diverged)}
    summary = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    phases = style.phases_shown(task, run.phases(run.view.threshold)) if task.phases else []
    data = {
        "title": run.path.resolve().name,
        "summary": f"Task {task.name}, {run.preset} preset, {summary}",
        "colours": [(phase, style.phase_colours(task)[phase]) for phase in phases],
        "test": {
            "x": "step" if task.by_step else style.title(task.keys[0]),
            "y": style.title(task.value),
            "log": not task.by_step,
        },
        "grids": _grids(run),
        "figures": [
            [name, base64.b64encode(render(figure, "png", 130)).decode()]
            for name, figure in draw_all(run, run.view.threshold).items()
        ],
        "settings": _settings(run),
        "commands": run.manifest.commands,
    }
    # Users' text reaches the page only inside this JSON, where no "<" is left, and the script sets it only as text.
    page = (Path(__file__).parent / "report.html").read_text(encoding="utf-8")
    (script,) = re.findall(r"<script>(.*?)</script>", page, re.DOTALL)
    page = page.replace("SCRIPT_HASH", base64.b64encode(hashlib.sha256(script.encode()).digest()).decode())
    write_whole(
        run.path / "report.html",
        page.replace("RUN_DATA", json.dumps(data, separators=(",", ":")).replace("<", r"\u003c")),
    )
    return run.path / "report.html"
