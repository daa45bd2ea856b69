"""Times one model-step on this GPU at each preset, and compares it with a plain loop under a CUDA graph.

fasticl trains the stack that it would use for 120 cells, and generates its data. The plain loop is given a finished
batch, and uses fused attention and fused AdamW. Each method is prepared in its own process, in parallel with the
others, and the methods are then timed one at a time.
"""

import multiprocessing
import os
import statistics
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from unittest import mock

import click
import torch
from torch.profiler import ProfilerActivity, profile

import fasticl
from bench import baselines
from bench.machine import describe_machine, figure, markdown
from bench.speed import Step, throughput
from fasticl.backends.choose import choose, fresh_stack, verify_engine
from fasticl.backends.gpu import fused_models
from fasticl.backends.memory import stack_size
from fasticl.backends.stack import Logger
from fasticl.grid.machine import cores
from fasticl_kernels import blocks

FUSED, SEPARATE_SEEDS, BY_LAYER, PLAIN = METHODS = "fasticl", "One seed per model", "Layer by layer", "Plain loop"
WORKLOADS = {
    "cap-paper": ("cap", "transformer", "paper", METHODS),
    "cap-laptop": ("cap", "transformer", "laptop", (FUSED, BY_LAYER, PLAIN)),
    "cap-small": ("cap", "transformer", "small", (FUSED, BY_LAYER, PLAIN)),
    "hcg-paper": ("hcg", "transformer", "paper", (FUSED, PLAIN)),
    "hcg-laptop": ("hcg", "transformer", "laptop", (FUSED, PLAIN)),
    "mamba-paper": ("hcg", "mamba", "paper", (FUSED, PLAIN)),
}
_BYTES_PER_METHOD = 4 << 30  # the GPU memory that one method may need
_STEPS = 8  # per call of a prepared step
_prepared: list[Step] = []  # in a worker process, its prepared step


def _prepare(workload: str, method: str) -> int:
    """Prepare a method's step in this worker, and return the number of models in its stack."""
    task, model, preset, _ = WORKLOADS[workload]
    (cell,) = fasticl.Grid(task, model=model, preset=preset).cells
    if method == PLAIN:
        plain = baselines.plain_loop(cell, "cuda")
        _prepared.append(lambda: sum(plain() for _ in range(_STEPS)))
        return 1
    if method == BY_LAYER:
        mock.patch.object(blocks, "takes", return_value=False).start()
    engine = verify_engine(choose("triton", None, cell), [cell], Logger())
    assert engine.backend == "triton", engine.why
    size = stack_size(engine, cell, 120)
    stack = fresh_stack(engine, [cell.replace(seed=seed) if method == SEPARATE_SEEDS else cell for seed in range(size)])

    def advance() -> int:
        losses = stack.advance(0, _STEPS)
        assert losses.isfinite().all(), "the model has diverged"
        return losses.numel()

    _prepared.append(advance)
    torch.cuda.empty_cache()
    return size


def _milliseconds() -> float:
    return 1000 / statistics.median(throughput(_prepared[0], 0.2) for _ in range(5))


def _by_kernel() -> dict[str, float]:
    """Profile the prepared step, and return each kernel's milliseconds per model-step."""
    times: Counter[str] = Counter()
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        model_steps = _prepared[0]()
    for event in profiler.key_averages():
        is_ours = event.key.startswith(("_", "block_"))
        times[event.key.lstrip("_") if is_ours else "PyTorch's"] += event.self_device_time_total / 1000 / model_steps
    return dict(times.most_common())


def _batches(workloads: list[str]) -> Iterator[list[tuple[str, str]]]:
    """Yield the pairs of workload and method, in groups that fit the cores and the GPU's free memory together."""
    jobs = [(workload, method) for workload in workloads for method in WORKLOADS[workload][3]]
    at_once = max(1, min(cores(), torch.cuda.mem_get_info()[0] // _BYTES_PER_METHOD))
    yield from (jobs[first : first + at_once] for first in range(0, len(jobs), at_once))


def measure(workloads: list[str], log: Callable[[str], None]) -> dict[tuple[str, str], float]:
    """Return the milliseconds per model-step of each pair of workload and method."""
    times, spawn = {}, multiprocessing.get_context("spawn")
    for jobs in _batches(workloads):
        with ExitStack() as stack:
            workers = [stack.enter_context(ProcessPoolExecutor(1, spawn)) for _ in jobs]
            if os.environ.get("FASTICL_AUTOTUNE") != "0":  # tuning needs the GPU to itself
                sizes = [worker.submit(_prepare, *job).result() for worker, job in zip(workers, jobs)]
            else:
                futures = [worker.submit(_prepare, *job) for worker, job in zip(workers, jobs)]
                sizes = [future.result() for future in futures]
            for worker, job, size in zip(workers, jobs, sizes):
                times[job] = worker.submit(_milliseconds).result()
                kernels = {} if job[1] == PLAIN else worker.submit(_by_kernel).result()
                parts = ", ".join(f"{name} {ms:.2g}" for name, ms in kernels.items() if ms > times[job] / 100)
                log(f"- {', '.join(job)}, stack of {size}: {figure(times[job])} ms. {parts}")
    return times


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, type=click.Choice(list(WORKLOADS)))
@click.option("--one-layer", is_flag=True, help="Run one block of the paper preset untimed, for compute-sanitizer.")
def main(workloads: tuple[str, ...], one_layer: bool) -> None:
    if not torch.cuda.is_available():
        click.echo("No CUDA GPU here, so nothing was timed.")
        return
    if one_layer:
        (cell,) = fasticl.Grid(preset="paper", batch=3).cells
        fused_models.one_layer_step(cell, choose("triton", None, cell), models=2)()
        torch.cuda.synchronize()
        return
    names = list(workloads or WORKLOADS)
    times = measure(names, click.echo)
    ratios = {name: times[name, PLAIN] / times[name, FUSED] for name in names}
    rows = [
        [
            name,
            *(figure(times[name, method]) if (name, method) in times else "" for method in METHODS),
            f"{ratios[name]:.1f}x",
        ]
        for name in names
    ]
    click.echo(f"\n{describe_machine(gpu=True)}\n\n{markdown(['ms per model-step', *METHODS, 'Over loop'], rows)}")


if __name__ == "__main__":
    main()
