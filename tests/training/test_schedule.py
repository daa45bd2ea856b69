"""The warm-up and the curriculum adapt to the length of a run."""

import pytest
import torch

import fasticl
from fasticl.backends.stack import Engine, Stack
from fasticl.errors import RunFolderError, SettingsError
from tests.helpers import tiny, train


def learning_rates(cell):
    return Stack(Engine("reference"), cell, 1).learning_rates(
        cell, range(cell.first_step, cell.first_step + cell["steps"])
    )


def test_a_presets_warm_up_and_curriculum_shrink_with_the_run_and_make_no_axis():
    grid = fasticl.Grid(steps="100,3400,6800", preset="laptop")
    assert [cell["warmup"] for cell in grid] == [6, 200, 200] and "warmup" not in grid.axes
    assert learning_rates(grid.cells[0]).max() == pytest.approx(0.01)
    assert [cell["warmup"] for cell in fasticl.Grid("raventos", steps=5000, preset="paper")] == [2500]
    assert [cell["curriculum"] for cell in fasticl.Grid("garg", steps=5000, preset="paper")] == [20]


def test_an_explicit_warm_up_is_kept_and_is_refused_if_it_outlasts_the_run():
    grid = fasticl.Grid(steps=100, warmup="50,100", preset="laptop")
    assert [cell["warmup"] for cell in grid] == [50, 100] and "warmup" in grid.axes
    with pytest.raises(SettingsError, match="--warmup 101 outlasts --steps 100"):
        fasticl.Grid(steps=100, warmup=101, preset="laptop")


def test_a_folder_can_be_extended_to_a_sweep_over_steps(tmp_path):
    small = dict(model="gru", width=5, batch=5, examples=4, test_prompts=4, optimiser="adamw", preset="laptop")
    train(fasticl.Grid(steps=10, **small), tmp_path)
    with pytest.raises(RunFolderError, match="was trained with --steps 10, not 100"):
        train(fasticl.Grid(steps=100, **small), tmp_path)
    cells = train(fasticl.Grid(steps="10,100", **small), tmp_path).table("cells")
    assert cells[["steps", "warmup"]].to_numpy().tolist() == [[10, 1], [100, 2]]


def test_a_kept_optimiser_warms_up_from_its_last_learning_rate_and_says_so(tmp_path, capsys):
    grid = tiny(model="gru", warmup=10)
    further = train(grid, tmp_path / "first", keep_optimiser=True).continued(keep_optimiser=True)
    last, after = learning_rates(grid.cells[0])[-1], learning_rates(further.cells[0])
    torch.testing.assert_close(after[:10], (last + 2e-4 * torch.arange(1, 11)).clamp(max=2e-3))
    fasticl.train(further, tmp_path / "second", backend="cpu", draw=False)
    assert "last learning rate was 0.00013. It rises to --lr over 10 steps" in capsys.readouterr().err
