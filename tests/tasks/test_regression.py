"""The regression tasks: their prompts, pools, evaluation conditions and scores."""

import math

import pytest
import torch

from fasticl.backends.cpu.cpu_stack import NativeRandom
from fasticl.tasks.random import Random
from fasticl.tasks.regression import RegressionCondition
from fasticl_kernels.philox import Stream
from tests.helpers import tiny

FAMILIES = [
    ("cap", {}), ("cap", dict(pole_only=True)), ("cap-classify", {}), ("cap-mlp", dict(spheres=1)),
    ("cap-mlp", dict(spheres=2)), ("cap-inputs", {}), ("raventos", {}),
    *(("garg", dict(function=function, sparsity=2)) for function in ("linear", "sparse", "relu", "tree")),
]  # fmt: skip


def task_of(name, **settings):
    return tiny(name, **settings).cells[0].task


def problem(task, condition=None, count=500, stream=Stream.TRAIN, step=0):
    return task.problem(Random(0, stream, range(step, step + 1), count), condition or RegressionCondition())


def degrees(w):
    return torch.atan2(w[..., 1:].norm(dim=-1), w[..., 0]).rad2deg()


@pytest.mark.parametrize(("name", "settings"), FAMILIES)
def test_a_label_enters_the_prompt_only_after_it_is_predicted(name, settings):
    """Noise changes the labels and nothing else, so the tokens that it changes are those that carry labels."""
    quiet, noisy = (task_of(name, noise_var=v, **settings).draw(NativeRandom(0, 2, range(9), 40)) for v in (0, 4))
    assert (quiet.targets != noisy.targets).any(0).all()
    changed = (quiet.inputs != noisy.inputs).any(0).any(-1).nonzero()[:, 0].tolist()
    reads = list(range(7)[noisy.read])
    assert changed == [token + 1 for token in reads[:-1]]
    assert torch.equal(noisy.inputs[:, changed, 0], noisy.targets[:, :-1].float())


@pytest.mark.parametrize(("name", "settings"), FAMILIES)
def test_each_family_draws_the_same_prompts_on_both_backends(name, settings):
    task = task_of(name, n=6, **settings)
    native, plain = (task.draw(source(1, 2, range(3), 9), task.layout()) for source in (NativeRandom, Random))
    torch.testing.assert_close(native.inputs, plain.inputs, rtol=0, atol=2e-5)


def test_a_pool_is_the_same_n_tasks_at_every_step_and_a_prefix_of_every_larger_pool():
    small, large = task_of("cap", phi=50, n=4), task_of("cap", phi=50, n=16)
    seen = torch.cat([problem(small, step=step).task for step in (0, 1, 999)]).unique(dim=0)
    torch.testing.assert_close(seen, large.pool_tasks(0, torch.arange(4)).unique(dim=0))
    assert len(problem(task_of("cap", phi=50)).task.unique(dim=0)) == 500
    assert not torch.equal(small.pool_tasks(0, torch.arange(4)), small.pool_tasks(1, torch.arange(4)))


def test_evaluations_use_unseen_tasks_from_their_band_whatever_the_training_cap():
    a, b = (
        problem(task_of("cap", phi=phi, n=4), RegressionCondition(delta=175), stream=Stream.TEST) for phi in (15, 90)
    )
    assert torch.equal(a.task, b.task)
    assert 175 <= degrees(a.task).min() < 175.1
    assert not torch.equal(a.x, problem(task_of("cap")).x)


def test_raventos_can_separate_x_from_y_and_cap_can_evaluate_36_bands():
    shared, apart = (task_of("raventos", separate_y=on).draw(Random(0, 2, range(1), 9)).inputs for on in (False, True))
    assert torch.equal(apart[:, 0::2, 1:], shared[:, 0::2]) and torch.equal(apart[:, 1::2, 0], shared[:, 1::2, 0])
    assert not apart[:, 0::2, 0].any() and not apart[:, 1::2, 1:].any()
    assert [condition.delta for condition in task_of("cap", band_step=5).default_conditions()] == list(range(0, 180, 5))


def test_label_noise_has_the_requested_variance():
    drawn = problem(task_of("cap", noise_var=0.25), count=20_000)
    assert (drawn.y - drawn.clean).var().item() == pytest.approx(0.25, rel=0.02)


def test_cap_classify_thresholds_its_labels_and_cap_inputs_restricts_only_its_inputs():
    drawn = problem(task_of("cap-classify", phi=40))
    assert torch.equal(drawn.y, (torch.einsum("ckd,cd->ck", drawn.x, drawn.task).sigmoid() > 0.5).float())
    drawn = problem(task_of("cap-inputs", phi=40))
    assert 39 < degrees(drawn.x).max() <= 40
    assert degrees(drawn.task).max() > 160


@pytest.mark.parametrize("spheres", [1, 2])
def test_cap_mlp_tasks_are_one_hidden_layer_networks_with_weights_in_the_cap(spheres):
    drawn = problem(task_of("cap-mlp", phi=40, spheres=spheres))
    for part in drawn.task.split(12 if spheres == 1 else 9, dim=1):
        torch.testing.assert_close(part.norm(dim=1), torch.ones(500))
        assert degrees(part).max() <= 40
    first, second = drawn.task[7, :9].view(3, 3), drawn.task[7, 9:]
    assert drawn.y[7, 2].item() == pytest.approx((second @ (first @ drawn.x[7, 2]).relu()).item(), abs=1e-6)


def test_gargs_function_classes_follow_their_definitions():
    def drawn(function, **settings):
        return problem(task_of("garg", function=function, dim=8, curriculum=0, **settings), count=4000)

    assert ((drawn("sparse", sparsity=3).task != 0).sum(1) == 3).all()
    assert drawn("relu", task_hidden=50).clean.square().mean().item() == pytest.approx(8, rel=0.1)  # as a linear task's
    tree = drawn("tree", tree_depth=2)
    for row in range(20):
        splits, leaves, x = tree.task[row, :24].view(3, 8).argmax(1), tree.task[row, 24:], tree.x[row, 0]
        right = int(x[splits[0]] > 0)
        assert tree.clean[row, 0] == leaves[2 * right + int(x[splits[1 + right]] > 0)]


@pytest.mark.parametrize(
    ("step", "dims", "examples"), [(0, 5, 11), (1999, 5, 11), (2000, 6, 13), (30_000, 20, 41), (10**6, 20, 41)]
)
def test_the_curriculum_follows_gargs_schedule(step, dims, examples):
    task = task_of("garg", dim=20, examples=41, curriculum=2000)
    prompts = task.draw(Random(0, Stream.TRAIN, range(step, step + 1), 4))
    assert (prompts.inputs[:, 0] != 0).sum(1).tolist() == [dims] * 4
    assert prompts.mask.sum(1).tolist() == [examples] * 4
    assert (problem(task, stream=Stream.TEST).x != 0).all()


def test_arcs_run_between_two_different_pool_tasks():
    task = task_of("cap", phi=60, n=3)
    start, middle, end = (problem(task, RegressionCondition(arc=share)).task for share in (0, 0.25, 1))
    pool = task.pool_tasks(0, torch.arange(3))
    assert torch.cdist(torch.cat([start, end]).double(), pool.double()).min(1).values.max() < 1e-6
    whole, part = ((start * other).sum(1).double().acos() for other in (end, middle))
    assert whole.min() > 0.01
    torch.testing.assert_close(part, whole / 4, rtol=0, atol=1e-4)


@pytest.mark.parametrize(("phi", "widest"), [(30, 1), (90, 4), (150, 4)])
def test_scores_are_normalised_as_in_the_paper(phi, widest):
    scores = task_of("cap", phi=phi).scores({0.0: 1.0, 175.0: 3.0})
    assert scores == pytest.approx({"loss_id": 1 / widest, "loss_ood": 0.75, "spread": 0.5})
    assert not math.isnan(task_of("cap").scores({0.0: 0.0, 175.0: 0.0})["spread"])


@pytest.mark.parametrize(("name", "settings"), [*FAMILIES, ("hcg", dict(sampling="opt-t"))])
def test_every_task_samples_entirely_on_the_requested_device(name, settings):
    """Like a GPU tensor, a meta tensor cannot be mixed with CPU tensors or converted to a NumPy array."""
    task = task_of(name, **settings)
    with torch.device("meta"):
        prompts = task.sample(Random(123, Stream.TRAIN, range(2), 3, device="meta"))
    assert (prompts.inputs.device.type, prompts.targets.device.type) == ("meta", "meta")
