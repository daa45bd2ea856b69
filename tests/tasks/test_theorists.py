"""Settings that theory papers use: joint tokens, a covariance spectrum for the inputs, and plain SGD."""

import pytest
import torch

import fasticl
from fasticl.backends.choose import choose, fresh_stack
from fasticl.errors import SettingsError
from fasticl.tasks.evaluation import placeholder_predictor
from fasticl.tasks.regression import RegressionCondition
from tests.helpers import tiny, train

REGRESSION = ["cap", "cap-classify", "cap-mlp", "cap-inputs", "raventos", "garg"]


def drawn(task, count=8, **settings):
    (cell,) = tiny(task, **settings).cells
    return cell.task.draw(fasticl.Random(0, 3, range(1), count))


@pytest.mark.parametrize("task", REGRESSION)
def test_joint_tokens_hold_the_same_examples_and_hide_the_last_label(task):
    apart, joint = drawn(task), drawn(task, joint_tokens=True)
    assert torch.equal(joint.inputs[..., 1:], apart.inputs[:, ::2])
    assert torch.equal(joint.inputs[:, :-1, 0], apart.inputs[:, 1::2, 0]) and not joint.inputs[:, -1, 0].any()
    assert torch.equal(joint.targets, apart.targets[:, -1:]) and range(4)[joint.read] == range(3, 4)
    assert fasticl.sample_prompts(tiny(task, joint_tokens=True), 1).count("y = ") == 4


@pytest.mark.parametrize(("spectrum", "expected"), [("4/ 1/0.25", [4, 1, 0.25]), ("Power:1", [1, 1 / 2, 1 / 3])])
def test_the_inputs_have_the_spectrums_variances(spectrum, expected):
    prompts = drawn("raventos", 5000, spectrum=spectrum, noise_var=0)
    assert prompts.inputs[:, ::2].square().mean((0, 1)).tolist() == pytest.approx(expected, rel=0.04)
    assert prompts.targets.square().mean().item() == pytest.approx(sum(expected), rel=0.1)


@pytest.mark.parametrize("spectrum", ["0.4,0.3,0.2", "1/2", "1/-1/1", "power:x", "steep"])
def test_a_malformed_spectrum_is_refused(spectrum):
    with pytest.raises(SettingsError, match="--spectrum"):
        tiny(spectrum=spectrum)


def test_a_layer_set_to_the_known_optimum_has_the_known_loss():
    dim, seen = 3, 8
    (cell,) = fasticl.Grid(
        "raventos",
        model="linear-attention",
        heads=1,
        preset="laptop",
        joint_tokens=True,
        noise_var=0,
        examples=seen + 1,
    ).cells
    module, of_x = cell.model.module(), torch.diag(torch.tensor([0.0, *[1] * dim]))[None]
    weights = dict(query=of_x * seen / (seen + dim + 1), key=of_x, value=torch.eye(dim + 1) - of_x)
    module.blocks[0].load_state_dict(weights)
    predictor = placeholder_predictor(cell.layout, 50_000)._replace(
        predict=lambda inputs: module(inputs)[:, -1:].detach()
    )
    results = (
        cell.task.replace(evaluated_on=(RegressionCondition(context=seen),))
        .evaluate(predictor, cell.layout)
        .tables["results"]
    )
    assert results["mse"] == pytest.approx([dim * (dim + 1) / (seen + dim + 1)], abs=3 * results["mse_se"][0])


def test_with_joint_tokens_a_shorter_context_hides_the_querys_label(tmp_path, no_figures):
    run = train(tiny(model="gru", joint_tokens=True, spectrum="power:1", seeds=3, steps=2), tmp_path, "reference")
    table = run.evaluate(tasks="pool", context="1,3", baselines=["least_squares"], backend="reference").query(
        "seed == 1"
    )
    prompts, model = run.prompts(16, seed=1), run.model(seed=1)
    shorter = prompts.inputs[:, :2].clone()
    shorter[:, 1, 0] = 0
    errors = model(shorter)[:, -1, 0] - prompts.inputs[:, 1, 0], model(prompts.inputs)[:, -1, 0] - prompts.targets[:, 0]
    assert table["mse"].tolist() == pytest.approx([error.square().mean().item() for error in errors], rel=1e-4)
    (stored,) = run.table("positions").query("seed == 1").itertuples()
    assert (stored.position, stored.mse) == (3, pytest.approx(table["mse"].iloc[1], rel=1e-4))


@pytest.mark.filterwarnings("ignore:.*has no effect")
@pytest.mark.parametrize("backend", ["cpu", "reference", "plain"])
def test_sgd_matches_pytorchs_sgd(backend):
    settings = dict(optimiser="sgd", lr=0.05, clip=0.5, weight_decay=0.3, warmup=0, schedule="constant")
    (cell,) = tiny(**settings).cells
    assert {"beta1", "beta2", "eps"} <= set(cell.inactive)
    module = cell.model.module()
    module.load_state_dict(cell.model.views(cell.model.initial(0)))
    optimiser = torch.optim.SGD(module.parameters(), 0.05, weight_decay=0.3)
    for step in range(4):
        prompts = cell.task.draw(fasticl.Random(0, 2, range(step, step + 1), 5))
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(module(prompts.inputs)[:, prompts.read, 0], prompts.targets).backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.5)
        optimiser.step()
    stack = fresh_stack(choose(backend, None, cell), [cell])
    stack.advance(0, 2)
    stack.load([cell], [stack.state(0)], [stack.extra_state(0)])
    stack.advance(2, 4)
    torch.testing.assert_close(cell.model.views(stack.state(0).params), dict(module.state_dict()), rtol=1e-4, atol=1e-5)
