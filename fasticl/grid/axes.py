"""Decides which settings are axes: the columns that tell the cells of a grid or a run folder apart."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fasticl.grid.derived_settings import DerivedSettings, source_of
from fasticl.grid.short_runs import SCALED_SETTINGS
from fasticl.settings import catalog

_COLUMN_ORDER = {name: rank for rank, name in enumerate(["model", *catalog.SETTINGS, "precision", "origin"])}
# The settings that fasticl may scale or replace in some cells of a grid, each with the settings that then decide it.
DECIDED_BY = dict.fromkeys(SCALED_SETTINGS, ("steps",)) | {
    "first_head": ("width", "heads"),
    "local_layers": ("layers",),
    "positions": ("blocks",),
    "optimiser": ("layers",),
}


class VaryingColumns(NamedTuple):
    """The settings that vary among cells. The `axes` identify a cell, and determine its `dependents`."""

    axes: list[str]
    dependents: list[str]  # such as a width that the preset ties to the model, or heads derived from the width


def _varying(pairs: Iterable[tuple[str, Any]]) -> set[str]:
    """Returns the names that have more than one value among distinct (name, value) pairs."""
    return {name for name, count in Counter(name for name, _ in pairs).items() if count > 1}


def _is_determined_by(cells: Sequence[Mapping[str, Any]], name: str, sources: Sequence[str]) -> bool:
    """Returns whether the values of `sources` determine the setting `name` in these cells.

    A rule is not enough to go by, because a folder may also hold cells that were made without the rule.
    """
    pairs = {(tuple(map(cell.get, sources)), cell.get(name)) for cell in cells}
    return "seed" not in sources and len(pairs) == len({value for value, _ in pairs})


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (_COLUMN_ORDER.get(name, -1), name))


def find_columns(
    cells: Iterable[Mapping[str, Any]], task_axes: Sequence[str], rules: DerivedSettings
) -> VaryingColumns:
    """Finds the axes and the dependent columns of cells, given each cell's effective settings.

    The axes are the task's own axes, the seed, the model if there are several, and every setting that varies
    independently among the cells of one model.
    """
    by_model = defaultdict(list)
    for cell in cells:
        by_model[cell["model"]].append(cell)
    independent = {"model"} if len(by_model) > 1 else set()
    every_pair: set[tuple[str, Any]] = set()
    for group in by_model.values():
        pairs = {pair for cell in group for pair in cell.items()}
        every_pair |= pairs
        varying = _varying(pairs)
        sources = {name: source_of(rules[name]) for name in varying & rules.keys()}
        sources = {name: source for name, source in sources.items() if source not in sources}
        deciding = {name: DECIDED_BY[name] for name in varying & DECIDED_BY.keys() - {*rules, *sources.values()}}
        if any(cell.get("optimiser", "adamw") not in catalog.OPTIMISERS for cell in group):  # it has its own defaults
            defaults = varying.intersection(catalog.OPTIMISER_ARGUMENTS) - {*rules, *sources.values()}
            deciding = dict.fromkeys(defaults, ("optimiser",)) | {n: d for n, d in deciding.items() if n != "optimiser"}
        deciding |= {name: (source,) for name, source in sources.items()}
        independent |= varying - {name for name, others in deciding.items() if _is_determined_by(group, name, others)}
    leading = [*task_axes, "seed"]
    return VaryingColumns(
        leading + _in_order(independent - set(leading)), _in_order(_varying(every_pair) - independent - set(leading))
    )
