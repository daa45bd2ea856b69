"""A module's extra state belongs to its cell: it is separate for each seed, and is stored and restored in full."""

import re
import time
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn

import fasticl
from fasticl.backends import compare
from fasticl.backends.choose import choose
from fasticl.backends.plain import PlainStack
from fasticl.errors import UserCodeError
from fasticl.stacking.attributes import CannotRestoreError
from fasticl.stacking.extra_state import ExtraState
from tests.compiler.habits import HABITS, Habitual
from tests.helpers import assert_same_cells, cli, stop_after, stored, train
from tests.plain_loop import Successor, Sums, assert_as_in_a_plain_loop, grid_of, loss_of

HABITS_BY_BACKEND = {
    kind: [name for name, (_, backend) in HABITS.items() if backend == kind] for kind in ("cpu", "plain")
}


def assert_each_seed_matches_a_plain_loop(grid, run, backend):
    assert set(run.table("cells")["backend"]) == {backend}
    for cell in grid.cells:
        assert_as_in_a_plain_loop(run, cell, seed=cell["seed"])


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_frozen_random_lazy_tied_and_decay_exempt_layers_cause_no_fallback(backend, tmp_path):
    grid = grid_of(Habitual, habits="+".join(HABITS_BY_BACKEND["cpu"]), seeds=2, lr=0.003)
    run = train(grid, tmp_path, backend)
    assert_each_seed_matches_a_plain_loop(grid, run, backend)
    first, second = (run.model(seed=seed).habits[1] for seed in (0, 1))
    assert not torch.equal(first.loose, second.loose) and first.order != second.order


@pytest.mark.parametrize(
    "habit",
    [pytest.param(name, marks=() if name == "Normed" else pytest.mark.slow) for name in HABITS_BY_BACKEND["plain"]],
)
def test_an_impure_module_trains_in_a_plain_loop_and_resumes_exactly(habit, tmp_path, monkeypatch):
    grid = grid_of(Habitual, habits=habit, seeds=2, scale=10, evals=2)
    run = train(grid, tmp_path / "uninterrupted", "auto")
    assert_each_seed_matches_a_plain_loop(grid, run, "plain")
    assert run.table("cells")["fallback"].notna().all()
    assert run.evaluate()["loss"].tolist() == run.results()["loss"].tolist()

    alone = grid_of(Habitual, habits=habit, seed=1, scale=10, evals=2)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, PlainStack, "predict_each", 1)
        train(alone, tmp_path / "alone", "auto")
    assert [record.step for record, _ in stored(fasticl.Run(tmp_path / "alone")).values()] == [4]
    assert_same_cells(train(alone, tmp_path / "alone", "auto"), run)


@pytest.mark.parametrize(
    ("habit", "cause"),
    [
        ("Counter", "it changes self.habits.0.calls as it runs"),
        ("Hooked", "habits.0.layer.weight has a hook on its gradient"),
        ("Projected", r"it changes habits.0.layer.weight as it runs, at .*habits.py:\d+"),
        ("ClipsTheBatch", r"depend on other sequences of the batch, through linalg_vector_norm, at .*habits.py:\d+"),
        ("TiedByStorage", "habits.0.layer.weight and habits.0.other.weight share their memory"),
        ("LargeHash", r"does not cover integers larger than 8,388,608, at .*habits.py:\d+"),
    ],
)
def test_the_cause_of_a_fallback_is_named(habit, cause):
    assert re.search(cause, choose("auto", None, grid_of(Habitual, habits=habit).cells[0]).why)


class Linear(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.layer = nn.Linear(features, outputs)

    def forward(self, x):
        return self.layer(x)


class Timed(Linear):
    def forward(self, x):
        return self.layer(x) + time.perf_counter_ns() % 997 / 997


class Swaps(Linear):
    activation = None

    def forward(self, x):
        self.activation = torch.tanh if self.activation is torch.sin else torch.sin
        return self.activation(self.layer(x))


class Grows(Linear):
    def forward(self, x):
        self.gain = nn.Parameter(torch.ones(1))
        return self.gain * self.layer(x)


@pytest.mark.parametrize(
    ("model", "habit", "cause"),
    [
        (Habitual, "CountsInAGlobal", r"habits.py:\d+ .* changes something in CALLS, which every cell would share"),
        (Habitual, "CountsInAClass", "changes something in Tally.calls"),
        (Habitual, "Unseeded", r"habits.py:\d+ .* gives self.habits.0.shift another value each time"),
        (Habitual, "Iterates", "keeps an iterator in self.habits.0.ticks"),
        (Timed, None, r"test_state.py:\d+ \(Timed.forward\) depends on something that is not in its weights"),
        (Swaps, None, "changes self.activation into something that cannot be stored"),
        (Grows, None, "makes the parameter gain"),
    ],
)
def test_state_that_cannot_be_stored_or_reproduced_is_refused_before_training(model, habit, cause, tmp_path):
    with pytest.raises(UserCodeError, match=cause):
        train(grid_of(model, **{"habits": habit} if habit else {}), tmp_path / "run", "reference")
    assert not (tmp_path / "run").exists()


def test_a_cells_file_can_put_only_data_into_a_module():
    with pytest.raises(CannotRestoreError, match=r"self\.forward"):
        ExtraState(attributes={"forward": ["name", "torch.load"]}).put_into(nn.Linear(1, 1), {})


class Noisy(Linear):
    def forward(self, x):
        if not hasattr(self, "directions"):
            self.register_buffer("directions", torch.randn(3))
        return self.layer(x * self.directions + self.training * torch.randn_like(x))


def test_random_numbers_in_a_forward_pass_depend_only_on_the_seed(tmp_path):
    both, before = train(grid_of(Noisy, seeds=2), tmp_path / "both", "auto"), torch.get_rng_state()
    assert not torch.equal(both.model(seed=0).directions, both.model(seed=1).directions)
    assert_same_cells(train(grid_of(Noisy, seed=1), tmp_path / "alone", "auto"), both)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_warm_start_keeps_the_trained_state_and_the_first_seeds_constants(tmp_path):
    settings = dict(habits="Normed+OpensLate+RandomConstants+Complex")
    uninterrupted = train(grid_of(Habitual, steps=6, **settings), tmp_path / "uninterrupted")
    part = train(grid_of(Habitual, steps=2, **settings), tmp_path / "part", keep_optimiser=True)
    further = train(part.continued(keep_optimiser=True, steps=4), tmp_path / "further")
    torch.testing.assert_close(further.model().state_dict(), uninterrupted.model().state_dict(), rtol=0, atol=0)

    first = train(grid_of(Habitual, habits="RandomConstants"), tmp_path / "first", "reference")
    other_seed = train(first.continued(seed=1), tmp_path / "other", "reference")
    assert torch.equal(other_seed.model().habits[0].loose, first.model().habits[0].loose)
    assert loss_of(other_seed.model(), other_seed.prompts(16)).item() == pytest.approx(other_seed.results()["loss"][0])


class Tuned(Linear):
    def __init__(self, features, outputs, freeze: bool = False, gain: float = 1.0):
        super().__init__(4, outputs)
        self.first = nn.Linear(features, 4).requires_grad_(not freeze)
        self.register_buffer("gain", torch.tensor(gain))

    def forward(self, x):
        return self.gain * self.layer(self.first(x))


def test_a_warm_start_keeps_the_weights_of_a_newly_frozen_layer_and_rebuilds_a_buffer_from_its_setting(tmp_path):
    first = train(grid_of(Tuned), tmp_path / "first", "reference")
    model = train(first.continued(freeze=True, gain=2), tmp_path / "second", "reference").model()
    assert torch.equal(model.first.weight, first.model().first.weight) and model.gain == 2
    assert not torch.equal(model.layer.weight, first.model().layer.weight)


class Backbone(Linear):
    def __init__(self, features, outputs):
        super().__init__(features, outputs)
        self.words = nn.Embedding(50_000, 4)


def test_an_unused_table_is_stored_once_and_never_trained(tmp_path, no_figures):
    grid = grid_of(Backbone, lr="0.01,0.02", snapshots="0")
    run = train(grid, tmp_path / "run", "reference")
    assert grid.cells[0].model.size == 4 and set(run.table("cells")["parameters"]) == {4}
    assert [path.parent.name for path in run.path.rglob("*") if path.stat().st_size > 1e5] == ["untouched"]
    assert_as_in_a_plain_loop(run, grid.cells[0], lr=0.01)

    other = train(grid_of(Backbone, seed=1), tmp_path / "other", "reference")
    other.merge(run.path)
    weights = safetensors.torch.load_file(other.export(tmp_path / "cell.safetensors", seed=0, lr=0.02))
    torch.testing.assert_close(weights, dict(run.model(lr=0.02).state_dict()), rtol=0, atol=0)
    for where, files in (("--lr=0.02", 2), ("--seed=0", 1)):
        assert cli("remove", other.path, where).exit_code == cli("purge", other.path).exit_code == 0
        assert len(list(other.path.glob("untouched/*"))) == files


class HiddenDraw(Linear):
    """A model that hides a random tensor in a bound method, where inspection cannot find it."""

    def __init__(self, features, outputs):
        super().__init__(features, outputs)
        self.shift = torch.randn(1).add

    def forward(self, x):
        return self.shift(self.layer(x))


def test_a_cell_whose_stored_model_gives_other_outputs_is_trained_again_in_a_plain_loop(tmp_path):
    grid = grid_of(HiddenDraw, seeds=2, evals=2)
    run = train(grid, tmp_path, "reference")
    cells = run.table("cells")
    assert cells["backend"].tolist() == ["reference", "plain"] and "other outputs" in cells["fallback"][1]
    for cell in grid.cells:
        assert_as_in_a_plain_loop(run, cell, seed=cell["seed"])


class Bins(nn.Module):
    def __init__(self, outputs, wraps: bool = False):
        super().__init__()
        self.table, self.wraps = nn.Embedding(16, outputs), wraps

    def forward(self, x):
        bins = (x[..., 0] + 8).floor().long()
        return self.table((bins * 4001 + 1) % 16 if self.wraps else bins)


class Spreading(Sums):
    """A task whose inputs are 10,000 times larger from step 20 onwards."""

    def sample(self, rng):
        x = rng.normal(6, 3) * torch.where(rng.step < 20, 1, 1e4)[:, None, None]
        return fasticl.Prompts(x, x[..., 0].sign())


def test_a_step_that_the_kernel_cannot_compute_falls_back_to_pytorch(tmp_path):
    with pytest.raises(UserCodeError, match=r"test_state.py:\d+, in forward: IndexError"):
        train(grid_of(Bins, Spreading, steps=24), tmp_path / "index")
    grid = grid_of(Bins, Spreading, wraps=True, steps=24)
    run = train(grid, tmp_path / "hash")
    assert_each_seed_matches_a_plain_loop(grid, run, "cpu+plain")
    assert "step 20" in run.table("cells")["fallback"].item()


class RulesOut(nn.Module):
    def __init__(self, vocabulary, outputs):
        super().__init__()
        self.words = nn.Embedding(vocabulary, outputs)

    def forward(self, x):
        return self.words(x).masked_fill(torch.arange(8) == 7, -torch.inf)


def test_a_class_may_be_ruled_out_by_minus_infinity(tmp_path):
    grid = grid_of(RulesOut, Successor)
    assert_each_seed_matches_a_plain_loop(grid, train(grid, tmp_path), "cpu")


def test_a_class_that_is_ruled_out_hides_no_difference_in_the_others():
    outputs = torch.tensor([1.0, 2.0, -torch.inf, -1e9])
    assert compare.agree(outputs, outputs.clone(), 1e-3)
    assert not compare.agree(outputs + torch.tensor([0.1, 0, 0, 0]), outputs, 1e-3)
    assert not compare.agree(outputs.nan_to_num(neginf=0), outputs, 1e-3)


class Talkative(Linear):
    def __init__(self, features, outputs):
        super().__init__(features, outputs)
        warnings.warn("mind the gap", stacklevel=1)
        print("4 parameters")


def test_a_constructors_warnings_and_output_are_shown_once(tmp_path, capsys):
    with pytest.warns(UserWarning) as caught:
        train(grid_of(Talkative, seeds=3), tmp_path, "reference")
    assert [str(warning.message) for warning in caught] == ["mind the gap"]
    assert capsys.readouterr().out == "4 parameters\n"


@pytest.mark.parametrize(("model", "backend"), [("gru", "reference"), (Linear, "reference"), (Linear, "plain")])
def test_pytorchs_default_dtype_changes_no_result(model, backend, tmp_path):
    expected = train(grid_of(model), tmp_path / "single", backend)
    torch.set_default_dtype(torch.float64)
    try:
        run = train(grid_of(model), tmp_path / "double", backend)
        loss, evaluated = loss_of(run.model(), run.prompts(16)).item(), run.evaluate(backend="reference")
        assert torch.get_default_dtype() == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_cells(run, expected)
    assert [loss, evaluated["loss"].item()] == pytest.approx([expected.results()["loss"].item()] * 2)
