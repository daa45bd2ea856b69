"""The check that runs before a GPU's first step: what it covers, what it catches, and what follows if it fails."""

import os
import random

import pytest
import torch

import fasticl
from fasticl.backends import choose as choosing
from fasticl.backends.choose import verify_engine
from fasticl.backends.gpu import fused_models, self_check
from fasticl.backends.gpu.self_check import WrongKernelError, check_calls
from fasticl.backends.gpu.triton_stack import TritonStack
from fasticl.backends.stack import Engine, Logger
from fasticl.tasks.evaluation import Chunk
from fasticl_kernels import checks
from fasticl_kernels.calls import record_calls
from fasticl_kernels.cases import cases_like
from fasticl_kernels.examples import OPS, Shape, example
from fasticl_kernels.random import random_words
from tests.helpers import Listener, cli, pretend_gpu, tiny

pytest.importorskip("triton")
from fasticl.backends.stacked_evaluation import draw_together
from fasticl_kernels.gpu import blocks as gpu_blocks
from fasticl_kernels.gpu import build, tuning
from fasticl_kernels.gpu.launch import record

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py covers this on a GPU")
GPU_ENGINE = Engine("triton", "cuda", "bf16", True)


@pytest.fixture(autouse=True)
def nothing_checked_yet(monkeypatch):
    monkeypatch.setattr(self_check, "_passed", set())


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("task", "preset", "settings"),
    [
        ("cap", "laptop", {}),
        ("cap", "small", {}),
        ("cap", "paper", dict(layers=2)),
        ("hcg", "laptop", {}),
        slow("hcg", "small", {}),
        slow("hcg", "paper", dict(layers=2)),
        slow("hcg", "laptop", dict(model="mamba")),
        slow("hcg", "paper", dict(model="mamba")),
        slow("garg", "paper", dict(layers=2)),
        slow("raventos", "paper", dict(layers=2)),
        slow("cap", "paper", dict(layers=1, positions="rope", qkv_bias=True)),  # the general path
    ],
    ids=str,
)
@pytest.mark.parametrize("precision", ["bf16", pytest.param("fp32", marks=pytest.mark.slow)])
def test_the_self_check_covers_the_kernel_variants_of_training_and_evaluation(
    task, preset, settings, precision, monkeypatch
):
    (cell,) = fasticl.Grid(task, preset=preset, **settings).cells
    engine = Engine("triton", "cpu", precision, compiled=True)
    monkeypatch.setattr(TritonStack.source, "_words", staticmethod(lambda *counters: random_words(*counters).zero_()))
    with record(dry=True):
        cases = cases_like(TritonStack.calls(engine, cell, trains=True), batch=32)
    with record() as in_the_check:
        for case in cases:
            checks.results(case.name, OPS[case.name][0], example(*case, "meta"))

    with record(dry=True) as real:  # real tensors, whose addresses and sizes may call for other builds
        stack = TritonStack(engine, cell, 3)
        stack.step(stack.buffers)
        chunk = Chunk(stack.source, 0, 16, 7, torch.device("cpu"))
        chunk.random().uniform(5)
        for condition in list(cell.task.plan_conditions(0).values())[-2:]:
            inputs = draw_together([cell] * 2, [condition] * 2, chunk, stack.samplers).inputs
            stack.predict_each([0, 2], torch.zeros_like(inputs))

    ran, covered = ({launch.variant for launch in launches} for launches in (real, in_the_check))
    assert len(ran) >= 5
    assert ran <= covered
    assert all("backward" in name or "weights" in name or name == "sum_parts" for name, *_ in covered - ran)


@pytest.mark.parametrize("name", [name for name in OPS if name != "orthogonalise"])  # no run calls that op
def test_a_check_case_launches_the_same_variants_as_its_call_at_any_size(name):
    def builds(name, shape, dtype):
        with record_calls() as calls, record() as launches:
            checks.results(name, OPS[name][0], example(name, shape, dtype, "meta"))
        return calls, {launch.variant for launch in launches}

    draw = random.Random(0)
    for _ in range(8):
        sizes = {field: draw.choice([1, 2, 16, 23, 48, 200]) for field in ("models", "batch", "length", "examples")}
        sizes |= {field: draw.choice([4, 6, 16, 32]) for field in ("width", "hidden", "channels", "states", "dim")}
        shape = Shape(**sizes, parameters=draw.choice([1, 9377, 1 << 20]), dropout=0.1, bias=draw.random() < 0.5)
        calls, expected = builds(name, shape, draw.choice([torch.float32, torch.bfloat16]))
        (case,) = cases_like(calls, batch=32)
        assert builds(*case)[1] == expected, shape


@pytest.mark.slow
@pytest.mark.parametrize("qkv_bias", [True, False])
def test_a_zero_gradient_of_any_block_parameter_fails_the_self_check_in_16_bits(qkv_bias, monkeypatch):
    (cell,) = tiny(layers=1, qkv_bias=qkv_bias).cells
    calls = TritonStack.calls(Engine("triton", precision="bf16"), cell, trains=True)
    (case,) = [case._replace(dtype=torch.float16) for case in cases_like(calls, 1) if case.name == "flat_blocks"]
    assert checks.check(case, "cpu").ok

    (_, _, hidden, *_, span), launch = example(*case, "cpu"), gpu_blocks.launch
    names = [name.removeprefix("blocks.0.") for name in cell.model.shapes if name.startswith("blocks.")]
    assert len(names) == 11 + qkv_bias

    def with_zeros_for(name):
        def faulty(kernel, programs, reads, writes, *scalars, **constants):
            launch(kernel, programs, reads, writes, *scalars, **constants)
            if kernel is gpu_blocks.block_unfold:
                checks.unpack(writes[0], span._replace(start=0), cell["width"], hidden)[0][name].zero_()

        return faulty

    for name in names:
        monkeypatch.setattr(gpu_blocks, "launch", with_zeros_for(name))
        assert checks.check(case, "cpu").error == 1, name


@pytest.mark.slow
@pytest.mark.parametrize("settings", [dict(width=40, heads=1), dict(model="mamba")], ids=str)
def test_a_zero_gradient_of_any_input_of_a_non_block_op_fails_the_self_check(settings, monkeypatch):
    engine, (cell,) = Engine("triton"), tiny(layers=1, **settings).cells
    calls = TritonStack.calls(engine, cell, trains=True)
    check_calls(calls, engine, Logger())
    leaves = [
        (call, position)
        for call in {call.name: call for call in calls}.values()
        for position, value in enumerate(call.arguments)
        if getattr(value, "requires_grad", False) and call.name != "dropout"
    ]
    assert len(leaves) >= 11
    for call, position in leaves:
        op, definition = OPS[call.name]

        def faulty(*arguments, op=op, position=position):
            arguments[position].register_hook(torch.zeros_like)
            return op(*arguments)

        self_check._passed.clear()
        with monkeypatch.context() as patch, pytest.raises(WrongKernelError, match=call.name):
            patch.setitem(OPS, call.name, (faulty, definition))
            check_calls([call], engine, Logger())


@pytest.fixture
def gpu(monkeypatch):
    """A mocked H100. Kernel checks are recorded instead of run, and fail where `gpu.is_wrong(name)` is true."""
    calls = TritonStack.calls(Engine("triton", precision="bf16", compiled=True), tiny(dropout=0.1).cells[0], True)
    pretend_gpu(monkeypatch, (9, 0))
    monkeypatch.setenv("DISABLE_MMA_V3", "0")
    monkeypatch.setattr(tuning, "tuned", {})
    state = Listener()
    state.events, state.is_wrong = [], lambda name: False

    def check(case, device):
        state.events.append(case.name)
        return checks.Check(case.name, 0.5, 0.03, not state.is_wrong(case.name))

    monkeypatch.setattr(checks, "check", check)
    monkeypatch.setattr(build, "build", lambda launches, *_: launches and state.events.append("build"))
    monkeypatch.setattr(fused_models, "tune", lambda *_: state.events.append("tune"))
    monkeypatch.setattr(TritonStack, "calls", lambda *_: calls)
    of_reference = [call for call in calls if call.name == "dropout"]
    monkeypatch.setattr(choosing.ReferenceStack, "calls", lambda engine, *_: of_reference * engine.compiled)
    return state


def test_the_self_check_runs_after_tuning_and_building_and_repeats_only_for_new_tiles(gpu):
    for _ in range(2):
        assert verify_engine(GPU_ENGINE, tiny().cells, gpu) == GPU_ENGINE
    assert gpu.events[:2] == ["tune", "build"] and gpu.events[-1] == "tune"
    assert gpu.events.count("flat_blocks") == 2  # with dropout, and without it as in an evaluation
    tuning.tuned["a choice"] = {}
    verify_engine(GPU_ENGINE, tiny().cells, gpu)
    assert (gpu.events.count("flat_blocks"), gpu.said) == (4, [])


def test_on_hopper_a_wrong_kernel_is_built_again_without_wgmma(gpu):
    gpu.is_wrong = lambda name: name == "flat_blocks" and os.environ["DISABLE_MMA_V3"] != "1"
    assert verify_engine(GPU_ENGINE, tiny().cells, gpu) == GPU_ENGINE
    (message,) = gpu.said
    assert "without Hopper's wgmma" in message and "flat_blocks kernel is wrong" in message
    assert gpu.events.count("build") == gpu.events.count("cap_batch") == 2


@pytest.mark.parametrize(("wrong", "compiled"), [("flat_blocks", True), ("dropout", False)])
def test_a_kernel_that_stays_wrong_falls_back_to_reference_and_says_why(gpu, wrong, compiled):
    gpu.is_wrong = wrong.__eq__
    engine = verify_engine(GPU_ENGINE, tiny().cells, gpu)
    assert (engine.backend, engine.device, engine.precision, engine.compiled) == ("reference", "cuda", "fp32", compiled)
    assert engine.fallback and f"{wrong} kernel is wrong on this GPU (error 0.5, over 0.03)" in engine.why
    assert gpu.said[-1] == f"Using {engine.path}: {engine.why}."


def test_a_wrong_kernel_fails_doctor(monkeypatch):
    monkeypatch.setattr(checks, "results", lambda *_: [])
    monkeypatch.setattr(checks, "_errors", lambda name, *_: [0.5 * (name == "flat_blocks")])
    monkeypatch.setenv("CXX", "no-such-compiler")
    result = cli("doctor")
    assert result.exit_code == 1
    assert [line.split()[1] for line in result.output.splitlines() if "WRONG" in line] == ["flat_blocks,"]
