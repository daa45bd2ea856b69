"""A table that knows which columns name its rows, and so cannot average over one of them by mistake."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd

from fasticl.errors import SettingsError
from fasticl.results.select import picked
from fasticl.settings.setting import reject_unknown


class OpenKeyError(SettingsError):
    """A mean would span a key that nobody asked to average over."""


@dataclass(frozen=True)
class Table:
    name: str
    frame: pd.DataFrame
    keys: list[str]  # no two rows agree in all of them
    cell_indices: pd.Series  # each row's cell, or one of its cells
    cells: pd.DataFrame  # by owner: the settings that are the same in all rows, and so not shown, among others
    renamed: Mapping[str, str] = field(default_factory=dict)  # the task's columns whose names were taken
    own_names: Mapping[str, str] = field(default_factory=dict)  # what fasticl's own columns are called here

    def column(self, name: str) -> str:
        """What one of the task's columns is called here."""
        return self.renamed.get(name, name)

    def own(self, name: str) -> pd.Series:
        """One of fasticl's own columns."""
        return self.frame[self.own_names[name]]

    def rows(self, keep: Any) -> "Table":
        return replace(self, frame=self.frame[keep])

    def changed(self, values: pd.DataFrame) -> "Table":
        """The same with other values in some columns."""
        frame = self.frame.copy()
        frame[list(values)] = values
        return replace(self, frame=frame)

    @property
    def row_cell_indices(self) -> pd.Series:
        return self.cell_indices[self.frame.index]

    def having(self, columns: Iterable[str]) -> "Table":
        """The same with these columns. Any setting can be one."""
        columns = [column for column in columns if column and column not in self.frame]
        reject_unknown(columns, [*self.frame, *self.cells], f"The table {self.name} has no column")
        added = {column: self.cells[column].loc[self.row_cell_indices].to_numpy() for column in columns}
        return replace(self, frame=self.frame.join(pd.DataFrame(added, self.frame.index)))

    def select(self, where: Mapping[str, Any]) -> "Table":
        """A list means any of its values. 'first' and 'last' are the least and the greatest, and a cell's last step."""
        table = self.having(where)
        for column, given in where.items():
            table = table.rows(table.matches(column, given))
        return table

    def matches(self, column: str, given: Any) -> pd.Series:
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
        """Each combination of the columns' values with its rows, in the table's order. No columns give one group."""
        columns = list(dict.fromkeys(columns))
        if not columns:
            yield from [] if self.frame.empty else [({}, self)]
            return
        for values, frame in self.frame.groupby(columns, dropna=False, sort=False):
            yield dict(zip(columns, values)), replace(self, frame=frame)

    def open_keys(self, fixed: Sequence[str] = ()) -> list[str]:
        """The keys that still vary among rows that agree in the `fixed` columns."""
        by = [pd.Series(0, self.frame.index), *(self.frame[column] for column in fixed)]
        groups = self.frame.groupby(by, dropna=False, sort=False)
        return [key for key in self.keys if key not in fixed and (groups[key].nunique(dropna=False) > 1).any()]

    def need_numbers(self, columns: Iterable[str]) -> None:
        for column in columns:
            if not pd.api.types.is_numeric_dtype(self.frame[column]):
                raise SettingsError(f"The column '{column}' of {self.name} holds no numbers. Choose another.")

    def reduce(self, by: Sequence[str], columns: Sequence[str], how: Any = "mean", over: Sequence[str] = ()) -> Any:
        """A row for each combination of `by`. Only the seed, and the keys in `over`, may vary within one."""
        by, columns = list(dict.fromkeys(by)), list(dict.fromkeys(columns))
        self.need_numbers(columns)
        if spanned := [key for key in self.open_keys(by) if key not in ("seed", *over)]:
            raise OpenKeyError(f"A {how} of {self.name} would span several values of {' and '.join(spanned)}.")
        return self.frame[columns].groupby([self.frame[column] for column in by], dropna=False, sort=False).agg(how)
