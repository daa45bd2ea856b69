"""A run folder as tables: what figures, claims and `fasticl.Run` read."""

import hashlib
import warnings
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from fasticl.analysis import csv_text, phases, tables
from fasticl.analysis.select import select
from fasticl.errors import FolderError, SettingsError
from fasticl.settings import catalog
from fasticl.settings.setting import Setting, show, suggest
from fasticl.store.cellfile import MARKS
from fasticl.store.files import write_whole
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.store.view import View


class RunData:
    """The cells are read once, when first needed. `classes` has those of a user's that came from Python, by name.

    `view` replaces the folder's own, and `only` picks some of its cells.
    """

    def __init__(
        self, folder: Folder, classes: dict[str, type], view: View | None = None, only: Collection[str] | None = None
    ) -> None:
        self.folder, self.path, self.classes, self._only = folder, folder.path, classes, only
        self.manifest, self.view = Manifest.read(folder.path), view or View.read(folder.path)
        self.task, self.preset = self.manifest.task, self.manifest.preset
        self.axes = [axis for axis in self.manifest.axes if axis != self.view.best_of]

    @cached_property
    def _candidates(self) -> list[str]:
        return [cell_id for cell_id in tables.in_order(self.manifest) if self._only is None or cell_id in self._only]

    @cached_property
    def _tried(self) -> pd.DataFrame:
        return tables.tried_table(self.folder, self.manifest, self._candidates, self.view.best_of)

    @cached_property
    def cell_ids(self) -> list[str]:
        """Of the cells that the tables are about, in their order."""
        if self.view.best_of not in self.manifest.axes:
            return self._candidates
        beaten = set(self._tried.index[~self._tried["chosen"]])
        return [cell_id for cell_id in self._candidates if cell_id not in beaten]

    @cached_property
    def digest(self) -> str:
        """Changes when a cell is finished or lost, or the tests change."""
        finished = self.gathered.scores[self.manifest.axes].to_csv() + self.task.tested
        return hashlib.sha256(finished.encode()).hexdigest()[:16]

    @cached_property
    def gathered(self) -> tables.Gathered:
        gathered = tables.gather(self.folder, self.manifest, self.cell_ids)
        for message in gathered.damaged:
            warnings.warn(f"{message}; it is left out until train-grid trains it again.", stacklevel=2)
        return gathered

    def need_cells(self) -> None:
        if self.gathered.scores.empty:
            raise self.nothing_finished()
        if missing := self.gathered.unfinished:
            warnings.warn(
                f"{missing} of {len(self.cell_ids)} cells are not finished, so the tables and their intervals leave "
                "them out. Run train-grid again to finish them.",
                stacklevel=2,
            )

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

    @property
    def along(self) -> list[str]:
        """The axes of the boundaries."""
        return self.view.along or [axis for axis in catalog.BOUNDARY_AXES if axis in self.axes]

    def criteria(self, threshold: float | None = None) -> dict[str, tuple[str, float]]:
        criteria = dict(self.task.criteria)
        if "threshold" in criteria:
            criteria["threshold"] = criteria["threshold"][0], self.threshold(threshold)
        own = self.view.criterion
        return {own[0]: own} | {name: pair for name, pair in criteria.items() if name != own[0]} if own else criteria

    def boundary(self, threshold: float | None = None) -> pd.DataFrame:
        scores, history = self.gathered.scores, self.gathered.history
        if self.view.criterion and not scores.empty and (score := self.view.criterion[0]) not in scores:
            known = scores.columns.difference([*self.manifest.axes, *MARKS])
            raise SettingsError(f"There is no score '{score}'. {suggest(score, known)} Give it to `fasticl plot`.")
        table = phases.boundary_table(scores, self.axes, self.criteria(threshold), self.along, history)
        return self._with_variants(table)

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

    def divergence_advice(self) -> str:
        unclipped = any(not self.manifest.settings(cell_id)["clip"] for cell_id in self.cell_ids)
        return f"A lower --lr{', or --clip 1,' if unclipped else ''} may help."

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
            "loss": lambda: tables.loss_table(self.folder, self.manifest, self.cell_ids),
            **{own: table.copy for own, table in self.gathered.tables.items()},
        }
        if name in known:
            return known[name]()
        written = {path.stem: path for path in self.path.glob("*.csv")}
        if name not in written:
            raise FolderError(f"{self.path} has no table '{name}'. {suggest(name, {*known, *written})}")
        return self._own_rows(csv_text.read_csv(written[name]))

    def _own_rows(self, frame: pd.DataFrame) -> pd.DataFrame:
        """A file has the rows of all the folder's cells."""
        axes = [axis for axis in self.manifest.axes if axis in frame]
        if self._only is None or not axes:
            return frame

        def key(values: Iterable[Any]) -> tuple[str, ...]:
            return tuple("" if pd.isna(v) else f"{v:.9g}" if isinstance(v, int | float) else show(v) for v in values)

        wanted = {key(map(self.manifest.place(cell_id).get, axes)) for cell_id in self.cell_ids}
        return frame[[key(row) in wanted for row in frame[axes].astype(object).to_numpy()]]

    def write_table(self, name: str, frame: pd.DataFrame) -> Path:
        path = self.path / f"{name}.csv"
        write_whole(path, csv_text.to_csv(frame))
        return path

    def write_tables(self, threshold: float | None = None) -> list[Path]:
        frames = dict(self.gathered.tables)
        if self.task.phases:
            frames["phases"] = self.phases(threshold)
        if self.criteria() and self.along:
            frames["boundary"] = self.boundary(threshold)
            if frames["boundary"].empty and self.view.along:
                need = "--evals of 2 or more" if self.along == ["step"] else "two or more finished values"
                warnings.warn(f"boundary.csv has no rows: a boundary along {self.along[0]} needs {need}.", stacklevel=2)
        if self.view.best_of in self.manifest.axes:
            frames["tried"] = self._tried
        if self.gathered.diverged:
            frames["diverged"] = pd.DataFrame(self.gathered.diverged, columns=[*self.manifest.axes, "step"])
        if not self.gathered.unsettled.empty:
            frames["unsettled"] = self.gathered.unsettled[[*self.manifest.axes, *MARKS]]
        for name in {"boundary", "tried", "diverged", "unsettled", "training", "positions"} - frames.keys():
            with suppress(OSError):
                (self.path / f"{name}.csv").unlink()  # it is about cells that have gone
        return [self.write_table(name, frame) for name, frame in frames.items()]
