"""Runs fasticl with Python for Windows under Wine, with only the packages that `pip install .` installs there."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import fasticl
from tests.helpers import ROOT, checkpoints, options, stored, tiny, train, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="Wine stands in for Windows")]
GRID = dict(phi="40,120", steps=300, optimiser="muon")
LONG = dict(steps=40_000)


@pytest.fixture(scope="module")
def windows_python(tmp_path_factory):
    if not (shutil.which("micromamba") and Path("/usr/lib/wine/wine64").exists()):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs micromamba and wine64")
    home = tmp_path_factory.mktemp("windows")
    subprocess.run([ROOT / ".ci/windows-python", home], check=True)
    yield home / "python"
    subprocess.run(["/usr/lib/wine/wineserver", "--kill"], env=os.environ | {"WINEPREFIX": str(home / "wine")})


def start(python, folder, **settings):
    env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "FASTICL_CACHE", "CXX")}
    command = [python, "-m", "fasticl_cli", "train-grid", *options(**settings), "--out", f"Z:{folder}"]
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, encoding="cp1252")
    return subprocess.Popen(command, env=env, **pipes)


def finish(process):
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    return output


def test_on_windows_the_cpu_backend_matches_linux_and_a_killed_run_resumes(windows_python, tmp_path):
    """Both checks are in one test, so that only one of pytest's workers installs Python for Windows."""
    linux, folder = train(tiny(**GRID), tmp_path / "linux"), tmp_path / "my runs φ"
    assert "backend cpu fp32" in finish(start(windows_python, folder, **GRID))
    assert list(folder.glob("*.png"))
    np.testing.assert_allclose(fasticl.Run(folder).results()["mse"], linux.results()["mse"], rtol=1e-3)

    process = start(windows_python, tmp_path / "killed", **LONG, checkpoint_every=0)
    wait_for(lambda: any(checkpoints(tmp_path / "killed")))
    psutil.Process(process.pid).kill()
    process.communicate()
    assert "from checkpoints" in finish(start(windows_python, tmp_path / "killed", **LONG))
    finish(start(windows_python, tmp_path / "unbroken", **LONG))
    (_, resumed), (_, unbroken) = (stored(fasticl.Run(tmp_path / name)).popitem()[1] for name in ("killed", "unbroken"))
    np.testing.assert_array_equal(resumed["losses"], unbroken["losses"])
