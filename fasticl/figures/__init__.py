"""Figures. They read only the run folder, and leave matplotlib's global state alone."""

import io
import re
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from fasticl.analysis.run_data import RunData
from fasticl.figures.charts import Chart, draw_chart, no_rows
from fasticl.figures.diagram import draw_diagram
from fasticl.store.files import write_whole


def _baselines(table: pd.DataFrame, column: str) -> list[str]:
    return [name for name in table if name.startswith(f"{column}_") and name != f"{column}_se"]


def _measures(results: pd.DataFrame, key: str, value: str, axes: list[str]) -> dict[str, str]:
    """The loss, the accuracy and the task's own metrics, by the name of their figure."""
    own = [column for column in results if column not in (*axes, key, "variant")]
    own = [column for column in own if not any(column.startswith(f"{other}_") for other in own)]
    return {"loss" if column == value else re.sub(r"\W", "-", column)[:100]: column for column in own}


def standard_charts(run: RunData) -> list[Chart]:
    """What every run of this kind of task gets."""
    task, results = run.task, run.table("results")
    key, value = task.keys[0], task.value
    swept = [axis for axis in run.drawn_axes if axis != "seed" and results[axis].nunique(dropna=False) > 1]
    if task.by_step:
        shared: dict[str, Any] = {"y": [value], "dashed": ["bayes"], "lines": swept, "log_y": False}
        return [
            Chart("identification", x="step", panels=[key], **shared),
            Chart("labels", table="labels", x="position", panels=[key], where={"step": "last"}, **shared),
        ]
    if key == "delta":
        charts = [Chart("loss-vs-delta", x="delta", y=[value], lines=["phi"])]
    else:
        x = "n" if "n" in swept else swept[0] if swept else key
        charts = [
            Chart(name, x, [y], dashed=_baselines(results, y), lines=[] if x == key else [key], log_y=y == value)
            for name, y in _measures(results, key, value, run.manifest.axes).items()
        ]
        positions = run.gathered.tables.get("positions")
        if key == "test" and positions is not None and positions["position"].nunique() > 1:
            dashed = _baselines(positions, value)
            charts.append(Chart("positions", "position", [value], "positions", dashed, swept[:1], [key], log_y=False))
    if "training" in run.gathered.tables:
        charts.append(Chart("loss-in-training", table="training", x="step", y=[value], lines=[key]))
    return charts


def answers_chart(name: str, table: pd.DataFrame, questions: list[str], axes: list[str]) -> Chart:
    """For `eval`: against the question with the most values, with a line for each cap."""
    x = max(questions, key=lambda question: table[question].nunique())
    y = next(column for column in ("mse", "accuracy", "loss") if column in table)
    usual = ("phi", "n") if y == "mse" else (axis for axis in axes if axis != "seed")
    swept = [axis for axis in usual if axis in table and table[axis].nunique() > 1]
    x = swept.pop(0) if swept and table[x].nunique() <= (2 if y == "mse" else 1) else x
    return Chart(name, x, [y], name, _baselines(table, y), swept[:1], log_y=y != "accuracy")


def draw_all(run: RunData, threshold: float | None = None) -> dict[str, Figure]:
    figures = {}
    if run.task.phases and not run.gathered.scores.empty:
        figures["phase-diagram"] = draw_diagram(run, threshold)
    if not run.table("results").empty:
        for chart in [*standard_charts(run), *(Chart(**stored) for stored in run.manifest.figures)]:
            if run.rows(chart.table, chart.where).empty:
                warnings.warn(f"{no_rows(chart)}, so it is not drawn.", stacklevel=2)
            else:
                figures[chart.name] = draw_chart(run, chart)
    return figures


def render(figure: Figure, kind: str, dpi: int = 200) -> bytes:
    """PDFs get TrueType fonts, which journals ask for, and no date, so that redrawing changes nothing."""
    import matplotlib

    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format=kind, dpi=dpi, metadata={"CreationDate": None} if kind == "pdf" else None)
    figure.set_layout_engine("none")  # laying out costs as much as drawing, and once is enough
    return buffer.getvalue()


def save(figure: Figure, stem: Path) -> list[Path]:
    paths = [stem.with_name(f"{stem.name}.{kind}") for kind in ("png", "pdf")]
    for path in paths:
        write_whole(path, render(figure, path.suffix[1:]))
    return paths


def save_all(run: RunData, threshold: float | None = None) -> list[Path]:
    return [path for name, figure in draw_all(run, threshold).items() for path in save(figure, run.path / name)]
