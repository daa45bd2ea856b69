"""Small grids for tests. They share a few shapes, since each new shape is a C++ build."""

import errno
import os
import shlex
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner

import fasticl
from fasticl.backends.stack import Logger
from fasticl.settings import catalog
from fasticl.store.cellfile import Record
from fasticl.training.progress import Progress
from fasticl_cli.main import main

ROOT = Path(__file__).parents[1]
DATA_FOLDER_VARIABLE = "WIN_PD_OVERRIDE_LOCAL_APPDATA" if sys.platform == "win32" else "XDG_DATA_HOME"
TRAINING = dict(
    batch=5, steps=30, test_prompts=16, evals=1, optimiser="adamw", lr=2e-3, beta1=0.9, beta2=0.99, warmup=5,
    schedule="linear", decay=0.5, clip=1, weight_decay=0.01,
)  # fmt: skip
MODELS = dict(
    transformer=dict(layers=2, width=8, heads=2, mlp_ratio=2),
    mamba=dict(layers=2, width=6, state=3, conv=3, expand=2),
    lstm=dict(layers=2, width=5),
    gru=dict(layers=2, width=5),
)
REGRESSION = dict(dim=3, examples=4)
TRITON = pytest.param("triton", marks=pytest.mark.triton)  # a value for a test's `backend` parameter
GUIDANCE = dict(inputs=3, examples=3, class_size=2, rows=3, id_pool=5, ood_pool=3)


def tiny(task="cap", model="transformer", **settings):
    shape = (
        GUIDANCE if task == "hcg" else REGRESSION if task in catalog.TASKS and task not in ("mqar", "markov") else {}
    )
    sizes = MODELS.get(model, {}) if isinstance(model, str) else {}
    steps = min(int(count) for count in str(settings.get("steps", 30)).split(","))
    fitting = {"warmup": min(TRAINING["warmup"], steps)}
    return fasticl.Grid(task, model=model, preset="laptop", **TRAINING | fitting | sizes | shape | settings)


def copy_project(folder):
    return shutil.copytree(ROOT / "tests/store/project", folder)


def ramp(model="gru", task="ramp.py:Ramp", **settings):
    """A tiny grid of the task in the `project` fixture."""
    return tiny(task, model, **settings)


def edit(path, *changes):
    """Edits a file. `changes` alternates old and new text, and each old text must occur exactly once."""
    text = Path(path).read_text()
    for old, new in zip(changes[::2], changes[1::2]):
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(path).write_text(text)


def options(**settings):
    """Returns the command-line options for the grid of `tiny()`: a tiny transformer on the `cap` task."""
    merged = TRAINING | MODELS["transformer"] | REGRESSION | dict(preset="laptop", backend="cpu") | settings
    if "warmup" not in settings and str(merged["steps"]) in ("1", "2", "3", "4"):
        merged["warmup"] = merged["steps"]
    return [
        word
        for name, value in merged.items()
        if value is not None
        for word in (f"--{name.replace('_', '-')}", str(value))
    ]


RAMP_OPTIONS = options(
    model="gru", width=5, **dict.fromkeys(["heads", "mlp_ratio", "dim", "examples", "steps", "lr", "evals", "warmup"])
)


def train(grid, out, backend="cpu", draw=False, **how):
    return fasticl.train(grid, out, backend=backend, draw=draw, quiet=True, **how)


def stored(run):
    """Returns each cell's record and arrays, by cell id."""
    return {cell.id: (cell.record, cell.arrays) for cell in run.data.folder.survey(run.data.cell_ids, whole=True)}


def assert_same_cells(part, whole):
    """Asserts that every cell of the run `part` is also in the run `whole`, bit for bit."""
    ours, theirs = stored(part), stored(whole)
    assert ours
    for cell_id, (record, arrays) in ours.items():
        assert isinstance(record, Record)
        assert record == theirs[cell_id][0]
        for name, array in arrays.items():
            np.testing.assert_array_equal(array, theirs[cell_id][1][name])


def cli(*words):
    """Runs a command in this process. An exception that would print a traceback fails the test."""
    words = shlex.split(words[0]) + list(words[1:])
    return CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)


def spawn(*words, env=None, **arguments):
    command = [sys.executable, "-m", "fasticl_cli", *map(str, words)]
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen(command, env=os.environ | (env or {}), **pipes, **arguments)


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.01)
    return found


def checkpoints(folder):
    """Returns the checkpointed step of each partly trained cell."""
    if not (folder / "run.json").exists():
        return []
    records = [record for record, _ in stored(fasticl.Run(folder)).values()]
    return [record.step for record in records if isinstance(record, Record) and record.state == "training"]


class Listener(Logger):
    def __init__(self):
        super().__init__()
        self.said = []

    def log(self, message):
        self.said.append(message)


def pretend_gpu(monkeypatch, capability):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90"])


def stop_after(monkeypatch, owner, method, calls):
    """Interrupts training as Ctrl-C does, once `owner.method` has been called `calls` times."""
    original, progress, left = getattr(owner, method), [], [calls]
    begin = Progress.begin
    monkeypatch.setattr(Progress, "begin", lambda self, *rest: (progress.append(self), begin(self, *rest))[1])

    def counted(*arguments):
        left[0] -= 1
        if left[0] <= 0 and progress:
            progress[0].interrupted = True
            progress[0].stop.set()
        return original(*arguments)

    monkeypatch.setattr(owner, method, counted)
    return left


def interrupt_after(monkeypatch, owner, method, calls):
    """Lets `owner.method` run `calls` times, and then raises KeyboardInterrupt. Returns each call's arguments."""
    original, left, made = getattr(owner, method), iter(range(calls)), []

    def counted(*arguments):
        if next(left, None) is None:
            raise KeyboardInterrupt
        made.append(arguments)
        return original(*arguments)

    monkeypatch.setattr(owner, method, counted)
    return made


def draw_at_every_chance(monkeypatch):
    """Makes a run write its partial outputs whenever another cell has finished, however short the run is."""
    monkeypatch.setattr("fasticl.runs.partial_outputs.INTERVAL_SECONDS", 0)
    monkeypatch.setattr("fasticl.runs.partial_outputs.TRAINING_PER_DRAWING", 0)


def read_only(monkeypatch):
    """Makes every attempt to take a lock fail, as in a read-only folder. File permissions would not stop root."""

    def refuse(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr("fasticl.store.lock._acquire", refuse)
