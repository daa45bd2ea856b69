"""No phase from a plateau."""

import numpy as np
import pytest
import torch
from matplotlib.collections import PatchCollection

import fasticl
from fasticl.tasks.context import early_and_late, quarters
from fasticl.training.settling import marks
from tests.helpers import cli, options, tiny, train


def test_a_model_trained_for_ten_steps_gets_no_phase_and_is_marked_everywhere(tmp_path):
    output = cli("train-grid --preset laptop --backend cpu --phi 30,120 --n 4 --steps 10 --out", tmp_path).output
    run = fasticl.Run(tmp_path)
    assert run.table("phases")[["phase", "no_context"]].to_numpy().tolist() == [["unsettled", 1]] * 2
    assert run.table("unsettled")["phi"].tolist() == [30, 120]
    (line,) = [line for line in output.splitlines() if "have not settled" in line]
    assert "Try more --steps" in line and line in cli("plot", tmp_path).output
    assert "U*" in output
    (ax,) = [ax for ax in run.figures()["phase-diagram"].axes if ax.get_title() == "phase"]
    (hatched,) = [artist for artist in ax.collections if isinstance(artist, PatchCollection)]
    assert hatched.get_hatch() and len(hatched.get_paths()) == 2


def test_a_plateau_is_marked_but_a_model_that_learned_or_needs_no_context_is_not(tmp_path):
    def scores(name, **settings):
        return train(fasticl.Grid(preset="laptop", **settings), tmp_path / name).table("scores")

    assert scores("plateau", phi=15, steps=500, first_head="random")["no_context"].tolist() == [True]
    assert scores("learned", phi=90, n="1,inf", steps=2000)[["no_context", "still_falling"]].sum().sum() == 0


@pytest.mark.parametrize("settings", [{}, dict(prefix=False, examples=8)])
def test_guidance_at_chance_is_marked(settings, tmp_path):
    assert train(tiny("hcg", "gru", steps=1, **settings), tmp_path).table("scores")["no_context"].all()


class LastInput(fasticl.Task):
    def sample(self, rng):
        x = rng.normal(3, 1)
        return fasticl.Prompts(x, x[:, -1], read=slice(-1, None))


@pytest.mark.parametrize(("task", "settings"), [("bursty", dict(n=4, labels=4)), (LastInput, {})])
def test_a_task_that_reads_one_position_is_marked_until_it_beats_a_blind_guess(task, settings, tmp_path):
    scores = train(tiny(task, steps="1,200", lr=0.01, batch=16, **settings), tmp_path).table("scores")
    assert scores["no_context"].tolist() == [True, False]


@pytest.mark.parametrize(
    ("last_tenth", "noise", "expected"), [(0.7, 0.05, True), (0.95, 0.001, False), (0.8, 2, False), (1e-4, 0, False)]
)
def test_a_loss_is_falling_fast_if_the_fall_is_large_beyond_noise_and_leaves_something(last_tenth, noise, expected):
    losses = np.repeat([1, last_tenth], [900, 100]) + noise * np.resize([1, -1], 1000)
    assert marks(losses, np.ones(9), np.zeros(9)) == {"no_context": False, "still_falling": expected}


def test_only_the_positions_that_count_are_compared():
    losses, mask = torch.arange(9.0).repeat(3, 1), torch.tensor([[1] * 9, [0, 0, 1, 1, 1, 0, 0, 0, 0], [0] * 8 + [1]])
    measured = {name: values.numpy() for name, values in quarters(losses, mask).items()}
    assert [part.tolist() for part in early_and_late(measured)] == [[0.5, 2], [7.5, 4]]


@pytest.mark.parametrize("task", ["cap", "hcg"])
def test_the_first_head_can_start_by_looking_at_the_previous_token(task):
    (cell,) = fasticl.Grid(task, preset="small", first_head="previous").cells
    module = cell.model.module()
    module.load_state_dict(cell.model.views(cell.model.initial(0)))
    attention = module.trace(cell.task.draw(fasticl.Random(0, 2, range(1), 8)).inputs).attention[0]
    first, *others = attention.diagonal(-1, 2, 3).mean((0, 2))
    assert first > 5 * max(others)


@pytest.mark.parametrize("first_head", ["previous", "random"])
def test_the_banner_and_the_captions_say_when_a_head_is_planted(first_head, tmp_path, no_figures):
    banner = cli("train-grid", *options(first_head=first_head, steps=1, out=tmp_path)).stderr
    captions = [figure.get_suptitle() for figure in fasticl.Run(tmp_path).figures().values()]
    assert {"planted previous-token head" in text for text in (banner, *captions)} == {first_head == "previous"}
