"""Writes tables as CSV, escaping any text that a spreadsheet would otherwise run as a formula."""

import csv
import io
import re
from typing import Any

import numpy as np
import pandas as pd

_FORMULA = re.compile(r"'*[=+\-@\t\r]")
_ROWS_AT_ONCE = 5_000


def _text(value: Any) -> str:
    if isinstance(value, str):
        return f"'{value}" if _FORMULA.match(value) else value
    return f"{value:.10g}" if isinstance(value, float) else str(value)


def _texts(column: pd.Series) -> Any:
    """Formats a column, converting each distinct value only once. A blank has the code -1, and so becomes ""."""
    codes, values = pd.factorize(column)
    return np.array([*map(_text, values.tolist()), ""], dtype=object)[codes]


def to_csv(frame: pd.DataFrame) -> bytes:
    buffer = io.BytesIO()
    file = io.TextIOWrapper(buffer, "utf-8", "replace", newline="", write_through=True)
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_text, frame.columns))
    for start in range(0, len(frame), _ROWS_AT_ONCE):
        writer.writerows(zip(*(_texts(column) for _, column in frame.iloc[start : start + _ROWS_AT_ONCE].items())))
    return buffer.getvalue()
