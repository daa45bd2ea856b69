"""The CPU kernels against autograd in fp64, on shapes that leave a tail in every tile."""

import os
import platform
import shutil
import subprocess
import sys

import pytest
import torch

import fasticl
from fasticl.backends.choose import fresh_stack
from fasticl.backends.cpu import shape_of
from fasticl.backends.stack import Engine, initial_state
from fasticl.tasks.prompts import Layout, Prompts
from fasticl_kernels.cpu import build
from fasticl_kernels.cpu.model import Kernel
from tests.helpers import ROOT
from tests.oracle import oracle_loss, oracle_with

# (model settings, tokens, reads, features, symbols, outputs, classes), then the batch
CASES = {
    "smallest": (dict(layers=1, width=3, heads=3, mlp_ratio=1), 1, range(1), 1, False, 1, False, 1),
    "odd": (dict(layers=3, width=15, heads=3, mlp_ratio=3, qkv_bias=False),
            13, range(1, 13, 3), 5, False, 2, False, 19),
    "wide": (dict(layers=1, width=66, heads=2, mlp_ratio=2), 53, range(53), 7, True, 9, True, 3),
    "gelu": (dict(layers=2, width=10, heads=2, mlp_ratio=3, activation="gelu", read_in="torch"),
             7, range(0, 7, 2), 5, True, 4, True, 11),
    "last-only": (dict(layers=2, width=4, heads=1, mlp_ratio=1), 10, range(9, 10), 2, False, 3, True, 33),
    "mamba": (dict(model="mamba", layers=2, width=17, state=5, conv=4, expand=1),
              19, range(0, 19, 2), 3, False, 1, False, 17),
    "bare-mamba": (dict(model="mamba", layers=2, width=3, state=1, conv=5, block="bare"),
                   3, range(3), 4, True, 4, True, 2),
    "lstm": (dict(model="lstm", layers=2, width=7), 9, range(2, 9, 2), 3, False, 2, False, 18),
    "gru": (dict(model="gru", layers=3, width=3), 5, range(5), 6, True, 5, True, 7),
}  # fmt: skip


class Shaped(fasticl.Task):
    """Has the layout of a case."""

    case: str = ""

    def layout(self):
        return Layout(*CASES[self.case][1:-1])


def example(name):
    settings, *_, batch = CASES[name]
    (cell,) = fasticl.Grid(Shaped, case=name, preset="laptop", **settings).cells
    layout = cell.layout
    torch.manual_seed(0)
    params = cell.model.initial(0) + 0.2 * torch.randn(cell.model.size)  # no bias is zero
    reads = batch, len(layout.reads)
    inputs = (
        torch.randint(layout.features, (batch, layout.tokens))
        if layout.symbols
        else torch.randn(batch, layout.tokens, layout.features)
    )
    targets = torch.randint(layout.outputs, reads) if layout.classes else torch.randn(*reads, layout.outputs)
    return cell, layout, params, Prompts(inputs, targets, layout.read, torch.rand(reads) if batch % 2 else None)


@pytest.mark.parametrize("name", CASES)
def test_loss_gradients_and_predictions_match_autograd(name):
    cell, layout, params, prompts = example(name)
    kernel = Kernel(shape_of(cell))
    kernel.gradients(2 * params, *prompts[:2], prompts.mask)  # whatever this leaves behind must not matter
    loss, grads = kernel.gradients(params, *prompts[:2], prompts.mask)

    oracle = oracle_with(cell.settings, layout, cell.model.views(params))
    expected = oracle_loss(oracle, prompts)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    # fp32 sums of up to a few thousand terms. The floor is for tensors whose true gradient is zero.
    for tensor, ours in cell.model.views(grads).items():
        theirs = oracle.named(tensor).grad
        assert (ours - theirs).norm() <= 5e-5 * theirs.norm() + 1e-7 * grads.norm(), tensor
    outputs = oracle(prompts.inputs if layout.symbols else prompts.inputs.double())[:, layout.read]
    torch.testing.assert_close(kernel.predict(params, prompts.inputs).double(), outputs, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["odd", "mamba", "lstm", "gru"])
def test_no_prediction_depends_on_a_later_token(name):
    cell, layout, params, prompts = example(name)
    kernel, weights = Kernel(shape_of(cell)), cell.model.views(params[None])

    def reference(inputs):
        return cell.model.stacked("cpu")(weights, inputs[None], None)[0]

    for predict in (lambda inputs: kernel.predict(params, inputs), reference):
        before = predict(prompts.inputs)
        for read, token in enumerate(layout.reads):
            changed = prompts.inputs.clone()
            changed[:, token:] = (changed[:, token:] + 1) % layout.features
            after = predict(changed)
            assert torch.equal(after[:, :read], before[:, :read])
            assert not torch.equal(after[:, read], before[:, read])


def test_dropout_and_muon_match_their_definitions_on_a_ragged_shape():
    settings = dict(
        layers=2, width=18, heads=2, mlp_ratio=1, examples=6, batch=17, dropout=0.25, optimiser="muon", eps=1e-5
    )
    (cell,) = fasticl.Grid(preset="laptop", steps=3, warmup=0, **settings).cells
    start, moves = initial_state(cell.model, 0), []
    for backend in ("cpu", "reference"):
        stack = fresh_stack(Engine(backend), [cell])
        stack.advance(0, 3)
        moves.append(stack.state(0).params - start.params)
    assert (moves[0] - moves[1]).norm() < 1e-3 * moves[1].norm()  # Newton-Schulz magnifies rounding 500-fold


def test_a_buffer_of_the_wrong_size_never_reaches_the_kernel():
    cell, _, params, prompts = example("smallest")
    with pytest.raises(ValueError, match="params must be"):
        Kernel(shape_of(cell)).predict(params[1:], prompts.inputs)


EDGES = "functions_keep_their_precision_and_their_edges", "an_index_out_of_range_gives_nan_and_reads_nothing"


def rerun(compiled=("every_kind_of_op_matches_eager[0]", *EDGES), **environment):
    compiled = [f"tests/compiler/test_modules.py::test_{name}" for name in compiled]
    tests = [__file__, "tests/kernels/cpu/test_samplers.py", *compiled, "-k", "not kolmogorov"]
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-s", "-p", "no:cacheprovider", *tests]
    result = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, cwd=ROOT)
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 instruction sets")
@pytest.mark.parametrize("flags", ["-mavx2 -mfma", "-march=x86-64"], ids=["avx2", "sse2"])
def test_other_instruction_sets(flags):
    rerun(FASTICL_CXXFLAGS=flags)


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang++")
def test_clang():
    rerun(CXX="clang++")


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="preloads GCC's runtime")
def test_address_and_undefined_behaviour_sanitizers():
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    flags = "-march=native -O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
    rerun(CXX="g++", FASTICL_CXXFLAGS=flags, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS="detect_leaks=0")


def test_processes_that_start_at_once_share_one_build_and_a_cut_off_one_is_rebuilt(tmp_path):
    source = '#include "vec.h"\nEXPORT int f() { return 7; }'
    code = f"from fasticl_kernels.cpu import build; print(build.load({source!r}).f())"

    def start():
        environment = os.environ | {"FASTICL_CACHE": str(tmp_path)}
        return subprocess.Popen([sys.executable, "-c", code], env=environment, stdout=subprocess.PIPE, text=True)

    assert [process.communicate()[0] for process in [start() for _ in range(4)]] == ["7\n"] * 4
    (library,) = tmp_path.glob("*.so")
    library.write_bytes(library.read_bytes()[:1000])
    assert start().communicate()[0] == "7\n"


def test_the_cache_tells_cpu_features_apart(monkeypatch):
    before = build.toolchain()[1]
    monkeypatch.setenv("FASTICL_CXXFLAGS", "-DANOTHER_FEATURE")
    assert build.toolchain()[1] != before
