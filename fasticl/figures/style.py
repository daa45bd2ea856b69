"""What all figures share: labels, colours, text, the caption, and rendering to PNG and PDF."""

import io
import math
import shlex
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from fasticl.results.columns import COLUMNS
from fasticl.results.describe import planted_among
from fasticl.results.phases import DIVERGED, NOT_CONVERGED
from fasticl.results.results import Results
from fasticl.results.select import is_blank
from fasticl.results.table import Table
from fasticl.settings.schema import SKIPPED, Schema
from fasticl.settings.setting import as_list, format_value, pluralise
from fasticl.tasks.base_columns import Column

NO_VALUE, NO_DATA = "#b0b8c0", "no data"  # for a diverged or missing cell; no colour map contains this grey
UNLEARNED = "#f4f1ea"  # for a model that has not learned or not converged
BLANK = "n/a"  # the label of a setting that a cell lacks
MAX_COLOURS = 20
_PHASE_COLOURS = ("#5b3a8e", "#f2cf3d", "#e07b39", "#4a7fd0", "#c44e72", "#7fb04a")


class ColumnNames:
    """Writes column names and values for labels.

    A user-defined column never gets the title, symbol or unit that its name has in a built-in task.
    """

    def __init__(self, results: Results, table: Table | None = None) -> None:
        manifest = results.manifest
        user_defined = set(COLUMNS) if manifest.task_code else manifest.users_names()
        self._user_defined = user_defined - {"n"}  # n is a pool size in every task
        self._criteria, self._columns = results.criteria, dict(COLUMNS)
        if table is not None and "critical" in table.derived_names:
            axes = table.frame["along"].unique() if "along" in table.keys else ["step"]
            self._columns["critical"] = Column(f"critical {' or '.join(map(self.symbol, axes))}")

    def _declared(self, column: str) -> Column:
        return Column() if column in self._user_defined else self._columns.get(column, Column())

    def title(self, column: str) -> str:
        return self._declared(column).title or column.replace("_", " ")

    def symbol(self, column: str) -> str:
        return self._declared(column).symbol or column

    def criterion(self, name: str) -> str:
        """Returns a criterion as its score and level, such as "loss_ood < 0.01"."""
        criterion = self._criteria[name]
        return f"{criterion.score} {'>' if criterion.higher_is_better else '<'} {criterion.level:g}"

    def label(self, values_by_column: Mapping[str, Any]) -> str:
        """Returns a label such as "φ = 90°, N = 4", leaving out any setting that the cell lacks."""
        return ", ".join(
            tick(value)
            if column in ("model", "test", "variant", "head")
            else self.criterion(value)
            if column == "criterion"
            else f"{self.symbol(column)} = {tick(value)}{self._declared(column).unit}"
            for column, value in values_by_column.items()
            if not is_blank(value)
        )


def escape_mathtext(text: str) -> str:
    """Escapes dollar signs, so that matplotlib never reads a user's text as a formula."""
    return text.replace("$", r"\$")


def tick(value: Any) -> str:
    """Returns a value as a tick label."""
    value = value.item() if hasattr(value, "item") else value
    return "∞" if value == math.inf else BLANK if is_blank(value) else format_value(value)


def phase_label(phase: str) -> str:
    """Returns a phase as figures show it. The phase that tables call "unsettled" is shown as "not converged"."""
    return "not converged" if phase == NOT_CONVERGED else phase


def phase_colours(schema: Schema) -> dict[str, str]:
    """Returns each phase's colour. The cap task's three phases get the paper's purple, yellow and teal."""
    colours = {phase: _PHASE_COLOURS[i % len(_PHASE_COLOURS)] for i, (phase, _) in enumerate(schema.phases)}
    return colours | {schema.otherwise: "#2a9d96", NOT_CONVERGED: UNLEARNED, DIVERGED: NO_VALUE, SKIPPED: "#f4efe4"}


def phases_shown(schema: Schema, phases: Table) -> list[str]:
    """Returns the phases for a legend: all the task's, plus "not converged", "diverged" and "skipped" if they occur."""
    present = set(phases.frame["phase"])
    return [name for name in phase_colours(schema) if name in present or name not in (NOT_CONVERGED, DIVERGED, SKIPPED)]


def distinct_colours(names: Sequence[str]) -> dict[str, Any]:
    """Returns a different colour for each of up to MAX_COLOURS names."""
    return dict(zip(names, map(matplotlib.colormaps["tab10" if len(names) <= 10 else "tab20"], range(len(names)))))


def font_size(figure: Any) -> int:
    """Returns the size in points of ticks, legends and captions. It is smaller in a figure of one column's width."""
    return 7 if figure.get_figwidth() < 5 else 8


def wrapped(text: str, inches: float, points: float) -> str:
    """Wraps text to lines about `inches` long at this font size, and escapes it."""
    width = max(int(inches * 72 / (0.58 * points)), 1)
    return escape_mathtext("\n".join(textwrap.fill(line, width, break_long_words=False) for line in text.split("\n")))


def where_options(where: Mapping[str, Any]) -> str:
    """Returns the --where options of `fasticl plot` that select these rows."""
    pairs = (f"{name}={','.join(map(format_value, as_list(values)))}" for name, values in where.items())
    return " ".join(f"--where {shlex.quote(pair)}" for pair in pairs)


def models(results: Results, among: pd.DataFrame | None = None) -> str:
    """Lists the models, each with the dependent settings that distinguish it, such as its parameter count.

    `among` restricts the list to some rows of the table of cells.
    """
    cells, names, described = results.cells, ColumnNames(results), []
    columns = [column for column in cells.dependents if column not in ("model", results.best_of)]
    for model, rows in (cells.frame if among is None else among).groupby("model", sort=False):
        details = names.label(
            {column: rows[column].iloc[0] for column in columns if rows[column].nunique(dropna=False) == 1}
        )
        described.append(f"{model} ({details})" if details else str(model))
    return ", ".join(described)


def unfinished_note(results: Results) -> str:
    """Returns the note that says how many cells a figure lacks, or "" if it lacks none."""
    return f"{pluralise(results.unfinished, 'cell')} unfinished" if results.unfinished else ""


def caption(figure: Figure, results: Results, *notes: str, cells: Any = None) -> None:
    """Adds the caption, which always names the preset so that a laptop run is never mistaken for the paper's.

    `cells` has the indices of the cells that the figure shows, if it does not show them all.
    """
    finished, diverged = results.convergence_flags, results.with_status("diverged")
    shown = results.cells.frame if cells is None else results.all_cells.frame.loc[cells]
    parts = [
        f"{results.manifest.preset} preset",
        results.manifest.task,
        models(results, shown),
        pluralise(results.cells.frame["seed"][finished.index].nunique(), "seed"),
        *notes,
        planted_among(results, shown),
        f"best {results.best_of}" if results.best_of else "",
        unfinished_note(results),
        f"{len(results.not_converged)} of {len(finished)} not converged" if len(results.not_converged) else "",
        f"{len(diverged)} diverged" if len(diverged) else "",
    ]
    width = int(124 * figure.get_figwidth() / font_size(figure))
    lines = [""]
    for part in filter(None, parts):  # a line breaks inside a part only if that part is too long for it
        joined = f"{lines[-1]} · {part}".removeprefix(" · ")
        lines[-1:] = [joined] if len(joined) <= width else [lines[-1], *textwrap.wrap(part, width)]
    figure.suptitle(escape_mathtext("\n".join(lines).strip()), fontsize=font_size(figure), color="0.25")


def render(figure: Figure, kind: str, dpi: int = 200) -> bytes:
    """Returns a figure as the bytes of a file.

    A PDF gets TrueType fonts, which journals require, and no date, so that drawing it again gives the same bytes.
    """
    buffer = io.BytesIO()
    if engine := figure.get_layout_engine():  # with one in place, each file would cost a second drawing
        engine.execute(figure)
        figure.set_layout_engine(None)
    with matplotlib.rc_context({"pdf.fonttype": 42}):
        figure.savefig(buffer, format=kind, dpi=dpi, metadata={"CreationDate": None} if kind == "pdf" else None)
    return buffer.getvalue()


def files_of(figures: Mapping[str, Figure]) -> dict[str, bytes]:
    """Renders each figure as PNG and PDF, and returns the bytes by file name."""
    return {f"{name}.{kind}": render(figure, kind) for name, figure in figures.items() for kind in ("png", "pdf")}
