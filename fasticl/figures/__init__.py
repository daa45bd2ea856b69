"""Figures. They read only the run folder, and leave matplotlib's global state alone."""

import io
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from fasticl.figures.charts import Chart, draw_chart
from fasticl.figures.diagram import draw_diagram
from fasticl.store.files import write_whole

if TYPE_CHECKING:
    from fasticl.run import Run


def standard_charts(run: "Run") -> list[Chart]:
    """What every run of this kind of task gets."""
    task, results = run._manifest.task, run.results()
    key, value = task["keys"][0], task["value"]
    swept = [axis for axis in run.axes if axis != "seed" and results[axis].nunique(dropna=False) > 1]
    if task["by_step"]:
        shared: dict[str, Any] = {"y": [value], "dashed": ["bayes"], "lines": swept, "log_y": False}
        return [
            Chart("identification", x="step", panels=[key], **shared),
            Chart("labels", table="labels", x="position", panels=[key], where={"step": "last"}, **shared),
        ]
    if key == "delta":
        charts = [Chart("loss-vs-delta", x="delta", y=[value], lines=["phi"])]
    else:
        x = "n" if "n" in swept else swept[0] if swept else key
        charts = [Chart("loss", x=x, y=[value], lines=[key] * (x != key))]
    if "training" in run._gathered.tables:
        charts.append(Chart("loss-in-training", table="training", x="step", y=[value], lines=[key]))
    return charts


def draw_all(run: "Run", threshold: float | None) -> dict[str, Figure]:
    figures = {}
    if run._manifest.task["phases"] and not run._gathered.scores.empty:
        figures["phase-diagram"] = draw_diagram(run, threshold)
    if not run.results().empty:
        for chart in [*standard_charts(run), *(Chart(**stored) for stored in run._manifest.figures)]:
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
