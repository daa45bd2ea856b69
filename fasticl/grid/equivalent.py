"""Merges cells whose settings differ but describe the same model, so that no model is trained twice."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from fasticl.grid.cell import Cell, Settings
from fasticl.settings import catalog
from fasticl.settings.setting import Value, format_settings, span_range
from fasticl.tasks.spectrum import variances

_INITIALISATION_SETTINGS = (
    "init",
    "init_scale",
    "embed_std",
    "readout_std",
    "scale_residuals",
    "first_head",
    "read_in",
    "read_out",
)
# The settings in which different values can describe the same model. Each function takes a value and its cell, and
# returns a result that is equal for such values.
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
    """Returns whether any training or test class of the `hcg` task has fewer hypotheses than the prefix has rows."""
    return min(task.train_sizes[0], span_range(task.test_sizes)[0] or 1) < task.row_count


def _actual_values(cell: Cell) -> Iterator[tuple[str, Value, str]]:
    """Yields (name, value in effect, reason) for each built-in setting that may not take effect as given."""
    given = cell.built_in
    if cell.origin and cell.origin.history:
        for argument in sorted(given.keys() & _INITIALISATION_SETTINGS):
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
    """Maps each setting whose value cannot take effect in the cell to the value that does, and the reason.

    The reason is a phrase that ends a warning, such as 'beyond --layers'.
    """
    names = cell.pairing.built_in_names
    return {names[name]: (value, why) for name, value, why in _actual_values(cell) if value != cell[names[name]]}


def _corrected(cell: Cell, exempt: Collection[str]) -> Cell:
    changes = {name: value for name, (value, _) in corrections(cell).items() if name not in exempt}
    return cell.replace(**changes) if changes else cell


def distinct(cells: Iterable[Cell]) -> tuple[Cell, ...]:
    """Returns the first cell with each id. Cells that differ only in inactive settings have the same id."""
    first: dict[str, Cell] = {}
    for cell in cells:
        first.setdefault(cell.id, cell)
    return tuple(first.values())


def merged(cells: Iterable[Cell], stored: Sequence[Cell] = ()) -> tuple[Cell, ...]:
    """Returns one cell for each distinct model, with its `corrections` applied.

    If a model can be written in several ways, it keeps the spelling of a `stored` cell, or else the first one given. A
    setting that is uncorrected in any stored cell is left uncorrected, because new seeds would otherwise form a
    different configuration from the stored ones.
    """
    exempt = {name for cell in stored for name in corrections(cell)}
    cells = [_corrected(cell, exempt) for cell in cells]
    all_cells = [*stored, *cells]
    varying = [
        argument
        for argument in _MEANINGS
        if len({cell.settings.get(cell.pairing.built_in_names.get(argument, "")) for cell in all_cells} - {None}) > 1
    ]
    spellings: dict[str, Settings] = {}

    def respelled(cell: Cell) -> Cell:
        names = {name: argument for argument, name in cell.pairing.built_in_names.items() if argument in varying}
        normalised = cell.effective | {"seed": 0}
        normalised |= {name: _MEANINGS[names[name]](cell[name], cell) for name in names.keys() & normalised.keys()}
        key = format_settings(normalised, sorted(normalised)) + (cell.origin.key if cell.origin else "")
        return cell.replace(**spellings.setdefault(key, {name: cell[name] for name in names}))

    return distinct([*map(respelled, all_cells)][len(stored) :] if varying else cells)
