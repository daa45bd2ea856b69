"""`fasticl remove`, `restore` and `purge`."""

import pandas as pd
import pytest

import fasticl
from fasticl.errors import RunFolderError
from tests.helpers import cli, tiny
from tests.made_up import Plain, made_up

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.fixture
def run(tmp_path):
    run = made_up(tmp_path, tiny(Plain, k="1,2,3", seeds=2), lambda cell: cell["k"])
    run.plot()
    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != "written.json"}


def listed(run):
    """Returns the loss of each configuration in phases.csv, which equals its k."""
    return pd.read_csv(run.path / "phases.csv")["train"].tolist()


def test_a_dry_run_lists_the_cells_and_changes_nothing(run):
    before = contents(run.path)
    lines = cli("remove --dry-run", run.path, "--k", "2").output.splitlines()
    assert [line.split() for line in lines[:3]] == [["seed", "k"], ["0", "2"], ["1", "2"]]
    assert (lines[-1], run.remove(k=2, dry_run=True)) == ("This would remove 2 cells.", 2)
    assert contents(run.path) == before


def test_each_remove_can_be_undone(run):
    before = (run.path / "results.csv").read_bytes()
    assert [run.remove(k=1), run.remove(k=3), listed(run)] == [2, 2, [2]]
    assert (cli("restore", run.path).output, listed(run)) == ("Restored 2 cells.\n", [2, 3])
    assert run.restore() == 2
    assert (run.path / "results.csv").read_bytes() == before
    assert "nothing to restore" in cli("restore", run.path).output


def test_retraining_a_removed_cell_adds_a_new_cell_and_keeps_the_removed_one(run):
    run.remove(k=3)
    again = made_up(run.path, tiny(Plain, k="1,2,3", seed=0), lambda cell: 7)
    assert again.restore() == 1
    assert again.results().query("k == 3")["loss"].tolist() == [7, 3]
    assert len(list(run.path.glob("cells/*"))) == 7


def test_purge_deletes_only_removed_cells(run):
    run.remove(k="2,3")
    assert cli("purge", run.path).output == "Deleted 4 cells.\n"
    assert (len(list(run.path.glob("cells/*"))), fasticl.Run(run.path).status().done) == (2, 2)


def test_a_selection_of_all_cells_or_of_none_is_refused(run):
    assert "all 6 cells" in cli("remove", run.path).output
    assert "Choose k from: 1, 2, 3" in cli("remove", run.path, "--k", "4").output


@pytest.mark.parametrize("failure", [KeyboardInterrupt, RunFolderError])
def test_an_interrupted_remove_leaves_no_stale_table_and_finishes_when_repeated(failure, run, monkeypatch):
    def fail(*_):
        raise failure

    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr("fasticl.store.outputs.atomic_write", fail)
        run.remove(k=1)
    assert not list(run.path.glob("*.csv"))
    assert cli("remove", run.path, "--k", "1").exit_code == 0
    assert listed(run) == [2, 3]


def test_a_long_range_is_parsed_once_however_many_values_the_cells_have(tmp_path, monkeypatch):
    from fasticl.settings.setting import Setting

    run, calls, read = made_up(tmp_path, tiny(seeds=20)), [], Setting._parse_range
    monkeypatch.setattr(Setting, "_parse_range", lambda *arguments: calls.append(1) or read(*arguments))
    assert (run.remove(seed="15:100000:1"), len(calls)) == (5, 1)
