"""Settings that train the same model are merged into one cell, and distinct cells train different models."""

import itertools
import warnings

import pytest
import torch
from torch import nn

import fasticl
from fasticl import estimate
from fasticl.backends.choose import fresh_stack
from fasticl.backends.stack import Engine
from fasticl.errors import SettingsError
from fasticl.results.describe import describe_models
from fasticl.settings import catalog
from tests.helpers import tiny, train
from tests.made_up import Plain, made_up

pytestmark = [pytest.mark.usefixtures("no_figures"), pytest.mark.filterwarnings("ignore:.*has no effect")]


class OneMatrix(nn.Module):
    def __init__(self, features: int, outputs: int):
        super().__init__()
        self.read = nn.Linear(features, outputs)

    def forward(self, x):
        return self.read(x)


def trained(cell):
    """Trains the cell, and returns its losses and final weights in one tensor."""
    stack = fresh_stack(Engine("reference"), [cell])
    return torch.cat([stack.advance(0, cell["steps"])[0], stack.state(0).params])


# Each row: the other settings, the swept setting, its equivalent values, and the value that the merged cell keeps.
SAME = [
    (dict(layers=2), "local_layers", [5, 3, 2], 2),
    (dict(model="hybrid", blocks="gru"), "positions", ["rope", "alibi", "alibi-geometric", "none"], "none"),
    (dict(heads=2), "positions", ["alibi-geometric", "alibi"], "alibi-geometric"),
    ({}, "spectrum", ["flat", "power:0", "1/1/1", "FLAT", "1.0/1/1"], "flat"),
    (dict(dim=2), "spectrum", ["power:1", "power:1.0", "1/0.5"], "power:1"),
    (dict(model="mlp", layers=1), "optimiser", ["muon", "adamw"], "adamw"),
    (dict(model="linear-attention"), "optimiser", ["muon", "adamw"], "adamw"),
    (dict(model=OneMatrix), "optimiser", ["muon", "adamw"], "adamw"),
    (dict(width=4), "first_head", ["previous", "random"], "random"),
    (dict(heads=8), "first_head", ["previous", "random"], "random"),
    (dict(model="hybrid", layers=2), "blocks", ["gru", "gru+gru"], "gru"),
    (dict(model="linear-attention"), "rank", [0, 3], 0),
    (dict(task="hcg"), "rows", [2, 0], 2),
    (dict(task="hcg"), "train_classes", [8, float("inf")], 8),
    (dict(task="hcg", rows=2, test_sizes=2), "named_blanks", [True, False], True),
    (dict(init_scale=0), "init", ["fixed", "fan-in"], "fixed"),
    (dict(init_scale=0), "scale_residuals", [True, False], True),
    ({}, "warmup", [0, 1], 0),
]


@pytest.mark.parametrize(("others", "name", "values", "kept"), SAME, ids=str)
def test_values_that_train_the_same_model_are_one_cell(others, name, values, kept):
    (cell,) = tiny(steps=2, **others, **{name: values}).cells
    assert cell[name] == kept
    for value in values:
        torch.testing.assert_close(trained(cell.replace(**{name: value})), trained(cell), rtol=0, atol=0)


def test_a_given_value_with_no_effect_is_named_in_a_warning():
    with pytest.warns(UserWarning, match="--positions rope has no effect.*no attention"):
        tiny(model="hybrid", blocks="gru", positions="rope")


def test_values_that_have_an_effect_are_not_merged():
    assert len(tiny(model="hybrid", blocks="gru", positions="learned,sinusoidal,rope,none")) == 3
    assert len(tiny(width=12, heads=3, positions="alibi,alibi-geometric")) == 2
    assert len(tiny(model="mlp", layers="1,2", optimiser="adamw,muon")) == 3


# These settings do not affect the weights, or need a value that no small change of a number gives.
NOT_PERTURBED = {*catalog.THOROUGHNESS, "snapshots", "test_dropout", "test_sizes", "test_classes", "ood_pool"}
OTHER_VALUES = {"spectrum": ["power:0", "power:1"], "blocks": ["gru", "gru+gru", "attention"], "train_classes": [3, 8]}


def nearby_values(setting, value):
    if setting.name in OTHER_VALUES or setting.choices:
        return OTHER_VALUES.get(setting.name, setting.choices)
    if setting.kind == "switch":
        return [True, False]
    if setting.kind == "real":
        return [0.01 if setting.name == "clip" else value / 2 or 0.5]
    return [2] if value == float("inf") else [0, 1, value + 1, 2 * value + 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "base",
    [
        *(dict(task=task) for task in catalog.TASKS),
        *(dict(model=model, layers=1) for model in catalog.MODELS if model != "hybrid"),
        dict(task="hcg", prefix=False),
        dict(task="hcg", sampling="opt-t", loss_on="labels"),
        dict(task="garg", function="sparse", joint_tokens=True),
        dict(task="bursty", n=4, burst=0),
        dict(model="hybrid", blocks="gru", layers=2),
        dict(model="mamba", block="bare", optimiser="sgd", schedule="inverse-sqrt"),
        dict(model="hybrid", blocks="attention+mamba2", layers=2),
        dict(width=4, positions="rope", attention="linear", optimiser="muon"),
    ],
    ids=str,
)
def test_distinct_cells_train_differently(base):
    base = dict(steps=6, warmup=2, lr=0.02, decay=1) | base
    (cell,) = tiny(**base).cells
    alike = []
    for name in cell.pairing.built_in_names.keys() - NOT_PERTURBED:
        if "task" in base and name not in cell.task_arguments:
            continue
        values = [cell[name]]
        for value in nearby_values(catalog.SETTINGS[name], cell[name]):
            try:
                tiny(**base | {name: value})
            except SettingsError:  # the value is incompatible with the other settings
                continue
            values.append(value)
        sweep = ",".join(map(str, values))
        outcomes = {other[name]: trained(other) for other in tiny(**base | {name: sweep}).cells}
        alike += [(name, a, b) for a, b in itertools.combinations(outcomes, 2) if outcomes[a].equal(outcomes[b])]
    assert alike == []


def test_a_setting_that_varies_only_through_merging_is_not_an_axis_and_the_folder_accepts_more_cells(tmp_path):
    run = made_up(tmp_path, tiny(layers="1,2", local_layers=4))
    assert run.axes == ["phi", "n", "seed", "layers"]
    run = made_up(tmp_path, tiny(layers=3, local_layers=4))
    assert run.table("cells")[["layers", "local_layers"]].to_numpy().tolist() == [[1, 1], [2, 2], [3, 3]]


def test_a_boundary_search_along_a_setting_that_determines_another_adds_no_axis(tmp_path):
    options = dict(along="width", refine=True, criterion="loss_ood=0.25")
    run = train(tiny(width="4:16", heads=1, steps=3, band_step=175), tmp_path, "reference", **options)
    assert run.axes == ["phi", "n", "seed", "width"] and run.table("cells")["width"].is_unique


def test_a_folder_keeps_its_stored_spelling_of_an_equivalent_value(tmp_path):
    made_up(tmp_path, tiny(spectrum="flat,power:1"))
    cells = made_up(tmp_path, tiny(spectrum="power:0,power:1.0", seeds=2)).table("cells")
    assert cells["spectrum"].tolist() == ["flat", "power:1"] * 2


def test_initialisation_settings_have_no_effect_on_a_warm_start(tmp_path, capsys):
    source = train(tiny(first_head="random", steps=2), tmp_path / "source", "reference")
    sweeps = dict(first_head="previous,random", init="fixed,fan-in", init_scale="0.1,0.2", read_out="torch,plain")
    sweeps |= dict(embed_std="1,2", readout_std="1,2", scale_residuals="on,off", read_in="torch,plain")
    with pytest.warns(UserWarning, match="has no effect.*--from"):
        grid = source.continued(**sweeps)
    assert list(grid) == list(source.continued())
    fasticl.train(grid, tmp_path / "on", backend="reference", draw=False)
    assert "planted" not in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [dict(model="mlp", layers=1, optimiser="muon"), dict(local_layers="2,3"), dict(width=4), dict(warmup="0,1")],
    ids=str,
)
def test_a_folder_from_a_release_that_did_not_merge_cells_keeps_and_reuses_all_its_cells(
    settings, tmp_path, monkeypatch
):
    with monkeypatch.context() as earlier:
        earlier.setattr("fasticl.grid.equivalent._actual_values", lambda cell: [])
        earlier.setattr("fasticl.grid.equivalent._MEANINGS", {})
        before = train(tiny(steps=2, **settings), tmp_path, "reference")
    cells, axes = before.table("cells"), before.axes
    assert estimate(tiny(steps=2, **settings), out=tmp_path, backend="reference").cells == 0
    assert train(tiny(steps=2, **settings), tmp_path, "reference").table("cells").equals(cells)
    assert train(tiny(steps=2, seeds=2, **settings), tmp_path, "reference").axes == axes


@pytest.mark.parametrize("preset", catalog.PRESETS)
def test_a_user_defined_task_starts_with_a_random_first_head(preset):
    assert fasticl.Grid(Plain, preset=preset).cells[0]["first_head"] == "random"


def test_a_folder_whose_default_was_a_planted_head_keeps_it_and_says_so(tmp_path, monkeypatch, capsys):
    with monkeypatch.context() as earlier:
        earlier.setattr("fasticl.settings.presets._REGRESSION_TASKS", ("Plain",))
        train(tiny(Plain, steps=1), tmp_path, "reference")
    capsys.readouterr()
    run = fasticl.train(tiny(Plain, steps=1, seeds=2), tmp_path, backend="reference", draw=False)
    assert run.table("cells")["first_head"].tolist() == ["previous"] * 2
    assert "starts with a planted previous-token head." in capsys.readouterr().err


@pytest.mark.parametrize(
    ("sweep", "which"),
    [
        (dict(positions="learned,rope,none"), " only where positions is learned"),
        (dict(first_head="random,previous"), " only where first_head is previous"),
        (dict(width="4,8"), " only where width is 8"),
        (dict(lr="1e-3,2e-3"), ""),
    ],
    ids=str,
)
def test_the_log_the_caption_and_a_verdict_say_which_cells_have_a_planted_head(sweep, which, tmp_path, capsys):
    phrase = f"a planted previous-token head{which}"
    with warnings.catch_warnings(action="ignore"):
        run = fasticl.train(tiny(steps=1, **sweep), tmp_path, backend="reference", draw=False)
    assert f"{phrase}." in capsys.readouterr().err
    assert f"{phrase}," in describe_models(run.data, run.data.cells.frame.index)
    caption = " ".join(run.chart("delta", "mse").get_suptitle().split())
    assert phrase in caption and ("only where" in caption) == bool(which)
