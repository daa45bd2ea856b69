"""The one place that decides which columns tell cells apart. It is given each cell's effective settings."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fasticl.grid.derived_settings import DerivedSettings, leader_of
from fasticl.grid.short_runs import FITTED
from fasticl.settings import catalog

_RANKS = {name: rank for rank, name in enumerate(["model", *catalog.SETTINGS, "precision", "origin"])}
# The settings that fasticl may fit or correct in some cells of a grid, each with the settings that then decide it.
DECIDED_BY = dict.fromkeys(FITTED, ("steps",)) | {
    "first_head": ("width", "heads"),
    "local_layers": ("layers",),
    "positions": ("blocks",),
    "optimiser": ("layers",),
}


class VaryingColumns(NamedTuple):
    """No two cells have the same `axes`. The `dependents` vary too, but the axes fix them."""

    axes: list[str]
    dependents: list[str]  # such as a width that comes with the model, or heads that follow the width


def _varying(pairs: Iterable[tuple[str, Any]]) -> set[str]:
    return {name for name, count in Counter(name for name, _ in pairs).items() if count > 1}


def _follows(cells: Sequence[Mapping[str, Any]], name: str, leaders: Sequence[str]) -> bool:
    """A folder may also hold cells that were made without the rule."""
    pairs = {(tuple(map(cell.get, leaders)), cell.get(name)) for cell in cells}
    return "seed" not in leaders and len(pairs) == len({value for value, _ in pairs})


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (_RANKS.get(name, -1), name))


def find_columns(
    cells: Iterable[Mapping[str, Any]], task_axes: Sequence[str], rules: DerivedSettings
) -> VaryingColumns:
    """The axes are the task's own, the seed, the model if there are several, and what varies among a model's cells."""
    by_model = defaultdict(list)
    for cell in cells:
        by_model[cell["model"]].append(cell)
    free = {"model"} if len(by_model) > 1 else set()
    every_pair: set[tuple[str, Any]] = set()
    for group in by_model.values():
        pairs = {pair for cell in group for pair in cell.items()}
        every_pair |= pairs
        varying = _varying(pairs)
        leaders = {name: leader_of(rules[name]) for name in varying & rules.keys()}
        leaders = {name: leader for name, leader in leaders.items() if leader not in leaders}
        deciding = {name: DECIDED_BY[name] for name in varying & DECIDED_BY.keys() - {*rules, *leaders.values()}}
        deciding |= {name: (leader,) for name, leader in leaders.items()}
        free |= varying - {name for name, others in deciding.items() if _follows(group, name, others)}
    leading = [*task_axes, "seed"]
    return VaryingColumns(
        leading + _in_order(free - set(leading)), _in_order(_varying(every_pair) - free - set(leading))
    )
