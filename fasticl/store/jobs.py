"""Records, queries and cancels the Slurm jobs that train in a run folder.

The jobs outlive the command that submitted them, so the folder lists them in jobs.json.
"""

import os
import platform
import re
import subprocess
import uuid
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import psutil

from fasticl.errors import QueueError, RunFolderError
from fasticl.store.files import atomic_write, read_json, read_with_retry, write_json
from fasticl.store.slurm_reasons import is_permanent

# GONE, and the states that squeue(1) describes as terminated. A job in any other state may still write to the folder.
_ENDED = re.compile("GONE|BOOT_FAIL|CANCELLED|COMPLETED|DEADLINE|FAILED|NODE_FAIL|OUT_OF_MEMORY|PREEMPTED|TIMEOUT")
_HELD_STATES = ("SPECIAL_EXIT", "RESV_DEL_HOLD")
_COMMAND_TIMEOUT_SECONDS = 60


class JobState(NamedTuple):
    """A job's state and its reason, as squeue reports them. The state is "GONE" once Slurm has forgotten the job."""

    name: str
    reason: str = ""
    has_account: bool = True

    @property
    def alive(self) -> bool:
        return not _ENDED.fullmatch(self.name)

    @property
    def stuck(self) -> bool:
        """Whether the job cannot start without help, because it is held or requests resources that it can never get."""
        if self.reason == "InvalidAccount" and not self.has_account:
            return False  # a cluster without accounting may give this reason, and then start the job by backfilling
        # A job that has started may still show the reason for which it last waited.
        return self.name in _HELD_STATES or (self.name in ("PENDING", "REQUEUE_HOLD") and is_permanent(self.reason))

    def __str__(self) -> str:
        waiting = self.reason not in ("", "None") and (self.name == "PENDING" or self.stuck)
        return self.name.lower().replace("_", " ") + (f" ({self.reason})" if waiting else "")


@dataclass
class Submission:
    """The contents of jobs.json."""

    cluster: str  # "slurm", or "local" for processes on `host`
    host: str = field(default_factory=platform.node)
    # The name is stored before submitting, so the jobs can be found even if the command dies before it gets their IDs.
    name: str = field(default_factory=lambda: f"fasticl-{uuid.uuid4().hex[:8]}")
    clusters: str | None = None  # sbatch's --clusters, where the environment sets it
    cells: dict[str, list[str]] = field(default_factory=dict)  # cell IDs, by job ID


class Jobs:
    """The jobs of one submission, whether they run on Slurm or as local processes."""

    def __init__(self, folder: Path, submission: Submission) -> None:
        self.folder, self.submission = folder, submission
        self.logs = folder / "slurm"

    @classmethod
    def read(cls, folder: Path) -> "Jobs | None":
        """Returns the jobs that the folder records, or None if it has no jobs.json."""
        try:
            submission = read_json(folder / "jobs.json", Submission, "Delete it once squeue shows no job of this run.")
        except RunFolderError as error:
            raise QueueError(str(error)) from None
        return cls(folder, submission) if submission else None

    def write(self) -> None:
        write_json(self.folder / "jobs.json", self.submission)

    def forget(self) -> None:
        """Deletes jobs.json and submitit's temporary files. Call it only when every job has ended."""
        with suppress(OSError):
            (self.folder / "jobs.json").unlink()
            for pattern in ("*.save_tmp", "[0-9a-f]" * 32 + ".pkl", ".submission_file_*"):  # submitit's temporaries
                for leftover in self.logs.glob(pattern):
                    leftover.unlink()

    def _report_file(self, job_id: str) -> Path:
        return self.logs / f"{self.submission.name}-{job_id}.txt"

    def leave_report(self, job_id: str, error: str) -> None:
        """Records that a job is ending. `error` is its error message, and is empty if the job finished its cells."""
        atomic_write(self._report_file(job_id), error)

    def report(self, job_id: str) -> str | None:
        """Returns what the job passed to `leave_report`, or None if it has not reported."""
        try:
            return read_with_retry(self._report_file(job_id)).decode(errors="replace")
        except OSError:
            return None

    def all_reported(self) -> bool:
        return bool(self.submission.cells) and all(self.report(job) is not None for job in self.submission.cells)

    def states(self) -> dict[str, JobState]:
        """Returns the state of every job, by job ID.

        Slurm is not queried once all jobs have reported, so a finished folder can be moved to a machine without Slurm.
        """
        states = dict.fromkeys(self.submission.cells, JobState("GONE"))
        if not self.all_reported():
            local = self.submission.cluster == "local"
            states |= dict.fromkeys(self._processes(), JobState("RUNNING")) if local else self._queue()
        for job_id in states:
            if (error := self.report(job_id)) is not None:
                states[job_id] = JobState("FAILED" if error else "COMPLETED")
        return states

    def alive(self) -> dict[str, JobState]:
        return {job_id: state for job_id, state in self.states().items() if state.alive}

    def is_in_grace_time(self, job_id: str) -> bool:
        """Whether the job has been chosen for pre-emption, and Slurm lets it run a little longer."""
        with suppress(QueueError):
            if self.submission.cluster != "local":
                arguments = f"--jobs={job_id}", "--states=running", "--noheader", "--Format=PreemptTime"
                return any(character.isdigit() for character in self._run_slurm_command("squeue", *arguments))
        return False

    def cancel(self) -> None:
        if self.submission.cluster != "local":
            self._run_slurm_command("scancel")
            return
        for process in (process for family in self._processes().values() for process in family):
            with suppress(psutil.Error):
                process.terminate()

    def how_to_cancel(self, alive: dict[str, JobState]) -> str:
        """Returns the shell command that cancels the jobs."""
        if self.submission.cluster == "local":
            return f"kill {' '.join(alive)}"
        return " ".join(["scancel", *self._selection()])

    def busy(self, alive: dict[str, JobState]) -> RunFolderError:
        """Returns the error for a folder in which these jobs have not yet ended."""
        return RunFolderError(
            f"Slurm jobs are still queued or running in {self.folder}: {format_states(alive)}. "
            "'fasticl status' shows their progress. Run the same command when they have ended, "
            f"or stop them with: {self.how_to_cancel(alive)}"
        )

    def _selection(self) -> list[str]:
        """Returns the options that restrict squeue or scancel to this submission."""
        clusters = [f"--clusters={self.submission.clusters}"] if self.submission.clusters else []
        return [f"--name={self.submission.name}", *clusters]

    def _queue(self) -> dict[str, JobState]:
        """Returns the jobs' states from squeue. It does not use sacct, which many clusters lack."""
        lines = self._run_slurm_command(
            "squeue", "--all", "--array", "--states=all", "--noheader", "--format=%i|%T|%r|account=%a"
        ).splitlines()
        states = {}
        for line in (line for line in lines if line.count("|") >= 2):
            job_id, name, rest = line.strip().split("|", 2)
            reason, _, account = rest.partition("|account=")
            states[job_id] = JobState(name, reason, account != "(null)")
        return states

    def _run_slurm_command(self, program: str, *arguments: str) -> str:
        """Runs squeue or scancel on this submission's jobs, and returns its output."""
        # A user's defaults, such as SQUEUE_PARTITION, would hide jobs.
        env = {name: value for name, value in os.environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
        command = [program, *self._selection(), *arguments]
        try:
            result = subprocess.run(
                command, env=env, capture_output=True, text=True, errors="replace", timeout=_COMMAND_TIMEOUT_SECONDS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise self._unknown_state_error(str(error)) from None
        if result.returncode:
            raise self._unknown_state_error(" ".join(result.stderr.split()) or f"{program} failed")
        return result.stdout

    def _processes(self) -> dict[str, list[psutil.Process]]:
        """Returns the processes of each local job, by job ID.

        A local job has a controller, whose process ID is the job's ID, and a worker that may outlive the controller.
        """
        if self.submission.host != platform.node():
            raise self._unknown_state_error("they are processes on another machine")
        found = defaultdict(list)
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if not any(word.startswith("submitit.") for word in process.cmdline()):
                    continue
                if (env := process.environ()).get("FASTICL_JOB_NAME") == self.submission.name:
                    found[env.get("SUBMITIT_LOCAL_JOB_ID", str(process.pid))].append(process)
        return found

    def _unknown_state_error(self, cause: str) -> QueueError:
        return QueueError(
            f"Cannot tell whether the jobs named {self.submission.name} are still running ({cause}). "
            f"Try again on {self.submission.host}, or delete {self.folder / 'jobs.json'} if they have ended."
        )


def format_states(states: dict[str, JobState]) -> str:
    """Groups the jobs by state, as in '7_0, 7_1 running; 7_2 pending (Resources)'."""
    groups = defaultdict(list)
    for job_id, state in states.items():
        groups[str(state)].append(job_id)
    return "; ".join(
        f"{', '.join(ids) if len(ids) <= 4 else f'{ids[0]} and {len(ids) - 1} more'} {state}"
        for state, ids in groups.items()
    )
