"""Compares fasticl's model-steps per second with a plain PyTorch loop, vmap under torch.compile, and JAX.

All methods run on the same cores or GPU, and use AdamW. fasticl is also timed with the preset's optimiser. It generates
its data during the step, whereas the baselines are given a finished batch. On a CPU, each baseline runs one process per
core. JAX is timed only on a CPU, and only if it is installed.

The methods take turns in each round, so that a drift in the machine's speed affects them all alike.
"""

import ctypes
import importlib.util
import json
import math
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
import torch

import fasticl
from bench import baselines
from bench.machine import describe_machine, figure, markdown, with_spread
from fasticl.backends.choose import choose, fresh_stack, verify_engine
from fasticl.backends.memory import stack_size
from fasticl.backends.stack import Logger
from fasticl.grid.cell import Cell
from fasticl.grid.machine import cores

WORKLOADS = {
    "cap-laptop": ("cap", "transformer", "laptop"),
    "hcg-laptop": ("hcg", "transformer", "laptop"),
    "cap-small": ("cap", "transformer", "small"),
    "hcg-small": ("hcg", "transformer", "small"),
    "cap-paper": ("cap", "transformer", "paper"),
    "hcg-paper": ("hcg", "transformer", "paper"),
    "mamba-laptop": ("hcg", "mamba", "laptop"),
    "lstm-laptop": ("hcg", "lstm", "laptop"),
}
Step = Callable[[], int]  # does some work and returns how much, usually in model-steps


def cell_of(workload: str, **settings: Any) -> Cell:
    """Return a workload's cell, with AdamW and without the features that the baselines lack."""
    task, model, preset = WORKLOADS[workload]
    plain: dict[str, Any] = {"optimiser": "adamw", "lr": 1e-4, "read_in": "plain", "embed_dropout": True}
    (default,) = fasticl.Grid(task, model=model, preset=preset)
    plain |= {"local_layers": 0, "queries": 1, "batch": int(default["batch"]) // int(default.get("queries", 1))}
    plain = {name: value for name, value in plain.items() if default.get(name, value) != value}  # only what must change
    return fasticl.Grid(task, model=model, preset=preset, **plain | settings).cells[0]


def flops(cell: Cell) -> float:
    """Count the floating-point operations of one model-step on `cpu`.

    Each multiply-add of a matrix product or of the scan counts as two. The count leaves out what is never computed
    (attention above the diagonal, and the last layer's unread positions), what is not useful work (the one-hot
    embedding and the recomputed scan), and all norms, exponentials and the optimiser.
    """
    layout, D, layers = cell.layout, cell["width"], cell["layers"]
    T, R = layout.tokens, len(layout.reads)
    if cell["model"] == "transformer":
        per_query = (2 + 2 * cell["mlp_ratio"]) * D * D
        pairs = (layers - 1) * T * (T + 1) // 2 + sum(t + 1 for t in layout.reads)
        body = layers * T * 2 * D * D + ((layers - 1) * T + R) * per_query + 2 * D * pairs
    elif cell["model"] == "mamba":
        E, N = cell["expand"] * D, cell["state"]
        body = layers * T * E * (3 * D + cell["conv"] + 2 * math.ceil(D / 16) + 2 * N + 2 * N)
    else:
        body = layers * T * 8 * D * D
    embedding = 0 if layout.symbols else 2 * T * layout.features * D  # forward, and the weights' gradient
    return 2.0 * cell["batch"] * (3 * (body + R * D * layout.outputs) + embedding)


def fasticl_step(cell: Cell, backend: str = "auto", threads: int = 1) -> Step:
    """Return a function that trains the stack that `train-grid` would use, including its data and optimiser.

    After the first call, each call takes as many steps as last about 0.1 s.
    """
    engine = verify_engine(choose(backend, None, cell), [cell], Logger())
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


_prepared: dict[str, list[Step]] = {}  # in a worker process, each method's variants


def keep_freed_memory() -> None:
    """Stop glibc from releasing freed memory, which saves the baselines page faults on every large tensor."""
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((-4, 0), (-1, 2**31 - 1)):  # M_MMAP_MAX and M_TRIM_THRESHOLD
            ctypes.CDLL(None).mallopt(option, value)


def _prepare(method: str, workload: str, device: str) -> float:
    """Prepare and warm up a baseline in this worker, and return the seconds that this took."""
    keep_freed_memory()
    began, cell, laptop = time.perf_counter(), cell_of(workload), WORKLOADS[workload][2] == "laptop"
    _prepared.pop(method, None)
    if method == "product":
        _prepared[method] = _products(device)
    elif method == "plain":
        _prepared[method] = [baselines.plain_loop(cell, device)]
    elif method == "jax":
        from bench.jax_baseline import scanned_vmap

        _prepared[method] = [scanned_vmap(cell, models, 4 if laptop else 1) for models in ((1, 8) if laptop else (1,))]
    else:  # on a CPU, larger stacks than these do not fit in the cache
        models = (64 if laptop else 8) if device == "cuda" else 8 if laptop else 1
        _prepared[method] = [baselines.compiled_vmap(cell, device, models)]
    for step in _prepared[method] * 2:
        step()
    return time.perf_counter() - began


def _time(method: str, seconds: float) -> float:
    """Return the throughput of the fastest variant of a method that this worker has prepared."""
    return max(throughput(step, seconds / len(_prepared[method])) for step in _prepared[method])


def _keep_to_one_core(number: int) -> None:
    """Pin this process to one core. XLA has no setting for its threads, and starts one per available core."""
    if hasattr(os, "sched_setaffinity") and not torch.cuda.is_available():
        os.sched_setaffinity(0, [sorted(os.sched_getaffinity(0))[number]])


@contextmanager
def _workers(count: int) -> Iterator[list[ProcessPoolExecutor]]:
    os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", MKL_NUM_THREADS="1")
    spawn = multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        yield [stack.enter_context(ProcessPoolExecutor(1, spawn, _keep_to_one_core, (i,))) for i in range(count)]


def _fasticl_variants(workload: str, count: int, gpu: bool) -> dict[str, list[Step]]:
    """Return the ways in which fasticl is timed, by name. Each is a list of steps, to be run on one thread each."""
    (task, model, preset), cell = WORKLOADS[workload], cell_of(workload)
    (default,) = fasticl.Grid(task, model=model, preset=preset)
    variants = {"fasticl": [fasticl_step(cell) for _ in range(count)]}
    if default["optimiser"] != "adamw":
        variants["own_optimiser"] = [
            fasticl_step(cell_of(workload, optimiser=default["optimiser"])) for _ in range(count)
        ]
    if not gpu:
        with_preset_optimiser = cell_of(workload, optimiser=default["optimiser"])
        variants |= {
            "one_core": [fasticl_step(with_preset_optimiser)],
            "one_model": [fasticl_step(with_preset_optimiser, threads=count)],
        }
    for steps in variants.values():
        throughput_on_threads(steps, 0)
    return variants


def measure(workloads: list[str], rounds: int, seconds: float) -> Iterator[dict[str, Any]]:
    """Yield each workload's FLOPs, its warm-up times, and every method's throughput in each round."""
    gpu = torch.cuda.is_available()
    device, count = ("cuda", 1) if gpu else ("cpu", cores())
    others = ["plain", *(["jax"] if importlib.util.find_spec("jax") and not gpu else [])]
    torch.set_num_threads(1)
    with _workers(count) as workers:

        def everywhere(function: Callable[..., float], *arguments: Any) -> list[float]:
            return [job.result() for job in [worker.submit(function, *arguments) for worker in workers]]

        everywhere(_prepare, "product", workloads[0], device)
        for workload in workloads:
            # The first worker compiles, and the others find its work in the cache.
            compiling = workers[0].submit(_prepare, "vmap", workload, device)
            if gpu:  # tuning needs the GPU to itself
                compiling.result()
            began, variants = time.perf_counter(), _fasticl_variants(workload, count, gpu)
            warm_up = {"fasticl": time.perf_counter() - began, "vmap": compiling.result()}
            for job in [worker.submit(_prepare, "vmap", workload, device) for worker in workers[1:]]:
                job.result()
            warm_up |= {method: max(everywhere(_prepare, method, workload, device)) for method in others}
            speeds = defaultdict(list)
            for _ in range(rounds):
                for name, steps in variants.items():
                    speeds[name].append(throughput_on_threads(steps, seconds))
                for method in ("product", "vmap", *others):
                    speeds[method].append(sum(everywhere(_time, method, seconds)))
            del variants, steps
            yield {"workload": workload, "flops": flops(cell_of(workload)), "rates": speeds, "warm_up_seconds": warm_up}


def _ratio(speeds: dict[str, list[float]], first: str, second: str, form: str, times: float = 1, less: int = 0) -> str:
    """Format `times * ratio - less`, where `ratio` is the median over the rounds of two methods' ratio of speeds.

    The result is empty if either method was not timed.
    """
    pairs = list(zip(speeds.get(first, ()), speeds.get(second, ())))
    return form.format(times * statistics.median(a / b for a, b in pairs) - less) if pairs else ""


def table(results: list[dict[str, Any]]) -> str:
    product = statistics.median(speed for result in results for speed in result["rates"]["product"])
    rows = []
    for result in results:
        ratio = partial(_ratio, result["rates"])
        rows.append([
            result["workload"], with_spread(result["rates"]["fasticl"]),
            *(ratio("fasticl", baseline, "{:.1f}x") for baseline in ("plain", "vmap", "jax")),
            ratio("fasticl", "product", "{:.0%}", times=result["flops"]),
            ratio("fasticl", "own_optimiser", "{:.0%}", less=1), ratio("one_model", "one_core", "{:.2f}x"),
        ])  # fmt: skip
    head = ["Workload", "Model-steps a second", "Over loop", "Over vmap", "Over JAX", "Of the product's rate"]
    lines = markdown([*head, "Muon adds", "One model on all cores"], rows)
    return f"{lines}\n\nThe best large matrix product: {figure(product / 1e9)} GFLOP/s."


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--rounds", default=9, type=click.IntRange(1), show_default=True, help="Times to run each method.")
@click.option(
    "--seconds", default=0.6, type=click.FloatRange(0), show_default=True, help="Seconds per method and round."
)
@click.option(
    "--json", "file", type=click.Path(dir_okay=False, writable=True, path_type=Path), help="Save every round as JSON."
)
def main(workloads: tuple[str, ...], rounds: int, seconds: float, file: Path | None) -> None:
    machine, results = describe_machine(torch.cuda.is_available()), []
    for result in measure(list(workloads or WORKLOADS), rounds, seconds):
        results.append(result)
        click.echo(f"{result['workload']} done", err=True)
        if file:
            file.write_text(json.dumps({"machine": machine, "results": results, "table": table(results)}, indent=1))
    click.echo(f"{machine}\n\n{table(results)}")


if __name__ == "__main__":
    main()
