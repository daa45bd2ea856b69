"""Tables as CSV files in which a user's text stays text: a spreadsheet would run one that starts like a formula."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def _each_text(frame: pd.DataFrame, change: Any) -> pd.DataFrame:
    texts = [column for column in frame if not pd.api.types.is_numeric_dtype(frame[column])]
    changed = {
        column: frame[column].map({value: change(value) for value in frame[column].unique()}) for column in texts
    }
    return frame.assign(**changed).rename(columns=change)


def to_csv(frame: pd.DataFrame) -> str:
    safe = _each_text(frame, lambda value: f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value)
    return safe.to_csv(index=False, float_format="%.10g", lineterminator="\n")


def read_csv(path: Path) -> pd.DataFrame:
    def restored(value: Any) -> Any:
        return value.removeprefix("'") if isinstance(value, str) and _FORMULA.match(value) else value

    return _each_text(pd.read_csv(path), restored)
