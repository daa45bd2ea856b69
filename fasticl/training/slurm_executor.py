"""Submits cells to Slurm through submitit. A job that is pre-empted or times out is queued again."""

import shutil
from collections.abc import Sequence
from typing import Any

import submitit

from fasticl.backends.choose import by_shape
from fasticl.errors import FasticlError, SettingsError
from fasticl.grid.cell import Cell
from fasticl.settings.setting import suggest
from fasticl.training.job import Orders, Watch
from fasticl.training.local import train_cells
from fasticl.training.progress import Progress

_OPTIONS = (
    "cluster", "partition", "account", "qos", "constraint", "gres", "exclude", "comment",
    "timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node",
)  # fmt: skip
_GENERIC = ("timeout_min", "mem_gb", "cpus_per_task", "gpus_per_node")
_REQUEUES = 1000


class _Job(submitit.helpers.Checkpointable):
    """Queued again with the same arguments: all its state is in the cells' files."""

    def __call__(self, cells: Sequence[Cell], orders: Orders) -> str | None:
        try:
            train_cells(cells, orders, Watch())
        except FasticlError as error:
            return str(error)
        return None


def check_options(options: dict[str, Any]) -> dict[str, Any]:
    """The options, with their numbers read."""
    for name in options.keys() - set(_OPTIONS):
        raise SettingsError(f"--slurm has no option '{name}'. {suggest(name, _OPTIONS)}")
    for name in options.keys() & set(_GENERIC):
        if not str(options[name]).isdecimal():
            raise SettingsError(f"--slurm {name}={options[name]}: give a whole number.")
    if options.get("cluster", "slurm") not in ("slurm", "local"):
        raise SettingsError(f"--slurm cluster={options['cluster']}: give slurm or local.")
    if options.get("cluster") != "local" and not shutil.which("sbatch"):
        raise SettingsError(
            "--executor slurm needs sbatch, which is not on this machine. To try it here, add --slurm cluster=local."
        )
    return {name: int(value) if name in _GENERIC else value for name, value in options.items()}


def train_on_slurm(
    cells: Sequence[Cell], orders: Orders, watch: Progress, workers: int | None, options: dict[str, Any]
) -> None:
    options = {"timeout_min": 240} | options
    logs, cluster = orders.folder.path / "slurm", options.pop("cluster", "slurm")
    executor = submitit.AutoExecutor(logs, cluster, slurm_max_num_timeout=_REQUEUES, local_max_num_timeout=_REQUEUES)
    executor.update_parameters(name="fasticl", **{n if n in _GENERIC else f"slurm_{n}": v for n, v in options.items()})
    ordered, count = [cell for group in by_shape(cells) for cell in group], min(workers or 4, len(cells))
    shares = [ordered[i * len(cells) // count : (i + 1) * len(cells) // count] for i in range(count)]
    try:
        running = dict(zip(executor.map_array(_Job(), shares, [orders] * count), shares))
    except submitit.core.utils.FailedJobError as error:
        raise FasticlError(f"Slurm refused the jobs: {str(error).strip()} Check the --slurm options.") from None
    watch.say(f"Submitted {', '.join(job.job_id for job in running)}; their logs are in {logs}.")
    try:
        while running and not watch.stop.wait(0.5):
            for job in [job for job in running if job.done()]:
                try:
                    message = job.result()
                except submitit.core.utils.UncompletedJobError:
                    message = f"Slurm job {job.job_id} failed: see {job.paths.stderr}. The same command carries on."
                if message:
                    raise FasticlError(message)
                watch.look(orders.folder, running.pop(job), force=True)
            watch.look(orders.folder, [cell for share in running.values() for cell in share])
    finally:
        for job in running:
            job.cancel(check=False)
