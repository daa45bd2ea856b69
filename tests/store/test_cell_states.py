"""`status`, the tables, the estimate, `restore` and resuming all agree on the state of a cell."""

import sys
import threading
from pathlib import Path

import pandas as pd
import pytest

import fasticl
from fasticl.backends.stack import Stack
from fasticl.evaluation import reevaluate
from fasticl.store.folder import Folder
from fasticl.training.progress import Progress
from fasticl.training.writer import in_background
from tests.helpers import assert_same_cells, cli, edit, ramp, stop_after, tiny, train

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore::UserWarning")]


def done_counts(grid, folder):
    """Returns the set of the numbers of finished cells that `status`, two tables and the estimate report."""
    run = fasticl.Run(folder)
    by_estimate = len(grid) - fasticl.estimate(grid, folder, backend="cpu").cells
    by_table = (run.table("cells")["status"] == "done").sum()
    return {run.status().done, by_table, run.results()["seed"].nunique(), by_estimate}


def ctrl_c(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_a_cell_that_has_lost_a_snapshot_is_not_done_and_is_trained_again(damage, tmp_path):
    grid = tiny(model="gru", seeds=2, snapshots="0,10")
    whole, run = train(grid, tmp_path / "whole"), train(grid, tmp_path / "run")
    damage(lost := run.data.folder.snapshot(run.data.cell_ids[1], 10))
    assert done_counts(grid, run.path) == {1}
    assert str(lost) in str(run.status()) and "Finished" not in str(run.status())

    run = train(grid, run.path)
    assert done_counts(grid, run.path) == {2}
    assert_same_cells(run, whole)
    assert len(run.evaluate(step="all", delta=0, baselines=False)) == 6


def test_the_writer_does_nothing_after_a_job_that_failed():
    written, go = [], threading.Event()

    def fail():
        go.wait()
        raise OSError

    with pytest.raises(OSError), in_background(9) as write:
        for job in (fail, lambda: written.append("cell"), lambda: written.append("report")):
            write(job)
        go.set()
    assert not written


def test_a_cell_that_is_restored_after_a_killed_purge_is_not_done(tmp_path):
    grid = tiny(model="gru", seeds=2, snapshots="10")
    run = train(grid, tmp_path)
    snapshot = run.data.folder.snapshot(run.data.cell_ids[1], 10)
    run.remove(seed=1)
    snapshot.unlink()
    run.restore()
    assert done_counts(grid, tmp_path) == {1}


def test_a_cell_that_is_restored_after_an_edit_of_the_evaluation_code_is_evaluated_again(project):
    train(ramp(seeds=2), "run").remove(seed=1)
    edit("levels.py", "STEEP = 2.0", "STEEP = 9.0")
    train(ramp(), "run").restore()
    assert done_counts(ramp(seeds=2), "run") == {2}
    pd.testing.assert_frame_equal(fasticl.Run("run").results(), train(ramp(seeds=2), "fresh").results())


def test_a_run_that_is_interrupted_during_reevaluation_is_not_reported_as_finished(project, monkeypatch):
    train(ramp(seeds=2), "run")
    edit("levels.py", "STEEP = 2.0", "STEEP = 9.0")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(reevaluate, "_reevaluate_cell", ctrl_c)
        train(ramp(seeds=2), "run")
    assert done_counts(ramp(seeds=2), "run") == {0}
    assert "2 untested" in cli("status run").output and "command to resume" in cli("status run").output


def test_an_interrupted_restore_that_is_run_again_undoes_only_one_remove(tmp_path, monkeypatch):
    run = train(tiny(model="gru", seeds=3), tmp_path)
    run.remove(seed=1), run.remove(seed=2)
    with monkeypatch.context() as patch:
        patch.setattr("fasticl.runs.edit.publish", ctrl_c)
        assert cli("restore", tmp_path).exit_code == 130
    for seeds in ({0, 2}, {0, 1, 2}):
        assert "Restored 1 cell" in cli("restore", tmp_path).output
        assert set(pd.read_csv(tmp_path / "results.csv")["seed"]) == seeds


def test_a_run_that_was_stopped_in_its_last_evaluation_resumes_on_a_terminal(tmp_path, monkeypatch):
    grid = tiny(model="gru")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, Stack, "predict", 1)
        train(grid, tmp_path)
    assert (fasticl.Run(tmp_path).status().under_way, fasticl.Run(tmp_path).status().share) == (1, 1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert Progress(Folder(tmp_path), False, print)._has_bars
    assert fasticl.train(grid, tmp_path, backend="cpu", draw=False).status().done == 1


def test_a_merge_lists_the_other_folders_snapshots_once(tmp_path, monkeypatch):
    ours, theirs = (
        train(tiny(model="gru", seed=seeds, snapshots="0,10"), tmp_path / seeds) for seeds in ("0", "1,2,3")
    )
    listings, glob = [], Path.glob
    monkeypatch.setattr(Path, "glob", lambda path, pattern: listings.append(path) or glob(path, pattern))
    assert ours.merge(theirs.path) == 3
    assert listings.count(theirs.path / "snapshots") == 1
    assert len(list((ours.path / "snapshots").iterdir())) == 8
