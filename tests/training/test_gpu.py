"""Whole runs on a real card: self-check, compiling, CUDA graph, tests and files."""

import numpy as np
import pytest
import torch

import fasticl
from fasticl.training import engines
from fasticl.training.job import initial_state
from fasticl.training.stack import make_stack
from tests.helpers import cli, tiny, train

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
    assert len(ours.results()) == len(theirs.results())


def test_a_paper_step_never_waits_for_the_host():
    (cell,) = fasticl.Grid(preset="paper", layers=1)._cells
    stack = make_stack(engines.choose("triton", None, cell.model), cell, 2)
    stack.load([cell], [initial_state(cell.model, cell.layout, 0)])
    stack.advance(0, 1)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(50):
            stack._take_step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert stack._step.item() == 51
    assert stack.advance(51, 52).isfinite().all()
    assert not torch.equal(stack.state(0).params, initial_state(cell.model, cell.layout, 0).params)


def test_doctor_passes():
    assert cli("doctor").exit_code == 0
