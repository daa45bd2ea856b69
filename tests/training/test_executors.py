"""Ray and Slurm workers give the same results as a single process, and survive interruptions."""

import os
import signal
import subprocess
import sys
from contextlib import suppress

import psutil
import pytest

import fasticl
from tests.helpers import ROOT, assert_same_cells, checkpoints, cli, options, spawn, tiny, train, wait_for

LOOPBACK = {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
LONG = dict(phi="40,80,120,160", steps=150_000)


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return train(tiny(**LONG), tmp_path_factory.mktemp("single"))


def workers(process, word):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        try:
            found += [child] * (word in " ".join(child.cmdline()))
        except psutil.Error:
            continue
    return found


def assert_finishes_like(process, folder, single):
    output = process.communicate(timeout=400)[0]
    assert process.returncode == 0, output
    assert (folder / "results.csv").read_bytes() == (single.path / "results.csv").read_bytes()
    assert_same_cells(single, fasticl.Run(folder))


@pytest.mark.slow
def test_ray_survives_a_killed_worker_and_listens_only_on_loopback(tmp_path, single):
    pytest.importorskip("ray")
    process = spawn("train-grid", *options(**LONG, executor="ray", workers=2, checkpoint_every=0.2, out=tmp_path))
    try:
        wait_for(
            lambda: (
                any(1000 < step < 80_000 for step in checkpoints(tmp_path)) and len(workers(process, "ray::_work")) == 2
            )
        )
        workers(process, "ray::_work")[0].kill()

        family = {process.pid, *(child.pid for child in psutil.Process(process.pid).children(recursive=True))}
        listening = {c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in family}
        assert listening
        assert listening <= LOOPBACK
        assert_finishes_like(process, tmp_path, single)
    finally:
        process.terminate()


RAY_IMPORTED_FIRST = """
import psutil, ray
from fasticl.training import ray_executor

ray._private.services.node_ip_address_from_perspective = lambda *_: "127.0.0.2"  # mocks the external address
with ray_executor._cluster(1):
    family = {process.pid for process in [psutil.Process(), *psutil.Process().children(recursive=True)]}
    print(*{c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in family})
"""
RAY_WITH_A_GPU = """
import os, sys
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
import ray
from fasticl.store.folder import Folder
from fasticl.training import ray_executor
from fasticl.training.worker import WorkerConfig
from fasticl.training.progress import Progress
from tests.helpers import tiny

folder, cells = Folder(sys.argv[1]), tiny(width="8,16").cells
ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False)  # Ray only counts GPUs: none need exist
def work(cells, config, threads):
    (config.folder.path / f"worker-{os.getpid()}").write_text(f"{threads} {os.environ['OMP_NUM_THREADS']}")
ray_executor._work = work
progress = Progress(folder, True, print)
progress.begin(cells, {cell.id: 0 for cell in cells}, 0)
ray_executor.train_on_ray(cells, WorkerConfig(folder), progress, None)
ray.shutdown()
"""


def run_python(code, *words):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_", "OMP_"))}
    done = subprocess.run([sys.executable, "-c", code, *words], cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
def test_a_private_cluster_listens_only_on_loopback_even_if_ray_was_imported_first():
    pytest.importorskip("ray")
    listening = set(run_python(RAY_IMPORTED_FIRST).splitlines()[-1].split())
    assert listening
    assert listening <= LOOPBACK


@pytest.mark.slow
def test_a_ray_worker_with_a_gpu_runs_only_one_job_and_has_its_share_of_the_cores(tmp_path):
    pytest.importorskip("ray")
    run_python(RAY_WITH_A_GPU, tmp_path)
    assert [file.read_text() for file in tmp_path.glob("worker-*")] == ["2 2", "2 2"]


@pytest.mark.slow
def test_local_jobs_keep_the_folder_in_use_after_their_command_is_killed(tmp_path):
    pytest.importorskip("submitit")
    grid = dict(steps=10_000_000, out=tmp_path)
    process = spawn("train-grid", *options(**grid, executor="slurm", slurm="cluster=local", checkpoint_every=0.2))
    wait_for(lambda: checkpoints(tmp_path))
    jobs = workers(process, "submitit.")
    try:
        process.kill()
        process.wait()
        assert "Running" in cli("status", tmp_path).output
        second = cli("train-grid", *options(**grid))
        assert "still queued or running" in second.output

        os.kill(int(second.output.split("kill ")[-1]), signal.SIGTERM)
        wait_for(lambda: "Not running" in cli("status", tmp_path).output, 30)
    finally:
        for job in jobs:
            with suppress(psutil.Error):
                job.kill()


@pytest.mark.slow
def test_slurm_jobs_survive_a_pre_emption(tmp_path, single):
    pytest.importorskip("submitit")
    executor_options = dict(executor="slurm", slurm="cluster=local", workers=2, checkpoint_every=0.2, out=tmp_path)
    process, cells = spawn("train-grid", *options(**LONG, **executor_options)), tiny(**LONG).cells

    def has_checkpoint(cell):
        return (tmp_path / "cells" / f"{cell.id}.safetensors").exists()

    try:
        # Wait until both jobs are training. One has the first two cells, and the other has the last two.
        wait_for(lambda: all(any(has_checkpoint(cell) for cell in share) for share in (cells[:2], cells[2:])))
        os.kill(workers(process, "submitit.core._submit")[0].pid, signal.SIGUSR2)  # Slurm's warning of a pre-emption
        assert_finishes_like(process, tmp_path, single)
    finally:
        process.terminate()
    logs = "".join(path.read_text() for path in (tmp_path / "slurm").glob("*.out"))
    assert "preempted" in logs
    assert "Requeued job" in logs


@pytest.mark.posix
def test_the_file_of_a_user_defined_task_reaches_the_workers(tmp_path):
    pytest.importorskip("submitit")
    grid = tiny(f"{ROOT}/docs/examples/my_cap.py:MyCap", examples=4, phi="30,60")
    sent = train(grid, tmp_path / "sent", executor="slurm", slurm={"cluster": "local"}, workers=1)
    assert_same_cells(sent, train(grid, tmp_path / "here"))


@pytest.mark.slow
def test_a_worker_with_no_compiler_is_announced_once(tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    monkeypatch.setenv("CXX", "no-such-compiler")
    executor_options = dict(backend="auto", executor="slurm", slurm="cluster=local", workers=1, out=tmp_path)
    output = cli("train-grid", *options(phi="30,60", **executor_options)).output
    assert output.count("A worker takes a slower path (reference fp32): no C++ compiler") == 1


@pytest.mark.posix
def test_slurm_options_are_checked_before_anything_is_written(tmp_path):
    pytest.importorskip("submitit")
    result = cli("train-grid", *options(executor="slurm", slurm="partiton=gpu", out=tmp_path / "run"))
    assert "Did you mean 'partition'?" in result.output
    assert not (tmp_path / "run").exists()


def test_tensorboard_gets_each_cells_curves(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    run = train(tiny(phi=60, evals=2), tmp_path, tensorboard=True, checkpoint_every=0)
    log = events.EventAccumulator(str(tmp_path / "tensorboard" / "phi=60 n=inf seed=0")).Reload()
    assert [event.step for event in log.Scalars("loss/train")] == list(range(1, 31))
    assert [event.step for event in log.Scalars("mse/delta=175")] == [15, 30]
    assert log.Scalars("mse/delta=175")[-1].value == pytest.approx(run.results()["mse"].iloc[-1])
