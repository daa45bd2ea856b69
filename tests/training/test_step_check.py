"""The comparison of a compiled or captured step with the eager step: what it catches, and what it lets through."""

import dataclasses
from unittest import mock

import pytest
import torch

import fasticl
from fasticl.backends import cuda_graph
from fasticl.backends.choose import fresh_stack, make_stack
from fasticl.backends.reference import ReferenceStack
from fasticl.backends.stack import Engine, Logger, initial_state
from fasticl.backends.step_check import StepCheck, WrongStepError
from tests.helpers import Listener, assert_same_cells, tiny, train

pytestmark = [
    pytest.mark.filterwarnings("ignore:--beta"),  # SGD has no betas
    pytest.mark.skipif(torch.cuda.is_available(), reason="test_gpu.py covers this on a GPU"),
]
SMALL = dict(layers=1, steps=6, seeds=3, train_prompts=20, batch=3, test_prompts=2)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def in_precision(monkeypatch, precision):
    """Makes `reference` run its model under autocast, as the general path of `triton` does in bf16."""
    forward, autocast = ReferenceStack._general_forward, torch.autocast("cpu", None, precision == "bf16", False)
    monkeypatch.setattr(ReferenceStack, "_general_forward", lambda stack: autocast(forward(stack)))


def checked(grid, precision="fp32"):
    stack = fresh_stack(Engine("reference"), grid.cells)
    stack._prepare(range(stack.block))
    return stack, StepCheck(lambda: stack.step(stack.buffers), stack.buffers, stack.model, precision, Logger())


# Each fault takes the right step and its buffers, and takes a wrong step.
def loss_of_the_new_weights(step, buffers):
    """Inductor has really done this."""
    step(buffers)
    state = type(buffers.state)(*(buffer.clone() for buffer in buffers.state))
    buffers.losses.zero_()
    step(buffers._replace(state=state, step=buffers.step - 1))


def counter_stands_still(step, buffers):
    step(buffers._replace(step=buffers.step.clone()))


def always_reads_step_0(step, buffers):
    step(buffers._replace(step=torch.zeros_like(buffers.step)))
    buffers.step.add_(1)


def first_models_prompts(step, buffers):
    step(buffers._replace(data=[data[:, :1].expand_as(data) for data in buffers.data]))


def first_models_learning_rate(step, buffers):
    step(buffers._replace(learning_rates=buffers.learning_rates[:, :1].expand_as(buffers.learning_rates)))


def without(setting):
    return lambda step, buffers: step(
        buffers._replace(settings=buffers.settings | {setting: 0 * buffers.settings[setting]})
    )


def second_moment_is_not_written(step, buffers):
    step(buffers._replace(state=buffers.state._replace(exp_avg_sq=buffers.state.exp_avg_sq.clone())))


def last_model_is_not_updated(step, buffers):
    before = buffers.state.params[-1].clone()
    step(buffers)
    buffers.state.params[-1] = before


def one_nan(step, buffers):
    step(buffers)
    if buffers.step == 2:
        buffers.state.params[1, 40] = torch.nan


FAULTS = {
    "loss": (loss_of_the_new_weights, "in the loss"),
    "counter": (counter_stands_still, "step counter at 0, not 1"),
    "stale step": (always_reads_step_0, "in the loss"),
    "prompts": (first_models_prompts, "in the loss"),
    "learning rate": (first_models_learning_rate, "in the update"),
    "decay": (without("weight_decay"), "in the update"),
    "clipping": (without("clip"), "in the first moment"),
    "moment": (second_moment_is_not_written, "in the second moment"),
    "last model": (last_model_is_not_updated, "in the update"),
    "nan": (one_nan, "in the update"),
}


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("optimiser", ["adamw", "muon"])
def test_each_kind_of_wrong_step_is_caught_although_the_cells_settings_would_hide_it(optimiser, precision, monkeypatch):
    in_precision(monkeypatch, precision)
    stack, check = checked(tiny(**SMALL, optimiser=optimiser, lr=1e-9, weight_decay=0, clip=0), precision)
    check.verify(lambda: stack.step(stack.buffers), "the step")
    for name, (fault, message) in FAULTS.items():
        with pytest.raises(WrongStepError, match=message):
            check.verify(lambda fault=fault: fault(stack.step, stack.buffers), "the step")
            pytest.fail(f"{name} was not caught")


@pytest.mark.parametrize(
    ("optimiser", "precision", "factor"), [("adamw", "fp32", 1.02), ("sgd", "fp32", 1.02), slow("muon", "bf16", 0)]
)
def test_one_models_wrong_gradient_of_any_one_parameter_is_caught(optimiser, precision, factor, monkeypatch):
    in_precision(monkeypatch, precision)
    stack, check = checked(tiny(**SMALL, optimiser=optimiser, readout_std=0), precision)  # this blocks all gradients
    forward = stack._forward
    for parameter in stack.model.parameters:
        scale = torch.ones_like(stack.buffers.state.params)
        stack.model.views(scale)[parameter.name][1] = factor

        def faulty(flat, *rest, scale=scale):
            flat.register_hook(scale.mul)
            return forward(flat, *rest)

        stack._forward = faulty
        with pytest.raises(WrongStepError):
            check.verify(lambda: stack.step(stack.buffers), "the step")
            pytest.fail(f"{parameter.name} was not caught")


def test_a_diverged_model_is_left_out_and_a_stack_of_them_is_not_trusted():
    stack = fresh_stack(Engine("reference"), tiny(**SMALL).cells)

    def verify():
        check = StepCheck(lambda: stack.step(stack.buffers), stack.buffers, stack.model, "fp32", Logger())
        check.verify(lambda: stack.step(stack.buffers), "the step")
        return check

    stack.buffers.data[0][:, 0] = torch.inf
    with pytest.raises(WrongStepError, match="in the update"):
        verify().verify(lambda: last_model_is_not_updated(stack.step, stack.buffers), "the step")
    stack.buffers.data[0].fill_(torch.inf)
    with pytest.raises(WrongStepError, match="cannot be checked"):
        verify()


def compile_as(monkeypatch, fault):
    monkeypatch.setattr(cuda_graph, "_compiled", lambda step, _: lambda buffers: fault(step, buffers))


def right(step, buffers):
    step(buffers)


def test_the_check_works_from_diverged_weights_and_leaves_the_state_as_it_was(monkeypatch):
    cells, stacks = tiny(**SMALL).cells, []
    states = [initial_state(cell.model, cell["seed"]) for cell in cells]
    states = [state._replace(exp_avg=state.params / 7, exp_avg_sq=state.params.square()) for state in states]
    compile_as(monkeypatch, right)
    generator_state = torch.get_rng_state()
    for compiled in (True, False):
        stacks.append(make_stack(Engine("reference", compiled=compiled), cells[0], 4))
        stacks[-1].load(cells, states)
    assert stacks[0]._take_step is not None and torch.equal(torch.get_rng_state(), generator_state)
    torch.testing.assert_close(*((stack.advance(2, 5), stack.state(2)) for stack in stacks), rtol=0, atol=0)

    for fault in (right, last_model_is_not_updated):
        compile_as(monkeypatch, fault)
        stack = make_stack(Engine("reference", compiled=True), cells[0], 3)
        stack.load(cells, [state._replace(params=state.params * torch.nan) for state in states])
        assert (stack._take_step is not None) == (fault is right)


@pytest.fixture
def graphs(monkeypatch):
    """Mocks CUDA graphs. Each capture takes the next fault from the returned list, and its replays have that fault."""
    faults, prepare = [], cuda_graph.prepare

    def captured(step, buffers):
        fault = faults.pop(0)
        return mock.Mock(replay=lambda: fault(step, buffers))

    monkeypatch.setattr(cuda_graph, "_captured", captured)
    monkeypatch.setattr(
        cuda_graph,
        "prepare",
        lambda step, buffers, _, *rest: prepare(step, buffers, Engine("reference", "cuda"), *rest),
    )
    monkeypatch.setattr(
        "fasticl.training.local.make_stack",
        lambda engine, *rest: make_stack(dataclasses.replace(engine, compiled=True), *rest),
    )
    return faults


def stale_after_one_replay():
    """Returns a fault that keeps reading the step counter's first value."""
    first = []

    def fault(step, buffers):
        first.append(buffers.step.clone())
        step(buffers._replace(step=first[0].clone()))
        buffers.step.add_(1)

    return fault


@pytest.fixture(scope="module")
def eager_run(tmp_path_factory):
    return train(tiny(**SMALL), tmp_path_factory.mktemp("eager") / "run", "reference", workers=1)


@pytest.mark.parametrize(
    ("compiled", "replays", "lost"),
    [
        (right, [right], []),
        (loss_of_the_new_weights, [right], ["torch.compile: the compiled"]),
        (right, [stale_after_one_replay(), right], ["torch.compile: the captured"]),
        (first_models_prompts, [counter_stands_still], ["torch.compile: the compiled", "a CUDA graph: the captured"]),
        (right, [one_nan, last_model_is_not_updated], ["torch.compile: the captured", "a CUDA graph: the captured"]),
    ],
)
def test_a_run_falls_back_from_wrong_steps_says_so_and_gives_the_eager_numbers(
    compiled, replays, lost, graphs, eager_run, monkeypatch, tmp_path, capsys
):
    compile_as(monkeypatch, compiled)
    graphs.extend(replays)
    run = fasticl.train(tiny(**SMALL), tmp_path, backend="reference", workers=1, draw=False)
    prefix = "Continuing more slowly, without "
    lines = [line.removeprefix(prefix) for line in capsys.readouterr().err.splitlines() if line.startswith(prefix)]
    assert [line.split(" step ")[0] for line in lines] == lost
    assert not graphs
    assert_same_cells(run, eager_run)


def test_every_part_of_the_check_reports_its_progress(monkeypatch):
    logger, labels = Listener(), []
    logger.track = lambda items, total, what: labels.append(what) or items
    compile_as(monkeypatch, right)
    fresh_stack(Engine("reference", compiled=True), tiny(**SMALL).cells, logger)
    assert len(labels) == 3 and labels[-1] == "Checking the compiled step"


@pytest.mark.slow
def test_inductors_own_step_passes_in_bf16(monkeypatch):
    """Inductor rounds less often than the eager step. test_triton_step.py checks that its fp32 steps pass."""
    in_precision(monkeypatch, "bf16")
    engine, logger = Engine("reference", precision="bf16", compiled=True), Listener()
    stack = fresh_stack(engine, tiny(**SMALL | dict(seeds=100), optimiser="muon").cells, logger)
    assert logger.said == ["Compiling the training step."] and stack._take_step is not None
