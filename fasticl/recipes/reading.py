"""Reads a TOML file as people really save it."""

import codecs
import re
import tomllib
from pathlib import Path
from typing import Any

from fasticl.errors import SettingsError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"), (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"), (codecs.BOM_UTF16_BE, "utf-16"),
)  # fmt: skip
# What word processors, web pages and DOS leave behind.
_LOOKALIKES = str.maketrans({
    "“": '"', "”": '"', "„": '"', "‘": "'", "’": "'", "−": "-", "\xa0": " ", "\u202f": " ", "\u3000": " ",
    "\u200b": None, "\ufeff": None, "\x1a": None, "\0": None,
})  # fmt: skip


def _decode(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return data.decode(encoding, errors="replace")
    if data.rstrip(b"\0").count(0) > len(data) // 4:  # UTF-16 with no mark
        return data.decode("utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be", errors="replace")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")


def read_toml(path: Path) -> dict[str, Any]:
    try:
        text = re.sub(r"\r+\n|\r", "\n", _decode(path.read_bytes()))
    except OSError as error:
        raise SettingsError(f"Cannot read {path}: {error.strerror}.") from None
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError:
        # Only now, so that a valid file's own text is never changed. The pattern is a Markdown fence.
        text = re.sub(r"(?m)^\s*```\w*[ \t]*$", "", text.translate(_LOOKALIKES))
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        number = re.search(r"line (\d+)", str(error))
        line = text.split("\n")[int(number[1]) - 1].strip() if number else ""
        hint = (
            "Give each key once."
            if "overwrite" in str(error)
            else 'Text and sweeps need quotes, as in phi = "15:180:15".'
        )
        raise SettingsError(f"{path} is not valid TOML: {error}. {hint}" + f"\n    {line[:200]}" * bool(line)) from None
