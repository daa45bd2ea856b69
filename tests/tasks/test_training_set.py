"""Training on a fixed, finite set of prompts (`--train-prompts`)."""

import pytest
import torch

import fasticl
from fasticl.backends.choose import choose, fresh_stack
from fasticl.errors import SettingsError
from fasticl.tasks.prompts import Layout, mean_loss, position_losses
from fasticl.tasks.training_set import TrainingSet
from tests.helpers import assert_same_cells, tiny, train

pytestmark = pytest.mark.usefixtures("no_figures")
TASKS = {"cap": {}, "garg": dict(curriculum=2), "hcg": dict(queries=2), "mqar": dict(vocab=40, pairs=2, length=10)}


def set_of(cell):
    return TrainingSet(cell.task, cell.layout, cell["seed"], cell.train_prompts)


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize("task", TASKS)
def test_each_epoch_takes_every_prompt_once_in_a_new_order(task, monkeypatch):
    monkeypatch.setattr(Layout, "test_chunk", 4)
    small, large = tiny(task, "gru", train_prompts="7,9", **TASKS[task]).cells
    whole = set_of(small).prompts.packed.flatten(1).tolist()
    stack = fresh_stack(choose("reference", None, small), [small])
    epochs = stack.draw(small, range(7)).inputs.flatten(1).unflatten(0, (5, 7)).tolist()
    assert all(sorted(one) == sorted(whole) for one in epochs)
    assert epochs[0] != epochs[1] and len(set(map(tuple, whole))) == 7
    assert stack.draw(small, range(3, 4)).inputs.flatten(1).tolist() == epochs[2][1:6]
    assert set_of(large).prompts.packed.flatten(1).tolist()[:7] == whole


def test_a_model_memorises_its_training_set_and_the_table_shows_it(tmp_path):
    grid = tiny(train_prompts="4,inf", steps=200, lr=0.01, evals=2)
    run = train(grid, tmp_path / "run")
    table, prompts = run.table("train-set"), set_of(grid.cells[0]).prompts
    assert table[["train_prompts", "step"]].to_numpy().tolist() == [[4, 100], [4, 200]]
    outputs = run.model(train_prompts=4)(prompts.inputs)[:, prompts.read]
    assert table["train_set_loss"][1] == pytest.approx(
        mean_loss(position_losses(outputs, prompts.targets), None).item(), abs=1e-5
    )
    assert table["train_set_loss"][1] < 0.02 < 0.5 < table["held_out_loss"][1]
    assert run.table("scores")["held_out_loss"][0] == table["held_out_loss"][1]
    assert_same_cells(train(tiny(train_prompts=4, steps=200, lr=0.01, evals=2), tmp_path / "alone"), run)


def test_the_best_learning_rate_is_chosen_by_the_held_out_loss(tmp_path):
    run = train(tiny(train_prompts=4, steps=200, lr="1e-6,0.01"), tmp_path)
    held_out = run.table("train-set")["held_out_loss"].tolist()
    run.plot(best_of="lr")
    assert run.table("tried")["loss"].tolist() == held_out


@pytest.mark.parametrize("backend", ["reference", "plain"])
def test_every_backend_trains_and_evaluates_on_the_same_training_set(backend, tmp_path):
    grid = tiny(train_prompts=7, steps=4, seeds=3, phi="30,90")
    ours, theirs = (train(grid, tmp_path / name, name).table("train-set") for name in ("cpu", backend))
    for column in ("train_set_loss", "held_out_loss"):
        torch.testing.assert_close(ours[column].tolist(), theirs[column].tolist(), rtol=1e-3, atol=0)


def test_sample_prompts_shows_prompts_from_the_training_set():
    text = fasticl.sample_prompts(tiny(train_prompts=1), 7, step=3)
    assert len({part.split("\n", 1)[1] for part in text.split("\n\n")}) == 1


def test_a_training_set_that_is_too_large_is_refused_when_the_grid_is_made():
    with pytest.raises(SettingsError, match="Use fewer, or inf"):
        tiny(train_prompts=10**9)


def test_a_custom_tasks_setting_named_train_prompts_overrides_the_built_in_one():
    class Custom(fasticl.Task):
        train_prompts: int = 3

        def sample(self, rng):
            return fasticl.Prompts(rng.normal(2, 1), rng.normal(2))

    (cell,) = fasticl.Grid(Custom, preset="laptop", train_prompts=5).cells
    assert (cell.task.train_prompts, cell.train_prompts) == (5, None)
