"""What all figures share: names, colours, panels, the caption, and how they become files."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fasticl.results.describe import planted_among
from fasticl.results.phases import DIVERGED, UNSETTLED
from fasticl.results.results import Results
from fasticl.results.select import is_blank
from fasticl.results.table import Table
from fasticl.settings.schema import Schema
from fasticl.settings.setting import counted, show

T = TypeVar("T")
_SYMBOLS = {"phi": "φ", "n": "N", "delta": "δ", "noise_var": "σ²", "dim": "d"}
_UNITS = {"phi": "°", "delta": "°"}
_TITLES = {
    "phi": "training cap φ (degrees)", "n": "training tasks N", "delta": "test angle δ (degrees)",
    "mse": "test loss (MSE)", "context": "examples seen", "radius": "task radius R",
    "arc": "place between two pool tasks", "size": "class size", "spread": "spread over δ (std / mean)",
    "dmmse": "dMMSE", "mse_dmmse": "dMMSE's", "bayes": "Bayes-optimal", "in_cap_bound": "in-cap bound",
    "excess_over_dmmse": "loss less dMMSE's, normalised",
    "loss_id": "loss at δ = 0°, normalised", "loss_ood": "loss at δ = 175°, normalised",
}  # fmt: skip
NO_VALUE = "#b0b8c0"  # a diverged or missing cell; no colour map has it
_PHASE_COLOURS = ("#5b3a8e", "#f2cf3d", "#e07b39", "#4a7fd0", "#c44e72", "#7fb04a")


class Names:
    """How columns are written. A user's column is never given the meaning that its name has in a built-in task."""

    def __init__(self, results: Results) -> None:
        manifest = results.manifest
        users = set(_TITLES) | set(_SYMBOLS) if manifest.task_code else manifest.users_names()
        self._users = users - {"n"}  # a pool size in any task

    def _known(self, words: Mapping[str, str], column: str, otherwise: str) -> str:
        return otherwise if column in self._users else words.get(column, otherwise)

    def title(self, column: str) -> str:
        return self._known(_TITLES, column, column.replace("_", " "))

    def symbol(self, column: str) -> str:
        return self._known(_SYMBOLS, column, column)

    def label(self, place: Mapping[str, Any]) -> str:
        """It leaves out a setting that the cell lacks."""
        return ", ".join(
            tick(value)
            if column in ("model", "test", "variant", "head")
            else f"{self.symbol(column)} = {tick(value)}{self._known(_UNITS, column, '')}"
            for column, value in place.items()
            if not is_blank(value)
        )


def plain(text: str) -> str:
    """Users' text is never read as mathtext."""
    return text.replace("$", r"\$")


def tick(value: Any) -> str:
    value = value.item() if hasattr(value, "item") else value
    return "∞" if value == math.inf else show(value)


def phase_colours(schema: Schema) -> dict[str, str]:
    """The paper's purple, yellow and teal for its three phases."""
    colours = {phase: _PHASE_COLOURS[i % len(_PHASE_COLOURS)] for i, (phase, _) in enumerate(schema.phases)}
    return colours | {schema.otherwise: "#2a9d96", UNSETTLED: "#f4f1ea", DIVERGED: NO_VALUE}


def phases_shown(schema: Schema, phases: Table) -> list[str]:
    """For a legend: the task's own phases, and the other two if the table has them."""
    present = set(phases.frame["phase"])
    return [name for name in phase_colours(schema) if name in present or name not in (UNSETTLED, DIVERGED)]


def evenly(items: Sequence[T], most: int) -> list[T]:
    """At most `most`, the first and last among them."""
    if len(items) <= most:
        return list(items)
    return [items[round(i * (len(items) - 1) / (most - 1))] for i in range(most)]


def part_of(shown: Sequence[T], every: Sequence[T], what: str) -> str:
    """For a caption, if some are left out."""
    return f"{len(shown)} of {len(every)} {what}" if len(shown) < len(every) else ""


def panel_grid(count: int, size: tuple[float, float], margin: float, shared: bool = True) -> tuple[Figure, list[Axes]]:
    """`margin` is the width in inches left for a legend."""
    columns = count if count <= 3 else 2 if count == 4 else 3 if count <= 9 else 4
    rows = -(-count // columns)
    figure = Figure(figsize=(max(columns * size[0] + margin, 6.0), rows * size[1] + 0.5), layout="constrained")
    axes = list(figure.subplots(rows, columns, squeeze=False, sharey=shared).flat)
    for spare in axes[count:]:
        spare.remove()
    return figure, axes[:count]


def is_leftmost(ax: Axes) -> bool:
    return ax.get_subplotspec().is_first_col()  # type: ignore[union-attr]


def models(results: Results) -> str:
    """Each model, with whatever else differs from one to the next."""
    cells, names, described = results.cells, Names(results), []
    columns = [column for column in cells.dependents if column not in ("model", results.best_of)]
    for model, rows in cells.frame.groupby("model", sort=False):
        own = names.label(
            {column: rows[column].iloc[0] for column in columns if rows[column].nunique(dropna=False) == 1}
        )
        described.append(f"{model} ({own})" if own else str(model))
    return ", ".join(described)


def caption(figure: Figure, results: Results, *notes: str) -> None:
    """Every figure names its preset, so that a laptop run is never taken for the paper's."""
    finished, diverged = results.marks, results.with_status("diverged")
    parts = [
        f"{results.manifest.preset} preset",
        results.manifest.task,
        models(results),
        counted(results.cells.frame["seed"][finished.index].nunique(), "seed"),
        *notes,
        planted_among(results, results.cells.frame),
        f"best {results.best_of}" if results.best_of else "",
        f"{results.unfinished} cells unfinished" if results.unfinished else "",
        f"{len(results.unsettled)} of {len(finished)} not settled" if len(results.unsettled) else "",
        f"{len(diverged)} diverged" if len(diverged) else "",
    ]
    width = int(14 * figure.get_figwidth())
    lines = [""]
    for part in filter(None, parts):  # a line breaks inside a part only if that part is too long for it
        joined = f"{lines[-1]} · {part}".removeprefix(" · ")
        lines[-1:] = [joined] if len(joined) <= width else [lines[-1], *textwrap.wrap(part, width)]
    figure.suptitle(plain("\n".join(lines)), fontsize=9, color="0.25")


def render(figure: Figure, kind: str, dpi: int = 200) -> bytes:
    """PDFs get TrueType fonts, which journals ask for, and no date, so that redrawing changes nothing."""
    buffer = io.BytesIO()
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format=kind, dpi=dpi, metadata={"CreationDate": None} if kind == "pdf" else None)
    figure.set_layout_engine("none")  # laying out costs as much as drawing, and once is enough
    return buffer.getvalue()


def files_of(figures: Mapping[str, Figure]) -> dict[str, bytes]:
    return {f"{name}.{kind}": render(figure, kind) for name, figure in figures.items() for kind in ("png", "pdf")}
