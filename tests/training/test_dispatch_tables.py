"""A backend runs the code of a new row in its dispatch tables, and never another row's for a name without one."""

import dataclasses
import re

import pytest
import torch

from fasticl.backends import evaluation_samplers
from fasticl.backends.choose import by_shape, fresh_stack
from fasticl.backends.cpu import cpu_stack
from fasticl.backends.fast_path import FastPath
from fasticl.backends.gpu import fused_models, triton_stack
from fasticl.backends.gpu.samplers import TrainingSampler
from fasticl.backends.stack import Engine, Logger, Samplers
from fasticl.backends.stacked_evaluation import draw_together, evaluation_key, has_sampler
from fasticl.errors import SettingsError
from fasticl.optimisers import plain
from fasticl.optimisers.sgd import Sgd
from fasticl.settings import catalog
from fasticl.tasks.evaluation import Chunk
from fasticl.tasks.random import Random
from tests.helpers import ROOT, TRITON, tiny

pytestmark = pytest.mark.filterwarnings("ignore:--beta. has no effect")
SHORT = dict(layers=1, steps=3, batch=2, warmup=0, lr=0.02)


class RowRanError(Exception):
    """Raised by the code of a new row, to show that it was called."""


def new_code(*_):
    raise RowRanError


class NewOptimiser(Sgd):
    update = new_code


def row(code):
    """Return a row that implements every setting at every value."""
    choices = {name: setting.choices for name, setting in catalog.SETTINGS.items() if setting.kind == "choice"}
    return FastPath(code, " ".join(catalog.SETTINGS), **choices)


def cells(**settings):
    return tiny(**SHORT | settings).cells


def train(backend, **settings):
    stack = fresh_stack(Engine(backend), cells(**settings))
    stack.advance(0, 3)
    return stack.state(0).params


@pytest.fixture
def new_optimiser(monkeypatch):
    """Add the name "new" to the catalog, as SGD, with no row in any table."""
    monkeypatch.setitem(catalog.OPTIMISERS, "new", catalog.OPTIMISERS["sgd"])
    setting = dataclasses.replace(catalog.SETTINGS["optimiser"], choices=tuple(catalog.OPTIMISERS))
    monkeypatch.setitem(catalog.SETTINGS, "optimiser", setting)
    monkeypatch.setattr(catalog, "TRAINING", [catalog.SETTINGS[setting.name] for setting in catalog.TRAINING])


NEW_NAMES = dict(model="deltanet", task="raventos", optimiser="new")
NEW_ROWS = {
    "cpu": dict(
        model=(cpu_stack.MODELS, new_code),
        task=(cpu_stack.TASKS, new_code),
        optimiser=(cpu_stack.OPTIMISERS, new_code),
    ),
    "triton": dict(
        model=(fused_models.MODELS, fused_models.Body(new_code, lambda _: None)),
        task=(triton_stack.TASKS, TrainingSampler(new_code, lambda _: ())),
        optimiser=(triton_stack.OPTIMISERS, NewOptimiser),
    ),
}


@pytest.mark.usefixtures("new_optimiser")
@pytest.mark.parametrize("role", NEW_NAMES)
@pytest.mark.parametrize("backend", ["cpu", TRITON])
def test_training_runs_the_code_of_a_new_row(backend, role, monkeypatch):
    table, code = NEW_ROWS[backend][role]
    monkeypatch.setitem(table, NEW_NAMES[role], row(code))
    with pytest.raises(RowRanError):
        train(backend, **{role: NEW_NAMES[role]})


@pytest.mark.usefixtures("new_optimiser")
def test_the_cpu_kernel_takes_its_optimiser_settings_from_the_row(monkeypatch):
    def sgd_with_strong_decay(cell):
        return cpu_stack.KernelOptimiser(
            cpu_stack.Hyper(weight_decay=5, clip=cell["clip"], rule=cpu_stack.Rule.SGD), []
        )

    monkeypatch.setitem(cpu_stack.OPTIMISERS, "new", row(sgd_with_strong_decay))
    assert torch.equal(train("cpu", optimiser="new"), train("cpu", optimiser="sgd", weight_decay=5))


@pytest.mark.usefixtures("new_optimiser")
def test_the_plain_loop_refuses_an_optimiser_without_a_row():
    with pytest.raises(SettingsError, match="does not implement --optimiser new"):
        train("plain", optimiser="new")


@pytest.mark.usefixtures("new_optimiser")
def test_the_plain_loop_runs_the_optimiser_of_a_new_row(monkeypatch):
    monkeypatch.setitem(plain.OPTIMISERS, "new", plain.PlainRule(new_code, has_state=False))
    with pytest.raises(RowRanError):
        train("plain", optimiser="new")


def test_autotuning_runs_the_code_of_the_models_row(monkeypatch):
    monkeypatch.setitem(fused_models.MODELS, "gru", row(fused_models.Body(new_code, lambda _: None)))
    with pytest.raises(RowRanError):
        fused_models.one_layer_step(cells(model="gru")[0], Engine("triton"), models=1)()


@pytest.mark.triton
@pytest.mark.parametrize("is_tuned", [False, True])
def test_a_models_row_decides_whether_it_is_tuned(is_tuned, monkeypatch):
    tuned = []
    monkeypatch.setattr("fasticl_kernels.gpu.autotune.tune", lambda *arguments: tuned.append(arguments))
    monkeypatch.setitem(fused_models.MODELS, "gru", row(fused_models.Body(new_code, lambda _: None, is_tuned)))
    fused_models.tune(cells(model="gru", width=64)[0], Engine("triton", "cuda"), Logger())
    assert bool(tuned) == is_tuned


def test_a_gpu_samplers_row_decides_which_cells_share_a_stack(monkeypatch):
    grid = cells(task="raventos", n="2,4", seeds=2)
    monkeypatch.setitem(triton_stack.TASKS, "raventos", row(TrainingSampler(new_code, lambda _: ())))
    assert [len(group) for group in by_shape(grid)] == [4]
    monkeypatch.setitem(triton_stack.TASKS, "raventos", row(TrainingSampler(new_code, lambda cell: cell["n"])))
    assert [len(group) for group in by_shape(grid)] == [2, 2]


def test_evaluation_runs_the_sampler_of_a_new_row(monkeypatch):
    first, second = cells(task="raventos", n="2,4")
    assert evaluation_key(first.task) != evaluation_key(second.task)

    sampler = evaluation_samplers.EvaluationSampler(new_code, lambda task: task.dim)
    monkeypatch.setitem(evaluation_samplers.TASKS, type(first.task), row(sampler))
    assert evaluation_key(first.task) == evaluation_key(second.task)
    with pytest.raises(RowRanError):
        draw_together([first, second], None, Chunk(Random, 0, 0, 2, torch.device("cpu")), Samplers.DEFINITIONS)


@pytest.mark.parametrize(("task", "name", "value"), [("cap", "noise_var", 0.5), ("hcg", "named_blanks", True)])
def test_an_evaluation_sampler_is_used_only_for_the_settings_that_it_declares(task, name, value, monkeypatch):
    (cell,) = cells(task=task, **{name: value})
    assert has_sampler(cell.task)
    path = evaluation_samplers.TASKS[type(cell.task)]
    monkeypatch.setattr(path, "settings", path.settings - {name})
    assert not has_sampler(cell.task)


def test_a_subclass_of_a_task_does_not_inherit_its_evaluation_sampler():
    (cell,) = cells()
    assert not has_sampler(type("Subclass", (type(cell.task),), {})(**cell.task_arguments))


def test_only_the_sampler_modules_of_the_backends_name_a_task():
    files = [path for path in (ROOT / "fasticl/backends").rglob("*.py") if not path.stem.endswith("samplers")]
    assert [path.name for path in files if re.search(r"(\b|_)(cap|hcg)(\b|_)", path.read_text())] == []
