"""Tasks and modules that work on a CPU work on the fake device, and take the fastest path that is right there."""

import pytest
import torch

from fasticl.backends import choose, traced_sampler
from fasticl.backends.fused_calls import FusedAttention
from fasticl.backends.reference import ReferenceStack
from fasticl.backends.stack import Engine, Logger
from fasticl.interception import devices
from tests.device import laptop_code
from tests.device.fake import NAME
from tests.device.worker import ENGINES, as_the_gpu, assert_same_tables, in_worker, path_of, train_on_both
from tests.helpers import tiny
from tests.plain_loop import Sums

slow = pytest.mark.slow


def short(task=Sums, model="gru", **settings):
    task, model = (name if name in (Sums, "gru") else f"{laptop_code.__file__}:{name}" for name in (task, model))
    sizes = dict(layers=1) if model == "gru" else {}
    return tiny(task, model, steps=3, warmup=1, batch=2, test_prompts=4, eps=1e-4, **sizes, **settings)


@pytest.mark.parametrize(
    ("task", "backend", "settings"),
    [
        ("Careless", "auto", dict(seeds=3)),
        pytest.param("Careless", "plain", dict(train_prompts=3), marks=slow),
        pytest.param("ThroughNumpy", "auto", {}, marks=slow),
        pytest.param("IntegerProduct", "auto", {}, marks=slow),
        pytest.param("FollowsTheDevice", "auto", {}, marks=slow),
    ],
    ids=str,
)
@in_worker
def test_a_task_with_cpu_tensors_in_every_hook_gives_the_cpus_results(task, backend, settings, tmp_path):
    ours, theirs = train_on_both(short(task, **settings), tmp_path, backend)
    for options in (dict(probe="sizes"), dict(set={"scale": [3]})):
        with as_the_gpu():
            table = ours.evaluate(backend=backend, **options)
        assert_same_tables(table, theirs.evaluate(backend="plain", **options))


@in_worker
def test_a_sampler_joins_the_step_only_if_it_gives_the_same_prompts_on_the_device():
    for task, on_cpu, on_device in (("Careless", True, True), ("IntegerProduct", True, False)):
        cells = short(task).cells
        assert [bool(traced_sampler.traced_sampler(cells, each)) for each in ("cpu", NAME)] == [on_cpu, on_device]


@pytest.mark.parametrize(
    ("model", "backend", "reason"),
    [
        ("KeepsTensors", "reference", ""),
        ("OwnKernel", "plain", "under vmap, it differs from PyTorch in its first step"),
        pytest.param("SharesTensors", "reference", "", marks=slow),
        pytest.param("KeepsStatistics", "plain", "it ", marks=slow),
    ],
)
@in_worker
def test_a_module_with_cpu_habits_trains_on_the_device(model, backend, reason, tmp_path):
    ours, theirs = train_on_both(short(model=model), tmp_path)
    used, why = path_of(ours)
    assert used == backend and why.startswith(reason) and "on the CPU" not in why, why
    with as_the_gpu():
        table = ours.evaluate()
    assert_same_tables(table, theirs.evaluate(backend="plain"))
    inputs = ours.prompts(2).inputs
    torch.testing.assert_close(ours.model()(inputs), theirs.model()(inputs), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "cause"),
    [("WrongOnTheGpu", "differs from the CPU in the loss"), pytest.param("CpuGenerator", "generator", marks=slow)],
)
@in_worker
def test_a_module_that_the_device_cannot_run_correctly_trains_and_is_evaluated_on_the_cpu(model, cause, tmp_path):
    ours, theirs = train_on_both(short(model=model), tmp_path, "plain")
    assert cause in path_of(ours)[1] and path_of(ours)[1].endswith("so it trains on the CPU")
    with as_the_gpu(is_used=False):
        table = ours.evaluate()
    assert_same_tables(table, theirs.evaluate(backend="plain"))


@pytest.mark.parametrize(("model", "device"), [("Noisy", NAME), ("SplitsOneTensor", NAME), ("ViewsAWeight", "cpu")])
@in_worker
def test_random_numbers_and_shared_memory_keep_a_module_on_the_cpu_only_if_they_must(model, device):
    with as_the_gpu(is_used=device == NAME):
        assert choose.choose("plain", None, short(model=model).cells[0]).device == device


@slow
@in_worker
def test_a_module_that_the_fused_kernels_get_wrong_falls_back_to_reference():
    with as_the_gpu() as patch:
        patch.setattr(FusedAttention, "attend_causally", lambda self, q, k, v, *_: v)
        engine = choose.choose("triton", None, short(model="Attends").cells[0])
    assert (engine.backend, engine.device, engine.compiled, engine.fallback) == ("reference", NAME, True, True)
    assert engine.why.startswith("with the fused kernels, it differs from PyTorch")


@in_worker
def test_a_stacked_module_copies_none_of_its_attributes_from_the_cpu_as_it_runs():
    (cell,) = short(model="KeepsTensors").cells
    stack = choose.fresh_stack(ENGINES["reference"], [cell])
    with pytest.MonkeyPatch.context() as patch:  # such a copy would rule out a CUDA graph
        patch.setattr(devices, "written_tensor", lambda function, *_: pytest.fail(f"{function} mixes devices"))
        assert stack.advance(0, 1).isfinite().all()
    assert cell.model.module().parts[0]["shift"][0].is_cpu


def test_a_module_that_cannot_run_without_values_on_the_gpu_trains_uncompiled(monkeypatch):
    def calls(engine, cell, trains):
        if engine.compiled:
            cell.model.stacked("meta")({}, torch.zeros(1, device="meta"), None)
        return []

    monkeypatch.setattr(ReferenceStack, "calls", calls)
    engine = choose.verify_engine(Engine("reference", "cuda", compiled=True), short(model="Small").cells, Logger())
    assert (engine.backend, engine.compiled) == ("reference", False) and "cannot be traced on the GPU" in engine.why
