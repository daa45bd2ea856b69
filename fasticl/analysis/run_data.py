"""A run folder as tables: what figures, claims and `fasticl.Run` read."""

import warnings
from collections.abc import Callable, Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from fasticl.analysis import phases, tables
from fasticl.analysis.select import select
from fasticl.errors import FolderError, SettingsError
from fasticl.settings.setting import Setting, suggest
from fasticl.store.cellfile import MARKS
from fasticl.store.files import write_whole
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest


class RunData:
    """The cells are read once, when first needed. `classes` has those of a user's that came from Python, by name."""

    def __init__(self, folder: Folder, classes: dict[str, type]) -> None:
        self.folder, self.path, self.classes = folder, folder.path, classes
        self.manifest = Manifest.read(folder.path)
        self.task, self.axes, self.preset = self.manifest.task, self.manifest.axes, self.manifest.preset

    @cached_property
    def gathered(self) -> tables.Gathered:
        gathered = tables.gather(self.folder, self.manifest)
        for message in gathered.damaged:
            warnings.warn(f"{message}; it is left out until train-grid trains it again.", stacklevel=2)
        return gathered

    def need_cells(self) -> None:
        if self.gathered.scores.empty:
            raise self.nothing_finished()

    def nothing_finished(self) -> FolderError:
        return FolderError(f"No cell of {self.path} is finished yet. `fasticl status` shows how far it is.")

    def _need_phases(self) -> None:
        if not self.task.phases:
            raise SettingsError(f"Task {self.task.name} has no rule for phases, and so no threshold.")

    def threshold(self, given: float | None) -> float:
        if given is None:
            return self.task.threshold
        self._need_phases()
        return float(Setting("threshold", "real", 0.01, low=0, open_low=True).one(given))

    def phases(self, threshold: float | None = None) -> pd.DataFrame:
        self._need_phases()
        table = phases.phase_table(self.gathered.scores, self.axes, self.task, self.threshold(threshold))
        return self._with_variants(table)

    def boundary(self, threshold: float | None = None) -> pd.DataFrame:
        criteria = dict(self.task.criteria)
        if "threshold" in criteria:
            criteria["threshold"] = criteria["threshold"][0], self.threshold(threshold)
        return self._with_variants(phases.boundary_table(self.gathered.scores, self.axes, criteria))

    def advice(self) -> str:
        """One line on the models that have not settled, if there are any."""
        unsettled = self.gathered.unsettled
        if unsettled.empty:
            return ""
        words = "not yet using their context", "still learning fast"
        kinds = ", ".join(f"{count} {word}" for count, word in zip(unsettled[list(MARKS)].sum(), words) if count)
        random_head = any(model.base.get("first_head") == "random" for model in self.manifest.models.values())
        head = " or --first-head previous" if random_head and unsettled["no_context"].any() else ""
        return (
            f"{len(unsettled)} of {len(self.gathered.scores)} models have not settled ({kinds}; see unsettled.csv). "
            f"Try more --steps or a larger --batch{head}, with another --out."
        )

    def table(self, name: str) -> pd.DataFrame:
        return self._with_variants(self._table(name))

    @property
    def drawn_axes(self) -> list[str]:
        """The axes, with 'variant' in place of those that a recipe's variants change."""
        varied = {name for settings in self.manifest.variants.values() for name in settings}
        named = self.table("scores").get("variant")
        if named is None or named.isna().any():  # some cells are of no variant
            return self.axes
        return list(dict.fromkeys("variant" if axis in varied else axis for axis in self.axes))

    def _with_variants(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Where a recipe has variants, a last column names each row's."""
        for variant, settings in self.manifest.variants.items():
            if settings.keys() <= set(frame) and not frame.empty:
                frame.loc[select(frame, settings).index, "variant"] = variant
        return frame

    def rows(self, name: str, where: dict[str, Any], needed: Iterable[str] = ()) -> pd.DataFrame:
        """Those of a table that `where` picks. A setting that is not swept is there as a column too, if it is named."""
        frame, needed = self.table(name), [column for column in needed if column]
        fixed = {name: value for model in self.manifest.models.values() for name, value in model.base.items()}
        asked = {column: fixed[column] for column in (*where, *needed) if column in fixed and column not in frame}
        # Each model's own last step, since they may train for different times.
        if where.get("step") == "last" and "step" in frame:
            frame = frame[frame["step"] == frame.groupby(self.axes, dropna=False)["step"].transform("max")]
            where = {column: value for column, value in where.items() if column != "step"}
        return select(frame.assign(**asked), where, needed)

    def _table(self, name: str) -> pd.DataFrame:
        known: dict[str, Callable[[], pd.DataFrame]] = {
            "scores": self.gathered.scores.copy,
            "phases": self.phases,
            "boundary": self.boundary,
            "loss": lambda: tables.loss_table(self.folder, self.manifest),
            **{own: table.copy for own, table in self.gathered.tables.items()},
        }
        if name in known:
            return known[name]()
        written = {path.stem: path for path in self.path.glob("*.csv")}
        if name not in written:
            raise FolderError(f"{self.path} has no table '{name}'. {suggest(name, {*known, *written})}")
        return pd.read_csv(written[name])

    def write_table(self, name: str, frame: pd.DataFrame) -> Path:
        path = self.path / f"{name}.csv"
        write_whole(path, frame.to_csv(index=False, float_format="%.10g", lineterminator="\n"))
        return path

    def write_tables(self, threshold: float | None = None) -> list[Path]:
        frames = dict(self.gathered.tables)
        if self.task.phases:
            frames["phases"] = self.phases(threshold)
        if self.task.criteria:
            frames["boundary"] = self.boundary(threshold)
        if self.gathered.diverged:
            frames["diverged"] = pd.DataFrame(self.gathered.diverged, columns=[*self.axes, "step"])
        if not self.gathered.unsettled.empty:
            frames["unsettled"] = self.gathered.unsettled[[*self.axes, *MARKS]]
        return [self.write_table(name, frame) for name, frame in frames.items()]
