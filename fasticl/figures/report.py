"""Builds report.html, a self-contained page with the figures, each cell's curves and the settings."""

import base64
import hashlib
import json
import math
import re
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from fasticl.figures import style
from fasticl.figures.plane import is_disputed, is_not_converged, plane_of
from fasticl.results.cells import sort_key
from fasticl.results.results import Results
from fasticl.results.table import Table
from fasticl.settings.setting import format_settings, format_value


def _rounded(values: Any) -> list[Any]:
    """Rounds values to four significant digits for JSON, with None for any that is not finite."""
    finite = [None if isinstance(value, float) and not math.isfinite(value) else value for value in values.tolist()]
    return [float(f"{value:.4g}") if isinstance(value, float) else value for value in finite]


def _curves(results: Results, table: Table, x: str, y: str, lines: list[str]) -> dict[int, list[Any]]:
    """Returns each seed's curves as [name, xs, ys], grouped by the number of their configuration."""
    configurations, statuses = results.cells.groups(over=["seed"]), results.gathered.facts["status"]
    xs, ys = (table.frame[table.column(name)].to_numpy() for name in (x, y))
    curves = defaultdict(list)
    for rows in table.frame.groupby([table.cell_indices, *lines], sort=False).indices.values():
        cell_index = table.cell_indices[rows[0]]
        name = ", ".join([*(table.frame[line][rows[0]] for line in lines), f"seed {table.frame['seed'][rows[0]]}"])
        name += " (diverged)" if statuses[cell_index] == "diverged" else ""
        curves[configurations[cell_index]].append([name, xs[rows].tolist(), _rounded(ys[rows])])
    return curves


def _grids(results: Results, names: style.ColumnNames) -> list[dict[str, Any]]:
    """Returns the panels of the clickable diagram, with a box for each configuration."""
    form, configurations = results.schema.form, results.cells.groups(over=["seed"])
    x, lines = ("step", [form.key]) if form.by_step else (form.key, [])
    evaluations = _curves(results, results.table("results"), x, form.value, lines)
    training = _curves(results, results.loss_curves(60 if len(results.cell_ids) <= 2000 else 15), "step", "loss", [])
    table = results.configurations()
    plane, panels = plane_of(table)
    grids = []
    for panel, rows in panels:
        boxes = [
            {
                "x": int(column),
                "y": int(row),
                "name": names.label({key: values[key] for key in table.keys}),
                "phase": style.phase_label(values["phase"]) if results.schema.phases else "",
                "disputed": disputed and bool(results.schema.phases),
                "unsettled": not_converged,
                "test": evaluations[configuration],
                "train": training[configuration],
            }
            for column, row, (_, values), disputed, not_converged, configuration in zip(
                *plane.positions(rows.frame),
                rows.frame.iterrows(),
                is_disputed(rows),
                is_not_converged(rows),
                configurations[rows.row_cell_indices],
            )
        ]
        ticks = {"xs": list(map(style.tick, plane.xs)), "ys": list(map(style.tick, plane.ys))}
        grids.append(
            {"title": names.label(panel), "x": names.title(plane.x), "y": names.title(plane.y), **ticks, "boxes": boxes}
        )
    return grids


def _settings(results: Results) -> list[tuple[str, str]]:
    """Returns the rows of the page's table of settings and software versions."""
    rows = [("task", results.manifest.task), ("preset", results.manifest.preset)]
    for name, column in results.all_cells.frame.items():
        if text := ", ".join(map(format_value, sorted(column.dropna().unique().tolist(), key=sort_key))):
            rows.append((name, text))
    environment = results.manifest.environment
    return rows + [
        (name, format_settings(value) if isinstance(value, dict) else value) for name, value in environment.items()
    ]


def _commands(results: Results) -> list[str]:
    """Returns the commands that repeat the run. They run inside the folder, and use its copy of any user code."""
    manifest, commands = results.manifest, []
    codes = {manifest.task: manifest.task_code, **manifest.model_code, **manifest.optimiser_code}
    paths = {name: f"{code.path}:{name}" for name, code in codes.items() if code and code.copy}
    for options in manifest.commands:
        words = [
            ",".join(paths.get(name, name) for name in word.split(","))
            if before in ("--task", "--model", "--optimiser")
            else word
            for before, word in zip(["", *options], options)
        ]
        commands.append(shlex.join(["fasticl", "train-grid", *words, "--out", "."]))
    return commands


def report_page(results: Results, figures: dict[str, Figure]) -> bytes:
    """Returns the page as bytes, with the figures embedded."""
    schema, names = results.schema, style.ColumnNames(results)
    counts = {"models": len(results.cell_ids), "of them unfinished": results.unfinished}
    counts |= {"not converged": len(results.not_converged), "diverged": len(results.with_status("diverged"))}
    summary = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
    phases = style.phases_shown(schema, results.phases()) if schema.phases else []
    data = {
        "title": results.folder.path.resolve().name,
        "summary": f"Task {results.manifest.task}, {results.manifest.preset} preset, {summary}",
        "colours": [(style.phase_label(phase), style.phase_colours(schema)[phase]) for phase in phases],
        "test": {
            "x": "step" if schema.form.by_step else names.title(schema.form.key),
            "y": names.title(schema.form.value),
            "log": not schema.form.by_step,
        },
        "grids": _grids(results, names),
        "figures": [
            [name, base64.b64encode(style.render(figure, "png", 130)).decode()] for name, figure in figures.items()
        ],
        "settings": _settings(results),
        "commands": _commands(results),
    }
    # For safety, a user's text enters only through this JSON, with "<" escaped, and is inserted as plain text.
    page = (Path(__file__).parent / "report.html").read_text(encoding="utf-8")
    (script,) = re.findall(r"<script>(.*?)</script>", page, re.DOTALL)
    page = page.replace("SCRIPT_HASH", base64.b64encode(hashlib.sha256(script.encode()).digest()).decode())
    return page.replace("RUN_DATA", json.dumps(data, separators=(",", ":")).replace("<", r"\u003c")).encode()
