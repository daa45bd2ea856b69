"""Times one model-step on this GPU at each preset, and compares it with a plain loop under a CUDA graph.

fasticl trains the stack that it would use for 120 cells, and generates its data. The plain loop is given a finished
batch, and uses fused attention and the preset's optimiser. A transformer that the fused blocks can train is also timed
layer by layer. Each method has its own process. The methods are tuned one at a time, compiled in parallel, and then
timed one at a time.
"""

import multiprocessing
import statistics
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor, wait
from contextlib import ExitStack
from unittest import mock

import click
import torch
from torch.profiler import ProfilerActivity, profile

import fasticl
from bench import baselines
from bench.machine import describe_machine, figure, markdown
from bench.speed import Step, throughput
from bench.workloads import WITH_BASELINES, cell_of
from bench.workloads import WORKLOADS as ALL_WORKLOADS
from fasticl.backends.choose import choose, fresh_stack, verify_engine
from fasticl.backends.gpu import fused_models, self_check
from fasticl.backends.gpu.triton_stack import TritonStack
from fasticl.backends.memory import stack_size
from fasticl.backends.stack import Logger
from fasticl.grid.cell import Cell
from fasticl.grid.machine import cores
from fasticl_kernels import blocks

FUSED, SEPARATE_SEEDS, BY_LAYER, PLAIN = METHODS = "fasticl", "One seed per model", "Layer by layer", "Plain loop"
# These cover the shapes of the presets' transformers that both the fused blocks and the separate layers can train.
WORKLOADS = [name for name in ALL_WORKLOADS if name not in ("hcg-small", "mamba-laptop", "mamba-small", "lstm-laptop")]
_BYTES_PER_METHOD = 4 << 30  # the GPU memory that one method may need
_STEPS = 8  # per call of a prepared step
_prepared: list[Step] = []  # in a worker process, its prepared step
Job = tuple[str, str]  # a workload and a method


class _Printer(Logger):
    """Prints a backend's messages, so that a fallback is never timed unnoticed."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self.prefix = prefix

    def log(self, message: str) -> None:
        print(f"- {self.prefix}: {message}", flush=True)


def has_both_paths(cell: Cell) -> bool:
    """Return whether the cell trains with the fused blocks in bf16. The separate layers take all that they take."""
    if cell["model"] != "transformer" or TritonStack.why_no_fast_path(cell):
        return False
    return blocks.takes(cell.layout.tokens, cell["width"], cell["heads"], torch.bfloat16)


def methods_of(workload: str) -> list[str]:
    applies = {
        FUSED: True,
        SEPARATE_SEEDS: workload == "cap-paper",
        BY_LAYER: has_both_paths(cell_of(workload)),
        PLAIN: workload in WITH_BASELINES,
    }
    return [method for method in METHODS if applies[method]]


def _start(method: str) -> None:
    """Set up a worker process for a method."""
    if method == BY_LAYER:
        mock.patch.object(blocks, "takes", return_value=False).start()


def _tune(workload: str, method: str) -> None:
    """Time the method's tiles, which `_prepare` checks and adopts. Nothing else may use the GPU meanwhile."""
    if method != PLAIN:
        cell = cell_of(workload)
        TritonStack.tune(choose("triton", None, cell), cell, _Printer(f"{workload}, {method}"))


def _prepare(workload: str, method: str) -> int:
    """Prepare a method's step in this worker, and return the number of models in its stack."""
    cell, logger = cell_of(workload), _Printer(f"{workload}, {method}")
    if method == PLAIN:
        plain = baselines.plain_loop(cell, "cuda")
        _prepared.append(lambda: sum(plain() for _ in range(_STEPS)))
        return 1
    engine = verify_engine(choose("triton", None, cell), [cell], logger)
    assert engine.backend == "triton", engine.why
    size = stack_size(engine, cell, 120)
    cells = [cell.replace(seed=seed) if method == SEPARATE_SEEDS else cell for seed in range(size)]
    stack = fresh_stack(engine, cells, logger)

    def advance() -> int:
        losses = stack.advance(0, _STEPS)
        assert losses.isfinite().all(), "the model has diverged"
        return losses.numel()

    advance()  # compiles and captures the step, if loading has not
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


def _batches(workloads: list[str]) -> Iterator[list[Job]]:
    """Yield the jobs in groups that fit the cores and the GPU's free memory together."""
    jobs = [(workload, method) for workload in workloads for method in methods_of(workload)]
    at_once = max(1, min(cores(), torch.cuda.mem_get_info()[0] // _BYTES_PER_METHOD))
    yield from (jobs[first : first + at_once] for first in range(0, len(jobs), at_once))


def _worker(method: str) -> Executor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _start, (method,))


def measure(workloads: list[str], log: Callable[[str], None]) -> dict[Job, float]:
    """Return the milliseconds per model-step of each job. A job that fails is logged and left out."""
    times: dict[Job, float] = {}
    for jobs in _batches(workloads):
        with ExitStack() as stack:
            workers = {job: stack.enter_context(_worker(job[1])) for job in jobs}
            wait([worker.submit(int) for worker in workers.values()])  # the workers start in parallel
            errors = {job: worker.submit(_tune, *job).exception() for job, worker in workers.items()}
            sizes = {job: worker.submit(_prepare, *job) for job, worker in workers.items() if not errors[job]}
            wait(sizes.values())
            for job, worker in workers.items():
                try:
                    if error := errors[job]:
                        raise error
                    size, times[job] = sizes[job].result(), worker.submit(_milliseconds).result()
                    log(f"- {', '.join(job)}, stack of {size}: {figure(times[job])} ms.")
                    if job[1] != PLAIN:
                        kernels = worker.submit(_by_kernel).result().items()
                        log("  " + ", ".join(f"{name} {ms:.2g}" for name, ms in kernels if ms > times[job] / 100))
                except Exception:
                    log(f"- {', '.join(job)} FAILED:\n{traceback.format_exc()}")
    return times


def table(workloads: list[str], times: dict[Job, float]) -> str:
    def row(name: str) -> list[str]:
        ms = {method: times[name, method] for method in METHODS if (name, method) in times}
        ratios = [f"{ms[other] / ms[FUSED]:.2f}x" if {other, FUSED} <= ms.keys() else "" for other in (BY_LAYER, PLAIN)]
        return [name, *(figure(ms[method]) if method in ms else "" for method in METHODS), *ratios]

    return markdown(["ms per model-step", *METHODS, "Over layer by layer", "Over loop"], list(map(row, workloads)))


@click.command(help=__doc__)
@click.argument("workloads", nargs=-1, type=click.Choice(WORKLOADS))
@click.option("--skip", multiple=True, type=click.Choice(WORKLOADS), help="Leave out a workload.")
@click.option("--one-layer", is_flag=True, help="Run one block of the paper preset untimed, for compute-sanitizer.")
def main(workloads: tuple[str, ...], skip: tuple[str, ...], one_layer: bool) -> None:
    if not torch.cuda.is_available():
        click.echo("No CUDA GPU here, so nothing was timed.")
        return
    if one_layer:
        (cell,) = fasticl.Grid(preset="paper", batch=3).cells
        with self_check.using_stored_tiles():
            fused_models.one_layer_step(cell, choose("triton", None, cell), models=2)()
        torch.cuda.synchronize()
        return
    names = [name for name in workloads or WORKLOADS if name not in skip]
    times = measure(names, click.echo)
    click.echo(f"\n{describe_machine(gpu=True)}\n\n{table(names, times)}")
    sys.exit(len(times) < sum(len(methods_of(name)) for name in names))


if __name__ == "__main__":
    main()
