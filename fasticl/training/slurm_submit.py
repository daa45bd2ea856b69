"""Submits Slurm jobs through submitit, and defines the code that each job runs."""

import os
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import submitit

from fasticl.errors import BackendError, FasticlError, QueueError
from fasticl.grid.cell import Cell
from fasticl.store.code import check_datasets
from fasticl.store.files import cannot_write
from fasticl.store.jobs import Jobs
from fasticl.training.local import train_cells
from fasticl.training.worker import Callback, WorkerConfig

NUMBERS = ("timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node")  # submitit takes these with no slurm_ prefix
_REQUEUES = 1000
_REQUEUE_SIGNAL_SECONDS = 2
# Jobs are submitted with only these Slurm variables, which locate Slurm or hold the user's defaults. The others
# describe the allocation in which this command may itself be running.
_KEPT_VARIABLES = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SBATCH_", "SUBMITIT_PREEMPT_SIGNAL")
_DROPPED_VARIABLES = ("SBATCH_JOB_NAME", "SBATCH_ARRAY_INX", "SBATCH_WAIT")  # they would override the job script


class _SlurmJob(submitit.helpers.Checkpointable):
    """The callable that a job runs. It is requeued with the same arguments, as all its state is in the cells' files."""

    def __call__(self, cells: Sequence[Cell], config: WorkerConfig, jobs: Jobs) -> None:
        callback, message, job_id = Callback(), "", submitit.JobEnvironment().job_id
        with callback.catching_signals():  # submitit would ignore the SIGTERM by which Slurm ends a job
            try:
                check_datasets(config.folder, cells)
                train_cells(cells, config, callback)
            except FasticlError as error:
                message = str(error)
            if callback.interrupted:
                time.sleep(_REQUEUE_SIGNAL_SECONDS)  # in a pre-emption, submitit's signal to requeue comes next
                if jobs.is_in_grace_time(job_id):  # Slurm would send that signal only when the grace time ends
                    signal.raise_signal(signal.Signals[f"SIG{submitit.JobEnvironment.USR_SIG}"])
                sys.exit("Stopped by a signal, with checkpoints written.")
        jobs.leave_report(job_id, message)


@contextmanager
def _job_environment(name: str) -> Iterator[None]:
    """Sets up the environment that submitted jobs inherit, within a block."""
    kept = {
        key: value
        for key, value in os.environ.items()
        if key.startswith(_KEPT_VARIABLES) and key not in _DROPPED_VARIABLES
    }
    with submitit.helpers.clean_env():
        os.environ.update(kept, FASTICL_JOB_NAME=name)
        try:
            yield
        finally:
            del os.environ["FASTICL_JOB_NAME"]


def submit(shares: Sequence[Sequence[Cell]], config: WorkerConfig, jobs: Jobs, options: dict[str, Any]) -> list[str]:
    """Submits one job for each list of cells in `shares`, records the jobs in the folder, and returns their IDs."""
    record, count = jobs.submission, len(shares)
    parameters = {name if name in NUMBERS else f"slurm_{name}": value for name, value in options.items()}
    jobs.write()
    try:
        executor = submitit.AutoExecutor(
            jobs.logs, record.cluster, slurm_max_num_timeout=_REQUEUES, local_max_num_timeout=_REQUEUES
        )
        executor.update_parameters(name=record.name, **parameters)
        with _job_environment(record.name):
            submitted = executor.map_array(_SlurmJob(), shares, [config] * count, [jobs] * count)
    except RuntimeError as error:  # submitit's own errors, which quote sbatch
        with suppress(QueueError):
            if not jobs.alive():  # an sbatch that timed out may have submitted all the same
                jobs.forget()
        raise BackendError(f"Slurm refused the jobs: {str(error).strip()} Check the --slurm options.") from None
    except OSError as error:
        raise cannot_write(jobs.logs, error) from None
    record.cells |= {job.job_id: [cell.id for cell in share] for job, share in zip(submitted, shares)}
    jobs.write()
    return [job.job_id for job in submitted]
