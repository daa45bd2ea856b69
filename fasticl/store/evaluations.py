"""answers/NAME.json: one `eval`, with each cell's answers. Its CSV file is only an export."""

import re
from collections.abc import Collection
from typing import Any

import msgspec

from fasticl.errors import SettingsError
from fasticl.settings.schema import Columns, free_name

TABLE_NAME = re.compile(r"eval(-[\w-]+)?")


class StoredEvaluation(msgspec.Struct):
    options: dict[str, Any] | None  # of `Run.evaluate`; None if they are not known, so that it cannot be asked again
    tests_version: str
    keys: list[str] = []  # the columns that name a row of a cell's
    by_cell: dict[str, Columns] = {}
    recipe: str = ""  # the name of the recipe that it belongs to

    @property
    def has_users_probe(self) -> bool:
        """No fingerprint says what such a probe reads, so rows from different times may not be mixed."""
        return bool(self.options and self.options.get("probe") and self.tests_version)


def table_name(name: str) -> str:
    """For `--name`."""
    if not re.fullmatch(r"[\w-]{1,100}", name, re.ASCII) or name.endswith("-fasticl"):
        raise SettingsError(f"--name {name}: use letters, digits, - and _ only, and do not end with -fasticl.")
    return name if TABLE_NAME.fullmatch(name) else f"eval-{name}"


def name_for_recipe(table: str, recipe: str, taken: Collection[str]) -> str:
    """That of a recipe's `eval`, which gives way to any other."""
    other = "-".join([table, *re.findall(r"\w+", recipe[:100], re.ASCII)])
    return free_name(other, taken) if table in taken else table


def nearest_name(table: str) -> str:
    """That of the table of each cell's nearest baseline."""
    return table.replace("eval", "nearest", 1)
