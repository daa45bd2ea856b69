"""A task's own loss, and a module's penalty, train as in a plain loop or are refused."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import fasticl
from fasticl.backends.choose import by_shape
from fasticl.tasks.context import against_constant
from tests.helpers import assert_same_cells, edit, ramp, train
from tests.plain_loop import Sums
from tests.study.loop import assert_trained_as_in_own_loop, backend_of, grid_of, total_loss
from tests.study.parts import CLASS_WEIGHTS, Counting, Huber, Parity, Sparse

pytestmark = pytest.mark.usefixtures("no_figures")
slow = pytest.mark.slow


class Pinball(Sums):
    def loss(self, outputs, prompts):
        error = prompts.targets - outputs[..., 0]
        return torch.maximum(0.95 * error, -0.05 * error)


class Logistic(Sums):
    def loss(self, outputs, prompts):
        return functional.binary_cross_entropy_with_logits(
            outputs[..., 0], (prompts.targets > 0).float(), reduction="none"
        )


class Gaussian(Sums):
    """The model gives a mean and a log-variance. The loss is negative, and reads the inputs."""

    def sample(self, rng):
        prompts = super().sample(rng)
        return prompts._replace(targets=prompts.targets[..., None].expand(-1, -1, 2))

    def loss(self, outputs, prompts):
        error = outputs[..., 0] - prompts.targets[..., 0] + 0.1 * prompts.inputs[..., 1]
        return error.square() * (-outputs[..., 1]).exp() + outputs[..., 1] - 20


class Smoothed(Counting):
    def loss(self, outputs, prompts):
        return functional.cross_entropy(
            outputs.mT, prompts.targets, CLASS_WEIGHTS, reduction="none", label_smoothing=0.1
        )


class Focal(Counting):
    def loss(self, outputs, prompts):
        losses = super().loss(outputs, prompts)
        with torch.no_grad():
            weight = (1 - (-losses).exp()) ** 2
        return weight * losses + 0.1 * outputs.logsumexp(-1) ** 2


class Picked(Sums):
    def sample(self, rng):
        x, read = rng.normal(6, 3), rng.integers(6, 2)
        return fasticl.Prompts(x, x[..., 0].gather(1, read), read)

    def loss(self, outputs, prompts):
        return (outputs[..., 0] - prompts.targets).abs() * (1 + prompts.read)


class InPlace(Sums):
    def loss(self, outputs, prompts):
        outputs -= prompts.targets[..., None]
        return outputs[..., 0] ** 2 + outputs[..., 0]


class Annealed(Sums):
    def sample(self, rng):
        return super().sample(rng)._replace(extras={"step": rng.step})

    def loss(self, outputs, prompts):
        return super().loss(outputs, prompts) + (prompts.extras["step"][:, None] > 3) * outputs[..., 0].abs()


class OnData(Parity):
    def loss(self, outputs, prompts):
        return (outputs.softmax(-1) - functional.one_hot(prompts.targets, 2)).square().sum(-1)


class Normalised(Sums):
    def loss(self, outputs, prompts):
        return super().loss(outputs, prompts) / prompts.targets.var()


class Branching(Sums):
    def loss(self, outputs, prompts):
        losses = super().loss(outputs, prompts)
        return losses / 2 if losses.mean() > 3 else losses


class ThroughNumpy(Sums):
    def loss(self, outputs, prompts):
        return super().loss(outputs, prompts) * torch.from_numpy(np.cos(prompts.targets.numpy()) + 2)


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient.clamp(-0.01, 0.01)


class OwnBackward(Sums):
    def loss(self, outputs, prompts):
        return super().loss(_Doubled.apply(outputs), prompts)


@pytest.mark.parametrize(
    ("task", "backend"),
    [
        *((task, "cpu") for task in (Huber, Smoothed)),
        *(pytest.param(task, "cpu", marks=slow) for task in (Pinball, Logistic, Gaussian, Focal, Picked, InPlace)),
        *(pytest.param(task, "cpu", marks=slow) for task in (Annealed, OnData)),
        (Normalised, "reference"),
        *((task, "plain") for task in (Branching, ThroughNumpy, OwnBackward)),
    ],
)
def test_a_loss_trains_on_the_fastest_backend_that_is_right(task, backend, tmp_path):
    grid = grid_of(task)
    run = train(grid, tmp_path)
    assert backend_of(run) == backend and run.table("cells")["status"].item() == "done"
    assert_trained_as_in_own_loop(run, grid.cells[0], loss=task().loss)


@pytest.mark.parametrize("backend", ["cpu", "reference", "plain"])
def test_each_cell_trains_and_is_evaluated_with_its_own_loss(backend, tmp_path):
    grid = grid_of(Huber, delta=[0.5, 2], scale=[1, 3], batch=19)
    assert [len(group) for group in by_shape(grid.cells)] == [2, 2]  # the loss does not read `scale`
    run = train(grid, tmp_path, backend)
    for cell in grid.cells:
        where = {name: cell[name] for name in ("delta", "scale")}
        module = assert_trained_as_in_own_loop(run, cell, where, loss=Huber(**where).loss)
        found = run.results().query("delta == @cell['delta'] and scale == @cell['scale']")["loss"].item()
        assert found == pytest.approx(
            total_loss(module, run.prompts(16, **where), Huber(**where).loss).item(), rel=1e-3
        )


@slow
@pytest.mark.parametrize("batch", [3, 300])
@pytest.mark.parametrize(
    "model",
    [dict(model="transformer", width=8, heads=2), dict(model="transformer", width=9, heads=3), dict(model=Sparse)],
)
def test_a_loss_works_with_half_a_vector_and_with_a_batch_that_threads_share(model, batch, tmp_path):
    grid = grid_of(Huber, batch=batch, **model)
    run = train(grid, tmp_path / "all")
    assert backend_of(run) == "cpu"
    assert_trained_as_in_own_loop(run, grid.cells[0], loss=Huber().loss)
    assert_same_cells(train(grid, tmp_path / "one", workers=1), run)


class SharedPrefix(Huber):
    def sample(self, rng):
        prompts = super().sample(rng)
        x = torch.cat([rng.per_prefix(prompts.inputs[:, :4], 4), prompts.inputs[:, 4:]], 1)
        return prompts._replace(inputs=x, targets=x[..., 0].cumsum(1), prefix=4, queries=4)


@pytest.mark.parametrize("model", [{}, pytest.param({"model": Sparse}, marks=slow)])
def test_prompts_that_share_a_prefix_keep_their_own_losses(model, tmp_path):
    grid = grid_of(SharedPrefix, **model)
    assert_trained_as_in_own_loop(train(grid, tmp_path), grid.cells[0], loss=Huber().loss)


def test_a_model_is_compared_with_the_best_constant_under_its_own_loss():
    prompts = Pinball().draw(fasticl.Random(0, 2, range(1), 500))
    loss = lambda outputs: Pinball().loss(outputs, prompts)  # noqa: E731
    found = against_constant(torch.zeros(500, 6, 1), prompts.targets, None, loss)
    best = loss(prompts.targets.quantile(0.95).expand(500, 6, 1)).mean()
    assert found["constant"].mean().item() == pytest.approx(best.item(), rel=1e-3)


@slow
@pytest.mark.parametrize("task", [Logistic, Gaussian])
def test_only_an_untrained_model_is_at_chance_and_a_negative_loss_has_not_diverged(task, tmp_path):
    run = train(grid_of(task, steps=300, lr=[1e-9, 0.03]), tmp_path)
    assert run.table("scores")["at_chance"].tolist() == [True, False]
    assert set(run.table("cells")["status"]) == {"done"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return (outputs[..., 0] - prompts.targets).square().mean()", "reduction='none'"),
        ("return (outputs[..., 0] > prompts.targets).float()", "has no gradient"),
        ("return outputs[..., 0] * torch.rand(())", "different results for the same arguments"),
        ("self.calls = getattr(self, 'calls', 0) + 1\n        return outputs[..., 0] ** 2", "changes self.calls"),
        ("SEEN.append(1)\n        return outputs[..., 0] ** 2", "changes SEEN"),
        ("return outputs[..., 5]", "bad.py:8, in loss: IndexError"),
    ],
)
def test_a_loss_that_no_backend_could_train_with_is_refused(body, message, tmp_path):
    source = "import torch, fasticl\nSEEN = []\nclass Bad(fasticl.Task):\n    def sample(self, rng):\n"
    source += "        x = rng.normal(4, 1)\n        return fasticl.Prompts(x, x[..., 0])\n"
    (tmp_path / "bad.py").write_text(f"{source}    def loss(self, outputs, prompts):\n        {body}\n")
    with pytest.raises(fasticl.UserCodeError, match=message):
        grid_of(f"{tmp_path}/bad.py:Bad")


def test_a_new_or_changed_loss_is_not_mixed_into_a_folder(project):
    train(ramp(), "built-in")
    with open("ramp.py", "a") as file:
        file.write("\n    def loss(self, outputs, prompts):\n        return 2 * super().loss(outputs, prompts)\n")
    with pytest.raises(fasticl.RunFolderError, match="trained with the built-in loss"):
        train(ramp(), "built-in")
    train(ramp(), "own")
    edit("ramp.py", "2 * super()", "3 * super()")
    with pytest.raises(fasticl.RunFolderError, match="other code"):
        train(ramp(), "own")


def test_an_older_folder_whose_task_has_a_helper_called_loss_still_opens(project):
    with open("ramp.py", "a") as file:
        file.write("\n    def loss(self, outputs, prompts):\n        return 2 * super().loss(outputs, prompts)\n")
    with pytest.MonkeyPatch.context() as patch:  # as release 0.2.0 trained it
        patch.setattr("fasticl.tasks.hook_check.check_hooks", lambda cls: None)
        patch.setattr("fasticl.tasks.hooks.LOSS_IS_A_HELPER", type("All", (), {"__contains__": lambda *_: True})())
        results = train(ramp(), "old").results()
    assert "has_loss" not in json.loads((project / "old/run.json").read_text())["task_code"]
    assert fasticl.Run("old").evaluate()["loss"].tolist() == pytest.approx(results["loss"].tolist())


class OnTheWeights(Sparse):
    def penalty(self, hidden):
        return self.strength * self.last.weight.abs().sum()


class MeanOverTheBatch(Sparse):
    def penalty(self, hidden):
        return hidden.square().mean() if self.training else None


class Balanced(Sparse):
    """Its penalty is a product of means over the batch, as in a mixture of experts."""

    def penalty(self, hidden):
        return 8 * hidden.softmax(-1).mean((0, 1)).square().sum()


class OnlyInThePenalty(Sparse):
    def __init__(self, features, outputs):
        super().__init__(features, outputs)
        self.decoder = nn.Linear(8, 2)

    def penalty(self, hidden):
        return (self.decoder(hidden) - 1).square().mean((1, 2))


class WarmedUp(Sparse):
    calls = 0

    def penalty(self, hidden):
        self.calls += self.training
        return min(self.calls / 4, 1) * super().penalty(hidden)


@pytest.mark.parametrize(
    ("model", "asked", "backend"),
    [
        *((Sparse, backend, backend) for backend in ("cpu", "reference", "plain")),
        *(
            pytest.param(model, "cpu", "cpu", marks=slow)
            for model in (OnTheWeights, MeanOverTheBatch, OnlyInThePenalty)
        ),
        (Balanced, "cpu", "reference"),
        (WarmedUp, "cpu", "plain"),
    ],
)
def test_a_penalty_is_added_to_the_training_loss_and_not_to_the_results(model, asked, backend, tmp_path):
    grid = grid_of(Sums, model=model, batch=19)
    run = train(grid, tmp_path, asked)
    assert backend_of(run) == backend
    module, prompts = assert_trained_as_in_own_loop(run, grid.cells[0]), run.prompts(16)
    expected = functional.mse_loss(module(prompts.inputs)[0][..., 0], prompts.targets).item()
    assert run.results()["loss"].item() == pytest.approx(expected, rel=1e-3)
    assert run.trace(prompts.inputs).output.shape == (16, 6, 1)


class WithStates(Sparse):
    def penalty(self, hidden):
        return hidden


def test_a_second_result_that_is_not_a_penalty_is_refused():
    with pytest.raises(fasticl.UserCodeError, match="A second result is a penalty"):
        grid_of(Sums, model=WithStates)
