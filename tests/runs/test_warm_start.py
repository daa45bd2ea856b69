"""`--from` and `Run.continued` warm-start new cells from stored ones."""

import numpy as np
import pytest

import fasticl
from fasticl.errors import RunFolderError, SettingsError
from tests.helpers import cli, stored, tiny, train

pytestmark = pytest.mark.usefixtures("no_figures")


@pytest.mark.parametrize("settings", [dict(dropout=0.2, optimiser="muon"), dict(task="garg", curriculum=20)], ids=str)
def test_training_in_parts_equals_training_at_once_bit_for_bit(settings, tmp_path):
    settings |= dict(schedule="constant", decay=None, seeds=2)
    settings = {name: value for name, value in settings.items() if value is not None}
    whole = train(tiny(steps=90, **settings), tmp_path / "whole")
    run = train(tiny(steps=30, **settings), tmp_path / "0", keep_optimiser=True)
    for part in ("1", "2"):
        run = train(run.continued(keep_optimiser=True), tmp_path / part, keep_optimiser=True)
    for (_, ours), (_, theirs) in zip(stored(run).values(), stored(whole).values(), strict=True):
        np.testing.assert_array_equal(ours["params"], theirs["params"])
        np.testing.assert_array_equal(ours["losses"], theirs["losses"][60:])
    assert run.results().equals(whole.results())


def test_fine_tuning_starts_from_the_stored_weights_on_new_prompts(small_run, tmp_path):
    words = ["--from", small_run.path, "--from-where", "phi=30", "--n", "4", "--seed", "1", "--steps", "3"]
    assert cli("train-grid --phi 60,120", *words, "--out", tmp_path).exit_code == 0
    run, source = fasticl.Run(tmp_path), small_run.model(phi=30, n=4, seed=1)
    assert run.results()[["phi", "n", "seed"]].drop_duplicates().to_numpy().tolist() == [[60, 4, 1], [120, 4, 1]]
    prompts = tiny(phi=60, n=4).cells[0].task.draw(fasticl.Random(1, 2, range(200, 201), 5))
    expected = (source(prompts.inputs)[:, ::2, 0] - prompts.targets).square().mean().item()
    assert run.table("loss")["loss"].iloc[0] == pytest.approx(expected, rel=1e-5)
    assert run.data.manifest.commands[0][0] == "--from"

    for more, message in (
        ("--width 4", "changes the shapes of the model's parameters"),
        ("--keep-optimiser", "kept no optimiser state"),
    ):
        assert message in cli(f"train-grid {more}", *words, "--out", tmp_path).output
    with pytest.raises(RunFolderError, match="started from other weights"):
        train(tiny(phi=60, n=4), tmp_path)

    words[3] = "phi=90"
    assert cli("train-grid --phi 60", *words, "--out", tmp_path).exit_code == 0
    found = fasticl.Run(tmp_path).phases()[["phi", "origin"]].to_numpy().tolist()
    assert found == [[phi, f"steps=200 phi={before} warmup=5"] for phi, before in ((60, 30), (60, 90), (120, 30))]


def test_cells_with_different_origins_are_not_treated_as_seeds_of_one_configuration(tmp_path):
    for seeds, steps in (("0,1", 20), ("2", 200)):
        run = train(train(tiny(seed=seeds, steps=steps), tmp_path / str(steps)).continued(steps=5), tmp_path / "on")
    assert run.phases()[["origin", "seeds"]].to_numpy().tolist() == [["steps=20", 2], ["steps=200", 1]]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    settings = dict(model="transformer,gru", layers=2, mlp_ratio=2, width=8, heads="width/4", lr="3e-3,1e-2", steps=2)
    return train(tiny(**settings), tmp_path_factory.mktemp("source"), "reference")


def test_selecting_a_value_that_no_stored_cell_has_is_refused(source):
    with pytest.raises(SettingsError, match=r"none has 0.0001.*--from-where lr="):
        source.continued(lr="1e-2,1e-4")
    assert [cell["lr"] for cell in source.continued({"lr": 1e-2, "model": "gru"}, lr="1e-2,1e-4")] == [1e-2, 1e-4]


def test_a_stored_derived_setting_skips_models_that_lack_it_and_can_be_overridden(source, tmp_path):
    assert [cell["model"] for cell in source.continued({"model": "gru"})] == ["gru"] * 2
    grid = source.continued(heads=1)
    assert [cell.get("heads") for cell in grid] == [None, None, 1, 1]
    assert train(grid, tmp_path, "reference").table("cells")["heads"].max() == 1
