"""`Run`: a run folder, opened for reading."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fasticl.analysis import stored
from fasticl.analysis.run_data import RunData
from fasticl.analysis.status import Status, read_status
from fasticl.api.options import Options, baseline_names
from fasticl.store.folder import Folder

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure
    from torch import nn


class Run:
    """The finished cells of a run folder, as they stand when first read. Tables and figures need no torch.

    `task` and `model` are needed only for a class that was passed in from Python, to load its models or test them.
    """

    def __init__(self, path: str | os.PathLike[str], *, task: type | None = None, model: type | None = None) -> None:
        self.data = RunData(Folder(path), {cls.__name__: cls for cls in (task, model) if cls is not None})
        self.seconds: dict[str, float] = {}  # where `train` spent its time

    def __repr__(self) -> str:
        return f"<Run {self.path}: {len(self.data.manifest.cells)} cells, {self.preset} preset>"

    @property
    def path(self) -> Path:
        return self.data.path

    @property
    def preset(self) -> str:
        return self.data.preset

    @property
    def axes(self) -> list[str]:
        """The settings that tell cells apart. Every table starts with these columns."""
        return list(self.data.axes)

    def results(self) -> pd.DataFrame:
        """results.csv: a row for each cell and test condition."""
        return self.table("results")

    def phases(self, threshold: float | None = None) -> pd.DataFrame:
        """phases.csv, under the task's threshold or another."""
        return self.data.phases(threshold)

    def boundary(self, threshold: float | None = None) -> pd.DataFrame:
        """boundary.csv: critical values with 95% intervals over seeds."""
        return self.data.boundary(threshold)

    def table(self, name: str) -> pd.DataFrame:
        """By name: a table of the tests, 'scores', 'loss' (the training curves), or one that `evaluate` wrote."""
        return self.data.table(name)

    def to_xarray(self) -> "xarray.Dataset":
        """The results, with a dimension for each axis and test condition."""
        return self.results().set_index(self.data.manifest.row_names).to_xarray()

    def figures(self, threshold: float | None = None) -> "dict[str, Figure]":
        """By the name of their files. Nothing is written or shown."""
        from fasticl.figures import draw_all

        self.data.threshold(threshold)
        return draw_all(self.data, threshold)

    def plot(self, threshold: float | None = None) -> list[Path]:
        """Writes the tables and figures again."""
        from fasticl.figures import save_all

        self.data.threshold(threshold)
        self.data.need_cells()
        return self.data.write_tables(threshold) + save_all(self.data, threshold)

    def status(self) -> Status:
        """As it is now, also while another process trains."""
        return read_status(self.data.folder)

    def model(self, step: int | None = None, **where: Any) -> "nn.Module":
        """The one cell that `where` picks, as in `run.model(phi=90, n=64)`; with `step`, its snapshot of that step."""
        return stored.load_module(self.data, step, where)

    def export(self, file: str | os.PathLike[str], step: int | None = None, **where: Any) -> Path:
        """Writes one cell's weights as safetensors, under the names in `model(...).state_dict()`."""
        return stored.export_weights(self.data, Path(file), step, where)

    def evaluate(
        self,
        *,
        name: str = "eval",
        prompts: int | None = None,
        baselines: bool | list[str] = True,
        backend: str = "auto",
        **questions: Any,
    ) -> pd.DataFrame:
        """Asks every stored model new questions, and writes the table and its figure. See `fasticl eval --help`."""
        from fasticl.analysis.evaluate import evaluate, table_names
        from fasticl.figures import answers_chart, draw_chart, save

        backend = Options(backend=backend).backend
        table, asked = evaluate(self.data, name, prompts, baseline_names(baselines), backend, questions)
        name, _ = table_names(name)
        save(draw_chart(self.data, answers_chart(name, table, asked)), self.path / name)
        return table

    def report(self) -> Path:
        """Writes report.html, one page that needs no other file."""
        from fasticl.figures.report import write_report

        return write_report(self.data)
