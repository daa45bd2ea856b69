"""Names, colours and the caption that all figures share."""

import math
from collections.abc import Sequence
from typing import Any, TypeVar

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fasticl.analysis.phases import DIVERGED, UNSETTLED
from fasticl.analysis.run_data import RunData
from fasticl.settings.setting import counted, show
from fasticl.store.cellfile import MARKS
from fasticl.store.manifest import StoredTask

T = TypeVar("T")
_SYMBOLS = {"phi": "φ", "n": "N", "delta": "δ", "noise_var": "σ²", "dim": "d"}
_UNITS = {"phi": "°", "delta": "°"}
_TITLES = {
    "phi": "training cap φ (degrees)", "n": "training tasks N", "delta": "test angle δ (degrees)",
    "mse": "test loss (MSE)", "context": "examples seen", "position": "position", "radius": "task radius R",
    "arc": "place between two pool tasks", "size": "class size", "spread": "spread over δ (std / mean)",
    "dmmse": "dMMSE", "mse_dmmse": "dMMSE's", "bayes": "Bayes-optimal", "in_cap_bound": "in-cap bound",
    "excess_over_dmmse": "loss less dMMSE's, normalised", "critical": "critical φ (degrees)",
    "loss_id": "loss at δ = 0°, normalised", "loss_ood": "loss at δ = 175°, normalised",
}  # fmt: skip
NO_VALUE = "#b0b8c0"  # a diverged or missing cell; no colour map has it
_PHASE_COLOURS = ("#5b3a8e", "#f2cf3d", "#e07b39", "#4a7fd0", "#c44e72", "#7fb04a")


def title(column: str) -> str:
    return _TITLES.get(column, plain(column.replace("_", " ")))


def symbol(column: str) -> str:
    return _SYMBOLS.get(column, plain(column))


def plain(text: str) -> str:
    """Users' text is never read as mathtext."""
    return text.replace("$", r"\$")


def tick(value: Any) -> str:
    value = value.item() if hasattr(value, "item") else value
    return "∞" if value == math.inf else show(value)


def label(place: dict[str, Any]) -> str:
    """Leaves out a setting that the cell's model lacks."""
    return ", ".join(
        tick(value)
        if name in ("model", "test", "variant")
        else f"{_SYMBOLS.get(name, name)} = {tick(value)}" + _UNITS.get(name, "")
        for name, value in place.items()
        if value == value and value is not None
    )


def phase_colours(task: StoredTask) -> dict[str, str]:
    """The paper's purple, yellow and teal for its three phases."""
    colours = {phase: _PHASE_COLOURS[i % len(_PHASE_COLOURS)] for i, phase in enumerate(task.phases)}
    return colours | {task.otherwise: "#2a9d96", UNSETTLED: "#f4f1ea", DIVERGED: NO_VALUE}


def phases_shown(task: StoredTask, table: pd.DataFrame) -> list[str]:
    """For a legend: the task's own phases, and the other two if the table has them."""
    return [name for name in phase_colours(task) if name not in (UNSETTLED, DIVERGED) or (table["phase"] == name).any()]


def marked(table: pd.DataFrame) -> pd.Series:
    """The rows of the table of phases that have a model which has not settled."""
    return table[list(MARKS)].any(axis=1)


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


def caption(figure: Figure, run: RunData, *notes: str) -> None:
    """Every figure names its preset, so that a laptop run is never taken for the paper's."""
    scores = run.gathered.scores
    seeds, models = scores["seed"].nunique(), ", ".join(run.manifest.models)
    head = f"{run.preset} preset · {run.task.name} · {models} · {counted(seeds, 'seed')}"
    unfinished = f"{run.gathered.unfinished} cells unfinished" if run.gathered.unfinished else ""
    unsettled = f"{len(run.gathered.unsettled)} of {len(scores)} not settled" if len(run.gathered.unsettled) else ""
    diverged = f"{len(run.gathered.diverged)} diverged" if run.gathered.diverged else ""
    best = f"best {run.view.best_of}" if run.view.best_of else ""
    rest = " · ".join(filter(None, [*notes, best, unfinished, unsettled, diverged]))
    joint = "\n" if len(head + rest) > 13 * figure.get_figwidth() else " · "
    figure.suptitle(plain(head + joint + rest if rest else head), fontsize=9, color="0.25")
