"""Presents a run folder as tables. Figures, claims and `fasticl.Run` all read a folder through `Results`."""

import copy
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import cached_property, partial
from typing import Any

import msgspec
import pandas as pd

from fasticl.errors import RunFolderError, SettingsError
from fasticl.results.best import choose_best
from fasticl.results.boundary import Criterion, boundary_table, onset_table
from fasticl.results.cells import Cells, cells_of
from fasticl.results.evaluation_tables import evaluation_table, has_nearest_table
from fasticl.results.gather import Gathered, evaluations_under_way, final_losses, gather, loss_curves
from fasticl.results.nearest import split_nearest
from fasticl.results.phases import phase_table
from fasticl.results.table import Table
from fasticl.settings import catalog
from fasticl.settings.schema import SKIPPED, TABLE_KEYS, distance_columns, free_name
from fasticl.settings.setting import Setting, as_list, suggest
from fasticl.store.cellfile import CONVERGENCE_FLAGS
from fasticl.store.evaluations import StoredEvaluation, nearest_name, table_name
from fasticl.store.folder import Folder
from fasticl.store.manifest import Manifest
from fasticl.store.state import FINISHED
from fasticl.store.view import View


class Results:
    """The tables of one run folder. The cells' files are read once, when they are first needed.

    `view` and `manifest` replace the stored ones, and `only` restricts the tables to the cells with those ids.
    """

    def __init__(
        self,
        folder: Folder,
        view: View | None = None,
        only: Collection[str] | None = None,
        manifest: Manifest | None = None,
    ) -> None:
        self.folder, self.manifest, self.view = folder, manifest or folder.manifest(), view or folder.view()
        self.schema = self.manifest.schema
        self.cell_ids = [cell_id for cell_id in self.manifest.cell_ids if only is None or cell_id in only]

    @cached_property
    def gathered(self) -> Gathered:
        gathered = gather(self.folder, self.manifest, self.cell_ids)
        for message in gathered.damaged:
            warnings.warn(f"{message}; its cell is left out until train-grid trains it again.", stacklevel=2)
        return gathered

    @cached_property
    def all_cells(self) -> Cells:
        """The table of all the cells, including those that --best-of leaves out."""
        return cells_of(self.manifest, self.cell_ids, self.gathered.facts)

    @property
    def best_of(self) -> str:
        """The setting that --best-of chooses, or "" if there is none or the cells do not vary in it."""
        return self.view.best_of if self.view.best_of in self.all_cells.axes else ""

    @cached_property
    def _final_losses(self) -> pd.Series:
        return final_losses(self.folder, self.cell_ids, self.manifest.tests_version)

    @cached_property
    def cells(self) -> Cells:
        """The cells that the tables describe. With --best-of, these are only the chosen ones."""
        if not self.best_of:
            return self.all_cells
        return self.all_cells.chosen(choose_best(self.all_cells, self._final_losses, self.best_of), self.best_of)

    def with_status(self, *statuses: str) -> pd.DataFrame:
        """Returns the rows of `gathered.facts` for those of `cells` that have one of these statuses."""
        facts = self.gathered.facts.loc[self.cells.frame.index]
        return facts[facts["status"].isin(statuses)]

    @property
    def finished(self) -> pd.Index:
        """The indices of all the cells that are done or have diverged."""
        return self.gathered.facts.index[self.gathered.facts["status"].isin(FINISHED)]

    @property
    def unfinished(self) -> int:
        """The number of cells that are neither done nor diverged."""
        return len(self.cell_ids) - len(self.finished)

    @property
    def convergence_flags(self) -> pd.DataFrame:
        """The convergence flags of each finished cell."""
        return self.with_status(*FINISHED)[list(CONVERGENCE_FLAGS)]

    @property
    def not_converged(self) -> pd.DataFrame:
        """The convergence flags of the cells that have at least one flag set."""
        return self.convergence_flags[self.convergence_flags.any(axis=1)]

    @property
    def _not_learned(self) -> pd.Series:
        """Whether each model has failed to learn, and so gets no phase however low its scores are.

        The flag `no_context` counts only for built-in tasks. A user-defined task may have a phase that needs no
        context.
        """
        return self.convergence_flags["at_chance"] | (
            self.convergence_flags["no_context"] & (self.manifest.task_code is None)
        )

    @property
    def scores(self) -> pd.DataFrame:
        """The scores of each finished cell, which are NaN if it diverged."""
        names = dict.fromkeys([*self.gathered.scores, *self.schema.phase_scores])
        return self.gathered.scores.reindex(index=self.convergence_flags.index, columns=names)

    def require_cells(self, to_evaluate: bool = False) -> None:
        """Raises an error if there is no finished cell to show, and warns if some cells are not finished.

        With `to_evaluate`, the caller is about to evaluate models, so at least one cell must not have diverged.
        """
        path = self.folder.path
        if self.finished.empty:
            raise RunFolderError(f"No cell of {path} is finished yet. `fasticl status` shows how far it is.")
        if to_evaluate and not self.done:
            raise RunFolderError(
                f"No cell of {path} can be evaluated, because every finished cell has diverged. Try a lower --lr."
            )
        if self.convergence_flags.empty:
            raise RunFolderError(
                f"No cell of {path} can be shown, because --best-of {self.best_of} is waiting for unfinished cells. "
                "Run train-grid again to finish them, or run `fasticl plot` with --best-of none."
            )
        if self.unfinished:
            warnings.warn(
                f"{self.unfinished} of {len(self.cell_ids)} cells are not finished, so the tables and their intervals "
                "leave them out. Run train-grid again to finish them.",
                stacklevel=2,
            )

    def at_threshold(self, threshold: Any) -> "Results":
        """Returns the same results under another threshold, or under the task's own if it is None."""
        if threshold is not None:
            self._require_phases()
            threshold = Setting("threshold", "real", 0, low=0, open_low=True).one(threshold)
        return self.with_view(msgspec.structs.replace(self.view, threshold=threshold))

    def with_view(self, view: View) -> "Results":
        """Returns the same results under another view, without reading the cells again."""
        _ = self.all_cells  # so that the copy shares what has been read
        other = copy.copy(self)
        other.view = view
        vars(other).pop("cells", None)
        return other

    def _require_phases(self) -> None:
        if not self.schema.phases:
            raise SettingsError(f"Task {self.manifest.task} has no rule for phases, and so no threshold.")

    @property
    def threshold(self) -> float:
        return self.view.threshold or self.schema.threshold

    @property
    def along(self) -> list[str]:
        """The axes along which boundaries are found."""
        return [axis for axis in self.view.along or catalog.BOUNDARY_AXES if axis in (*self.cells.axes, "step")]

    @property
    def criteria(self) -> dict[str, Criterion]:
        """The criteria by name, the user's before the task's. Figures draw the first, and --refine follows it."""
        falls_along = () if self.manifest.task_code else catalog.BOUNDARY_AXES
        criteria: dict[str, Criterion] = {}
        if self.schema.phases:
            criteria["threshold"] = Criterion(self.schema.phases[0][1], self.threshold, False, falls_along)
        criteria |= {score: Criterion(score, level, False, falls_along) for score, level in self.schema.form.criteria}
        given: dict[str, Criterion] = {}
        for score, level in self.view.criteria:
            name = f"{score}={level:g}" if score in given else score
            given[name] = Criterion(score, level, self._higher_is_better(score))
        return given | {name: criterion for name, criterion in criteria.items() if name not in given}

    def _higher_is_better(self, score: str) -> bool:
        results, higher = (
            self.gathered.tables["results"],
            ("accuracy", "exact_match", "bayes", *self.schema.higher_is_better),
        )
        columns = [column for column in results if column in higher or column.startswith(("accuracy_", "exact_match_"))]
        derived = {
            f"{condition}_{column}" for condition in results[self.schema.form.key].unique() for column in columns
        }
        return score in derived or score in self.schema.higher_is_better

    def phases(self) -> Table:
        self._require_phases()
        return self.configurations()

    def configurations(self) -> Table:
        """Returns the table of phases. For a task without phases, its counts of seeds and flags still apply."""
        results = self.gathered.tables["results"]
        skipped = (
            results.index[results[SKIPPED].map(lambda value: isinstance(value, str))] if SKIPPED in results else []
        )
        return phase_table(
            self.cells, self.scores, self._not_learned, self.convergence_flags, self.schema, self.threshold, skipped
        )

    def require_scores(self) -> None:
        """Raises an error if one of the user's criteria names a score that does not exist."""
        known = self.gathered.scores.columns
        for score, _ in self.view.criteria if len(known) else ():
            if score not in known:
                fix = "Correcting the criterion needs no new training."
                raise SettingsError(f"There is no score '{score}'. {suggest(score, known)} {fix}")

    def boundary(self) -> Table:
        """Returns the table of boundaries.

        A model that has not learned has no phase, so it is left out if its score is below the threshold.
        """
        self.require_scores()
        scores = self.scores
        if self.schema.phases:
            scores = scores[~(self._not_learned & (scores[self.schema.phases[0][1]] < self.threshold))]
        return boundary_table(self.cells, scores, self.gathered.history, self.criteria, self.along, self.scores.index)

    def onsets(self, criteria: dict[str, Criterion] | None = None) -> Table:
        self.require_scores()
        diverged = self.with_status("diverged").index
        return onset_table(self.cells, self.gathered.history, criteria or self.criteria, diverged)

    def _under_way(self) -> Table:
        """Returns the results of each evaluation so far of the cells that are partly trained, from their files now."""
        rows = evaluations_under_way(self.folder, self.manifest, self.cell_ids)
        rows, nearest = split_nearest(rows, distance_columns(rows.columns))
        return self.all_cells.table("under-way", rows, ["step", self.schema.form.key], nearest)

    def loss_curves(self, points: int | None = 60) -> Table:
        """Returns the training loss at about `points` log-spaced steps, or at every step if it is None."""
        name = "loss" if points else "full-loss"
        return self.cells.table(name, loss_curves(self.folder, self.cell_ids, points), ["step"])

    def _cell_table(self) -> Table:
        cells = self.all_cells
        others = [name for name in cells.frame if name not in (*cells.axes, *cells.dependents)]
        return cells.table("cells", cells.frame[others], [])

    def _task_table(self, name: str) -> Table:
        """Returns one of the tables that the task's evaluation wrote, such as `results` or `positions`."""
        rows = self.gathered.tables[name]
        keys = [key for key in ("step", self.schema.form.key, *TABLE_KEYS.get(name, ())) if key in rows]
        rows, nearest = split_nearest(rows, distance_columns(rows.columns))
        return self.cells.table(name, rows, keys, nearest)

    def _tried(self) -> Table:
        """Returns the loss of every candidate of --best-of, and whether it was chosen."""
        losses = self._final_losses.to_frame("loss")
        return self.all_cells.table(
            "tried", losses, [], pd.DataFrame({"chosen": losses.index.isin(self.cells.frame.index)})
        )

    @cached_property
    def evaluations(self) -> dict[str, StoredEvaluation]:
        """The stored results of each `fasticl eval`, by the name of its table."""
        return self.folder.evaluations()

    @property
    def done(self) -> dict[str, int]:
        """The cell index, by id, of each cell that can be evaluated, whether or not --best-of chose it."""
        return {
            self.cell_ids[cell_index]: cell_index for cell_index in self.gathered.facts.query("status == 'done'").index
        }

    def unevaluated(self, evaluation: StoredEvaluation) -> list[str]:
        """Returns the ids of the cells that are done, but have no up-to-date results in this evaluation."""
        current = evaluation.by_cell if evaluation.tests_version == self.manifest.tests_version else {}
        return [cell_id for cell_id in self.done if cell_id not in current]

    def evaluation_table_makers(self, name: str, evaluation: StoredEvaluation) -> dict[str, Callable[[], Table]]:
        """Returns a function that builds each table of one `fasticl eval`, by the table's name."""

        def make(by_model: bool) -> Table:
            if count := len(self.unevaluated(evaluation)):
                warnings.warn(f"{name} lacks {count} finished cells. The next train-grid evaluates them.", stacklevel=2)
            is_current = evaluation.tests_version == self.manifest.tests_version
            return evaluation_table(name, evaluation, self.cells, self.done if is_current else {}, by_model)

        names = [name, nearest_name(name)] if has_nearest_table(evaluation) else [name]
        return {table: partial(make, table != name) for table in names}

    def keep_only_evaluations(self, evals: list[dict[str, Any]]) -> None:
        """Keeps only the evaluations with these options, under the names that a recipe gives them."""
        stored = sorted(self.evaluations.values(), key=lambda evaluation: not evaluation.recipe)
        found = [
            next((evaluation for evaluation in stored if evaluation.options == options), None) for options in evals
        ]
        self.evaluations = {
            table_name(options["name"]): evaluation for options, evaluation in zip(evals, found) if evaluation
        }

    def stored_charts(self) -> list[tuple["Results", dict[str, Any]]]:
        """Returns a recipe's figures and the user's saved charts, each with the results that it is drawn from."""
        charts = [(self, chart) for chart in (*self.manifest.figures, *self.view.charts.values())]
        if (recipe := self.manifest.recipe) is None or set(recipe.cells).isdisjoint(self.cell_ids):
            return charts
        has_others = not set(self.cell_ids) <= set(recipe.cells)
        recipe_results = Results(self.folder, self.view, set(recipe.cells)) if has_others else self.with_view(self.view)
        recipe_results.keep_only_evaluations(recipe.evals)
        return [(recipe_results, chart) for chart in recipe.figures] + charts

    def makers(self) -> dict[str, Callable[[], Table]]:
        """Returns a function that builds each table of the folder, by the table's name."""
        cells, diverged = self.cells, self.with_status("diverged")
        makers: dict[str, Callable[[], Table]] = {
            name: partial(self._task_table, name) for name in self.gathered.tables
        }
        for name, evaluation in self.evaluations.items():
            makers |= self.evaluation_table_makers(name, evaluation)
        return makers | {
            "cells": self._cell_table,
            "scores": lambda: cells.table("scores", self.scores, [], self.convergence_flags),
            "phases": self.phases,
            "boundary": self.boundary,
            "onsets": self.onsets,
            "under-way": self._under_way,
            "loss": self.loss_curves,
            "full-loss": partial(self.loss_curves, None),
            "diverged": lambda: cells.table("diverged", diverged[["step"]], []),
            "unsettled": lambda: cells.table("unsettled", self.not_converged[[]], [], self.not_converged),
            **({"tried": self._tried} if self.best_of else {}),
        }

    def table(self, name: str) -> Table:
        if name not in (makers := self.makers()):
            raise RunFolderError(f"{self.folder.path} has no table '{name}'. {suggest(name, makers)}")
        return makers[name]()

    def select(self, name: str, where: Mapping[str, Any]) -> Table:
        """Returns the rows of a table that match `where`.

        Two variants may have the same cells. The `variant` column then holds the first one's name, but either selects
        them.
        """
        variant, variants = free_name("variant", self.manifest.users_names()), self.all_cells.variants
        if variants and variant in where:
            cells = [index for one in as_list(where[variant]) for index in variants.get(str(one), ())]
            where = {**where, variant: self.all_cells.frame[variant][cells].unique().tolist()}
        return self.table(name).select(where)
