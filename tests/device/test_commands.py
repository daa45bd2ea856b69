"""Whole commands give the same results on the fake device as on the CPU, for the built-in tasks and models."""

import pytest
import torch

from fasticl.backends.stack import Stack
from fasticl.settings import catalog
from fasticl.tasks.scoring import MetricAccumulator
from fasticl.training.cell_progress import CellProgress
from tests.device.worker import (
    as_the_gpu,
    assert_same_runs,
    assert_same_tables,
    in_worker,
    path_of,
    train_on_both,
)
from tests.helpers import ROOT, checkpoints, stop_after, tiny, train

SHORT = dict(steps=3, warmup=1, batch=2, test_prompts=4, eps=1e-4)
SMALL_TASKS = {"mqar": dict(vocab=16, pairs=2, length=10), "markov": dict(length=6, n=3), "bursty": dict(n=5)}
MY_CAP, MY_MODEL = f"{ROOT}/docs/examples/my_cap.py:MyCap", f"{ROOT}/docs/examples/my_models.py:Transformer"
slow = pytest.mark.slow


def short(task="cap", model="transformer", **settings):
    sizes = dict(layers=1, examples=3) if task == MY_CAP else dict(layers=1)
    sizes |= dict(width=8) if model == MY_MODEL else {}
    sizes |= dict(band_step=175) if task.startswith("cap") else {}  # for fewer evaluation conditions
    return tiny(task, model, **SHORT | sizes | SMALL_TASKS.get(task, {}) | settings)


@slow
@pytest.mark.parametrize("task", catalog.TASKS)
@in_worker
def test_a_built_in_task_trains_as_on_the_cpu(task, tmp_path):
    seeds = 3 if task in ("garg", "markov") else 1  # three seeds are evaluated under vmap
    assert path_of(train_on_both(short(task, seeds=seeds), tmp_path)[0]) == ("reference", "")


@slow
@pytest.mark.parametrize("model", catalog.MODELS)
@in_worker
def test_a_built_in_model_trains_as_on_the_cpu(model, tmp_path):
    sizes = {"linear-attention": {}, "hybrid": dict(layers=2, width=8)}.get(model, dict(width=8))
    grid = short("garg", model, **sizes)
    ours, theirs = train_on_both(grid, tmp_path, "reference")
    assert path_of(ours) == ("reference", "")
    with as_the_gpu():
        assert_same_runs(train(grid, tmp_path / "plain", "plain"), theirs)


@slow
@pytest.mark.parametrize("backend", ["auto", "plain"])
@pytest.mark.parametrize(
    "settings", [dict(optimiser="muon", dropout=0.2, positions="rope"), dict(optimiser="sgd", train_prompts=5)], ids=str
)
@in_worker
def test_other_optimisers_dropout_and_a_training_set_work_as_on_the_cpu(settings, backend, tmp_path):
    train_on_both(short("garg", **settings), tmp_path, backend)


@slow
@pytest.mark.parametrize(
    ("task", "model"), [("cap", "mamba"), ("hcg", "transformer"), (MY_CAP, MY_MODEL)], ids=["cap", "hcg", "custom"]
)
@in_worker
def test_the_triton_backend_trains_as_the_cpu_does(task, model, tmp_path):
    settings = {"cap": dict(examples=2, width=2, state=2), "hcg": dict(examples=2, rows=2, heads=1)}.get(task, {})
    run, _ = train_on_both(short(task, model, steps=2, batch=1, test_prompts=2, **settings), tmp_path, "triton")
    assert path_of(run) == ("triton", "")


@pytest.mark.parametrize(
    ("task", "model", "backend"),
    [
        pytest.param("garg", "transformer", "reference", id="built-in"),
        pytest.param(MY_CAP, MY_MODEL, "auto", id="custom", marks=slow),
        pytest.param(MY_CAP, MY_MODEL, "plain", id="custom-plain", marks=slow),
    ],
)
@in_worker
def test_resuming_evaluating_and_warm_starting_work_as_on_the_cpu(task, model, backend, tmp_path):
    def commands(run, backend, name):
        requests = dict(step="all"), dict(probe="heads"), dict(ablate="none,L0H1")
        requests += (dict(set={"examples": [2]}),) if model == "transformer" else ()
        tables = [run.evaluate(backend=backend, **options) for options in requests]
        return tables, train(run.continued(keep_optimiser=True, steps=2), tmp_path / f"further-{name}", backend)

    grid = short(task, model, steps=4, evals=2, snapshots=2)
    theirs = train(grid, tmp_path / "cpu", "plain", keep_optimiser=True)
    with as_the_gpu() as patch:
        with patch.context() as interruption, pytest.raises(KeyboardInterrupt):
            stop_after(interruption, CellProgress, "record_losses", 1)
            train(grid, tmp_path / "device", backend)
        assert checkpoints(tmp_path / "device") == [2]
        ours = train(grid, tmp_path / "device", backend, keep_optimiser=True)
        our_tables, our_further = commands(ours, backend, "device")
        module, inputs = ours.model(), ours.prompts(2).inputs
    assert_same_runs(ours, theirs)
    their_tables, their_further = commands(theirs, "plain", "cpu")
    assert_same_runs(our_further, their_further)
    for pair in zip(our_tables, their_tables):
        assert_same_tables(*pair)
    torch.testing.assert_close(module(inputs), theirs.model()(inputs), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("backend", ["auto", "plain"])
@in_worker
def test_a_fault_in_evaluation_on_the_device_shows_before_the_first_step(backend, tmp_path):
    def add(self, metrics, mask, add=MetricAccumulator.add):
        add(self, {name: values + torch.zeros(1) for name, values in metrics.items()}, mask)

    grid, steps = short("garg"), []
    with as_the_gpu() as patch:
        patch.setattr(MetricAccumulator, "add", add)
        patch.setattr(Stack, "advance", lambda *call, advance=Stack.advance: steps.append(call) or advance(*call))
        with pytest.raises(RuntimeError, match="same device"):
            train(grid, tmp_path, backend)
    assert not steps
