"""`fasticl merge` copies the cells of one run folder into another."""

import pytest

import fasticl
from fasticl.errors import RunFolderError
from tests.helpers import assert_same_cells, cli, edit, ramp, tiny, train
from tests.made_up import made_up

pytestmark = pytest.mark.usefixtures("no_figures")


def test_a_merged_folder_equals_one_that_was_trained_in_a_single_command(tmp_path):
    whole = train(tiny(phi="30,90", lr="1e-3,2e-3", snapshots="10"), tmp_path / "whole")
    destination, source = (train(tiny(phi="30,90", lr=lr, snapshots="10"), tmp_path / str(lr)) for lr in (1e-3, 2e-3))
    for run in (whole, destination):
        run.evaluate(baselines=False, delta=0, step="10,30")
    assert "Copied 2 cells" in cli("merge", destination.path, source.path).output
    for name in ("results.csv", "phases.csv", "eval.csv"):
        assert (destination.path / name).read_bytes() == (whole.path / name).read_bytes()
    assert_same_cells(fasticl.Run(destination.path), whole)
    assert destination.merge(source.path) == 0


def test_folders_of_different_tasks_are_not_merged(tmp_path):
    first, second = (made_up(tmp_path / task, tiny(task)).path for task in ("cap", "raventos"))
    assert "differ in their tasks" in cli("merge", first, second).output


def test_a_damaged_cell_is_reported_and_left_to_be_trained(tmp_path):
    destination, source = (made_up(tmp_path / str(seed), tiny(seed=seed)) for seed in (0, 1))
    (file,) = source.path.glob("cells/*")
    file.write_bytes(file.read_bytes()[:-9])
    assert f"{file} is damaged" in cli("merge", destination.path, source.path).output
    assert (destination.status().done, destination.status().waiting) == (1, 1)


def test_the_same_cell_in_two_precisions_is_two_cells(tmp_path):
    destination, source = (made_up(tmp_path / kind, tiny(), engine=f"triton {kind}") for kind in ("bf16", "fp32"))
    assert destination.merge(source.path) == 1
    assert destination.table("cells")[["precision", "status"]].to_numpy().tolist() == [
        ["bf16", "done"],
        ["fp32", "done"],
    ]


def test_folders_whose_imported_code_differs_are_not_merged(project):
    first = train(ramp(seed=0), "first")
    edit("levels.py", "GAIN = 1.0", "GAIN = 9.0")
    with pytest.raises(RunFolderError, match="differ in the code of Ramp"):
        first.merge(train(ramp(seed=1), "second").path)


def test_folders_whose_identical_code_computed_different_numbers_are_not_merged(project, monkeypatch):
    edit("levels.py", "GAIN = 1.0", "import os\nGAIN = float(os.environ['GAIN'])")
    for seed in (1, 2):
        monkeypatch.setenv("GAIN", str(seed))
        train(ramp(seed=seed), str(seed))
    assert "differ in the numbers that their user-defined code computes" in cli("merge 1 2").output


def test_merging_copies_the_code_of_a_user_defined_model(project):
    first = train(ramp(), "first")
    first.merge(train(ramp("net.py:Net"), "second").path)
    (project / "net.py").unlink()
    assert type(fasticl.Run("first").model(model="Net")).__name__ == "Net"
