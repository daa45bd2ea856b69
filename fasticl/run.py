"""`Run`: a run folder, opened for reading."""

import os
import warnings
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fasticl.analysis import phases, tables
from fasticl.analysis.status import Status, read_status
from fasticl.errors import FolderError, SettingsError
from fasticl.settings import Setting, suggest
from fasticl.store.files import write_whole
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure
    from torch import nn


class Run:
    """The finished cells of a run folder, as they stand when first read. Tables and figures need no torch.

    `task` and `model` are needed only for a class that was passed in from Python, to load its models or test them.
    """

    def __init__(self, path: str | os.PathLike[str], *, task: type | None = None, model: type | None = None) -> None:
        self._folder = Folder(path)
        self._manifest = Manifest.read(self._folder.path)
        self._classes = {cls.__name__: cls for cls in (task, model) if cls is not None}
        self._seconds: dict[str, float] = {}  # where `train` spent its time

    def __repr__(self) -> str:
        return f"<Run {self.path}: {len(self._manifest.cells)} cells, {self.preset} preset>"

    @property
    def path(self) -> Path:
        return self._folder.path

    @property
    def preset(self) -> str:
        return self._manifest.preset

    @property
    def axes(self) -> list[str]:
        """The settings that tell cells apart. Every table starts with these columns."""
        return list(self._manifest.axes)

    @cached_property
    def _gathered(self) -> tables.Gathered:
        gathered = tables.gather(self._folder, self._manifest)
        for message in gathered.damaged:
            warnings.warn(f"{message}; it is left out until train-grid trains it again.", stacklevel=2)
        return gathered

    @property
    def _diverged(self) -> list[dict[str, Any]]:
        return self._gathered.diverged

    def _threshold(self, threshold: float | None) -> float:
        if threshold is None:
            return float(self._manifest.task["threshold"])
        self._need_phases()
        return float(Setting("threshold", "real", 0.01, low=0, open_low=True).one(threshold))

    def _nothing_finished(self) -> FolderError:
        return FolderError(f"No cell of {self.path} is finished yet. `fasticl status` shows how far it is.")

    def _need_phases(self) -> None:
        if not self._manifest.task["phases"]:
            raise SettingsError(f"Task {self._manifest.task['name']} has no rule for phases, and so no threshold.")

    def results(self) -> pd.DataFrame:
        """results.csv: a row for each cell and test condition."""
        return self.table("results")

    def phases(self, threshold: float | None = None) -> pd.DataFrame:
        """phases.csv, under the task's threshold or another."""
        self._need_phases()
        return phases.phase_table(self._gathered.scores, self.axes, self._manifest.task, self._threshold(threshold))

    def boundary(self, threshold: float | None = None) -> pd.DataFrame:
        """boundary.csv: critical values with 95% intervals over seeds."""
        criteria = dict(self._manifest.task["criteria"])
        if "threshold" in criteria:
            criteria["threshold"] = criteria["threshold"][0], self._threshold(threshold)
        return phases.boundary_table(self._gathered.scores, self.axes, criteria)

    def table(self, name: str) -> pd.DataFrame:
        """By name: a table of the tests, 'scores', 'loss' (the training curves), or one that `evaluate` wrote."""
        derived = {
            "scores": self._gathered.scores.copy, "phases": self.phases, "boundary": self.boundary,
            "loss": lambda: tables.loss_table(self._folder, self._manifest),
        }  # fmt: skip
        if name in self._gathered.tables:
            return self._gathered.tables[name].copy()
        if name in derived:
            return derived[name]()  # type: ignore[operator]
        written = {path.stem: path for path in self.path.glob("*.csv")}
        if name not in written:
            raise FolderError(
                f"{self.path} has no table '{name}'. {suggest(name, {*self._gathered.tables, *derived, *written})}"
            )
        return pd.read_csv(written[name])

    def to_xarray(self) -> "xarray.Dataset":
        """The results, with a dimension for each axis and test condition."""
        task = self._manifest.task
        return self.results().set_index([*self.axes, *["step"] * task["by_step"], *task["keys"]]).to_xarray()

    def figures(self, threshold: float | None = None) -> "dict[str, Figure]":
        """By the name of their files. Nothing is written or shown."""
        from fasticl.figures import draw_all

        self._threshold(threshold)
        return draw_all(self, threshold)

    def plot(self, threshold: float | None = None) -> list[Path]:
        """Writes the tables and figures again."""
        self._threshold(threshold)
        if self._gathered.scores.empty:
            raise self._nothing_finished()
        return self._write_tables(threshold) + self._write_figures(threshold)

    def status(self) -> Status:
        """As it is now, also while another process trains."""
        return read_status(self._folder)

    def model(self, step: int | None = None, **where: Any) -> "nn.Module":
        """The one cell that `where` picks, as in `run.model(phi=90, n=64)`; with `step`, its snapshot of that step."""
        from fasticl.analysis.stored import load_module

        return load_module(self, step, where)

    def export(self, file: str | os.PathLike[str], step: int | None = None, **where: Any) -> Path:
        """Writes one cell's weights as safetensors, under the names in `model(...).state_dict()`."""
        from fasticl.analysis.stored import export_weights

        return export_weights(self, Path(file), step, where)

    def evaluate(
        self,
        *,
        name: str = "eval",
        prompts: int | None = None,
        baselines: bool = True,
        backend: str = "auto",
        **questions: Any,
    ) -> pd.DataFrame:
        """Asks every stored model new questions, and writes the table and its figure. See `fasticl eval --help`."""
        from fasticl.analysis.evaluate import evaluate

        return evaluate(self, name, prompts, baselines, backend, questions)

    def report(self) -> Path:
        """Writes report.html, one page that needs no other file."""
        from fasticl.figures.report import write_report

        return write_report(self)

    def _write_table(self, name: str, frame: pd.DataFrame) -> Path:
        path = self.path / f"{name}.csv"
        write_whole(path, frame.to_csv(index=False, float_format="%.10g", lineterminator="\n"))
        return path

    def _write_tables(self, threshold: float | None = None) -> list[Path]:
        frames, task = dict(self._gathered.tables), self._manifest.task
        if task["phases"]:
            frames["phases"] = self.phases(threshold)
        if task["criteria"]:
            frames["boundary"] = self.boundary(threshold)
        if self._diverged:
            frames["diverged"] = pd.DataFrame(self._diverged, columns=[*self.axes, "step"])
        return [self._write_table(name, frame) for name, frame in frames.items()]

    def _write_figures(self, threshold: float | None = None) -> list[Path]:
        from fasticl.figures import save

        return [path for name, figure in self.figures(threshold).items() for path in save(figure, self.path / name)]
