"""Trains grids in a run folder: registers their cells, trains and evaluates them, and writes the outputs."""

import importlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING

from fasticl.evaluation import reevaluate
from fasticl.grid.axes import DECIDED_BY
from fasticl.grid.cell import Cell
from fasticl.grid.grid import Grid
from fasticl.process import in_float32
from fasticl.runs.announce import announce
from fasticl.runs.estimate import estimate_grids
from fasticl.runs.options import TrainOptions, folder_for
from fasticl.runs.partial_outputs import PartialOutputs
from fasticl.runs.plan import variant_settings
from fasticl.runs.register import CellRegistry, check_task_and_preset, components_of, register_grids
from fasticl.runs.view_options import view_for
from fasticl.settings import catalog
from fasticl.settings.setting import format_duration
from fasticl.store.code import FolderCode, store_code
from fasticl.store.folder import Folder
from fasticl.store.manifest import StoredRecipe
from fasticl.training.executors import executor_for, steps_taken, train_unfinished
from fasticl.training.heartbeat import doing, heartbeat, log
from fasticl.training.progress import Progress, step_cost
from fasticl.training.worker import WorkerConfig

if TYPE_CHECKING:
    from fasticl.results.boundary import Criterion
    from fasticl.results.results import Results
    from fasticl.runs.refine import BoundarySearch

CopyCached = Callable[[Sequence[Cell], Folder], None]  # copies in those of the cells that another folder has trained
_LONG_RUN = 2e13  # in units of `step_cost`: about ten minutes on a laptop


class GridTraining:
    """One `train-grid` call. The constructor validates the options and logs what will run, and `run` trains."""

    @in_float32()
    def __init__(
        self, grids: Sequence[Grid], options: TrainOptions, quiet: bool, recipe: StoredRecipe | None = None
    ) -> None:
        self.grids, self.options, self.quiet, self.recipe = grids, options, quiet, recipe
        self.folder = folder_for(grids[0], options.out)
        if self.folder.is_run():  # before anything is compiled for the wrong experiment
            check_task_and_preset(self.folder, self.folder.manifest(), grids[0])
        self.code = FolderCode(self.folder, [(part.role, part) for part in components_of(grids)], options.trust)
        self.execute = executor_for(options.executor, options.workers, options.slurm or {}, options.tensorboard)
        self.partial_outputs = PartialOutputs(self.folder, partial(log, quiet=quiet))
        self.needs_outputs = False  # whether it has registered or trained cells since it last wrote the outputs
        self.progress = Progress(
            self.folder, quiet, _import_output_modules, self.partial_outputs.write_if_due, options.executor == "local"
        )
        self.view, self.axes = view_for(self.folder, grids, options)
        if options.refine:
            self._searches([grid.cells for grid in grids])  # only to validate the options
        with heartbeat("Checking and compiling the models", quiet):
            self.environment = announce(grids, options, self.progress.log)

    def _warn_if_long(self) -> None:
        """Logs the expected duration of a long local run."""
        is_long = sum(step_cost(cell) * cell["steps"] for grid in self.grids for cell in grid.cells) > _LONG_RUN
        is_shown = self.options.executor == "local" and not self.quiet
        if is_long and is_shown and (cost := estimate_grids(self.grids, self.options, self.progress)).cells:
            self.progress.log(f"This will take about {format_duration(cost.seconds)}. Ctrl-C loses nothing.")

    def _searches(self, cells: list[tuple[Cell, ...]]) -> "list[BoundarySearch]":
        """Returns the boundary search of --refine for each grid, given each grid's coarse cells."""
        from fasticl.runs.refine import BoundarySearch

        default_axes = [axis for axis in catalog.BOUNDARY_AXES if axis in self.grids[0].task.settings]
        axis = next(iter([*self.view.along, *default_axes, *catalog.BOUNDARY_AXES]))
        limits = self.options.resolution, self.options.budget
        return [
            BoundarySearch(coarse, grid.follows, axis, self.view.best_of, *limits)
            for grid, coarse in zip(self.grids, cells)
        ]

    @in_float32()
    def run(self, draw: bool) -> "Results":
        """Trains the cells, writes the outputs, and returns the folder's results. It can be called only once."""
        self.partial_outputs.draw = draw
        with heartbeat("Preparing the run folder", self.quiet):
            self._warn_if_long()
            return self._train_and_write(draw)

    def _train_and_write(self, draw: bool) -> "Results":
        with self.folder.writing():
            cells = self._register()
            with writing_outputs_if_interrupted(lambda: [self]):
                if not self.options.refine:
                    self._train_cells([cell for group in cells for cell in group])
                elif not all([search.run(self._train_and_score) for search in self._searches(cells)]):
                    self.progress.log(
                        f"The budget of {self.options.budget} cells ran out before every boundary was refined."
                    )
                self._run_stored_evaluations()
            del self.manifest, self.registry, self.grids, cells  # a large grid needs their memory for its tables
            return self.write_results(draw)

    @in_float32()
    def run_part(
        self, cells: Sequence[Cell], planned: Iterable[str], copy_cached: CopyCached, seconds: float
    ) -> list[Cell]:
        """Trains `cells` for at most `seconds`, and returns the ones that are finished.

        `planned` has the ids of all the recipe's cells, including those that this call does not train. The caller
        writes the outputs, with `write_results` and `writing_outputs_if_interrupted`.
        """
        timer = threading.Timer(max(seconds, 0), self.progress.stop.set)
        with self.folder.writing():
            self._register(planned)
            timer.start()
            try:
                cells = self._train_cells(cells, copy_cached)
            finally:
                timer.cancel()
            self._run_stored_evaluations()
            unfinished = steps_taken(cells, self.folder, self.progress)
        return [cell for cell in cells if cell.id not in unfinished]

    def _register(self, planned: Iterable[str] = ()) -> list[tuple[Cell, ...]]:
        """Prepares the manifest and the workers' configuration, stores any user code, and returns each grid's cells."""
        manifest, cells = register_grids(self.folder, self.grids, self.code)
        deciding = {axis for grid in self.grids for name, _ in grid.corrected for axis in DECIDED_BY.get(name, ())}
        if self.options.refine and deciding.intersection(self.view.along[:1]):
            # The cells of one search may differ only along its axis, so use them as they were given.
            cells = [grid.cells_under(manifest.defaults, manifest.fits_short_runs) for grid in self.grids]
        manifest.add_commands([*grid.options(self.folder.path), *self.options.command_line()] for grid in self.grids)
        manifest.environment = self.environment
        if self.recipe:
            self.recipe.cells = list(planned)
            manifest.recipe, manifest.variants = self.recipe, variant_settings(self.recipe.variants, cells)
            manifest.figures = []
        self.manifest, self.registry = manifest, CellRegistry(self.folder, manifest)
        self.config = WorkerConfig(
            folder=self.folder.absolute(),
            backend=self.options.backend,
            precision=self.options.precision,
            checkpoint_seconds=self.options.checkpoint_every,
            tensorboard_axes=tuple(self.axes) if self.options.tensorboard else None,
            keep_optimiser=self.options.keep_optimiser,
            tests_version=manifest.tests_version,
        )
        for component in components_of(self.grids):
            store_code(self.folder, component)
        self.view_is_stored, self.needs_outputs = False, True
        return cells

    def _train_cells(self, cells: Sequence[Cell], copy_cached: CopyCached | None = None) -> list[Cell]:
        """Adds the cells to the manifest and trains them, and returns them with the ids that they have in the folder.

        Stored cells whose evaluation results are out of date are evaluated again first.
        """
        manifest = self.manifest
        cells = self.registry.add_cells(cells, self.options.precision)
        steps = steps_taken(cells, self.folder, self.progress)
        if self.recipe:
            self.recipe.cells = sorted({*self.recipe.cells, *(cell.id for cell in cells)})
        stale = reevaluate.cells_to_reevaluate(self.folder, manifest)
        to_evaluate = self.code.cells(manifest, stale) if stale else []
        view = None if self.view_is_stored or self.view == self.folder.view() else self.view
        # Partial outputs say that they lack cells, so they can stay while later rounds add more.
        is_outdated = bool(stale or view or (steps and not self.partial_outputs.are_written))
        self.folder.change(manifest, forgetting=steps, stale=is_outdated, view=view)
        self.view_is_stored = True
        if copy_cached is not None:
            copy_cached([cell for cell in cells if cell.id in steps], self.folder)
            steps = steps_taken(cells, self.folder, self.progress)
        if to_evaluate:
            self.progress.log(
                f"The evaluation code or test data of {manifest.task} may have changed, so its stored models are "
                "evaluated again."
            )
            with doing("Evaluating the stored models"):
                reevaluate.evaluate_again(
                    to_evaluate, self.folder, manifest.tests_version, self.config.backend, self.config.precision
                )
        train_unfinished(cells, steps, self.config, self.progress, self.execute)
        return cells

    def _train_and_score(self, cells: Sequence[Cell]) -> "tuple[Criterion, list[float | None]]":
        """Trains the cells of a boundary search, and returns the criterion and each cell's score."""
        from fasticl.results.results import Results

        cell_ids = [cell.id for cell in self._train_cells(cells)]
        results = Results(self.folder, self.view, set(cell_ids))
        results.require_scores()
        criterion = next(iter(results.criteria.values()))
        scores = results.scores.reindex(columns=[criterion.score])[criterion.score].rename(results.cell_ids.__getitem__)
        return criterion, [scores.get(cell_id) for cell_id in cell_ids]

    @doing("Evaluating the stored models")
    def _run_stored_evaluations(self) -> None:
        """Stores the recipe's evaluations, and runs each of the folder's evaluations on the cells that lack results."""
        from fasticl.evaluation import stored_models

        if self.recipe:
            stored_models.set_recipe_evaluations(self.folder, self.recipe.name, self.recipe.evals)
        stored_models.evaluate_missing(self.folder, self.code, self.options.backend, self.progress)

    @in_float32()
    def write_results(self, draw: bool) -> "Results":
        """Writes the tables and figures, logs any advice about them, and returns the folder's results."""
        from fasticl.results import advice
        from fasticl.runs.publish import publish

        began = time.perf_counter()
        self.needs_outputs = self.partial_outputs.are_written = False
        results, _ = publish(self.folder, draw=draw)
        lines = advice.convergence_advice(results) + advice.divergence_advice(results)
        if results.unfinished:
            lines.append(
                f"{results.unfinished} cells of earlier commands are not finished, and the tables leave them out."
            )
        if results.criteria and not results.along and len(results.cells.axes) > 1:
            lines.append("Pass --along AXIS to write boundary.csv and draw the boundary on the diagram.")
        for line in lines:
            self.progress.log(line)
        self.seconds = self.progress.seconds | {"tables and figures": time.perf_counter() - began}
        return results


@contextmanager
def writing_outputs_if_interrupted(trainings: Callable[[], Sequence[GridTraining]]) -> Iterator[None]:
    """On Ctrl-C, writes the outputs of the cells that these trainings have finished, and then re-raises the interrupt.

    After a second Ctrl-C it writes nothing.
    """
    try:
        yield
    except KeyboardInterrupt:
        if not any(training.progress.interrupted_twice for training in trainings()):
            for training in trainings():
                if training.needs_outputs:
                    training.partial_outputs.write_after_interrupt()
        raise


def _import_output_modules() -> None:
    """Imports pandas and matplotlib ahead of their use. This takes over a second, so it runs while kernels compile."""
    for module in ("fasticl.runs.publish", "fasticl.figures.standard", "matplotlib.backends.backend_pdf"):
        importlib.import_module(module)
