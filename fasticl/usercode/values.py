"""Values that a program has set in a user's modules, which their files do not show. A run folder keeps them too.

A value that cannot be written is left out. If it matters, the copy then acts differently, and training is refused.
"""

import dataclasses
import re
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any

from fasticl.usercode.excerpt import Excerpt, is_definition, picked_entries

_MISSING = object()


def _differences(path: str, live: Any, loaded: Any, used: Container[str]) -> Iterator[tuple[str, Any]]:
    """Each place where what the file gives is not what is in memory, with the value in memory."""
    if live is loaded or isinstance(live, ModuleType | property | staticmethod | classmethod):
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
    """Statements that give a freshly loaded module the values in memory that `text` uses. Empty if it has them."""
    excerpt = Excerpt("", {name: value for name, value in live.items() if name in loaded})
    used = set(re.findall(r"\b(?!__)\w+", text))
    for name in (name for name in live if name in used):
        uses, theirs = re.sub(rf"\w+\.(?={name}\b)", "", text), loaded.get(name, _MISSING)
        ours, entries = (picked_entries(name, value, uses) for value in (live[name], theirs))
        if ours is None or entries is None or dataclasses.is_dataclass(theirs):  # it may be frozen
            ours, entries = {name: live[name]}, {name: theirs}
        for place in ours:
            for path, value in _differences(place, ours[place], entries.get(place, _MISSING), used):
                with suppress(Exception):
                    excerpt.bound.pop(path, None)
                    excerpt.lines.append(f"{path} = {excerpt.expression(value)}")
    return excerpt.text() if excerpt.lines else b""
