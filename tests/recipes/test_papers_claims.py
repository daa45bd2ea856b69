"""Each claim of the two papers' recipes holds on the published results, and not on results that lack its effect."""

from functools import cache, partial

import pandas as pd
import pytest

import fasticl
from bench.experiments import PAPERS
from bench.published import cap_loss
from fasticl.recipes.reproduce import recipes_matching
from fasticl.recipes.validation import placeholder_results
from fasticl.runs.plan import plan_training
from tests.recipes import scenarios

NAMES = recipes_matching(PAPERS)
CAP_NAMES = [name for name in NAMES if name.startswith("cap")]

# These claims say only that a model succeeds at something, so they are true of a model that succeeds at everything.
OF_SUCCESS = {
    "From φ = 45°, the model beats the in-cap bound outside the cap",
    "From φ = 90°, the model beats predicting 0 outside the cap",
    "Past the transition, the model is like least squares",
    "With enough tasks, the model beats dMMSE on narrow and wide caps",
    "With many tasks, even the smallest cap generalises in distribution",
    "Later, the model uses the other directions too",
    "The transformer's accuracy on unseen ID classes is close to 1.00",
    "Mamba's accuracy on unseen ID classes is 1.00",
    "On ID classes of sizes 2 to 12, the transformer's accuracy is near 1.00",
    "With 4 training classes, Mamba's ID accuracy is near 1.00",
    "With 4 training classes, Mamba's OOD accuracy is near 1.00",
    "With 16 training classes, the transformer's ID accuracy is near 1.00",
}
# These are true of a model that predicts from the pole, which is a good guess near the pole.
OF_THE_POLE = {
    "Early on, the model uses only the pole's component of x",
    "On the narrowest cap, least squares overtakes the model as examples are added",
    "With many tasks, small caps generalise in distribution only",
    "With many tasks, even the smallest cap generalises in distribution",
}


@cache
def placeholders(name):
    """Returns a recipe, its cells, and its tables for untrained models.

    Only the models that the papers expect not to learn from context have a convergence flag.
    """
    recipe = fasticl.Recipe(name, "paper" if name == "hcg-search" else "small")
    plan = plan_training(recipe.grids, recipe.options, [])
    results = placeholder_results(plan, recipe.eval_options)
    results.table = cache(results.table)
    cells = [plan.cells[cell_id] for cell_id in results.cell_ids]
    flags = [bool(cell.settings.get("pole_only")) or cell["model"] in ("lstm", "gru") for cell in cells]
    results.gathered.facts["no_context"] = flags
    return recipe, cells, results


def holding(name, scenario):
    """Returns the claims of a recipe that hold when a scenario fills in its tables."""
    recipe, cells, empty = placeholders(name)

    @cache
    def table(table_name):
        found = empty.table(table_name)
        if table_name == "cells":
            return found
        if table_name == "scores":
            losses = table("results")
            scores = {
                index: cells[index].task.scores(dict(zip(rows["delta"], rows["mse"])))
                for index, rows in losses.frame.groupby(losses.row_cell_indices)
            }
            return found.changed(pd.DataFrame([scores[index] for index in found.row_cell_indices], found.frame.index))
        common = {"table": table_name, "task": recipe.grid.task.name}
        rows = [
            cells[index].settings | common | keys
            for index, keys in zip(found.row_cell_indices, found.frame[found.keys].to_dict("records"))
        ]
        columns = {"loss" if table_name == "loss" else cells[0].task.table_form.value: scenario} | scenarios.BASELINES
        values = {column: list(map(value, rows)) for column, value in columns.items() if column in found.frame}
        return found.changed(pd.DataFrame(values, found.frame.index, dtype=float))

    results = empty.with_view(empty.view)
    results.table = table
    return {claim.says for claim in recipe.claims if claim.judge(results).holds}


def claims_of(name):
    return {claim.says for claim in placeholders(name)[0].claims}


@pytest.mark.parametrize("name", NAMES)
def test_every_claim_holds_on_the_published_results(name):
    published = partial(scenarios.guidance_as_published, recipe=name)
    assert holding(name, scenarios.cap_as_published if name in CAP_NAMES else published) == claims_of(name)


@pytest.mark.parametrize("name", NAMES)
def test_no_claim_holds_for_untrained_models(name):
    assert holding(name, scenarios.untrained) == set()


@pytest.mark.parametrize("name", NAMES)
def test_if_all_models_are_alike_only_claims_of_success_hold(name):
    assert holding(name, scenarios.always_generalises) == claims_of(name) & OF_SUCCESS


@pytest.mark.parametrize("name", CAP_NAMES)
def test_if_no_model_generalises_only_claims_about_the_pole_hold(name):
    assert holding(name, scenarios.never_generalises) == claims_of(name) & OF_THE_POLE


@pytest.mark.parametrize("shift", [-15, 15])
@pytest.mark.parametrize("name", CAP_NAMES)
def test_a_claim_about_an_angle_does_not_hold_one_grid_step_away(name, shift):
    about_an_angle = {claim.says for claim in placeholders(name)[0].claims if claim.margin == 7.5}
    shifted = partial(scenarios.cap_as_published, angle=lambda row: scenarios.stated_angle(row) + shift)
    assert not about_an_angle & holding(name, shifted)


@pytest.mark.parametrize(("name", "setting"), [("cap-depth", "layers"), ("cap-dimension", "dim")])
def test_a_claim_that_the_transition_stays_does_not_hold_if_it_moves(name, setting):
    assert not holding(name, partial(scenarios.cap_as_published, angle=lambda row: 120 if row[setting] == 10 else 90))


def test_a_boundary_that_is_not_diagonal_is_told_apart():
    diagonal = {"The boundary is diagonal: fewer tasks need a wider cap"}
    for with_few_tasks in (120, 240):  # the number of tasks does not matter, or few tasks are never enough

        def angle(row, few=with_few_tasks):
            return few if row["n"] < 256 else 120

        assert (
            claims_of("cap-phases") - holding("cap-phases", partial(scenarios.cap_as_published, angle=angle))
            == diagonal
        )


def test_every_claim_cites_its_place_except_our_own():
    assert {claim.says for name in NAMES for claim in placeholders(name)[0].claims if not claim.source} == {
        "From φ = 90°, the model beats predicting 0 outside the cap",
        "With many tasks, even the smallest cap generalises in distribution",
        "The loss at radii below 1 is under 0.04 from φ = 45°",
    }


def test_the_recipes_draw_the_stored_values_of_figure_2a():
    charts = [chart for name in [*CAP_NAMES, "cap-ladder"] for chart in fasticl.Recipe(name, seeds=1).charts]
    drawn = [entry for chart in charts for entry in chart.published if "mse" in entry]
    assert len(drawn) == 5
    for entry in drawn:
        assert entry["mse"] == pytest.approx([cap_loss(phi, 175) for phi in entry["phi"]])


@pytest.mark.parametrize("name", ["hcg-architectures", "hcg-architecture-sizes", "hcg-class-count"])
def test_compared_models_train_for_the_same_steps(name):
    for preset in ("small", "paper"):
        assert len({cell["steps"] for cell in fasticl.Recipe(name, preset, seeds=1).grid}) == 1


def test_the_ladder_ends_with_the_papers_recipe_on_narrower_models():
    rungs = fasticl.Recipe("cap-ladder", "small").variants
    paper = fasticl.Recipe("cap-ladder", "paper").grid.cells[0].effective
    assert list(rungs) == ["preset", "dropout", "longer", "recipe", "wider"]
    for name in ("recipe", "wider"):
        rung = rungs[name].cells[0].effective
        assert {key for key in {*paper, *rung} if rung.get(key) != paper.get(key)} == {"layers", "width", "heads"}
