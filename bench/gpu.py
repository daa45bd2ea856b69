"""The GPU tests and benchmarks in one command, with no network. Writes gpu-results.md, which names the card."""

import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE

import click
import torch

from bench.machine import describe_machine

# One after another, so that nothing shares the card with a timing.
PARTS = {
    "Tests": "-m pytest -q -n 8 -m '' tests/kernels/gpu/test_values.py tests/training/test_gpu.py",
    "Whole step": "-m bench.speed cap-paper --rounds 3 --seconds 1",
    "Laptop step": "-m bench.speed cap-laptop --rounds 3 --seconds 1",
    "Laptop diagram": "-m bench.main_job",
    "Kernels": "-m bench.kernels",
}
LIMIT_SECONDS = 580


def run_part(arguments: str, seconds: float) -> tuple[str, bool]:
    """Its output, and whether it succeeded."""
    command = [sys.executable, *shlex.split(arguments)]
    with subprocess.Popen(command, stdout=PIPE, stderr=PIPE, text=True, start_new_session=True) as process:
        try:
            output, errors = process.communicate(timeout=max(seconds, 0))
        except subprocess.TimeoutExpired:
            return f"Out of time. Compiled kernels are cached, so run it again, or alone: python {arguments}", False
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its workers too
    return output + errors[-4000:] if process.returncode else output, process.returncode == 0


@click.command(help=__doc__)
@click.option("--out", default="gpu-results.md", type=click.Path(dir_okay=False, path_type=Path), show_default=True)
def main(out: Path) -> None:
    if not torch.cuda.is_available():
        click.echo("No CUDA GPU here, so nothing was tested or timed.")
        return
    sections, failed = [f"# {describe_machine(gpu=True)}"], False
    deadline = time.monotonic() + LIMIT_SECONDS
    for title, arguments in PARTS.items():
        began = time.monotonic()
        text, ok = run_part(arguments, deadline - began)
        failed |= not ok
        sections.append(f"## {title}{'' if ok else ': FAILED'} ({time.monotonic() - began:.0f} s)\n\n{text.strip()}")
        out.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    click.echo("\n\n".join(sections))
    sys.exit(failed)


if __name__ == "__main__":
    main()
