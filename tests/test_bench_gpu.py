"""Checks `python -m bench.gpu` as far as that is possible without a GPU."""

import os
import shlex
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor

import pytest

import fasticl
from bench import gpu, gpu_steps, requirements
from fasticl.settings import catalog
from tests.helpers import ROOT, wait_for


def test_every_missing_package_is_named_at_once():
    """With -S, Python sees no installed package."""
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run([sys.executable, "-S", "-m", "bench.gpu"], cwd=ROOT, env=env, capture_output=True, text=True)
    (line,) = done.stderr.splitlines()
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
    named = set(shlex.split(line.partition("-m pip install ")[2]))
    assert named >= {"pytest", "pytest-xdist", *(each for each in dependencies if ";" not in each)}
    assert done.returncode == 1


def test_only_packages_that_are_missing_or_too_old_are_named(tmp_path):
    (tmp_path / "pyproject.toml").write_text(
        """[project]
        dependencies = ["click>=8.2", "numpy>=999.1,<1000", "not-installed>=2", "other; sys_platform == 'plan9'"]
        optional-dependencies.dev = ["pytest", "not-needed"]"""
    )
    assert requirements.unmet(tmp_path / "pyproject.toml") == (["not-installed>=2"], ["numpy>=999.1,<1000"])


@pytest.mark.parametrize(
    ("code", "seconds", "verdict"),
    [("pass", 60, "Done"), ("1 / 0", 60, "FAILED"), ("time.sleep(60)", 1, "Out of time")],
)
@pytest.mark.posix
def test_a_job_of_the_gpu_command_needs_no_install_and_keeps_its_output_however_it_ends(code, seconds, verdict):
    lines, command = [], f"python -S -c 'import time, fasticl_cli; print(fasticl_cli.__file__); {code}'"
    assert gpu.run_job(command, gpu._environment("caches"), seconds, lines.append) == (verdict == "Done")
    assert lines[0].strip() == str(ROOT / "cli/fasticl_cli/__init__.py")
    assert lines[-1].strip().startswith(verdict)


TESTS = """
import time

def test_fails():
    raise ValueError("the first " + "failure")

def test_hangs():
    time.sleep(600)
"""


@pytest.mark.posix
@pytest.mark.parametrize("workers", [0, 1])
def test_tests_that_run_out_of_time_leave_their_failures_and_the_running_line(workers, tmp_path, monkeypatch):
    started, lines = tmp_path / "started", []
    (tmp_path / "test_two.py").write_text(TESTS.replace("time.sleep", f"open({str(started)!r}, 'w'); time.sleep"))

    def timer(seconds, abort, arguments):
        """The time runs out once the first test has been reported and the second has begun."""

        def run():
            try:
                wait_for(lambda: started.exists() and "first failure" in "".join(lines), seconds)
            finally:
                abort(*arguments)

        return make_timer(0, run)

    make_timer = threading.Timer
    monkeypatch.setattr(threading, "Timer", timer)
    env = gpu._environment(str(tmp_path)) | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert not gpu.run_job(f"{gpu.PYTEST} -p xdist -n {workers} {tmp_path}", env, 60, lines.append)
    assert "ValueError: the first failure" in "".join(lines)
    assert 'test_two.py", line 8 in test_hangs' in "".join(lines)


def test_right_tests_with_tuning_on_and_times_the_readmes_command_twice(monkeypatch):
    jobs = []
    monkeypatch.delenv("FASTICL_AUTOTUNE", raising=False)
    monkeypatch.setattr(gpu, "run_job", lambda command, env, *_: jobs.append((command, env)))
    list(gpu.run_part("right", print))
    assert not any("FASTICL_AUTOTUNE" in env or "FASTICL_AUTOTUNE" in command for command, env in jobs)

    (cold, _, cold_out), (warm, _, warm_out) = (command.partition(" --out ") for command, _ in jobs[:2])
    assert (cold, jobs[0][1]) == (warm, jobs[1][1])
    assert cold_out != warm_out
    assert cold.replace("python -m fasticl_cli", "fasticl") in (ROOT / "README.md").read_text(encoding="utf-8")


def test_both_transformer_paths_are_timed_at_every_presets_shape_that_both_can_train():
    def shape(cell):
        return cell.layout.tokens, cell["width"], cell["heads"]

    cells = [
        fasticl.Grid(task, preset=each).cells[0] for task in catalog.TASKS for each in ("laptop", "small", "paper")
    ]
    timed = [name for name in gpu_steps.WORKLOADS if gpu_steps.BY_LAYER in gpu_steps.methods_of(name)]
    assert {shape(gpu_steps.cell_of(name)) for name in timed} == set(
        map(shape, filter(gpu_steps.has_both_paths, cells))
    )
    assert gpu_steps.methods_of("cap-paper") == list(gpu_steps.METHODS)


def test_a_method_that_fails_does_not_cost_the_others_their_timings(monkeypatch):
    def prepare(workload, method):
        assert method != gpu_steps.SEPARATE_SEEDS, "a wrong kernel"
        return 16

    lines, milliseconds = [], iter([2.0, 3.0, 12.0])  # made up
    monkeypatch.setattr("torch.cuda.mem_get_info", lambda: (80 << 30, 80 << 30))
    monkeypatch.setattr(gpu_steps, "_worker", lambda method: ThreadPoolExecutor(1))
    monkeypatch.setattr(gpu_steps, "_tune", lambda *job: None)
    monkeypatch.setattr(gpu_steps, "_prepare", prepare)
    monkeypatch.setattr(gpu_steps, "_milliseconds", lambda: next(milliseconds))
    monkeypatch.setattr(gpu_steps, "_by_kernel", dict)
    times = gpu_steps.measure(["cap-paper"], lines.append)
    assert "AssertionError: a wrong kernel" in "".join(lines)
    assert gpu_steps.table(["cap-paper"], times).endswith("| cap-paper | 2 |  | 3 | 12 | 1.50x | 6.00x |")
