"""The GPU's training step, as far as it can be checked without a GPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map

import fasticl
from fasticl.backends.choose import choose, make_stack
from fasticl.backends.gpu import fused_models
from fasticl.backends.gpu.triton_stack import TritonStack
from fasticl.backends.stack import Engine, initial_state
from fasticl.process import trace_without_values
from tests.helpers import ROOT, options, pretend_gpu, spawn, tiny, train

pytestmark = [
    pytest.mark.triton,
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py covers this on a GPU"),
]
SHORT = dict(steps=4, batch=2, test_prompts=2, warmup=0)
TOLERANCE = 1e-4  # relative; fp32 sums in another order


@pytest.mark.slow
def test_the_command_trains_under_the_interpreter_and_matches_reference(tmp_path):
    settings = dict(phi="40,120", n=4, layers=1, dropout=0.1, **SHORT)
    process = spawn(
        "train-grid", *options(**settings, backend="triton", out=tmp_path / "triton"), env={"TRITON_INTERPRET": "1"}
    )
    assert "backend triton" in process.communicate()[0]
    assert process.returncode == 0
    ours, theirs = fasticl.Run(tmp_path / "triton"), train(tiny(**settings), tmp_path / "reference", "reference")
    np.testing.assert_allclose(ours.results()["mse"], theirs.results()["mse"], rtol=TOLERANCE)
    np.testing.assert_allclose(ours.table("loss")["loss"], theirs.table("loss")["loss"], rtol=TOLERANCE)


def stepped(engine, grid, steps=3):
    cells = grid.cells
    stack = make_stack(engine, cells[0], len(cells) + 1)  # one slot is empty, as it may be in a last stack
    stack.load(cells, [initial_state(cell.model, cell["seed"]) for cell in cells])
    assert (stack._take_step is not None) == engine.compiled
    return stack.advance(0, steps), stack.state(len(cells) - 1).exp_avg


def assert_steps_match(engine, grid):
    (losses, exp_avg), (expected_losses, expected_exp_avg) = stepped(engine, grid), stepped(Engine("reference"), grid)
    torch.testing.assert_close(losses, expected_losses, rtol=TOLERANCE, atol=0)
    assert (exp_avg - expected_exp_avg).norm() <= TOLERANCE * expected_exp_avg.norm()


@pytest.mark.parametrize(
    ("task", "model", "settings"),
    [
        pytest.param("hcg", "mamba", dict(rows=2, sampling="iid,opt-t"), marks=pytest.mark.slow),
        ("hcg", "gru", {}),
        ("cap-classify", "transformer", dict(optimiser="muon")),
        ("cap", "gru", dict(optimiser="muon", width=65, layers=2)),  # too large for Muon's kernel
        ("cap-mlp", "mamba", dict(spheres=2, block="bare")),
        ("cap-inputs", "lstm", {}),
        ("garg", "lstm", dict(function="linear,sparse,relu,tree", curriculum=1)),
        ("raventos", "gru", dict(n=3)),
    ],
)
def test_every_task_and_model_steps_as_on_reference(task, model, settings):
    assert_steps_match(Engine("triton"), tiny(task, model, **SHORT | dict(layers=1) | settings))


@pytest.mark.parametrize("sizes", [dict(width=8, heads=2), dict(width=40, heads=1)], ids=["whole", "layer-by-layer"])
def test_a_two_layer_transformer_applies_dropout_at_the_same_sites_as_reference(sizes):
    grid = tiny(layers=2, dropout=0.2, qkv_bias=False, **SHORT | sizes | dict(batch=1))
    torch.testing.assert_close(
        *(stepped(Engine(backend), grid, steps=1) for backend in ("triton", "reference")), rtol=TOLERANCE, atol=1e-7
    )


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "optimiser"), [("triton", "muon"), ("triton", "adamw"), ("reference", "muon")])
def test_the_compiled_step_is_one_graph_and_gives_the_same_numbers(backend, optimiser):
    """Inductor compiles it with fullgraph=True, which raises an error on any graph break."""
    assert_steps_match(Engine(backend, compiled=True), tiny(layers=1, optimiser=optimiser, seeds=2, **SHORT))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("task", "model"), [("cap", "transformer"), ("hcg", "transformer"), ("hcg", "mamba"), ("garg", "transformer")]
)
def test_the_paper_step_traces_as_one_graph_with_no_host_sync(task, model, monkeypatch):
    (cell,) = fasticl.Grid(task, model=model, preset="paper", layers=2).cells
    monkeypatch.setattr(TritonStack, "source", fasticl.Random)  # Garg's prompts are too large to interpret
    stack = TritonStack(Engine("triton", precision="bf16"), cell, 2)
    # Meta tensors have no values to read, and a tensor made on the host cannot be mixed with them.
    buffers = tree_map(lambda buffer: torch.empty_like(buffer, device="meta"), stack.buffers)
    graph = trace_without_values(stack.step, buffers)

    ops = {str(node.target) for node in graph.graph.nodes if node.op == "call_function"}
    assert not [
        op
        for op in ops
        if any(word in op for word in ("local_scalar", "nonzero", "item", "lift_fresh")) and "getitem" not in op
    ]
    assert not [node for node in graph.graph.nodes if node.op == "get_attr"]  # no constant to copy from the host
    values = [node.meta.get("val") for node in graph.graph.nodes]
    assert {value.device.type for value in values if isinstance(value, torch.Tensor)} == {"meta"}
    assert any("fasticl.adamw" in op for op in ops)
    assert any(f"fasticl.{task}_batch" in op for op in ops) == (task != "garg")

    graphs = []
    torch.compile(graph, fullgraph=True, backend=lambda module, _: graphs.append(module) or module)(buffers)
    assert len(graphs) == 1


@pytest.mark.parametrize("model", ["lstm", "gru", "deltanet", "mamba2"])
def test_a_model_with_no_kernels_takes_the_general_path_in_bf16_too(model):
    grid = tiny(model=model, layers=1, **SHORT)
    rounded, exact = (stepped(Engine("triton", precision=precision), grid)[0] for precision in ("bf16", "fp32"))
    assert 0 < (rounded / exact - 1).abs().max() < 0.02


def test_auto_picks_triton_in_bf16_on_a_gpu(monkeypatch):
    pretend_gpu(monkeypatch, (9, 0))
    grid = fasticl.Grid(preset="paper")
    assert choose("auto", None, grid.cells[0]) == Engine("triton", "cuda", "bf16", True, "there is a CUDA GPU")
    assert choose("auto", "fp32").precision == "fp32"


def test_an_old_gpu_gets_compiled_reference_and_the_reason(monkeypatch):
    pretend_gpu(monkeypatch, (7, 5))
    engine = choose("auto", None, tiny().cells[0])
    assert (engine.backend, engine.device, engine.compiled, engine.fallback) == ("reference", "cuda", True, True)
    assert "Tesla T4 is too old" in engine.why


def test_a_paper_step_moves_at_most_1400_calculated_megabytes():
    from bench import traffic

    cell = traffic.cell_of("cap-paper")
    assert traffic.count(cell).bytes_each <= 1400e6
    assert traffic.count(cell, traffic.ALL_BUT_ATTENTION).bytes_each > 6 * 1400e6
    assert traffic.gflops(cell, fused=False) == pytest.approx(169, abs=1)


def printed_without_the_interpreter(code):
    ran = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"},
        capture_output=True, text=True, check=True,
    )  # fmt: skip
    return ran.stdout.split()


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of torch")
def test_a_laptop_step_with_muon_is_at_most_75_launches_in_inductors_code():
    code = (
        "import fasticl; from bench import traffic; (cell,) = fasticl.Grid(preset='laptop').cells\n"
        "print(cell['optimiser'], cell['layers'], traffic.compiled_launches(cell))"
    )
    optimiser, layers, launches = printed_without_the_interpreter(code)
    assert (optimiser, layers) == ("muon", "4")
    assert 4 * 9 + 10 < int(launches) <= 75  # a block has nine kernels


@pytest.mark.slow
def test_whole_blocks_are_calculated_to_be_faster_than_layer_by_layer():
    code = (
        "from bench import traffic as t; cell = t.cell_of('cap-paper')\n"
        "for whole in True, False: print(sum(t.milliseconds(cell, t.count(cell, whole_blocks=whole)).values()))"
    )
    whole, by_layer = map(float, printed_without_the_interpreter(code))
    assert 1400e6 / 3.35e12 * 1000 < whole < 0.9 * by_layer  # no faster than its bytes allow


def test_tuning_times_the_same_tiles_that_a_step_uses():
    from fasticl_kernels.gpu import tuning

    (cell,) = fasticl.Grid("cap", preset="paper", layers=2, phi=90, n=4).cells
    engine = Engine("triton", "meta", "bf16")
    stack = TritonStack(engine, cell, 3)
    with tuning.record_choices() as used:
        stack.step(stack.buffers)
    with tuning.record_choices() as timed:
        fused_models.one_layer_step(cell, engine)()
    assert timed == used != {}


def test_the_gpu_benchmark_times_nothing_without_a_gpu(tmp_path, monkeypatch, capsys):
    from bench import gpu

    monkeypatch.setattr("sys.argv", ["bench.gpu", "--out", str(tmp_path)])
    gpu.main()
    assert "nothing was tested or timed" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())
