"""The stored results of `fasticl eval`, and the names of their tables.

Each evaluation is a file answers/NAME.json in the run folder. Its CSV file is only an export.
"""

import re
from collections.abc import Collection
from typing import Any

import msgspec

from fasticl.errors import SettingsError
from fasticl.settings.schema import Columns, free_name

TABLE_NAME = re.compile(r"eval(-[\w-]+)?")


class StoredEvaluation(msgspec.Struct):
    """The options and results of one `fasticl eval`. The names of the fields are keys in its file."""

    options: dict[str, Any] | None  # of `Run.evaluate`; None if unknown, in which case it cannot be repeated
    tests_version: str  # the version of the task's evaluation code; empty for a built-in task
    keys: list[str] = []  # the columns that identify a row among one cell's results
    by_cell: dict[str, Columns] = {}  # the results, by cell ID
    recipe: str = ""  # the name of the recipe that requested the evaluation, if any

    @property
    def has_user_defined_probe(self) -> bool:
        """Whether the evaluation runs a probe of a user-defined task.

        No fingerprint covers what such a probe reads, so results that were computed at different times must not be
        mixed.
        """
        return bool(self.options and self.options.get("probe") and self.tests_version)


def table_name(name: str) -> str:
    """Validates the value of `--name`, and returns the name of the evaluation's table."""
    if not re.fullmatch(r"[\w-]{1,100}", name, re.ASCII) or name.endswith("-fasticl"):
        raise SettingsError(f"--name {name}: use letters, digits, - and _ only, and do not end with -fasticl.")
    return name if TABLE_NAME.fullmatch(name) else f"eval-{name}"


def name_for_recipe(table: str, recipe: str, taken: Collection[str]) -> str:
    """Returns the table name for a recipe's evaluation. If `table` is taken, the recipe's name is appended."""
    other = "-".join([table, *re.findall(r"\w+", recipe[:100], re.ASCII)])
    return free_name(other, taken) if table in taken else table


def nearest_name(table: str) -> str:
    """Returns the name of the companion table that lists each cell's nearest baseline."""
    return table.replace("eval", "nearest", 1)
