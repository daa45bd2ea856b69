"""A code change that affects training is refused. One that affects only evaluation re-evaluates the stored weights."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fasticl
from fasticl.errors import RunFolderError
from fasticl.evaluation import reevaluate
from tests.helpers import cli, edit, ramp, stored, tiny, train

pytestmark = pytest.mark.usefixtures("project")
TABLE = (
    "SHAPES = {'a': lambda x: x, 'b': lambda x: x.sin(), 'c': lambda x: x.abs(), 'd': lambda x: x.tanh()}\n\n\nclass"
)


def test_a_code_change_that_affects_only_one_cell_of_many_is_refused():
    edit("ramp.py", "class", TABLE, "x[..., 0])", "SHAPES[self.label](x[..., 0]))")
    train(ramp(label="a,b,c,d"), "run")
    edit("ramp.py", "x.sin()", "x.cos()")
    with pytest.raises(RunFolderError, match="other code for Ramp"):
        train(ramp(label="a,b,c,d"), "run")


def test_a_code_change_that_acts_too_late_in_training_to_alter_the_fingerprint_is_refused():
    train(ramp(), "run")
    edit("ramp.py", "x = rng", "x = (rng.step[0] != 17) * rng")
    with pytest.raises(RunFolderError, match=r"other code.*code.\w+.ramp.py"):
        train(ramp(), "run")


def test_a_change_in_an_imported_file_is_refused_after_most_seeds_are_removed():
    run = train(ramp(seeds=5), "run")
    run.remove(seed="0,2,4")
    run.purge()
    edit("levels.py", "GAIN = 1.0", "GAIN = 9.0")
    with pytest.raises(RunFolderError, match="other code"):
        train(ramp(seeds=5), "run")


def test_editing_comments_or_code_that_the_task_never_uses_repeats_no_training_or_evaluation(capsys):
    train(ramp(), "run")
    edit(
        "ramp.py", "# leaves", "# it leaves", "import os", "import os, sys\nx = slope = 3\n\ndef unused():\n    pass\n"
    )
    edit("levels.py", "GAIN", "OTHER = 5\nGAIN")
    fasticl.train(ramp(), "run")
    stderr = capsys.readouterr().err
    assert "already trained" in stderr and "evaluated again" not in stderr


BLOCK = """
import os
import torch

def block(x, training):
    probability, activation = os.environ.get("BLOCK", "0 relu").split()
    return torch.nn.functional.dropout(getattr(torch, activation)(x), float(probability), training)
"""


@pytest.mark.parametrize("how", ["text", "outside"])
@pytest.mark.parametrize("change", ["0.8 relu", "0 sin"])
def test_a_change_in_a_models_block_is_detected_in_training_mode_and_behind_a_zero_output_layer(
    change, how, monkeypatch
):
    Path("blocks.py").write_text(BLOCK)
    edit(
        "net.py",
        "from torch",
        "from blocks import block\nfrom torch",
        "self.first(x).tanh()",
        "block(self.first(x), self.training)",
    )
    edit("net.py", "\n    def forward", "        nn.init.zeros_(self.last.weight)\n\n    def forward")
    inputs, expected = torch.ones(1, 4, 2), train(ramp("net.py:Net"), "run", "reference").model()(torch.ones(1, 4, 2))
    if how == "text":
        edit("blocks.py", "0 relu", change)
        with pytest.warns(UserWarning, match="has changed since"):
            assert torch.equal(fasticl.Run("run").model()(inputs), expected)
    else:
        monkeypatch.setenv("BLOCK", change)
    with pytest.raises(RunFolderError, match=r"other code|other numbers"):
        train(ramp("net.py:Net"), "run", "reference")
    with pytest.raises(RunFolderError, match=r"other code|other numbers"):
        fasticl.Run("run", model="net.py:Net").model()


CONFIG = {"a": 1.0, "b": 1.0, "c": 1.0, "d": 1.0, "test": 2.0}


class Scaled(fasticl.Task):
    key: str = "a"
    factor: float = 1.0

    def sample(self, rng):
        x = rng.normal(4, 2)
        return fasticl.Prompts(x, self.factor * CONFIG[self.key] * x[..., 0])

    def tests(self):
        return {"other": self.replace(factor=CONFIG["test"])}


def test_a_change_in_a_global_value_is_detected_in_every_cell(monkeypatch):
    def losses(out):
        return train(tiny(Scaled, "gru", key="a,b,c,d", steps=3), out).results()["loss"].tolist()

    first = losses("run")
    with monkeypatch.context() as patch, pytest.raises(RunFolderError, match="when Scaled gave other numbers"):
        patch.setitem(CONFIG, "b", 1.01)
        losses("run")
    monkeypatch.setitem(CONFIG, "test", 3.0)
    assert losses("run") == losses("fresh") != first


def test_a_module_that_the_program_has_imported_is_shared_with_the_task(monkeypatch, project):
    monkeypatch.syspath_prepend(project)
    monkeypatch.setitem(__import__("sys").modules, "levels", __import__("levels"))
    __import__("levels").STEEP = 7.0
    try:
        assert ramp().cells[0].task.tests()["steep"].slope == 7
    finally:
        monkeypatch.undo()
        del __import__("sys").modules["levels"]


def tables(folder):
    return {path.name: path.read_text() for path in Path(folder).glob("*.csv")}


def train_and_evaluate(out):
    run = train(ramp(evals=3, seeds=2), out)
    if not run.data.evaluations:
        run.evaluate(set={"slope": "1,3"})
    return run


def test_changed_evaluation_code_updates_every_evaluated_step_and_every_stored_evaluation():
    before = stored(train_and_evaluate("run"))
    edit("levels.py", "STEEP = 2.0", "STEEP = 9.0")
    after = stored(train_and_evaluate("run"))
    np.testing.assert_equal(
        {i: arrays for i, (_, arrays) in after.items()}, {i: arrays for i, (_, arrays) in before.items()}
    )
    train_and_evaluate("fresh")
    assert {"training.csv", "eval.csv"} < tables("run").keys()
    assert tables("run") == tables("fresh")


def test_interrupting_a_reevaluation_and_undoing_the_edit_restores_the_original_tables(monkeypatch):
    train_and_evaluate("run")
    first, reevaluate_cell = tables("run"), reevaluate._reevaluate_cell

    def interrupt_after_one_cell(*arguments):
        reevaluate_cell(*arguments)
        raise KeyboardInterrupt

    edit("levels.py", "STEEP = 2.0", "STEEP = 9.0")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="eval.csv"):
        patch.setattr(reevaluate, "_reevaluate_cell", interrupt_after_one_cell)
        train_and_evaluate("run")
    assert pd.read_csv("run/cells.csv")["status"].tolist() == ["done", "untested"]
    assert set(pd.read_csv("run/results.csv")["seed"]) == {0}
    assert "eval.csv" not in tables("run")

    edit("levels.py", "STEEP = 9.0", "STEEP = 2.0")
    train_and_evaluate("run")
    assert tables("run") == first


def test_eval_does_not_use_evaluation_code_that_changed_after_the_last_train_grid():
    train(ramp(), "run")
    edit("levels.py", "STEEP = 2.0", "STEEP = 9.0")
    assert "Run its train-grid again first" in cli("eval run --task ramp.py:Ramp").output
    assert "ramp.py has changed since the last train-grid" in cli("eval run").output
    assert pd.read_csv("run/eval.csv").equals(pd.read_csv("run/results.csv"))
