"""format-1 holds run folders as the first release wrote them. They must always open. Never edit them."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch

import fasticl
from tests.helpers import cli, stored


def copy_of(name, tmp_path):
    return fasticl.Run(shutil.copytree(Path(__file__).parent / "format-1" / name, tmp_path / name))


@pytest.mark.parametrize(
    ("name", "tables"),
    [("cap", ["results", "phases", "boundary", "training"]), ("hcg", ["results", "labels", "sizes"])],
)
def test_its_tables_and_figures_come_out_as_they_did(name, tables, tmp_path):
    run = copy_of(name, tmp_path)
    written = {table: pd.read_csv(run.path / f"{table}.csv") for table in tables}
    assert any(path.suffix == ".png" for path in run.plot())
    for table, expected in written.items():
        pd.testing.assert_frame_equal(pd.read_csv(run.path / f"{table}.csv")[list(expected)], expected, rtol=1e-6)
    assert not run.status().damaged


def test_its_models_give_the_stored_results_on_todays_prompts(tmp_path):
    run = copy_of("cap", tmp_path)
    assert run.evaluate(baselines=False)["mse"].tolist() == pytest.approx(run.results()["mse"].tolist(), rel=1e-4)
    early, late = (run.model(step=step, phi=60, seed=0) for step in (10, None))
    assert not torch.equal(early.position, late.position)
    assert copy_of("hcg", tmp_path).model(model="mamba")(torch.zeros(1, 5, dtype=torch.int64)).isfinite().all()


def test_its_own_command_finds_its_cells_and_finishes_the_interrupted_one(tmp_path):
    run = copy_of("cap", tmp_path)
    assert (run.status().done, run.status().under_way) == (3, 1)
    output = cli(run.data.manifest.commands[-1].removeprefix("fasticl "), "--out", run.path).output
    assert "Training 1 cell, 1 of them from checkpoints; 3 are already trained" in output
    assert [record.state for record, _ in stored(fasticl.Run(run.path)).values()] == ["done"] * 4


def test_a_folder_from_a_later_release_asks_for_an_upgrade(tmp_path):
    manifest = copy_of("cap", tmp_path).path / "run.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 99}))
    assert "Upgrade fasticl" in cli("status", manifest.parent).output
