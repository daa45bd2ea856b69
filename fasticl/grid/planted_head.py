"""Says which cells start with a planted previous-token head, since it changes how soon a model learns."""

from collections.abc import Collection, Sequence

from fasticl.grid.cell import Settings
from fasticl.settings.catalog import planted_pairs
from fasticl.settings.setting import format_value


def planted_head(cells: Sequence[Settings], users_names: Collection[str]) -> str:
    """A phrase for these cells' effective settings, which names the cells if only some have one. Empty if none has."""
    names = ("model", "positions", "first_head", "width", "heads")
    model, positions, head, width, heads = (f"model_{name}" if name in users_names else name for name in names)

    def is_planted(cell: Settings) -> bool:
        is_asked = cell[model] == "transformer" and cell.get(head) == "previous"
        return is_asked and planted_pairs(cell[width], cell[heads]) > 0

    planted, others = [cell for cell in cells if is_planted(cell)], [cell for cell in cells if not is_planted(cell)]
    conditions = []
    for name in ("variant", model, positions, width, heads, head):
        values = dict.fromkeys(cell.get(name) for cell in planted)
        if len(alike := [cell for cell in others if cell.get(name) in values]) < len(others):
            conditions.append(f"{name} is {' or '.join(map(format_value, values))}")
            others = alike
    only = f" only where {' and '.join(conditions)}" if conditions else ""
    return f"a planted previous-token head{only}" if planted else ""
