"""Draws the phase diagram as text for a terminal. A letter gives each phase, so it needs no colour."""

import numpy as np

from fasticl.figures import style
from fasticl.figures.plane import is_disputed, is_not_converged, plane_of
from fasticl.results.results import Results

_MAX_LINES = 200


def _letters(phases: list[str]) -> list[str]:
    """Returns a letter for each phase, or numbers if two initials clash.

    The last three phases are always "not converged" (U), "diverged" (X) and "skipped" (-).
    """
    initials = ["W" if phase == "in-weights" else phase[:1].upper() for phase in phases[:-3]]
    if len({*initials, "U", "X", "-"}) < len(phases):
        initials = [str(number) for number in range(1, len(phases) - 2)]
    return [*initials, "U", "X", "-"]


def _painted(text: str, colour: str) -> str:
    """Wraps text in the ANSI codes for the nearest of the terminal's 256 background colours."""
    red, green, blue = bytes.fromhex(colour[1:])
    background = 16 + 36 * round(red / 51) + 6 * round(green / 51) + round(blue / 51)
    return f"\x1b[48;5;{background};38;5;{16 if green > 120 else 231}m{text}\x1b[0m"


def text_diagram(results: Results, in_colour: bool, width: int) -> str:
    """Returns the diagram, wrapped to `width` columns, or a pointer to phases.csv if it would be too long."""
    table, colours = results.phases(), style.phase_colours(results.schema)
    (plane, panels), phases = plane_of(table), list(colours)
    letters = _letters(phases)
    size = max(3, *(len(style.tick(value)) for value in plane.xs)) + 1
    margin = max(len(style.tick(value)) for value in [*plane.ys, plane.y]) + 1
    fitting = max((width - margin - len(plane.x) - 3) // size, 1)  # further columns go in blocks below
    blocks = [range(len(plane.xs))[start : start + fitting] for start in range(0, len(plane.xs), fitting)]
    if (count := len(panels) * len(blocks) * (len(plane.ys) + 3)) > _MAX_LINES:
        return f"The phases would take {count:,} lines here. phases.csv has them all."

    def box(code: float, sign: str = "") -> str:
        if np.isnan(code):
            return " " * size
        text = (letters[int(code)] + sign).ljust(2).rjust(size)
        return _painted(text, colours[phases[int(code)]]) if in_colour else text

    lines = [f"Phases ({results.manifest.preset} preset, threshold {results.threshold:g})"]
    for panel, rows in panels:
        codes = plane.matrix(rows.frame, rows.frame["phase"].map(phases.index))
        signs = np.select(
            [plane.matrix(rows.frame, applies_to(rows)) == 1 for applies_to in (is_not_converged, is_disputed)],
            ["*", "?"],
            "",
        )
        lines += filter(None, [style.ColumnNames(results).label(panel)])
        for columns in blocks:
            lines.append(plane.y.rjust(margin))
            for i in reversed(range(len(plane.ys))):
                boxes = "".join(box(codes[i, j], signs[i, j]) for j in columns)
                lines.append(f"{style.tick(plane.ys[i]):>{margin}} {boxes}")
            lines.append(" " * margin + "".join(style.tick(plane.xs[j]).rjust(size) for j in columns) + "  " + plane.x)
    shown = style.phases_shown(results.schema, table)
    key = [f"{box(phases.index(phase)).strip()} {style.phase_label(phase)}" for phase in shown]
    notes = {"* a model has not converged": is_not_converged(table), "? seeds disagree": is_disputed(table)}
    lines.append("   ".join(key + [note for note, applies in notes.items() if applies.any()]))
    return "\n".join(line.rstrip() for line in lines)
