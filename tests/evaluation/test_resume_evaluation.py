"""An evaluation shows its progress, resumes when interrupted, and gives the same numbers on any number of cores."""

import functools
import itertools
import os
import shutil
import signal
import sys

import pandas as pd
import pytest

import fasticl
from fasticl.evaluation.request import EvaluationRequest
from fasticl.tasks import cap, regression
from tests.helpers import cli, interrupt_after, spawn, tiny, train, wait_for

WORDS = "--delta 0,120 --context 1,3 --prompts 16 --step all"
MODELS = 12  # four cells, at three steps each


@pytest.fixture(autouse=True)
def no_figures(monkeypatch):
    monkeypatch.setattr("fasticl.figures.standard.draw_all", lambda *_: {})


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return train(
        tiny(phi=[40, 120], n=[2, 8], steps=6, snapshots="2,4"), tmp_path_factory.mktemp("resume") / "run"
    ).path


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def whole(trained, tmp_path):
    """The stored results of an evaluation that was not interrupted."""
    copy = shutil.copytree(trained, tmp_path / "whole")
    assert cli("eval", copy, *WORDS.split()).exit_code == 0
    return (copy / "answers" / "eval.json").read_text()


def evaluate(folder, calls=1000, words=WORDS):
    """Runs the command with Ctrl-C after `calls` models, and returns its result and the number that it began."""
    regression._shared_prediction.cache_clear()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fasticl.evaluation.workers.thread_count", lambda *_: 1)
        made = interrupt_after(patch, EvaluationRequest, "rows", calls)
        return cli("eval", folder, *words.split()), len(made)


@pytest.mark.parametrize("calls", [1, 7])
def test_the_same_command_evaluates_only_the_rest(folder, whole, calls):
    result, _ = evaluate(folder, calls)
    assert result.exit_code == 130 and "run the same command to resume" in result.output
    assert cli("plot", folder).exit_code == 0
    assert not list(folder.glob("eval*")) and not fasticl.Run(folder).data.evaluations

    assert evaluate(folder, 2)[0].exit_code == 130
    result, count = evaluate(folder)
    assert count == MODELS - calls - 2 and f"{calls + 2} models done, {count} left" in result.output
    assert (folder / "answers" / "eval.json").read_text() == whole
    assert os.listdir(folder / "answers") == ["eval.json"]
    assert evaluate(folder)[1] == MODELS  # a finished evaluation is replaced


def test_an_earlier_evaluation_stays_until_the_new_one_is_whole(folder):
    evaluate(folder, words="--delta 90 --prompts 4")
    before, table = (folder / "eval.csv").read_bytes(), fasticl.Run(folder).table("eval")
    assert evaluate(folder, 5)[0].exit_code == 130
    assert (folder / "eval.csv").read_bytes() == before
    pd.testing.assert_frame_equal(fasticl.Run(folder).table("eval"), table)


def test_results_are_reused_only_for_the_same_options_and_weights(folder):
    evaluate(folder, MODELS - 1)
    assert evaluate(folder, 3, WORDS.replace("16", "8"))[1] == 3
    assert evaluate(folder, MODELS - 1, f"{WORDS} --backend reference")[0].exit_code == 130
    for snapshot in folder.glob("snapshots/*-2.safetensors"):
        snapshot.write_bytes(snapshot.read_bytes())
    assert evaluate(folder)[1] == 4 + 1


def test_a_line_that_a_kill_cut_short_is_evaluated_again(folder, whole):
    evaluate(folder, 5)
    partial = folder / "answers" / "eval.partial"
    partial.write_bytes(b"\xff\0\n[1]" + partial.read_bytes()[:-9])
    assert evaluate(folder, 3)[0].exit_code == 130
    assert evaluate(folder)[1] == MODELS - 4 - 3
    assert (folder / "answers" / "eval.json").read_text() == whole


def test_an_interrupted_evaluation_can_be_removed(folder):
    evaluate(folder, 2)
    assert cli("eval", folder, "--remove").exit_code == 0
    assert not os.listdir(folder / "answers")


@pytest.mark.filterwarnings("ignore:eval.csv is not written")
def test_training_resumes_the_evaluation_of_its_new_cells(folder, monkeypatch):
    evaluate(folder)
    monkeypatch.setattr("fasticl.evaluation.workers.thread_count", lambda *_: 1)
    grid = tiny(phi=80, n=2, steps=6, snapshots="2,4")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_after(patch, EvaluationRequest, "rows", 2)
        train(grid, folder)
    made = interrupt_after(monkeypatch, EvaluationRequest, "rows", 1000)
    assert len(train(grid, folder).table("eval")) == 4 * (MODELS + 3) and len(made) == 1
    assert os.listdir(folder / "answers") == ["eval.json"]


@pytest.mark.parametrize("threads", [1, 5])
def test_no_number_depends_on_the_number_of_threads(folder, whole, threads, monkeypatch):
    monkeypatch.setattr("fasticl.evaluation.workers.thread_count", lambda *_: threads)
    regression._shared_prediction.cache_clear()
    assert cli("eval", folder, *WORDS.split()).exit_code == 0
    assert (folder / "answers" / "eval.json").read_text() == whole


def test_cells_share_a_baseline_only_if_it_is_the_same_for_them(tmp_path, monkeypatch):
    run = train(tiny(phi=[40, 120], n=[2, 8], noise_var=[0, 0.1], seeds=2, steps=2), tmp_path / "run")
    monkeypatch.setattr("fasticl.evaluation.workers.thread_count", lambda *_: 1)
    regression._shared_prediction.cache_clear()
    solved = interrupt_after(monkeypatch, cap, "cap_posterior_mean", 1000)
    conditions = dict(delta=100), dict(tasks="pool,fresh")
    shared = [run.evaluate(prompts=4, **options) for options in conditions]
    assert len(solved) == 8 + 16 + 8  # only the prompts from the pool depend on its size
    monkeypatch.setattr(regression, "_shared_prediction", lambda *_: [])
    for options, table in zip(conditions, shared):
        pd.testing.assert_frame_equal(run.evaluate(prompts=4, **options), table, check_exact=True)


def test_a_slow_evaluation_counts_its_models(folder, monkeypatch):
    clock = type("Clock", (), {"monotonic": itertools.count(0, 10).__next__})
    monkeypatch.setattr("fasticl.training.progress.time", clock)
    assert f"Evaluating the stored models: 5/{MODELS}" in evaluate(folder)[0].output


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_a_command_that_gets_a_signal_is_resumed(trained, folder, tmp_path, signal_name):
    words, partial = "--prompts 2048 --step all", folder / "answers" / "eval.partial"
    # A shell starts its background jobs with SIGINT ignored, and the command would inherit that from pytest.
    allow_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with spawn("eval", folder, *words.split(), preexec_fn=allow_ctrl_c) as process:
        wait_for(lambda: partial.exists() and partial.stat().st_size)
        process.send_signal(getattr(signal, signal_name))
        process.communicate()
    assert process.returncode and not (folder / "eval.csv").exists()
    assert 0 < evaluate(folder, words=words)[1] < MODELS
    evaluate(copy := shutil.copytree(trained, tmp_path / "whole"), words=words)
    assert (folder / "eval.csv").read_bytes() == (copy / "eval.csv").read_bytes()
