"""`Run`: a run folder, opened for reading."""

import os
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import pandas as pd

from fasticl.errors import SettingsError
from fasticl.grid.grid import Grid
from fasticl.process import in_float32, seeded
from fasticl.results.results import Results
from fasticl.runs import merge, remove, stored_cells
from fasticl.runs.options import TrainOptions, eval_options, to_json_value
from fasticl.runs.publish import publish, publish_evaluation
from fasticl.runs.view_options import changed_view
from fasticl.settings.setting import Setting, as_list, normalise_name, reject_unknown
from fasticl.store.code import FolderCode
from fasticl.store.evaluations import table_name
from fasticl.store.files import ReadOnlyError
from fasticl.store.folder import Folder
from fasticl.store.status import Status, read_status
from fasticl.store.view import View

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure
    from torch import Tensor, nn

    from fasticl.tasks.evaluation import Trace
    from fasticl.tasks.prompts import Prompts

_INCHES = Setting("size", "real", 1)


class Run:
    """The finished cells of a run folder, as they stand when first read. Tables and figures need no torch.

    A user's task or model is run only to test or load a model, and only if this user has trained with its very bytes,
    gives it as `task` or `model` (a class or 'file.py:Name'; `model` may be a list), or passes `trust`.
    """

    def __init__(
        self, path: str | os.PathLike[str], *, task: Any = None, model: Any = None, trust: bool = False
    ) -> None:
        named = [("task", task)] if task else []
        named += [("model", one) for one in (as_list(model) if model else ())]
        self.data, self.code = Results(Folder(path)), FolderCode(Folder(path), named, trust)
        self.seconds: dict[str, float] = {}  # where `train` spent its time
        self.written: list[Path] = []  # by `evaluate`

    def __repr__(self) -> str:
        return f"<Run {self.path}: {len(self.data.cell_ids)} cells, {self.preset} preset>"

    @property
    def path(self) -> Path:
        return self.data.folder.path

    @property
    def preset(self) -> str:
        return self.data.manifest.preset

    @property
    def axes(self) -> list[str]:
        """The columns that tell cells apart. Every table of cells starts with them."""
        return list(self.data.all_cells.axes)

    def results(self) -> pd.DataFrame:
        """results.csv: a row for each cell and test condition."""
        return self.table("results")

    def phases(self, threshold: float | None = None) -> pd.DataFrame:
        """phases.csv, under the task's threshold or another."""
        return self.data.at_threshold(threshold).phases().frame

    def boundary(self, threshold: float | None = None) -> pd.DataFrame:
        """boundary.csv: critical values with 95% intervals over seeds."""
        return self.data.at_threshold(threshold).boundary().frame

    def table(self, name: str) -> pd.DataFrame:
        """By name: 'cells', a table of the tests, 'scores', 'loss', 'full-loss', or one of `evaluate`."""
        return self.data.table(name).frame

    def to_xarray(self) -> "xarray.Dataset":
        """The results, with a dimension for each axis and test condition."""
        table = self.data.table("results")
        return table.frame.set_index(table.keys).to_xarray()

    def figures(self, threshold: float | None = None) -> "dict[str, Figure]":
        """By the name of their files. Nothing is written or shown."""
        from fasticl.figures.standard import draw_all

        return draw_all(self.data.at_threshold(threshold))

    def plot(
        self,
        threshold: float | None = None,
        *,
        along: Any = None,
        criterion: str | None = None,
        best_of: str | None = None,
    ) -> list[Path]:
        """Writes the tables and figures again. The last three are remembered, until they are given as 'none'."""

        def change(results: Results) -> View:
            cells, schema = results.all_cells, results.schema
            values = {axis: cells.frame[axis].unique().tolist() for axis in cells.axes}
            view, has_criteria = results.at_threshold(threshold).view, bool(schema.phases or schema.form.criteria)
            if criterion:  # it takes the place of a stored one that was misspelt
                view = view.with_criteria([old for old in view.criteria if old[0] in results.scores])
            return changed_view(view, values, has_criteria, along=along, criterion=criterion, best_of=best_of)

        self.data, paths = publish(self.data.folder, change)
        return paths

    def chart(self, x: str, y: Any, *, name: str = "chart", **keys: Any) -> "Figure":
        """Draws any table as NAME.png and NAME.pdf, which are then kept up to date. `keys` are a recipe's figure's."""
        from fasticl.figures.chart import Chart
        from fasticl.figures.panels import draw_chart
        from fasticl.figures.style import files_of
        from fasticl.recipes.reading import build

        keys |= {key: as_list(keys[key]) for key in keys.keys() & {"lines", "panels", "dashed"}}
        if isinstance(keys.get("size"), str):
            keys["size"] = [_INCHES.one(side) for side in re.split("[x×,]", normalise_name(keys["size"]))]
        keys.setdefault("log_y", not all(column.endswith("accuracy") for column in as_list(y)))
        chart, folder = (
            build(Chart, to_json_value({"name": name, "x": x, "y": as_list(y), **keys}), "chart"),
            self.data.folder,
        )
        with folder.outputs() as outputs:
            self.data = Results(folder)
            self.data.need_cells()
            figure = draw_chart(self.data, chart)
            charts = self.data.view.charts | {name: msgspec.to_builtins(chart)}
            folder.write_view(msgspec.structs.replace(self.data.view, charts=charts))
            outputs.write(files_of({name: figure}))
        if self.data.view.report:
            self.report()
        return figure

    def report(self) -> Path:
        """Writes report.html, one page that needs no other file."""
        self.data, paths = publish(
            self.data.folder, lambda results: msgspec.structs.replace(results.view, report=True), draw=False
        )
        return next(path for path in paths if path.suffix == ".html")

    def evaluate(
        self,
        *,
        name: str | None = None,
        prompts: int | None = None,
        baselines: bool | list[str] = True,
        backend: str = "auto",
        **questions: Any,
    ) -> pd.DataFrame:
        """Asks every stored model new questions, and writes the table and its figure. See `fasticl eval --help`."""
        from fasticl.evaluation.stored_models import evaluate_folder

        options, folder = eval_options(name, prompts, baselines, **questions), self.data.folder
        name, results = table_name(options["name"]), Results(folder)
        results.need_cells(to_ask=True)
        answers = evaluate_folder(
            results, self.code, options, list(results.done), TrainOptions(backend=backend).backend
        )
        try:
            self.data, self.written = publish_evaluation(folder, name, answers)
        except ReadOnlyError as error:
            warnings.warn(f"The answers are not kept. {error}", stacklevel=2)
        return results.evaluation_table_makers(name, answers)[name]().frame

    def remove_evaluation(self, name: str = "eval") -> None:
        """Deletes the results of one `evaluate`, with its tables and figures. The models stay."""
        folder, table = self.data.folder, name if name in self.data.folder.evaluations() else table_name(name)
        with folder.outputs() as outputs:
            reject_unknown([table], folder.evaluations(), f"{self.path} has no evaluation")
            outputs.withdraw()
            folder.delete_evaluation(table)
        self.data, _ = publish(folder)

    def continued(self, where: dict[str, Any] | None = None, keep_optimiser: bool = False, **settings: Any) -> Grid:
        """The grid that goes on from these cells, or from those that `where` picks. Train it in another folder."""
        from fasticl.runs.warm_start import ContinuedGrid

        return ContinuedGrid(self.data, self.code, where or {}, keep_optimiser, settings)

    def remove(self, *, dry_run: bool = False, **where: Any) -> int:
        """Takes the cells with these values out of the folder, and returns how many. `restore` undoes it."""
        if dry_run:
            return len(remove.cells_to_remove(self.data.folder, where))
        return self._edit(lambda folder: remove.remove(folder, where))

    def restore(self) -> int:
        """Brings back the cells of the last `remove`, and returns how many."""
        return self._edit(remove.restore)

    def purge(self) -> int:
        """Deletes the files of all removed cells for good, and returns how many cells that was."""
        return self._edit(remove.purge)

    def merge(self, other: str | os.PathLike[str]) -> int:
        """Copies in another folder's cells, and returns how many. That folder is left as it is."""
        return self._edit(lambda folder: merge.merge(folder, Folder(other)))

    def _edit(self, edit: Callable[[Folder], int]) -> int:
        folder = self.data.folder
        with folder.writing():
            count = edit(folder)
            if folder.evaluations() or folder.manifest().task_code:
                from fasticl.evaluation.stored_models import bring_up_to_date

                bring_up_to_date(folder, self.code)
            self.data, _ = publish(folder)
            if self.data.manifest.restoring:
                folder.change(self.data.manifest, stale=False)
        return count

    def status(self) -> Status:
        """As it is now, also while another process trains."""
        return read_status(self.data.folder)

    def model(self, step: int | None = None, **where: Any) -> "nn.Module":
        """The one cell that `where` picks, as in `run.model(phi=90, n=64)`; with `step`, its snapshot of that step."""
        return stored_cells.load_module(self.data, self.code, stored_cells.pick(self.data, where), step)

    def prompts(self, count: int = 8, **where: Any) -> "Prompts":
        """Prompts like one cell's training ones, from the tests' random numbers."""
        count = Setting("count", "count", 8, low=1, high=2**20).one(count)
        return stored_cells.draw_prompts(self.data, self.code, stored_cells.pick(self.data, where), count)

    @in_float32()
    def trace(self, inputs: "Tensor", step: int | None = None, **where: Any) -> "Trace":
        """One cell's `output`, `hidden` states and maps of `attention` on these inputs."""
        from fasticl.inspection.tracing import trace_module

        return trace_module(self.model(step, **where).requires_grad_(False), inputs)

    def attention(self, step: int | None = None, **where: Any) -> "Figure":
        """Draws one cell's maps of attention on its first prompt, and writes attention.png and attention.pdf."""
        from fasticl.figures.attention import draw_attention
        from fasticl.figures.style import files_of

        cell_id = stored_cells.pick(self.data, where)
        inputs = stored_cells.draw_prompts(self.data, self.code, cell_id, 1).inputs
        with seeded(0):  # for any dropout that stays on
            maps = self.trace(inputs, step, **where).attention
        if not maps:
            raise SettingsError(
                "That cell's model weighs its tokens with no softmax, and so has no map of attention. Pick another."
            )
        place = self.data.all_cells.frame.loc[self.data.cell_ids.index(cell_id), self.axes].to_dict()
        tokens = None if inputs.is_floating_point() else inputs[0].tolist()
        figure = draw_attention(self.data, [layer[0].numpy() for layer in maps], place, tokens)
        with self.data.folder.outputs() as outputs:
            outputs.write(files_of({"attention": figure}))
        return figure

    def export(self, file: str | os.PathLike[str], step: int | None = None, **where: Any) -> Path:
        """Writes one cell's weights as safetensors, under the names in `model(...).state_dict()`."""
        return stored_cells.export_weights(self.data, stored_cells.pick(self.data, where), step, Path(file))
