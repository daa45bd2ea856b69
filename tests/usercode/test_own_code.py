"""User-defined tasks and models train like the built-in ones, and their errors point at the user's code."""

import pytest
import safetensors.torch
import torch
from torch import nn

import fasticl
from fasticl.errors import RunFolderError, UserCodeError
from tests.helpers import ROOT, assert_same_cells, cli, options, stored, tiny, train

MY_CAP = ROOT / "docs/examples/my_cap.py"


def edited(tmp_path, old="", new=""):
    text = MY_CAP.read_text()
    assert old in text
    (tmp_path / "mine.py").write_text(text.replace(old, new))
    return f"{tmp_path / 'mine.py'}:MyCap"


def test_a_user_defined_copy_of_the_cap_task_trains_like_the_built_in_one(tmp_path):
    custom = train(tiny(f"{MY_CAP}:MyCap", examples=4, phi=70, n=5, first_head="previous"), tmp_path / "own")
    built_in = train(tiny(phi=70, n=5), tmp_path / "built-in")
    assert custom.table("loss")["loss"].tolist() == pytest.approx(built_in.table("loss")["loss"].tolist(), rel=1e-4)
    assert {record.backend for record, _ in stored(custom).values()} == {"cpu fp32"}


def test_a_user_defined_tasks_settings_become_options_and_its_cells_are_independent(tmp_path):
    task = edited(tmp_path, "    dim: int = 3", "    dim: int = 3\n    my_scale: float = 1.0")
    result = cli("train-grid --my-scale 1:2:0.5 --n=4:8", *options(task=task, steps=300, out=tmp_path / "grid"))
    assert result.exit_code == 0
    run = fasticl.Run(tmp_path / "grid")
    assert list(run.results()) == ["seed", "my_scale", "n", "test", "loss", "loss_se"]
    assert_same_cells(train(tiny(task, examples=4, steps=300, my_scale=1.5, n=8), tmp_path / "alone"), run)
    assert "Did you mean 'my_scale'?" in cli("train-grid --my-scal 2", *options(task=task)).output


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("w[:, None]", "w[:, None, :2]", r"mine.py:19, in sample: RuntimeError.*\n    y = \(x"),
        (
            "Prompts(tokens, y,",
            "Prompts(tokens, y[:, 1:],",
            r"mine.py:16 \(MyCap.sample\) gave targets of shape \[5, 11\]",
        ),
        ("Prompts(tokens,", "Prompts(tokens[0],", "rng.count is 5"),
        ("Prompts(tokens, y,", "Prompts(tokens, y / 0,", "NaN or infinity"),
        ("Prompts(tokens, y,", "Prompts(tokens, y.long(),", r"need Prompts\(..., classes=K\)"),
        ("Prompts(tokens, y,", "Prompts(tokens, (y > 0) + 1, classes=2,", "outside 0 to 1"),
        (
            "return fasticl.Prompts(tokens, y, read=slice(0, None, 2))",
            "return tokens, y",
            "must return fasticl.Prompts",
        ),
        ("rng.normal(self", "torch.randn(rng.count, self", "Take all randomness from rng"),
        ("n=math.inf)}", "dim=4)}", "not another size of a token"),
        ('"sphere":', '"phi":', "uses the name 'phi', which is also a setting"),
        ("import torch", "import torhc", "mine.py:5, in <module>: ModuleNotFoundError"),
        ("def tests(self):", "def tests(self)", "mine.py:24: SyntaxError"),
        ("class MyCap(fasticl.Task)", "class MyCap", "must subclass fasticl.Task"),
        ("class MyCap(", "class MyCapp(", "Did you mean 'MyCapp'"),
        ("dim: int = 3", "dim: int", "needs a default"),
        ("dim: int = 3", "dim: int = 3\n    steps: int = 3", "a name that fasticl uses"),
        ("dim: int = 3", "dim: int = 3\n    phases = {'good': 'shpere'}", "phases names 'shpere'"),
    ],
)
def test_a_fault_in_a_task_is_found_before_training_and_points_at_the_code(old, new, message, tmp_path):
    with pytest.raises(UserCodeError, match=message):
        tiny(edited(tmp_path, old, new))


def test_an_exception_late_in_training_keeps_the_checkpoints_and_shows_in_status(tmp_path):
    task = edited(tmp_path, "        x = rng", "        assert 600 not in rng.step, 'late'\n        x = rng")
    result = cli("train-grid", *options(task=task, steps=1000, checkpoint_every=0, out=tmp_path / "run"))
    assert result.exit_code == 1
    assert "mine.py:18, in sample: AssertionError: late" in result.output
    status = fasticl.Run(tmp_path / "run").status()
    assert status.under_way == 1
    assert "late" in status.error


class Averager(nn.Module):
    def __init__(self, features, outputs, hidden: int = 6):
        super().__init__()
        self.first, self.last = nn.Linear(features, hidden), nn.Linear(hidden, outputs)

    def forward(self, x):
        return self.last(self.first(x).tanh().cumsum(1))


class Recurrent(nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.lstm, self.drop, self.last = nn.LSTM(features, 6, batch_first=True), nn.Dropout(0.2), nn.Linear(6, outputs)

    def forward(self, x):
        return self.last(self.drop(self.lstm(x)[0]))


class Flat(Averager):
    def forward(self, x):
        return super().forward(x)[:, -1]


class LastOnly(Averager):
    def forward(self, x):
        return super().forward(x if self.training else x[:, -1:])


def test_a_user_defined_model_is_stacked_and_trains_as_in_a_plain_loop(tmp_path):
    grid = tiny(model=Averager, hidden=4, seeds=2, schedule="constant", warmup=0, clip=0)
    train(grid, tmp_path, "auto")
    cell = grid.cells[1]
    torch.manual_seed(1)
    module = Averager(3, 1, 4)
    optimiser = torch.optim.AdamW(module.parameters(), 2e-3, (0.9, 0.99))
    for step in range(30):
        inputs, targets, *_ = cell.task.draw(fasticl.Random(1, 2, range(step, step + 1), 5))
        optimiser.zero_grad()
        (module(inputs)[:, ::2, 0] - targets).square().mean().backward()
        optimiser.step()

    assert cell.model.notes("adamw") == []
    torch.testing.assert_close(fasticl.Run(tmp_path, model=Averager).model(seed=1).state_dict(), module.state_dict())
    torch.testing.assert_close(fasticl.Run(tmp_path).model(seed=1).state_dict(), module.state_dict())


def test_a_model_that_vmap_does_not_support_trains_one_at_a_time_with_a_message(tmp_path, capsys):
    both = fasticl.train(tiny(model=Recurrent, seeds=2), tmp_path / "both", backend="reference", draw=False)
    assert "one model at a time" in capsys.readouterr().err
    alone = train(tiny(model=Recurrent, seed=1), tmp_path / "alone", "auto")
    assert both.results().query("seed == 1")["mse"].tolist() == pytest.approx(alone.results()["mse"].tolist(), rel=1e-5)


def test_an_error_about_a_models_output_shape_points_at_its_code():
    with pytest.raises(UserCodeError, match=r"test_own_code.py:\d+ \(Flat.forward\) gave shape \[5, 1\]"):
        tiny(model=Flat)
    with pytest.raises(UserCodeError, match=r"\[5, 1, 1\] .* in eval mode. It must give \[batch, tokens, outputs\]"):
        tiny(model=LastOnly)


@pytest.mark.parametrize(
    ("task", "model"), [("cap", "transformer"), ("hcg", "mamba"), ("cap-classify", "lstm"), ("garg", "gru")]
)
def test_a_cell_loads_as_a_module_that_reproduces_its_stored_losses(task, model, tmp_path):
    from tests.oracle import oracle_loss

    grid = tiny(task, model, snapshots="0,10")
    run, (cell,) = train(grid, tmp_path), grid.cells
    losses = stored(run)[cell.id][1]["losses"]
    for step in (0, 10):  # a step's loss is computed before that step updates the weights
        prompts = cell.task.draw(fasticl.Random(0, 2, range(step, step + 1), 5))
        assert oracle_loss(run.model(step=step).double(), prompts).item() == pytest.approx(losses[step], rel=1e-5)

    module = run.model()
    module.load_state_dict(safetensors.torch.load_file(run.export(tmp_path / "cell.safetensors")), strict=True)
    trace = module.trace(prompts.inputs)
    assert [state.shape for state in trace.hidden] == [(5, cell.layout.tokens, cell["width"])] * 3
    assert len(trace.attention) == 2 * (model == "transformer")
    for weights in trace.attention:
        torch.testing.assert_close(weights.tril().sum(-1), torch.ones(5, 2, 7))
    with pytest.raises(RunFolderError, match="There are: 0, 10"):
        run.model(step=5)


def test_snapshots_can_be_spaced_logarithmically():
    assert tiny(steps=1000, snapshots="log:4").cells[0].snapshot_steps() == [1, 10, 100, 1000]


def test_a_trace_of_a_user_defined_module_has_its_attention_and_hidden_states(tmp_path):
    run = train(tiny(model=f"{ROOT}/docs/examples/my_models.py:Transformer", layers=2, steps=1), tmp_path, "reference")
    inputs = run.prompts(3).inputs
    trace = run.trace(inputs)
    torch.testing.assert_close(trace.output, run.model()(inputs))
    assert [tuple(state.shape) for state in trace.hidden] == [(3, 7, 16)] * 4
    torch.testing.assert_close(torch.stack(trace.attention).tril().sum(-1), torch.ones(2, 3, 2, 7))
