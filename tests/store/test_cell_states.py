"""A cell has one state, which `status`, the tables, the estimate, `restore` and resuming all see."""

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


def seen_as_done(grid, folder):
    """How many cells are done, by `status`, by two tables and by the estimate."""
    run = fasticl.Run(folder)
    by_estimate = len(grid) - fasticl.estimate(grid, folder, backend="cpu").cells
    by_table = (run.table("cells")["status"] == "done").sum()
    return {run.status().done, by_table, run.results()["seed"].nunique(), by_estimate}


def ctrl_c(*_, **__):
    raise KeyboardInterrupt


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:99])])
def test_a_cell_that_has_lost_a_snapshot_is_not_done_and_is_trained_again(harm, tmp_path):
    grid = tiny(model="gru", seeds=2, snapshots="0,10")
    whole, run = train(grid, tmp_path / "whole"), train(grid, tmp_path / "run")
    harm(lost := run.data.folder.snapshot(run.data.cell_ids[1], 10))
    assert seen_as_done(grid, run.path) == {1}
    assert str(lost) in str(run.status()) and "Finished" not in str(run.status())

    run = train(grid, run.path)
    assert seen_as_done(grid, run.path) == {2}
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
    assert seen_as_done(grid, tmp_path) == {1}


def test_a_cell_that_is_restored_after_an_edit_of_the_tests_is_evaluated_again(project):
    train(ramp(seeds=2), "run").remove(seed=1)
    edit("levels.py", "STEEP = 2.0", "STEEP = 9.0")
    train(ramp(), "run").restore()
    assert seen_as_done(ramp(seeds=2), "run") == {2}
    pd.testing.assert_frame_equal(fasticl.Run("run").results(), train(ramp(seeds=2), "fresh").results())


def test_after_ctrl_c_in_a_new_evaluation_nothing_says_that_the_run_is_finished(project, monkeypatch):
    train(ramp(seeds=2), "run")
    edit("levels.py", "STEEP = 2.0", "STEEP = 9.0")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(reevaluate, "_test_cell", ctrl_c)
        train(ramp(seeds=2), "run")
    assert seen_as_done(ramp(seeds=2), "run") == {0}
    assert "2 untested" in cli("status run").output and "carries on" in cli("status run").output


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
