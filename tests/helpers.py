"""Small grids for tests. They share a few shapes, since each new shape is a C++ build."""

import os
import shlex
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from click.testing import CliRunner

import fasticl
from fasticl.settings import catalog
from fasticl.store.cellfile import Record
from fasticl_cli.main import main

ROOT = Path(__file__).parents[1]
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
GUIDANCE = dict(inputs=3, examples=3, class_size=2, rows=3, id_pool=5, ood_pool=3)


def tiny(task="cap", model="transformer", **settings):
    shape = (
        GUIDANCE if task == "hcg" else REGRESSION if task in catalog.TASKS and task not in ("mqar", "markov") else {}
    )
    sizes = MODELS.get(model, {}) if isinstance(model, str) else {}
    return fasticl.Grid(task, model=model, preset="laptop", **TRAINING | sizes | shape | settings)


def options(**settings):
    """The same tiny transformer on cap, as options."""
    merged = TRAINING | MODELS["transformer"] | REGRESSION | dict(preset="laptop", backend="cpu") | settings
    return [
        word
        for name, value in merged.items()
        if value is not None
        for word in (f"--{name.replace('_', '-')}", str(value))
    ]


def train(grid, out, backend="cpu", draw=False, **how):
    return fasticl.train(grid, out, backend=backend, draw=draw, quiet=True, **how)


def stored(run):
    """Each cell's record and arrays, by id."""
    return {
        cell_id: (record, arrays)
        for cell_id, record, arrays in run.data.folder.survey(run.data.manifest.cells, whole=True)
    }


def assert_same_cells(part, whole):
    """Every cell of `part` is in `whole`, bit for bit."""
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
    """The steps of the cells that are part-way."""
    if not (folder / "run.json").exists():
        return []
    records = [record for record, _ in stored(fasticl.Run(folder)).values()]
    return [record.step for record in records if isinstance(record, Record) and record.state == "training"]


def pretend_gpu(monkeypatch, capability):
    monkeypatch.delenv("TRITON_INTERPRET")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "Tesla T4")
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: ["sm_75", "sm_80", "sm_90"])
