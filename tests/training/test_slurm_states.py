"""How each state of a Slurm job is handled. Scripts mock sbatch, squeue and scancel, and there is no sacct."""

import json
import os
import pickle
import threading
from concurrent.futures import Future

import pytest

import fasticl
from tests.helpers import assert_same_cells, cli, options, tiny, train, wait_for

pytestmark = pytest.mark.posix
slurm_executor = pytest.importorskip("fasticl.training.slurm_executor")

GRID = dict(phi="40,120")
SCRIPTS = dict(
    sbatch='env > env; echo "$1" >> submissions; echo "Submitted batch job $(wc -l < submissions)"',
    squeue='echo >> polls; [ -e down ] && { echo "Unable to contact slurm controller" >&2; exit 1; }; cat queue',
    scancel='echo "$@" >> cancelled; : > queue',
    srun="",
)


class Slurm:
    """A mocked Slurm. Its first submission is the job array 1_0, 1_1, and later ones are jobs 2, 3 and so on."""

    def __init__(self, home, out, monkeypatch):
        self.home, self.out, self.monkeypatch = home, out, monkeypatch
        home.mkdir()
        for name, script in SCRIPTS.items():
            (home / name).write_text(f"#!/bin/sh\ncd '{home}'\n{script}\n")
            (home / name).chmod(0o755)
        self.show("1_0|RUNNING|None", "1_1|RUNNING|None")

    def show(self, *lines):
        (self.home / "next").write_text("".join(line + "\n" for line in lines))
        (self.home / "next").replace(self.home / "queue")

    def count(self, file):
        return len((self.home / file).read_text().splitlines()) if (self.home / file).exists() else 0

    def wait_until_polled(self):
        before = self.count("polls")
        wait_for(lambda: self.count("polls") > before + 2, 10)

    def run_job(self, job_id):
        """Run the submitted job in this process."""
        submitted = self.out / "slurm" / f"{job_id}_submitted.pkl"
        wait_for(submitted.exists, 10)
        with self.monkeypatch.context() as patch:
            patch.setenv("SUBMITIT_EXECUTOR", "slurm")
            patch.setenv("SLURM_JOB_ID", job_id)
            pickle.loads(submitted.read_bytes()).result()

    def start(self):
        """Submit the grid and return a future. A daemon thread waits for the jobs, so that pytest can always exit."""
        future = Future()

        def call():
            try:
                future.set_result(train(tiny(**GRID), self.out, executor="slurm", workers=2))
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=call, daemon=True).start()
        wait_for(lambda: self.count("submissions"), 30)
        wait_for(lambda: self.count("polls") or future.done(), 10)
        return future

    def detach(self):
        return cli("train-grid", *options(**GRID, executor="slurm", slurm="detach=on", workers=2, out=self.out))


@pytest.fixture
def slurm(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(slurm_executor, "_POLL_SECONDS", (0.02, 0.02))
    return Slurm(tmp_path / "bin", tmp_path / "run", monkeypatch)


@pytest.fixture(scope="module")
def single(tmp_path_factory):
    return train(tiny(**GRID), tmp_path_factory.mktemp("single"))


@pytest.mark.parametrize("state", ["PREEMPTED", "NODE_FAIL"])
def test_an_interrupted_job_is_resubmitted_while_the_other_keeps_running(state, slurm, single):
    run = slurm.start()
    slurm.show(f"1_0|{state}|None", "1_1|RUNNING|None", "2|PENDING|Priority")
    wait_for(lambda: slurm.count("submissions") == 2, 10)
    slurm.wait_until_polled()
    slurm.run_job("2")
    slurm.run_job("1_1")

    assert_same_cells(single, run.result(30))
    assert (slurm.count("submissions"), slurm.count("cancelled")) == (2, 0)


def test_a_job_that_is_always_pre_empted_stops_being_resubmitted(slurm, monkeypatch):
    monkeypatch.setattr(slurm_executor, "_RESUBMISSIONS", 2)
    run = slurm.start()
    slurm.run_job("1_1")
    slurm.show(*(f"{job}|PREEMPTED|None" for job in ("1_0", 2, 3)))
    assert "job 3 ended early (preempted)" in str(run.exception(10))


@pytest.mark.parametrize("state", ["SUSPENDED", "REQUEUED", "A_STATE_OF_A_LATER_SLURM"])
def test_a_job_that_may_resume_is_waited_for(state, slurm, single):
    run = slurm.start()
    slurm.show(f"1_0|{state}|None", "1_1|RUNNING|None")
    slurm.wait_until_polled()
    slurm.run_job("1_0")
    slurm.run_job("1_1")

    assert_same_cells(single, run.result(30))
    assert (slurm.count("submissions"), slurm.count("cancelled")) == (1, 0)


@pytest.mark.parametrize(
    ("lines", "cause"), [([], "gone"), (["1_0|CANCELLED|None"], "cancelled"), (["1_0|OUT_OF_MEMORY|None"], "out of")]
)
def test_a_failed_job_is_reported_once_the_other_has_finished(lines, cause, slurm):
    run = slurm.start()
    slurm.show(*lines, "1_1|RUNNING|None")
    slurm.wait_until_polled()
    assert not run.done()
    slurm.run_job("1_1")

    message = str(run.exception(10))
    assert f"job 1_0 ended early ({cause}" in message
    assert "1 cell unfinished. Run the same command to resume" in message
    assert not slurm.count("cancelled")


def test_jobs_that_can_never_start_are_not_waited_for(slurm):
    run = slurm.start()
    slurm.show("1_0|PENDING|InvalidAccount|account=lab", "1_1|PENDING|launch failed requeued held")
    message = str(run.exception(10))
    assert "(InvalidAccount)" in message
    assert "scancel --name=fasticl-" in message


@pytest.mark.parametrize("reason", ["QOSUsageThreshold|account=lab", "InvalidAccount|account=(null)"])
def test_a_reason_that_clears_by_itself_is_waited_for(reason, slurm, single):
    run = slurm.start()
    slurm.show(f"1_0|PENDING|{reason}", f"1_1|PENDING|{reason}")
    slurm.wait_until_polled()
    slurm.run_job("1_0")
    slurm.run_job("1_1")
    assert_same_cells(single, run.result(30))


def test_an_unreachable_controller_is_tolerated_until_a_timeout(slurm, monkeypatch):
    run = slurm.start()
    (slurm.home / "down").touch()
    slurm.wait_until_polled()
    assert not run.done()

    monkeypatch.setattr(slurm_executor, "_SILENCE_SECONDS", 0)
    assert "Unable to contact slurm controller" in str(run.exception(10))
    assert not slurm.count("cancelled")
    assert fasticl.Run(slurm.out).status().running
    assert "Cannot tell whether the jobs" in cli("status", slurm.out).output


def test_a_submission_drops_an_allocations_variables_and_keeps_the_users(slurm, monkeypatch):
    leaks = dict(SLURM_MEM_PER_CPU="1", SLURM_CPU_BIND="mask", SRUN_CPUS_PER_TASK="9", SBATCH_JOB_NAME="other")
    kept = dict(SLURM_CONF="/elsewhere/slurm.conf", SBATCH_ACCOUNT="lab")
    for name, value in (leaks | kept).items():
        monkeypatch.setenv(name, value)
    before = dict(os.environ)
    assert slurm.detach().exit_code == 0

    seen = dict(line.partition("=")[::2] for line in (slurm.home / "env").read_text().splitlines())
    assert not leaks.keys() & seen.keys()
    assert kept.items() <= seen.items()
    assert os.environ == before


def test_a_detached_run_keeps_its_folder_in_use_and_can_be_finished_on_any_machine(slurm, single):
    submitted = slurm.detach()
    assert submitted.exit_code == 0
    assert "fasticl status" in submitted.output
    slurm.run_job("1_0")
    status = cli("status", slurm.out).output
    assert "1 done" in status
    assert "Running.\nSlurm jobs: 1_0 completed; 1_1 running." in status

    before = (slurm.out / "run.json").read_bytes()
    second = cli("train-grid", *options(phi="40,80,120", out=slurm.out))
    assert second.exit_code == 1
    assert "still queued or running" in second.output
    assert (slurm.out / "run.json").read_bytes() == before
    assert "1_1 running" in slurm.detach().output
    assert slurm.count("submissions") == 1

    slurm.run_job("1_1")
    (slurm.home / "down").touch()
    assert "The same train-grid command writes the results" in cli("status", slurm.out).output
    train(tiny(**GRID), slurm.out)
    assert (slurm.out / "results.csv").read_bytes() == (single.path / "results.csv").read_bytes()
    assert "Finished." in cli("status", slurm.out).output


def test_jobs_are_found_even_if_the_command_died_before_it_recorded_their_ids(slurm):
    slurm.detach()
    record = slurm.out / "jobs.json"
    record.write_text(json.dumps(json.loads(record.read_text()) | {"cells": {}}))
    assert "still queued or running" in slurm.detach().output
    assert slurm.count("submissions") == 1


def test_status_shows_the_error_of_a_detached_job(slurm, monkeypatch):
    def fail(*arguments):
        raise fasticl.BackendError("Even one model does not fit in memory.")

    slurm.detach()
    monkeypatch.setattr("fasticl.training.slurm_submit.train_cells", fail)
    slurm.run_job("1_0")
    assert "The last run failed: Even one model does not fit" in cli("status", slurm.out).output


def test_a_refused_submission_leaves_the_folder_free(slurm):
    (slurm.home / "sbatch").write_text("#!/bin/sh\necho 'sbatch: error: invalid partition' >&2; exit 1\n")
    slurm.show()
    assert "Slurm refused the jobs: sbatch: error: invalid partition" in slurm.detach().output
    assert not (slurm.out / "jobs.json").exists()


def test_a_damaged_jobs_file_is_named_in_the_error(slurm):
    slurm.detach()
    (slurm.out / "jobs.json").write_text('{"cluster": 3')
    for result in (slurm.detach(), cli("status", slurm.out)):
        assert "jobs.json" in result.output
        assert "Delete it" in result.output


def test_detach_takes_on_or_off(slurm):
    result = cli("train-grid", *options(executor="slurm", slurm="detach=later", out=slurm.out))
    assert "give on or off" in result.output
