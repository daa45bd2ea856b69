"""Training on a real Slurm cluster. The cluster has no accounting, so sacct is unavailable."""

import signal
import subprocess

import psutil
import pytest

import fasticl
from fasticl.store.cellfile import Record
from fasticl.store.folder import Folder
from fasticl.store.jobs import Jobs, Submission
from tests.helpers import assert_same_cells, cli, options, spawn, tiny, train, wait_for
from tests.slurm_cluster import one_node

pytestmark = pytest.mark.slow
pytest.importorskip("submitit")

GRID = dict(phi="40,80,120", steps=100_000)


@pytest.fixture(scope="module")
def slurm():
    with one_node() as cluster:
        yield cluster


@pytest.fixture
def submit(slurm, tmp_path, monkeypatch):
    """Yield a function that starts train-grid on the cluster. Commands run in this process find the cluster too."""
    monkeypatch.setenv("SLURM_CONF", slurm.env["SLURM_CONF"])
    started = []

    def start(*words, env=None, **settings):
        arguments = options(executor="slurm", checkpoint_every=0.1, out=tmp_path, **settings)
        started.append(spawn("train-grid", *arguments, *words, env=slurm.env | (env or {}), stdin=subprocess.DEVNULL))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()
    slurm.clear()


def step(folder, cell):
    record = Folder(folder).record(cell.id)
    return record.step if isinstance(record, Record) and record.state == "training" else 0


def finish(process, code):
    output = process.communicate(timeout=240)[0]
    assert process.returncode == code, output
    assert "Traceback" not in output
    return output


def test_requeued_suspended_and_cancelled_jobs_give_the_results_of_a_single_process(
    slurm, submit, tmp_path, tmp_path_factory
):
    single, cells = train(tiny(**GRID), tmp_path_factory.mktemp("single")), tiny(**GRID).cells
    # Submit as if from inside an allocation. The jobs' srun would fail if it inherited these variables.
    process = submit(**GRID, workers=3, env=dict(SLURM_CPU_BIND="nonsense", SLURM_NTASKS="7", SLURM_JOB_ID="999"))
    array = wait_for(slurm.queue, 60).popitem()[0].split("_")[0]
    actions = {0: ("scontrol", "requeue"), 1: ("scontrol", "suspend"), 2: ("scancel",)}

    def interrupt_started_jobs():
        assert process.poll() is None, process.communicate()[0]
        for index in [index for index in actions if step(tmp_path, cells[index])]:
            slurm.run(*actions.pop(index), f"{array}_{index}")
        return not actions

    wait_for(interrupt_started_jobs)
    family = {member.pid for member in slurm.processes()}
    listening = {c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN" and c.pid in family}
    assert listening == {"127.0.0.1"}
    wait_for(lambda: slurm.queue() == {f"{array}_0": "PENDING", f"{array}_1": "SUSPENDED"}, 60)
    assert f"{array}_1 suspended; " in cli("status", tmp_path).output.replace(".\n", "; ")
    slurm.run("scontrol", "update", f"JobId={array}_0", "StartTime=now")  # or else Slurm delays it by two minutes
    slurm.run("scontrol", "resume", f"{array}_1")

    output = finish(process, 1)
    assert f"Slurm job {array}_2 ended early (cancelled)" in output
    assert "1 cell unfinished. Run the same command to resume" in output

    assert "1 cell, 1 of them from checkpoints" in finish(submit("--slurm", "detach=on", **GRID, workers=3), 0)
    wait_for(lambda: not slurm.queue())
    assert "writes the results" in cli("status", tmp_path).output
    assert "already trained" in finish(submit("--slurm", "detach=on", **GRID, workers=3), 0)
    assert (tmp_path / "results.csv").read_bytes() == (single.path / "results.csv").read_bytes()
    assert_same_cells(single, fasticl.Run(tmp_path))


@pytest.mark.parametrize("name", ["SIGHUP", "SIGINT"])
def test_closing_the_terminal_leaves_the_jobs_running_and_ctrl_c_cancels_them(name, slurm, submit, tmp_path):
    process = submit(steps=10_000_000)
    wait_for(lambda: step(tmp_path, tiny(steps=10_000_000).cells[0]))
    process.send_signal(signal.Signals[name])
    process.wait(60)

    if name == "SIGINT":
        assert "run the same command to resume" in finish(process, 130)
        assert not slurm.queue()
        assert "Not running" in cli("status", tmp_path).output
    else:
        assert list(slurm.queue().values()) == ["RUNNING"]
        assert "Running" in cli("status", tmp_path).output
        second = cli("train-grid", *options(steps=10_000_000, out=tmp_path))
        assert "still queued or running" in second.output
        slurm.run(*second.output.split("stop them with: ")[1].split())
        wait_for(lambda: "Not running" in cli("status", tmp_path).output, 60)


def test_a_job_that_is_pre_empted_with_a_grace_time_queues_itself_again(slurm, submit, tmp_path):
    finish(submit("--slurm", "partition=spare", "--slurm", "detach=on", steps=10_000_000), 0)
    wait_for(lambda: step(tmp_path, tiny(steps=10_000_000).cells[0]))
    (job,) = slurm.queue()
    slurm.run("sbatch", "--cpus-per-task=4", "--output=/dev/null", "--wrap=sleep 300")
    wait_for(lambda: slurm.queue().get(job) in ("PENDING", None), 60)
    assert slurm.queue().get(job) == "PENDING"


def test_a_job_that_asks_for_more_time_than_its_partition_gives_is_not_waited_for(submit):
    assert "PartitionTimeLimit" in finish(submit("--slurm", "partition=short"), 1)


def test_a_held_job_is_recognised_as_stuck_and_as_having_no_account(slurm, submit, tmp_path):
    jobs = Jobs(tmp_path, Submission("slurm"))
    slurm.run("sbatch", "--hold", f"--job-name={jobs.submission.name}", "--output=/dev/null", "--wrap=true")
    (state,) = jobs.states().values()
    assert state.stuck
    assert not state.has_account
