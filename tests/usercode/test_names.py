"""A name that a user gives to a setting, an evaluation condition or a metric cannot corrupt a table or a figure."""

import math
import os
from pathlib import Path

import pandas as pd
import pytest

import fasticl
from fasticl.errors import UserCodeError
from tests.helpers import cli, copy_project, edit, options, ramp, tiny, train
from tests.made_up import Plain, made_up

NAMES = "mean high low met place size chosen diverged no_context parameters origin variant status shown value cell K"


@pytest.mark.parametrize("name", NAMES.split())
def test_a_setting_keeps_its_name_and_its_values_in_every_table_and_figure(name, tmp_path):
    task = type("Mine", (Plain,), {"__annotations__": {name: float}, name: 1.0})
    grid = tiny(task, "gru", lr="0.1,0.2", **{name: "1,2,3"})
    run = made_up(tmp_path, grid, lambda cell: 2 ** (1.5 - cell[name]), loss=lambda cell: cell["lr"])
    run.plot(best_of="lr", along=name)
    assert run.phases()[[name, "lr", "phase"]].to_numpy().tolist() == [
        [1, 0.1, "neither"],
        [2, 0.1, "learns"],
        [3, 0.1, "learns"],
    ]
    assert sorted(run.table("tried")[name]) == [1, 1, 2, 2, 3, 3]
    assert run.boundary()["critical"].tolist() == pytest.approx([1.5])
    figure = run.chart(name, "lr", colour="loss")
    assert figure.axes[0].get_xlabel() == name.replace("_", " ")
    assert figure.axes[0].collections[0].get_array().ravel().tolist() == pytest.approx([2**0.5, 2**-0.5, 2**-1.5])


def test_labels_that_look_like_numbers_or_blanks_stay_text(project):
    run = train(ramp(label="None,NA,1,01"), "run")
    run.evaluate()
    assert fasticl.Run("run").table("eval")["label"].unique().tolist() == ["01", "1", "NA", "None"]
    assert "Removed 1 cell." in cli("remove run --label 01").output
    assert fasticl.Run("run").table("cells")["label"].tolist() == ["1", "NA", "None"]


def test_user_supplied_text_is_never_a_spreadsheet_formula_in_a_csv_file(project):
    edit("ramp.py", '"steep"', '"=1+1"')
    train(ramp(label=["@x", "'=y"], steps=1), "run")
    rows = [line.split(",")[1:3] for line in Path("run/results.csv").read_text().splitlines()[2::2]]
    assert rows == [["''=y", "'=1+1"], ["'@x", "'=1+1"]]


class Odd(Plain):
    phases = {"learns": "no_context"}  # noqa: RUF012

    def tests(self):
        return {"no_context": self, "seeds": self}

    def test_metrics(self, prompts, outputs):
        return dict.fromkeys(
            ["phase diagram", "a b", "a-b", "A b", "Loss", "eval", "distance_ridge", "é"], outputs[..., 0]
        )


def test_evaluation_conditions_and_metrics_never_overwrite_a_built_in_column_or_figure(tmp_path):
    run = made_up(tmp_path, tiny(Odd, "gru"), lambda cell: {"no_context": 0.25, "seeds": 7}[cell["test"]])
    scores = run.table("scores").iloc[0]
    assert (scores["no_context"], scores["no_context_"], scores["seeds"]) == (0.25, False, 7)
    assert run.phases()[["phase", "no_context", "no_context_"]].to_numpy().tolist() == [["learns", 0.25, 0]]
    figures = run.figures()
    assert len({name.lower() for name in figures}) == len(figures) == 10
    assert figures["phase-diagram"].axes[1].get_title() == "phase"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("    label", "    draw: int = 1\n    label", "setting 'draw', a name that fasticl uses"),
        ('"steep"', '"train_b"', "both make the score 'train_b_c'"),
        ('"b_c"', '"loss_zero"', "second column 'loss_zero'"),
    ],
)
def test_names_that_would_be_ambiguous_are_refused_before_training(old, new, message, project):
    with open("ramp.py", "a") as file:
        file.write("\n    def test_metrics(self, prompts, outputs):\n")
        file.write('        return dict.fromkeys(["c", "b_c"], outputs[..., 0])\n')
        file.write('\n    def test_baselines(self, prompts):\n        return {"zero": 0 * prompts.targets}\n')
    edit("ramp.py", old, new)
    with pytest.raises(UserCodeError, match=message):
        ramp()


def test_the_argument_of_scores_can_look_up_any_result_but_lists_only_the_losses(project):
    with open("ramp.py", "a") as file:
        file.write("\n    def scores(self, losses):\n")
        file.write('        return {"train": losses["steep_loss"], "count": len(losses)}\n')
    run = train(ramp(), "run")
    assert run.table("scores")[["train", "count"]].to_numpy().tolist() == [[run.results()["loss"][1], 2]]


def test_a_numeric_setting_may_be_infinite(project):
    edit("ramp.py", "    label", "    limit: float = float('inf')\n    label")
    train(ramp(limit="-inf,1,inf"), "run")
    assert fasticl.Run("run").table("cells")["limit"].tolist() == [-math.inf, 1, math.inf]
    assert "Removed 1 cell." in cli("remove run --limit inf").output


def test_a_user_defined_setting_keeps_its_name_when_the_built_in_model_has_the_same_one(project, capsys):
    edit("ramp.py", "    label", "    width: str = 'wide'\n    label")
    run = fasticl.train(
        fasticl.Grid("ramp.py:Ramp", model="gru", preset="laptop", steps=2, width="a,b", model_width=5), "run"
    )
    assert "To set the one of gru, use --model-width" in capsys.readouterr().err
    assert run.table("cells")[["width", "model_width"]].to_numpy().tolist() == [["a", 5], ["b", 5]]
    assert fasticl.Run("run").model(width="b").width == 5


def test_a_models_setting_never_reaches_the_tasks_fused_sampler(project):
    Path("net.py").write_text(Path("net.py").read_text().replace("width", "dim"))
    grid = fasticl.Grid(model="net.py:Net", preset="laptop", dim=6, task_dim=2, steps=3)
    fast, plain = (train(grid, backend, backend) for backend in ("cpu", "reference"))
    assert fast.model().first.weight.shape == (6, 2)
    pd.testing.assert_frame_equal(fast.results(), plain.results(), rtol=1e-4)


def test_a_recipe_finds_its_files_in_a_folder_with_a_comma(tmp_path):
    folder = copy_project(tmp_path / "a,b")
    (folder / "mine.toml").write_text('task = "ramp.py:Ramp"\nmodel = "net.py:Net,gru"')
    assert [cell["model"] for cell in fasticl.Recipe(folder / "mine.toml", "laptop").grid] == ["Net", "gru"]


@pytest.mark.posix
def test_non_ascii_arguments_are_decoded_correctly_in_an_ascii_locale(project):
    typed = "é".encode().decode("ascii", "surrogateescape")
    assert os.fsencode(typed) == "é".encode()
    words = options(task="ramp.py:Ramp", model="gru", width=5, heads=None, mlp_ratio=None, dim=None, examples=None)
    assert cli("train-grid --out run --label", f"{typed},b", *words).exit_code == 0
    assert pd.read_csv("run/cells.csv")["label"].tolist() == ["b", "é"]
