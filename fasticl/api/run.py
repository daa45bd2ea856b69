"""Defines `Run`, the public interface to a run folder. Its methods delegate to `fasticl.runs` and `fasticl.results`."""

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec
import pandas as pd

from fasticl.grid.grid import Grid
from fasticl.process import in_float32
from fasticl.results.results import Results
from fasticl.results.select import matching
from fasticl.runs import edit, merge, remove, stored_cells
from fasticl.runs.options import TrainOptions, eval_options
from fasticl.runs.publish import publish, publish_evaluation
from fasticl.runs.view_options import onsets_for, view_for_plot
from fasticl.settings.setting import Setting, as_list
from fasticl.store.code import FolderCode
from fasticl.store.evaluations import table_name
from fasticl.store.files import ReadOnlyError, delete
from fasticl.store.folder import Folder
from fasticl.store.status import Status, read_status
from fasticl.training.heartbeat import heartbeat

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure
    from torch import Tensor, nn

    from fasticl.tasks.evaluation import Trace
    from fasticl.tasks.prompts import Prompts


class Run:
    """A run folder, from which you can read tables, draw figures, and load or evaluate the trained models.

    `fasticl.train` returns a `Run`, and `Run(path)` opens a folder that was trained earlier. The cells are read once,
    when they are first needed. To see cells that another process has finished since then, open the folder again.
    Reading tables and drawing charts does not import PyTorch.

    A folder that was trained with a user-defined task or model contains a copy of that code. It is run only to load or
    evaluate a model or to draw prompts, and only if you have trained with exactly the same files or approved them with
    `trust`. You can also supply the code yourself, as `task` or `model`.

    Args:
        path: The run folder.
        task: The folder's user-defined task, as a class or as `"file.py:Name"`, to use instead of the folder's copy.
        model: The same for a user-defined model, or a list of several.
        trust: Whether to run the folder's copy of user-defined code. This also approves those files for later use, so
            read them first.

    Attributes:
        path: The run folder, as a `pathlib.Path`.
        preset: The name of the preset that the folder was trained with.
        axes: The names of the columns that distinguish the cells. Every table of cells starts with them.

    Raises:
        RunFolderError: If `path` is not a run folder, or cannot be read.

    Example:
        >>> grid = fasticl.Grid(phi=[60, 120], seeds=2, steps=20, preset="laptop")
        >>> _ = fasticl.train(grid, "demo", draw=False, quiet=True)
        >>> run = fasticl.Run("demo")
        >>> run
        <Run demo: 4 cells, laptop preset>
        >>> run.results().query("delta == 175")[["phi", "seed", "mse"]].shape
        (4, 3)
        >>> run.phases()["phi"].tolist()  # one row for each configuration
        [60.0, 120.0]
    """

    def __init__(
        self, path: str | os.PathLike[str], *, task: Any = None, model: Any = None, trust: bool = False
    ) -> None:
        named = [("task", task)] if task else []
        named += [("model", one) for one in (as_list(model) if model else ())]
        self.data, self.code = Results(Folder(path)), FolderCode(Folder(path), named, trust)
        self.seconds: dict[str, float] = {}  # the time that `train` spent in each stage
        self.written: list[Path] = []  # the files that the last `evaluate` wrote

    def __repr__(self) -> str:
        return f"<Run {self.path}: {len(self.data.cell_ids)} cells, {self.preset} preset>"

    @property
    def path(self) -> Path:
        """The run folder."""
        return self.data.folder.path

    @property
    def preset(self) -> str:
        """The name of the preset that the folder was trained with."""
        return self.data.manifest.preset

    @property
    def axes(self) -> list[str]:
        """The names of the columns that distinguish the cells. Every table of cells starts with them."""
        return list(self.data.all_cells.axes)

    def results(self) -> pd.DataFrame:
        """Returns the results of the evaluation at the end of training, as in `results.csv`.

        Returns:
            A table with one row for each cell and evaluation condition.
        """
        return self.table("results")

    def phases(self, threshold: float | None = None) -> pd.DataFrame:
        """Returns the phase of each configuration, as in `phases.csv`.

        Args:
            threshold: The level that separates the phases. By default it is the task's own.

        Returns:
            A table with one row for each configuration, which gives its phase and its scores, averaged over seeds.

        Raises:
            SettingsError: If the task defines no phases, or the threshold is not positive.
        """
        return self.data.at_threshold(threshold).phases().frame

    def boundary(self, threshold: float | None = None) -> pd.DataFrame:
        """Returns the values at which the criteria start or stop being met, as in `boundary.csv`.

        To change the criteria or the axis that is searched, call `plot` first.

        Args:
            threshold: The level that separates the phases. By default it is the task's own.

        Returns:
            A table with one row for each criterion and each line of configurations along an axis. The column `critical`
            is the median of the seeds' crossings, and `low` and `high` are a 95% interval for it, which needs at least
            six seeds.

        Raises:
            SettingsError: If a criterion names an unknown score, or if the threshold is not positive or is given for a
                task without phases.
        """
        return self.data.at_threshold(threshold).boundary().frame

    def onsets(self, criteria: Any = None) -> pd.DataFrame:
        """Returns the training step at which each cell met each criterion, as in `onsets.csv`. It changes no file.

        Args:
            criteria: Scores and their levels, such as `"test_accuracy=0.9"`, a list of such strings, or a dictionary
                from scores to levels. The default is the folder's criteria.

        Returns:
            A table with one row for each finished cell and criterion. `first` is the first evaluated step at which the
            criterion was met, and is NaN if it never was. `critical` is the step from which it stayed met, interpolated
            between two evaluations, and `met` says on which side of that step.

        Raises:
            SettingsError: If a criterion is invalid or names an unknown score, if there is no criterion, or if the
                cells were evaluated only once.

        Example:
            >>> grid = fasticl.Grid(seeds=2, steps=20, evals=4, preset="laptop")
            >>> run = fasticl.train(grid, "demo", draw=False, quiet=True)
            >>> run.onsets({"loss_id": 1e-6})[["seed", "first", "met"]]
               seed  first      met
            0     0    NaN  nowhere
            1     1    NaN  nowhere
        """
        return onsets_for(self.data, criteria).frame

    def table(self, name: str) -> pd.DataFrame:
        """Returns one of the folder's tables by name.

        Args:
            name: The table's name, such as `"cells"`, `"scores"`, `"positions"`, `"training"`, `"loss"` or
                `"full-loss"`. The table of an evaluation is `"eval"` or `"eval-NAME"`. `"under-way"` has the
                evaluations so far of the cells that are still training, and is read anew at each call.

        Returns:
            The table, which has the same columns as `NAME.csv` if the folder has that file.

        Raises:
            RunFolderError: If the folder has no table of that name.
            SettingsError: If the table needs phases or a score that the task does not have.
        """
        return self.data.table(name).frame

    def to_xarray(self) -> "xarray.Dataset":
        """Returns the table of `results` as an xarray dataset.

        Returns:
            A dataset with one dimension for each axis of the grid and one for the evaluation conditions. The table's
            other columns are its variables.
        """
        table = self.data.table("results")
        return table.frame.set_index(table.keys).to_xarray()

    def figures(self, threshold: float | None = None) -> "dict[str, Figure]":
        """Draws all of the folder's figures, without writing or showing them.

        Args:
            threshold: The level that separates the phases. By default it is the task's own.

        Returns:
            The matplotlib figures, by their file names without the extension, such as `"phase-diagram"`.

        Raises:
            SettingsError: If a criterion names an unknown score, or if the threshold is not positive or is given for a
                task without phases.
        """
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
        """Writes all of the folder's tables and figures again, without training.

        The folder remembers `along`, `criterion` and `best_of` for later calls and commands. Pass `"none"` to reset one
        of them.

        Args:
            threshold: The level that separates the phases. By default it is the task's own.
            along: The numeric axis along which to find boundaries, or a list of several. `"step"` finds the training
                step at which a criterion is met.
            criterion: A score and the level that defines a boundary, such as `"loss_ood=0.1"`. Separate several with
                commas.
            best_of: A swept setting, such as `"lr"`. For each combination of the other settings, the tables and figures
                then show only the value with the lowest training loss.

        Returns:
            The paths of the tables and figures.

        Raises:
            SettingsError: If an argument is invalid, or names an axis or a score that the folder does not have.
            RunFolderError: If no cell is finished, or the folder cannot be written.
        """
        self.data, paths = publish(
            self.data.folder,
            lambda results: view_for_plot(results, threshold, along=along, criterion=criterion, best_of=best_of),
        )
        return paths

    def chart(self, x: str, y: Any, *, name: str = "chart", **keys: Any) -> "Figure":
        """Draws a line chart or a heat map of any table, and writes it to the folder as `NAME.png` and `NAME.pdf`.

        A chart averages over seeds and nothing else. Any other key column that varies gets one panel for each value,
        unless you assign it to `lines` or narrow it with `where`. The folder remembers the chart by its name, and
        redraws it whenever cells are added or removed.

        Args:
            x: The column on the horizontal axis.
            y: The column on the vertical axis, or a list of several.
            name: The name of the files. A chart replaces an earlier one of the same name.
            **keys: Any other key of a recipe's `[[figure]]` section. These are the usual ones:

                - `table` is the table to draw. The default is `"results"`.
                - `where` is a dictionary of column values that selects the rows.
                - `lines` and `panels` name columns whose values each get a line or a panel.
                - `colour` names a column to draw as a heat map over `x` and `y`.
                - `each_seed=True` draws every seed instead of the mean.
                - `log_x`, `log_y`, `x_label`, `y_label` and `title` set the axes' scales and the labels.
                - `size` is the width and the height in inches, such as `(3.5, 2.5)`.

        Returns:
            The matplotlib figure, which you can edit and save elsewhere.

        Raises:
            SettingsError: If a key or a column is unknown, or the chart would have too many lines or panels to be
                legible.
            RunFolderError: If no cell is finished, the table does not exist, or the folder cannot be written.

        Example:
            >>> grid = fasticl.Grid(phi=[60, 120], steps=20, preset="laptop")
            >>> run = fasticl.train(grid, "demo", draw=False, quiet=True)
            >>> figure = run.chart("delta", "mse", lines="phi", name="by-angle")
            >>> (run.path / "by-angle.pdf").exists()
            True
            >>> figure.savefig("by-angle.svg")
        """
        from fasticl.figures.chart import Chart
        from fasticl.recipes.reading import build
        from fasticl.runs.charts import add_chart, chart_keys

        self.data, figure = add_chart(self.data.folder, build(Chart, chart_keys(name, x, y, keys), "chart"))
        if self.data.view.report:
            self.report()
        return figure

    def report(self) -> Path:
        """Writes `report.html`, a self-contained page with the folder's figures, curves and settings.

        Once a folder has a report, fasticl keeps it up to date.

        Returns:
            The path of the page.

        Raises:
            RunFolderError: If no cell is finished, or the folder cannot be written.
        """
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
        quiet: bool = False,
        **options: Any,
    ) -> pd.DataFrame:
        """Evaluates every trained model under new conditions, without training it again.

        This is the Python form of `fasticl eval`. It writes a table and a figure to the folder, and stores the options,
        so that cells that you add later are evaluated too. If the folder is read-only, it warns and still returns the
        table. If it is interrupted, the same call evaluates only the remaining models.

        Args:
            name: The evaluation's name, which makes its table `eval-NAME.csv`. By default the table is named after the
                probe, or is `eval.csv` if there is no probe. An evaluation replaces an earlier one of the same name.
            prompts: The number of test prompts for each evaluation condition. By default it is the cell's
                `test_prompts`.
            baselines: Which baselines of a regression task to compute. Pass `True` for all that apply, `False` for
                none, or a list with any of `"least_squares"`, `"ridge"`, `"dmmse"`, `"bayes"` and `"in_cap_bound"`.
            backend: The backend that runs the models, as for `train`.
            quiet: Whether to suppress the progress messages of a long evaluation.
            **options: What to evaluate. With none of these, the final weights are evaluated under the same conditions
                as at the end of training.

                - `where` is a dictionary of settings that selects the cells to evaluate, such as `{"model": "lstm"}`.
                - `set` is a dictionary of task settings to replace, such as `{"length": [16, 32]}`. Every combination
                  of the values is evaluated.
                - `step` selects snapshots. It is a list of steps, `"log:K"` or `"all"`.
                - `probe` names a measurement inside the models. It is `"heads"`, `"linear"`, or NAME for the task's
                  method `probe_NAME`.
                - `ablate` names attention heads whose output is set to zero, such as `"L1H0"`, `"L0H0+L1H1"` or
                  `"each"`.
                - The built-in regression tasks also take `delta`, `band_width`, `tasks`, `arc`, `radius`, `noise_var`,
                  `pole_only` and `context`. Each of them can be swept.

        Returns:
            A table with one row for each cell and evaluation condition, and for each step, ablation or head where those
            apply.

        Raises:
            SettingsError: If an option is invalid, or does not apply to this task or these models.
            RunFolderError: If no cell is finished, or the folder's user-defined code is not trusted or has changed.
            UserCodeError: If a user-defined task or model fails.

        Example:
            >>> grid = fasticl.Grid(phi=[60, 120], steps=20, preset="laptop")
            >>> run = fasticl.train(grid, "demo", draw=False, quiet=True)
            >>> table = run.evaluate(delta=[0, 175], prompts=16, baselines=["ridge"], name="far")
            >>> table[["phi", "delta", "mse", "mse_ridge"]].shape  # two cells, at two angles each
            (4, 4)
            >>> (run.path / "eval-far.csv").exists()
            True
        """
        from fasticl.evaluation.stored_models import evaluate_folder
        from fasticl.training.progress import ConsoleLogger

        options, folder = eval_options(name, prompts, baselines, **options), self.data.folder
        name, results = table_name(options["name"]), Results(folder)
        results.require_cells(to_evaluate=True)
        matching(results.all_cells.frame.loc[list(results.done.values())], options.get("where", {}))
        with heartbeat("Evaluating the stored models", quiet):
            backend, logger = TrainOptions(backend=backend).backend, ConsoleLogger(quiet)
            evaluation = evaluate_folder(results, self.code, name, options, list(results.done), backend, logger)
        try:
            self.data, self.written = publish_evaluation(folder, name, evaluation)
            delete(folder.partial_evaluation(name))
        except ReadOnlyError as error:
            warnings.warn(f"The evaluation results are not saved. {error}", stacklevel=2)
        return results.evaluation_table_makers(name, evaluation)[name]().frame

    def remove_evaluation(self, name: str = "eval") -> None:
        """Deletes the results of one call of `evaluate`, with their tables and figures. The models are kept.

        Args:
            name: The name that was given to `evaluate`, or the name of its table.

        Raises:
            SettingsError: If the folder has no evaluation of that name.
            RunFolderError: If the folder cannot be written.
        """
        self.data = edit.remove_evaluation(self.data.folder, name)

    def continued(self, where: dict[str, Any] | None = None, keep_optimiser: bool = False, **settings: Any) -> Grid:
        """Returns a grid of new cells that warm-start from this folder's trained models.

        Each new cell starts from the weights and the settings of one stored cell. Pass the grid to `train`, with
        another folder as `out`.

        Args:
            where: The settings that select the stored cells to start from, such as `{"phi": 60}`. By default all are
                used.
            keep_optimiser: Whether to start from the stored optimiser state too. The stored cells must have been
                trained with `keep_optimiser=True`.
            **settings: Settings that replace the stored ones, which can be swept as in `Grid`. `steps` counts only the
                new steps. If the selected cells still differ in a setting, then giving that setting selects among them
                instead. To change such a setting, first narrow it to one value with `where`.

        Returns:
            The grid of new cells.

        Raises:
            SettingsError: If no cell matches, or a setting would change the task, the preset or the shapes of the
                model's parameters.
            RunFolderError: If a selected cell is not finished or has no optimiser state to keep, or if the folder's
                user-defined code is not trusted or has changed.
        """
        from fasticl.runs.warm_start import ContinuedGrid

        return ContinuedGrid(self.data, self.code, where or {}, keep_optimiser, settings)

    def remove(self, *, dry_run: bool = False, **where: Any) -> int:
        """Removes cells from the folder's tables and figures.

        The cells' files stay in the folder until you call `purge`, so `restore` can undo the removal.

        Args:
            dry_run: Whether only to count the matching cells, and remove none.
            **where: The settings that select the cells, such as `lr=0.1`. A value can also be a list or a range.

        Returns:
            The number of cells that were removed, or that would be removed. It is 0 if they had already been removed.

        Raises:
            SettingsError: If `where` selects no cell, or all of them.
            RunFolderError: If the folder is in use or cannot be written.
        """
        if dry_run:
            return len(remove.cells_to_remove(self.data.folder, where))
        return self._edit_cells(lambda folder: remove.remove(folder, where))

    def restore(self) -> int:
        """Undoes the last `remove`. Call it again to undo the one before that.

        If you have trained a removed cell again, the new cell is kept and the old one stays removed.

        Returns:
            The number of cells that were restored.

        Raises:
            SettingsError: If there is no cell to restore.
            RunFolderError: If the folder is in use or cannot be written.
        """
        return self._edit_cells(remove.restore)

    def purge(self) -> int:
        """Deletes the files of all removed cells. This cannot be undone.

        Returns:
            The number of cells that were deleted.

        Raises:
            RunFolderError: If the folder is in use or cannot be written.
        """
        return self._edit_cells(remove.purge)

    def merge(self, other: str | os.PathLike[str]) -> int:
        """Copies the cells of another run folder into this one, with their snapshots and evaluation results.

        If both folders have the same cell, the copy whose training has gone further is kept.

        Args:
            other: The run folder to copy from. It is not changed.

        Returns:
            The number of cells that were copied.

        Raises:
            RunFolderError: If the folders differ in their task, preset or user-defined code, or if this folder is in
                use or cannot be written.
        """
        return self._edit_cells(lambda folder: merge.merge(folder, Folder(other)))

    def _edit_cells(self, change: Callable[[Folder], int]) -> int:
        self.data, count = edit.edit_cells(self.data.folder, self.code, change)
        return count

    def status(self) -> Status:
        """Reads the folder's current progress, which also works while another process trains in it.

        Returns:
            An object that prints as the output of `fasticl status`. It counts the cells in each state, gives the step
            and the losses of those under way, names any that have diverged or are damaged, and gives the time left if
            training is running.

        Raises:
            RunFolderError: If the folder cannot be read.
        """
        return read_status(self.data.folder)

    def model(self, step: int | None = None, **where: Any) -> "nn.Module":
        """Loads one cell's trained model.

        Args:
            step: The training step of a snapshot. By default the final weights are used.
            **where: The settings that select one cell, such as `phi=90, seed=0`. Give a value for each setting in which
                the folder's cells differ.

        Returns:
            An ordinary `torch.nn.Module`, on the CPU and in eval mode. It takes the `inputs` of a batch of prompts, and
            returns a tensor of shape [prompts, tokens, outputs], beside its penalty if it has one.

        Raises:
            SettingsError: If `where` does not select exactly one cell.
            RunFolderError: If the cell or the snapshot is not stored, or the folder's user-defined code is not trusted
                or has changed.

        Example:
            >>> grid = fasticl.Grid(phi=[60, 120], steps=20, preset="laptop")
            >>> run = fasticl.train(grid, "demo", draw=False, quiet=True)
            >>> model = run.model(phi=120)
            >>> prompts = run.prompts(4, phi=120)
            >>> model(prompts.inputs).shape
            torch.Size([4, ..., 1])
        """
        return stored_cells.load_module(self.data, self.code, stored_cells.pick(self.data, where), step)

    def prompts(self, count: int = 8, test: str | float | None = None, **where: Any) -> "Prompts":
        """Draws test prompts from one cell's training distribution, or from one of its evaluation conditions.

        The prompts use the random numbers of evaluation, not those of training, and are the same on every call.

        Args:
            count: The number of prompts. A set of `Task.datasets` gives no more than it has.
            test: The name of an evaluation condition, as in the table of results. The prompts are then the first ones
                that the cell was evaluated on in that condition.
            **where: The settings that select one cell, as for `model`.

        Returns:
            A batch of prompts, whose `inputs` you can pass to the cell's model or to `trace`.

        Raises:
            SettingsError: If `where` does not select exactly one cell, `count` is not between 1 and 1,048,576, or the
                task has no such `test`.
            RunFolderError: If the folder's user-defined code is not trusted or has changed.
        """
        count = Setting("count", "count", 8, low=1, high=2**20).one(count)
        return stored_cells.draw_prompts(self.data, self.code, stored_cells.pick(self.data, where), count, test)

    @in_float32()
    def trace(self, inputs: "Tensor", step: int | None = None, **where: Any) -> "Trace":
        """Runs one cell's model on some inputs, and records its hidden states and attention maps.

        Args:
            inputs: A batch of inputs, such as `run.prompts(...).inputs`.
            step: The training step of a snapshot. By default the final weights are used.
            **where: The settings that select one cell, as for `model`.

        Returns:
            A trace of the forward pass, with the attributes `output`, `hidden` and `attention`.

        Raises:
            SettingsError: If `where` does not select exactly one cell.
            RunFolderError: If the cell or the snapshot is not stored, or the folder's user-defined code is not trusted
                or has changed.
        """
        from fasticl.inspection.tracing import trace_module

        return trace_module(self.model(step, **where).requires_grad_(False), inputs)

    def attention(self, step: int | None = None, **where: Any) -> "Figure":
        """Draws every attention head of one cell's model on one test prompt.

        The figure is also written to the folder, as `attention.png` and `attention.pdf`.

        Args:
            step: The training step of a snapshot. By default the final weights are used.
            **where: The settings that select one cell, as for `model`.

        Returns:
            The matplotlib figure.

        Raises:
            SettingsError: If `where` does not select exactly one cell, or the model has no softmax attention.
            RunFolderError: If the cell or the snapshot is not stored, or the folder's user-defined code is not trusted
                or has changed.
        """
        from fasticl.runs.charts import write_attention_maps

        cell_id = stored_cells.pick(self.data, where)
        return write_attention_maps(self.data, self.code, cell_id, lambda inputs: self.trace(inputs, step, **where))

    def export(self, file: str | os.PathLike[str], step: int | None = None, **where: Any) -> Path:
        """Writes one cell's weights to a safetensors file, for use without fasticl.

        The tensors have the same names as in the model's `state_dict()`. The file's metadata records the task, the step
        and the cell's settings.

        Args:
            file: The file to write. An existing file is overwritten only if it is an earlier export.
            step: The training step of a snapshot. By default the final weights are used.
            **where: The settings that select one cell, as for `model`.

        Returns:
            The path of the file.

        Raises:
            SettingsError: If `where` does not select exactly one cell.
            RunFolderError: If the cell or the snapshot is not stored, or if `file` is among a run folder's own files or
                would overwrite a file that is not an export.
        """
        return stored_cells.export_weights(self.data, stored_cells.pick(self.data, where), step, Path(file))
