"""Runs the GPU tests and benchmarks, in three parts that take at most eight minutes each.

The parts come in order of importance. `right` times the README's command and runs the tests. `speed` times each
preset's step and checks for memory errors and races. `peers` compares fasticl with other ways to train, and times the
step without tuning.

Each part starts from empty caches, and needs neither a network nor an installed fasticl. Its output is written to the
screen and to gpu-PART.md as it arrives.
"""

# Only the standard library is imported here, so that `main` can name every package that is missing.
import argparse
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

from bench import CACHES, requirements

ROOT = Path(__file__).parents[1]
LIMIT_SECONDS = 460
_DUMP_SECONDS = 10  # the time that a job's processes have, in all, to print their stacks
PYTEST = "python -m pytest -q -p bench.live_failures -m '' --tb=short --show-capture=no"
_IN_PARALLEL = "-n auto --maxprocesses 12 --dist worksteal"
_KERNEL_TESTS = " ".join(f"tests/kernels/gpu/test_{name}.py" for name in ("blocks", "stacking", "values"))
_SANITIZER = "compute-sanitizer --error-exitcode 1 --kernel-name regex=block_|_weights"
_README = "python -m fasticl_cli train-grid --phi 15:180:15 --n 4:2048"
# The jobs run one after another, so that nothing else uses the GPU during a timing. They share their part's caches.
PARTS = {
    "right": {
        "The README's command, with empty caches": f"{_README} --out SCRATCH/cold",
        "The README's command, with warm caches (the goal is under 30 s)": f"{_README} --out SCRATCH/warm",
        "The paper preset, with tuned tiles": f"{PYTEST} tests/training/test_gpu_tuned.py",
        "Whole runs and the kernels": f"{PYTEST} {_IN_PARALLEL} tests/training/test_gpu.py {_KERNEL_TESTS}",
        "The README's diagram, part by part and against the CPU's": "python -m bench.main_job --cached --against-cpu",
    },
    "speed": {
        "The paper preset's step (the goal on an H100 is at most 1 ms, and 5x the loop)": (
            "python -m bench.gpu_steps cap-paper"
        ),
        "Invalid memory accesses": f"{_SANITIZER} --tool memcheck python -m bench.gpu_steps --one-layer",
        "The other steps": "python -m bench.gpu_steps --skip cap-paper",
        "Races in shared memory": f"{_SANITIZER} --tool racecheck python -m bench.gpu_steps --one-layer",
    },
    "peers": {
        "Against vmap": "python -m bench.speed cap-laptop cap-paper --rounds 3 --seconds 0.5",
        "Kernels": "python -m bench.kernels",
        "Without tuning": "env FASTICL_AUTOTUNE=0 python -m bench.gpu_steps cap-paper",
    },
}


def _environment(caches: str) -> dict[str, str]:
    """Return environment variables under which a job imports fasticl from this checkout, and caches in `caches`."""
    paths = [*(str(ROOT / folder) for folder in ("", "kernels", "cli")), *filter(None, [os.environ.get("PYTHONPATH")])]
    folders = {name: os.path.join(caches, name) for name in CACHES}
    settings = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
    return dict(os.environ) | folders | settings


def _signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # macOS raises the latter if only zombies are left
        os.killpg(leader, number)


def _abort(leader: int) -> None:
    """End a job, and make each of its Python processes print its stack.

    They are all paused, and then aborted one at a time, so that their stacks do not interleave and none reacts to the
    end of another. Python's fault handler prints the stack even if the process is waiting in a call to CUDA.
    """
    import psutil

    deadline = time.monotonic() + _DUMP_SECONDS
    _signal_group(leader, signal.SIGSTOP)
    with suppress(psutil.Error):
        for process in [*psutil.Process(leader).children(recursive=True), psutil.Process(leader)]:
            with suppress(psutil.Error):
                if any("compile_worker" in word for word in process.cmdline()):  # Inductor has one for each core
                    continue
                if sys.platform == "linux":
                    process.rlimit(psutil.RLIMIT_CORE, (0, 0))
                process.send_signal(signal.SIGABRT)
                process.resume()
                while process.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.01)
    _signal_group(leader, signal.SIGKILL)


def run_job(command: str, environment: dict[str, str], seconds: float, write: Callable[[str], None]) -> bool:
    """Run a command, pass its output to `write` as it arrives, and return whether it succeeded within `seconds`.

    A command whose program is not installed is skipped, which counts as success.
    """
    words = [sys.executable if word == "python" else word for word in shlex.split(command)]
    if shutil.which(words[0]) is None:
        write(f"Skipped: {words[0]} is not installed.\n")
        return True
    if seconds <= 0:
        write(f"Out of time before it began: {command}\n")
        return False
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "errors": "replace"}
    with subprocess.Popen(words, cwd=ROOT, env=environment, start_new_session=True, **pipes) as process:  # type: ignore[call-overload]
        timer, began = threading.Timer(seconds, _abort, [process.pid]), time.monotonic()
        timer.start()
        try:
            for line in process.stdout:
                write(line)
            process.wait()
        finally:
            timer.cancel()
            _signal_group(process.pid, signal.SIGKILL)  # its workers too
    took = time.monotonic() - began
    verdict = "Done" if not process.returncode else "Out of time" if took >= seconds else "FAILED"
    write(f"\n{verdict} after {took:.1f} s: {command}\n")
    return process.returncode == 0


def run_part(part: str, write: Callable[[str], None]) -> Iterator[bool]:
    """Run a part's jobs under one time limit, and yield whether each succeeded."""
    deadline = time.monotonic() + LIMIT_SECONDS
    with tempfile.TemporaryDirectory() as scratch:
        for title, command in PARTS[part].items():
            write(f"\n## {title}\n\n")
            command = command.replace("SCRATCH", shlex.quote(scratch))
            yield run_job(command, _environment(scratch), deadline - time.monotonic(), write)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"Any of {', '.join(PARTS)}. The default is all.")
    parser.add_argument("--out", default=Path(), type=Path, help="The folder for the reports.")
    arguments = parser.parse_args()
    if unknown := [part for part in arguments.parts if part not in PARTS]:
        parser.error(f"there is no part {unknown[0]!r}. Choose from {', '.join(PARTS)}.")
    if not arguments.out.is_dir():
        parser.error(f"--out {arguments.out} is not a folder.")
    return arguments


def main() -> None:
    arguments = _arguments()
    missing, old = requirements.unmet(ROOT / "pyproject.toml")
    if old:
        print(f"Some packages are older than fasticl allows. If a job fails, run: {requirements.install_command(old)}")
    if missing:
        sys.exit(f"Some packages are missing. Install them with: {requirements.install_command(missing)}")

    import torch

    from bench.machine import describe_machine

    if not torch.cuda.is_available():
        print("No CUDA GPU here, so nothing was tested or timed.")
        return
    succeeded: list[bool] = []
    for part in arguments.parts or PARTS:
        with (arguments.out / f"gpu-{part}.md").open("w", encoding="utf-8") as file:

            def write(text: str) -> None:
                for stream in (file, sys.stdout):
                    print(text, end="", file=stream, flush=True)

            write(f"# {describe_machine(gpu=True)}\n")
            succeeded += run_part(part, write)
    sys.exit(not all(succeeded))


if __name__ == "__main__":
    main()
