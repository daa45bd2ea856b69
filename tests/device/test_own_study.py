"""A researcher's own data, loss, penalty and optimiser train on the fake device as they do in a plain loop."""

import pytest
import torch

from tests.device.worker import as_the_gpu, assert_same_runs, assert_same_tables, in_worker, path_of, train_on_both
from tests.helpers import train
from tests.plain_loop import Sums
from tests.study import test_looking_inside, test_loss, test_optimiser
from tests.study.loop import assert_trained_as_in_own_loop, grid_of
from tests.study.parts import Counting, Huber, Momentum, Parity, Sparse

SHORT = dict(steps=4, batch=3, test_prompts=4)
slow = pytest.mark.slow


@pytest.mark.parametrize("backend", ["auto", "plain"])
@in_worker
def test_a_dataset_with_a_longer_test(backend, tmp_path):
    grid = grid_of(Parity, lr=[0.01, 0.02], **SHORT)
    run, _ = train_on_both(grid, tmp_path, backend)
    assert_trained_as_in_own_loop(run, grid.cells[1], {"lr": 0.02})


@pytest.mark.parametrize(
    ("name", "backend", "used"),
    [
        ("Huber", "auto", "reference"),
        ("Smoothed", "auto", "reference"),  # its class weights are a global on the CPU
        pytest.param("Smoothed", "plain", "plain", marks=slow),
        pytest.param("Annealed", "auto", "reference", marks=slow),
        pytest.param("Picked", "reference", "reference", marks=slow),
        pytest.param("ThroughNumpy", "auto", "plain", marks=slow),
        pytest.param("Huber", "triton", "triton", marks=slow),
    ],
)
@in_worker
def test_a_loss(name, backend, used, tmp_path):
    task = getattr(test_loss, name)
    model = dict(model="transformer", layers=1, width=8, heads=2) if backend == "triton" else {}
    grid = grid_of(task, **SHORT | model | (dict(steps=6) if name == "Annealed" else {}))
    run, _ = train_on_both(grid, tmp_path, backend)
    assert path_of(run)[0] == used
    assert_trained_as_in_own_loop(run, grid.cells[0], loss=task().loss)


@pytest.mark.parametrize("backend", ["auto", pytest.param("plain", marks=slow)])
@in_worker
def test_a_penalty_a_loss_and_an_optimiser_with_an_interruption(backend, tmp_path):
    grid = grid_of(Huber, model=Sparse, optimiser=Momentum, extra=[0, 1], evals=4, **SHORT)
    with as_the_gpu():
        run = test_optimiser.interrupted_and_resumed(grid, tmp_path / "device", backend)
    assert path_of(run) == ("plain" if backend == "plain" else "reference", "")
    assert_same_runs(run, train(grid, tmp_path / "cpu", "plain"))
    make = lambda module: Momentum(module.parameters(), extra=1)  # noqa: E731
    assert_trained_as_in_own_loop(run, grid.cells[1], {"extra": 1}, loss=Huber().loss, make_optimiser=make)


@slow
@in_worker
def test_an_optimiser_with_a_closure(tmp_path):
    grid = grid_of(Sums, optimiser=torch.optim.LBFGS, max_iter=2, lr=0.1, **SHORT)
    assert path_of(train_on_both(grid, tmp_path)[0])[0] == "plain"


@pytest.mark.parametrize("backend", ["auto", pytest.param("plain", marks=slow)])
@in_worker
def test_generating_and_looking_inside(backend, tmp_path):
    for task, probes in ((Counting, ["linear"]), (test_looking_inside.Patched, ["linear", "patch"])):
        ours, theirs = train_on_both(grid_of(task, seeds=3, **SHORT), tmp_path / task.__name__, backend)
        for options in ({}, *(dict(probe=probe, prompts=32, where={"seed": 1}) for probe in probes)):
            with as_the_gpu():
                table = ours.evaluate(backend=backend, **options)
            assert_same_tables(table, theirs.evaluate(backend="plain", **options))


@slow
@in_worker
def test_the_linear_probe_of_a_built_in_task(tmp_path):
    ours, theirs = train_on_both(grid_of("garg", dim=3, examples=4, **SHORT), tmp_path)
    with as_the_gpu():
        table = ours.evaluate(probe="linear", prompts=64)
    assert_same_tables(table, theirs.evaluate(backend="plain", probe="linear", prompts=64))
