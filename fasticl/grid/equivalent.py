"""Merges cells whose settings differ, but which are the same model."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from fasticl.grid.cell import Cell, Settings
from fasticl.settings import catalog
from fasticl.settings.setting import Value, format_settings, span_range
from fasticl.tasks.spectrum import variances

_INITIAL = ("init", "init_scale", "embed_std", "readout_std", "scale_residuals", "first_head", "read_in", "read_out")
# For each setting that has several ways to say one thing: what a value means in a cell.
_MEANINGS: dict[str, Callable[[Any, Any], Any]] = {
    "spectrum": lambda text, cell: variances(text, cell.built_in["dim"]),
    "blocks": lambda text, cell: (text.split("+") * cell.built_in["layers"])[: cell.built_in["layers"]],
    "positions": lambda kind, cell: kind if cell.built_in["heads"].bit_count() > 1 else kind.split("-")[0],
    "rank": lambda rank, cell: rank or max(cell.layout.features, cell.layout.outputs),
    "rows": lambda _, cell: cell.task.row_count,
    "train_classes": lambda _, cell: cell.task.train_counts(),
    "named_blanks": lambda named, cell: named and _has_blank_rows(cell.task),
    **dict.fromkeys(("init", "scale_residuals"), lambda value, cell: cell.built_in["init_scale"] > 0 and value),
    "warmup": lambda steps, _: max(steps, 1),
}


def _has_blank_rows(task: Any) -> bool:
    """Whether any class of guidance, in training or in a test, is smaller than the prefix."""
    return min(task.train_sizes[0], span_range(task.test_sizes)[0] or 1) < task.row_count


def _actual_values(cell: Cell) -> Iterator[tuple[str, Value, str]]:
    """Built-in settings with the values that the cell really has, and the reason."""
    given = cell.built_in
    if cell.origin and cell.origin.history:
        for argument in sorted(given.keys() & _INITIAL):
            stored = cell.origin.history[-1].get(cell.pairing.built_in_names[argument])
            yield argument, given[argument] if stored is None else stored, "with --from, which loads stored weights"
    elif given.get("first_head") == "previous" and not catalog.planted_pairs(given["width"], given["heads"]):
        yield "first_head", "random", "where the width is below 8 or a head's size is 1"
    if "local_layers" in given:
        yield "local_layers", min(given["local_layers"], given["layers"]), "beyond --layers"
    if "attention" not in given.get("blocks", "attention") and given["positions"].startswith(("rope", "alibi")):
        yield "positions", "none", "where --blocks has no attention"
    if given["optimiser"] == "muon" and not cell.model.hidden:
        yield "optimiser", "adamw", "on a model with no matrix between hidden layers, all of which AdamW trains"


def corrections(cell: Cell) -> dict[str, tuple[Value, str]]:
    """For each setting whose value promises an effect that the cell lacks: the value that it amounts to, and why."""
    names = cell.pairing.built_in_names
    return {names[name]: (value, why) for name, value, why in _actual_values(cell) if value != cell[names[name]]}


def _corrected(cell: Cell, exempt: Collection[str]) -> Cell:
    changes = {name: value for name, (value, _) in corrections(cell).items() if name not in exempt}
    return cell.replace(**changes) if changes else cell


def distinct(cells: Iterable[Cell]) -> tuple[Cell, ...]:
    """Cells that differ only in settings with no effect are one."""
    first: dict[str, Cell] = {}
    for cell in cells:
        first.setdefault(cell.id, cell)
    return tuple(first.values())


def merged(cells: Iterable[Cell], stored: Sequence[Cell] = ()) -> tuple[Cell, ...]:
    """One cell for each different model, with its corrections, and in the first spelling that was stored or given.

    A setting that any `stored` cell has uncorrected stays so, or the folder's seeds would part into two groups.
    """
    exempt = {name for cell in stored for name in corrections(cell)}
    cells = [_corrected(cell, exempt) for cell in cells]
    every = [*stored, *cells]
    varying = [
        argument
        for argument in _MEANINGS
        if len({cell.settings.get(cell.pairing.built_in_names.get(argument, "")) for cell in every} - {None}) > 1
    ]
    spellings: dict[str, Settings] = {}

    def respelled(cell: Cell) -> Cell:
        names = {name: argument for argument, name in cell.pairing.built_in_names.items() if argument in varying}
        same = cell.effective | {"seed": 0}
        same |= {name: _MEANINGS[names[name]](cell[name], cell) for name in names.keys() & same.keys()}
        key = format_settings(same, sorted(same)) + (cell.origin.key if cell.origin else "")
        return cell.replace(**spellings.setdefault(key, {name: cell[name] for name in names}))

    return distinct([*map(respelled, every)][len(stored) :] if varying else cells)
