import os
import signal

import psutil
import pytest

import fasticl
from tests.helpers import ROOT, assert_same_cells, checkpoints, cli, options, spawn, tiny, train, wait_for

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
        assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
        assert_finishes_like(process, tmp_path, single)
    finally:
        process.terminate()


def test_slurm_jobs_survive_a_pre_emption(tmp_path, single):
    pytest.importorskip("submitit")
    how = dict(executor="slurm", slurm="cluster=local", workers=2, checkpoint_every=0.2, out=tmp_path)
    process, cells = spawn("train-grid", *options(**LONG, **how)), tiny(**LONG).cells

    def begun(cell):
        return (tmp_path / "cells" / f"{cell.id}.safetensors").exists()

    try:
        # Under way in both jobs, which hold the first two cells and the last two.
        wait_for(lambda: all(any(begun(cell) for cell in share) for share in (cells[:2], cells[2:])))
        os.kill(workers(process, "submitit.core._submit")[0].pid, signal.SIGUSR2)  # Slurm's warning of a pre-emption
        assert_finishes_like(process, tmp_path, single)
    finally:
        process.terminate()
    logs = "".join(path.read_text() for path in (tmp_path / "slurm").glob("*.out"))
    assert "preempted" in logs
    assert "Requeued job" in logs


def test_a_users_task_file_reaches_workers(tmp_path):
    pytest.importorskip("submitit")
    grid = tiny(f"{ROOT}/docs/examples/my_cap.py:MyCap", examples=4, phi="30,60")
    sent = train(grid, tmp_path / "sent", executor="slurm", slurm={"cluster": "local"}, workers=1)
    assert_same_cells(sent, train(grid, tmp_path / "here"))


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
