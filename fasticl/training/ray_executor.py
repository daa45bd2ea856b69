"""Trains cells on the GPUs or cores of a Ray cluster, which may be a private one on this machine."""

import logging
import math
import os
import re
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from fasticl.backends import memory
from fasticl.backends.choose import by_shape
from fasticl.backends.stack import Engine
from fasticl.errors import BackendError, FasticlError
from fasticl.grid.cell import Cell
from fasticl.grid.machine import cores
from fasticl.settings.setting import pluralise
from fasticl.store.code import check_datasets
from fasticl.training.local import train_cells
from fasticl.training.progress import Progress, step_cost
from fasticl.training.worker import Callback, WorkerConfig

Resources = dict[str, float]
_RETRIES = 10
_RESUME = "Run the same command to resume from the checkpoints."
_PROCESS_BYTES = 700_000_000  # a worker's memory apart from its model: Python, PyTorch and the compiler
_GPU_PROCESS_BYTES = 4_000_000_000  # a guess at a GPU worker's host memory, with CUDA and torch.compile
_OBJECT_STORE_BYTES = 1 << 28  # only settings and source code pass through it. Ray's default is 30% of the memory
_CLUSTER_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"
_APPLE = re.compile(r"accelerator_type:M\d(-\w+)?")
_CPU_JOB_COST = 2e10  # about a second on one core, in units of `step_cost`. Shorter cells share a job


def _work(cells: Sequence[Cell], config: WorkerConfig, threads: int) -> str | None:
    """Trains the cells in a Ray worker. Returns the message of an error that the user can fix, or None on success."""
    if not config.folder.is_run():
        return (
            f"A Ray worker cannot see {config.folder.path}. Put --out on storage that every node mounts at that path."
        )
    try:
        check_datasets(config.folder, cells)
        train_cells(cells, config, Callback(), threads)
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
    private["num_cpus"] = max(cores(), torch.cuda.device_count()) if torch.cuda.device_count() else workers or cores()
    private["object_store_memory"] = _OBJECT_STORE_BYTES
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


def _usable_nodes(nodes: list[dict[str, Any]], backend: str) -> tuple[list[Resources], bool]:
    """Returns the resources of each node that can run a job, and whether the jobs use GPUs.

    Ray reports Apple Silicon as a GPU, but fasticl uses its CPU.
    """
    alive = [node["Resources"] for node in nodes if node["Alive"] and node["Resources"].get("CPU")]
    with_gpus = [node for node in alive if node.get("GPU") and not any(map(_APPLE.fullmatch, node))]
    return (with_gpus, True) if with_gpus and backend != "cpu" else (alive, False)


@dataclass
class _Job:
    """Cells of one shape, which one worker trains."""

    cells: Sequence[Cell]
    shape: int  # the same for all jobs whose cells have this shape
    memory: int = 0  # the bytes that were reserved when the job last started
    losses: int = 0  # how often its worker or node has died


class _RayJobQueue:
    """Runs jobs on a Ray cluster, each with the cores and memory that it needs, and retries those that are lost."""

    def __init__(self, ray: Any, config: WorkerConfig, callback: Progress, workers: int | None) -> None:
        self.ray, self.config, self.callback, self.workers = ray, config, callback, workers
        self.nodes, self.gpu = _usable_nodes(ray.nodes(), config.backend)
        # Ray limits a worker's threads to the cores that it reserves, and a GPU worker builds kernels on all of them.
        self.cores = max(1, min(int(node["CPU"] // node["GPU"]) for node in self.nodes)) if self.gpu else 1
        # Ray would never start a job that reserves more than this. An autoscaling cluster may have no node yet.
        self.most_memory = int(max((node.get("memory", 0) for node in self.nodes), default=_PROCESS_BYTES))
        self.memory: list[int] = []  # the bytes to reserve for a job, by shape
        self.waiting: deque[_Job] = deque()
        self.running: dict[Any, _Job] = {}

    def add(self, cells: Sequence[Cell]) -> None:
        """Divides cells of one shape into jobs."""
        needed = _GPU_PROCESS_BYTES if self.gpu else _PROCESS_BYTES + self._training_bytes(cells[0])
        self.memory.append(min(needed, self.most_memory))
        size = -(-len(cells) // self._slots(self.memory[-1]))
        if not self.gpu:
            size = max(1, min(size, int(_CPU_JOB_COST / (step_cost(cells[0]) * cells[0]["steps"]))))
        self.waiting += (_Job(cells[i : i + size], len(self.memory) - 1) for i in range(0, len(cells), size))

    def _training_bytes(self, cell: Cell) -> int:
        engine = Engine("cpu" if self.config.backend == "auto" else self.config.backend)
        return memory.model_bytes(engine, cell) + memory.evaluation_bytes(cell)

    def _slots(self, reserved: int) -> int:
        """Returns how many jobs run at once if each reserves this many bytes."""
        fit = sum(
            int(min(node["GPU" if self.gpu else "CPU"], node.get("memory", 0) // reserved if reserved else math.inf))
            for node in self.nodes
        )
        return self.workers or max(fit, 1)

    def run(self) -> None:
        slots = self._slots(min(self.memory, default=0))
        each = f"one GPU and {pluralise(self.cores, 'core')}" if self.gpu else "one core"
        self.callback.log(f"Ray: {pluralise(slots, 'worker')}, each with {each}.")
        # With any other max_retries, Ray retries a job that it killed for lack of memory without limit.
        # A process stays on the first GPU that it used, whichever Ray assigns next, so a GPU worker runs one job.
        options = {"num_cpus": self.cores, "num_gpus": int(self.gpu), "max_retries": 0, "max_calls": int(self.gpu)}
        remote = self.ray.remote(**options)(_work)
        try:
            while (self.waiting or self.running) and not self.callback.stop.is_set():
                while self.waiting and len(self.running) < slots:
                    job = self.waiting.popleft()
                    job.memory = self.memory[job.shape]
                    self.running[remote.options(memory=job.memory).remote(job.cells, self.config, self.cores)] = job
                for finished in self.ray.wait(list(self.running), timeout=1)[0]:
                    self._collect(finished, self.running.pop(finished))
                self.callback.poll(self.config.folder, [cell for job in self.running.values() for cell in job.cells])
        finally:
            for reference in self.running:
                self.ray.cancel(reference, force=True)

    def _collect(self, reference: Any, job: _Job) -> None:
        """Reads the outcome of a job that has ended. A job that is queued again resumes from its checkpoints."""
        errors = self.ray.exceptions
        try:
            if message := self.ray.get(reference):
                raise BackendError(message)
        except errors.RayTaskError as error:
            raise BackendError(f"A Ray job failed ({_last_line(error)}). {_RESUME}") from error
        except errors.OutOfMemoryError:
            self._reserve_more(job)
            self.waiting.appendleft(job)
        except errors.RayError as error:
            job.losses += 1
            if job.losses > _RETRIES:
                raise BackendError(
                    f"A Ray job lost its worker {job.losses} times ({_last_line(error)}). If the system killed it "
                    f"for lack of memory, lower --workers. {_RESUME}"
                ) from error
            self.waiting.appendleft(job)
        else:
            self.callback.poll(self.config.folder, job.cells, force=True)

    def _reserve_more(self, job: _Job) -> None:
        """Doubles the memory reserved for jobs like this one, so that fewer share a node. Raises at the limit."""
        if job.memory >= self.most_memory:
            raise BackendError(
                f"Ray killed a job for lack of memory, although the job had reserved all {job.memory / 1e9:.1f} GB of "
                f"the largest node. {memory.ADVICE} If other programs use that node's memory, stop them."
            )
        if self.memory[job.shape] == job.memory:  # otherwise, another job has already raised it
            self.memory[job.shape] = doubled = min(2 * job.memory, self.most_memory)
            self.callback.log(f"Ray killed a job for lack of memory; resuming with {doubled / 1e9:.1f} GB for each.")


def _last_line(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2]


def train_on_ray(cells: Sequence[Cell], config: WorkerConfig, callback: Progress, workers: int | None) -> None:
    """Divides the cells into Ray jobs, and runs up to `workers` of them at a time."""
    with _cluster(workers) as ray, callback.catching_signals():  # Ray sets handlers of its own as it starts
        try:
            scheduler = _RayJobQueue(ray, config, callback, workers)
            for group in by_shape(cells):
                scheduler.add(group)
            scheduler.run()
        except ray.exceptions.RayError as error:
            raise BackendError(f"Ray failed ({_last_line(error)}). {_RESUME}") from error
