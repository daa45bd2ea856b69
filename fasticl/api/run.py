"""`Run`: a run folder, opened for reading."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from fasticl.analysis import editing, stored
from fasticl.analysis.run_data import RunData
from fasticl.analysis.status import Status, read_status
from fasticl.analysis.viewing import changed_view
from fasticl.api.options import Options, eval_options
from fasticl.api.outputs import answer, write_outputs
from fasticl.errors import SettingsError
from fasticl.grid.grid import Grid, listed
from fasticl.settings.setting import Setting
from fasticl.store.folder import Folder

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure
    from torch import Tensor, nn

    from fasticl.models.sequence import Trace
    from fasticl.tasks.prompts import Prompts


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
        return list(self.data.manifest.axes)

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

    def plot(
        self,
        threshold: float | None = None,
        *,
        along: Any = None,
        criterion: str | None = None,
        best_of: str | None = None,
    ) -> list[Path]:
        """Writes the tables and figures again. The last three are remembered, until they are given as 'none'."""
        data = self.data
        values = data.manifest.axis_values()
        view = changed_view(
            data.view, values, bool(data.task.criteria), along=along, criterion=criterion, best_of=best_of
        )
        view.threshold = None if threshold is None else data.threshold(threshold)
        self.data = RunData(data.folder, data.classes, view)
        self.data.need_cells()
        return write_outputs(self.data)

    def chart(self, x: str, y: Any, *, name: str = "chart", **keys: Any) -> "Figure":
        """Draws any table, and writes NAME.png and NAME.pdf. The other keys are those of a recipe's figure."""
        from fasticl.figures import Chart, draw_chart, save
        from fasticl.recipes.reading import build

        self.data.need_cells()
        shares = all(column.endswith("accuracy") for column in listed(y))
        keys = {"log_y": not shares} | {
            key: listed(v) if key in ("lines", "panels", "dashed") else v for key, v in keys.items()
        }
        figure = draw_chart(self.data, build(Chart, {"name": name, "x": x, "y": listed(y), **keys}, "chart"))
        save(figure, self.path / name)
        return figure

    def continued(self, where: dict[str, Any] | None = None, keep_optimiser: bool = False, **settings: Any) -> Grid:
        """The grid that goes on from these cells, or from those that `where` picks. Train it in another folder."""
        from fasticl.analysis.continuing import continued_grid

        return continued_grid(self.data, where or {}, keep_optimiser, settings)

    def remove(self, **where: Any) -> int:
        """Deletes the cells with these values, and returns how many."""
        return self._after(editing.remove_cells(self.data.folder, where))

    def merge(self, other: str | os.PathLike[str]) -> int:
        """Copies in another folder's cells, and returns how many. That folder is left as it is."""
        return self._after(editing.merge_into(self.data.folder, Folder(other)))

    def _after(self, count: int) -> int:
        self.data = RunData(self.data.folder, self.data.classes)
        write_outputs(self.data)
        return count

    def status(self) -> Status:
        """As it is now, also while another process trains."""
        return read_status(self.data.folder)

    def model(self, step: int | None = None, **where: Any) -> "nn.Module":
        """The one cell that `where` picks, as in `run.model(phi=90, n=64)`; with `step`, its snapshot of that step."""
        return stored.load_module(self.data, step, where)

    def prompts(self, count: int = 8, **where: Any) -> "Prompts":
        """Prompts like one cell's training ones, from the tests' random numbers."""
        from fasticl.tasks.random import Random
        from fasticl_kernels.philox import Stream

        count = Setting("count", "count", 8, low=1, high=2**20).one(count)
        (cell,) = stored.stored_cells(self.data, [stored.pick(self.data, where)]).values()
        return cell.task.draw(Random(cell["seed"], Stream.TEST, range(1), count))

    def trace(self, inputs: "Tensor", step: int | None = None, **where: Any) -> "Trace":
        """One cell's `output`, `hidden` states and maps of `attention` on these inputs."""
        from fasticl.models.sequence import trace_module

        return trace_module(self.model(step, **where).requires_grad_(False), inputs)

    def attention(self, step: int | None = None, **where: Any) -> "Figure":
        """Draws one cell's maps of attention on its first prompt, and writes attention.png and attention.pdf."""
        from fasticl.figures import save
        from fasticl.figures.attention import draw_attention

        inputs, place = self.prompts(1, **where).inputs, self.data.manifest.place(stored.pick(self.data, where))
        if not (maps := self.trace(inputs, step, **where).attention):
            raise SettingsError(
                "That cell's model has no softmax over tokens, and so no map of attention. Pick another."
            )
        tokens = None if inputs.is_floating_point() else inputs[0].tolist()
        figure = draw_attention(self.data, [layer[0].numpy() for layer in maps], place, tokens)
        save(figure, self.path / "attention")
        return figure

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
        return answer(self.data, eval_options(name, prompts, baselines, **questions), Options(backend=backend).backend)

    def report(self) -> Path:
        """Writes report.html, one page that needs no other file."""
        from fasticl.figures.report import write_report

        self.data.need_cells()
        return write_report(self.data)
