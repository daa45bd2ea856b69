"""Trains at the paper presets' sizes on a real GPU, with tuned tiles. Tuning needs the GPU to itself."""

import numpy as np
import pytest

import fasticl
from tests.helpers import stored, train

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("task", ["cap", "hcg"])  # the fused blocks, and the kernels for separate layers
def test_training_with_tuned_tiles_matches_reference(task, tmp_path, monkeypatch):
    from fasticl_kernels.gpu import tuning

    monkeypatch.delenv("FASTICL_AUTOTUNE", raising=False)
    monkeypatch.setattr(tuning, "tuned", {})
    grid = fasticl.Grid(task, preset="paper", layers=2, steps=20, test_prompts=8, seeds=2)
    ours = fasticl.train(grid, tmp_path / "triton", backend="triton", draw=False)
    theirs = train(grid, tmp_path / "reference", "reference")
    np.testing.assert_allclose(ours.table("loss")["loss"], theirs.table("loss")["loss"], rtol=5e-2)
    assert {record.backend for record, _ in stored(ours).values()} == {"triton bf16"}
    assert tuning.tuned
