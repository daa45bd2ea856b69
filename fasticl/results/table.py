"""A table that knows which columns identify its rows, so that it cannot average over one of them by mistake."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from fasticl.errors import SettingsError
from fasticl.results.select import picked
from fasticl.settings.setting import reject_unknown


class OpenKeyError(SettingsError):
    """A reduction would combine rows that differ in a key which the caller did not ask to average over."""


@dataclass(frozen=True)
class Table:
    """A data frame with its key columns, and the cell that each row belongs to.

    A column whose name is already taken, for example by a user's setting, gets a trailing underscore. Use `column` and
    `derived` to find it.
    """

    name: str
    frame: pd.DataFrame
    keys: list[str]  # the columns that together identify a row
    cell_indices: pd.Series  # each row's cell, or one of its cells
    cells: pd.DataFrame  # all the settings by cell index, including those that `frame` leaves out
    renamed: Mapping[str, str] = field(default_factory=dict)  # the name in `frame` of each task column
    derived_names: Mapping[str, str] = field(default_factory=dict)  # likewise for the columns that fasticl adds

    def column(self, name: str) -> str:
        """Returns the name that one of the task's columns has in this table."""
        return self.renamed.get(name, name)

    def derived(self, name: str) -> pd.Series:
        """Returns a column that fasticl added, such as `nearest` or `critical`."""
        return self.frame[self.derived_names[name]]

    def rows(self, keep: Any) -> "Table":
        """Returns the rows for which the boolean mask `keep` is true."""
        return replace(self, frame=self.frame[keep])

    def changed(self, values: pd.DataFrame) -> "Table":
        """Returns a copy in which the columns of `values` are replaced."""
        frame = self.frame.copy()
        frame[list(values)] = values
        return replace(self, frame=frame)

    @property
    def row_cell_indices(self) -> pd.Series:
        """The cell index of each row that is still in `frame`."""
        return self.cell_indices[self.frame.index]

    def having(self, columns: Iterable[str]) -> "Table":
        """Returns a table that has these columns, adding any that are settings of the rows' cells."""
        columns = [column for column in columns if column and column not in self.frame]
        reject_unknown(columns, [*self.frame, *self.cells], f"The table {self.name} has no column")
        added = {column: self.cells[column].loc[self.row_cell_indices].to_numpy() for column in columns}
        return replace(self, frame=self.frame.join(pd.DataFrame(added, self.frame.index)))

    def select(self, where: Mapping[str, Any]) -> "Table":
        """Returns the rows that match every entry of `where`. See `matches` for the forms of a value."""
        table = self.having(where)
        for column, given in where.items():
            table = table.rows(table.matches(column, given))
        return table

    def matches(self, column: str, given: Any) -> pd.Series:
        """Returns which rows have the `given` value in a column.

        A list matches any of its values, and {"from": a, "to": b} matches a range. "first" and "last" are the column's
        least and greatest values, which for `step` are found separately for each cell.
        """
        values = self.frame[column]
        is_numeric = pd.api.types.is_numeric_dtype(values)
        if isinstance(given, dict):
            if given.keys() != {"from", "to"} or not all(isinstance(end, int | float) for end in given.values()):
                raise SettingsError(f"A span of {column} is written {{ from = 1, to = 9 }}, not {given}.")
            return pd.to_numeric(values, errors="coerce").between(given["from"], given["to"])
        items = given if isinstance(given, list) else [given]
        distinct = values.drop_duplicates().tolist()
        matches = values.isin(picked(distinct, column, given))
        for word, end in (("first", "min"), ("last", "max")):
            if word in (item for item in items if isinstance(item, str)) and word not in distinct:
                among = self.row_cell_indices if column == "step" else pd.Series(0, values.index)
                matches |= values == (values if is_numeric else values.astype(str)).groupby(among).transform(end)
        return matches

    def groups(self, columns: Sequence[str]) -> Iterator[tuple[dict[str, Any], "Table"]]:
        """Yields each combination of the columns' values with its rows. No columns give one group.

        The first column varies most slowly, and each column's values keep the order that they have in the table.
        """
        if not columns:
            yield from [] if self.frame.empty else [({}, self)]
            return
        first, *others = dict.fromkeys(columns)
        for value, frame in self.frame.groupby(first, dropna=False, sort=False):
            for values, rows in replace(self, frame=frame).groups(others):
                yield {first: value, **values}, rows

    def open_keys(self, fixed: Sequence[str] = ()) -> list[str]:
        """Returns the keys that still vary among rows that agree in the `fixed` columns."""
        by = [pd.Series(0, self.frame.index), *(self.frame[column] for column in fixed)]
        groups = self.frame.groupby(by, dropna=False, sort=False)
        return [key for key in self.keys if key not in fixed and (groups[key].nunique(dropna=False) > 1).any()]

    def require_numeric(self, columns: Iterable[str]) -> None:
        for column in columns:
            if not pd.api.types.is_numeric_dtype(self.frame[column]):
                raise SettingsError(f"The column '{column}' of {self.name} holds no numbers. Choose another.")

    def reduce(self, by: Sequence[str], columns: Sequence[str], how: Any = "mean", over: Sequence[str] = ()) -> Any:
        """Aggregates `columns` for each combination of `by`. Only the seed and the keys in `over` may vary in one."""
        by, columns = list(dict.fromkeys(by)), list(dict.fromkeys(columns))
        self.require_numeric(columns)
        if spanned := [key for key in self.open_keys(by) if key not in ("seed", *over)]:
            raise OpenKeyError(f"A {how} of {self.name} would span several values of {' and '.join(spanned)}.")
        return self.frame[columns].groupby([self.frame[column] for column in by], dropna=False, sort=False).agg(how)
