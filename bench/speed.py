"""Compares fasticl's model-steps per second with a plain PyTorch loop, vmap under torch.compile, and JAX.

Each workload is a preset exactly as `train-grid` runs it. Every method computes the same gradient and takes the same
optimiser step, on the same cores or GPU. fasticl generates its data during the step, whereas the baselines are given a
finished batch. On a CPU, each baseline runs one process per core. JAX is timed only on a CPU, and only if it is
installed. vmap is left out where a long scan makes it too slow to compile.

The methods take turns in each round, so that a drift in the machine's speed affects them all alike.
"""

import ctypes
import importlib.util
import json
import multiprocessing
import os
import platform
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import click
import platformdirs
import torch

from bench import baselines
from bench.machine import describe_machine, figure, markdown, with_spread
from bench.workloads import WITH_BASELINES, WORKLOADS, cell_of, flops
from fasticl.backends.choose import choose, fresh_stack, verify_engine
from fasticl.backends.memory import stack_size
from fasticl.backends.stack import Logger
from fasticl.grid.cell import Cell
from fasticl.grid.machine import cores

# torch.compile unrolls a scan. Over these prompts' 163 tokens it takes minutes, even if the scan is cut into chunks.
WITHOUT_VMAP = "mamba-small", "mamba-paper"
Step = Callable[[], int]  # does some work and returns how much, usually in model-steps


def fasticl_step(cell: Cell, backend: str = "auto", threads: int = 1, precision: str | None = None) -> Step:
    """Return a function that trains the stack that `train-grid` would use, including its data and optimiser.

    After the first call, each call takes as many steps as last about 0.1 s.
    """
    engine = verify_engine(choose(backend, precision, cell), [cell], Logger())
    stack = fresh_stack(engine, [cell] * stack_size(engine, cell, 120))
    stack.threads = lambda: threads
    step, stride = 0, 1

    def advance() -> int:
        nonlocal step, stride
        began = time.perf_counter()
        losses = stack.advance(step, step + stride)
        assert losses.isfinite().all(), "a diverged model takes no steps"
        step += losses.shape[1]
        stride = max(1, int(0.1 * losses.shape[1] / (time.perf_counter() - began)))
        return losses.numel()

    return advance


def throughput(step: Step, seconds: float) -> float:
    """Call `step` for at least `seconds`, and return the sum of its results per second."""
    began, count = time.perf_counter(), 0
    while not count or time.perf_counter() - began < seconds:
        count += step()
        if torch.cuda.is_available():  # otherwise a second of launches could queue minutes of work
            torch.cuda.synchronize()
    return count / (time.perf_counter() - began)


def throughput_on_threads(steps: list[Step], seconds: float) -> float:
    """Run each step on a thread of its own, and return their total throughput."""
    with ThreadPoolExecutor(len(steps), initializer=torch.set_num_threads, initargs=(1,)) as pool:
        return sum(pool.map(lambda step: throughput(step, seconds), steps))


def _products(device: str) -> list[Step]:
    """Return a large matrix product for each library. Each call returns its floating-point operations."""
    size = 8192 if device == "cuda" else 2048
    a = torch.randn(size, size, device=device, dtype=torch.bfloat16 if device == "cuda" else torch.float32)
    products: list[Callable[[], object]] = [lambda: a @ a]
    if device == "cpu":
        array, other = a.numpy(), a.numpy().copy()
        products.append(lambda: array @ other)
        if torch.backends.mkldnn.is_available():
            blocked = a.to_mkldnn()
            products.append(lambda: torch.ops.aten.mkldnn_linear(blocked, blocked, None))

    def counted(product: Callable[[], object]) -> Step:
        def step() -> int:
            product()
            return 2 * size**3

        return step

    return [counted(product) for product in products]


PREPARED: dict[str, Step] = {}  # in a worker process, each method's step


def keep_freed_memory() -> None:
    """Stop glibc from releasing freed memory, which saves the baselines page faults on every large tensor."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((-4, 0), (-1, 2**31 - 1)):  # M_MMAP_MAX and M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, value)


def _variants(method: str, workload: str, device: str) -> list[Step]:
    """Return the ways of running a baseline that may be its fastest."""
    cell, laptop = cell_of(workload), WORKLOADS[workload][2] == "laptop"
    if method == "product":
        return _products(device)
    if method == "plain":
        return [baselines.plain_loop(cell, device)]
    if method == "jax":
        from bench.jax_baseline import ScannedVmap

        return [ScannedVmap(cell, models, 4 if laptop else 1).advance for models in ((1, 8) if laptop else (1,))]
    torch.compiler.reset()  # torch.compile would otherwise refuse to compile a ninth workload
    # On a CPU, larger stacks than these do not fit in the cache.
    return [baselines.compiled_vmap(cell, device, (64 if laptop else 8) if device == "cuda" else 8 if laptop else 1)]


def _prepare(method: str, workload: str, device: str, seconds: float) -> float:
    """Warm up a baseline in this worker and keep its fastest variant. Return the seconds that this took."""
    began = time.perf_counter()
    PREPARED.pop(method, None)
    variants = _variants(method, workload, device)
    for step in variants:
        step()
    if len(variants) > 1:
        variants.sort(key=lambda step: -max(throughput(step, seconds / 2) for _ in range(3)))
    PREPARED[method] = variants[0]
    return time.perf_counter() - began


def time_prepared(method: str, seconds: float) -> float:
    """Return the throughput of a method that this worker has prepared."""
    return throughput(PREPARED[method], seconds)


def _start_worker(core: int) -> None:
    keep_freed_memory()
    torch.set_flush_denormal(True)  # as fasticl and XLA do; the local bias makes many attention weights denormal
    # XLA has no setting for its threads, and starts one per available core.
    if hasattr(os, "sched_setaffinity") and not torch.cuda.is_available():
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[core]])


@contextmanager
def worker_processes(count: int) -> Iterator[list[ProcessPoolExecutor]]:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", platformdirs.user_cache_dir("fasticl-bench-jax"))
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        yield [stack.enter_context(ProcessPoolExecutor(1, spawn, _start_worker, (i,))) for i in range(count)]


def _fasticl_variants(cell: Cell, count: int, gpu: bool) -> dict[str, list[Step]]:
    """Return the ways in which fasticl is timed, by name. Each is a list of steps, to be run on one thread each."""
    variants = {"fasticl": [fasticl_step(cell) for _ in range(count)]}
    if not gpu:
        variants |= {"one_core": [fasticl_step(cell)], "one_model": [fasticl_step(cell, threads=count)]}
    for steps in variants.values():
        throughput_on_threads(steps, 0)
    return variants


def measure(workloads: list[str], rounds: int, seconds: float) -> Iterator[dict[str, Any]]:
    """Yield each workload's FLOPs, its warm-up times, and every method's throughput in each round."""
    gpu = torch.cuda.is_available()
    device, count = ("cuda", 1) if gpu else ("cpu", cores())
    with_jax = importlib.util.find_spec("jax") and not gpu
    torch.set_num_threads(1)
    with worker_processes(count) as workers:

        def everywhere(function: Callable[..., float], *arguments: Any) -> list[float]:
            return [job.result() for job in [worker.submit(function, *arguments) for worker in workers]]

        everywhere(_prepare, "product", workloads[0], device, seconds)
        for workload in workloads:
            others = [*([] if workload in WITHOUT_VMAP else ["vmap"]), "plain", *(["jax"] if with_jax else [])]
            warm_up = {method: max(everywhere(_prepare, method, workload, device, seconds)) for method in others}
            began, cell = time.perf_counter(), cell_of(workload)
            variants = _fasticl_variants(cell, count, gpu)
            warm_up["fasticl"] = time.perf_counter() - began
            speeds = defaultdict(list)
            for _ in range(rounds):
                for name, steps in variants.items():
                    speeds[name].append(throughput_on_threads(steps, seconds))
                for method in ("product", *others):
                    speeds[method].append(sum(everywhere(time_prepared, method, seconds)))
            del variants, steps
            yield {"workload": workload, "flops": flops(cell), "rates": speeds, "warm_up_seconds": warm_up}


def _ratio(speeds: dict[str, list[float]], first: str, second: str, form: str, times: float = 1) -> str:
    """Format the median over the rounds of two methods' ratio of speeds, multiplied by `times`.

    The result is empty if either method was not timed.
    """
    pairs = list(zip(speeds.get(first, ()), speeds.get(second, ())))
    return form.format(times * statistics.median(a / b for a, b in pairs)) if pairs else ""


def table(results: list[dict[str, Any]]) -> str:
    product = statistics.median(speed for result in results for speed in result["rates"]["product"])
    rows = []
    for result in results:
        ratio = partial(_ratio, result["rates"])
        rows.append([
            result["workload"], with_spread(result["rates"]["fasticl"]),
            *(ratio("fasticl", baseline, "{:.1f}x") for baseline in ("plain", "vmap", "jax")),
            ratio("fasticl", "product", "{:.0%}", times=result["flops"]),
            ratio("one_model", "one_core", "{:.2f}x"),
        ])  # fmt: skip
    head = ["Workload", "Model-steps a second", "Over loop", "Over vmap", "Over JAX", "Of the product's rate"]
    lines = markdown([*head, "One model on all cores"], rows)
    return f"{lines}\n\nThe best large matrix product: {figure(product / 1e9)} GFLOP/s."


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, type=click.Choice(WITH_BASELINES))
@click.option("--rounds", default=9, type=click.IntRange(1), show_default=True, help="Times to run each method.")
@click.option(
    "--seconds", default=0.25, type=click.FloatRange(0), show_default=True, help="Seconds per method and round."
)
@click.option(
    "--json", "file", type=click.Path(dir_okay=False, writable=True, path_type=Path), help="Save every round as JSON."
)
def main(workloads: tuple[str, ...], rounds: int, seconds: float, file: Path | None) -> None:
    machine, results = describe_machine(torch.cuda.is_available()), []
    for result in measure(list(workloads or WITH_BASELINES), rounds, seconds):
        results.append(result)
        click.echo(f"{result['workload']} done", err=True)
        if file:
            file.write_text(json.dumps({"machine": machine, "results": results, "table": table(results)}, indent=1))
    click.echo(f"{machine}\n\n{table(results)}")


if __name__ == "__main__":
    main()
