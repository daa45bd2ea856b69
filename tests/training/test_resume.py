"""An interrupted, extended or damaged run resumes, and gives the same results as an uninterrupted one."""

import json
import shutil
import signal
import time
from types import SimpleNamespace

import psutil
import pytest

import fasticl
from fasticl.backends.choose import make_stack
from fasticl.backends.stack import Engine
from fasticl.errors import RunFolderError
from fasticl.settings import presets
from fasticl.store.cellfile import write_cell
from fasticl.store.folder import Folder
from fasticl.training.loop import train_stack
from fasticl.training.worker import Callback, WorkerConfig
from tests.helpers import assert_same_cells, checkpoints, cli, options, spawn, stop_after, stored, tiny, train, wait_for

LONG = dict(phi="40,80,120", steps=60_000, evals=3)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train(tiny(**LONG), tmp_path_factory.mktemp("uninterrupted"))


def assert_resumes(folder, uninterrupted):
    result = cli("train-grid", *options(**LONG, out=folder))
    assert result.exit_code == 0
    assert "from checkpoints" in result.output
    assert_same_cells(fasticl.Run(folder), uninterrupted)
    assert (folder / "results.csv").read_bytes() == (uninterrupted.path / "results.csv").read_bytes()
    assert not list(folder.rglob("*.partial"))


def test_after_kill_9_the_same_command_ends_with_the_same_numbers(tmp_path, uninterrupted):
    process = spawn("train-grid", *options(**LONG, out=tmp_path, checkpoint_every=0, workers=1))
    wait_for(lambda: any(1000 < step < 40_000 for step in checkpoints(tmp_path)))
    psutil.Process(process.pid).suspend()

    assert "Running" in cli("status", tmp_path).output
    second = cli("train-grid", *options(**LONG, out=tmp_path))
    assert second.exit_code == 1
    assert "Another fasticl process" in second.output

    process.kill()
    process.communicate()
    assert "Not running" in cli("status", tmp_path).output
    assert_resumes(tmp_path, uninterrupted)


@pytest.mark.posix
@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_ctrl_c_writes_checkpoints_and_leaves_no_traceback(number, tmp_path, uninterrupted):
    process = spawn("train-grid", *options(**LONG, out=tmp_path, workers=1))
    wait_for(lambda: list(tmp_path.glob("cells/*.safetensors")))
    time.sleep(0.05)  # into the second cell
    process.send_signal(number)
    output = process.communicate()[0]

    assert process.returncode == 130
    assert "run the same command to resume" in output
    assert "Traceback" not in output
    assert "\r" not in output  # plain lines in a pipe
    assert_resumes(tmp_path, uninterrupted)


@pytest.mark.slow
def test_a_full_disk_is_reported_and_loses_nothing(tmp_path, uninterrupted):
    process = spawn("train-grid", *options(**LONG, out=tmp_path, checkpoint_every=0))
    wait_for(lambda: checkpoints(tmp_path))
    psutil.Process(process.pid).rlimit(psutil.RLIMIT_FSIZE, (2000, 2000))  # from now on every checkpoint is cut short
    output = process.communicate()[0]

    assert process.returncode == 1
    assert "Free some space" in output
    assert "Traceback" not in output
    assert not fasticl.Run(tmp_path).status().damaged
    assert_resumes(tmp_path, uninterrupted)


@pytest.mark.slow
def test_a_stack_resumes_from_checkpoints_at_different_steps(tmp_path):
    grid, config = tiny(seeds=3, steps=40, evals=10), WorkerConfig(Folder(tmp_path / "interrupted"))

    class StopAt(Callback):
        def reached(self, cell, report):
            if report.step > 10 * cell["seed"]:
                self.stop.set()

    for cell in grid.cells[:2]:
        train_stack(make_stack(Engine("reference"), cell, 1), [cell], config, StopAt())
    steps = {files.step for files in config.folder.survey(cell.id for cell in grid.cells[:2])}
    assert len(steps) == 2
    assert max(steps) < 40

    resumed, whole = (train(grid, tmp_path / name, "reference").results() for name in ("interrupted", "whole"))
    assert resumed["mse"].tolist() == pytest.approx(whole["mse"].tolist(), rel=1e-4)


def test_a_save_that_outlasts_the_interval_leaves_a_whole_interval_to_train(tmp_path, monkeypatch):
    clock, saves = [0.0], []
    (cell,) = tiny(steps=40).cells
    stack = make_stack(Engine("cpu"), cell, 1)
    advance = stack.advance

    def advance_one_step_per_second(start, stop):
        clock[0] += 1
        return advance(start, start + 1)

    def slow_write(job):
        clock[0] += 100
        saves.append(job)

    monkeypatch.setattr(stack, "advance", advance_one_step_per_second)
    monkeypatch.setattr("fasticl.training.loop.time", SimpleNamespace(monotonic=lambda: clock[0]))
    train_stack(stack, [cell], WorkerConfig(Folder(tmp_path), checkpoint_seconds=10), Callback(), slow_write)
    assert [job.args[1].step for job in saves if job.func is write_cell] == [10, 20, 30, 40]


def test_a_wider_grid_trains_only_the_new_cells(tmp_path):
    train(tiny(phi=60), tmp_path / "grown")
    (first,) = (tmp_path / "grown/cells").iterdir()
    before = first.stat()

    wide = dict(phi="30,60", seeds=2, lr="2e-3,1e-3")
    assert (
        "Training 7 cells; 1 are already trained" in cli("train-grid", *options(**wide, out=tmp_path / "grown")).output
    )
    assert (first.stat().st_ino, first.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    train(tiny(**wide), tmp_path / "at-once")
    assert (tmp_path / "grown/results.csv").read_bytes() == (tmp_path / "at-once/results.csv").read_bytes()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (dict(steps=31), "--steps 30, not 31"),
        (dict(lr="1e-3,3e-3"), "sweep both with --lr 0.002,0.001,0.003"),
        (dict(task="raventos"), "holds task cap, not raventos"),
        (dict(model="lstm"), "--model transformer, not lstm"),
    ],
)
def test_conflicting_settings_are_refused_and_change_nothing(change, cause, tmp_path):
    train(tiny(), tmp_path)
    before = (tmp_path / "run.json").read_bytes()
    with pytest.raises(RunFolderError, match=cause):
        train(tiny(**change), tmp_path)
    assert (tmp_path / "run.json").read_bytes() == before


def test_a_run_resumes_after_its_preset_has_changed(tmp_path, monkeypatch):
    train(tiny(), tmp_path)
    monkeypatch.setitem(presets._LAYERS["laptop"][None, None], "eps", 1e-3)
    assert len(stored(train(tiny(), tmp_path))) == 1


def flip(data, at):
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, other: b"",
        lambda data, other: data[:-100],
        lambda data, other: flip(data, len(data) - 50),  # a weight
        lambda data, other: flip(data, data.index(b"loss_ood") + 14),  # a digit of a result
        lambda data, other: other,
    ],
)
def test_a_damaged_file_is_named_left_out_and_retrained(damage, small_run, tmp_path):
    folder = shutil.copytree(small_run.path, tmp_path / "copy")
    victim, other, *_ = sorted((folder / "cells").iterdir())
    victim.write_bytes(damage(victim.read_bytes(), other.read_bytes()))

    assert victim.name in cli("status", folder).output
    with pytest.warns(UserWarning, match=victim.name):
        assert len(fasticl.Run(folder).results()) == len(small_run.results()) * 11 // 12
    assert_same_cells(small_run, train(tiny(phi="30,90,180", n="4,inf", seeds=2, steps=200), folder))


def test_a_damaged_manifest_says_how_to_rebuild_it(tmp_path):
    train(tiny(), tmp_path)
    (tmp_path / "run.json").write_text("{")
    assert "Move it away and run the same train-grid again" in cli("plot", tmp_path).output
    (tmp_path / "run.json").unlink()
    (tmp_path / ".lock").unlink(missing_ok=True)  # as on Windows, or in a copy without hidden files
    assert "already trained" in cli("train-grid", *options(out=tmp_path)).output


@pytest.mark.slow
def test_a_closed_terminal_writes_a_checkpoint(tmp_path):
    process = spawn("train-grid", *options(steps=10**7, checkpoint_every=60, out=tmp_path))
    wait_for(
        lambda: (tmp_path / "progress.json").exists() and json.loads((tmp_path / "progress.json").read_text())["steps"]
    )
    process.send_signal(signal.SIGHUP)
    process.communicate(timeout=60)
    assert checkpoints(tmp_path)


@pytest.mark.parametrize("evals", [1, 2])
def test_ctrl_c_ends_an_evaluation_at_once_and_loses_no_step(evals, tmp_path, monkeypatch):
    from fasticl.backends.cpu.cpu_stack import CpuStack

    grid = tiny("hcg", evals=evals, test_prompts=2100)  # too many prompts for one forward pass
    with monkeypatch.context() as patch:
        left = stop_after(patch, CpuStack, "_predict", 1)
        with pytest.raises(KeyboardInterrupt):
            train(grid, tmp_path / "interrupted")
    assert (left, checkpoints(tmp_path / "interrupted")) == ([0], [30 // evals])
    assert_same_cells(train(grid, tmp_path / "interrupted"), train(grid, tmp_path / "whole"))
