"""The one place that decides which columns tell cells apart. It is given each cell's effective settings."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from fasticl.grid.fitting import FITTED
from fasticl.grid.follows import Rules, leader_of
from fasticl.settings import catalog

_RANKS = {name: rank for rank, name in enumerate(["model", *catalog.SETTINGS, "precision", "origin"])}


class Columns(NamedTuple):
    """No two cells have the same `axes`. The `dependents` vary too, but the axes fix them."""

    axes: list[str]
    dependents: list[str]  # such as a width that comes with the model, or heads that follow the width


def _varying(pairs: Iterable[tuple[str, Any]]) -> set[str]:
    return {name for name, count in Counter(name for name, _ in pairs).items() if count > 1}


def _follows(cells: Sequence[Mapping[str, Any]], name: str, leader: str) -> bool:
    """A folder may also hold cells that were made without the rule."""
    pairs = {(cell.get(leader), cell.get(name)) for cell in cells}
    return leader != "seed" and len(pairs) == len({value for value, _ in pairs})


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (_RANKS.get(name, -1), name))


def find_columns(cells: Iterable[Mapping[str, Any]], task_axes: Sequence[str], rules: Rules) -> Columns:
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
        leaders |= dict.fromkeys(varying.intersection(FITTED) - {*rules, *leaders.values()}, "steps")
        free |= varying - {name for name, leader in leaders.items() if _follows(group, name, leader)}
    leading = [*task_axes, "seed"]
    return Columns(leading + _in_order(free - set(leading)), _in_order(_varying(every_pair) - free - set(leading)))
