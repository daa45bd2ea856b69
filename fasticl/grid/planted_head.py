"""Describes which cells have a planted head: a first head that is initialised to attend to the previous token.

Messages and captions mention such a head, because it changes how soon a model learns.
"""

from collections.abc import Collection, Sequence

from fasticl.grid.cell import Settings
from fasticl.settings.catalog import planted_pairs
from fasticl.settings.setting import format_value


def planted_head(cells: Sequence[Settings], users_names: Collection[str]) -> str:
    """Returns a phrase that says which cells have a planted head, or an empty string if none has.

    `cells` holds each cell's effective settings. `users_names` are the settings of a user-defined task: a model's
    setting that has one of those names has the prefix `model_`.
    """
    names = ("model", "positions", "first_head", "width", "heads")
    model, positions, head, width, heads = (f"model_{name}" if name in users_names else name for name in names)

    def is_planted(cell: Settings) -> bool:
        is_requested = cell[model] == "transformer" and cell.get(head) == "previous"
        return is_requested and planted_pairs(cell[width], cell[heads]) > 0

    planted, others = [cell for cell in cells if is_planted(cell)], [cell for cell in cells if not is_planted(cell)]
    conditions = []
    for name in ("variant", model, positions, width, heads, head):
        values = dict.fromkeys(cell.get(name) for cell in planted)
        if len(alike := [cell for cell in others if cell.get(name) in values]) < len(others):
            conditions.append(f"{name} is {' or '.join(map(format_value, values))}")
            others = alike
    only = f" only where {' and '.join(conditions)}" if conditions else ""
    return f"a planted previous-token head{only}" if planted else ""
