"""An install from a wheel or from git contains every file that a run needs, and works outside the checkout."""

import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, options


@pytest.mark.slow
@pytest.mark.parametrize("way", ["wheel", "git"])
def test_an_installed_copy_trains_reports_and_has_its_recipes(way, tmp_path):
    def run(*command, **environment):
        done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    pip, source, site = [sys.executable, "-m", "pip"], f"git+{ROOT.as_uri()}", tmp_path / "site"
    if way == "wheel":
        run("git", "clone", ROOT, "clone")
        run(*pip, "wheel", "--no-deps", "--no-build-isolation", "./clone")
        (source,) = tmp_path.glob("*.whl")
    run(*pip, "install", "--no-deps", "--no-build-isolation", "--target", site, source)
    assert {path.name for path in site.iterdir() if "dist-info" not in path.name} == {
        "bin",
        "fasticl",
        "fasticl_cli",
        "fasticl_kernels",
    }

    inside = dict(PYTHONPATH=str(site), FASTICL_CACHE=str(tmp_path / "cache"))
    where = "import fasticl.api.run as a, fasticl_kernels.cpu.build as b; print(a.__file__, b.__file__)"
    assert run(sys.executable, "-c", where, **inside).count(str(site)) == 2
    assert "in-weights" in run(site / "bin/fasticl", "train-grid", *options(phi="30,90", out="run"), **inside)
    assert "report.html" in run(site / "bin/fasticl", "report", "run", **inside)
    assert "cap-phases" in run(site / "bin/fasticl", "reproduce", "--list", **inside)
