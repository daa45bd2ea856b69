"""Writes assignments for the values that a program has set in the user's modules, which their files do not show.

A run folder stores these assignments with its copy of the code. A value that cannot be written is left out. If that
value matters, the copy behaves differently from the original, and fasticl refuses to train.
"""

import dataclasses
import inspect
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

from fasticl.usercode.excerpt import Excerpt, is_definition, picked_entries

_MISSING = object()


def _differences(path: str, live: Any, loaded: Any, used: Container[str]) -> Iterator[tuple[str, Any]]:
    """Yields the expression and the value of each part of `live` that differs from the freshly `loaded` value."""
    if live is loaded or isinstance(live, ModuleType | property) or inspect.ismethoddescriptor(live):
        return
    if isinstance(live, dict) and isinstance(loaded, dict) and loaded.keys() <= live.keys():
        for key in (key for key in live if isinstance(key, str | int)):
            yield from _differences(f"{path}[{key!r}]", live[key], loaded.get(key, _MISSING), used)
    elif isinstance(live, type) and isinstance(loaded, type):
        for name in (name for name in vars(live) if name in used):
            yield from _differences(f"{path}.{name}", vars(live)[name], vars(loaded).get(name, _MISSING), used)
    elif is_definition(live):
        if live.__name__ != getattr(loaded, "__name__", None):
            yield path, live
    else:
        with suppress(Exception):
            if Excerpt("").expression(live) != Excerpt("").expression(loaded):
                yield path, live


def assignments(live: Mapping[str, Any], loaded: Mapping[str, Any], text: str) -> bytes:
    """Returns statements that give a freshly `loaded` module the `live` values that `text` uses.

    The result is empty if the module already has those values.
    """
    excerpt = Excerpt("", {name: value for name, value in live.items() if name in loaded})
    used = set(re.findall(r"\b(?!__)\w+", text))
    for name in (name for name in live if name in used):
        uses, loaded_value = re.sub(rf"\w+\.(?={name}\b)", "", text), loaded.get(name, _MISSING)
        live_entries, loaded_entries = (picked_entries(name, value, uses) for value in (live[name], loaded_value))
        if live_entries is None or loaded_entries is None or dataclasses.is_dataclass(loaded_value):  # it may be frozen
            live_entries, loaded_entries = {name: live[name]}, {name: loaded_value}
        for expression in live_entries:
            for path, value in _differences(
                expression, live_entries[expression], loaded_entries.get(expression, _MISSING), used
            ):
                with suppress(Exception):
                    excerpt.bound.pop(path, None)
                    excerpt.lines.append(f"{path} = {excerpt.expression(value)}")
    return excerpt.text() if excerpt.lines else b""
