import pytest

import fasticl
from tests.helpers import assert_same_cells, cli, edit, ramp, tiny, train
from tests.made_up import made_up

pytestmark = pytest.mark.usefixtures("no_figures")


def test_a_merged_folder_is_the_one_that_was_trained_whole(tmp_path):
    whole = train(tiny(phi="30,90", lr="1e-3,2e-3", snapshots="10"), tmp_path / "whole")
    here, there = (train(tiny(phi="30,90", lr=lr, snapshots="10"), tmp_path / str(lr)) for lr in (1e-3, 2e-3))
    for run in (whole, here):
        run.evaluate(baselines=False, delta=0, step="10,30")
    assert "Copied 2 cells" in cli("merge", here.path, there.path).output
    for name in ("results.csv", "phases.csv", "eval.csv"):
        assert (here.path / name).read_bytes() == (whole.path / name).read_bytes()
    assert_same_cells(fasticl.Run(here.path), whole)
    assert here.merge(there.path) == 0


def test_other_tasks_are_not_merged(tmp_path):
    first, second = (made_up(tmp_path / task, tiny(task)).path for task in ("cap", "raventos"))
    assert "differ in their tasks" in cli("merge", first, second).output


def test_a_damaged_cell_is_named_and_left_to_be_trained(tmp_path):
    here, there = (made_up(tmp_path / str(seed), tiny(seed=seed)) for seed in (0, 1))
    (file,) = there.path.glob("cells/*")
    file.write_bytes(file.read_bytes()[:-9])
    assert f"{file} is damaged" in cli("merge", here.path, there.path).output
    assert (here.status().done, here.status().waiting) == (1, 1)


def test_the_same_cell_in_two_precisions_is_two_cells(tmp_path):
    here, there = (made_up(tmp_path / kind, tiny(), engine=f"triton {kind}") for kind in ("bf16", "fp32"))
    assert here.merge(there.path) == 1
    assert here.table("cells")[["precision", "status"]].to_numpy().tolist() == [["bf16", "done"], ["fp32", "done"]]


def test_folders_whose_imports_differed_are_not_merged(project):
    first = train(ramp(seed=0), "first")
    edit("levels.py", "GAIN = 1.0", "GAIN = 9.0")
    with pytest.raises(fasticl.FasticlError, match="differ in the code of Ramp"):
        first.merge(train(ramp(seed=1), "second").path)


def test_nor_are_folders_whose_code_read_other_values(project, monkeypatch):
    edit("levels.py", "GAIN = 1.0", "import os\nGAIN = float(os.environ['GAIN'])")
    for seed in (1, 2):
        monkeypatch.setenv("GAIN", str(seed))
        train(ramp(seed=seed), str(seed))
    assert "differ in what their code does" in cli("merge 1 2").output


def test_a_model_brings_its_code(project):
    first = train(ramp(), "first")
    first.merge(train(ramp("net.py:Net"), "second").path)
    (project / "net.py").unlink()
    assert type(fasticl.Run("first").model(model="Net")).__name__ == "Net"
