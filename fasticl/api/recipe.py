"""Defines `Recipe`, the public interface to an experiment that is described in a TOML file."""

from typing import TYPE_CHECKING

from fasticl.errors import SettingsError
from fasticl.process import in_float32
from fasticl.recipes.definition import RecipeDefinition
from fasticl.training.heartbeat import heartbeat

if TYPE_CHECKING:
    from fasticl.api.run import Run
    from fasticl.recipes.claims import Verdict


class Recipe(RecipeDefinition):
    """An experiment in one TOML file, which describes a grid with its evaluations, figures and claims.

    Constructing a recipe reads the file and trains nothing. `run` trains the grid, and `verdicts` checks the claims.

    Args:
        source: The name of a built-in recipe, or the path of a TOML file. A string with no dot or slash is taken as a
            name. `Recipe.built_in()` lists the names.
        preset: `"laptop"`, `"small"` or `"paper"`. By default it is the file's `preset`, or else `"laptop"`.
        **overrides: Settings of `Grid` and options of `train` that replace the file's, such as `steps`, `seeds` or
            `out`. The default run folder is `runs/RECIPE-PRESET`.

    Raises:
        SettingsError: If there is no built-in recipe of that name.
        RecipeError: If the file cannot be read, or if it or an override is invalid.

    Example:
        The overrides make this run far too short to decide a claim.

        >>> recipe = fasticl.Recipe("cap-stages", preset="laptop", steps=20, seeds=1, out="stages")
        >>> run = recipe.run(quiet=True)
        >>> any(verdict.holds for verdict in recipe.verdicts(run))
        False
    """

    @in_float32()
    def run(self, quiet: bool = False) -> "Run":
        """Trains the recipe's grid, runs its evaluations, and draws its figures.

        The figures and claims are validated before any training. As with `train`, cells that the run folder already has
        are not trained again, so the same call resumes after an interruption.

        Args:
            quiet: Whether to suppress the progress messages.

        Returns:
            The recipe's run folder, opened as a `Run`.

        Raises:
            SettingsError: If a figure or a claim does not fit the tables, or an option cannot be used on this machine.
            RunFolderError: If the run folder is in use, cannot be written, or does not match the grid.
            UserCodeError: If a user-defined task or model fails.
            BackendError: If a kernel does not build, memory runs out, or a Ray or Slurm worker fails.
        """
        from fasticl.api.train import train_and_open

        with heartbeat("Validating the recipe", quiet):
            self.check()
            return train_and_open(self.training(quiet), draw=True)

    @in_float32()
    def verdicts(self, run: "Run") -> "list[Verdict]":
        """Checks each of the recipe's claims against the results in a run folder.

        Only the recipe's own cells and evaluations are used, whatever else the folder contains. If a seed lacks a
        cell that a claim needs, that seed supports neither verdict.

        Args:
            run: The run folder, usually the one that `run` returned.

        Returns:
            One verdict for each claim, in the order of the file. A verdict has the text of the `claim`, the measured
            result as `ours`, the `outcome`, and whether the claim `holds`.

        Raises:
            SettingsError: If the folder has none of the recipe's cells.
        """
        from fasticl.runs.plan import plan_in, with_refined_cells

        stored, folder = run.data, run.data.folder
        plan = plan_in(folder, folder.manifest(), stored.view, self.grids, list(self.variants), self.options.precision)
        results = with_refined_cells(plan) if self.options.refine else plan.results
        if stored.manifest.task != self.grid.task.name or not set(results.cell_ids) & set(stored.cell_ids):
            raise SettingsError(f"{run.path} holds none of the cells of {self.path.name}. Run the recipe first.")
        results.keep_only_evaluations(self.eval_options)
        return [claim.judge(results) for claim in self.claims]
