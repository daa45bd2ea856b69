"""Trains cells in Slurm jobs, and monitors the jobs until they end. The failure of one job never stops the others."""

import os
import shutil
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from fasticl.backends.choose import by_shape
from fasticl.errors import BackendError, Detached, FasticlError, QueueError, SettingsError
from fasticl.grid.cell import Cell
from fasticl.settings.setting import format_duration, pluralise, reject_unknown
from fasticl.store.jobs import Jobs, JobState, Submission, format_states
from fasticl.training.progress import Progress
from fasticl.training.slurm_submit import NUMBERS, submit
from fasticl.training.worker import WorkerConfig

_OPTIONS = ("cluster", "detach", "partition", "account", "qos", "constraint", "gres", "exclude", "comment", *NUMBERS)
_SWITCH = {"on": True, "true": True, "off": False, "false": False}
_RETRYABLE_STATES = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "TIMEOUT")  # a job that ends like this is resubmitted
_RESUBMISSIONS = 10
_POLL_SECONDS = (1.0, 30.0)  # the first and the longest interval. Each squeue loads the cluster's shared controller
_SILENCE_SECONDS = 600.0  # how long squeue may keep failing before the command gives up
_CANCEL_SECONDS = 45.0  # by default, Slurm kills a cancelled job after 30 seconds


def check_options(options: dict[str, Any]) -> dict[str, Any]:
    """Validates the --slurm options, and returns them with their numbers and `detach` parsed."""
    if sys.platform == "win32":
        raise SettingsError("--executor slurm does not run on Windows. Run the command on the cluster's login node.")
    reject_unknown(options, _OPTIONS, "--slurm has no option")
    for name in options.keys() & set(NUMBERS):
        if not str(options[name]).isdecimal():
            raise SettingsError(f"--slurm {name}={options[name]}: give a non-negative integer.")
    if options.get("cluster", "slurm") not in ("slurm", "local"):
        raise SettingsError(f"--slurm cluster={options['cluster']}: give slurm or local.")
    if (detach := _SWITCH.get(str(options.get("detach", "off")).lower())) is None:
        raise SettingsError(f"--slurm detach={options['detach']}: give on or off.")
    for program in ("sbatch", "srun", "squeue", "scancel"):
        if options.get("cluster") != "local" and not shutil.which(program):
            raise SettingsError(
                f"--executor slurm needs {program}, which is not on this machine. "
                "To try it here, add --slurm cluster=local."
            )
    return {name: int(value) if name in NUMBERS else value for name, value in options.items()} | {"detach": detach}


def train_on_slurm(
    cells: Sequence[Cell], config: WorkerConfig, callback: Progress, workers: int | None, options: dict[str, Any]
) -> None:
    """Submits the cells in up to `workers` jobs and waits for them. With the option `detach`, it raises `Detached`."""
    options = {"timeout_min": 240} | options
    cluster, detach = options.pop("cluster", "slurm"), options.pop("detach", False)
    clusters = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    jobs = Jobs(config.folder.path, Submission(cluster, clusters=clusters))
    monitor = _JobMonitor(cells, config, callback, jobs, options)
    with _exit_on_hang_up():
        monitor.submit_all(workers or 4)
        if detach and not callback.stop.is_set():
            raise Detached(
                f"The jobs continue without this command. 'fasticl status {config.folder.path}' shows their progress. "
                "When they have ended, the same command writes the results."
            )
        monitor.follow()


@contextmanager
def _exit_on_hang_up() -> Iterator[None]:
    """Makes a closed terminal end this command at once. Unlike Ctrl-C, that leaves the jobs running."""
    handler = signal.getsignal(signal.SIGHUP)
    caught = callable(handler) and threading.current_thread() is threading.main_thread()
    if caught:
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        yield
    finally:
        if caught:
            signal.signal(signal.SIGHUP, handler)


class _JobMonitor:
    """Submits Slurm jobs, polls their states, and resubmits the cells of jobs that the cluster interrupted."""

    def __init__(
        self, cells: Sequence[Cell], config: WorkerConfig, callback: Progress, jobs: Jobs, options: dict[str, Any]
    ) -> None:
        self.cells = {cell.id: cell for group in by_shape(cells) for cell in group}
        self.config, self.callback, self.jobs, self.options = config, callback, jobs, options
        self.alive: dict[str, JobState] = {}
        self.errors: list[str] = []
        self.resubmissions: Counter[str] = Counter()  # by cell ID

    def submit_all(self, workers: int) -> None:
        """Divides the unfinished cells evenly among up to `workers` jobs, and submits them."""
        unfinished = self._unfinished(list(self.cells.values()))
        if count := min(workers, len(unfinished)):
            self._submit(
                [unfinished[i * len(unfinished) // count : (i + 1) * len(unfinished) // count] for i in range(count)]
            )

    def follow(self) -> None:
        """Waits for the jobs to end, or cancels them if told to stop. Raises if they leave any cell unfinished."""
        began = polled = answered = time.monotonic()
        while self.alive and not self.callback.stop.wait(_POLL_SECONDS[0] / 2):
            self.callback.poll(self.config.folder, [cell for job_id in self.alive for cell in self._cells_of(job_id)])
            now, (shortest, longest) = time.monotonic(), _POLL_SECONDS
            if now - polled < min(max((now - began) / 20, shortest), longest) and not self.jobs.all_reported():
                continue
            try:
                states = self.jobs.states()
            except QueueError as error:
                if now - answered > _SILENCE_SECONDS:
                    raise QueueError(f"Slurm has not answered for {format_duration(now - answered)}. {error}") from None
                if polled == answered and not self.callback.stop.is_set():
                    self.callback.log("Slurm does not answer; trying again.")
                polled = time.monotonic()
            else:
                polled = answered = time.monotonic()
                self._update_states(states)
        if self.callback.stop.is_set():
            self._cancel()
            return
        self.jobs.forget()
        if left := self._unfinished(list(self.cells.values())):
            raise BackendError(
                f"{' '.join(dict.fromkeys(self.errors))} Slurm left {pluralise(len(left), 'cell')} unfinished. "
                "Run the same command to resume from the checkpoints.".strip()
            )

    def _cells_of(self, job_id: str) -> list[Cell]:
        return [self.cells[cell_id] for cell_id in self.jobs.submission.cells[job_id] if cell_id in self.cells]

    def _unfinished(self, cells: list[Cell]) -> list[Cell]:
        """Reads the cells' files, and returns the cells that still need training."""
        with suppress(OSError):
            os.listdir(self.config.folder.path / "cells")  # makes NFS refresh its cache of the folder
        self.callback.poll(self.config.folder, cells, force=True)
        return self.callback.unfinished(cells)

    def _submit(self, shares: list[list[Cell]]) -> None:
        ids = submit(shares, self.config, self.jobs, self.options)
        self.alive |= dict.fromkeys(ids, JobState("PENDING"))
        self.callback.log(f"Submitted {', '.join(ids)}; their logs are in {self.jobs.logs}.")

    def _update_states(self, states: dict[str, JobState]) -> None:
        """Logs changes in the jobs' states, and handles jobs that ended early.

        Raises if all remaining jobs are stuck.
        """
        before, now = self.alive, {job_id: states[job_id] for job_id in self.alive}
        self.alive = {job_id: state for job_id, state in now.items() if state.alive}
        if changed := {job_id: state for job_id, state in self.alive.items() if str(state) != str(before[job_id])}:
            self.callback.log(f"Slurm: {format_states(changed)}.")
        for job_id, state in now.items():
            if not state.alive and (left := self._unfinished(self._cells_of(job_id))):
                self._handle_early_exit(job_id, state, left)
        if self.alive and all(state.stuck for state in self.alive.values()):
            raise BackendError(
                f"Slurm will not start the jobs that are left: {format_states(self.alive)}. "
                f"Release them with scontrol, or run '{self.jobs.how_to_cancel(self.alive)}' and fix the --slurm "
                "options. Then run the same command to resume."
            )

    def _handle_early_exit(self, job_id: str, state: JobState, left: list[Cell]) -> None:
        """Resubmits the unfinished cells of a job that the cluster interrupted, or else records the job's error."""
        ended = f"Slurm job {job_id} ended early ({state})"
        if state.name in _RETRYABLE_STATES and self.resubmissions[left[0].id] < _RESUBMISSIONS:
            self.resubmissions.update(cell.id for cell in left)
            self.callback.log(f"{ended}; submitting its cells again.")
            del self.jobs.submission.cells[job_id]
            try:
                self._submit([left])
            except FasticlError as error:
                self.errors.append(f"{ended}. {error}")
            return
        self.errors.append(self.jobs.report(job_id) or f"{ended}: see {self.jobs.logs / f'{job_id}_0_log.err'}.")
        if self.alive:
            self.callback.log(f"{self.errors[-1]} The other jobs continue.")

    def _cancel(self) -> None:
        """Cancels the jobs, and waits for them to save and exit, so that the folder is free when the command ends."""
        self.callback.log("Cancelling the jobs.")
        deadline = time.monotonic() + _CANCEL_SECONDS
        try:
            self.jobs.cancel()
            while alive := self.jobs.alive():
                if time.monotonic() > deadline:
                    raise self.jobs.busy(alive)
                time.sleep(_POLL_SECONDS[0])
            self.jobs.forget()
        except FasticlError as error:
            self.callback.log(str(error))
