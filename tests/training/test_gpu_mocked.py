"""The code that a run on a GPU goes through, as far as it can be checked with the GPU mocked."""

import gc
import json
import os
import subprocess
import sys
import threading
import weakref
from contextlib import nullcontext
from unittest import mock

import numpy as np
import pytest
import torch

import fasticl
from fasticl.backends import cuda_graph, memory, traced_sampler
from fasticl.backends.choose import choose, choose_each
from fasticl.backends.gpu.triton_stack import TritonStack
from fasticl.backends.reference import ReferenceStack
from fasticl.backends.stack import Engine, Logger
from fasticl.grid import machine
from fasticl.interception.running import running
from fasticl.process import trace_without_values
from fasticl.runs.announce import announce
from fasticl.runs.options import TrainOptions
from tests.helpers import ROOT, Listener, pretend_gpu, tiny, train
from tests.training.inductor_report import CASES, USER_MODEL

pytest.importorskip("triton")
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py covers this on a GPU")
MY_CAP = f"{ROOT}/docs/examples/my_cap.py:MyCap"


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
@pytest.mark.parametrize("capability", [75, 90])
def test_inductors_cuda_code_compiles_for_every_model(capability):
    command = [sys.executable, "-m", "tests.training.inductor_report", str(capability)]
    ran = subprocess.run(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-3000:]
    rows = {row["case"]: row for row in map(json.loads, ran.stdout.splitlines())}
    assert rows.keys() == CASES.keys()
    assert {settings.get("model", "transformer") for settings in CASES.values()} > set(fasticl.settings.catalog.MODELS)
    assert all(row["kernels"] for row in rows.values())
    assert "dropout" in rows["user-defined"]["ops"]
    assert ("attention" in rows["user-defined"]["ops"]) == (capability == 90)


def test_a_gpu_that_torch_was_not_built_for_is_reported_and_not_used(monkeypatch):
    pretend_gpu(monkeypatch, (7, 0))
    engine = choose("auto", None, tiny().cells[0])
    assert (engine.backend, engine.device, engine.fallback) == ("cpu", "cpu", True)
    assert "not built for the Tesla T4 (sm_70)" in engine.why


@pytest.mark.parametrize("missing", ["a C compiler", "Python's headers"])
def test_without_tritons_build_tools_the_gpu_runs_plain_pytorch(missing, monkeypatch, tmp_path):
    pretend_gpu(monkeypatch, (9, 0))
    if "compiler" in missing:
        monkeypatch.setenv("CC", "no-such-compiler")
    else:
        monkeypatch.setattr(machine.sysconfig, "get_path", lambda _: tmp_path)
    engine = choose("auto", None, tiny().cells[0])
    assert (engine.backend, engine.device, engine.compiled) == ("reference", "cuda", False)
    assert missing in engine.why


def test_unused_gpus_are_reported(monkeypatch):
    grid, output = tiny(), []
    pretend_gpu(monkeypatch, (9, 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 1 << 30)
    announce([grid], TrainOptions(), output.append)
    assert "one of this machine's 4 GPUs" in output[-1]


def test_a_long_run_prints_a_time_estimate_before_it_starts(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("fasticl.runs.train._LONG_RUN", 0)
    fasticl.train(tiny(), tmp_path, draw=False)
    output = capsys.readouterr().err
    assert 0 < output.index("This will take about") < output.index("Training 1 cell")


GPU_ENGINE = Engine("triton", "cuda", compiled=True)
NO_CHECK = mock.Mock(verify=lambda *_: None)  # these mocked graphs replay nothing; see test_step_check.py


@pytest.fixture
def streams(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda graph, **_: graph)
    for name in ("Stream", "synchronize", "CUDAGraph", "get_sync_debug_mode", "set_sync_debug_mode"):
        monkeypatch.setattr(torch.cuda, name, mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", lambda _: nullcontext())


@pytest.mark.parametrize("compiles", [False, True])
def test_capture_pauses_garbage_collection_and_makes_no_reference_cycle(compiles, streams, monkeypatch):
    stack, collecting = ReferenceStack(Engine("reference"), tiny(layers=1).cells[0], 1), []
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext(collecting.append(gc.isenabled())))
    stack._take_step = cuda_graph.prepare(stack.step, stack.buffers, GPU_ENGINE, compiles, Logger(), NO_CHECK)
    assert (collecting, gc.isenabled()) == ([False], True)
    assert stack.buffers.step == 4 + compiles  # the warm-up steps and the captured step
    alive = weakref.ref(stack)
    del stack
    assert alive() is None


@pytest.mark.parametrize("broken", ["torch.compile", "a CUDA graph"])
def test_a_step_that_cannot_be_compiled_or_captured_falls_back_and_says_why(broken, streams, monkeypatch):
    stack, logger = ReferenceStack(Engine("reference"), tiny(layers=1).cells[0], 1), Listener()
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())
    failing = mock.Mock(side_effect=RuntimeError("It is not permitted.\nHere is much more."))
    monkeypatch.setattr(*(torch, "compile") if broken == "torch.compile" else (torch.cuda, "graph"), failing)
    assert cuda_graph.prepare(stack.step, stack.buffers, GPU_ENGINE, True, logger, NO_CHECK) is not None
    assert logger.said[1:] == [f"Continuing more slowly, without {broken}: It is not permitted."]
    failing.side_effect = torch.OutOfMemoryError()
    with pytest.raises(torch.OutOfMemoryError):  # the caller needs this error to halve the stack
        cuda_graph.prepare(stack.step, stack.buffers, GPU_ENGINE, True, logger, NO_CHECK)


def test_mamba_is_compiled_only_where_its_scan_is_one_kernel():
    (fused,), (general,) = (tiny(model="mamba", conv=conv).cells for conv in (4, 16))
    found = TritonStack.compiles(fused), TritonStack.compiles(general), ReferenceStack.compiles(fused)
    assert found == (True, False, False)


def test_a_user_defined_model_trains_on_the_cpu_if_the_driver_is_too_old(monkeypatch, tmp_path):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "_lazy_init", mock.Mock(side_effect=RuntimeError("The driver is too old")))
    run = train(tiny(model=USER_MODEL, layers=1, steps=2), tmp_path, "reference")
    assert np.isfinite(run.results()["mse"]).all()


def test_no_thread_runs_a_module_while_another_traces_one():
    seen, call = [], torch.nn.Module.__call__

    def run_module():
        with running(torch.nn.Identity(), False):
            seen.append(torch.nn.Module.__call__ is call)

    def traced(x):
        other.start()
        other.join(0.2)
        return x + 1

    other = threading.Thread(target=run_module)
    trace_without_values(traced, torch.ones(1))
    other.join()
    assert seen == [True]


@pytest.mark.slow
def test_a_user_defined_model_is_compiled_at_every_shape_of_a_sweep(monkeypatch):
    cells = tiny(model=USER_MODEL, layers=1, width="4,8,12,16").cells
    monkeypatch.setattr("fasticl.backends.choose._on_this_machine", lambda *_: GPU_ENGINE)
    monkeypatch.setattr("fasticl.backends.choose._on_the_gpu", lambda engine, cell: engine)
    monkeypatch.setattr(machine, "cores", lambda: 4)
    assert {(engine.backend, engine.compiled) for engine in choose_each("auto", None, cells)} == {("triton", True)}
    assert all(cell.model.compiles for cell in cells)


@pytest.mark.slow
def test_user_defined_and_built_in_transformers_get_similar_memory_estimates():
    sizes = dict(preset="paper", layers=12, width=256, heads=8)
    custom, built_in = (fasticl.Grid("garg", model=model, **sizes).cells[0] for model in (USER_MODEL, "transformer"))
    engine = Engine("reference", "cuda")
    ratio = memory.model_bytes(engine, custom) / memory.model_bytes(engine, built_in)
    assert 0.5 < ratio < 2


def test_the_estimate_halves_a_stack_that_does_not_fit(monkeypatch, tmp_path):
    advance, sizes = ReferenceStack.advance, set()

    def advance_with_little_memory(self, start, stop):
        sizes.add(self._size)
        if self._size > 2:
            raise torch.OutOfMemoryError
        return advance(self, start, stop)

    monkeypatch.setattr(ReferenceStack, "advance", advance_with_little_memory)
    assert fasticl.estimate(tiny(seeds=5), tmp_path, backend="reference").cells == 5
    assert sizes == {5, 2}


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (MY_CAP, dict(phi="30,100", n="3,7", examples=4)),
        ("garg", dict(curriculum="2,5", noise_var="0.1,1")),
        ("mqar", dict(vocab=16, pairs=2, length=10)),
        ("bursty", dict(n="5,9", scatter="0.1,0.5")),
    ],
)
def test_sampling_for_a_whole_stack_gives_each_cell_the_prompts_it_gets_alone(task, settings):
    cells = tiny(task, seeds=2, **settings).cells
    assert ReferenceStack.divide(Engine("reference", compiled=True), cells) == [list(cells)]
    sampler = traced_sampler.traced_sampler(cells)
    inputs, targets, mask = sampler.draw(
        torch.tensor([cell["seed"] for cell in cells]), torch.tensor(4), *sampler.tensors
    )
    for m, cell in enumerate(cells):
        alone = cell.task.draw(fasticl.Random(cell["seed"], 2, range(4, 5), cell["batch"]))
        expected = alone.packed, alone.targets, torch.ones_like(mask[m]) if alone.mask is None else alone.mask
        torch.testing.assert_close((inputs[m], targets[m], mask[m]), expected)


def test_the_op_count_of_a_user_defined_task_does_not_grow_with_the_stack():
    cells = tiny(MY_CAP, phi="30:180:30", examples=4).cells

    def ops(size):
        stack = ReferenceStack(Engine("reference", compiled=True), cells[0], size)
        return len(trace_without_values(stack.step, stack.buffers).graph.nodes)

    assert ops(2) == ops(60)


class Untraceable(fasticl.Task):
    def sample(self, rng):
        x = rng.normal(3, 2)
        return fasticl.Prompts(x, x[..., 0] * len(set(rng.step.tolist())) ** 0)


def test_an_untraceable_task_is_sampled_in_advance_and_counted_in_the_memory_estimate():
    assert traced_sampler.traced_sampler(tiny(Untraceable).cells) is None
    short, long = (
        memory.model_bytes(Engine("triton", "cuda"), tiny(Untraceable, steps=steps).cells[0]) for steps in (1, 201)
    )
    assert long - short >= 200 * 5 * 3 * 2 * 4


def test_finite_and_infinite_pools_get_separate_stacks():
    cells = tiny(MY_CAP, n="3,inf,7", examples=4).cells
    assert [len(group) for group in ReferenceStack.divide(Engine("reference", compiled=True), cells)] == [2, 1]
