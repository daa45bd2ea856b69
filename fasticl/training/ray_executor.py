"""Trains cells on the GPUs or cores of a Ray cluster, which may be a private one on this machine."""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

from fasticl.backends.choose import by_shape
from fasticl.errors import BackendError, FasticlError
from fasticl.grid.cell import Cell
from fasticl.grid.machine import cores
from fasticl.training.local import train_cells
from fasticl.training.progress import Progress, step_cost
from fasticl.training.worker import Callback, WorkerConfig

_RETRIES = 10
_CLUSTER_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_APPLE = re.compile(r"accelerator_type:M\d(-\w+)?")
_CPU_JOB_COST = 2e10  # about a second on one core, in units of `step_cost`. Shorter cells share a job


def _work(cells: Sequence[Cell], config: WorkerConfig) -> str | None:
    """Trains the cells in a Ray worker. Returns the message of an error that the user can fix, or None on success."""
    if not config.folder.is_run():
        return (
            f"A Ray worker cannot see {config.folder.path}. Put --out on storage that every node mounts at that path."
        )
    try:
        train_cells(cells, config, Callback(), threads=1)
    except FasticlError as error:
        return str(error)
    return None


@contextmanager
def _on_loopback() -> Iterator[None]:
    """Switches Ray to single-node mode within a block, so that it listens only on 127.0.0.1.

    Ray's daemons read the environment variable. This process read it when it imported Ray, so Ray's constant is set
    too.
    """
    from ray._private import ray_constants

    if not hasattr(ray_constants, "ENABLE_RAY_CLUSTER"):
        raise BackendError("This version of Ray cannot be kept to loopback. Start Ray yourself, and set RAY_ADDRESS.")
    variable, constant = os.environ.get(_CLUSTER_SWITCH), ray_constants.ENABLE_RAY_CLUSTER
    os.environ[_CLUSTER_SWITCH], ray_constants.ENABLE_RAY_CLUSTER = "0", False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = constant
        if variable is None:
            del os.environ[_CLUSTER_SWITCH]
        else:
            os.environ[_CLUSTER_SWITCH] = variable


@contextmanager
def _cluster(workers: int | None) -> Iterator[Any]:
    """Yields the `ray` module, connected to a cluster.

    It uses an existing connection, or else the cluster at RAY_ADDRESS, or else a private one that listens only on
    loopback.
    """
    address = os.environ.get("RAY_ADDRESS")
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if ray.is_initialized():
        yield ray
        return
    private: dict[str, Any] = {"include_dashboard": False, "_node_ip_address": "127.0.0.1"}
    private["num_cpus"] = workers or cores()
    with nullcontext() if address else _on_loopback():
        try:
            ray.init(
                address or "local", logging_level=logging.ERROR, log_to_driver=False, **({} if address else private)
            )
        except (ConnectionError, ValueError) as error:
            raise BackendError(
                f"Cannot start or reach Ray ({error}). Check RAY_ADDRESS, or unset it to run here."
            ) from None
        try:
            yield ray
        finally:
            ray.shutdown()


def _count_gpus(nodes: list[dict[str, Any]]) -> int:
    """Counts the cluster's GPUs. Ray reports Apple Silicon as a GPU, but fasticl uses its CPU, so it is left out."""
    resources = [node["Resources"] for node in nodes if node["Alive"]]
    return sum(
        int(node_resources.get("GPU", 0))
        for node_resources in resources
        if not any(map(_APPLE.fullmatch, node_resources))
    )


def train_on_ray(cells: Sequence[Cell], config: WorkerConfig, callback: Progress, workers: int | None) -> None:
    """Divides the cells into Ray jobs, and runs up to `workers` of them at a time."""
    with _cluster(workers) as ray, callback.catching_signals():  # Ray sets handlers of its own as it starts
        gpus = _count_gpus(ray.nodes()) if config.backend != "cpu" else 0
        slots = workers or gpus or int(ray.cluster_resources().get("CPU", 1))
        callback.log(f"Ray: {slots} workers, each with one {'GPU' if gpus else 'core'}.")
        jobs = []
        for group in by_shape(cells):
            size = -(-len(group) // slots)
            if not gpus:
                size = max(1, min(size, int(_CPU_JOB_COST / (step_cost(group[0]) * group[0]["steps"]))))
            jobs += [group[first : first + size] for first in range(0, len(group), size)]
        # Ray runs a lost worker's job again, and the job starts from its cells' checkpoints.
        # A process stays on the first GPU that it used, whichever Ray assigns next, so a GPU worker runs one job.
        remote = ray.remote(num_cpus=1, num_gpus=min(gpus, 1), max_retries=_RETRIES, max_calls=1 if gpus else 0)(_work)
        running: dict[Any, Sequence[Cell]] = {}
        try:
            while (jobs or running) and not callback.stop.is_set():
                while jobs and len(running) < slots:
                    running[remote.remote(jobs[0], config)] = jobs[0]
                    del jobs[0]
                for finished in ray.wait(list(running), timeout=1)[0]:
                    if message := ray.get(finished):
                        raise BackendError(message)
                    callback.poll(config.folder, running.pop(finished), force=True)
                callback.poll(config.folder, [cell for job in running.values() for cell in job])
        except ray.exceptions.RayError as error:
            cause = str(error).strip().splitlines()[-1]
            raise BackendError(
                f"A Ray job failed ({cause}). Run the same command to resume from the checkpoints."
            ) from error
        finally:
            for job in running:
                ray.cancel(job, force=True)
