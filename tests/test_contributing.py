"""Applies the four diffs in docs/contributing.md to a copy of the code, and trains with the result."""

import re
import shutil
import subprocess
import sys

import pandas as pd
import pytest

from tests.helpers import ROOT, options


def apply(diff, tree):
    for name, hunk in re.findall(r"^--- (.*)\n((?:(?!--- ).*\n)+)", diff, re.MULTILINE):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        text = (tree / name).read_text() if old else ""
        assert text.count(old) == 1
        (tree / name).write_text(text.replace(old, new))


@pytest.mark.slow
def test_each_example_diff_changes_two_files_and_trains_alike_on_the_cpu_and_reference_backends(tmp_path):
    shutil.copytree(ROOT / "fasticl", tmp_path / "fasticl")
    diffs = re.findall(r"^```diff\n(.*?)^```", (ROOT / "docs/contributing.md").read_text(), re.DOTALL | re.MULTILINE)
    assert [len(set(re.findall(r"^--- .*", diff, re.MULTILINE))) for diff in diffs] == [2] * 4
    for diff in diffs:
        apply(diff, tmp_path)

    def results(backend, **settings):
        words = options(backend=backend, out=f"{backend}-{len(settings)}", **settings)
        subprocess.run([sys.executable, "-m", "fasticl_cli", "train-grid", *words], cwd=tmp_path, check=True)
        return pd.read_csv(tmp_path / words[words.index("--out") + 1] / "results.csv")

    new_parts = dict(task="running-mean", model="summer", dim=None, heads=None, mlp_ratio=None)
    for settings in (dict(input_std="1,3", optimiser="momentum"), new_parts):
        pd.testing.assert_frame_equal(results("cpu", **settings), results("reference", **settings), rtol=1e-3)
