"""Removes each private name of torch and Triton that a GPU run uses, and checks that the run does without it."""

import importlib
import os
import re
import sys
from collections import defaultdict
from contextlib import nullcontext
from unittest import mock

import pytest
import torch

from fasticl.backends.gpu.self_check import check_calls
from fasticl.backends.gpu.triton_stack import TritonStack
from fasticl.backends.stack import Engine
from fasticl_kernels import internals
from tests.helpers import ROOT, Listener, pretend_gpu, tiny

triton = pytest.importorskip("triton")
from fasticl_kernels.gpu import ahead, autotune, build  # noqa: E402
from fasticl_kernels.gpu.launch import Launch  # noqa: E402


@pytest.fixture(autouse=True)
def nothing_lost_yet(monkeypatch):
    monkeypatch.setattr(internals, "_lost", set())
    monkeypatch.setattr(internals, "_notices", [])
    monkeypatch.setattr(build, "_kernels", set())


def said():
    """Returns what the self check tells the user."""
    logger = Listener()
    check_calls([], Engine("triton"), logger)
    return logger.said


def empty(x):
    pass


@pytest.fixture
def launch(monkeypatch):
    """A launch of a real `JITFunction`, whose compilation is mocked."""
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", lambda _: nullcontext())
    kernel = triton.JITFunction(empty)
    kernel.device_caches, kernel.warmup = defaultdict(dict), mock.MagicMock()
    return Launch("empty", (1,), 0, 0, kernel, (16,), {})


def test_with_every_name_present_the_kernels_are_built_in_silence(launch):
    build.build([launch, launch], 2)
    assert (launch.kernel.warmup.call_count, said()) == (1, [])


@pytest.mark.parametrize("missing", ["function", "module"])
def test_kernels_are_built_without_inductors_choice_of_assembler(missing, launch, monkeypatch):
    module = "torch._inductor.runtime.compile_tasks"
    if missing == "function":
        monkeypatch.delattr(f"{module}._set_triton_ptxas_path")
    else:
        monkeypatch.setitem(sys.modules, module, None)
    for _ in range(2):
        build.build([launch], 1)
    (message,) = said()
    assert "without torch.compile's assembler" in message and "compile_tasks" in message
    assert (launch.kernel.warmup.call_count, said()) == (2, [])


@pytest.mark.parametrize("name", ["device_caches", "do_not_specialize", "arg_names", "warmup"])
def test_kernels_are_left_to_their_first_launch_if_tritons_internals_change(name, launch):
    if name == "warmup":
        launch.kernel.warmup = lambda: None  # another signature
    else:
        delattr(launch.kernel, name)
    for _ in range(2):
        build.build([launch], 1)
    (message,) = said()
    assert "without building the kernels in parallel" in message


def test_wgmma_stays_on_if_the_built_kernels_cannot_be_dropped(launch, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    pretend_gpu(monkeypatch, (9, 0))
    monkeypatch.setenv("DISABLE_MMA_V3", "0")
    build.build([launch], 1)
    del launch.kernel.device_caches
    assert not build.avoid_wgmma() and os.environ["DISABLE_MMA_V3"] == "0"
    (message,) = said()
    assert "without wgmma" in message and "device_caches" in message


def test_tiles_are_timed_without_the_gpus_sleep(monkeypatch):
    monkeypatch.delattr(torch.cuda, "_sleep")
    monkeypatch.setattr(torch.cuda, "Event", lambda **_: mock.Mock(elapsed_time=lambda _: 2.0))
    assert autotune.milliseconds(lambda: None) == 2.0
    (message,) = said()
    assert "timing of tiles" in message and "_sleep" in message


def test_a_steps_calls_are_recorded_without_fake_tensors(monkeypatch):
    def names():
        return [call.name for call in TritonStack.calls(Engine("triton", device), cell, trains=True)]

    (cell,), device = tiny(layers=1, batch=1).cells, "cuda" if torch.cuda.is_available() else "cpu"
    expected = names()
    monkeypatch.delattr("torch._subclasses.FakeTensorMode")
    assert names() == expected
    (message,) = said()
    assert "without a dry run on fake tensors" in message


@pytest.mark.parametrize(
    "name",
    [
        "triton.runtime.jit.MockTensor",
        "triton.runtime.jit.create_function_from_signature",
        "triton.runtime.jit.JITFunction._pack_args",
        "triton.compiler.make_backend",
    ],
)
def test_the_compile_report_imports_without_a_name_and_says_which_it_needs(name, launch, monkeypatch):
    monkeypatch.delattr(name)
    spec = importlib.util.find_spec(ahead.__name__)
    spec.loader.exec_module(fresh := importlib.util.module_from_spec(spec))
    with pytest.raises(RuntimeError, match=f"{name.rsplit('.', 1)[1]}.*Training does not need it"):
        fresh.compile_launch(launch, 90)


def test_no_module_of_the_gpu_path_imports_a_private_name_at_its_top():
    folders = [ROOT / "kernels/fasticl_kernels", ROOT / "fasticl/backends"]
    private = re.compile(r"^(?:from|import) (?:torch\b.*[ .]_\w|triton\.(?!language)).*", re.MULTILINE)
    paths = [path for folder in folders for path in (*folder.glob("*.py"), *folder.glob("gpu/*.py"))]
    assert len(paths) > 50
    lines = [line for path in paths for line in private.findall(path.read_text())]
    assert [line for line in lines if "torch.utils._pytree" not in line] == []  # every run needs that one, on a CPU too
