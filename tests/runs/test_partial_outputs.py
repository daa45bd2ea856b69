"""A long run writes the tables and figures of its finished cells as it goes, and on Ctrl-C."""

import signal
import threading
from types import SimpleNamespace

import pandas as pd
import pytest
from matplotlib.figure import Figure

import fasticl
from fasticl.figures import standard, style
from fasticl.runs import partial_outputs, publish
from fasticl.runs.estimate import CellCosts
from fasticl.runs.train import GridTraining
from fasticl.store.folder import Folder
from fasticl.training import local
from fasticl.training.progress import Progress
from tests.helpers import assert_same_cells, cli, draw_at_every_chance, options, tiny, train

THREE = dict(phi="40,80,120", steps=4)


@pytest.fixture
def drawn(monkeypatch):
    """Replaces the figures by one with only the note on unfinished cells, and lists that note for each drawing."""
    notes = []

    def draw_all(results, about=None):
        notes.append(style.unfinished_note(results))
        figure = Figure()
        figure.suptitle(notes[-1])
        return {"note": figure}

    monkeypatch.setattr(standard, "draw_all", draw_all)
    return notes


@pytest.fixture
def long_run(monkeypatch):
    """Makes a run draw after every cell. A CPU worker starts each cell only after the main thread has had a chance."""
    draw_at_every_chance(monkeypatch)
    monkeypatch.setattr(local, "_SIGNAL_SECONDS", 0.001)
    monkeypatch.setattr(local, "thread_count", lambda *_: 1)
    idle, run, chances = Progress.idle, local._run, threading.Semaphore(0)

    def counted_idle(self):
        idle(self)
        if threading.current_thread() is threading.main_thread():
            chances.release()

    def run_after_a_chance(*arguments):
        if threading.current_thread() is not threading.main_thread():
            while chances.acquire(blocking=False):
                pass
            assert chances.acquire(timeout=60) and chances.acquire(timeout=60)  # the first may have begun earlier
        run(*arguments)

    monkeypatch.setattr(Progress, "idle", counted_idle)
    monkeypatch.setattr(local, "_run", run_after_a_chance)


@pytest.mark.parametrize("backend", ["cpu", "plain"])
def test_a_long_run_draws_after_its_cells_and_ends_with_the_same_bits(backend, tmp_path, drawn, request):
    short = train(tiny(**THREE), tmp_path / "short", backend, draw=True)
    assert drawn == [""]
    request.getfixturevalue("long_run")
    long = train(tiny(**THREE), tmp_path / "long", backend, draw=True)
    assert drawn[1:] == ["2 cells unfinished", "1 cell unfinished", ""]
    assert_same_cells(long, short)
    for name in ("note.png", "results.csv", "cells.csv"):
        assert (long.path / name).read_bytes() == (short.path / name).read_bytes()


def test_a_stack_draws_between_its_steps(tmp_path, drawn, long_run, monkeypatch):
    monkeypatch.setattr(local, "in_background", lambda _: local.nullcontext(local.at_once))
    train(tiny(phi="40,80", steps="2,4"), tmp_path, "reference", draw=True)
    assert drawn == ["2 cells unfinished", ""]


def test_without_draw_a_long_run_writes_only_tables(tmp_path, drawn, long_run, monkeypatch):
    monkeypatch.setattr(GridTraining, "write_results", lambda self, draw: setattr(self, "seconds", {}))
    train(tiny(**THREE), tmp_path)
    assert not drawn and pd.read_csv(tmp_path / "cells.csv")["status"].tolist().count("done") == 2


def test_a_failure_to_draw_is_reported_once_and_training_continues(tmp_path, drawn, long_run, monkeypatch):
    monkeypatch.setattr(publish, "publish_partial", lambda *_: 1 / 0)
    result = cli("train-grid", *options(**THREE, out=tmp_path))
    assert (result.exit_code, result.stderr.count("ZeroDivisionError"), drawn) == (0, 1, [""])


def test_training_does_not_wait_for_a_command_that_holds_the_outputs(small_run, drawn):
    lines, folder = [], small_run.data.folder
    with folder.outputs():
        assert not partial_outputs.PartialOutputs(folder, lines.append).write_if_due(1000)
    assert not lines and not drawn


@pytest.mark.parametrize("seconds_to_draw", [0.5, 3, 60])
def test_drawing_takes_a_small_share_of_a_long_run_and_none_of_a_short_one(seconds_to_draw, tmp_path, monkeypatch):
    clock, starts = SimpleNamespace(now=0.0), []

    def draw(*_):
        starts.append(clock.now)
        clock.now += seconds_to_draw
        return True

    monkeypatch.setattr(partial_outputs, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(publish, "publish_partial", draw)
    outputs = partial_outputs.PartialOutputs(Folder(tmp_path), print)
    while clock.now < 36_000:
        outputs.write_if_due(clock.now)
        clock.now += 1
    assert starts[0] == 120 and len(starts) > 10
    assert (len(starts) - 1) * seconds_to_draw <= 0.02 * clock.now


def test_polling_the_workers_of_a_cluster_draws_their_finished_cells(tmp_path, drawn, monkeypatch):
    def cluster(cells, config, progress):
        for cell in cells:
            local.train_cells([cell], config, local.Callback())
            progress.poll(config.folder, [cell], force=True)
            progress.poll(config.folder, [])

    draw_at_every_chance(monkeypatch)
    monkeypatch.setattr("fasticl.runs.train.executor_for", lambda *_: cluster)
    train(tiny(**THREE), tmp_path, draw=True)
    assert drawn == ["2 cells unfinished", "1 cell unfinished", ""]


def test_the_figures_stay_between_the_rounds_of_a_search(tmp_path, drawn, long_run, monkeypatch):
    begin, has_figure = Progress.begin, []
    monkeypatch.setattr(Progress, "begin", lambda *a: (has_figure.append((tmp_path / "note.png").exists()), begin(*a)))
    monkeypatch.setattr(
        "fasticl.runs.refine.BoundarySearch.run",
        lambda search, score: score(search.coarse[:2]) and score(search.coarse),
    )
    train(tiny(**THREE), tmp_path, draw=True, refine=True)
    assert has_figure == [False, True] and drawn == ["1 cell unfinished", "1 cell unfinished", ""]


def interrupt_after_a_cell(monkeypatch):
    """Stops the run as Ctrl-C does when its first cell is finished."""
    run = local._run

    def run_and_stop(stack, cells, config, callback, *rest):
        run(stack, cells, config, callback, *rest)
        callback.interrupted = True
        callback.stop.set()

    monkeypatch.setattr(local, "_run", run_and_stop)


def test_ctrl_c_draws_the_real_figures_and_each_says_what_it_lacks(tmp_path, monkeypatch):
    interrupt_after_a_cell(monkeypatch)
    assert cli("train-grid", *options(**THREE, workers=1, out=tmp_path)).exit_code == 130
    assert (tmp_path / "phase-diagram.png").exists()
    assert all(b"2 cells unfinished" in path.read_bytes() for path in tmp_path.glob("*.p[dn][fg]"))


def test_ctrl_c_draws_nothing_without_draw(tmp_path, drawn, monkeypatch):
    interrupt_after_a_cell(monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        train(tiny(**THREE), tmp_path, workers=1)
    assert not drawn and (tmp_path / "results.csv").exists()


@pytest.mark.parametrize("command", ["reproduce", "reproduce --decide", "reproduce --all"])
def test_ctrl_c_draws_the_finished_cells_of_a_recipe(command, tmp_path, drawn, monkeypatch):
    interrupt_after_a_cell(monkeypatch)
    monkeypatch.setattr(CellCosts, "seconds", lambda *_: 1.0)
    assert cli(command, "cap-phases", *options(steps=4, workers=1, out=tmp_path)).exit_code == 130
    (figure,) = tmp_path.rglob("note.png")
    assert figure.read_text() == f"{fasticl.Run(figure.parent).data.unfinished} cells unfinished"


@pytest.mark.posix
@pytest.mark.parametrize("while_drawing", [False, True])
def test_a_second_ctrl_c_stops_without_drawing(while_drawing, tmp_path, drawn, monkeypatch):
    run = local._run

    def press(*_):
        signal.raise_signal(signal.SIGINT)

    def run_and_press(*arguments):
        run(*arguments)
        for _ in range(1 if while_drawing else 2):
            press()

    monkeypatch.setattr(local, "_run", run_and_press)
    if while_drawing:
        monkeypatch.setattr(style, "files_of", press)
    assert cli("train-grid", *options(**THREE | {"backend": "plain"}, out=tmp_path)).exit_code == 130
    assert not list(tmp_path.glob("*.png")) and (tmp_path / "results.csv").exists() == while_drawing
    assert fasticl.Run(tmp_path).status().done == 1
