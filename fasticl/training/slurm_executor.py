"""Trains cells in Slurm jobs, and follows them to their end. One job's fate never stops the others."""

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
_BAD_LUCK = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL", "TIMEOUT")  # ends that another try may escape
_RESUBMISSIONS = 10
_POLL_SECONDS = (1.0, 30.0)  # at first and at most: squeue burdens a controller that everyone shares
_SILENCE_SECONDS = 600.0
_CANCEL_SECONDS = 45.0  # Slurm kills a cancelled job after 30, by default


def check_options(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with their numbers read."""
    if sys.platform == "win32":
        raise SettingsError("--executor slurm does not run on Windows. Run the command on the cluster's login node.")
    reject_unknown(options, _OPTIONS, "--slurm has no option")
    for name in options.keys() & set(NUMBERS):
        if not str(options[name]).isdecimal():
            raise SettingsError(f"--slurm {name}={options[name]}: give a whole number.")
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
    options = {"timeout_min": 240} | options
    cluster, detach = options.pop("cluster", "slurm"), options.pop("detach", False)
    clusters = os.environ.get("SBATCH_CLUSTERS") or os.environ.get("SLURM_CLUSTERS")
    jobs = Jobs(config.folder.path, Submission(cluster, clusters=clusters))
    run = _JobMonitor(cells, config, callback, jobs, options)
    with _hanging_up_leaves_the_jobs():
        run.submit_all(workers or 4)
        if detach and not callback.stop.is_set():
            raise Detached(
                f"The jobs go on without this command. 'fasticl status {config.folder.path}' shows how far they are. "
                "When they have ended, the same command writes the results."
            )
        run.follow()


@contextmanager
def _hanging_up_leaves_the_jobs() -> Iterator[None]:
    """A closed terminal ends this command at once, and is not taken for Ctrl-C."""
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
    def __init__(
        self, cells: Sequence[Cell], config: WorkerConfig, callback: Progress, jobs: Jobs, options: dict[str, Any]
    ) -> None:
        self.cells = {cell.id: cell for group in by_shape(cells) for cell in group}
        self.config, self.callback, self.jobs, self.options = config, callback, jobs, options
        self.alive: dict[str, JobState] = {}
        self.faults: list[str] = []
        self.resubmissions: Counter[str] = Counter()  # by cell

    def submit_all(self, workers: int) -> None:
        rest = self._unfinished(list(self.cells.values()))
        if count := min(workers, len(rest)):
            self._submit([rest[i * len(rest) // count : (i + 1) * len(rest) // count] for i in range(count)])

    def follow(self) -> None:
        began = asked = answered = time.monotonic()
        while self.alive and not self.callback.stop.wait(_POLL_SECONDS[0] / 2):
            self.callback.look(self.config.folder, [cell for job_id in self.alive for cell in self._share(job_id)])
            now, (least, most) = time.monotonic(), _POLL_SECONDS
            if now - asked < min(max((now - began) / 20, least), most) and not self.jobs.all_reported():
                continue
            try:
                states = self.jobs.states()
            except QueueError as error:
                if now - answered > _SILENCE_SECONDS:
                    raise QueueError(f"Slurm has not answered for {format_duration(now - answered)}. {error}") from None
                if asked == answered and not self.callback.stop.is_set():
                    self.callback.log("Slurm does not answer; trying again.")
                asked = time.monotonic()
            else:
                asked = answered = time.monotonic()
                self._hear(states)
        if self.callback.stop.is_set():
            self._cancel()
            return
        self.jobs.forget()
        if left := self._unfinished(list(self.cells.values())):
            raise BackendError(
                f"{' '.join(dict.fromkeys(self.faults))} Slurm left {pluralise(len(left), 'cell')} unfinished. "
                "The same command carries on from the checkpoints.".strip()
            )

    def _share(self, job_id: str) -> list[Cell]:
        return [self.cells[cell_id] for cell_id in self.jobs.submission.cells[job_id] if cell_id in self.cells]

    def _unfinished(self, cells: list[Cell]) -> list[Cell]:
        with suppress(OSError):
            os.listdir(self.config.folder.path / "cells")  # makes NFS drop what it remembers of the folder
        self.callback.look(self.config.folder, cells, force=True)
        return self.callback.unfinished(cells)

    def _submit(self, shares: list[list[Cell]]) -> None:
        ids = submit(shares, self.config, self.jobs, self.options)
        self.alive |= dict.fromkeys(ids, JobState("PENDING"))
        self.callback.log(f"Submitted {', '.join(ids)}; their logs are in {self.jobs.logs}.")

    def _hear(self, states: dict[str, JobState]) -> None:
        before, now = self.alive, {job_id: states[job_id] for job_id in self.alive}
        self.alive = {job_id: state for job_id, state in now.items() if state.alive}
        if news := {job_id: state for job_id, state in self.alive.items() if str(state) != str(before[job_id])}:
            self.callback.log(f"Slurm: {format_states(news)}.")
        for job_id, state in now.items():
            if not state.alive and (left := self._unfinished(self._share(job_id))):
                self._lost(job_id, state, left)
        if self.alive and all(state.stuck for state in self.alive.values()):
            raise BackendError(
                f"Slurm will not start the jobs that are left: {format_states(self.alive)}. Release them with scontrol, or "
                f"run '{self.jobs.how_to_cancel(self.alive)}' and mend the --slurm options. "
                "Then the same command carries on."
            )

    def _lost(self, job_id: str, state: JobState, left: list[Cell]) -> None:
        ended = f"Slurm job {job_id} ended early ({state})"
        if state.name in _BAD_LUCK and self.resubmissions[left[0].id] < _RESUBMISSIONS:
            self.resubmissions.update(cell.id for cell in left)
            self.callback.log(f"{ended}; submitting its cells again.")
            del self.jobs.submission.cells[job_id]
            try:
                self._submit([left])
            except FasticlError as error:
                self.faults.append(f"{ended}. {error}")
            return
        self.faults.append(self.jobs.report(job_id) or f"{ended}: see {self.jobs.logs / f'{job_id}_0_log.err'}.")
        if self.alive:
            self.callback.log(f"{self.faults[-1]} The other jobs go on.")

    def _cancel(self) -> None:
        """Waits for the jobs to write their checkpoints and go, so that the folder is free when the command ends."""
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
