"""Runs tests in one other process, in which the fake device is installed and takes the place of the GPU."""

import functools
import importlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from fasticl.backends import choose
from fasticl.backends.reference import ReferenceStack
from fasticl.backends.stack import Engine
from fasticl.usercode import gpu_names
from tests.device import fake
from tests.helpers import stored, train

# "auto" is the engine of a GPU that is too old for the fused models. It has traced samplers and the dropout kernel.
ENGINES = {
    "auto": Engine("reference", fake.NAME, compiled=True),
    "reference": Engine("reference", fake.NAME),
    "plain": Engine("plain", fake.NAME),
    "triton": Engine("triton", fake.NAME, compiled=True),
}


def _set_up():
    os.environ["TRITON_INTERPRET"], os.fsync = "1", lambda file: None
    importlib.import_module("tests.conftest")
    importlib.import_module("fasticl.figures.standard").draw_all = lambda *_: {}
    importlib.import_module("fasticl.figures.style").render = lambda *_: b""
    fake.install()


@functools.cache
def _worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _set_up)


def _call(module, name, arguments):
    try:
        getattr(importlib.import_module(module), name).__wrapped__(**arguments)
    except pytest.fail.Exception as failure:  # pytest's own exception cannot be pickled
        raise AssertionError(str(failure)) from failure


def in_worker(test):
    """Makes a test run in the worker. Its arguments must be picklable, as `tmp_path` is."""

    @pytest.mark.triton
    @functools.wraps(test)
    def submit(**arguments):
        _worker().submit(_call, test.__module__, test.__name__, arguments).result()

    return submit


@contextmanager
def as_the_gpu(is_used=True):
    """Makes every command choose the fake device, without compiling steps. With `is_used`, something must run on it."""
    before = fake.CALLS.total()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choose, "_on_this_machine", lambda backend, *_: ENGINES[backend])
        patch.setattr(gpu_names, "has_gpu", lambda: True)
        patch.setenv("FAKE_GPU", fake.NAME)
        patch.setattr(ReferenceStack, "compiles", classmethod(lambda *_: False))
        patch.setattr(choose.TritonStack, "compiles", classmethod(lambda *_: False))
        patch.setattr(torch.cuda, "mem_get_info", lambda: (1 << 33, 1 << 33))
        patch.setattr(torch.cuda, "memory_reserved", lambda: 0)
        yield patch
    assert fake.CALLS.total() > before or not is_used, "nothing ran on the device"


def assert_same_tables(ours, theirs):
    assert list(ours) == list(theirs) and len(ours) == len(theirs) > 0
    for name in ours:
        if ours[name].dtype.kind == "f":
            np.testing.assert_allclose(ours[name], theirs[name], rtol=2e-3, atol=1e-5, err_msg=name)
        else:
            assert ours[name].equals(theirs[name]), name


def assert_same_runs(ours, theirs):
    """Asserts that two runs have the same losses, results, convergence flags and weights, to within rounding."""
    assert_same_tables(ours.results(), theirs.results())
    expected = stored(theirs)
    for cell_id, (record, arrays) in stored(ours).items():
        their_record, their_arrays = expected[cell_id]
        assert (record.state, record.tests[-1]["marks"]) == ("done", their_record.tests[-1]["marks"])
        for name in ("losses", "params"):
            np.testing.assert_allclose(arrays[name], their_arrays[name], rtol=2e-3, atol=1e-4, err_msg=name)


def train_on_both(grid, folder, backend="auto"):
    """Trains a grid on the fake device and in the CPU's plain loop, asserts that they agree, and returns both runs."""
    with as_the_gpu():
        ours = train(grid, folder / "device", backend)
    theirs = train(grid, folder / "cpu", "plain")
    assert_same_runs(ours, theirs)
    return ours, theirs


def path_of(run):
    """Returns the backend that trained a run's cells, and the reason for any fallback."""
    ((backend, reason),) = {(record.backend, record.fallback) for record, _ in stored(run).values()}
    return backend.removesuffix(" fp32"), reason
