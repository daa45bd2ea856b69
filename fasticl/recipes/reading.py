"""Reads a recipe file into dictionaries and dataclasses, with errors that name the faulty line or key."""

import dataclasses
import io
import math
import re
import tomllib
import unicodedata
from pathlib import Path
from types import UnionType
from typing import Any, get_args, get_origin

import charset_normalizer
import msgspec

from fasticl.errors import RecipeError, SettingsError
from fasticl.settings.catalog import canonical
from fasticl.settings.setting import MAX_NESTING, Setting, normalise_name, reject_deep_nesting, reject_unknown

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_toml(path: Path) -> dict[str, Any]:
    """Reads a TOML file in any common encoding, and raises `RecipeError` if that fails."""
    try:
        decoded = charset_normalizer.from_path(path, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    except OSError as error:
        raise RecipeError(f"Cannot read {path}: {error.strerror}.") from None
    if decoded is None:
        raise RecipeError(f"{path} is not text in a known encoding. Save it as UTF-8.")
    text = io.StringIO(str(decoded), newline=None).read()  # accept any system's line endings
    try:
        table = tomllib.loads(text)
        reject_deep_nesting(table)
        return table
    except RecursionError:
        raise RecipeError(f"{path} is nested more than {MAX_NESTING} deep. Write its lists flat.") from None
    except tomllib.TOMLDecodeError as error:
        location = re.search(r"line (\d+), column (\d+)", str(error))
        line = text.split("\n")[int(location[1]) - 1] if location else ""
        fix = _suggest_fix(str(error), line[int(location[2]) - 1 :] if location else "")
        raise RecipeError(f"{path} is not valid TOML: {error}. {fix}\n    {line.strip()[:200]}".strip()) from None


def _suggest_fix(error: str, remainder: str) -> str:
    """Returns advice for a TOML syntax error. `remainder` is the line from where the parser stopped."""
    if "overwrite" in error:
        return "Give each key once."
    if remainder.startswith("```"):
        return "Delete the ``` lines around the recipe."
    if remainder and not (remainder[0].isascii() and remainder[0].isprintable()):
        name = unicodedata.name(remainder[0], "a control character").lower()
        code = f"U+{ord(remainder[0]):04X}"
        return f"It has {code} ({name}) there. Delete it, or retype it as a plain quote, space or minus."
    return 'Text and sweeps need quotes, as in phi = "15:180:15".'


def sections(table: dict[str, Any], name: str) -> list[dict[str, Any]]:
    """Returns the tables of a recipe's `[[name]]` sections."""
    given = table.get(name, [])
    tables = given if isinstance(given, list) else [given]
    if not all(isinstance(one, dict) for one in tables):
        raise RecipeError(f"{name} is a section: write [[{name}]].")
    return tables


def build(cls: Any, table: Any, what: str) -> Any:
    """Builds a dataclass from a TOML table, and refuses unknown keys, missing keys and wrong types.

    `what` names the table in error messages, such as '[[figure]]'.
    """
    if not isinstance(table, dict):
        raise SettingsError(f"A {what} must be a table of keys and values, not {table!r}.")
    fields = {field.name: field for field in dataclasses.fields(cls)}
    table = canonical(table, fields)
    reject_unknown(table, fields, f"A {what} has no key")
    for name, field in fields.items():
        if name not in table and field.default is field.default_factory is dataclasses.MISSING:
            raise SettingsError(f"A {what} needs the key '{name}'.")
    return cls(**{key: _convert(key, value, fields[key].type, what) for key, value in table.items()})


def _convert(key: str, value: Any, kind: Any, what: str) -> Any:
    """Converts a value to the type of its field.

    Text is accepted for a list of one item, and for a number or a switch as on the command line.
    """
    kinds = get_args(kind) if get_origin(kind) is UnionType else (kind,)
    if dataclasses.is_dataclass(kinds[0]) and (isinstance(value, dict) or len(kinds) == 1):
        return build(kinds[0], value, "claim's measure")
    if get_origin(kind) is list and dataclasses.is_dataclass(item := get_args(kind)[0]):
        return [build(item, one, f"claim's `{key}`") for one in (value if isinstance(value, list) else [value])]
    if isinstance(value, str) and kinds[-1] in (float, bool):
        return Setting(key, "switch" if kind is bool else "real", 0).one(value)
    if isinstance(value, str):
        value = (
            [value] if get_origin(kind) is list else normalise_name(value) if key in ("table", "relation") else value
        )
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError:
        raise SettingsError(f"A {what}'s '{key}' must be a {kinds[-1].__name__}, not {value!r}.") from None
