"""`Recipe`: a grid, with the evaluations, figures and claims that make it an experiment."""

from typing import TYPE_CHECKING

from fasticl.errors import SettingsError
from fasticl.process import in_float32
from fasticl.recipes.definition import RecipeDefinition

if TYPE_CHECKING:
    from fasticl.api.run import Run
    from fasticl.recipes.claims import Verdict


class Recipe(RecipeDefinition):
    """A TOML file, or a built-in one by name. Keyword arguments override its settings."""

    @in_float32()
    def run(self, quiet: bool = False) -> "Run":
        """Trains what is missing, asks the recipe's questions, and draws its figures."""
        from fasticl.api.train import train_and_open

        self.check()
        return train_and_open(self.training(quiet), draw=True)

    @in_float32()
    def verdicts(self, run: "Run") -> "list[Verdict]":
        """For each claim: its text, our result with its interval, its `outcome`, and whether it `holds`.

        They rest on the recipe's own cells, whatever else the folder holds. One that it lacks counts against them.
        """
        from fasticl.runs.plan import on_the_same_lines, plan_in

        stored, folder = run.data, run.data.folder
        plan = plan_in(folder, folder.manifest(), stored.view, self.grids, list(self.variants), self.options.precision)
        results = on_the_same_lines(plan) if self.options.refine else plan.results
        if stored.manifest.task != self.grid.task.name or not set(results.cell_ids) & set(stored.cell_ids):
            raise SettingsError(f"{run.path} holds none of the cells of {self.path.name}. Run the recipe first.")
        results.keep_only_evaluations(self.eval_options)
        return [claim.judge(results) for claim in self.claims]
