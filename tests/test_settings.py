"""Parsing of settings and sweeps, the identity of a cell, presets, and settings that have no effect."""

import math

import numpy as np
import pytest
import torch

import fasticl
from fasticl.backends.choose import fresh_stack
from fasticl.backends.stack import Engine
from fasticl.errors import SettingsError
from fasticl.grid import machine
from fasticl.settings.catalog import ACTS_IF, SETTINGS
from tests.helpers import tiny


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [
        ("phi", "15:180:15", tuple(range(15, 181, 15))),
        ("phi", "10:50:15", (10, 25, 40)),
        ("phi", "30, 60°,30.0", (30, 60)),
        ("phi", np.array([30, 60]), (30, 60)),
        ("noise_var", "0.1:0.3:0.1", (0.1, 0.2, 0.3)),
        ("n", "4:2048", tuple(2**i for i in range(2, 12))),
        ("n", "3:20,inf", (3, 6, 12, math.inf)),
        ("n", [4, math.inf, "1e3"], (4, math.inf, 1000)),
        ("class_size", "7-9,4,5-5", ("7-9", 4, 5)),
        ("prefix", "on,OFF", (True, False)),
    ],
)
def test_a_sweep_is_parsed_into_its_values(name, given, expected):
    assert SETTINGS[name].values(given) == expected


def test_a_cells_identity_is_its_settings_however_they_are_written():
    def identity(**settings):
        return fasticl.Grid(preset="paper", **settings).cells[0].id

    assert identity(phi=90, n=16) == identity(num_tasks="16:32", phi="90.0", lr="0.0003")
    assert identity(phi=90, n=16) != identity(phi=90, n=16, seed=1)


def test_a_setting_that_a_model_lacks_does_not_multiply_its_cells():
    grid = fasticl.Grid(model="transformer,lstm", heads="1,2", preset="laptop")
    assert [(cell["model"], cell.get("heads")) for cell in grid] == [
        ("transformer", 1),
        ("transformer", 2),
        ("lstm", None),
    ]


def test_the_paper_preset_is_the_papers_model():
    (cell,) = fasticl.Grid(preset="paper")
    expected = dict(
        dim=10, examples=50, layers=10, width=128, heads=8, batch=128, steps=58_000, lr=3e-4, schedule="constant"
    )
    assert cell.items() >= expected.items()


@pytest.mark.parametrize(("given", "advice"), [("180:15:-15", "15:180:15"), ("160:10:x0.5", "10:160:x2")])
def test_the_advice_for_a_backwards_range_works(given, advice):
    with pytest.raises(SettingsError, match=f"Write {advice}\\."):
        tiny(phi=given)
    assert len(tiny(phi=advice)) > 4


@pytest.mark.parametrize(
    ("name", "given"),
    [("evals", "log:1"), ("evals", "log:"), ("snapshots", "log:1"), ("blocks", "attention+"), ("blocks", "gru++gru")],
)
def test_the_advice_for_a_malformed_value_names_it_and_works(name, given):
    model = "hybrid" if name == "blocks" else "transformer"
    with pytest.raises(SettingsError) as refusal:
        tiny(model=model, **{name: given})
    assert str(refusal.value).startswith(f"--{name} {given}: ")
    advice = str(refusal.value).split("as in ")[1].rstrip(".")
    assert tiny(model=model, **{name: advice}).cells[0][name] == advice


@pytest.mark.parametrize(
    ("line", "files"),
    [
        ("0::/a/b", {"a/cpu.max": "250000 100000", "a/b/cpu.max": "max 100000"}),
        (
            "4:cpu,cpuacct:/a/b",
            {"cpu,cpuacct/a/cpu.cfs_quota_us": "300000", "cpu,cpuacct/a/cpu.cfs_period_us": "100000"},
        ),
    ],
)
def test_a_nested_cgroup_quota_and_omp_num_threads_limit_the_cores(line, files, tmp_path, monkeypatch):
    for name, text in (files | {"own": line}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(machine.joblib, "cpu_count", lambda: 64)
    for requested, cores in (("", 3), ("2,1", 2), ("8", 3), ("0", 3)):
        monkeypatch.setenv("OMP_NUM_THREADS", requested)
        assert machine.cores() == cores


def test_one_value_is_one_cell_however_it_was_computed():
    spellings = "0.1:0.3:0.1", np.arange(0.1, 0.35, 0.1), np.float32([0.1, 0.2, 0.3]), torch.arange(1, 4) / 10
    assert len({cell.id for noise in spellings for cell in tiny(noise_var=noise).cells}) == 3


# For each setting that can be inactive: other settings under which it has no effect, and two of its values.
INACTIVE = {
    "decay": (dict(schedule="constant"), [0.2, 0.4]),
    "sparsity": (dict(task="garg", function="tree"), [1, 2]),
    "task_hidden": (dict(task="garg", function="linear"), [1, 2]),
    "tree_depth": (dict(task="garg", function="sparse"), [1, 3]),
    "disparity": (dict(task="hcg", sampling="opt-t"), [1, 99]),
    "named_blanks": (dict(task="hcg", prefix=False), [True, False]),
    "prefix_weight": (dict(task="hcg", loss_on="context"), [0.1, 1]),
    "embed_dropout": ({}, [True, False]),
    "test_dropout": ({}, [True, False]),
    "activation": (dict(mlp_ratio=0), ["relu", "swiglu"]),
    "first_head": (dict(positions="none"), ["random", "previous"]),
    "readout_std": (dict(read_out="torch"), [0.05, 0.5]),
    "embed_std": (dict(positions="rope"), [0.05, 0.5]),
    **dict.fromkeys(["beta1", "beta2", "eps"], (dict(optimiser="sgd"), [0.1, 0.5])),
    "separate_y": (dict(task="raventos", joint_tokens=True), [True, False]),
    "curriculum": (dict(task="garg", train_prompts=7), [0, 1]),
    "queries": (dict(task="hcg", train_prompts=7), [1, 5]),
    **dict.fromkeys(["heads", "mlp_ratio", "conv", "state", "expand"], (dict(model="hybrid", blocks="gru"), [1, 2])),
}


@pytest.mark.parametrize("name", ACTS_IF)
def test_an_inactive_setting_adds_no_cell_and_does_not_change_training(name):
    others, values = INACTIVE[name]
    with pytest.warns(UserWarning, match="has no effect"):
        (cell,) = tiny(steps=3, layers=1, **others, **{name: values}).cells
    stacks = [fresh_stack(Engine("reference"), [cell.replace(**{name: value})]) for value in values]
    assert torch.equal(*(stack.advance(0, 3) for stack in stacks))
    assert torch.equal(*(stack.state(0).params for stack in stacks))


def test_a_setting_multiplies_only_the_cells_in_which_it_has_an_effect():
    assert len(tiny(schedule="constant,linear", decay="0.2,0.4")) == 3
    assert len(tiny("mqar", positions="rope", embed_std="0.05,0.5")) == 2


@pytest.mark.parametrize(
    ("name", "values", "kept"),
    [("band_step", "45,15", 15), ("test_prompts", "8,16", 16), ("evals", "1,log:3", "log:3")],
)
def test_a_sweep_of_an_evaluation_setting_trains_each_model_once(name, values, kept):
    with pytest.warns(UserWarning, match="trained once"):
        assert [cell[name] for cell in tiny(**{name: values})] == [kept]
