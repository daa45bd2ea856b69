"""One command means one experiment on every machine, and a GPU only adds an offer of the `paper` preset."""

import pytest
import torch

import fasticl
from fasticl.backends import memory
from fasticl.runs.announce import announce
from fasticl.runs.estimate import CellCosts, Estimate
from fasticl.runs.options import TrainOptions
from tests.helpers import cli, options, pretend_gpu

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="pretends to have a GPU")
OFFER = "pass --preset paper"


@pytest.mark.parametrize("capability", [(9, 0), (7, 5), (6, 0)])
def test_a_gpu_does_not_change_the_experiment(capability, monkeypatch):
    def experiments():
        recipe = fasticl.Recipe("cap-stages")
        return [(grid.preset, list(grid)) for grid in (fasticl.Grid(phi="15,180"), recipe.grid)], recipe.options.out

    on_a_laptop = experiments()
    pretend_gpu(monkeypatch, capability)
    assert experiments() == on_a_laptop
    assert fasticl.Grid().preset == "laptop"


@pytest.mark.parametrize(
    ("capability", "preset", "backend", "offers"),
    [
        ((9, 0), None, "auto", 1),
        ((9, 0), "laptop", "auto", 0),
        ((9, 0), None, "cpu", 0),
        ((7, 0), None, "auto", 0),  # torch was not built for this GPU
        (None, None, "auto", 0),
    ],
)
def test_paper_is_offered_if_a_gpu_is_usable_and_no_preset_is_named(capability, preset, backend, offers, monkeypatch):
    grids = [fasticl.Grid(preset=preset), fasticl.Recipe("cap-stages", preset).grid]
    if capability:
        pretend_gpu(monkeypatch, capability)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 1 << 34)
    for grid in grids:
        lines = []
        announce([grid], TrainOptions(backend=backend), lines.append)
        assert sum(OFFER in line for line in lines) == offers


@pytest.mark.parametrize(
    "command", ["train-grid", "reproduce cap-stages", "reproduce cap-stages --decide", "reproduce --all cap-stages"]
)
def test_a_dry_run_offers_paper_once_and_not_among_its_results(command, monkeypatch, tmp_path):
    pretend_gpu(monkeypatch, (9, 0))
    monkeypatch.setattr(CellCosts, "seconds", lambda *_: 1.0)
    monkeypatch.setattr("fasticl.runs.estimate.estimate_grids", lambda *_: Estimate(1, 1.0, 1))
    result = cli(command, "--dry-run", "--out", tmp_path)
    assert (result.exit_code, result.stderr.count(OFFER), result.stdout.count(OFFER)) == (0, 1, 0)


def test_resuming_a_paper_folder_without_its_preset_names_the_fix_and_changes_nothing(
    tmp_path, monkeypatch, no_figures
):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    words = options(preset=None, backend="reference", steps=2, out=tmp_path)
    assert cli("train-grid --preset paper", *words).exit_code == 0
    before = contents()
    with monkeypatch.context() as patch:
        pretend_gpu(patch, (9, 0))
        result = cli("train-grid", *words)
    assert result.exit_code == 1 and contents() == before
    assert result.output.count("\n") == 1 and "pass --preset paper to resume it" in result.output
    assert "already trained" in cli("train-grid --preset paper", *words).output


@pytest.mark.parametrize(("count", "device"), [(1, "on 1 core."), (2, "on 2 cores.")])
def test_the_first_line_says_how_many_cores_train(count, device, monkeypatch):
    monkeypatch.setattr("fasticl.runs.announce.cores", lambda: count)
    lines = []
    announce([fasticl.Grid()], TrainOptions(backend="cpu"), lines.append)
    assert lines[0].endswith(device)
