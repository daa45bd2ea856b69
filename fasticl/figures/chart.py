"""What a chart is to show."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fasticl.errors import SettingsError


@dataclass
class Chart:
    """A `[[figure]]` of a recipe. Any varying key that it does not place gets panels: only seeds are averaged."""

    name: str
    x: str
    y: list[str]
    table: str = "results"
    dashed: list[str] = field(default_factory=list)  # columns drawn beside each line: baselines
    lines: list[str] = field(default_factory=list)
    panels: list[str] = field(default_factory=list)
    where: dict[str, Any] = field(default_factory=dict)
    log_x: bool = False
    log_y: bool = True
    level: float = 0.0  # a horizontal line, unless 0
    colour: str = ""  # a heat map of this column over x and y, in place of lines. It may hold names
    minus: str = ""  # a column to take from the heat map's
    each_seed: bool = False  # a line for each, in place of their mean and band
    title: str = ""
    x_label: str = ""
    y_label: str = ""
    size: list[float] = field(default_factory=list)  # width and height in inches
    caption: bool = True
    least_over: str = ""  # the heat map shows each seed's least value across this column
    headline: bool = False  # whether the page of `reproduce --all` opens with it
    published: list[dict[str, Any]] = field(default_factory=list)  # values of x, of y or of both, and where they belong

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w-]{1,100}", self.name, re.ASCII) or not self.y:
            raise SettingsError(f"Figure '{self.name}' needs a name of letters, digits, - and _, and a column as y.")
        if self.colour and (self.y[1:] or self.dashed):
            raise SettingsError(f"Figure '{self.name}': a heat map has one column as y, and none that is dashed.")
        if self.size and (len(self.size) != 2 or not all(1 <= side <= 40 for side in self.size)):
            raise SettingsError(f"Figure '{self.name}': a size is a width and a height, from 1 to 40 inches: 3.5x2.5.")
        for mark in self.published:
            xs, ys = (np.ravel(mark.get(name, [])) for name in (self.x, self.y[0]))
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
        """The columns that say where a value is drawn."""
        return [self.x, *self.panels, *([self.y[0], *filter(None, [self.least_over])] if self.colour else self.lines)]

    @property
    def columns(self) -> list[str]:
        return [
            *self.placed,
            *self.lines,
            *self.measured,
            *self.where,
            *(name for mark in self.published for name in mark),
        ]
