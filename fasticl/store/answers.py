"""answers/NAME.json: one `eval`, with each cell's answers. Its CSV file is only an export."""

import re
from typing import Any

import msgspec

from fasticl.errors import SettingsError
from fasticl.settings.schema import Columns

TABLE_NAME = re.compile(r"eval(-[\w-]+)?")


class Answers(msgspec.Struct):
    options: dict[str, Any] | None  # of `Run.evaluate`; None if they are not known, so that it cannot be asked again
    tests_version: str
    keys: list[str] = []  # the columns that name a row of a cell's
    by_cell: dict[str, Columns] = {}


def table_name(name: str) -> str:
    """For `--name`."""
    if not re.fullmatch(r"[\w-]{1,100}", name, re.ASCII):
        raise SettingsError(f"--name {name}: use letters, digits, - and _ only.")
    return name if TABLE_NAME.fullmatch(name) else f"eval-{name}"


def nearest_name(table: str) -> str:
    """That of the table of each cell's nearest baseline."""
    return table.replace("eval", "nearest", 1)
