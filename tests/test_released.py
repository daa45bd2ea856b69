"""Compatibility with earlier releases: their run folders can be resumed, and the last manual's examples still run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import fasticl
from tests.helpers import ROOT, train
from tests.store.test_migration import assert_has_its_tables
from tests.store.write_folders import OWN
from tests.test_docs import run_examples

RELEASES = ["3fcacae", "8b2f2b6"]  # the releases that wrote format 1
RECIPE = """
preset = "laptop"
out = "recipe"
steps = 10
examples = 4
seeds = 2
test_prompts = 8
eval = [{ delta = 0, baselines = false }]
variants = { slow = { lr = 0.001 } }
figure = [{ name = "mine", table = "eval", x = "variant", y = "mse" }]

[[claim]]
says = "It"
measure = { table = "eval", column = "mse", where = { variant = "slow" } }
relation = "above"
against = 0
"""
FROM_PYTHON = """
import fasticl
from project.net import Net

fasticl.train(fasticl.Grid(model=Net, preset="laptop", steps=4), "passed", quiet=True, draw=False)
"""
OLD_MODEL = """
import torch


class Features(torch.nn.Module):
    def __init__(self, features, outputs):
        super().__init__()
        self.directions, self.head = torch.randn(features, 4), torch.nn.Linear(4, outputs)
        self.unused = torch.nn.Linear(2, 2)

    def forward(self, x):
        return self.head((x @ self.directions).sin())
"""
SHORT = dict(preset="laptop", steps=10, examples=4, test_prompts=8)
TRAIN_OLD_MODELS = f"""
import fasticl, torch

alibi = dict(positions="alibi", width=12, heads=6, layers=1)
for folder, settings in dict(alibi=alibi, own=dict(model="mine.py:Features")).items():
    grid = fasticl.Grid(seeds=2, **settings, **{SHORT})
    run = fasticl.train(grid, folder, backend="reference", quiet=True, draw=False)
    for seed in (0, 1):
        torch.save(run.model(seed=seed)(torch.ones(1, 7, 3).cumsum(1)), f"{{folder}}-{{seed}}.pt")
"""
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def checked_out(release, folder):
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", release], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("release", RELEASES)
def test_format_1_folders_keep_their_outputs_and_can_be_resumed(release, tmp_path, monkeypatch):
    tree = checked_out(release, tmp_path / "release")
    environment = os.environ | {"PYTHONPATH": f"{tree}{os.pathsep}{tree / 'kernels'}", "CUDA_VISIBLE_DEVICES": ""}
    for program in ([ROOT / "tests/store/write_folders.py"], ["-c", FROM_PYTHON]):
        subprocess.run([sys.executable, *program], cwd=tmp_path, env=environment, check=True)
    monkeypatch.chdir(tmp_path)
    assert '"format": 1' in (tmp_path / "cap/run.json").read_text()

    written = {path.name for path in (tmp_path / "cap").iterdir() if path.suffix in (".png", ".pdf", ".html")}
    assert {path.name for path in fasticl.Run("cap").plot()} >= written
    assert_has_its_tables(tmp_path / "cap", tmp_path / "cap/replaced/1")
    assert train(fasticl.Grid("project/ramp.py:Ramp", label="1,01,NA", **OWN), "own").status().done == 6

    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", FROM_PYTHON], env=environment, check=True)
    assert len(list(tmp_path.glob("passed/cells/*"))) == len(list(tmp_path.glob("passed/code/*"))) == 1


@pytest.fixture(scope="module")
def last_release(tmp_path_factory):
    return checked_out("baf45fd", tmp_path_factory.mktemp("release") / "tree")


def run_with(tree, *program):
    path = os.pathsep.join(map(str, [tree, tree / "kernels"]))
    subprocess.run([sys.executable, *program], env=os.environ | {"PYTHONPATH": path}, check=True)


def test_the_last_releases_folders_keep_their_outputs_and_reuse_their_cells(last_release, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.toml").write_text(RECIPE)
    run_with(last_release, ROOT / "tests/store/write_folders.py")
    run_with(last_release, "-c", "import fasticl; fasticl.Recipe('mine.toml').run(quiet=True)")
    for name in ("cap", "further", "recipe"):
        original = shutil.copytree(name, f"{name}-format-2")
        assert {path.name for path in fasticl.Run(name).plot()} >= {path.name for path in Path(name).glob("*.png")}
        assert_has_its_tables(tmp_path / name, Path(original))
    cells = {path: path.read_bytes() for path in tmp_path.glob("*/cells/*")}

    recipe = fasticl.Recipe("mine.toml")
    (before,) = recipe.verdicts(fasticl.Run("recipe"))
    assert len(before.seeds) == 2 and recipe.verdicts(recipe.run(quiet=True)) == [before]
    assert train(fasticl.Grid("project/ramp.py:Ramp", label="1,01", **OWN), "own").status().done == 4
    assert cells == {path: path.read_bytes() for path in tmp_path.glob("*/cells/*")}


def test_cells_from_an_earlier_release_keep_their_outputs_and_defaults_despite_later_changes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine.py").write_text(OLD_MODEL)
    run_with(checked_out(RELEASES[-1], tmp_path / "release"), "-c", TRAIN_OLD_MODELS)
    for folder in ("alibi", "own"):
        run = fasticl.Run(folder, trust=True)
        for seed in (0, 1):
            before = torch.load(f"{folder}-{seed}.pt")
            torch.testing.assert_close(run.model(seed=seed)(torch.ones(1, 7, 3).cumsum(1)), before)
        assert run.evaluate(baselines=False)["mse"].tolist() == pytest.approx(run.results()["mse"].tolist(), rel=1e-4)

    wider = train(fasticl.Grid(model="mine.py:Features", seeds=3, **SHORT), "own", "reference")
    assert wider.status().done == 3 and set(wider.table("cells")["warmup"]) == {50}


@pytest.mark.renders
@pytest.mark.parametrize(
    "page",
    [
        "boundaries",
        "clusters",
        "first-diagram",
        "guidance",
        "inside",
        "own-task",
        "project",
        "python",
        "recipes",
        "sweeps",
    ],
)
def test_the_last_releases_manual_runs_unchanged(page, last_release, tmp_path, monkeypatch):
    assert run_examples(last_release / f"docs/{page}.md", tmp_path, monkeypatch)
