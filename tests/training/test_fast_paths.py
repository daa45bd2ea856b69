"""A fast path runs only the settings that it declares, and every setting reaches every backend."""

import dataclasses
import re
from functools import cache

import pytest
import torch

from fasticl.backends import fast_path
from fasticl.backends.choose import BACKENDS, by_shape, choose, fresh_stack
from fasticl.backends.cpu import cpu_stack
from fasticl.backends.gpu import fused_models, triton_stack
from fasticl.optimisers.base import Optimiser
from fasticl.settings import catalog
from tests.helpers import ROOT, TRITON, tiny

FAST = ["cpu", "triton"]
SHORT = dict(layers=1, steps=3, batch=2, warmup=0, lr=0.02, eps=1e-5, decay=1, clip=0)
TABLES = {
    "cpu": dict(model=cpu_stack.MODELS, task=cpu_stack.TASKS, optimiser=cpu_stack.OPTIMISERS),
    "triton": dict(model=fused_models.MODELS, task=triton_stack.TASKS, optimiser=triton_stack.OPTIMISERS),
}
# For each fast path, a setting that it implements and a value away from the default.
NON_DEFAULT = {
    "transformer": dict(dropout=0.3),
    "mamba": dict(block="bare"),
    "lstm": dict(width=3),
    "gru": dict(width=3),
    "cap": dict(noise_var=0.5),
    "hcg": dict(loss_on="labels"),
    "adamw": dict(weight_decay=5),
    "muon": dict(beta1=0.5),
    "sgd": dict(weight_decay=5),
}


def cell_of(**settings):
    (cell,) = tiny(**SHORT | settings).cells
    return cell


class Trap:
    def __call__(self, *_, **__):
        pytest.fail("the fast path was taken")

    __getattr__ = __call__


def losses(backend, cell):
    engine = choose(backend, "fp32", cell)
    return fresh_stack(dataclasses.replace(engine, compiled=False), [cell]).advance(0, 3)[0]


@pytest.mark.parametrize(
    ("backend", "role", "name"),
    [
        pytest.param(backend, role, name, marks=[pytest.mark.triton] if backend == "triton" else [])
        for backend in FAST
        for role, table in TABLES[backend].items()
        for name in table
    ],
)
def test_a_setting_that_a_fast_path_does_not_declare_takes_the_general_path(backend, role, name, monkeypatch):
    cell, (setting,), path = (
        cell_of(**{role: name}, **NON_DEFAULT[name]),
        NON_DEFAULT[name],
        TABLES[backend][role][name],
    )
    monkeypatch.setattr(path, "code", Trap())
    with pytest.raises(pytest.fail.Exception):
        losses(backend, cell)

    monkeypatch.setattr(path, "settings", path.settings - {setting})
    monkeypatch.setitem(path.choices, setting, ())
    torch.testing.assert_close(losses(backend, cell), losses("reference", cell), rtol=2e-4, atol=0)
    assert (f"--{setting}" in (BACKENDS[backend].why_no_fast_path(cell) or "")) == (role == "model")


@pytest.mark.parametrize("backend", FAST)
def test_a_new_training_setting_keeps_a_cell_off_the_fused_model(backend, monkeypatch):
    monkeypatch.setattr(fast_path, "_IN_THE_STEP", ["batch"])
    assert "do not implement --batch 2" in BACKENDS[backend].why_no_fast_path(cell_of())


def test_cells_on_different_paths_never_share_a_stack():
    assert [len(group) for group in by_shape(tiny(pole_only="off,on", seeds=2).cells)] == [2, 2]


@pytest.mark.triton
def test_the_triton_fast_path_does_not_depend_on_a_cpp_kernel(monkeypatch):
    monkeypatch.delitem(cpu_stack.MODELS, "transformer")
    assert BACKENDS["cpu"].why_no_fast_path(cell_of())
    assert not choose("triton", None, cell_of()).fallback


@dataclasses.dataclass
class SignDescent(Optimiser):
    def update(self, state, grads, lr, step):
        state.params.sub_(lr * grads / (grads.abs() + 1e-4))
        return grads.norm(dim=1, keepdim=True)


@pytest.mark.parametrize("backend", ["cpu", TRITON])
def test_a_new_optimiser_is_never_run_as_adamw(backend, monkeypatch):
    monkeypatch.setattr("fasticl.optimisers.base.SignDescent", SignDescent, raising=False)
    monkeypatch.setitem(catalog.OPTIMISERS, "sign", "fasticl.optimisers.base:SignDescent")
    choices = dataclasses.replace(catalog.SETTINGS["optimiser"], choices=("adamw", "sign"))
    monkeypatch.setitem(catalog.SETTINGS, "optimiser", choices)
    monkeypatch.setattr(catalog, "TRAINING", [catalog.SETTINGS[setting.name] for setting in catalog.TRAINING])
    expected = losses("reference", cell_of(optimiser="sign"))
    assert not torch.allclose(expected, losses("reference", cell_of()), rtol=1e-2)
    torch.testing.assert_close(losses(backend, cell_of(optimiser="sign")), expected, rtol=2e-4, atol=0)


def test_the_cpu_kernel_takes_the_step_that_an_optimisers_row_names(monkeypatch):
    expected = losses("cpu", cell_of(optimiser="sgd"))
    assert not torch.equal(losses("cpu", cell_of(optimiser="adamw")), expected)
    monkeypatch.setitem(cpu_stack.OPTIMISERS, "adamw", cpu_stack.OPTIMISERS["sgd"])
    assert torch.equal(losses("cpu", cell_of(optimiser="adamw")), expected)


def test_an_unsupported_value_of_an_integer_setting_takes_the_general_path():
    assert all("--mlp-ratio 0" in BACKENDS[backend].why_no_fast_path(cell_of(mlp_ratio=0)) for backend in FAST)


# Each pair has base settings, and changed values for the settings that affect training under that base.
CHANGES = [
    (dict(), dict(phi=20, n=2, dim=2, examples=3, noise_var=1, pole_only=True)),
    (dict(), dict(layers=2, width=4, heads=1, mlp_ratio=1, dropout=0.4, qkv_bias=False)),
    (dict(), dict(init="fixed", init_scale=0.1, embed_std=1, readout_std=1)),
    (dict(), dict(seed=1, steps=30, batch=3, optimiser="muon", lr=0.1, warmup=3, schedule="constant", decay=0.1)),
    (dict(), dict(beta1=0.1, beta2=0.1, eps=0.1, weight_decay=10, clip=1e-4)),
    (dict(model="mamba"), dict(state=1, conv=2, expand=1, block="bare")),
    (dict(), dict(activation="gelu", scale_residuals=True, first_head="random", read_in="torch", read_out="torch")),
    (dict(), dict(positions="rope", norm="rms", attention="linear")),
    (dict(dropout=0.4), dict(embed_dropout=False)),
    (dict(model="gru"), dict(direct_input=True)),
    (dict(), dict(joint_tokens=True, spectrum="power:2", train_prompts=3)),
    (dict(model="hybrid", width=4, blocks="attention"), dict(blocks="gru")),
    (dict(model="linear-attention", init_scale=0.5), dict(rank=1)),
    (dict(task="raventos"), dict(separate_y=True)),
    (dict(task="hcg"), dict(named_blanks=True, test_share=0.8, loss_on="unindexed", read_in="torch")),
    (dict(task="hcg", batch=4), dict(queries=2, prefix_weight=0.1, local_layers=1)),
    (dict(task="mqar", vocab=12, pairs=2, length=12), dict(vocab=14, pairs=1, length=10)),
    (dict(task="markov", length=4), dict(states=2)),
    (dict(task="bursty", n=5), dict(labels=3, burst=1, scatter=2, zipf=2)),
    (dict(task="cap-mlp"), dict(spheres=2)),
    (dict(task="garg", curriculum=0), dict(function="relu", curriculum=1)),
    (dict(task="garg", curriculum=0, function="sparse"), dict(sparsity=1)),
    (dict(task="garg", curriculum=0, function="relu"), dict(task_hidden=2)),
    (dict(task="garg", curriculum=0, function="tree"), dict(tree_depth=1)),
    (dict(task="hcg", rows=0), dict(inputs=4, class_size=1, rows=3, test_sizes="1-3", id_pool=4, train_classes=1)),
    (dict(task="hcg", rows=0), dict(test_classes=1, sampling="opt-t", disparity=99, prefix=False, loss_on="index")),
]
EVALUATION_ONLY = {"ood_pool", "band_step", "test_dropout", "test_prompts", "evals", "snapshots"}


def test_the_table_of_changes_covers_every_setting():
    assert {name for _, changes in CHANGES for name in changes} | EVALUATION_ONLY == set(catalog.SETTINGS)


@cache
def losses_with(backend, *settings):
    return losses(backend, cell_of(**dict(settings)))


@pytest.mark.slow
@pytest.mark.parametrize("backend", FAST)
@pytest.mark.parametrize(
    ("base", "name", "value"),
    [pytest.param(base, name, value, id=name) for base, changes in CHANGES for name, value in changes.items()],
)
def test_each_setting_changes_the_losses_as_it_does_on_reference(backend, base, name, value):
    ours, theirs = (
        losses_with(which, *(base | {name: value}).items()) - losses_with(which, *base.items())
        for which in (backend, "reference")
    )
    assert theirs.norm() > 1e-5 * losses_with("reference", *base.items()).norm()  # a hundred times fp32's rounding
    assert (ours - theirs).norm() < 0.05 * theirs.norm()


def test_the_trainer_names_no_task_model_or_axis():
    names = [*catalog.TASKS, *catalog.MODELS, *(s.name for s in catalog.REGRESSION + catalog.GUIDANCE + catalog.MODEL)]
    pattern = "|".join(rf"[\"']{name}[\"']|--{name}\b" for name in names) + r"|\b(cap|hcg|phi)(\b|_)"
    files = [*(ROOT / "fasticl/training").glob("*.py"), ROOT / "fasticl/backends/stack.py"]
    assert [path.name for path in files if re.search(pattern, path.read_text())] == []
