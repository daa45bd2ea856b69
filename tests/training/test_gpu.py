"""Whole runs on a real card: self-check, compiling, CUDA graph, tests and files."""

import numpy as np
import pytest
import torch

import fasticl
from fasticl.backends.choose import choose, fresh_stack
from fasticl.backends.stack import initial_state
from tests.helpers import cli, stored, tiny, train

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("task", "model", "settings", "precision", "tolerance"),
    [
        ("cap", "transformer", dict(dropout=0.1, n=8), "fp32", 1e-3),
        ("cap", "transformer", dict(dropout=0.1, n=8), "bf16", 5e-2),
        ("hcg", "mamba", dict(optimiser="muon"), "bf16", 5e-2),
        ("garg", "lstm", dict(curriculum=5), "fp32", 1e-3),
    ],
)
def test_training_on_the_card_matches_reference(task, model, settings, precision, tolerance, tmp_path):
    grid = tiny(task, model, seeds=3, **settings)
    ours, theirs = (
        train(grid, tmp_path / "triton", "triton", precision=precision),
        train(grid, tmp_path / "plain", "reference"),
    )
    np.testing.assert_allclose(ours.table("loss")["loss"], theirs.table("loss")["loss"], rtol=tolerance)
    assert {record.backend for record, _ in stored(ours).values()} == {f"triton {precision}"}
    value = ours.data.schema.form.value  # an accuracy moves by one of its 16 prompts at a time
    np.testing.assert_allclose(
        ours.results()[value], theirs.results()[value], rtol=3 * tolerance, atol=0.13 if value == "accuracy" else 0
    )


def test_a_paper_step_never_waits_for_the_host():
    (cell,) = fasticl.Grid(preset="paper", layers=1).cells
    stack = fresh_stack(choose("triton", None, cell), [cell, cell])
    stack.advance(0, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        stack.step(stack.buffers)  # the step's own code: replaying its graph could never wait
        for _ in range(49):
            stack._take_step()
        with pytest.raises(RuntimeError, match="synchroniz"):
            stack.buffers.step.item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stack.buffers.step.item() == 51
    assert stack.advance(51, 52).isfinite().all()
    assert not torch.equal(stack.state(0).params, initial_state(cell.model, 0).params)


def test_doctor_passes():
    assert cli("doctor").exit_code == 0
