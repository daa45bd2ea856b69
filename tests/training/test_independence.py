"""A cell's results do not depend on the other cells, the number of threads or the size of its stack."""

import numpy as np
import pytest
import torch

from fasticl.backends import memory
from fasticl.backends.cpu.cpu_stack import CpuStack
from fasticl.backends.reference import ReferenceStack
from fasticl.backends.stack import Engine
from fasticl.training import local
from tests.helpers import assert_same_cells, stored, tiny, train


@pytest.mark.parametrize(
    ("task", "model", "axis", "extra"),
    [
        ("cap", "transformer", "phi", dict(n=8, optimiser="muon")),
        ("cap", "transformer", "phi", dict(dropout=0.3, batch=19)),
        ("cap-mlp", "transformer", "phi", {}),
        ("hcg", "mamba", "disparity", {}),
    ],
)
def test_a_cell_is_the_same_alone_in_a_grid_and_on_one_thread_or_two(task, model, axis, extra, tmp_path):
    grid = tiny(task, model, steps=300, seeds=2, **{axis: "30,60,90"}, **extra)
    two = train(grid, tmp_path / "two", workers=2)
    assert_same_cells(train(grid, tmp_path / "one", workers=1), two)
    assert_same_cells(train(tiny(task, model, steps=300, seed=1, **{axis: 60}, **extra), tmp_path / "alone"), two)
    assert (tmp_path / "one/results.csv").read_bytes() == (tmp_path / "two/results.csv").read_bytes()
    assert len({arrays["params"].tobytes() for _, arrays in stored(two).values()}) == 6


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_diverged_model_is_reported_and_does_not_affect_the_others(backend, tmp_path):
    run = train(tiny(lr="2e-3,1e12"), tmp_path / "both", backend, draw=True)
    healthy = train(tiny(lr=2e-3), tmp_path / "alone", backend)

    assert run.phases()["phase"].tolist() == [healthy.phases()["phase"][0], "diverged"]
    assert set(run.results()["lr"]) == {2e-3}
    np.testing.assert_allclose(run.results()["mse"], healthy.results()["mse"], rtol=1e-5)
    assert run.table("diverged")["lr"].tolist() == [1e12]
    assert "lr=1e+12" in str(run.status())


def test_enormous_but_finite_logits_in_an_evaluation_are_not_divergence(tmp_path, monkeypatch):
    expected, predict = train(tiny("hcg", "gru"), tmp_path / "plain").results(), CpuStack.predict
    monkeypatch.setattr(CpuStack, "predict", lambda *arguments: predict(*arguments) * 2.0**70)
    assert train(tiny("hcg", "gru"), tmp_path / "enormous").results().equals(expected)


def test_a_loss_that_blows_up_but_stays_finite_is_divergence(tmp_path):
    run = train(tiny(lr=300, weight_decay=0, schedule="constant"), tmp_path)
    ((record, arrays),) = stored(run).values()
    assert np.isfinite(arrays["losses"]).all()
    assert record.state == "diverged"


@pytest.mark.slow
def test_running_out_of_memory_halves_the_stack_and_builds_one_stack_for_each_size(tmp_path, monkeypatch):
    grid, sizes, advance, build = tiny(seeds=5), [], ReferenceStack.advance, local.make_stack
    expected = train(grid, tmp_path / "whole", "reference").results()

    def advance_with_little_memory(self, start, stop):
        if self._size > 2 and start > 0:
            raise torch.OutOfMemoryError
        return advance(self, start, stop)

    monkeypatch.setattr(ReferenceStack, "advance", advance_with_little_memory)
    monkeypatch.setattr(local, "make_stack", lambda engine, cell, size: sizes.append(size) or build(engine, cell, size))
    run = train(grid, tmp_path / "halved", "reference", checkpoint_every=0)

    assert sizes == [5, 2]  # the last cell reuses the stack of two
    np.testing.assert_allclose(run.results()["mse"], expected["mse"], rtol=1e-4)


def test_stacks_are_sized_from_free_memory(monkeypatch):
    engine, (cell,) = Engine("triton", "cuda"), tiny().cells
    each = memory.model_bytes(engine, cell) + memory.stacked_evaluation_bytes(cell)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 100 * each)
    assert [memory.stack_size(engine, cell, cells) for cells in (5, 69, 120)] == [5, 69, 60]
