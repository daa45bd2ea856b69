"""Any `torch.optim.Optimizer` trains as in a plain loop, resumes exactly, or is refused."""

import inspect
import shutil

import pytest
import torch

import fasticl
from fasticl.training.cell_progress import CellProgress
from tests.helpers import DATA_FOLDER_VARIABLE, assert_same_cells, checkpoints, cli, edit, stop_after, stored, train
from tests.plain_loop import Sums
from tests.study.loop import assert_trained_as_in_own_loop, backend_of, grid_of
from tests.study.parts import Huber, Momentum, Sparse

pytestmark = pytest.mark.usefixtures("no_figures")
COMMAND = "train-grid --backend cpu --model gru --layers 1 --width 6 --dim 3 --examples 4 --steps 6 --test-prompts 4"


class Grouped(torch.optim.AdamW):
    def __init__(self, named_parameters, lr=0.01, bias_lr: float = 0.05):
        groups = [{"params": [p], "lr": bias_lr if "bias" in name else lr} for name, p in named_parameters]
        super().__init__(groups, eps=1e-4)


class Lookahead(torch.optim.Optimizer):
    """It wraps another optimiser, counts its steps on self, and copies the weights in its constructor."""

    def __init__(self, params, lr=0.01, period=3):
        self.inner, self.period, self.count = torch.optim.Adam(params, lr, eps=1e-4), period, 0
        super().__init__(self.inner.param_groups, {})
        self.slow = {p: p.detach().clone() for p in params}

    def step(self, closure=None):
        self.inner.step()
        self.count += 1
        for p, slow in self.slow.items() if self.count % self.period == 0 else ():
            p.data = slow.lerp_(p.data, 0.5).clone()


class Optimistic(torch.optim.Optimizer):
    """It keeps the last gradient without copying it, rebinds the weights, and decays its own learning rate."""

    def __init__(self, params, lr=0.05):
        super().__init__(params, dict(lr=lr))

    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                p.data = p.data - group["lr"] * (2 * p.grad - self.state[p].get("last", p.grad))
                self.state[p]["last"], p.grad = p.grad, None
            group["lr"] *= 0.8


class Noisy(torch.optim.SGD):
    def __init__(self, params, **options):
        super().__init__(params, **options)

    @torch.no_grad()
    def step(self):
        super().step()
        for p in self.param_groups[0]["params"]:
            p.add_(0.01 * torch.randn_like(p))


class Sharpness(torch.optim.Optimizer):
    def __init__(self, params, lr=0.05, rho=0.05):
        super().__init__(params, dict(lr=lr, rho=rho))

    def step(self, closure=None):
        group = self.param_groups[0]
        moves = [group["rho"] * p.grad for p in group["params"]]
        for p, move in zip(group["params"], moves):
            p.data += move
        closure()
        for p, move in zip(group["params"], moves):
            p.data -= move + group["lr"] * p.grad


def interrupted_and_resumed(grid, out, backend):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_after(patch, CellProgress, "record_losses", 2)
        train(grid, out, backend)
    assert 0 < checkpoints(out)[0] < grid.cells[0]["steps"]
    return train(grid, out, backend)


@pytest.mark.parametrize("backend", ["cpu", "reference", "plain"])
def test_settings_the_schedule_and_clipping_reach_the_optimiser(backend, tmp_path):
    grid = grid_of(Sums, optimiser=Momentum, beta1=0.5, extra=[0, 0.5], weight_decay=0.3, warmup=4, clip=0.5)
    run = train(grid, tmp_path, backend)
    assert backend_of(run) == backend
    for cell in grid.cells:
        assert_trained_as_in_own_loop(
            run,
            cell,
            {"extra": cell["extra"]},
            make_optimiser=lambda module: Momentum(module.parameters(), 0.02, (0.5, 0.95), 0.3, extra=cell["extra"]),  # noqa: B023
            lr_factor=lambda step: min((step + 1) / 4, 1),
        )


@pytest.mark.parametrize(
    ("optimiser", "settings", "backend"),
    [
        (Grouped, {}, "cpu"),
        (Lookahead, {}, "cpu"),
        (Optimistic, {}, "cpu"),
        (torch.optim.RMSprop, dict(momentum=0.9, eps=1e-4), "cpu"),
        (torch.optim.Adagrad, dict(eps=1e-4), "cpu"),
        (torch.optim.LBFGS, dict(max_iter=2, lr=0.1), "plain"),
        (Sharpness, {}, "plain"),
    ],
)
def test_an_optimiser_trains_as_in_a_plain_loop_and_resumes_exactly(optimiser, settings, backend, tmp_path):
    def make(module):
        parameters = module.named_parameters() if optimiser is Grouped else module.parameters()
        return optimiser(list(parameters), **settings)

    grid = grid_of(Sums, optimiser=optimiser, evals=4, **settings)
    run = train(grid, tmp_path / "whole")
    assert backend_of(run) == backend
    assert_trained_as_in_own_loop(run, grid.cells[0], make_optimiser=make, needs_closure=backend == "plain")
    assert_same_cells(interrupted_and_resumed(grid, tmp_path / "resumed", "cpu"), run)


def test_an_optimisers_random_numbers_depend_only_on_the_seed_and_the_step(tmp_path):
    grid = grid_of(Sums, optimiser=Noisy, lr=0.01, evals=4)
    run = train(grid, tmp_path / "whole")
    assert_same_cells(interrupted_and_resumed(grid, tmp_path / "resumed", "cpu"), run)
    assert_same_cells(run, train(grid_of(Sums, optimiser=Noisy, lr=0.01, evals=4, seeds=2), tmp_path / "wider"))
    plain = train(grid, tmp_path / "plain", "plain")
    torch.testing.assert_close(plain.model().state_dict(), run.model().state_dict(), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_loss_a_penalty_and_an_optimiser_work_together(backend, tmp_path):
    grid = grid_of(Huber, model=Sparse, optimiser=Momentum, batch=19, evals=4)
    run = interrupted_and_resumed(grid, tmp_path, backend)
    assert backend_of(run) == backend
    make = lambda module: Momentum(module.parameters())  # noqa: E731
    assert_trained_as_in_own_loop(run, grid.cells[0], loss=Huber().loss, make_optimiser=make)


def test_a_warm_start_keeps_the_state_and_takes_new_settings(tmp_path):
    def weights(run):
        return next(iter(stored(run).values()))[1]["params"].tolist()

    first = train(grid_of(Sums, optimiser=Momentum, steps=4), tmp_path / "first", keep_optimiser=True)
    kept = train(first.continued(keep_optimiser=True), tmp_path / "kept")
    assert weights(kept) == weights(train(grid_of(Sums, optimiser=Momentum, steps=8), tmp_path / "whole"))
    assert weights(kept) != weights(train(first.continued(), tmp_path / "reset"))
    assert weights(train(first.continued(keep_optimiser=True, extra=-1), tmp_path / "still")) == weights(first)
    other = train(first.continued(optimiser=Lookahead, period=2), tmp_path / "other")
    assert other.table("cells")[["optimiser", "lr", "period"]].values.tolist() == [["Lookahead", 0.01, 2]]
    assert "softness" not in train(first.continued(optimiser="adamw"), tmp_path / "adamw").table("cells")


def test_a_sweep_mixes_optimisers_each_with_its_own_defaults_and_settings(tmp_path):
    alone = train(grid_of(Sums, optimiser="sgd"), tmp_path / "run")
    run = train(grid_of(Sums, optimiser=["sgd", Momentum, "torch.optim.SGD"], softness=[0.1, 0.2]), tmp_path / "run")
    assert_same_cells(alone, run)
    cells = run.table("cells").fillna(-1)
    assert run.axes == ["seed", "softness", "optimiser"]
    assert sorted(cells[["optimiser", "softness", "momentum", "beta1"]].values.tolist()) == [
        ["Momentum", 0.1, -1, 0.8], ["Momentum", 0.2, -1, 0.8], ["sgd", -1, -1, -1], ["torch.optim.SGD", -1, 0, -1]
    ]  # fmt: skip
    assert len(fasticl.Run(run.path).evaluate()) == 4
    other = train(grid_of(Sums, optimiser=Lookahead, seed=1), tmp_path / "other")
    assert run.merge(other.path) == 1 and run.remove(optimiser="Momentum") == 2 == run.purge()
    assert list(run.data.manifest.optimiser_code) == ["Lookahead"] and len(fasticl.Run(run.path).evaluate()) == 3


def test_a_setting_that_the_constructor_lacks_is_reported():
    with pytest.warns(UserWarning, match="--weight-decay has no effect.*constructor of Optimistic"):
        assert len(grid_of(Sums, optimiser=Optimistic, weight_decay=[0.1, 0.2])) == 1


def test_an_argument_whose_name_is_taken_gets_a_prefix():
    class Clashing(torch.optim.SGD):
        def __init__(self, params, lr=0.1, scale=2.0, clip=3.0):
            super().__init__(params, lr * scale * clip)

    (cell,) = grid_of(Sums, optimiser=Clashing, scale=5, optimiser_scale=7).cells
    assert dict(cell.user_optimiser.arguments) == dict(lr=0.1, scale=7, clip=3) and cell.task.scale == 5


@pytest.fixture
def own_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text(f"import torch\nfrom torch.optim import RMSprop\n\n{inspect.getsource(Momentum)}")
    return tmp_path / "own.py"


def test_the_command_line_names_an_optimiser_and_its_settings(own_file, tmp_path, monkeypatch):
    assert "--softness X" in cli("train-grid --optimiser own.py:Momentum --help").output
    assert "Did you mean 'softness'" in cli("train-grid --optimiser own.py:Momentum --sofness 1").output
    assert "torch.optim.Adadelta" in cli("train-grid --optimiser torch.optim.adadelt").output
    assert "own.py:ClassName" in cli("train-grid --optimiser own.py").output
    command = f"{COMMAND} --optimizer own.py:Momentum,own.py:RMSprop --softness 0.1,0.2 --out run"
    assert "3 cells" in cli(command, "--dry-run").output
    assert cli(command).exit_code == 0 and "already trained" in cli(command).output
    edit(own_file, "torch.tanh", "torch.atan")
    assert "other code for Momentum" in cli(command).output

    shared = shutil.copytree("run", "shared")
    monkeypatch.setenv(DATA_FOLDER_VARIABLE, str(tmp_path / "another-user"))
    assert "--trust" in cli("eval --no-baselines", shared).output
    assert cli("eval --no-baselines --trust", shared).exit_code == 0


def test_a_recipe_names_an_optimiser_beside_it(own_file, tmp_path, monkeypatch):
    (tmp_path / "recipe.toml").write_text('optimiser = "own.py:Momentum"\nsoftness = [0.1, 0.3]\n')
    monkeypatch.chdir(tmp_path.parent)
    assert [cell["softness"] for cell in fasticl.Recipe(tmp_path / "recipe.toml").grid] == [0.1, 0.3]


@pytest.mark.parametrize(
    ("init", "step", "message"),
    [
        ("", "COUNT[0] += 1", "changes COUNT"),
        ("self.means = {}", "p.data -= self.means.setdefault(id(p), p.grad.clone())", "could not be resumed"),
        ("", "p.data += torch.from_numpy(np.random.default_rng().normal(size=p.shape))", "could not be resumed"),
        ("", "self.numbers = iter(range(3))", "cannot be stored"),
        ("params[0].register_post_accumulate_grad_hook(print)", "pass", "sets hooks"),
        ("", "pass\n    def train(self): ...\n    def eval(self): ...", "other weights for evaluation"),
        ("", "p.data -= undefined", "bad.py:9, in step: NameError"),
        ("raise ValueError('no')", "pass", "bad.py:6, in __init__: ValueError: no"),
    ],
)
def test_an_optimiser_that_would_not_train_as_written_is_refused(init, step, message, tmp_path):
    (tmp_path / "bad.py").write_text(
        "import numpy as np, torch\nCOUNT = [0]\nclass Bad(torch.optim.Optimizer):\n"
        f"    def __init__(self, params, lr=0.1):\n        super().__init__(params, dict(lr=lr))\n        {init}\n"
        f"    def step(self):\n        for p in self.param_groups[0]['params']:\n            {step}\n"
    )
    with pytest.raises(fasticl.UserCodeError, match=message):
        grid_of(Sums, optimiser=f"{tmp_path}/bad.py:Bad")


def test_one_of_pytorchs_optimisers_reports_a_bad_value_without_a_traceback():
    assert "Invalid momentum value" in cli("train-grid --optimiser torch.optim.SGD --momentum -1").output
    with pytest.raises(fasticl.UserCodeError, match=r"must subclass torch\.optim\.Optimizer"):
        grid_of(Sums, optimiser=Sparse)
