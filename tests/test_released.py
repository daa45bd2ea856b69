"""A program written for a release, run on that release and on this tree."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import fasticl
from tests.helpers import ROOT, stored

RELEASE = "3fcacae"
PROGRAM = """
import sys
import fasticl

print(fasticl.__file__)
SHORT = dict(preset="laptop", steps=40, test_prompts=16, evals=2)
GRIDS = {
    "cap": fasticl.Grid(phi="30,120", n="4,inf", noise_var=0.1, pole_only="off,on", optimiser="adamw,muon", **SHORT),
    "dropout": fasticl.Grid("cap-classify", dropout=0.2, layers=1, init="fixed", **SHORT),
    "hcg": fasticl.Grid("hcg", model="transformer,mamba,lstm,gru", layers=1, class_size="1-2", rows=3, **SHORT),
    "garg": fasticl.Grid("garg", model="mamba", block="bare", function="sparse,tree", n=9, curriculum=5, **SHORT),
    "own": fasticl.Grid(sys.argv[1] + ":MyCap", n=8, **SHORT),
}
for name, grid in GRIDS.items():
    run = fasticl.train(grid, name, backend="cpu", draw=False, quiet=True)
fasticl.Run("cap").evaluate(tasks="pool", prompts=4, context=2)
"""


@pytest.mark.slow
def test_its_cells_are_trained_again_to_the_same_bits(tmp_path):
    """In a folder whose run.json the release wrote, so that later changes of the presets do not count."""
    release, old, new = (tmp_path / name for name in ("release", "old", "new"))
    subprocess.run(["git", "clone", "--quiet", "--no-checkout", ROOT, release], check=True)
    subprocess.run(["git", "checkout", "--quiet", RELEASE], cwd=release, check=True)

    def run_program(tree, folder):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tree), str(tree / "kernels")])}
        command = [sys.executable, "-c", PROGRAM, release / "docs/examples/my_cap.py"]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stdout.startswith(str(tree))

    old.mkdir()
    run_program(release, old)
    shutil.copytree(old, new, ignore=shutil.ignore_patterns("*.safetensors", "*.csv"))
    run_program(ROOT, new)

    for folder in old.iterdir():
        theirs, ours = stored(fasticl.Run(folder)), stored(fasticl.Run(new / folder.name))
        assert ours.keys() == theirs.keys()
        for cell_id, (record, arrays) in theirs.items():
            assert ours[cell_id][0].scores.items() >= record.scores.items()
            np.testing.assert_equal(ours[cell_id][1], arrays)
        for table in folder.glob("*.csv"):
            written, again = (pd.read_csv(path) for path in (table, new / folder.name / table.name))
            kept = written.columns.difference(["phase"])  # the release gave a phase to models that had not settled
            pd.testing.assert_frame_equal(again[kept], written[kept], check_exact=True)
