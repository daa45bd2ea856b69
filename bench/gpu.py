"""The GPU tests and benchmarks in one command, with no network. Writes gpu-results.md, which names the card."""

import subprocess
import sys
import time
from pathlib import Path

import click
import torch

from bench.machine import describe_machine

# One after another, so that nothing shares the card with a timing. The limits, in seconds, add up to under ten minutes.
PARTS = (
    ("Tests", 190, ["-m", "pytest", "-q", "-n", "8", "tests/kernels/gpu/test_values.py", "tests/training/test_gpu.py"]),
    ("Whole step", 230, ["-m", "bench.speed", "cap-paper", "--rounds", "3", "--seconds", "1"]),
    ("Kernels", 160, ["-m", "bench.kernels"]),
)


@click.command(help=__doc__)
@click.option("--out", default="gpu-results.md", type=click.Path(dir_okay=False, path_type=Path), show_default=True)
def main(out: Path) -> None:
    if not torch.cuda.is_available():
        click.echo("No CUDA GPU here, so nothing was tested or timed.")
        return
    sections, failed = [f"# {describe_machine(gpu=True)}"], False
    for title, limit, arguments in PARTS:
        began = time.monotonic()
        try:
            done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=limit)
            text, ok = done.stdout + done.stderr[-4000:] * bool(done.returncode), done.returncode == 0
        except subprocess.TimeoutExpired:
            text, ok = f"Stopped after {limit} s. Run it alone: python {' '.join(arguments)}", False
        failed |= not ok
        sections.append(f"## {title}{'' if ok else ': FAILED'} ({time.monotonic() - began:.0f} s)\n\n{text.strip()}")
        out.write_text("\n\n".join(sections) + "\n", encoding="utf-8")
    click.echo("\n\n".join(sections))
    sys.exit(failed)


if __name__ == "__main__":
    main()
