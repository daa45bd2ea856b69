"""The releases themselves: their folders carry on here, and the programs of the last one's manual run here."""

import os
import subprocess
import sys

import pytest

import fasticl
from tests.helpers import ROOT, train
from tests.store.test_migration import assert_has_its_tables
from tests.store.write_folders import OWN
from tests.test_docs import run_examples

RELEASES = ["3fcacae", "8b2f2b6"]
FROM_PYTHON = """
import fasticl
from project.net import Net

fasticl.train(fasticl.Grid(model=Net, preset="laptop", steps=4), "passed", quiet=True, draw=False)
"""
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]


def checked_out(release, folder):
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, folder], check=True)
    subprocess.run(["git", "checkout", "--quiet", release], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("release", RELEASES)
def test_its_folders_open_whole_and_carry_on(release, tmp_path, monkeypatch):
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
    return checked_out(RELEASES[-1], tmp_path_factory.mktemp("release") / "tree")


@pytest.mark.renders
@pytest.mark.parametrize(
    "page",
    ["boundaries", "clusters", "first-diagram", "guidance", "own-task", "project", "python", "recipes", "sweeps"],
)
def test_the_last_releases_manual_runs_unchanged(page, last_release, tmp_path, monkeypatch):
    assert run_examples(last_release / f"docs/{page}.md", tmp_path, monkeypatch)
