"""The built-in recipes, and reading and running a recipe file."""

import math
import re
import tomllib

import numpy as np
import pytest
import torch

import fasticl
from fasticl.backends.choose import by_shape, make_stack
from fasticl.backends.stack import Engine, initial_state
from fasticl.errors import SettingsError
from fasticl.recipes.reading import read_toml
from tests.helpers import TRAINING, cli, options

NAMES = list(fasticl.Recipe.built_in())
TRAINING_ONLY = ("curriculum", "queries", "prefix_weight")
CLEAN = """# Angles in °
description = "two caps"
phi = "30:60:30"
n = [4, inf]
noise_var = 0.25
seeds = 2

[laptop]
steps = 7
"""


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_trains_for_two_steps_at_the_paper_preset(name):
    """Each model shape of the recipe is trained at full size, except that the batch is 1."""
    for group in by_shape(fasticl.Recipe(name, "paper", batch=1, seeds=1).grid.cells):
        cell = group[-1]
        stack, start = make_stack(Engine("reference"), cell, 1), initial_state(cell.model, 0)
        stack.load([cell], [start])
        assert stack.advance(0, 2).isfinite().tolist() == [[True, True]]
        assert not torch.equal(stack.state(0).params, start.params)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_after_two_steps_every_recipe_draws_its_figures_and_no_claim_holds(name, tmp_path):
    recipe = fasticl.Recipe(
        name, "laptop", seeds=3, steps=2, batch=4, test_prompts=4, backend="reference", out=tmp_path
    )
    for eval_options in recipe.evals:
        eval_options["prompts"] = 2
    for claim in recipe.claims:
        claim.needs = {}  # as if this were the paper's task
    verdicts = recipe.verdicts(recipe.run(quiet=True))
    for chart in recipe.charts:
        assert (tmp_path / f"{chart.name}.pdf").exists()
    assert [verdict.outcome for verdict in verdicts] == ["undecided"] * len(recipe.claims)
    assert not any("would span" in verdict.ours for verdict in verdicts)
    assert sum("no data" in verdict.ours for verdict in verdicts) == (name == "cap-stages")  # from step 100 on


@pytest.mark.parametrize("name", NAMES)
def test_every_recipe_keeps_the_papers_task_at_the_small_preset(name):
    small, paper = (fasticl.Recipe(name, preset, seeds=1) for preset in ("small", "paper"))
    for setting in small.grid.task.settings.keys() - {"n", "examples" if "garg" in name else "", *TRAINING_ONLY}:
        assert {cell[setting] for cell in small.grid} == {cell[setting] for cell in paper.grid}
    small.check(may_be_open=False)
    assert not any(claim.lacks(list(paper.grid)) for claim in paper.claims)


def test_a_copied_recipe_runs_as_a_config_and_options_override_it(tmp_path):
    (tmp_path / "mine.toml").write_text(
        cli("reproduce cap-bound --show").output.replace("prompts = 128", "prompts = 4")
    )
    result = cli("train-grid --config", tmp_path / "mine.toml", *options(phi="60,90", seed=5, out=tmp_path / "run"))
    assert result.exit_code == 0
    assert re.search(r"Published: From φ = 45°.*\nOurs: .* against .*.*\nVerdict: +undecided", result.output)
    assert fasticl.Run(tmp_path / "run").results()[["phi", "seed"]].drop_duplicates().to_numpy().tolist() == [
        [60, 5],
        [90, 5],
    ]

    (tmp_path / "run/figure-3.png").unlink()
    assert "figure-3.png" in cli("plot", tmp_path / "run").output


def test_a_recipe_still_draws_and_judges_when_an_option_fixes_one_of_its_axes(tmp_path):
    result = cli("reproduce cap-transition", *options(phi="60,90", noise_var=0, seeds=1, out=tmp_path))
    assert result.exit_code == 0, result.output
    assert re.search(r"With σ² = 0.25.*\nOurs: +φ from which [^:]*: no data \(0 seeds", result.output)
    assert (tmp_path / "figure-13.png").exists()


def cells_of(data, tmp_path):
    (tmp_path / "recipe.toml").write_bytes(data)
    return list(fasticl.Recipe(tmp_path / "recipe.toml", "laptop").grid)


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        CLEAN.encode("utf-16-be"),
        f'task = "ＣＡＰ"\n{CLEAN}'.encode(),
        CLEAN.encode("utf-32"),
        CLEAN.replace("\n", "\r").encode("cp1252"),
        CLEAN.replace("noise_var", "Noise-Var")
        .replace("\nn =", "\nnum_tasks =")
        .replace("[laptop]", "[Laptop]")
        .encode(),
        CLEAN.replace("0.25", '"0.25"').replace("= 7", "= 7.0").rstrip().encode(),
    ],
)
def test_encodings_line_endings_and_spellings_of_a_file_give_the_same_cells(data, tmp_path):
    cells = cells_of(data, tmp_path)
    assert cells == cells_of(CLEAN.encode(), tmp_path)
    assert (len(cells), cells[-1]["n"], cells[-1]["steps"], cells[-1]["noise_var"]) == (8, math.inf, 7, 0.25)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("noise_vra = 1", "no key 'noise_vra'. Did you mean 'noise_var'"),
        ("[paper]\nstpes = 1", "Did you mean 'steps'"),
        ("[labtop]\nsteps = 1", "Did you mean 'laptop'"),
        ("phi = 15:180:15", "need quotes"),
        ("phi = 30\nphi = 60", "Give each key once"),
        ("n = 4\nnum-tasks = 8", "given twice"),
        ("phi = 12:30:00", "give a value"),
        ("n = 4\nphi = “30,60”", r"(?s)line 2.*left double quotation mark.*plain quote.*phi = “30,60”"),
        ("phi\xa0= 30", "line 1.*no-break space"),
        ("phi = 30\n\x1a", r"line 2.*U\+001A"),
        ("```toml\nphi = 30\n```", "line 1.*Delete the ``` lines"),
        ("phi = true", "not a number"),
        ("", "no settings"),
        ("out = 3", "a path in quotes"),
        ('backend = "gpu"', "no such choice"),
        ('[[figure]]\nname = "a"\nx = "phi"', "needs the key 'y'"),
        ('[[figure]]\nname = "../a"\nx = "phi"\ny = "mse"', "letters, digits"),
        ('[[figure]]\nname = "a"\nx = "phi"\ny = "mse"\nlogy = true', "Did you mean 'log_y'"),
        ('[[figure]]\nname = "a"\nx = "phi"\ny = "mse"\nwhere = 3', "must be a dict"),
        ('[[figure]]\nname = "a"\nx = "phi"\ny = "mse"\npublished = [{ mes = 1 }]', "a published value needs"),
        ("[variants]\npreset = { lr = 1 }", "name of the recipe's own grid"),
        ("phi = " + "[" * 17 + "]" * 17, "nested more than 16 deep"),
        pytest.param("phi = " + "[" * 5000 + "]" * 5000, "nested more than 16 deep", id="5000 deep"),
        ("variants = 3", "named changes"),
        (
            '[[claim]]\nsays = "a"\nmeasure = { column = "mse" }\nrelation = "below"\nagainst = 1\nalso = 3',
            "`also` must be a table",
        ),
        ('[variants]\nmany = { lr = "1,2" }', "one value in each"),
        ('[[eval]]\nbaselines = ["rigde"]', "Did you mean 'ridge'"),
        ("[[eval]]\ncontxt = 3", "Did you mean 'context'"),
        ("[[eval]]\ncontext = 99", "goes up to"),
    ],
)
def test_a_faulty_file_is_refused_with_the_fix(text, message, tmp_path):
    with pytest.raises(SettingsError, match=message):
        cells_of(text.encode(), tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_non_ascii_text_is_read_correctly_in_every_encoding(encoding, tmp_path):
    texts = [path.read_text(encoding="utf-8") for path in fasticl.Recipe.built_in().values()]
    texts += [f'description = "{text}"' for text in ("°", "σ² “φ” ≈ ±∞ → §¶†‡", "Raventós", "é", "文脈内学習", "a")]
    for text in texts:
        data = text.encode(encoding, errors="replace")
        (tmp_path / "recipe.toml").write_bytes(data)
        assert read_toml(tmp_path / "recipe.toml") == tomllib.loads(data.decode(encoding))


def test_an_unknown_recipe_is_refused_with_the_closest_name():
    assert "Did you mean 'hcg-generalisation'?" in cli("reproduce hcg-generalization").output


def test_variants_change_one_thing_at_a_time_and_published_values_are_drawn(tmp_path):
    (tmp_path / "mine.toml").write_text(
        'phi = "60,90"\n[variants]\nslow = { lr = 1e-4, clip = 0 }\nnoisy = { noise_var = 1 }\n'
        '[[figure]]\nname = "mine"\nx = "phi"\ny = "mse"\nlines = "variant"\nwhere = { delta = 0 }\n'
        'published = [{ phi = [60, 90], mse = [7, 8] }, { phi = 75 }, { variant = "absent", mse = 9 }]'
    )
    settings = {name: value for name, value in TRAINING.items() if name not in ("lr", "clip")}
    fasticl.Recipe(tmp_path / "mine.toml", "laptop", out=tmp_path / "run", **settings).run(quiet=True)
    run = fasticl.Run(tmp_path / "run")
    found = run.results().groupby("variant")[["lr", "clip", "noise_var"]].agg(set).map(lambda values: values.pop())
    assert found.T.to_dict("list") == {"preset": [1e-2, 1, 0], "slow": [1e-4, 0, 0], "noisy": [1e-2, 1, 1]}
    assert len(run.phases()) == 6
    assert {ax.get_xlabel() for ax in run.figures()["phase-diagram"].axes} == {"variant", ""}
    assert run.report().exists()
    (ax,) = run.figures()["mine"].axes
    stars = [np.ravel(line.get_data()).tolist() for line in ax.lines if line.get_label() == "published"]
    assert stars == [[60, 90, 7, 8], [75, 75, 0, 1]]
    assert ax.get_ylim()[1] > 8


CLAIM = """
phi = [60, 120]
[[eval]]
baselines = false
[[claim]]
says = "Far from the pole"
measure = { table = "scores", column = "loss_ood", mean_over = "phi" }
relation = "below"
against = { table = "eval", column = "mse", mean_over = ["phi", "delta"] }
"""


def recipe(tmp_path, text, **settings):
    (tmp_path / "recipe.toml").write_text(text)
    return cli("train-grid --config", tmp_path / "recipe.toml", *options(out=tmp_path / "run", **settings))


def test_a_claim_reads_only_the_cells_of_its_recipe(tmp_path, no_figures):
    first, wider, last = (recipe(tmp_path, CLAIM, lr=lr).stdout.split("Claim: ")[1] for lr in (2e-3, "2e-3,0.3", 2e-3))
    assert first == last
    assert "against" in first and "several values of lr" in wider


def test_a_figure_that_an_option_has_left_with_no_rows_is_not_written(tmp_path):
    result = recipe(tmp_path, '[[figure]]\nname = "mine"\nx = "phi"\ny = "mse"\nwhere = { delta = 15 }', band_step=90)
    assert "No row of results has delta=15" in result.output
    assert not (tmp_path / "run/mine.png").exists()


@pytest.mark.parametrize(("old", "new"), [("loss_ood", "loss_odd"), ('"mse"', '"mes"'), ('"scores"', '"scorse"')])
def test_a_misspelt_column_or_table_is_refused_before_training(old, new, tmp_path):
    assert f"Did you mean '{old.strip(chr(34))}'" in recipe(tmp_path, CLAIM.replace(old, new)).output
    assert not (tmp_path / "run").exists()


def test_a_variant_may_fix_a_setting_that_the_recipe_sweeps(tmp_path, no_figures):
    recipe(tmp_path, "phi = [60, 120]\n[variants]\nother = { phi = 90, noise_var = 1 }")
    cells = fasticl.Run(tmp_path / "run").table("cells")
    assert cells[["phi", "variant"]].to_numpy().tolist() == [[60, "preset"], [90, "other"], [120, "preset"]]
