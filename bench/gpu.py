"""Runs the GPU tests and benchmarks, in three parts that take at most eight minutes each.

The parts come in order of importance. `right` trains the laptop diagram and runs the tests. `speed` times each preset's
step and checks for memory errors and races. `peers` compares fasticl with other ways to train, and times tuned tiles.

Each part starts from empty caches, and needs neither a network nor an installed fasticl. Its output is written to the
screen and to gpu-PART.md as it arrives.
"""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path

import click
import torch

from bench.machine import CACHES, describe_machine

ROOT = Path(__file__).parents[1]
LIMIT_SECONDS = 470
_PYTEST = "python -m pytest -q -n auto --maxprocesses 12 --dist worksteal -m '' --tb=short --show-capture=no"
_KERNEL_TESTS = " ".join(f"tests/kernels/gpu/test_{name}.py" for name in ("blocks", "stacking", "values"))
_SANITIZER = "compute-sanitizer --error-exitcode 1 --kernel-name regex=block_|_weights"
# The jobs run one after another, so that nothing else uses the GPU during a timing.
PARTS = {
    "right": {
        "The laptop diagram, from empty caches": "python -m bench.main_job --cached",
        "The laptop diagram again, and on the CPU": "python -m bench.main_job --cached --against-cpu",
        "Whole runs and the kernels": f"{_PYTEST} tests/training/test_gpu.py {_KERNEL_TESTS}",
    },
    "speed": {
        "Each preset's step": "python -m bench.gpu_steps",
        "Invalid memory accesses": f"{_SANITIZER} --tool memcheck python -m bench.gpu_steps --one-layer",
        "Races in shared memory": f"{_SANITIZER} --tool racecheck python -m bench.gpu_steps --one-layer",
    },
    "peers": {
        "Against vmap": "python -m bench.speed cap-laptop cap-paper --rounds 3 --seconds 0.5",
        "Kernels": "python -m bench.kernels",
        "With tuned tiles": "env FASTICL_AUTOTUNE=1 python -m bench.gpu_steps cap-paper",
    },
}


def _environment(caches: str) -> dict[str, str]:
    """Return environment variables under which a job imports fasticl from this checkout, and caches in `caches`."""
    paths = [*(str(ROOT / folder) for folder in ("", "kernels", "cli")), *filter(None, [os.environ.get("PYTHONPATH")])]
    folders = {name: os.path.join(caches, name) for name in CACHES}
    settings = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "FASTICL_AUTOTUNE": "0"}
    return dict(os.environ) | folders | settings


def run_job(command: str, environment: dict[str, str], seconds: float, write: Callable[[str], None]) -> bool:
    """Run a command, pass its output to `write` as it arrives, and return whether it succeeded within `seconds`.

    A command whose program is not installed is skipped, which counts as success.
    """
    words = [sys.executable if word == "python" else word for word in shlex.split(command)]
    if shutil.which(words[0]) is None:
        write(f"Skipped: {words[0]} is not installed.\n")
        return True
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, cwd=ROOT, env=environment, text=True, start_new_session=True, **pipes) as process:  # type: ignore[call-overload]

        def kill() -> None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too

        timer, began = threading.Timer(max(seconds, 0), kill), time.monotonic()
        timer.start()
        try:
            for line in process.stdout:
                write(line)
            process.wait()
        finally:
            timer.cancel()
            kill()
    took = time.monotonic() - began
    verdict = "Out of time" if took >= seconds else "FAILED" if process.returncode else "Done"
    write(f"\n{verdict} after {took:.0f} s: {command}\n")
    return process.returncode == 0


def run_part(part: str, write: Callable[[str], None]) -> Iterator[bool]:
    """Run a part's jobs under one time limit, and yield whether each succeeded."""
    deadline = time.monotonic() + LIMIT_SECONDS
    with tempfile.TemporaryDirectory() as caches:
        for title, command in PARTS[part].items():
            write(f"\n## {title}\n\n")
            yield run_job(command, _environment(caches), deadline - time.monotonic(), write)


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
@click.option(
    "--out",
    default=".",
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="The folder for the reports.",
)
def main(parts: tuple[str, ...], out: Path) -> None:
    if not torch.cuda.is_available():
        click.echo("No CUDA GPU here, so nothing was tested or timed.")
        return
    succeeded: list[bool] = []
    for part in parts or PARTS:
        with (out / f"gpu-{part}.md").open("w", encoding="utf-8") as file:

            def write(text: str) -> None:
                for stream in (file, sys.stdout):
                    print(text, end="", file=stream, flush=True)

            write(f"# {describe_machine(gpu=True)}\n")
            succeeded += run_part(part, write)
    sys.exit(not all(succeeded))


if __name__ == "__main__":
    main()
