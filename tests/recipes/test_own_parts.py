"""A recipe's verdicts and figures read only its own cells and evaluations, and each selector must match a row."""

import pandas as pd
import pytest

import fasticl
from fasticl.errors import SettingsError
from fasticl.recipes.claims import Claim
from fasticl.recipes.measures import Measure
from fasticl.recipes.validation import validate_recipe
from fasticl.runs.plan import plan_training
from tests.helpers import cli, options, tiny, train
from tests.made_up import Plain, made_up

HEAD = 'model = "gru"\nwidth = 5\ndim = 3\nexamples = 4\nsteps = 4\nbatch = 5\ntest_prompts = 8\npreset = "laptop"\n'
FAR = """
[[eval]]
tasks = "fresh"
radius = 3
baselines = false
[[figure]]
name = "mine"
table = "eval"
x = "phi"
y = "mse"
[[claim]]
says = "It"
measure = { table = "eval", column = "mse" }
relation = "below"
against = 2
"""


@pytest.fixture
def recipe_of(tmp_path):
    def write(text, name="far", **overrides):
        (tmp_path / f"{name}.toml").write_text(HEAD + text)
        return fasticl.Recipe(tmp_path / f"{name}.toml", out=tmp_path / "run", **overrides)

    return write


def seen_by(recipe):
    """Returns the values of the recipe's claim for each seed, and the points of its figure."""
    run = fasticl.Run(recipe.options.out)
    (ax,) = run.figures()["mine"].axes
    return recipe.verdicts(run)[0].seeds, [line.get_xydata().tolist() for line in ax.lines]


def test_recipe_evaluations_and_user_evaluations_do_not_replace_each_other(recipe_of):
    recipe = recipe_of(FAR)
    run = recipe.run(quiet=True)
    before, far = seen_by(recipe), run.table("eval")
    near = run.evaluate(tasks="fresh", radius=0.1, baselines=False)
    assert far["mse"][0] > 10 * near["mse"][0]
    for _ in range(2):
        assert seen_by(recipe) == before
        for name, table in (("eval", near), ("eval-far", far)):
            assert pd.read_csv(run.path / f"{name}.csv")["mse"].tolist() == pytest.approx(table["mse"].tolist())
        recipe.run(quiet=True)


def test_an_edited_recipe_drops_its_old_evaluation_and_another_recipe_keeps_its_own(recipe_of):
    other = recipe_of(FAR.replace("radius = 3", "radius = 2"), "other")
    before = other.verdicts(other.run(quiet=True))
    recipe_of(FAR).run(quiet=True)
    run = recipe_of(FAR.replace("radius = 3", "radius = 5")).run(quiet=True)
    assert sorted(stored.options["radius"] for stored in run.data.evaluations.values()) == [2, 5]
    assert other.verdicts(run) == before


def test_a_recipes_figure_leaves_out_the_other_cells_of_its_folder(recipe_of):
    recipe = recipe_of(FAR)
    recipe.run(quiet=True)
    before = seen_by(recipe)
    assert len(train(recipe_of(FAR, phi="90,180", seeds=2).grid, recipe.options.out).table("eval")) == 4
    assert seen_by(recipe) == before


@pytest.mark.parametrize("edited", ["fast = { lr = 0.05 }", "wide = { width = 7 }"])
def test_after_variants_are_edited_different_models_are_not_treated_as_seeds_of_one(edited, recipe_of):
    figure = '[[figure]]\nname = "mine"\nx = "delta"\ny = "mse"\nlines = "variant"\n[variants]\n'
    recipe_of(figure + "wide = { width = 6 }").run(quiet=True)
    run = recipe_of(figure + edited).run(quiet=True)
    assert run.phases()["seeds"].tolist() == [1, 1, 1]
    assert run.table("cells").query("width == 6")["variant"].isna().all()
    (ax,) = run.figures()["mine"].axes
    assert len(ax.lines) == 2


def test_a_claim_whose_control_picks_no_cell_is_undecided(tmp_path):
    results = made_up(tmp_path, tiny(Plain, seeds=6), marked=lambda cell: True).data
    verdict = Claim("", Measure("loss"), "below", 5, control={"model": "mamba"}).judge(results)
    assert verdict.outcome == "undecided" and "no control model has model=mamba" in verdict.ours


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('column = "mse"', 'column = "zzz"', "has no column 'zzz'"),
        ('column = "mse"', 'column = "mse_ridge"', "has no column 'mse_ridge'"),
        ('y = "mse"', 'y = "accuracy"', "has no column 'accuracy'"),
        ('{ table = "eval"', '{ table = "qqq"', "names a table 'qqq'"),
        ('{ table = "eval"', '{ table = "training"', "names a table 'training'"),
        ('column = "mse"', 'column = "mse", where = { radius = 4 }', "picks radius=4"),
        ('column = "mse"', 'column = "mse", where = { phi = [180, 90] }', "picks phi=90"),
        ('y = "mse"', 'y = "mse"\nwhere = { tasks = "pool" }', "picks tasks=pool"),
        ("against = 2", 'against = 2\ncontrol = { model = "mamba" }', "picks model=mamba"),
        ("against = 2", "against = 2\nneeds = { dimension = 10 }", "has no column 'dimension'"),
        ("[[figure]]", "[[eval]]\ndelta = 0\n[[figure]]", "have the same name"),
    ],
)
def test_a_reference_to_a_missing_table_column_or_row_is_refused_before_training(
    old, new, message, recipe_of, tmp_path
):
    with pytest.raises(SettingsError, match=message):
        recipe_of(FAR.replace(old, new), test_prompts=4).run(quiet=True)
    assert not (tmp_path / "run").exists()


def test_a_selector_emptied_by_an_override_leaves_its_claim_undecided(recipe_of):
    recipe = recipe_of(FAR.replace('column = "mse"', 'column = "mse", where = { phi = 180 }'), phi=90)
    (verdict,) = recipe.verdicts(recipe.run(quiet=True))
    assert (verdict.outcome, verdict.ours) == ("undecided", "no data")


@pytest.mark.slow
@pytest.mark.parametrize("name", fasticl.Recipe.built_in())
def test_every_built_in_recipe_passes_the_validation_that_custom_recipes_get(name, tmp_path):
    recipe = fasticl.Recipe(name, "small", seeds=1, out=tmp_path)
    plan = plan_training(recipe.grids, recipe.options, list(recipe.variants))
    assert validate_recipe(recipe.claims, recipe.charts, recipe.eval_options, plan) is None


def test_the_results_page_keeps_earlier_recipes_and_backs_up_a_users_notes(tmp_path):
    def reproduce(name):
        assert cli(f"reproduce --all {name}", *options(steps=3, out=tmp_path)).exit_code == 0
        return (tmp_path / "results.md").read_text()

    (tmp_path / "results.md").write_text(reproduce("cap-stages") + "My notes")
    page = reproduce("cap-inputs --hours 0")
    assert "(6 seeds" in page and "`cap-stages`" in page and "`cap-inputs`" in page
    assert (tmp_path / "replaced/1/results.md").read_text().endswith("My notes")
