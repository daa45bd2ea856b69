"""Every setting that tells two cells apart is a column, and only seeds are averaged."""

import math

import pandas as pd
import pytest

import fasticl
from fasticl.errors import RunFolderError
from fasticl.results.select import absent_values, picked
from fasticl.results.table import OpenKeyError
from tests.helpers import REGRESSION, TRAINING, cli, tiny
from tests.made_up import Plain, made_up

pytestmark = pytest.mark.usefixtures("no_figures")


def test_merged_cells_show_every_setting_in_which_they_differ(tmp_path):
    made_up(tmp_path / "a", tiny("mqar", "gru", steps=20))
    made_up(tmp_path / "b", tiny("mqar", "lstm", steps=200, vocab=16))
    cli("merge", tmp_path / "a", tmp_path / "b")
    for table in ("results", "phases"):
        rows = pd.read_csv(tmp_path / f"a/{table}.csv")[["model", "steps", "vocab"]]
        assert rows.to_numpy().tolist() == [["gru", 20, 64], ["lstm", 200, 16]]


def test_cells_with_different_step_counts_are_not_treated_as_seeds(tmp_path):
    run = made_up(tmp_path / "a", tiny(steps=20, seed=0), lambda cell: 1)
    run.merge(made_up(tmp_path / "b", tiny(steps=40, seed=1), lambda cell: 3).path)
    assert run.phases()[["steps", "loss_ood", "seeds"]].to_numpy().tolist() == [[20, 0.25, 1], [40, 0.75, 1]]


def test_differing_model_sizes_are_shown_in_the_tables_and_the_dry_run(tmp_path, monkeypatch):
    grid = fasticl.Grid(model="transformer,mamba", preset="laptop")
    run, sizes = made_up(tmp_path, grid), {cell["model"]: cell.model.size for cell in grid.cells}
    expected = [["mamba", 32, sizes["mamba"]], ["transformer", 16, sizes["transformer"]]]
    assert run.phases()[["model", "width", "parameters"]].to_numpy().tolist() == expected
    assert run.axes == ["phi", "n", "seed", "model"]

    monkeypatch.setattr("fasticl.runs.estimate._seconds", lambda *_: (0, 0))
    plan = cli("train-grid --model transformer,mamba --preset laptop --dry-run --out", tmp_path / "new").output
    for line, (model, width, size) in zip(plan.splitlines(), reversed(expected)):
        assert {f"model={model}", f"width={width}", f"parameters={size}"} <= set(line.split())


def test_each_cell_names_the_backend_that_trained_it(tmp_path):
    made_up(tmp_path, tiny(), engine="reference fp32")
    assert made_up(tmp_path, tiny(seed=1), engine="cpu fp32").results()["backend"].unique().tolist() == [
        "reference",
        "cpu",
    ]
    assert fasticl.Run(tmp_path).phases()["seeds"].tolist() == [2]  # they differ only by rounding


def test_the_same_settings_in_another_precision_are_a_separate_cell(tmp_path):
    made_up(tmp_path, tiny(), lambda cell: 1, engine="triton bf16")
    assert fasticl.estimate(tiny(), tmp_path, backend="cpu").cells == 0
    assert fasticl.estimate(tiny(), tmp_path, backend="cpu", precision="fp32").cells == 1
    run = made_up(tmp_path, tiny(), lambda cell: 3, engine="triton fp32")
    assert run.phases()[["precision", "loss_ood"]].to_numpy().tolist() == [["bf16", 0.25], ["fp32", 0.75]]


def test_a_derived_setting_is_a_column_but_not_an_axis_until_a_cell_breaks_its_rule(tmp_path):
    run = made_up(tmp_path, tiny(width="8,16", heads="width/8"))
    assert (run.axes, run.phases()["heads"].tolist()) == (["phi", "n", "seed", "width"], [1, 2])
    with pytest.raises(RunFolderError, match="trained with --heads width/8"):
        made_up(tmp_path, fasticl.Grid(preset="laptop", width="8,16", layers=2, **TRAINING, **REGRESSION))
    assert made_up(tmp_path, tiny(width=8, heads="1,2")).axes == ["phi", "n", "seed", "width", "heads"]


def test_a_table_refuses_to_average_over_a_key_that_was_not_named(tmp_path):
    table = made_up(tmp_path, tiny(Plain, k="1,2", seeds=2), lambda cell: cell["k"] + cell["seed"]).data.table(
        "results"
    )
    assert table.reduce(["k"], ["loss"])["loss"].tolist() == [1.5, 2.5]
    with pytest.raises(OpenKeyError, match="several values of k"):
        table.reduce(["test"], ["loss"])
    assert table.reduce(["test"], ["loss"], over=["k"])["loss"].tolist() == [2]


def test_phases_follow_the_papers_rule_on_the_mean_over_seeds(tmp_path):
    scores = {
        100: [(0.5, 0.009)] * 2,
        110: [(0.009, 0.01)] * 2,
        120: [(0.001, 1), (0.021, 1)],
        130: [(math.nan,) * 2, (0.001, 1)],
        140: [(math.nan,) * 2] * 2,
    }
    run = made_up(tmp_path, tiny(phi=list(scores), seeds=2), lambda c: 4 * scores[c["phi"]][c["seed"]][c["delta"] > 0])
    assert run.phases()[["phase", "seeds", "agreeing", "diverged"]].to_numpy().tolist() == [
        ["out-of-distribution", 2, 2, 0],
        ["in-distribution", 2, 2, 0],
        ["in-weights", 2, 1, 0],
        ["in-distribution", 2, 1, 1],
        ["diverged", 2, 2, 2],
    ]
    assert run.table("diverged")[["phi", "seed"]].to_numpy().tolist() == [[130, 0], [140, 0], [140, 1]]


def test_last_selects_the_final_step_of_each_cell(tmp_path):
    run = made_up(tmp_path, tiny(steps="20,30", evals=2))
    assert run.data.select("training", {"step": "last", "delta": 0}).frame["step"].tolist() == [20, 30]


def test_a_run_opens_as_an_xarray_dataset(tmp_path):
    data = made_up(tmp_path, tiny(phi="30,90", n="4,inf", seeds=2), lambda c: c["phi"] + c["delta"]).to_xarray()
    assert dict(data.sizes) == dict(phi=2, n=2, seed=2, delta=13)
    assert data["mse"].sel(phi=90, n=4, seed=1, delta=175) == 265


def test_the_best_learning_rate_is_chosen_by_training_loss_for_each_configuration(tmp_path):
    grid = tiny(Plain, k="1,2", lr="0.1,0.2", seeds=2)
    run = made_up(tmp_path, grid, lambda cell: -cell["lr"], loss=lambda cell: abs(10 * cell["lr"] - cell["k"]))
    run.plot(best_of="lr")
    assert run.phases()[["k", "lr", "train"]].to_numpy().tolist() == [[1, 0.1, -0.1], [2, 0.2, -0.2]]
    assert run.table("tried")["chosen"].tolist() == [True, False, False, True] * 2
    run.plot(best_of="none")
    assert len(fasticl.Run(tmp_path).phases()) == 4
    assert not (tmp_path / "tried.csv").exists()


@pytest.mark.filterwarnings("ignore:.*not finished")
def test_no_learning_rate_wins_by_finishing_first_or_by_a_seed_that_the_others_lack(tmp_path):
    untrained = [(1, 0.2, 0), (1, 0.2, 1), (2, 0.2, 1)]
    run = made_up(
        tmp_path,
        tiny(Plain, k="1,2", lr="0.1,0.2", seeds=2),
        lambda cell: None if (cell["k"], cell["lr"], cell["seed"]) in untrained else 1,
        loss=lambda cell: 0 if cell["seed"] else {0.1: 3, 0.2: 2}[cell["lr"]],
    )
    run.plot(best_of="lr")
    assert run.phases()[["k", "lr"]].to_numpy().tolist() == [[2, 0.2]]


@pytest.mark.filterwarnings("ignore:.*not finished")
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_no_learning_rate_wins_before_a_rival_whose_precision_is_not_yet_known(precision, tmp_path):
    made_up(tmp_path, tiny(Plain, k="1,2,3", lr=0.1), lambda cell: None, engine="")
    for k, used in {1: precision, 2: "fp32", 3: "bf16"}.items():
        made_up(tmp_path, tiny(Plain, k=k, lr=0.1), engine=f"cpu {used}")
    run = made_up(tmp_path, tiny(Plain, k=1, lr="0.1,0.2"), lambda cell: None, engine="")
    run.plot(best_of="lr")
    assert sorted(run.phases()["k"]) == [2, 3]


@pytest.mark.filterwarnings("ignore:.*not finished")
def test_a_precision_that_is_not_yet_known_is_not_a_candidate_for_the_best(tmp_path):
    made_up(tmp_path, tiny(Plain, seed=0), loss=lambda cell: 2, engine="cpu fp32")
    made_up(tmp_path, tiny(Plain, seed=0), loss=lambda cell: 1, engine="cpu bf16")
    run = made_up(tmp_path, tiny(Plain, seed=1), lambda cell: None, engine="")
    run.plot(best_of="precision")
    assert run.table("tried").query("chosen")["precision"].tolist() == ["bf16"]


@pytest.mark.parametrize(
    ("values", "command", "cause"),
    [
        ({}, "plot", "is finished yet"),
        ({0.1: 1}, "plot --best-of lr", "--best-of lr is waiting for unfinished cells"),
        ({0.1: math.nan, 0.2: math.nan}, "eval", "every finished cell has diverged"),
    ],
)
def test_a_folder_with_nothing_to_show_names_the_cause(values, command, cause, tmp_path):
    made_up(tmp_path, tiny(Plain, lr="0.1,0.2"), lambda cell: values.get(cell["lr"]))
    result = cli(command, tmp_path)
    assert result.exit_code == 1 and cause in result.output, result.output


@pytest.mark.parametrize(
    ("values", "given", "expected"),
    [
        (["1", "01", "NA"], "01", ["01"]),
        (["1", "01", "NA"], 1, ["1"]),
        (["1", "01", "NA"], "NA, 1", ["1", "NA"]),
        ([1, 2, 4, math.inf], "01,inf", [1, math.inf]),
        ([1, 2, 3, 4], "1:4", [1, 2, 4]),
        ([0.1 + 0.2, 0.4], "0.1:0.3:0.1", [0.1 + 0.2]),
        ([True, False], "off", [False]),
        ([8, "7-9"], ["7-9", "8"], [8, "7-9"]),
        (["10,100", ""], "10,100", ["10,100"]),
        ([290, 291, 5], "291:100000:1", [291]),
    ],
)
def test_a_filter_reads_text_as_text_and_numbers_as_numbers(values, given, expected):
    assert picked(values, "mine", given) == expected


def test_a_filter_reports_the_values_that_no_cell_has():
    assert absent_values([3e-3, 1e-2], "lr", "1e-2,1e-4") == ["0.0001"]
