"""A command that compiles, times or evaluates says what it is doing. Each slow call here lasts until that is said."""

import pkgutil
import sys
import threading

import pytest
from tqdm import tqdm

import fasticl
from fasticl.training import heartbeat
from fasticl.training.progress import ConsoleLogger
from tests.helpers import cli, options, tiny, wait_for


@pytest.fixture
def said(monkeypatch, no_figures):
    """Lists the lines that are printed, and makes any silence a long one."""
    lines, write = [], tqdm.write
    monkeypatch.setattr(heartbeat, "SILENCE_SECONDS", 0.02)
    monkeypatch.setattr(tqdm, "write", lambda line, file: (lines.append(line), write(line, file)))
    return lines


def slow_until(words, function, said, monkeypatch):
    """Makes a function wait until a line with these words has been printed."""
    original = pkgutil.resolve_name(function)

    def slow(*arguments):
        wait_for(lambda: any(words in line for line in said), seconds=30)
        return original(*arguments)

    monkeypatch.setattr(function, slow)


@pytest.fixture
def instant_timings(monkeypatch):
    monkeypatch.setattr("fasticl.runs.estimate._seconds", lambda *_: (1e-3, 1e-3))


@pytest.mark.parametrize(
    ("command", "function", "words"),
    [
        ("train-grid", "fasticl.Grid._make", "Running fasticl train-grid, "),
        ("train-grid", "fasticl.runs.announce.choose_each", "Checking and compiling the models, "),
        ("train-grid", "fasticl.training.local.make_stack", "0/1 cells, compiling or evaluating for "),
        ("train-grid", "fasticl.training.loop.evaluate_stack", "0/1 cells, compiling or evaluating for "),
        ("train-grid", "fasticl.figures.style.files_of", "Writing the tables and figures, "),
        ("train-grid --baselines", "fasticl.evaluation.stored_models.stack_for_evaluation", "Evaluating the stored"),
        ("train-grid --dry-run", "fasticl.runs.estimate.verify_engine", "timing the models for an estimate, "),
        ("reproduce cap-phases --decide --dry-run", "fasticl.runs.estimate.verify_engine", "model shape 1, "),
        ("reproduce --all cap-phases --dry-run", "fasticl.runs.estimate.verify_engine", "model shape 1, "),
    ],
)
def test_a_command_says_on_stderr_what_takes_long(
    command, function, words, said, instant_timings, tmp_path, monkeypatch
):
    slow_until(words, function, said, monkeypatch)
    result = cli(command, *options(steps=2, out=tmp_path))
    assert result.exit_code == 0 and words in result.stderr and "so far" not in result.stdout
    assert "fasticl-heartbeat" not in [thread.name for thread in threading.enumerate()]


def call_everything(folder, quiet):
    """Calls each Python function that may take long, and yields after each."""
    yield fasticl.estimate(tiny(), quiet=quiet)
    yield (run := fasticl.train(tiny(steps=2), folder / "run", backend="cpu", quiet=quiet))
    yield run.evaluate(prompts=2, baselines=False, quiet=quiet)
    yield fasticl.decide(fasticl.Recipe("cap-stages", out=folder / "recipe"), hours=0, quiet=quiet)
    yield fasticl.reproduce_all("cap-stages", out=folder / "all", dry_run=True, quiet=quiet)


@pytest.mark.parametrize("quiet", [False, True])
def test_python_functions_report_unless_they_are_quiet(quiet, said, instant_timings, tmp_path, monkeypatch, capsys):
    started, report = [], heartbeat._report_silences
    monkeypatch.setattr(heartbeat, "_report_silences", lambda ended: (started.append(True), report(ended)))
    for calls, _ in enumerate(call_everything(tmp_path, quiet), 1):
        assert len(started) >= calls if not quiet else not started
    assert (capsys.readouterr() == ("", "")) == quiet


def test_a_slow_item_of_a_tracked_loop_is_reported_under_the_loops_name(said):
    with heartbeat.heartbeat("Working"):
        for _ in ConsoleLogger(quiet=False).track([None], 1, "Tuning tiles"):
            assert wait_for(lambda: any(line.startswith("Tuning tiles, ") for line in said), seconds=30)


def test_nothing_is_added_while_other_lines_keep_coming(monkeypatch, capsys):
    class Clock:
        """Passes a second for each wait, and prints a line every five seconds during the first minute."""

        now = 0

        def monotonic(self):
            return self.now

        def wait(self, seconds):
            self.now += 1
            if self.now <= 60 and self.now % 5 == 0:
                heartbeat.log("step")
            return self.now > 80

    monkeypatch.setattr(heartbeat, "time", clock := Clock())
    monkeypatch.setattr(heartbeat, "_shown_at", 0)
    with heartbeat.doing("Compiling"):
        heartbeat._report_silences(clock)
    reports = ["Compiling, 1 min 9 s so far.", "Compiling, 1 min 18 s so far."]
    assert capsys.readouterr().err.splitlines() == ["step"] * 12 + reports


def test_on_a_terminal_the_bar_itself_says_why_training_is_silent(said, tmp_path, monkeypatch):
    texts, describe = [], tqdm.set_description_str
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setattr(
        tqdm, "set_description_str", lambda bar, text, **rest: (texts.append(text), describe(bar, text))
    )
    slow_until("compiling or evaluating", "fasticl.training.local.make_stack", texts, monkeypatch)
    fasticl.train(tiny(steps=2), tmp_path, backend="cpu")
    assert not any("compiling or evaluating" in line for line in said)
