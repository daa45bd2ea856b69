"""The specification of a chart: its table, its columns and its appearance."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fasticl.errors import SettingsError


@dataclass
class Chart:
    """A recipe's `[[figure]]`, or a chart from `fasticl plot`.

    Only seeds are averaged. Any other key that varies, and that the chart does not mention, is split into panels.
    """

    name: str
    x: str
    y: list[str]
    table: str = "results"
    dashed: list[str] = field(default_factory=list)  # columns to draw beside each line, such as baselines
    lines: list[str] = field(default_factory=list)
    panels: list[str] = field(default_factory=list)
    where: dict[str, Any] = field(default_factory=dict)
    log_x: bool = False
    log_y: bool = True
    level: float = 0.0  # the height of a horizontal line; 0 draws none
    colour: str = ""  # draws a heat map of this column over x and y instead of lines; it may hold names
    minus: str = ""  # a column to subtract from `colour`
    each_seed: bool = False  # draws each seed separately, instead of the mean and band
    title: str = ""
    x_label: str = ""
    y_label: str = ""
    size: list[float] = field(default_factory=list)  # width and height in inches
    caption: bool = True
    least_over: str = ""  # the heat map shows each seed's least value across this column
    headline: bool = False  # whether the page of `reproduce --all` opens with it
    published: list[dict[str, Any]] = field(default_factory=list)  # published x or y values, and the rows they match

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]{1,100}", self.name, re.ASCII) or not self.y:
            raise SettingsError(f"Figure '{self.name}' needs a name of letters, digits, - and _, and a column as y.")
        if self.colour and (self.y[1:] or self.dashed):
            raise SettingsError(
                f"Figure '{self.name}': a heat map needs exactly one column as y, and no dashed column."
            )
        if self.size and (len(self.size) != 2 or not all(1 <= side <= 40 for side in self.size)):
            raise SettingsError(f"Figure '{self.name}': a size is a width and a height, from 1 to 40 inches: 3.5x2.5.")
        for entry in self.published:
            xs, ys = (np.ravel(entry.get(name, [])) for name in (self.x, self.y[0]))
            if not len(xs) + len(ys) or ys.dtype.kind not in "if" or (len(xs) and len(ys) and len(xs) != len(ys)):
                raise SettingsError(
                    f"Figure '{self.name}': a published value needs '{self.x}', a number as '{self.y[0]}', "
                    "or as many of one as of the other."
                )

    @property
    def measured(self) -> list[str]:
        """The columns that are averaged over seeds."""
        return [self.colour, *filter(None, [self.minus])] if self.colour else [*self.y, *self.dashed]

    @property
    def placed(self) -> list[str]:
        """The columns that decide where a value is drawn."""
        return [self.x, *self.panels, *([self.y[0], *filter(None, [self.least_over])] if self.colour else self.lines)]

    @property
    def columns(self) -> list[str]:
        """Every column that the chart refers to."""
        return [
            *self.placed,
            *self.lines,
            *self.measured,
            *self.where,
            *(name for entry in self.published for name in entry),
        ]
