"""Checks that the hosted workflow fits a runner's disk, and that the README names the platform that it cannot test."""

import re

import pytest

from tests.helpers import ROOT

INSTALLS_OF_TORCH = {".ci/run": 2, ".ci/run --small-disk": 1, ".ci/lowest-versions": 1}  # 6 to 8 GB each


def test_each_hosted_linux_job_installs_torch_once_and_together_they_run_everything():
    workflow = pytest.importorskip("yaml").safe_load((ROOT / ".github/workflows/ci.yml").read_text())
    jobs = [job for job in workflow["jobs"].values() if job["runs-on"].startswith("ubuntu")]
    scripts = [[step["run"] for step in job["steps"] if step.get("run", "").startswith(".ci/")] for job in jobs]
    assert all(sum(INSTALLS_OF_TORCH[script] for script in each) == 1 for each in scripts)
    assert sorted(script for each in scripts for script in each) == [".ci/lowest-versions", ".ci/run --small-disk"]


def test_the_script_starts_the_second_install_unless_the_disk_is_small():
    code = re.sub(r"(^| )#.*", "", (ROOT / ".ci/run").read_text(), flags=re.MULTILINE)
    small, usual = re.search(r"^if \$small_disk; then\n(.*?)^else\n(.*?)^fi$", code, re.MULTILINE | re.DOTALL).groups()
    assert code.count(".ci/lowest-versions") == usual.count(".ci/lowest-versions &") == 1
    assert "PIP_NO_CACHE_DIR=1" in small


def test_the_readme_says_that_intel_macs_are_not_supported():
    assert "Intel Macs are not supported" in (ROOT / "README.md").read_text(encoding="utf-8")
