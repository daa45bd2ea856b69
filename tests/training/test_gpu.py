"""Whole runs on a real GPU, including the self-check, compilation, CUDA graphs, evaluation and files."""

import dataclasses

import numpy as np
import pytest
import torch

import fasticl
from fasticl.backends import memory
from fasticl.backends.choose import choose, fresh_stack, verify_engine
from fasticl.backends.gpu import self_check
from fasticl.backends.stack import initial_state
from fasticl.training.evaluation import evaluate_stack
from fasticl_kernels import checks
from tests.helpers import ROOT, Listener, cli, stored, tiny, train

EXAMPLES = ROOT / "docs/examples"
pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("task", "model", "settings", "precision", "tolerance"),
    [
        ("cap", "transformer", dict(dropout=0.1, n=8), "fp32", 1e-3),
        ("cap", "transformer", dict(dropout=0.1, n=8), "bf16", 5e-2),
        ("hcg", "mamba", dict(optimiser="muon"), "bf16", 5e-2),
        ("garg", "lstm", dict(curriculum=5), "fp32", 1e-3),
        ("cap", "transformer", dict(optimiser="muon", positions="rope", dropout=0.1, layers=1), "bf16", 5e-2),
        (f"{EXAMPLES}/my_cap.py:MyCap", f"{EXAMPLES}/my_models.py:Transformer", dict(layers=1, width=8), "fp32", 1e-3),
    ],
)
def test_training_on_the_gpu_matches_reference(task, model, settings, precision, tolerance, tmp_path, capsys):
    grid = tiny(task, model, seeds=3, **settings)
    ours, theirs = (
        fasticl.train(grid, tmp_path / "triton", backend="triton", precision=precision, draw=False),
        train(grid, tmp_path / "plain", "reference"),
    )
    assert "Continuing more slowly" not in (stderr := capsys.readouterr().err), stderr
    np.testing.assert_allclose(ours.table("loss")["loss"], theirs.table("loss")["loss"], rtol=tolerance)
    assert {record.backend for record, _ in stored(ours).values()} == {f"triton {precision}"}
    value = ours.data.schema.form.value  # an accuracy moves by one of its 16 prompts at a time
    np.testing.assert_allclose(
        ours.results()[value], theirs.results()[value], rtol=3 * tolerance, atol=0.13 if value == "accuracy" else 0
    )


@pytest.mark.parametrize(
    ("task", "model", "backend"),
    [
        ("Careless", "KeepsTensors", "triton"),
        ("IntegerProduct", "SharesTensors", "triton"),
        ("ThroughNumpy", "KeepsStatistics", "plain"),
        ("FollowsTheDevice", "OwnKernel", "plain"),
    ],
)
def test_code_that_was_written_for_a_laptop_trains_on_the_gpu(task, model, backend, tmp_path):
    grid = tiny(*(f"{ROOT}/tests/device/laptop_code.py:{name}" for name in (task, model)), steps=5, eps=1e-4)
    ours, theirs = train(grid, tmp_path / "gpu", "auto"), train(grid, tmp_path / "cpu", "plain")
    ((record, _),) = stored(ours).values()
    assert record.backend == f"{backend} fp32" and "on the CPU" not in record.fallback
    np.testing.assert_allclose(ours.results()["loss"], theirs.results()["loss"], rtol=1e-2)


def test_a_paper_step_never_synchronises_with_the_host():
    (cell,) = fasticl.Grid(preset="paper", layers=1).cells
    stack = fresh_stack(choose("triton", None, cell), [cell, cell])
    stack.advance(0, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stack.step(stack.buffers)  # run eagerly, since replaying a graph could never synchronise
        for _ in range(49):
            stack._take_step()
        with pytest.raises(RuntimeError, match="synchroniz"):
            stack.buffers.step.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stack.buffers.step.item() == 51
    assert stack.advance(51, 52).isfinite().all()
    assert not torch.equal(stack.state(0).params, initial_state(cell.model, 0).params)


@pytest.mark.parametrize(("task", "preset"), [("cap", "laptop"), ("cap", "paper"), ("hcg", "paper")])
def test_training_and_evaluation_build_no_kernel_that_the_self_check_has_not_run(task, preset, monkeypatch):
    import triton

    (cell,), logger, built = fasticl.Grid(task, preset=preset, layers=2, test_prompts=8).cells, Listener(), []
    monkeypatch.setenv("FASTICL_AUTOTUNE", "0")
    monkeypatch.setattr(self_check, "_passed", set())
    engine = verify_engine(choose("triton", None, cell), [cell], logger)
    assert (engine.backend, logger.said) == ("triton", [])
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **about: built.append(about["fn"]))
    stack = fresh_stack(engine, [cell, cell.replace(seed=1), cell])
    stack.advance(0, 2)
    assert len(list(evaluate_stack(stack, dict.fromkeys(range(3), np.ones(30)), cell["steps"], ""))) == 3
    assert [kernel.name for kernel in built if kernel.module.startswith("fasticl")] == []


def test_the_block_kernels_are_correct_without_wgmma(monkeypatch):
    from fasticl_kernels.gpu import block_mlp, build

    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper has wgmma")
    (cell,), logger, check = tiny(width=32, examples=20).cells, Listener(), checks.check

    def uses_wgmma():
        builds = block_mlp.block_mlp_forward.device_caches[0][0].values()
        return any("wgmma" in kernel.asm["ptx"] for kernel in builds)

    monkeypatch.setenv("DISABLE_MMA_V3", "0")
    monkeypatch.setattr(self_check, "_passed", set())
    monkeypatch.setattr(
        checks, "check", lambda *case: check(*case)._replace(ok=False) if uses_wgmma() else check(*case)
    )
    try:
        assert verify_engine(choose("triton", None, cell), [cell], logger).backend == "triton"
        assert "without Hopper's wgmma" in logger.said[0]
    finally:
        build.forget_builds()


class Solving(torch.nn.Module):
    """A model that synchronises with the GPU, because `solve` checks on the host whether it has failed."""

    def __init__(self, features, outputs):
        super().__init__()
        self.mix, self.out = torch.nn.Parameter(torch.eye(features)), torch.nn.Linear(features, outputs)

    def forward(self, x):
        return self.out(x @ torch.linalg.solve(self.mix, torch.eye(len(self.mix))))


def test_a_step_that_synchronises_trains_without_a_cuda_graph(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("fasticl.inspection.user_model._MAX_GRAPH_OPS", 0)
    grid = tiny(model=Solving, seeds=2)
    ours, theirs = fasticl.train(grid, tmp_path / "gpu", draw=False), train(grid, tmp_path / "cpu")
    assert "without a CUDA graph" in capsys.readouterr().err
    np.testing.assert_allclose(ours.results()["mse"], theirs.results()["mse"], rtol=1e-2)
    assert torch.rand(2, device="cuda").isfinite().all()


@pytest.mark.parametrize("model", ["transformer", f"{EXAMPLES}/my_models.py:Transformer"])
def test_the_memory_estimate_is_safe_and_within_a_factor_of_four(model):
    (cell,) = fasticl.Grid("garg", model=model, preset="paper", layers=2, width=256, heads=8).cells
    engine = dataclasses.replace(choose("triton", None, cell), compiled=False)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    fresh_stack(engine, [cell] * 4).advance(0, 1)
    used = (torch.cuda.max_memory_allocated() - before) / 4
    assert 1 / 4 < used / memory.model_bytes(engine, cell) < 1 / 0.7  # a stack is given 0.7 of what is free


def test_doctor_passes():
    assert cli("doctor").exit_code == 0
